"""What the fitted steps of a pipeline do to one raw column: its bin edges, knots, levels and sentinels.

A leaf is a transformer inside any pipelines, column transformers and feature unions. Some leaves have
thresholds, which are values of their input at which their output jumps or changes its polynomial. A
breakpoint is a raw value at which a row reaches a threshold. It depends on the row if an earlier step
combines the column with a fixed one, as in a binned ratio, and is then found by root finding.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from scipy.optimize.elementwise import find_root
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA, IncrementalPCA, TruncatedSVD
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import Binarizer, KBinsDiscretizer, PolynomialFeatures, SplineTransformer

from fastadv._data.tables import (
    get_first_rows,
    replace_columns,
    replace_levels,
    take_columns,
    take_rows,
    to_dense,
)
from fastadv._threat.models import BoxThreat, read_levels
from fastadv._types import Indices, Matrix, Vector
from fastadv._validation.arrays import is_dask
from fastadv._validation.frames import get_column_names, is_frame, is_pandas
from fastadv._validation.labels import factorize
from fastadv._validation.spelling import check_spelling

# Apart from their thresholds, the transformers in these modules are smooth or monotone.
_REGULAR_MODULES = (
    "sklearn.feature_selection.",
    "sklearn.impute._base",
    "sklearn.preprocessing.",
    "sklearn.random_projection",
)
# The number of rows on which a leaf's input is tested for dependence on a column. It bounds the cost.
_MAX_TRACED_ROWS = 256
# The positions in a row's interval at which a leaf's input is read. The inner ones avoid round numbers.
_TRACED_FRACTIONS = np.array([0, 0.31, 0.67, 1])
# The relative accuracy of a breakpoint from root finding, and its larger offset to either side.
_ROOT_RTOL = 1e-13
_BREAKPOINT_RTOL = 1e-11
# The knots of a periodic spline are repeated over at most this many periods, which bounds the memory.
_MAX_PERIODS = 64


class UndefinedOutputError(ValueError):
    """The model raises an error, or is not finite, for a value that the threat allows."""


class Points(NamedTuple):
    """Values of one column, each for the row of the same position in ``rows``."""

    rows: Indices
    values: Vector


@dataclass(frozen=True)
class MovableColumn:
    """Column ``index`` of the in-memory table ``X``, whose ``values`` can be set within [low, high].

    All three vectors are NaN in the rows that cannot change.
    """

    X: Any
    index: int
    values: Vector
    low: Vector
    high: Vector

    @property
    def rows(self) -> Indices:
        """The rows whose value can change."""
        return np.flatnonzero(self.low < self.high)

    def make_table(self, rows: Indices, values: Vector) -> Any:
        """Return a copy of ``rows`` of X with ``values`` in this column."""
        return replace_columns(take_rows(self.X, rows), np.array([self.index]), values[:, None].copy())


def get_column_name(X: Any, column: int) -> Any:
    return (get_column_names(X) or range(X.shape[1]))[column]


def make_undefined_error(X: Any, columns: list[int], cause: Any) -> UndefinedOutputError:
    names = ", ".join(repr(get_column_name(X, column)) for column in columns)
    return UndefinedOutputError(
        f"The model is not defined for every value that the threat allows in column {names}: "
        f"{str(cause).partition(chr(10))[0].rstrip('.')}. Restrict the values with Move(..., bounds=...)."
    )


def make_extremes_error(X: Any, column: int, cause: str) -> ValueError:
    return ValueError(
        f"The extremes of the model along column {get_column_name(X, column)!r} cannot be located: {cause}. "
        "Remove that column from threat, or state its values with a Swap."
    )


def _select_columns(transformer: ColumnTransformer, selection: Any, X: Any) -> Any:
    """Return the columns of X that ``transformer`` passes to the step with this column ``selection``."""
    names = get_column_names(X)
    fitted_names = list(getattr(transformer, "feature_names_in_", []))
    if isinstance(selection, slice) and any(
        isinstance(end, str) for end in (selection.start, selection.stop)
    ):
        start = 0 if selection.start is None else fitted_names.index(selection.start)
        stop = None if selection.stop is None else fitted_names.index(selection.stop) + 1
        selection = slice(start, stop)
    elif not isinstance(selection, slice):
        keys = np.asarray(selection, dtype=object).ravel().tolist()
        selection = [fitted_names.index(key) if isinstance(key, str) else key for key in keys]
    indices = np.arange(transformer.n_features_in_)[selection].tolist()
    if names and fitted_names:  # a frame is matched by name, in any column order
        indices = [names.index(fitted_names[index]) for index in indices]
    if is_pandas(X):
        return X.iloc[:, indices]
    return nw.from_native(X, eager_only=True)[:, indices].to_native() if is_frame(X) else X[:, indices]


@dataclass(frozen=True)
class LeafStep:
    """A fitted transformer, and the functions that compute its input from the raw table."""

    transformer: Any
    preceding: tuple[Callable[[Any], Any], ...]

    def compute_input(self, X: Any) -> Any:
        with np.errstate(all="ignore"):
            for function in self.preceding:
                X = function(X)
        return X

    @property
    def sentinel(self) -> float | None:
        """The number that an imputer reads as a missing value, if any."""
        sentinel = getattr(self.transformer, "missing_values", None)
        return float(sentinel) if isinstance(sentinel, Real) and math.isfinite(sentinel) else None

    @property
    def is_encoder(self) -> bool:
        return hasattr(self.transformer, "categories_")

    @property
    def has_thresholds(self) -> bool:
        is_piecewise = isinstance(self.transformer, KBinsDiscretizer | Binarizer | SplineTransformer)
        return is_piecewise or self.is_encoder or self.sentinel is not None

    @property
    def degree(self) -> int:
        """The polynomial degree of the output between thresholds, or 1 if it is not a polynomial step."""
        is_polynomial = isinstance(self.transformer, PolynomialFeatures | SplineTransformer)
        return int(np.max(self.transformer.degree)) if is_polynomial else 1

    @property
    def is_irregular(self) -> bool:
        """Whether it is a scikit-learn step, such as a kernel map, whose output may have narrow peaks."""
        module = type(self.transformer).__module__
        is_projection = isinstance(self.transformer, PCA | IncrementalPCA | TruncatedSVD)
        return module.startswith("sklearn.") and not (module.startswith(_REGULAR_MODULES) or is_projection)

    def get_levels(self, input_index: int) -> Vector:
        """Return the isolated numbers that an encoder or an imputer treats specially in one input column."""
        if not self.is_encoder:
            return np.array([self.sentinel])
        levels = _to_numbers(self.transformer.categories_[input_index])
        return np.sort(levels[np.isfinite(levels)])

    def get_thresholds(self, input_index: int) -> Vector:
        """Return the ascending t at which the formula for inputs below t differs from that at t."""
        transformer = self.transformer
        if isinstance(transformer, KBinsDiscretizer):
            return np.asarray(transformer.bin_edges_[input_index][1:-1], dtype=np.float64)
        if isinstance(transformer, Binarizer):
            return np.nextafter([float(transformer.threshold)], np.inf)
        if isinstance(transformer, SplineTransformer):
            knots = transformer.bsplines_[input_index].t
            return np.unique(knots[transformer.degree : len(knots) - transformer.degree])
        levels = self.get_levels(input_index)
        return np.union1d(levels, np.nextafter(levels, np.inf))


def _transform(step: Any, X: Any) -> Any:
    return step.transform(X)


def iter_leaf_steps(steps: list[Any], preceding: tuple[Callable[[Any], Any], ...] = ()) -> Iterator[LeafStep]:
    """Yield the leaves of the consecutive fitted ``steps``, each after the leaves that its input passes."""
    for step in steps:
        if step is None or isinstance(step, str):  # "passthrough" or "drop"
            continue
        if isinstance(step, Pipeline):
            yield from iter_leaf_steps([part for _, part in step.steps], preceding)
        elif isinstance(step, FrozenEstimator):
            yield from iter_leaf_steps([step.estimator], preceding)
        elif isinstance(step, FeatureUnion):
            for _, part in step.transformer_list:
                yield from iter_leaf_steps([part], preceding)
        elif isinstance(step, ColumnTransformer):
            for name, part, selection in step.transformers_:
                outputs = step.output_indices_[name]
                if outputs.stop > outputs.start:  # a step without columns is not fitted
                    yield from iter_leaf_steps(
                        [part], (*preceding, partial(_select_columns, step, selection))
                    )
        else:
            yield LeafStep(step, preceding)
        preceding = (*preceding, partial(_transform, step))


def _to_numbers(table: Any) -> Matrix:
    """Return ``table`` as a dense float64 array, with NaN in place of text and other objects."""
    entries = table if sparse.issparse(table) else np.asarray(table)
    if entries.dtype.kind in "biuf":
        return to_dense(entries)
    numbers = [entry if isinstance(entry, Real) else np.nan for entry in entries.ravel().tolist()]
    return np.array(numbers, dtype=np.float64).reshape(entries.shape)


def _compute_leaf_input(leaf: LeafStep, column: MovableColumn, rows: Indices, values: Vector) -> Any:
    try:
        return leaf.compute_input(column.make_table(rows, values))
    except Exception as error:
        raise make_undefined_error(column.X, [column.index], error) from error


def _sample_intervals(column: MovableColumn, rows: Indices) -> Points:
    """Return the points at ``_TRACED_FRACTIONS`` of the intervals of ``rows``, one fraction at a time."""
    fractions = _TRACED_FRACTIONS[:, None]
    values = (1 - fractions) * column.low[rows] + fractions * column.high[rows]
    return Points(np.tile(rows, len(fractions)), values.ravel())


@dataclass(frozen=True)
class _LeafInput:
    """Input column ``index`` of a ``leaf`` with thresholds. ``is_raw`` says that it equals the raw column."""

    leaf: LeafStep
    index: int
    is_raw: bool

    def _evaluate(self, column: MovableColumn, rows: Indices, values: Vector) -> Vector:
        if self.is_raw:
            return values
        table = _compute_leaf_input(self.leaf, column, rows, values)
        return _to_numbers(take_columns(table, np.array([self.index]))).ravel()

    def _get_thresholds(self, column: MovableColumn, inputs: Matrix) -> Vector:
        thresholds = self.leaf.get_thresholds(self.index)
        if getattr(self.leaf.transformer, "extrapolation", None) != "periodic":
            return thresholds
        period = np.ptp(thresholds)
        first, last = (np.array([inputs.min(), inputs.max()]) - thresholds[0]) // period
        if last - first > _MAX_PERIODS:
            raise make_extremes_error(column.X, column.index, f"it spans over {_MAX_PERIODS} spline periods")
        return np.add.outer(period * np.arange(first, last + 1), thresholds[:-1]).ravel()

    def find_breakpoints(self, column: MovableColumn) -> Points:
        """Return the raw values on both sides of each threshold that a row can cross."""
        rows = column.rows
        inputs = self._evaluate(column, *_sample_intervals(column, rows)).reshape(-1, len(rows))
        if not np.isfinite(inputs).all():
            raise make_undefined_error(column.X, [column.index], "a transformed value is not finite")
        increments = np.diff(inputs, axis=0)
        rounding_error = _ROOT_RTOL * np.abs(inputs).max(axis=0)
        if (np.minimum(increments.max(axis=0), -increments.min(axis=0)) > rounding_error).any():
            cause = f"the input of {type(self.leaf.transformer).__name__} is not monotone in it"
            raise make_extremes_error(column.X, column.index, cause)
        thresholds = self._get_thresholds(column, inputs)
        first, stop = np.searchsorted(thresholds, np.sort(inputs[[0, -1]], axis=0), side="right")
        positions, offsets = expand_counts(stop - first)
        rows = rows[positions]
        crossed = thresholds[first[positions] + offsets]
        if self.is_raw or not len(rows):
            return Points(np.tile(rows, 2), np.append(np.nextafter(crossed, -np.inf), crossed))

        def compute_residuals(values: Vector, rows: Any, targets: Vector) -> Vector:
            return self._evaluate(column, rows.astype(np.intp), values) - targets

        interval = column.low[rows], column.high[rows]
        roots = find_root(
            compute_residuals, interval, args=(rows, crossed), tolerances={"xrtol": _ROOT_RTOL}
        ).x
        offset = _BREAKPOINT_RTOL * np.maximum(np.abs(roots), np.abs(column.values[rows]))
        neighbors: Matrix = np.clip([roots - offset, roots + offset], *interval)
        return Points(np.tile(rows, 2), neighbors.ravel())


def expand_counts(counts: Indices) -> tuple[Indices, Indices]:
    """Return the pairs (i, k) with 0 ≤ k < ``counts[i]``, as two arrays."""
    positions = np.repeat(np.arange(len(counts)), counts)
    return positions, np.arange(len(positions)) - (np.cumsum(counts) - counts)[positions]


@dataclass
class ColumnTrace:
    """The leaves that a movable column reaches.

    Attributes
    ----------
    column : MovableColumn
        The column, in which a row at a sentinel is missing, and so cannot change.
    levels : ndarray or None
        The only valid values, if the column goes to an encoder that rejects unknown categories.
    degree : int
        The product of the degrees of the polynomial and spline steps.
    irregular_step : str or None
        The name of a step whose output may have narrow peaks.
    """

    column: MovableColumn
    levels: Vector | None = None
    degree: int = 1
    irregular_step: str | None = None
    leaf_inputs: list[_LeafInput] = field(default_factory=list)

    def find_breakpoints(self, column: MovableColumn) -> list[Points]:
        """Return the breakpoints in the intervals of ``column``, which may have other rows of the table."""
        return [leaf_input.find_breakpoints(column) for leaf_input in self.leaf_inputs]


def _sample_rows(rows: Indices) -> Indices:
    return rows[:: 1 + len(rows) // _MAX_TRACED_ROWS]


def _find_varying_inputs(inputs: Matrix, n_samples: int) -> Indices:
    """Return the columns of ``inputs`` that differ between its ``n_samples`` stacked copies of some rows."""
    samples = inputs.reshape(n_samples, -1, inputs.shape[-1])
    return np.flatnonzero((np.fmax.reduce(samples) > np.fmin.reduce(samples)).any(axis=0))


def _add_leaf_input(trace: ColumnTrace, leaf: LeafStep, index: int, inputs: Vector, values: Vector) -> None:
    """Update ``trace`` for input ``index`` of ``leaf``, which is ``inputs`` at the raw ``values``."""
    column = trace.column
    is_raw = np.array_equal(inputs, values)
    if leaf.is_encoder and not is_raw:
        # After bins the input is always a level. A continuous input meets the levels only at isolated points.
        if np.isin(inputs, leaf.get_levels(index)).mean() > 0.5:
            return
        cause = f"it is transformed before {type(leaf.transformer).__name__}"
        raise make_extremes_error(column.X, column.index, cause)
    trace.leaf_inputs.append(_LeafInput(leaf, int(index), is_raw))
    if leaf.is_encoder and getattr(leaf.transformer, "handle_unknown", None) == "error":
        trace.levels = leaf.get_levels(index)
    if is_raw and leaf.sentinel is not None:
        vectors = np.where(column.values == leaf.sentinel, np.nan, [column.values, column.low, column.high])
        trace.column = MovableColumn(column.X, column.index, *vectors)


def trace_column(leaves: list[LeafStep], column: MovableColumn) -> ColumnTrace:
    """Find the ``leaves`` whose input depends on ``column``."""
    trace = ColumnTrace(column)
    for leaf in leaves:
        if trace.levels is not None or not len(trace.column.rows):
            break
        if not (leaf.has_thresholds or leaf.degree > 1 or leaf.is_irregular):
            continue
        points = _sample_intervals(trace.column, _sample_rows(trace.column.rows))
        inputs = _to_numbers(_compute_leaf_input(leaf, trace.column, *points))
        indices = _find_varying_inputs(inputs, len(_TRACED_FRACTIONS))
        if len(indices):
            trace.degree *= leaf.degree
        if len(indices) and leaf.is_irregular:
            trace.irregular_step = type(leaf.transformer).__name__
        for index in indices if leaf.has_thresholds else ():
            _add_leaf_input(trace, leaf, index, inputs[:, index], points.values)
    return trace


def make_movable_columns(X: Any, boxes: BoxThreat, epsilon: Any) -> list[MovableColumn]:
    """Return the columns that have a ``Move``. ``epsilon`` is a number, or has one value per row."""
    values = boxes.read_values(X)
    low, high = boxes.compute_bounds(values, np.reshape(epsilon, (-1, 1)))
    return [
        MovableColumn(X, *entries) for entries in zip(boxes.movable, values.T, low.T, high.T, strict=True)
    ]


def _depends_on_boxes(leaf: LeafStep, X: Any, boxes: BoxThreat, epsilon: float) -> bool:
    """Return whether the input of ``leaf`` differs between opposite corners of the rows' boxes."""
    rows = _sample_rows(np.arange(X.shape[0]))
    table = take_rows(X, np.tile(rows, 2))
    low, high = boxes.compute_bounds(boxes.read_values(take_rows(X, rows)), epsilon)
    try:
        inputs = leaf.compute_input(replace_columns(table, boxes.movable, np.vstack([low, high])))
    except Exception:  # trace_column finds the column that is the cause
        return True
    return len(_find_varying_inputs(_to_numbers(inputs), 2)) > 0


def has_breakpoints(steps: list[Any], X: Any, boxes: BoxThreat, epsilon: float) -> bool:
    """Return whether a ``Move`` can take a row of X to a bin edge, knot, level or sentinel of ``steps``."""
    leaves = [leaf for leaf in iter_leaf_steps(steps) if leaf.has_thresholds]
    leaves = [leaf for leaf in leaves if _depends_on_boxes(leaf, X, boxes, epsilon)]
    for column in make_movable_columns(X, boxes, epsilon) if leaves else ():
        trace = trace_column(leaves, column)
        if len(trace.column.rows) < len(column.rows):
            return True
        if any(len(points.rows) for points in trace.find_breakpoints(column)):
            return True
    return False


def find_encoder_levels(steps: list[Any], X: Any, column: int) -> list[Any] | None:
    """Return the categories of the first encoder whose input is ``column`` of X, or None if there is none."""
    levels, _ = read_levels(X, column)
    if not levels:
        return None
    # Copies of one row that differ only in this column tell it apart from other columns with equal values.
    if len(levels) == 1:
        levels.append(levels[0] + "?" if isinstance(levels[0], str) else type(levels[0])(not levels[0]))
    table = take_rows(X, np.zeros(2, dtype=np.intp))
    table = replace_levels(table, column, slice(None), np.array(levels[:2], dtype=object))
    for leaf in iter_leaf_steps(steps):
        if not leaf.is_encoder:
            continue
        try:
            inputs = leaf.compute_input(take_rows(table, np.arange(2)))
        except ValueError:  # an earlier step rejects the level that X does not have
            continue
        for index, categories in enumerate(leaf.transformer.categories_):
            if read_levels(inputs, index)[0] == read_levels(table, column)[0]:
                # factorize drops the categories that stand for missing values.
                return factorize(categories)[0].tolist()
    return None


def _check_levels(steps: list[Any], X: Any, column: int, stated: list[Any], description: str) -> None:
    """Do ``check_stated_levels`` for the ``stated`` levels of one ``column``."""
    if not stated:
        return
    first_rows = get_first_rows(X)
    # X can have levels that the encoder was not fitted to, such as those of unlabeled rows.
    observed, _ = read_levels(first_rows if is_dask(X) else X, column)
    unknown = [level for level in stated if level not in observed]
    if not unknown:
        return
    known = find_encoder_levels(steps, first_rows, column)
    if known is None:  # X may be a sample that lacks a valid level, so only near duplicates are reported
        check_spelling(np.array(unknown, dtype=object), description, np.array(observed, dtype=object))
    elif unknown := [level for level in unknown if level not in known]:
        raise ValueError(f"{description} has the unknown level {unknown[0]!r}. The levels are {known!r}.")


def check_stated_levels(steps: list[Any], X: Any, boxes: BoxThreat) -> None:
    """Raise ValueError if a ``Swap`` or a ``where`` names a level that neither X nor its encoder has.

    A misspelled level matches no row, which would silently weaken the threat.
    """
    for swap in boxes.swaps:
        _check_levels(steps, X, swap.column, swap.stated_levels, swap.description)
    for condition in boxes.conditions:
        text_levels = [level for level in condition.levels if isinstance(level, str)]
        _check_levels(steps, X, condition.column, text_levels, condition.description)
