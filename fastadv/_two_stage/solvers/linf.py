"""Stage 2 under an ℓ∞ threat: a lasso in the movable coordinates, solved by pivoting.

With M the Schur complement from ``subspace``, D the threat and b stage 1's fit, stage 2 minimizes ½ΔᵀMΔ +
λ‖Dθ‖₁, where Δ = D(b − θ) and the ℓ₁ penalty λ solves a scalar equation. This module factorizes the active
set's block of M. ``lasso_folds.pxi`` derives the pivoting, for the full fit and for the folds.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import cast

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from fastadv._backend.blas import limit_blas_threads
from fastadv._backend.numpy_backend import get_kernels
from fastadv._backend.parallel import raise_if_cancelled
from fastadv._backend.protocol import LassoBatch, LossSums, RidgeBatch, TestRowBatch
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._two_stage.projection import compute_covariance_scales, compute_influences, get_stacked_diagonal
from fastadv._two_stage.shrinkage import MEAN_ABS_NORMAL
from fastadv._two_stage.solvers.base import Stage2Solution
from fastadv._two_stage.solvers.covariance import Covariance
from fastadv._two_stage.solvers.subspace import MAX_EXPLICIT_WIDTH, SchurComplement, SubspaceSolver
from fastadv._types import Array, Indices, Matrix, Vector

# The full fit refactorizes after this many pivots, which also discards their accumulated rounding error.
_PIVOTS_PER_TABLEAU = 100
# This many tableau columns cost little more than one, so those most likely to be needed are prefetched.
_PREFETCH_COLUMNS = 64
# Prefetching stops once the tableau holds this many entries.
_MAX_PREFETCH_ENTRIES = 1 << 24
# A variable seldom pivots more than twice. Beyond these limits the full fit is cycling on rounding error.
_MIN_TABLEAUX = 20
_MAX_PIVOTS_PER_VARIABLE = 10
# A fold that needs this many more pivots than there are active variables is refitted.
_MAX_EXTRA_FOLD_PIVOTS = 200
# The relative rounding error of a product with M, with an allowance for long sums.
_GRADIENT_RTOL = 1e-14
# This relative increase of the diagonal keeps a numerically singular block positive definite.
_DIAGONAL_JITTER = 1e-15
# The kernel divides by the downdate factor. This value replaces 0, for a covariance that folds do not change.
_NEGLIGIBLE_DOWNDATE = 1e-120
# The folds typically request at most this many columns of a tableau.
_TYPICAL_N_COLUMNS = 4 * _PREFETCH_COLUMNS


class LassoMatrix:
    """The matrix M at one stage-1 penalty. For wide data it is kept in factored form."""

    def __init__(self, schur: SchurComplement, ridge: float) -> None:
        self.schur = schur
        self.ridge = ridge
        self.filter_factors = schur.compute_filter_factors(ridge)
        self.penalty = ridge / schur.radii**2
        self.dense: Matrix | None = None
        if len(schur.radii) <= MAX_EXPLICIT_WIDTH * len(schur.factor):
            self.dense = schur.to_dense(ridge)
        diagonal = np.einsum("r,ri,ri->i", self.filter_factors, schur.factor, schur.factor)
        self.sqrt_diagonal = np.sqrt(diagonal + self.penalty)

    def multiply(self, vectors: Matrix) -> Matrix:
        """Return ``vectors @ M`` through M's factor: the dense matrix loses small eigenvalues to rounding."""
        return self.schur.multiply(vectors, self.ridge)

    def get_rows(self, variables: Indices) -> Matrix:
        if self.dense is not None:
            return self.dense[variables]
        factor = self.schur.factor
        rows = (factor[:, variables].T * self.filter_factors) @ factor
        rows[np.arange(len(variables)), variables] += self.penalty[variables]
        return rows


@dataclass(frozen=True)
class Lasso:
    """The stage-2 problem of one candidate."""

    matrix: LassoMatrix
    coefs: Vector  # Db
    epsilon: float
    noise_var: float


class Tableau:
    """The optimality conditions of ``lasso``, solved for the active set with the nonzero ``signs``."""

    def __init__(self, lasso: Lasso, signs: Vector, solution: Vector, l1_penalty: float) -> None:
        self.matrix = lasso.matrix
        self.epsilon = lasso.epsilon
        self.noise_var = lasso.noise_var
        self.signs = signs
        self.solution = solution
        self.l1_penalty = l1_penalty
        self.sqrt_diagonal = self.matrix.sqrt_diagonal
        self.gradient_tolerance = _GRADIENT_RTOL * float(np.abs(lasso.coefs) @ self.sqrt_diagonal)
        self.columns: dict[int, Vector] = {}

        self.active = np.flatnonzero(signs)
        self.active_rows = self.matrix.get_rows(self.active)
        self.cholesky = _factorize_cholesky(self.active_rows[:, self.active])

        self.reference_coef = solution
        self.coef_offset = lasso.coefs - self.reference_coef
        self.gradient = self.matrix.multiply(self.coef_offset)
        self.constant_term, self.penalty_slope = self.sweep(np.stack([self.gradient, -signs]))
        unpenalized_change = self.compute_sensitivity_change(0.0)
        self.quadratic_loss = float(unpenalized_change @ self.matrix.multiply(unpenalized_change))

    def compute_sensitivity_change(self, l1_penalty: float) -> Vector:
        """Return Δ at ``l1_penalty``, with the active set held fixed."""
        unknowns = self.constant_term + l1_penalty * self.penalty_slope
        return self.coef_offset + np.where(self.signs, unknowns, 0)

    def sweep(self, gradients: Matrix) -> Matrix:
        """Apply the sweep operator of the active set to each row g of ``gradients``.

        The active entries of the result are the step in Δ that zeroes g there. The others are the gradient
        after that step.
        """
        if not len(self.active):
            return gradients.copy()
        steps = dpotrs(self.cholesky, gradients[:, self.active].T)[0].T
        swept = steps @ self.active_rows
        np.subtract(gradients, swept, out=swept)
        swept[:, self.active] = -steps
        return swept

    @cached_property
    def _prefetch_order(self) -> Iterator[int]:
        """The variable indices, starting with those nearest to entering or leaving the active set."""
        gradients = self.constant_term + self.l1_penalty * self.penalty_slope
        distance_to_leave = np.abs(self.solution) * self.sqrt_diagonal
        distance_to_enter = (self.l1_penalty - np.abs(gradients)) / self.sqrt_diagonal
        order = np.argsort(np.where(self.signs, distance_to_leave, distance_to_enter))
        return iter(order[: _MAX_PREFETCH_ENTRIES // len(order)].tolist())

    def get_column(self, variable: int) -> Vector:
        if variable not in self.columns:
            variables = np.array([variable, *islice(self._prefetch_order, _PREFETCH_COLUMNS)])
            rows = self.matrix.get_rows(variables)
            active = np.flatnonzero(self.signs[variables])
            rows[active] = 0
            rows[active, variables[active]] = -1
            for index, column in zip(variables.tolist(), self.sweep(rows), strict=True):
                # Do not replace a cached column: the kernel may be reading it.
                self.columns.setdefault(index, column)
        return self.columns[variable]


def _factorize_cholesky(block: Matrix) -> Matrix:
    """Return the upper Cholesky factor of ``block``, the active block of M, whose diagonal is modified."""
    if not len(block):
        return block
    np.fill_diagonal(block, block.diagonal() * (1 + _DIAGONAL_JITTER))
    factor, failed = dpotrf(block)
    if failed or not np.isfinite(factor.diagonal()).all():  # OpenBLAS reports success for a matrix with NaN
        raise FloatingPointError(
            "The active features of the ℓ∞ fit are numerically collinear: raise ridge_alpha."
        )
    return cast(Matrix, factor)


def solve_lasso(lasso: Lasso) -> Tableau:
    """Solve the full fit. Return the tableau of its active set, with the solution and the ℓ₁ penalty."""
    n_variables = len(lasso.coefs)
    signs = np.zeros(n_variables)
    solution = np.zeros(n_variables)
    # Start at the ℓ₁ penalty that corresponds to θ = 0.
    signal = abs(lasso.matrix.multiply(lasso.coefs) @ lasso.coefs)
    l1_penalty = float(lasso.epsilon * MEAN_ABS_NORMAL * np.sqrt(signal + lasso.noise_var))
    if l1_penalty == 0:
        l1_penalty = 1.0
    for _ in range(_MIN_TABLEAUX + _MAX_PIVOTS_PER_VARIABLE * n_variables // _PIVOTS_PER_TABLEAU):
        raise_if_cancelled()
        tableau = Tableau(lasso, signs, solution, l1_penalty)
        signs, solution, l1_penalty, is_final = get_kernels().solve_lasso_tableau(
            tableau, _PIVOTS_PER_TABLEAU
        )
        if is_final:
            tableau.solution = solution
            tableau.l1_penalty = l1_penalty
            return tableau
    raise FloatingPointError(
        "The ℓ∞ active set did not converge because of rounding error: raise ridge_alpha."
    )


class LinfSolution(Stage2Solution):
    """One lasso for each candidate, all at the same stage-1 penalty."""

    def __init__(
        self, covariance: Covariance, schur: SchurComplement, ridge: float, candidates: CandidateBatch
    ) -> None:
        super().__init__(covariance.decomposition, candidates)
        self.covariance = covariance
        self.schur = schur
        self.matrix = LassoMatrix(schur, ridge)
        ridge_sensitivities = self.ridge_coefs @ schur.from_labeled_basis.T
        with limit_blas_threads(1):  # The products are small, and alternate between NumPy's and SciPy's BLAS.
            self.tableaux = [
                solve_lasso(Lasso(self.matrix, coefs, epsilon, noise_var))
                for coefs, epsilon, noise_var in zip(
                    ridge_sensitivities, candidates.epsilons, candidates.noise_vars, strict=True
                )
            ]
        self.sensitivities = np.array([tableau.solution for tableau in self.tableaux])
        self.norms = np.abs(self.sensitivities).sum(axis=1)
        l1_penalties = np.array([tableau.l1_penalty for tableau in self.tableaux])
        self.shrinkages = np.where(self.norms > 0, l1_penalties / candidates.epsilons, np.inf)

    def compute_coefs(self) -> Matrix:
        changes = np.array(
            [tableau.compute_sensitivity_change(tableau.l1_penalty) for tableau in self.tableaux]
        )
        return self.schur.restore_coefs(self.ridge_coefs, self.sensitivities, changes, self.matrix.ridge)

    @cached_property
    def _gradient_from_labeled_basis(self) -> Matrix:
        """MDV, where V is the labeled eigenbasis."""
        return self.matrix.multiply(self.schur.from_labeled_basis.T).T

    def _compute_influences(self, rows: RidgeBatch, from_labeled_basis: Matrix) -> Matrix:
        """Return ``from_labeled_basis`` times each row's influence A⁻¹x̃, as (n_rows, n_variables)."""
        return compute_influences(
            rows, self.decomposition, from_labeled_basis, self.candidates.penalties[:1]
        )[0].T.copy()

    def _make_lasso_batches(self, rows: RidgeBatch, test_batch: TestRowBatch) -> Iterator[LassoBatch]:
        """Yield the kernel's input for each candidate, in which the test rows are extra tableau variables."""
        schur = self.schur
        filter_factors = self.matrix.filter_factors
        fold_size, n_folds = rows.row_ids.shape
        rotated = schur.rotate_to_fixed_basis(
            test_batch.coords[: len(filter_factors)] * schur.whitening[:, None]
        )
        test_rows = rotated.T @ (filter_factors[:, None] * schur.factor)  # ζ
        influence = self._compute_influences(rows, schur.from_labeled_basis)
        gradient_influence = self._compute_influences(rows, self._gradient_from_labeled_basis)

        # Ω⁻¹ is the residual projection of a regression on the fixed features alone.
        downdate = self.covariance.downdate_factor
        if downdate:
            inverse = test_batch.residual_projection / downdate + rows.backend.compute_fold_grams(
                rotated, filter_factors, fold_size
            )
        else:
            downdate = _NEGLIGIBLE_DOWNDATE / self.decomposition.total_weight
            inverse = test_batch.residual_projection / downdate
        initial_diagonal = get_stacked_diagonal(inverse).copy()
        min_pivot = get_kernels().MIN_RELATIVE_PIVOT * initial_diagonal
        min_pivot += np.maximum(test_batch.min_pivot, schur.compute_min_pivot(self.matrix.ridge)) / downdate

        for tableau in self.tableaux:
            swept = tableau.sweep(test_rows)
            active_test_rows = test_rows[:, tableau.active].reshape(fold_size, n_folds, -1)
            active_swept = swept[:, tableau.active].reshape(fold_size, n_folds, -1)
            products = active_test_rows.transpose(1, 0, 2) @ active_swept.transpose(1, 2, 0)
            tableau_block = inverse + products.transpose(1, 2, 0)
            yield LassoBatch(
                influence=influence,
                gradient_influence=gradient_influence,
                swept_influence=tableau.sweep(gradient_influence),
                tableau_columns=swept,
                tableau_block=np.ascontiguousarray(tableau_block),
                initial_diagonal=initial_diagonal,
                min_pivot=min_pivot,
                covariance_scales=compute_covariance_scales(test_batch, self.covariance.downdate_factor),
                downdate_factor=downdate,
                max_pivots=_MAX_EXTRA_FOLD_PIVOTS + len(tableau.active),
            )

    def evaluate_folds(
        self,
        rows: RidgeBatch,
        test_batch: TestRowBatch,
        samples: Array | None,
        sensitivities: Array | None = None,
    ) -> LossSums:
        clean_residuals = np.empty((len(self.candidates), rows.row_ids.size))
        _, needs_refit = rows.backend.evaluate_ridge_folds(rows, self.ridge_tables, clean_residuals)
        if samples is None:
            samples = np.empty((3, *clean_residuals.shape))
        results = np.empty((3, rows.row_ids.size))
        for index, lasso_batch in enumerate(self._make_lasso_batches(rows, test_batch)):
            raise_if_cancelled()
            coefs = None if sensitivities is None else sensitivities[index]
            rows.backend.solve_lasso_folds(
                self.tableaux[index], lasso_batch, clean_residuals[index], results, coefs
            )
            samples[:, index] = results
        residuals, norms, _ = samples
        residuals[:, rows.sqrt_weight.ravel() == 0] = 0
        n_folds = rows.row_ids.shape[1]
        max_shifts = self.candidates.epsilons[:, None] * norms[:, :n_folds]
        loss_sums, failed = rows.backend.sum_test_losses(residuals, max_shifts, rows.sqrt_weight)
        return loss_sums, needs_refit | failed


class LinfSolver(SubspaceSolver):
    """The primal solver for per-feature radii under the ℓ∞ norm."""

    def _solve_at_shift(self, candidates: CandidateBatch, ridge: float) -> Stage2Solution:
        return LinfSolution(self.covariance, self.schur, ridge, candidates)

    def count_table_entries(self, n_candidates: int) -> int:
        return super().count_table_entries(n_candidates * min(len(self.schur.radii), _TYPICAL_N_COLUMNS))
