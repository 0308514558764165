"""Two checks of a two-stage fit: for a nearly constant model, and for negative transfer.

A model is nearly constant if its radius removes almost all of ridge's gain, which is the held-out error of
the constant model minus that of ridge.

Negative transfer means that the unlabeled rows increase the held-out loss. Stage 1 mislabels rows that have
drifted from the labeled ones, and stage 2 then imitates it there. An outlier inflates the variance of its
column in Σ, and stage 2 then leaves that coefficient unprotected. A cheap screen flags the targets that may
be affected. Only those are tuned again on the labeled rows alone, and compared by a paired test.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from fastadv._data.device import is_on_device
from fastadv._data.rows import RowBlock, RowSource, TransformedRows, has_random_access
from fastadv._model_selection.loss_accumulator import LossAccumulator
from fastadv._model_selection.penalty_search import compute_constant_model_penalty
from fastadv._model_selection.splits import SplitStrategy
from fastadv._two_stage.cross_validation.evaluators import make_cv_evaluator
from fastadv._two_stage.cross_validation.scoring import (
    CVEvaluator,
    allocate_row_results,
    compute_cv_scores,
    gather_labels,
)
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._two_stage.incremental import compute_gcv_errors
from fastadv._two_stage.models import TwoStageModels, compute_cost_fractions, compute_lost_gain_fractions
from fastadv._two_stage.problem import Problem, make_stage2_solver
from fastadv._two_stage.shrinkage import MEAN_ABS_NORMAL
from fastadv._two_stage.tuning import TuningResult
from fastadv._types import Indices, Mask, Matrix, Vector

# A model is nearly constant if it keeps less than this fraction of ridge's gain.
_MIN_RETAINED_GAIN = 0.1
# A gain below this fraction of the constant model's error is rounding error.
_GAIN_RTOL = 1e-9
# A fit that keeps this fraction of ridge's gain on its training rows is not cross-validated.
_SAFE_TRAINING_GAIN = 0.5


def is_nearly_constant(
    models: TwoStageModels, losses: Vector, ridge_losses: Vector, constant_losses: Vector
) -> Mask:
    """Flag nearly constant ``models``, given their held-out clean errors and those of two baselines."""
    gains = constant_losses - ridge_losses
    is_constant = ~models.coef.any(axis=1)
    ridge_has_gain = gains > _GAIN_RTOL * constant_losses
    loses_gain = constant_losses - losses < _MIN_RETAINED_GAIN * gains
    return is_constant | (ridge_has_gain & loses_gain)


def is_nearly_constant_by_gcv(problem: Problem, candidates: CandidateBatch, models: TwoStageModels) -> Mask:
    """Estimate ``is_nearly_constant`` without rows, from generalized cross-validation and training errors."""
    decomposition = problem.decomposition
    penalties = np.full(
        len(candidates), compute_constant_model_penalty(decomposition.labeled_spectrum.values)
    )
    constant_losses = compute_gcv_errors(
        decomposition, CandidateBatch.from_ridge(candidates.targets, penalties)
    )
    ridge_losses = compute_gcv_errors(decomposition, candidates)
    losses = ridge_losses + (constant_losses - ridge_losses) * compute_lost_gain_fractions(
        problem, candidates
    )
    is_degenerate = is_nearly_constant(models, losses, ridge_losses, constant_losses)
    return is_degenerate & (candidates.epsilons > 0) & (models.epsilon_max > 0)


class ConstantModelCheck:
    """The check of untuned fits. It computes leave-one-out errors only where they are needed."""

    def __init__(self, problem: Problem, candidates: CandidateBatch) -> None:
        self.problem = problem
        self.ridge_candidates = CandidateBatch.from_ridge(candidates.targets, candidates.penalties)

    @cached_property
    def _evaluator(self) -> CVEvaluator:
        return make_cv_evaluator(self.problem, SplitStrategy(), "exact")

    def _compute_clean_losses(self, candidates: CandidateBatch) -> Vector:
        return compute_cv_scores(self._evaluator.evaluate(candidates))[:, 2]

    @cached_property
    def ridge_losses(self) -> Vector:
        return self._compute_clean_losses(self.ridge_candidates)

    def is_nearly_constant(self, candidates: CandidateBatch, models: TwoStageModels) -> Mask:
        """Flag the ``models`` that their radius made nearly constant. At ε_max = 0, ridge is too."""
        decomposition = self.problem.decomposition
        is_degenerate = ~models.coef.any(axis=1)
        if decomposition.n_labeled > 1 and candidates.epsilons.any():
            retained_fractions = 1 - compute_lost_gain_fractions(self.problem, candidates)
            if (retained_fractions[~is_degenerate] < _SAFE_TRAINING_GAIN).any():
                penalties = np.full(
                    len(candidates), compute_constant_model_penalty(decomposition.labeled_spectrum.values)
                )
                constant_losses = self._compute_clean_losses(
                    CandidateBatch.from_ridge(candidates.targets, penalties)
                )
                losses = self._compute_clean_losses(candidates)
                is_degenerate = is_nearly_constant(models, losses, self.ridge_losses, constant_losses)
        return is_degenerate & (candidates.epsilons > 0) & (models.epsilon_max > 0)


# Harmless unlabeled rows keep the clean error below this multiple of its estimate without them.
_MAX_CLEAN_LOSS_RATIO = 1.2
# The same limit for the adversarial loss, which harmless unlabeled rows reduce.
_MAX_LOSS_RATIO = 1.1
# The same for the increase in clean error over ridge. It is quadratic in ε, so this factor halves ε.
_MAX_COST_RATIO = 4
# A standardized column has variance 1 over all rows. The labeled rows rarely have this little by chance.
_MIN_STANDARDIZED_VARIANCE = 0.1
# In standard errors. With a lower threshold, useful unlabeled rows are sometimes dropped by chance.
_MIN_Z_SCORE = 2
# Maximum number of labeled rows of a Dask input whose losses are sent to the client to be paired.
_MAX_PAIRED_ROWS = 1_000_000


def _zero_block_unlabeled_weights(block: RowBlock) -> RowBlock:
    return replace(block, weight=block.get_weights() * block.has_label())


def zero_unlabeled_weights(rows: RowSource) -> RowSource:
    """Give the unlabeled rows a weight of 0, which keeps the folds. All targets must share their labels."""
    if is_on_device(rows):
        rows = rows.to_host()
    if not has_random_access(rows):
        return TransformedRows(rows, _zero_block_unlabeled_weights)
    weight = 1.0 if rows.weight is None else rows.weight
    return replace(rows, weight=np.where(rows.has_label(), weight, 0.0))


def _remove_unlabeled_moments(problem: Problem) -> Problem:
    """Return the problem of the labeled rows alone, for full fits. It takes no pass over the rows."""
    decomposition = problem.decomposition
    labeled_only = replace(
        decomposition,
        all_rows_spectrum=decomposition.labeled_spectrum,
        n_rows=decomposition.n_labeled,
        total_weight=decomposition.labeled_weight,
        mean_shift=np.zeros_like(decomposition.mean_shift),
    )
    return replace(problem, decomposition=labeled_only, solver=make_stage2_solver(labeled_only))


def _needs_direct_comparison(problem: Problem) -> bool:
    """Return whether the estimates of ``screen_negative_transfer`` are unreliable for ``problem``."""
    decomposition = problem.decomposition
    # Where ridge interpolates, the sparse ℓ∞ fit to the labeled rows can have a far lower error than ridge.
    if problem.labeled_svd is not None and decomposition.config.scaled_threat.norm == np.inf:
        return True
    if decomposition.config.scales is None:
        return False
    # Under ``standardize``, an outlier inflates the scale of its column, and so raises ridge's error too.
    variances = (
        np.square(decomposition.labeled_spectrum.vectors)
        @ decomposition.labeled_spectrum.values
        / decomposition.labeled_weight
    )
    return bool(np.any((variances > 0) & (variances < _MIN_STANDARDIZED_VARIANCE)))


def screen_negative_transfer(tuned: TuningResult, is_radius_given: bool) -> Indices:
    """Return the targets whose unlabeled rows may be harmful.

    The scores are compared with estimates for the labeled rows alone at ridge's best penalty.
    """
    tuner = tuned.tuner
    candidates = tuned.candidates
    decomposition = tuner.problem.decomposition
    ridge = tuner.ridge_scores
    losses, _, clean_losses = tuned.search.best_scores.T
    is_candidate = (candidates.epsilons > 0) & (decomposition.n_rows > decomposition.n_labeled)
    if is_candidate.any() and _needs_direct_comparison(tuner.problem):
        return np.flatnonzero(is_candidate)
    if is_radius_given:  # no estimate is below ridge's error
        is_candidate &= losses > _MAX_LOSS_RATIO * ridge.best_losses
    targets = np.flatnonzero(is_candidate)
    if not targets.size:
        return targets

    labeled_only = _remove_unlabeled_moments(tuner.problem)
    at_ridge_best = ridge.make_candidates(targets, ridge.best_indices[targets], candidates.epsilons[targets])
    coefs, norms, _ = labeled_only.solver.solve_all(at_ridge_best)
    cost_fractions = compute_cost_fractions(decomposition, at_ridge_best, coefs)
    ridge_losses = ridge.best_losses[targets]
    expected_clean = ridge_losses + (ridge.constant_losses[targets] - ridge_losses) * cost_fractions
    shifts = at_ridge_best.epsilons * norms
    # E(|r| + shift)² for Gaussian residuals r. The clip is for a ridge model that loses to the constant one.
    mean_abs_residuals = MEAN_ABS_NORMAL * np.sqrt(expected_clean.clip(0))
    expected_losses = expected_clean + 2 * mean_abs_residuals * shifts + shifts**2
    is_flagged = clean_losses[targets] > _MAX_CLEAN_LOSS_RATIO * expected_clean
    is_flagged |= losses[targets] > _MAX_LOSS_RATIO * expected_losses
    if not is_radius_given:
        # The budget bounds the clean error, so harmful rows can appear as a small radius instead.
        is_flagged |= (
            compute_lost_gain_fractions(tuner.problem, at_ridge_best) > _MAX_COST_RATIO * cost_fractions
        )
    return targets[is_flagged]


def _tune_at_radii(tuned: TuningResult, searches: Indices, epsilons: Vector) -> tuple[CandidateBatch, Matrix]:
    """Return the best candidates of ``searches`` at ``epsilons``, and their scores."""
    candidates = tuned.candidates[searches]
    if np.array_equal(candidates.epsilons, epsilons):
        return candidates, tuned.search.best_scores[searches]
    retuned = tuned.tuner.tune_penalties(candidates.targets, epsilons)
    return retuned.candidates, retuned.search.best_scores


def _compute_row_losses(evaluator: CVEvaluator, candidates: CandidateBatch, row_ids: Indices) -> Matrix:
    """Compute the held-out losses, of shape (n_candidates, len(row_ids)). An untested row gets NaN."""
    row_results = allocate_row_results(len(candidates), row_ids)
    evaluator.evaluate(candidates, row_results)
    residuals, norms, _ = row_results.values
    return np.square(np.abs(residuals) + candidates.epsilons[:, None] * norms)


def detect_negative_transfer(
    all_rows: TuningResult, flagged: Indices, labeled_only: TuningResult, groups: Indices | None
) -> Mask:
    """Test, for each ``flagged`` target of ``all_rows``, whether ``labeled_only`` is significantly better.

    Both are tuned at the larger of their two radii, so that their held-out losses are comparable.
    """
    epsilons = np.maximum(all_rows.candidates.epsilons[flagged], labeled_only.candidates.epsilons)
    all_rows_best, all_rows_scores = _tune_at_radii(all_rows, flagged, epsilons)
    labeled_best, labeled_scores = _tune_at_radii(labeled_only, np.arange(len(flagged)), epsilons)
    improvements = all_rows_scores[:, 0] - labeled_scores[:, 0]
    # This bounds the paired standard error, which takes two passes and so is computed only if it matters.
    std_errors = all_rows_scores[:, 1] + labeled_scores[:, 1]
    undecided = np.flatnonzero((improvements > 0) & ~(improvements > _MIN_Z_SCORE * std_errors))
    rows = all_rows.tuner.problem.rows
    can_pair = has_random_access(rows) or all_rows.tuner.problem.decomposition.n_labeled <= _MAX_PAIRED_ROWS
    if undecided.size and can_pair:
        labeled = gather_labels(replace(rows, groups=groups) if has_random_access(rows) else rows)
        row_ids = labeled.row_ids
        cluster_indices = np.arange(len(row_ids)) if labeled.groups is None else labeled.groups
        differences = _compute_row_losses(all_rows.tuner.evaluator, all_rows_best[undecided], row_ids)
        differences -= _compute_row_losses(labeled_only.tuner.evaluator, labeled_best[undecided], row_ids)
        accumulator = LossAccumulator.from_rows(differences, labeled.get_weights(), cluster_indices)
        # A single cluster has no standard error.
        std_errors[undecided] = np.nan_to_num(accumulator.compute_scores()[:, 1])
    return improvements > _MIN_Z_SCORE * std_errors
