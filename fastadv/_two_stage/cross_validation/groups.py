"""Leave-one-group-out: which groups are downdated or refitted, and the QR compression of large groups.

A fit depends on a group only through the Gram matrix of its rows √w·(1, x, y), which an orthogonal
transformation of those rows does not change. With √w·(1, x) = QR, all but d + 1 transformed rows have zero
features and zero weight, so they affect no coefficient. One more orthogonal transformation gives those d + 1
compressed rows equal weights, so that the back end can treat them like any other rows.

Any model's residuals are linear in (1, x, y). So the group's residuals are Q times those of its compressed
rows, plus the component of √w·y that is orthogonal to Q.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import helmert

from fastadv._data.rows import InMemoryRows, RowBlock
from fastadv._two_stage.problem import Problem
from fastadv._types import Array, Indices, Mask, Matrix, Vector

# The row ids of the test rows of each fold that must be refitted.
type RefitFolds = tuple[tuple[int, ...], ...]

# The row id that pads a group to the size of its table. It represents a row of zero weight.
PADDING_ID = -1
# Groups too large for a tile share a table if their sizes are within this ratio, since each table adds
# Python overhead.
_SIZE_BIN_RATIO = 1.25
# Compression must reduce a group's size by this ratio to pay for its QR decomposition.
_MIN_COMPRESSION_RATIO = 1.25
# The cost that one fold adds to a tuned fit, measured on real tables. The QR of g rows costs g·d² units.
_SYSTEM_COST = 1.5  # times fold_size²·d
_DECOMPOSITION_COST = 0.4  # times d³
_REFIT_OVERHEAD = 8e6  # of Python
_SUBSPACE_REFIT_FACTOR = 3  # for a solver that also decomposes a matrix for each penalty
# Those costs are for one target, whose search evaluates about this many candidates of positive radius.
TYPICAL_ATTACKED_CANDIDATES = 10
# The cost that each further candidate adds to the refit of one fold.
_PREDICTION_COST = 0.27  # times fold_size·d
_SOLVE_COST = 60  # times d


def compute_compressed_sizes(
    problem: Problem, sizes: Indices | int, is_partly_labeled: Mask | bool
) -> Indices:
    """Return the number of test rows that the back end receives for groups of the given ``sizes``.

    Groups are not compressed when ``problem.labeled_svd`` is set, because their rows are then read from the
    SVD by row id.
    """
    compressed_sizes = np.where(is_partly_labeled, 2, 1) * (problem.rows.shape[1] + 1)
    exceeds_tile = sizes > problem.rows.backend.max_tile_fold_size
    is_large = exceeds_tile & (sizes > _MIN_COMPRESSION_RATIO * compressed_sizes)
    return np.where(is_large & (problem.labeled_svd is None), compressed_sizes, sizes)


def _is_downdate_cheaper(problem: Problem, sizes: Indices, is_partly_labeled: Mask, n_attacked: int) -> Mask:
    """Compare a downdate with a refit, for ``n_attacked`` candidates of positive radius in all.

    A downdate solves a system of order fold_size for each of those, whereas a refit decomposes the fold once.
    Candidates with a radius of 0 cost each target one matrix product either way, and so do not count.
    """
    n_features = problem.rows.shape[1]
    rank = len(problem.decomposition.all_rows_spectrum.values)
    fold_sizes = compute_compressed_sizes(problem, sizes, is_partly_labeled).astype(np.float64)
    system_cost: Vector = _SYSTEM_COST * fold_sizes**2 * rank
    compression_cost: Vector = np.where(fold_sizes < sizes, sizes * float(n_features) ** 2, 0)
    refit_cost = _REFIT_OVERHEAD + _DECOMPOSITION_COST * rank**2 * n_features
    if problem.solver.depends_on_penalty:
        refit_cost *= _SUBSPACE_REFIT_FACTOR
    n_extra = max(n_attacked - TYPICAL_ATTACKED_CANDIDATES, 0)
    system_cost *= 1 + n_extra / TYPICAL_ATTACKED_CANDIDATES
    solve_cost: Vector = n_extra * (_PREDICTION_COST * fold_sizes + _SOLVE_COST) * rank
    is_cheaper = system_cost + compression_cost < refit_cost + solve_cost
    return (sizes <= problem.rows.backend.max_tile_fold_size) | is_cheaper


def _bin_group_sizes(sizes: Indices, max_tile_size: int) -> Vector:
    """Return a bin number for each of ``sizes``. The groups of one bin share a table."""
    log_excess = np.log(np.maximum(sizes, max_tile_size) / max_tile_size)
    return np.minimum(sizes, max_tile_size) + np.ceil(log_excess / np.log(_SIZE_BIN_RATIO))


def _make_row_id_table(row_ids: Indices, starts: Indices, sizes: Indices) -> Indices:
    """Arrange the slices of ``row_ids`` with these ``starts`` and ``sizes`` as (fold_size, n_groups)."""
    offsets = np.arange(sizes.max())[:, None]
    return np.where(offsets < sizes, row_ids.take(starts + offsets, mode="clip"), PADDING_ID)


@dataclass(frozen=True)
class GroupPartition:
    """The groups that have a label, split into those to downdate and those to refit."""

    group_indices: Indices  # of each row
    # The groups to downdate, as tables (fold_size, n_groups) of similar sizes. Labeled rows come first.
    row_id_tables: list[Indices]
    refit_folds: RefitFolds

    @classmethod
    def from_groups(
        cls, problem: Problem, rows: InMemoryRows, group_indices: Indices, n_attacked: int
    ) -> GroupPartition:
        """Partition the groups for evaluating ``n_attacked`` candidates of positive radius."""
        row_ids = np.arange(len(group_indices)) if rows.weight is None else np.flatnonzero(rows.weight > 0)
        has_label = rows.has_label()[row_ids]
        sizes = np.bincount(group_indices[row_ids])
        n_labeled = np.bincount(group_indices[row_ids], has_label)
        is_tested = n_labeled > 0
        if np.count_nonzero(is_tested) < 2:
            return cls(group_indices, [], ())
        is_partly_labeled = n_labeled < sizes
        is_downdated = is_tested & _is_downdate_cheaper(problem, sizes, is_partly_labeled, n_attacked)
        # A downdate can remove unlabeled rows only from an estimated Σ.
        if not problem.decomposition.config.estimates_covariance:
            is_downdated &= ~is_partly_labeled

        row_ids = row_ids[np.lexsort([~has_label, group_indices[row_ids]])]
        starts = np.cumsum(sizes) - sizes
        bins = _bin_group_sizes(sizes, rows.backend.max_tile_fold_size)
        tables = []
        for size_bin in np.unique(bins[is_downdated]):
            is_in_bin = is_downdated & (bins == size_bin)
            tables.append(_make_row_id_table(row_ids, starts[is_in_bin], sizes[is_in_bin]))
        refitted = np.flatnonzero(is_tested & ~is_downdated)
        refit_rows: list[Indices] = [row_ids[starts[group] :][: sizes[group]] for group in refitted]
        refit_folds = tuple(tuple(np.sort(test_rows).tolist()) for test_rows in refit_rows)
        return cls(group_indices, tables, refit_folds)

    @property
    def max_fold_size(self) -> int:
        """The number of rows in the largest downdated group."""
        return max(map(len, self.row_id_tables), default=0)


@dataclass(frozen=True)
class CompressedGroups:
    """What is needed to recover the residuals of some groups from those of their compressed rows."""

    row_ids: Indices  # (n_folds, fold_size)
    sqrt_weight: Matrix  # (n_folds, fold_size), which is 0 for an unlabeled row
    basis: Array  # Q, (n_folds, fold_size, n_compressed)
    remainder: Array  # the component of √w·y orthogonal to Q, (n_folds, fold_size, n_targets)

    def __getitem__(self, folds: Mask | slice) -> CompressedGroups:
        return CompressedGroups(
            self.row_ids[folds], self.sqrt_weight[folds], self.basis[folds], self.remainder[folds]
        )

    def expand_residuals(self, compressed_residuals: Matrix, targets: Indices) -> Matrix:
        """Return the original rows' √w·r from the compressed rows'. Both are (n_candidates, n_rows)."""
        n_folds, _, n_compressed = self.basis.shape
        by_fold = compressed_residuals.reshape(len(targets), -1, n_folds)[:, :n_compressed].T
        residuals = self.basis @ np.ascontiguousarray(by_fold)
        residuals += self.remainder[:, :, targets]
        return np.ascontiguousarray(residuals.T).reshape(len(targets), -1)


@cache
def _make_equalizing_rotation(order: int) -> Matrix:
    """Return an orthogonal matrix whose first column is constant."""
    rotation: Matrix = helmert(order, full=True).T
    return rotation


def _compress_features(features: Array, sqrt_weight: Matrix) -> tuple[Array, Matrix, Array]:
    """Return the compressed rows' features and √w, and Q. The first axis of every array is the folds."""
    rows = np.concatenate([np.ones((*sqrt_weight.shape, 1)), features], axis=2)
    rows *= sqrt_weight[:, :, None]
    basis, factor = np.linalg.qr(rows)
    signs: Array = np.where(factor[:, :1, :1] < 0, -1.0, 1.0)
    rotation = signs * _make_equalizing_rotation(rows.shape[2])
    rotated = rotation @ factor
    new_sqrt_weight = rotated[:, :, :1]
    new_features = np.zeros_like(rotated[:, :, 1:])
    np.divide(rotated[:, :, 1:], new_sqrt_weight, out=new_features, where=new_sqrt_weight > 0)
    return new_features, new_sqrt_weight[:, :, 0], basis @ rotation.mT


def _to_fold_major[Entry: np.generic](array: NDArray[Entry], fold_size: int) -> NDArray[Entry]:
    """Reshape an array over rows, in the back end's order, to (n_folds, fold_size, ...)."""
    return array.reshape(fold_size, -1, *array.shape[1:]).swapaxes(0, 1)


def _concatenate_test_rows(arrays: list[Array]) -> Array:
    """Join ``arrays`` (n_folds, fold_size, ...) within each fold, into rows in the back end's order."""
    joined = np.concatenate([array.swapaxes(0, 1) for array in arrays])
    return joined.reshape(-1, *joined.shape[2:])


def compress_groups_qr(block: RowBlock, fold_size: int) -> tuple[RowBlock, CompressedGroups]:
    """Compress the dense, centered folds in ``block``. Unlabeled rows are compressed separately."""
    features = _to_fold_major(block.X, fold_size)
    row_ids = _to_fold_major(block.row_ids, fold_size)
    has_label = _to_fold_major(block.has_label(), fold_size)
    sqrt_weight = _to_fold_major(np.sqrt(block.get_weights()), fold_size)

    labeled_sqrt_weight: Matrix = np.where(has_label, sqrt_weight, 0)
    X, new_sqrt_weight, basis = _compress_features(features, labeled_sqrt_weight)
    basis[labeled_sqrt_weight == 0] = 0  # Q is arbitrary there, and multiplies only zeros
    labels = _to_fold_major(np.nan_to_num(block.y), fold_size) * labeled_sqrt_weight[:, :, None]
    projected_labels = basis.mT @ labels
    compressed = CompressedGroups(row_ids, labeled_sqrt_weight, basis, labels - basis @ projected_labels)
    y = projected_labels / new_sqrt_weight[:, :, None]

    parts = [(X, y, new_sqrt_weight**2)]
    if not has_label.all():
        X, new_sqrt_weight, _ = _compress_features(features, sqrt_weight - labeled_sqrt_weight)
        parts.append((X, np.full_like(y, np.nan), new_sqrt_weight**2))
    X, y, weight = (_concatenate_test_rows(list(arrays)) for arrays in zip(*parts, strict=True))
    return RowBlock(X, y, weight, block.row_ids[: len(weight)]), compressed
