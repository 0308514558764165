"""Adversarial regression for one target: the initial point and the choice of solution strategy.

The symbols are defined in program.py. The immune model is the ridge fit on the fixed columns alone, whose
predictions the attack cannot change. It is optimal for ε ≥ ε_max.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import scipy.linalg

from fastadv._solvers.design import center_columns
from fastadv._solvers.regression.convergence import ConvergenceMonitor, EvaluatedPoint
from fastadv._solvers.regression.interior_point import WARM_START_GAP_FACTOR, InteriorPointMethod
from fastadv._solvers.regression.newton import RidgeSystem, has_expensive_gram, is_wide
from fastadv._solvers.regression.preprocessing import PreprocessedDesign
from fastadv._solvers.regression.program import ConeProgram, PrimalDualPoint
from fastadv._solvers.regression.screening import SignScreening, is_tall, solve_with_working_set
from fastadv._solvers.working_set import WorkingSet
from fastadv._types import Indices, Matrix, Vector

_EXACT_FIT_RTOL = 1e-12  # residuals this small relative to the targets are rounding error
_CORRELATION_RTOL = 1e-14  # the relative rounding error of a column's inner product with the residuals
# Relative to the largest column scale. It keeps the penalty of the initial point from underflowing.
_MIN_RELATIVE_RADIUS = 1e-20


@dataclass(frozen=True)
class CertifiedModel:
    """A model on the original columns, with its relative duality gap and its iteration count."""

    coef: Vector
    intercept: float
    gap: float
    n_iter: int


def _rescale_multipliers(program: ConeProgram, epsilon: float, point: PrimalDualPoint) -> PrimalDualPoint:
    """Rescale the multipliers of ``point``, a solution at radius ``epsilon``, to ``program.epsilon``."""
    radius_ratio = program.epsilon / epsilon
    residual = program.compute_residuals(point.coef, point.intercept)
    dual = residual + (point.dual - residual) * radius_ratio
    return replace(point, dual=dual, subgradient=point.subgradient * radius_ratio)


class TargetSolver:
    """The solver for one target y, at any penalty and radius.

    Each solve is warm-started from the previous one, so small parameter changes are fastest. With
    ``cache_by_radius``, as in a grid search, the latest solution at each radius is also stored.
    """

    def __init__(
        self,
        preprocessed: PreprocessedDesign,
        y: Vector,
        tol: float,
        max_iter: int,
        *,
        cache_by_radius: bool = False,
    ) -> None:
        self.preprocessed = preprocessed
        self.design = preprocessed.design
        self.tol = tol
        self.max_iter = max_iter
        centered_y, means = center_columns(y[:, None], self.design.weight, self.design.has_intercept)
        self.y_mean = means[0]
        # θ is proportional to y, so y is scaled to a mean absolute value of 1.
        self.y_scale = float(self.design.weight @ np.abs(centered_y[:, 0]))
        self.y = centered_y[:, 0] / (self.y_scale or 1)
        self.correlation = (self.design.weight * self.y) @ self.design.X
        self.is_tall = is_tall(*self.design.X.shape)
        self.previous: tuple[float, PrimalDualPoint] | None = None  # The previous radius and its solution.
        self.cache_by_radius = cache_by_radius
        self.solutions_by_radius: dict[float, PrimalDualPoint] = {}
        self.immune_models: dict[float, tuple[PrimalDualPoint, float]] = {}

    def _fit_immune_model(self, ridge_alpha: float) -> tuple[PrimalDualPoint, float]:
        """Return the immune model for ``ridge_alpha``, and the smallest radius at which it is optimal."""
        if ridge_alpha in self.immune_models:
            return self.immune_models[ridge_alpha]
        fixed_span = self.preprocessed.fixed_span
        coef = np.zeros(self.design.X.shape[1])
        intercept = 0.0
        residual = self.y
        correlation = self.correlation
        if fixed_span is not None:
            coef[fixed_span.columns], residual = fixed_span.fit_ridge(
                self.y, ridge_alpha / self.design.total_weight
            )
            intercept = -float(fixed_span.mean @ coef[fixed_span.columns])
            correlation = (self.design.weight * residual) @ self.design.X
        point = PrimalDualPoint(coef, intercept, residual, np.zeros(len(coef)))
        self.immune_models[ridge_alpha] = (point, self._compute_epsilon_max(residual, correlation))
        return self.immune_models[ridge_alpha]

    def _compute_epsilon_max(self, residual: Vector, correlation: Vector) -> float:
        threat = self.preprocessed.threat
        mean_abs_residual = self.design.weight @ np.abs(residual)
        if not mean_abs_residual > _EXACT_FIT_RTOL:
            return 0.0
        # For a column in the span of the fixed columns, the correlation is only rounding error.
        is_significant = (
            np.abs(correlation) > _CORRELATION_RTOL * mean_abs_residual * self.preprocessed.column_rms
        )
        correlation = np.where(is_significant, correlation, 0.0)
        scores = correlation[threat.movable] / threat.radii[threat.movable]
        score_norm = scipy.linalg.norm(scores, threat.norm, check_finite=False)
        return float(score_norm / mean_abs_residual / self.preprocessed.max_radius)

    def compute_epsilon_max(self, ridge_alpha: float) -> float:
        """Return the smallest radius at which the immune model is optimal: ‖g/e‖ / Σ wⱼ|rⱼ| at that model."""
        return self._fit_immune_model(ridge_alpha)[1]

    @cached_property
    def _sign_screening(self) -> SignScreening:
        return SignScreening(self.design, self.y)

    def _get_cached_gram(self, program: ConeProgram) -> Matrix | None:
        """Return the ``cached_gram`` argument of ``RidgeSystem`` for ``program``, which may be None."""
        if has_expensive_gram(program.X):
            return self.design.column_gram
        if program.is_l1 or not is_wide(program.X):
            return None
        radii = program.threat.radii[~program.is_nearly_fixed]
        if program.ridge and radii.min() < radii.max():
            return None
        return self.preprocessed.row_gram

    def _compute_ridge_start(
        self, full_program: ConeProgram, columns: Indices | None = None, use_qr: bool = False
    ) -> PrimalDualPoint:
        """Compute an initial point on ``columns`` by ridge regression with the penalty ε²‖e∘θ‖².

        For an ℓ2 attack its objective is within a factor of 2 of the minimum. For an ℓ∞ attack the penalty is
        approximated.
        """
        n_rows, n_features = full_program.X.shape
        if columns is None:
            program = full_program
            columns = np.arange(n_features)
        else:
            program = full_program.select_columns(columns)
        radii = program.threat.radii
        radius = max(
            program.epsilon, _MIN_RELATIVE_RADIUS * program.column_rms[~program.is_nearly_fixed].max()
        )
        curvature = radius**2
        if program.is_l1:  # ‖θ‖₁² is about ‖θ‖₂² times half the number of nonzeros
            curvature *= min(n_rows, np.count_nonzero(radii)) / 2

        if self.is_tall and not use_qr:  # The Gram matrix is cached, so the solve does not read X.
            empty_program = program.select_rows(np.empty(0, dtype=np.intp))
            system = RidgeSystem(
                empty_program, empty_program.weight, curvature, extra_hessian=self.design.column_gram
            )
            coef, _ = system.solve(self.correlation, empty_program.y)
            intercept = self._compute_intercept(coef, columns)
            dual = program.compute_residuals(coef, intercept)
        else:
            cached_gram = self._get_cached_gram(full_program) if program is full_program else None
            system = RidgeSystem(program, program.weight, curvature, cached_gram=cached_gram, use_qr=use_qr)
            coef, weighted_dual = system.solve(np.zeros(len(columns)), program.y)
            intercept = self._compute_intercept(coef, columns)
            dual = weighted_dual / program.weight
        return PrimalDualPoint(coef, intercept, dual, curvature * radii * coef).expand_columns(
            columns, n_features
        )

    def _compute_intercept(self, coef: Vector, columns: Indices) -> float:
        if not self.design.has_intercept:
            return 0.0
        return -float(self.design.mean[columns] @ coef)

    def _find_warm_start(self, monitor: ConvergenceMonitor) -> EvaluatedPoint | None:
        """Return the previous solution or the cached one at this radius, whichever has the smaller gap.

        It may already meet the tolerance. Return None if there is neither.
        """
        program = monitor.program
        starts = []
        if program.epsilon in self.solutions_by_radius:
            starts.append(monitor.evaluate(self.solutions_by_radius[program.epsilon]))
        if self.previous is not None and not monitor.is_converged:
            starts.append(monitor.evaluate(_rescale_multipliers(program, *self.previous)))
        return min(starts, key=lambda start: start.gap, default=None)

    def _solve_with_screening(self, monitor: ConvergenceMonitor) -> None:
        start: PrimalDualPoint | None = None
        if monitor.program.epsilon in self.solutions_by_radius:
            start = self._find_warm_start(monitor)
        elif self.previous is not None:  # An evaluation would cost several passes over X, with no benefit.
            start = self.previous[1]
        if not monitor.is_converged:
            self._sign_screening.solve(monitor, start or self._compute_ridge_start(monitor.program))

    def _solve_with_working_set(self, monitor: ConvergenceMonitor) -> None:
        start = self._find_warm_start(monitor) or monitor.evaluate(monitor.best)
        solve_with_working_set(monitor, start, partial(self._compute_ridge_start, monitor.program))

    def _solve_full_program(
        self, monitor: ConvergenceMonitor, warm_start: bool = False, use_qr: bool = False
    ) -> None:
        program = monitor.program
        if warm_start and (start := self._find_warm_start(monitor)):
            if monitor.is_converged:
                return
            gap = WARM_START_GAP_FACTOR * start.gap
        else:
            start = monitor.evaluate(self._compute_ridge_start(program, use_qr=use_qr), is_inexact=True)
            gap = start.gap
        gap = min(gap, monitor.objective)
        method = InteriorPointMethod(
            program, start, gap, cached_gram=self._get_cached_gram(program), use_qr=use_qr
        )
        for predicted_gap in monitor.iterate(method):
            if monitor.is_near_optimum(predicted_gap):
                for candidate in monitor.iter_candidates(method):
                    monitor.evaluate(candidate)

    def _iter_strategies(self, program: ConeProgram) -> Iterator[Callable[[ConvergenceMonitor], None]]:
        """Yield the strategies from the fastest to the most robust. Typical data needs only the first."""
        if self.is_tall:
            yield self._solve_with_screening
        elif program.is_l1 and WorkingSet.is_worthwhile(program.X.shape[1]):
            yield self._solve_with_working_set
        elif self.previous or program.epsilon in self.solutions_by_radius:
            yield partial(self._solve_full_program, warm_start=True)
        yield self._solve_full_program
        yield partial(self._solve_full_program, use_qr=True)

    def solve(self, ridge_alpha: float, epsilon: float) -> CertifiedModel:
        """Solve the program at the penalty ``ridge_alpha`` and the positive radius ``epsilon``."""
        immune, epsilon_max = self._fit_immune_model(ridge_alpha)
        if epsilon >= epsilon_max:
            return self._make_model(immune, gap=0.0, n_iter=1)
        program = self.preprocessed.make_program(self.y, epsilon, ridge_alpha / self.design.total_weight)
        monitor = ConvergenceMonitor(program, self.preprocessed.project_dual, immune, self.tol, self.max_iter)
        for strategy in self._iter_strategies(program):
            # A numerical breakdown only ends this strategy: every point is certified by its own duality gap.
            with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
                strategy(monitor)
            if monitor.should_stop:
                break
        best = monitor.best
        self.previous = None
        # An immune model is at the apex of the cone, where no interior-point run can start.
        if program.compute_max_shift(best.coef):
            self.previous = (program.epsilon, best)
            if self.cache_by_radius:
                self.solutions_by_radius[program.epsilon] = best
        return self._make_model(best, monitor.gap, monitor.n_iter)

    def _make_model(self, point: PrimalDualPoint, gap: float, n_iter: int) -> CertifiedModel:
        coef, intercept = self.preprocessed.to_original_units(
            self.y_scale * point.coef, self.y_scale * point.intercept
        )
        return CertifiedModel(coef, self.y_mean + intercept, gap, n_iter)
