"""Threat models: the sets of perturbations that an attacker may add to a row.

A ``Threat`` is the same for every row. It is a k × d matrix D, whose rows are the perturbation directions,
and a norm p. The attacker adds Dᵀu to a row, for any perturbation coefficients u with ‖u‖_p ≤ ε. That
changes the prediction of a linear model with coefficients θ by at most ε‖Dθ‖_q, where q is the dual norm
of p. The vector Dθ is called the sensitivity.

A ``RowwiseThreat`` has a separate perturbation set for each row. Its methods work on the movable columns
only: ``values`` has shape (n_rows, n_movable), with NaN for a missing value, and ``slopes`` holds the
derivatives of a model's outputs with respect to those columns.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from fastadv._data.tables import get_column_values, take_columns, to_dense
from fastadv._types import Array, Indices, Mask, Matrix, Vector
from fastadv._validation.labels import factorize

# Radii within this relative tolerance are equal. It allows for the rounding of a division by column scales.
_EQUAL_RADII_RTOL = 1e-12
# A singular value below this fraction of the largest is rounding error.
_RANK_RTOL = 1e-13
# If the smallest singular value exceeds this fraction of the largest, the rank is full without equilibration.
_FULL_RANK_RTOL = 1e-7
# Lower bound on a principal radius, relative to the largest, so that none rounds to zero.
_MIN_RELATIVE_RADIUS = 1e-20
# A change within this relative tolerance of a whole step reaches it: 0.29 * 100 is 28.999999999999996.
_WHOLE_STEP_RTOL = 1e-12
# Bisection halves its bracket this many times, which exhausts the precision of float64.
_N_BISECTIONS = 60


class Threat(ABC):
    """A perturbation set at ε = 1. The arguments of the methods may be stacked along leading axes."""

    norm: float

    @property
    @abstractmethod
    def movable(self) -> Indices:
        """The indices of the features that the attacker can change."""

    @abstractmethod
    def compute_sensitivity(self, coef: Array) -> Array:
        """Return Dθ for θ = ``coef``: the change of the prediction along each perturbation direction."""

    @abstractmethod
    def compute_perturbation(self, perturbation_coef: Array) -> Array:
        """Return the perturbation Dᵀu of a row, for u = ``perturbation_coef``."""

    @abstractmethod
    def rescale(self, scales: Vector) -> Threat:
        """Return the equivalent threat for the columns X / ``scales``."""

    @property
    def ball_radius(self) -> float | None:
        """The radius if the threat is an isotropic ℓ₂ ball over all features, and otherwise None."""
        return None

    def compute_dual_norm(self, coef: Array) -> Any:
        """Return ‖Dθ‖_q for θ = ``coef``: the maximum change of a prediction at ε = 1."""
        return np.linalg.norm(self.compute_sensitivity(coef), 2 if self.norm == 2 else 1, axis=-1)

    def compute_worst_case_perturbation(self, coef: Array) -> Array:
        """Return the perturbation coefficients u, of unit norm, that maximize the prediction of ``coef``."""
        sensitivity = self.compute_sensitivity(coef)
        if self.norm != 2:
            return np.sign(sensitivity)
        sensitivity_norm = np.linalg.norm(sensitivity, axis=-1, keepdims=True)
        return sensitivity / np.where(sensitivity_norm > 0, sensitivity_norm, 1)


@dataclass(frozen=True, eq=False)
class RadiiThreat(Threat):
    """A radius for each feature, so that D is diagonal. A radius of zero fixes its feature."""

    radii: Vector
    norm: float

    @cached_property
    def movable(self) -> Indices:
        return np.flatnonzero(self.radii)

    @cached_property
    def ball_radius(self) -> float | None:
        max_radius = float(self.radii.max())
        is_isotropic = self.radii.min() >= (1 - _EQUAL_RADII_RTOL) * max_radius
        return max_radius if self.norm == 2 and is_isotropic else None

    def compute_sensitivity(self, coef: Array) -> Array:
        return coef * self.radii

    def compute_perturbation(self, perturbation_coef: Array) -> Array:
        return perturbation_coef * self.radii

    def rescale(self, scales: Vector) -> RadiiThreat:
        return RadiiThreat(self.radii / scales, self.norm)


@dataclass(frozen=True, eq=False)
class DirectionsThreat(Threat):
    """Linear combinations of the rows of D, within an ℓ₂ budget. The rows may be linearly dependent."""

    directions: Matrix
    norm = 2.0

    @cached_property
    def movable(self) -> Indices:
        return np.flatnonzero(self.directions.any(axis=0))

    def _compute_rank(self) -> int:
        """Return the rank of D after normalizing its columns and rows, so that units do not affect it."""
        column_norms = np.linalg.norm(self.directions, axis=0)
        equilibrated = self.directions / np.where(column_norms > 0, column_norms, 1)
        equilibrated = equilibrated[equilibrated.any(axis=1)]
        singular_values = np.linalg.svd(
            equilibrated / np.linalg.norm(equilibrated, axis=1, keepdims=True), compute_uv=False
        )
        return int(np.count_nonzero(singular_values > _RANK_RTOL * singular_values[0]))

    @cached_property
    def principal_axes(self) -> tuple[Vector, Matrix]:
        """Positive radii (rank,) and orthonormal axes (rank, n_features) that define the same threat."""
        _, radii, axes = np.linalg.svd(self.directions[:, self.movable], full_matrices=False)
        rank = len(radii) if radii[-1] > _FULL_RANK_RTOL * radii[0] else self._compute_rank()
        padded = np.zeros((rank, self.directions.shape[1]))
        padded[:, self.movable] = axes[:rank]
        return np.maximum(radii[:rank], _MIN_RELATIVE_RADIUS * radii[0]), padded

    def compute_sensitivity(self, coef: Array) -> Array:
        return coef @ self.directions.T

    def compute_perturbation(self, perturbation_coef: Array) -> Array:
        return perturbation_coef @ self.directions

    def rescale(self, scales: Vector) -> DirectionsThreat:
        return DirectionsThreat(self.directions / scales)


class RowwiseThreat(ABC):
    """A separate perturbation set for each row. A missing value cannot be perturbed."""

    movable: Indices

    @abstractmethod
    def compute_max_increase(self, values: Matrix, slopes: Matrix, epsilon: float) -> Matrix:
        """Return each output's maximum increase, (n_rows, n_outputs). ``slopes`` has a row per output."""

    @abstractmethod
    def compute_worst_case_values(self, values: Matrix, slopes: Matrix, epsilon: float) -> Matrix:
        """Return the perturbed ``values`` that maximize an output. ``slopes`` has the shape of ``values``."""

    @abstractmethod
    def compute_required_epsilon(self, values: Matrix, slopes: Vector, required_increase: Vector) -> Vector:
        """Return each row's ε beyond which one output can increase by more than ``required_increase``."""

    @abstractmethod
    def sum_contributions(self, values: Matrix, slopes: Vector, epsilon: float) -> Vector:
        """Return each direction's contribution to one output's maximum absolute change, summed over rows."""

    @abstractmethod
    def get_enclosing_radii(self, max_abs_values: Vector) -> RadiiThreat:
        """Return radii that cover the perturbations of values of magnitude up to ``max_abs_values``."""


def read_levels(X: Any, column: int) -> tuple[list[Any], Indices]:
    """Return the distinct values in ``column`` of ``X``, and each row's index among them (−1 if missing)."""
    entries = take_columns(X, np.array([column]))
    levels, codes = factorize(to_dense(entries) if sparse.issparse(entries) else entries, "X")
    return levels.tolist(), codes.ravel()


def _check_comparable(stated: list[Any], observed: list[Any], description: str) -> None:
    """Reject text stated for a numeric column, and the reverse, which would silently match no row."""
    stated_kinds = {isinstance(level, str) for level in stated if level is not None}
    observed_kinds = {isinstance(level, str) for level in observed}
    if observed_kinds and not stated_kinds <= observed_kinds:
        raise ValueError(f"{description} has {stated!r}, but that column has values such as {observed[0]!r}.")


@dataclass(frozen=True, eq=False)
class RowCondition:
    """An entry of a ``Move``'s ``where``: ``movable_column`` changes only if ``column`` is in ``levels``."""

    movable_column: int
    column: int
    name: Any  # of ``column``, for error messages
    levels: list[Any]

    @property
    def description(self) -> str:
        return f"where[{self.name!r}]"

    def match_rows(self, X: Any) -> Mask:
        """Return which rows of ``X`` satisfy the condition."""
        observed, codes = read_levels(X, self.column)
        _check_comparable(self.levels, observed, self.description)
        is_match: Mask = np.array([level in self.levels for level in [*observed, None]])
        return is_match[codes]


@dataclass(frozen=True, eq=False)
class ColumnSwap:
    """The ``Swap`` of one column of X."""

    column: int
    name: Any  # of ``column``, for error messages
    levels: list[Any] | None  # all the levels that a row can change to. None means every known level.
    transitions: dict[Any, list[Any]] | None = None  # the targets of each level, if they differ by level

    @property
    def description(self) -> str:
        return f"The Swap of column {self.name!r}"

    @property
    def stated_levels(self) -> list[Any]:
        return [*(self.levels or []), *(self.transitions or [])]

    def find_targets(self, X: Any, known_levels: list[Any] | None = None) -> tuple[list[Any], Mask]:
        """Return the target levels, and whether each row of ``X`` can change to each, (n_rows, n_levels).

        ``known_levels`` are all the levels of the column, and default to those in ``X``.
        """
        observed, codes = read_levels(X, self.column)
        _check_comparable(self.stated_levels, observed, self.description)
        if known_levels is None:
            known_levels = observed
        levels = known_levels if self.levels is None else self.levels
        # The extra last row, which the code −1 selects, is for missing values.
        is_allowed = np.zeros((len(observed) + 1, len(levels)), dtype=bool)
        for index, source in enumerate(observed):
            targets = set(levels if self.transitions is None else self.transitions.get(source, []))
            is_allowed[index] = [level in targets and level != source for level in levels]
        return levels, is_allowed[codes]


@dataclass(frozen=True, eq=False)
class BoxThreat(RowwiseThreat):
    """The ``Move`` and ``Swap`` of each feature. Each value varies independently, so a row's set is a box.

    ``movable`` and the methods that take ``values`` cover the features with a ``Move``, and not ``swaps``.
    """

    n_features: int
    movable: Indices
    down: Vector
    up: Vector
    is_relative: Mask
    lower: Vector
    upper: Vector
    is_integer: Mask
    conditions: tuple[RowCondition, ...] = ()
    swaps: tuple[ColumnSwap, ...] = ()

    @classmethod
    def from_radii(cls, threat: RadiiThreat) -> Self:
        """Return the boxes that are equivalent to the ℓ∞ radii of ``threat``."""
        radii = threat.radii[threat.movable]
        all_false = np.zeros(len(radii), dtype=bool)
        unbounded = np.full(len(radii), np.inf)
        return cls(
            len(threat.radii), threat.movable, radii, radii, all_false, -unbounded, unbounded, all_false
        )

    @property
    def has_conditions(self) -> bool:
        return bool(self.conditions)

    @cached_property
    def columns(self) -> Indices:
        """The ascending indices of the features with a ``Move`` or a ``Swap``."""
        return np.union1d(self.movable, [swap.column for swap in self.swaps]).astype(np.intp)

    @property
    def is_centered(self) -> bool:
        """Whether every box is centered on its row, and grows in proportion to ε."""
        is_bounded = np.isfinite(self.lower).any() or np.isfinite(self.upper).any()
        is_discrete = self.is_integer.any() or self.swaps
        return np.array_equal(self.down, self.up) and not (is_bounded or is_discrete)

    def read_values(self, X: Any) -> Matrix:
        """Return the ``movable`` columns of ``X``, with NaN where a value is missing or fails ``where``."""
        if not len(self.movable):
            return np.empty((X.shape[0], 0))
        values = to_dense(get_column_values(X, self.movable))
        if self.conditions:
            values = values.copy()
        for condition in self.conditions:
            index = np.searchsorted(self.movable, condition.movable_column)
            values[~condition.match_rows(X), index] = np.nan
        return values

    def _round_to_steps(self, changes: Matrix) -> Matrix:
        """Round the nonnegative ``changes`` down to whole steps in the integer columns."""
        if not self.is_integer.any():
            return changes
        return np.where(self.is_integer, np.floor(changes * (1 + _WHOLE_STEP_RTOL)), changes)

    def _compute_step_units(self, values: Matrix) -> Matrix:
        return np.where(self.is_relative, np.abs(values), 1.0)

    def compute_bounds(self, values: Matrix, epsilon: float | Matrix) -> tuple[Matrix, Matrix]:
        """Return the minimum and the maximum that each entry of ``values`` can reach at ``epsilon``.

        ``epsilon`` is a number, or has shape (n_rows, 1).
        """
        steps: Matrix = epsilon * self._compute_step_units(values)
        decreased: Matrix = np.maximum(values - self.down * steps, self.lower)
        increased: Matrix = np.minimum(values + self.up * steps, self.upper)
        # A value that is already outside its bounds may stay where it is.
        low = np.minimum(values, decreased)
        high = np.maximum(values, increased)
        if self.is_integer.any():
            max_decrease, max_increase = self.compute_max_changes(values, epsilon)
            low = np.where(self.is_integer, values - max_decrease, low)
            high = np.where(self.is_integer, values + max_increase, high)
        return low, high

    def _compute_rates_and_limits(self, values: Matrix, is_up: Mask | bool) -> tuple[Matrix, Matrix]:
        """Return each value's change per unit of ε, and its distance to the bound, in direction ``is_up``."""
        rates = np.where(is_up, self.up, self.down) * self._compute_step_units(values)
        limits = np.where(is_up, self.upper - values, values - self.lower)
        # fmax replaces the NaN of a missing value by 0.
        return np.fmax(rates, 0), self._round_to_steps(np.fmax(limits, 0))

    def compute_max_changes(self, values: Matrix, epsilon: float | Matrix) -> tuple[Matrix, Matrix]:
        """Return the maximum decrease and increase of each entry of ``values`` at ``epsilon``.

        Subtracting ``values`` from ``compute_bounds`` would lose precision to cancellation.
        """
        decrease_rates, decrease_limits = self._compute_rates_and_limits(values, False)
        increase_rates, increase_limits = self._compute_rates_and_limits(values, True)
        max_decrease = np.minimum(self._round_to_steps(epsilon * decrease_rates), decrease_limits)
        max_increase = np.minimum(self._round_to_steps(epsilon * increase_rates), increase_limits)
        return max_decrease, max_increase

    def compute_max_increase(self, values: Matrix, slopes: Matrix, epsilon: float) -> Matrix:
        max_decrease, max_increase = self.compute_max_changes(values, epsilon)
        return max_increase @ np.maximum(slopes, 0).T + max_decrease @ np.maximum(-slopes, 0).T

    def compute_worst_case_values(self, values: Matrix, slopes: Matrix, epsilon: float) -> Matrix:
        low, high = self.compute_bounds(values, epsilon)
        return np.select([slopes > 0, slopes < 0], [high, low], values)

    def compute_required_epsilon(self, values: Matrix, slopes: Vector, required_increase: Vector) -> Vector:
        """Bisect for the ε of integer features. Their relaxation is too low by at most one step's ε."""
        rates, limits = self._compute_rates_and_limits(values, slopes > 0)
        low = self._invert_relaxed_increase(rates, limits, slopes, required_increase)
        if not self.is_integer.any():
            return low
        rows = np.flatnonzero(np.isfinite(low))
        rates, limits, required_increase = rates[rows], limits[rows], required_increase[rows]
        step_epsilons = np.divide(1, rates, out=np.zeros_like(rates), where=self.is_integer & (rates > 0))
        widths = step_epsilons.max(axis=1)
        for _ in range(_N_BISECTIONS):
            widths /= 2
            middle = low[rows] + widths
            changes = np.minimum(self._round_to_steps(middle[:, None] * rates), limits)
            is_too_small = changes @ np.abs(slopes) <= required_increase
            low[rows[is_too_small]] = middle[is_too_small]
        return low

    @staticmethod
    def _invert_relaxed_increase(
        rates: Matrix, limits: Matrix, slopes: Vector, required_increase: Vector
    ) -> Vector:
        """Invert the maximum increase Σ |slope|·min(ε·rate, limit), which is piecewise linear in ε.

        It has a breakpoint where a feature reaches its bound. It is concave, and so the minimum of the
        lines through its segments: it exceeds ``required_increase`` once all of those lines do.
        """
        affects_output = (rates > 0) & (slopes != 0)
        breakpoints = np.divide(limits, rates, out=np.zeros_like(limits), where=affects_output)
        order = np.argsort(breakpoints, axis=1)
        breakpoints = np.take_along_axis(breakpoints, order, axis=1)
        rates = np.take_along_axis(rates * np.abs(slopes), order, axis=1)

        # On segment i, the first i features are at their bounds and the others still change with ε.
        saturated_gain = np.cumulative_sum(rates * breakpoints, axis=1, include_initial=True)
        segment_slopes = np.cumulative_sum(rates[:, ::-1], axis=1, include_initial=True)[:, ::-1]
        remaining_gain = required_increase[:, None] - saturated_gain
        epsilons = np.divide(
            remaining_gain,
            segment_slopes,
            out=np.where(remaining_gain >= 0, np.inf, 0),
            where=segment_slopes > 0,
        )
        return epsilons.max(axis=1)

    def sum_contributions(self, values: Matrix, slopes: Vector, epsilon: float) -> Vector:
        max_decrease, max_increase = self.compute_max_changes(values, epsilon)
        upward = np.where(slopes > 0, max_increase, max_decrease) * np.abs(slopes)
        downward = np.where(slopes > 0, max_decrease, max_increase) * np.abs(slopes)
        is_upward = upward.sum(axis=1) >= downward.sum(axis=1)
        contributions = np.zeros(self.n_features)
        contributions[self.movable] = upward[is_upward].sum(axis=0) + downward[~is_upward].sum(axis=0)
        return contributions

    def get_enclosing_radii(self, max_abs_values: Vector) -> RadiiThreat:
        radii = np.zeros(self.n_features)
        radii[self.movable] = np.maximum(self.down, self.up) * self._compute_step_units(
            np.where(max_abs_values > 0, max_abs_values, 1)
        )
        return RadiiThreat(radii, np.inf)


@dataclass(frozen=True, eq=False)
class MissingValueThreat(RowwiseThreat):
    """Radii or directions for rows with missing values, each of which is treated as having slope zero."""

    threat: Threat
    movable: Indices

    @cached_property
    def _restricted_threat(self) -> Threat:
        """The threat restricted to the movable columns."""
        if isinstance(self.threat, DirectionsThreat):
            return DirectionsThreat(self.threat.directions[:, self.movable])
        assert isinstance(self.threat, RadiiThreat)
        return RadiiThreat(self.threat.radii[self.movable], self.threat.norm)

    @staticmethod
    def _mask_slopes(values: Matrix, slopes: Matrix) -> Matrix:
        return np.where(np.isnan(values), 0, slopes)

    def compute_max_increase(self, values: Matrix, slopes: Matrix, epsilon: float) -> Matrix:
        shifts = [
            self._restricted_threat.compute_dual_norm(self._mask_slopes(values, output_slopes))
            for output_slopes in slopes
        ]
        return epsilon * np.column_stack(shifts)

    def compute_worst_case_values(self, values: Matrix, slopes: Matrix, epsilon: float) -> Matrix:
        perturbation_coef = self._restricted_threat.compute_worst_case_perturbation(
            self._mask_slopes(values, slopes)
        )
        return values + epsilon * self._restricted_threat.compute_perturbation(perturbation_coef)

    def compute_required_epsilon(self, values: Matrix, slopes: Vector, required_increase: Vector) -> Vector:
        shifts = self._restricted_threat.compute_dual_norm(self._mask_slopes(values, slopes))
        return np.divide(
            required_increase, shifts, out=np.full(len(required_increase), np.inf), where=shifts > 0
        )

    def sum_contributions(self, values: Matrix, slopes: Vector, epsilon: float) -> Vector:
        masked_slopes = self._mask_slopes(values, slopes)
        row_contributions = self._restricted_threat.compute_sensitivity(
            masked_slopes
        ) * self._restricted_threat.compute_worst_case_perturbation(masked_slopes)
        totals: Vector = epsilon * row_contributions.sum(axis=0)
        if isinstance(self.threat, DirectionsThreat):
            return totals
        assert isinstance(self.threat, RadiiThreat)
        contributions = np.zeros(len(self.threat.radii))
        contributions[self.movable] = totals
        return contributions

    def get_enclosing_radii(self, max_abs_values: Vector) -> RadiiThreat:
        if isinstance(self.threat, DirectionsThreat):
            return RadiiThreat(np.linalg.norm(self.threat.directions, axis=0), 2.0)
        assert isinstance(self.threat, RadiiThreat)
        return self.threat
