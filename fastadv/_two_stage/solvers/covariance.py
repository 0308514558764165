"""Stage 2's covariance Σ in its eigenbasis, with one class for each source of Σ.

These classes hold only tables that do not depend on the test rows. projection.py applies them to rows. The
labeled eigenbasis V diagonalizes the labeled rows' scatter matrix, and so the ridge system's matrix A. T is
the total weight of all rows, b stage 1's coefficients, θ stage 2's, and D the threat's matrix.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from fastadv._linalg.spectrum import Spectrum
from fastadv._two_stage.decomposition import GramDecomposition
from fastadv._two_stage.projection import CovarianceProjection, L2Projection
from fastadv._types import Matrix, Vector

# For Σ = I, the factor L is scaled by this, so that LᵀL is far below the rounding error of the diagonal.
_NEGLIGIBLE_FACTOR_SCALE = 1e-10


class Eigenbasis(ABC):
    """A basis in which stage 2's matrix M is diagonal and an ℓ₂ threat is the unit ball."""

    decomposition: GramDecomposition
    eigenvalues: Vector
    is_identity = False
    is_labeled_eigenbasis = False  # whether A is diagonal here too, so one influence serves every penalty

    @property
    def downdate_factor(self) -> float:
        """Removing a row z of weight w subtracts about downdate_factor·wzzᵀ from Σ. It is 0 for a given Σ."""
        return 1 / self.decomposition.total_weight if self.decomposition.config.estimates_covariance else 0.0

    @property
    @abstractmethod
    def l2_projection(self) -> L2Projection:
        """The tables that express test rows in this basis."""

    @abstractmethod
    def compute_sensitivity(self, ridge_coefs: Matrix) -> Matrix:
        """Return Db in this basis, for each row b of ``ridge_coefs`` in the labeled eigenbasis."""

    @abstractmethod
    def restore_coefs(self, ridge_coefs: Matrix, sensitivity: Matrix, sensitivity_change: Matrix) -> Matrix:
        """Return θ over the features, from b in the labeled eigenbasis, and Dθ and D(b − θ) in this one."""

    def compute_influence_scales(self, penalties: Vector) -> Matrix:
        """Return the factors (n_penalties, rank) that turn a batch's influences into A⁻¹x̃ in this basis."""
        return np.ones((len(penalties), len(self.eigenvalues)))


class Covariance(Eigenbasis):
    """Σ = U diag(μ) Uᵀ, which is stage 2's matrix for an ℓ₂ ball. Other threats use B = Σ + τI."""

    vectors: Matrix  # U

    @property
    def mean_leverage(self) -> float:
        """The leverage that the mean of all rows gives to a row of unit weight."""
        return 1 / self.decomposition.total_weight if self.decomposition.config.has_intercept else 0.0

    @property
    @abstractmethod
    def projection(self) -> CovarianceProjection | None:
        """The tables that express test rows in this basis, or None if they need no change."""

    def restore_coefs(self, ridge_coefs: Matrix, sensitivity: Matrix, sensitivity_change: Matrix) -> Matrix:
        return sensitivity @ self.vectors.T

    def to_labeled_basis(self, coefs: Matrix) -> Matrix:
        """Apply the transpose of ``compute_sensitivity`` to the rows of ``coefs``."""
        return coefs

    def compute_sensitivity(self, ridge_coefs: Matrix) -> Matrix:
        return ridge_coefs

    def compute_factor(self) -> tuple[Matrix, Vector]:
        """Return L with B = LᵀL + τI, and the factors that scale a row's coordinates to t with z = Lᵀt."""
        singular_values = np.sqrt(self.eigenvalues)
        whitening = np.divide(
            1, singular_values, out=np.zeros_like(singular_values), where=singular_values > 0
        )
        return np.multiply(self.vectors, singular_values, order="C").T, whitening

    def compute_diagonal_shift(self, penalties: Vector) -> Vector:
        """Return τ for each penalty. It keeps θ from evading a threat along directions that no row spans."""
        return penalties * self.downdate_factor

    def is_singular(self, diagonal_shift: float) -> bool:
        """Return whether B is singular at τ = ``diagonal_shift``."""
        return not diagonal_shift and int(np.count_nonzero(self.eigenvalues)) < len(self.vectors)


class LabeledCovariance(Covariance):
    """The empirical Σ when every row is labeled: their scatter matrix divided by T."""

    is_labeled_eigenbasis = True

    def __init__(self, decomposition: GramDecomposition) -> None:
        self.decomposition = decomposition
        self.vectors = decomposition.labeled_spectrum.vectors
        self.eigenvalues = decomposition.labeled_spectrum.values / decomposition.total_weight

    @property
    def projection(self) -> CovarianceProjection | None:
        return None

    @property
    def l2_projection(self) -> L2Projection:
        return L2Projection(self.decomposition, self.downdate_factor)

    def compute_influence_scales(self, penalties: Vector) -> Matrix:
        return 1 / (self.decomposition.labeled_spectrum.values + penalties[:, None])


class IdentityCovariance(LabeledCovariance):
    """Σ = I, which is diagonal in every basis."""

    is_identity = True

    def __init__(self, decomposition: GramDecomposition) -> None:
        super().__init__(decomposition)
        self.eigenvalues = np.ones_like(self.eigenvalues)

    @property
    def projection(self) -> CovarianceProjection:
        return CovarianceProjection(self.mean_leverage)

    @cached_property
    def l2_projection(self) -> L2Projection:
        mean_shift = self.decomposition.mean_shift
        projected_shift = mean_shift @ self.vectors if mean_shift.any() else None
        return L2Projection(self.decomposition, self.downdate_factor, mean_shift=projected_shift)

    def compute_factor(self) -> tuple[Matrix, Vector]:
        # The diagonal shift is all of B. L only has to span the rows, and is too small to change B.
        mean_shift = self.decomposition.mean_shift
        scale = _NEGLIGIBLE_FACTOR_SCALE / max(1, float(np.linalg.norm(mean_shift)))
        factor = scale * np.vstack([self.vectors.T, mean_shift])
        return factor, np.full(len(factor), 1 / scale)

    def compute_diagonal_shift(self, penalties: Vector) -> Vector:
        return np.ones_like(penalties)


class PrecomputedCovariance(Covariance):
    """A matrix from the user. A is not diagonal in its eigenbasis, so each penalty costs a matrix product."""

    def __init__(self, decomposition: GramDecomposition, spectrum: Spectrum) -> None:
        self.decomposition = decomposition
        self.eigenvalues = spectrum.values
        self.vectors = spectrum.vectors

    @cached_property
    def _coords_table(self) -> Matrix:
        """Uᵀ[V, mean_shift], which maps a row's coordinates in the labeled eigenbasis to this one."""
        decomposition = self.decomposition
        columns = np.column_stack([decomposition.labeled_spectrum.vectors, decomposition.mean_shift])
        return self.vectors.T @ columns

    @cached_property
    def projection(self) -> CovarianceProjection:
        return CovarianceProjection(self.mean_leverage, self._coords_table)

    @cached_property
    def l2_projection(self) -> L2Projection:
        influence_table = self._coords_table[:, :-1]
        return L2Projection(self.decomposition, self.downdate_factor, influence_table)

    def compute_sensitivity(self, ridge_coefs: Matrix) -> Matrix:
        return ridge_coefs @ self.decomposition.labeled_spectrum.vectors.T @ self.vectors

    def to_labeled_basis(self, coefs: Matrix) -> Matrix:
        return coefs @ self._coords_table[:, :-1]


class AllRowsCovariance(PrecomputedCovariance):
    """The empirical Σ of the labeled and the unlabeled rows together."""

    def __init__(self, decomposition: GramDecomposition) -> None:
        scatter = decomposition.all_rows_spectrum
        super().__init__(
            decomposition, Spectrum(scatter.values / decomposition.total_weight, scatter.vectors)
        )

    @cached_property
    def projection(self) -> CovarianceProjection:
        decomposition = self.decomposition
        features_table = np.column_stack([self.vectors.T, decomposition.mean_shift @ self.vectors])
        return CovarianceProjection(
            self.mean_leverage, self._coords_table, decomposition.all_rows_spectrum, features_table
        )


def make_covariance(decomposition: GramDecomposition) -> Covariance:
    """Return the covariance that the options of ``decomposition`` and its unlabeled rows call for."""
    covariance = decomposition.config.covariance
    if isinstance(covariance, Spectrum):
        return PrecomputedCovariance(decomposition, covariance)
    if covariance == "identity":
        return IdentityCovariance(decomposition)
    if decomposition.n_rows == decomposition.n_labeled:
        return LabeledCovariance(decomposition)
    return AllRowsCovariance(decomposition)
