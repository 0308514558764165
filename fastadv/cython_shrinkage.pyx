"""Solve for the shrinkage α of a coefficient vector, for Cython callers and for batches of vectors.

With b the stage-1 coefficients in the eigenbasis of the covariance Σ, and μ its eigenvalues, the robust
coefficients are μb/(μ + α). root_search.pxd defines the equation for α. ε is the attack radius, σ² the noise
variance, and ε_max the radius from which α = ∞.
"""

from libc.math cimport INFINITY, NAN, fabs, isfinite, sqrt

from fastadv._backend.cython.root_search cimport (
    RootSearch,
    advance_search,
    compute_shrinkage_rhs,
    finish_search,
    mean_abs_normal,
    start_search,
)

cdef enum:
    LANES = 16  # equations solved together: enough to hide the latency of a division

cdef double ONE = 1  # addressable, so that it can serve as an array of length 1
# An ε within this relative tolerance of ε_max counts as ε_max, which a caller may compute with a different
# rounding error.
cdef double EPSILON_MAX_RTOL = 4e-15


cdef struct Equation:
    # The equation for one vector, rescaled so that max |b| = max μ = 1.
    const double* coef
    const double* eigenvalues
    Py_ssize_t size
    double inverse_coef_scale
    double inverse_max_eigenvalue
    double max_eigenvalue
    double epsilon
    double noise_var
    RootSearch search


cdef inline void initialize_equation(
    Equation* equation,
    const double* coef,
    const double* eigenvalues,
    Py_ssize_t size,
    double epsilon,
    double noise_var,
) noexcept nogil:
    # Rescale the inputs and start the search. Finish it immediately for invalid input and for α = 0 or ∞.
    cdef Py_ssize_t i
    cdef double value, eigenvalue
    cdef double coef_scale = 0
    cdef double max_eigenvalue = 0
    cdef double min_eigenvalue = INFINITY
    cdef double coef_norm_sq = 0
    cdef double gradient_norm_sq = 0
    cdef double signal_var = 0
    cdef RootSearch* search = &equation.search

    equation.max_eigenvalue = 1
    finish_search(search, NAN)
    if not (0 <= epsilon < INFINITY and 0 <= noise_var < INFINITY):
        return
    for i in range(size):
        eigenvalue = 1 if eigenvalues == NULL else eigenvalues[i]
        if not (isfinite(coef[i]) and 0 <= eigenvalue < INFINITY):
            return
        if eigenvalue > 0:
            coef_scale = max(coef_scale, fabs(coef[i]))
            max_eigenvalue = max(max_eigenvalue, eigenvalue)
            min_eigenvalue = min(min_eigenvalue, eigenvalue)
    if epsilon == 0 or coef_scale == 0:
        finish_search(search, 0 if epsilon == 0 else INFINITY)
        return

    cdef double inverse_coef_scale = 1 / coef_scale
    cdef double inverse_max_eigenvalue = 1 / max_eigenvalue
    for i in range(size):
        eigenvalue = 1 if eigenvalues == NULL else eigenvalues[i] * inverse_max_eigenvalue
        if eigenvalue > 0:
            value = coef[i] * inverse_coef_scale
            coef_norm_sq += value * value
            signal_var += eigenvalue * value * value
            gradient_norm_sq += eigenvalue * eigenvalue * value * value
    epsilon *= sqrt(inverse_max_eigenvalue)
    noise_var = noise_var * inverse_coef_scale * inverse_coef_scale * inverse_max_eigenvalue
    # ε ≥ ε_max
    if (
        epsilon
        * mean_abs_normal()
        * sqrt(signal_var + noise_var) >= (1 - EPSILON_MAX_RTOL)
        * sqrt(gradient_norm_sq)
    ):
        finish_search(search, INFINITY)
        return
    if eigenvalues == NULL:
        # Only the norm matters.
        coef = &ONE
        eigenvalues = &ONE
        size = 1
        inverse_coef_scale = sqrt(coef_norm_sq)

    equation.coef = coef
    equation.eigenvalues = eigenvalues
    equation.size = size
    equation.inverse_coef_scale = inverse_coef_scale
    equation.inverse_max_eigenvalue = inverse_max_eigenvalue
    equation.max_eigenvalue = max_eigenvalue
    equation.epsilon = epsilon
    equation.noise_var = noise_var
    start_search(
        search,
        compute_shrinkage_rhs(coef_norm_sq, noise_var, epsilon),
        min_eigenvalue * inverse_max_eigenvalue,
        1,
        noise_var,
    )


cdef inline (double, double) compute_norm_and_variance(const Equation* equation) noexcept nogil:
    # Return N² = Σ μ²b²/(μ+α)² and s² = σ² + α² Σ μb²/(μ+α)² at the current point α.
    cdef Py_ssize_t i
    cdef double eigenvalue, scaled_coef, value
    cdef double norm_sq = 0
    cdef double residual_var = 0
    cdef double point = equation.search.point
    for i in range(equation.size):
        eigenvalue = equation.eigenvalues[i] * equation.inverse_max_eigenvalue
        scaled_coef = (
            equation.coef[i] * equation.inverse_coef_scale / (eigenvalue + point) if eigenvalue > 0 else 0
        )
        value = eigenvalue * scaled_coef * scaled_coef
        residual_var += value
        norm_sq += eigenvalue * value
    return norm_sq, equation.noise_var + point * point * residual_var


cdef inline void solve_equations(Equation* equations, Py_ssize_t n_equations, double* roots) noexcept nogil:
    # Write the roots of `n_equations` ≤ LANES equations to `roots`. An iteration is a dependent chain of
    # divisions and square roots, so interleaving the equations hides their latency.
    cdef Py_ssize_t j
    cdef double rhs_values[LANES]
    cdef double norm_sq[LANES]
    cdef double residual_var[LANES]
    cdef double epsilons[LANES]
    cdef bint is_searching = True
    for j in range(n_equations):
        norm_sq[j] = residual_var[j] = epsilons[j] = 1
    while is_searching:
        is_searching = False
        for j in range(n_equations):
            if not equations[j].search.done:
                norm_sq[j], residual_var[j] = compute_norm_and_variance(&equations[j])
                epsilons[j] = equations[j].epsilon
        for j in range(n_equations):  # branch-free, so that it vectorizes
            rhs_values[j] = compute_shrinkage_rhs(norm_sq[j], residual_var[j], epsilons[j])
        for j in range(n_equations):
            if not equations[j].search.done:
                advance_search(&equations[j].search, rhs_values[j])
                is_searching = True
    for j in range(n_equations):
        roots[j] = equations[j].search.point * equations[j].max_eigenvalue


cdef double solve_shrinkage(
    const double* coef, const double* eigenvalues, Py_ssize_t size, double epsilon, double noise_var
) noexcept nogil:
    cdef Equation equation
    cdef double root
    initialize_equation(&equation, coef, eigenvalues, size, epsilon, noise_var)
    solve_equations(&equation, 1, &root)
    return root


def _solve_shrinkage_batch(
    const double[:, ::1] coefs,
    const double[:, ::1] eigenvalues,
    const double[:] epsilons,
    const double[:] noise_vars,
    double[::1] out,
):
    """Write α for each row of ``coefs`` (n_vectors, n_features) to ``out`` (n_vectors,).

    ``eigenvalues`` has one shared row or one row per vector, or is None for Σ = I.
    """
    cdef Py_ssize_t k, n_equations
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t size = coefs.shape[1]
    cdef Equation equations[LANES]
    cdef const double* spectrum = NULL
    with nogil:
        while start < coefs.shape[0]:
            n_equations = min(<Py_ssize_t>LANES, coefs.shape[0] - start)
            for k in range(start, start + n_equations):
                if eigenvalues is not None:
                    spectrum = &eigenvalues[k % eigenvalues.shape[0], 0]
                initialize_equation(
                    &equations[k - start], &coefs[k, 0], spectrum, size, epsilons[k], noise_vars[k]
                )
            solve_equations(equations, n_equations, &out[start])
            start += n_equations
