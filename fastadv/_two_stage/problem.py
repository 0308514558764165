"""Reduce the data to one decomposed ``Problem`` for each group of targets that share their labeled rows.

If X has more columns than rows, and both Σ and the threat are invariant under rotation, the solution lies
in the row space of X. X is then replaced by its coordinates in that space (``RowSpaceReduction``).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastadv._config import FitConfig
from fastadv._data.boxes import RowBoxes
from fastadv._data.device import gather_without_transfer
from fastadv._data.rows import (
    InMemoryRows,
    RowBlock,
    RowSource,
    check_finite_features,
    check_has_labels,
    group_targets_by_label_mask,
    has_random_access,
)
from fastadv._linalg.centering import center_rows
from fastadv._linalg.kernel import RowSVD, decompose_rows
from fastadv._linalg.limits import check_decomposition_size, check_memory
from fastadv._linalg.spectrum import Spectrum, make_scale_error
from fastadv._linalg.statistics import ScatterFormat, SufficientStatistics
from fastadv._threat import RadiiThreat
from fastadv._two_stage.decomposition import (
    GramDecomposition,
    decompose_statistics,
    get_labeled_moments,
)
from fastadv._two_stage.solvers.base import Stage2Solver
from fastadv._two_stage.solvers.covariance import make_covariance
from fastadv._two_stage.solvers.dual_l2 import DualL2Solver
from fastadv._two_stage.solvers.dual_linf import DualLinfSolver
from fastadv._two_stage.solvers.l2 import IsotropicL2Solver, WeightedL2Solver
from fastadv._two_stage.solvers.linf import LinfSolver
from fastadv._two_stage.solvers.subspace import ThreatSubspace
from fastadv._types import Indices, Mask, Matrix, Vector

# The labeled rows get an SVD up to this many rows per feature, plus this many. With more rows, most leverages
# are far enough from 1 that 1 − leverage can be computed by subtraction.
_MAX_SVD_ROWS_PER_FEATURE = 1.05
_MAX_SVD_EXTRA_ROWS = 16
# The formulas multiply up to six such magnitudes, and must stay within float64's 1e±308.
_MAX_MAGNITUDE = 1e45
# Arrays of X's size for unreduced wide data: the centered rows, their eigenvectors and stage 2's factors.
_N_WIDE_COPIES = 6
# For each norm, the number of movable coordinates per row from which the dual solver is faster.
_MIN_DUAL_VARIABLES_PER_ROW = {2: 1.15, np.inf: 1.4}


@dataclass(frozen=True)
class LabeledRowsSVD:
    """The SVD of the labeled rows, for a problem that has about as many of them as features, or fewer."""

    row_ids: Indices
    root_weight: Vector
    labels: Matrix  # √W ỹ
    svd: RowSVD
    boxes: RowBoxes | None


@dataclass(frozen=True)
class Problem:
    """The data and solver of the ``targets`` of y that share their labeled rows. ``rows`` numbers them from
    0.
    """

    targets: Indices
    rows: RowSource
    decomposition: GramDecomposition
    solver: Stage2Solver
    labeled_svd: LabeledRowsSVD | None
    reduction: RowSpaceReduction | None


def make_stage2_solver(decomposition: GramDecomposition) -> Stage2Solver:
    """Return the solver for the threat, the covariance and the data's shape in ``decomposition``."""
    threat = decomposition.config.scaled_threat
    covariance = make_covariance(decomposition)
    if threat.ball_radius is not None:
        return IsotropicL2Solver(covariance, threat.ball_radius)
    variables_per_row = len(ThreatSubspace(decomposition).radii) / decomposition.n_rows
    is_wide = (
        decomposition.config.estimates_covariance
        and variables_per_row >= _MIN_DUAL_VARIABLES_PER_ROW[threat.norm]
    )
    if threat.norm == 2:
        return DualL2Solver(covariance) if is_wide else WeightedL2Solver(covariance)
    return DualLinfSolver(covariance) if is_wide else LinfSolver(covariance)


def _needs_row_svd(n_labeled: int, n_features: int) -> bool:
    """Return whether leverages approach 1, so that 1 − leverage needs a basis of the null space."""
    return n_labeled <= _MAX_SVD_ROWS_PER_FEATURE * n_features + _MAX_SVD_EXTRA_ROWS


def _spans_labeled_rows(reduction: RowSpaceReduction | None, is_labeled: Mask) -> bool:
    """Return whether ``reduction`` is the SVD of exactly the labeled rows."""
    return reduction is not None and np.array_equal(np.flatnonzero(is_labeled), reduction.spanning_rows)


def _choose_scatter_format(
    rows: RowSource, config: FitConfig, reduction: RowSpaceReduction | None
) -> ScatterFormat:
    """Choose how the moments store the scatter matrix. The labels of a Dask input are not counted first."""
    if has_random_access(rows):
        has_label = rows.has_label()
        has_weight = np.True_ if rows.weight is None else rows.weight > 0
        is_labeled = has_weight & has_label
        is_unlabeled = has_weight & ~has_label
        needs_all_rows_scatter = config.estimates_covariance and reduction is None and is_unlabeled.any()
        needs_svd = _needs_row_svd(int(np.count_nonzero(is_labeled)), rows.shape[1])
        if (needs_svd and not needs_all_rows_scatter) or _spans_labeled_rows(reduction, is_labeled):
            return ScatterFormat.NONE
    check_decomposition_size(min(rows.shape), rows.shape)
    if reduction is None and rows.shape[0] >= rows.shape[1]:
        return ScatterFormat.GRAM
    return ScatterFormat.FACTOR


def _decompose_labeled_rows(
    rows: RowSource, statistics: SufficientStatistics, config: FitConfig, reduction: RowSpaceReduction | None
) -> tuple[LabeledRowsSVD, tuple[Spectrum, Matrix]]:
    """Return the SVD of the labeled rows, and the spectrum and cross products that follow from it."""
    check_decomposition_size(get_labeled_moments(statistics).count, rows.shape)
    block = gather_without_transfer(rows, RowBlock.select_labeled)
    if reduction is not None and np.array_equal(block.row_ids, reduction.spanning_rows):
        svd = reduction.svd
        spectrum = reduction.spectrum
    else:
        svd = decompose_rows(block.X, block.weight, config.has_intercept, config.magnitudes, config.scales)
        spectrum = svd.to_spectrum()
    root_weight = np.sqrt(block.get_weights())
    label_mean = get_labeled_moments(statistics).mean[rows.shape[1] :]
    labels = center_rows([block.y], label_mean, root_weight)
    cross_products = labels.T @ svd.left * np.sqrt(spectrum.values)
    return LabeledRowsSVD(block.row_ids, root_weight, labels, svd, block.boxes), (spectrum, cross_products)


def check_data_scale(decomposition: GramDecomposition) -> None:
    """Raise ValueError if X, y or the weights are so large or small that the solvers would overflow."""
    stds: Vector = np.sqrt(decomposition.labeled_spectrum.values / decomposition.labeled_weight)
    fitted_stds: Vector = (
        np.abs(decomposition.cross_products / stds).max(axis=1) / decomposition.labeled_weight
    )
    magnitudes = np.concatenate(
        [stds[[0, -1]], fitted_stds[fitted_stds > 0], np.sqrt([decomposition.labeled_weight])]
    )
    if not 1 / _MAX_MAGNITUDE < magnitudes.min() <= magnitudes.max() < _MAX_MAGNITUDE:
        raise make_scale_error()


def _make_problem(
    targets: Indices,
    rows: RowSource,
    config: FitConfig,
    reduction: RowSpaceReduction | None,
    all_rows_spectrum: Spectrum | None,
) -> Problem:
    form = _choose_scatter_format(rows, config, reduction)
    statistics = config.compute_statistics(rows, form)
    labeled_svd = None
    labeled_decomposition = None
    if form is ScatterFormat.NONE or _needs_row_svd(get_labeled_moments(statistics).count, rows.shape[1]):
        labeled_svd, labeled_decomposition = _decompose_labeled_rows(rows, statistics, config, reduction)
    decomposition = decompose_statistics(statistics, config, rows, labeled_decomposition, all_rows_spectrum)
    check_data_scale(decomposition)
    return Problem(targets, rows, decomposition, make_stage2_solver(decomposition), labeled_svd, reduction)


def _choose_reduction(rows: RowSource, config: FitConfig) -> RowSpaceReduction | None:
    """Reduce wide data to its row space, or return None if X is tall or the reduction does not apply."""
    if rows.shape[0] >= rows.shape[1]:
        return None
    if not has_random_access(rows):
        raise ValueError(
            f"A Dask X must not have more columns than rows, got shape {rows.shape}: the fit would "
            "gather it on one machine. Call X.compute() if it fits there."
        )
    if config.scaled_threat.ball_radius is None or isinstance(config.covariance, Spectrum):
        n_entries = _N_WIDE_COPIES * rows.shape[0] * rows.shape[1]
        check_memory(n_entries, f"X of shape {rows.shape}, with this threat and Σ,")
        return None
    reduction = reduce_columns(rows, config)
    return None if reduction.has_dominant_rows else reduction


def iter_problems(rows: RowSource, config: FitConfig) -> Iterator[Problem]:
    """Yield a ``Problem`` for each group of targets. All groups share the spectrum of all rows."""
    all_rows_spectrum = None
    reduction = _choose_reduction(rows, config)
    if reduction is not None:
        rows = reduction.rows
        all_rows_spectrum = reduction.spectrum
        ball = RadiiThreat(np.full(rows.shape[1], config.scaled_threat.ball_radius), 2)
        config = replace(config, threat=ball, scales=None, magnitudes=reduction.svd.magnitudes)
    for targets in group_targets_by_label_mask(rows):
        problem = _make_problem(targets, rows.select_targets(targets), config, reduction, all_rows_spectrum)
        all_rows_spectrum = problem.decomposition.all_rows_spectrum
        yield problem


# Entries per batch of projected rows. An X with no more entries is also cheap to fit unreduced.
_MAX_PROJECTION_ENTRIES = 1 << 24
# A direction with this multiple of the median eigenvalue costs the other directions five digits.
_MIN_DOMINANT_EIGENVALUE_RATIO = 1e10
# With this leverage in the dominant directions, a row is their cause. Otherwise a column is.
_MIN_DOMINANT_LEVERAGE = 0.8
# A row below this fraction of the median weight could not be recovered from the SVD.
_MIN_RELATIVE_WEIGHT = 1e-16


@dataclass(frozen=True)
class RowSpaceReduction:
    """X in the right singular vectors V of its ``spanning_rows``: ``rows`` holds Vᵀ(x − mean)."""

    rows: InMemoryRows
    spanning_rows: Indices
    svd: RowSVD

    @cached_property
    def spectrum(self) -> Spectrum:
        """The spectrum of the spanning rows, in the reduced coordinates."""
        values = self.svd.values
        return Spectrum(values, np.eye(len(values)), self.svd.relative_errors)

    @property
    def has_dominant_rows(self) -> bool:
        """Whether outlying rows would make the other rows' coordinates inaccurate, and X is small."""
        svd = self.svd
        values = svd.values
        is_dominant = values > _MIN_DOMINANT_EIGENVALUE_RATIO * values[(len(values) - 1) // 2]
        is_small = svd.rows.n_rows * svd.rows.n_features <= _MAX_PROJECTION_ENTRIES
        if not is_small:
            return False
        leverages: Vector = np.square(svd.left[:, is_dominant]).sum(axis=1)
        return bool(leverages.max() > _MIN_DOMINANT_LEVERAGE)

    def restore_coefs(self, coefs: Matrix, intercepts: Vector) -> tuple[Matrix, Vector]:
        """Convert models from the reduced coordinates to X's columns."""
        coefs = self.svd.expand(coefs)
        scales = self.svd.rows.scales
        if scales is not None:
            coefs = coefs / scales
        return coefs, intercepts - coefs @ self.svd.rows.mean.value


def reduce_columns(rows: InMemoryRows, config: FitConfig) -> RowSpaceReduction:
    """Compute the SVD of the rows that span the solution, and project all ``rows`` onto it."""
    X = rows.X
    weight = None if rows.weight is None else np.asarray(rows.weight, dtype=np.float64)
    has_label = rows.has_label()
    is_labeled = has_label if weight is None else has_label & (weight > 0)
    check_has_labels(bool(is_labeled.any()))
    # With Σ = I every coefficient vector lies in the span of the labeled rows.
    is_spanning = np.ones_like(has_label) if config.estimates_covariance else has_label
    if weight is not None:
        median_weight = np.median(weight[is_spanning & (weight > 0)])
        is_spanning = is_spanning & (weight > _MIN_RELATIVE_WEIGHT * median_weight)
    spanning_rows = np.flatnonzero(is_spanning)
    other_rows = np.flatnonzero(~is_spanning)
    check_decomposition_size(len(spanning_rows), rows.shape)
    check_finite_features(X)
    svd = decompose_rows(
        X[spanning_rows] if other_rows.size else X,
        None if weight is None else weight[spanning_rows],
        config.has_intercept,
        scales=config.scales,
    )
    coordinates = svd.coordinates
    if other_rows.size:
        coordinates = np.empty((X.shape[0], len(svd.values)))
        coordinates[spanning_rows] = svd.coordinates
    batch_size = max(1, _MAX_PROJECTION_ENTRIES // X.shape[1])
    for start in range(0, len(other_rows), batch_size):
        row_indices = other_rows[start : start + batch_size]
        block = center_rows([X[row_indices]], svd.rows.mean)
        coordinates[row_indices] = svd.project(config.unscale(block))
    return RowSpaceReduction(replace(rows, X=coordinates), spanning_rows, svd)
