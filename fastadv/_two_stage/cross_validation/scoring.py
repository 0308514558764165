"""The interface of the two-stage cross-validation evaluators, and their results for individual rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from fastadv._backend.protocol import Backend, LossSums
from fastadv._data.rows import RowBlock, RowSource, gather_rows
from fastadv._model_selection.loss_accumulator import LossAccumulator
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._types import Array, Indices, Matrix, Vector
from fastadv._validation.devices import Device, copy_to_host


@dataclass(frozen=True)
class RowResults:
    """An output buffer for the held-out residual, dual norm and shrinkage of each row and candidate.

    ``values`` has shape (3, n_slots, n_rows), and its last axis follows the ascending ``row_ids``. ``slots``
    (n_candidates,) gives each candidate's index on the second axis. Indexing selects candidates, and shares
    ``values``.
    """

    values: Array
    row_ids: Indices
    slots: Indices

    def __getitem__(self, candidates: Indices) -> RowResults:
        return RowResults(self.values, self.row_ids, self.slots[candidates])

    def write(self, row_ids: Indices, values: Array) -> None:
        """Store ``values`` (3, n_candidates, len(row_ids)) for the rows ``row_ids``."""
        self.values[:, self.slots[:, None], np.searchsorted(self.row_ids, row_ids)] = values


class CVEvaluator(Protocol):
    """Computes the held-out losses of candidate models on a fixed set of folds."""

    @property
    def has_expensive_passes(self) -> bool:
        """Whether any call costs as much as dozens of candidates with epsilon=0."""
        ...

    def evaluate(
        self, candidates: CandidateBatch, row_results: RowResults | None = None, may_skip: bool = False
    ) -> LossAccumulator:
        """Accumulate the held-out losses of ``candidates``, and write each row's to ``row_results``.

        With ``may_skip``, the losses of a candidate that would need extra refits may be NaN.
        """
        ...

    def approximate(self) -> CVEvaluator:
        """Return a cheaper evaluator with similar losses for the coarse penalty scan, or this one."""
        ...


def compute_cv_scores(accumulator: LossAccumulator) -> Matrix:
    """Return (n_candidates, 3): the mean adversarial loss, its standard error and the mean clean loss."""
    if not accumulator.weight_sum.all():
        raise ValueError("cv holds out no labeled row of positive weight.")
    if np.isinf(accumulator.loss_sum).any() or np.isinf(accumulator.clean_loss_sum).any():
        raise ValueError("The held-out loss overflows float64: rescale X and y.")
    return accumulator.compute_scores()


def compute_box_errors(
    center_residuals: Matrix, offset_shifts: Matrix, width_shifts: Matrix, epsilons: Vector
) -> tuple[Matrix, Matrix]:
    """Return the residuals r at the unmoved rows, and the values s for which the worst error is |r| + εs.

    The matrices have shape (n_candidates, n_rows), and the two shifts are as in ``RowBoxes.compute_shifts``.
    A candidate with ε = 0 keeps its residuals at the centers, since stage 2 needs their variance.
    """
    is_attacked = epsilons[:, None] > 0
    residuals: Matrix = center_residuals + np.where(is_attacked, offset_shifts, 0)
    center_excess: Matrix = np.abs(center_residuals) - np.abs(residuals)
    divisors: Matrix = np.where(is_attacked, epsilons[:, None], 1)
    return residuals, width_shifts + center_excess / divisors


def sum_box_losses(backend: Backend, residuals: Matrix, max_shifts: Matrix, sqrt_weight: Matrix) -> LossSums:
    """Do ``Backend.sum_test_losses`` for unweighted ``residuals``, and ``max_shifts`` that differ by row."""
    factors = sqrt_weight.ravel()
    no_shifts = np.zeros((len(residuals), 1))
    worst_errors = (np.abs(residuals) + max_shifts) * factors
    sums, is_nonfinite = backend.sum_test_losses(np.ascontiguousarray(worst_errors), no_shifts, sqrt_weight)
    sums[:, 1] = np.square(residuals * factors).sum(axis=1)
    return sums, is_nonfinite


def accumulate_device_losses(residuals: Any, max_shifts: Any, weight: Any, device: Device) -> LossAccumulator:
    """Accumulate the losses of ``residuals`` (n_candidates, n_rows) on ``device``. Each row is a cluster.

    ``max_shifts`` is the largest change of a prediction under attack, or None without an attack.
    """
    xp = device.xp
    squared_weight = weight * weight
    clean_losses = residuals * residuals
    losses = clean_losses if max_shifts is None else xp.square(xp.abs(residuals) + max_shifts)
    sums = [
        losses @ weight,
        clean_losses @ weight,
        xp.square(losses) @ squared_weight,
        losses @ squared_weight,
    ]
    weight_sums = [xp.sum(each) for each in (weight, squared_weight, device.to_float64(weight > 0))]
    return LossAccumulator(*np.array(copy_to_host(xp.stack(xp.broadcast_arrays(*sums, *weight_sums)))))


def allocate_row_results(n_candidates: int, row_ids: Indices) -> RowResults:
    """Allocate results for the rows ``row_ids``. Those of a row that is never tested stay NaN."""
    return RowResults(np.full((3, n_candidates, len(row_ids)), np.nan), row_ids, np.arange(n_candidates))


def _drop_features(block: RowBlock) -> RowBlock:
    return replace(block, X=np.empty((len(block), 0)), boxes=None).select(block.has_label())


def gather_labels(rows: RowSource) -> RowBlock:
    """Gather the ids, labels, weights and groups of the labeled rows, with no columns of X."""
    return gather_rows(rows, _drop_features)


def reduce_with_row_results[Result](
    reduce: Callable[..., Any],
    function: Callable[[RowBlock, list[RowResults | None]], Result],
    merge: Callable[[Result, Result], Result],
    label: str,
    row_results: list[RowResults | None],
) -> Result:
    """Call ``reduce`` on a distributed table, with a ``function`` that writes to ``row_results``.

    A worker cannot write to the client's buffers. Each block therefore gets buffers for its own rows, which
    are sent back with its result and copied into ``row_results``.
    """
    sizes = [0 if each is None else len(each.slots) for each in row_results]

    def map_block(block: RowBlock) -> tuple[Result, list[tuple[int, RowResults]]]:
        block_results: list[RowResults | None] = []
        for size in sizes:
            block_results.append(
                allocate_row_results(size, block.row_ids[block.has_label()]) if size else None
            )
        result = function(block, block_results)
        return result, [(index, each) for index, each in enumerate(block_results) if each is not None]

    def merge_pairs(first: tuple[Result, Any], second: tuple[Result, Any]) -> tuple[Result, Any]:
        return merge(first[0], second[0]), first[1] + second[1]

    result: Result
    result, blocks = reduce(map_block, merge_pairs, label)
    for index, block_results in blocks:
        row_results[index].write(block_results.row_ids, block_results.values)
    return result
