"""The validated options of a fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np

from fastadv._data.rows import RowSource
from fastadv._linalg.spectrum import Spectrum
from fastadv._linalg.statistics import Moments, ScatterFormat, SufficientStatistics, compute_statistics
from fastadv._threat import RadiiThreat, Threat
from fastadv._types import Matrix, Vector


@dataclass(frozen=True)
class FitConfig:
    """The options that all targets, penalties and radii of a fit share."""

    threat: Threat  # in X's units
    scales: Vector | None  # with ``standardize``, the penalty is on the coefficients of X / scales
    has_intercept: bool
    # Two-stage training only: the covariance Σ of X / scales.
    covariance: Literal["empirical", "identity"] | Spectrum = "identity"
    # Two-stage training only: the magnitude of each column's rounding error, if X is a computed projection.
    magnitudes: Vector | float = 0
    # Iterative solvers only. If ``tol`` is None, the solver uses its own default.
    tol: float | None = None
    max_iter: int = 0
    # ``partial_fit`` only: the moments from which ``scales`` was computed.
    column_moments: Moments | None = None

    @classmethod
    def for_ridge(cls, n_features: int, has_intercept: bool, scales: Vector | None) -> Self:
        """Configure plain ridge. Its unused threat is the cheapest: the unit ℓ₂ ball on X / scales."""
        radii = np.ones(n_features) if scales is None else scales
        return cls(RadiiThreat(radii, 2), scales, has_intercept)

    @cached_property
    def scaled_threat(self) -> Threat:
        """The threat in the units of X / scales, in which two-stage training works."""
        return self.threat if self.scales is None else self.threat.rescale(self.scales)

    @property
    def estimates_covariance(self) -> bool:
        return self.covariance == "empirical"

    def unscale(self, coefs: Matrix) -> Matrix:
        """Convert coefficients of X / scales to coefficients of X."""
        return coefs if self.scales is None else coefs / self.scales

    def compute_statistics(self, rows: RowSource, form: ScatterFormat) -> SufficientStatistics:
        """Compute the moments of ``rows``. Unlabeled rows give only their mean unless Σ is estimated."""
        unlabeled_form = form if self.estimates_covariance else ScatterFormat.NONE
        return compute_statistics(rows, self.has_intercept, form, unlabeled_form)
