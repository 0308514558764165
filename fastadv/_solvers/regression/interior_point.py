"""Mehrotra's predictor–corrector method for a ``ConeProgram`` plus a quadratic φ(θ, c, t), t ≥ ‖e∘θ‖.

The method minimizes half the objective. With the symbols of program.py and zⱼ = |rⱼ| + εt, the optimality
conditions are

    Xᵀ(w∘u) − ridge·θ − ∂φ/∂θ = e∘v,    Σ wⱼuⱼ = ∂φ/∂c,    ε Σ wⱼzⱼ + ∂φ/∂t = τ,

where (uⱼ, zⱼ) are the subgradient and dual bound of the cone of |rⱼ|, and (v, τ) are those of the cone of
‖e∘θ‖.
"""

from functools import partial
from typing import Any

import numpy as np

from fastadv._solvers.regression.cones import AbsoluteValueCone, SecondOrderCone
from fastadv._solvers.regression.newton import (
    BORDER_SIZE,
    BOUND,
    DUAL_BOUND,
    INTERCEPT,
    RANK_ONE,
    NewtonSystem,
    RidgeSystem,
)
from fastadv._solvers.regression.program import ConeProgram, PrimalDualPoint, Quadratic
from fastadv._types import Indices, Matrix, Vector

# A warm start takes longer steps if it is centered at this multiple of its duality gap.
WARM_START_GAP_FACTOR = 3
_FRACTION_TO_BOUNDARY = 0.99  # a step covers at most this fraction of the distance to the boundary
# The curvature of a nonzero ℓ1 coefficient tends to zero, so this fraction of a typical curvature is always
# added.
_MIN_RELATIVE_CURVATURE = 1e-8
_PREDICTION_ATOL = 1e-7  # a negligible change in the predictions, for targets of scale 1
_MIN_ROW_RATIO = 0.03  # a smaller initial ratio of parts to slacks makes the first steps short
_MAX_OVERSHOOT = 1.1  # a full step that overshoots the boundary by less preserves the active set
_N_QR_REFINEMENTS = 3  # steps of iterative refinement per direction when QR is used

# A shorter first step means that the start is much closer to the boundary than to the optimum. The method
# then restarts with its initial gap divided by the step length.
_RESTART_STEP_LENGTH = 0.05
_MIN_STEP_LENGTH = 1e-3
_MAX_RESTARTS = 4

# At most n coefficients are nonzero at the optimum. For wide data under an ℓ∞ attack, the factorization uses
# 1.2·n columns plus this number, and every column that is close to entering the support.
_N_EXTRA_COLUMNS = 20
_MAX_ENTRY_DISTANCE = 2  # in units of the root-mean-square slack step
_MAX_ACTIVE_FRACTION = 0.8  # above this fraction of the columns, omitting the others saves no time
_MIN_SCREENING_STEP = 0.2  # a shorter step does not predict which columns will enter the support


class InteriorPointMethod:
    """The state of one interior-point run, started near ``start`` with the duality gap ``gap``.

    Call ``compute_predictor`` and ``take_corrector_step`` alternately. ``cached_gram`` and ``use_qr`` are
    passed to ``RidgeSystem``.
    """

    def __init__(
        self,
        program: ConeProgram,
        start: PrimalDualPoint,
        gap: float,
        quadratic: Quadratic | None = None,
        cached_gram: Matrix | None = None,
        use_qr: bool = False,
    ) -> None:
        self.program = program
        self.quadratic = quadratic
        self.cached_gram = cached_gram
        self.use_qr = use_qr
        self.n_refinements = _N_QR_REFINEMENTS if use_qr else 0
        self.active_columns: Indices | None = None
        # Weight the cone of θ so that it gets a comparable part of the gap, however few constraints it has.
        n_rows = len(program.y)
        cone_degree = 2 * len(start.coef) if program.is_l1 else 1
        self.cone_weight = max(1.0, n_rows / cone_degree)
        self.degree = 2 * n_rows + self.cone_weight * cone_degree
        self.start = start
        self.start_gap = gap
        self.restarts_left = _MAX_RESTARTS
        self._initialize()

    def _initialize(self) -> None:
        """Initialize the iterate in the interior of the cones, near ``self.start``."""
        program = self.program
        threat = program.threat
        self.coef = self.start.coef
        self.intercept = self.start.intercept
        sensitivity = threat.compute_sensitivity(self.coef)
        bound = threat.compute_dual_norm(self.coef)
        residual = program.compute_residuals(self.coef, self.intercept)
        attacked_error = np.abs(residual) + program.epsilon * bound

        dual = self.start.dual
        coef_term, _, dual_bound = self._compute_stationarity_terms(bound, dual, attacked_error)
        subgradient = np.divide(
            coef_term, threat.radii, out=self.start.subgradient.copy(), where=~program.is_nearly_fixed
        )
        # Multipliers that are too large cause short steps, so they are scaled until ‖v‖ ≤ τ.
        scale = min(1.0, dual_bound / np.linalg.norm(subgradient, threat.norm))
        subgradient = scale * subgradient
        if self.quadratic is None:
            dual = scale * dual

        target = self.start_gap / 2 / self.degree
        # Residuals can be far smaller than the zⱼ, and centering must not perturb them by more than the gap.
        weighted = program.weight * attacked_error
        perturbation = max(weighted @ np.abs(residual), self.start_gap)
        row_ratio = np.clip(perturbation / (weighted @ attacked_error), _MIN_ROW_RATIO, 1)
        self.rows = AbsoluteValueCone(residual, dual, attacked_error, row_ratio, target / program.weight)

        cone_ratio = (sensitivity @ sensitivity) / bound / dual_bound
        cone_type = AbsoluteValueCone if program.is_l1 else SecondOrderCone
        self.cone = cone_type(sensitivity, subgradient, dual_bound, cone_ratio, self.cone_weight * target)
        self.min_curvature = _MIN_RELATIVE_CURVATURE / cone_ratio

    def _compute_stationarity_terms(
        self, bound: float, dual: Vector, attacked_error: Vector
    ) -> tuple[Vector, Any, Any]:
        """Compute the left sides of the optimality conditions: e∘v, Σ wⱼuⱼ − ∂φ/∂c and τ."""
        program = self.program
        weighted = program.weight * dual
        coef_term = weighted @ program.X - program.ridge * self.coef
        intercept_term = float(weighted.sum())
        dual_bound = program.epsilon * (program.weight @ attacked_error)
        if self.quadratic is not None:
            point = np.concatenate([self.coef, [self.intercept, bound]])
            negative_gradient = self.quadratic.linear - self.quadratic.hessian @ point
            coef_term += negative_gradient[:-2]
            intercept_term += negative_gradient[-2]
            dual_bound -= negative_gradient[-1]
        if not program.has_intercept:
            intercept_term = 0.0
        return coef_term, intercept_term, dual_bound

    def _compute_kkt_residuals(self) -> None:
        """Compute the residual of each equality constraint and optimality condition."""
        program = self.program
        rows = self.rows
        cone = self.cone
        bound = cone.bound.sum()
        self.dual_bound = cone.dual_bound.sum() / len(cone.dual_bound)
        self.row_error = program.compute_residuals(self.coef, self.intercept) - rows.value
        self.value_error = program.threat.compute_sensitivity(self.coef) - cone.value
        self.dual_bound_error = rows.bound + program.epsilon * bound - rows.dual_bound
        coef_term, self.intercept_error, dual_bound = self._compute_stationarity_terms(
            bound, rows.subgradient, rows.dual_bound
        )
        self.coef_error = coef_term - program.threat.compute_perturbation(cone.subgradient)
        self.bound_error = self.dual_bound - dual_bound

    def _compute_direction(self, target: float | None) -> float:
        """Compute the direction toward complementarity products of ``target``, or of zero if it is None.

        Return 1 / (the maximum feasible step length).
        """
        program = self.program
        rows = self.rows
        cone = self.cone
        system = self.system
        if target is None:
            row_offset, row_bound_offset = rows.compute_offsets()
            offset, bound_offset = cone.compute_offsets()
        else:
            row_offset, row_bound_offset = rows.compute_offsets(target / program.weight)
            offset, bound_offset = cone.compute_offsets(target * self.cone_weight)
        offset = offset - self.value_error
        # Each entry of an ℓ1 norm starts with a separate dual bound.
        dual_bound_deviation = self.dual_bound - cone.dual_bound

        # Build the right-hand sides, with Δz = z_offset + damping·(coupling·(Δr − row_offset) + εΔt).
        z_offset = system.damping * (self.dual_bound_error + row_bound_offset)
        residual_offset = rows.coupling * z_offset / system.row_curvature
        total_z_offset = program.weight @ (z_offset * rows.curvature / system.row_curvature)
        f = self.coef_error + program.threat.compute_perturbation(
            cone.curvature * offset - cone.coupling * dual_bound_deviation
        )
        g = self.row_error - row_offset + residual_offset
        h = np.zeros(BORDER_SIZE)
        h[INTERCEPT] = self.intercept_error
        h[BOUND] = self.bound_error - program.epsilon * total_z_offset
        h[DUAL_BOUND] = (
            cone.coupling @ offset - bound_offset.sum() + cone.bound_sensitivity @ dual_bound_deviation
        )
        if isinstance(cone, SecondOrderCone):
            h[RANK_ONE] = -cone.rank_one @ offset
        coef_step, v, border = system.solve(f, g, h, self.n_refinements)

        # Recover the steps of the eliminated variables.
        dual_step = v / program.weight
        shift_step = program.epsilon * border[BOUND]
        net_step = dual_step / system.row_curvature - system.row_coupling * shift_step - residual_offset
        dual_bound_step = z_offset + system.damping * (rows.coupling * net_step + shift_step)
        row_inverse_step = rows.complete_direction(net_step + row_offset, dual_bound_step)
        value_step = program.threat.compute_sensitivity(coef_step) + self.value_error
        cone_inverse_step = cone.complete_direction(value_step, dual_bound_deviation + border[DUAL_BOUND])
        self.step = PrimalDualPoint(coef_step, border[INTERCEPT], dual_step, cone.subgradient_step)

        inverse_step = max(row_inverse_step, cone_inverse_step)
        # Every tangent step leaves the second-order cone, which does not change the active set.
        self.keeps_active_set = (inverse_step if program.is_l1 else row_inverse_step) < _MAX_OVERSHOOT
        return inverse_step

    def compute_predictor(self) -> Any:
        """Factor the Newton system and compute the predictor direction. Return the predicted duality gap."""
        program = self.program
        rows = self.rows
        cone = self.cone
        rows.linearize()
        cone.linearize()
        self._compute_kkt_residuals()
        factor = partial(
            RidgeSystem,
            program,
            curvature=cone.curvature + self.min_curvature,
            extra_hessian=self.quadratic.hessian[:-2, :-2] if self.quadratic else None,
            cached_gram=self.cached_gram,
            use_qr=self.use_qr,
            active_columns=self.active_columns,
        )
        self.system = NewtonSystem(program, self.quadratic, rows, cone, factor)
        self.gap = program.weight @ rows.products + cone.products.sum()
        self.step_length = 1 / max(self._compute_direction(None), 1)
        predicted_row_gap = program.weight @ rows.compute_products_after(self.step_length)
        self.predicted_gap = abs(predicted_row_gap + cone.compute_products_after(self.step_length).sum())
        return 2 * self.predicted_gap

    def _compute_point_at(self, step_length: float) -> PrimalDualPoint:
        return PrimalDualPoint(
            self.coef + step_length * self.step.coef,
            self.intercept + step_length * self.step.intercept,
            self.rows.subgradient + step_length * self.step.dual,
            self.cone.subgradient + step_length * self.step.subgradient,
        )

    def compute_feasible_step(self) -> PrimalDualPoint:
        """Return the point after the longest feasible predictor step."""
        return self._compute_point_at(self.step_length)

    def compute_full_step(self) -> PrimalDualPoint:
        """Return the point after a full predictor step, with exact zeros. Its error is O(gap²)."""
        point = self._compute_point_at(1.0)
        if isinstance(self.cone, AbsoluteValueCone):
            # For a nearly fixed column, eᵢθᵢ is indistinguishable from zero, so its effect on the predictions
            # decides.
            program = self.program
            effects = np.abs(point.coef) * program.column_rms
            is_needed = program.is_nearly_fixed & (effects > _PREDICTION_ATOL)
            is_movable = program.threat.radii > 0
            point.coef[self.cone.is_vanishing() & is_movable & ~is_needed] = 0
        return point

    def recenter(self, gap: float) -> InteriorPointMethod:
        """Start a new run at the full predictor step. For a tiny ``gap`` this is active-set Newton."""
        method = InteriorPointMethod(
            self.program, self.compute_full_step(), gap, self.quadratic, self.cached_gram, self.use_qr
        )
        method.active_columns = self._select_active_columns()
        if not self.system.ridge_system.is_wide:
            # At a tiny gap, rows with zero residual have such large weights that Xᵀ diag(weight) X has only
            # three accurate digits.
            method.enable_refinement()
        return method

    def enable_refinement(self) -> None:
        """Apply at least one step of iterative refinement to every later direction."""
        self.n_refinements = max(self.n_refinements, 1)

    def take_corrector_step(self) -> None:
        """Take the corrector step, reusing the factorization and direction of ``compute_predictor``."""
        if self.restarts_left and self.step_length < _RESTART_STEP_LENGTH:
            self.start_gap /= max(self.step_length, _MIN_STEP_LENGTH)
            self.restarts_left -= 1
            self._initialize()
            return
        self.restarts_left = 0
        self.active_columns = self._select_active_columns()
        centering = min(1, self.predicted_gap / self.gap) ** 3  # Mehrotra's rule
        target = centering * self.gap / self.degree
        step_length = 1 / max(self._compute_direction(target) / _FRACTION_TO_BOUNDARY, 1)
        self.rows.take_step(step_length)
        self.cone.take_step(step_length)
        self.coef = self.coef + step_length * self.step.coef
        self.intercept += step_length * self.step.intercept

    def _select_active_columns(self) -> Indices | None:
        """Return the columns that the next factorization needs, or None to use all columns.

        A column that is far from entering the support has a negligible weight in X diag(1/penalty) Xᵀ.
        """
        n_rows, n_columns = self.program.X.shape
        min_columns = n_rows + n_rows // 5 + _N_EXTRA_COLUMNS
        max_columns = _MAX_ACTIVE_FRACTION * n_columns
        if self.use_qr or not isinstance(self.cone, AbsoluteValueCone):
            return None
        if min_columns > max_columns or self.step_length <= _MIN_SCREENING_STEP:
            return None
        distances = np.where(self.program.is_nearly_fixed, 0, self.cone.compute_entry_distances())
        cutoff = max(_MAX_ENTRY_DISTANCE, np.partition(distances, min_columns)[min_columns])
        active_columns = np.flatnonzero(distances <= cutoff)
        return active_columns if 0 < len(active_columns) < max_columns else None
