# Wrappers of SciPy's BLAS and LAPACK for C-ordered arrays, with scalar arguments passed by value.
#
# A triangular or symmetric matrix is stored in its lower triangle, which Fortran reads as the upper one.
# `rows` is a matrix of shape (n_rows, n_columns). `lower` is a lower triangular matrix L of order `size`, and
# `stride` is its leading dimension.

from libc.math cimport isfinite
from libc.string cimport memcpy
from scipy.linalg cimport cython_blas as blas
from scipy.linalg cimport cython_lapack as lapack
from scipy.linalg.cython_blas cimport blas_int


cdef inline void copy_doubles(const double* source, double* out, Py_ssize_t count) noexcept nogil:
    memcpy(out, source, count * sizeof(double))


cdef inline double dot(blas_int size, const double* x, const double* y) noexcept nogil:
    cdef blas_int unit_stride = 1
    return blas.ddot(&size, <double*>x, &unit_stride, <double*>y, &unit_stride)


cdef inline void add_multiple(blas_int size, double factor, const double* x, double* y) noexcept nogil:
    # y += factor·x
    cdef blas_int unit_stride = 1
    blas.daxpy(&size, &factor, <double*>x, &unit_stride, y, &unit_stride)


cdef inline void multiply_vector(
    blas_int n_rows, blas_int n_columns, const double* rows, const double* x, double* out
) noexcept nogil:
    # out = rows·x
    cdef blas_int unit_stride = 1
    cdef double one = 1, zero = 0
    blas.dgemv(
        "T",
        &n_columns,
        &n_rows,
        &one,
        <double*>rows,
        &n_columns,
        <double*>x,
        &unit_stride,
        &zero,
        out,
        &unit_stride,
    )


cdef inline void combine_rows(
    blas_int n_rows, blas_int n_columns, const double* rows, const double* weights, double* out
) noexcept nogil:
    # out = weights·rows
    cdef blas_int unit_stride = 1
    cdef double one = 1, zero = 0
    blas.dgemv(
        "N",
        &n_columns,
        &n_rows,
        &one,
        <double*>rows,
        &n_columns,
        <double*>weights,
        &unit_stride,
        &zero,
        out,
        &unit_stride,
    )


cdef inline void subtract_combination(
    blas_int n_rows, blas_int n_columns, const double* rows, const double* weights, double* out
) noexcept nogil:
    # out −= weights·rows
    cdef blas_int unit_stride = 1
    cdef double one = 1, minus_one = -1
    blas.dgemv(
        "N",
        &n_columns,
        &n_rows,
        &minus_one,
        <double*>rows,
        &n_columns,
        <double*>weights,
        &unit_stride,
        &one,
        out,
        &unit_stride,
    )


cdef inline void add_gram(
    blas_int n_rows, blas_int n_columns, double factor, const double* rows, double* out
) noexcept nogil:
    # out += factor·rowsᵀrows
    cdef double one = 1
    blas.dsyrk("U", "N", &n_columns, &n_rows, &factor, <double*>rows, &n_columns, &one, out, &n_columns)


cdef inline bint factorize_cholesky(blas_int size, double* matrix) noexcept nogil:
    # Factorize `matrix` in place. Return whether it was finite and positive definite.
    cdef blas_int info
    cdef Py_ssize_t row
    lapack.dpotrf("U", &size, matrix, &size, &info)
    if info != 0:
        return False
    # An optimized dpotrf may report success on NaN. A non-finite entry reaches the diagonal of its row.
    for row in range(size):
        if not isfinite(matrix[row * size + row]):
            return False
    return True


cdef inline void solve_lower(blas_int size, const double* lower, blas_int stride, double* x) noexcept nogil:
    # x = L⁻¹x
    cdef blas_int unit_stride = 1
    blas.dtrsv("U", "T", "N", &size, <double*>lower, &stride, x, &unit_stride)


cdef inline void solve_upper(blas_int size, const double* lower, blas_int stride, double* x) noexcept nogil:
    # x = L⁻ᵀx
    cdef blas_int unit_stride = 1
    blas.dtrsv("U", "N", "N", &size, <double*>lower, &stride, x, &unit_stride)


cdef inline void multiply_upper(blas_int size, const double* lower, double* x) noexcept nogil:
    # x = Lᵀx
    cdef blas_int unit_stride = 1
    blas.dtrmv("U", "N", "N", &size, <double*>lower, &size, x, &unit_stride)


cdef inline void solve_lower_rows(
    blas_int size, const double* lower, blas_int n_rows, double* rows
) noexcept nogil:
    # x = L⁻¹x for each row x
    cdef double one = 1
    blas.dtrsm("L", "U", "T", "N", &size, &n_rows, &one, <double*>lower, &size, rows, &size)


cdef inline void solve_upper_rows(
    blas_int size, const double* lower, blas_int n_rows, double* rows
) noexcept nogil:
    # x = L⁻ᵀx for each row x
    cdef double one = 1
    blas.dtrsm("L", "U", "N", "N", &size, &n_rows, &one, <double*>lower, &size, rows, &size)


cdef inline void multiply_lower_rows(
    blas_int size, const double* lower, blas_int n_rows, double* rows
) noexcept nogil:
    # x = Lx for each row x
    cdef double one = 1
    blas.dtrmm("L", "U", "T", "N", &size, &n_rows, &one, <double*>lower, &size, rows, &size)
