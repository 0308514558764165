# The fixed-point equation α = rhs(α) for the shrinkage α, and a safeguarded secant search for its root.
#
# The caller evaluates the right-hand side at `search.point` and passes it to `advance_search` until
# `search.done`. A .pxd file cannot initialize a variable, so the floating-point constants are inline
# functions.

from libc.math cimport INFINITY, NAN, fabs, isnan, sqrt

cdef enum:
    # after this many iterations every other step bisects, which ensures termination
    MAX_SECANT_ITERATIONS = 12
    MAX_ITERATIONS = 200  # more than bisection needs across all of float64


cdef inline double mean_abs_normal() noexcept nogil:
    return 0.7978845608028654  # c₀ = √(2/π)


cdef inline double infinite_shrinkage_ratio() noexcept nogil:
    return 1e18  # an α this many times the largest eigenvalue is numerically infinite


cdef inline double zero_shrinkage_ratio() noexcept nogil:
    # At this fraction of the smallest eigenvalue, the coefficients equal those at α = 0 to twelve digits.
    return 1e-12


cdef inline double min_root() noexcept nogil:
    return 1e-300  # near the smallest float64


cdef inline double residual_rtol() noexcept nogil:
    return 1e-15  # the relative rounding error of the right-hand side


cdef inline double step_rtol() noexcept nogil:
    return 1e-14  # a smaller relative step is dominated by that rounding error


cdef inline double bracket_reduction() noexcept nogil:
    return 1e-6  # without a lower bracket, a step reduces the point by six orders of magnitude


cdef inline double compute_shrinkage_rhs(double norm_sq, double residual_var, double epsilon) noexcept nogil:
    # Return the right-hand side of α = εu(c₀u + ε)/(u + c₀ε), where u = s/N, with one division.
    # `norm_sq` is N², the squared norm of the robust coefficients, and `residual_var` is s².
    cdef double norm_times_std = sqrt(norm_sq * residual_var)
    return (
        epsilon * (mean_abs_normal() * residual_var + epsilon * norm_times_std)
        / (norm_times_std + mean_abs_normal() * epsilon * norm_sq)
    )


cdef struct RootSearch:
    double point  # the next point to evaluate, or the root once `done`
    double min_point  # a root at or below this is reported as 0
    double max_point  # a root at or above this is reported as ∞
    double low  # the root is bracketed by `low` and `high`
    double high
    double last_point
    double last_residual
    int n_iterations
    bint done


cdef inline void start_search(
    RootSearch* search, double guess, double min_eigenvalue, double max_eigenvalue, double noise_var
) noexcept nogil:
    # Initialize `search` at `guess`. `min_eigenvalue` and `max_eigenvalue` bound the positive eigenvalues of
    # the covariance Σ. The root can be 0 only if `noise_var` is 0.
    search.min_point = zero_shrinkage_ratio() * min_eigenvalue if noise_var == 0 else min_root()
    search.max_point = infinite_shrinkage_ratio() * max_eigenvalue
    search.point = min(max(guess, search.min_point), search.max_point)
    search.last_point = 0
    search.last_residual = 0
    search.low = 0
    search.high = INFINITY
    search.n_iterations = 0
    search.done = False


cdef inline void finish_search(RootSearch* search, double root) noexcept nogil:
    search.point = root
    search.done = True


cdef inline void advance_search(RootSearch* search, double rhs) noexcept nogil:
    # Take one step, given the right-hand side `rhs` at `search.point`. The residual α − rhs is nearly linear
    # for small and for large α, which suits secant steps. A step that leaves the bracket is replaced by
    # bisection.
    cdef double point = search.point
    cdef double residual = point - rhs
    cdef double next_point = rhs
    search.n_iterations += 1
    if isnan(residual) or search.n_iterations > MAX_ITERATIONS:
        finish_search(search, NAN)
        return
    if point >= search.max_point and residual <= residual_rtol() * point:
        finish_search(search, INFINITY)
        return
    if point <= search.min_point and residual >= 0:
        finish_search(search, 0)
        return
    if fabs(residual) <= residual_rtol() * point:
        finish_search(search, point)
        return

    if residual < 0:
        search.low = point
    else:
        search.high = point
    if search.n_iterations > 1:
        next_point = (
            (point * search.last_residual - search.last_point * residual) / (search.last_residual - residual)
        )
    cdef double min_step = step_rtol() * point
    if fabs(next_point - point) <= min_step or search.high - search.low <= min_step:
        finish_search(search, point)
        return

    cdef bint must_bisect = search.n_iterations > MAX_SECANT_ITERATIONS and search.n_iterations % 2 == 1
    if must_bisect or not search.low < next_point < search.high:
        if search.high == INFINITY:
            next_point = search.max_point
        elif search.low == 0:
            next_point = bracket_reduction() * search.high
        else:
            next_point = sqrt(search.low) * sqrt(search.high)
    search.last_point = point
    search.last_residual = residual
    search.point = min(max(next_point, search.min_point), search.max_point)
