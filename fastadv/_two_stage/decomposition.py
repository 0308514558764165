"""The eigendecompositions from which both stages are solved, and the solution of stage 1 (ridge).

X̃ and ỹ are the centered labeled rows and their labels, W is the diagonal matrix of their weights, and
X̃ᵀWX̃ = V diag(s) Vᵀ. Ridge with penalty a has the coefficients V c / (s + a), where c = VᵀX̃ᵀWỹ. If
``config.scales`` is set, X stands for X / scales throughout.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from fastadv._backend.interpolation import SpectrumInterpolation
from fastadv._config import FitConfig
from fastadv._data.rows import (
    MIN_THREADED_ORDER,
    RowSource,
    check_has_labels,
    has_random_access,
)
from fastadv._linalg.centering import CompensatedMean
from fastadv._linalg.gram import decompose_scatter, make_gram_operator
from fastadv._linalg.spectrum import Spectrum
from fastadv._linalg.statistics import Moments, SufficientStatistics
from fastadv._types import Indices, Matrix, Vector

# Minimum ``n_features`` for parallel eigendecompositions. Below it, starting a thread costs as much as one.
_MIN_PARALLEL_FEATURES = 100
# With more rows per feature, a pass over the rows costs more than an eigendecomposition. The two then run in
# turn, since the null vectors of all rows can save the pass over the labeled ones.
_MAX_PARALLEL_ROWS_PER_FEATURE = 100
# Where ridge interpolates, the penalty cancels, so this multiple of the smallest eigenvalue replaces 0.
_NEGLIGIBLE_RELATIVE_PENALTY = 1e-30


@dataclass(frozen=True)
class CandidateBatch:
    """A batch of fits, as parallel arrays of their target indices, penalties, radii and noise variances."""

    targets: Indices
    penalties: Vector
    epsilons: Vector
    noise_vars: Vector

    @classmethod
    def from_ridge(cls, targets: Indices, penalties: Vector) -> CandidateBatch:
        """Create candidates with a radius of 0, which are plain ridge."""
        return cls(targets, penalties, np.zeros(len(targets)), np.zeros(len(targets)))

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, indices: Indices) -> CandidateBatch:
        return CandidateBatch(
            self.targets[indices], self.penalties[indices], self.epsilons[indices], self.noise_vars[indices]
        )


@dataclass(frozen=True)
class GramDecomposition:
    """The decomposed sufficient statistics of a set of training rows."""

    config: FitConfig
    labeled_spectrum: Spectrum  # s and V
    cross_products: Matrix  # c = VᵀX̃ᵀWỹ, targets × directions
    mean: CompensatedMean  # of the labeled rows' [X, y], unscaled
    n_labeled: int
    labeled_weight: float
    label_squares: Vector  # ỹᵀWỹ, for each target
    # Of the scatter matrix of all rows. Unless Σ is estimated, it is unused and repeats ``labeled_spectrum``.
    all_rows_spectrum: Spectrum
    n_rows: int  # labeled and unlabeled
    total_weight: float
    mean_shift: Vector  # the mean of the labeled rows minus the mean of all rows

    @cached_property
    def interpolation(self) -> SpectrumInterpolation:
        """The nodes to which sums over the labeled eigenbasis can be compressed."""
        return SpectrumInterpolation(self.labeled_spectrum.values)

    def solve_ridge(self, candidates: CandidateBatch) -> Matrix:
        """Solve stage 1, b = (X̃ᵀWX̃ + aI)⁻¹X̃ᵀWỹ, in the basis V. The shape is (n_candidates, rank)."""
        return self.cross_products[candidates.targets] / (
            self.labeled_spectrum.values + candidates.penalties[:, None]
        )

    def floor_penalties(self, penalties: Vector) -> Vector:
        """Replace each zero in ``penalties`` by a negligible positive value."""
        return np.maximum(penalties, _NEGLIGIBLE_RELATIVE_PENALTY * self.labeled_spectrum.values[0])


def get_labeled_moments(statistics: SufficientStatistics) -> Moments:
    check_has_labels(statistics.labeled is not None)
    assert statistics.labeled is not None
    return statistics.labeled


def _decompose_scatter(
    moments: Moments, config: FitConfig, rows: RowSource | None, null_basis: Matrix | None
) -> tuple[Spectrum, Matrix]:
    gram_operator = (
        None if rows is None else make_gram_operator(rows, moments, config.has_intercept, config.scales)
    )
    moments = moments.zero_constant_columns()
    if config.scales is not None:
        moments = moments.rescale(config.scales)
    return decompose_scatter(moments, config.magnitudes, gram_operator, null_basis)


def decompose_statistics(
    statistics: SufficientStatistics,
    config: FitConfig,
    rows: RowSource | None,
    labeled_decomposition: tuple[Spectrum, Matrix] | None = None,
    all_rows_spectrum: Spectrum | None = None,
    null_basis: Matrix | None = None,
) -> GramDecomposition:
    """Compute the spectra that are not given. ``rows`` is read again if a Gram matrix is ill-conditioned.

    ``null_basis`` is that of the ``all_rows_spectrum`` of a superset of the rows, with the same ``config``.
    """
    return decompose_moments(
        get_labeled_moments(statistics),
        statistics.merge_all_rows(),
        config,
        rows,
        labeled_decomposition,
        all_rows_spectrum,
        null_basis,
    )


def decompose_moments(
    labeled: Moments,
    all_rows: Moments,
    config: FitConfig,
    rows: RowSource | None = None,
    labeled_decomposition: tuple[Spectrum, Matrix] | None = None,
    all_rows_spectrum: Spectrum | None = None,
    null_basis: Matrix | None = None,
) -> GramDecomposition:
    """Decompose the moments of the ``labeled`` rows, and those of X over ``all_rows``."""
    uses_unlabeled = all_rows.count > labeled.count and config.estimates_covariance
    decompose = partial(_decompose_scatter, config=config, rows=rows, null_basis=null_basis)
    if uses_unlabeled and all_rows_spectrum is None:
        # At sizes where multithreaded BLAS does not help, each decomposition gets one worker thread.
        is_parallel = (
            _MIN_PARALLEL_FEATURES <= labeled.n_features < MIN_THREADED_ORDER
            and labeled.count <= _MAX_PARALLEL_ROWS_PER_FEATURE * labeled.n_features
        )
        if is_parallel and labeled_decomposition is None and rows is not None and has_random_access(rows):
            workers = replace(rows.workers, verbose=False)
            labeled_decomposition, (all_rows_spectrum, _) = workers.map(
                decompose, [labeled, all_rows], "spectra"
            )
        else:
            all_rows_spectrum, _ = decompose(all_rows)
            null_basis = all_rows_spectrum.null_basis

    spectrum, cross_products = labeled_decomposition or decompose(labeled, null_basis=null_basis)
    if not uses_unlabeled or all_rows_spectrum is None:
        all_rows_spectrum = spectrum
    features = slice(labeled.n_features)
    return GramDecomposition(
        config=config,
        labeled_spectrum=spectrum,
        cross_products=np.ascontiguousarray(cross_products),
        mean=labeled.mean,
        n_labeled=labeled.count,
        labeled_weight=labeled.weight,
        label_squares=labeled.label_squares,
        all_rows_spectrum=all_rows_spectrum,
        n_rows=all_rows.count,
        total_weight=all_rows.weight,
        mean_shift=config.unscale(labeled.mean[features] - all_rows.mean[features]),
    )
