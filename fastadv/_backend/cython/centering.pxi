# Read float32 or float64 rows x of any stride, and center them in float64 as (x − origin) − offset.

from cython cimport floating


def add_shifted_sums(
    const floating[:, :] rows, const double[::1] weight, const double[::1] origin, double[::1] out
):
    """Add Σⱼ weightⱼ(rowsⱼ − origin) to ``out`` (n_columns,). ``weight=None`` means unit weights."""
    cdef Py_ssize_t j, i
    cdef Py_ssize_t n_columns = rows.shape[1]
    cdef Py_ssize_t stride = rows.strides[1] // <Py_ssize_t>sizeof(floating)
    cdef const floating* row
    cdef const double* origin_data = &origin[0]
    cdef double* total = &out[0]
    cdef double scale
    with nogil:
        for j in range(rows.shape[0]):
            row = &rows[j, 0]
            scale = 1 if weight is None else weight[j]
            for i in range(n_columns):
                total[i] += scale * (row[i * stride] - origin_data[i])


def center_rows(
    const floating[:, :] rows,
    const double[::1] scales,
    const double[::1] origin,
    const double[::1] offset,
    double[:, ::1] out,
    Py_ssize_t first_column,
):
    """Set ``out[j, first_column:]`` to scalesⱼ((rowsⱼ − origin) − offset). ``scales=None`` means 1."""
    cdef Py_ssize_t j, i
    cdef Py_ssize_t n_columns = rows.shape[1]
    cdef Py_ssize_t stride = rows.strides[1] // <Py_ssize_t>sizeof(floating)
    cdef const floating* row
    cdef const double* origin_data = &origin[0]
    cdef const double* offset_data = &offset[0]
    cdef double* out_row
    cdef double scale
    with nogil:
        for j in range(rows.shape[0]):
            row = &rows[j, 0]
            out_row = &out[j, first_column]
            scale = 1 if scales is None else scales[j]
            for i in range(n_columns):
                out_row[i] = scale * ((row[i * stride] - origin_data[i]) - offset_data[i])
