"""The primal-dual Newton method for the smoothed multinomial loss, and its preconditioner.

The notation is that of ``loss.py``. The dual variable u is updated separately from the coefficients, as in
Chan, Golub and Mulet's primal-dual method for total variation. That keeps the step sizes large when the
smoothing μ is small. The Newton systems are solved by preconditioned conjugate gradients (CG).

The Hessian's data term couples the features of one class, through Xᵀ diag(wπₖ(1 − πₖ)) X. The smoothed norm
couples the classes of one feature, with a curvature that grows as μ decreases. Let C be the Hessian's
diagonal blocks by class, F its diagonal blocks by feature, and L the coupling between classes. The
preconditioner is one block Gauss-Seidel sweep over the classes, the features and the classes again:

    C⁻¹ + C⁻¹(L + LF⁻¹L)C⁻¹.

If C is too large to invert, the preconditioner is F⁻¹.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastadv._backend.parallel import ParallelExecutor
from fastadv._solvers.cholesky import get_diagonal_view
from fastadv._solvers.classification.numerics import (
    JACOBI_DATA_FRACTION,
    OBJECTIVE_RTOL,
    solve_conjugate_gradient,
)
from fastadv._solvers.design import compute_gram
from fastadv._solvers.multinomial.loss import ClassPairs, SmoothedIterate
from fastadv._types import Matrix, Vector

# Inverting C must cost less than the products with X that it saves, and take under 2 GB.
_MAX_SMALL_BLOCK_ORDER = 100
_MAX_FLOPS_PER_ENTRY = 2000
_MAX_BLOCK_ENTRIES = 8e7

_GRAM_REUSE_RTOL = 0.5  # the Gram matrices are recomputed after this relative change in the variances
_MIN_RELATIVE_VARIANCE = 1e-12  # a floor relative to the largest variance, so that no class block is zero

# Relative diagonal shifts that keep numerically singular matrices positive definite.
_CLASS_JITTER = 16  # in machine epsilons of the dtype of X
_FEATURE_JITTER = 1e-13


_MAX_STALLS = 8  # a stall is a step whose predicted decrease is within rounding error
# A well-conditioned solve takes 5 to 20 steps. Later steps use float64 and the tighter CG tolerance.
_MAX_FAST_STEPS = 25
_LOOSE_CG_RTOL = 0.1  # the relative residual at which CG stops
_TIGHT_CG_RTOL = 1e-3
_MIN_PROBA = 1e-20  # products with subnormal numbers are slow

# The smoothing may account for 0.4 of the gap that tol allows, so a reduction of μ targets slightly less.
_MAX_SMOOTHING_GAP_FRACTION = 0.4
_TARGET_SMOOTHING_GAP_FRACTION = 0.3
_MIN_SMOOTHING_FACTOR = 0.2  # after a larger reduction of μ the line search accepts only short steps


def _can_invert_blocks(X: Any, n_classes: int, is_high_precision: bool) -> bool:
    order = X.shape[1]
    if order <= _MAX_SMALL_BLOCK_ORDER:
        return True
    if order > X.shape[0] and not is_high_precision:  # each block is rank deficient apart from the penalty
        return False
    return order**3 < _MAX_FLOPS_PER_ENTRY * X.size and n_classes * order**2 < _MAX_BLOCK_ENTRIES


class Preconditioner:
    """An approximate inverse Hessian. It maps a residual (n_classes, n_columns) to a step.

    Like Θ, the step sums to zero over the classes.
    """

    def __init__(
        self, X: Any, pairs: ClassPairs, workers: ParallelExecutor, is_high_precision: bool = False
    ) -> None:
        self.X = X
        self.pairs = pairs
        self.workers = workers
        self.has_class_blocks = _can_invert_blocks(X, pairs.n_classes, is_high_precision)
        self.variances: Matrix = np.zeros((pairs.n_classes, X.shape[0]))

    def increase_precision(self, X: Any) -> Preconditioner:
        """Return a preconditioner for the float64 ``X`` that uses class blocks unless they cost too much."""
        return Preconditioner(X, self.pairs, self.workers, is_high_precision=True)

    def update(self, variances: Matrix, pair_curvature: Matrix, l2_penalty: Vector) -> None:
        """Recompute the blocks for the current iterate.

        ``variances`` (n_classes, n_rows) is wπ(1 − π), and ``pair_curvature`` (n_pairs, n_columns) is the
        diagonal of the Hessian of τₖₗNₖₗ.
        """
        if np.abs(variances - self.variances).sum() > _GRAM_REUSE_RTOL * variances.sum():
            self._update_data_term(np.maximum(variances, _MIN_RELATIVE_VARIANCE * variances.max()))
        coupling = self.pairs.to_symmetric(pair_curvature.T)
        jitter = _CLASS_JITTER * np.finfo(self.X.dtype).eps * self.data_diagonal
        diagonal = coupling.sum(2).T + l2_penalty + jitter
        feature_blocks = -coupling
        get_diagonal_view(feature_blocks)[:] = (diagonal + self.data_diagonal).T * (1 + _FEATURE_JITTER)
        inverses = np.linalg.inv(feature_blocks)
        if self.has_class_blocks:
            inverses = coupling + coupling @ inverses @ coupling
            class_blocks = self.grams.copy()
            get_diagonal_view(class_blocks)[:] += diagonal
            self.class_inverses = np.linalg.inv(class_blocks)
        self.feature_blocks = np.moveaxis(inverses, 0, -1).copy()  # features last, for long inner loops

    def _update_data_term(self, variances: Matrix) -> None:
        self.variances = variances
        if self.has_class_blocks:
            self.grams = np.array(
                [compute_gram(self.X, class_variances, self.workers) for class_variances in variances]
            )
            self.data_diagonal = get_diagonal_view(self.grams)
        else:
            self.data_diagonal = JACOBI_DATA_FRACTION * variances @ (self.X * self.X)

    def _apply_feature_blocks(self, residual: Matrix) -> Matrix:
        return np.einsum("kli,li->ki", self.feature_blocks, residual)

    def _apply_class_blocks(self, residual: Matrix) -> Matrix:
        return (self.class_inverses @ residual[..., None])[..., 0]

    def __call__(self, residual: Matrix) -> Matrix:
        residual = residual - residual.mean(0)
        if self.has_class_blocks:
            coupled = self._apply_feature_blocks(self._apply_class_blocks(residual))
            step = self._apply_class_blocks(residual + coupled)
        else:
            step = self._apply_feature_blocks(residual)
        return step - step.mean(0)


class _Hessian:
    """The Hessian of the smoothed loss at ``iterate`` and u = ``dual``, as an operator. X may be float32."""

    def __init__(self, point: SmoothedIterate, dual: Matrix, X: Any) -> None:
        self.loss = point.loss
        self.dual = dual
        self.X = X
        self.pair_weights = point.pair_weights[:, None]
        self.norm_gradients = point.sensitivities / point.smoothed_norms  # the smoothed norm's gradient
        self.proba = np.where(point.proba > _MIN_PROBA, point.proba, 0).astype(X.dtype)
        self.weighted_proba = self.proba * self.loss.labels.weight.astype(X.dtype)
        # The diagonal of the smoothed norm's Hessian.
        if self.loss.norm == 2:
            self.norm_curvatures = 1 / point.smoothed_norms
        else:
            self.norm_curvatures = (1 - dual * self.norm_gradients) / point.smoothed_norms

    def compute_sensitivities(self, step: Matrix) -> Matrix:
        return self.loss.pairs.compute_differences(step) * self.loss.radii

    def compute_dual_step(self, sensitivity_step: Matrix) -> Matrix:
        """Return the linearized change in u for ``sensitivity_step``, using the symmetrized Jacobian."""
        loss = self.loss
        if loss.norm == 2:
            along_dual = self.dual * loss.compute_inner_products(self.norm_gradients, sensitivity_step)
            along_gradients = self.norm_gradients * loss.compute_inner_products(self.dual, sensitivity_step)
            sensitivity_step = sensitivity_step - (along_dual + along_gradients) / 2
        return self.norm_curvatures * sensitivity_step

    def matvec(self, step: Matrix) -> Matrix:
        """Return the Hessian times ``step``, shape (n_classes, n_columns)."""
        loss = self.loss
        sensitivity_step = self.compute_sensitivities(step)
        shifts = np.einsum("pi,pi->p", self.norm_gradients, sensitivity_step)
        residuals = loss.add_attack_shifts(step.astype(self.X.dtype) @ self.X.T, shifts)
        residuals -= np.einsum("kj,kj->j", self.proba, residuals)
        residuals *= self.weighted_proba
        pair_weight_step = loss.pairs.sum_by_pair(residuals)[:, None]
        dual_step = self.compute_dual_step(sensitivity_step)
        pair_values = pair_weight_step * self.norm_gradients + self.pair_weights * dual_step
        data_term = loss.labels.sum_by_row(residuals) @ self.X
        return data_term + loss.pairs.sum_by_class(pair_values) * loss.radii + loss.l2_penalty * step


class PrimalDualNewton:
    """The state of one minimization: the primal iterate, ``dual``, and the best ``lower_bound`` so far."""

    def __init__(self, point: SmoothedIterate, dual: Matrix, preconditioner: Preconditioner) -> None:
        self.iterate = point
        self.dual = dual
        self.preconditioner = preconditioner
        self.lower_bound = 0.0
        self.n_iter = 0

    @property
    def gap(self) -> float:
        """The relative duality gap between the unsmoothed objective and ``lower_bound``."""
        return 1 - self.lower_bound / self.iterate.unsmoothed.objective

    def update_lower_bound(self) -> None:
        self.lower_bound = max(self.lower_bound, self.iterate.compute_dual_objective(self.dual))

    def minimize(self, tol: float, iterations: Iterable[int]) -> None:
        """Step once per item of ``iterations``, reducing μ as needed, until ``gap`` is at most ``tol``."""
        n_stalls = 0
        cg_rtol = _LOOSE_CG_RTOL
        for iteration, _ in enumerate(iterations):
            if iteration == _MAX_FAST_STEPS:
                self.preconditioner = self.preconditioner.increase_precision(self.iterate.loss.X)
                cg_rtol = _TIGHT_CG_RTOL
            decrement = self._take_step(cg_rtol)
            point = self.iterate
            if decrement < OBJECTIVE_RTOL * point.objective:
                n_stalls += 1

            smoothing_gap = point.estimate_smoothing_gap()
            absolute_tol = tol * point.objective
            # The dual objective costs a product with X, so compute it only near convergence.
            if smoothing_gap + point.estimate_optimization_gap(self.dual) <= 2 * absolute_tol:
                self.update_lower_bound()
                if self.gap <= tol:
                    return
            if n_stalls > _MAX_STALLS:
                return
            if smoothing_gap > max(decrement, _MAX_SMOOTHING_GAP_FRACTION * absolute_tol):
                target_gap = _TARGET_SMOOTHING_GAP_FRACTION * absolute_tol
                factor = max(_MIN_SMOOTHING_FACTOR, target_gap / smoothing_gap)
                self.iterate = point.with_smoothing(factor * point.smoothing)

    def _take_step(self, cg_rtol: float) -> float:
        """Take one Newton step, solved to the relative residual ``cg_rtol``. Return the Newton decrement."""
        point = self.iterate
        loss = point.loss
        hessian = _Hessian(point, self.dual, self.preconditioner.X)
        variances = loss.labels.sum_by_row(loss.labels.weight * point.proba * (1 - point.proba))
        pair_curvature = hessian.pair_weights * hessian.norm_curvatures * loss.radii**2
        self.preconditioner.update(variances, pair_curvature, loss.l2_penalty)
        gradient = point.compute_gradient(hessian.norm_gradients)
        step = solve_conjugate_gradient(hessian.matvec, self.preconditioner, -gradient, cg_rtol)
        decrement = -float(np.vdot(gradient, step))
        dual_step = hessian.compute_dual_step(hessian.compute_sensitivities(step))
        self.dual = loss.project_dual(hessian.norm_gradients + dual_step)
        self.iterate = point.search_line(step, decrement)
        self.n_iter += 1
        return decrement
