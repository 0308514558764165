"""Approximate leave-one-out under a weighted ℓ₂ threat, from Cholesky factors and no eigendecomposition.

subspace.py defines M, K, W, γ and ζ. For stage 1's fit b and the threat D, let β = Db. Stage 2 is then Dθ =
(M + αI)⁻¹Mβ. Factorize M + α₀I at a guess α₀. The Krylov subspace of its inverse and Mβ contains Dθ, to
several digits, for every α near α₀. Stage 2 restricted to that subspace is a small diagonal problem, which
gives the shrinkage α and Dθ.

If every row is labeled, both stages together are one ridge regression with the penalty a‖θ‖² + Tα‖Dθ‖², where
a is stage 1's penalty and T the total weight. With α held fixed, a row's held-out residual is its training
residual divided by

    1 − h = 1 − h⁰ + Σᵢ γᵢtᵢ² − ζᵀ(M + αI)⁻¹ζ,

where h⁰ is its least-squares leverage and t its whitened coordinates, rotated by W. Each fold also uses the
full fit's ‖Dθ‖. These losses only guide the search for the penalty, and are never reported.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg

from fastadv._backend.blas import limit_blas_threads
from fastadv._backend.protocol import LossSums, RidgeBatch, TestRowBatch
from fastadv._linalg.spectrum import EPS, eigh
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._two_stage.shrinkage import solve_shrinkages
from fastadv._two_stage.solvers.base import Stage2Solution
from fastadv._two_stage.solvers.subspace import SchurComplement, SubspaceSolver
from fastadv._types import Array, Matrix, Vector

# With this many Krylov vectors, Dθ has five digits if α is within the following factor of α₀.
_N_KRYLOV_VECTORS = 12
_MAX_SHRINKAGE_RATIO = 5
# A root further from α₀ is inaccurate, so the next α₀ moves toward it by at most this factor.
_MAX_SHRINKAGE_STEP = 1e3
_MAX_FACTORIZATIONS = 6  # enough steps to cross the range of M's eigenvalues
# This relative increase of the diagonal keeps a numerically singular matrix positive definite.
_DIAGONAL_JITTER = 1e-11
# A smaller 1 − h is dominated by the jitter and by cancellation, so that fold is omitted.
_MIN_ONE_MINUS_LEVERAGE = 1e-6


class _FullFit(NamedTuple):
    shrinkage: float  # α
    sensitivity: Vector  # Dθ


def _factorize(matrix: Matrix, shrinkage: float) -> Matrix:
    """Return the lower Cholesky factor of ``matrix`` + ``shrinkage``·I, in Fortran order."""
    shifted = matrix.copy()
    np.fill_diagonal(shifted, matrix.diagonal() * (1 + _DIAGONAL_JITTER) + shrinkage)
    factor: Matrix = scipy.linalg.cholesky(shifted.T, lower=True, overwrite_a=True, check_finite=False)
    return factor


def _compute_krylov_basis(factor: Matrix, vector: Vector) -> Matrix:
    """Return orthonormal rows that span the first powers of (factor·factorᵀ)⁻¹ applied to ``vector``."""
    powers = np.empty((_N_KRYLOV_VECTORS, len(vector)))
    for power in powers:
        vector = scipy.linalg.cho_solve((factor, True), vector / np.linalg.norm(vector), check_finite=False)
        power[:] = vector
    return np.linalg.qr(powers.T).Q.T


def _solve_full_fit(schur: SchurComplement, diagonal_shift: float, candidate: CandidateBatch) -> _FullFit:
    """Solve stage 2 for the one ``candidate``."""
    ridge_sensitivity = schur.from_labeled_basis @ schur.decomposition.solve_ridge(candidate)[0]
    gradient = schur.multiply(ridge_sensitivity, diagonal_shift)
    if not gradient.any():
        return _FullFit(math.inf, gradient)
    matrix = schur.to_dense(diagonal_shift)
    diagonal = matrix.diagonal().copy()
    # The first guess treats M as diagonal. Beyond the bounds, α changes the Krylov subspace little.
    (guess,) = solve_shrinkages(gradient[None] / diagonal, candidate.epsilons, candidate.noise_vars, diagonal)
    bounds = _DIAGONAL_JITTER * diagonal.min(), diagonal.sum()
    guess = np.clip(guess, *bounds)
    for _ in range(_MAX_FACTORIZATIONS):
        basis = _compute_krylov_basis(_factorize(matrix, guess), gradient)
        eigenvalues, vectors = eigh(schur.multiply(basis, diagonal_shift) @ basis.T)
        eigenvalues = np.maximum(eigenvalues, EPS * eigenvalues[-1])
        basis = vectors.T @ basis
        coefs = basis @ gradient / eigenvalues
        # The part of βᵀMβ outside the subspace acts as noise.
        noise_vars = candidate.noise_vars + max(gradient @ ridge_sensitivity - eigenvalues @ coefs**2, 0)
        (shrinkage,) = solve_shrinkages(coefs[None], candidate.epsilons, noise_vars, eigenvalues)
        ratio = np.clip(shrinkage, *bounds) / guess
        if 1 / _MAX_SHRINKAGE_RATIO < ratio < _MAX_SHRINKAGE_RATIO:
            break
        guess *= np.clip(ratio, 1 / _MAX_SHRINKAGE_STEP, _MAX_SHRINKAGE_STEP)
    return _FullFit(shrinkage, (coefs * eigenvalues / (eigenvalues + shrinkage)) @ basis)


class CholeskyL2Solution(Stage2Solution):
    """The ``full_fits`` of some candidates at one penalty. Each fold must be a single row."""

    def __init__(
        self,
        schur: SchurComplement,
        diagonal_shift: float,
        candidates: CandidateBatch,
        full_fits: list[_FullFit],
    ) -> None:
        super().__init__(schur.decomposition, candidates)
        self.schur = schur
        self.diagonal_shift = diagonal_shift
        self.shrinkages = np.array([fit.shrinkage for fit in full_fits])
        self.sensitivities = np.array([fit.sensitivity for fit in full_fits])
        self.norms = np.linalg.norm(self.sensitivities, axis=1)

    def compute_coefs(self) -> Matrix:
        changes = self.ridge_coefs @ self.schur.from_labeled_basis.T - self.sensitivities
        return self.schur.restore_coefs(self.ridge_coefs, self.sensitivities, changes, self.diagonal_shift)

    @cached_property
    def _factors(self) -> dict[int, Matrix]:
        """The Cholesky factor of M + αI for each candidate index whose α is finite."""
        matrix = self.schur.to_dense(self.diagonal_shift)
        indices = np.flatnonzero(np.isfinite(self.shrinkages)).tolist()
        return {index: _factorize(matrix, self.shrinkages[index]) for index in indices}

    def _compute_one_minus_leverages(self, rows: RidgeBatch) -> Matrix:
        """Return 1 − h, of shape (n_candidates, n_rows)."""
        schur = self.schur
        eigenvalues = self.decomposition.labeled_spectrum.values
        whitened = schur.rotate_to_fixed_basis(rows.coords[:-1] / np.sqrt(eigenvalues)[:, None])
        filtered = schur.compute_filter_factors(self.diagonal_shift)[:, None] * whitened
        movable_rows = filtered.T @ schur.factor  # ζ
        at_infinity = rows.residual_projection.ravel() + np.vecdot(filtered, whitened, axis=0)
        one_minus_leverages = np.tile(at_infinity, (len(self.candidates), 1))
        for index, factor in self._factors.items():
            solved = scipy.linalg.solve_triangular(factor, movable_rows.T, lower=True, check_finite=False)
            one_minus_leverages[index] -= np.vecdot(solved, solved, axis=0)
        return one_minus_leverages

    def evaluate_folds(
        self, rows: RidgeBatch, covariance_rows: TestRowBatch, row_results: Array | None
    ) -> LossSums:
        assert row_results is None
        spectrum = self.decomposition.labeled_spectrum
        targets = self.candidates.targets
        ols_coefs = self.decomposition.cross_products[targets] / spectrum.values
        with limit_blas_threads(1):  # the products alternate between NumPy's and SciPy's BLAS
            coef_changes = ols_coefs - self.compute_coefs() @ spectrum.vectors
            residuals = rows.ols_residuals[targets] + coef_changes @ rows.coords[:-1]
            one_minus_leverages = self._compute_one_minus_leverages(rows)
        residuals /= np.where(one_minus_leverages > _MIN_ONE_MINUS_LEVERAGE, one_minus_leverages, np.nan)
        max_shifts = self.candidates.epsilons * self.norms
        return rows.backend.sum_test_losses(residuals, max_shifts[:, None], rows.sqrt_weight)


class CholeskyL2Solver(SubspaceSolver):
    """Approximates ``exact``, a solver for a weighted ℓ₂ threat and the labeled rows' own covariance."""

    def __init__(self, exact: SubspaceSolver) -> None:
        super().__init__(exact.covariance)
        self.schur = exact.schur
        # By (target, penalty, epsilon). Each fit is needed for its folds and for its training loss.
        self.full_fits: dict[tuple[int, float, float], _FullFit] = {}

    def _get_full_fit(self, candidate: CandidateBatch, diagonal_shift: float) -> _FullFit:
        key = candidate.targets.item(), candidate.penalties.item(), candidate.epsilons.item()
        if key not in self.full_fits:
            with limit_blas_threads(1):  # the products alternate between NumPy's and SciPy's BLAS
                self.full_fits[key] = _solve_full_fit(self.schur, diagonal_shift, candidate)
        return self.full_fits[key]

    def _solve_at_shift(self, candidates: CandidateBatch, diagonal_shift: float) -> Stage2Solution:
        single_indices = np.arange(len(candidates))[:, None]
        full_fits = [self._get_full_fit(candidates[index], diagonal_shift) for index in single_indices]
        return CholeskyL2Solution(self.schur, diagonal_shift, candidates, full_fits)
