"""Solve the dual ridge systems of all folds at one value of the shrinkage α, for more features than rows.

The dual ℓ₂ solver in ``_two_stage`` derives the system matrix M and the Gram matrix G, for which ‖Dθ‖² is
uᵀGu at the dual solution u. ``FoldRegressions`` defines each fold's pseudo-labels p, test rows C, free
variables γ and objective J.

With the Cholesky factorization M = LLᵀ, each fold's p and C are whitened by L⁻¹. Its γ then solves a small
least-squares problem, and L⁻ᵀ maps that problem's residual to u. Symmetric matrices are passed in packed
format: the lower triangle, row by row.
"""

from libc.math cimport NAN

from fastadv._backend.cython.dense cimport (
    copy_doubles,
    dot,
    factorize_cholesky,
    multiply_lower_rows,
    solve_lower,
    solve_lower_rows,
    solve_upper,
    solve_upper_rows,
    subtract_combination,
)

import numpy as np

# The rounding error of the system for γ scales with the largest entry of M⁻¹, so each pivot must be at least
# this fraction of that entry.
cdef double MIN_RELATIVE_SCHUR_PIVOT = 1e-7


cdef void unpack_lower(const double[::1] packed, double[:, ::1] out) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(out.shape[0]):
        copy_doubles(&packed[row * (row + 1) // 2], &out[row, 0], row + 1)


cdef class DualRidgeSolver:
    """Solves a ``FoldRegressions`` for one pair of matrices M and G at a time."""

    cdef const double[:, ::1] pseudo_labels, offsets, min_pivots
    cdef const double[:, :, ::1] test_rows, residual_projection
    cdef const double[::1] loss_offsets
    cdef Py_ssize_t n_folds, fold_size, rank
    cdef double[:, ::1] cholesky_factor, half_gram, whitened_labels, residuals, products, schur_factor
    cdef double[:, :, ::1] whitened_test_rows
    cdef double min_gamma_pivot

    def __init__(self, regressions):
        self.pseudo_labels = regressions.pseudo_labels
        self.test_rows = regressions.test_rows
        self.residual_projection = regressions.residual_projection
        self.offsets = regressions.offsets
        self.min_pivots = regressions.min_pivots
        self.loss_offsets = regressions.loss_offsets
        self.n_folds, self.fold_size, self.rank = regressions.test_rows.shape
        self.cholesky_factor, self.half_gram = np.empty((2, self.rank, self.rank))
        self.residuals, self.products = np.empty((2, self.n_folds, self.rank))
        self.whitened_labels = np.empty_like(regressions.pseudo_labels)
        self.whitened_test_rows = np.empty_like(regressions.test_rows)
        self.schur_factor = np.empty((self.fold_size, self.fold_size))

    @property
    def duals(self):
        """The dual solutions u of the last ``solve``, of shape (n_folds, rank)."""
        return np.asarray(self.residuals)

    cdef double factorize(self, const double[::1] matrix) noexcept nogil:
        # Factorize the packed `matrix`. Return the minimum ratio of a pivot to its diagonal entry, or 0 on
        # failure.
        cdef Py_ssize_t row
        cdef double pivot, min_relative_pivot = 1
        unpack_lower(matrix, self.cholesky_factor)
        if not factorize_cholesky(self.rank, &self.cholesky_factor[0, 0]):
            return 0
        self.min_gamma_pivot = 0
        for row in range(self.rank):
            pivot = self.cholesky_factor[row, row] * self.cholesky_factor[row, row]
            min_relative_pivot = min(min_relative_pivot, pivot / matrix[row * (row + 3) // 2])
            self.min_gamma_pivot = max(self.min_gamma_pivot, MIN_RELATIVE_SCHUR_PIVOT / pivot)
        return min_relative_pivot

    cdef void whiten(self) noexcept nogil:
        self.whitened_labels[:, :] = self.pseudo_labels
        solve_lower_rows(
            self.rank, &self.cholesky_factor[0, 0], self.pseudo_labels.shape[0], &self.whitened_labels[0, 0]
        )
        if self.fold_size:
            copy_doubles(
                &self.test_rows[0, 0, 0],
                &self.whitened_test_rows[0, 0, 0],
                self.n_folds * self.fold_size * self.rank,
            )
            solve_lower_rows(
                self.rank,
                &self.cholesky_factor[0, 0],
                self.n_folds * self.fold_size,
                &self.whitened_test_rows[0, 0, 0],
            )

    cdef double solve_test_variables(self, Py_ssize_t fold, double* gamma) noexcept nogil:
        # Write the fold's γ to `gamma`, and subtract its contribution from the fold's residual. Return the
        # decrease in the objective, or NaN if the system for γ is ill-conditioned.
        cdef Py_ssize_t m, other, fold_size = self.fold_size
        cdef const double* test_rows = &self.whitened_test_rows[fold, 0, 0]
        cdef double* residual = &self.residuals[fold, 0]
        cdef double* schur_factor = &self.schur_factor[0, 0]
        for m in range(fold_size):
            gamma[m] = dot(self.rank, test_rows + m * self.rank, residual) - self.offsets[fold, m]
            for other in range(m + 1):
                self.schur_factor[m, other] = self.residual_projection[fold, m, other]
                self.schur_factor[m, other] += dot(
                    self.rank, test_rows + m * self.rank, test_rows + other * self.rank
                )
        if not factorize_cholesky(fold_size, schur_factor):
            return NAN
        for m in range(fold_size):
            if (
                self.schur_factor[m, m] * self.schur_factor[m, m]
                <= max(self.min_gamma_pivot, self.min_pivots[fold, m])
            ):
                return NAN
        solve_lower(fold_size, schur_factor, fold_size, gamma)
        cdef double decrease = dot(fold_size, gamma, gamma)
        solve_upper(fold_size, schur_factor, fold_size, gamma)
        subtract_combination(fold_size, self.rank, test_rows, gamma, residual)
        return decrease

    cdef void solve_factorized(self, const double[::1] gram, double[:, ::1] out) noexcept nogil:
        # Fill `out` as `solve` describes, after M has been factorized.
        cdef Py_ssize_t fold, row, rank = self.rank
        cdef const double* pseudo_labels
        self.whiten()
        for fold in range(self.n_folds):
            pseudo_labels = &self.whitened_labels[min(fold, self.pseudo_labels.shape[0] - 1), 0]
            copy_doubles(pseudo_labels, &self.residuals[fold, 0], rank)
            out[fold, 1] = dot(rank, pseudo_labels, pseudo_labels) - self.loss_offsets[fold]
            if self.fold_size:
                out[fold, 1] -= self.solve_test_variables(fold, &out[fold, 2])
        solve_upper_rows(rank, &self.cholesky_factor[0, 0], self.n_folds, &self.residuals[0, 0])

        # G's lower triangle with a halved diagonal gives uᵀGu/2, at half the cost of a full product.
        unpack_lower(gram, self.half_gram)
        for row in range(rank):
            self.half_gram[row, row] /= 2
        self.products[:, :] = self.residuals
        multiply_lower_rows(rank, &self.half_gram[0, 0], self.n_folds, &self.products[0, 0])
        for fold in range(self.n_folds):
            out[fold, 0] = max(2 * dot(rank, &self.products[fold, 0], &self.residuals[fold, 0]), 0.0)

    def solve(self, const double[::1] matrix, const double[::1] gram, double[:, ::1] out):
        """Solve every fold, given M as ``matrix`` and G as ``gram``, both packed.

        Each row of ``out`` (n_folds, 2 + fold_size) receives uᵀGu, J + α‖Dθ‖² and γ. The second entry is NaN
        if the system for γ is ill-conditioned. Return the minimum ratio of a Cholesky pivot of M to its
        diagonal entry. If that is 0, the factorization failed and ``out`` is unchanged.
        """
        cdef double min_relative_pivot
        with nogil:
            min_relative_pivot = self.factorize(matrix)
            if min_relative_pivot:
                self.solve_factorized(gram, out)
        return min_relative_pivot
