"""Floating-point limits and the conjugate gradient (CG) method, shared by the classification solvers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from fastadv._backend.parallel import raise_if_cancelled
from fastadv._types import Array

# The exponential of a lower value is nearly subnormal, and products with subnormal numbers are slow.
MIN_EXPONENT = -600
# The line search accepts a relative increase of the objective up to this rounding error, because the duality
# gap still decreases after the objective has converged to machine precision.
OBJECTIVE_RTOL = 1e-14
# The backtracking line search halves the step size down to about 1e-12.
STEP_SIZES = 0.5 ** np.arange(40)

# The mean squared row norm, multiplied by the row weights, must stay within float32's range of 1e±38.
_MIN_SQUARED_ROW_NORM = 1e-16
_MAX_SQUARED_ROW_NORM = 1e24


MAX_CG_ITERATIONS = 500  # bounds the cost of one Newton step
# A Jacobi preconditioner includes only this fraction of the diagonal of the Hessian's data term. Including
# all of it would spread out the cluster of eigenvalues that equal the ridge penalty.
JACOBI_DATA_FRACTION = 0.01


def downcast_to_float32(X: Any) -> Any:
    """Return X in float32, or X itself if products of its entries would overflow or underflow float32.

    The Hessian can be formed from this copy, since it affects only the search direction.
    """
    with np.errstate(over="ignore"):
        X_float32 = X.astype(np.float32)
        entries = X_float32.data if sparse.issparse(X) else X_float32.ravel("K")
        mean_squared_row_norm = float(entries @ entries) / X.shape[0]
    return X_float32 if _MIN_SQUARED_ROW_NORM < mean_squared_row_norm < _MAX_SQUARED_ROW_NORM else X


def solve_conjugate_gradient(
    matvec: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    rhs: Array,
    rtol: float,
    max_iter: int = MAX_CG_ITERATIONS,
) -> Array:
    """Solve H·step = ``rhs`` by at most ``max_iter`` iterations of preconditioned CG.

    ``matvec`` multiplies by H, and ``precondition`` by an approximation of H⁻¹. The iteration stops when the
    preconditioned residual norm has decreased by the factor ``rtol``. Unlike SciPy's criterion, this one is
    invariant to the scale of the columns. Every iterate is a descent direction.
    """
    step = np.zeros_like(rhs)
    residual = rhs.copy()
    direction = precondition(residual)
    squared_norm = np.vdot(residual, direction)
    threshold = rtol**2 * squared_norm
    for _ in range(max_iter):
        raise_if_cancelled()
        if squared_norm <= threshold:
            break
        product = matvec(direction)
        curvature = np.vdot(direction, product)
        if curvature <= 0:
            break
        step_size = squared_norm / curvature
        step += step_size * direction
        residual -= step_size * product
        preconditioned = precondition(residual)
        previous_squared_norm = squared_norm
        squared_norm = np.vdot(residual, preconditioned)
        direction = preconditioned + squared_norm / previous_squared_norm * direction
    return step
