"""Select each target's penalty, and optionally its radius, by the held-out loss.

``RidgeScores`` caches ridge's held-out errors over the penalty grid. They are also the default noise
variances of stage 2. ``PenaltyTuner`` selects the penalty at a given radius. ``RadiusTuner`` selects the
largest radius whose tuned model stays within a budget of clean error. Each radius that it evaluates needs
a full penalty search, so a first search on the training error finds the starting point.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from fastadv._data.rows import has_random_access
from fastadv._model_selection.penalty_search import (
    FAILED_SCORE,
    LOSS_RTOL,
    STEPS_PER_DECADE,
    PenaltyGrid,
    PenaltySearch,
    compute_upper_bounds,
    select_candidates,
)
from fastadv._model_selection.radius_search import RadiusSearch, compute_clean_loss_budget
from fastadv._two_stage.cross_validation.control_variate import ControlVariateEvaluator, add_control_variate
from fastadv._two_stage.cross_validation.groups import TYPICAL_ATTACKED_CANDIDATES
from fastadv._two_stage.cross_validation.refit import FoldModels
from fastadv._two_stage.cross_validation.scoring import CVEvaluator, RowResults, compute_cv_scores
from fastadv._two_stage.decomposition import CandidateBatch, GramDecomposition
from fastadv._two_stage.models import compute_lost_gain_fractions
from fastadv._two_stage.problem import Problem
from fastadv._two_stage.projection import MAX_CHEAP_REFIT_RANK
from fastadv._types import Array, Indices, Mask, Matrix, Vector

# If passes are expensive, a request for at most this many penalties also scores their neighbors.
_MAX_PREFETCH_PENALTIES = 8


class RidgeScores:
    """Ridge's held-out scores. The grid's scan is computed at once, and any other penalty on demand.

    ``penalties=None`` selects the automatic grid. With ``noise_var=None``, the noise variance at each penalty
    is ridge's held-out error there.
    """

    def __init__(
        self,
        decomposition: GramDecomposition,
        evaluator: CVEvaluator,
        penalties: Vector | None,
        noise_var: float | None,
    ) -> None:
        self.decomposition = decomposition
        self.evaluator = evaluator
        self.noise_var = noise_var
        self.targets = np.arange(len(decomposition.cross_products))
        if penalties is None:
            self.grid = PenaltyGrid.from_spectrum(decomposition.labeled_spectrum.values)
            self.selectable_indices = self.grid.scan_indices
        else:
            self.grid = PenaltyGrid.from_values(penalties, decomposition.labeled_spectrum.values)
            self.selectable_indices = np.arange(len(penalties))
        # The shape is (n_targets, n_penalties, the fields of ``CVScore``). NaN means not evaluated.
        self.scores = np.full((len(self.targets), len(self.grid.penalties), 3), np.nan)
        self.losses = self.scores[:, :, 0]
        # Very small penalties can need a refit for each of many rows, which is cheap only at low rank.
        self.may_skip = (
            penalties is None and len(decomposition.labeled_spectrum.values) > MAX_CHEAP_REFIT_RANK
        )
        self._score_scan_indices()
        self.constant_losses = self.losses[:, -1]

    def _score_scan_indices(self) -> None:
        """Score the scan. The automatic grid skips small penalties that need refits, if they cannot win."""
        grid = self.grid
        indices = np.append(grid.scan_indices, len(grid.penalties) - 1)
        if self.evaluator.has_expensive_passes and not grid.n_given:
            indices = np.union1d(
                indices, grid.scan_indices + STEPS_PER_DECADE // 2
            )  # where every search goes next
        targets = self.targets.repeat(len(indices))
        repeated = np.tile(indices, len(self.targets))
        self._score_pairs(targets, repeated, self.may_skip)
        if self._needs_skipped_penalties(indices):
            self.evaluate_missing(targets, repeated)

    def _needs_skipped_penalties(self, indices: Indices) -> bool:
        """Return whether ridge's squared bias just above the skipped penalties exceeds the added variance."""
        losses = self.losses[:, indices]
        skipped = np.flatnonzero(np.isnan(losses).any(axis=0))
        if not skipped.size:
            return False
        first_scored = skipped[-1] + 1
        if first_scored >= len(indices) - 1:
            return True
        decomposition = self.decomposition
        values = decomposition.labeled_spectrum.values
        penalty = self.grid.penalties[indices[first_scored]]
        shrunk_fractions = penalty / (values + penalty)
        squared_bias = (
            np.square(decomposition.cross_products * shrunk_fractions)
            @ (1 / values)
            / decomposition.labeled_weight
        )
        # Mallows' Cp: fitting k more directions adds 2kσ²/n. Two more allow for chance.
        variance_increase = (
            losses[:, first_scored] * 2 * (shrunk_fractions.sum() + 2) / decomposition.n_labeled
        )
        return bool((squared_bias > variance_increase).any())

    def _score_pairs(self, targets: Indices, indices: Indices, may_skip: bool = False) -> None:
        candidates = CandidateBatch.from_ridge(targets, self.grid.penalties[indices])
        self.scores[targets, indices] = compute_cv_scores(
            self.evaluator.evaluate(candidates, may_skip=may_skip)
        )

    def _find_missing(self, targets: Indices, indices: Indices) -> tuple[Indices, Indices]:
        """Return the distinct pairs of ``targets`` and penalty ``indices`` that have no score yet."""
        is_missing = np.isnan(self.losses[targets, indices])
        if not is_missing.any():
            return targets[:0], indices[:0]
        grid_size = len(self.grid.penalties)
        keys = np.unique(targets[is_missing] * grid_size + indices[is_missing])
        return keys // grid_size, keys % grid_size

    def evaluate_missing(self, targets: Indices, indices: Indices) -> None:
        """Score the pairs of ``targets`` and penalty ``indices`` that have no score yet."""
        targets, indices = self._find_missing(targets, indices)
        if self.evaluator.has_expensive_passes and 0 < len(indices) <= _MAX_PREFETCH_PENALTIES:
            steps = np.arange(
                -STEPS_PER_DECADE // 4, STEPS_PER_DECADE // 4 + 1
            )  # as far as later halvings can go
            nearby = np.clip(indices[:, None] + steps, 0, len(self.grid.penalties) - 1)
            targets, indices = self._find_missing(targets.repeat(len(steps)), nearby.ravel())
        if len(indices):
            self._score_pairs(targets, indices)

    @property
    def best_indices(self) -> Indices:
        """The index of each target's penalty of minimum error, among ``selectable_indices``."""
        return self.selectable_indices[np.nanargmin(self.losses[:, self.selectable_indices], axis=1)]

    @property
    def best_losses(self) -> Vector:
        """Each target's error at ``best_indices``."""
        return self.losses[self.targets, self.best_indices]

    def get_selectable_losses(self, targets: Indices) -> Matrix:
        """Return the errors of ``targets`` at ``selectable_indices``. A skipped penalty has NaN."""
        return self.losses[targets[:, None], self.selectable_indices]

    def make_candidates(self, targets: Indices, indices: Indices, epsilons: Vector) -> CandidateBatch:
        """Create the candidates at these penalty ``indices``, each with its noise variance."""
        if self.noise_var is None:
            self.evaluate_missing(targets, indices)
            noise_vars = self.losses[targets, indices]
        else:
            noise_vars = np.full(len(targets), self.noise_var)
        return CandidateBatch(targets, self.grid.penalties[indices], epsilons, noise_vars)


# If each penalty costs a matrix product or more, a search stops at this relative improvement in loss.
_EXPENSIVE_RTOL = 5e-3
# If ridge gains a fraction g over the constant model, m subsampled rows measure that gain with a standard
# error of 2√(g/m). At this g, that is a third of the gain or more for any subsample of up to 4,000 rows.
_MIN_SCAN_GAIN = 0.01
# ε_max is computed for this many candidates at a time, which bounds the size of their coefficients.
_MAX_EPSILON_MAX_CANDIDATES = 4096


@dataclass(frozen=True)
class TuningResult:
    """The finished ``search`` of a ``tuner``, and the best candidate of each of its searches."""

    tuner: PenaltyTuner
    search: PenaltySearch
    candidates: CandidateBatch


class PenaltyTuner:
    """Penalty searches on the folds of one ``evaluator``. See ``RidgeScores`` for the other arguments."""

    def __init__(
        self, problem: Problem, evaluator: CVEvaluator, penalties: Vector | None, noise_var: float | None
    ) -> None:
        self.problem = problem
        self.evaluator = evaluator
        self.ridge_scores = RidgeScores(problem.decomposition, evaluator, penalties, noise_var)
        self.grid = self.ridge_scores.grid
        self.targets = self.ridge_scores.targets
        # The searches of many radii share each penalty's exact tables, which is faster than guiding each.
        self.tunes_radius = False

    @cached_property
    def _approximate_evaluator(self) -> CVEvaluator:
        evaluator = self.evaluator.approximate()
        if self.tunes_radius:
            return evaluator
        ridge = CandidateBatch.from_ridge(self.targets, self.grid.penalties[self.ridge_scores.best_indices])
        return add_control_variate(evaluator, ridge, self.ridge_scores.best_losses)

    def _score_under_attack(
        self, evaluator: CVEvaluator, candidates: CandidateBatch, may_skip: bool
    ) -> Matrix:
        """Score ``candidates``, and isolate any that raises FloatingPointError by bisection.

        A generated penalty that raises gets an infinite loss. One from ``ridge_alphas`` re-raises the error.
        """
        try:
            return compute_cv_scores(evaluator.evaluate(candidates, may_skip=may_skip))
        except FloatingPointError:
            if len(candidates) == 1 and candidates.penalties[0] in self.grid.penalties[: self.grid.n_given]:
                raise
        if len(candidates) == 1:
            return np.array([FAILED_SCORE])
        halves = np.array_split(np.arange(len(candidates)), 2)
        return np.vstack([self._score_under_attack(evaluator, candidates[half], may_skip) for half in halves])

    def _score_points(
        self,
        evaluator: CVEvaluator,
        targets: Indices,
        epsilons: Vector,
        searches: Indices,
        indices: Indices,
        may_skip: bool = False,
    ) -> Matrix:
        """Score the points (``searches``, ``indices``). Search k has targets[k] and epsilons[k]."""
        targets = targets[searches]
        epsilons = epsilons[searches]
        is_clean = epsilons == 0
        self.ridge_scores.evaluate_missing(targets[is_clean], indices[is_clean])
        table = self.ridge_scores.scores[targets, indices]
        under_attack = np.flatnonzero(epsilons)
        if under_attack.size:
            candidates = self.ridge_scores.make_candidates(
                targets[under_attack], indices[under_attack], epsilons[under_attack]
            )
            table[under_attack] = self._score_under_attack(evaluator, candidates, may_skip)
        return table

    def _scan_decades(self, targets: Indices, epsilons: Vector) -> Array:
        """Compute approximate scores (n_searches, n_decades, 3), with NaN where a decade is not scanned.

        Above ridge's best penalty, stage 2 only adds bias. So the scan ends where ridge's clean error stays
        above the minimum loss so far, which avoids the large penalties that are slow for ℓ∞. It also skips
        the penalties that need refits.
        """
        ridge = self.ridge_scores
        ridge_losses = ridge.get_selectable_losses(targets)
        scan = np.full((*ridge_losses.shape, ridge.scores.shape[2]), np.nan)

        def extend_scan(is_pending: Mask) -> None:
            searches, decades = np.nonzero(is_pending)
            indices = ridge.selectable_indices[decades]
            scan[is_pending] = self._score_points(
                self._approximate_evaluator, targets, epsilons, searches, indices, ridge.may_skip
            )

        is_known = ~np.isnan(ridge_losses)
        ranks = is_known.cumsum(axis=1)
        best_ranks = np.take_along_axis(ranks, np.nanargmin(ridge_losses, axis=1, keepdims=True), axis=1)
        is_upper = is_known & (ranks > best_ranks + 1)  # the best keeps its upper neighbor
        extend_scan(is_known & ~is_upper)
        # An approximate loss can be too low by its standard error.
        min_losses = np.fmin.reduce(compute_upper_bounds(scan), axis=1, initial=np.inf, keepdims=True)
        could_win = is_upper & (ridge_losses < min_losses)
        precedes_winner = np.logical_or.accumulate(could_win[:, ::-1], axis=1)[:, ::-1]
        extend_scan(is_upper & precedes_winner)
        return scan

    def _start_search(
        self, search: PenaltySearch, targets: Indices, epsilons: Vector
    ) -> tuple[Indices, Indices]:
        """Return the first points to score exactly, after any approximate or partial scan."""
        decade_indices = self.grid.scan_indices
        if self.grid.n_given:
            return np.arange(len(targets)).repeat(len(decade_indices)), np.tile(decade_indices, len(targets))
        is_known = ~np.isnan(self.ridge_scores.get_selectable_losses(targets))
        if not epsilons.any():
            searches, decades = np.nonzero(is_known)
            return searches, decade_indices[decades]

        ridge = self.ridge_scores
        ridge_best = ridge.best_indices[targets, None]
        is_exact = self._approximate_evaluator is self.evaluator
        is_guided = isinstance(self._approximate_evaluator, ControlVariateEvaluator)
        # A plain subsample cannot rank the penalties of a weak signal, so ridge's exact errors replace it.
        is_weak = ridge.best_losses > (1 - _MIN_SCAN_GAIN) * ridge.constant_losses
        scan_epsilons = epsilons if is_exact or is_guided else np.where(is_weak[targets], 0, epsilons)
        scan = self._scan_decades(targets, scan_epsilons)
        is_scanned = ~np.isnan(scan[:, :, 0])
        # If ridge's best penalty needs refits, the scan is discarded for all penalties from that one up.
        needs_refits = ~(is_scanned & (decade_indices == ridge_best)).any(axis=1, keepdims=True)
        refit_searches, refit_decades = np.nonzero(needs_refits & is_known & (decade_indices >= ridge_best))
        searches, decades = np.nonzero(is_scanned & ~needs_refits)
        if is_exact:
            search.record(searches, decade_indices[decades], scan[searches, decades])
            searches, indices = search.propose()
        elif is_guided:
            guide = PenaltySearch(self.grid, len(targets), search.loss_rtols)
            guide.record(searches, decade_indices[decades], scan[searches, decades])
            guide.run(
                *guide.propose(), partial(self._score_points, self._approximate_evaluator, targets, epsilons)
            )
            searches, indices = search.start_from_guide(guide)
        else:
            searches, indices = select_candidates(searches, decade_indices[decades], scan[searches, decades])
        return np.append(searches, refit_searches), np.append(indices, decade_indices[refit_decades])

    def tune_penalties(self, targets: Indices, epsilons: Vector) -> TuningResult:
        """Run a search for each pair of ``targets`` and ``epsilons``. All share each pass over the rows."""
        is_expensive = (epsilons > 0) & self.problem.solver.needs_product_per_penalty
        search = PenaltySearch(self.grid, len(targets), np.where(is_expensive, _EXPENSIVE_RTOL, LOSS_RTOL))
        searches, indices = self._start_search(search, targets, epsilons)
        search.run(searches, indices, partial(self._score_points, self.evaluator, targets, epsilons))
        return TuningResult(
            self, search, self.ridge_scores.make_candidates(targets, search.best_indices, epsilons)
        )

    def compute_epsilon_max(self, targets: Indices) -> Vector:
        """Compute, for each of ``targets``, the maximum of ε_max over the scanned penalties."""
        ridge = self.ridge_scores
        positions, columns = np.nonzero(~np.isnan(ridge.get_selectable_losses(targets)))
        indices = ridge.selectable_indices[columns]
        candidates = ridge.make_candidates(targets[positions], indices, np.zeros(len(indices)))
        maxima = np.zeros(len(targets))
        for start in range(0, len(indices), _MAX_EPSILON_MAX_CANDIDATES):
            batch = np.arange(start, min(start + _MAX_EPSILON_MAX_CANDIDATES, len(indices)))
            np.maximum.at(
                maxima, positions[batch], self.problem.solver.compute_epsilon_max(candidates[batch])
            )
        return maxima


# The radii span at least this ratio, and reach this factor below the scale of the smallest eigenvalue.
_MIN_RADIUS_RANGE = 1e6
_RADIUS_MARGIN = 1e3
# On wide data, a lasso's training error rises far faster than its held-out error. The first search then ends
# too low, where tuning is slowest, so the second starts at no less than this fraction of ε_max.
_MIN_SEQUENTIAL_START = 0.1
# A radius search tunes the penalty at about this many radii.
_TYPICAL_RADIUS_COUNT = 4


def estimate_attacked_candidates(penalties: Vector | None, epsilon: float | None) -> int:
    """Estimate how many candidates of positive radius one target evaluates. None means automatic."""
    n_penalties = TYPICAL_ATTACKED_CANDIDATES if penalties is None else len(penalties)
    return n_penalties * (_TYPICAL_RADIUS_COUNT if epsilon is None else int(epsilon > 0))


class RadiusTuner:
    """Selects the radii of all targets, at each of which ``tuner`` tunes the penalty."""

    def __init__(self, tuner: PenaltyTuner, max_clean_cost: float) -> None:
        self.tuner = tuner
        tuner.tunes_radius = True
        self.ridge = tuner.tune_penalties(tuner.targets, np.zeros(len(tuner.targets)))
        self.ridge_losses = self.ridge.search.best_scores[:, 0]
        self.results = [self.ridge]  # of every round
        constant_losses = tuner.ridge_scores.constant_losses
        self.gains = np.maximum(constant_losses - self.ridge_losses, 0)
        self.budgets = compute_clean_loss_budget(max_clean_cost, self.ridge_losses, constant_losses)

    def tune_radii(self) -> TuningResult:
        """Return each target's finished penalty search at the largest radius within its budget."""
        problem = self.tuner.problem
        eigenvalues = problem.decomposition.labeled_spectrum.values
        radius_range = max(_MIN_RADIUS_RANGE, _RADIUS_MARGIN * math.sqrt(eigenvalues[-1] / eigenvalues[0]))
        max_radii = self.tuner.compute_epsilon_max(self.tuner.targets)
        radii = RadiusSearch(max_radii, radius_range, self.budgets).run(max_radii, self._estimate_costs)
        is_sequential = problem.solver.has_expensive_penalty_search
        if is_sequential:
            radii = np.maximum(radii, _MIN_SEQUENTIAL_START * max_radii)
        search = RadiusSearch(max_radii, radius_range, self.budgets, is_sequential)
        return self._collect_results(search.run(radii, self._compute_tuned_costs))

    def _estimate_costs(self, targets: Indices, epsilons: Vector) -> Vector:
        """Estimate the added clean error: ridge's gain times the fraction lost on the training rows."""
        candidates = replace(self.ridge.candidates[targets], epsilons=epsilons)
        return self.gains[targets] * compute_lost_gain_fractions(self.tuner.problem, candidates)

    def _compute_tuned_costs(self, targets: Indices, epsilons: Vector) -> Vector:
        costs = np.zeros(len(targets))
        is_attacked = epsilons > 0
        if is_attacked.any():
            targets = targets[is_attacked]
            result = self.tuner.tune_penalties(targets, epsilons[is_attacked])
            self.results.append(result)
            costs[is_attacked] = result.search.best_scores[:, 2] - self.ridge_losses[targets]
        return costs

    def _collect_results(self, radii: Vector) -> TuningResult:
        """Gather each target's search at its entry of ``radii``, from the round that evaluated it."""
        points = []
        for result in self.results:
            search = result.search
            owners = result.candidates[search.searches]
            is_selected = owners.epsilons == radii[owners.targets]
            points.append(
                (owners.targets[is_selected], search.indices[is_selected], search.scores[is_selected])
            )
        combined = PenaltySearch(self.tuner.grid, len(radii))
        combined.record(*map(np.concatenate, zip(*points, strict=True)))
        candidates = self.tuner.ridge_scores.make_candidates(self.tuner.targets, combined.best_indices, radii)
        return TuningResult(self.tuner, combined, candidates)


def score_grid(
    problem: Problem,
    evaluator: CVEvaluator,
    penalties: Vector,
    radii: Vector,
    noise_var: float | None,
    row_results: RowResults | None,
) -> tuple[Array, Matrix]:
    """Cross-validate every target at each of ``penalties`` and ``radii``.

    Return the three fields of ``CVScore``, with shape (3, n_targets, n_penalties, n_radii),
    and the noise variances, with shape (n_targets, n_penalties).
    """
    n_targets = len(problem.targets)
    clean = CandidateBatch.from_ridge(
        np.arange(n_targets).repeat(len(penalties)), np.tile(penalties, n_targets)
    )
    noise_vars = (
        compute_cv_scores(evaluator.evaluate(clean))[:, 0]
        if noise_var is None
        else np.full(len(clean), noise_var)
    )
    penalty_indices = np.arange(len(clean)).repeat(len(radii))
    candidates = CandidateBatch(
        clean.targets[penalty_indices],
        clean.penalties[penalty_indices],
        np.tile(radii, len(clean)),
        noise_vars[penalty_indices],
    )
    rows = problem.rows
    if (
        row_results is not None
        and has_random_access(rows)
        and rows.weight is not None
        and not rows.weight.all()
    ):
        # A row of zero weight is in no fit, so the full fit holds it out.
        FoldModels.solve(problem.solver, candidates).score(
            rows.take(np.flatnonzero(rows.weight == 0)), row_results
        )
    table = compute_cv_scores(evaluator.evaluate(candidates, row_results))
    shape = n_targets, len(penalties)
    return table.T.reshape(3, *shape, len(radii)), noise_vars.reshape(shape)
