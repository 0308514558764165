"""Working sets of columns for ℓ∞ attacks, under which most coefficients are zero.

Let g be the gradient of the loss, eᵢ the attack radius of column i, and τ the Lagrange multiplier of the norm
Σ eᵢ|θᵢ|. The score of column i is |gᵢ| / eᵢ, and θᵢ = 0 is optimal while that score is at most τ. Each outer
iteration solves the problem on the working set, and then checks the scores of the other columns.
"""

import numpy as np

from fastadv._types import Indices, Vector

_MIN_COLUMNS = 100  # with fewer columns, Python overhead dominates an outer iteration
_MIN_GROWTH_DIVISOR = 10  # each outer iteration adds at least one column per ten in the set
_MAX_SUPPORT_FRACTION = 0.8  # if the support fills more of the set, the set was too small
# If a sixth of the columns is still far too few, the solution is dense and further outer iterations save no
# time.
_DENSE_SOLUTION_DIVISOR = 6

# After ``shrink_to_support``, the support can grow by a quarter plus a constant, which matters when it is
# small.
_SUPPORT_GROWTH_FACTOR = 1.25
_N_EXTRA_COLUMNS = 50


def compute_scores(gradient: Vector, radii: Vector) -> Vector:
    """Compute |gᵢ| / eᵢ. The score of a fixed column (eᵢ = 0) is infinite, so it is always selected."""
    return np.divide(np.abs(gradient), radii, out=np.full(len(radii), np.inf), where=radii > 0)


def _compute_priorities(scores: Vector, support: Indices) -> tuple[Vector, int]:
    """Return the priority of each column, and the number of columns that the set must contain."""
    priority = scores.copy()
    priority[support] = np.inf
    return priority, int(np.count_nonzero(priority == np.inf))


class WorkingSet:
    """The sorted ``columns`` of the subproblem. ``grow`` always enlarges the set, which prevents cycling."""

    def __init__(self, n_features: int) -> None:
        self.n_features = n_features
        self.columns: Indices = np.empty(0, dtype=np.intp)
        if not self.is_worthwhile(n_features):
            self.select_all_columns()

    @staticmethod
    def is_worthwhile(n_features: int) -> bool:
        """Return whether ``n_features`` is large enough for a working set to save time."""
        return n_features > 2 * _MIN_COLUMNS

    @property
    def has_all_columns(self) -> bool:
        return len(self.columns) == self.n_features

    def is_nearly_full(self, support: Indices) -> bool:
        """Return whether ``support`` fills most of the set, which means that the set was too small."""
        return len(self.columns) > 0 and len(support) > _MAX_SUPPORT_FRACTION * len(self.columns)

    def select_all_columns(self) -> None:
        self.columns = np.arange(self.n_features)

    def _select_top_columns(self, priority: Vector, n_selected: int) -> None:
        """Select the ``n_selected`` columns with the highest ``priority``."""
        if n_selected >= self.n_features:
            self.select_all_columns()
        else:
            self.columns = np.sort(np.argpartition(-priority, n_selected - 1)[:n_selected])

    def grow(self, scores: Vector, support: Indices, is_far_from_optimum: bool) -> None:
        """Enlarge the set to ``support`` plus the columns with the highest ``scores``.

        ``is_far_from_optimum`` means that the previous set made little progress, so the size at least
        doubles.
        """
        priority, n_required = _compute_priorities(scores, support)
        size = len(self.columns)
        min_size = 2 * size if is_far_from_optimum else size + size // _MIN_GROWTH_DIVISOR
        n_selected = max(_MIN_COLUMNS, min_size, 2 * n_required)
        if is_far_from_optimum and _DENSE_SOLUTION_DIVISOR * n_selected > self.n_features:
            n_selected = self.n_features
        self._select_top_columns(priority, n_selected)

    def shrink_to_support(self, scores: Vector, support: Indices) -> None:
        """Select ``support`` plus a few columns with the highest ``scores``. The set may shrink."""
        priority, n_required = _compute_priorities(scores, support)
        self._select_top_columns(priority, _N_EXTRA_COLUMNS + int(_SUPPORT_GROWTH_FACTOR * n_required))

    def is_violated(self, scores: Vector, l1_penalty: float) -> bool:
        """Return whether the score of a column outside the set exceeds τ = ``l1_penalty``."""
        excluded_scores = np.delete(scores, self.columns)
        return bool(excluded_scores.max(initial=0) > l1_penalty)
