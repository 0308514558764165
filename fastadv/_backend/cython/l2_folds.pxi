# Stage 2 of each fold under an ℓ₂ threat: the root search for the shrinkage α, with a covariance matrix that
# is diagonal minus a low-rank term. root_search.pxd has α's equation, and tile.pxi the array layout.
#
# The fold's covariance is cov_scale·(diag μ − zᵀΩz), where μ are the full fit's eigenvalues, z the test rows
# in that eigenbasis, and Ω the weight matrix of the downdate. b (or b⁻) is the fold's stage-1 fit in the same
# basis. At a trial point p = α/cov_scale, the test residuals increase by the correction c, and the robust
# coefficients are θ:
#
#     (residual_projection + downdate_factor·p Σᵢ zᵢzᵢᵀ/(μᵢ(μᵢ + p))) c = p Σᵢ zᵢbᵢ/(μᵢ + p),
#     θ = (μb − downdate_factor·zᵀc)/(μ + p).
#
# `downdate_factor` is 1/T for the total sample weight T, or 0 for a precomputed covariance Σ. Every term of
# the system is positive semidefinite, so there is no cancellation.

from fastadv._backend.cython.root_search cimport (
    RootSearch,
    advance_search,
    compute_shrinkage_rhs,
    infinite_shrinkage_ratio,
    start_search,
)

# ‖θ‖² and the residual variance s² are differences. Below this fraction of their first term they are too
# imprecise.
cdef double MIN_RELATIVE_DIFFERENCE = 1e-4
# A secant search ends when the relative error of its interpolated last step is below this.
cdef double SECANT_RTOL = 1e-12
# Relative to p, a residual below RESIDUAL_RTOL is rounding error, and a step below MIN_SLOPE_STEP is too
# short to estimate a slope.
cdef double RESIDUAL_RTOL = 1e-14
cdef double MIN_SLOPE_STEP = 1e-10
# A secant step changes p by at most this factor, so that it stays positive.
cdef double MAX_STEP_FACTOR = 4
# A warm-start ratio further than this from 1 comes from a failed search, and is ignored.
cdef double MAX_RATIO_DEVIATION = 0.5
cdef enum:
    MAX_WARM_START_ITERATIONS = 7  # two or three are usual; after these the safeguarded search takes over
    N_SCRATCH_ARRAYS = 3  # the maximum prediction shift, ‖b⁻‖² and the gradient of α


cdef struct SpectralSums:
    # Sums over the eigenbasis. A name gives the two factors and the power of μ: bz1 is Σ μ¹bz/(μ + p)².
    Lanes bb1
    Lanes bb2
    Lanes bz0[MAX_FOLD_SIZE]
    Lanes bz1[MAX_FOLD_SIZE]
    Lanes zz0[MAX_FOLD_SIZE * MAX_FOLD_SIZE]
    Lanes leverage[MAX_FOLD_SIZE * MAX_FOLD_SIZE]  # Σ zz/(μ(μ + p))


cdef struct L2Solver:
    # Per tile. The ratios come from the previous candidate, and warm-start the next one.
    double cov_scale[LANES]
    double point_ratio[LANES]  # the fold's p divided by the full fit's
    double slope_ratio[LANES]  # the full fit's slope divided by the fold's
    # Per trial point.
    double point[LANES]  # p
    double rhs[LANES]  # the right-hand side of α's equation
    double norm_sq[LANES]  # ‖θ‖²
    Lanes correction[MAX_FOLD_SIZE]
    Lanes last_correction[MAX_FOLD_SIZE]
    SpectralSums sums
    # Per candidate.
    double shrinkage[LANES]
    SpectralSums sums_at_zero  # at p = 0, for Σ = I
    Tile* tile
    const Lanes* z
    Lanes* clean_coefs
    Py_ssize_t rank
    const double* eigenvalues
    const double* inverse_eigenvalues  # 1/μ, or 0 where μ = 0
    double min_eigenvalue  # of the positive eigenvalues
    double max_eigenvalue
    double downdate_factor
    double epsilon
    double noise_var
    bint is_identity


cdef inline void compute_spectral_sums(
    SpectralSums* out, const L2Solver* solver, Py_ssize_t fold_size
) noexcept nogil:
    # Compute the sums over the eigenbasis at each lane's trial point.
    cdef Py_ssize_t i, j, m, other
    cdef Py_ssize_t rank = solver.rank
    cdef const Lanes* z = solver.z
    cdef const Lanes* coefs = solver.clean_coefs
    cdef double eigenvalue, inverse_eigenvalue
    cdef pack point, inverse, b0, b1, scaled_z, bb1, bb2
    cdef pack shrunk_z[MAX_FOLD_SIZE]
    cdef pack bz0[MAX_FOLD_SIZE]
    cdef pack bz1[MAX_FOLD_SIZE]
    cdef pack zz0[MAX_FOLD_SIZE * MAX_FOLD_SIZE]
    cdef pack leverage[MAX_FOLD_SIZE * MAX_FOLD_SIZE]
    for j in range(LANES // PACK):
        point = as_packs(solver.point, j)[0]
        bb1 = bb2 = ZERO
        for m in range(fold_size):
            bz0[m] = bz1[m] = ZERO
        for m in range(fold_size * fold_size):
            zz0[m] = leverage[m] = ZERO
        for i in range(rank):
            eigenvalue = solver.eigenvalues[i]
            inverse_eigenvalue = solver.inverse_eigenvalues[i]
            inverse = 1 / (eigenvalue + point)
            b0 = inverse * as_packs(coefs[i].lane, j)[0]
            b1 = eigenvalue * b0
            bb1 += b1 * b0
            bb2 += b1 * b1
            for m in range(fold_size):
                shrunk_z[m] = inverse * as_packs(z[m * rank + i].lane, j)[0]
                scaled_z = inverse_eigenvalue * as_packs(z[m * rank + i].lane, j)[0]
                bz0[m] += b0 * shrunk_z[m]
                bz1[m] += b1 * shrunk_z[m]
                for other in range(m + 1):
                    zz0[m * fold_size + other] += shrunk_z[m] * shrunk_z[other]
                    leverage[m * fold_size + other] += scaled_z * shrunk_z[other]
        as_packs(out.bb1.lane, j)[0] = bb1
        as_packs(out.bb2.lane, j)[0] = bb2
        for m in range(fold_size):
            as_packs(out.bz0[m].lane, j)[0] = bz0[m]
            as_packs(out.bz1[m].lane, j)[0] = bz1[m]
        for m in range(fold_size * fold_size):
            as_packs(out.zz0[m].lane, j)[0] = zz0[m]
            as_packs(out.leverage[m].lane, j)[0] = leverage[m]


cdef inline void scale_identity_sums(L2Solver* solver, Py_ssize_t fold_size) noexcept nogil:
    # Compute the sums for Σ = I, where each is its value at p = 0 divided by (1 + p)². The zz sums are not
    # needed.
    cdef Py_ssize_t m, j
    cdef double filter_factor_sq[LANES]
    for j in range(LANES):
        filter_factor_sq[j] = 1 / ((1 + solver.point[j]) * (1 + solver.point[j]))
        solver.sums.bb1.lane[j] = solver.sums.bb2.lane[j] = (
            filter_factor_sq[j] * solver.sums_at_zero.bb1.lane[j]
        )
    for m in range(fold_size):
        for j in range(LANES):
            solver.sums.bz0[m].lane[j] = solver.sums.bz1[m].lane[j] = (
                filter_factor_sq[j] * solver.sums_at_zero.bz0[m].lane[j]
            )


cdef inline void evaluate_equation_inline(L2Solver* solver, Py_ssize_t fold_size) noexcept nogil:
    # Compute the correction c, ‖θ‖² and the right-hand side of α's equation at each lane's trial point.
    cdef Py_ssize_t m, other, j, entry
    cdef Tile* tile = solver.tile
    cdef SpectralSums* sums = &solver.sums
    cdef Lanes* correction = solver.correction
    cdef double point, term, norm_sq, scale, quadratic_loss, residual_var
    cdef double downdate_factor = solver.downdate_factor
    cdef double epsilon = solver.epsilon
    cdef double noise_var = solver.noise_var
    cdef double norm_term[LANES]  # the terms of ‖θ‖² and of s² that are linear in c
    cdef double variance_term[LANES]
    cdef double quadratic_term[LANES]  # the term that is quadratic in c
    if solver.is_identity:
        scale_identity_sums(solver, fold_size)
    else:
        compute_spectral_sums(sums, solver, fold_size)
    for m in range(fold_size):
        for j in range(LANES):
            point = solver.point[j]
            correction[m].lane[j] = point * (sums.bz1[m].lane[j] + point * sums.bz0[m].lane[j])
        for entry in range(m * fold_size, m * fold_size + m + 1):
            for j in range(LANES):
                term = downdate_factor * solver.point[j]
                tile.system[entry].lane[j] = (
                    tile.residual_projection[entry].lane[j] + term * sums.leverage[entry].lane[j]
                )
    solve_fold_systems(tile, correction, fold_size)

    for j in range(LANES):
        norm_term[j] = variance_term[j] = quadratic_term[j] = 0
    for m in range(fold_size):
        for j in range(LANES):
            term = downdate_factor * correction[m].lane[j]
            norm_term[j] += term * sums.bz1[m].lane[j]
            variance_term[j] += term * sums.bz0[m].lane[j]
        for other in range(m + 1):
            scale = downdate_factor * downdate_factor * (1 if other == m else 2)
            for j in range(LANES):
                term = scale * correction[m].lane[j] * correction[other].lane[j]
                quadratic_term[j] += term * sums.zz0[m * fold_size + other].lane[j]
    for j in range(LANES):
        point = solver.point[j]
        scale = solver.cov_scale[j] * point
        norm_sq = sums.bb2.lane[j] - 2 * norm_term[j] + quadratic_term[j]
        quadratic_loss = point * (sums.bb1.lane[j] - variance_term[j]) + norm_term[j] - quadratic_term[j]
        residual_var = noise_var + scale * max(quadratic_loss, 0.0)
        tile.precision_loss[j] = max(
            tile.precision_loss[j], MIN_RELATIVE_DIFFERENCE * sums.bb2.lane[j] - norm_sq
        )
        tile.precision_loss[j] = max(
            tile.precision_loss[j], MIN_RELATIVE_DIFFERENCE * scale * point * sums.bb1.lane[j] - residual_var
        )
        solver.norm_sq[j] = norm_sq
        solver.rhs[j] = compute_shrinkage_rhs(norm_sq, residual_var, epsilon)


cdef void evaluate_equation(L2Solver* solver) noexcept nogil:
    if solver.tile.fold_size == 1:  # the literal makes the compiler specialize the inlined loops
        evaluate_equation_inline(solver, 1)
    else:
        evaluate_equation_inline(solver, solver.tile.fold_size)


cdef inline double validate_ratio(double ratio) noexcept nogil:
    return ratio if fabs(ratio - 1) < MAX_RATIO_DEVIATION else 1


cdef inline double take_bounded_step(double point, double step) noexcept nogil:
    return min(max(point + step, point / MAX_STEP_FACTOR), MAX_STEP_FACTOR * point)


cdef inline bint solve_from_warm_start(L2Solver* solver, double start, double slope) noexcept nogil:
    # Run secant steps from the full fit's α, `start`, where its equation has the given `slope`. Both are
    # first multiplied by this fold's ratios from the previous candidate. The last step is interpolated rather
    # than evaluated, with an error of the order of the product of the last two steps. Return whether all
    # lanes converged.
    cdef Py_ssize_t j, m, _iteration, n_unconverged
    cdef double point, residual, inverse_difference, step_ratio, last_step
    cdef double step, error, slope_ratio, norm_sq, correction
    cdef double inverse_slope = 1 / slope
    cdef double inverse_start = 1 / start
    cdef double step_ratios[LANES]
    cdef double last_point[LANES]
    cdef double last_residual[LANES]
    cdef double last_norm_sq[LANES]
    for j in range(LANES):
        solver.point[j] = start * validate_ratio(solver.point_ratio[j])
    evaluate_equation(solver)
    for j in range(LANES):
        point = solver.point[j]
        last_point[j] = point
        last_norm_sq[j] = solver.norm_sq[j]
        last_residual[j] = solver.cov_scale[j] * point - solver.rhs[j]
        solver.point[j] = take_bounded_step(
            point, -last_residual[j] * inverse_slope * validate_ratio(solver.slope_ratio[j])
        )
    for m in range(solver.tile.fold_size):
        solver.last_correction[m] = solver.correction[m]
    for _iteration in range(MAX_WARM_START_ITERATIONS):
        evaluate_equation(solver)
        n_unconverged = 0
        for j in range(LANES):
            point = solver.point[j]
            norm_sq = solver.norm_sq[j]
            residual = solver.cov_scale[j] * point - solver.rhs[j]
            inverse_difference = 1 / (residual - last_residual[j])
            step_ratio = 0 if fabs(residual) <= RESIDUAL_RTOL * point else -residual * inverse_difference
            last_step = point - last_point[j]
            step = step_ratio * last_step
            error = fabs(step) * (fabs(last_step) + fabs(step))
            n_unconverged += not error <= SECANT_RTOL * point * point
            solver.point_ratio[j] = (point + step) * inverse_start
            slope_ratio = last_step * inverse_difference * slope
            solver.slope_ratio[j] = (
                slope_ratio if fabs(last_step) > MIN_SLOPE_STEP * point else solver.slope_ratio[j]
            )
            solver.shrinkage[j] = solver.cov_scale[j] * (point + step)
            solver.norm_sq[j] = norm_sq + step_ratio * (norm_sq - last_norm_sq[j])
            step_ratios[j] = step_ratio
            last_point[j] = point
            last_residual[j] = residual
            last_norm_sq[j] = norm_sq
            solver.point[j] = take_bounded_step(point, step)
        for m in range(solver.tile.fold_size):
            for j in range(LANES):
                correction = solver.correction[m].lane[j]
                solver.correction[m].lane[j] += (
                    step_ratios[j] * (correction - solver.last_correction[m].lane[j])
                )
                solver.last_correction[m].lane[j] = correction
        if not n_unconverged:
            return True
    return False


cdef inline bint check_infinite_shrinkage(L2Solver* solver) noexcept nogil:
    # Set α = ∞, and return whether that is correct: whether ε is at least ε_max in every fold.
    cdef Py_ssize_t j
    cdef Py_ssize_t n_finite = 0
    for j in range(LANES):
        solver.point[j] = infinite_shrinkage_ratio() * solver.max_eigenvalue
    evaluate_equation(solver)
    for j in range(LANES):
        n_finite += not solver.cov_scale[j] * solver.point[j] <= solver.rhs[j]
        solver.shrinkage[j] = INFINITY
        solver.norm_sq[j] = 0
    return not n_finite


cdef void solve_safeguarded(L2Solver* solver, double start) noexcept nogil:
    # Find α in each lane by the bracketed search of root_search.pxd, from `start`.
    cdef Py_ssize_t j
    cdef Py_ssize_t n_unconverged = LANES
    cdef double rhs
    cdef RootSearch searches[LANES]
    for j in range(LANES):
        start_search(&searches[j], start, solver.min_eigenvalue, solver.max_eigenvalue, solver.noise_var)
        solver.point[j] = searches[j].point
    while n_unconverged:
        evaluate_equation(solver)
        n_unconverged = 0
        for j in range(LANES):
            if not searches[j].done:
                rhs = INFINITY if solver.norm_sq[j] <= 0 else solver.rhs[j] / solver.cov_scale[j]
                advance_search(&searches[j], rhs)
            if not searches[j].done:
                solver.point[j] = searches[j].point
                n_unconverged += 1
    for j in range(LANES):
        solver.shrinkage[j] = solver.cov_scale[j] * searches[j].point
        if solver.shrinkage[j] == INFINITY:
            solver.norm_sq[j] = 0
        elif isnan(solver.shrinkage[j]):
            solver.norm_sq[j] = NAN


cdef inline void solve_exactly(L2Solver* solver, double start, double slope) noexcept nogil:
    if start == INFINITY:
        if check_infinite_shrinkage(solver):
            return
    elif start > 0 and solve_from_warm_start(solver, start, slope):
        return
    solve_safeguarded(solver, start)


cdef inline void solve_linearized(L2Solver* solver, double start, const Lanes* gradient) noexcept nogil:
    # Approximate the fold's α to first order, as in the paper: α⁻ = α + g·(b⁻ − b) = α − e g·A⁻¹x, clipped at
    # 0. Here g = ∂α/∂b, A is the ridge system's matrix, and `gradient` holds g·A⁻¹x.
    cdef Py_ssize_t j
    cdef double min_point = solver.min_eigenvalue / infinite_shrinkage_ratio()
    cdef double max_point = solver.max_eigenvalue * infinite_shrinkage_ratio()
    for j in range(LANES):
        solver.shrinkage[j] = max(0.0, start - solver.tile.residual[0].lane[j] * gradient.lane[j])
        solver.point[j] = min(max(solver.shrinkage[j], min_point), max_point)
    evaluate_equation(solver)
    if start == INFINITY:
        for j in range(LANES):
            solver.norm_sq[j] = 0


cdef inline void downdate_coefs(
    L2Solver* solver, const double* coefs, const double* scales, const Lanes* influence, double* norm_sq,
    Py_ssize_t fold_size,
) noexcept nogil:
    # Store b⁻ = b − scales ∘ Σ e·influence in `solver.clean_coefs`, and ‖b⁻‖² in `norm_sq`. `coefs` is the
    # full fit's b, and e the held-out residuals.
    cdef Py_ssize_t strip, i, j, k, m
    cdef Py_ssize_t rank = solver.rank
    cdef Lanes* out = solver.clean_coefs
    cdef const Lanes* residual = solver.tile.residual
    cdef pack change, coef
    cdef double full_coef, scale
    cdef pack first_residual[PACKS_PER_STRIP]  # a local copy, which the stores cannot alias
    cdef pack sum_squares[PACKS_PER_STRIP]
    for strip in range(LANES // (PACKS_PER_STRIP * PACK)):
        j = strip * PACKS_PER_STRIP
        for k in range(PACKS_PER_STRIP):
            sum_squares[k] = ZERO
            first_residual[k] = as_packs(residual[0].lane, j)[k]
        for i in range(rank):
            full_coef = coefs[i]
            scale = scales[i]
            for k in range(PACKS_PER_STRIP):
                change = first_residual[k] * as_packs(influence[i].lane, j)[k]
                for m in range(1, fold_size):
                    change += as_packs(residual[m].lane, j)[k] * as_packs(influence[m * rank + i].lane, j)[k]
                coef = full_coef - scale * change
                as_packs(out[i].lane, j)[k] = coef
                sum_squares[k] += coef * coef
        for k in range(PACKS_PER_STRIP):
            as_packs(norm_sq, j)[k] = sum_squares[k]


cdef inline void compute_identity_sums(L2Solver* solver, const Lanes* clean_norm_sq) noexcept nogil:
    # Compute ‖b⁻‖² and z·b⁻, the only sums that Σ = I requires.
    cdef Py_ssize_t m
    cdef Py_ssize_t rank = solver.rank
    cdef const double* ones = solver.eigenvalues
    cdef Lanes unused
    solver.sums_at_zero.bb1 = clean_norm_sq[0]
    for m in range(solver.tile.fold_size):
        compute_weighted_sums(
            &unused, &solver.sums_at_zero.bz0[m], solver.clean_coefs, solver.z + m * rank, ones, ones, rank, 1
        )


def evaluate_l2_folds(batch, candidates, const double[:, ::1] residuals, double[:, :, ::1] row_results):
    """Return each candidate's adversarial loss sums, and the refit mask (n_folds,).

    ``batch`` is an ``L2Batch`` and ``candidates`` an ``L2Candidates``. ``residuals`` (n_candidates, n_rows)
    holds stage 1's held-out residuals. Unless it is None, ``row_results`` (3, n_candidates, n_rows) receives
    the robust residuals, ‖θ⁻‖ and α⁻.
    """
    if len(batch.residual_projection) > MAX_FOLD_SIZE:
        return large_folds.evaluate_l2_folds(batch, candidates, residuals, row_results)
    cdef const double[:, ::1] coords = batch.coords
    cdef const double[:, ::1] gradients = batch.shrinkage_gradients
    cdef const double[:, ::1] sqrt_weight = batch.sqrt_weight
    cdef const double[:, ::1] min_pivot = batch.min_pivot
    cdef const double[:, :, ::1] residual_projection = batch.residual_projection
    cdef const double[:, :, ::1] influences = batch.influences
    cdef const Py_ssize_t[::1] influence_indices = candidates.influence_indices
    cdef const double[:, ::1] coefs = candidates.coefs
    cdef const double[:, ::1] scales = candidates.influence_scales
    cdef const double[::1] eigenvalues = candidates.eigenvalues
    cdef const double[::1] inverse_eigenvalues = candidates.inverse_eigenvalues
    cdef const double[::1] epsilons = candidates.epsilons
    cdef const double[::1] noise_vars = candidates.noise_vars
    cdef const double[::1] covariance_scales = batch.covariance_scales
    cdef const double[::1] full_shrinkages = candidates.shrinkages
    cdef const double[::1] slopes = candidates.equation_slopes
    cdef const double[::1] min_norms_sq = candidates.min_norms_sq
    cdef Py_ssize_t tile_index, candidate, m, j
    cdef bint has_label
    cdef double norm
    cdef Py_ssize_t fold_size = residual_projection.shape[0]
    cdef Py_ssize_t n_folds = residual_projection.shape[2]
    cdef Py_ssize_t rank = coefs.shape[1]
    cdef TileWorkspace workspace = TileWorkspace(fold_size, n_folds, coefs.shape[0])
    cdef double downdate_factor = candidates.downdate_factor
    cdef bint is_identity = candidates.is_identity
    cdef double min_eigenvalue, max_eigenvalue
    min_eigenvalue, max_eigenvalue = candidates.eigenvalue_range
    cdef L2Solver* solver
    cdef Tile* tile
    cdef Lanes* max_shift
    cdef Lanes* clean_norm_sq
    cdef Lanes* gradient
    cdef Lanes* z
    cdef Lanes* influence

    with nogil:
        workspace.allocate((2 * fold_size + 1) * rank + N_SCRATCH_ARRAYS, sizeof(L2Solver))
        tile = workspace.tile
        max_shift = workspace.scratch
        clean_norm_sq = workspace.scratch + 1
        gradient = workspace.scratch + 2
        z = workspace.scratch + N_SCRATCH_ARRAYS + rank
        influence = z if influences is None else z + fold_size * rank
        solver = <L2Solver*>workspace.solver_state
        solver.tile = tile
        solver.clean_coefs = workspace.scratch + N_SCRATCH_ARRAYS
        solver.z = z
        solver.rank = rank
        solver.eigenvalues = &eigenvalues[0]
        solver.inverse_eigenvalues = &inverse_eigenvalues[0]
        solver.min_eigenvalue = min_eigenvalue
        solver.max_eigenvalue = max_eigenvalue
        solver.downdate_factor = downdate_factor
        solver.is_identity = is_identity
        for m in range(fold_size * fold_size):
            for j in range(LANES):
                solver.sums.zz0[m].lane[j] = solver.sums.leverage[m].lane[j] = 0
        for tile_index in range((n_folds + LANES - 1) // LANES):
            start_tile(
                tile, tile_index * LANES, &sqrt_weight[0, 0], &residual_projection[0, 0, 0], &min_pivot[0, 0]
            )
            load_coords(tile, z, &coords[0, 0], rank)
            load_lanes(tile, <Lanes*>solver.cov_scale, &covariance_scales[0])
            for j in range(LANES):
                solver.point_ratio[j] = solver.slope_ratio[j] = 1
            for candidate in range(coefs.shape[0]):
                load_test_rows(tile, tile.residual, &residuals[candidate, 0])
                if (
                    influences is not None
                    and (candidate == 0 or influence_indices[candidate] != influence_indices[candidate - 1])
                ):
                    load_coords(tile, influence, &influences[influence_indices[candidate], 0, 0], rank)
                if fold_size == 1:
                    downdate_coefs(
                        solver, &coefs[candidate, 0], &scales[candidate, 0], influence, clean_norm_sq.lane, 1
                    )
                else:
                    downdate_coefs(
                        solver,
                        &coefs[candidate, 0],
                        &scales[candidate, 0],
                        influence,
                        clean_norm_sq.lane,
                        fold_size,
                    )
                if solver.is_identity:
                    compute_identity_sums(solver, clean_norm_sq)
                solver.epsilon = epsilons[candidate]
                solver.noise_var = noise_vars[candidate]
                if gradients is None:
                    solve_exactly(solver, full_shrinkages[candidate], slopes[candidate])
                else:
                    load_lanes(tile, gradient, &gradients[candidate, 0])
                    solve_linearized(solver, full_shrinkages[candidate], gradient)

                for m in range(fold_size):
                    for j in range(LANES):
                        has_label = tile.sqrt_weight[m].lane[j] > 0
                        tile.residual[m].lane[j] += solver.correction[m].lane[j] if has_label else 0
                for j in range(LANES):
                    tile.precision_loss[j] = max(
                        tile.precision_loss[j], min_norms_sq[candidate] - clean_norm_sq.lane[j]
                    )
                    norm = sqrt(max(0.0, solver.norm_sq[j])) + 0 * solver.norm_sq[j]  # propagates NaN
                    max_shift.lane[j] = solver.epsilon * norm
                add_losses(&workspace.totals[candidate], tile, max_shift.lane, fold_size)
                if row_results is not None:
                    store_test_rows(tile, tile.residual, &row_results[0, candidate, 0])
                    for m in range(fold_size):
                        for j in range(tile.n_valid):
                            row_results[1, candidate, m * n_folds + tile.first_fold + j] = (
                                max_shift.lane[j] / solver.epsilon
                            )
                            row_results[2, candidate, m * n_folds + tile.first_fold + j] = solver.shrinkage[j]
            workspace.finish_tile()
        workspace.finalize()
    return workspace.to_arrays()
