"""Leave-one-out cross-validation of rows that stay on a device, for ε = 0 and for ℓ₂ threats.

Each block is projected on the device, as batches.py and projection.py do on the host, and its folds are the
matrix products of ``_backend/matrix_products.py``. Only the sums of the losses are copied to the host, with
the rows that those formulas reject: rows of high leverage, and folds beyond the range of the series. The
host's kernels evaluate these, or flag them for a refit.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from fastadv._backend.matrix_products import (
    compute_ridge_residuals,
    compute_series_terms,
    make_l2_series,
    solve_series_roots,
)
from fastadv._backend.parallel import ParallelExecutor
from fastadv._backend.protocol import FoldRoute, L2Batch, RidgeBatch
from fastadv._data.device import DeviceBlock, DeviceRows
from fastadv._data.rows import InMemoryRows, RowBlock
from fastadv._model_selection.loss_accumulator import LossAccumulator
from fastadv._two_stage.cross_validation.batches import make_leave_one_out_batch
from fastadv._two_stage.cross_validation.downdate import (
    DowndateEvaluator,
    Job,
    JobResults,
    merge_results,
    run_jobs,
)
from fastadv._two_stage.cross_validation.scoring import accumulate_device_losses
from fastadv._two_stage.decomposition import CandidateBatch, GramDecomposition
from fastadv._two_stage.projection import SAFE_ONE_MINUS_LEVERAGE
from fastadv._two_stage.solvers.base import RidgeSolution
from fastadv._two_stage.solvers.covariance import Covariance
from fastadv._two_stage.solvers.l2 import L2Solution
from fastadv._types import Matrix, Vector

# A job has at most this many candidates, and influences with this many entries per row. Blocks shrink as jobs
# grow, and these limits leave them thousands of rows.
_MAX_JOB_CANDIDATES = 512
_MAX_JOB_INFLUENCES = 2048
# The series of one attacked candidate hold about this many values per row.
_SERIES_ENTRIES = 16


@dataclass(frozen=True)
class _ProjectedBlock:
    """The labeled rows ``block``, each multiplied by the square root of its weight, in the eigenbases."""

    block: DeviceBlock
    decomposition: GramDecomposition
    covariance: Covariance

    def _multiply(self, table: Matrix | Vector, coords: Any) -> Any:
        return self.block.device.upload(table) @ coords

    def _subtract_leverages(self, coords: Any, eigenvalues: Vector, mean_leverage: float) -> Any:
        """Return 1 − leverage for the ``coords`` in the eigenbasis of a scatter matrix."""
        return 1 - mean_leverage * self.weight - self._multiply(1 / eigenvalues, coords * coords)

    @cached_property
    def weight(self) -> Any:
        return self.block.get_weights()

    @cached_property
    def ridge_batch(self) -> RidgeBatch:
        """The rows in the labeled eigenbasis. Unlike on the host, ``coords`` has no last row for √w."""
        xp = self.block.device.xp
        decomposition = self.decomposition
        spectrum = decomposition.labeled_spectrum
        features, labels = self.block.center(decomposition.mean.origin, decomposition.mean.offset)
        sqrt_weight = xp.sqrt(self.weight)[None, :]
        coords = self._multiply(decomposition.config.unscale(spectrum.vectors.T), features.T)
        del features
        if self.block.weight is not None:
            coords *= sqrt_weight
        ols_predictions = self._multiply(decomposition.cross_products / spectrum.values, coords)
        mean_leverage = decomposition.config.has_intercept / decomposition.labeled_weight
        return RidgeBatch(
            coords=coords,
            sqrt_weight=sqrt_weight,
            residual_projection=self._subtract_leverages(coords, spectrum.values, mean_leverage)[
                None, None, :
            ],
            min_pivot=xp.zeros_like(sqrt_weight),
            ols_residuals=labels.T * sqrt_weight - ols_predictions,
            row_ids=self.block.row_ids[None, :],
            features=coords[:0, :],
            backend=self.block.backend,
        )

    @cached_property
    def covariance_rows(self) -> tuple[Any, Any]:
        """The coordinates and 1 − leverage in Σ's eigenbasis, as in ``project_to_covariance_basis``."""
        rows = self.ridge_batch
        coords = rows.coords
        projection = self.covariance.projection
        if projection is None:
            return coords, rows.residual_projection[0, 0, :]
        if projection.coords_table is not None:
            coords = self._multiply(projection.coords_table[:, :-1], coords)
            coords += self.block.device.upload(projection.coords_table[:, -1:]) * rows.sqrt_weight
        if projection.all_rows_spectrum is None:
            return coords, 1 - projection.mean_leverage * self.weight
        return coords, self._subtract_leverages(
            coords, projection.all_rows_spectrum.values, projection.mean_leverage
        )

    def make_l2_batch(self, solution: L2Solution) -> L2Batch:
        """Do ``make_l2_batch`` of projection.py."""
        device = self.block.device
        rows = self.ridge_batch
        projection = solution.basis.l2_projection
        coords, one_minus_leverage = self.covariance_rows
        influences = None
        if projection.influence_table is not None:
            penalties, _ = solution.distinct_penalties
            inverse = 1 / (self.decomposition.labeled_spectrum.values + penalties[:, None])
            tables = projection.influence_table * inverse[:, None]
            influences = self._multiply(np.concatenate(tables), rows.coords)
            influences = device.xp.reshape(influences, (*tables.shape[:2], len(self.block)))
        if projection.mean_shift is not None:
            influences = coords[None, ...]
            coords = coords + device.upload(projection.mean_shift[:, None]) * rows.sqrt_weight
        if projection.leverage_weights is not None:
            one_minus_leverage = one_minus_leverage + self._multiply(
                projection.leverage_weights, coords * coords
            )
        if projection.coords_table is not None:
            coords = self._multiply(projection.coords_table, coords)
        return L2Batch(
            coords=coords,
            sqrt_weight=rows.sqrt_weight,
            residual_projection=one_minus_leverage[None, None, :],
            min_pivot=rows.min_pivot + projection.min_pivot,
            covariance_scales=1 / (1 - projection.downdate_factor * self.weight),
            influences=influences,
            backend=rows.backend,
        )

    @np.errstate(all="ignore")  # for libraries that wrap NumPy. A fold that overflows is rejected.
    def evaluate(self, solution: RidgeSolution | L2Solution) -> tuple[LossAccumulator, Any]:
        """Return the losses of the folds that are accepted for every candidate, and the mask of these."""
        device = self.block.device
        xp = device.xp
        rows = self.ridge_batch
        residuals = compute_ridge_residuals(xp, rows, solution.ridge_tables)
        is_accepted = rows.residual_projection[0, 0, :] >= SAFE_ONE_MINUS_LEVERAGE
        max_shifts = None
        if isinstance(solution, L2Solution):
            batch = self.make_l2_batch(solution)
            series = make_l2_series(solution.l2_tables).to_device(xp, device.handle)
            terms = compute_series_terms(xp, batch, series, solution.l2_tables.influence_indices)
            residuals, norms, _ = solve_series_roots(xp, batch, series, terms, residuals)
            is_accepted &= self.covariance_rows[1] >= SAFE_ONE_MINUS_LEVERAGE
            is_accepted &= xp.all(xp.isfinite(norms), axis=0)
            max_shifts = xp.where(is_accepted, series.epsilons * norms, 0.0)
        residuals = xp.where(is_accepted, residuals / rows.sqrt_weight, 0.0)
        weight = xp.where(is_accepted, self.weight, 0.0)
        return accumulate_device_losses(residuals, max_shifts, weight, device), is_accepted


def _count_entries_per_row(solution: RidgeSolution | L2Solution) -> int:
    if isinstance(solution, RidgeSolution):
        return len(solution.candidates)
    penalties, _ = solution.distinct_penalties
    return max(_SERIES_ENTRIES * len(solution.candidates), len(penalties) * len(solution.basis.eigenvalues))


class DeviceDowndateEvaluator(DowndateEvaluator):
    """A ``DowndateEvaluator`` of single rows on a device.

    The base class evaluates what has no formulas here, on a copy of the rows on the host, and the few rows
    that have ``loaders``: a subsample, or labeled rows that hardly outnumber the features.
    """

    def _compute_job_limits(self, candidates: CandidateBatch) -> tuple[int, int]:
        if self.loaders:
            return super()._compute_job_limits(candidates)
        return _MAX_JOB_CANDIDATES, max(1, _MAX_JOB_INFLUENCES // len(self.solver.covariance.eigenvalues))

    def _choose_route(self, candidates: CandidateBatch) -> FoldRoute:
        """Choose the route on the host. For the rows that the device has rejected, it is the kernels."""
        return super()._choose_route(candidates) if self.loaders else FoldRoute.KERNELS

    def _run_on_host(self, block: RowBlock, job: Job) -> JobResults:
        covariance = None if isinstance(job.solution, RidgeSolution) else self.solver.covariance
        rows = replace(
            InMemoryRows.from_block(block), workers=replace(self.problem.rows.workers, verbose=False)
        )

        def run_job(block: RowBlock) -> JobResults:
            return run_jobs(partial(make_leave_one_out_batch, self.projector, block), covariance, [job])

        return rows.reduce(run_job, merge_results, "")

    def _run_on_block(self, block: DeviceBlock, jobs: list[Job]) -> JobResults:
        results: JobResults = {}
        block = block.select_labeled()
        if not len(block):
            return results
        projected = _ProjectedBlock(block, self.problem.decomposition, self.solver.covariance)
        for job in jobs:
            losses, is_accepted = projected.evaluate(cast(RidgeSolution | L2Solution, job.solution))
            results[job.index] = losses, ()
            if losses.cluster_count[0] < len(block):
                results = merge_results(results, self._run_on_host(block.select(~is_accepted).to_host(), job))
        return results

    def _run_pass(self, jobs: list[Job], is_attacked: bool, workers: ParallelExecutor) -> JobResults:
        solutions: list[Any] = [job.solution for job in jobs]
        has_formulas = all(type(solution) in (RidgeSolution, L2Solution) for solution in solutions)
        if self.loaders or not has_formulas or any(job.row_results for job in jobs):
            return super()._run_pass(jobs, is_attacked, workers)
        return cast(DeviceRows, self.problem.rows).reduce_on_device(
            partial(self._run_on_block, jobs=jobs),
            merge_results,
            "fold losses" if is_attacked else "clean errors",
            max(map(_count_entries_per_row, solutions)),
        )
