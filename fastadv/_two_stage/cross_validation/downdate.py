"""Exact leave-one-out and leave-one-group-out cross-validation, as downdates of the full-data fit.

Removing the test rows G changes each stage by a matrix of rank |G|. Let X̃ and ỹ be the centered labeled rows,
each multiplied by the square root of its weight w, W their total weight, and A = X̃ᵀX̃ + aI for the ridge
penalty a. Woodbury's formula gives the held-out residuals e, the fold's ridge fit b⁻ and its covariance Σ⁻:

    stage 1:    e = (I − H)⁻¹(ỹ − X̃b) on G,    H = √w√wᵀ/W + X̃A⁻¹X̃ᵀ,    b⁻ = b − A⁻¹X̃ᵀe,
    Σ:          Σ⁻ = scale·(Σ − ZᵀΩZ),         Ω⁻¹ = TI − √w√wᵀ,         scale = T/(T − Σw).

Z is G minus the mean of all rows, T is their total weight, and the terms in √w come from the intercept. A is
diagonal in the labeled eigenbasis at every penalty, so stage 1 of a fold takes O(d) operations. Stage 2 is
then solved again from (b⁻, Σ⁻), starting at the full fit's shrinkage α. In Σ's eigenbasis each trial of α
takes O(d) too, and the residuals are e plus a correction from a system of order |G|: see l2_folds.pxi. Other
threats replace Σ by a Schur complement (solvers/subspace.py), and ℓ∞ threats pivot (lasso_folds.pxi).

A group with more rows than features is first QR-compressed, and it is refitted if that is cheaper
(groups.py). The back end flags the few folds whose sums lose precision, and those are refitted too.
"""

import copy
import math
import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fastadv._backend.blas import limit_blas_threads
from fastadv._backend.parallel import ParallelExecutor, raise_if_cancelled
from fastadv._backend.protocol import FoldRoute
from fastadv._data.rows import RowBlock, compute_block_size
from fastadv._model_selection.loss_accumulator import LossAccumulator
from fastadv._model_selection.splits import Splits
from fastadv._two_stage.cross_validation.batches import (
    BatchLoader,
    EigenbasisProjector,
    FoldBatch,
    make_batch_loaders,
    make_leave_one_out_batch,
    make_subsample_loaders,
)
from fastadv._two_stage.cross_validation.groups import GroupPartition, RefitFolds
from fastadv._two_stage.cross_validation.refit import RefitEvaluator
from fastadv._two_stage.cross_validation.scoring import RowResults, reduce_with_row_results
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._two_stage.problem import Problem
from fastadv._two_stage.projection import MAX_INFLUENCE_ENTRIES
from fastadv._two_stage.solvers.base import Stage2Solution, Stage2Solver, make_ridge_tables
from fastadv._two_stage.solvers.covariance import Covariance
from fastadv._types import Array, Indices

# Projected rows are cached between passes if they have at most this many entries (64 MB), or no more than the
# eigendecomposition needed, which is the second constant times rank².
_MAX_CACHED_ENTRIES = 1 << 23
_DECOMPOSITION_MEMORY_FACTOR = 6
# From this rank on, projecting the rows again costs as much as dozens of candidates with ε = 0.
_MIN_EXPENSIVE_RANK = 64
# n_candidates × n_rows × rank for one call of a kernel, which then takes a few milliseconds.
_WORK_PER_TASK = 1 << 22
# The fixed cost of a fold, as an equivalent increase in rank.
_FOLD_OVERHEAD = 16
# A candidate with ε = 0 is this many times cheaper than an attacked one.
_RIDGE_SPEEDUP = 4
# The kernels warm-start each candidate from the previous one, which gains little in smaller batches.
_MIN_BATCH_CANDIDATES = 8
# On the routes by matrix products, a job has about this many pairs of a candidate and a row. Its temporaries
# then stay in the last-level cache, and outweigh Python's overhead.
_MAX_RIDGE_PAIRS = 1 << 19
_MAX_SERIES_PAIRS = 1 << 17
# A search makes at least this many passes, which share the cost of cached node sums.
_MIN_PASSES_PER_SEARCH = 2
# Node sums are cached between passes if they have at most this many entries (512 MB).
_MAX_NODE_SUM_ENTRIES = 1 << 26
# One pass over the rows takes candidates until their tables have this many entries (256 MB).
_MAX_PASS_ENTRIES = 1 << 25
# A scan of about a dozen decades of the penalty, on this fraction of the folds, costs less than one penalty
# on all of them.
_SUBSAMPLE_FRACTION = 1 / 16
# With fewer rows the scan too often selects the wrong decade. More than the maximum add nothing.
_MIN_SUBSAMPLE_ROWS = 400
_MAX_SUBSAMPLE_ROWS = 4000
# The rows of a group are correlated, so the subsample also has the size of this many of the largest group.
_MIN_SUBSAMPLE_GROUPS = 25

# For each job's index: its losses on some folds, and those of the folds that need a refit.
type JobResults = dict[int, tuple[LossAccumulator, RefitFolds]]


@dataclass(frozen=True)
class Job:
    """A batch of solved candidates, to be evaluated on every fold."""

    index: int
    solution: Stage2Solution
    row_results: RowResults | None
    may_skip: bool  # whether a candidate that needs a refit may get a NaN loss instead
    is_approximate: bool


def merge_results(first: JobResults, second: JobResults) -> JobResults:
    merged = first | second
    for index in first.keys() & second.keys():
        first_losses, first_folds = first[index]
        second_losses, second_folds = second[index]
        merged[index] = first_losses.merge(second_losses), first_folds + second_folds
    return merged


def _batch_by_target(targets: Indices, max_candidates: int) -> list[Indices]:
    """Split the candidates' indices into jobs in which each target has the same number of candidates."""
    order = np.argsort(targets, kind="stable")
    counts = np.bincount(targets)[targets[order]]
    jobs: list[Indices] = []
    for count in np.unique(counts).tolist():
        table = order[counts == count].reshape(-1, count)
        n_targets = max(1, max_candidates // count)
        for start in range(0, len(table), n_targets):
            block = table[start : start + n_targets].ravel()
            jobs.extend(np.array_split(block, math.ceil(len(block) / max_candidates)))
    return jobs


def _write_row_results(row_results: RowResults, batch: FoldBatch, values: Array) -> None:
    """Store ``values`` for the labeled rows of ``batch``, converting the back end's √w·r to r."""
    labeled = np.flatnonzero(batch.sqrt_weight)
    values = values[:, :, labeled]
    values[0] /= batch.sqrt_weight.ravel()[labeled]
    row_results.write(batch.row_ids.ravel()[labeled], values)


def _run_job(batch: FoldBatch, job: Job) -> JobResults:
    """Evaluate ``job`` on ``batch``. Mark the flagged folds for a refit and repeat, until none is flagged."""
    n_candidates = len(job.solution.candidates)
    while batch.row_ids.size:
        raise_if_cancelled()
        values = None if job.row_results is None else np.empty((3, n_candidates, batch.row_ids.size))
        # The approximation covers neither compressed rows nor a box for each row.
        if job.is_approximate and batch.compressed is None and batch.boxes is None:
            sums, needs_refit = job.solution.evaluate_folds_approximately(batch.rows, batch.covariance_rows)
        else:
            sums, needs_refit = batch.evaluate_folds(job.solution, values)
        if job.may_skip or not needs_refit.any():
            if job.row_results is not None and values is not None:
                _write_row_results(job.row_results, batch, values)
            losses = LossAccumulator.from_kernel_sums(sums, batch.rows.fold_weights)
            return {job.index: (losses, batch.refit_folds)}
        batch = batch.mark_for_refit(needs_refit)
    return {job.index: (LossAccumulator.create_empty(n_candidates), batch.refit_folds)}


def run_jobs(load_batch: BatchLoader, covariance: Covariance | None, jobs: list[Job]) -> JobResults:
    """Evaluate ``jobs`` on one batch, after projecting it to the eigenbasis of ``covariance`` if given."""
    results: JobResults = {}
    batch = load_batch()
    if batch is None:
        return results
    if covariance:
        batch = batch.project_to_covariance_basis(covariance)
    for job in jobs:
        for sub_batch in batch.split(job.solution.max_batch_rows):
            results = merge_results(results, _run_job(sub_batch, job))
    return results


def _run_jobs_on_block(
    block: RowBlock,
    row_results: list[RowResults | None],
    projector: EigenbasisProjector,
    covariance: Covariance | None,
    jobs: list[Job],
) -> JobResults:
    jobs = [replace(job, row_results=results) for job, results in zip(jobs, row_results, strict=True)]
    return run_jobs(partial(make_leave_one_out_batch, projector, block), covariance, jobs)


class DowndateEvaluator:
    """A ``CVEvaluator`` with one fold for each labeled row, or for each of the ``groups``."""

    def __init__(self, problem: Problem, solver: Stage2Solver, groups: GroupPartition | None = None) -> None:
        decomposition = problem.decomposition
        self.problem = problem
        self.solver = solver
        self.groups = groups
        self.max_fold_size = groups.max_fold_size if groups else 1
        self.projector = EigenbasisProjector(decomposition)
        self.refit_cache: dict[RefitFolds, RefitEvaluator] = {}
        self.is_approximate = False
        self.n_rows = decomposition.n_labeled
        n_features, self.rank = decomposition.labeled_spectrum.vectors.shape
        if solver.preferred_batch_rows is None:
            self.batch_size = compute_block_size(self.n_rows, n_features + problem.rows.n_targets)
        else:
            self.batch_size = min(solver.preferred_batch_rows, decomposition.n_rows)
        self.loaders = make_batch_loaders(self.projector, problem, groups, self.batch_size)
        self._cache_batches()
        has_expensive_projection = not self.cached_batches and self.rank >= _MIN_EXPENSIVE_RANK
        self.has_expensive_passes = not self.loaders or has_expensive_projection

    def _cache_batches(self) -> None:
        """Project the rows once for all passes, if they fit in the cache."""
        rows = self.problem.rows
        n_entries = self.n_rows * (self.rank + rows.n_targets)
        max_entries = max(_MAX_CACHED_ENTRIES, _DECOMPOSITION_MEMORY_FACTOR * self.rank**2)
        self.cached_batches: list[FoldBatch] = []
        self.has_covariance_rows = False
        self.has_node_sums = False
        if self.problem.labeled_svd or n_entries <= max_entries:
            batches = rows.workers.map(operator.call, self.loaders, "rotation")
            self.cached_batches = list(filter(None, batches))

    def approximate(self) -> DowndateEvaluator:
        """Return an evaluator that uses the solver's approximate losses, or else a subsample of the folds."""
        evaluator = copy.copy(self)
        evaluator.is_approximate = True
        if self.solver.has_approximate_losses:
            return evaluator
        n_rows = int(np.clip(_SUBSAMPLE_FRACTION * self.n_rows, _MIN_SUBSAMPLE_ROWS, _MAX_SUBSAMPLE_ROWS))
        n_rows = max(n_rows, _MIN_SUBSAMPLE_GROUPS * self.max_fold_size)
        if 2 * n_rows > self.n_rows:
            return self
        evaluator.n_rows = n_rows
        evaluator.batch_size = min(self.batch_size, n_rows * 2)
        evaluator.loaders = make_subsample_loaders(
            self.projector, self.problem, self.groups, evaluator.batch_size, n_rows / self.n_rows
        )
        evaluator._cache_batches()
        # Many of the subsampled rows may be in groups that are refitted.
        if 2 * sum(batch.row_ids.size for batch in evaluator.cached_batches) < n_rows:
            return self
        return evaluator

    def _compute_job_limits(self, candidates: CandidateBatch) -> tuple[int, int]:
        """Return a job's maximum numbers of candidates, and of penalties that need their own influences."""
        max_candidates = _WORK_PER_TASK // (self.batch_size * (self.rank + _FOLD_OVERHEAD))
        if not candidates.epsilons.any():
            max_candidates *= _RIDGE_SPEEDUP
        max_penalties = MAX_INFLUENCE_ENTRIES // (self.batch_size * len(self.solver.covariance.eigenvalues))
        return max(max_candidates, _MIN_BATCH_CANDIDATES), max(max_penalties, 1)

    def _choose_route(self, candidates: CandidateBatch) -> FoldRoute:
        """Choose the route of ``candidates``, whose radii are all zero or all positive."""
        is_attacked = bool(candidates.epsilons[0])
        if is_attacked and not self.solver.supports_interpolation:
            return FoldRoute.KERNELS
        tables = make_ridge_tables(self.problem.decomposition, candidates)
        node_sum_fraction = 1 / _MIN_PASSES_PER_SEARCH if self.cached_batches else 1
        if self.has_node_sums:
            node_sum_fraction = 0
        backend = self.problem.rows.backend
        return backend.choose_fold_route(
            tables, self.n_rows, self.max_fold_size, is_attacked, node_sum_fraction
        )

    def _plan_jobs(self, candidates: CandidateBatch) -> Iterator[tuple[Indices, FoldRoute]]:
        """Yield the indices of each job's candidates, and their route."""
        kernel_limits = self._compute_job_limits(candidates)
        for is_attacked in (False, True):
            indices = np.flatnonzero((candidates.epsilons > 0) == is_attacked)
            if not indices.size:
                continue
            subset = candidates[indices]
            route = self._choose_route(subset)
            max_pairs = _MAX_SERIES_PAIRS if is_attacked else _MAX_RIDGE_PAIRS
            max_candidates = max(max_pairs // self.batch_size, _MIN_BATCH_CANDIDATES)
            match route:
                case FoldRoute.KERNELS:
                    jobs = self.solver.batch_candidates(subset, *kernel_limits)
                case FoldRoute.PRODUCTS:
                    jobs = self.solver.batch_candidates(subset, max_candidates)
                case FoldRoute.INTERPOLATION:
                    jobs = _batch_by_target(subset.targets, max_candidates)
            yield from ((indices[job], route) for job in jobs)

    def _plan_passes(self, candidates: CandidateBatch) -> Iterator[list[tuple[Indices, FoldRoute]]]:
        """Yield the jobs of each pass over the rows."""
        plans: list[tuple[Indices, FoldRoute]] = []
        n_entries = 0
        for indices, route in self._plan_jobs(candidates):
            if n_entries > _MAX_PASS_ENTRIES:
                yield plans
                plans = []
                n_entries = 0
            plans.append((indices, route))
            if candidates.epsilons[indices[0]]:
                n_entries += self.solver.count_table_entries(len(indices))
            elif route is not FoldRoute.INTERPOLATION:
                n_entries += len(indices) * self.rank
        yield plans

    def _cache_node_sums(self, workers: ParallelExecutor) -> None:
        """Compute the node sums once for all passes, if they fit in the cache."""
        decomposition = self.problem.decomposition
        n_entries = self.n_rows * len(decomposition.cross_products) * len(decomposition.interpolation.nodes)
        if self.cached_batches and not self.has_node_sums and n_entries <= _MAX_NODE_SUM_ENTRIES:
            add_node_sums = partial(FoldBatch.add_node_sums, decomposition=decomposition)
            self.cached_batches = list(workers.map(add_node_sums, self.cached_batches, "node sums"))
            self.has_node_sums = True

    def _run_pass(self, jobs: list[Job], is_attacked: bool, workers: ParallelExecutor) -> JobResults:
        covariance = self.solver.covariance if is_attacked else None
        label = "fold losses" if is_attacked else "clean errors"
        if not self.loaders:
            row_results = [job.row_results for job in jobs]
            sent_jobs = [replace(job, row_results=None) for job in jobs]
            function = partial(
                _run_jobs_on_block, projector=self.projector, covariance=covariance, jobs=sent_jobs
            )
            return reduce_with_row_results(
                self.problem.rows.reduce, function, merge_results, label, row_results
            )
        if not self.cached_batches:
            tasks = [partial(run_jobs, loader, covariance, jobs) for loader in self.loaders]
            return workers.reduce(operator.call, merge_results, tasks, label)
        if covariance and not self.has_covariance_rows:
            project = partial(FoldBatch.project_to_covariance_basis, covariance=covariance)
            self.cached_batches = list(workers.map(project, self.cached_batches, "covariance"))
            self.has_covariance_rows = True
        batches = self.cached_batches
        loaders = [partial(batches.__getitem__, index) for index in range(len(batches))]
        tasks = [partial(run_jobs, loader, None, [job]) for loader in loaders for job in jobs]
        return workers.reduce(operator.call, merge_results, tasks, label)

    def _choose_workers(self, candidates: CandidateBatch, solves_matrices: bool) -> ParallelExecutor:
        """Run a pass of under a millisecond serially, since it would end before a worker thread started."""
        workers = self.problem.rows.workers
        work_per_candidate = self.n_rows * (self.rank + _FOLD_OVERHEAD)
        if solves_matrices:
            work_per_candidate += self.solver.estimate_work_per_penalty()
        if len(candidates) * work_per_candidate < _WORK_PER_TASK // 4:
            return workers.as_serial()
        return workers

    def _limit_blas(self) -> AbstractContextManager[None]:
        """Use one BLAS thread for large folds, which alternate between SciPy's and NumPy's thread pools."""
        has_large_folds = self.max_fold_size > self.problem.rows.backend.max_tile_fold_size
        return limit_blas_threads(1) if has_large_folds else nullcontext()

    def evaluate(
        self, candidates: CandidateBatch, row_results: RowResults | None = None, may_skip: bool = False
    ) -> LossAccumulator:
        is_attacked = bool(candidates.epsilons.any())
        solves_matrices = is_attacked and self.solver.depends_on_penalty
        workers = self._choose_workers(candidates, solves_matrices)
        solver_workers = workers if solves_matrices else ParallelExecutor()
        refit_groups = self.groups.refit_folds if self.groups else ()
        accumulator = LossAccumulator.create_empty(len(candidates))
        pending_refits: dict[RefitFolds, list[Indices]] = {}
        if is_attacked:
            self.solver.prepare(workers)
        for plans in self._plan_passes(candidates):
            job_indices = [indices for indices, _ in plans]
            routes = [route for _, route in plans]
            if FoldRoute.INTERPOLATION in routes:
                self._cache_node_sums(workers)
                solver_workers = workers if is_attacked else solver_workers
            job_candidates = [candidates[indices] for indices in job_indices]
            solutions = solver_workers.map(self.solver.solve, job_candidates, "full fits")
            jobs = []
            for index, solution in enumerate(solutions):
                solution.route = routes[index]
                job_results = row_results and row_results[job_indices[index]]
                jobs.append(Job(index, solution, job_results, may_skip, self.is_approximate))
            with self._limit_blas():
                results = self._run_pass(jobs, is_attacked, workers)
            for index, (losses, flagged_folds) in results.items():
                accumulator.add_at(job_indices[index], losses)
                refit_folds = tuple(sorted(flagged_folds)) + refit_groups
                if refit_folds and self._needs_refits(losses, flagged_folds):
                    pending_refits.setdefault(refit_folds, []).append(job_indices[index])
        for refit_folds, job_indices in pending_refits.items():
            indices = np.concatenate(job_indices)
            evaluator = self._get_refit_evaluator(refit_folds)
            losses = evaluator.evaluate(candidates[indices], row_results and row_results[indices])
            accumulator.add_at(indices, losses)
        return accumulator

    def _needs_refits(self, losses: LossAccumulator, flagged_folds: RefitFolds) -> bool:
        """Return whether to refit. An approximate evaluator omits the refits if enough folds remain."""
        if not self.is_approximate:
            return True
        return not losses.weight_sum.all() or 2 * sum(map(len, flagged_folds)) > self.n_rows

    def _get_refit_evaluator(self, refit_folds: RefitFolds) -> RefitEvaluator:
        """Return an evaluator of ``refit_folds``. The last is cached, since passes often flag the same."""
        if refit_folds not in self.refit_cache:
            splits = Splits(list(map(np.array, refit_folds)), [None] * len(refit_folds))
            group_indices = self.groups.group_indices if self.groups else None
            self.refit_cache = {refit_folds: RefitEvaluator(self.problem, splits, True, group_indices)}
        return self.refit_cache[refit_folds]
