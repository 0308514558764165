"""Center dense or sparse rows without cancellation, and detect constant columns.

A column whose mean is large relative to its standard deviation loses precision if a rounded mean is
subtracted. So a mean is stored as one data row plus a small offset, which are subtracted in turn.

A column can be constant up to rounding error, such as a sum of fractions. An unpenalized fit would give it a
coefficient near 1/eps, so every solver sets it to zero after centering. The test compares the range of a
column with its magnitude. Unlike a test on the variance, its result does not depend on the weights, the
number of rows, or how the rows are split into blocks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from fastadv._backend.numpy_backend import NUMPY_BACKEND
from fastadv._backend.protocol import Backend
from fastadv._types import Indices, Mask, Matrix, Vector

# The maximum range of a constant column, relative to its magnitude. It covers a sum of 100,000 terms.
FLOAT64_RTOL = 1024 * float(np.finfo(np.float64).eps)
# The same for a column of float32 values, which has less precision. It covers a sum of 100 terms.
_FLOAT32_RTOL = 16 * float(np.finfo(np.float32).eps)
# Integers are also float32 values. Below this magnitude, two distinct ones differ by more than the tolerance.
_MAX_FLOAT32_MAGNITUDE = 0.5 / _FLOAT32_RTOL


@dataclass(frozen=True)
class ColumnRanges:
    """The bounds of each column, which are infinite where the column is known to vary.

    ``is_float32`` describes the values and not the dtype, so that a conversion to float64 changes no result.
    """

    lower: Vector
    upper: Vector
    is_float32: Mask

    @classmethod
    def from_values(cls, values: Matrix, columns: Indices, n_columns: int) -> ColumnRanges:
        """Bound ``columns`` by their ``values``, and mark the other columns as varying."""
        ranges = cls(np.full(n_columns, -np.inf), np.full(n_columns, np.inf), np.zeros(n_columns, dtype=bool))
        ranges.lower[columns] = values.min(axis=0)
        ranges.upper[columns] = values.max(axis=0)
        with np.errstate(over="ignore"):
            ranges.is_float32[columns] = (values.astype(np.float32) == values).all(axis=0)
        return ranges

    def __getitem__(self, columns: slice | Indices) -> ColumnRanges:
        return ColumnRanges(self.lower[columns], self.upper[columns], self.is_float32[columns])

    @property
    def is_constant(self) -> Mask:
        magnitudes = np.abs(self.upper)
        is_float32 = self.is_float32 & (magnitudes < _MAX_FLOAT32_MAGNITUDE)
        rtol = np.where(is_float32, _FLOAT32_RTOL, FLOAT64_RTOL)
        return self.upper - self.lower < rtol * magnitudes


def may_be_constant(first_values: Vector, mean_offsets: Vector) -> Mask:
    """Return which columns may be constant, given any row ``first_values`` and the mean minus that row.

    No offset exceeds the range of its column, so a column with more than a negligible offset varies.
    """
    return np.abs(mean_offsets) < _FLOAT32_RTOL * np.abs(first_values)


def compute_ranges(parts: list[Matrix], first_values: Vector, mean_offsets: Vector) -> ColumnRanges | None:
    """Bound the columns of ``parts``, side by side. Return None if all of them are known to vary.

    Only the columns that ``may_be_constant`` are read.
    """
    is_candidate = may_be_constant(first_values, mean_offsets)
    if not is_candidate.any():
        return None
    part_starts = np.cumsum([part.shape[1] for part in parts[:-1]], dtype=np.intp)
    masks = np.split(is_candidate, part_starts)
    # Contiguous columns are reduced several times faster than narrow rows.
    columns = np.vstack([part.T[mask] for part, mask in zip(parts, masks, strict=True)])
    return ColumnRanges.from_values(
        np.ascontiguousarray(columns).T, np.flatnonzero(is_candidate), len(is_candidate)
    )


def merge_ranges(first: ColumnRanges | None, second: ColumnRanges | None) -> ColumnRanges | None:
    """Bound the union of two sets of rows. None means that every column varies."""
    if first is None or second is None:
        return None
    lower = np.minimum(first.lower, second.lower)
    upper = np.maximum(first.upper, second.upper)
    return ColumnRanges(lower, upper, first.is_float32 & second.is_float32)


# A dense product is faster for a column with a larger fraction of nonzero entries.
MAX_SPARSE_DENSITY = 1 / 16


@dataclass(frozen=True)
class CompensatedMean:
    """A mean stored as the unevaluated sum ``origin + offset``, each of shape (n_columns,).

    ``origin`` is a data row, so that columns with a large mean keep their precision, and constant columns are
    centered to exactly zero.

    A mean with ``ranges`` is valid only for the rows that they bound: ``center_rows`` then also sets the
    columns that are constant up to rounding error to zero.
    """

    origin: Vector
    offset: Vector
    ranges: ColumnRanges | None = None

    def __getitem__(self, columns: slice | Indices) -> CompensatedMean:
        return CompensatedMean(
            self.origin[columns], self.offset[columns], self.ranges and self.ranges[columns]
        )

    def __sub__(self, other: CompensatedMean) -> Vector:
        return (self.origin - other.origin) + (self.offset - other.offset)

    @property
    def value(self) -> Vector:
        return self.origin + self.offset


def center_rows(
    parts: list[Any],
    mean: CompensatedMean,
    row_scales: Vector | None = None,
    *,
    use_workspace: bool = False,
    backend: Backend = NUMPY_BACKEND,
) -> Matrix:
    """Concatenate the columns of ``parts`` in float64, subtract ``mean``, and multiply by ``row_scales``.

    With ``use_workspace``, the result is valid only until this thread's next such call.
    """
    out = backend.center_rows(parts, mean.origin, mean.offset, row_scales, use_workspace)
    if mean.ranges is not None:
        out[:, mean.ranges.is_constant] = 0
    return out


def split_dense_columns(
    X: Any, weight: Vector | None, max_density: float = MAX_SPARSE_DENSITY
) -> tuple[Indices, Any]:
    """Return the dense columns of the CSR matrix ``X``, and a copy of ``X`` in which those are zero.

    A column is dense if its nonzero rows have over ``max_density`` of the total ``weight``. Callers densify
    and center the dense columns, which keeps the precision of those with a large mean. The mean of any other
    column is small relative to its standard deviation, so it enters products uncentered, and its mean is
    subtracted from the result.
    """
    if weight is None:
        weight = np.ones(X.shape[0])
    entry_weights = weight.repeat(np.diff(X.indptr))
    nonzero_weight = np.bincount(X.indices, entry_weights, minlength=X.shape[1])
    is_dense = nonzero_weight > max_density * weight.sum()
    values = np.where(is_dense[X.indices], 0, X.data).astype(np.float64, copy=False)
    sparse_part = sparse.csr_array((values, X.indices, X.indptr), X.shape, copy=True)
    sparse_part.eliminate_zeros()
    return np.flatnonzero(is_dense), sparse_part


def multiply_centered(
    matrix: Matrix, X: Any, mean: CompensatedMean, backend: Backend = NUMPY_BACKEND
) -> Matrix:
    """Return matrix · (X − mean)ᵀ, of shape (len(matrix), n_rows), possibly in this thread's workspace.

    For a sparse ``X``, a ``matrix`` in Fortran order is fastest.
    """
    if not sparse.issparse(X):
        rows = center_rows([X], mean, use_workspace=True, backend=backend)
        return backend.project_rows(matrix, rows, "product")
    dense_columns, sparse_part = split_dense_columns(X, None)
    sparse_mean = mean.value
    sparse_mean[dense_columns] = 0
    uncentered = (sparse_part @ matrix.T).T
    shift = matrix @ sparse_mean
    out = np.subtract(uncentered, shift[:, None], order="C")
    if dense_columns.size:
        out += matrix[:, dense_columns] @ center_rows([X[:, dense_columns]], mean[dense_columns]).T
    return out


def find_max_weight_row(weight: Vector | None) -> int:
    """Return the index of the first row with the largest ``weight``."""
    return 0 if weight is None else int(weight.argmax())


def compute_mean_and_pivot(
    parts: list[Any], weight: Vector | None, intercept: bool, backend: Backend = NUMPY_BACKEND
) -> tuple[CompensatedMean, CompensatedMean]:
    """Return the weighted mean of the dense columns ``parts``, and the pivot that centers a factor.

    The Householder reflection that maps √w to the axis of the row with the largest weight makes that row
    zero, and each other row √wⱼ(xⱼ − pivot). Unlike centering on the mean, it adds no spurious null
    direction. Without an ``intercept``, both results are zero.
    """
    n_columns = sum(part.shape[1] for part in parts)
    if not intercept:
        zero = CompensatedMean(np.zeros(n_columns), np.zeros(n_columns))
        return zero, zero
    max_weight_row = find_max_weight_row(weight)
    origin = np.concatenate([part[max_weight_row] for part in parts], dtype=np.float64)
    sums = backend.sum_shifted_rows(parts, weight, origin)
    total_weight = len(parts[0]) if weight is None else weight.sum()
    max_weight = 1.0 if weight is None else weight[max_weight_row]
    pivot_weight = total_weight + np.sqrt(max_weight) * np.sqrt(total_weight)
    mean_offset = sums / total_weight
    ranges = compute_ranges(parts, origin, mean_offset)
    return CompensatedMean(origin, mean_offset, ranges), CompensatedMean(origin, sums / pivot_weight, ranges)
