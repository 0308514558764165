# Thresholds at which a downdate formula has lost too much precision, so that its fold must be refitted.
#
# A .pxd file cannot initialize a variable, so these constants are inline functions.


cdef inline double cancellation_rtol() noexcept nogil:
    return 1e-7  # a difference below this fraction of its terms has fewer than nine correct digits


cdef inline double min_relative_norm_sq() noexcept nogil:
    return 1e-10  # ‖b⁻‖²/‖b‖² at which a fold's coefficients b⁻ have lost five digits to cancellation


cdef inline double pivot_safety_factor() noexcept nogil:
    # A pivot can far exceed the minimum eigenvalue, so one within this factor of its bound is checked again.
    return 1e5
