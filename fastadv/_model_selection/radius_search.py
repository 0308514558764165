"""The search for the largest radius whose tuned model stays within a budget of additional clean loss.

The radii form a logarithmic grid with steps of 4%. Index 0 is the largest useful radius, and higher indices
are smaller radii. The cost of a radius is the clean loss that it adds, and a radius is feasible if its cost
is within the budget. The cost is close to a power of the radius, so each round takes a secant step on log
scales and requests the two indices around the result. The search ends at a feasible index whose next larger
radius is infeasible.
"""

import math
from collections.abc import Callable

import numpy as np

from fastadv._types import Array, Indices, Mask, Vector

_GRID_RATIO = 1.04
# The slope of the log cost per index if none has been measured: that of a cost proportional to ε².
_DEFAULT_SLOPE = -2 * math.log(_GRID_RATIO)
# A flatter secant would give an unreasonably long step.
_MIN_ABS_SLOPE = 0.01
# A non-positive cost has no logarithm, and counts as this fraction of the budget.
_NONPOSITIVE_COST_RATIO = 0.1
# After this many rounds the search falls back to bisection.
_MAX_SECANT_ROUNDS = 8
# The budget includes the rounding error of a loss, and that of an exact fit relative to the constant model.
_LOSS_RTOL = 1e-12
_EXACT_FIT_RTOL = 1e-26
_TINY = 1e-300  # replaces a budget of zero in a divisor


def compute_clean_loss_budget(
    max_clean_cost: float, best_ridge_loss: Vector, constant_loss: Vector
) -> Vector:
    """Return the clean loss that a robust model may add to ``best_ridge_loss``.

    The fraction ``max_clean_cost`` also applies to ridge's gain over ``constant_loss``. Otherwise the whole
    of a weak signal could be given up.
    """
    gain = np.maximum(constant_loss - best_ridge_loss, 0)
    rounding_error = _LOSS_RTOL * best_ridge_loss + _EXACT_FIT_RTOL * constant_loss
    return max_clean_cost * np.minimum(best_ridge_loss, gain) + rounding_error


def _count_grid_steps(radius_ratios: Vector) -> Vector:
    return np.log(radius_ratios) / math.log(_GRID_RATIO)


class RadiusSearch:
    """One search for each entry of ``max_radii`` and ``budgets``. All of them share each round.

    A search covers its maximum radius down to that over ``radius_range``, which is followed by 0. With
    ``is_sequential`` it requests one radius per round, for when a radius costs much more than a round.
    """

    def __init__(
        self, max_radii: Vector, radius_range: float, budgets: Vector, is_sequential: bool = False
    ) -> None:
        n_searches = len(max_radii)
        self.max_radii = max_radii
        self.radius_range = radius_range
        self.budgets = budgets
        self.is_sequential = is_sequential
        self.round_count = 0
        self.zero_indices = np.where(max_radii > 0, math.ceil(math.log(radius_range, _GRID_RATIO)), 0)
        # The bracket: the smallest known feasible index, and the largest known index below it.
        self.feasible_indices = self.zero_indices + 1
        self.infeasible_indices = np.full(n_searches, -1)
        # The requests so far, with shape (n_searches, n_requests). NaN pads the rows of ended searches.
        self.indices = np.empty((n_searches, 0))
        self.costs = np.empty((n_searches, 0))

    def run(self, initial_radii: Vector, compute_costs: Callable[[Indices, Vector], Vector]) -> Vector:
        """Return the largest feasible radii. ``compute_costs`` receives search numbers and their radii."""
        all_searches = np.arange(len(initial_radii))
        start_radii = np.maximum(initial_radii, self.max_radii / self.radius_range)
        ratios = np.divide(self.max_radii, start_radii, out=np.ones(len(start_radii)), where=start_radii > 0)
        running = all_searches
        roots = np.round(_count_grid_steps(ratios)) - 1
        while True:
            indices = np.full((len(all_searches), 1 if self.is_sequential else 2), np.nan)
            indices[running] = self._select_indices_near(running, roots)
            searches, columns = np.nonzero(np.isfinite(indices))
            radii = self._get_radii(searches, indices[searches, columns])
            costs = np.full(indices.shape, np.nan)
            costs[searches, columns] = compute_costs(searches, radii)
            self._record(indices, costs)
            running = np.flatnonzero(self.feasible_indices - self.infeasible_indices > 1)
            if not running.size:
                return self._get_radii(all_searches, self.feasible_indices)
            roots = self._estimate_roots(running)

    def _get_radii(self, searches: Indices, indices: Array | Indices) -> Array:
        radii: Array = self.max_radii[searches] / _GRID_RATIO**indices
        return np.where(indices < self.zero_indices[searches], radii, 0.0)

    def _select_indices_near(self, searches: Indices, roots: Vector) -> Array:
        """Return the indices next to each of ``roots`` in the interior of its bracket, padded with NaN."""
        first = self.infeasible_indices[searches] + 1
        last = self.feasible_indices[searches] - 1
        if self.is_sequential:
            return np.round(roots).clip(first, last)[:, None]
        lower = np.floor(roots).clip(first, last)
        upper: Vector = np.where(lower < last, lower + 1, np.nan)
        return np.column_stack([lower, upper])

    def _record(self, indices: Array, costs: Array) -> None:
        self.round_count += 1
        self.indices = np.hstack([self.indices, indices])
        self.costs = np.hstack([self.costs, costs])
        is_feasible = (costs <= self.budgets[:, None]) | (indices == self.zero_indices[:, None])
        self.feasible_indices = np.where(is_feasible, indices, self.feasible_indices[:, None]).min(axis=1)
        is_below = self.indices < self.feasible_indices[:, None]
        self.infeasible_indices = np.where(is_below, self.indices, -1).max(axis=1)

    def _estimate_roots(self, searches: Indices) -> Vector:
        """Estimate the fractional index at which each cost equals its budget, by a safeguarded secant."""
        ends = np.stack([self.infeasible_indices[searches], self.feasible_indices[searches]])
        midpoints = ends.mean(axis=0)
        if self.round_count > _MAX_SECANT_ROUNDS:
            return midpoints
        indices = self.indices[searches]
        is_end: Mask = indices == ends[:, :, None]
        masked_costs: Array = np.where(is_end, self.costs[searches], np.nan)
        # An end of the bracket that has not been evaluated gets a cost of NaN.
        end_costs: Array = np.fmax.reduce(masked_costs, axis=2)
        is_bracketed = ~np.isnan(end_costs).any(axis=0)
        budgets = self.budgets[searches]
        end_logs = _compute_log_cost_ratios(end_costs, budgets)
        is_feasible_nearer = np.isnan(end_logs[0]) | (np.abs(end_logs[1]) < np.abs(end_logs[0]))
        nearest = np.where(is_feasible_nearer, ends[1], ends[0])
        nearest_logs = np.where(is_feasible_nearer, end_logs[1], end_logs[0])
        logs = _compute_log_cost_ratios(self.costs[searches], budgets[:, None])
        slopes = _estimate_slopes(indices - nearest[:, None], logs - nearest_logs[:, None])
        roots = nearest - nearest_logs / slopes
        if self.is_sequential:
            return np.where(is_bracketed, self._interpolate(searches, ends, end_costs, end_logs), roots)
        is_outside = (roots < ends[0]) | (roots > ends[1])
        return np.where(is_bracketed & is_outside, midpoints, roots)

    def _interpolate(self, searches: Indices, ends: Array, end_costs: Array, end_logs: Array) -> Vector:
        """Interpolate between the ``ends`` (2, n_searches) of each bracket to where cost equals budget."""
        high_costs, low_costs = end_costs
        high_logs, low_logs = end_logs
        high_radii, low_radii = self._get_radii(searches, ends)
        min_radii = self._get_radii(searches, self.zero_indices[searches] - 1)
        with np.errstate(invalid="ignore", divide="ignore"):  # in the formula that is not selected
            log_roots = ends[1] + (ends[0] - ends[1]) * low_logs / (low_logs - high_logs)
            # A lasso can beat ridge. Its negative cost has no logarithm, so the interpolation is linear in ε.
            fractions = (self.budgets[searches] - low_costs) / (high_costs - low_costs)
            radii = np.maximum((1 - fractions) * low_radii + fractions * high_radii, min_radii)
            linear_roots = _count_grid_steps(self.max_radii[searches] / radii)
        return np.where(low_costs > 0, log_roots, linear_roots)


def _compute_log_cost_ratios(costs: Array, budgets: Array) -> Array:
    with np.errstate(over="ignore"):
        ratios = costs / np.maximum(budgets, _TINY)
    return np.log(np.where(ratios <= 0, _NONPOSITIVE_COST_RATIO, np.minimum(ratios, 1 / _TINY)))


def _estimate_slopes(index_offsets: Array, log_offsets: Array) -> Vector:
    """Return each row's secant slope to the nearest other point, or to the next if the first is too flat."""
    index_offsets = np.where(index_offsets == 0, np.nan, index_offsets)
    closest = np.abs(index_offsets).argsort(axis=1, kind="stable")[:, :2]
    secants = np.take_along_axis(log_offsets / index_offsets, closest, axis=1)
    slopes = np.full(len(secants), _DEFAULT_SLOPE)
    for secant in secants.T[::-1]:
        slopes = np.where(secant < -_MIN_ABS_SLOPE, secant, slopes)
    return slopes
