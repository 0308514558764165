"""The Hessian of the binary loss: three representations, the choice among them, and their reuse.

Label j has the features xⱼ, the sign yⱼ = ±1, the weight wⱼ and the error probability πⱼ. The second
derivative of its loss is hⱼ = wⱼπⱼ(1 − πⱼ). The gradient of its adversarial margin is yⱼvⱼ, where vⱼ = xⱼ −
yⱼn, and n (``norm_gradient``) is the gradient of the largest score shift ‖Dθ‖. With the intercept eliminated,
the Hessian is

    H = Σⱼ hⱼ(vⱼ − v̄)(vⱼ − v̄)ᵀ + diag(penalty) − norm_curvature·nnᵀ,

where v̄ is the h-weighted mean of the vⱼ, or 0 without an intercept. The first term is the data term. The
other two hold the ridge penalty and the curvature of an ℓ₂ norm. V is the matrix with rows vⱼ − v̄.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from fastadv._backend.parallel import ParallelExecutor
from fastadv._linalg.limits import check_memory
from fastadv._solvers.binary.loss import Iterate
from fastadv._solvers.cholesky import compute_cholesky, get_diagonal_view, solve_cholesky
from fastadv._solvers.classification.numerics import (
    JACOBI_DATA_FRACTION,
    MAX_CG_ITERATIONS,
    downcast_to_float32,
    solve_conjugate_gradient,
)
from fastadv._solvers.design import compute_gram, take_columns
from fastadv._types import Indices, Mask, Matrix, Vector

type LinearSolver = Callable[[Vector], Vector]

_RANK_ONE_RTOL = 1e-12  # a smaller weight of nnᵀ, relative to Σh, is rounding error

# Conjugate gradients (CG) stop at twice their budget of matrix-vector products. A Newton step that came close
# to that limit would have been faster with a factorization.
_MAX_BUDGET_FACTOR = 2
_OVER_BUDGET_FACTOR = 1.9

# Approximate times, in a common arbitrary unit, of factorizing H and of a matrix-vector product with it.
_FACTOR_TIME = 2.5  # per order³
_GRAM_TIME = 0.3  # per multiplication, given that a Gram matrix is reused for about three steps
_DENSE_TIME = 10  # per entry of X in a matrix-vector product
_SPARSE_TIME = 200
_CALL_TIME = 3e6  # the interpreter's overhead per matrix-vector product


_MIN_WOODBURY_ASPECT_RATIO = 1.5  # with fewer columns per row, the extra passes over X outweigh the saving
_TYPICAL_CG_ITERATIONS = 25  # per Newton step, unless X is ill-conditioned
_MAX_FALLBACK_COST = 5000  # the fallback factorizes H if that costs at most this many matrix-vector products
_MIN_FLOAT32_FLOPS = 1e6  # a Gram matrix with more multiplications is worth a float32 copy of X
_JITTER = 16.0  # the relative diagonal shift in machine epsilons, which exceeds the rounding error of H
_MIN_RELATIVE_WEIGHT = 1e-20  # a floor on h / max(h), since the Woodbury identity divides by h

# A Hessian is reused while the last step reduced the gap by this factor, and the relative change in h is
# below it.
_REUSE_RTOL = 0.1

# The forcing terms of the inexact Newton method: the CG tolerance is looser while the gap is large.
_LARGE_GAP = 0.1
_LOOSE_CG_RTOL = 0.2
_TIGHT_CG_RTOL = 0.03


class Hessian(ABC):
    """H restricted to the columns of ``X``.

    Call ``set_weights``, which reads X, and then ``set_penalty``, which is cheap, before any other method.
    """

    def __init__(self, X: Any, has_intercept: bool) -> None:
        self.X = X
        self.has_intercept = has_intercept

    def _cast_to_X_dtype(self, vector: Vector) -> Any:
        """Cast ``vector`` to the dtype of X, so that multiplying them does not upcast X."""
        return vector.astype(self.X.dtype, copy=False)

    @cached_property
    def _X_squared(self) -> Any:
        return self.X * self.X

    def set_weights(self, weight: Vector, sign: Vector) -> None:
        """Set the data term from each row's sum of h (``weight``) and h-weighted mean of y (``sign``)."""
        self.weight = weight
        self.sign = sign
        self.total_weight = float(weight.sum())
        normalized_weight = weight * (1 / self.total_weight) if self.has_intercept else np.zeros(len(weight))
        self.row_mean = self._cast_to_X_dtype(normalized_weight) @ self.X
        self.mean_sign = float(normalized_weight @ sign)

    def set_penalty(self, norm_gradient: Vector, penalty: Vector, norm_curvature: float) -> None:
        """Set n and the last two terms of H, and store v̄ in ``self.mean``."""
        self.norm_gradient = norm_gradient
        self.penalty = penalty
        self.mean = self.row_mean - self.mean_sign * norm_gradient
        # The weight of nnᵀ after each row's labels are merged into one label with their mean sign.
        self.rank_one_weight = self.total_weight - self.weight @ self.sign**2 - norm_curvature

    def compute_intercept_step(self, residual_sum: float, step: Vector) -> float:
        """Recover the intercept's step from the coefficients' ``step`` and ``residual_sum``, −∂P/∂c."""
        return residual_sum / self.total_weight - float(self.mean @ step)

    def _multiply_centered(self, step: Vector) -> Vector:
        """Return V·``step``, shape (n_rows,)."""
        scores = self.X @ self._cast_to_X_dtype(step)
        return scores - self.sign * (self.norm_gradient @ step) - self.mean @ step

    def _multiply_centered_transpose(self, row_coef: Vector) -> Vector:
        """Return Vᵀ·``row_coef``, shape (n_columns,)."""
        sums = self._cast_to_X_dtype(row_coef) @ self.X
        return sums - (row_coef @ self.sign) * self.norm_gradient - row_coef.sum() * self.mean

    def matvec(self, step: Vector) -> Vector:
        """Return H·``step``."""
        data_term = self._multiply_centered_transpose(self.weight * self._multiply_centered(step))
        rank_one_coef = self.rank_one_weight * (self.norm_gradient @ step)
        return data_term + self.penalty * step + rank_one_coef * self.norm_gradient

    def compute_diagonal(self) -> Vector:
        """Return the diagonal of H. The terms in n may be omitted."""
        squares = self._cast_to_X_dtype(self.weight) @ self._X_squared
        scatter = squares - self.total_weight * self.row_mean**2
        return np.maximum(scatter, 0) + self.penalty

    @abstractmethod
    def make_solver(self, is_free: Mask, damping: Vector | None = None) -> LinearSolver:
        """Return a function that solves (H + diag(``damping``))·step = rhs on the columns ``is_free``.

        The step is zero on the other columns.
        """


class DenseHessian(Hessian):
    """H as an explicit matrix, for tall data. X may be float32, since H affects only the search direction.

    The diagonal is increased by ``jitter`` machine epsilons, so that a numerically singular matrix stays
    positive definite.
    """

    def __init__(self, X: Any, has_intercept: bool, workers: ParallelExecutor, jitter: float) -> None:
        super().__init__(X, has_intercept)
        self.workers = workers
        self.jitter = jitter

    def set_weights(self, weight: Vector, sign: Vector) -> None:
        super().set_weights(weight, sign)
        self.scatter = compute_gram(self.X, weight, self.workers)
        get_diagonal_view(self.scatter)[:] *= 1 + self.jitter * np.finfo(self.X.dtype).eps
        self.sign_covariance = self._cast_to_X_dtype(weight * (sign - self.mean_sign)) @ self.X

    def set_penalty(self, norm_gradient: Vector, penalty: Vector, norm_curvature: float) -> None:
        self.mean = self.row_mean - self.mean_sign * norm_gradient
        # H is the scatter plus three outer products, which one multiplication forms.
        rank_one_weight = self.total_weight * (1 - self.mean_sign**2) - norm_curvature
        cross = rank_one_weight / 2 * norm_gradient - self.sign_covariance
        row_mean = self.row_mean.astype(np.float64)
        left = np.array([cross, norm_gradient, row_mean])
        right = np.array([norm_gradient, cross, -self.total_weight * row_mean])
        self.matrix = left.T @ right
        self.matrix += self.scatter
        get_diagonal_view(self.matrix)[:] += penalty

    def matvec(self, step: Vector) -> Vector:
        return self.matrix @ step

    def compute_diagonal(self) -> Vector:
        return np.abs(self.matrix.diagonal())

    def make_solver(self, is_free: Mask, damping: Vector | None = None) -> LinearSolver:
        matrix = self.matrix if damping is None else self.matrix + np.diag(damping)
        if is_free.all():
            return partial(solve_cholesky, compute_cholesky(matrix))
        free = np.flatnonzero(is_free)
        upper = compute_cholesky(matrix.take(free, 0).take(free, 1))

        def solve(rhs: Vector) -> Vector:
            step = np.zeros(len(rhs))
            step[free] = solve_cholesky(upper, rhs[free])
            return step

        return solve


class WoodburyHessian(Hessian):
    """H inverted by the Woodbury identity, for wide data. It factorizes diag(1/h) + V diag(1/penalty) Vᵀ."""

    def __init__(self, X: Any, has_intercept: bool) -> None:
        super().__init__(X, has_intercept)
        self.column_weight: Vector = np.zeros(X.shape[1])
        self.kernel: Matrix = np.empty((0, 0))

    def _update_kernel(self, column_weight: Vector) -> Matrix:
        """Return X diag(``column_weight``) Xᵀ, by updating the last result if few weights have changed."""
        change = column_weight - self.column_weight
        if np.count_nonzero(change) >= np.count_nonzero(column_weight):
            self.kernel = self._compute_positive_kernel(column_weight)
        else:
            if (change > 0).any():
                self.kernel += self._compute_positive_kernel(change)
            if (change < 0).any():
                self.kernel -= self._compute_positive_kernel(-change)
        self.column_weight = column_weight
        return self.kernel

    def _compute_positive_kernel(self, column_weight: Vector) -> Matrix:
        """Return X diag(max(``column_weight``, 0)) Xᵀ."""
        columns = np.flatnonzero(column_weight > 0)
        X_subset = take_columns(self.X, columns)
        if sparse.issparse(X_subset) or (column_weight[columns] != 1).any():
            return compute_gram(X_subset.T, column_weight[columns])
        return X_subset @ X_subset.T

    def _compute_centered_kernel(self, column_weight: Vector) -> Matrix:
        """Return V diag(``column_weight``) Vᵀ: the kernel plus low-rank terms, as V = X − sign·nᵀ − 1·v̄ᵀ."""
        row_factors = np.array([self.sign, np.ones(len(self.sign))])
        column_factors = np.array([self.norm_gradient, self.mean])
        weighted = column_factors * column_weight
        scores = np.array([self.X @ factor for factor in weighted])
        inner_products = weighted @ column_factors.T
        cross = inner_products @ row_factors / 2 - scores
        matrix = np.vstack([row_factors, cross]).T @ np.vstack([cross, row_factors])
        matrix += self._update_kernel(column_weight)
        return matrix

    def make_solver(self, is_free: Mask, damping: Vector | None = None) -> LinearSolver:
        penalty = self.penalty if damping is None else self.penalty + damping
        column_weight = np.where(is_free, 1 / penalty, 0.0)
        # Dividing by the largest weight keeps the kernel constant under an ℓ₂ threat with equal radii.
        scale = column_weight.max()
        column_weight /= scale
        matrix = self._compute_centered_kernel(column_weight)
        get_diagonal_view(matrix)[:] += 1 / (scale * self.weight)
        upper = compute_cholesky(matrix)

        def solve_without_rank_one(rhs: Vector) -> Vector:
            row_coef = solve_cholesky(upper, self._multiply_centered(column_weight * rhs))
            return scale * column_weight * (rhs - self._multiply_centered_transpose(row_coef))

        if abs(self.rank_one_weight) < _RANK_ONE_RTOL * self.total_weight:
            return solve_without_rank_one
        solved_gradient = solve_without_rank_one(self.norm_gradient)  # for the Sherman-Morrison formula
        divisor = 1 / self.rank_one_weight + self.norm_gradient @ solved_gradient
        return lambda rhs: solve_without_rank_one(rhs) - solved_gradient * (solved_gradient @ rhs / divisor)


class MatrixFreeHessian(Hessian):
    """H as a linear operator, inverted by CG. X may be float32.

    ``matvec_budget`` is the number of matrix-vector products that cost as much as a factorization.
    """

    cg_rtol: float  # the relative residual at which CG stops

    def __init__(self, X: Any, has_intercept: bool, matvec_budget: int) -> None:
        super().__init__(X, has_intercept)
        self.matvec_budget = matvec_budget
        self.n_matvecs = 0

    @property
    def is_over_budget(self) -> bool:
        return self.n_matvecs > _OVER_BUDGET_FACTOR * self.matvec_budget

    def set_weights(self, weight: Vector, sign: Vector) -> None:
        super().set_weights(weight, sign)
        self.n_matvecs = 0

    def matvec(self, step: Vector) -> Vector:
        self.n_matvecs += 1
        return super().matvec(step)

    def make_solver(self, is_free: Mask, damping: Vector | None = None) -> LinearSolver:
        diagonal = JACOBI_DATA_FRACTION * self.compute_diagonal() + self.penalty
        precondition = partial(np.multiply, np.where(is_free, 1 / diagonal, 0.0))
        max_iter = _MAX_BUDGET_FACTOR * self.matvec_budget
        return partial(
            solve_conjugate_gradient, self.matvec, precondition, rtol=self.cg_rtol, max_iter=max_iter
        )


def estimate_factorization_cost(X: Any, is_wide: bool) -> float:
    """Estimate the time to form and factorize H, as a number of matrix-vector products with H."""
    order = X.shape[0] if is_wide else X.shape[1]
    factorization_time = _FACTOR_TIME * order**3 + _GRAM_TIME * order * X.size
    entry_time = _SPARSE_TIME if sparse.issparse(X) else _DENSE_TIME
    return float(factorization_time / (entry_time * X.size + _CALL_TIME))


class HessianCache(ABC):
    """Provides the Hessian at successive iterates, and reuses the previous one while it is accurate."""

    n_refinements: int  # the maximum number of refinement steps per lasso subproblem

    def __init__(
        self, X: Any, has_intercept: bool, workers: ParallelExecutor, jitter: float = _JITTER
    ) -> None:
        self.X = X
        self.has_intercept = has_intercept
        self.workers = workers
        self.jitter = jitter
        self.hessian: Hessian | None = None
        self.columns: Indices = np.empty(0, dtype=np.intp)
        self.last_iterate: Iterate | None = None

    @abstractmethod
    def _create_hessian(self, X: Any) -> Hessian:
        """Create the representation of H that suits ``X``, the selected columns."""

    @abstractmethod
    def increase_precision(self) -> HessianCache:
        """Return a more accurate cache, to use after a failed factorization or a stall."""

    def switch_to_factorization(self) -> bool:
        """Replace CG by a factorization in all later steps. Return whether anything changed."""
        return False

    def get_hessian(self, iterate: Iterate, columns: Indices) -> Hessian:
        """Return H at ``iterate`` on ``columns``. The caller must still call ``set_penalty``."""
        labels = iterate.loss.labels
        weight = labels.sum_by_row(iterate.curvature)
        previous = self.last_iterate
        self.last_iterate = iterate
        if isinstance(self.hessian, MatrixFreeHessian) and self.hessian.is_over_budget:
            self.switch_to_factorization()
        if self.hessian is None or not np.array_equal(columns, self.columns):
            self.hessian = self._create_hessian(take_columns(self.X, columns))
            self.columns = columns
        elif _is_converging(previous, iterate) and _can_reuse(self.hessian, weight):
            return self.hessian

        if isinstance(self.hessian, MatrixFreeHessian):
            self.hessian.cg_rtol = _LOOSE_CG_RTOL if iterate.approximate_gap > _LARGE_GAP else _TIGHT_CG_RTOL
        weight = np.maximum(weight, _MIN_RELATIVE_WEIGHT * weight.max())
        mean_sign = labels.sum_by_row(iterate.curvature * iterate.loss.sign) / weight
        self.hessian.set_weights(weight, mean_sign)
        return self.hessian

    def _create_matrix_free(self, X: Any, cost: float) -> Hessian:
        return MatrixFreeHessian(X, self.has_intercept, int(min(cost, MAX_CG_ITERATIONS)))

    def _create_dense(self, X: Any) -> Hessian:
        _check_factorization_memory(X, X.shape[1])
        return DenseHessian(X, self.has_intercept, self.workers, self.jitter)


class FastHessianCache(HessianCache):
    """Uses the cheapest representation: dense (in float32 if large), Woodbury or matrix-free."""

    n_refinements = 0
    max_factorization_cost = _TYPICAL_CG_ITERATIONS  # in matrix-vector products

    def _create_hessian(self, X: Any) -> Hessian:
        n_rows, n_columns = X.shape
        is_wide = n_columns > _MIN_WOODBURY_ASPECT_RATIO * n_rows
        cost = estimate_factorization_cost(X, is_wide)
        if is_wide and cost <= self.max_factorization_cost:
            _check_factorization_memory(X, n_rows)
            return WoodburyHessian(X, self.has_intercept)
        if not sparse.issparse(X) and X.size * n_columns > _MIN_FLOAT32_FLOPS:
            X = downcast_to_float32(X)
        if cost > self.max_factorization_cost:
            return self._create_matrix_free(X, cost)
        return self._create_dense(X)

    def increase_precision(self) -> HessianCache:
        return AccurateHessianCache(self.X, self.has_intercept, self.workers)

    def switch_to_factorization(self) -> bool:
        if self.max_factorization_cost == MAX_CG_ITERATIONS or not isinstance(
            self.hessian, MatrixFreeHessian
        ):
            return False
        self.max_factorization_cost = MAX_CG_ITERATIONS
        self.hessian = None
        return True


class AccurateHessianCache(HessianCache):
    """Uses float64, and avoids the Woodbury identity, which is inaccurate on badly scaled columns."""

    n_refinements = 5

    def _create_hessian(self, X: Any) -> Hessian:
        cost = estimate_factorization_cost(X, is_wide=False)
        if cost > _MAX_FALLBACK_COST:
            return self._create_matrix_free(X, cost)
        return self._create_dense(X)

    def increase_precision(self) -> HessianCache:
        return AccurateHessianCache(self.X, self.has_intercept, self.workers, 10 * self.jitter)


def _check_factorization_memory(X: Any, order: int) -> None:
    """Check that four ``order`` × ``order`` matrices, a factorization's peak usage, fit in memory."""
    check_memory(4 * order**2, f"Newton's method on X of shape {X.shape}")


def _is_converging(previous: Iterate | None, iterate: Iterate) -> bool:
    """Return whether the last step reduced the gap enough. This is true at the start of a solve."""
    if previous is None or previous.loss is not iterate.loss:
        return True
    return iterate.approximate_gap <= _REUSE_RTOL * previous.approximate_gap


def _can_reuse(hessian: Hessian, weight: Vector) -> bool:
    """Return whether ``hessian`` has a Gram matrix that is still accurate for the row weights ``weight``.

    The other representations are always updated, which costs almost nothing.
    """
    if not isinstance(hessian, DenseHessian):
        return False
    change = np.abs(weight - hessian.weight).sum()
    return bool(change < _REUSE_RTOL * hessian.total_weight)
