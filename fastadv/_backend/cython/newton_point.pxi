# The Newton point of one elastic net: its solution under the assumption that the active set is correct.
#
# `FoldRegressions` defines the pseudo-labels p, the test rows C, their residual projection H and free
# variables γ, and the objective J. active_system.pxi defines u, φ and l1_rhs.
#
# The solution is linear in the ℓ₁ penalty λ and in γ. So p, l1_rhs and each column of C are regressed
# separately on the active set, which leaves the residuals x₀, x₁ and X₂. With the Schur complement Π,
#
#     Π = H + CᵀX₂,    γ = γ₀ + λγ₁,    Πγ₀ = Cᵀx₀ − offsets,    Πγ₁ = Cᵀx₁,    u = x₀ + λx₁ − X₂γ,
#     ‖φ‖₁ = p·x₁ − γ₀·Cᵀx₁ − κλ,    J = p·x₀ − γ₀·Πγ₀ − loss_offset + κλ²,
#
# where κ = −d‖φ‖₁/dλ. Evaluating stage 2's equation at a given λ then takes a few scalar operations.

# J at λ = 0 is a difference. Below this fraction of its terms it is rounding error.
cdef double LOSS_RTOL = 1e-13
# The rounding error of Π scales with p·x₀/p·p, so each pivot must be at least this fraction of that ratio.
cdef double MIN_RELATIVE_SCHUR_PIVOT = 1e-7

cdef enum:
    LABEL_ROW = 0  # row indices of the right-hand sides
    L1_ROW = 1
    FIRST_TEST_ROW = 2


@cython.final
cdef class NewtonPoint:
    """Solves one fold of a ``FoldRegressions`` at a time, on the active set of ``system``."""

    cdef ActiveSystem system
    cdef Py_ssize_t rank, fold_size, fold
    cdef double epsilon, noise_var
    cdef const double[:, ::1] pseudo_labels, offsets, min_pivots
    cdef const double[:, :, ::1] test_rows, residual_projection
    cdef const double[::1] loss_offsets, loss_magnitudes, covariance_scales

    # One row per right-hand side: its whitened value, its residual, and the primal features' coefficients.
    cdef double[:, ::1] whitened_rhs, residuals, coefs
    cdef double[:, ::1] schur_factor  # Π's Cholesky factor
    cdef double[::1] gamma_constant, gamma_slope  # γ₀ and γ₁
    cdef double norm_at_zero, loss_at_zero, norm_decay  # ‖φ‖₁ and J at λ = 0, and κ

    def __init__(self, ActiveSystem system, regressions):
        self.system = system
        self.rank = system.rank
        self.epsilon = regressions.epsilon
        self.noise_var = regressions.noise_var
        self.pseudo_labels = regressions.pseudo_labels
        self.test_rows = regressions.test_rows
        self.residual_projection = regressions.residual_projection
        self.offsets = regressions.offsets
        self.min_pivots = regressions.min_pivots
        self.loss_offsets = regressions.loss_offsets
        self.loss_magnitudes = regressions.loss_magnitudes
        self.covariance_scales = regressions.covariance_scales
        self.fold_size = self.test_rows.shape[1]
        self.whitened_rhs, self.residuals = np.empty((2, FIRST_TEST_ROW + self.fold_size, self.rank))
        self.coefs = np.empty((FIRST_TEST_ROW + self.fold_size, system.max_primal))
        self.schur_factor = np.empty((max(self.fold_size, 1), max(self.fold_size, 1)))
        self.gamma_constant, self.gamma_slope = np.empty((2, max(self.fold_size, 1)))

    cdef inline const double* get_pseudo_labels(self) noexcept nogil:
        return &self.pseudo_labels[min(self.fold, self.pseudo_labels.shape[0] - 1), 0]

    cdef double compute_inner_product(self, Py_ssize_t first, Py_ssize_t second) noexcept nogil:
        # Return right-hand side `first` times the residual of `second`, in a form with second-order error.
        cdef Py_ssize_t row
        cdef double penalty, total = dot(self.rank, &self.residuals[first, 0], &self.residuals[second, 0])
        for row in range(self.system.n_primal):
            penalty = self.system.features.penalties[self.system.primal_indices[row]]
            total += penalty * self.coefs[first, row] * self.coefs[second, row]
        return total

    cdef inline double dot_l1_residual(self, Py_ssize_t rhs_index) noexcept nogil:
        # Return right-hand side `rhs_index` times x₁.
        return dot(self.rank, &self.whitened_rhs[rhs_index, 0], &self.residuals[L1_ROW, 0])

    cdef void regress_all_rhs(self) noexcept nogil:
        cdef Py_ssize_t rhs_index, m
        self.system.features.scale(self.get_pseudo_labels(), 1, &self.whitened_rhs[LABEL_ROW, 0])
        copy_doubles(&self.system.l1_rhs[0], &self.whitened_rhs[L1_ROW, 0], self.rank)
        for m in range(self.fold_size):
            self.system.features.scale(
                &self.test_rows[self.fold, m, 0], 1, &self.whitened_rhs[FIRST_TEST_ROW + m, 0]
            )
        for rhs_index in range(FIRST_TEST_ROW + self.fold_size):
            self.system.whiten(&self.whitened_rhs[rhs_index, 0])
            copy_doubles(&self.whitened_rhs[rhs_index, 0], &self.residuals[rhs_index, 0], self.rank)
            self.system.regress(
                &self.residuals[rhs_index, 0], 1 if rhs_index == L1_ROW else 0, &self.coefs[rhs_index, 0]
            )

    cdef bint solve(self) noexcept nogil:
        # Solve for all λ at once. Return whether the matrices were numerically positive definite.
        cdef Py_ssize_t row, m, other, fold_size = self.fold_size
        if not self.system.factorize():
            return False
        self.regress_all_rhs()
        self.norm_at_zero = self.dot_l1_residual(LABEL_ROW)
        self.loss_at_zero = self.compute_inner_product(LABEL_ROW, LABEL_ROW) - self.loss_offsets[self.fold]
        self.norm_decay = self.system.inverse_penalty_sum - self.dot_l1_residual(L1_ROW)
        for row in range(self.system.n_primal):
            self.norm_decay -= self.system.signs[self.system.primal_indices[row]] * self.coefs[L1_ROW, row]
        for m in range(fold_size):
            self.gamma_constant[m] = (
                self.compute_inner_product(FIRST_TEST_ROW + m, LABEL_ROW) - self.offsets[self.fold, m]
            )
            self.gamma_slope[m] = self.dot_l1_residual(FIRST_TEST_ROW + m)
            for other in range(m + 1):
                self.schur_factor[m, other] = self.residual_projection[self.fold, m, other]
                self.schur_factor[m, other] += self.compute_inner_product(
                    FIRST_TEST_ROW + m, FIRST_TEST_ROW + other
                )
        if fold_size and not self.solve_test_variables():
            return False
        if self.loss_at_zero < LOSS_RTOL * self.loss_magnitudes[self.fold]:
            self.loss_at_zero = 0
        self.norm_decay = max(self.norm_decay, 0.0)
        return True

    cdef bint solve_test_variables(self) noexcept nogil:
        # Solve for γ₀ and γ₁, and update ‖φ‖₁, J and κ. Return whether Π is positive definite.
        cdef Py_ssize_t fold_size = self.fold_size
        cdef double* schur_factor = &self.schur_factor[0, 0]
        cdef double* gamma_constant = &self.gamma_constant[0]
        cdef double* gamma_slope = &self.gamma_slope[0]
        if not factorize_cholesky(fold_size, schur_factor):
            return False
        solve_lower(fold_size, schur_factor, fold_size, gamma_constant)
        solve_lower(fold_size, schur_factor, fold_size, gamma_slope)
        self.norm_at_zero -= dot(fold_size, gamma_constant, gamma_slope)
        self.loss_at_zero -= dot(fold_size, gamma_constant, gamma_constant)
        self.norm_decay += dot(fold_size, gamma_slope, gamma_slope)
        solve_upper(fold_size, schur_factor, fold_size, gamma_constant)
        solve_upper(fold_size, schur_factor, fold_size, gamma_slope)
        return True

    cdef bint is_well_conditioned(self) noexcept nogil:
        # Return whether every pivot of Π exceeds its rounding error.
        cdef Py_ssize_t m
        cdef const double* pseudo_labels = self.get_pseudo_labels()
        cdef double min_pivot = MIN_RELATIVE_SCHUR_PIVOT * self.compute_inner_product(LABEL_ROW, LABEL_ROW)
        min_pivot /= dot(self.rank, pseudo_labels, pseudo_labels)
        for m in range(self.fold_size):
            if (
                self.schur_factor[m, m] * self.schur_factor[m, m]
                <= max(min_pivot, self.min_pivots[self.fold, m])
            ):
                return False
        return True

    cdef inline double compute_l1_norm(self, double l1_penalty) noexcept nogil:
        if self.system.n_primal + self.system.n_eliminated == 0:
            return 0
        return max(self.norm_at_zero - self.norm_decay * l1_penalty, 0.0)

    cdef double solve_penalty_equation(self, double guess) noexcept nogil:
        # Return the root of cov_scale·λ = ε·s(c₀s + N)/(s + c₀N), searching from `guess`. Here s² = σ² +
        # cov_scale·J and N = ε‖φ‖₁.
        cdef double l1_penalty, residual_std, max_shift, ratio, cov_scale = self.covariance_scales[self.fold]
        cdef RootSearch search
        start_search(&search, guess, guess, guess, 0)
        while not search.done:
            l1_penalty = search.point
            residual_std = sqrt(
                self.noise_var + cov_scale * (self.loss_at_zero + self.norm_decay * l1_penalty * l1_penalty)
            )
            max_shift = self.epsilon * self.compute_l1_norm(l1_penalty)
            ratio = (
                (mean_abs_normal() * residual_std + max_shift)
                / (residual_std + mean_abs_normal() * max_shift)
            )
            advance_search(&search, self.epsilon * residual_std * ratio / cov_scale if residual_std else 0)
        return search.point

    cdef void evaluate(self, double l1_penalty, double* dual, double* gamma, double* coefs) noexcept nogil:
        # Write u/λ to `dual`, γ/λ to `gamma`, and the primal features' φ/λ to `coefs`.
        cdef Py_ssize_t m, n_primal = self.system.n_primal
        copy_doubles(&self.residuals[L1_ROW, 0], dual, self.rank)
        copy_doubles(&self.coefs[L1_ROW, 0], coefs, n_primal)
        add_multiple(self.rank, 1 / l1_penalty, &self.residuals[LABEL_ROW, 0], dual)
        add_multiple(n_primal, 1 / l1_penalty, &self.coefs[LABEL_ROW, 0], coefs)
        for m in range(self.fold_size):
            gamma[m] = self.gamma_constant[m] / l1_penalty + self.gamma_slope[m]
            add_multiple(self.rank, -gamma[m], &self.residuals[FIRST_TEST_ROW + m, 0], dual)
            add_multiple(n_primal, -gamma[m], &self.coefs[FIRST_TEST_ROW + m, 0], coefs)
        self.system.unwhiten(dual)
