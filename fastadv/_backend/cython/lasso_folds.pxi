# Stage 2 under an ℓ∞ threat: an active-set method for the lasso
#
#     minimize ½ ΔᵀMΔ + λ‖θ‖₁,    Δ = b − θ,    g = MΔ.
#
# b is the stage-1 fit, θ the robust coefficients and M the covariance matrix. ΔᵀMΔ is the quadratic loss. λ
# is `l1_penalty`, the root of λ = ε·s(c₀s + N)/(s + c₀N)/cov_scale, where s² = σ² + cov_scale·ΔᵀMΔ, N = ε‖θ‖₁
# and c₀ = √(2/π). ε is the attack radius and σ² the noise variance.
#
# With nearly collinear columns b is much larger than θ. So θ is written as reference_coef − δ, for a
# reference point near it, and b enters only through M(b − reference_coef), which the caller computes without
# cancellation.
#
# For each variable one of g and δ is known: g = λ·sign if it is active, and δ = reference_coef otherwise. The
# tableau is the linear map from the known values to the unknown ones, which therefore equal constant_term +
# λ·penalty_slope. A pivot exchanges the known and the unknown value of one variable. The tableau is kept in
# product form: the pivot columns are stored, and applied to each column on demand.
#
# A fold's matrix is M − zᵀΩz, for its test rows z and the weight matrix Ω of the downdate. That is the Schur
# complement of M augmented by one variable per test row, with column z and diagonal block Ω⁻¹, which is
# active with a sign of 0. So each fold is warm-started from the full fit's tableau.

from fastadv._backend.cython.tolerances cimport cancellation_rtol, min_relative_norm_sq
from fastadv._backend.cython.root_search cimport RootSearch, advance_search, mean_abs_normal, start_search

# A smaller relative excess of |g| over λ counts as a tie, as occurs between duplicate columns.
cdef double TIE_RTOL = 1e-8
# A pivot below this fraction of its diagonal entry means that the active columns are nearly collinear.
cdef double COLLINEARITY_RTOL = 1e-6
# The relative tolerance of λ. This fraction of the initial λ counts as 0.
cdef double PENALTY_RTOL = 1e-13
# An iteration changes λ by at most this factor, since the active set that predicts λ changes with it.
cdef double MAX_PENALTY_FACTOR = 4
cdef enum:
    MAX_PENALTY_ITERATIONS = 200  # several times the number needed to bracket and bisect 13 decades


@cython.final
cdef class ActiveSetSolver:
    """Solves a lasso by a sequence of pivots from the tableau of a nearby one."""

    cdef object tableau
    cdef Py_ssize_t rank, fold_size, n_variables, n_pivots
    cdef const double[::1] initial_signs, initial_constant_term, initial_penalty_slope
    cdef const double[::1] initial_solution, initial_reference, sqrt_diagonal
    cdef Py_ssize_t[::1] column_addresses, pivot_indices
    cdef double[:, ::1] pivot_columns, test_columns
    # One entry per variable, with the test rows last. The sign of an inactive variable is 0.
    cdef double[::1] signs, constant_term, penalty_slope, reference_coef, solution
    cdef double l1_penalty, initial_l1_penalty, epsilon, noise_var, cov_scale, gradient_tolerance
    cdef double quadratic_loss, initial_loss  # ΔᵀMΔ at λ = 0
    cdef double max_loss  # running maximum, which sets the scale of the rounding error
    cdef double residual_var  # s² at the last evaluated λ

    def __init__(self, tableau, Py_ssize_t fold_size, Py_ssize_t max_pivots):
        self.tableau = tableau
        self.initial_signs = tableau.signs
        self.initial_solution = tableau.solution
        self.initial_constant_term = tableau.constant_term
        self.initial_penalty_slope = tableau.penalty_slope
        self.initial_l1_penalty = tableau.l1_penalty
        self.initial_loss = tableau.quadratic_loss
        self.sqrt_diagonal = tableau.sqrt_diagonal
        self.gradient_tolerance = tableau.gradient_tolerance
        self.epsilon = tableau.epsilon
        self.noise_var = tableau.noise_var
        self.rank = self.sqrt_diagonal.shape[0]
        self.fold_size = fold_size
        self.n_variables = self.rank + fold_size
        self.column_addresses = np.zeros(self.rank, np.intp)
        self.pivot_indices = np.empty(max_pivots, np.intp)
        self.pivot_columns = np.empty((max_pivots + 1, self.n_variables))
        self.test_columns = np.empty((fold_size, self.n_variables))
        self.signs = np.zeros(self.n_variables)
        self.constant_term = np.zeros(self.n_variables)
        self.penalty_slope = np.zeros(self.n_variables)
        self.solution = np.zeros(self.n_variables)
        self.reference_coef = np.zeros(self.n_variables)
        self.initial_reference = tableau.reference_coef

    cdef void copy_reference(self) noexcept nogil:
        # Copy the tableau's reference point, once. The entries of the test rows' variables stay 0.
        cdef Py_ssize_t i
        for i in range(self.rank):
            self.reference_coef[i] = self.initial_reference[i]

    cdef void reset(self, double cov_scale) noexcept nogil:
        # Discard all pivots, and restore the tableau's solution for a fold with the given `cov_scale`.
        cdef Py_ssize_t i
        self.n_pivots = 0
        self.cov_scale = cov_scale
        self.l1_penalty = self.initial_l1_penalty / cov_scale
        self.quadratic_loss = self.initial_loss
        self.max_loss = self.initial_loss
        for i in range(self.rank):
            self.signs[i] = self.initial_signs[i]
            self.constant_term[i] = self.initial_constant_term[i]
            self.penalty_slope[i] = self.initial_penalty_slope[i]
            self.solution[i] = self.initial_solution[i]

    cdef int fetch_column(self, Py_ssize_t i) except -1 with gil:
        # Cache the address of column `i`. The tableau computes columns lazily in Python, which needs the GIL.
        cdef const double[::1] column = self.tableau.get_column(i)  # the tableau keeps it alive
        self.column_addresses[i] = <Py_ssize_t>&column[0]
        return 0

    cdef inline double apply_pivot(
        self, double* out, Py_ssize_t k, double old_known, double new_known
    ) noexcept nogil:
        # Apply pivot `k` to the vector of unknowns `out`. The pivot variable's known value was `old_known`,
        # and its former unknown is fixed at `new_known`. Return the change from `old_known`.
        cdef Py_ssize_t j
        cdef Py_ssize_t i = self.pivot_indices[k]
        cdef const double* column = &self.pivot_columns[k, 0]
        cdef double step = (new_known - out[i]) / column[i]
        for j in range(self.n_variables):
            out[j] += step * column[j]
        out[i] = old_known + step
        return step

    cdef double* compute_column(self, Py_ssize_t i) except NULL nogil:
        # Compute column `i` of the current tableau in the next free row of `pivot_columns`, and return it.
        cdef Py_ssize_t j, k
        cdef Py_ssize_t last = self.n_pivots - 1
        cdef double* out = &self.pivot_columns[self.n_pivots, 0]
        cdef const double* source
        while last >= 0 and self.pivot_indices[last] != i:
            last -= 1
        if last >= 0:
            source = &self.pivot_columns[last, 0]
            for j in range(self.n_variables):
                out[j] = source[j] / source[i]
            out[i] = 1 / source[i]
        elif i >= self.rank:
            for j in range(self.n_variables):
                out[j] = self.test_columns[i - self.rank, j]
        else:
            if not self.column_addresses[i]:
                self.fetch_column(i)
            source = <const double*>self.column_addresses[i]
            for j in range(self.rank):
                out[j] = source[j]
            # the tableau is skew-symmetric between active and inactive variables
            for j in range(self.fold_size):
                out[self.rank + j] = (
                    -self.test_columns[j, i] if self.initial_signs[i] else self.test_columns[j, i]
                )
        for k in range(last + 1, self.n_pivots):
            self.apply_pivot(out, k, 0, 0)
        return out

    cdef bint pivot(self, Py_ssize_t i, double sign, bint is_entering) noexcept nogil:
        # Pivot on variable `i`, whose column was just computed. Return False if `max_pivots` is reached or
        # the pivot is not positive.
        cdef Py_ssize_t k = self.n_pivots
        cdef double step
        if k == self.pivot_indices.shape[0] or not self.pivot_columns[k, i] > 0:
            return False
        self.pivot_indices[k] = i
        self.n_pivots += 1
        if is_entering:
            step = self.apply_pivot(&self.constant_term[0], k, self.reference_coef[i], 0)
            self.quadratic_loss -= step * step * self.pivot_columns[k, i]
        else:
            step = self.apply_pivot(&self.constant_term[0], k, 0, self.reference_coef[i])
            self.quadratic_loss += step * step * self.pivot_columns[k, i]
            self.max_loss = max(self.max_loss, self.quadratic_loss)
        self.apply_pivot(&self.penalty_slope[0], k, self.signs[i], sign)
        self.signs[i] = sign
        return True

    cdef int remove_variable(self, Py_ssize_t i) except -1 nogil:
        self.compute_column(i)
        self.solution[i] = 0
        return self.pivot(i, 0, False)

    cdef inline double get_unknown(self, Py_ssize_t i) noexcept nogil:
        # Return δ for an active variable `i`, and g for an inactive one.
        return self.constant_term[i] + self.l1_penalty * self.penalty_slope[i]

    cdef Py_ssize_t take_step(self, const double* change, double* step_length) noexcept nogil:
        # Move θ by up to step_length·change, until an active variable reaches zero. Return its index, or −1.
        cdef Py_ssize_t i
        cdef Py_ssize_t blocking = -1
        for i in range(self.rank):
            if self.signs[i] * change[i] < 0 and fabs(self.solution[i]) < step_length[0] * fabs(change[i]):
                blocking = i
                step_length[0] = fabs(self.solution[i] / change[i])
        if step_length[0] < INFINITY:
            for i in range(self.rank):
                self.solution[i] += step_length[0] * change[i] if self.signs[i] else 0
        return blocking

    cdef int add_variable(self, Py_ssize_t i, double sign, double diagonal, double min_pivot) except -1 nogil:
        # Add variable `i` to the active set. If its column is nearly collinear with the active ones, it
        # replaces one of them. Return whether that succeeded with a pivot above `min_pivot`.
        cdef Py_ssize_t j, blocking
        cdef double step_length, gradient, direction
        cdef double* column = self.compute_column(i)
        cdef bint is_test_row = sign == 0
        while column[i] < COLLINEARITY_RTOL * diagonal:
            gradient = self.get_unknown(i)
            direction = sign
            step_length = INFINITY
            if is_test_row:
                direction = 1 if gradient > 0 else -1
            elif column[i] > 0:  # the distance to its optimum, after the earlier exchanges
                step_length = max(
                    (sign * gradient - self.l1_penalty) / column[i] - fabs(self.solution[i]), 0.0
                )
            for j in range(self.rank):
                column[j] *= direction
            blocking = self.take_step(column, &step_length)
            if blocking < 0 and is_test_row:  # a test row's variable has no sign constraint
                for j in range(self.rank):
                    column[j] = -column[j]
                blocking = self.take_step(column, &step_length)
            if step_length < INFINITY:
                self.solution[i] += sign * step_length
            if blocking >= 0 and not self.remove_variable(blocking):
                return False
            column = self.compute_column(i)
            if blocking < 0:
                break
        return column[i] > min_pivot and self.pivot(i, sign, True)

    cdef Py_ssize_t find_entering_variable(self) noexcept nogil:
        # Return the inactive variable with the largest (|g| − λ)/√Mᵢᵢ, or −1 if none exceeds the tolerance.
        cdef Py_ssize_t i
        cdef Py_ssize_t index = -1
        cdef double max_violation = self.gradient_tolerance
        cdef double excess
        for i in range(self.rank):
            excess = fabs(self.get_unknown(i)) - (1 + TIE_RTOL) * self.l1_penalty
            if excess > max_violation * self.sqrt_diagonal[i] and not self.signs[i]:
                index = i
                max_violation = excess / self.sqrt_diagonal[i]
        return index

    cdef int minimize(self) except -1 nogil:
        # Solve the lasso at the current λ. Each step lowers the objective. Return False if a pivot failed.
        cdef Py_ssize_t i, blocking, entering
        cdef double step_length, sign
        cdef double* change
        while True:
            change = &self.pivot_columns[self.n_pivots, 0]
            for i in range(self.rank):
                change[i] = self.reference_coef[i] - self.get_unknown(i) - self.solution[i]
            step_length = 1
            blocking = self.take_step(change, &step_length)
            if blocking >= 0:
                if not self.remove_variable(blocking):
                    return False
                continue
            entering = self.find_entering_variable()
            if entering < 0:
                return True
            sign = 1 if self.get_unknown(entering) > 0 else -1
            if not self.add_variable(
                entering, sign, self.sqrt_diagonal[entering] * self.sqrt_diagonal[entering], 0
            ):
                return False

    cdef double solve_penalty_equation(self) noexcept nogil:
        # Return the root of λ's equation on the current active set.
        cdef Py_ssize_t i
        cdef double l1_penalty, residual_std, max_shift, ratio
        cdef double quadratic_loss = max(self.quadratic_loss, 0.0)
        cdef double l1_norm = 0  # ‖θ‖₁ at λ = 0
        cdef double norm_decay = 0  # −d‖θ‖₁/dλ
        cdef RootSearch search
        for i in range(self.rank):
            l1_norm += self.signs[i] * (self.reference_coef[i] - self.constant_term[i])
            norm_decay += self.signs[i] * self.penalty_slope[i]
        start_search(&search, self.l1_penalty, self.l1_penalty, self.l1_penalty, 0)
        while not search.done:
            l1_penalty = search.point
            self.residual_var = (
                self.noise_var + self.cov_scale * (quadratic_loss + l1_penalty * l1_penalty * norm_decay)
            )
            residual_std = sqrt(self.residual_var)
            max_shift = self.epsilon * max(l1_norm - l1_penalty * norm_decay, 0.0)
            ratio = (
                (mean_abs_normal() * residual_std + max_shift)
                / (residual_std + mean_abs_normal() * max_shift)
            )
            advance_search(
                &search, self.epsilon * residual_std * ratio / self.cov_scale if residual_std else 0
            )
        return search.point

    cdef int solve(self) except -1 nogil:
        # Solve for θ and λ, and return whether they converged. λ's equation has one root, and each active set
        # shows on which side of the current λ it lies.
        cdef double next_penalty, distance
        cdef double low = 0
        cdef double high = INFINITY
        cdef double min_l1_penalty = PENALTY_RTOL * self.l1_penalty
        cdef Py_ssize_t _iteration
        for _iteration in range(MAX_PENALTY_ITERATIONS):
            if not self.minimize():
                return False
            next_penalty = self.solve_penalty_equation()
            distance = min(fabs(next_penalty - self.l1_penalty), high - low)
            if distance <= PENALTY_RTOL * self.l1_penalty or high <= min_l1_penalty:
                return True
            if next_penalty > self.l1_penalty:
                low = self.l1_penalty
            else:
                high = self.l1_penalty
            next_penalty = min(
                max(next_penalty, self.l1_penalty / MAX_PENALTY_FACTOR), self.l1_penalty * MAX_PENALTY_FACTOR
            )
            self.l1_penalty = next_penalty if low < next_penalty < high else sqrt(low) * sqrt(high)
        return False

    cdef void set_quadratic_loss(self, const double* coef_offset, const double* gradient) noexcept nogil:
        # Set ΔᵀMΔ at λ = 0 before any pivot, from `coef_offset` = b − reference_coef and `gradient` =
        # M·coef_offset.
        cdef Py_ssize_t i
        cdef Py_ssize_t n_inactive = 0
        cdef double reference_loss = 0
        cdef double change = 0
        for i in range(self.rank):
            reference_loss += coef_offset[i] * gradient[i]
            change += self.constant_term[i] * gradient[i] if self.signs[i] else 0
            n_inactive += self.signs[i] == 0
        if n_inactive:
            self.quadratic_loss = reference_loss + change
            self.max_loss = reference_loss
        else:  # θ = b at λ = 0
            self.quadratic_loss = 0
            self.max_loss = 0

    cdef void set_test_unknown(self, Py_ssize_t m, const double* coef_offset) noexcept nogil:
        # Set the unknown of test row `m` from its column and `coef_offset` = b − reference_coef.
        cdef Py_ssize_t i
        cdef double constant_term = 0
        cdef double penalty_slope = 0
        for i in range(self.rank):
            constant_term += 0 if self.signs[i] else self.test_columns[m, i] * coef_offset[i]
            penalty_slope -= self.signs[i] * self.test_columns[m, i]
        self.constant_term[self.rank + m] = constant_term
        self.penalty_slope[self.rank + m] = penalty_slope

    cdef double compute_scaled_norm_sq(self, const double* coef_offset) noexcept nogil:
        # Return Σ Mᵢᵢbᵢ², given `coef_offset` = b − reference_coef.
        cdef Py_ssize_t i
        cdef double term
        cdef double total = 0
        for i in range(self.rank):
            term = (self.reference_coef[i] + coef_offset[i]) * self.sqrt_diagonal[i]
            total += term * term
        return total

    cdef double compute_l1_norm(self) noexcept nogil:
        cdef Py_ssize_t i
        cdef double total = 0
        for i in range(self.rank):
            total += fabs(self.solution[i])
        return total


def solve_lasso_tableau(tableau, Py_ssize_t max_pivots):
    """Apply up to ``max_pivots`` pivots to ``tableau``, toward the full fit's solution.

    Return the signs, θ, λ, and whether the tableau's active set was already optimal.
    """
    cdef ActiveSetSolver solver = ActiveSetSolver(tableau, 0, max_pivots)
    cdef bint is_solved
    cdef Py_ssize_t i
    with nogil:
        solver.copy_reference()
        solver.reset(1)
        is_solved = solver.solve()
        for i in range(solver.rank):
            if not solver.signs[i]:
                solver.solution[i] = 0
    cdef bint is_optimal = is_solved and not solver.n_pivots
    return np.asarray(solver.signs), np.asarray(solver.solution), solver.l1_penalty, is_optimal


def solve_lasso_folds(tableau, batch, const double[::1] residuals, double[:, ::1] out, double[:, ::1] coefs):
    """Solve stage 2 for each fold of the ``LassoBatch`` ``batch``, from the full fit's ``tableau``.

    ``residuals`` (n_rows,) holds stage 1's held-out residuals. ``out`` (3, n_rows) receives the robust
    residuals, ‖θ⁻‖₁ and the shrinkage. The norm is NaN where the fold needs a refit. ``coefs``
    (n_folds, rank) receives θ⁻, unless it is None.
    """
    cdef const double[:, ::1] influence = batch.influence
    cdef const double[:, ::1] gradient_influence = batch.gradient_influence
    cdef const double[:, ::1] swept_influence = batch.swept_influence
    cdef const double[:, ::1] tableau_columns = batch.tableau_columns
    cdef const double[:, ::1] initial_diagonal = batch.initial_diagonal
    cdef const double[:, ::1] min_pivot = batch.min_pivot
    cdef const double[:, :, ::1] tableau_block = batch.tableau_block
    cdef const double[::1] covariance_scales = batch.covariance_scales
    cdef const double[::1] initial_offset = tableau.coef_offset
    cdef const double[::1] initial_gradient = tableau.gradient
    cdef double downdate_factor = batch.downdate_factor
    cdef Py_ssize_t fold_size = tableau_block.shape[0]
    cdef Py_ssize_t n_folds = tableau_block.shape[2]
    cdef ActiveSetSolver solver = ActiveSetSolver(tableau, fold_size, fold_size + batch.max_pivots)
    cdef Py_ssize_t rank = solver.rank
    cdef double[::1] coef_offset = np.empty(rank)
    cdef double[::1] gradient = np.empty(rank)
    cdef Py_ssize_t fold, m, other, i, row
    cdef double residual, l1_norm, min_scaled_norm_sq
    cdef bint is_solved
    with nogil:
        solver.copy_reference()
        min_scaled_norm_sq = min_relative_norm_sq() * solver.compute_scaled_norm_sq(&initial_offset[0])
        for fold in range(n_folds):
            solver.reset(covariance_scales[fold])
            for i in range(rank):
                coef_offset[i] = initial_offset[i]
                gradient[i] = initial_gradient[i]
            for m in range(fold_size):
                row = m * n_folds + fold
                residual = residuals[row]
                for i in range(rank):
                    coef_offset[i] -= residual * influence[row, i]
                    gradient[i] -= residual * gradient_influence[row, i]
                for i in range(rank):
                    solver.constant_term[i] -= residual * swept_influence[row, i]
                    solver.test_columns[m, i] = tableau_columns[row, i]
                for other in range(fold_size):
                    solver.test_columns[m, rank + other] = tableau_block[m, other, fold]
            solver.set_quadratic_loss(&coef_offset[0], &gradient[0])
            for m in range(fold_size):
                solver.set_test_unknown(m, &coef_offset[0])

            # A smaller norm means that the fold's b lost its precision to cancellation.
            is_solved = solver.compute_scaled_norm_sq(&coef_offset[0]) >= min_scaled_norm_sq
            for m in range(fold_size):
                if is_solved:
                    is_solved = solver.add_variable(
                        rank + m, 0, initial_diagonal[m, fold], min_pivot[m, fold]
                    )
            if is_solved:
                is_solved = solver.solve()
            if solver.residual_var < cancellation_rtol() * solver.max_loss:
                is_solved = False

            l1_norm = solver.compute_l1_norm() if is_solved else NAN
            if coefs is not None:
                for i in range(rank):
                    coefs[fold, i] = solver.solution[i] if is_solved else NAN
            for m in range(fold_size):
                row = m * n_folds + fold
                out[0, row] = residuals[row] - solver.get_unknown(rank + m) / downdate_factor
                out[1, row] = l1_norm
                out[2, row] = solver.l1_penalty * solver.cov_scale / solver.epsilon if l1_norm else INFINITY
