"""Held-out losses of two-stage models that are refitted from the statistics of each training fold.

This is the driver for k folds, for arbitrary splitters, and for the folds that a downdate cannot evaluate
accurately. Each training fold is decomposed once, and the decomposition serves every candidate.

If the test sets are disjoint and each fold trains on all other rows, the splits form a partition. The
statistics of each test set are then computed once, and merged into those of the training folds. They are
never subtracted from the total, which would cancel.

``RefitEvaluator`` reads the folds from one of two sources. ``_IndexedFolds`` has lists of row indices.
``_ChunkedFolds`` has a rule by which each chunk of a distributed table assigns its own rows to folds.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate
from typing import cast

import numpy as np

from fastadv._backend.parallel import ParallelExecutor, get_workspace, raise_if_cancelled
from fastadv._config import FitConfig
from fastadv._data.device import DeviceBlock, can_take_rows, is_on_device
from fastadv._data.rows import (
    DistributedRows,
    InMemoryRows,
    RowBlock,
    RowSource,
    TransformedRows,
    gather_rows,
)
from fastadv._linalg.centering import CompensatedMean, center_rows
from fastadv._linalg.gram import IllConditionedError
from fastadv._linalg.limits import check_memory
from fastadv._linalg.statistics import ScatterFormat, SufficientStatistics
from fastadv._model_selection.loss_accumulator import LossAccumulator, make_cluster_weights
from fastadv._model_selection.splits import (
    NO_FOLD,
    FoldAssignment,
    PreprocessFold,
    Splits,
    group_indices_by_label,
    make_empty_training_error,
)
from fastadv._two_stage.cross_validation.scoring import (
    RowResults,
    accumulate_device_losses,
    compute_box_errors,
    reduce_with_row_results,
    sum_box_losses,
)
from fastadv._two_stage.decomposition import CandidateBatch, GramDecomposition, decompose_statistics
from fastadv._two_stage.models import compute_mean_offsets
from fastadv._two_stage.problem import Problem, make_stage2_solver
from fastadv._two_stage.solvers.base import Stage2Solver
from fastadv._types import Indices, Mask, Matrix, Vector

# Up to this many folds run serially, each on all threads. More folds run in parallel, each on one thread.
_MAX_SERIAL_FOLDS = 16
# The folds' decompositions are cached between passes if they have at most this many entries: 512 MB.
_MAX_CACHE_ENTRIES = 1 << 26
# A table of candidates by rows, or by directions, has about this many entries, to stay in a core's cache.
_BATCH_ENTRIES = 1 << 16
# A block of rows is read once for at least this many candidates.
_MIN_BATCH_CANDIDATES = 64
# The maximum number of entries that the candidates of one pass may need: 128 MB.
_MAX_PASS_ENTRIES = 1 << 24
# The d × d matrices of one distributed fold: test moments, training moments and eigenvectors, each for the
# labeled rows and for all rows.
_MATRICES_PER_FOLD = 6


@dataclass(frozen=True)
class _PartialLosses:
    """The contribution of some test rows to each candidate's loss.

    ``by_row`` treats each row as a cluster. If the rows have ``groups``, ``by_cluster`` also has an item for
    each block: its cluster indices, and an array (n_candidates + 1, n_clusters) of the clusters' weighted
    loss sums, whose last row holds their weights.
    """

    by_row: LossAccumulator
    by_cluster: list[tuple[Indices, Matrix]]

    @classmethod
    def create_empty(cls, n_candidates: int) -> _PartialLosses:
        return cls(LossAccumulator.create_empty(n_candidates), [])

    def merge(self, other: _PartialLosses) -> _PartialLosses:
        return _PartialLosses(self.by_row.merge(other.by_row), self.by_cluster + other.by_cluster)

    def sum_duplicates(self) -> _PartialLosses:
        """Return the same losses with a single entry for each cluster."""
        if len(self.by_cluster) < 2:
            return self
        all_clusters = np.unique(np.concatenate([clusters for clusters, _ in self.by_cluster]))
        all_sums = np.zeros((len(self.by_row.loss_sum) + 1, len(all_clusters)), order="F")
        for clusters, sums in self.by_cluster:
            all_sums[:, np.searchsorted(all_clusters, clusters)] += sums
        return _PartialLosses(self.by_row, [(all_clusters, all_sums)])


def _sum_partial_losses(
    partial_losses: Iterable[_PartialLosses], n_candidates: int, n_clusters: int
) -> LossAccumulator:
    """Merge ``partial_losses`` over ``n_clusters`` clusters. If that is 0, each row is a cluster."""
    by_row = LossAccumulator.create_empty(n_candidates)
    cluster_sums = np.zeros((n_candidates + 1, n_clusters))
    for losses in partial_losses:
        by_row = by_row.merge(losses.by_row)
        for clusters, sums in losses.by_cluster:
            cluster_sums[:, clusters] += sums
    if not n_clusters:
        return by_row
    return LossAccumulator.from_clusters(cluster_sums[:-1], by_row.clean_loss_sum, cluster_sums[-1])


def _accumulate_rows(residuals: Matrix, max_shifts: Matrix, block: RowBlock) -> LossAccumulator:
    """Accumulate the losses of ``residuals`` (n_candidates, n_rows), with each row as a cluster.

    ``residuals`` is overwritten. ``max_shifts`` is what the attack adds to an absolute error. It has one
    column, or a column for each row if ``block`` has boxes.
    """
    weights = block.get_weights()
    sqrt_weight = np.sqrt(weights)[None]
    if block.boxes is not None:
        kernel_sums, overflows = sum_box_losses(block.backend, residuals, max_shifts, sqrt_weight)
    else:
        if block.weight is not None:
            residuals *= sqrt_weight
            residuals[:, weights == 0] = 0
        kernel_sums, overflows = block.backend.sum_test_losses(residuals, max_shifts, sqrt_weight)
    if overflows.any():
        kernel_sums[:] = np.inf
    return LossAccumulator.from_kernel_sums(kernel_sums, weights)


@dataclass(frozen=True)
class FoldModels:
    """The candidates' models on one training set. Each array has a first axis of candidates."""

    mean: CompensatedMean  # of [X, y] over the labeled training rows
    targets: Indices
    coefs: Matrix  # in X's units
    mean_offsets: Vector  # the prediction at the mean of X, minus the mean of y
    dual_norms: Vector  # the largest change of a prediction at epsilon=1
    epsilons: Vector
    shrinkages: Vector

    @classmethod
    def solve(cls, solver: Stage2Solver, candidates: CandidateBatch) -> FoldModels:
        decomposition = solver.decomposition
        scaled_coefs, dual_norms, shrinkages = solver.solve_all(candidates)
        return cls(
            mean=decomposition.mean,
            targets=candidates.targets,
            coefs=decomposition.config.unscale(scaled_coefs),
            mean_offsets=compute_mean_offsets(decomposition, candidates, scaled_coefs),
            dual_norms=dual_norms,
            epsilons=candidates.epsilons,
            shrinkages=shrinkages,
        )

    def score(self, test_rows: InMemoryRows, row_results: RowResults | None) -> _PartialLosses:
        """Compute the losses on the labeled ``test_rows``, and write each row's to ``row_results``."""
        if is_on_device(test_rows) and row_results is None and test_rows.groups is None:
            score = self._score_device_block
            return test_rows.reduce_on_device(score, _PartialLosses.merge, "held-out rows", len(self.coefs))
        score_block = partial(self._score_block, row_results=row_results)
        return test_rows.reduce(score_block, _PartialLosses.merge, "held-out rows")

    def _score_device_block(self, block: DeviceBlock) -> _PartialLosses:
        device = block.device
        block = block.select_labeled()
        features, labels = block.center(self.mean.origin, self.mean.offset)
        residuals = device.xp.take(labels.T, device.upload(self.targets), axis=0)
        residuals -= device.upload(self.coefs) @ features.T + device.upload(self.mean_offsets[:, None])
        max_shifts = device.upload((self.epsilons * self.dual_norms)[:, None])
        return _PartialLosses(
            accumulate_device_losses(residuals, max_shifts, block.get_weights(), device), []
        )

    def _score_block(self, block: RowBlock, row_results: RowResults | None) -> _PartialLosses:
        block = block.select(block.has_label())
        if not len(block):
            return _PartialLosses.create_empty(len(self.coefs))
        features, labels = _center_test_rows(block, self.mean)

        def compute_residuals(batch: Indices) -> Matrix:
            predictions = block.backend.project_rows(self.coefs[batch], features, "residuals")
            predictions += self.mean_offsets[batch, None]
            # A single target's labels broadcast, which avoids a copy for each candidate.
            batch_labels = labels if len(labels) == 1 else labels[self.targets[batch]]
            return np.subtract(batch_labels, predictions, out=predictions)

        return _accumulate_block(
            block, compute_residuals, self.epsilons, self.dual_norms, self.shrinkages, row_results, self.coefs
        )


def _center_test_rows(block: RowBlock, mean: CompensatedMean) -> tuple[Matrix, Matrix]:
    """Subtract ``mean``. Return the features (n_rows, n_features) and the labels (n_targets, n_rows)."""
    centered = center_rows([block.X, block.y], mean, use_workspace=True, backend=block.backend)
    n_features = block.X.shape[1]
    return centered[:, :n_features], centered[:, n_features:].T.copy()


def _accumulate_block(
    block: RowBlock,
    compute_residuals: Callable[[Indices], Matrix],
    epsilons: Vector,
    dual_norms: Vector,
    shrinkages: Vector,
    row_results: RowResults | None,
    coefs: Matrix | None = None,
) -> _PartialLosses:
    """Sum each candidate's losses on ``block``. ``compute_residuals`` takes a batch of candidate indices.

    If ``block`` has boxes, ``coefs`` (n_candidates, n_features) is required, in X's units.
    """
    n_candidates = len(epsilons)
    accumulators = []
    by_cluster = []
    if block.groups is not None:
        clusters, cluster_weights = make_cluster_weights(block.groups, block.get_weights())
        cluster_sums = np.empty((n_candidates + 1, len(clusters)))
        cluster_sums[-1] = cluster_weights.sum(axis=0)
        by_cluster.append((clusters, cluster_sums))
    batch_size = max(_MIN_BATCH_CANDIDATES, _BATCH_ENTRIES // len(block))
    for start in range(0, n_candidates, batch_size):
        raise_if_cancelled()
        batch = np.arange(start, min(start + batch_size, n_candidates))
        residuals = compute_residuals(batch)
        unit_shifts = dual_norms[batch, None]
        if block.boxes is not None:
            assert coefs is not None
            offset_shifts, width_shifts = block.boxes.compute_shifts(coefs[batch])
            residuals, unit_shifts = compute_box_errors(
                residuals, offset_shifts.T, width_shifts.T, epsilons[batch]
            )
        max_shifts = epsilons[batch, None] * unit_shifts
        if row_results is not None:
            values = np.broadcast_arrays(residuals, unit_shifts, shrinkages[batch, None])
            row_results[batch].write(block.row_ids, np.stack(values))
        if block.groups is not None:
            losses = np.abs(residuals, out=get_workspace("losses", len(batch), len(block)))
            losses += max_shifts
            cluster_sums[batch] = np.square(losses, out=losses) @ cluster_weights
        accumulators.append(_accumulate_rows(residuals, max_shifts, block))
    return _PartialLosses(LossAccumulator.concatenate(accumulators), by_cluster)


def _solve_fold(decomposition: GramDecomposition, candidates: CandidateBatch) -> FoldModels:
    return FoldModels.solve(make_stage2_solver(decomposition), candidates)


def _score_projected_rows(
    decomposition: GramDecomposition,
    candidates: CandidateBatch,
    block: RowBlock,
    row_results: RowResults | None,
) -> _PartialLosses:
    """Score the labeled rows of ``block`` in the solver's basis, without forming any coefficients.

    Converting a candidate's coefficients to X's columns costs as much as projecting one test row.
    """
    solver = make_stage2_solver(decomposition)
    features, labels = _center_test_rows(block, decomposition.mean)
    # The prediction is (x̃ + mean_shift)·θ − mean_shift·b, as in ``compute_mean_offsets``.
    features = decomposition.config.unscale(features) + decomposition.mean_shift
    shift_coords = decomposition.mean_shift @ decomposition.labeled_spectrum.vectors
    projections = {id(None): features}  # by the identity of the basis
    residuals = labels[candidates.targets]
    dual_norms = np.empty(len(candidates))
    shrinkages = np.empty(len(candidates))
    for indices in solver.batch_candidates(candidates, max(1, _BATCH_ENTRIES // len(shift_coords))):
        raise_if_cancelled()
        solution = solver.solve(candidates[indices])
        coords, basis = solution.factor_coefs()
        if basis is not None and id(basis) not in projections:
            projections[id(basis)] = features @ basis
        offsets = solution.ridge_coefs @ shift_coords
        residuals[indices] -= coords @ projections[id(basis)].T - offsets[:, None]
        dual_norms[indices] = solution.norms
        shrinkages[indices] = solution.shrinkages
    return _accumulate_block(
        block, residuals.__getitem__, candidates.epsilons, dual_norms, shrinkages, row_results
    )


def _score_fold(
    decomposition: GramDecomposition,
    candidates: CandidateBatch,
    test_rows: InMemoryRows,
    row_results: RowResults | None,
) -> _PartialLosses:
    n_rows, n_features = test_rows.shape
    needs_coefs = test_rows.boxes is not None
    has_few_rows = n_rows < min(len(candidates), n_features)
    if has_few_rows and not is_on_device(test_rows) and test_rows.has_label().any() and not needs_coefs:
        block = test_rows.get_block(0, n_rows)
        return _score_projected_rows(decomposition, candidates, block.select(block.has_label()), row_results)
    return _solve_fold(decomposition, candidates).score(test_rows, row_results)


def _merge_all_but_one(
    statistics: list[SufficientStatistics], outside: SufficientStatistics
) -> Iterator[SufficientStatistics]:
    """For each item of ``statistics``, yield ``outside`` merged with all the others, in three merges."""
    merge = SufficientStatistics.merge
    suffixes = list(accumulate(reversed(statistics[1:]), merge, initial=SufficientStatistics()))
    for prefix in accumulate(statistics[:-1], merge, initial=outside):
        yield prefix.merge(suffixes.pop())


def _is_among(block: RowBlock, row_ids: Indices) -> Mask:
    return np.isin(block.row_ids, row_ids)


def _drop_rows(block: RowBlock, row_ids: Indices) -> RowBlock:
    return block.select(~_is_among(block, row_ids))


class _IndexedFolds:
    """Folds that are given as row indices. See ``RefitEvaluator`` for the arguments.

    In general each fold costs a pass over its training rows. A partition into G folds costs two passes in
    all. Its folds are processed in runs of √G consecutive folds, so that about √G sets of statistics are in
    memory at a time: one for each run, and one for each fold of the current run.
    """

    def __init__(
        self,
        problem: Problem,
        splits: Splits,
        is_partition: bool,
        cluster_indices: Indices | None,
        preprocess: PreprocessFold | None,
    ) -> None:
        decomposition = problem.decomposition
        n_folds = len(splits.tests)
        self.splits = splits
        self.preprocess = preprocess
        self.is_partition = is_partition and preprocess is None
        self.n_clusters = 0 if cluster_indices is None else int(cluster_indices.max()) + 1
        self.entries_per_candidate = self.n_clusters
        self.config = decomposition.config
        self.source = problem.rows
        self.prefers_gram = problem.labeled_svd is None and problem.reduction is None
        # A user's pipeline step may not be thread-safe.
        self.is_serial = n_folds <= _MAX_SERIAL_FOLDS or preprocess is not None
        if self.is_serial:
            self.workers = problem.rows.workers.as_serial()
            fold_workers = replace(problem.rows.workers, verbose=False)
            run_length = 1
        else:
            self.workers = problem.rows.workers
            fold_workers = ParallelExecutor()
            run_length = math.isqrt(n_folds)
        self.local_rows = replace(self._gather_local_rows(), workers=fold_workers, groups=cluster_indices)
        self.runs = [range(n_folds)[start : start + run_length] for start in range(0, n_folds, run_length)]
        all_rows_spectrum = decomposition.all_rows_spectrum
        self.null_basis = all_rows_spectrum.null_basis
        n_spectra = 1 if all_rows_spectrum is decomposition.labeled_spectrum else 2
        fold_entries = n_spectra * all_rows_spectrum.vectors.size + decomposition.cross_products.size
        self.uses_cache = n_folds * fold_entries <= _MAX_CACHE_ENTRIES
        self.cache: dict[range, list[tuple[GramDecomposition, InMemoryRows]]] = {}
        # For each scatter format and run, the statistics of the rows outside the run's test sets.
        self.outside_statistics: dict[ScatterFormat, dict[range, SufficientStatistics]] = {}

    def _gather_local_rows(self) -> InMemoryRows:
        """Return the table if it is in memory, and otherwise a copy of its few test rows."""
        if can_take_rows(self.source):
            return self.source
        row_ids = np.concatenate(self.splits.tests)
        test_block = gather_rows(self.source, lambda block: block.select(_is_among(block, row_ids)))
        return InMemoryRows.from_block(test_block)

    def _take_rows(self, row_ids: Indices) -> InMemoryRows:
        if can_take_rows(self.source):
            return self.local_rows.take(row_ids)
        return self.local_rows.take(np.searchsorted(cast(Indices, self.local_rows.row_ids), row_ids))

    def _exclude_rows(self, row_ids: Indices) -> RowSource:
        if can_take_rows(self.source):
            return self.local_rows.take(np.delete(np.arange(self.source.shape[0]), row_ids))
        return TransformedRows(self.source, partial(_drop_rows, row_ids=row_ids))

    def _get_training_rows(self, fold: int) -> RowSource:
        train = self.splits.trains[fold]
        if train is None:
            return self._exclude_rows(self.splits.tests[fold])
        return self._take_rows(train)

    def _get_test_rows(self, fold: int) -> InMemoryRows:
        return self._take_rows(self.splits.tests[fold])

    def _compute_outside_statistics(self, form: ScatterFormat) -> dict[range, SufficientStatistics]:
        tests = self.splits.tests

        def compute_run_statistics(run: range) -> SufficientStatistics:
            row_ids = np.concatenate(tests[run.start : run.stop])
            return self.config.compute_statistics(self._take_rows(np.sort(row_ids)), form)

        run_statistics = list(self.workers.map(compute_run_statistics, self.runs, "fold moments"))
        untested = self._exclude_rows(np.concatenate(tests))
        if can_take_rows(untested):
            untested = replace(untested, workers=self.source.workers)
        merged = _merge_all_but_one(run_statistics, self.config.compute_statistics(untested, form))
        return dict(zip(self.runs, merged, strict=True))

    def _iter_training_statistics(self, run: range, form: ScatterFormat) -> Iterable[SufficientStatistics]:
        if not self.is_partition:
            return (self.config.compute_statistics(self._get_training_rows(fold), form) for fold in run)
        outside = self.outside_statistics[form][run]
        if len(run) == 1:
            return [outside]
        test_statistics = [self.config.compute_statistics(self._get_test_rows(fold), form) for fold in run]
        return _merge_all_but_one(test_statistics, outside)

    def _decompose_preprocessed(
        self, fold: int, form: ScatterFormat, preprocess: PreprocessFold
    ) -> tuple[GramDecomposition, InMemoryRows]:
        test = self.splits.tests[fold]
        train = self.splits.get_train_indices(fold, self.local_rows.shape[0])
        rows, config = preprocess(self.local_rows, train, test)
        training_rows = rows.take(train)
        statistics = config.compute_statistics(training_rows, form)
        # A copy of the test rows lets the fold's whole table be freed.
        test_rows = InMemoryRows.from_block(rows.take(test).get_block(0, len(test)))
        return decompose_statistics(statistics, config, training_rows), test_rows

    def _decompose_run(
        self, run: range, form: ScatterFormat
    ) -> Iterator[tuple[GramDecomposition, InMemoryRows]]:
        """Yield the decomposed training rows and the test rows of each fold in ``run``."""
        if self.preprocess is not None:
            yield from (self._decompose_preprocessed(fold, form, self.preprocess) for fold in run)
            return
        # Refining small eigenvalues takes a pass over the rows, which is too slow for each of many folds.
        may_refine = self.is_serial or not self.is_partition
        for fold, statistics in zip(run, self._iter_training_statistics(run, form), strict=True):
            training_rows = self._get_training_rows(fold) if may_refine else None
            decomposition = decompose_statistics(
                statistics, self.config, training_rows, null_basis=self.null_basis
            )
            yield decomposition, self._get_test_rows(fold)

    def score(
        self, candidates: CandidateBatch, row_results: RowResults | None, form: ScatterFormat
    ) -> Iterable[_PartialLosses]:
        """Yield the losses of each run of folds."""
        if self.is_partition and form not in self.outside_statistics:
            self.outside_statistics = {form: self._compute_outside_statistics(form)}

        def score_run(run: range) -> _PartialLosses:
            if self.uses_cache and run not in self.cache:
                self.cache[run] = list(self._decompose_run(run, form))
            fold_losses = (
                _score_fold(decomposition, candidates, test_rows, row_results)
                for decomposition, test_rows in self.cache.get(run) or self._decompose_run(run, form)
            )
            return reduce(_PartialLosses.merge, fold_losses)

        return self.workers.map(score_run, self.runs, "folds")


def _split_chunk(
    chunk: RowBlock, assign_folds: Callable[[RowBlock], Indices]
) -> Iterator[tuple[int, InMemoryRows]]:
    """Yield each fold that has test rows in ``chunk``, with those rows."""
    if not len(chunk):
        return
    fold_indices = assign_folds(chunk)
    rows = InMemoryRows.from_block(chunk)
    for indices in group_indices_by_label(fold_indices):
        yield int(fold_indices[indices[0]]), rows.take(indices)


def _compute_chunk_statistics(
    chunk: RowBlock, assignment: FoldAssignment, config: FitConfig, form: ScatterFormat
) -> dict[int, SufficientStatistics]:
    folds = _split_chunk(chunk, assignment.assign_folds)
    return {fold: config.compute_statistics(rows, form) for fold, rows in folds}


def _merge_by_fold(
    first: dict[int, SufficientStatistics], second: dict[int, SufficientStatistics]
) -> dict[int, SufficientStatistics]:
    merged = first | second
    for fold in first.keys() & second.keys():
        merged[fold] = first[fold].merge(second[fold])
    return merged


def _score_chunk(
    chunk: RowBlock,
    row_results: list[RowResults | None],
    assignment: FoldAssignment,
    models: dict[int, FoldModels],
    n_candidates: int,
) -> _PartialLosses:
    folds = _split_chunk(chunk, assignment.assign_folds)
    losses = (models[fold].score(rows, row_results[0]) for fold, rows in folds if fold in models)
    return reduce(_PartialLosses.merge, losses, _PartialLosses.create_empty(n_candidates)).sum_duplicates()


def _merge_chunk_losses(first: _PartialLosses, second: _PartialLosses) -> _PartialLosses:
    return first.merge(second).sum_duplicates()


def _has_dependent_columns(decomposition: GramDecomposition) -> bool:
    """Return whether the rank of the labeled rows is below their number of non-constant columns."""
    vectors = decomposition.labeled_spectrum.vectors
    return vectors.shape[1] < int(np.count_nonzero(vectors.any(axis=1)))


class _ChunkedFolds:
    """A partition of a distributed table, whose rows stay on the workers.

    One pass computes the statistics of every fold, and each later pass scores a batch of candidates.
    """

    def __init__(self, problem: Problem, assignment: FoldAssignment) -> None:
        self.config = problem.decomposition.config
        self.rows = cast(DistributedRows, problem.rows)
        self.assignment = assignment
        self.n_clusters = assignment.n_groups
        n_folds = assignment.n_folds
        n_features = self.rows.shape[1]
        # A candidate has a loss for each group, and coefficients for each fold.
        self.entries_per_candidate = self.n_clusters + n_folds * n_features
        self.prefers_gram = problem.labeled_svd is None and not _has_dependent_columns(problem.decomposition)
        self.decompositions: dict[int, GramDecomposition] = {}
        check_memory(
            _MATRICES_PER_FOLD * n_folds * n_features**2, f"Fitting {n_folds:,} folds of a Dask input"
        )

    def _decompose(self, form: ScatterFormat) -> dict[int, GramDecomposition]:
        """Decompose the training rows of each fold that has a labeled test row of positive weight."""
        compute_statistics = partial(
            _compute_chunk_statistics, assignment=self.assignment, config=self.config, form=form
        )
        by_fold = self.rows.reduce_chunks(compute_statistics, _merge_by_fold, "fold moments")
        folds = [fold for fold in sorted(by_fold) if fold != NO_FOLD and by_fold[fold].labeled is not None]
        if len(folds) < 2:
            raise make_empty_training_error(folds[0])
        test_statistics = [by_fold.pop(fold) for fold in folds]
        untested = reduce(SufficientStatistics.merge, by_fold.values(), SufficientStatistics())
        training_statistics = list(_merge_all_but_one(test_statistics, untested))
        decompose = partial(decompose_statistics, config=self.config, rows=None)
        return dict(zip(folds, self.rows.workers.map(decompose, training_statistics, "spectra"), strict=True))

    def score(
        self, candidates: CandidateBatch, row_results: RowResults | None, form: ScatterFormat
    ) -> Iterable[_PartialLosses]:
        """Return the losses of all folds, from one pass."""
        self.decompositions = self.decompositions or self._decompose(form)
        solve = partial(_solve_fold, candidates=candidates)
        solutions = self.rows.workers.map(solve, list(self.decompositions.values()), "fold fits")
        models = dict(zip(self.decompositions, solutions, strict=True))
        score = partial(_score_chunk, assignment=self.assignment, models=models, n_candidates=len(candidates))
        reduce_chunks = self.rows.reduce_chunks
        return [
            reduce_with_row_results(reduce_chunks, score, _merge_chunk_losses, "fold losses", [row_results])
        ]


class RefitEvaluator:
    """The ``CVEvaluator`` that refits each fold of ``splits``, in memory or on Dask.

    A ``FoldAssignment`` always describes a partition, with the table's groups as clusters. The other
    arguments apply to ``Splits``:

    - ``is_partition`` states that the splits form a partition.
    - ``cluster_indices`` (n_rows,) gives each row's cluster, whose losses are summed over all folds before
      the standard error is computed. None means that each row is a cluster and is tested at most once.
    - ``preprocess`` gives each fold its own features and configuration.
    """

    def __init__(
        self,
        problem: Problem,
        splits: Splits | FoldAssignment,
        is_partition: bool = True,
        cluster_indices: Indices | None = None,
        preprocess: PreprocessFold | None = None,
    ) -> None:
        self.folds: _IndexedFolds | _ChunkedFolds
        if isinstance(splits, FoldAssignment):
            self.folds = _ChunkedFolds(problem, splits)
        else:
            self.folds = _IndexedFolds(problem, splits, is_partition, cluster_indices, preprocess)
        self.has_expensive_passes = isinstance(splits, FoldAssignment)
        self.form = ScatterFormat.GRAM if self.folds.prefers_gram else ScatterFormat.FACTOR

    def evaluate(
        self, candidates: CandidateBatch, row_results: RowResults | None = None, may_skip: bool = False
    ) -> LossAccumulator:
        """Accumulate the held-out losses of ``candidates``, none of which is ever skipped."""
        n_entries = len(candidates) * self.folds.entries_per_candidate
        n_passes = min(len(candidates), 1 + n_entries // _MAX_PASS_ENTRIES)
        accumulators = []
        try:
            for batch in np.array_split(np.arange(len(candidates)), n_passes):
                losses = self.folds.score(candidates[batch], row_results and row_results[batch], self.form)
                accumulators.append(_sum_partial_losses(losses, len(batch), self.folds.n_clusters))
        except IllConditionedError:
            # QR factors are accurate without a refinement pass for each fold.
            self.form = ScatterFormat.FACTOR
            return self.evaluate(candidates, row_results)
        return LossAccumulator.concatenate(accumulators)

    def approximate(self) -> RefitEvaluator:
        return self
