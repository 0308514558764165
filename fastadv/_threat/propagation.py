"""Propagate a threat from a raw table to the output of a fitted transformer.

A transformer with Jacobian J maps the perturbation Dᵀu to JDᵀu. Under an ℓ₂ budget these are directions
again. Under ℓ∞ they are radii, or a box for each row, only if no input column affects two outputs.

Under ℓ∞ the transformer need not be affine, if it is additive in the movable columns. A row's box is then the
bounding box of the features that it can reach, in the basis that ``feature_basis`` chooses.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numpy as np
from scipy import sparse

from fastadv._data.boxes import RowBoxes
from fastadv._data.tables import (
    ENTRIES_PER_CALL,
    add_to_columns,
    iter_row_slices,
    take_rows,
    to_dense,
)
from fastadv._linalg.limits import check_memory
from fastadv._threat.box_centers import (
    EmptyThreatError,
    changes_to_boxes,
    check_single_epsilon,
    compute_row_boxes,
    get_training_epsilon,
)
from fastadv._threat.candidates import CandidateSearch, collect_swap_levels, search_candidates
from fastadv._threat.feature_basis import choose_basis
from fastadv._threat.fitted_steps import get_column_name, has_breakpoints
from fastadv._threat.jacobian import (
    JacobianEstimator,
    NonlinearityError,
    adapt_to_missing_values,
    compute_compressed_changes,
    repeat_row,
)
from fastadv._threat.models import (
    BoxThreat,
    DirectionsThreat,
    MissingValueThreat,
    RadiiThreat,
    Threat,
)
from fastadv._threat.parsing import is_ambiguous_row
from fastadv._types import Array, Indices, Matrix, Vector
from fastadv._validation.arrays import to_numeric_array
from fastadv._validation.parameters import check_grid

# The boxes of all rows are dense, and about this many arrays of their size exist at once.
_BOX_COPIES = 6
# With fewer movable columns than this, perturbing one at a time is as fast as compressed differences.
_MIN_COMPRESSED_COLUMNS = 128
# The basis is chosen on about this many rows, which suffice to find the shape of each column's outputs.
_N_BASIS_ROWS = 2000
# A row has about this many candidate values in each column, which determines the rows per batch.
_TYPICAL_CANDIDATE_COUNT = 8
# A change of a feature below this many units of machine precision of its terms is rounding error.
_MAX_ROUNDING_ULPS = 32


@dataclass(frozen=True)
class _TransformerJacobian(JacobianEstimator):
    """A ``JacobianEstimator`` for the output columns of a fitted ``transformer``."""

    transformer: Any
    projection: Vector | None = None  # if given, the only output is this combination of the columns

    def make_nonlinearity_error(self, cause: str) -> NonlinearityError:
        return NonlinearityError(
            "The transformer must be affine (linear plus a constant) along the threat, but this "
            f"{type(self.transformer).__name__} is not. {cause} "
            "Remove from threat the columns in which it is nonlinear, or use norm=np.inf."
        )

    def evaluate(self, X: Any, change: Any = None) -> Matrix:
        try:
            with np.errstate(all="ignore"):
                transformed = self.transformer.transform(add_to_columns(X, self.threat.movable, change))
        except Exception as error:
            raise self.make_nonlinearity_error(
                f"It failed on a perturbed row: {str(error).rstrip('.')}."
            ) from error
        numbers = to_numeric_array(transformed, "The transformer's output")
        # Keep float32, since the dtype determines the tolerance for rounding error.
        outputs = to_dense(numbers).astype(np.result_type(numbers.dtype, np.float32))
        if not np.isfinite(outputs).all():
            raise self.make_nonlinearity_error("Its output is not finite on every perturbed row.")
        return (
            outputs if self.projection is None else (outputs @ self.projection[:, None]).astype(outputs.dtype)
        )

    def estimate_verified_sensitivity(self, X: Any, n_outputs: int) -> Matrix:
        check_memory(
            3.0 * n_outputs * X.shape[1], f"Propagating the threat to {n_outputs:,} transformed columns"
        )
        sensitivity = self.estimate_sensitivity(X)
        self.evaluate_and_verify(X, sensitivity)
        return sensitivity

    def estimate_slopes(self, X: Any, n_outputs: int) -> sparse.csr_array:
        """Return the verified slopes with respect to the movable columns of ``X``, (n_movable, n_outputs)."""
        if len(self.threat.movable) >= _MIN_COMPRESSED_COLUMNS:
            with suppress(ValueError):  # the uncompressed differences report the cause
                slopes = self._estimate_compressed_slopes(X)
                if slopes is not None:
                    return slopes
        return sparse.csr_array(self.to_column_jacobian(self.estimate_verified_sensitivity(X, n_outputs)).T)

    def _estimate_compressed_slopes(self, X: Any) -> sparse.csr_array | None:
        """Do ``estimate_slopes`` with no dense Jacobian. Return None if an output depends on two columns."""
        movable, row, values = self._select_base_row(X)
        radii = self._directions.diagonal()
        steps = np.ravel((values + self._choose_step_sizes(movable, values) * radii) - values)  # as rounded
        changes = compute_compressed_changes(
            lambda change: self.evaluate(repeat_row(row, len(change)), change), sparse.diags_array(steps)
        )
        if changes is None or not steps.all():
            return None
        slopes = sparse.csr_array(sparse.diags_array(1 / steps) @ changes)
        # Verify a random combination of the outputs, in which each output has about the same weight.
        scales = abs(changes).sum(axis=0)
        projection = np.random.default_rng(0).normal(size=len(scales)) / np.where(scales > 0, scales, 1)
        sensitivity = np.zeros((1, X.shape[1]))
        sensitivity[0, self.threat.movable] = radii * (slopes @ projection)
        replace(self, projection=projection).evaluate_and_verify(X, sensitivity)
        return slopes


def _create_jacobian_estimator(
    transformer: Any, X: Any, n_outputs: int, threat: Threat | BoxThreat, epsilon: float
) -> tuple[_TransformerJacobian, Any]:
    """Return the estimator for ``transformer``, and the evenly spaced rows of ``X`` to verify it on."""
    n_entries = X.shape[0] * max(n_outputs, X.shape[1])
    sample = take_rows(X, np.arange(0, X.shape[0], 1 + n_entries // ENTRIES_PER_CALL))
    return _TransformerJacobian.from_rows(
        sample, adapt_to_missing_values(threat, sample), epsilon, transformer
    ), sample


def _check_separable(slopes: sparse.csr_array, movable: Indices, X: Any) -> None:
    """Raise ValueError if a column affects several outputs. ``slopes`` has shape (n_movable, n_outputs)."""
    counts = slopes.count_nonzero(axis=1)
    if counts.max() > 1:
        index = int(movable[counts.argmax()])
        name = get_column_name(X, index)
        raise ValueError(
            f"The transformer mixes the columns of an ℓ∞ threat: it spreads {name!r} over {counts.max()} "
            "outputs, where its moves are no longer a box. Pass that column through, or only scale it. "
            "Radii with norm=2 can be propagated through any affine step."
        )


def check_nonzero_effect(has_effect: bool) -> None:
    if not has_effect:
        raise EmptyThreatError(
            "The transformer drops every column that the threat moves, or no allowed change affects its "
            "output, so no attack is left. Use a plain Pipeline, with epsilon=0."
        )


def propagate_threat(transformer: Any, X: Any, n_outputs: int, threat: Threat, epsilon: float) -> Array:
    """Return the radii or directions on the output of ``transformer`` that are equivalent to ``threat``."""
    estimator, sample = _create_jacobian_estimator(transformer, X, n_outputs, threat, epsilon)
    if isinstance(threat, DirectionsThreat):
        sensitivity = estimator.estimate_verified_sensitivity(sample, n_outputs)
        if isinstance(estimator.rowwise, MissingValueThreat):  # the slopes are per column
            sensitivity = estimator.to_column_jacobian(sensitivity) @ threat.directions[:, threat.movable].T
        directions = sparse.csr_array(sensitivity.T)
    else:
        assert isinstance(threat, RadiiThreat)
        directions = sparse.diags_array(threat.radii[threat.movable]) @ estimator.estimate_slopes(
            sample, n_outputs
        )
    check_nonzero_effect(directions.count_nonzero() > 0)
    if threat.norm != 2:
        _check_separable(directions, threat.movable, X)
        return abs(directions).sum(axis=0)
    if directions.count_nonzero(axis=1).max() == 1:
        return np.sqrt(directions.power(2).sum(axis=0))
    dense = directions.toarray()
    if is_ambiguous_row(dense):
        return -dense  # the same threat, in the form that check_threat accepts as a direction
    # The threat depends only on DᵀD, so the triangular factor of D is equivalent and has fewer rows.
    return np.linalg.qr(dense, mode="r") if len(dense) > n_outputs else dense


class BoxMap(Protocol):
    """Computes each raw row's box in the features ``transformer.transform(X) @ basis``."""

    @property
    def basis(self) -> sparse.csr_array | None: ...

    @property
    def is_centered(self) -> bool:
        """Whether every box is centered on its row, and grows in proportion to ε."""
        ...

    def compute_boxes(self, X: Any) -> RowBoxes: ...


@dataclass(frozen=True)
class AffineBoxMap:
    """Boxes through constant ``slopes``, (n_columns, n_outputs), with at most one nonzero in each row."""

    threat: BoxThreat
    epsilon: float
    slopes: sparse.csr_array

    basis = None

    @property
    def is_centered(self) -> bool:
        return self.threat.is_centered

    def compute_boxes(self, X: Any) -> RowBoxes:
        check_memory(_BOX_COPIES * float(X.shape[0]) * len(self.threat.columns), "A box for each row of X")
        raw = compute_row_boxes(self.threat, X, self.epsilon)
        columns = np.unique(self.slopes.indices).astype(np.intp)
        slopes = self.slopes[:, columns]
        return RowBoxes(
            self.slopes.shape[1], columns, raw.center_offsets @ slopes, raw.half_widths @ abs(slopes)
        )


def _create_affine_box_map(
    transformer: Any, X: Any, n_outputs: int, threat: BoxThreat, epsilon: Any
) -> AffineBoxMap:
    estimator, sample = _create_jacobian_estimator(
        transformer, X, n_outputs, threat, _get_max_epsilon(epsilon)
    )
    slopes = estimator.estimate_slopes(sample, n_outputs)
    check_nonzero_effect(slopes.count_nonzero() > 0)
    _check_separable(slopes, threat.movable, X)
    return AffineBoxMap(threat, get_training_epsilon(threat, epsilon), slopes)


@dataclass(frozen=True)
class BoundingBoxMap:
    """The bounding boxes of the features that each row can reach through a nonlinear ``transformer``."""

    transformer: Any
    threat: BoxThreat
    epsilon: float
    levels: list[list[Any] | None]  # of each swapped column, as found in the training rows
    magnitudes: Vector  # of the terms of each feature, which determine its rounding error
    basis: sparse.csr_array | None = None

    is_centered = False

    def _evaluate(self, X: Any) -> Matrix:
        """Return the features plus a constant, so that canceling terms do not hide their rounding error."""
        output = to_numeric_array(self.transformer.transform(X), "The transformer's output")
        features = to_dense(output if self.basis is None else output @ self.basis)
        return (features + 2 * self.magnitudes).astype(np.result_type(output.dtype, np.float32), copy=False)

    def search(self, X: Any) -> CandidateSearch:
        return search_candidates(
            self._evaluate, [self.transformer], X, self.threat, self.epsilon, levels=self.levels
        )

    def compute_boxes(self, X: Any) -> RowBoxes:
        n_rows, n_features = X.shape[0], len(self.magnitudes)
        if self.epsilon == 0:  # nothing moves, so any nonzero width gives the same fit
            return RowBoxes(n_features, np.arange(1), np.zeros((n_rows, 1)), np.ones((n_rows, 1)))
        decreases: list[sparse.csr_array] = []
        increases: list[sparse.csr_array] = []
        for rows in iter_row_slices(n_rows, _TYPICAL_CANDIDATE_COUNT * n_features):
            search = self.search(take_rows(X, rows))
            rounding_error = _MAX_ROUNDING_ULPS * search.evaluator.precision * self.magnitudes
            for batches, changes in zip((decreases, increases), search.compute_max_changes(), strict=True):
                batches.append(sparse.csr_array(np.where(changes > rounding_error, changes, 0)))
        decrease, increase = sparse.vstack(decreases), sparse.vstack(increases)
        columns = np.union1d(decrease.indices, increase.indices).astype(np.intp)
        check_memory(_BOX_COPIES * float(n_rows) * len(columns), "A box for each row of X")
        return changes_to_boxes(
            n_features, columns, decrease[:, columns].toarray(), increase[:, columns].toarray(), self.epsilon
        )


def _create_bounding_box_map(
    transformer: Any, X: Any, output: Any, threat: BoxThreat, epsilon: Any, has_intercept: bool
) -> BoundingBoxMap:
    """Choose the basis for the ``output`` of ``transformer`` on ``X``, and return the map to its boxes."""
    output = to_numeric_array(output, "The transformer's output")
    magnitudes = np.ravel(to_dense(abs(output).max(axis=0)))
    levels = collect_swap_levels([transformer], X, threat)
    box_map = BoundingBoxMap(transformer, threat, check_single_epsilon(epsilon), levels, magnitudes)
    if box_map.epsilon == 0:
        return box_map
    sample = take_rows(X, np.arange(0, X.shape[0], 1 + X.shape[0] // _N_BASIS_ROWS))
    columns = box_map.search(sample).columns
    is_affected = np.array([candidates.changes.any(axis=0) for candidates in columns])
    shares_outputs = is_affected[:, is_affected.sum(axis=0) > 1].any(axis=1)
    indices = np.array([candidates.column for candidates in columns])
    _check_separable(sparse.csr_array(is_affected & shares_outputs[:, None]), indices, X)
    basis = choose_basis(columns, output, has_intercept)
    return box_map if basis is None else replace(box_map, basis=basis, magnitudes=magnitudes @ abs(basis))


def _get_max_epsilon(epsilon: Any) -> float:
    """Return the largest value of the user's ``epsilon``. For "auto" it is not yet known, so 0."""
    return 0.0 if isinstance(epsilon, str) else float(check_grid(epsilon, "epsilon").max())


def propagate_training_threat(
    transformer: Any, X: Any, output: Any, threat: Threat | BoxThreat, epsilon: Any, has_intercept: bool
) -> Array | BoxMap:
    """Return radii or directions for the ``output`` of ``X`` if all rows share them, and else a ``BoxMap``.

    ``epsilon`` is a number, several numbers or "auto". ``has_intercept`` refers to the model to be trained.
    """
    n_outputs = np.shape(output)[1]
    max_epsilon = _get_max_epsilon(epsilon)
    if isinstance(threat, Threat) and threat.norm == 2:
        return propagate_threat(transformer, X, n_outputs, threat, max_epsilon)
    boxes = BoxThreat.from_radii(threat) if isinstance(threat, RadiiThreat) else cast(BoxThreat, threat)
    # Slopes cannot be verified in a column that ``where`` fixes in all of X, but other rows may move in it.
    has_fixed_column = boxes.has_conditions and np.isnan(boxes.read_values(X)).all(axis=0).any()
    if not (boxes.swaps or has_fixed_column or has_breakpoints([transformer], X, boxes, max_epsilon)):
        with suppress(NonlinearityError):
            if isinstance(threat, RadiiThreat):
                return propagate_threat(transformer, X, n_outputs, threat, max_epsilon)
            return _create_affine_box_map(transformer, X, n_outputs, boxes, epsilon)
    return _create_bounding_box_map(transformer, X, output, boxes, epsilon, has_intercept)
