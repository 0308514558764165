"""The exact range of a function that is additive in the columns that an ℓ∞ threat can change.

With the fixed columns held, let the function be f(x) = c + Σⱼ fⱼ(xⱼ), where c and each fⱼ may differ between
rows. Its maximum over a row's box is c + Σⱼ max fⱼ, so each column is searched separately. The candidates of
a column are a finite set of values, for each row, that contains the minimizer and the maximizer of fⱼ:

- the allowed levels of a ``Swap``, or all values of a short integer range;
- the ends of the interval of a ``Move``, and both sides of each breakpoint of the fitted steps;
- the turning points between those. They are first located on a fine grid for one row, which finds them for
  all rows if the shape of fⱼ is the same in each. Every row is then sampled between its candidates, and any
  remaining turning point is located for that row.

Additivity is verified on every row, by changing all columns at once. A user-defined step can only be sampled,
so a peak of such a step that is narrower than the grid can be missed.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastadv._data.tables import (
    add_to_columns,
    compute_rows_per_call,
    get_column_values,
    get_first_rows,
    replace_columns,
    replace_levels,
    take_rows,
    to_dense,
)
from fastadv._linalg.limits import check_memory
from fastadv._threat.fitted_steps import (
    ColumnTrace,
    MovableColumn,
    Points,
    UndefinedOutputError,
    expand_counts,
    find_encoder_levels,
    get_column_name,
    iter_leaf_steps,
    make_extremes_error,
    make_movable_columns,
    make_undefined_error,
    trace_column,
)
from fastadv._threat.models import BoxThreat, read_levels
from fastadv._types import Array, Indices, Mask, Matrix, Vector
from fastadv._validation.arrays import is_dask

# The rounding error that a function may accumulate in one output, in units of machine precision.
_MAX_ROUNDING_ULPS = 32
# A deviation from additivity or linearity below this fraction of the outputs' scale is accepted.
_MODEL_RTOL = 1e-6
# Differences below this fraction of the outputs' scale are ignored when turning points are located.
_EXTREME_RTOL = 1e-10
# An integer range of at most this many steps costs less to enumerate than to search.
_MAX_ENUMERATED_STEPS = 12
# The slope at each end of a segment is measured over this fraction of it.
_END_FRACTION = 1e-4
# A segment narrower than this, relative to its values, lies between the two sides of a breakpoint.
_MIN_RELATIVE_WIDTH = 1e-10
# The number of points of the fine grid, and its minimum for each segment.
_N_GRID_POINTS = 512
_MIN_SEGMENT_POINTS = 32
# More turning points than this in one segment of the fine grid suggest others between its points.
_MAX_GRID_TURNS = 32
# Each refinement evaluates at least this many points in a bracket, which shrinks it by a factor of 4.
_MIN_REFINEMENT_POINTS = 9
# This many refinements shrink a bracket to rounding error, as an extreme at a jump requires.
_MAX_REFINEMENTS = 24
# Additivity is verified on at least this many random combinations, so that a few rows are tested well.
_MIN_RANDOM_COMBINATIONS = 128
# It is also verified after this many columns, so that a wide model that mixes all of them fails early.
_N_EARLY_CHECK_COLUMNS = 8
# A movable value takes at least its interval, and three candidates with a row, a value and a change each.
_MIN_ENTRIES_PER_VALUE = 12.0


@dataclass(frozen=True)
class ColumnCandidates:
    """The candidate values of one column, and the ``changes`` in the outputs that each causes alone.

    ``rows`` is ascending. The first candidate of each row leaves it unchanged, and its value is not used.
    ``trace`` is None for a column with a ``Swap``.
    """

    column: int
    trace: ColumnTrace | None
    rows: Indices
    values: Array
    changes: Matrix

    @cached_property
    def starts(self) -> Indices:
        """The index of each row's first candidate."""
        return np.flatnonzero(np.diff(self.rows, prepend=-1))

    def compute_maxima(self, objective: Array) -> Array:
        """Return each row's maximum of ``objective``, which has one entry or row per candidate."""
        return np.maximum.reduceat(objective, self.starts)

    def find_maximizers(self, objective: Vector) -> Indices:
        """Return the index of each row's first candidate that maximizes ``objective``."""
        is_maximum = objective == self.compute_maxima(objective)[self.rows]
        return np.minimum.reduceat(
            np.where(is_maximum, np.arange(len(objective)), len(objective)), self.starts
        )


@dataclass(frozen=True)
class _Evaluator:
    """Evaluates ``function`` on changed copies of the rows of ``X``, whose own outputs are ``baseline``."""

    function: Callable[[Any], Matrix]
    X: Any
    baseline: Matrix
    precision: float

    @cached_property
    def _baseline_std(self) -> Vector:
        return self.baseline.std(axis=0)

    def compute_tolerance(self, rows: Indices, magnitudes: Matrix, rtol: float) -> Matrix:
        """Return the tolerance for changes of the given ``magnitudes`` in the outputs of ``rows``."""
        scales = self._baseline_std + magnitudes
        return rtol * scales + _MAX_ROUNDING_ULPS * self.precision * (np.abs(self.baseline[rows]) + scales)

    def compute_changes(
        self, rows: Indices, make_table: Callable[[slice], Any], columns: list[int]
    ) -> Matrix:
        """Return the changes in the outputs of ``rows``. ``make_table`` returns a changed batch of them."""
        changes = -self.baseline[rows]
        batch_size = compute_rows_per_call(self.X)
        for start in range(0, len(rows), batch_size):
            batch = slice(start, start + batch_size)
            table = make_table(batch)
            try:
                with np.errstate(all="ignore"):
                    changes[batch] += self.function(table)
            except Exception as error:
                raise make_undefined_error(self.X, columns, error) from error
        if not np.isfinite(changes).all():
            raise make_undefined_error(self.X, columns, "its output is not finite")
        return changes

    def evaluate_points(self, column: MovableColumn, rows: Indices, values: Array) -> Array:
        """Return the changes at ``values``, of shape (n,) or (n, n_points), with a last axis of outputs."""
        all_rows = np.repeat(rows, np.prod(values.shape[1:], dtype=np.intp))
        all_values = values.ravel()
        changes = self.compute_changes(
            all_rows, lambda batch: column.make_table(all_rows[batch], all_values[batch]), [column.index]
        )
        return changes.reshape(*values.shape, self.baseline.shape[1])

    def collect_candidates(
        self, column: int, trace: ColumnTrace | None, rows: Indices, values: Array, changes: Matrix
    ) -> ColumnCandidates:
        """Sort the candidates by row, after one for each row that leaves it unchanged."""
        n_rows = len(self.baseline)
        rows = np.append(np.arange(n_rows), rows)
        order = np.argsort(rows, kind="stable")
        values = np.append(np.full(n_rows, np.nan, dtype=values.dtype), values)
        changes = np.vstack([np.zeros_like(self.baseline), changes])
        return ColumnCandidates(column, trace, rows[order], values[order], changes[order])


class _Brackets(NamedTuple):
    """Intervals, each of which contains a maximum of ``signs`` times one output of one row."""

    rows: Indices
    outputs: Indices
    signs: Vector
    left: Vector
    right: Vector


def _merge_points(parts: list[Points]) -> Points:
    """Return the distinct points of ``parts``, sorted by row and then by value."""
    rows, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    order = np.lexsort((values, rows))
    rows, values = rows[order], values[order]
    is_new = (np.diff(rows, prepend=-1) != 0) | (np.diff(values, prepend=np.nan) != 0)
    return Points(rows[is_new], values[is_new])


def _get_ends(column: MovableColumn) -> Points:
    rows = column.rows
    return Points(np.tile(rows, 2), np.append(column.low[rows], column.high[rows]))


def _select_reachable(column: MovableColumn, values: Vector) -> Points:
    """Pair each row with those of the ascending ``values`` that lie in its interval."""
    rows = column.rows
    first = np.searchsorted(values, column.low[rows])
    positions, offsets = expand_counts(np.searchsorted(values, column.high[rows], side="right") - first)
    return Points(rows[positions], values[first[positions] + offsets])


def _bracket_turns(rows: Indices, grid: Matrix, changes: Array, tolerance: Matrix) -> tuple[_Brackets, int]:
    """Bracket the turning points of ``changes``, (n_segments, n_points, n_outputs), sampled on ``grid``.

    Also return the largest number of them in one segment and output.
    """
    increments = np.moveaxis(np.diff(changes, axis=1), 1, -1)
    # A plateau has no significant increment, so the increments on both sides of it become neighbors.
    segments, outputs, steps = np.nonzero(np.abs(increments) > tolerance[..., None])
    signs = np.sign(increments[segments, outputs, steps])
    curves = segments * changes.shape[-1] + outputs
    turns = np.flatnonzero((np.diff(curves) == 0) & (np.diff(signs) != 0))
    segments = segments[turns]
    left = grid[segments, steps[turns]]
    right = grid[segments, steps[turns + 1] + 1]
    max_turns = np.unique_counts(curves[turns]).counts.max(initial=0)
    return _Brackets(rows[segments], outputs[turns], signs[turns], left, right), int(max_turns)


def _bracket_cubic_turns(rows: Indices, grid: Matrix, changes: Array, tolerance: Matrix) -> _Brackets:
    """Bracket the pairs of turning points of cubics, which can both lie between two points of ``grid``.

    The values and slopes at the ends of a segment determine a cubic. With s from 0 to 1, its slope is
    ``start_slope + linear·s + quadratic·s²``. If that has the opposite sign at its vertex to that at both
    ends, there is one turning point on each side of the vertex.
    """
    start_slope = (changes[:, 1] - changes[:, 0]) / _END_FRACTION
    end_slope = (changes[:, -1] - changes[:, -2]) / _END_FRACTION
    quadratic = 3 * (start_slope + end_slope) - 6 * (changes[:, -1] - changes[:, 0])
    linear = end_slope - start_slope - quadratic
    vertex = np.divide(-linear, 2 * quadratic, out=np.zeros_like(linear), where=quadratic != 0)
    signs = np.sign(start_slope)
    is_reversed = signs * (start_slope + linear * vertex / 2) < -tolerance / _END_FRACTION
    segments, outputs = np.nonzero(is_reversed & (signs * end_slope > 0) & (vertex > 0) & (vertex < 1))
    start, end = grid[segments, 0], grid[segments, -1]
    middle = start + vertex[segments, outputs] * (end - start)
    signs = signs[segments, outputs]
    return _Brackets(
        np.tile(rows[segments], 2),
        np.tile(outputs, 2),
        np.append(signs, -signs),
        np.append(start, middle),
        np.append(middle, end),
    )


def _refine_brackets(evaluator: _Evaluator, column: MovableColumn, brackets: _Brackets) -> Points:
    """Locate the maximum in each bracket, by repeatedly narrowing a grid to the neighbors of its best point.

    Unlike a parabolic search, this also converges at a jump or a kink, and needs few calls for few brackets.
    """
    rows, outputs, signs, left, right = brackets
    left, right = left.copy(), right.copy()
    maximizers = np.empty(len(rows))
    active = np.arange(len(rows))
    for _ in range(_MAX_REFINEMENTS):
        if not len(active):
            break
        n_points = max(_MIN_REFINEMENT_POINTS, _N_GRID_POINTS // len(active))
        grid = np.linspace(left[active], right[active], n_points, axis=1)
        changes = evaluator.evaluate_points(column, rows[active], grid)
        tolerance = evaluator.compute_tolerance(rows[active], np.abs(changes).max(axis=1), _EXTREME_RTOL)
        positions = np.arange(len(active))
        objective = signs[active, None] * changes[positions, :, outputs[active]]
        best = objective.argmax(axis=1)
        neighbors = np.clip([best - 1, best + 1], 0, n_points - 1)
        maximizers[active] = grid[positions, best]
        left[active], right[active] = grid[positions, neighbors]
        drop = objective[positions, best] - objective[positions, neighbors].min(axis=0)
        active = active[drop > tolerance[positions, outputs[active]]]
    return Points(rows, maximizers)


@dataclass(frozen=True)
class _IntervalSearch:
    """Finds the candidates of a column with a ``Move``."""

    evaluator: _Evaluator
    trace: ColumnTrace

    def _find_segments(self, nodes: Points, node_changes: Matrix) -> Indices:
        """Return the indices of the ``nodes`` from which the interval to the next one must be sampled."""
        left, right = nodes.values[:-1], nodes.values[1:]
        magnitudes = np.abs([left, right, self.trace.column.values[nodes.rows[1:]]]).max(axis=0)
        is_segment = (np.diff(nodes.rows) == 0) & (right - left > _MIN_RELATIVE_WIDTH * magnitudes)
        if self.trace.leaf_inputs and self.trace.degree <= 1 and self.trace.irregular_step is None:
            is_segment &= np.diff(node_changes, axis=0).any(axis=1)  # the output is constant within a bin
        return np.flatnonzero(is_segment)

    def _find_turning_points(
        self, nodes: Points, node_changes: Matrix, segments: Indices, fractions: Vector, max_turns: int
    ) -> Points:
        """Sample the ``segments`` at the inner ``fractions``, and locate the turning points that appear."""
        column = self.trace.column
        rows = nodes.rows[segments]
        fractions = np.concatenate([[0, _END_FRACTION], fractions, [1 - _END_FRACTION, 1]])
        grid = np.outer(nodes.values[segments], 1 - fractions) + np.outer(
            nodes.values[segments + 1], fractions
        )
        inner_changes = self.evaluator.evaluate_points(column, rows, grid[:, 1:-1])
        first, last = node_changes[segments, None], node_changes[segments + 1, None]
        changes = np.concatenate([first, inner_changes, last], axis=1)
        magnitudes = np.abs(changes).max(axis=1)
        if self.trace.irregular_step is not None:
            deviations = np.abs(changes - first - fractions[:, None] * (last - first)).max(axis=1)
            if (deviations > self.evaluator.compute_tolerance(rows, magnitudes, _MODEL_RTOL)).any():
                cause = f"the output is not affine in it, and passes through {self.trace.irregular_step}"
                raise make_extremes_error(column.X, column.index, cause)
            return Points(rows[:0], np.empty(0))
        tolerance = self.evaluator.compute_tolerance(rows, magnitudes, _EXTREME_RTOL)
        brackets, n_turns = _bracket_turns(rows, grid, changes, tolerance)
        if n_turns > max_turns:
            raise make_extremes_error(column.X, column.index, "the output oscillates along it")
        if self.trace.degree == 3 and len(fractions) < _MIN_SEGMENT_POINTS:
            cubic_brackets = _bracket_cubic_turns(rows, grid, changes, tolerance)
            brackets = _Brackets(*map(np.append, brackets, cubic_brackets, strict=True))
        return _refine_brackets(self.evaluator, column, brackets)

    def _find_shared_turning_points(self) -> Vector:
        """Return the ascending turning points of one row, over the range of all rows' intervals."""
        column = self.trace.column
        ends = _get_ends(column).values
        is_reference = np.arange(len(column.values)) == column.rows[0]
        low, high = np.where(is_reference, [[ends.min()], [ends.max()]], np.nan)
        reference = replace(column, low=low, high=high)
        nodes = _merge_points([_get_ends(reference), *self.trace.find_breakpoints(reference)])
        node_changes = self.evaluator.evaluate_points(column, *nodes)
        segments = self._find_segments(nodes, node_changes)
        n_points = max(_MIN_SEGMENT_POINTS, _N_GRID_POINTS // max(len(segments), 1))
        # Half of the grid follows the quantiles, so that it also resolves the bulk of a skewed column.
        uniform = np.linspace(0, 1, n_points // 2 + 2)[1:-1]
        quantiles = (np.quantile(ends, uniform) - ends.min()) / np.ptp(ends)
        fractions = np.sort(np.append(uniform, quantiles)).clip(_END_FRACTION, 1 - _END_FRACTION)
        return np.unique(
            self._find_turning_points(nodes, node_changes, segments, fractions, _MAX_GRID_TURNS).values
        )

    def search_real_values(self) -> tuple[Points, Matrix]:
        """Return the ends, breakpoints and turning points of every row, and the changes at them."""
        column = self.trace.column
        parts = [_get_ends(column), *self.trace.find_breakpoints(column)]
        # One row need not be defined on the intervals of the others. Each row is still searched below.
        with suppress(UndefinedOutputError):
            parts.append(_select_reachable(column, self._find_shared_turning_points()))
        nodes = _merge_points(parts)
        node_changes = self.evaluator.evaluate_points(column, *nodes)
        degree = self.trace.degree
        # The end slopes reveal one turning point, or both of a cubic. Higher degrees need a grid.
        fractions = np.linspace(0, 1, 3 if degree <= 3 else _MIN_SEGMENT_POINTS)[1:-1]
        segments = self._find_segments(nodes, node_changes)
        turns = self._find_turning_points(nodes, node_changes, segments, fractions, max(2, degree - 1))
        points = Points(*map(np.append, nodes, turns, strict=True))
        return points, np.vstack([node_changes, self.evaluator.evaluate_points(column, *turns)])

    def list_discrete_values(self, is_integer: bool) -> Points:
        """Return the candidates of a column that takes only an encoder's levels, or only whole steps."""
        column = self.trace.column
        if self.trace.levels is not None:
            rows, values = _select_reachable(column, self.trace.levels)
            is_allowed = ((values - column.values[rows]) % 1 == 0) | (not is_integer)
            return Points(rows[is_allowed], values[is_allowed])
        rows = column.rows
        first, last = np.round([column.low - column.values, column.high - column.values])
        n_steps = (last - first)[rows]
        if n_steps.max() <= _MAX_ENUMERATED_STEPS:
            positions, offsets = expand_counts(n_steps.astype(np.intp) + 1)
            rows = rows[positions]
            steps = first[rows] + offsets
        else:
            # The output is monotone between the real candidates, so the best step is next to one of them.
            (rows, values), _ = self.search_real_values()
            nearest = np.round(values - column.values[rows])
            steps = np.clip([nearest - 1, nearest, nearest + 1], first[rows], last[rows]).ravel()
            rows = np.tile(rows, 3)
        rows, steps = _merge_points([Points(rows[steps != 0], steps[steps != 0])])
        return Points(rows, column.values[rows] + steps)

    def find_candidates(self, is_integer: bool) -> ColumnCandidates:
        column = self.trace.column
        if not len(column.rows):
            points, changes = _get_ends(column), self.evaluator.baseline[:0]
        elif is_integer or self.trace.levels is not None:
            points = self.list_discrete_values(is_integer)
            changes = self.evaluator.evaluate_points(column, *points)
        else:
            points, changes = self.search_real_values()
        return self.evaluator.collect_candidates(column.index, self.trace, *points, changes)


def _find_swap_candidates(
    evaluator: _Evaluator, column: int, levels: list[Any], is_allowed: Mask
) -> ColumnCandidates:
    rows, level_indices = np.nonzero(is_allowed)
    values = np.array(levels, dtype=object)[level_indices]

    def make_table(batch: slice) -> Any:
        return replace_levels(take_rows(evaluator.X, rows[batch]), column, slice(None), values[batch])

    changes = evaluator.compute_changes(rows, make_table, [column])
    return evaluator.collect_candidates(column, None, rows, values, changes)


@dataclass(frozen=True)
class CandidateSearch:
    """The candidates of every movable column.

    A ``selection`` has shape (n_columns, n_rows), and holds the index of one candidate for each entry.
    """

    evaluator: _Evaluator
    boxes: BoxThreat
    columns: list[ColumnCandidates]

    @property
    def baseline(self) -> Matrix:
        """The outputs of the unchanged rows, of shape (n_rows, n_outputs)."""
        return self.evaluator.baseline

    def compute_max_changes(self) -> tuple[Matrix, Matrix]:
        """Return the largest decrease and increase of each output, each of shape (n_rows, n_outputs)."""
        decrease, increase = np.zeros((2, *self.baseline.shape))
        for column in self.columns:
            decrease += column.compute_maxima(-column.changes)
            increase += column.compute_maxima(column.changes)
        return decrease, increase

    def select_maximizers(self, weights: Matrix) -> Array:
        """Return the selection that maximizes each row's sum of outputs with these ``weights``."""
        return np.array(
            [
                column.find_maximizers(np.vecdot(column.changes, weights[column.rows]))
                for column in self.columns
            ]
        )

    def get_changes(self, selection: Array) -> Array:
        """Return the change that each column causes, of shape (n_columns, n_rows, n_outputs)."""
        return np.array(
            [column.changes[indices] for column, indices in zip(self.columns, selection, strict=True)]
        )

    def make_table(self, selection: Array) -> Any:
        """Return the raw rows with the selected values. ``selection`` may repeat or omit rows."""
        rows = self.columns[0].rows[selection[0]]
        table = take_rows(self.evaluator.X, rows)
        movable = self.boxes.movable
        numbers = to_dense(get_column_values(table, movable)).copy() if len(movable) else np.empty(0)
        for column, indices in zip(self.columns, selection, strict=True):
            changed = np.flatnonzero(indices != column.starts[rows])
            if column.trace is None:
                table = replace_levels(table, column.column, changed, column.values[indices[changed]])
            else:
                numbers[changed, np.searchsorted(movable, column.column)] = column.values[indices[changed]]
        return replace_columns(table, movable, numbers) if len(movable) else table

    def _find_nonadditive_rows(self, selection: Array) -> Mask:
        rows = self.columns[0].rows[selection[0]]
        indices = [column.column for column in self.columns]
        actual = self.evaluator.compute_changes(
            rows, lambda batch: self.make_table(selection[:, batch]), indices
        )
        expected, magnitudes = np.zeros((2, *actual.shape))
        for column, candidates in zip(self.columns, selection, strict=True):
            expected += column.changes[candidates]
            magnitudes += np.abs(column.changes[candidates])
        tolerance = self.evaluator.compute_tolerance(rows, magnitudes, _MODEL_RTOL)
        return (np.abs(actual - expected) > tolerance).any(axis=1)

    def check_additivity(self, selection: Array) -> None:
        """Raise ValueError unless the selected values change the outputs by the sum of their own changes."""
        if len(self.columns) == 1:
            return
        is_nonadditive = self._find_nonadditive_rows(selection)
        if not is_nonadditive.any():
            return
        # On one such row, change the columns cumulatively. The first failure names one column of a pair.
        changed = selection[:, [is_nonadditive.argmax()]]
        row = self.columns[0].rows[changed[0]]
        unchanged = np.array([column.starts[row] for column in self.columns])
        is_changed = np.triu(np.ones((len(changed), len(changed)), dtype=bool))
        second = self._find_nonadditive_rows(np.where(is_changed, changed, unchanged)).argmax()
        is_changed[second] = True
        first = self._find_nonadditive_rows(np.where(is_changed, changed, unchanged)).argmax()
        names = [get_column_name(self.evaluator.X, self.columns[index].column) for index in (first, second)]
        raise ValueError(
            f"The model must be additive in the movable columns, but {names[0]!r} and {names[1]!r} interact: "
            "the effect of changing one depends on the other. Remove one of them from threat."
        )

    def check_random_combinations(self) -> None:
        """Verify additivity on every row, first with all columns changed and then with random subsets."""
        n_rows = len(self.baseline)
        n_repeats = max(2, _MIN_RANDOM_COMBINATIONS // n_rows)
        random = np.random.default_rng(0)
        selection = []
        for column in self.columns:
            stops: Indices = np.append(column.starts[1:], len(column.rows))
            indices = random.integers(column.starts, stops, size=(n_repeats, n_rows))
            moved_starts: Indices = np.minimum(column.starts + 1, stops - 1)
            indices[0] = random.integers(moved_starts, stops)
            selection.append(indices.ravel())
        self.check_additivity(np.array(selection))

    def restrict(self, epsilon: Any) -> CandidateSearch:
        """Return the search for a smaller ``epsilon``, a number or one per row. Only the ends are new."""
        movable = {
            column.index: column for column in make_movable_columns(self.evaluator.X, self.boxes, epsilon)
        }
        is_attacked = np.broadcast_to(epsilon, len(self.baseline)) > 0
        columns = []
        for candidates in self.columns:
            trace, rows, values, changes = (
                candidates.trace,
                candidates.rows,
                candidates.values,
                candidates.changes,
            )
            is_kept = is_attacked[rows]
            is_kept[candidates.starts] = False
            if trace is None:
                parts = rows[is_kept], values[is_kept], changes[is_kept]
            else:
                column = movable[candidates.column]
                is_kept &= (column.low[rows] <= values) & (values <= column.high[rows])
                ends = _get_ends(column)
                is_new = (ends.values != column.values[ends.rows]) & ~np.isnan(trace.column.values[ends.rows])
                is_new &= trace.levels is None
                ends = Points(ends.rows[is_new], ends.values[is_new])
                parts = (
                    np.append(ends.rows, rows[is_kept]),
                    np.append(ends.values, values[is_kept]),
                    np.vstack([self.evaluator.evaluate_points(column, *ends), changes[is_kept]]),
                )
            columns.append(self.evaluator.collect_candidates(candidates.column, trace, *parts))
        return replace(self, columns=columns)


def collect_swap_levels(steps: list[Any], X: Any, boxes: BoxThreat) -> list[list[Any] | None]:
    """Return the known levels of each of ``boxes.swaps``: those of its encoder, or else those of X."""
    all_levels = []
    for swap in boxes.swaps:
        levels = find_encoder_levels(steps, get_first_rows(X), swap.column)
        if levels is None and swap.levels is None:
            if is_dask(X):
                raise ValueError(
                    f"Pass the levels of column {swap.name!r} to its Swap: no encoder lists them, and X is a "
                    "Dask collection."
                )
            levels, _ = read_levels(X, swap.column)
        all_levels.append(levels)
    return all_levels


def search_candidates(
    function: Callable[[Any], Matrix],
    steps: list[Any],
    X: Any,
    boxes: BoxThreat,
    epsilon: Any,
    *,
    levels: list[list[Any] | None] | None = None,
    irregular_step: str | None = None,
) -> CandidateSearch:
    """Find the candidates of each movable column, or raise ValueError naming the columns that prevent it.

    Parameters
    ----------
    function : callable
        Maps a raw table to a dense array of shape (n_rows, n_outputs), by ``steps`` and then a linear map.
    steps : list of transformer
        The fitted steps that ``function`` applies, in order.
    X : array, sparse matrix or data frame
        The raw table, in memory.
    boxes : BoxThreat
        The threat to X.
    epsilon : float or ndarray of shape (n_rows,)
        The size of the attack.
    levels : list, optional
        The result of ``collect_swap_levels``, if X is one batch of a larger table.
    irregular_step : str, optional
        The name of the last step of ``function``, if it is not known to be linear. Its output must then be
        affine between breakpoints.
    """
    n_rows = X.shape[0]
    check_memory(
        _MIN_ENTRIES_PER_VALUE * n_rows * len(boxes.columns),
        f"Evaluating {n_rows:,} rows along each of {len(boxes.columns):,} movable columns",
    )
    if len(boxes.movable):
        X = add_to_columns(X, boxes.movable)
    baseline = function(take_rows(X, np.arange(n_rows)))  # a copy, because a step may modify its input
    if not np.isfinite(baseline).all():
        raise ValueError("The model's output on X is not finite.")
    precision = np.finfo(np.result_type(baseline.dtype, np.float32)).eps
    evaluator = _Evaluator(function, X, baseline.astype(np.float64), float(precision))
    leaves = list(iter_leaf_steps(steps))
    columns = []
    for column, is_integer in zip(make_movable_columns(X, boxes, epsilon), boxes.is_integer, strict=True):
        trace = trace_column(leaves, column)
        trace.irregular_step = trace.irregular_step or irregular_step
        columns.append(_IntervalSearch(evaluator, trace).find_candidates(is_integer))
        if len(columns) == _N_EARLY_CHECK_COLUMNS:
            CandidateSearch(evaluator, boxes, columns).check_random_combinations()
    is_attacked = np.reshape(epsilon, (-1, 1)) > 0
    for swap, known_levels in zip(boxes.swaps, levels or collect_swap_levels(steps, X, boxes), strict=True):
        targets, is_allowed = swap.find_targets(X, known_levels)
        columns.append(_find_swap_candidates(evaluator, swap.column, targets, is_allowed & is_attacked))
    search = CandidateSearch(evaluator, boxes, columns)
    search.check_random_combinations()
    return search
