"""Cross-validation kernels for folds with too many test rows for a tile, solved one at a time with BLAS.

The functions have the same formulas, arguments and results as those of the same name in ridge_folds.pxi,
l2_folds.pxi and tile.pxi. With the test rows z and the leverage weights w, both stages of a fold solve a
system of order ``fold_size``,

    (residual_projection + Σᵢ wᵢzᵢzᵢᵀ) x = rhs,    with residual_projection ≤ system ≤ I.

If a preconditioner P satisfies (1 − rate)·P ≤ system ≤ (1 + rate)·P, the Richardson iteration x += P⁻¹(rhs −
system·x) multiplies the error by at most ``rate``, and the system is never formed. For a fold that is a small
part of the data, P = I has the rate ‖I − residual_projection‖. If P is the last factorized system, the rate
is the largest relative change in w, which is small between two iterates of α. If neither rate is small
enough, the system is factorized.
"""

cimport cython
from libc.math cimport INFINITY, NAN, fabs, isfinite, pow, sqrt

from fastadv._backend.cython.dense cimport (
    add_gram,
    combine_rows,
    copy_doubles,
    dot,
    factorize_cholesky,
    multiply_vector,
    solve_lower,
    solve_upper,
    subtract_combination,
)
from fastadv._backend.cython.tolerances cimport cancellation_rtol, pivot_safety_factor
from fastadv._backend.cython.root_search cimport (
    RootSearch, advance_search, compute_shrinkage_rhs, start_search,
)

import numpy as np

# The relative tolerance of an iterative solve, and the looser one of α, which is computed from such solves.
cdef double SOLVE_RTOL = 1e-13
cdef double ROOT_RTOL = 1e-11
# The cost of forming and factorizing a system, in iterations: a constant plus a term per test row.
cdef double FACTORIZATION_BASE_COST = 14
cdef double FACTORIZATION_COST_PER_ROW = 0.04
# ‖θ‖² and s² below these fractions of their largest terms have lost four digits to cancellation.
cdef double MIN_RELATIVE_NORM_SQ = 1e-8
cdef double MIN_RELATIVE_VARIANCE = 1e-4


cdef inline void gather_fold(
    const double[:, ::1] coords, Py_ssize_t fold, Py_ssize_t n_folds, double[:, ::1] out
) noexcept nogil:
    # Copy one fold's columns of `coords` (rank, n_rows) to `out` (rank, fold_size).
    cdef Py_ssize_t i, m
    for i in range(out.shape[0]):
        for m in range(out.shape[1]):
            out[i, m] = coords[i, m * n_folds + fold]


@cython.final
cdef class FoldSolver:
    """Solves the systems of the first ``fold_size`` test rows of a ``TestRowBatch``, one fold at a time."""

    cdef const double[:, ::1] all_coords, all_min_pivots
    cdef const double[:, :, ::1] all_projections
    cdef Py_ssize_t fold_size, rank
    cdef Py_ssize_t n_folds
    cdef double[:, ::1] coords, scaled_coords  # (rank, fold_size)
    cdef double[:, ::1] residual_projection, system, shifted_system
    cdef double[::1] min_pivot, error_bound, system_residual, step, basis_vector, factorized_weights
    cdef bint is_factorized  # whether `system` holds an accurate Cholesky factor for this fold
    cdef double hat_norm  # an upper bound on ‖I − residual_projection‖
    cdef double max_rate  # below this, iterating is faster than factorizing
    cdef int max_iterations

    def __init__(self, batch, Py_ssize_t rank, Py_ssize_t fold_size):
        self.all_coords = batch.coords
        self.all_projections = batch.residual_projection
        self.all_min_pivots = batch.min_pivot
        self.fold_size = fold_size
        self.n_folds = self.all_projections.shape[2]
        self.rank = rank
        self.coords = np.empty((rank, self.fold_size))
        self.scaled_coords = np.empty((rank, self.fold_size))
        self.residual_projection = np.empty((self.fold_size, self.fold_size))
        self.system = np.empty((self.fold_size, self.fold_size))
        self.shifted_system = np.empty((self.fold_size, self.fold_size))
        self.min_pivot = np.empty(self.fold_size)
        self.error_bound = np.empty(self.fold_size)
        self.system_residual = np.empty(self.fold_size)
        self.step = np.empty(self.fold_size)
        self.basis_vector = np.empty(rank)
        self.factorized_weights = np.empty(rank)
        self.max_iterations = <int>(FACTORIZATION_BASE_COST + FACTORIZATION_COST_PER_ROW * self.fold_size)
        self.max_rate = pow(SOLVE_RTOL, 1.0 / self.max_iterations)

    cdef void load_fold(self, Py_ssize_t fold) noexcept nogil:
        cdef Py_ssize_t m, other
        cdef double hat_entry
        cdef double hat_norm_sq = 0
        gather_fold(self.all_coords, fold, self.n_folds, self.coords)
        for m in range(self.fold_size):
            self.min_pivot[m] = self.all_min_pivots[m, fold]
            for other in range(self.fold_size):
                self.residual_projection[m, other] = self.all_projections[m, other, fold]
                hat_entry = (
                    1 - self.residual_projection[m, m] if m == other else self.residual_projection[m, other]
                )
                hat_norm_sq += hat_entry * hat_entry
        self.hat_norm = sqrt(hat_norm_sq)
        self.is_factorized = False

    cdef inline void multiply_coords(self, const double* vector, double* out) noexcept nogil:
        # out = z·vector, of length `fold_size`
        combine_rows(self.rank, self.fold_size, &self.coords[0, 0], vector, out)

    cdef inline void multiply_coords_transposed(self, const double* vector, double* out) noexcept nogil:
        # out = zᵀ·vector, of length `rank`
        multiply_vector(self.rank, self.fold_size, &self.coords[0, 0], vector, out)

    cdef bint solve(self, const double* leverage_weights, const double* rhs, double* x) noexcept nogil:
        # Solve the system in `x`, which holds the initial guess. Return whether the solution is accurate.
        cdef Py_ssize_t i
        cdef double change
        cdef double rate = self.hat_norm
        if self.is_factorized:
            rate = 0
            for i in range(self.rank):
                change = fabs(leverage_weights[i] - self.factorized_weights[i])
                if change > rate * self.factorized_weights[i]:
                    rate = change / self.factorized_weights[i]
        if rate < self.max_rate and self.iterate(leverage_weights, rhs, x, rate):
            return True
        self.is_factorized = self.factorize(leverage_weights)
        copy_doubles(rhs, x, self.fold_size)
        self.precondition(x)
        return self.is_factorized

    cdef void precondition(self, double* x) noexcept nogil:
        # x = P⁻¹x
        if self.is_factorized:
            solve_lower(self.fold_size, &self.system[0, 0], self.fold_size, x)
            solve_upper(self.fold_size, &self.system[0, 0], self.fold_size, x)

    cdef bint iterate(
        self, const double* leverage_weights, const double* rhs, double* x, double rate
    ) noexcept nogil:
        # Refine `x` by Richardson iteration, and return whether it converged within `max_iterations`.
        cdef Py_ssize_t i, m, _iteration
        cdef double* system_residual = &self.system_residual[0]
        cdef double* step = &self.step[0]
        cdef double* basis_vector = &self.basis_vector[0]
        # After a step, the error is at most rate/(1 − rate) times its length, in the norm of P.
        cdef double error_factor = rate / (1 - rate) / SOLVE_RTOL
        for _iteration in range(self.max_iterations):
            self.multiply_coords_transposed(x, basis_vector)
            for i in range(self.rank):
                basis_vector[i] *= leverage_weights[i]
            copy_doubles(rhs, system_residual, self.fold_size)
            subtract_combination(self.rank, self.fold_size, &self.coords[0, 0], basis_vector, system_residual)
            subtract_combination(
                self.fold_size, self.fold_size, &self.residual_projection[0, 0], x, system_residual
            )
            copy_doubles(system_residual, step, self.fold_size)
            self.precondition(step)
            for m in range(self.fold_size):
                x[m] += step[m]
            if (
                error_factor * error_factor * dot(self.fold_size, step, system_residual)
                <= dot(self.fold_size, x, rhs)
            ):
                return True
        return False

    cdef bint factorize(self, const double* leverage_weights) noexcept nogil:
        # Form and factorize the system. Return whether it is positive definite beyond its rounding error.
        cdef Py_ssize_t i, m
        cdef double sqrt_leverage_weight
        cdef double* system = &self.system[0, 0]
        cdef bint has_small_pivot = False
        for i in range(self.rank):
            self.factorized_weights[i] = leverage_weights[i]
            sqrt_leverage_weight = sqrt(leverage_weights[i])
            for m in range(self.fold_size):
                self.scaled_coords[i, m] = sqrt_leverage_weight * self.coords[i, m]
        self.system[:] = self.residual_projection
        add_gram(self.rank, self.fold_size, 1, &self.scaled_coords[0, 0], system)
        self.shifted_system[:] = self.system
        for m in range(self.fold_size):
            self.error_bound[m] = self.min_pivot[m] + cancellation_rtol() * self.system[m, m]
            self.shifted_system[m, m] -= self.error_bound[m]

        if not factorize_cholesky(self.fold_size, system):
            return False
        for m in range(self.fold_size):
            if self.system[m, m] * self.system[m, m] < pivot_safety_factor() * self.error_bound[m]:
                has_small_pivot = True
        if has_small_pivot:  # the system must stay positive definite after subtracting the error bounds
            return factorize_cholesky(self.fold_size, &self.shifted_system[0, 0])
        return True


@cython.final
cdef class L2Solver:
    """Solves stage 2 of the loaded fold for one candidate at a time. l2_folds.pxi defines the symbols."""

    cdef FoldSolver fold_solver
    cdef const double[::1] eigenvalues, inverse_eigenvalues
    cdef double min_eigenvalue, max_eigenvalue, downdate_factor
    # Per fold and candidate.
    cdef double cov_scale, epsilon, noise_var
    cdef double[::1] coefs  # b⁻
    # At the last evaluated point.
    cdef double[::1] inverses, leverage_weights, shrinkage_bias, downdate_term, rhs, correction
    cdef double norm_sq
    cdef bint is_accurate

    def __init__(self, FoldSolver fold_solver, candidates):
        self.fold_solver = fold_solver
        self.eigenvalues = candidates.eigenvalues
        self.inverse_eigenvalues = candidates.inverse_eigenvalues
        self.min_eigenvalue, self.max_eigenvalue = candidates.eigenvalue_range
        self.downdate_factor = candidates.downdate_factor
        self.coefs = np.empty(fold_solver.rank)
        self.inverses = np.empty(fold_solver.rank)
        self.leverage_weights = np.empty(fold_solver.rank)
        self.shrinkage_bias = np.empty(fold_solver.rank)
        self.downdate_term = np.empty(fold_solver.rank)
        self.rhs = np.empty(fold_solver.fold_size)
        self.correction = np.empty(fold_solver.fold_size)

    cdef double evaluate_rhs(self, double point) noexcept nogil:
        # Return the right-hand side of α's equation divided by `cov_scale`, at α = cov_scale·point. NaN, for
        # an inaccurate solve, ends the search.
        cdef Py_ssize_t i
        cdef double downdate_term, robust_coef, base_coef, residual_var
        cdef double norm_sq = 0
        cdef double quadratic_loss = 0
        cdef double base_norm_sq = 0  # this and the next omit the downdate of the covariance
        cdef double base_loss = 0
        for i in range(self.fold_solver.rank):
            self.inverses[i] = 1 / (self.eigenvalues[i] + point)
            self.leverage_weights[i] = (
                self.downdate_factor * point * self.inverses[i] * self.inverse_eigenvalues[i]
            )
            self.shrinkage_bias[i] = point * self.inverses[i] * self.coefs[i]
        self.fold_solver.multiply_coords(&self.shrinkage_bias[0], &self.rhs[0])
        if not self.fold_solver.solve(&self.leverage_weights[0], &self.rhs[0], &self.correction[0]):
            return NAN
        self.fold_solver.multiply_coords_transposed(&self.correction[0], &self.downdate_term[0])
        for i in range(self.fold_solver.rank):
            downdate_term = self.downdate_factor * self.downdate_term[i] * self.inverses[i]
            base_coef = self.eigenvalues[i] * self.inverses[i] * self.coefs[i]
            robust_coef = base_coef - downdate_term
            norm_sq += robust_coef * robust_coef
            quadratic_loss += robust_coef * (self.shrinkage_bias[i] + downdate_term)
            base_norm_sq += base_coef * base_coef
            base_loss += base_coef * self.shrinkage_bias[i]
        residual_var = self.noise_var + self.cov_scale * point * max(quadratic_loss, 0.0)
        self.is_accurate = norm_sq >= MIN_RELATIVE_NORM_SQ * base_norm_sq
        if residual_var < MIN_RELATIVE_VARIANCE * self.cov_scale * point * base_loss:
            self.is_accurate = False
        self.norm_sq = norm_sq
        if norm_sq == 0:
            return INFINITY
        return compute_shrinkage_rhs(norm_sq, residual_var, self.epsilon) / self.cov_scale

    cdef double solve(self, double start, double slope) noexcept nogil:
        # Return the fold's α, or NaN, given the full fit's α, `start`, and the `slope` of its equation. The
        # last evaluation is at the root.
        cdef RootSearch search
        cdef double point, rhs, next_point
        self.correction[:] = 0
        start_search(&search, start, self.min_eigenvalue, self.max_eigenvalue, self.noise_var)
        while not search.done:
            point = search.point
            rhs = self.evaluate_rhs(point)
            advance_search(&search, rhs)
            if search.done:
                break
            # a Newton step, accepted within a factor of 2
            if search.n_iterations == 1 and 0 < start < INFINITY:
                next_point = point - (point - rhs) / slope
                if point / 2 < next_point < 2 * point:
                    search.point = next_point
            if fabs(search.point - point) <= ROOT_RTOL * point:
                break
        if search.point == INFINITY:
            self.norm_sq = 0
        return self.cov_scale * search.point if self.is_accurate else NAN


def compute_fold_grams(coords, factors, Py_ssize_t fold_size):
    """Return each fold's weighted Gram matrix, as in ridge_folds.pxi."""
    shape = (len(factors), fold_size, coords.shape[1] // fold_size)
    test_rows = coords[:len(factors)].reshape(shape).transpose(2, 0, 1).copy()
    sums = test_rows.mT @ (factors[:, None] * test_rows)
    return np.ascontiguousarray(sums.transpose(1, 2, 0))


@cython.final
cdef class LossSums:
    """The loss sums of each candidate, and the mask of the folds that need a refit."""

    cdef double[:, ::1] sums
    cdef unsigned char[::1] needs_refit

    def __init__(self, Py_ssize_t n_candidates, Py_ssize_t n_folds):
        self.sums = np.empty((n_candidates, 4))
        self.needs_refit = np.empty(n_folds, dtype=np.uint8)

    cdef void accumulate(
        self,
        const double[:, ::1] residuals,
        const double[:, ::1] max_shifts,
        const double[:, ::1] sqrt_weight,
    ) noexcept nogil:
        # Fill both arrays. `max_shifts` is None for the loss without an attack.
        cdef Py_ssize_t n_folds = sqrt_weight.shape[1]
        cdef Py_ssize_t candidate, fold, m
        cdef double max_shift, residual, attacked_error, loss, clean_loss, weight
        self.sums[:, :] = 0
        self.needs_refit[:] = False
        for candidate in range(residuals.shape[0]):
            for fold in range(n_folds):
                max_shift = 0 if max_shifts is None else max_shifts[candidate, fold % max_shifts.shape[1]]
                loss = 0
                clean_loss = 0
                weight = 0
                for m in range(sqrt_weight.shape[0]):
                    residual = residuals[candidate, m * n_folds + fold]
                    attacked_error = fabs(residual) + sqrt_weight[m, fold] * max_shift
                    loss += attacked_error * attacked_error
                    clean_loss += residual * residual
                    weight += sqrt_weight[m, fold] * sqrt_weight[m, fold]
                if not isfinite(loss):
                    self.needs_refit[fold] = True
                    loss = NAN
                    clean_loss = NAN
                self.sums[candidate, 0] += loss
                self.sums[candidate, 1] += clean_loss
                self.sums[candidate, 2] += loss * loss
                self.sums[candidate, 3] += weight * loss

    cdef tuple to_arrays(self):
        return np.asarray(self.sums), np.asarray(self.needs_refit).view(bool)


def sum_test_losses(
    const double[:, ::1] residuals, const double[:, ::1] max_shifts, const double[:, ::1] sqrt_weight
):
    """Return the loss sums and the refit mask for given residuals, as in tile.pxi."""
    cdef LossSums losses = LossSums(residuals.shape[0], sqrt_weight.shape[1])
    with nogil:
        losses.accumulate(residuals, max_shifts, sqrt_weight)
    return losses.to_arrays()


cdef Py_ssize_t count_labeled_rows(const double[:, ::1] sqrt_weight) noexcept nogil:
    # Return the fold size without the trailing test rows that have zero weight in every fold.
    cdef Py_ssize_t m, fold
    for m in range(sqrt_weight.shape[0] - 1, 0, -1):
        for fold in range(sqrt_weight.shape[1]):
            if sqrt_weight[m, fold] != 0:
                return m + 1
    return 1


def evaluate_ridge_folds(batch, candidates, double[:, ::1] out):
    """Return stage 1's loss sums and refit mask, as in ridge_folds.pxi."""
    cdef const double[:, ::1] ols_residuals = batch.ols_residuals
    cdef const double[:, ::1] leverage_weights = candidates.leverage_weights
    cdef const double[:, ::1] residual_weights = candidates.residual_weights
    cdef const Py_ssize_t[::1] target_indices = candidates.target_indices
    cdef const double[:, ::1] sqrt_weight = batch.sqrt_weight
    # Unlabeled test rows come last, and take no part in stage 1.
    cdef Py_ssize_t n_labeled
    with nogil:
        n_labeled = count_labeled_rows(sqrt_weight)
    cdef FoldSolver fold_solver = FoldSolver(batch, leverage_weights.shape[1], n_labeled)
    cdef double[::1] rhs = np.empty(fold_solver.fold_size)
    cdef double[::1] residual = np.empty(fold_solver.fold_size)
    cdef Py_ssize_t fold, candidate, m
    cdef bint is_accurate
    if out is None:
        out = np.empty((leverage_weights.shape[0], ols_residuals.shape[1]))
    cdef LossSums losses = LossSums(leverage_weights.shape[0], fold_solver.n_folds)
    with nogil:
        out[:, :] = 0
        for fold in range(fold_solver.n_folds):
            fold_solver.load_fold(fold)
            for candidate in range(leverage_weights.shape[0]):
                fold_solver.multiply_coords(&residual_weights[candidate, 0], &rhs[0])
                for m in range(fold_solver.fold_size):
                    rhs[m] += ols_residuals[target_indices[candidate], m * fold_solver.n_folds + fold]
                    residual[m] = rhs[m]
                is_accurate = fold_solver.solve(&leverage_weights[candidate, 0], &rhs[0], &residual[0])
                for m in range(fold_solver.fold_size):
                    out[candidate, m * fold_solver.n_folds + fold] = residual[m] if is_accurate else NAN
        losses.accumulate(out, None, sqrt_weight)
    return losses.to_arrays()


def evaluate_l2_folds(batch, candidates, const double[:, ::1] residuals, double[:, :, ::1] row_results):
    """Return stage 2's loss sums and refit mask, as in l2_folds.pxi."""
    cdef const double[:, ::1] sqrt_weight = batch.sqrt_weight
    cdef const double[:, :, ::1] influences = batch.influences
    cdef const double[::1] covariance_scales = batch.covariance_scales
    cdef const Py_ssize_t[::1] influence_indices = candidates.influence_indices
    cdef const double[:, ::1] coefs = candidates.coefs
    cdef const double[:, ::1] scales = candidates.influence_scales
    cdef const double[::1] epsilons = candidates.epsilons
    cdef const double[::1] noise_vars = candidates.noise_vars
    cdef const double[::1] full_shrinkages = candidates.shrinkages
    cdef const double[::1] slopes = candidates.equation_slopes
    cdef const double[::1] min_norms_sq = candidates.min_norms_sq
    cdef Py_ssize_t n_candidates = coefs.shape[0]
    cdef FoldSolver fold_solver = FoldSolver(batch, coefs.shape[1], sqrt_weight.shape[0])
    cdef L2Solver l2_solver = L2Solver(fold_solver, candidates)
    cdef double[:, ::1] influence = (
        fold_solver.coords if influences is None else np.empty_like(fold_solver.coords)
    )
    cdef double[:, ::1] max_shifts = np.empty((n_candidates, fold_solver.n_folds))
    cdef double[::1] residual = np.empty(fold_solver.fold_size)
    cdef double* clean_coefs = &l2_solver.coefs[0]
    cdef Py_ssize_t fold, candidate, i, m, row
    cdef double shrinkage, norm
    cdef LossSums losses = LossSums(n_candidates, fold_solver.n_folds)
    if row_results is None:
        row_results = np.empty((3, n_candidates, residuals.shape[1]))
    with nogil:
        for fold in range(fold_solver.n_folds):
            fold_solver.load_fold(fold)
            l2_solver.cov_scale = covariance_scales[fold]
            for candidate in range(n_candidates):
                if (
                    influences is not None
                    and (candidate == 0 or influence_indices[candidate] != influence_indices[candidate - 1])
                ):
                    gather_fold(
                        influences[influence_indices[candidate]], fold, fold_solver.n_folds, influence
                    )
                for m in range(fold_solver.fold_size):
                    residual[m] = residuals[candidate, m * fold_solver.n_folds + fold]
                multiply_vector(
                    fold_solver.rank, fold_solver.fold_size, &influence[0, 0], &residual[0], clean_coefs
                )
                for i in range(fold_solver.rank):
                    clean_coefs[i] = coefs[candidate, i] - scales[candidate, i] * clean_coefs[i]

                l2_solver.epsilon = epsilons[candidate]
                l2_solver.noise_var = noise_vars[candidate]
                shrinkage = NAN
                # A smaller norm means that b⁻ lost its precision to cancellation.
                if dot(fold_solver.rank, clean_coefs, clean_coefs) >= min_norms_sq[candidate]:
                    shrinkage = l2_solver.solve(full_shrinkages[candidate], slopes[candidate])
                norm = sqrt(l2_solver.norm_sq) if shrinkage >= 0 else NAN

                max_shifts[candidate, fold] = epsilons[candidate] * norm
                for m in range(fold_solver.fold_size):
                    if sqrt_weight[m, fold] > 0:
                        residual[m] += l2_solver.correction[m]
                    row = m * fold_solver.n_folds + fold
                    row_results[0, candidate, row] = residual[m]
                    row_results[1, candidate, row] = norm
                    row_results[2, candidate, row] = shrinkage
        losses.accumulate(row_results[0], max_shifts, sqrt_weight)
    return losses.to_arrays()
