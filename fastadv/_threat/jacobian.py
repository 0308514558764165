"""Finite-difference Jacobians along a threat, for a function that can only be evaluated.

One row is perturbed along each perturbation direction, which gives the slopes. Then every row is perturbed
both ways, and the outputs must agree with those slopes. This is a test and not a proof: it misses a
nonlinearity that is below the tolerance, or confined to a region that no evaluation falls in.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from fastadv._data.tables import (
    ENTRIES_PER_CALL,
    compute_rows_per_call,
    get_column_values,
    replace_columns,
    sum_row_batches,
    take_columns,
    take_rows,
    to_dense,
)
from fastadv._threat.models import (
    BoxThreat,
    DirectionsThreat,
    MissingValueThreat,
    RadiiThreat,
    RowwiseThreat,
    Threat,
)
from fastadv._types import Indices, Matrix, Vector
from fastadv._validation.frames import get_column_names

# A nonlinearity below this fraction of the outputs' standard deviation changes no metric's first five digits.
_NONLINEARITY_RTOL = 1e-6
# The rounding error that a function may accumulate in one output, in units of machine precision.
_MAX_ROUNDING_ULPS = 32
# A slope whose relative rounding error exceeds this is estimated again, with a step that is longer by the
# factor below.
_SLOPE_RTOL = 1e-9
_LONG_STEP_FACTOR = 2.0**26
# The step, relative to the magnitude of the values, where the attack allows no change to measure over.
_FALLBACK_RELATIVE_STEP = 1e-6
# Added to the slopes, this gives a sign to those that are zero, and is too small to change any other.
_TIE_BREAK = 1e-150
# A table with fewer rows than this is verified repeatedly, so that each row's set is sampled more densely.
_MIN_RANDOM_POINTS = 128
# The repeats have at most this many entries, so that they cost a wide table no time or memory.
_MAX_REPEATED_ENTRIES = 1 << 14
# The number of rows that are moved to corners of the data's bounding box. Each costs two evaluations.
_N_CORNER_ROWS = 8
# The number of rows inspected for text. It only selects the error message, so a few suffice.
_N_TEXT_CHECK_ROWS = 8


class NonlinearityError(ValueError):
    """The function is not affine along the threat."""


class _MovableColumns(NamedTuple):
    """The movable columns of some rows, (n_rows, n_movable), and the range of each."""

    values: Any
    minimum: Vector
    maximum: Vector


class _VerificationCase(NamedTuple):
    """Some rows, a change to their movable columns, and the output change that the slopes predict."""

    rows: slice | Indices
    change: Any
    expected: Matrix


def _assign_objectives(n_rows: int, n_objectives: int) -> Indices:
    """Assign objectives to rows cyclically. Start with the last: a classifier's first output is constant."""
    return np.arange(n_rows) % n_objectives - 1


def repeat_row(row: Any, n_copies: int) -> Any:
    return take_rows(row, np.zeros(n_copies, dtype=np.intp))


def _check_movable(X: Any, columns: Indices, is_invalid: Any, cause: str) -> None:
    """Raise ValueError naming the first of ``columns`` for which ``is_invalid`` is true."""
    if np.any(is_invalid):
        names = get_column_names(X) or range(X.shape[1])
        name = names[columns[np.argmax(is_invalid)]]
        raise ValueError(
            f"X contains {cause} in column {name!r}, which cannot be moved. "
            "Pass a threat that names only columns of numbers."
        )


def _read_numeric_columns(X: Any, columns: Indices) -> Any:
    """Return the values of ``columns`` of ``X``, or raise ValueError naming a column that contains text."""
    if get_column_names(X) is not None or X.dtype == object:
        sample = np.asarray(take_columns(take_rows(X, slice(_N_TEXT_CHECK_ROWS)), columns), dtype=object)
        has_text = [any(isinstance(entry, str) for entry in column) for column in sample.T]
        _check_movable(X, columns, has_text, "text")
    return get_column_values(X, columns)


def _read_movable_columns(X: Any, columns: Indices) -> _MovableColumns:
    """Read ``columns`` of ``X``. A dense table may contain NaN. An all-NaN column has the range [0, 0]."""
    values = _read_numeric_columns(X, columns)
    if sparse.issparse(values):
        minimum = to_dense(values.min(axis=0)).ravel()
        maximum = to_dense(values.max(axis=0)).ravel()
        cause = "NaN or infinity"
    else:
        is_empty = np.isnan(values).all(axis=0)
        minimum = np.where(is_empty, 0, np.fmin.reduce(values))
        maximum = np.where(is_empty, 0, np.fmax.reduce(values))
        cause = "infinity"
    _check_movable(X, columns, ~(np.isfinite(minimum) & np.isfinite(maximum)), cause)
    return _MovableColumns(values, minimum, maximum)


def _count_missing(X: Any, columns: Indices) -> int:
    return int(np.isnan(to_dense(_read_numeric_columns(X, columns))).sum())


def adapt_to_missing_values(threat: Threat | RowwiseThreat, X: Any) -> Threat | RowwiseThreat:
    """Return ``threat`` as a ``MissingValueThreat`` if a movable value of ``X`` is missing."""
    if isinstance(threat, RowwiseThreat) or sparse.issparse(X):
        return threat
    n_missing, _ = sum_row_batches(X, partial(_count_missing, columns=threat.movable))
    return MissingValueThreat(threat, threat.movable) if n_missing else threat


def _subtract_observed(start: Matrix, end: Matrix) -> Matrix:
    """Return ``end - start``, with zero wherever either is missing."""
    return np.nan_to_num(end - start)


def compute_compressed_changes(evaluate: Callable[[Matrix], Matrix], steps: Any) -> sparse.csr_array | None:
    """Return the change of each output for each of the k ``steps``, (k, n_outputs), from log₂ k evaluations.

    ``evaluate`` maps changes of one row's movable columns to outputs. The steps are numbered from 1, and
    evaluation b takes those whose number has bit b set. So the evaluations in which an output changes spell
    the number of its step. Return None if an output depends on several steps, which it does not after
    scaling, imputing or selecting columns.
    """
    n_steps = steps.shape[0]
    bits = np.arange(n_steps.bit_length())
    has_bit = (np.arange(1, n_steps + 1) >> bits[:, None]) & 1
    start, end, *bit_outputs = evaluate(np.vstack([np.zeros(n_steps), np.ones(n_steps), has_bit]) @ steps)
    is_changed = np.not_equal(bit_outputs, start)
    numbers = 2**bits @ is_changed
    if (is_changed & np.not_equal(bit_outputs, end)).any() or numbers.max() > n_steps:
        return None
    outputs = np.flatnonzero(numbers)
    changes = (end - start)[outputs].astype(np.float64)
    return sparse.csr_array((changes, (numbers[outputs] - 1, outputs)), shape=(n_steps, len(start)))


@dataclass(frozen=True)
class JacobianEstimator(ABC):
    """Estimates a function's slopes by evaluating it on rows perturbed within ``epsilon`` of the threat.

    Step sizes are multiples of the perturbation directions. For a ``RowwiseThreat``, ``rowwise`` holds it
    and ``threat`` holds its enclosing radii.
    """

    threat: Threat
    rowwise: RowwiseThreat | None
    epsilon: float

    @classmethod
    def from_rows(cls, X: Any, threat: Threat | RowwiseThreat, epsilon: float, *fields: Any) -> Self:
        """Create an estimator for rows like those of ``X``. ``fields`` are the fields of the subclass."""
        if isinstance(threat, Threat):
            return cls(threat, None, epsilon, *fields)
        movable = _read_movable_columns(X, threat.movable)
        radii = threat.get_enclosing_radii(np.maximum(-movable.minimum, movable.maximum))
        return cls(radii, threat, epsilon, *fields)

    def to_column_jacobian(self, sensitivity: Matrix) -> Matrix:
        """Convert the ``sensitivity`` to radii into the Jacobian, of shape (n_outputs, n_movable)."""
        return sensitivity[:, self._direction_indices] / self._directions.diagonal()

    @abstractmethod
    def evaluate(self, X: Any, change: Any = None) -> Matrix:
        """Return the outputs, (n_rows, n_outputs), with ``change`` added to the movable columns of ``X``."""

    @abstractmethod
    def make_nonlinearity_error(self, cause: str) -> NonlinearityError:
        """Return the error to raise if the function is not affine, with ``cause`` as its explanation."""

    @property
    def intercept_size(self) -> float:
        """The magnitude of the fixed columns' terms, which add rounding error even if they cancel."""
        return 0.0

    @cached_property
    def _directions(self) -> Any:
        """The perturbation directions on the movable columns, without the zero rows of fixed features."""
        if isinstance(self.threat, DirectionsThreat):
            return self.threat.directions[:, self.threat.movable]
        assert isinstance(self.threat, RadiiThreat)
        return sparse.diags_array(self.threat.radii[self.threat.movable], format="csr")

    @cached_property
    def _direction_indices(self) -> Any:
        """The indices of ``_directions`` among the rows of D."""
        return self.threat.movable if isinstance(self.threat, RadiiThreat) else slice(None)

    def _compute_magnitudes(self, movable: _MovableColumns) -> Vector:
        """Return the magnitude of the rows along each direction, in multiples of that direction."""
        max_abs_values = np.maximum(-movable.minimum, movable.maximum)
        if isinstance(self.threat, RadiiThreat):
            return max_abs_values / self._directions.diagonal()
        squared_norms = np.square(self._directions).sum(axis=1)
        return np.abs(self._directions) @ max_abs_values / np.where(squared_norms > 0, squared_norms, 1)

    def _compute_reachable_range(self, movable: _MovableColumns) -> tuple[Vector, Vector]:
        """Return the minimum and the maximum that an attack with radii can give each movable column."""
        if isinstance(self.rowwise, BoxThreat):
            low, high = self.rowwise.compute_bounds(
                np.array([movable.minimum, movable.maximum]), self.epsilon
            )
            return low.min(axis=0), high.max(axis=0)
        radii = self.epsilon * self._directions.diagonal()
        return movable.minimum - radii, movable.maximum + radii

    def _bound_rounding_error(self, outputs: Matrix, slopes: Matrix, magnitudes: Vector) -> Vector:
        """Bound the rounding error of each output, whose terms may be much larger than their sum."""
        terms = np.abs(outputs).max(axis=0) + np.abs(slopes) @ magnitudes + self.intercept_size
        precision = np.finfo(np.result_type(outputs.dtype, np.float32)).eps
        return _MAX_ROUNDING_ULPS * precision * terms

    def compute_output_changes(self, row: Any, start: Matrix, step_sizes: Vector, directions: Any) -> Matrix:
        """Return the change of ``row``'s outputs from ``start`` at each step, (n_outputs, n_directions)."""
        batch_size = compute_rows_per_call(row)
        changes = []
        for first in range(0, len(step_sizes), batch_size):
            batch = slice(first, first + batch_size)
            change = sparse.diags_array(step_sizes[batch]) @ directions[batch]
            changes.append(self.evaluate(repeat_row(row, change.shape[0]), change) - start)
        return np.vstack(changes).T.astype(np.float64)

    def _choose_step_sizes(self, movable: _MovableColumns, start: Matrix) -> Vector:
        """Return the steps from the values ``start``. For radii they go to the farther end of the range."""
        magnitudes = self._compute_magnitudes(movable)
        step_sizes = np.full(len(magnitudes), self.epsilon)
        if isinstance(self.threat, RadiiThreat):
            down, up = (
                np.array(self._compute_reachable_range(movable)) - start
            ) / self._directions.diagonal()
            step_sizes = np.where(up >= -down, up, down)
        return np.where(
            step_sizes != 0, step_sizes, _FALLBACK_RELATIVE_STEP * np.where(magnitudes > 0, magnitudes, 1)
        )

    def _select_base_row(self, X: Any) -> tuple[_MovableColumns, Any, Matrix]:
        """Return the movable columns of ``X``, the row to measure slopes at, and its movable values."""
        movable = _read_movable_columns(X, self.threat.movable)
        # Copies of the row with the fewest stored entries take the least memory.
        index = int(np.diff(X.indptr).argmin()) if sparse.issparse(X) else 0
        row = take_rows(X, slice(index, index + 1))
        values = to_dense(movable.values[index : index + 1])
        if np.isnan(values).any():  # a missing value has no slope
            values = np.where(np.isnan(values), movable.minimum, values)
            row = replace_columns(row, self.threat.movable, values)
        return movable, row, values

    def estimate_sensitivity(self, X: Any) -> Matrix:
        """Estimate the slopes at one row of ``X``, with shape (n_outputs, n_directions)."""
        movable, row, values = self._select_base_row(X)
        magnitudes = self._compute_magnitudes(movable)
        step_sizes = self._choose_step_sizes(movable, values)
        start = self.evaluate(row)
        changes = self.compute_output_changes(row, start, step_sizes, self._directions)
        rounding_error = self._bound_rounding_error(start, changes / step_sizes, magnitudes)[:, None]

        # The function may be nonlinear or fail far from the data, so a long step must match the short one.
        imprecise = np.flatnonzero(np.abs(changes).max(axis=0) * _SLOPE_RTOL < rounding_error.max())
        if len(imprecise):
            long_steps = (
                _LONG_STEP_FACTOR * np.maximum(np.maximum(np.abs(step_sizes), magnitudes), 1)[imprecise]
            )
            with suppress(ValueError):
                long_changes = self.compute_output_changes(
                    row, start, long_steps, self._directions[imprecise]
                )
                rescaled_changes = long_changes * (step_sizes[imprecise] / long_steps)
                agrees = (np.abs(rescaled_changes - changes[:, imprecise]) <= rounding_error).all(axis=0)
                if isinstance(self.threat, DirectionsThreat):
                    # The terms of a direction's columns can cancel, and their rounding grows with the step.
                    growth = long_steps / np.maximum(np.abs(step_sizes), magnitudes)[imprecise]
                    long_changes[np.abs(long_changes) <= growth * rounding_error / _MAX_ROUNDING_ULPS] = 0
                changes[:, imprecise[agrees]] = long_changes[:, agrees]
                step_sizes[imprecise[agrees]] = long_steps[agrees]
        n_directions = X.shape[1] if isinstance(self.threat, RadiiThreat) else len(step_sizes)
        sensitivity = np.zeros((len(changes), n_directions))
        sensitivity[:, self._direction_indices] = np.where(
            np.abs(changes) > rounding_error, changes / step_sizes, 0
        )
        return sensitivity

    def _iter_attack_cases(
        self, movable: _MovableColumns, sample: Indices, slopes: Matrix, random: Any
    ) -> Iterator[_VerificationCase]:
        """Yield the worst-case perturbations of the outputs, and a random one within each row's own set.

        The slopes come from one row. A row whose slopes differ almost surely fails the random case.
        """
        n_selected = len(sample)
        # A direction without an effect on one row may have one on others, so it is perturbed both ways too.
        tie_breaks = _TIE_BREAK * random.choice([-1.0, 1.0], slopes.shape)
        if self.rowwise is not None:
            values = to_dense(movable.values[sample])
            jacobian = slopes / self._directions.diagonal()
            objective = (jacobian + tie_breaks)[_assign_objectives(n_selected, len(slopes))]
            first, second = (
                _subtract_observed(
                    values, self.rowwise.compute_worst_case_values(values, signed, self.epsilon)
                )
                for signed in (objective, -objective)
            )
            changes = [first, second, first + random.random(values.shape) * (second - first)]
            if self.threat.norm == 2:
                random_objective = random.normal(size=values.shape) / self._directions.diagonal()
                attacked = self.rowwise.compute_worst_case_values(values, random_objective, self.epsilon)
                changes[-1] = random.random((n_selected, 1)) * _subtract_observed(values, attacked)
            for change in changes:
                yield _VerificationCase(sample, change, change @ jacobian.T)
            return
        unit_ball = RadiiThreat(np.ones(slopes.shape[1]), self.threat.norm)
        assignment = _assign_objectives(n_selected, len(slopes))
        worst_coef = self.epsilon * unit_ball.compute_worst_case_perturbation(slopes + tie_breaks)
        for signed in (worst_coef, -worst_coef):
            yield _VerificationCase(
                sample, (signed @ self._directions)[assignment], (signed @ slopes.T)[assignment]
            )
        random_coef = random.uniform(-self.epsilon, self.epsilon, (n_selected, slopes.shape[1]))
        if self.threat.norm == 2:
            lengths = self.epsilon * random.random((n_selected, 1))
            random_coef = lengths * unit_ball.compute_worst_case_perturbation(random_coef)
        # The range cases cover both signs of radii, but not of directions.
        for signed in (random_coef, -random_coef)[: 1 + isinstance(self.threat, DirectionsThreat)]:
            yield _VerificationCase(sample, signed @ self._directions, signed @ slopes.T)

    def _iter_range_cases(
        self, movable: _MovableColumns, slopes: Matrix, random: Any
    ) -> Iterator[_VerificationCase]:
        """Yield cases that permute the movable values among rows, and move a few rows to corners."""
        values = movable.values
        jacobian = (slopes / self._directions.diagonal()).T
        permuted = values[random.permutation(values.shape[0])]
        if sparse.issparse(values):  # the attack cases may cover only a sample of these rows
            rows, change = slice(None), permuted - values
        else:
            rows = slice(_MIN_RANDOM_POINTS)
            change = _subtract_observed(values[rows], permuted[rows])
        yield _VerificationCase(rows, change, change @ jacobian)
        corner_rows = slice(_N_CORNER_ROWS)
        start = to_dense(values[corner_rows])
        low, high = self._compute_reachable_range(movable)
        is_high = random.random(start.shape) < 0.5
        for corner in (np.where(is_high, high, low), np.where(is_high, low, high)):
            change = _subtract_observed(start, corner)
            yield _VerificationCase(corner_rows, change, change @ jacobian)

    def evaluate_and_verify(self, X: Any, sensitivity: Matrix) -> Matrix:
        """Return the outputs on ``X``. Raise ValueError if perturbed rows disagree with ``sensitivity``."""
        movable = _read_movable_columns(X, self.threat.movable)
        slopes = sensitivity[:, self._direction_indices]
        outputs = self.evaluate(X)
        tolerance = self._bound_rounding_error(
            outputs, slopes, self._compute_magnitudes(movable) + self.epsilon
        )
        tolerance += _NONLINEARITY_RTOL * (outputs.std(axis=0) + self.epsilon * np.abs(slopes).max(axis=1))

        random = np.random.default_rng(0)
        n_rows, n_columns = movable.values.shape
        n_repeats = max(1, min(_MIN_RANDOM_POINTS, _MAX_REPEATED_ENTRIES // X.shape[1]) // n_rows)
        repeated = np.tile(np.arange(n_rows), n_repeats)
        # An attack makes a sparse row dense, so the rows are subsampled to bound the memory.
        sample = repeated[:: max(1, n_rows * n_columns // ENTRIES_PER_CALL)]
        cases = list(self._iter_attack_cases(movable, sample, slopes, random))
        if isinstance(self.threat, RadiiThreat):
            cases += self._iter_range_cases(movable, slopes, random)
        # All cases share one call, since a pipeline's cost is often per call and not per row.
        rows = np.concatenate([np.arange(X.shape[0])[case.rows] for case in cases])
        if sparse.issparse(X):
            change = sparse.vstack([sparse.csr_array(case.change) for case in cases])
        else:
            change = np.vstack([case.change for case in cases])
        changes = self.evaluate(take_rows(X, rows), change) - outputs[rows]

        expected = np.vstack([case.expected for case in cases])
        excess = np.abs(changes - expected) - tolerance - _NONLINEARITY_RTOL * np.abs(expected)
        if excess.max() > 0:
            worst = excess.argmax()
            raise self.make_nonlinearity_error(
                "Its slope differs between rows, or within the attack's reach: a perturbation "
                f"changed its output by {changes.flat[worst]:.6g}, where its slopes give "
                f"{expected.flat[worst]:.6g}."
            )
        return outputs
