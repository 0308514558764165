"""Stage 2 in the k coordinates that a threat can move, with the rest of θ eliminated.

Stage 2 keeps θ close to the ridge fit b in the norm of B = Σ + τI, and the attack depends only on Dθ, for
the threat's k × d matrix D. Minimizing (θ − b)ᵀB(θ − b) over the rest of θ leaves ΔᵀMΔ, with Δ = D(b − θ)
and the Schur complement M = (DB⁻¹Dᵀ)⁻¹. Write D = diag(radii)·axes with orthonormal axes, and B = LᵀL + τI.
Split L into its component along the axes and its fixed component. With W and σ the left singular vectors
and the singular values of the fixed component,

    M = Kᵀ diag(γ) K + τ/radii²,    K = WᵀL·axesᵀ/radii,    γ = τ/(τ + σ²).

One decomposition serves every penalty, and no term is subtracted. Removing a row z = Lᵀt subtracts a
multiple of zzᵀ from B, and so a multiple of ζζᵀ from M, with ζ = Kᵀ diag(γ) Wᵀt.
"""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fastadv._linalg.kernel import RowSVD, decompose_rows
from fastadv._linalg.spectrum import EPS
from fastadv._threat import DirectionsThreat, RadiiThreat
from fastadv._two_stage.decomposition import CandidateBatch, GramDecomposition
from fastadv._two_stage.projection import SAFE_ONE_MINUS_LEVERAGE
from fastadv._two_stage.solvers.base import N_TABLES_PER_SOLUTION, Stage2Solution, Stage2Solver
from fastadv._two_stage.solvers.covariance import Covariance
from fastadv._types import Matrix, Vector

# A pivot must be this many times its rounding error, so that it has nine correct digits.
_MIN_PIVOT_TO_ERROR_RATIO = 1e9
# M is formed explicitly only up to this many variables per row of K. Beyond that, products go through K.
MAX_EXPLICIT_WIDTH = 4


class ThreatSubspace:
    """The k coordinates of θ that the attack depends on: D = diag(radii)·axes, with positive radii."""

    def __init__(self, decomposition: GramDecomposition) -> None:
        self.decomposition = decomposition
        self.threat = decomposition.config.scaled_threat
        self.radii, self.axes = self._compute_principal_axes()

    def _compute_principal_axes(self) -> tuple[Vector, Any]:
        if isinstance(self.threat, DirectionsThreat):
            return self.threat.principal_axes
        assert isinstance(self.threat, RadiiThreat)
        columns = self.threat.movable
        row_starts = np.arange(len(columns) + 1)
        shape = (len(columns), len(self.threat.radii))
        axes = sparse.csr_array((np.ones(len(columns)), columns, row_starts), shape)
        return self.threat.radii[columns], axes

    @cached_property
    def from_labeled_basis(self) -> Matrix:
        """DV, for the labeled eigenbasis V."""
        return self.radii[:, None] * self.project_to_axes(self.decomposition.labeled_spectrum.vectors)

    def project_to_axes(self, columns: Matrix) -> Matrix:
        """Return axes·columns. If every feature can move, that is ``columns`` itself and not a copy."""
        if isinstance(self.threat, RadiiThreat):
            return columns if len(self.radii) == len(columns) else columns[self.threat.movable]
        return self.axes @ columns

    def get_fixed_component(self, coefs: Matrix) -> Matrix:
        """Return the component of each row of ``coefs`` that is orthogonal to the axes."""
        if isinstance(self.threat, RadiiThreat):
            return np.where(self.threat.radii == 0, coefs, 0)
        return coefs - coefs @ self.axes.T @ self.axes

    def replace_sensitivity(self, coefs: Matrix, sensitivity: Matrix) -> Matrix:
        """Return the coefficients θ with the fixed component of ``coefs`` and with Dθ = ``sensitivity``."""
        return self.get_fixed_component(coefs) + (sensitivity / self.radii) @ self.axes


class SchurComplement(ThreatSubspace):
    """The factors of M in the threat's coordinates. A ``diagonal_shift`` argument is τ."""

    def __init__(self, covariance: Covariance) -> None:
        super().__init__(covariance.decomposition)
        covariance_factor, self.whitening = covariance.compute_factor()
        rank, n_features = covariance_factor.shape
        self.fixed_svd: RowSVD | None = None
        self.fixed_eigenvalues = np.zeros(rank)  # σ²
        self.fixed_left_vectors: Matrix | None = None  # W, unless the fixed component is zero
        if len(self.radii) < n_features:
            magnitudes = self._estimate_fixed_magnitudes(covariance_factor)
            svd = decompose_rows(self.get_fixed_component(covariance_factor), None, False, magnitudes)
            self.fixed_svd = svd
            # The decomposition of a zero matrix has one placeholder direction.
            is_zero = len(svd.values) + svd.reflected_null.shape[1] > rank
            if not is_zero:
                self.fixed_eigenvalues[: len(svd.values)] = svd.values
                self.fixed_left_vectors = np.hstack([svd.reflected_left, svd.reflected_null])
        # K has contiguous columns. It may overwrite L, which is as large as X.
        columns = self.project_to_axes(covariance_factor.T)
        columns /= self.radii[:, None]
        self.factor = columns.T if self.fixed_left_vectors is None else (columns @ self.fixed_left_vectors).T

    def _estimate_fixed_magnitudes(self, covariance_factor: Matrix) -> Vector | float:
        """Return, for each column, the magnitude of the terms whose difference is L's fixed component."""
        if isinstance(self.threat, RadiiThreat):
            return 0
        column_norms: Vector = np.linalg.norm(covariance_factor, axis=0)
        absolute_axes: Matrix = np.abs(self.axes)
        return column_norms + absolute_axes @ column_norms @ absolute_axes

    def rotate_to_fixed_basis(self, whitened: Matrix) -> Matrix:
        """Return Wᵀ·whitened."""
        return whitened if self.fixed_left_vectors is None else self.fixed_left_vectors.T @ whitened

    def compute_filter_factors(self, diagonal_shift: Vector | float) -> Matrix:
        """Return γ: the fraction of each direction that the fixed features cannot compensate for."""
        shifts = np.asarray(diagonal_shift)[..., None]
        totals = shifts + self.fixed_eigenvalues
        filter_factors: Matrix = np.ones(totals.shape)
        np.divide(shifts, totals, out=filter_factors, where=self.fixed_eigenvalues > 0)
        return filter_factors

    def compute_min_pivot(self, diagonal_shift: float) -> float:
        """Return a lower bound for the pivots of every fold, below which they are too imprecise.

        A row that the fixed features nearly span has a ζ of the order of τ, with the rounding error of γ.
        """
        rounding_error = EPS if self.fixed_svd is None else max(EPS, self.fixed_svd.null_error)
        bound = min(_MIN_PIVOT_TO_ERROR_RATIO * rounding_error, SAFE_ONE_MINUS_LEVERAGE)
        return float(bound * self.compute_filter_factors(diagonal_shift).max())

    def multiply(self, sensitivity: Matrix, diagonal_shift: Vector | float) -> Matrix:
        """Return sensitivity·M."""
        diagonal: Matrix = np.asarray(diagonal_shift)[..., None] / self.radii**2
        projected = sensitivity @ self.factor.T
        projected *= self.compute_filter_factors(diagonal_shift)
        return projected @ self.factor + sensitivity * diagonal

    @cached_property
    def _factor_gram(self) -> Matrix:
        return self.factor.T @ self.factor

    def to_dense(self, diagonal_shift: float) -> Matrix:
        """Return M."""
        if self.fixed_left_vectors is None:  # γ = 1 at every shift
            matrix = self._factor_gram.copy()
        else:
            filter_factors = self.compute_filter_factors(diagonal_shift)
            scaled_factor: Matrix = np.sqrt(filter_factors)[:, None] * self.factor
            matrix = scaled_factor.T @ scaled_factor
        np.fill_diagonal(matrix, matrix.diagonal() + diagonal_shift / self.radii**2)
        return matrix

    def restore_coefs(
        self, ridge_coefs: Matrix, sensitivity: Matrix, sensitivity_change: Matrix, diagonal_shift: float
    ) -> Matrix:
        """Return θ over the features, from b in the labeled eigenbasis, Dθ and Δ."""
        coefs = ridge_coefs @ self.decomposition.labeled_spectrum.vectors.T
        if self.fixed_svd is not None and self.fixed_left_vectors is not None:
            eigenvalues = self.fixed_svd.values
            fit_change = sensitivity_change @ self.factor[: len(eigenvalues)].T
            coefs += self.fixed_svd.expand(fit_change * np.sqrt(eigenvalues) / (diagonal_shift + eigenvalues))
        # This comes last, since small singular values of the fixed component amplify its rounding error
        # along the axes.
        return self.replace_sensitivity(coefs, sensitivity)


class SubspaceSolver(Stage2Solver):
    """Solves any threat but an ℓ₂ ball. B = Σ + (a/T)I keeps stage 1's penalty a, unless Σ is given."""

    @cached_property
    def schur(self) -> SchurComplement:
        return SchurComplement(self.covariance)

    @abstractmethod
    def _solve_at_shift(self, candidates: CandidateBatch, diagonal_shift: float) -> Stage2Solution:
        """Solve ``candidates`` for τ = ``diagonal_shift``, at which B is positive definite."""

    def _solve_attacked(self, candidates: CandidateBatch) -> Stage2Solution:
        diagonal_shift = float(self.covariance.compute_diagonal_shift(candidates.penalties[:1])[0])
        if self.covariance.is_singular(diagonal_shift):
            if self.decomposition.config.estimates_covariance:
                remedy = "a positive ridge_alpha"
            else:
                remedy = "one that is positive definite"
            raise ValueError(
                "The covariance is singular, as it is with dependent columns or too few rows. Only an "
                f"ℓ₂ ball without standardize allows that: this threat needs {remedy}."
            )
        return self._solve_at_shift(candidates, diagonal_shift)

    def _compute_gradient_and_signal(self, candidates: CandidateBatch) -> tuple[Vector, Vector]:
        coefs = self.decomposition.labeled_spectrum.vectors @ self.decomposition.solve_ridge(candidates).T
        sensitivity = self.schur.project_to_axes(coefs).T * self.schur.radii
        diagonal_shifts = self.covariance.compute_diagonal_shift(candidates.penalties)
        gradients = self.schur.multiply(sensitivity, diagonal_shifts)
        norm = self.decomposition.config.scaled_threat.norm
        signal_vars = np.abs(np.vecdot(gradients, sensitivity))
        return np.linalg.norm(gradients, norm, axis=1), signal_vars

    def count_table_entries(self, n_candidates: int) -> int:
        rank, n_variables = self.schur.factor.shape
        n_explicit_rows = min(n_variables, MAX_EXPLICIT_WIDTH * rank)
        return N_TABLES_PER_SOLUTION * n_variables * (n_candidates + n_explicit_rows + rank)
