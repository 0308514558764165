"""The sufficient statistics that ``partial_fit`` accumulates, and generalized cross-validation from them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fastadv._config import FitConfig
from fastadv._data.rows import InMemoryRows, RowSource, group_targets_by_label_mask
from fastadv._linalg.centering import CompensatedMean
from fastadv._linalg.gram import convert_to_factor, spectrum_to_factor
from fastadv._linalg.limits import check_decomposition_size
from fastadv._linalg.spectrum import MAX_SCALE, Spectrum, make_scale_error
from fastadv._linalg.statistics import Moments, ScatterFormat, merge_moments
from fastadv._two_stage.decomposition import CandidateBatch, GramDecomposition, decompose_moments
from fastadv._two_stage.problem import Problem, check_data_scale, make_stage2_solver
from fastadv._types import Indices, Vector


@dataclass(frozen=True)
class TargetGroup:
    """Targets with the same labeled rows in all batches so far, and the moments of those rows, if any."""

    targets: Indices
    labeled: Moments | None

    def select_moments(self, targets: Indices) -> Moments | None:
        if self.labeled is None or len(targets) == len(self.targets):
            return self.labeled
        return self.labeled.select_targets(np.searchsorted(self.targets, targets))


def _get_all_rows_form(config: FitConfig) -> ScatterFormat:
    return ScatterFormat.FACTOR if config.estimates_covariance else ScatterFormat.NONE


def _check_magnitude(moments: Moments | None) -> None:
    """Reject moments near overflow while their batch is added, because a merge cannot be undone."""
    if moments is None:
        return
    root_weight = np.sqrt(moments.weight)
    largest_entry = np.abs(moments.scatter).max(initial=0)
    largest_label = np.sqrt(moments.label_squares.max(initial=0))
    if not max(largest_entry / root_weight, largest_label / root_weight, root_weight) < MAX_SCALE:
        raise make_scale_error()


@dataclass(frozen=True)
class IncrementalStatistics:
    """The moments of all batches so far. Each scatter matrix is stored as a factor, in X's units."""

    target_groups: list[TargetGroup]
    # Of X over all rows, with a scatter only if Σ is estimated. None if the first group labels every row.
    all_rows: Moments | None

    @classmethod
    def from_rows(cls, rows: RowSource, config: FitConfig) -> IncrementalStatistics:
        check_decomposition_size(min(rows.shape), rows.shape)
        form = ScatterFormat.GRAM if rows.shape[0] > rows.shape[1] else ScatterFormat.FACTOR
        target_groups: list[TargetGroup] = []
        all_rows = None
        for targets in group_targets_by_label_mask(rows):
            group_rows = rows.select_targets(targets)
            statistics = config.compute_statistics(group_rows, form)
            if not target_groups and statistics.unlabeled is not None:
                all_rows = convert_to_factor(statistics.merge_all_rows(), group_rows, config.has_intercept)
            labeled = statistics.labeled and convert_to_factor(
                statistics.labeled, group_rows, config.has_intercept
            )
            target_groups.append(TargetGroup(targets, labeled))
        return cls(target_groups, all_rows)

    @classmethod
    def from_problem(cls, problem: Problem) -> IncrementalStatistics:
        """Recover the moments of ``problem``'s targets from its spectra. It must have no ``reduction``."""
        decomposition = problem.decomposition
        config = decomposition.config
        n_features = len(decomposition.mean_shift)
        labeled = Moments(
            count=decomposition.n_labeled,
            weight=decomposition.labeled_weight,
            mean=decomposition.mean,
            scatter=spectrum_to_factor(
                decomposition.labeled_spectrum, decomposition.cross_products, config.scales
            ),
            form=ScatterFormat.FACTOR,
            n_features=n_features,
            label_squares=decomposition.label_squares,
        ).estimate_ranges()
        target_groups = [TargetGroup(problem.targets, labeled)]
        if decomposition.n_rows == decomposition.n_labeled:
            return cls(target_groups, None)
        all_rows = labeled.drop_targets(_get_all_rows_form(config))
        if config.estimates_covariance:
            no_targets = np.empty((0, len(decomposition.all_rows_spectrum.values)))
            all_rows = replace(
                all_rows,
                scatter=spectrum_to_factor(decomposition.all_rows_spectrum, no_targets, config.scales),
            )
            all_rows = all_rows.estimate_ranges()
        shift = (
            decomposition.mean_shift if config.scales is None else decomposition.mean_shift * config.scales
        )
        mean = CompensatedMean(all_rows.mean.origin, all_rows.mean.offset - shift)
        return cls(
            target_groups,
            replace(all_rows, count=decomposition.n_rows, weight=decomposition.total_weight, mean=mean),
        )

    @property
    def n_targets(self) -> int:
        return sum(len(group.targets) for group in self.target_groups)

    @property
    def has_labels(self) -> bool:
        """Whether every target has a labeled row."""
        return all(group.labeled is not None for group in self.target_groups)

    def _get_all_rows_moments(self, config: FitConfig) -> Moments | None:
        first = self.target_groups[0].labeled
        if self.all_rows is not None or first is None:
            return self.all_rows
        return first.drop_targets(_get_all_rows_form(config))

    def merge(self, other: IncrementalStatistics, config: FitConfig) -> IncrementalStatistics:
        """Merge with ``other``. Two targets stay in one group only if they share a group in both."""
        target_groups = []
        for earlier in self.target_groups:
            for added in other.target_groups:
                targets = np.intersect1d(earlier.targets, added.targets, assume_unique=True)
                if targets.size:
                    labeled = merge_moments(earlier.select_moments(targets), added.select_moments(targets))
                    target_groups.append(TargetGroup(targets, labeled))
        all_rows = None
        if self.all_rows is not None or other.all_rows is not None:
            all_rows = merge_moments(self._get_all_rows_moments(config), other._get_all_rows_moments(config))
        return IncrementalStatistics(target_groups, all_rows)

    def check_scale(self) -> None:
        _check_magnitude(self.all_rows)
        for group in self.target_groups:
            _check_magnitude(group.labeled)

    def iter_problems(self, config: FitConfig) -> Iterator[Problem]:
        """Yield a ``Problem`` without rows for each target group. Every target must have a labeled row."""
        all_rows = self._get_all_rows_moments(config)
        all_rows_spectrum: Spectrum | None = None
        for group in self.target_groups:
            assert group.labeled is not None and all_rows is not None
            decomposition = decompose_moments(
                group.labeled, all_rows, config, all_rows_spectrum=all_rows_spectrum
            )
            check_data_scale(decomposition)
            all_rows_spectrum = decomposition.all_rows_spectrum
            rows = InMemoryRows(np.empty((0, all_rows.n_features)), np.empty((0, len(group.targets))))
            yield Problem(group.targets, rows, decomposition, make_stage2_solver(decomposition), None, None)


def compute_gcv_errors(decomposition: GramDecomposition, candidates: CandidateBatch) -> Vector:
    """Estimate ridge's held-out squared error at each of ``candidates`` by generalized cross-validation.

    This is leave-one-out with every row at the mean leverage: (Σwr² / Σw) / (1 − tr H / n)², for the weights
    w, the residuals r and the hat matrix H. It is 0 for a single row, which has no degrees of freedom.
    """
    spectrum = decomposition.labeled_spectrum
    is_spanned = spectrum.vectors.any(axis=0)  # identical rows span no direction
    penalties = decomposition.floor_penalties(candidates.penalties)[:, None]
    shrunk_fractions = penalties / (spectrum.values + penalties) * is_spanned
    explained = np.square(decomposition.cross_products[candidates.targets]) / spectrum.values
    residual_squares: Vector = np.vecdot(explained, np.square(shrunk_fractions))
    n_residual_dof = (
        decomposition.n_labeled - int(decomposition.config.has_intercept) - np.count_nonzero(is_spanned)
    )
    if n_residual_dof > 0:
        unexplained: Vector = decomposition.label_squares[candidates.targets] - explained.sum(axis=1)
        residual_squares += np.maximum(unexplained, 0)
    one_minus_leverage: Vector = (n_residual_dof + shrunk_fractions.sum(axis=1)) / decomposition.n_labeled
    return (
        residual_squares
        / decomposition.labeled_weight
        / np.where(one_minus_leverage > 0, one_minus_leverage, np.inf) ** 2
    )
