"""Stage 2 on wide data under a weighted ℓ₂ threat: a ridge regression, solved in its dual.

``dual`` defines each fold's objective J, and its K, p, C, H, γ, offsets and loss offset. At a shrinkage α the
fold minimizes J + α‖Dθ‖². Write α = Λ·t/(1 − t), where Λ is ``eigenvalue_bound``, an upper bound on the
eigenvalues of stage 2's matrix. Then α = ∞ is the regular point t = 1. With the radii ρ and the filter
factors f of the fixed features, define

    ℓ = (1 − t)·ridge/ρ² + Λt,    M = diag(1/f) + (1 − t)K diag(1/ℓ)Kᵀ,    G = K diag(1/ℓ²)Kᵀ.

M and G have shape (rank, rank), and all folds share them. A fold's dual vector u then follows from

    (H + CᵀM⁻¹C)γ = CᵀM⁻¹p − offsets,    u = M⁻¹(p − Cγ),    Dθ = (1 − t)Kᵀu/ℓ,
    ‖Dθ‖² = (1 − t)²·uᵀGu,    J + α‖Dθ‖² = p·M⁻¹p − γ·(CᵀM⁻¹p − offsets) − loss_offset.

Stage 2's optimality condition is α‖Dθ‖ = ε·s(c₀s + N)/(s + c₀N). Here D is the threat, ε its radius, N =
ε‖Dθ‖, c₀ = √(2/π), and s² = σ² + J is the noise variance plus the loss on the pseudo-labels. The equation's
*residual* is the log of its left side over its right side. It increases with log t. If it is still negative
at t = 1, then α = ∞.

One evaluation serves all folds, but each fold has its own root. The roots are close together, and the
quantities that a fold needs have no pole within π of the real axis of log t. So they are evaluated at a few
Chebyshev nodes of a *panel*, an interval around the roots, and each fold solves its equation on the
interpolating polynomials.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.polynomial.chebyshev import chebpts2, chebvander

from fastadv._backend.cython.dual_ridge import DualRidgeSolver
from fastadv._backend.parallel import ParallelExecutor, raise_if_cancelled
from fastadv._backend.protocol import FoldRegressions, LossSums, RidgeBatch, TestRowBatch
from fastadv._two_stage.decomposition import CandidateBatch
from fastadv._two_stage.shrinkage import MEAN_ABS_NORMAL, solve_shrinkages
from fastadv._two_stage.solvers.base import Stage2Solution
from fastadv._two_stage.solvers.chebyshev import WeightedGrams, count_chebyshev_nodes, pack_lower
from fastadv._two_stage.solvers.dual import DualSolution, DualSolver, FoldSolutions
from fastadv._two_stage.solvers.subspace import SchurComplement
from fastadv._types import Array, Indices, Mask, Matrix, Vector

# A Cholesky pivot below this fraction of its diagonal entry has lost six significant digits.
_MIN_RELATIVE_PIVOT = 1e-6
# J is a difference. If σ² + J is below this fraction of its terms, J is recomputed without cancellation.
_MIN_RELATIVE_LOSS = 1e-3
# Tolerances on the full fit's log t: as the folds' starting point, and for computing θ.
_COARSE_TOLERANCE = 0.1
_FINE_TOLERANCE = 1e-12
# The initial α is at least this fraction of ridge/ρ². Far below that, J is dominated by rounding error.
_MIN_RELATIVE_INITIAL_SHRINKAGE = 1e-3
# With σ = 0 the residual tends to a constant as α → 0. Its sign is tested where J/(α‖Dθ‖²) is this ratio, to
# within the factor below. There θ equals b to half of float64's precision, and J retains the other half.
_ZERO_ROOT_RATIO = 1e-8
_ZERO_ROOT_FACTOR = 10
_TINY = 1e-300  # replaces 0 in a divisor or a logarithm
# In log t. A search from above then reaches the root before the region where rounding error dominates.
_MAX_STEP = 3.0
# Enough steps to cross the range of float64 and then bisect.
_MAX_ITER = 400
# After this many iterations rounding error may mislead the secant method, so every other step bisects.
_MAX_SECANT_ITER = 10
# The slope over a shorter step would be dominated by the residual's rounding error.
_MIN_SECANT_STEP = 1e-9
# A panel covers its folds' estimated roots, padded on each side by a fraction of their range plus a constant.
_PAD_FRACTION = 0.15
_MIN_PAD = 1e-3
# The constant grows by this factor, up to ``_MAX_PAD``, each time that a root lies outside the panel.
_PAD_GROWTH = 10
_MAX_PAD = 0.5
# In log t. Over a wider panel ‖Dθ‖² varies so much that its smallest values lose precision.
_MAX_PANEL_WIDTH = 2.0
# Extra nodes, because a root amplifies the residual's error. This matters most near t = 1, where ‖Dθ‖ is
# proportional to 1 − t.
_EXTRA_NODES = 1
_EXTRA_NODES_NEAR_ONE = 3
_LOG_T_NEAR_ONE = -0.5  # in log t
# For a root, with the panel scaled to [−1, 1].
_PANEL_TOLERANCE = 1e-12


class RootEstimate(NamedTuple):
    """An estimate of the full fit's root, and the residual's derivative with respect to log t there."""

    log_t: float
    slope: float


@dataclass(frozen=True)
class ShrinkageEquation:
    """The equations of a batch of folds. A fold's *values* are ‖Dθ‖²/(1 − t)², J and its test rows' γ."""

    evaluate: Callable[[Vector, FoldRegressions], Array]  # returns (n_points, n_folds, 2 + fold_size)
    eigenvalue_bound: float
    folds: FoldRegressions

    def __getitem__(self, folds: Indices) -> ShrinkageEquation:
        return replace(self, folds=self.folds[folds])

    def compute_values(self, log_ts: Vector) -> Array:
        return self.evaluate(log_ts, self.folds)

    def detect_zero_roots(self, log_t: float) -> Mask:
        """Return whether each fold's root is α = 0, which is possible only with σ = 0.

        J/(α‖Dθ‖²) is roughly proportional to α, so a few steps lead from any ``log_t`` to
        ``_ZERO_ROOT_RATIO``.
        """
        has_zero_root = np.zeros(len(self.folds), dtype=bool)
        is_pending = np.full(len(self.folds), self.folds.noise_var == 0)
        log_t = min(log_t, _LOG_T_NEAR_ONE)
        while is_pending.any() and log_t > math.log(_TINY):
            values = self.compute_values(np.array([log_t]))[0]
            penalties = -self.eigenvalue_bound * math.exp(log_t) * math.expm1(log_t) * values[:, 0]
            ratios = values[:, 1] / np.maximum(penalties, _TINY)
            has_zero_root[is_pending] = self.compute_residuals(log_t, values)[is_pending] > 0
            is_pending &= has_zero_root & (ratios > _ZERO_ROOT_FACTOR * _ZERO_ROOT_RATIO)
            log_t += math.log(_ZERO_ROOT_RATIO / ratios[is_pending].min(initial=1))
        return has_zero_root

    def compute_residuals(self, log_ts: Array | float, values: Array) -> Array:
        """Return each fold's residual, given its ``values`` at ``log_ts``."""
        folds = self.folds
        squared_norm: Array = np.maximum(values[..., 0], _TINY)
        scaled_norm: Array = np.sqrt(squared_norm)
        max_shift = -folds.epsilon * np.expm1(log_ts) * scaled_norm
        bias_var: Array = np.maximum(folds.covariance_scales * values[..., 1], _TINY)
        residual_std: Array = np.sqrt(folds.noise_var + bias_var)
        ratio = (MEAN_ABS_NORMAL * residual_std + max_shift) / (residual_std + MEAN_ABS_NORMAL * max_shift)
        return (
            log_ts
            + np.log(folds.covariance_scales * self.eigenvalue_bound * scaled_norm)
            - np.log(folds.epsilon * residual_std * ratio)
        )


def find_full_fit_root(equation: ShrinkageEquation, guess: RootEstimate, tolerance: float) -> RootEstimate:
    """Find the root of a single fit by the secant method from ``guess``, safeguarded by bisection."""
    log_t, slope = guess
    if log_t == -np.inf:
        return guess
    low = -np.inf
    high = np.inf
    previous: tuple[float, float] | None = None
    for iteration in range(_MAX_ITER):
        values = equation.compute_values(np.array([log_t]))[0]
        residual = equation.compute_residuals(log_t, values)[0]
        if residual <= 0 and log_t == 0:
            return RootEstimate(0.0, slope)
        if residual < 0:
            low = log_t
        else:
            high = log_t
        if previous is not None and abs(log_t - previous[0]) > _MIN_SECANT_STEP:
            slope = max((residual - previous[1]) / (log_t - previous[0]), _MIN_SECANT_STEP)
        step = float(np.clip(-residual / slope, -_MAX_STEP, _MAX_STEP))
        next_log_t = min(log_t + step, 0.0)
        if previous is not None and (abs(step) <= tolerance or high - low <= tolerance):
            return RootEstimate(float(np.clip(next_log_t, low, high)), slope)
        previous = log_t, residual
        is_stalling = iteration > _MAX_SECANT_ITER and iteration % 2 == 1 and math.isfinite(high - low)
        log_t = next_log_t if low <= next_log_t <= high and not is_stalling else (low + high) / 2
    raise FloatingPointError("The shrinkage has no finite solution: the inputs overflow float64.")


class _Panel:
    """Chebyshev interpolants of the folds' values, for log t from ``start`` to ``stop``."""

    def __init__(self, equation: ShrinkageEquation, start: float, stop: float) -> None:
        self.equation = equation
        self.stop = stop
        self.half_width = (stop - start) / 2
        n_extra_nodes = _EXTRA_NODES_NEAR_ONE if stop > _LOG_T_NEAR_ONE else _EXTRA_NODES
        self.points = chebpts2(count_chebyshev_nodes(self.half_width) + n_extra_nodes)
        self.nodes = self.to_log_ts(self.points)
        self.values = equation.compute_values(self.nodes)
        self.residuals = equation.compute_residuals(self.nodes[:, None], self.values)  # (n_nodes, n_folds)
        to_coefficients = np.linalg.inv(chebvander(self.points, len(self.points) - 1))
        self.coefficients = np.tensordot(to_coefficients, self.values, axes=1)

    def to_log_ts(self, points: Vector) -> Vector:
        return self.stop + self.half_width * (points - 1)

    def _interpolate(self, points: Vector) -> Matrix:
        """Return each fold's values at its own entry of ``points``, which are in [−1, 1]."""
        polynomials = np.cos(np.arange(len(self.points))[:, None] * np.arccos(points))
        return np.einsum("kf,kfq->fq", polynomials, self.coefficients)

    def find_roots(self) -> tuple[Vector, Matrix]:
        """Return each fold's log t and values. A fold whose root is outside gets the nearer endpoint."""
        folds = np.arange(self.residuals.shape[1])
        above = np.clip(np.count_nonzero(self.residuals < 0, axis=0), 1, len(self.points) - 1)
        # Anderson–Björck regula falsi between two adjacent nodes. SciPy's elementwise ``find_root`` takes
        # four times as long here, which is a fifth of a small fit.
        other, other_residuals = self.points[above - 1], self.residuals[above - 1, folds]
        points, residuals = self.points[above], self.residuals[above, folds]
        is_pending = (other_residuals < 0) & (residuals > 0)
        points = np.where(other_residuals >= 0, other, points)
        values = self._interpolate(points)
        for _ in range(_MAX_ITER):
            fractions = np.divide(
                residuals, residuals - other_residuals, out=np.zeros(len(folds)), where=is_pending
            )
            steps = fractions * (other - points)
            is_pending &= np.abs(steps) > _PANEL_TOLERANCE
            if not is_pending.any():
                break
            next_points = np.clip(points + steps, -1, 1)
            values = self._interpolate(next_points)
            new_residuals = self.equation.compute_residuals(self.to_log_ts(next_points), values)
            has_crossed = new_residuals * residuals < 0
            damping = 1 - np.divide(new_residuals, residuals, out=np.zeros(len(folds)), where=is_pending)
            other = np.where(has_crossed, points, other)
            other_residuals = np.where(
                has_crossed, residuals, other_residuals * np.where(damping > 0, damping, 0.5)
            )
            points, residuals = next_points, new_residuals
        return self.to_log_ts(points), values

    def extrapolate_roots(self, end: int, neighbor: int) -> Vector:
        """Estimate the roots beyond the node ``end`` by a secant step through it and ``neighbor``."""
        slopes = (self.residuals[end] - self.residuals[neighbor]) / (self.nodes[end] - self.nodes[neighbor])
        steps = -self.residuals[end] / np.maximum(slopes, _MIN_SECANT_STEP)
        return self.nodes[end] + np.clip(steps, -_MAX_STEP, _MAX_STEP)


def find_fold_roots(equation: ShrinkageEquation, full: RootEstimate) -> tuple[Vector, Matrix]:
    """Return each fold's log t, and its values there, which are NaN if the fold needs a refit."""
    # No Newton step leads away from α = 0, so folds with a positive root are searched from above.
    if full.log_t == -np.inf:
        full = RootEstimate(_LOG_T_NEAR_ONE, 1.0)
    has_zero_root = equation.detect_zero_roots(full.log_t)
    log_ts = np.full(len(has_zero_root), -np.inf)
    values = np.empty((len(log_ts), 2 + equation.folds.test_rows.shape[1]))
    if has_zero_root.any():
        values[:] = equation.compute_values(log_ts[:1])[0]
    positive = np.flatnonzero(~has_zero_root)
    if positive.size:
        log_ts[positive], values[positive] = _find_positive_roots(equation[positive], full)
    return log_ts, values


def _find_positive_roots(equation: ShrinkageEquation, full: RootEstimate) -> tuple[Vector, Matrix]:
    """Estimate each root by a Newton step from the full fit's, then solve on panels, largest roots first."""
    values = equation.compute_values(np.array([full.log_t]))[0]
    residuals = equation.compute_residuals(full.log_t, values)
    steps = np.clip(-np.nan_to_num(residuals) / full.slope, -_MAX_STEP, _MAX_STEP)
    log_ts = np.minimum(full.log_t + steps, 0)  # an estimate, until the fold is solved
    low = np.where(residuals < 0, full.log_t, -np.inf)
    high = np.where(residuals < 0, 0.0, full.log_t)
    pads = np.full(len(residuals), _MIN_PAD)
    is_pending = ~np.isnan(residuals) & (low < high)

    for _ in range(_MAX_ITER):
        if not is_pending.any():
            break
        highest = log_ts[is_pending].max()
        indices = np.flatnonzero(is_pending & (log_ts >= highest - _MAX_PANEL_WIDTH))
        lowest = log_ts[indices].min()
        pad = _PAD_FRACTION * (highest - lowest) + pads[indices].max()
        panel = _Panel(equation[indices], lowest - pad, min(highest + pad, 0.0))
        log_ts[indices], values[indices] = panel.find_roots()

        # If a root is outside the panel, the panel is removed from its bracket, and its next panel is wider.
        is_below: Mask = (panel.residuals[0] > 0) & (panel.nodes[0] > low[indices])
        is_above: Mask = (panel.residuals[-1] < 0) & (panel.stop < high[indices]) & ~is_below
        below: Indices = indices[is_below]
        above: Indices = indices[is_above]
        high[below] = np.minimum(high[below], panel.nodes[0])
        low[above] = np.maximum(low[above], panel.stop)
        log_ts[below] = np.maximum(panel.extrapolate_roots(0, 1)[is_below], low[below])
        log_ts[above] = np.minimum(panel.extrapolate_roots(-1, -2)[is_above], high[above])
        grown_pads: Vector = _PAD_GROWTH * pads[indices]
        pads[indices] = grown_pads.clip(max=_MAX_PAD)

        needs_refit = np.isnan(panel.residuals).any(axis=0)
        values[indices[needs_refit]] = np.nan
        is_pending[indices] = (is_below | is_above) & ~needs_refit
    values[is_pending] = np.nan
    return log_ts, values


class DualRidge:
    """The dual ridge systems at one stage-1 penalty, as functions of log t."""

    def __init__(self, schur: SchurComplement, factor_statistics: FactorStatistics, ridge: float) -> None:
        self.schur = schur
        self.factor_statistics = factor_statistics
        self.grams = factor_statistics.grams
        self.ridge = ridge
        self.filter_factors = self.schur.compute_filter_factors(ridge)
        # The positions of the diagonal in a packed matrix.
        self.diagonal_indices = np.cumsum(np.arange(1, len(self.filter_factors) + 1)) - 1
        self.eigenvalue_bound = (
            factor_statistics.norms_sq @ self.filter_factors + ridge / self.schur.radii.min() ** 2
        )

    def _compute_penalties(self, log_t: Vector | float, radii_sq: Vector) -> Array:
        """Return ℓ for each of ``radii_sq``, along a new last axis."""
        column = np.asarray(log_t)[..., None]
        return -np.expm1(column) * self.ridge / radii_sq + self.eigenvalue_bound * np.exp(column)

    def _compute_matrices(self, log_ts: Vector) -> tuple[Matrix, Matrix]:
        """Return the packed M and G at each of ``log_ts``."""
        inverse_penalties = 1 / self._compute_penalties(log_ts, self.grams.radii_sq)
        complements = -np.expm1(log_ts)[:, None]
        sums = self.grams.compute_sums(
            np.concatenate([complements * inverse_penalties, inverse_penalties**2])
        )
        matrices = sums[: len(log_ts)]
        matrices[:, self.diagonal_indices] += 1 / self.filter_factors
        return matrices, sums[len(log_ts) :]

    def _solve_graded(self, log_t: float, folds: FoldRegressions, out: Matrix) -> tuple[Matrix, Matrix]:
        """Solve the folds into ``out`` when a few features dominate M, so that Cholesky loses precision.

        A pivoted QR decomposition of M's factor gives each such feature its own basis vector. Return the
        folds' u, and K, in that basis.
        """
        penalties = self._compute_penalties(log_t, self.schur.radii**2)
        weighted = self.schur.factor * np.sqrt(-np.expm1(log_t) / penalties)
        root = np.hstack([weighted, np.diag(self.filter_factors**-0.5)])
        basis, triangle, order = scipy.linalg.qr(root, mode="economic", pivoting=True, overwrite_a=True)
        factor = basis.T @ self.schur.factor
        for axis, feature in enumerate(order[: len(basis)]):
            if feature < len(penalties):  # Dθ would otherwise amplify the rounding error in these entries.
                factor[axis + 1 :, feature] = 0
        gram_root = factor / penalties
        kernel = DualRidgeSolver(
            replace(folds, pseudo_labels=folds.pseudo_labels @ basis, test_rows=folds.test_rows @ basis)
        )
        if not kernel.solve(pack_lower(triangle @ triangle.T), pack_lower(gram_root @ gram_root.T), out):
            raise FloatingPointError("The radii and the columns' units together span too many decades.")
        return kernel.duals, factor

    def compute_values(self, log_ts: Vector, folds: FoldRegressions) -> Array:
        """Return the values that ``ShrinkageEquation`` defines, as (n_points, n_folds, 2 + fold_size)."""
        kernel = DualRidgeSolver(folds)
        values = np.empty((len(log_ts), len(folds), 2 + folds.test_rows.shape[1]))
        for log_t, matrix, gram, out in zip(log_ts, *self._compute_matrices(log_ts), values, strict=True):
            raise_if_cancelled()
            if kernel.solve(matrix, gram, out) < _MIN_RELATIVE_PIVOT:
                self._solve_graded(log_t, folds, out)
            # Subtract α‖Dθ‖².
            out[:, 1] += self.eigenvalue_bound * math.exp(log_t) * math.expm1(log_t) * out[:, 0]
            has_cancellation = folds.noise_var + out[:, 1] < _MIN_RELATIVE_LOSS * folds.loss_magnitudes
            if has_cancellation.any() and log_t > -math.inf:
                out[has_cancellation, 1] = self._compute_losses_directly(
                    log_t, folds[np.flatnonzero(has_cancellation)]
                )
        return values

    def _compute_losses_directly(self, log_t: float, folds: FoldRegressions) -> Vector:
        """Return J = α·Dθ·(Db − Dθ), which needs no loss offset but costs a product with every feature."""
        scaled = self.compute_scaled_sensitivities(log_t, folds)
        sensitivity_change = self.compute_scaled_sensitivities(-math.inf, folds) + math.expm1(log_t) * scaled
        return self.eigenvalue_bound * math.exp(log_t) * np.vecdot(scaled, sensitivity_change)

    def compute_scaled_sensitivities(self, log_t: float, folds: FoldRegressions) -> Matrix:
        """Return each fold's Dθ/(1 − t), with shape (n_folds, n_movable)."""
        kernel = DualRidgeSolver(folds)
        (matrix,), (gram,) = self._compute_matrices(np.array([log_t]))
        unused = np.empty((len(folds), 2 + folds.test_rows.shape[1]))
        if kernel.solve(matrix, gram, unused) < _MIN_RELATIVE_PIVOT:
            duals, factor = self._solve_graded(log_t, folds, unused)
        else:
            duals, factor = kernel.duals, self.schur.factor
        return duals @ factor / self._compute_penalties(log_t, self.schur.radii**2)


class DualL2Solution(DualSolution):
    """Candidates at one penalty. The full fit's roots are refined only on demand, when θ is needed."""

    def __init__(self, solver: DualL2Solver, system: DualRidge, candidates: CandidateBatch) -> None:
        super().__init__(solver, system.ridge, candidates)
        self.system = system
        self.coarse_roots = [
            self._find_coarse_root(full, guess)
            for full, guess in zip(self.full, self._estimate_log_ts(), strict=True)
        ]

    def _find_coarse_root(self, full: FoldRegressions, guess: float) -> RootEstimate:
        equation = self._make_equation(full)
        if equation.detect_zero_roots(guess)[0]:
            return RootEstimate(-math.inf, 1.0)
        return find_full_fit_root(equation, RootEstimate(guess, 1.0), _COARSE_TOLERANCE)

    def _make_equation(self, folds: FoldRegressions) -> ShrinkageEquation:
        return ShrinkageEquation(self.system.compute_values, self.system.eigenvalue_bound, folds)

    def _estimate_log_ts(self) -> Vector:
        """Estimate each candidate's log t by treating stage 2's matrix as diagonal in K's row basis."""
        factor_statistics = self.system.factor_statistics
        variances = factor_statistics.variances * self.system.filter_factors + self.ridge
        labels = np.vstack([full.pseudo_labels for full in self.full])
        sensitivities = labels * self.system.filter_factors * np.sqrt(factor_statistics.variances) / variances
        eigenvalues = variances / factor_statistics.radii_sq
        roots = solve_shrinkages(
            sensitivities * np.sqrt(factor_statistics.radii_sq),
            self.candidates.epsilons,
            self.candidates.noise_vars,
            eigenvalues,
        )
        roots = np.maximum(roots, _MIN_RELATIVE_INITIAL_SHRINKAGE * eigenvalues.min())
        return -np.log1p(self.system.eigenvalue_bound / roots)

    @cached_property
    def _log_ts(self) -> Vector:
        roots = [
            find_full_fit_root(self._make_equation(full), guess, _FINE_TOLERANCE)
            for full, guess in zip(self.full, self.coarse_roots, strict=True)
        ]
        return np.array([root.log_t for root in roots])

    @cached_property
    def sensitivities(self) -> Matrix:
        scaled = [
            self.system.compute_scaled_sensitivities(*pair)
            for pair in zip(self._log_ts, self.full, strict=True)
        ]
        return -np.expm1(self._log_ts)[:, None] * np.vstack(scaled)

    @cached_property
    def norms(self) -> Vector:  # type: ignore[override]
        return np.linalg.norm(self.sensitivities, axis=1)

    @cached_property
    def shrinkages(self) -> Vector:  # type: ignore[override]
        return self._to_shrinkages(self._log_ts)

    def _to_shrinkages(self, log_ts: Vector) -> Vector:
        with np.errstate(divide="ignore"):
            return self.system.eigenvalue_bound * np.exp(log_ts) / np.abs(np.expm1(log_ts))

    def _solve_folds(self, index: int, folds: FoldRegressions) -> FoldSolutions:
        return self._make_solutions(
            folds, *find_fold_roots(self._make_equation(folds), self.coarse_roots[index])
        )

    def evaluate_folds_approximately(self, rows: RidgeBatch, test_batch: TestRowBatch) -> LossSums:
        return self._compute_loss_sums(self._approximate_folds, rows, test_batch, None)

    def _approximate_folds(self, index: int, folds: FoldRegressions) -> FoldSolutions:
        """Solve every fold at the full fit's α, without finding its own root."""
        log_ts = np.full(len(folds), self.coarse_roots[index].log_t)
        return self._make_solutions(folds, log_ts, self.system.compute_values(log_ts[:1], folds)[0])

    def _make_solutions(self, folds: FoldRegressions, log_ts: Vector, values: Matrix) -> FoldSolutions:
        complements: Vector = np.abs(np.expm1(log_ts))
        scaled_norms_sq: Vector = np.maximum(values[:, 0], 0)
        norms = complements * np.sqrt(scaled_norms_sq)
        norms[np.isnan(values[:, 1])] = np.nan
        return FoldSolutions(values[:, 2:], norms, folds.covariance_scales * self._to_shrinkages(log_ts))


class FactorStatistics:
    """The statistics of K that do not depend on the penalty."""

    def __init__(self, schur: SchurComplement, workers: ParallelExecutor) -> None:
        factor = schur.factor
        self.grams = WeightedGrams(factor.T, schur.radii, workers)
        # For each row of K: its squared norm, the same in X's units, and their ratio, a mean of ρ².
        self.norms_sq = np.einsum("ri,ri->r", factor, factor)
        self.variances = np.einsum("ri,ri,i->r", factor, factor, schur.radii**2)
        self.radii_sq = np.full(len(factor), schur.radii.max() ** 2)
        np.divide(self.variances, self.norms_sq, out=self.radii_sq, where=self.norms_sq > 0)


class DualL2Solver(DualSolver):
    """The dual solver for per-feature radii or directions under the ℓ₂ norm."""

    has_approximate_losses = True
    preferred_batch_rows = sys.maxsize  # all folds share each M⁻¹
    _factor_statistics: FactorStatistics | None = None

    def prepare(self, workers: ParallelExecutor) -> None:
        self.get_factor_statistics(workers)

    def get_factor_statistics(self, workers: ParallelExecutor) -> FactorStatistics:
        if self._factor_statistics is None:
            self._factor_statistics = FactorStatistics(self.schur, workers)
        return self._factor_statistics

    def _solve_at_shift(self, candidates: CandidateBatch, ridge: float) -> Stage2Solution:
        return DualL2Solution(
            self, DualRidge(self.schur, self.get_factor_statistics(ParallelExecutor()), ridge), candidates
        )
