"""Convergence control: the best primal point, the best dual bound and the iteration count.

The symbols are defined in program.py. Polishing means Newton's method on the active set, started from an
interior-point solution.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fastadv._solvers.regression.interior_point import InteriorPointMethod
from fastadv._solvers.regression.program import ConeProgram, PrimalDualPoint, compute_lower_bound
from fastadv._types import Vector

_MAX_ITER_PER_RUN = 60  # a well-conditioned run takes 5 to 20 iterations
# After this many iterations with a predicted gap below tol, rounding error prevents convergence.
_MAX_STALLED_ITER = 8
_MIN_RELIABLE_STEP = 0.1  # after a shorter step, the iterate is still far from feasible
_POLISH_TOL = 5e-7  # A smaller tol requests accurate coefficients in addition to an accurate objective.

# The true gap of a predictor step is usually far below its predicted gap, so it is evaluated from this
# multiple of tol.
_EVALUATION_GAP_FACTOR = 100
_POLISH_GAP_FACTOR = 20  # polishing costs more than an evaluation

_MAX_POLISHES = 2  # per interior-point run
_MAX_POLISH_STEPS = 3
# Small enough to identify the active set, and large enough to keep four accurate digits in the step.
_POLISH_GAP = 2e-11
_POLISH_STEP_RTOL = 1e-4  # After a relative step this small, the error is about its square.
_MAX_POLISH_CHANGE = 1e-2  # a larger step this close to the optimum is rounding error


@dataclass(frozen=True)
class EvaluatedPoint(PrimalDualPoint):
    """A primal-dual point with its ``correlation`` g = Xᵀ(w∘u), objective and absolute duality gap."""

    correlation: Vector
    objective: float
    gap: float


class ConvergenceMonitor:
    """The best ``objective`` and lower ``bound`` over all solution strategies for one program.

    ``project_dual`` is ``PreprocessedDesign.project_dual``. ``immune`` is the initial point: the fit on the
    fixed columns alone, whose ``dual`` holds its residuals.
    """

    def __init__(
        self,
        program: ConeProgram,
        project_dual: Callable[[Vector, Vector], tuple[Vector, Vector]],
        immune: PrimalDualPoint,
        tol: float,
        max_iter: int,
    ) -> None:
        self.program = program
        self.project_dual = project_dual
        self.tol = tol
        self.max_iter = max_iter
        self.n_iter = 1  # the initial point counts as an iteration
        self.polishes_left = 0
        self.best = immune
        self.is_best_inexact = False
        self.objective = program.compute_objective(immune.coef, immune.dual)
        self.bound = 0.0

    @property
    def gap(self) -> float:
        """The relative duality gap."""
        return max(0.0, 1 - self.bound / self.objective) if self.objective else 0.0

    @property
    def is_converged(self) -> bool:
        return self.gap <= self.tol and not self.is_best_inexact

    @property
    def should_stop(self) -> bool:
        return self.is_converged or self.n_iter >= self.max_iter

    def update_best(self, point: PrimalDualPoint, residual: Vector, is_inexact: bool = True) -> float:
        """Store ``point`` if it is the best primal point so far, and return its objective.

        Under an ℓ∞ attack, a point that ``is_inexact`` lacks the exact zeros, so any exact point within the
        tolerance replaces it.
        """
        objective = self.program.compute_objective(point.coef, residual)
        is_inexact = is_inexact and self.program.is_l1
        restores_zeros = self.is_best_inexact and not is_inexact and 1 - self.bound / objective <= self.tol
        if objective < self.objective or restores_zeros:
            self.best = replace(self.best, coef=point.coef, intercept=point.intercept)
            self.objective = objective
            self.is_best_inexact = is_inexact
        return objective

    def evaluate(
        self, point: PrimalDualPoint, residual: Vector | None = None, is_inexact: bool = False
    ) -> EvaluatedPoint:
        """Evaluate the primal and dual objectives of ``point`` on the full program, and update the best."""
        program = self.program
        if residual is None:
            residual = program.compute_residuals(point.coef, point.intercept)
        expected = program.ridge * point.coef + program.threat.compute_perturbation(point.subgradient)
        dual, correlation = self.project_dual(point.dual, expected)
        bound = compute_lower_bound(program, dual, correlation)
        if bound > self.bound:
            self.bound = bound
            self.best = replace(self.best, dual=dual, subgradient=point.subgradient)
        objective = self.update_best(point, residual, is_inexact)
        return EvaluatedPoint(
            point.coef, point.intercept, dual, point.subgradient, correlation, objective, objective - bound
        )

    def _polish(self, method: InteriorPointMethod) -> PrimalDualPoint | None:
        """Take Newton steps on the active set. Return the result, or None if they do not converge.

        A gap of 1e-8 determines θ only to 1e-4, and Newton's method squares that error.
        """
        self.polishes_left -= 1
        for _ in range(min(_MAX_POLISH_STEPS, self.max_iter - self.n_iter)):
            self.n_iter += 1
            method = method.recenter(_POLISH_GAP * self.objective)
            change = _compute_relative_step(method)
            if not change < _MAX_POLISH_CHANGE:  # also true for NaN
                self.polishes_left = 0
                break
            if method.keeps_active_set and change < _POLISH_STEP_RTOL:
                return method.compute_full_step()
        return None

    def is_near_optimum(self, predicted_gap: float) -> bool:
        """Return whether ``predicted_gap`` is small enough to justify computing the true gap."""
        gap_factor = _POLISH_GAP_FACTOR if self.tol < _POLISH_TOL else _EVALUATION_GAP_FACTOR
        return predicted_gap < gap_factor * self.tol

    def iter_candidates(self, method: InteriorPointMethod) -> Iterator[PrimalDualPoint]:
        """Yield candidate solutions until one is certified. Call this once ``is_near_optimum`` is true."""
        if self.polishes_left:
            if polished := self._polish(method):
                yield polished
            elif self.polishes_left and self.n_iter < self.max_iter:
                return  # one more iteration will identify the active set
        if self.is_converged:
            return
        point = method.compute_full_step()
        yield point
        if not self.is_converged and method.n_refinements:
            # Near a degenerate optimum, the multipliers of the full step overshoot.
            yield replace(method.compute_feasible_step(), coef=point.coef, intercept=point.intercept)

    def iterate(self, method: InteriorPointMethod) -> Iterator[float]:
        """Iterate ``method``, yielding its predicted relative gap, until convergence or breakdown."""
        self.polishes_left = _MAX_POLISHES if self.tol < _POLISH_TOL else 0
        n_stalled = 0
        for _ in range(_MAX_ITER_PER_RUN):
            if self.should_stop:
                return
            self.n_iter += 1
            predicted_gap = method.compute_predictor() / self.objective
            if not np.isfinite(predicted_gap):
                return
            if self.n_iter == self.max_iter:  # force an evaluation in the last iteration
                yield 0.0
            elif method.step_length > _MIN_RELIABLE_STEP:
                yield predicted_gap
            if predicted_gap < self.tol:  # Rounding error may be preventing certification.
                n_stalled += 1
                method.enable_refinement()
            if self.should_stop or n_stalled > _MAX_STALLED_ITER:
                return
            method.take_corrector_step()


def _compute_relative_step(method: InteriorPointMethod) -> float:
    """Compute the size of the first step relative to the start, independently of the column scales."""
    try:
        method.compute_predictor()
    except np.linalg.LinAlgError:
        return np.inf
    column_rms = method.program.column_rms
    return np.abs(column_rms * method.step.coef).max() / np.abs(column_rms * method.start.coef).max()
