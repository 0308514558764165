"""Batches of folds for the downdate formulas: loading test rows, and projecting them to the eigenbasis.

The labeled eigenbasis diagonalizes the labeled rows' scatter matrix. A batch holds its test rows in that
basis, with the least-squares quantities that every penalty shares. A table of row ids has the shape
(fold_size, n_folds).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from fastadv._backend.protocol import Backend, LossSums, RidgeBatch, TestRowBatch
from fastadv._data.boxes import RowBoxes
from fastadv._data.device import DeviceBlock, gather_without_transfer
from fastadv._data.rows import InMemoryRows, RowBlock, has_random_access
from fastadv._data.tables import to_dense
from fastadv._linalg.centering import CompensatedMean, center_rows, multiply_centered
from fastadv._threat import RadiiThreat
from fastadv._two_stage.cross_validation.groups import (
    PADDING_ID,
    CompressedGroups,
    GroupPartition,
    RefitFolds,
    compress_groups_qr,
    compute_compressed_sizes,
)
from fastadv._two_stage.cross_validation.scoring import compute_box_errors, sum_box_losses
from fastadv._two_stage.decomposition import CandidateBatch, GramDecomposition
from fastadv._two_stage.problem import LabeledRowsSVD, Problem
from fastadv._two_stage.projection import (
    SAFE_ONE_MINUS_LEVERAGE,
    compute_residual_projection,
    compute_zero_tolerance,
    get_stacked_diagonal,
    project_to_covariance_basis,
    zero_unit_leverage_rows,
)
from fastadv._two_stage.solvers.base import LinfCapableSolution, Stage2Solution
from fastadv._two_stage.solvers.covariance import Covariance
from fastadv._types import Array, Indices, Mask, Matrix, Vector

# Reads and projects some folds. It returns None if its rows include no labeled one.
type BatchLoader = Callable[[], FoldBatch | None]

# A row is dominant if the eigenvalue that it alone contributes is this many times the median eigenvalue.
# Its rank-one downdate is then dominated by cancellation error.
_MIN_DOMINANT_EIGENVALUE_RATIO = 1e5
# Only a row whose 1 − leverage is below this can be dominant.
_MAX_DOMINANT_ONE_MINUS_LEVERAGE = 1e-4
# Below this rank the median eigenvalue is no reliable reference, and a refit is cheap.
_MIN_RANK_FOR_DOMINANCE_TEST = 16
# A row of the null-space basis, whose squared norm is 1 − leverage, has eight correct digits if its norm is
# this many times its error. The required norm is at least the second constant.
_MIN_NULL_NORM_TO_ERROR_RATIO = 1e8
_MIN_NULL_NORM = 1e-6
# If at least this fraction of the rows is labeled, they are read in ranges, since a list only takes memory.
_MIN_LABELED_FRACTION_FOR_RANGES = 0.9
# Its multiples are equidistributed modulo 1, whatever period the rows have.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class EigenbasisProjector:
    """Converts test rows to a ``RidgeBatch``. A row that no downdate can remove gets a ``min_pivot`` of ∞."""

    def __init__(self, decomposition: GramDecomposition) -> None:
        self.decomposition = decomposition
        self.ols_coefs = decomposition.cross_products / decomposition.labeled_spectrum.values

    @cached_property
    def for_centered_rows(self) -> EigenbasisProjector:
        """The projector for rows from which the mean has already been subtracted."""
        zeros = np.zeros_like(self.decomposition.mean.origin)
        return EigenbasisProjector(replace(self.decomposition, mean=CompensatedMean(zeros, zeros)))

    @cached_property
    def _table(self) -> Matrix:
        """Maps a centered row to its coordinates, a placeholder for √w, and its least-squares predictions."""
        vectors = self.decomposition.labeled_spectrum.vectors
        table = np.column_stack([vectors, np.zeros(len(vectors)), vectors @ self.ols_coefs.T])
        return self.decomposition.config.unscale(table.T)

    @cached_property
    def _ols_prediction_norms(self) -> Vector:
        return np.sqrt((self.decomposition.cross_products * self.ols_coefs).sum(axis=1))

    def _is_dominant(self, coords: Matrix) -> Mask:
        """Return whether each row has nearly all the weight, or alone contributes a very large eigenvalue."""
        eigenvalues = self.decomposition.labeled_spectrum.values
        squares = np.square(coords)
        is_heavy = squares[-1] > (1 - _MAX_DOMINANT_ONE_MINUS_LEVERAGE) * self.decomposition.labeled_weight
        median = eigenvalues[(len(eigenvalues) - 1) // 2]
        leverages = (1 / eigenvalues) @ squares[:-1]
        influences_sq = eigenvalues**-2 @ squares[:-1]  # leverages/influences_sq is the row's eigenvalue
        return is_heavy | (leverages > _MIN_DOMINANT_EIGENVALUE_RATIO * median * influences_sq)

    def _make_ridge_batch(
        self,
        batch: TestRowBatch,
        ols_residuals: Matrix,
        row_ids: Indices,
        has_unit_leverage: Mask,
        can_test_dominance: bool,
    ) -> RidgeBatch:
        """Mark the rows that need a refit. Unless ``can_test_dominance``, any high-leverage row does."""
        one_minus_leverage = get_stacked_diagonal(batch.residual_projection)
        indices = np.flatnonzero(one_minus_leverage < _MAX_DOMINANT_ONE_MINUS_LEVERAGE)
        if indices.size:
            zero_unit_leverage_rows(batch, has_unit_leverage)
            ols_residuals[:, has_unit_leverage.ravel()] = 0
            if can_test_dominance:
                indices = indices[self._is_dominant(batch.coords[:, indices])]
            batch.min_pivot.flat[indices] = np.inf
        if len(row_ids) > 1:
            max_weight = (1 - _MAX_DOMINANT_ONE_MINUS_LEVERAGE) * self.decomposition.labeled_weight
            batch.min_pivot[:, batch.fold_weights > max_weight] = np.inf
        return RidgeBatch(
            coords=batch.coords,
            sqrt_weight=batch.sqrt_weight,
            residual_projection=batch.residual_projection,
            min_pivot=batch.min_pivot,
            ols_residuals=ols_residuals,
            row_ids=row_ids,
            features=batch.coords[:0],
            backend=batch.backend,
        )

    def project_block(self, block: RowBlock, fold_size: int) -> RidgeBatch:
        """Project labeled rows of tall data, for which I − H is computed by subtraction."""
        decomposition = self.decomposition
        spectrum = decomposition.labeled_spectrum
        backend = block.backend
        n_features, rank = spectrum.vectors.shape
        projected = multiply_centered(self._table, block.X, decomposition.mean[:n_features], backend)
        coords, ols_residuals = np.split(projected, [rank + 1])
        coords[-1] = 1
        labels = center_rows([block.y], decomposition.mean[n_features:], backend=backend)
        np.subtract(labels.T, ols_residuals, out=ols_residuals)
        if block.weight is not None:
            projected *= np.sqrt(block.weight)
        mean_leverage = decomposition.config.has_intercept / decomposition.labeled_weight
        sqrt_weight = coords[-1].reshape(fold_size, -1)
        batch, has_unit_leverage = compute_residual_projection(
            coords, sqrt_weight, spectrum, mean_leverage, backend
        )
        if has_unit_leverage.any():  # least squares must then fit the row exactly
            tolerances = compute_zero_tolerance(np.max(spectrum.relative_errors)) * self._ols_prediction_norms
            errors = np.abs(ols_residuals[:, has_unit_leverage.ravel()])
            has_unit_leverage[has_unit_leverage] = (errors <= tolerances[:, None]).all(axis=0)
        row_ids = block.row_ids.reshape(fold_size, -1)
        can_test_dominance = rank >= _MIN_RANK_FOR_DOMINANCE_TEST
        return self._make_ridge_batch(batch, ols_residuals, row_ids, has_unit_leverage, can_test_dominance)

    def project_partly_labeled_block(
        self, block: RowBlock, fold_size: int, labeled_svd: LabeledRowsSVD | None
    ) -> RidgeBatch:
        """Project groups in which some rows have no label."""
        decomposition = self.decomposition
        weight = block.get_weights()
        if labeled_svd is None:
            label_weight = np.where(block.has_label(), weight, 0.0)
            rows = self.project_block(
                replace(block, y=np.nan_to_num(block.y), weight=label_weight), fold_size
            )
        else:
            rows = self.project_from_svd(labeled_svd, block.row_ids.reshape(fold_size, -1), block.backend)
        centered = center_rows([block.X], decomposition.mean[: block.X.shape[1]], backend=block.backend)
        features = decomposition.config.unscale(centered)
        return replace(rows, features=np.vstack([features.T, np.ones(len(block))]) * np.sqrt(weight))

    def project_from_svd(self, labeled_svd: LabeledRowsSVD, row_ids: Indices, backend: Backend) -> RidgeBatch:
        """Project wide or nearly square data, for which I − H is a Gram matrix of the null-space basis."""
        svd = labeled_svd.svd
        fold_size = len(row_ids)
        labeled_ids = labeled_svd.row_ids
        indices = np.minimum(np.searchsorted(labeled_ids, row_ids.ravel()), len(labeled_ids) - 1)
        is_unlabeled = labeled_ids[indices] != row_ids.ravel()
        coords = np.empty((len(svd.values) + 1, len(indices)))
        left_vectors: Matrix = svd.left[indices]
        singular_values: Vector = np.sqrt(svd.values)
        np.multiply(left_vectors.T, singular_values[:, None], out=coords[:-1])
        coords[-1] = labeled_svd.root_weight[indices]
        coords[:, is_unlabeled] = 0
        null_coords = svd.null[indices].T.copy()
        null_coords[:, is_unlabeled] = 0
        residual_projection = backend.compute_fold_grams(null_coords, np.ones(len(null_coords)), fold_size)
        one_minus_leverage = get_stacked_diagonal(residual_projection)
        one_minus_leverage[is_unlabeled.reshape(row_ids.shape)] = 1
        precise_norm = _MIN_NULL_NORM_TO_ERROR_RATIO * svd.null_error
        min_norm = np.clip(precise_norm, _MIN_NULL_NORM, SAFE_ONE_MINUS_LEVERAGE / 10)
        has_unit_leverage = one_minus_leverage <= compute_zero_tolerance(svd.null_error, floor=0) ** 2
        sqrt_weight = coords[-1].reshape(fold_size, -1)
        min_pivot = np.full(row_ids.shape, min_norm**2)
        batch = TestRowBatch(coords, sqrt_weight, residual_projection, min_pivot, backend=backend)
        # At a low rank, outliers can determine the median eigenvalue, unless the rows are independent.
        can_test_dominance = len(svd.values) >= _MIN_RANK_FOR_DOMINANCE_TEST or not len(null_coords)
        ols_residuals = labeled_svd.labels.T @ svd.null @ null_coords
        return self._make_ridge_batch(batch, ols_residuals, row_ids, has_unit_leverage, can_test_dominance)


def _count_folds_per_batch(fold_size: int, n_rows: int, backend: Backend) -> int:
    """Return how many folds have about ``n_rows`` test rows. For small folds that is whole tiles."""
    multiple = backend.folds_per_tile if fold_size <= backend.max_tile_fold_size else 1
    return multiple * max(1, n_rows // (fold_size * multiple))


@dataclass(frozen=True)
class FoldBatch:
    """Some folds to downdate, and those that were removed from the batch because they need a refit."""

    rows: RidgeBatch
    covariance_rows: TestRowBatch  # ``rows`` itself, until ``project_to_covariance_basis`` is called
    compressed: CompressedGroups | None = None  # set if ``rows`` are QR-compressed groups
    refit_folds: RefitFolds = ()
    boxes: RowBoxes | None = None  # of the original test rows, in the order of ``row_ids.ravel()``

    @classmethod
    def from_rows(
        cls, rows: RidgeBatch, boxes: RowBoxes | None, compressed: CompressedGroups | None = None
    ) -> FoldBatch:
        return cls(rows, rows, compressed, boxes=boxes).mark_for_refit(
            np.any(np.isinf(rows.min_pivot), axis=0)
        )

    @property
    def row_ids(self) -> Indices:
        """The ids of the original test rows, of shape (fold_size, n_folds)."""
        return self.rows.row_ids if self.compressed is None else self.compressed.row_ids.T

    @property
    def sqrt_weight(self) -> Matrix:
        """√w of the same rows. It is 0 for an unlabeled row."""
        return self.rows.sqrt_weight if self.compressed is None else self.compressed.sqrt_weight.T

    def _select_folds(self, folds: Mask | slice, refit_folds: RefitFolds) -> FoldBatch:
        rows = self.rows.select_folds(folds)
        is_projected = self.covariance_rows is not self.rows
        covariance_rows = self.covariance_rows.select_folds(folds) if is_projected else rows
        compressed = None if self.compressed is None else self.compressed[folds]
        boxes = self.boxes
        if boxes is not None:
            positions = np.arange(self.row_ids.size).reshape(self.row_ids.shape)
            boxes = boxes.take_rows(positions[:, folds].ravel())
        return FoldBatch(rows, covariance_rows, compressed, refit_folds, boxes)

    def mark_for_refit(self, needs_refit: Mask) -> FoldBatch:
        """Return a batch in which the folds of the mask ``needs_refit`` have moved to ``refit_folds``."""
        if not needs_refit.any():
            return self
        folds = tuple(tuple(np.sort(ids[ids != PADDING_ID]).tolist()) for ids in self.row_ids.T[needs_refit])
        return self._select_folds(~needs_refit, self.refit_folds + folds)

    def evaluate_folds(self, solution: Stage2Solution, row_results: Array | None) -> LossSums:
        """Do ``Stage2Solution.evaluate_folds`` for the original rows, even if they are compressed."""
        candidates = solution.candidates
        if self.boxes is not None and (candidates.epsilons.any() or row_results is not None):
            return self._evaluate_on_boxes(solution, self.boxes, row_results)
        return self._evaluate_original_rows(solution.evaluate_folds, candidates, row_results)

    def _evaluate_on_boxes(
        self, solution: Stage2Solution, boxes: RowBoxes, row_results: Array | None
    ) -> LossSums:
        """Score each test row on its own box, with the coefficients of its fold."""
        candidates = solution.candidates
        threat = cast(RadiiThreat, solution.decomposition.config.threat)
        fold_size, n_folds = self.row_ids.shape
        if row_results is None:
            row_results = np.empty((3, len(candidates), self.row_ids.size))
        sensitivities = np.zeros((len(candidates), n_folds, len(threat.movable)))
        evaluate = partial(cast(LinfCapableSolution, solution).evaluate_folds, sensitivities=sensitivities)
        center_sums, needs_refit = self._evaluate_original_rows(evaluate, candidates, row_results)

        # A column of radius 0 has no width in any row of positive weight.
        columns = np.searchsorted(boxes.columns, threat.movable)
        offsets, widths = (
            to_dense(table[:, columns]).reshape(fold_size, n_folds, -1) / threat.radii[threat.movable]
            for table in (boxes.center_offsets, boxes.half_widths)
        )
        sqrt_weight = np.ascontiguousarray(self.sqrt_weight)
        factors = sqrt_weight.ravel()
        with np.errstate(invalid="ignore", over="ignore"):  # from the folds that will be refitted
            offset_shifts = np.vecdot(sensitivities[:, None], offsets).reshape(len(candidates), -1)
            width_shifts = np.vecdot(np.abs(sensitivities)[:, None], widths).reshape(len(candidates), -1)
            center_residuals = row_results[0] / np.where(factors > 0, factors, 1)
            residuals, row_results[1] = compute_box_errors(
                center_residuals, offset_shifts, width_shifts, candidates.epsilons
            )
            row_results[0] = residuals * factors
            max_shifts = candidates.epsilons[:, None] * row_results[1]
            sums, is_nonfinite = sum_box_losses(self.rows.backend, residuals, max_shifts, sqrt_weight)
        sums[np.isnan(center_sums[:, 0])] = np.nan  # the mark of a candidate that needs refits
        return sums, needs_refit | is_nonfinite

    def _evaluate_original_rows(
        self,
        evaluate: Callable[[RidgeBatch, TestRowBatch, Array | None], LossSums],
        candidates: CandidateBatch,
        row_results: Array | None,
    ) -> LossSums:
        """Call a solution's ``evaluate``, and expand the results of compressed groups."""
        if self.compressed is None:
            return evaluate(self.rows, self.covariance_rows, row_results)
        results = np.empty((3, len(candidates), self.rows.row_ids.size))
        _, needs_refit = evaluate(self.rows, self.covariance_rows, results)
        fold_size, n_folds = self.row_ids.shape
        fold_results = results[1:, :, :n_folds]  # the norms and shrinkages, which a fold's rows share
        with np.errstate(invalid="ignore", over="ignore"):  # from the folds that will be refitted
            residuals = self.compressed.expand_residuals(results[0], candidates.targets)
            max_shifts = candidates.epsilons[:, None] * fold_results[0]
        max_shifts[:, needs_refit] = np.nan
        if row_results is not None:
            row_results[0] = residuals
            row_results[1:] = np.tile(fold_results, fold_size)
        return self.rows.backend.sum_test_losses(
            residuals, max_shifts, np.ascontiguousarray(self.sqrt_weight)
        )

    def split(self, max_rows: int) -> Iterator[FoldBatch]:
        """Yield batches of about ``max_rows`` test rows. The first one has the ``refit_folds``."""
        fold_size, n_folds = self.rows.row_ids.shape
        folds_per_batch = _count_folds_per_batch(fold_size, max_rows, self.rows.backend)
        if n_folds <= folds_per_batch:
            yield self
            return
        yield self._select_folds(slice(folds_per_batch), self.refit_folds)
        for start in range(folds_per_batch, n_folds, folds_per_batch):
            yield self._select_folds(slice(start, start + folds_per_batch), ())

    def add_node_sums(self, decomposition: GramDecomposition) -> FoldBatch:
        """Return a batch that caches the node sums of every target."""
        node_sums = decomposition.interpolation.compute_node_sums(
            self.rows.coords, decomposition.cross_products
        )
        rows = replace(self.rows, node_sums=node_sums)
        is_projected = self.covariance_rows is not self.rows
        return replace(self, rows=rows, covariance_rows=self.covariance_rows if is_projected else rows)

    def project_to_covariance_basis(self, covariance: Covariance) -> FoldBatch:
        if not self.rows.row_ids.size:
            return self
        return replace(self, covariance_rows=project_to_covariance_basis(self.rows, covariance.projection))


def make_leave_one_out_batch(projector: EigenbasisProjector, block: RowBlock) -> FoldBatch | None:
    """Return a batch with one fold for each labeled row of ``block``, or None if there is none."""
    labeled = block.select_labeled()
    if not len(labeled):
        return None
    return FoldBatch.from_rows(projector.project_block(labeled, 1), labeled.boxes)


def _read_test_rows(rows: InMemoryRows, row_ids: Indices) -> RowBlock:
    """Read the table ``row_ids``. Padding is read as the fold's first row, with zero weight."""
    is_padding = row_ids == PADDING_ID
    if not is_padding.any():
        return rows.take(row_ids.ravel()).get_block(0, row_ids.size)
    block = rows.take(np.where(is_padding, row_ids[0], row_ids).ravel()).get_block(0, row_ids.size)
    return replace(
        block, weight=np.where(is_padding.ravel(), 0, block.get_weights()), row_ids=row_ids.ravel()
    )


def _load_folds(projector: EigenbasisProjector, problem: Problem, row_ids: Indices) -> FoldBatch:
    """Read, compress if that pays, and project the folds of the table ``row_ids``."""
    labeled_svd = problem.labeled_svd
    if labeled_svd and np.isin(row_ids[row_ids != PADDING_ID], labeled_svd.row_ids).all():
        positions = np.searchsorted(labeled_svd.row_ids, row_ids.ravel())  # 0 for padding
        boxes = labeled_svd.boxes and labeled_svd.boxes.take_rows(positions)
        return FoldBatch.from_rows(
            projector.project_from_svd(labeled_svd, row_ids, problem.rows.backend), boxes
        )
    block = _read_test_rows(cast(InMemoryRows, problem.rows), row_ids)
    boxes = block.boxes
    is_partly_labeled = not block.has_label().all()
    fold_size = int(compute_compressed_sizes(problem, len(row_ids), is_partly_labeled))
    compressed = None
    if fold_size < len(row_ids):
        centered = center_rows([block.X, block.y], problem.decomposition.mean, backend=block.backend)
        features, labels = np.split(centered, [block.X.shape[1]], 1)
        block, compressed = compress_groups_qr(replace(block, X=features, y=labels), len(row_ids))
        projector = projector.for_centered_rows
    if is_partly_labeled:
        rows = projector.project_partly_labeled_block(block, fold_size, labeled_svd)
    else:
        rows = projector.project_block(block, fold_size)
    return FoldBatch.from_rows(rows, boxes, compressed)


def _make_table_loaders(
    projector: EigenbasisProjector, problem: Problem, row_id_tables: list[Indices], batch_size: int
) -> list[BatchLoader]:
    loaders: list[BatchLoader] = []
    for row_ids in row_id_tables:
        fold_size, n_folds = row_ids.shape
        min_folds = _count_folds_per_batch(fold_size, 0, problem.rows.backend)
        folds_per_batch = max(min_folds, batch_size // fold_size)
        for start in range(0, n_folds, folds_per_batch):
            batch_ids = row_ids[:, start : start + folds_per_batch]
            loaders.append(partial(_load_folds, projector, problem, batch_ids))
    return loaders


def _make_range_loaders(projector: EigenbasisProjector, rows: InMemoryRows) -> list[BatchLoader]:
    def load_range(start: int) -> FoldBatch | None:
        return make_leave_one_out_batch(projector, rows.get_block(start, start + rows.block_size))

    return [partial(load_range, start) for start in range(0, rows.shape[0], rows.block_size)]


def _get_row_id_tables(problem: Problem, groups: GroupPartition | None) -> list[Indices]:
    """Return the tables of row ids if the folds are groups or are read from an SVD, and otherwise none."""
    if groups is not None:
        return groups.row_id_tables
    if problem.labeled_svd is not None:
        return [problem.labeled_svd.row_ids[None]]
    return []


def make_batch_loaders(
    projector: EigenbasisProjector, problem: Problem, groups: GroupPartition | None, batch_size: int
) -> list[BatchLoader]:
    """Return a loader for each batch of about ``batch_size`` labeled rows.

    The list is empty for a source without random access, unless ``problem.labeled_svd`` is set. The caller
    must then map over the source's blocks.
    """
    rows = problem.rows
    if tables := _get_row_id_tables(problem, groups):
        return _make_table_loaders(projector, problem, tables, batch_size)
    if not has_random_access(rows):
        return []
    if projector.decomposition.n_labeled >= _MIN_LABELED_FRACTION_FOR_RANGES * rows.shape[0]:
        return _make_range_loaders(projector, rows)
    is_tested = rows.has_label()
    if rows.weight is not None:
        is_tested &= rows.weight > 0
    return _make_table_loaders(projector, problem, [np.flatnonzero(is_tested)[None]], batch_size)


def _is_in_subsample(row_ids: Indices, fraction: float, xp: Any = np) -> Mask:
    multiples = xp.astype(row_ids, xp.float64) * _GOLDEN_RATIO
    return multiples - xp.floor(multiples) < fraction


def make_subsample_loaders(
    projector: EigenbasisProjector,
    problem: Problem,
    groups: GroupPartition | None,
    batch_size: int,
    fraction: float,
) -> list[BatchLoader]:
    """Return loaders for a ``fraction`` of the folds, which is chosen deterministically by row id."""
    if tables := _get_row_id_tables(problem, groups):
        subsampled = [row_ids[:, _is_in_subsample(row_ids[0], fraction)] for row_ids in tables]
        return _make_table_loaders(projector, problem, subsampled, batch_size)

    def select_subsample(block: RowBlock) -> RowBlock:
        xp = block.device.xp if isinstance(block, DeviceBlock) else np
        return block.select(_is_in_subsample(block.row_ids, fraction, xp)).select_labeled()

    subsample = gather_without_transfer(problem.rows, select_subsample)
    return _make_range_loaders(projector, InMemoryRows.from_block(subsample))
