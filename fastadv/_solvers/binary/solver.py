"""The damped Newton solver for two classes, and its steps under an ℓ₂ threat.

The loss, its gradient and the duality gap are always exact, so an approximate Hessian affects only the number
of steps. The solver starts with fast, approximate Hessians, and falls back to accurate ones if it stalls.

With D the diagonal matrix of per-feature radii, the largest score shift under an ℓ₂ threat is N = ‖Dθ‖₂. It
is differentiable except at the *kink* Dθ = 0, where the model uses only the *fixed* features, those with zero
radius. Newton's method can converge to the kink even if the optimum is elsewhere.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastadv._backend.parallel import ParallelExecutor
from fastadv._solvers.binary.hessian import FastHessianCache, HessianCache
from fastadv._solvers.binary.lasso import iterate_proximal_newton
from fastadv._solvers.binary.loss import BinaryLoss, Iterate
from fastadv._solvers.classification.labels import CertifiedSolution, WeightedLabels
from fastadv._threat import RadiiThreat
from fastadv._types import Indices, Vector

_FIXED_FEATURE_TOL_FACTOR = 0.01  # the fraction of tol to which the fixed-feature model is solved


_MAX_FAST_STEPS = 40  # a well-conditioned solve takes 2 to 20 steps
_MAX_STALLS = 5  # more stalls mean that rounding error prevents progress
_STALL_RTOL = 1e-13  # a smaller relative change in the objective is rounding error
_ZERO_MODEL_LOSS = np.log(2)  # the weights sum to 1

type Model = tuple[Vector, float]  # the coefficients and the intercept


def iterate_l2_newton(iterate: Iterate, hessian_cache: HessianCache, tol: float) -> Iterator[Iterate]:
    """Yield the iterate after each Newton step, indefinitely. Most solves stay in the first loop."""
    while True:
        step, intercept_step = _compute_direction(iterate, hessian_cache)
        if _crosses_kink(iterate, step):
            break
        iterate = iterate.search_line(step, intercept_step)
        yield iterate

    # Restart from the optimal fixed-feature model. Every later step decreases the objective, so none can
    # return to the kink.
    iterate = _zero_perturbable_coef(iterate)
    yield iterate
    while not _is_optimal_on_fixed_columns(iterate, tol):
        iterate = iterate.search_line(
            *_compute_newton_step(iterate, hessian_cache, _get_fixed_columns(iterate))
        )
        yield iterate

    while True:
        iterate = iterate.search_line(*_compute_direction(iterate, hessian_cache))
        yield iterate


def _get_fixed_columns(iterate: Iterate) -> Indices:
    return np.flatnonzero(iterate.loss.threat.radii == 0)


def _compute_direction(iterate: Iterate, hessian_cache: HessianCache) -> tuple[Vector, float]:
    """Return the steps for the coefficients and the intercept.

    At the kink, step away from it if that decreases the loss, and otherwise optimize the fixed features.
    """
    radii = iterate.loss.threat.radii
    if iterate.max_shift > 0:
        return _compute_newton_step(iterate, hessian_cache, np.arange(len(radii)))
    scaled_correlation = np.divide(iterate.correlation, radii, out=np.zeros(len(radii)), where=radii > 0)
    if np.linalg.norm(scaled_correlation) > iterate.norm_multiplier:
        return _compute_step_from_kink(iterate, scaled_correlation), 0.0
    return _compute_newton_step(iterate, hessian_cache, _get_fixed_columns(iterate))


def _compute_newton_step(
    iterate: Iterate, hessian_cache: HessianCache, columns: Indices
) -> tuple[Vector, float]:
    """Return the Newton steps for the coefficients, nonzero only on ``columns``, and for the intercept.

    N has the gradient n = D²θ/N and the Hessian (D² − nnᵀ)/N. At the kink both are taken as zero.
    """
    loss = iterate.loss
    step = np.zeros(len(iterate.coef))
    if not len(columns):
        return step, 0.0
    coef = iterate.coef[columns]
    scaled_squared_radii = np.zeros(len(columns))
    norm_curvature = 0.0
    if iterate.max_shift > 0:
        scaled_squared_radii = loss.threat.radii[columns] ** 2 / iterate.max_shift
        norm_curvature = iterate.norm_multiplier / iterate.max_shift
    norm_gradient = scaled_squared_radii * coef
    hessian = hessian_cache.get_hessian(iterate, columns)
    hessian.set_penalty(
        norm_gradient, loss.l2_penalty + iterate.norm_multiplier * scaled_squared_radii, norm_curvature
    )

    negative_gradient = (
        iterate.correlation[columns] - loss.l2_penalty * coef - iterate.norm_multiplier * norm_gradient
    )
    solve = hessian.make_solver(np.ones(len(columns), dtype=bool))
    step[columns] = solve(negative_gradient - iterate.residual_sum * hessian.mean)
    return step, hessian.compute_intercept_step(iterate.residual_sum, step[columns])


def _compute_step_from_kink(iterate: Iterate, scaled_correlation: Vector) -> Vector:
    """Return the steepest descent step from the kink that minimizes the loss's quadratic approximation.

    ``scaled_correlation`` is D⁻¹ times ``iterate.correlation``, and zero on the fixed features.
    """
    loss = iterate.loss
    radii = loss.threat.radii
    correlation_norm = np.linalg.norm(scaled_correlation)
    direction = np.divide(
        scaled_correlation / correlation_norm, radii, out=np.zeros(len(radii)), where=radii > 0
    )
    # The direction has N = 1, which is subtracted from every margin.
    margin_slopes = loss.sign * loss.labels.expand_rows(loss.X @ direction) - 1
    curvature = iterate.curvature @ margin_slopes**2 + loss.l2_penalty * (direction @ direction)
    step_size = (correlation_norm - iterate.norm_multiplier) / curvature
    return step_size * direction


def _crosses_kink(iterate: Iterate, step: Vector) -> bool:
    """Return whether ``step`` rotates Dθ by 90 degrees or more."""
    threat = iterate.loss.threat
    return iterate.max_shift > 0 and bool(
        threat.compute_sensitivity(iterate.coef) @ threat.compute_sensitivity(iterate.coef + step) <= 0
    )


def _zero_perturbable_coef(iterate: Iterate) -> Iterate:
    """Return ``iterate`` with zero coefficients on all features that have a positive radius."""
    loss = iterate.loss
    coef = np.where(loss.threat.radii == 0, iterate.coef, 0.0)
    if not coef.any():
        return Iterate.from_intercept_only(loss).rescale()
    return Iterate.from_coef(loss, coef, iterate.intercept).rescale()


def _is_optimal_on_fixed_columns(iterate: Iterate, tol: float) -> bool:
    """Test convergence on the fixed features. By strong convexity, the gradient bounds the suboptimality."""
    l2_penalty = iterate.loss.l2_penalty
    negative_gradient = (iterate.correlation - l2_penalty * iterate.coef)[_get_fixed_columns(iterate)]
    return bool(
        negative_gradient @ negative_gradient / l2_penalty
        <= _FIXED_FEATURE_TOL_FACTOR * tol * iterate.objective
    )


class _ConvergenceMonitor:
    """Tracks the latest and best iterates of a solve. A stall improves neither the objective nor the gap."""

    def __init__(self, start: Iterate) -> None:
        self.latest = start
        self.best = start
        self.n_steps = 0
        self.n_stalls = 0

    def record(self, iterate: Iterate) -> None:
        is_unchanged = abs(iterate.objective / self.latest.objective - 1) < _STALL_RTOL
        if is_unchanged and iterate.approximate_gap > self.best.approximate_gap / 2:
            self.n_stalls += 1
        is_lower = iterate.objective < self.best.objective * (1 - _STALL_RTOL)
        if is_lower or iterate.approximate_gap < self.best.approximate_gap:
            self.best = iterate
        self.latest = iterate
        self.n_steps += 1

    def is_certified(self, tol: float) -> bool:
        # Under a very large penalty the zero model is within tol, but its scores do not rank the rows.
        if self.n_steps == 0 and not self.latest.coef.any():
            return False
        return self.latest.approximate_gap <= tol and self.latest.gap <= tol

    @property
    def needs_fallback(self) -> bool:
        return self.n_stalls > 0 or self.n_steps > _MAX_FAST_STEPS


class BinarySolver:
    """Solves the binary problem on fixed data for a sequence of threats and penalties, with warm starts."""

    def __init__(
        self, X: Any, labels: WeightedLabels, has_intercept: bool, workers: ParallelExecutor
    ) -> None:
        self.X = X
        self.labels = labels
        self.has_intercept = has_intercept
        self.sign = 2.0 * labels.class_index - 1
        self.hessian_cache: HessianCache = FastHessianCache(X, has_intercept, workers)
        self.last_solution: Model | None = None
        self.solutions_by_radius: dict[float, Model] = {}

    def solve(
        self, threat: RadiiThreat, l2_penalty: float, tol: float, iterations: Iterable[int]
    ) -> CertifiedSolution:
        """Minimize to the relative duality gap ``tol``, with one step per item of ``iterations``."""
        loss = BinaryLoss(self.X, self.labels, self.sign, self.has_intercept, threat, l2_penalty)
        radius = float(threat.radii.sum())
        monitor = _ConvergenceMonitor(self._choose_warm_start(loss, radius))
        self._minimize(monitor, tol, iterations)
        best = monitor.best
        self.last_solution = (best.coef, best.intercept)
        self.solutions_by_radius[radius] = self.last_solution
        return CertifiedSolution(best.coef[None], np.array([best.intercept]), best.gap, monitor.n_steps)

    def _choose_warm_start(self, loss: BinaryLoss, radius: float) -> Iterate:
        """Return the better of the last solution and the last one at ``radius``, or the intercept-only model.

        The scores are recomputed from X, because each solve would amplify the rounding error in reused
        scores.
        """
        models = [
            model for model in (self.last_solution, self.solutions_by_radius.get(radius)) if model is not None
        ]
        starts = [Iterate.from_coef(loss, *model) for model in models]
        start = min(starts, key=lambda start: start.objective, default=None)
        if start is None or start.objective > _ZERO_MODEL_LOSS:
            start = Iterate.from_intercept_only(loss)
        return start.rescale()

    def _minimize(self, monitor: _ConvergenceMonitor, tol: float, iterations: Iterable[int]) -> None:
        steps = self._iterate_newton(monitor.latest, tol)
        for _ in iterations:
            if monitor.is_certified(tol) or monitor.n_stalls > _MAX_STALLS:
                return
            if monitor.needs_fallback and isinstance(self.hessian_cache, FastHessianCache):
                steps = self._fall_back(monitor.latest, tol)
            try:
                monitor.record(next(steps))
            except np.linalg.LinAlgError:
                monitor.record(monitor.latest)
                steps = self._fall_back(monitor.latest, tol)

    def _iterate_newton(self, start: Iterate, tol: float) -> Iterator[Iterate]:
        """Return an infinite iterator over the iterates that follow ``start``."""
        threat = start.loss.threat
        if threat.norm == 2 or not len(threat.movable):
            return iterate_l2_newton(start, self.hessian_cache, tol)
        return iterate_proximal_newton(start, self.hessian_cache)

    def _fall_back(self, start: Iterate, tol: float) -> Iterator[Iterate]:
        """Restart with more accurate Hessians. Later solves keep them, since X is the same."""
        self.hessian_cache = self.hessian_cache.increase_precision()
        return self._iterate_newton(start, tol)
