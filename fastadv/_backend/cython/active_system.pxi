# The linear algebra of an elastic net on its active set S, updated as features are added and removed.
#
# Let K have one column kᵢ per feature. With the signs v, the ℓ₂ penalties a and the ℓ₁ penalty λ, the
# coefficients φ and the residual vector u for a right-hand side y satisfy
#
#     u = y − Kφ,    Kᵀu = λv + a∘φ on S.
#
# While the active features are few, they are *primal*: they are solved for with a Cholesky factor of KᵀK +
# diag(a), which is updated one feature at a time. When they outnumber the rows, that becomes slow and
# ill-conditioned. Most are then *eliminated* by substituting φᵢ = (kᵢ·u − λvᵢ)/aᵢ, which gives the dual
# system
#
#     M = I + Σ kᵢkᵢᵀ/aᵢ = LLᵀ,    l1_rhs = Σ vᵢkᵢ/aᵢ,    Mu = y + λ·l1_rhs − (Kφ of the primal features).
#
# That is the same regression on the primal features, with every vector whitened by L⁻¹. A feature's
# curvature, ‖kᵢ‖²/aᵢ, is the eigenvalue of its term in M. Features with far larger curvature than the rest
# stay primal, since their rounding error in M would exceed the other terms.

# Active features are eliminated above this many per row, and return to the primal at one per row.
cdef double MAX_PRIMAL_PER_ROW = 1.25
# An eliminated feature has at most this many times the curvature of the features that span the rows.
cdef double MAX_CURVATURE_RATIO = 1e3
# A pivot is clipped at this fraction of its diagonal entry, so that rounding cannot make it negative.
cdef double MIN_RELATIVE_PIVOT = 1e-15

cdef enum:
    UPDATE_BUFFER_SIZE = 64  # rank-one updates of M are buffered, and applied in one matrix product


@cython.final
cdef class FeatureTable:
    """Each feature's column of K, its norm, and its ℓ₂ penalty.

    ``columns`` has shape (n_features, rank), and each of its rows is implicitly multiplied by ``scales``
    (rank,). ``norms`` and ``penalties`` have shape (n_features,).
    """

    cdef const double[:, ::1] columns
    cdef const double[::1] scales, norms, penalties
    cdef Py_ssize_t n_features, rank

    def __init__(self, columns, scales, norms, penalties):
        self.columns = columns
        self.scales = scales
        self.norms = norms
        self.penalties = penalties
        self.n_features, self.rank = columns.shape

    cdef inline double get_curvature(self, Py_ssize_t i) noexcept nogil:
        return self.norms[i] * self.norms[i] / self.penalties[i]

    cdef inline void scale(self, const double* vector, double factor, double* out) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(self.rank):
            out[k] = factor * self.scales[k] * vector[k]


@cython.final
cdef class ActiveSystem:
    """An active set, with the factors that solve a regression on it."""

    cdef FeatureTable features
    cdef Py_ssize_t rank, max_primal, n_primal, n_factorized, n_eliminated
    cdef signed char[::1] signs  # 0 for a feature that is not active
    cdef double max_curvature  # of an eliminated feature, or 0 while all features are primal

    cdef Py_ssize_t[::1] primal_indices
    # the primal features' L⁻¹k as rows, and their Cholesky factor
    cdef double[:, ::1] whitened_columns, primal_factor

    cdef double[:, ::1] matrix, cholesky_factor  # M and L
    cdef double[::1] l1_rhs
    cdef double inverse_penalty_sum  # Σ 1/a over the eliminated features
    cdef bint is_factor_stale
    # k/√a of the features with a pending addition to M, and with a pending removal
    cdef double[:, :, ::1] buffers
    cdef Py_ssize_t n_buffered[2]

    def __init__(self, FeatureTable features):
        self.features = features
        self.rank = features.rank
        self.max_primal = <Py_ssize_t>(MAX_PRIMAL_PER_ROW * self.rank) + 1
        self.signs = np.zeros(features.n_features, np.int8)
        self.primal_indices = np.empty(features.n_features, np.intp)
        self.whitened_columns = np.empty((self.max_primal, self.rank))
        self.primal_factor = np.empty((self.max_primal, self.max_primal))
        self.matrix, self.cholesky_factor = np.empty((2, self.rank, self.rank))
        self.l1_rhs = np.zeros(self.rank)
        self.buffers = np.empty((2, UPDATE_BUFFER_SIZE, self.rank))

    cdef void copy(self, ActiveSystem other) noexcept nogil:
        # Copy the state of `other`, whose factorization must be up to date.
        cdef Py_ssize_t row
        self.max_curvature = other.max_curvature
        self.n_primal = other.n_primal
        self.n_factorized = other.n_factorized
        self.n_eliminated = other.n_eliminated
        self.inverse_penalty_sum = other.inverse_penalty_sum
        self.is_factor_stale = False
        self.n_buffered[0] = 0
        self.n_buffered[1] = 0
        memcpy(&self.signs[0], &other.signs[0], self.features.n_features)
        copy_doubles(&other.l1_rhs[0], &self.l1_rhs[0], self.rank)
        copy_doubles(&other.whitened_columns[0, 0], &self.whitened_columns[0, 0], self.n_primal * self.rank)
        for row in range(self.n_primal):
            self.primal_indices[row] = other.primal_indices[row]
            copy_doubles(&other.primal_factor[row, 0], &self.primal_factor[row, 0], row + 1)
        if self.max_curvature > 0:
            copy_doubles(&other.matrix[0, 0], &self.matrix[0, 0], self.rank * self.rank)
            copy_doubles(&other.cholesky_factor[0, 0], &self.cholesky_factor[0, 0], self.rank * self.rank)

    cdef inline bint is_primal(self, Py_ssize_t i) noexcept nogil:
        # Return whether the active feature `i` is primal.
        return self.max_curvature == 0 or self.features.get_curvature(i) > self.max_curvature

    cdef void add_feature(self, Py_ssize_t i, signed char sign) noexcept nogil:
        self.signs[i] = sign
        if self.is_primal(i):
            self.primal_indices[self.n_primal] = i
            self.n_primal += 1
        else:
            self.update_matrix(i, False)

    cdef void remove_feature(self, Py_ssize_t i) noexcept nogil:
        if self.is_primal(i):
            self.remove_primal(i)
        else:
            self.update_matrix(i, True)
        self.signs[i] = 0

    cdef void update_matrix(self, Py_ssize_t i, bint is_removal) noexcept nogil:
        # Buffer the addition of feature `i` to M, or its removal.
        cdef double direction = -1 if is_removal else 1
        cdef double inverse_sqrt_penalty = 1 / sqrt(self.features.penalties[i])
        cdef double* row = &self.buffers[is_removal, self.n_buffered[is_removal], 0]
        self.features.scale(&self.features.columns[i, 0], inverse_sqrt_penalty, row)
        add_multiple(self.rank, direction * self.signs[i] * inverse_sqrt_penalty, row, &self.l1_rhs[0])
        self.inverse_penalty_sum += direction / self.features.penalties[i]
        self.n_eliminated += <Py_ssize_t>direction
        self.is_factor_stale = True
        self.n_buffered[is_removal] += 1
        if self.n_buffered[is_removal] == UPDATE_BUFFER_SIZE:
            self.flush(is_removal)

    cdef void flush(self, bint is_removal) noexcept nogil:
        cdef double direction = -1 if is_removal else 1
        cdef const double* rows = &self.buffers[is_removal, 0, 0]
        add_gram(self.n_buffered[is_removal], self.rank, direction, rows, &self.matrix[0, 0])
        self.n_buffered[is_removal] = 0

    cdef void remove_primal(self, Py_ssize_t i) noexcept nogil:
        cdef Py_ssize_t row, position = 0
        while self.primal_indices[position] != i:
            position += 1
        self.n_primal -= 1
        for row in range(position, self.n_primal):
            self.primal_indices[row] = self.primal_indices[row + 1]
        if position < self.n_factorized:
            self.delete_row(position)

    cdef void delete_row(self, Py_ssize_t position) noexcept nogil:
        # Delete row `position` of the factor. Each later row moves up and then has one entry above the
        # diagonal, which a Givens rotation zeroes.
        cdef Py_ssize_t row, column
        cdef double radius, cosine, sine, first, second
        self.n_factorized -= 1
        for row in range(position, self.n_factorized):
            copy_doubles(&self.primal_factor[row + 1, 0], &self.primal_factor[row, 0], row + 2)
            copy_doubles(&self.whitened_columns[row + 1, 0], &self.whitened_columns[row, 0], self.rank)
        for column in range(position, self.n_factorized):
            first = self.primal_factor[column, column]
            second = self.primal_factor[column, column + 1]
            radius = sqrt(first * first + second * second)
            cosine = first / radius
            sine = second / radius
            for row in range(column, self.n_factorized):
                first = self.primal_factor[row, column]
                second = self.primal_factor[row, column + 1]
                self.primal_factor[row, column] = cosine * first + sine * second
                self.primal_factor[row, column + 1] = cosine * second - sine * first

    cdef void append_row(self) noexcept nogil:
        # Extend the factor by the next primal feature.
        cdef Py_ssize_t n_previous = self.n_factorized
        cdef Py_ssize_t i = self.primal_indices[n_previous]
        cdef double* column = &self.whitened_columns[n_previous, 0]
        cdef double* row = &self.primal_factor[n_previous, 0]
        self.features.scale(&self.features.columns[i, 0], 1, column)
        self.whiten(column)
        multiply_vector(n_previous + 1, self.rank, &self.whitened_columns[0, 0], column, row)
        solve_lower(n_previous, &self.primal_factor[0, 0], self.max_primal, row)
        cdef double schur_complement = row[n_previous] - dot(n_previous, row, row)
        row[n_previous] = sqrt(
            max(schur_complement + self.features.penalties[i], MIN_RELATIVE_PIVOT * row[n_previous])
        )
        self.n_factorized += 1

    cdef double find_spanning_curvature(self) noexcept nogil:
        # Return the first power of ten, from 10, that the curvatures of at most `max_primal` active features
        # exceed.
        cdef Py_ssize_t i, n_above = self.max_primal + 1
        cdef double threshold = 1
        while n_above > self.max_primal:
            threshold *= 10
            n_above = 0
            for i in range(self.features.n_features):
                if self.signs[i] and self.features.get_curvature(i) > threshold:
                    n_above += 1
        return threshold

    cdef void rebuild(self, double max_curvature) noexcept nogil:
        # Partition the active features anew: those up to `max_curvature` are eliminated.
        cdef Py_ssize_t i
        self.max_curvature = max_curvature
        self.n_primal = 0
        self.n_factorized = 0
        self.n_eliminated = 0
        self.inverse_penalty_sum = 0
        self.n_buffered[0] = 0
        self.n_buffered[1] = 0
        self.is_factor_stale = True
        self.l1_rhs[:] = 0
        self.matrix[:, :] = 0
        for i in range(self.rank):
            self.matrix[i, i] = 1
        for i in range(self.features.n_features):
            if self.signs[i]:
                self.add_feature(i, self.signs[i])

    cdef bint factorize(self) noexcept nogil:
        # Update both factors. Return whether M is numerically positive definite.
        if self.n_primal > self.max_primal:
            self.rebuild(MAX_CURVATURE_RATIO * self.find_spanning_curvature())
        elif self.max_curvature > 0 and self.n_primal + self.n_eliminated <= self.rank:
            self.rebuild(0)
        if self.max_curvature > 0 and self.is_factor_stale:
            self.flush(False)
            self.flush(True)
            copy_doubles(&self.matrix[0, 0], &self.cholesky_factor[0, 0], self.rank * self.rank)
            if not factorize_cholesky(self.rank, &self.cholesky_factor[0, 0]):
                return False
            self.is_factor_stale = False
            self.n_factorized = 0
        while self.n_factorized < self.n_primal:
            self.append_row()
        return True

    cdef inline void whiten(self, double* vector) noexcept nogil:
        if self.max_curvature > 0:
            solve_lower(self.rank, &self.cholesky_factor[0, 0], self.rank, vector)

    cdef inline void unwhiten(self, double* residual) noexcept nogil:
        # Convert the whitened `residual` to u in place.
        if self.max_curvature > 0:
            solve_upper(self.rank, &self.cholesky_factor[0, 0], self.rank, residual)

    cdef double compute_quadratic_form(self, double* change) noexcept nogil:
        # Return changeᵀ·M·change. `change` is overwritten.
        if self.max_curvature > 0:
            multiply_upper(self.rank, &self.cholesky_factor[0, 0], change)
        return dot(self.rank, change, change)

    cdef void regress(self, double* vector, double l1_penalty, double* coefs) noexcept nogil:
        # Write the primal features' coefficients for the whitened right-hand side `vector` to `coefs`, and
        # overwrite `vector` with the residual.
        cdef Py_ssize_t row, n_primal = self.n_primal
        multiply_vector(n_primal, self.rank, &self.whitened_columns[0, 0], vector, coefs)
        for row in range(n_primal):
            coefs[row] -= l1_penalty * self.signs[self.primal_indices[row]]
        solve_lower(n_primal, &self.primal_factor[0, 0], self.max_primal, coefs)
        solve_upper(n_primal, &self.primal_factor[0, 0], self.max_primal, coefs)
        subtract_combination(n_primal, self.rank, &self.whitened_columns[0, 0], coefs, vector)
