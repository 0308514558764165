"""The design matrix of the adversarial training solvers: centered, scaled, and dense or sparse."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
from scipy import sparse

from fastadv._backend.numpy_backend import to_float_array
from fastadv._backend.parallel import ParallelExecutor
from fastadv._data.rows import check_finite_features, compute_block_size
from fastadv._linalg.centering import center_rows, compute_mean_and_pivot, split_dense_columns
from fastadv._types import Array, Indices, Matrix, Vector

# The valid range of the scale of X. The solvers compute fourth powers, which must not overflow or underflow.
_MIN_SCALE = 1e-45
_MAX_SCALE = 1e45
# The solvers divide by the weights. A weight this small is negligible, and its inverse cannot overflow.
_MIN_WEIGHT = 1e-150
# A sparse column is centered if its nonzero entries have at least this fraction of the total weight. Below
# it, the mean is at most three standard deviations.
_MIN_DENSITY_TO_CENTER = 0.9
MAX_SPARSE_DENSITY = 0.05  # above this density, dense BLAS computes a Gram matrix faster
_BLOCKS_PER_TASK = 4  # the work of a task must exceed the cost of returning its Gram matrix


def make_scale_error(name: str) -> ValueError:
    """Return the error for the input ``name``, whose scale is outside the supported range."""
    return ValueError(f"{name} varies on a scale beyond 1e±45: change its units.")


def center_columns(X: Any, weight: Vector, has_intercept: bool) -> tuple[Matrix, Vector]:
    """Return a float64 copy of the dense X minus its weighted mean, and that mean.

    The mean is zero if ``has_intercept`` is false.
    """
    parts = [to_float_array(X)]
    mean = compute_mean_and_pivot(parts, weight, has_intercept)[0]
    return center_rows(parts, mean), mean.value


def _center_sparse(X: Any, weight: Vector, has_intercept: bool) -> tuple[Any, Vector]:
    """Return a CSR copy of X and the shift of each column. Only nearly dense columns are centered."""
    X = sparse.csr_array(X, dtype=np.float64, copy=True)
    X.sum_duplicates()
    shift = np.zeros(X.shape[1])
    dense_columns, sparse_part = split_dense_columns(
        X, weight, _MIN_DENSITY_TO_CENTER if has_intercept else np.inf
    )
    if not len(dense_columns):
        return sparse_part, shift
    columns, shift[dense_columns] = center_columns(X[:, dense_columns].toarray(), weight, True)
    indices = np.tile(dense_columns, len(columns))
    row_starts = np.arange(len(columns) + 1) * len(dense_columns)
    return sparse_part + sparse.csr_array((columns.ravel(), indices, row_starts), X.shape), shift


def take_columns(X: Any, columns: Indices) -> Any:
    """Return X[:, columns] for sorted, distinct ``columns``, without a copy if all are selected."""
    if len(columns) == X.shape[1]:
        return X
    return X[:, columns] if sparse.issparse(X) else X.take(columns, axis=1)


def compute_root_mean_squares(X: Any, weight: Vector) -> Vector:
    """Compute the root mean square of each column of X. ``weight`` must sum to 1."""
    if sparse.issparse(X):
        return np.sqrt(weight @ X.power(2))
    return np.sqrt(np.einsum("j,ji,ji->i", weight, X, X))


def iter_weighted_blocks(X: Any, weight: Vector) -> Iterator[Matrix]:
    """Yield dense blocks of the weighted rows √wⱼ·xⱼ, in the dtype of X."""
    sqrt_weight = np.sqrt(weight).astype(X.dtype, copy=False)[:, None]
    batch_size = compute_block_size(*X.shape)
    for start in range(0, X.shape[0], batch_size):
        rows = slice(start, start + batch_size)
        block = X[rows].toarray() if sparse.issparse(X) else X[rows]
        yield block * sqrt_weight[rows]


def compute_gram(X: Any, weight: Vector, workers: ParallelExecutor | None = None) -> Matrix:
    """Compute Xᵀ diag(weight) X for a non-negative ``weight``, in parallel if ``workers`` is given."""
    n_rows, n_columns = X.shape
    if sparse.issparse(X) and X.nnz < MAX_SPARSE_DENSITY * n_rows * n_columns:
        return (X.T @ X.multiply(weight[:, None])).toarray()
    batch_size = _BLOCKS_PER_TASK * compute_block_size(n_rows, n_columns)
    if workers is not None and n_rows > batch_size:
        batches = [slice(start, start + batch_size) for start in range(0, n_rows, batch_size)]
        grams = workers.map(lambda rows: compute_gram(X[rows], weight[rows]), batches, "moments")
        return reduce(np.add, grams)
    total = np.zeros((n_columns, n_columns))
    for block in iter_weighted_blocks(X, weight):
        total += block.T @ block
    return total


def _shift_and_scale(
    X: Any, weight: Vector, has_intercept: bool, scales: Vector | None
) -> tuple[Any, Vector]:
    """Return a copy of (X − shift) / scales, and the shift."""
    if sparse.issparse(X):
        X, shift = _center_sparse(X, weight, has_intercept)
        if scales is not None:
            X.data /= scales[X.indices]
    else:
        X, shift = center_columns(X, weight, has_intercept)
        if scales is not None:
            X /= scales
    return X, shift


@dataclass(frozen=True)
class Design:
    """The matrix (X − shift) / scales as a float64 array or CSR matrix, with row weights that sum to 1.

    With an intercept, a dense X has a weighted mean of zero. A sparse X keeps its zeros, so its ``mean`` is
    of the order of its standard deviation. ``threat.rescaled(scales)`` converts a threat to the scaled
    columns.
    """

    X: Any
    shift: Vector
    scales: Vector
    weight: Vector
    total_weight: float
    has_intercept: bool
    workers: ParallelExecutor

    @classmethod
    def from_rows(
        cls,
        X: Any,
        weight: Vector,
        has_intercept: bool,
        workers: ParallelExecutor,
        scales: Vector | None = None,
    ) -> Design:
        """Build a design from a copy of X, with a positive ``weight`` for each row.

        To standardize, pass the standard deviation of each column over all rows as ``scales``.
        """
        with np.errstate(over="ignore"):
            total_weight = float(weight.sum())
        if total_weight == np.inf:
            raise ValueError("The sum of sample_weight overflows float64: change its units.")
        weight = np.maximum(weight / total_weight, _MIN_WEIGHT)
        with np.errstate(invalid="ignore", over="ignore"):
            shifted, shift = _shift_and_scale(X, weight, has_intercept, scales)
            entries = shifted.data if sparse.issparse(X) else shifted
            rms_row_norm = np.sqrt(np.vdot(entries, entries) / len(weight))
        if not _MIN_SCALE < rms_row_norm < _MAX_SCALE and entries.any():
            check_finite_features(X)
            raise make_scale_error("X")
        if scales is None:
            scales = np.ones(len(shift))
        return cls(shifted, shift, scales, weight, total_weight, has_intercept, workers)

    def to_original_units(self, coef: Array, intercept: Any) -> tuple[Array, Any]:
        """Map ``coef`` and ``intercept`` to the original columns. The first axis may index several models."""
        coef = coef / self.scales
        return coef, intercept - coef @ self.shift

    @cached_property
    def mean(self) -> Vector:
        """The weighted mean of each column."""
        return self.weight @ self.X

    @cached_property
    def column_gram(self) -> Matrix:
        """The weighted Gram matrix Xᵀ diag(w) X, of shape (n_features, n_features)."""
        return compute_gram(self.X, self.weight, self.workers)
