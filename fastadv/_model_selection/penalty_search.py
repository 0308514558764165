"""The search for the ridge penalty: scan every decade, then bisect the intervals next to each local minimum.

The loss can have several minima that are decades apart, so the scan covers the whole spectrum of X. A search
never computes a loss: it proposes penalties, and the caller records their scores. ``PenaltySearch`` holds any
number of searches, one for each target and radius, which therefore share each pass over the rows.

A *point* is a pair of a search's number and an index into the grid. Points are passed as two parallel arrays,
and their scores as an array of shape (n_points, 3) whose columns are the fields of ``CVScore``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastadv._types import Array, Indices, Mask, Matrix, Vector

STEPS_PER_DECADE = 16  # of the automatic grid, so that a decade can be bisected four times
TIE_RTOL = 1e-12  # losses within this relative tolerance differ only by rounding
# The automatic grid extends this many decades beyond the spectrum, past which a model is constant in float64.
_DECADES_BELOW = 14
_DECADES_ABOVE = 16
# An improvement is negligible if it is below both of these fractions, of the standard error and of the loss.
_STD_ERROR_RTOL = 0.05
LOSS_RTOL = 5e-4
# A parabola through three equally spaced points has its minimum below the middle one by at most an eighth of
# the larger rise to a neighbor.
_RISE_TO_IMPROVEMENT_RATIO = 8
# The user's grid is too narrow if a penalty one decade beyond it lowers the loss by this fraction.
_MIN_EDGE_IMPROVEMENT = 2e-3


class CVScore(NamedTuple):
    """A fit's held-out adversarial loss, its standard error, and the clean loss."""

    loss: float
    std_error: float
    clean_loss: float


# The score of a penalty at which the fit failed.
FAILED_SCORE = CVScore(math.inf, math.nan, math.inf)


def compute_constant_model_penalty(eigenvalues: Vector) -> float:
    """Return a penalty at which ridge equals the constant model up to rounding. ``eigenvalues`` ascend."""
    return float(eigenvalues[-1] * 10.0**_DECADES_ABOVE)


@dataclass(frozen=True)
class PenaltyGrid:
    """All penalties that a search may request. The last is large enough to give the constant model."""

    penalties: Vector
    scan_indices: Indices  # the penalties of the initial scan
    n_given: int  # the number of leading penalties that the user gave

    @classmethod
    def from_values(cls, penalties: Vector, eigenvalues: Vector) -> PenaltyGrid:
        """Create the grid of the user's ``penalties``, followed by one a decade beyond each end."""
        outer_penalties = []
        if penalties.min() < penalties.max():
            outer_penalties = [penalties.min() / 10, penalties.max() * 10]
        all_penalties = np.concatenate(
            [penalties, outer_penalties, [compute_constant_model_penalty(eigenvalues)]]
        )
        return cls(all_penalties, np.arange(len(all_penalties) - 1), len(penalties))

    @classmethod
    def from_spectrum(cls, eigenvalues: Vector) -> PenaltyGrid:
        """Create the automatic grid, whose scan extends a decade beyond the ascending ``eigenvalues``."""
        # The offset keeps rounding from adding a decade when the ratio is a power of ten.
        n_decades = math.ceil(math.log10(eigenvalues[-1] / eigenvalues[0]) - 1e-6)
        low = _DECADES_BELOW * STEPS_PER_DECADE
        high = low + n_decades * STEPS_PER_DECADE
        exponents = (np.arange(high + _DECADES_ABOVE * STEPS_PER_DECADE + 1) - high) / STEPS_PER_DECADE
        scanned = np.arange(low - STEPS_PER_DECADE, high + STEPS_PER_DECADE + 1, STEPS_PER_DECADE)
        return cls(eigenvalues[-1] * 10**exponents, scanned, 0)


def compute_upper_bounds(scores: Array) -> Array:
    """Return each loss plus its standard error, or the loss alone if there is only one cluster."""
    losses: Array = scores[..., 0]
    upper_bounds: Array = losses + scores[..., 1]
    return np.fmax(losses, upper_bounds)


def _find_neighbors(searches: Indices) -> Indices:
    """Return the positions (2, n_points) of the previous and the next of some sorted points.

    At either end of a search, a point is its own neighbor.
    """
    neighbors = np.arange(len(searches))[None].repeat(2, axis=0)
    is_continued = searches[1:] == searches[:-1]
    neighbors[0, 1:] -= is_continued
    neighbors[1, :-1] += is_continued
    return neighbors


def _find_minima(searches: Indices, *sort_keys: Array | Mask) -> Indices:
    """Return the position of each search's first minimum, for ascending ``searches``. The last key leads."""
    order = np.lexsort([*sort_keys, searches])
    return order[searches.searchsorted(searches) == np.arange(len(searches))]


class PenaltySearch:
    """Searches ``grid`` for the lowest loss, ``n_searches`` times at once. A user's grid takes one round.

    Losses that are accurate to only a few digits need a larger ``loss_rtol``, which may differ by search.
    """

    def __init__(self, grid: PenaltyGrid, n_searches: int, loss_rtol: Vector | float = LOSS_RTOL) -> None:
        self.grid = grid
        self.loss_rtols = np.full(n_searches, loss_rtol)
        # The recorded points, sorted by search and then by index.
        self.searches = np.empty(0, dtype=np.intp)
        self.indices = np.empty(0, dtype=np.intp)
        self.scores = np.empty((0, len(CVScore._fields)))
        self.best_indices = np.full(n_searches, -1, dtype=np.intp)
        self.best_scores = np.full((n_searches, len(CVScore._fields)), np.nan)
        self.is_guided = False  # see ``start_from_guide``

    @property
    def best_penalties(self) -> Vector:
        return self.grid.penalties[self.best_indices]

    def record(self, searches: Indices, indices: Indices, scores: Matrix) -> None:
        """Record the ``scores`` of new points, and update the best. Ties go to the smallest penalty."""
        searches = np.concatenate([self.searches, searches])
        indices = np.concatenate([self.indices, indices])
        order = np.lexsort([indices, searches])
        self.searches = searches[order]
        self.indices = indices[order]
        self.scores = np.concatenate([self.scores, scores])[order]

        losses = self.scores[:, 0]
        if self.grid.n_given:  # a penalty outside the user's grid cannot be chosen
            losses = np.where(self.indices < self.grid.n_given, losses, np.nan)
        min_losses = np.full(len(self.best_indices), np.inf)
        np.fmin.at(min_losses, self.searches, losses)
        is_tied = losses <= (1 + TIE_RTOL) * min_losses[self.searches]
        best = _find_minima(self.searches, self.grid.penalties[self.indices], ~is_tied)
        self.best_indices[self.searches[best]] = self.indices[best]
        self.best_scores[self.searches[best]] = self.scores[best]

    def propose(self) -> tuple[Indices, Indices]:
        """Return the points to score next, around each local minimum that may be improved.

        At an end of the recorded range a search extrapolates, and elsewhere it bisects both intervals.
        """
        if self.grid.n_given:
            return self.searches[:0], self.indices[:0]
        neighbors = _find_neighbors(self.searches)
        losses, std_errors, _ = self.scores.T
        best_losses = self.best_scores[self.searches, 0]
        with np.errstate(invalid="ignore"):  # at a failed penalty, which is no minimum
            loss_increases = losses[neighbors] - losses
            # A local minimum must first make up its difference from the best loss.
            max_improvements = loss_increases.max(axis=0) - (losses - best_losses)
        is_minimum = np.isfinite(losses) & (loss_increases.min(axis=0) >= 0)
        # One dominant row can inflate some standard errors, so the smallest nearby one counts.
        std_errors = np.where(std_errors > 0, std_errors, np.inf)
        min_std_errors = np.minimum(std_errors, std_errors[neighbors].min(axis=0))
        tolerances = np.minimum(
            _STD_ERROR_RTOL * min_std_errors, self.loss_rtols[self.searches] * best_losses
        )

        n_neighbors = neighbors[1] - neighbors[0]
        is_isolated = n_neighbors == 0
        is_extrapolated = is_minimum & (n_neighbors == 1) & (max_improvements > tolerances)
        is_bisected = is_minimum & (max_improvements > _RISE_TO_IMPROVEMENT_RATIO * tolerances)
        is_active = is_isolated | is_extrapolated | is_bisected
        if self.is_guided:
            is_active &= best_losses - self._interpolate_minima()[self.searches] > tolerances
        if not is_active.any():
            return self.searches[:0], self.indices[:0]
        intervals = self.indices[neighbors] - self.indices
        steps = np.where(is_extrapolated, -2 * intervals.sum(axis=0), intervals // 2)
        steps[:, is_isolated] = [[-STEPS_PER_DECADE], [STEPS_PER_DECADE]]

        grid_size = len(self.grid.penalties)
        offsets = self.searches * grid_size
        proposals = offsets + (self.indices + steps).clip(0, grid_size - 1)
        proposals = np.unique(proposals[:, is_active])
        recorded = offsets + self.indices
        is_new = recorded.searchsorted(proposals) == recorded.searchsorted(proposals, side="right")
        return np.divmod(proposals[is_new], grid_size)

    def start_from_guide(self, guide: PenaltySearch) -> tuple[Indices, Indices]:
        """Return the first points to score, from ``guide``, a finished search on approximate losses.

        They are each best index, its neighbors, and every local minimum within a standard error. The guide
        has narrowed those neighbors to where the loss is nearly quadratic. So a parabola through their exact
        losses can end this search, even if they do not bracket its minimum.
        """
        self.is_guided = True
        best = np.flatnonzero(guide.indices == guide.best_indices[guide.searches])
        is_selected = _find_close_minima(guide.searches, guide.scores, best)
        is_selected[best] = True
        is_selected[_find_neighbors(guide.searches)[:, best]] = True
        return guide.searches[is_selected], guide.indices[is_selected]

    def _interpolate_minima(self) -> Vector:
        """Return the minimum of each search's parabola, or −∞ unless it has three points within a decade."""
        has_three_points = np.bincount(self.searches, minlength=len(self.best_indices)) == 3
        indices = self.indices[has_three_points[self.searches]].reshape(-1, 3).T
        losses = self.scores[has_three_points[self.searches], 0].reshape(-1, 3).T
        spans = indices[2] - indices[0]
        with np.errstate(all="ignore"):  # at a failed penalty, or without curvature
            secants = np.diff(losses, axis=0) / np.diff(indices, axis=0)
            curvatures = (secants[1] - secants[0]) / spans
            middle_slopes = secants[0] + curvatures * (indices[1] - indices[0])
            vertices = losses[1] - middle_slopes**2 / (4 * curvatures)
        is_valid = (curvatures > 0) & np.isfinite(vertices) & (spans <= STEPS_PER_DECADE)
        minima = np.full(len(has_three_points), -np.inf)
        minima[has_three_points] = np.where(is_valid, vertices, -np.inf)
        return minima

    def run(
        self, searches: Indices, indices: Indices, score_points: Callable[[Indices, Indices], Matrix]
    ) -> None:
        """Score the given points, and then each round of proposals, until every search has ended."""
        while len(searches):
            self.record(searches, indices, score_points(searches, indices))
            searches, indices = self.propose()

    def get_curves(self) -> tuple[Indices, Array]:
        """Return the selectable indices (n_searches, length) and their scores (n_searches, length, 3).

        They are in the user's order, or else ascending. A shorter curve repeats its last point.
        """
        counts = np.bincount(self.searches)
        steps = np.arange(self.grid.n_given or counts.max())
        positions = (counts.cumsum() - counts)[:, None] + np.minimum(steps, counts[:, None] - 1)
        return self.indices[positions], self.scores[positions]

    @property
    def improves_beyond_grid(self) -> Mask:
        """Whether each best penalty is at an end of the user's grid, and the penalty beyond it is better."""
        n_given = self.grid.n_given
        if not n_given or len(self.grid.scan_indices) == n_given:
            return np.zeros(len(self.best_indices), dtype=bool)
        given = self.grid.penalties[:n_given]
        is_at_edge = self.best_penalties[:, None] == [given.min(), given.max()]
        outer_losses = self.scores[self.indices >= n_given, 0].reshape(-1, 2)
        is_better = outer_losses < (1 - _MIN_EDGE_IMPROVEMENT) * self.best_scores[:, :1]
        return (is_at_edge & is_better).any(axis=1)


def _find_close_minima(searches: Indices, scores: Matrix, best: Indices) -> Mask:
    """Return which sorted points are local minima within a standard error of their search's ``best`` one."""
    losses = scores[:, 0]
    bounds = compute_upper_bounds(scores[best])[searches[best].searchsorted(searches)]
    neighbors = _find_neighbors(searches)
    neighbor_losses = np.where(neighbors == np.arange(len(searches)), np.inf, losses[neighbors])
    return (losses < (1 - LOSS_RTOL) * neighbor_losses.min(axis=0)) & (losses < bounds)


def select_candidates(searches: Indices, indices: Indices, scores: Matrix) -> tuple[Indices, Indices]:
    """Select the points to score exactly, from the approximate ``scores`` of a scan's sorted points.

    They are each best index, its neighbors at half a decade, and every local minimum within a standard error.
    """
    best = _find_minima(searches, scores[:, 0])
    is_selected = _find_close_minima(searches, scores, best)
    is_selected[best] = False  # added below, with its neighbors
    steps = np.array([-1, 0, 1]) * (STEPS_PER_DECADE // 2)
    selected_searches = np.concatenate([searches[is_selected], searches[best].repeat(len(steps))])
    selected_indices = np.concatenate([indices[is_selected], (indices[best, None] + steps).ravel()])
    order = np.lexsort([selected_indices, selected_searches])
    return selected_searches[order], selected_indices[order]


def search_penalty(
    score_penalties: Callable[[Vector], Sequence[CVScore]],
    eigenvalues: Vector,
    loss_rtol: float = LOSS_RTOL,
) -> PenaltySearch:
    """Run one search of the automatic grid to its end. ``score_penalties`` receives ascending penalties."""
    grid = PenaltyGrid.from_spectrum(eigenvalues)
    search = PenaltySearch(grid, 1, loss_rtol)
    search.run(
        np.zeros_like(grid.scan_indices),
        grid.scan_indices,
        lambda _, indices: np.array(score_penalties(grid.penalties[indices])),
    )
    return search
