"""The convex program of adversarial regression, and the dual lower bound on its minimum.

With rows xⱼ, targets yⱼ, weights wⱼ, attack radius ε and column radii e, the program minimizes

    Σⱼ wⱼ(|rⱼ| + ε‖e∘θ‖)² + ridge·‖θ‖₂²,    rⱼ = yⱼ − xⱼ·θ − c,

over the coefficients θ and the intercept c. Here ∘ is the elementwise product, and ‖·‖ is the dual of the
attack norm: ℓ2 for an ℓ2 attack, and ℓ1 for an ℓ∞ attack.

Any multipliers u of the rows give a lower bound. Let g = Xᵀ(w∘u). For a floor β ≥ 0, let tⱼ = max(|uⱼ|, β)
and τ = ε Σ wⱼtⱼ. Then, for any v whose attack norm is at most τ,

    minimum ≥ (Σ wⱼuⱼyⱼ)² / (Σ wⱼtⱼ² + ‖S‖₂²/ridge),    S = g − e∘v.

The optimal β solves ridge·β = ε‖e∘S‖. If ridge is zero, the dual residual S must be zero.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import norm

from fastadv._solvers.design import take_columns
from fastadv._threat import RadiiThreat
from fastadv._types import Indices, Mask, Matrix, Vector


@dataclass(frozen=True)
class ConeProgram:
    """The data of the program in the module docstring. The radii e are ``threat.radii``.

    X is a float64 array or CSR matrix of shape (n_rows, n_features). The weights are positive, and their sum
    over all training rows is 1. With an intercept, y is centered. ``PreprocessedDesign`` defines
    ``column_rms`` and ``is_nearly_fixed``. ``diagonal_shift`` is added to the Newton matrix to make it
    nonsingular.
    """

    X: Any
    y: Vector
    weight: Vector
    epsilon: float
    ridge: float
    threat: RadiiThreat
    has_intercept: bool
    column_rms: Vector
    is_nearly_fixed: Mask
    diagonal_shift: Vector

    @property
    def is_l1(self) -> bool:
        """Whether the dual norm is ℓ1, which makes the solution sparse."""
        return self.threat.norm != 2

    def compute_max_shift(self, coef: Vector) -> Any:
        """Compute ε‖e∘θ‖, the largest change that the attack can cause in a prediction."""
        return self.epsilon * self.threat.compute_dual_norm(coef)

    def compute_residuals(self, coef: Vector, intercept: float) -> Vector:
        residual = self.y - self.X @ coef
        residual -= intercept
        return residual

    def compute_objective(self, coef: Vector, residual: Vector) -> Any:
        attacked_error = np.abs(residual)
        attacked_error += self.compute_max_shift(coef)
        return (self.weight * attacked_error) @ attacked_error + self.ridge * (coef @ coef)

    def select_rows(self, rows: Indices) -> ConeProgram:
        return replace(self, X=self.X[rows], y=self.y[rows], weight=self.weight[rows])

    def select_columns(self, columns: Indices) -> ConeProgram:
        return replace(
            self,
            X=take_columns(self.X, columns),
            threat=RadiiThreat(self.threat.radii[columns], self.threat.norm),
            column_rms=self.column_rms[columns],
            is_nearly_fixed=self.is_nearly_fixed[columns],
            diagonal_shift=self.diagonal_shift[columns],
        )


@dataclass(frozen=True)
class Quadratic:
    """The function φ(x) = ½ xᵀ·hessian·x − linear·x of x = (θ, c, t), where t ≥ ‖e∘θ‖."""

    hessian: Matrix
    linear: Vector


@dataclass(frozen=True)
class PrimalDualPoint:
    """A primal-dual point: the coefficients θ, the intercept c and the Lagrange multipliers.

    ``dual`` is u, of shape (n_rows,). At the optimum, uⱼ = sign(rⱼ)(|rⱼ| + ε‖e∘θ‖) wherever rⱼ ≠ 0.
    ``subgradient`` is the multiplier v of the norm, of shape (n_features,). At the optimum, Xᵀ(w∘u) = ridge·θ
    + e∘v.
    """

    coef: Vector
    intercept: float
    dual: Vector
    subgradient: Vector

    def select_columns(self, columns: Indices) -> PrimalDualPoint:
        return PrimalDualPoint(self.coef[columns], self.intercept, self.dual, self.subgradient[columns])

    def expand_columns(self, columns: Indices, n_features: int) -> PrimalDualPoint:
        """Invert ``select_columns``, with zeros for the features outside ``columns``."""
        coef = np.zeros(n_features)
        coef[columns] = self.coef
        subgradient = np.zeros(n_features)
        subgradient[columns] = self.subgradient
        return PrimalDualPoint(coef, self.intercept, self.dual, subgradient)


# About five steps are typical. Every β gives a valid bound, so stopping early only weakens the bound.
_MAX_NEWTON_STEPS = 100
_ROOT_TOL = 1e-14  # the rounding error of an equation whose terms sum to 1


class _SoftThresholdResidual:
    """The dual residual S when v is g/e clipped at τ, with ``magnitudes`` = |g|.

    This covers ℓ∞ attacks, and ℓ2 attacks after g is replaced by its norm.
    """

    def __init__(self, program: ConeProgram, magnitudes: Vector, radii: Vector) -> None:
        self.ridge_per_epsilon = program.ridge / program.epsilon
        self.magnitudes = magnitudes
        self.radii = radii
        # If the k largest ratios |gᵢ|/eᵢ exceed τ, then ‖e∘S‖₁ = cumulative_products[k] −
        # τ·cumulative_squares[k].
        order = np.argsort(-magnitudes / radii)
        self.cumulative_products = np.cumsum((magnitudes * radii)[order])
        self.cumulative_squares = np.cumsum(radii[order] ** 2)

    def solve_floor(self, tau_offset: float, tau_slope: float) -> Any:
        """Return the optimal β when τ = tau_offset + tau_slope·β."""
        denominators = tau_slope * self.cumulative_squares + self.ridge_per_epsilon
        candidates = (self.cumulative_products - tau_offset * self.cumulative_squares) / denominators
        return max(0.0, candidates.max(initial=0))

    def compute_magnitudes(self, dual_bound: float, floor: float) -> Vector:
        """Return |S| at τ = ``dual_bound`` and β = ``floor``."""
        return np.maximum(self.magnitudes - dual_bound * self.radii, 0)


class _DampedResidual:
    """The dual residual S for an ℓ2 attack with unequal radii and a ridge penalty.

    Here v = e∘g / (e² + μ), with the damping μ = ridge·β/(ετ).
    """

    def __init__(self, program: ConeProgram, magnitudes: Vector, radii: Vector) -> None:
        self.ridge_per_epsilon = program.ridge / program.epsilon
        self.magnitudes = magnitudes
        self.radii = radii
        self.scaled_magnitudes = radii * magnitudes
        self.squared_radii = radii**2

    def _compute_subgradient(self, damping: float) -> Vector:
        return self.scaled_magnitudes / (self.squared_radii + damping)

    def solve_floor(self, tau_offset: float, tau_slope: float) -> Any:
        """Return the optimal β when τ = tau_offset + tau_slope·β.

        The condition ‖v‖ = τ becomes tau_offset/‖v‖ + tau_slope·μ·ε/ridge = 1. As in the trust-region
        subproblem, the left side is concave in μ, so Newton's method converges from below.
        """
        damping = 0.0
        for _ in range(_MAX_NEWTON_STEPS):
            subgradient = self._compute_subgradient(damping)  # v
            subgradient_norm = norm(subgradient, check_finite=False)
            if subgradient_norm == 0:
                break
            equation_error = 1 - tau_offset / subgradient_norm - tau_slope * damping / self.ridge_per_epsilon
            if not equation_error > _ROOT_TOL:
                break
            direction = subgradient / subgradient_norm
            decay_rate = direction @ (direction / (self.squared_radii + damping))  # −∂ log‖v‖ / ∂μ
            damping += equation_error / (
                tau_offset / subgradient_norm * decay_rate + tau_slope / self.ridge_per_epsilon
            )
        return damping * subgradient_norm / self.ridge_per_epsilon

    def compute_magnitudes(self, dual_bound: float, floor: float) -> Vector:
        subgradient = self._compute_subgradient(self.ridge_per_epsilon * floor / dual_bound)
        return self.magnitudes - self.radii * subgradient / max(1, np.linalg.norm(subgradient) / dual_bound)


def _make_dual_residual(
    program: ConeProgram, magnitudes: Vector, radii: Vector, min_dual_bound: float
) -> _SoftThresholdResidual | _DampedResidual:
    """Choose the formula for S, given |g| and e on the movable columns and a lower bound on τ."""
    if program.is_l1:
        # For every β, S is zero on the other columns.
        violating = np.flatnonzero(magnitudes > min_dual_bound * radii)
        return _SoftThresholdResidual(program, magnitudes[violating], radii[violating])
    if program.ridge and radii.min() < radii.max():
        return _DampedResidual(program, magnitudes, radii)
    return _SoftThresholdResidual(program, np.linalg.norm(magnitudes / radii) * radii[:1], radii[:1])


def compute_lower_bound(program: ConeProgram, dual: Vector, correlation: Vector) -> float:
    """Compute the lower bound at the optimal β, for u = ``dual`` and g = ``correlation``."""
    epsilon = program.epsilon
    ridge = program.ridge
    threat = program.threat
    fixed_correlation = correlation[threat.radii == 0]
    if not ridge and fixed_correlation.any():
        return 0.0
    min_dual_bound = epsilon * (program.weight @ np.abs(dual))
    movable = threat.movable
    dual_residual = _make_dual_residual(
        program, np.abs(correlation[movable]), threat.radii[movable], min_dual_bound
    )

    # Newton's method decreases β until the set of rows with |uⱼ| ≤ β stops changing. Every iterate is dual
    # feasible.
    floor = np.inf
    magnitudes = np.abs(dual)  # only the rows with |uⱼ| ≤ β
    weight = program.weight
    weight_below = weight.sum()
    sum_above = 0.0  # Σ wⱼtⱼ over the other rows
    sum_of_squares = 0.0  # Σ wⱼtⱼ² over them
    while weight_below or ridge:
        floor = min(floor, dual_residual.solve_floor(epsilon * sum_above, epsilon * weight_below))
        is_above = magnitudes > floor
        if not is_above.any():
            break
        # Multiplying by a mask is faster than indexing with it.
        weighted_above = weight * magnitudes * is_above
        sum_above += weighted_above.sum()
        sum_of_squares += float(weighted_above @ magnitudes)
        below = np.flatnonzero(~is_above)
        magnitudes = magnitudes[below]
        weight = weight[below]
        weight_below = weight.sum()

    sum_of_squares += weight_below * floor**2
    if ridge:
        excess = dual_residual.compute_magnitudes(epsilon * (sum_above + weight_below * floor), floor)
        sum_of_squares += (excess @ excess + fixed_correlation @ fixed_correlation) / ridge
    if not sum_of_squares > 0:
        return 0.0
    dual_dot_y = (program.weight * dual) @ program.y
    return float(dual_dot_y**2 / sum_of_squares)
