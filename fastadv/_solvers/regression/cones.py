"""The cone constraints ‖value‖ ≤ bound of the interior-point method, with their dual variables.

The dual variables are a ``subgradient`` and a ``dual_bound`` on its dual norm. After linearization about the
central path, the steps of every cone satisfy

    Δsubgradient = curvature·(Δvalue − value_offset) + coupling·Δdual_bound
    Δbound = bound_offset + coupling·(Δvalue − value_offset) − bound_sensitivity·Δdual_bound

An iteration calls ``linearize``, then ``compute_offsets`` and ``complete_direction`` once for each search
direction, and then ``take_step``.
"""

from typing import Any

import numpy as np

from fastadv._types import Array, Vector

_SIGNS = np.array([[1.0], [-1.0]])  # for the positive and the negative part


def _solve_complementary_pair(difference: Array, product: Any) -> tuple[Array, Array]:
    """Return the two positive numbers with the given ``difference`` and ``product``."""
    large = (np.abs(difference) + np.sqrt(difference**2 + 4 * product)) / 2
    small = product / large
    is_first = difference > 0
    return np.where(is_first, large, small), np.where(is_first, small, large)


class AbsoluteValueCone:
    """The elementwise constraints |value| ≤ bound, written as value = x⁺ − x⁻ and bound = x⁺ + x⁻.

    ``parts`` holds x⁺ and x⁻, and ``slacks`` holds their dual slacks, dual_bound ∓ subgradient. Both have
    shape (2, n_entries).
    """

    part_steps: Array
    slack_steps: Array

    def __init__(
        self, value: Vector, subgradient: Vector, dual_bound: Any, ratio: float, target: Any
    ) -> None:
        """Start near the given point, with part × slack = ``target``. ``ratio`` is a typical part / slack."""
        difference = np.maximum(_SIGNS * value, 0) - ratio * (dual_bound - _SIGNS * subgradient)
        self.parts, self.slacks = _solve_complementary_pair(difference, ratio * target)
        self.slacks /= ratio

    def linearize(self) -> None:
        """Compute the coefficients of the linearized equations at the current point."""
        parts = self.parts
        slacks = self.slacks
        self.value = parts[0] - parts[1]
        self.bound = parts[0] + parts[1]
        self.subgradient = (slacks[1] - slacks[0]) / 2
        self.dual_bound = (slacks[0] + slacks[1]) / 2
        self.products = np.einsum("sj,sj->j", parts, slacks)
        ratios = parts / slacks
        self.curvature = 1 / (ratios[0] + ratios[1])
        self.relative_ratios = ratios * self.curvature
        self.coupling = self.relative_ratios[0] - self.relative_ratios[1]
        self.bound_sensitivity = 4 * ratios[0] * self.relative_ratios[1]

    def compute_offsets(self, target: Any = None) -> tuple[Vector, Vector]:
        """Return value_offset and bound_offset for a step toward part × slack = ``target``.

        None selects the predictor step, toward zero. Otherwise Mehrotra's correction is included.
        """
        if target is None:
            self.offsets = -self.parts
        else:
            self.offsets = (target - self.part_steps * self.slack_steps) / self.slacks - self.parts
        self.value_offset = self.offsets[0] - self.offsets[1]
        return self.value_offset, self.offsets[0] + self.offsets[1]

    def complete_direction(self, value_step: Vector, dual_bound_step: Vector) -> float:
        """Compute the steps of the parts and slacks, and return 1 / (the maximum feasible step length)."""
        net_step = _SIGNS * (value_step - self.value_offset)
        self.part_steps = (
            self.offsets + self.relative_ratios * net_step - self.bound_sensitivity * dual_bound_step / 2
        )
        self.slack_steps = 2 * self.relative_ratios[::-1] * dual_bound_step - self.curvature * net_step
        part_inverse_step = -(self.part_steps / self.parts).min(initial=0)
        slack_inverse_step = -(self.slack_steps / self.slacks).min(initial=0)
        return max(part_inverse_step, slack_inverse_step)

    @property
    def subgradient_step(self) -> Vector:
        return (self.slack_steps[1] - self.slack_steps[0]) / 2

    def compute_products_after(self, step_length: float) -> Vector:
        """Compute the complementarity products after a step of length ``step_length``."""
        parts = self.parts + step_length * self.part_steps
        slacks = self.slacks + step_length * self.slack_steps
        return np.einsum("sj,sj->j", parts, slacks)

    def is_vanishing(self) -> Any:
        """Flag the entries that converge to zero: both parts decrease faster than their slacks."""
        return (self.part_steps / self.parts < self.slack_steps / self.slacks).all(0)

    def compute_entry_distances(self) -> Vector:
        """Estimate how far each entry is from becoming nonzero: its minimum slack over the RMS slack step."""
        min_slack = np.minimum(self.slacks, self.slacks + self.slack_steps).min(0)
        typical_step = np.sqrt(np.mean(self.slack_steps**2))
        return np.where(self.is_vanishing(), min_slack, 0.0) / typical_step

    def take_step(self, step_length: float) -> None:
        self.parts += step_length * self.part_steps
        self.slacks += step_length * self.slack_steps


def _compute_determinant(point: Vector) -> float:
    """Compute x₀² − ‖x₁‖² for ``point`` = (x₀, x₁), which is positive inside the second-order cone."""
    vector_norm = np.sqrt(point[1:] @ point[1:])
    return (point[0] - vector_norm) * (point[0] + vector_norm)


def _compose_from_eigenvalues(eigenvalues: Vector, axis: Vector) -> Vector:
    """Return (x₀, x₁) with x₀ ± ‖x₁‖ = ``eigenvalues``, and x₁ parallel to the unit vector ``axis``."""
    first, second = eigenvalues
    return np.concatenate([[first + second], (first - second) * axis]) / 2


def _reflect(point: Vector) -> Vector:
    """Map ``point`` = (x₀, x₁) to (x₀, −x₁)."""
    reflected = -point
    reflected[0] = point[0]
    return reflected


def _rotate_hyperbolic(axis: Vector, point: Vector) -> Vector:
    """Apply to ``point`` the hyperbolic rotation that maps (1, 0) to ``axis``, whose determinant is 1."""
    first_entry = axis @ point
    out = point + (point[0] + first_entry) / (1 + axis[0]) * axis
    out[0] = first_entry
    return out


class SecondOrderCone:
    """The second-order cone with Nesterov–Todd scaling. The methods match ``AbsoluteValueCone``.

    ``primal`` is (bound, value), and ``dual`` is (dual_bound, −subgradient). The curvature matrix is
    ``curvature``·I minus the outer product of ``rank_one`` with itself.
    """

    scaled_steps: tuple[Vector, Vector]

    def __init__(
        self, value: Vector, subgradient: Vector, dual_bound: float, ratio: float, target: float
    ) -> None:
        difference = value + ratio * subgradient
        vector_norm = np.linalg.norm(difference)
        axis = difference / vector_norm if vector_norm else difference
        first_entry = np.linalg.norm(value) - ratio * dual_bound
        parts, slacks = _solve_complementary_pair(first_entry + _SIGNS[:, 0] * vector_norm, ratio * target)
        self.primal = _compose_from_eigenvalues(parts, axis)
        self.dual = _compose_from_eigenvalues(slacks / ratio, axis)

    def linearize(self) -> None:
        primal = self.primal
        dual = self.dual
        self.bound = primal[:1]
        self.value = primal[1:]
        self.dual_bound = dual[:1]
        self.subgradient = -dual[1:]
        self.products = np.array([primal @ dual])

        primal_norm = np.sqrt(_compute_determinant(primal))
        dual_norm = np.sqrt(_compute_determinant(dual))
        self.norm_product = primal_norm * dual_norm
        self.axis = primal / primal_norm + _reflect(dual) / dual_norm
        self.axis /= np.sqrt(2 + 2 * self.products[0] / self.norm_product)
        self.scaling = np.sqrt(primal_norm / dual_norm)
        # The scaling maps both the primal and the dual point to this one.
        self.scaled_point = self.scaling * _rotate_hyperbolic(self.axis, dual)

        self.curvature = dual_norm / primal_norm
        denominator = 2 * self.axis[0] ** 2 - 1
        self.rank_one = np.sqrt(2 * self.curvature / denominator) * self.axis[1:]
        self.coupling = 2 * self.axis[0] / denominator * self.axis[1:]
        self.bound_sensitivity = np.array([1 / (self.curvature * denominator)])

    def compute_offsets(self, target: float | None = None) -> tuple[Vector, Vector]:
        scaled_point = self.scaled_point
        self.scaled_offset = -scaled_point
        self.offset = -self.primal
        if target is not None:
            first, second = self.scaled_steps
            correction = -(first[0] * second + second[0] * first)
            correction[0] = target - first @ second
            # Divide by ``scaled_point`` in the Jordan algebra of the cone.
            first_entry = _reflect(scaled_point) @ correction / self.norm_product
            quotient = (correction - first_entry * scaled_point) / scaled_point[0]
            quotient[0] = first_entry
            self.scaled_offset += quotient
            self.offset += self.scaling * _rotate_hyperbolic(self.axis, quotient)
        return self.offset[1:], self.offset[:1]

    def complete_direction(self, value_step: Vector, dual_bound_step: Vector) -> float:
        net_step = value_step - self.offset[1:]
        self.subgradient_step = (
            self.curvature * net_step
            - (self.rank_one @ net_step) * self.rank_one
            + self.coupling * dual_bound_step
        )
        bound_step = self.offset[0] + self.coupling @ net_step - self.bound_sensitivity * dual_bound_step
        self.primal_step = np.concatenate([bound_step, value_step])
        self.dual_step = np.concatenate([dual_bound_step, -self.subgradient_step])
        scaled = self.scaling * _rotate_hyperbolic(self.axis, self.dual_step)
        self.scaled_steps = (self.scaled_offset - scaled, scaled)
        # After rotating ``scaled_point`` to (1, 0), the inverse of the maximum step length is the negated
        # smallest eigenvalue of the step.
        scale = np.sqrt(self.norm_product)
        inverse_axis = _reflect(self.scaled_point) / scale
        steps = (_rotate_hyperbolic(inverse_axis, step) for step in self.scaled_steps)
        return max(np.sqrt(step[1:] @ step[1:]) - step[0] for step in steps) / scale

    def compute_products_after(self, step_length: float) -> Vector:
        primal = self.primal + step_length * self.primal_step
        dual = self.dual + step_length * self.dual_step
        return np.array([primal @ dual])

    def take_step(self, step_length: float) -> None:
        self.primal = self.primal + step_length * self.primal_step
        self.dual = self.dual + step_length * self.dual_step
