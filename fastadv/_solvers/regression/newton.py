"""The Newton system of the interior-point method: a weighted ridge system bordered by four unknowns.

The ridge system has the unknowns Δθ and v = w∘Δu, and is factored in the smaller dimension of X. The border
has Δc, Δt, Δτ, and one unknown for the rank-one term in the Hessian of ‖e∘θ‖₂. The full system is symmetric.
The symbols are defined in program.py and interior_point.py.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np
from scipy import sparse

from fastadv._solvers.cholesky import compute_cholesky, get_diagonal_view, solve_cholesky, solve_triangular
from fastadv._solvers.design import compute_gram, iter_weighted_blocks, take_columns
from fastadv._solvers.regression.cones import AbsoluteValueCone, SecondOrderCone
from fastadv._solvers.regression.program import ConeProgram, Quadratic
from fastadv._types import Array, Indices, Matrix, Vector

# A row whose weight has grown by less than this factor is factored with its original weight.
_MIN_WEIGHT_GROWTH = 1.3
_MAX_UPDATED_FRACTION = 0.8  # if more rows changed, an update of the Gram matrix saves no time
_JITTER = 1e-14  # relative diagonal shift that keeps a numerically singular matrix positive definite
_MIN_COLUMNS_TO_UPDATE = 64  # With fewer columns, a Gram matrix costs little more than a copy of the rows.


def _factor_cholesky(matrix: Matrix, diagonal: Vector) -> Any:
    """Return the upper triangular R with RᵀR = matrix + diag(diagonal). Overwrites ``matrix``."""
    entries = get_diagonal_view(matrix)
    entries += diagonal
    entries *= 1 + _JITTER
    return compute_cholesky(matrix)


def _factor_qr(blocks: Iterable[Matrix], diagonal: Vector) -> Matrix:
    """Return R with RᵀR = Σ blockᵀblock + diag(diagonal), with twice the accurate digits of Cholesky."""
    upper: Any = np.diag(np.sqrt(diagonal))
    for block in blocks:
        upper = np.linalg.qr(np.vstack([block, upper]), mode="r")
    return np.asfortranarray(upper)


def is_wide(X: Any) -> bool:
    return X.shape[0] <= X.shape[1]


def has_expensive_gram(X: Any) -> bool:
    """Return whether updating Xᵀ diag(w) X for a few rows is faster than recomputing it."""
    return X.shape[0] > X.shape[1] >= _MIN_COLUMNS_TO_UPDATE


class RidgeSystem:
    """A factorization of (Q + diag(penalty))θ − Xᵀv = f and Xθ + v / weight + kernel_shift·Σv = g.

    The unknowns are θ and v, and penalty = ridge + curvature·e² + ``program.diagonal_shift``. For a wide X,
    the kernel matrix K = X diag(1/penalty) Xᵀ + diag(1/weight) is factored. Nearly fixed columns would
    dominate K, so they are eliminated through their Schur complement. Centering makes XXᵀ singular along the
    vector of ones, which ``kernel_shift`` corrects. It is 0 if K is not factored.

    Parameters
    ----------
    extra_hessian
        The matrix Q, or None for zero.
    cached_gram
        Xᵀ diag(w) X at the program's weights, which gives an approximate solution. For a wide X it is
        ``PreprocessedDesign.row_gram``, and the penalty must be proportional to e².
    use_qr
        Factor by QR instead of Cholesky. Q must be None.
    active_columns
        For a wide X, build K from these columns only, which gives an approximate solution.
    """

    def __init__(
        self,
        program: ConeProgram,
        weight: Vector,
        curvature: Any,
        extra_hessian: Matrix | None = None,
        cached_gram: Matrix | None = None,
        use_qr: bool = False,
        active_columns: Indices | None = None,
    ) -> None:
        self.X = program.X
        self.weight = weight
        self.extra_hessian = extra_hessian
        self.use_qr = use_qr
        self.penalty = program.ridge + curvature * program.threat.radii**2 + program.diagonal_shift
        self.is_wide = extra_hessian is None and is_wide(self.X)
        self.factored_weight = weight
        self.kernel_shift = 0.0
        if self.is_wide:
            self._factor_kernel(program, cached_gram, active_columns)
            self._factor_nearly_fixed(program)
        else:
            self._factor_gram(program, cached_gram)

    def _factor_gram(self, program: ConeProgram, cached_gram: Matrix | None) -> None:
        if self.use_qr:
            self.upper = _factor_qr(iter_weighted_blocks(self.X, self.weight), self.penalty)
            return
        matrix = self._approximate_gram(program.weight, cached_gram)
        if self.extra_hessian is not None:
            matrix += self.extra_hessian
        self.upper = _factor_cholesky(matrix, self.penalty)

    def _approximate_gram(self, base_weight: Vector, cached_gram: Matrix | None) -> Matrix:
        """Approximate Xᵀ diag(weight) X. Rows with a residual far from zero keep about ``base_weight``."""
        if cached_gram is None:
            return compute_gram(self.X, self.weight)
        changed_rows = np.flatnonzero(self.weight > _MIN_WEIGHT_GROWTH * base_weight)
        if len(changed_rows) > _MAX_UPDATED_FRACTION * len(base_weight):
            return compute_gram(self.X, self.weight)
        self.factored_weight = base_weight.copy()
        self.factored_weight[changed_rows] = self.weight[changed_rows]
        return cached_gram + compute_gram(self.X[changed_rows], (self.weight - base_weight)[changed_rows])

    def _factor_kernel(
        self, program: ConeProgram, cached_gram: Matrix | None, active_columns: Indices | None
    ) -> None:
        """Factor the kernel matrix K."""
        self.inverse_penalty = 1 / np.where(program.is_nearly_fixed, np.inf, self.penalty)
        columns = self.X.T
        column_weight = self.inverse_penalty
        if active_columns is not None:
            columns = take_columns(self.X, active_columns).T
            column_weight = column_weight[active_columns]
        if cached_gram is None:
            matrix = compute_gram(columns, column_weight)
        else:
            matrix = cached_gram * (self.inverse_penalty * program.threat.radii**2).max()
        if program.has_intercept:
            self.kernel_shift = matrix.diagonal().min() / len(matrix)
        if self.use_qr:
            shift_row = np.full((1, len(matrix)), np.sqrt(self.kernel_shift))
            self.upper = _factor_qr(
                chain(iter_weighted_blocks(columns, column_weight), [shift_row]), 1 / self.weight
            )
        else:
            matrix += self.kernel_shift
            self.upper = _factor_cholesky(matrix, 1 / self.weight)

    def _factor_nearly_fixed(self, program: ConeProgram) -> None:
        """Factor the Schur complement of the nearly fixed columns."""
        self.nearly_fixed = np.flatnonzero(program.is_nearly_fixed)
        if not len(self.nearly_fixed):
            return
        columns = self.X[:, self.nearly_fixed]
        if sparse.issparse(columns):
            columns = columns.toarray()
        self.whitened = solve_triangular(self.upper, columns.T, transposed=True).T
        penalty = self.penalty[self.nearly_fixed]
        if self.use_qr:
            self.schur_upper = _factor_qr([self.whitened], penalty)
        else:
            self.schur_upper = _factor_cholesky(self.whitened.T @ self.whitened, penalty)

    def solve(self, f: Array, g: Array) -> tuple[Array, Array]:
        """Return θ and v. Each of f and g is a vector, or has one right-hand side per row."""
        X = self.X
        if not self.is_wide:
            coef = solve_cholesky(self.upper, f + (self.factored_weight * g) @ X)
            return coef, self.factored_weight * (g - coef @ X.T)
        rhs = g - (f * self.inverse_penalty) @ X.T
        intermediate = solve_triangular(self.upper, rhs, transposed=True)
        if len(self.nearly_fixed):
            nearly_fixed_coef = solve_cholesky(
                self.schur_upper, f[..., self.nearly_fixed] + intermediate @ self.whitened
            )
            intermediate -= nearly_fixed_coef @ self.whitened.T
        v = solve_triangular(self.upper, intermediate)
        coef = v @ X
        coef += f
        coef *= self.inverse_penalty
        if len(self.nearly_fixed):
            coef[..., self.nearly_fixed] = nearly_fixed_coef
        return coef, v

    def compute_left_sides(self, coef: Vector, v: Vector) -> tuple[Vector, Vector]:
        """Compute the left sides of both equations, with the exact weights and without ``kernel_shift``."""
        f = self.penalty * coef - v @ self.X
        if self.extra_hessian is not None:
            f += self.extra_hessian @ coef
        return f, self.X @ coef + v / self.weight


# The indices of the unknowns in the border.
INTERCEPT, BOUND, DUAL_BOUND, RANK_ONE = range(4)
BORDER_SIZE = 4


class NewtonSystem:
    """The factored ridge system, with the inverse Schur complement of the border."""

    def __init__(
        self,
        program: ConeProgram,
        quadratic: Quadratic | None,
        rows: AbsoluteValueCone,
        cone: AbsoluteValueCone | SecondOrderCone,
        factor: Callable[[Vector], RidgeSystem],
    ) -> None:
        """Factor the system. ``factor`` builds the ``RidgeSystem`` from its row weights."""
        # After eliminating Δz, Δu = row_curvature·(Δr + row_coupling·εΔt) + a constant.
        self.damping = 1 / (1 + rows.bound_sensitivity)
        self.row_curvature = rows.curvature + rows.coupling**2 * self.damping
        self.row_coupling = rows.coupling * self.damping / self.row_curvature
        self._set_border(program, quadratic, rows, cone)

        self.ridge_system = factor(program.weight * self.row_curvature)
        self.coef_solutions, self.row_solutions = self.ridge_system.solve(self.coef_border, self.row_border)
        schur = self.corner - self.coef_border @ self.coef_solutions.T
        schur += self.row_border @ self.row_solutions.T
        # Equilibrate the matrix, because the four unknowns have different scales.
        inverse_scales = np.abs(schur.diagonal()) ** -0.5
        scales = np.outer(inverse_scales, inverse_scales)
        self.inverse_schur = np.linalg.inv(schur * scales) * scales

    def _set_border(
        self,
        program: ConeProgram,
        quadratic: Quadratic | None,
        rows: AbsoluteValueCone,
        cone: AbsoluteValueCone | SecondOrderCone,
    ) -> None:
        """Build the border blocks for Δθ, v and the border itself. Unused unknowns get a unit diagonal."""
        n_rows, n_columns = program.X.shape
        self.coef_border = np.zeros((BORDER_SIZE, n_columns))
        self.row_border = np.zeros((BORDER_SIZE, n_rows))
        self.corner = np.zeros((BORDER_SIZE, BORDER_SIZE))
        if quadratic is not None:  # Its last two variables, c and t, are the first two of the border.
            self.coef_border[:DUAL_BOUND] = quadratic.hessian[n_columns:, :n_columns]
            self.corner[:DUAL_BOUND, :DUAL_BOUND] = quadratic.hessian[n_columns:, n_columns:]

        if program.has_intercept:
            self.row_border[INTERCEPT] = 1
        else:
            self.corner[INTERCEPT, INTERCEPT] += 1

        self.row_border[BOUND] = -program.epsilon * self.row_coupling
        bound_curvature = program.weight @ (self.damping * rows.curvature / self.row_curvature)
        self.corner[BOUND, BOUND] += program.epsilon**2 * bound_curvature
        self.corner[BOUND, DUAL_BOUND] = -1
        self.corner[DUAL_BOUND, BOUND] = -1

        self.coef_border[DUAL_BOUND] = program.threat.compute_perturbation(cone.coupling)
        self.corner[DUAL_BOUND, DUAL_BOUND] = -cone.bound_sensitivity.sum()

        if isinstance(cone, SecondOrderCone):
            self.coef_border[RANK_ONE] = -program.threat.compute_perturbation(cone.rank_one)
        self.corner[RANK_ONE, RANK_ONE] = 1

    def _solve_once(self, f: Vector, g: Vector, h: Vector) -> tuple[Vector, Vector, Vector]:
        # With a nonzero kernel_shift, the first border equation is −Σv = h₀, so this term cancels the shift.
        coef, v = self.ridge_system.solve(f, g - self.ridge_system.kernel_shift * h[INTERCEPT])
        border = self.inverse_schur @ (h - self.coef_border @ coef + self.row_border @ v)
        coef -= border @ self.coef_solutions
        return coef, v - border @ self.row_solutions, border

    def solve(self, f: Vector, g: Vector, h: Vector, n_refinements: int) -> tuple[Vector, Vector, Vector]:
        """Return Δθ, v and the border unknowns, after ``n_refinements`` steps of iterative refinement.

        f and g are the right-hand sides of the ridge system, and h is that of the border.
        """
        coef, v, border = self._solve_once(f, g, h)
        for _ in range(n_refinements):
            f_product, g_product = self.ridge_system.compute_left_sides(coef, v)
            coef_correction, v_correction, border_correction = self._solve_once(
                f - f_product - border @ self.coef_border,
                g - g_product - border @ self.row_border,
                h - self.coef_border @ coef + self.row_border @ v - self.corner @ border,
            )
            coef += coef_correction
            v += v_correction
            border += border_correction
        return coef, v, border
