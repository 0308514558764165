"""Reduce training against a box for each row to training against shared ℓ∞ radii.

A linear model's worst-case error over row j's box is its absolute error at the center, plus Σᵢ hⱼᵢ|θᵢ|, where
hⱼᵢ is the half-width in column i. So the estimators fit the centers, and the only approximation is that all
rows share the radii

    ρᵢ = mean(mⱼhⱼᵢ) / √mean(mⱼ²),    where    mⱼ = Σᵢ hⱼᵢ/σᵢ,

σᵢ is the standard deviation of the centers in column i, and the means are weighted. The function ρ·|θ| is the
tangent, at |θᵢ| = 1/σᵢ, of the root mean square of the rows' true terms hⱼ·|θ|. For one column, ρ is the root
mean square of the half-widths. For columns that change in different rows it is close to their mean.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from fastadv._data.boxes import RowBoxes
from fastadv._data.rows import (
    RowBlock,
    RowSource,
    TransformedRows,
    check_finite_features,
    check_has_labels,
    get_label_mask,
    has_random_access,
)
from fastadv._data.tables import add_to_columns, get_column_values, iter_row_slices, to_dense
from fastadv._linalg.limits import check_memory
from fastadv._linalg.statistics import Moments, ScatterFormat, merge_moments
from fastadv._threat.models import BoxThreat, RadiiThreat, read_levels
from fastadv._types import Indices, Matrix, Vector
from fastadv._validation.parameters import check_grid

SEVERAL_RADII = (
    "Under a Swap, a Move that is one-sided, bounded or integer, or a nonlinear transformer, each epsilon "
    "has boxes with other centers, so {what} cannot share a fit. Fit one epsilon at a time."
)
# Centers are constant if they vary by less than this fraction of the unperturbed values, which is rounding.
_CONSTANT_CENTER_RTOL = 1e-9


def check_single_epsilon(epsilon: Any) -> float:
    """Return the one distinct value of the user's ``epsilon``, or raise ValueError. None means 1."""
    if epsilon is None:
        return 1.0
    if isinstance(epsilon, str):
        raise ValueError(SEVERAL_RADII.format(what=f"the candidates of epsilon={epsilon!r}"))
    distinct = np.unique(check_grid(epsilon, "epsilon"))
    if len(distinct) > 1:
        raise ValueError(SEVERAL_RADII.format(what="several values of epsilon"))
    return float(distinct[0])


def get_training_epsilon(threat: BoxThreat, epsilon: Any) -> float:
    """Return the ε at which to compute the boxes of ``threat``, for the user's ``epsilon``."""
    return 1.0 if threat.is_centered else check_single_epsilon(epsilon)


def changes_to_boxes(
    n_features: int, columns: Indices, max_decrease: Matrix, max_increase: Matrix, epsilon: float
) -> RowBoxes:
    """Return the boxes at ``epsilon``, from the maximum changes at ``epsilon``, or at 1 if it is 0."""
    center_offsets = (max_increase - max_decrease) / 2 if epsilon else np.zeros_like(max_increase)
    half_widths = (max_increase + max_decrease) / (2 * (epsilon or 1.0))
    return RowBoxes(n_features, columns, center_offsets, half_widths)


def compute_row_boxes(threat: BoxThreat, X: Any, epsilon: float) -> RowBoxes:
    """Return the boxes of the unperturbed rows ``X``. A swapped column's interval spans its target levels."""
    changes = np.zeros((2, X.shape[0], len(threat.columns)))
    indices = np.searchsorted(threat.columns, threat.movable)
    changes[:, :, indices] = threat.compute_max_changes(threat.read_values(X), epsilon or 1.0)
    for swap in threat.swaps:
        levels, is_allowed = swap.find_targets(X)
        values = to_dense(get_column_values(X, np.array([swap.column])))
        differences = np.where(is_allowed, np.array(levels, dtype=np.float64) - values, 0)
        index = np.searchsorted(threat.columns, swap.column)
        changes[:, :, index] = -differences.min(axis=1, initial=0), differences.max(axis=1, initial=0)
    return changes_to_boxes(threat.n_features, threat.columns, changes[0], changes[1], epsilon)


def _collect_levels(block: RowBlock, column: int) -> set[Any]:
    return set(read_levels(block.select_weighted().X, column)[0])


def resolve_swap_levels(threat: BoxThreat, rows: RowSource) -> BoxThreat:
    """Return ``threat`` with the levels in ``rows`` for each ``Swap()``, since a block may lack some."""
    swaps = list(threat.swaps)
    for index, swap in enumerate(swaps):
        if swap.levels is None:
            levels = rows.reduce(partial(_collect_levels, column=swap.column), operator.or_, "levels")
            swaps[index] = replace(swap, levels=sorted(levels))
    return replace(threat, swaps=tuple(swaps))


@dataclass(frozen=True)
class _BlockBoxes:
    """Computes or looks up the boxes of the rows in a block, and the statistics that the radii need."""

    threat: BoxThreat | RowBoxes
    epsilon: float
    includes_unlabeled: bool

    def iter_batches(self, block: RowBlock) -> Iterator[tuple[slice, RowBoxes]]:
        """Yield batches of rows with their boxes. Boxes are dense, even if ``block`` is sparse."""
        for rows in iter_row_slices(len(block), len(self.threat.columns)):
            if isinstance(self.threat, RowBoxes):
                yield rows, self.threat.take_rows(block.row_ids[rows])
            else:
                yield rows, compute_row_boxes(self.threat, block.X[rows], self.epsilon)

    def select_training_rows(self, block: RowBlock) -> RowBlock:
        if not self.includes_unlabeled:
            block = block.select(get_label_mask(block.y).any(axis=1))
        return block.select_weighted()

    def compute_moments(self, block: RowBlock) -> Moments | None:
        """Return the moments of the movable columns' centers, followed by those of their values."""
        check_finite_features(block.X)
        block = self.select_training_rows(block)
        moments = None
        for rows, boxes in self.iter_batches(block):
            values = to_dense(get_column_values(block.X[rows], boxes.columns))
            table = np.hstack([values + boxes.center_offsets, values])
            weight = None if block.weight is None else block.weight[rows]
            batch_moments = Moments.from_rows(
                table, np.empty((len(table), 0)), weight, True, ScatterFormat.DIAGONAL
            )
            moments = merge_moments(moments, batch_moments)
        return moments

    def sum_half_widths(self, block: RowBlock, stds: Vector) -> Vector:
        """Return the weighted sum of mⱼhⱼᵢ for each movable column, where σ is ``stds``."""
        block = self.select_training_rows(block)
        weight = block.get_weights()
        sums = np.zeros(len(stds))
        for rows, boxes in self.iter_batches(block):
            box_sizes = boxes.half_widths @ (1 / stds)
            sums += (weight[rows] * box_sizes) @ boxes.half_widths
        return sums

    def attach_boxes(self, block: RowBlock) -> RowBlock:
        """Return ``block`` with the boxes of its rows. They are sparse if X is."""
        batches: list[RowBoxes] = []
        for _, boxes in self.iter_batches(block):
            n_floats = 2.0 * boxes.half_widths.size
            if sparse.issparse(block.X):  # an entry and its index take up to two floats
                boxes = boxes.convert(sparse.csr_array)
                n_floats = 4.0 * boxes.half_widths.nnz
            if not batches:  # extrapolate from the first batch
                check_memory(2 * n_floats * len(block) / boxes.half_widths.shape[0], "The boxes of X's rows")
            batches.append(boxes)
        columns = self.threat.columns
        no_rows = np.empty((0, len(columns)))
        batches.append(RowBoxes(self.threat.n_features, columns, no_rows, no_rows))  # ``block`` may be empty
        return replace(block, boxes=RowBoxes.concatenate(batches))

    def move_to_centers(self, block: RowBlock) -> RowBlock:
        """Return a copy of ``block``, with each row at the center of its box."""
        if not len(block):
            return block
        is_sparse = sparse.issparse(block.X)
        batches: list[Matrix | sparse.csr_array] = []
        for rows, boxes in self.iter_batches(block):
            offsets = boxes.center_offsets.copy()
            if not batches:  # extrapolate from the first batch
                n_floats = float(len(block)) * block.X.shape[1]
                if is_sparse:  # an entry and its index take up to two floats
                    n_floats = 2.0 * (block.X.nnz + np.count_nonzero(offsets) * len(block) / len(offsets))
                check_memory(2 * n_floats, "Moving each row of X to the center of its box")
            batches.append(add_to_columns(block.X[rows], boxes.columns, offsets))
        return replace(block, X=sparse.vstack(batches, format="csr") if is_sparse else np.vstack(batches))


def compute_shared_radii(
    rows: RowSource, threat: BoxThreat | RowBoxes, epsilon: float, includes_unlabeled: bool
) -> Vector:
    """Return the radii ρ for the unperturbed ``rows``. Unlabeled rows count if ``includes_unlabeled``."""
    block_boxes = _BlockBoxes(threat, epsilon, includes_unlabeled)
    moments = rows.reduce(block_boxes.compute_moments, merge_moments, "box centers")
    check_has_labels(moments is not None)
    assert moments is not None
    center_stds, value_stds = np.sqrt(moments.zero_constant_columns().scatter[0] / moments.weight).reshape(
        2, -1
    )
    # If every row can cover a column's whole range, the centers are constant, and the values give the scale.
    stds = np.where(center_stds > _CONSTANT_CENTER_RTOL * value_stds, center_stds, value_stds)
    stds[stds == 0] = 1
    sums = rows.reduce(partial(block_boxes.sum_half_widths, stds=stds), operator.add, "half-widths")
    means = sums / moments.weight
    radii = np.zeros(threat.n_features)
    if means.any():
        radii[threat.columns] = means / np.sqrt(means @ (1 / stds))  # the sum is mean(mⱼ²)
    return radii


class EmptyThreatError(ValueError):
    """The threat cannot change any feature of any training row."""


def check_nonzero_radii(radii: Vector) -> None:
    if not radii.any():
        raise EmptyThreatError(
            "Nothing in X can move: every value is at its bound, is zero under a relative Move, is excluded "
            "by where or by its Swap, or can change by less than one step under integer=True."
        )


def _transform_rows(rows: RowSource, transform: Callable[[RowBlock], RowBlock]) -> RowSource:
    """Change X or the boxes of ``rows``: at once in memory, and otherwise in every pass."""
    if not has_random_access(rows):
        return TransformedRows(rows, transform)
    block = transform(rows.get_block(0, rows.shape[0]))
    return replace(rows, X=block.X, boxes=block.boxes)


def make_box_center_problem(
    rows: RowSource, threat: BoxThreat | RowBoxes, epsilon: Any, includes_unlabeled: bool, keeps_boxes: bool
) -> tuple[RowSource, RadiiThreat]:
    """Return the centers of the boxes of ``rows``, and the radii to train against.

    Unlabeled rows contribute to the radii if ``includes_unlabeled``. With ``keeps_boxes`` the returned rows
    carry their boxes, on which held-out rows are scored.
    """
    training_epsilon = 1.0
    if isinstance(threat, BoxThreat):
        threat = resolve_swap_levels(threat, rows)
        training_epsilon = get_training_epsilon(threat, epsilon)
    radii = compute_shared_radii(rows, threat, training_epsilon, includes_unlabeled)
    check_nonzero_radii(radii)
    block_boxes = _BlockBoxes(threat, training_epsilon, includes_unlabeled)
    if keeps_boxes:
        rows = _transform_rows(rows, block_boxes.attach_boxes)
    if isinstance(threat, RowBoxes) or not threat.is_centered:
        rows = _transform_rows(rows, block_boxes.move_to_centers)
    return rows, RadiiThreat(radii, np.inf)
