"""Screening strategies that solve a smaller program: on a subset of the rows, or of the columns.

On tall data, most residuals rⱼ keep their sign sⱼ during the solve, so their loss is the quadratic
(rⱼ + sⱼεt)², where t ≥ ‖e∘θ‖. That quadratic never exceeds the true loss, so its minimizer is the true one if
it preserves the signs. Only the free rows, whose residuals are near zero, need cone constraints. Newton steps
on a smoothed loss identify them first.

Under an ℓ∞ attack most coefficients are zero, so the program is solved on a working set of columns. The
symbols are defined in program.py.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.optimize import minimize_scalar

from fastadv._solvers.design import Design, compute_gram
from fastadv._solvers.regression.convergence import ConvergenceMonitor, EvaluatedPoint
from fastadv._solvers.regression.interior_point import WARM_START_GAP_FACTOR, InteriorPointMethod
from fastadv._solvers.regression.newton import has_expensive_gram
from fastadv._solvers.regression.program import ConeProgram, PrimalDualPoint, Quadratic
from fastadv._solvers.working_set import WorkingSet, compute_scores
from fastadv._types import Indices, Mask, Matrix, Vector

_MIN_ROWS = 1500  # with fewer rows, Python overhead dominates an iteration
_MIN_ROWS_PER_FREE_ROW = 2.5  # below this ratio, the smoothed steps cost more than they save

_MAX_SMOOTHED_STEPS = 12  # two to five are typical
_N_WARMUP_STEPS = 3  # the first steps may change many signs
_DENSITY_SAMPLE_SIZE = 20_000  # enough to estimate the density of the residuals at zero
_DENSITY_QUANTILE_DIVISOR = 8  # the density is estimated from the smallest eighth of the residuals
# A smoothed step is solved until its error in the residuals is this fraction of the range of the free
# residuals.
_SMOOTHED_STEP_RTOL = 0.1
_LINE_SEARCH_TOL = 1e-3  # relative to the step length

# Thresholds on the fraction of rows whose residuals change sign.
# Above this, recomputing the sums is faster than updating them, and a step needs a line search.
_LARGE_FLIP_FRACTION = 1 / 8
_MAX_FLIP_FRACTION = 1 / 4
_STABLE_FLIP_FRACTION = 1 / 4  # relative to the number of free rows

_EXACT_FIT_DECREASE = 25  # a decrease of the squared residuals by this factor suggests an exact fit
_EXACT_FIT_RTOL = 1e-10  # The normal equations cannot distinguish a smaller fraction of Σ wⱼyⱼ² from zero.
_JITTER = 1e-13  # keeps the normal equations nonsingular for linearly dependent columns
_RETRY_GAP_DIVISOR = 30  # a retry starts from a solution, so its initial gap is divided by this


def _choose_free_row_count(n_rows: int, n_features: int) -> int:
    """Choose the number of free rows: three times ``n_features``, plus two safety margins.

    At most ``n_features`` residuals are zero at the optimum. One margin grows with ``n_rows``, because a
    retry costs a pass over all rows. The other is larger for few features, because a free row is then cheap.
    """
    row_margin = n_rows // 400
    column_margin = max(50, min(n_rows // 100, 8000 // n_features))
    return 3 * n_features + row_margin + column_margin


def is_tall(n_rows: int, n_features: int) -> bool:
    """Return whether X has enough rows for sign screening to save time."""
    return n_rows > max(_MIN_ROWS, _MIN_ROWS_PER_FREE_ROW * _choose_free_row_count(n_rows, n_features))


def _build_normal_matrix(
    gram_matrix: Matrix, column_sums: Vector, total_weight: float, has_intercept: bool
) -> Matrix:
    """Build the Gram matrix of [X, 1, 0] from that of X. Without an intercept, build that of [X, 0, 0]."""
    n_features = len(column_sums)
    matrix = np.zeros((n_features + 2, n_features + 2))
    matrix[:n_features, :n_features] = gram_matrix
    if has_intercept:
        matrix[n_features, :n_features] = column_sums
        matrix[:n_features, n_features] = column_sums
        matrix[n_features, n_features] = total_weight
    return matrix


def _to_signs(is_positive: Mask) -> Vector:
    return 2.0 * is_positive - 1


def _search_line(
    program: ConeProgram,
    first: PrimalDualPoint,
    first_residual: Vector,
    second: PrimalDualPoint,
    second_residual: Vector,
) -> tuple[PrimalDualPoint, Vector]:
    """Minimize the objective between the points ``first`` and ``second``. Return the point and residuals."""
    step = second.coef - first.coef
    residual_step = second_residual - first_residual

    def compute_objective(step_length: float) -> float:
        return program.compute_objective(
            first.coef + step_length * step, first_residual + step_length * residual_step
        )

    step_length = minimize_scalar(
        compute_objective, bounds=(0, 1), method="bounded", options={"xatol": _LINE_SEARCH_TOL}
    ).x
    intercept = first.intercept + step_length * (second.intercept - first.intercept)
    point = replace(first, coef=first.coef + step_length * step, intercept=intercept)
    return point, first_residual + step_length * residual_step


def _estimate_residual_scale(residual: Vector) -> float:
    """Estimate the reciprocal of the density of |r| at zero."""
    stride = 1 + len(residual) // _DENSITY_SAMPLE_SIZE
    magnitudes = np.abs(residual[::stride])
    rank = len(magnitudes) // _DENSITY_QUANTILE_DIVISOR
    return _DENSITY_QUANTILE_DIVISOR * np.partition(magnitudes, rank)[rank]


class SignScreening:
    """The row-screening solver for one target, with the sums over all rows that every radius reuses."""

    def __init__(self, design: Design, y: Vector) -> None:
        self.design = design
        self.y = y
        self.normal_matrix = _build_normal_matrix(design.column_gram, design.mean, 1.0, design.has_intercept)
        self.target_sums = self._compute_sums(y)
        self.is_positive: Mask = np.zeros(len(y), dtype=bool)
        self.sign_sums = self._compute_sums(-1.0)

    @cached_property
    def _is_exact_fit(self) -> bool:
        """Whether least squares interpolates y. All residuals are then zero below some radius."""
        sums = self.target_sums[:-1]
        total = self.target_sums[-1]
        gram_matrix = self.normal_matrix[:-1, :-1]
        jitter = np.where(gram_matrix.any(0), _JITTER * gram_matrix.diagonal(), 1)
        coef = np.linalg.solve(gram_matrix + np.diag(jitter), sums)
        return bool(total - sums @ coef < _EXACT_FIT_RTOL * total)

    def _compute_sums(self, values: Vector | float, rows: Indices | None = None) -> Vector:
        """Compute Σ wⱼ·valuesⱼ·(xⱼ, 1, yⱼ) over ``rows``, or over all rows if it is None."""
        design = self.design
        if rows is None:
            X, y, weight = design.X, self.y, design.weight
        else:
            X, y, weight = design.X[rows], self.y[rows], design.weight[rows]
        weighted = weight * values
        total = weighted.sum() if design.has_intercept else 0.0
        return np.concatenate([weighted @ X, [total, weighted @ y]])

    def _set_signs(self, is_positive: Mask) -> int:
        """Store the residual signs, update their sums, and return the number of sign changes."""
        flipped = np.flatnonzero(is_positive != self.is_positive)
        if len(flipped) > _LARGE_FLIP_FRACTION * len(is_positive):
            self.sign_sums = self._compute_sums(_to_signs(is_positive))
        else:
            self.sign_sums = self.sign_sums + self._compute_sums(2 * _to_signs(is_positive[flipped]), flipped)
        self.is_positive = is_positive
        return len(flipped)

    def _restrict_to_rows(
        self, program: ConeProgram, free_rows: Indices
    ) -> tuple[ConeProgram, Quadratic, Matrix | None]:
        """Return the program on ``free_rows``, the loss of the other rows, and a Gram matrix or None."""
        subprogram = program.select_rows(free_rows)
        free_weight = subprogram.weight.sum()
        hessian = self.normal_matrix.copy()
        linear = self.target_sums.copy()
        sign_sums = self.sign_sums
        cached_gram = None
        if len(free_rows):
            free_gram = compute_gram(subprogram.X, subprogram.weight)
            hessian -= _build_normal_matrix(
                free_gram, subprogram.weight @ subprogram.X, free_weight, program.has_intercept
            )
            linear -= self._compute_sums(subprogram.y, free_rows)
            sign_sums = sign_sums - self._compute_sums(_to_signs(self.is_positive[free_rows]), free_rows)
            if has_expensive_gram(subprogram.X):
                cached_gram = free_gram
        # The last variable is t.
        hessian[-1] = -program.epsilon * sign_sums
        hessian[:, -1] = -program.epsilon * sign_sums
        hessian[-1, -1] = program.epsilon**2 * (1 - free_weight)
        linear[-1] = -program.epsilon * sign_sums[-1]
        return subprogram, Quadratic(hessian, linear), cached_gram

    def _take_smoothed_step(
        self,
        monitor: ConvergenceMonitor,
        point: PrimalDualPoint,
        residual: Vector,
        n_free: int,
        previous_decrease: float,
    ) -> PrimalDualPoint | None:
        """Take a Newton step on the smoothed loss. Return None if the interior-point method breaks down."""
        program = monitor.program
        empty_program, quadratic, _ = self._restrict_to_rows(program, np.empty(0, dtype=np.intp))
        variables = np.concatenate([point.coef, [point.intercept, 0]])
        residual_scale = _estimate_residual_scale(residual)
        # Averaged over many rows, the kinks of |r| add this multiple of the least-squares Hessian.
        damping = program.compute_max_shift(point.coef) / residual_scale
        # They add no curvature along the residual vector, because scaling it changes no sign.
        radial = self.target_sums - self.normal_matrix @ variables
        radial[-1] = 0
        squares = (program.weight * residual) @ residual
        smoothing_hessian = damping * (self.normal_matrix - np.outer(radial, radial / squares))
        damped = Quadratic(
            quadratic.hessian + smoothing_hessian, quadratic.linear + smoothing_hessian @ variables
        )

        free_range = residual_scale * n_free / len(residual)
        target_gap = (1 + damping) * (_SMOOTHED_STEP_RTOL * free_range) ** 2
        # Assume a tenth of the previous decrease, and start at least 100 times above the target gap.
        start_gap = max(previous_decrease / 10, 100 * target_gap)
        method = InteriorPointMethod(empty_program, replace(point, dual=empty_program.y), start_gap, damped)
        for predicted_gap in monitor.iterate(method):
            if predicted_gap * monitor.objective < target_gap:
                return method.compute_feasible_step()
        return None

    def _stabilize_signs(
        self, monitor: ConvergenceMonitor, point: PrimalDualPoint, n_free: int
    ) -> tuple[PrimalDualPoint, Vector] | None:
        """Take smoothed Newton steps until few residuals change sign.

        Return the point and its residuals, or None if the signs do not stabilize, as in an exact fit.
        """
        program = monitor.program
        n_rows = len(self.y)
        residual = program.compute_residuals(point.coef, point.intercept)
        initial_squares = residual @ residual
        objective_value = monitor.update_best(point, residual)
        decrease = objective_value
        self._set_signs(residual > 0)
        for step in range(_MAX_SMOOTHED_STEPS):
            trial = self._take_smoothed_step(monitor, point, residual, n_free, decrease)
            if trial is None:
                break
            trial_residual = program.compute_residuals(trial.coef, trial.intercept)
            n_flips = int(np.count_nonzero((trial_residual > 0) != self.is_positive))
            if (
                n_flips > _LARGE_FLIP_FRACTION * n_rows
                or not program.compute_objective(trial.coef, trial_residual) < objective_value
            ):
                trial, trial_residual = _search_line(program, point, residual, trial, trial_residual)
                if (
                    _EXACT_FIT_DECREASE * (trial_residual @ trial_residual) < initial_squares
                    and self._is_exact_fit
                ):
                    return None
            decrease = objective_value - monitor.update_best(trial, trial_residual)
            if not decrease > 0:  # also true for NaN
                break
            point, residual = trial, trial_residual
            objective_value -= decrease
            n_flips = self._set_signs(residual > 0)
            if step >= _N_WARMUP_STEPS and n_flips > _MAX_FLIP_FRACTION * n_rows:
                return None
            if n_flips < _STABLE_FLIP_FRACTION * n_free:
                break
        return point, residual

    def _solve_free_rows(
        self,
        monitor: ConvergenceMonitor,
        point: PrimalDualPoint,
        residual: Vector,
        is_free: Mask,
        is_retry: bool,
    ) -> tuple[PrimalDualPoint, Vector, Indices] | None:
        """Solve with the signs fixed outside ``is_free``.

        If some of those signs change, return the point, its residuals and the indices of those rows.
        Otherwise return None.
        """
        program = monitor.program
        free_rows = np.flatnonzero(is_free)
        self._set_signs(residual > 0)
        subprogram, quadratic, cached_gram = self._restrict_to_rows(program, free_rows)
        free_residual = residual[free_rows]
        max_shift = program.compute_max_shift(point.coef)
        gap = 2 * max_shift * (subprogram.weight @ np.abs(free_residual)) + monitor.tol * monitor.objective
        if is_retry:
            start_dual = point.dual[free_rows]
            gap /= _RETRY_GAP_DIVISOR
        else:
            soft_signs = np.clip(free_residual / np.median(np.abs(free_residual)), -1, 1)
            start_dual = free_residual + max_shift * soft_signs

        method = InteriorPointMethod(subprogram, replace(point, dual=start_dual), gap, quadratic, cached_gram)
        for predicted_gap in monitor.iterate(method):
            if not monitor.is_near_optimum(predicted_gap):
                continue
            for candidate in monitor.iter_candidates(method):
                trial_residual = program.compute_residuals(candidate.coef, candidate.intercept)
                max_shift = program.compute_max_shift(candidate.coef)
                dual = trial_residual + max_shift * _to_signs(self.is_positive)
                dual[free_rows] = candidate.dual
                trial = replace(candidate, dual=dual)
                monitor.evaluate(trial, trial_residual)
                is_flipped = (trial_residual > 0) != self.is_positive
                violating_rows = np.flatnonzero(is_flipped & ~is_free)
                if len(violating_rows):
                    return trial, trial_residual, violating_rows
        return None

    def solve(self, monitor: ConvergenceMonitor, point: PrimalDualPoint) -> None:
        """Add free rows until no other row changes sign, or until half of the rows would be free."""
        n_rows = len(self.y)
        n_free = _choose_free_row_count(*monitor.program.X.shape)
        stabilized = self._stabilize_signs(monitor, point, n_free)
        if stabilized is None:
            return
        point, residual = stabilized
        is_free = np.zeros(n_rows, dtype=bool)
        is_retry = False
        while not monitor.should_stop and 2 * n_free < n_rows:
            nearest = np.argpartition(np.abs(residual), n_free)[:n_free]
            is_free[nearest] = True
            result = self._solve_free_rows(monitor, point, residual, is_free, is_retry)
            if result is None:
                return
            trial, trial_residual, violating_rows = result
            if monitor.best.coef is trial.coef:
                point, residual = trial, trial_residual
                is_retry = True
            if len(violating_rows) < n_free:  # Few signs changed, so an eighth more free rows is enough.
                is_free[violating_rows] = True
                n_free += n_free // 8
            else:  # there were far too few free rows
                n_free = max(3 * n_free, len(violating_rows))


# Once a run has reduced its gap by this factor, it predicts which other columns would enter the support.
_MIN_GAP_REDUCTION = 5
_STALLED_GAP = 0.95  # a larger relative gap means that the previous working set made little progress


def _score_columns(program: ConeProgram, point: EvaluatedPoint) -> Vector:
    """Compute the working-set score of each column. Nearly fixed columns get an infinite score."""
    return compute_scores(point.correlation, np.where(program.is_nearly_fixed, 0, program.threat.radii))


def _solve_until_violated(
    monitor: ConvergenceMonitor, point: EvaluatedPoint, working_set: WorkingSet
) -> tuple[EvaluatedPoint, Indices] | None:
    """Solve on ``working_set``. If another column violates optimality, return the point and its support."""
    program = monitor.program
    columns = working_set.columns
    subprogram = program.select_columns(columns)
    gap = min(WARM_START_GAP_FACTOR * point.gap, monitor.objective)
    cached_gram = compute_gram(subprogram.X, subprogram.weight) if has_expensive_gram(subprogram.X) else None
    method = InteriorPointMethod(subprogram, point.select_columns(columns), gap, cached_gram=cached_gram)
    for predicted_gap in monitor.iterate(method):
        is_near = monitor.is_near_optimum(predicted_gap)
        candidates: Iterable[PrimalDualPoint]
        if is_near:
            candidates = monitor.iter_candidates(method)
        elif not working_set.has_all_columns and predicted_gap * monitor.objective < gap / _MIN_GAP_REDUCTION:
            candidates = [method.compute_feasible_step()]
        else:
            continue
        for candidate in candidates:
            point = monitor.evaluate(
                candidate.expand_columns(columns, working_set.n_features), is_inexact=not is_near
            )
            if working_set.is_violated(_score_columns(program, point), method.dual_bound):
                return point, columns[method.compute_full_step().coef != 0]
    return None


def solve_with_working_set(
    monitor: ConvergenceMonitor, point: EvaluatedPoint, ridge_start: Callable[[Indices], PrimalDualPoint]
) -> None:
    """Grow a working set of columns, starting from ``point``, until it contains the optimal support.

    ``ridge_start`` computes an initial point on the given columns.
    """
    program = monitor.program
    working_set = WorkingSet(len(point.coef))
    support = np.flatnonzero(point.coef)
    while not monitor.should_stop:
        is_far_from_optimum = len(working_set.columns) > 0 and point.gap > _STALLED_GAP * point.objective
        working_set.grow(_score_columns(program, point), support, is_far_from_optimum)
        is_immune = not program.threat.radii[support].any()
        if is_immune or (is_far_from_optimum and working_set.has_all_columns):
            point = monitor.evaluate(ridge_start(working_set.columns), is_inexact=True)
        result = _solve_until_violated(monitor, point, working_set)
        if result is None:
            return
        point, support = result
