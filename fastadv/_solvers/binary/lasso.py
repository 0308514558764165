"""The proximal Newton method for the binary loss under an ℓ∞ threat.

With D the diagonal matrix of per-feature radii, the largest score shift is ‖Dθ‖₁. Each step minimizes a
quadratic approximation of the loss plus τ‖Dθ‖₁, where τ is the derivative of the loss with respect to that
shift. This subproblem is a lasso, and it is solved on a working set of columns. A zero coefficient *enters*
when it becomes nonzero.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fastadv._solvers.binary.hessian import (
    DenseHessian,
    Hessian,
    HessianCache,
    MatrixFreeHessian,
)
from fastadv._solvers.binary.loss import Iterate
from fastadv._solvers.working_set import WorkingSet, compute_scores
from fastadv._types import Indices, Mask, Vector

_MAX_ENTERING_WITHOUT_ADMM = 2  # with so few entering, the gradient usually gives the right signs
_MAX_PIVOTS = 5  # pivoting that has not decreased the objective by then is cycling
_MIN_PIVOT_DECREASE = 0.2  # the required decrease, as a fraction of the ℓ₁ penalty on violated signs
_NONZEROS_PER_ENTERING = 10  # an active-set step adds one coefficient per this many nonzero ones

_N_ADMM_ITERATIONS = 15  # ADMM identifies the signs long before the values converge
_ADMM_RELAXATION = 1.7  # Boyd and others (2011, section 3.4.3) advise 1.5 to 1.8
_MIN_RELATIVE_RHO = 1e-12  # a floor on ρ / diag(H), since ADMM divides by ρ


def choose_orthant(coef: Vector, gradient: Vector, thresholds: Vector) -> Vector:
    """Return the sign of each coefficient, or for a zero coefficient the sign with which it would enter."""
    return np.where(coef != 0, np.sign(coef), _compute_entering_signs(gradient, thresholds))


def _compute_entering_signs(gradient: Vector, thresholds: Vector) -> Vector:
    """Return the descent sign where ``abs(gradient)`` exceeds ``thresholds``, and 0 elsewhere."""
    return np.where(np.abs(gradient) > thresholds, -np.sign(gradient), 0.0)


@dataclass(frozen=True)
class LassoSubproblem:
    """Minimize gradient·δ + ½δᵀHδ + Σᵢ thresholdsᵢ|coefᵢ + δᵢ| over δ. ``new_coef`` denotes coef + δ."""

    hessian: Hessian
    coef: Vector
    gradient: Vector
    thresholds: Vector

    def solve(self, n_refinements: int) -> Vector:
        """Return ``new_coef`` with a lower objective and exact zeros. Near convergence it is the minimizer.

        Up to ``n_refinements`` active-set steps follow, which are invariant to the scale of the columns.
        """
        new_coef = self._solve_initial()
        for _ in range(n_refinements):
            previous = new_coef
            gradient = self.gradient + self.hessian.matvec(previous - self.coef)
            recentered = replace(self, coef=previous, gradient=gradient)
            new_coef = recentered._take_active_set_step(choose_orthant(previous, gradient, self.thresholds))
            if np.array_equal(np.sign(new_coef), np.sign(previous)):
                break
        return new_coef

    def solve_by_pivoting(self, signs: Vector) -> tuple[Vector, Vector] | None:
        """Run block principal pivoting from ``signs`` until the objective decreases.

        Return ``new_coef`` and the signs to try next, or None if the pivots cycle. ``new_coef`` may violate a
        few signs, and the next Newton step drops those coefficients. Most steps therefore take one linear
        solve when the ridge penalty keeps many coefficients nonzero. In other cases the pivots cycle.
        """
        for _ in range(_MAX_PIVOTS):
            new_coef = self._minimize_with_signs(signs)
            gradient_change = self.hessian.matvec(new_coef - self.coef)
            is_violated = self._find_sign_violations(new_coef, signs)
            entering = _compute_entering_signs(self.gradient + gradient_change, self.thresholds)
            retained_signs = np.where(is_violated, 0.0, signs)
            signs = np.where(signs == 0, entering, retained_signs)
            violation_penalty = self.thresholds[is_violated] @ np.abs(new_coef[is_violated])
            if (
                self._compute_objective_change(new_coef, gradient_change)
                < -_MIN_PIVOT_DECREASE * violation_penalty
            ):
                return new_coef, signs
        return None

    def _solve_initial(self) -> Vector:
        """Try the gradient's signs, then ADMM's, and fall back to an active-set step."""
        signs = choose_orthant(self.coef, self.gradient, self.thresholds)
        if np.count_nonzero(signs[self.coef == 0]) <= _MAX_ENTERING_WITHOUT_ADMM:
            new_coef = self._minimize_with_signs(signs)
            if not self._find_sign_violations(new_coef, signs).any():
                return new_coef
        if isinstance(self.hessian, MatrixFreeHessian):  # it has no factorization for ADMM to reuse
            new_coef = self._minimize_in_orthant(signs)
        else:
            new_coef = self._minimize_in_orthant(self._estimate_signs_by_admm())
        if self._compute_objective_change(new_coef) < 0:
            return new_coef
        return self._take_active_set_step(signs)

    def _compute_objective_change(self, new_coef: Vector, gradient_change: Vector | None = None) -> float:
        """Return the objective's change from ``coef`` to ``new_coef``. ``gradient_change`` is Hδ."""
        step = new_coef - self.coef
        if gradient_change is None:
            gradient_change = self.hessian.matvec(step)
        smooth = (self.gradient + gradient_change / 2) @ step
        magnitude_change = np.abs(new_coef) - np.abs(self.coef)
        return float(smooth + self.thresholds @ magnitude_change)

    def _find_sign_violations(self, new_coef: Vector, signs: Vector) -> Mask:
        """Return a mask of the penalized entries of ``new_coef`` whose sign is opposite to ``signs``."""
        return new_coef * signs * self.thresholds < 0

    def _minimize_with_signs(self, signs: Vector) -> Vector:
        """Minimize with |θᵢ| replaced by signsᵢ·θᵢ, and penalized θᵢ fixed at zero where signsᵢ is zero."""
        is_free = (signs != 0) | (self.thresholds == 0)
        dropped_coef = np.where(is_free, 0.0, self.coef)
        free_coef = self.coef - dropped_coef
        if not is_free.any():
            return free_coef
        rhs = -self.gradient - self.thresholds * signs
        if dropped_coef.any():
            rhs += self.hessian.matvec(dropped_coef)
        solve = self.hessian.make_solver(is_free)
        return free_coef + solve(rhs)

    def _minimize_in_orthant(self, signs: Vector) -> Vector:
        """Minimize repeatedly, fixing at zero the coefficients that violate ``signs``, until none does."""
        while True:
            new_coef = self._minimize_with_signs(signs)
            is_violated = self._find_sign_violations(new_coef, signs)
            if not is_violated.any():
                return new_coef
            signs = np.where(is_violated, 0.0, signs)

    def _compute_admm_rho(self) -> Vector:
        """Return ADMM's ρ per column: diag(H) times the ratio of the scaled dual and primal norms."""
        sqrt_diagonal = np.sqrt(self.hessian.compute_diagonal())
        primal_norm = np.linalg.norm(sqrt_diagonal * self.coef)
        if primal_norm == 0:
            # A Jacobi step overshoots on correlated columns, so use a third of its norm.
            primal_norm = np.linalg.norm(self.gradient / sqrt_diagonal) / 3
        dual = np.minimum(self.thresholds, np.abs(self.gradient))
        ratio = float(np.linalg.norm(dual / sqrt_diagonal) / primal_norm)
        return max(ratio, _MIN_RELATIVE_RHO) * sqrt_diagonal**2

    def _estimate_signs_by_admm(self) -> Vector:
        """Estimate the solution's signs by a few ADMM iterations that share one factorization.

        On correlated columns the signs of the gradient are a poor estimate.
        """
        rho = self._compute_admm_rho()
        solve = self.hessian.make_solver(np.ones(len(rho), dtype=bool), rho)
        limit = self.thresholds / rho
        rhs = -self.gradient - rho * self.coef
        coef = self.coef
        dual = np.clip(-self.gradient / rho, -limit, limit)
        for _ in range(_N_ADMM_ITERATIONS):
            smooth = self.coef + solve(rhs + rho * (coef - dual))
            relaxed = _ADMM_RELAXATION * smooth + (1 - _ADMM_RELAXATION) * coef + dual
            dual = relaxed.clip(-limit, limit)
            coef = relaxed - dual
        return np.sign(coef)

    def _take_active_set_step(self, signs: Vector) -> Vector:
        """Add the few coefficients that most violate optimality, and truncate the step at sign changes."""
        is_zero = self.coef == 0
        entering = np.flatnonzero(is_zero & (signs * self.thresholds != 0))
        kkt_ratio = np.abs(self.gradient[entering]) / self.thresholds[entering]
        n_entering = 1 + np.count_nonzero(self.coef) // _NONZEROS_PER_ENTERING
        signs = signs.copy()
        signs[entering[np.argsort(-kkt_ratio)[n_entering:]]] = 0
        new_coef = self._minimize_in_orthant(signs)
        if self._compute_objective_change(new_coef) < 0:
            return new_coef
        while True:
            new_coef = self._minimize_with_signs(signs)
            is_violated = self._find_sign_violations(new_coef, signs)
            is_violated_on_entry = is_violated & is_zero
            if not is_violated_on_entry.any():
                return self._truncate_step(new_coef, is_violated)
            signs[is_violated_on_entry] = 0

    def _truncate_step(self, new_coef: Vector, is_violated: Mask) -> Vector:
        """Shorten the step to ``new_coef`` to a point where a coefficient in ``is_violated`` reaches zero.

        The objective decreases at least up to the first such breakpoint.
        """
        step = new_coef - self.coef
        zero_crossings = np.divide(-self.coef, step, out=np.full(len(step), np.inf), where=is_violated)
        breakpoints = np.sort(zero_crossings[is_violated])
        while len(breakpoints):
            step_size = breakpoints[-1]
            new_coef = np.where(zero_crossings <= step_size, 0.0, self.coef + step_size * step)
            if self._compute_objective_change(new_coef) < 0:
                break
            breakpoints = breakpoints[: len(breakpoints) // 2]
        return new_coef


def iterate_proximal_newton(iterate: Iterate, hessian_cache: HessianCache) -> Iterator[Iterate]:
    """Yield the iterate after each proximal Newton step, indefinitely."""
    # Pivoting takes about one linear solve per step, so the working set can be large.
    working_set = WorkingSet(len(iterate.coef))
    signs = None
    while True:
        if _needs_more_columns(iterate, working_set):
            _grow_working_set(iterate, working_set)
            signs = None
        subproblem, signs = _build_subproblem(iterate, hessian_cache, working_set.columns, signs)
        if isinstance(subproblem.hessian, DenseHessian):  # factorizing it is cheap relative to forming it
            new_coef = subproblem.solve(hessian_cache.n_refinements)
            signs = None
        elif pivot_result := subproblem.solve_by_pivoting(signs):
            new_coef, signs = pivot_result
        elif hessian_cache.switch_to_factorization():
            continue
        else:
            break
        iterate = _apply_step(iterate, subproblem, working_set.columns, new_coef)
        yield iterate

    # The pivots cycle. Each step now takes several factorizations, so the working set is kept small.
    working_set = WorkingSet(len(iterate.coef))
    while True:
        if _needs_more_columns(iterate, working_set):
            working_set.shrink_to_support(_compute_column_scores(iterate), np.flatnonzero(iterate.coef))
        subproblem, _ = _build_subproblem(iterate, hessian_cache, working_set.columns, None)
        iterate = _apply_step(
            iterate, subproblem, working_set.columns, subproblem.solve(hessian_cache.n_refinements)
        )
        yield iterate


def _compute_column_scores(iterate: Iterate) -> Vector:
    return compute_scores(iterate.correlation, iterate.loss.threat.radii)


def _needs_more_columns(iterate: Iterate, working_set: WorkingSet) -> bool:
    if working_set.has_all_columns:
        return False
    return not len(working_set.columns) or working_set.is_violated(
        _compute_column_scores(iterate), iterate.norm_multiplier
    )


def _grow_working_set(iterate: Iterate, working_set: WorkingSet) -> None:
    support = np.flatnonzero(iterate.coef)
    working_set.grow(_compute_column_scores(iterate), support, working_set.is_nearly_full(support))
    if len(working_set.columns) > len(iterate.scores):  # the cost of a step now depends on the row count
        working_set.select_all_columns()


def _build_subproblem(
    iterate: Iterate, hessian_cache: HessianCache, columns: Indices, signs: Vector | None
) -> tuple[LassoSubproblem, Vector]:
    """Return the subproblem on ``columns`` and the signs that its Hessian assumes.

    If ``signs`` is None, they are chosen from the coefficients and the gradient.
    """
    loss = iterate.loss
    coef = iterate.coef[columns]
    radii = loss.threat.radii[columns]
    gradient = loss.l2_penalty * coef - iterate.correlation[columns]
    thresholds = iterate.norm_multiplier * radii
    if signs is None:
        signs = choose_orthant(coef, gradient, thresholds)
    hessian = hessian_cache.get_hessian(iterate, columns)
    hessian.set_penalty(radii * signs, np.full(len(columns), loss.l2_penalty), 0.0)
    return LassoSubproblem(hessian, coef, gradient + iterate.residual_sum * hessian.mean, thresholds), signs


def _apply_step(iterate: Iterate, subproblem: LassoSubproblem, columns: Indices, new_coef: Vector) -> Iterate:
    step = np.zeros(len(iterate.coef))
    step[columns] = new_coef - subproblem.coef
    return iterate.search_line(
        step, subproblem.hessian.compute_intercept_step(iterate.residual_sum, step[columns])
    )
