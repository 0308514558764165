"""The multinomial solver: warm starts, and a working set of columns for wide data under an ℓ∞ threat.

The notation is that of ``loss.py``. Let e be a feature's radius, and gₖ the data term of the gradient for its
coefficient in class k. Zero coefficients are optimal for that feature if some u with all |uₖₗ| ≤ 1 satisfies

    gₖ + e Σₗ τₖₗuₖₗ = 0 for each class k.

This is a flow problem on the graph of classes, with edge capacities τ. The feature's *score* is the largest
|uₖₗ| of the flow that was found. Features with a score above 1 are candidates for the working set.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import entr

from fastadv._backend.parallel import ParallelExecutor
from fastadv._linalg.limits import check_memory
from fastadv._solvers.classification.labels import CertifiedSolution, WeightedLabels
from fastadv._solvers.classification.numerics import downcast_to_float32
from fastadv._solvers.design import take_columns
from fastadv._solvers.multinomial.loss import (
    LAPLACIAN_RCOND,
    ClassPairs,
    MultinomialLoss,
    SmoothedIterate,
)
from fastadv._solvers.multinomial.newton import Preconditioner, PrimalDualNewton
from fastadv._solvers.working_set import WorkingSet
from fastadv._threat import RadiiThreat
from fastadv._types import Indices, Matrix, Vector

_MIN_WORKING_SET_COLUMNS = 2000  # with fewer columns, the extra outer iterations cost more than they save
_MAX_WORKING_SET_FRACTION = 0.5  # a working set with a larger fraction of the columns saves too little
_MAX_WORKING_SET_STEPS = 100  # Newton steps over all subproblems, which usually take 10 to 50
_INNER_GAP_FACTOR = 0.1  # while the working set grows, each subproblem reduces the gap by this factor

_N_PROJECTIONS = 10  # more alternating projections would exclude few additional features
_PROJECTION_BOUND = 0.9  # projecting strictly inside |u| ≤ 1 lets the iteration end at a feasible point


_MIN_FLOAT32_ENTRIES = 1e5  # a larger X is worth a float32 copy


def should_use_working_set(loss: MultinomialLoss) -> bool:
    """Return whether the solution of ``loss`` is likely to be sparse enough for a working set."""
    n_rows, n_columns = loss.X.shape
    return loss.norm != 2 and bool(loss.radii.any()) and n_columns > max(n_rows, _MIN_WORKING_SET_COLUMNS)


def _solve_zero_coef_dual(point: SmoothedIterate) -> tuple[Matrix, Vector]:
    """Return a flow u (n_pairs, n_columns) for each feature, and the features' scores (n_columns,).

    |u| exceeds 1 where no feasible flow was found. The score is infinite for a feature with zero radius and
    for the intercept.
    """
    pairs = point.loss.pairs
    radii = point.loss.radii
    data_term, pair_weights = point.feasible_gradient_terms
    required_outflows = np.divide(-data_term, radii, out=np.zeros_like(data_term), where=radii > 0)
    incidence = pairs.compute_differences(np.eye(pairs.n_classes))
    weighted_incidence = incidence.T * pair_weights
    # For given net outflows, the flow that minimizes Σ τu² is the electrical flow, a difference of
    # potentials.
    laplacian = weighted_incidence @ incidence
    min_norm_solver = incidence @ np.linalg.pinv(laplacian, LAPLACIAN_RCOND, hermitian=True)
    dual = min_norm_solver @ required_outflows
    column_scores = np.abs(dual).max(0)

    # Where it exceeds a capacity, alternate projections onto the capacity and the outflow constraints.
    infeasible = np.flatnonzero(column_scores > 1)
    flows = dual[:, infeasible]
    required_outflows = required_outflows[:, infeasible]
    for _ in range(_N_PROJECTIONS):
        flows = np.clip(flows, -_PROJECTION_BOUND, _PROJECTION_BOUND)
        flows += min_norm_solver @ (required_outflows - weighted_incidence @ flows)
    dual[:, infeasible] = flows
    column_scores[infeasible] = np.abs(flows).max(0)
    column_scores[radii == 0] = np.inf
    return dual, column_scores


def _solve_subproblem(newton: PrimalDualNewton, columns: Indices, tol: float, steps: Iterator[int]) -> Vector:
    """Minimize over ``columns``, update ``newton`` on all columns, and return their new scores."""
    loss = newton.iterate.loss
    subproblem_loss = loss.select_columns(columns)
    coef = newton.iterate.coef[:, columns]
    start = SmoothedIterate(subproblem_loss, coef, coef @ subproblem_loss.X.T, newton.iterate.smoothing)
    hessian_X = take_columns(newton.preconditioner.X, columns)
    preconditioner = Preconditioner(hessian_X, loss.pairs, newton.preconditioner.workers)
    subproblem = PrimalDualNewton(start, newton.dual[:, columns], preconditioner)
    subproblem.minimize(tol, steps)

    coef = np.zeros_like(newton.iterate.coef)
    coef[:, columns] = subproblem.iterate.coef
    newton.iterate = SmoothedIterate(loss, coef, subproblem.iterate.scores, subproblem.iterate.smoothing)
    dual, column_scores = _solve_zero_coef_dual(newton.iterate)
    dual[:, columns] = subproblem.dual
    newton.dual = loss.project_dual(dual)
    newton.n_iter += subproblem.n_iter
    newton.update_lower_bound()
    return column_scores


def _minimize_on_working_set(newton: PrimalDualNewton, tol: float, steps: Iterator[int]) -> None:
    """Advance ``newton`` until its gap is at most ``tol``, or until a working set no longer saves time."""
    steps = islice(steps, _MAX_WORKING_SET_STEPS)
    working_set = WorkingSet(newton.iterate.coef.shape[1])
    _, column_scores = _solve_zero_coef_dual(newton.iterate)
    inner_tol = 1.0
    while newton.gap > tol:
        if not len(working_set.columns) or working_set.is_violated(column_scores, 1):
            support = np.flatnonzero(~newton.iterate.is_near_zero)
            working_set.grow(column_scores, support, working_set.is_nearly_full(support))
            inner_tol = max(tol, _INNER_GAP_FACTOR * newton.gap)
        elif inner_tol > tol:
            inner_tol = tol
        else:  # no column violates optimality, but the gap is still above tol
            return
        if len(working_set.columns) > _MAX_WORKING_SET_FRACTION * working_set.n_features:
            return
        previous_n_iter = newton.n_iter
        column_scores = _solve_subproblem(newton, working_set.columns, inner_tol, steps)
        if newton.n_iter == previous_n_iter:  # ``steps`` is exhausted
            return


def _append_ones_column(X: Any) -> Any:
    ones = np.ones((X.shape[0], 1), X.dtype)
    if sparse.issparse(X):
        return sparse.hstack([X, sparse.csr_array(ones)], "csr")
    return np.hstack([X, ones])


class MultinomialSolver:
    """Solves the multinomial problem on fixed data for successive threats and penalties, with warm starts."""

    def __init__(
        self, X: Any, labels: WeightedLabels, has_intercept: bool, workers: ParallelExecutor
    ) -> None:
        self.n_features = X.shape[1]
        n_classes = len(labels.class_weight_sums)
        # Peak memory is about 12 arrays (n_classes, n_classes, n_features) and 8 (n_classes, n_labels).
        n_entries = n_classes * (12 * n_classes * self.n_features + 8 * len(labels.class_index))
        check_memory(n_entries, f"Training {n_classes:,} classes on X of shape {X.shape}")
        hessian_X = downcast_to_float32(X) if X.size > _MIN_FLOAT32_ENTRIES else X
        if has_intercept:
            X = _append_ones_column(X)
            hessian_X = _append_ones_column(hessian_X)
        self.X = X
        self.labels = labels
        self.pairs = ClassPairs(labels)
        self.preconditioner = Preconditioner(hessian_X, self.pairs, workers)

        self.coef: Matrix = np.zeros((n_classes, X.shape[1]))
        if has_intercept:
            log_class_weights = np.log(labels.class_weight_sums)
            self.coef[:, -1] = log_class_weights - log_class_weights.mean()
        self.intercept_only_coef = self.coef
        self.intercept_only_objective = float(
            entr(labels.class_weight_sums).sum() if has_intercept else np.log(n_classes)
        )
        self.dual: Matrix = np.zeros((self.pairs.n_pairs, X.shape[1]))
        self.smoothing = 1.0
        self.solutions_by_radius: dict[float, tuple[Matrix, Matrix]] = {}

    def solve(
        self, threat: RadiiThreat, l2_penalty: float, tol: float, iterations: Iterable[int]
    ) -> CertifiedSolution:
        """Minimize to the relative duality gap ``tol``, with one step per item of ``iterations``."""
        loss = self._build_loss(threat, l2_penalty)
        steps = iter(iterations)
        start = self._choose_warm_start(loss)
        newton = PrimalDualNewton(start, self.dual, self.preconditioner)
        if should_use_working_set(loss):
            _minimize_on_working_set(newton, tol, steps)
        if newton.gap > tol:
            newton.minimize(tol, steps)
        final = newton.iterate.prune_coef()
        if newton.lower_bound < (1 - tol) * final.objective:
            newton.update_lower_bound()

        self.coef = newton.iterate.coef
        self.smoothing = newton.iterate.smoothing
        self.dual = newton.dual
        self.preconditioner = newton.preconditioner
        self.solutions_by_radius[loss.radii.sum()] = (self.coef, self.dual)
        gap = float(np.clip(1 - newton.lower_bound / final.objective, 0, 1))
        coef, intercept = np.hsplit(final.coef, [self.n_features])
        # ``intercept`` has one column, or none without an intercept, in which case its sum is zero.
        return CertifiedSolution(coef, intercept.sum(1), gap, newton.n_iter)

    def _build_loss(self, threat: RadiiThreat, l2_penalty: float) -> MultinomialLoss:
        radii = np.zeros(self.X.shape[1])
        radii[: self.n_features] = threat.radii
        l2_penalties = np.zeros(self.X.shape[1])
        l2_penalties[: self.n_features] = l2_penalty
        return MultinomialLoss(self.X, self.labels, self.pairs, radii, threat.norm, l2_penalties)

    def _choose_warm_start(self, loss: MultinomialLoss) -> SmoothedIterate:
        """Return the best of the last solution, the last one at the same radii, and the intercept-only model.

        A solution for a much smaller penalty or radius has saturated probabilities. The Hessian is then
        nearly singular, and Newton's method takes many damped steps to recover.
        """
        # Smoothing lowers a pair's shift by at most μ for each term of its norm.
        n_terms = 1 if loss.norm == 2 else max(int(np.count_nonzero(loss.radii)), 1)
        smoothing = min(self.smoothing, 1 / n_terms)
        point = SmoothedIterate(loss, self.coef, self.coef @ self.X.T, smoothing)
        if cached := self.solutions_by_radius.get(loss.radii.sum()):
            coef, dual = cached
            cached_point = SmoothedIterate(loss, coef, coef @ self.X.T, smoothing)
            if cached_point.objective < point.objective:
                self.dual = dual
                point = cached_point
        if point.objective > self.intercept_only_objective:
            coef = self.intercept_only_coef
            return SmoothedIterate(loss, coef, coef @ self.X.T, smoothing)
        return point
