"""Stage 2 under an ℓ₂ threat.

Against a ball, as in the paper, θ = (Σ + αI)⁻¹Σb for the ridge fit b and the shrinkage α. In Σ's eigenbasis
that multiplies each coefficient by the filter factor μ/(μ + α). Any other ℓ₂ threat, with matrix D, is a ball
for Dθ in the eigenbasis of the Schur complement M of subspace.py. α solves

    α = εu(c₀u + ε)/(u + c₀ε),    u = s/N,

where c₀ = √(2/π), N = ‖Dθ‖, and s² is the variance of the residuals: the noise variance plus θ's bias.
"""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastadv._backend.numpy_backend import get_kernels
from fastadv._backend.protocol import L2Batch, L2Candidates, LossSums, RidgeBatch, TestRowBatch
from fastadv._linalg.limits import check_decomposition_size
from fastadv._linalg.spectrum import EPS, decompose_scaled_factor, eigh, refine_small_eigenpairs
from fastadv._linalg.statistics import compute_qr_factor
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._two_stage.projection import MAX_INFLUENCE_ENTRIES, L2Projection, make_l2_batch
from fastadv._two_stage.shrinkage import MEAN_ABS_NORMAL, solve_shrinkages
from fastadv._two_stage.solvers.base import Stage2Solution, Stage2Solver
from fastadv._two_stage.solvers.cholesky_l2 import CholeskyL2Solver
from fastadv._two_stage.solvers.covariance import Covariance, Eigenbasis
from fastadv._two_stage.solvers.subspace import SchurComplement, SubspaceSolver
from fastadv._types import Array, Indices, Matrix, Vector

# The slope of α's equation is positive, but rounds to 0 near ε_max. This keeps it above its rounding error.
_MIN_SLOPE = 1e-15
# From this order on, the matrix products of one penalty cost more than the passes of a whole guided search.
_MIN_GUIDED_ORDER = 256
# A search evaluates a penalty more than once, so its eigenbasis is cached, up to this many floats in all.
_MAX_CACHED_ENTRIES = 1 << 27
# With a larger ratio of radii, ``eigh`` would lose over half of the digits of M's eigenvectors.
_MAX_EIGH_RADIUS_RATIO = 1e8
# M is positive definite, so an eigenvalue that is computed as 0 is below the rounding error. It is replaced
# by this fraction of the smallest positive one.
_NEGLIGIBLE_EIGENVALUE_RATIO = 1e-16


class EquationDerivatives(NamedTuple):
    """The local behavior of α's equation at each candidate's root. It is undefined at α = 0 or ∞."""

    residual_vars: Vector  # s²
    elasticities: Vector  # ∂ log(right-hand side)/∂ log u
    slopes: Vector  # the derivative of α minus the right-hand side


class L2Solution(Stage2Solution):
    """Stage 2 in a ``basis`` where D = ``radius``·I and Dθ = μ/(μ + α) ∘ Db."""

    def __init__(self, basis: Eigenbasis, candidates: CandidateBatch, radius: float = 1) -> None:
        super().__init__(basis.decomposition, candidates)
        self.basis = basis
        self.radius = radius
        self.epsilons = radius * candidates.epsilons
        self.ridge_sensitivity = np.ascontiguousarray(basis.compute_sensitivity(self.ridge_coefs))
        self.roots = solve_shrinkages(
            self.ridge_sensitivity, self.epsilons, candidates.noise_vars, basis.eigenvalues
        )
        self.shrinkages = self.roots / radius**2

    @cached_property
    def _inverse(self) -> Matrix:
        """1/(μ + α), or 0 where μ = 0. So at α = 0, θ is b's projection onto the range of M."""
        eigenvalues = self.basis.eigenvalues
        return 1 / np.where(eigenvalues > 0, eigenvalues + self.roots[:, None], np.inf)

    @cached_property
    def filter_factors(self) -> Matrix:
        """μ/(μ + α), of shape (n_candidates, rank)."""
        return self.basis.eigenvalues * self._inverse

    @cached_property
    def bias_factors(self) -> Matrix:
        """α/(μ + α). It is computed by subtraction only where it exceeds the filter factor."""
        eigenvalues = self.basis.eigenvalues
        roots = self.roots[:, None]
        small_factors: Matrix = np.minimum(roots, eigenvalues) * self._inverse
        bias_factors: Matrix = np.where(roots > eigenvalues, 1 - self.filter_factors, small_factors)
        bias_factors[:, eigenvalues == 0] = 1
        return bias_factors

    @cached_property
    def sensitivity(self) -> Matrix:
        """Dθ/radius."""
        return self.filter_factors * self.ridge_sensitivity

    @cached_property
    def norms_sq(self) -> Vector:
        return np.vecdot(self.sensitivity, self.sensitivity)

    @cached_property
    def norms(self) -> Vector:  # type: ignore[override]
        return self.radius * np.sqrt(self.norms_sq)

    def compute_coefs(self) -> Matrix:
        sensitivity_change = self.bias_factors * self.ridge_sensitivity
        return self.basis.restore_coefs(self.ridge_coefs, self.sensitivity, sensitivity_change)

    def factor_coefs(self) -> tuple[Matrix, Matrix | None]:
        if isinstance(self.basis, Covariance):
            return self.sensitivity, self.basis.vectors
        return super().factor_coefs()

    @cached_property
    def _derivatives(self) -> EquationDerivatives:
        bias_vars: Vector = np.square(self.bias_factors * self.ridge_sensitivity) @ self.basis.eigenvalues
        residual_vars = self.candidates.noise_vars + bias_vars
        with np.errstate(all="ignore"):
            ratio: Vector = np.sqrt(residual_vars / self.norms_sq)  # u
            numerator_elasticity: Vector = ratio / (ratio + self.epsilons / MEAN_ABS_NORMAL)
            denominator_elasticity: Vector = ratio / (ratio + MEAN_ABS_NORMAL * self.epsilons)
            elasticities = 1 + numerator_elasticity - denominator_elasticity
            norm_decay: Vector = np.vecdot(np.square(self.sensitivity), self.bias_factors)
            ratio_elasticity: Vector = norm_decay * (self.roots / residual_vars + 1 / self.norms_sq)
            slopes = 1 - elasticities * ratio_elasticity
        return EquationDerivatives(residual_vars, elasticities, np.fmax(slopes, _MIN_SLOPE))

    def _get_slopes(self) -> Vector:
        return self._derivatives.slopes

    @cached_property
    def distinct_penalties(self) -> tuple[Vector, Indices]:
        """The penalties that each need their own influences, and each candidate's index among them."""
        if self.basis.is_labeled_eigenbasis:
            return self.candidates.penalties[:1], np.zeros(len(self.candidates), dtype=np.intp)
        return np.unique(self.candidates.penalties, return_inverse=True)

    @property
    def max_batch_rows(self) -> int:  # type: ignore[override]
        penalties, _ = self.distinct_penalties
        if len(penalties) == 1:
            return Stage2Solution.max_batch_rows
        return MAX_INFLUENCE_ENTRIES // (len(penalties) * len(self.basis.eigenvalues))

    @cached_property
    def l2_tables(self) -> L2Candidates:
        eigenvalues = self.basis.eigenvalues
        positive = eigenvalues[eigenvalues > 0] if eigenvalues.any() else np.ones(1)
        _, influence_indices = self.distinct_penalties
        coefs = self.ridge_sensitivity
        return L2Candidates(
            eigenvalues=eigenvalues,
            inverse_eigenvalues=1 / np.where(eigenvalues > 0, eigenvalues, np.inf),
            eigenvalue_range=(positive.min(), positive.max()),
            is_identity=self.basis.is_identity,
            downdate_factor=self.basis.downdate_factor,
            coefs=coefs,
            influence_scales=self.basis.compute_influence_scales(self.candidates.penalties),
            influence_indices=influence_indices,
            epsilons=self.epsilons,
            noise_vars=self.candidates.noise_vars,
            shrinkages=self.roots,
            n_labeled=self.decomposition.n_labeled,
            # A copy avoids a reference cycle, which would keep the tables alive until a garbage collection.
            compute_slopes=copy.copy(self)._get_slopes,
            min_norms_sq=get_kernels().MIN_RELATIVE_NORM_SQ * np.vecdot(coefs, coefs),
        )

    def _make_batch(self, rows: RidgeBatch, covariance_rows: TestRowBatch) -> L2Batch:
        penalties, _ = self.distinct_penalties
        return make_l2_batch(rows, covariance_rows, self.basis.l2_projection, penalties)

    def evaluate_folds(
        self, rows: RidgeBatch, covariance_rows: TestRowBatch, row_results: Array | None
    ) -> LossSums:
        batch = self._make_batch(rows, covariance_rows)
        sums = rows.backend.evaluate_l2_folds(rows, self.ridge_tables, batch, self.l2_tables, row_results)
        if row_results is not None:
            _, norms, shrinkages = row_results
            norms *= self.radius
            shrinkages /= self.radius**2
        return sums


class LinearizedL2Solution(L2Solution):
    """The paper's approximate folds, in which a fold's α is linear in the change of b."""

    basis: Covariance

    @cached_property
    def _shrinkage_gradients(self) -> Matrix:
        """(∂α/∂b)ᵀA⁻¹ in the labeled eigenbasis, for the ridge system's matrix A. It is 0 at α = 0 or ∞."""
        residual_vars, elasticities, slopes = self._derivatives
        with np.errstate(all="ignore"):
            variance_term: Matrix = self.bias_factors**2 * self.basis.eigenvalues / residual_vars[:, None]
            norm_term: Matrix = self.filter_factors**2 / self.norms_sq[:, None]
            scales: Vector = self.roots * elasticities / slopes
            gradients = scales[:, None] * self.ridge_sensitivity * (variance_term - norm_term)
        gradients[(self.roots == 0) | (self.roots == np.inf)] = 0
        ridge_diagonal = self.decomposition.labeled_spectrum.values + self.candidates.penalties[:, None]
        return self.basis.to_labeled_basis(gradients) / ridge_diagonal

    def _make_batch(self, rows: RidgeBatch, covariance_rows: TestRowBatch) -> L2Batch:
        gradients = rows.backend.project_rows(self._shrinkage_gradients, rows.coords[:-1].T)
        return replace(super()._make_batch(rows, covariance_rows), shrinkage_gradients=gradients)


class IsotropicL2Solver(Stage2Solver):
    """Solves an ℓ₂ ball, in which every feature has the same ``radius``. One basis serves every penalty."""

    depends_on_penalty = False

    def __init__(
        self, covariance: Covariance, radius: float, solution_class: type[L2Solution] = L2Solution
    ) -> None:
        super().__init__(covariance)
        self.radius = radius
        self.solution_class = solution_class
        self.needs_product_per_penalty = not covariance.is_labeled_eigenbasis
        has_same_coords = covariance.is_labeled_eigenbasis and not self.decomposition.mean_shift.any()
        self.supports_interpolation = has_same_coords and solution_class is L2Solution

    def get_guiding_solver(self) -> Stage2Solver | None:
        rank = len(self.decomposition.labeled_spectrum.values)
        return self if self.needs_product_per_penalty and rank >= _MIN_GUIDED_ORDER else None

    def linearize(self) -> IsotropicL2Solver:
        """Return the solver of ``method="shortcut"``."""
        return IsotropicL2Solver(self.covariance, self.radius, LinearizedL2Solution)

    def _solve_attacked(self, candidates: CandidateBatch) -> Stage2Solution:
        return self.solution_class(self.covariance, candidates, self.radius)

    def _compute_gradient_and_signal(self, candidates: CandidateBatch) -> tuple[Vector, Vector]:
        squares = np.square(self.covariance.compute_sensitivity(self.decomposition.solve_ridge(candidates)))
        eigenvalues = self.covariance.eigenvalues
        gradient_norms: Vector = np.sqrt(squares @ eigenvalues**2)
        return gradient_norms / self.radius, squares @ eigenvalues


class SchurEigenbasis(Eigenbasis):
    """M = Q diag(μ) Qᵀ at one diagonal shift τ. subspace.py defines the other symbols."""

    vectors: Any  # Q

    def __init__(self, covariance: Covariance, schur: SchurComplement, diagonal_shift: float) -> None:
        self.decomposition = covariance.decomposition
        self.covariance = covariance
        self.schur = schur
        self.diagonal_shift = diagonal_shift
        # If Σ is that of the labeled rows, B = A/T, and the influence DA⁻¹x̃ = M⁻¹ζ/T needs no matrix product.
        self.is_labeled_eigenbasis = covariance.is_labeled_eigenbasis and not covariance.is_identity
        if covariance.is_identity:  # M is then diagonal
            self.eigenvalues = 1 / schur.radii**2
            self.vectors = sparse.eye_array(len(schur.radii), format="csr")
            return
        shape = (self.decomposition.n_rows, len(self.decomposition.mean_shift))
        check_decomposition_size(len(schur.radii), shape)
        if schur.radii.max() > _MAX_EIGH_RADIUS_RATIO * schur.radii.min():
            self.eigenvalues, self.vectors = self._decompose_graded()
        else:
            self.eigenvalues, self.vectors = self._decompose()

    def _decompose(self) -> tuple[Vector, Matrix]:
        values, vectors = eigh(self.schur.to_dense(self.diagonal_shift))
        refined = refine_small_eigenpairs(values, vectors, vectors[:0], self._multiply_by_factors, 0)
        negligible = np.full(refined.null.shape[1], _NEGLIGIBLE_EIGENVALUE_RATIO * refined.spectrum.values[0])
        return np.concatenate([negligible, refined.spectrum.values]), vectors

    def _decompose_graded(self) -> tuple[Vector, Matrix]:
        """Decompose a factor of M with unit columns, which keeps small eigenvector entries accurate."""
        schur = self.schur
        data_rows: Matrix = np.sqrt(schur.compute_filter_factors(self.diagonal_shift))[:, None] * schur.factor
        penalty_diagonal: Vector = np.sqrt(self.diagonal_shift) / schur.radii
        factor = np.vstack([data_rows, np.diag(penalty_diagonal)])
        column_norms = np.linalg.norm(factor, axis=0)
        _, spectrum = decompose_scaled_factor(compute_qr_factor(factor / column_norms), column_norms, EPS)
        return spectrum.values, spectrum.vectors

    def _multiply_by_factors(self, directions: Matrix) -> tuple[Matrix, Matrix]:
        """Return directionsᵀM and directionsᵀM·directions, computed from M's factors."""
        schur = self.schur
        projected: Matrix = directions.T @ schur.factor.T
        filtered: Matrix = projected * schur.compute_filter_factors(self.diagonal_shift)
        diagonal_term: Matrix = directions.T * (self.diagonal_shift / schur.radii**2)
        product: Matrix = filtered @ schur.factor + diagonal_term
        return product, filtered @ projected.T + diagonal_term @ directions

    @cached_property
    def l2_projection(self) -> L2Projection:
        schur = self.schur
        coords_table: Matrix = self.vectors.T @ schur.factor.T  # maps a row in Σ's eigenbasis to its ζ
        coords_table *= schur.compute_filter_factors(self.diagonal_shift)
        if schur.fixed_left_vectors is not None:
            coords_table = coords_table @ schur.fixed_left_vectors.T
        influence_table = None if self.is_labeled_eigenbasis else self.vectors.T @ schur.from_labeled_basis
        leverage_weights = None
        if self.downdate_factor:
            eigenvalues = self.covariance.eigenvalues
            scaled_shift = self.downdate_factor * self.diagonal_shift
            leverage_weights = scaled_shift / (eigenvalues + self.diagonal_shift) / eigenvalues
        return L2Projection(
            self.decomposition,
            self.downdate_factor,
            influence_table=influence_table,
            coords_table=coords_table * schur.whitening,
            leverage_weights=leverage_weights,
            min_pivot=schur.compute_min_pivot(self.diagonal_shift),
        )

    def compute_sensitivity(self, ridge_coefs: Matrix) -> Matrix:
        return ridge_coefs @ self.schur.from_labeled_basis.T @ self.vectors

    def restore_coefs(self, ridge_coefs: Matrix, sensitivity: Matrix, sensitivity_change: Matrix) -> Matrix:
        inverse = self.vectors.T
        return self.schur.restore_coefs(
            ridge_coefs, sensitivity @ inverse, sensitivity_change @ inverse, self.diagonal_shift
        )

    def compute_influence_scales(self, penalties: Vector) -> Matrix:
        scales = super().compute_influence_scales(penalties)
        if self.is_labeled_eigenbasis:
            scales *= self.downdate_factor / self.eigenvalues
        return scales


class WeightedL2Solver(SubspaceSolver):
    """Solves per-feature radii, or directions, that share one ℓ₂ budget."""

    def __init__(self, covariance: Covariance) -> None:
        super().__init__(covariance)
        self.basis_cache: dict[float, SchurEigenbasis] = {}

    def count_table_entries(self, n_candidates: int) -> int:
        eigenvector_entries = 0 if self.covariance.is_identity else len(self.schur.radii) ** 2
        return super().count_table_entries(n_candidates) + eigenvector_entries

    def get_guiding_solver(self) -> Stage2Solver | None:
        if min(self.schur.factor.shape) < _MIN_GUIDED_ORDER:
            return None
        is_one_regression = self.covariance.is_labeled_eigenbasis and not self.covariance.is_identity
        return CholeskyL2Solver(self) if is_one_regression else self

    def get_basis(self, diagonal_shift: float) -> SchurEigenbasis:
        """Return M's eigenbasis at ``diagonal_shift``, from the cache if possible."""
        basis = self.basis_cache.get(diagonal_shift)
        if basis is None:
            basis = SchurEigenbasis(self.covariance, self.schur, diagonal_shift)
            entries_per_basis = self.count_table_entries(0) + basis.vectors.size
            if len(self.basis_cache) * entries_per_basis < _MAX_CACHED_ENTRIES:
                self.basis_cache[diagonal_shift] = basis
        return basis

    def _solve_at_shift(self, candidates: CandidateBatch, diagonal_shift: float) -> Stage2Solution:
        return L2Solution(self.get_basis(diagonal_shift), candidates)
