# The public Cython interface: `from fastadv.cython_shrinkage cimport solve_shrinkage`.

# Return the shrinkage α in [0, ∞] for `size` coefficients `coef` in the eigenbasis of the covariance Σ.
# `eigenvalues` is NULL for Σ = I. Return NaN if an input is not finite, or if `epsilon`, `noise_var` or an
# eigenvalue is negative.
cdef double solve_shrinkage(
    const double* coef, const double* eigenvalues, Py_ssize_t size, double epsilon, double noise_var
) noexcept nogil
