"""Approximate leave-one-out from a subsample of the folds, with the training loss as a control variate.

The loss on a subsample is too noisy to locate the best penalty to within less than a decade. Most of that
noise is shared with the training loss on the same rows. So the subsample estimates only the optimism, which
is the held-out loss minus the training loss. The training loss is computed on all rows, at O(d) for each.

The optimism of ridge is known on all rows, and its sampling error is nearly proportional to that of the
attacked fits. So their optimism is scaled by the factor that would make ridge's exact.
"""

import copy
from dataclasses import dataclass, replace

import numpy as np

from fastadv._data.device import can_take_rows
from fastadv._data.rows import InMemoryRows
from fastadv._model_selection.loss_accumulator import LossAccumulator
from fastadv._two_stage.cross_validation.downdate import DowndateEvaluator
from fastadv._two_stage.cross_validation.refit import FoldModels
from fastadv._two_stage.cross_validation.scoring import CVEvaluator, RowResults
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._two_stage.solvers.base import Stage2Solver
from fastadv._types import Vector

# A larger correction would mean that a few rows dominate ridge's optimism, but perhaps not that under attack.
_MAX_OPTIMISM_SCALE = 2


@dataclass(frozen=True)
class ControlVariateEvaluator:
    """A ``CVEvaluator`` for all ``rows``, from one that leaves out each of ``subsample_rows``."""

    subsample_evaluator: CVEvaluator
    solver: Stage2Solver
    subsample_rows: InMemoryRows
    rows: InMemoryRows
    optimism_scale: float = 1
    has_expensive_passes: bool = False

    def _estimate_optimism(
        self, candidates: CandidateBatch, may_skip: bool = False
    ) -> tuple[LossAccumulator, Vector]:
        """Return the training losses on all rows, and the subsample's mean optimism."""
        held_out = self.subsample_evaluator.evaluate(candidates, may_skip=may_skip)
        models = FoldModels.solve(self.solver, candidates)
        subsample = models.score(self.subsample_rows, None).by_row
        optimism = held_out.loss_sum / held_out.weight_sum - subsample.loss_sum / subsample.weight_sum
        return models.score(self.rows, None).by_row, optimism

    def calibrate(self, ridge: CandidateBatch, ridge_loss: float) -> ControlVariateEvaluator:
        """Return a copy that is exact for ``ridge``, one candidate whose held-out loss is ``ridge_loss``."""
        training, (optimism,) = self._estimate_optimism(ridge)
        if not optimism > 0:
            return self
        exact_optimism = ridge_loss - (training.loss_sum / training.weight_sum).item()
        scale = np.clip(exact_optimism / optimism, 1 / _MAX_OPTIMISM_SCALE, _MAX_OPTIMISM_SCALE)
        return replace(self, optimism_scale=float(scale))

    def evaluate(
        self, candidates: CandidateBatch, row_results: RowResults | None = None, may_skip: bool = False
    ) -> LossAccumulator:
        """Return the training losses plus the optimism. The clean losses are those of the training rows."""
        assert row_results is None
        training, optimism = self._estimate_optimism(candidates, may_skip)
        optimism *= self.optimism_scale
        # Adding the same loss to every row leaves the standard error unchanged.
        weighted_optimism = optimism * training.squared_weight_sum
        return replace(
            training,
            loss_sum=training.loss_sum + optimism * training.weight_sum,
            cross_product_sum=training.cross_product_sum + weighted_optimism,
            squared_loss_sum=training.squared_loss_sum
            + optimism * (2 * training.cross_product_sum + weighted_optimism),
        )

    def approximate(self) -> CVEvaluator:
        return self


def add_control_variate(evaluator: CVEvaluator, ridge: CandidateBatch, ridge_losses: Vector) -> CVEvaluator:
    """Add a control variate to the approximate ``evaluator``, if a search that it guides saves time.

    That needs a subsample of single rows, and one target: several share each penalty's exact products.
    ``ridge`` holds each target's best ridge fit, and ``ridge_losses`` their exact held-out losses.
    """
    if not isinstance(evaluator, DowndateEvaluator) or evaluator.groups:
        return evaluator
    rows = evaluator.problem.rows
    is_subsample = evaluator.n_rows < evaluator.problem.decomposition.n_labeled
    if not is_subsample or rows.n_targets > 1 or not can_take_rows(rows):
        return evaluator
    solver = evaluator.solver.get_guiding_solver()
    if solver is None:
        return evaluator
    subsample_evaluator = copy.copy(evaluator)
    subsample_evaluator.solver = solver
    row_ids = np.concatenate([batch.row_ids.ravel() for batch in evaluator.cached_batches])
    guide = ControlVariateEvaluator(subsample_evaluator, solver, rows.take(row_ids), rows)
    return guide.calibrate(ridge, ridge_losses.item())
