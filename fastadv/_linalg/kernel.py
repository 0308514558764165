"""Compute the SVD of wide data, dense or sparse, from its n × n kernel matrix.

X̃ is the centered X, w holds the row weights, and W = diag(w). Products with the centered rows are computed
one block of columns at a time, so that no centered copy of X is stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fastadv._backend.numpy_backend import to_float_array
from fastadv._data.rows import BLOCK_ENTRIES
from fastadv._linalg.centering import (
    CompensatedMean,
    center_rows,
    compute_mean_and_pivot,
    find_max_weight_row,
    split_dense_columns,
)
from fastadv._linalg.limits import check_memory
from fastadv._linalg.spectrum import (
    EPS,
    MAX_GRAM_CONDITION,
    Spectrum,
    compute_rank_tolerance,
    count_small_eigenvalues,
    decompose_factor,
    eigh,
    refine_small_eigenpairs,
)
from fastadv._types import Indices, Matrix, Vector

# The kernel matrix is read and written once for each block, so its blocks are large.
LARGE_BLOCK_ENTRIES = 1 << 22
# The eigensolver needs memory for this many kernel matrices, so a block may use as much beforehand.
_N_EIGENSOLVER_MATRICES = 3


class HouseholderRows:
    """The matrix M = H√W X without one row, as an implicit operator.

    The Householder reflection H maps the direction √w of the intercept to the dropped row. M has the scatter
    matrix of the centered rows, without the null direction that centering adds. Each column is divided by its
    entry in ``scales``, unless that is None.
    """

    def __init__(self, X: Any, weight: Vector | None, intercept: bool, scales: Vector | None) -> None:
        self.is_sparse = sparse.issparse(X)
        self.X = sparse.csc_array(X, dtype=np.float64) if self.is_sparse else X
        self.weight = weight
        self.intercept = intercept
        self.scales = scales
        self.n_rows, self.n_features = X.shape
        self.n_reflected_rows = self.n_rows - 1 if intercept else self.n_rows  # of M
        self.max_weight_row = find_max_weight_row(weight)
        self.sqrt_weight = np.ones(self.n_rows) if weight is None else np.sqrt(weight)
        self.unit_sqrt_weight = self.sqrt_weight / np.linalg.norm(self.sqrt_weight)

        # Dense columns are densified and centered. The others stay sparse: see ``split_dense_columns``.
        self.dense_columns = np.arange(self.n_features)
        self.sparse_columns = np.arange(0)
        origin = np.zeros(self.n_features)
        self.mean = CompensatedMean(origin, np.zeros(self.n_features))
        self.pivot = CompensatedMean(origin, np.zeros(self.n_features))
        self.is_constant = np.zeros(self.n_features, dtype=bool)  # up to rounding error
        if self.is_sparse:
            self._separate_sparse_columns(X)
        for block_columns in self._split_columns(self.dense_columns, LARGE_BLOCK_ENTRIES):
            mean, pivot = compute_mean_and_pivot(
                [to_float_array(self.X[:, block_columns])], weight, intercept
            )
            origin[block_columns] = mean.origin
            self.mean.offset[block_columns] = mean.offset
            self.pivot.offset[block_columns] = pivot.offset
            if mean.ranges is not None:
                self.is_constant[block_columns] = mean.ranges.is_constant

    def _separate_sparse_columns(self, X: Any) -> None:
        self.dense_columns, sparse_part = split_dense_columns(X, self.weight)
        self.sparse_columns = np.unique(sparse_part.indices).astype(np.intp)
        weighted = sparse.diags_array(self.sqrt_weight) @ sparse_part
        self.sparse_rows = sparse.csc_array(weighted)[:, self.sparse_columns]
        if self.intercept:
            means = self.unit_sqrt_weight**2 @ sparse_part
            self.mean.offset[self.sparse_columns] = means[self.sparse_columns]
        if self.scales is not None:
            self.sparse_rows = self.sparse_rows @ sparse.diags_array(1 / self.scales[self.sparse_columns])

    def _split_columns(self, columns: Indices, max_entries: int) -> list[slice | Indices]:
        """Split ``columns`` into blocks of at most ``max_entries`` entries."""
        block_size = max(1, max_entries // self.n_rows)
        parts = [slice(start, start + block_size) for start in range(0, len(columns), block_size)]
        return [columns[part] if self.is_sparse else part for part in parts]

    def _drop_max_weight_row(self, rows: Matrix) -> Matrix:
        if not self.intercept:
            return rows
        # Row 0 overwrites the dropped row, which saves a copy.
        rows[self.max_weight_row] = rows[0]
        return rows[1:]

    def _iter_dense_blocks(
        self, max_entries: int = BLOCK_ENTRIES
    ) -> Iterator[tuple[slice | Indices, Matrix]]:
        """Yield the column indices and the values of each block of dense columns of M."""
        sqrt_weight = None if self.weight is None else self.sqrt_weight
        for block_columns in self._split_columns(self.dense_columns, max_entries):
            rows = center_rows([self.X[:, block_columns]], self.pivot[block_columns], sqrt_weight)
            block = self._drop_max_weight_row(rows)
            block[:, np.flatnonzero(self.is_constant[block_columns])] = 0
            if self.scales is not None:
                block /= self.scales[block_columns]
            yield block_columns, block

    def _apply_householder(self, vectors: Matrix) -> Matrix:
        normal = self.unit_sqrt_weight.copy()
        normal[self.max_weight_row] += 1
        coefficients = normal @ vectors / normal[self.max_weight_row]  # the divisor is ‖normal‖²/2
        vectors -= np.multiply.outer(normal, coefficients)
        return vectors

    def reflect(self, vectors: Matrix) -> Matrix:
        """Map ``vectors`` from shape (n_rows, k) to shape (n_reflected_rows, k), overwriting them."""
        return self._drop_max_weight_row(self._apply_householder(vectors)) if self.intercept else vectors

    def unreflect(self, vectors: Matrix) -> Matrix:
        """Map ``vectors`` from shape (n_reflected_rows, k) to shape (n_rows, k), orthogonal to √w."""
        if not self.intercept:
            return vectors
        out = np.vstack([np.zeros(vectors.shape[1]), vectors])
        out[0] = out[self.max_weight_row]
        out[self.max_weight_row] = 0
        return self._apply_householder(out)

    def combine_rows(self, row_coefs: Matrix) -> Matrix:
        """Return row_coefs · M."""
        out = np.zeros((len(row_coefs), self.n_features))
        for block_columns, block in self._iter_dense_blocks():
            out[:, block_columns] = row_coefs @ block
        if self.sparse_columns.size:
            out[:, self.sparse_columns] = self.unreflect(row_coefs.T).T @ self.sparse_rows
        return out

    def multiply_transpose(self, vectors: Matrix) -> Matrix:
        """Return vectors · Mᵀ."""
        out = np.zeros((len(vectors), self.n_reflected_rows))
        for block_columns, block in self._iter_dense_blocks():
            out += vectors[:, block_columns] @ block.T
        if self.sparse_columns.size:
            out += self.reflect(self.sparse_rows @ vectors[:, self.sparse_columns].T).T
        return out

    def compute_kernel(self) -> Matrix:
        """Return MMᵀ."""
        kernel = np.zeros((self.n_reflected_rows, self.n_reflected_rows))
        max_entries = max(LARGE_BLOCK_ENTRIES, _N_EIGENSOLVER_MATRICES * kernel.size)
        for _, block in self._iter_dense_blocks(max_entries):
            kernel += block @ block.T
        if self.sparse_columns.size:
            unreflected = (self.sparse_rows @ self.sparse_rows.T).toarray()
            kernel += self.reflect(self.reflect(unreflected).T)
        return kernel

    def multiply_gram(self, row_coefs: Matrix) -> tuple[Matrix, Matrix]:
        """Return PMᵀ and PPᵀ for P = row_coefsᵀM, which is never stored whole. This is a ``GramOperator``."""
        count = row_coefs.shape[1]
        image = np.zeros((count, self.n_reflected_rows))
        inner = np.zeros((count, count))
        for _, block in self._iter_dense_blocks(LARGE_BLOCK_ENTRIES):
            part = row_coefs.T @ block
            image += part @ block.T
            inner += part @ part.T
        block_size = max(1, LARGE_BLOCK_ENTRIES // count)
        unreflected_coefs = self.unreflect(row_coefs)
        for start in range(0, len(self.sparse_columns), block_size):
            columns = self.sparse_rows[:, start : start + block_size]
            part = columns.T @ unreflected_coefs
            image += self.reflect(columns @ part).T
            inner += part.T @ part
        return image, inner

    def compute_column_norms(self) -> Vector:
        """Return the column norms of M. Sparse columns are not centered, which changes theirs little."""
        squares = np.zeros(self.n_features)
        for block_columns, block in self._iter_dense_blocks():
            squares[block_columns] = np.einsum("ji,ji->i", block, block)
        if self.sparse_columns.size:
            squares[self.sparse_columns] = self.sparse_rows.multiply(self.sparse_rows).sum(axis=0)
        return np.sqrt(squares)

    def to_dense(self) -> Matrix:
        """Return M."""
        out = np.zeros((self.n_reflected_rows, self.n_features))
        for block_columns, block in self._iter_dense_blocks(LARGE_BLOCK_ENTRIES):
            out[:, block_columns] = block
        if self.sparse_columns.size:
            out[:, self.sparse_columns] = self.reflect(self.sparse_rows.toarray())
        return out


# With a larger ratio among the n largest column norms, rounding error would hide the smaller columns.
_MAX_COLUMN_NORM_RATIO = 1e4
# A vector is corrected only along singular values this many times its own. Elsewhere a correction adds error.
_MIN_CORRECTION_RATIO = 4
# Safety factors of the null space test, on the rounding errors of a sum over the rows and of a null vector.
_SUM_SAFETY_FACTOR = 4
_NULL_SAFETY_FACTOR = 16
# An SVD of the dense rows holds them, their scaled copy, LAPACK's copy and V.
_N_SVD_COPIES = 4


@dataclass(frozen=True)
class RowSVD:
    """The SVD √W X̃ = left·diag(√values)·Vᵀ. ``null`` completes ``left`` and √w to an orthonormal basis.

    V is as large as X. Unless the decomposition has produced it as ``vectors``, it stays implicit, as
    Mᵀ·reflected_left/√values, where M is ``rows``.
    """

    rows: HouseholderRows
    values: Vector
    reflected_left: Matrix  # M's left singular vectors
    reflected_null: Matrix
    relative_errors: Vector | float
    null_error: float
    vectors: Matrix | None = None

    @cached_property
    def left(self) -> Matrix:
        return self.rows.unreflect(self.reflected_left)

    @cached_property
    def null(self) -> Matrix:
        return self.rows.unreflect(self.reflected_null)

    @property
    def magnitudes(self) -> Vector:
        """The scale of the rounding error in each column of ``coordinates``."""
        if self.vectors is None:
            return np.full(len(self.values), np.sqrt(self.values[-1]))
        column_squares = self.rows.compute_column_norms() ** 2
        projected_squares = column_squares @ self.vectors**2
        return np.sqrt(projected_squares * len(self.values))

    @cached_property
    def coordinates(self) -> Matrix:
        """The centered rows in the basis V: X̃V, of shape (n_rows, rank)."""
        out = self.left * np.sqrt(self.values)
        return out if self.rows.weight is None else out / self.rows.sqrt_weight[:, None]

    def project(self, vectors: Matrix) -> Matrix:
        """Return vectors · V."""
        if self.vectors is not None:
            return vectors @ self.vectors
        return self.rows.multiply_transpose(vectors) @ self.reflected_left / np.sqrt(self.values)

    @property
    def _is_ill_conditioned(self) -> bool:
        """Whether a sum over the rows, whose error grows with the condition number, needs refinement."""
        return bool(self.values[-1] > MAX_GRAM_CONDITION * self.values[0])

    def expand(self, coefs: Matrix) -> Matrix:
        """Return coefs · Vᵀ."""
        if self.vectors is not None:
            return coefs @ self.vectors.T
        singular_values = np.sqrt(self.values)
        scaled = coefs / singular_values
        out = self.rows.combine_rows(scaled @ self.reflected_left.T)
        if self._is_ill_conditioned:
            # One step of iterative refinement. A vector's effective singular value is ‖coefs‖ / ‖scaled‖.
            coef_norms = np.linalg.norm(coefs, axis=1, keepdims=True)
            scaled_norms = np.linalg.norm(scaled, axis=1, keepdims=True)
            is_correctable = singular_values * scaled_norms > _MIN_CORRECTION_RATIO * coef_norms
            residual = np.where(is_correctable, coefs - self.project(out), 0)
            out += self.rows.combine_rows(residual / singular_values @ self.reflected_left.T)
        return out

    def to_spectrum(self) -> Spectrum:
        """Return the spectrum of X̃ᵀWX̃, with an explicit V."""
        if self.vectors is None and not self._is_ill_conditioned:
            scaled_left = self.reflected_left / np.sqrt(self.values)
            transposed = self.rows.combine_rows(scaled_left.T)
        else:
            transposed = self.expand(np.eye(len(self.values)))
        return Spectrum(self.values, transposed.T, self.relative_errors)


def _is_left_null_space(rows: HouseholderRows, null: Matrix, bounds: Vector) -> bool:
    """Return whether nullᵀM is within the error ``bounds`` of each column, as it is for duplicate rows."""
    batch_size = max(1, LARGE_BLOCK_ENTRIES // rows.n_features)
    for start in range(0, null.shape[1], batch_size):
        image = rows.combine_rows(null[:, start : start + batch_size].T)
        if not (np.abs(image) <= bounds).all():
            return False
    return True


def _decompose_kernel(rows: HouseholderRows, magnitudes: Vector | float) -> RowSVD | None:
    """Return the SVD from the kernel matrix, or None if the result would depend on the column scales."""
    kernel = rows.compute_kernel()
    tolerance = compute_rank_tolerance(rows.n_features)
    floor = (tolerance * np.max(magnitudes)) ** 2
    if not kernel.diagonal().max(initial=0) > MAX_GRAM_CONDITION * floor:
        return None
    values, left = eigh(kernel)
    column_norms = np.empty(0)  # without a small eigenvalue there is no null space to test
    if count_small_eigenvalues(values):
        column_norms = np.maximum(rows.compute_column_norms(), magnitudes)
        largest_norms = np.sort(column_norms[column_norms > 0])[-rows.n_reflected_rows :]
        if largest_norms[-1] > _MAX_COLUMN_NORM_RATIO * largest_norms[0]:
            return None
    floor = max(floor, tolerance**2 * values[-1])
    no_targets = left[:0]
    refined = refine_small_eigenpairs(values, left, no_targets, rows.multiply_gram, floor)
    spectrum = refined.spectrum
    null_error = EPS * np.sqrt(spectrum.values[-1] / spectrum.values[0])
    rtol = _SUM_SAFETY_FACTOR * tolerance + _NULL_SAFETY_FACTOR * null_error
    if not _is_left_null_space(rows, refined.null, column_norms * rtol):
        return None
    return RowSVD(rows, spectrum.values, spectrum.vectors, refined.null, spectrum.relative_errors, null_error)


def decompose_rows(
    X: Any,
    weight: Vector | None,
    intercept: bool,
    magnitudes: Vector | float = 0,
    scales: Vector | None = None,
) -> RowSVD:
    """Return the SVD of ``X`` / ``scales``, dense or sparse, with not many more rows than columns.

    ``X`` is finite and ``weight`` is positive. ``magnitudes`` is as in ``decompose_factor``.
    """
    rows = HouseholderRows(X, weight, intercept, scales)
    decomposition = _decompose_kernel(rows, magnitudes)
    if decomposition is not None:
        return decomposition
    n_floats = _N_SVD_COPIES * rows.n_reflected_rows * rows.n_features
    check_memory(n_floats, f"X of shape {X.shape}, with columns in very different units,")
    left, null, spectrum = decompose_factor(rows.to_dense(), rows.n_rows, magnitudes)
    error = float(np.max(spectrum.relative_errors))
    return RowSVD(rows, spectrum.values, left, null, spectrum.relative_errors, error, spectrum.vectors)
