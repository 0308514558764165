"""Stage 2 under an ℓ∞ threat with more features than rows: Newton's method on the dual of an elastic net.

Each problem of a ``FoldRegressions`` minimizes J/2 + λ‖φ‖₁ over φ = Dθ, the coefficients scaled by the
threat. λ is ``l1_penalty``. The dual variable is the residual vector u, of length ``rank``. With the
pseudo-labels p, and each feature's column k and ℓ₂ penalty a, the dual objective and the coefficients are

    ½‖u‖² − p·u + Σᵢ max(|kᵢ·u| − λ, 0)²/(2aᵢ),    and    φᵢ = ±max(|kᵢ·u| − λ, 0)/aᵢ.

The objective is piecewise quadratic, so a Newton step goes to the solution on the current active set. An
exact line search follows, across the breakpoints at which features enter or leave that set. With a large ℓ₂
penalty it passes hundreds of them in one step. With a very small one it stops at the first feature that
enters. Only the features in a working set are examined, and the caller expands that set until none is
violated.

With a very small ℓ₂ penalty and nearly as many active features as rows, a fold can take hundreds of such
steps. It is then solved by continuation: first at larger ℓ₂ penalties, where each step passes many
breakpoints, and each solution starts the next. Only the last solve determines the result.

All variables are stored divided by λ, so that changing λ moves no feature across its threshold. A feature's
*state* is φᵢ/λ while it is active, and kᵢ·u/λ otherwise: with a very small ℓ₂ penalty, neither can be
computed accurately from the other.
"""

cimport cython
from libc.math cimport INFINITY, NAN, fabs, sqrt
from libc.stdlib cimport qsort
from libc.string cimport memcpy

from fastadv._backend.cython.dense cimport (
    add_gram,
    add_multiple,
    copy_doubles,
    dot,
    factorize_cholesky,
    multiply_upper,
    multiply_vector,
    solve_lower,
    solve_upper,
    subtract_combination,
)
from fastadv._backend.cython.root_search cimport RootSearch, advance_search, mean_abs_normal, start_search

import numpy as np

include "active_system.pxi"
include "newton_point.pxi"

# A gradient counts as tied with its threshold if the excess is below TIE_RTOL times the threshold plus
# GRADIENT_RTOL times the magnitude of its terms.
cdef double TIE_RTOL = 1e-12
cdef double GRADIENT_RTOL = 1e-14
# The relative tolerance of λ. This fraction of the initial λ is also its lower bound, and counts as 0.
cdef double PENALTY_RTOL = 1e-13
# An update changes λ by at most this factor, since the active set that predicts λ changes with it.
cdef double MAX_PENALTY_FACTOR = 4
# λ is updated after each of the first MAX_EARLY_UPDATES steps of at least this length, and afterwards only
# once the elastic net has converged.
cdef double MIN_UPDATE_STEP = 0.5
# A fold's working set holds the features within this many root-mean-square gradient changes of their
# threshold. The margin is smaller when most features are eliminated, since the first step is then nearly
# exact.
cdef double PRIMAL_MARGIN = 3
cdef double ELIMINATED_MARGIN = 1
# Continuation needs this many active features per row. With fewer, a fold changes few of them.
cdef double MIN_CONTINUATION_ACTIVE_PER_ROW = 0.8
# Continuation starts at the ℓ₂ penalty at which the active gradients exceed their threshold by this fraction
# on average. A larger value needs more stages, and a smaller one more steps in the first stage.
cdef double INITIAL_EXCESS = 5e-3
cdef double CONTINUATION_RATIO = 10  # between successive ℓ₂ penalties
cdef double CONTINUATION_RTOL = 0.1  # of λ, in the solves that only provide a starting point

cdef enum:
    MAX_DIRECT_STEPS = 8  # before continuation; they suffice for a fold that is close to the full fit
    MAX_CONTINUATION_STAGES = 3  # smaller ℓ₂ penalties change few features
    MAX_EARLY_UPDATES = 8
    MAX_STEPS_PER_ROW = 20  # far more than any fit has taken
    MAX_EXTRA_STEPS = 300


cdef struct Breakpoint:
    # A breakpoint of the line search: the step length, in [0, 1], at which `feature` takes the new `sign`,
    # and the resulting change in `curvature`.
    double step_length
    double curvature
    Py_ssize_t feature
    signed char sign


cdef int compare_breakpoints(const void* first, const void* second) noexcept nogil:
    # Order breakpoints by step length for qsort. On a tie, a feature leaves before it enters with the
    # opposite sign.
    cdef const Breakpoint* left = <const Breakpoint*>first
    cdef const Breakpoint* right = <const Breakpoint*>second
    if left.step_length != right.step_length:
        return -1 if left.step_length < right.step_length else 1
    return (left.sign != 0) - (right.sign != 0)


@cython.final
cdef class ElasticNetSolver:
    """Solves either the full fit, or a batch of folds that are each warm-started from the full fit."""

    cdef FeatureTable features
    # The problem's ℓ₂ penalties, and this solver's copy in `features`, which continuation scales.
    cdef const double[::1] target_penalties
    cdef double[::1] current_penalties
    cdef ActiveSystem system
    cdef NewtonPoint newton
    cdef Py_ssize_t rank, fold_size, working_set_size, max_steps
    cdef readonly double l1_penalty
    cdef double min_l1_penalty, gradient_tolerance  # the tolerance is relative to the feature's norm

    cdef unsigned char* in_working_set
    cdef Py_ssize_t[::1] working_set
    # Each pair holds the values at the current iterate and at the Newton point.
    cdef double[::1] states, newton_states
    cdef double[::1] duals, newton_duals
    cdef double[::1] gamma, newton_gamma
    cdef double[::1] newton_primal_coefs, scaled_dual, change
    cdef unsigned char[::1] breakpoint_buffer

    cdef double[:, ::1] fold_gammas
    cdef double[::1] fold_norms, fold_l1_penalties

    def __init__(self, FeatureTable features, regressions):
        self.target_penalties = features.penalties
        self.current_penalties = np.array(features.penalties)
        self.features = FeatureTable(
            features.columns, features.scales, features.norms, self.current_penalties
        )
        self.system = ActiveSystem(self.features)
        self.max_steps = MAX_STEPS_PER_ROW * features.rank + MAX_EXTRA_STEPS
        self.newton = NewtonPoint(self.system, regressions)
        self.rank = features.rank
        self.fold_size = self.newton.fold_size
        self.working_set = np.empty(features.n_features, np.intp)
        self.states = np.empty(features.n_features)
        self.newton_states = np.empty(features.n_features)
        self.duals, self.newton_duals, self.scaled_dual, self.change = np.zeros((4, self.rank))
        self.gamma, self.newton_gamma = np.zeros((2, max(self.fold_size, 1)))
        self.newton_primal_coefs = np.empty(self.system.max_primal)
        self.breakpoint_buffer = np.empty(2 * features.n_features * sizeof(Breakpoint), np.uint8)
        self.fold_gammas = np.empty((len(regressions), self.fold_size))
        self.fold_norms, self.fold_l1_penalties = np.empty((2, len(regressions)))

    cdef inline double compute_gradient(self, Py_ssize_t i) noexcept nogil:
        # Return kᵢ·u, for the u in `scaled_dual`.
        return dot(self.rank, &self.features.columns[i, 0], &self.scaled_dual[0])

    cdef inline double get_tie_tolerance(self, Py_ssize_t i) noexcept nogil:
        return TIE_RTOL + self.gradient_tolerance * self.features.norms[i]

    cdef void add_to_working_set(self, Py_ssize_t i) noexcept nogil:
        # Add feature `i` to the working set, and compute its state. `scaled_dual` must hold the current u.
        cdef double gradient = self.compute_gradient(i)
        cdef signed char sign = self.system.signs[i]
        self.in_working_set[i] = True
        self.working_set[self.working_set_size] = i
        self.working_set_size += 1
        if sign == 0:
            self.states[i] = gradient
        else:
            self.states[i] = sign * max(sign * gradient - 1, 0.0) / self.features.penalties[i]

    cdef void build_working_set(self, unsigned char* in_working_set, ElasticNetSolver start) noexcept nogil:
        # Build the working set from the mask `in_working_set` and the primal features. Active features take
        # their states from `start`.
        cdef Py_ssize_t i, row
        self.in_working_set = in_working_set
        self.working_set_size = 0
        self.features.scale(&self.duals[0], 1, &self.scaled_dual[0])
        for row in range(self.system.n_primal):
            in_working_set[self.system.primal_indices[row]] = True
        for i in range(self.features.n_features):
            if in_working_set[i] and self.system.signs[i]:
                self.working_set[self.working_set_size] = i
                self.working_set_size += 1
                self.states[i] = start.states[i]
            elif in_working_set[i]:
                self.add_to_working_set(i)

    cdef void compute_newton_point(self) noexcept nogil:
        # Compute the Newton point at the current λ, and the state there of each feature in the working set.
        cdef Py_ssize_t i, slot, row
        cdef const double* terms = &self.newton_duals[0]
        self.features.scale(&self.duals[0], 1, &self.scaled_dual[0])
        for row in range(self.system.n_primal):
            if not self.in_working_set[self.system.primal_indices[row]]:
                self.add_to_working_set(self.system.primal_indices[row])

        self.newton.evaluate(
            self.l1_penalty, &self.newton_duals[0], &self.newton_gamma[0], &self.newton_primal_coefs[0]
        )
        self.features.scale(&self.newton_duals[0], 1, &self.scaled_dual[0])
        for slot in range(self.working_set_size):
            i = self.working_set[slot]
            if self.system.signs[i] == 0:
                self.newton_states[i] = self.compute_gradient(i)
            elif not self.system.is_primal(i):
                self.newton_states[i] = (
                    (self.compute_gradient(i) - self.system.signs[i]) / self.features.penalties[i]
                )
        for row in range(self.system.n_primal):
            self.newton_states[self.system.primal_indices[row]] = self.newton_primal_coefs[row]

        if self.system.max_curvature > 0:
            self.gradient_tolerance = GRADIENT_RTOL * sqrt(dot(self.rank, terms, terms))
        else:  # u is then a difference of terms as large as p
            terms = &self.newton.whitened_rhs[LABEL_ROW, 0]
            self.gradient_tolerance = GRADIENT_RTOL * sqrt(dot(self.rank, terms, terms)) / self.l1_penalty

    cdef Py_ssize_t find_breakpoints(self, Breakpoint* breakpoints) noexcept nogil:
        # Write the breakpoints of the step to the Newton point to `breakpoints`, sorted. Return their number.
        cdef Py_ssize_t i, slot, n_breakpoints = 0
        cdef double state, newton_state, distance, penalty, step_length
        cdef signed char sign
        for slot in range(self.working_set_size):
            i = self.working_set[slot]
            sign = self.system.signs[i]
            state = self.states[i]
            newton_state = self.newton_states[i]
            if sign == 0 and fabs(newton_state) > 1 + self.get_tie_tolerance(i):
                sign = 1 if newton_state > 0 else -1
                distance = fabs(newton_state - state)
                step_length = (1 - sign * state) / distance if sign * state < 1 else 0
                breakpoints[n_breakpoints] = Breakpoint(
                    step_length, distance * distance / self.features.penalties[i], i, sign
                )
                n_breakpoints += 1
            elif sign * newton_state < 0:
                penalty = self.features.penalties[i]
                distance = fabs(newton_state - state)
                step_length = max(sign * state, 0.0) / distance if sign * state > 0 else 0
                breakpoints[n_breakpoints] = Breakpoint(step_length, -penalty * distance * distance, i, 0)
                n_breakpoints += 1
                if penalty * fabs(newton_state) > 2:
                    step_length += 2 / (penalty * distance)
                    breakpoints[n_breakpoints] = Breakpoint(
                        step_length, penalty * distance * distance, i, -sign
                    )
                    n_breakpoints += 1
        qsort(breakpoints, n_breakpoints, sizeof(Breakpoint), compare_breakpoints)
        return n_breakpoints

    cdef double compute_initial_curvature(self) noexcept nogil:
        # Return the second derivative of the dual objective along the step, before the first breakpoint.
        cdef Py_ssize_t i, k, row, m, other
        cdef double total, change
        for k in range(self.rank):
            self.change[k] = self.newton_duals[k] - self.duals[k]
        total = self.system.compute_quadratic_form(&self.change[0])
        for row in range(self.system.n_primal):
            i = self.system.primal_indices[row]
            change = self.newton_states[i] - self.states[i]
            total += self.features.penalties[i] * change * change
        for m in range(self.fold_size):
            for other in range(self.fold_size):
                change = (
                    self.newton.residual_projection[self.newton.fold, m, other]
                    * (self.newton_gamma[m] - self.gamma[m])
                )
                total += change * (self.newton_gamma[other] - self.gamma[other])
        return max(total, 0.0)

    cdef void take_step(self, double step_length) noexcept nogil:
        # Move the iterate by the fraction `step_length` of the step to the Newton point.
        cdef Py_ssize_t i, k, slot
        cdef double complement = 1 - step_length
        for k in range(self.rank):
            self.duals[k] = complement * self.duals[k] + step_length * self.newton_duals[k]
        for k in range(self.fold_size):
            self.gamma[k] = complement * self.gamma[k] + step_length * self.newton_gamma[k]
        for slot in range(self.working_set_size):
            i = self.working_set[slot]
            self.states[i] = complement * self.states[i] + step_length * self.newton_states[i]

    cdef double search_line(self, const Breakpoint* breakpoints, Py_ssize_t n_breakpoints) noexcept nogil:
        # Move to the minimum along the step, and update the active set at each breakpoint before it. Return
        # the step length.
        cdef Py_ssize_t i, k, n_passed = 0
        cdef double curvature = self.compute_initial_curvature()
        cdef double slope = -curvature
        cdef double last_length = 0
        while (
            n_passed < n_breakpoints
            and slope + curvature * (breakpoints[n_passed].step_length - last_length) <= 0
        ):
            slope += curvature * (breakpoints[n_passed].step_length - last_length)
            last_length = breakpoints[n_passed].step_length
            curvature += breakpoints[n_passed].curvature
            n_passed += 1
        # `remainder` is stored separately, since it can be far below the rounding error of `last_length`.
        cdef double remainder = (
            (breakpoints[n_passed].step_length if n_passed < n_breakpoints else 1) - last_length
        )
        if curvature > 0:
            remainder = min(remainder, -slope / curvature)
        self.take_step(last_length + remainder)

        cdef double overshoot, penalty
        for k in range(n_passed):
            i = breakpoints[k].feature
            penalty = self.features.penalties[i]
            overshoot = (
                ((last_length - breakpoints[k].step_length) + remainder)
                * sqrt(fabs(breakpoints[k].curvature))
            )
            if breakpoints[k].sign == 0:
                self.states[i] = self.system.signs[i] * (1 - overshoot * sqrt(penalty))
                self.system.remove_feature(i)
            else:
                self.states[i] = breakpoints[k].sign * overshoot / sqrt(penalty)
                self.system.add_feature(i, breakpoints[k].sign)
        return last_length + remainder

    cdef double clip_l1_penalty(self, double root) noexcept nogil:
        return max(
            min(root, self.l1_penalty * MAX_PENALTY_FACTOR),
            self.l1_penalty / MAX_PENALTY_FACTOR,
            self.min_l1_penalty,
        )

    cdef bint solve(self, Py_ssize_t max_steps, double rtol) noexcept nogil:
        # Solve the elastic net on the working set, and λ's equation to `rtol`. Return whether both converged
        # within `max_steps`.
        cdef Breakpoint* breakpoints = <Breakpoint*>&self.breakpoint_buffer[0]
        cdef Py_ssize_t _step, n_breakpoints, n_updates = 0
        cdef double root, step_length = 1
        # λ's equation has one root, and each solution shows on which side of the current λ it lies.
        cdef double low = 0
        cdef double high = INFINITY
        cdef bint is_solved = False
        for _step in range(max_steps):
            if not is_solved and not self.newton.solve():
                return False
            if not is_solved and step_length >= MIN_UPDATE_STEP and n_updates < MAX_EARLY_UPDATES:
                self.l1_penalty = self.clip_l1_penalty(self.newton.solve_penalty_equation(self.l1_penalty))
                n_updates += 1
            self.compute_newton_point()
            n_breakpoints = self.find_breakpoints(breakpoints)
            is_solved = n_breakpoints == 0
            if not is_solved:
                step_length = self.search_line(breakpoints, n_breakpoints)
                continue

            self.take_step(1)
            root = max(self.newton.solve_penalty_equation(self.l1_penalty), self.min_l1_penalty)
            if min(fabs(root - self.l1_penalty), high - low) <= rtol * self.l1_penalty:
                return True
            if root > self.l1_penalty:
                low = self.l1_penalty
            else:
                high = self.l1_penalty
            root = self.clip_l1_penalty(root)
            self.l1_penalty = root if low < root < high else sqrt(low) * sqrt(high)
            n_updates = MAX_EARLY_UPDATES
        return False

    def solve_full(self, unsigned char[::1] in_working_set):
        """Solve the full fit from θ = 0 on the mask ``in_working_set``. Return whether it converged."""
        cdef double residual_std
        cdef bint has_converged
        with nogil:
            self.newton.solve()
            residual_std = sqrt(self.newton.noise_var + self.newton.loss_at_zero)
            self.l1_penalty = self.newton.epsilon * mean_abs_normal() * (residual_std if residual_std else 1)
            self.min_l1_penalty = PENALTY_RTOL * self.l1_penalty
            self.build_working_set(&in_working_set[0], self)
            has_converged = self.solve(self.max_steps, PENALTY_RTOL)
        return has_converged

    def get_scaled_dual(self):
        """Return the vector (rank,) whose product with a feature's column is its gradient divided by λ."""
        cdef double[::1] out = np.empty(self.rank)
        with nogil:
            self.features.scale(&self.duals[0], 1, &out[0])
        return np.asarray(out)

    cdef void write_fold_coefs(self, double* out) noexcept nogil:
        # Write the solved fold's φ to `out`. An active feature outside the working set has no current state.
        cdef Py_ssize_t i
        self.features.scale(&self.duals[0], 1, &self.scaled_dual[0])
        for i in range(self.features.n_features):
            if not self.system.signs[i]:
                out[i] = 0
            elif self.in_working_set[i]:
                out[i] = self.l1_penalty * self.states[i]
            else:
                out[i] = self.compute_gradient(i) - self.system.signs[i]
                out[i] *= self.l1_penalty / self.features.penalties[i]

    def get_coefs(self):
        """Return the full fit's φ, of shape (n_features,)."""
        cdef Py_ssize_t i
        cdef double[::1] out = np.empty(self.features.n_features)
        with nogil:
            for i in range(self.features.n_features):
                out[i] = self.l1_penalty * (self.states[i] if self.system.signs[i] else 0)
        return np.asarray(out)

    cdef void start_fold(self, ElasticNetSolver full, Py_ssize_t fold) noexcept nogil:
        self.system.copy(full.system)
        self.newton.fold = fold
        self.l1_penalty = full.l1_penalty / self.newton.covariance_scales[fold]
        self.min_l1_penalty = full.min_l1_penalty
        self.gradient_tolerance = full.gradient_tolerance
        self.gamma[:] = 0
        copy_doubles(&full.duals[0], &self.duals[0], self.rank)

    cdef double compute_continuation_factor(self) noexcept nogil:
        # Return the multiple of the ℓ₂ penalties at which this full fit's folds start their continuation, or
        # 1 if they need none.
        cdef Py_ssize_t i, row, n_active = self.system.n_primal
        cdef double total_excess = 0
        if self.system.max_curvature > 0 or n_active <= MIN_CONTINUATION_ACTIVE_PER_ROW * self.rank:
            return 1
        for row in range(n_active):
            i = self.system.primal_indices[row]
            total_excess += self.target_penalties[i] * fabs(self.states[i])
        return INITIAL_EXCESS * n_active / total_excess if total_excess > 0 else 1

    cdef void scale_penalties(self, double factor) noexcept nogil:
        # Set the ℓ₂ penalties to `factor` times their targets. The iterate and the active set are kept.
        cdef Py_ssize_t i
        for i in range(self.features.n_features):
            self.current_penalties[i] = factor * self.target_penalties[i]
        self.system.rebuild(0)

    cdef bint solve_fold(self, ElasticNetSolver full) noexcept nogil:
        # Solve the current fold from the iterate of `full`. Return whether it converged.
        cdef Py_ssize_t stage = 0
        cdef double factor = full.compute_continuation_factor()
        cdef double min_factor = sqrt(CONTINUATION_RATIO)  # a smaller one is nearer to the target itself
        if factor > min_factor:
            if self.solve(MAX_DIRECT_STEPS, PENALTY_RTOL):
                return True
            while factor > min_factor and stage < MAX_CONTINUATION_STAGES:
                self.scale_penalties(factor)
                self.solve(self.max_steps, CONTINUATION_RTOL)
                factor /= CONTINUATION_RATIO
                stage += 1
            self.scale_penalties(1)
        return self.solve(self.max_steps, PENALTY_RTOL)

    cdef void finish_fold(self, bint has_converged, double* dual) noexcept nogil:
        # Store the Newton point as the fold's result, and write its scaled dual vector to `dual`.
        cdef Py_ssize_t m, fold = self.newton.fold
        self.features.scale(&self.newton_duals[0], 1, dual)
        for m in range(self.fold_size):
            self.fold_gammas[fold, m] = self.l1_penalty * self.newton_gamma[m]
        self.fold_norms[fold] = self.newton.compute_l1_norm(self.l1_penalty) if has_converged else NAN
        self.fold_l1_penalties[fold] = self.l1_penalty

    def step_folds(self, ElasticNetSolver full):
        """Solve every fold on the active set of ``full``. Return the scaled duals (n_folds, rank)."""
        cdef Py_ssize_t fold
        cdef bint is_solved
        cdef double[:, ::1] duals = np.empty((len(self.fold_norms), self.rank))
        with nogil:
            self.start_fold(full, 0)
            for fold in range(duals.shape[0]):
                self.newton.fold = fold
                self.l1_penalty = full.l1_penalty / self.newton.covariance_scales[fold]
                is_solved = self.newton.solve()
                if is_solved:
                    self.l1_penalty = self.clip_l1_penalty(
                        self.newton.solve_penalty_equation(self.l1_penalty)
                    )
                    self.newton.evaluate(
                        self.l1_penalty,
                        &self.newton_duals[0],
                        &self.newton_gamma[0],
                        &self.newton_primal_coefs[0],
                    )
                self.finish_fold(is_solved, &duals[fold, 0])
        return np.asarray(duals)

    def solve_folds(
        self,
        ElasticNetSolver full,
        unsigned char[:, ::1] in_working_set,
        const Py_ssize_t[::1] folds,
        double[:, ::1] coefs,
    ):
        """Solve the folds with indices ``folds``, each on its row of ``in_working_set`` (n_folds,
        n_features).

        ``full`` is the solved full fit. Return the scaled duals, of shape (len(folds), rank). Each fold's φ
        is written to its row of ``coefs`` (n_folds, n_features), unless that is None.
        """
        cdef Py_ssize_t k
        cdef double[:, ::1] duals = np.empty((len(folds), self.rank))
        with nogil:
            for k in range(folds.shape[0]):
                self.start_fold(full, folds[k])
                self.build_working_set(&in_working_set[folds[k], 0], full)
                self.finish_fold(self.solve_fold(full) and self.newton.is_well_conditioned(), &duals[k, 0])
                if coefs is not None:
                    self.write_fold_coefs(&coefs[folds[k], 0])
        return np.asarray(duals)

    def get_fold_results(self):
        """Return each fold's γ, ‖φ‖₁ and λ. The norm is NaN where the fold needs a refit."""
        return np.asarray(self.fold_gammas), np.asarray(self.fold_norms), np.asarray(self.fold_l1_penalties)

    def expand_working_sets(
        self,
        const double[::1] full_gradients,
        const double[:, ::1] gradients,
        unsigned char[:, ::1] in_working_set,
        const Py_ssize_t[::1] folds,
    ):
        """Add to each fold's row of ``in_working_set`` the features that are near their threshold.

        Call this on the full fit, whose gradients are ``full_gradients`` (n_features,). ``gradients``
        (len(folds), n_features) holds those of ``folds``. Return for each of these whether a newly added
        feature violates its optimality condition, so that the fold must be solved again.
        """
        cdef Py_ssize_t i, k, n_features = self.features.n_features
        cdef const double* norms = &self.features.norms[0]
        cdef double change, margin, threshold_distance, total_norm_sq
        cdef double margin_factor = ELIMINATED_MARGIN if self.system.max_curvature > 0 else PRIMAL_MARGIN
        cdef unsigned char[::1] has_violation = np.zeros(len(folds), np.uint8)
        with nogil:
            total_norm_sq = dot(n_features, norms, norms)
            for k in range(folds.shape[0]):
                margin = 0
                for i in range(n_features):
                    change = gradients[k, i] - full_gradients[i]
                    margin += change * change
                margin = margin_factor * sqrt(margin / total_norm_sq)
                for i in range(n_features):
                    if self.system.signs[i]:
                        threshold_distance = self.system.signs[i] * gradients[k, i] - 1
                    else:
                        threshold_distance = 1 - fabs(gradients[k, i])
                    if threshold_distance <= margin * norms[i] and not in_working_set[folds[k], i]:
                        in_working_set[folds[k], i] = True
                        has_violation[k] |= threshold_distance < 0
        return np.asarray(has_violation).view(bool)
