"""The binary adversarial logistic loss, and the duality gap that certifies a solution.

Label j has the features xⱼ, the sign yⱼ = ±1 and the weight wⱼ. The model has the coefficients θ and the
intercept c, and a is the ridge penalty. With D the diagonal matrix of per-feature radii, an ℓ_p attack shifts
a score by at most N = ‖Dθ‖_q, where q is the dual exponent of p. The adversarial margin is mⱼ = yⱼ(xⱼ·θ + c)
− N. The primal objective P, the error probabilities π and the multiplier τ = ∂P/∂N are

    P = Σⱼ wⱼ log(1 + exp(−mⱼ)) + (a/2)‖θ‖²,    πⱼ = 1/(1 + exp mⱼ),    τ = Σⱼ wⱼπⱼ.

Any π in [0, 1]ⁿ with Σⱼ wⱼπⱼyⱼ = 0, and any v with ‖v‖_p ≤ τ, are dual feasible. Their dual objective is a
lower bound on P:

    Σⱼ wⱼ entropy(πⱼ) − ‖g − Dᵀv‖²/(2a),    g = Σⱼ wⱼπⱼyⱼxⱼ.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastadv._solvers.classification.labels import WeightedLabels
from fastadv._solvers.classification.numerics import MIN_EXPONENT, OBJECTIVE_RTOL, STEP_SIZES
from fastadv._threat import RadiiThreat
from fastadv._types import Vector

_TINY = 1e-300  # keeps a logarithm or a quotient finite
_MAX_PROBA = 1 - 2**-53  # the largest float64 under 1

_MAX_RESCALE_STEPS = 4  # Newton's method in one variable converges in a few steps
_MIN_SCALE_CHANGE = 0.02  # a smaller relative change is left to the next full Newton step
_MIN_SCALE_FACTOR = 0.1  # a model that must shrink further needs a new search direction


@dataclass(frozen=True)
class BinaryLoss:
    """The data that define P for one threat and penalty. ``sign`` is y and ``l2_penalty`` is a."""

    X: Any
    labels: WeightedLabels
    sign: Vector
    has_intercept: bool
    threat: RadiiThreat
    l2_penalty: float


class Iterate:
    """A model (θ, c), its ``scores`` xⱼ·θ + c of shape (n_rows,), and the quantities derived from them.

    ``max_shift`` is N and ``objective`` is P. ``margins`` is m, ``error_proba`` is π and ``curvature`` is
    wπ(1 − π), each of shape (n_labels,).
    """

    def __init__(self, loss: BinaryLoss, coef: Vector, intercept: float, scores: Vector) -> None:
        self.loss = loss
        self.coef = coef
        self.intercept = intercept
        self.scores = scores
        self.max_shift = float(loss.threat.compute_dual_norm(coef))
        self.margins = loss.sign * loss.labels.expand_rows(scores) - self.max_shift

        # Everything follows from exp(−|m|), the odds of the less likely class, which cannot overflow.
        negative_part = np.minimum(self.margins, 0)
        odds = np.exp(np.maximum(2 * negative_part - self.margins, MIN_EXPONENT))
        max_proba = 1 / (1 + odds)
        losses = np.log1p(odds) - negative_part
        self.objective = float(loss.labels.weight @ losses + loss.l2_penalty / 2 * (coef @ coef))
        # The maximum is 1 where m < 0 and the odds elsewhere, with no branch to mispredict.
        self.error_proba = np.maximum(odds, self.margins < 0) * max_proba
        self.curvature = loss.labels.weight * odds * max_proba**2

    @classmethod
    def from_coef(cls, loss: BinaryLoss, coef: Vector, intercept: float) -> Iterate:
        """Evaluate the model (``coef``, ``intercept``), computing its scores from X."""
        return cls(loss, coef, intercept, loss.X @ coef + intercept)

    @classmethod
    def from_intercept_only(cls, loss: BinaryLoss) -> Iterate:
        """Evaluate the optimal model among those whose coefficients are all zero."""
        n_rows, n_features = loss.X.shape
        intercept = 0.0
        if loss.has_intercept:
            log_class_weights = np.log(loss.labels.class_weight_sums)
            intercept = float(log_class_weights[1] - log_class_weights[0])
        return cls(loss, np.zeros(n_features), intercept, np.full(n_rows, intercept))

    @cached_property
    def norm_multiplier(self) -> float:
        """τ, the derivative of P with respect to N."""
        return float(self.loss.labels.weight @ self.error_proba)

    @cached_property
    def residuals(self) -> Vector:
        """wπy summed over each row's labels, shape (n_rows,)."""
        labels = self.loss.labels
        return labels.sum_by_row(labels.weight * self.error_proba * self.loss.sign)

    @cached_property
    def correlation(self) -> Vector:
        """g, the correlation of each column with the residuals, shape (n_features,)."""
        return self.residuals @ self.loss.X

    @cached_property
    def residual_sum(self) -> float:
        """−∂P/∂c, or 0 without an intercept."""
        return float(self.residuals.sum()) if self.loss.has_intercept else 0.0

    def _compute_dual_term(self, correlation: Vector, norm_multiplier: float) -> Vector:
        """Return the Dᵀv of the dual objective, for g = ``correlation`` and τ = ``norm_multiplier``."""
        threat = self.loss.threat
        radii = threat.radii
        if threat.norm != 2:
            return np.clip(correlation, -norm_multiplier * radii, norm_multiplier * radii)
        if self.max_shift > 0:
            return norm_multiplier / self.max_shift * radii**2 * self.coef
        correlation_norm = np.linalg.norm(correlation[threat.movable] / radii[threat.movable])
        perturbable_part = np.where(radii > 0, correlation, 0.0)
        if correlation_norm > norm_multiplier:
            return perturbable_part * (norm_multiplier / correlation_norm)
        return perturbable_part

    @cached_property
    def approximate_gap(self) -> float:
        """The relative duality gap, with a quadratic estimate of the intercept's part. It reuses g."""
        l2_penalty = self.loss.l2_penalty
        dual_term = self._compute_dual_term(self.correlation, self.norm_multiplier)
        dual_residual = self.correlation - dual_term - l2_penalty * self.coef
        coef_gap = (
            dual_residual @ dual_residual / (2 * l2_penalty)
            + self.norm_multiplier * self.max_shift
            - dual_term @ self.coef
        )
        intercept_gap = self.residual_sum**2 / (2 * self.curvature.sum())
        return float(coef_gap + intercept_gap) / self.objective

    @cached_property
    def gap(self) -> float:
        """The relative duality gap, (P − dual objective)/P.

        To satisfy Σⱼ wⱼπⱼyⱼ = 0, π is scaled down in the class with the larger sum of wπ.
        """
        loss = self.loss
        weight = loss.labels.weight
        excess_fraction = 2 * abs(self.residual_sum) / (self.norm_multiplier + abs(self.residual_sum))
        is_in_heavier_class = loss.sign * self.residual_sum > 0
        error_proba = self.error_proba * np.where(is_in_heavier_class, 1 - excess_fraction, 1.0)
        error_proba = np.clip(error_proba, _TINY, _MAX_PROBA)

        correlation = loss.labels.sum_by_row(weight * error_proba * loss.sign) @ loss.X
        dual_residual = correlation - self._compute_dual_term(correlation, float(weight @ error_proba))
        entropies = -(error_proba * np.log(error_proba) + (1 - error_proba) * np.log1p(-error_proba))
        dual_objective = weight @ entropies - dual_residual @ dual_residual / (2 * loss.l2_penalty)
        return float(np.clip(1 - dual_objective / self.objective, 0, 1))

    def search_line(self, step: Vector, intercept_step: float) -> Iterate:
        """Backtrack along the step until P does not increase, then ``rescale``.

        If no step size is accepted, this iterate is rescaled instead.
        """
        score_step = self.loss.X @ step + intercept_step
        for step_size in STEP_SIZES:
            coef = self.coef + step_size * step
            intercept = self.intercept + step_size * intercept_step
            trial = Iterate(self.loss, coef, intercept, self.scores + step_size * score_step)
            if trial.objective <= self.objective * (1 + OBJECTIVE_RTOL):
                return trial.rescale()
        return self.rescale()

    def rescale(self) -> Iterate:
        """Minimize P over a common factor of θ and c by Newton's method.

        The margins are proportional to that factor, so no product with X is needed.
        """
        loss = self.loss
        iterate = self
        for _ in range(_MAX_RESCALE_STEPS):
            penalty = loss.l2_penalty * (iterate.coef @ iterate.coef)
            negative_gradient = (loss.labels.weight * iterate.error_proba) @ iterate.margins - penalty
            curvature = iterate.curvature @ iterate.margins**2 + penalty + _TINY
            factor = 1 + negative_gradient / curvature
            if abs(factor - 1) < _MIN_SCALE_CHANGE or factor < _MIN_SCALE_FACTOR:
                break
            trial = Iterate(loss, factor * iterate.coef, factor * iterate.intercept, factor * iterate.scores)
            if trial.objective >= iterate.objective:
                break
            iterate = trial
        return iterate
