# Both stages of single-row folds, from the node sums of interpolation.py.
#
# These functions compute the same results as those of matrix_products.py, which defines the symbols. Node
# sums leave so few terms that a tile's remaining products are cheaper in cache than as matrix products, and
# the root search can stop as soon as a tile has converged.

from fastadv._backend.cython.root_search cimport mean_abs_normal

cdef extern from *:
    """
    #if defined(__GNUC__)
    #define prefetch(address) __builtin_prefetch(address)
    #else
    #define prefetch(address) ((void)0)
    #endif
    """
    void prefetch(const void* address) noexcept nogil

cdef enum:
    MAX_SERIES_TERMS = 32
    N_SERIES = 3  # B, R and H


cdef struct SeriesSolver:
    Lanes coefs[N_SERIES * MAX_SERIES_TERMS]  # the three polynomials' coefficients, interleaved by power
    Lanes values[N_SERIES]
    Lanes derivatives[N_SERIES]
    # Per fold.
    Lanes cov_scale
    Lanes point  # u
    Lanes step
    Lanes slope
    Lanes equation  # f
    Lanes last_equation
    Lanes pivot
    Lanes correction
    Lanes base_norm_sq  # this and `base_loss` omit the downdate of the covariance
    Lanes norm_sq
    Lanes base_loss
    Lanes residual_var
    Lanes power  # (half_range·|u|)^(n_terms − 1)
    Lanes norm
    Lanes shrinkage
    # Per candidate.
    double bias_center
    double filter_center
    double expansion_point
    double epsilon
    double noise_var
    double downdate_factor
    Py_ssize_t n_terms


cdef inline void evaluate_series(SeriesSolver* solver, const Tile* tile) noexcept nogil:
    # Evaluate the polynomials by Horner's rule, and then α's equation, at each lane's point.
    cdef Py_ssize_t j, m, series
    cdef Py_ssize_t last = solver.n_terms - 1
    cdef pack point
    cdef pack values[N_SERIES]
    cdef pack derivatives[N_SERIES]
    cdef double bias_center = solver.bias_center
    cdef double filter_center = solver.filter_center
    cdef double expansion_point = solver.expansion_point
    cdef double inverse_point = 1 / expansion_point
    cdef double epsilon = solver.epsilon
    cdef double noise_var = solver.noise_var
    cdef double downdate_factor = solver.downdate_factor
    cdef double g, h, scale, downdate, cross_filter, cross_bias, quadratic, loss, norm_sq, variance, product
    for j in range(LANES // PACK):
        point = as_packs(solver.point.lane, j)[0]
        for series in range(N_SERIES):
            values[series] = as_packs(solver.coefs[N_SERIES * last + series].lane, j)[0]
            derivatives[series] = ZERO
        for m in range(last - 1, -1, -1):
            for series in range(N_SERIES):
                derivatives[series] = derivatives[series] * point + values[series]
                values[series] = (
                    values[series] * point + as_packs(solver.coefs[N_SERIES * m + series].lane, j)[0]
                )
        for series in range(N_SERIES):
            as_packs(solver.values[series].lane, j)[0] = values[series]
            as_packs(solver.derivatives[series].lane, j)[0] = derivatives[series]
    for j in range(LANES):
        g = 1 - bias_center * solver.point.lane[j]
        h = 1 + filter_center * solver.point.lane[j]
        scale = solver.cov_scale.lane[j] * h
        solver.pivot.lane[j] = (
            tile.residual_projection[0].lane[j] + downdate_factor * h * solver.values[2].lane[j]
        )
        solver.correction.lane[j] = h * solver.values[1].lane[j] / solver.pivot.lane[j]
        downdate = downdate_factor * solver.correction.lane[j]
        solver.base_norm_sq.lane[j] = (
            filter_center * solver.values[0].lane[j] + h * solver.derivatives[0].lane[j]
        )
        solver.base_loss.lane[j] = (
            h * expansion_point * (bias_center * solver.values[0].lane[j] - g * solver.derivatives[0].lane[j])
        )
        cross_filter = filter_center * solver.values[1].lane[j] + h * solver.derivatives[1].lane[j]
        cross_bias = bias_center * solver.values[1].lane[j] - g * solver.derivatives[1].lane[j]
        quadratic = downdate * (filter_center * solver.values[2].lane[j] + h * solver.derivatives[2].lane[j])
        norm_sq = solver.base_norm_sq.lane[j] - downdate * (2 * cross_filter - quadratic) * inverse_point
        loss = solver.base_loss.lane[j] + downdate * (g * (cross_filter - quadratic) - h * cross_bias)
        variance = noise_var + scale * loss
        product = sqrt(norm_sq * variance)
        solver.norm_sq.lane[j] = norm_sq
        solver.residual_var.lane[j] = variance
        solver.equation.lane[j] = scale - (
            epsilon * inverse_point * (mean_abs_normal() * variance + epsilon * g * product)
            / (product + mean_abs_normal() * epsilon * g * norm_sq)
        )


cdef inline void search_series_root(
    SeriesSolver* solver, const Tile* tile, double slope, double step_rtol, double min_secant_step,
    Py_ssize_t max_steps,
) noexcept nogil:
    # Take secant steps from u = 0. On return `solver` holds the last evaluation, and the step not taken.
    cdef Py_ssize_t j, iteration, n_unconverged
    cdef double max_point = 1 / solver.bias_center
    cdef double filter_center = solver.filter_center
    cdef double secant, point
    for j in range(LANES):
        solver.point.lane[j] = solver.step.lane[j] = solver.last_equation.lane[j] = 0
        solver.slope.lane[j] = slope
    for iteration in range(max_steps + 1):
        for j in range(LANES):
            solver.point.lane[j] += solver.step.lane[j]
        evaluate_series(solver, tile)
        n_unconverged = 0
        for j in range(LANES):
            point = solver.point.lane[j]
            secant = (solver.equation.lane[j] - solver.last_equation.lane[j]) / solver.step.lane[j]
            solver.slope.lane[j] = (
                secant if fabs(solver.step.lane[j]) > min_secant_step else solver.slope.lane[j]
            )
            solver.last_equation.lane[j] = solver.equation.lane[j]
            solver.step.lane[j] = min(-solver.equation.lane[j] / solver.slope.lane[j], max_point - point)
            n_unconverged += fabs(solver.step.lane[j]) > step_rtol * (1 + filter_center * point)
        if not n_unconverged:
            return


cdef inline void load_node_sums(const Tile* tile, Lanes* lanes, const double* fold_values) noexcept nogil:
    # Do `load_lanes`, and prefetch the next tile. The processor does not follow a stream for every node.
    cdef Py_ssize_t line
    load_lanes(tile, lanes, fold_values)
    for line in range(<Py_ssize_t>sizeof(Lanes) // CACHE_LINE_BYTES):
        prefetch(<const char*>(fold_values + tile.first_fold + LANES) + line * CACHE_LINE_BYTES)


cdef inline void combine_nodes(
    Lanes* out, const Lanes* node_values, const double* weights, Py_ssize_t n_nodes, double constant
) noexcept nogil:
    # Set `out` to constant + Σₖ weightsₖ·node_valuesₖ.
    cdef Py_ssize_t strip, node, k
    cdef Py_ssize_t n_packs = min(LANES // PACK, 2 * PACKS_PER_STRIP)
    cdef pack totals[2 * PACKS_PER_STRIP]
    for strip in range(LANES // (n_packs * PACK)):
        for k in range(n_packs):
            totals[k] = ZERO + constant
        for node in range(n_nodes):
            for k in range(n_packs):
                totals[k] += weights[node] * as_packs(node_values[node].lane, strip * n_packs)[k]
        for k in range(n_packs):
            as_packs(out.lane, strip * n_packs)[k] = totals[k]


def evaluate_ridge_nodes(
    batch, candidates, node_sums, const Py_ssize_t[::1] node_indices, double[:, ::1] out
):
    """Do ``evaluate_ridge_folds`` on ``node_sums``, for single-row folds.

    ``node_indices`` holds each candidate's index among the targets of ``node_sums``.
    """
    cdef const double[:, :, ::1] cross_sums = node_sums.cross
    cdef const double[:, ::1] square_sums = node_sums.squares
    cdef const double[:, ::1] bias_factors = candidates.node_bias_factors
    cdef const Py_ssize_t[::1] target_indices = candidates.target_indices
    cdef const double[:, ::1] ols_residuals = batch.ols_residuals
    cdef const double[:, ::1] sqrt_weight = batch.sqrt_weight
    cdef const double[:, ::1] min_pivot = batch.min_pivot
    cdef const double[:, :, ::1] residual_projection = batch.residual_projection
    cdef Py_ssize_t n_candidates = bias_factors.shape[0]
    cdef Py_ssize_t n_nodes = bias_factors.shape[1]
    cdef Py_ssize_t n_folds = sqrt_weight.shape[1]
    cdef Py_ssize_t tile_index, candidate, node, j
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t stop = 0
    cdef TileWorkspace workspace = TileWorkspace(1, n_folds, n_candidates)
    cdef double[LANES] zero_shift
    cdef Tile* tile
    cdef Lanes* ols_residual
    cdef Lanes* squares
    cdef Lanes* cross
    with nogil:
        workspace.allocate(2 * n_nodes + 1, 0)
        tile = workspace.tile
        ols_residual = workspace.scratch
        squares = ols_residual + 1
        cross = squares + n_nodes
        for j in range(LANES):
            zero_shift[j] = 0
        while stop < n_candidates:  # for each run of candidates with one target
            start = stop
            while stop < n_candidates and target_indices[stop] == target_indices[start]:
                stop += 1
            for tile_index in range((n_folds + LANES - 1) // LANES):
                start_tile(
                    tile, tile_index * LANES, &sqrt_weight[0, 0], &residual_projection[0, 0, 0],
                    &min_pivot[0, 0],
                )
                load_lanes(tile, ols_residual, &ols_residuals[target_indices[start], 0])
                for node in range(n_nodes):
                    load_lanes(tile, &squares[node], &square_sums[node, 0])
                    load_node_sums(tile, &cross[node], &cross_sums[node_indices[start], node, 0])
                for candidate in range(start, stop):
                    combine_nodes(tile.residual, cross, &bias_factors[candidate, 0], n_nodes, 0)
                    combine_nodes(tile.system, squares, &bias_factors[candidate, 0], n_nodes, 0)
                    for j in range(LANES):
                        tile.residual[0].lane[j] += ols_residual.lane[j]
                        tile.system[0].lane[j] += tile.residual_projection[0].lane[j]
                    solve_fold_systems(tile, tile.residual, 1)
                    add_losses(&workspace.totals[candidate], tile, zero_shift, 1)
                    if out is not None:
                        store_test_rows(tile, tile.residual, &out[candidate, 0])
                workspace.finish_tile()
        workspace.finalize()
    return workspace.to_arrays()


def solve_series_roots(
    batch, series, node_sums, const Py_ssize_t[::1] node_indices, const double[:, ::1] residuals,
    double[:, :, ::1] out,
):
    """Fill ``out`` (3, n_candidates, n_rows) with the robust residuals, ‖θ⁻‖ and α⁻ of single-row folds.

    ``batch`` is an ``L2Batch``, ``node_sums`` its ``NodeSums``, and ``series`` an ``L2Series`` at the nodes.
    ``node_indices`` is as above, and ``residuals`` holds the held-out ridge residuals. The norm of a fold
    that the series does not accept is NaN.
    """
    cdef const double[:, :, ::1] cross_sums = node_sums.cross
    cdef const double[:, ::1] square_sums = node_sums.squares
    cdef const double[:, :, ::1] norm_table = series.tables.norm_linear
    cdef const double[:, :, ::1] fit_table = series.tables.fit_constant
    cdef const double[:, :, ::1] leverage_table = series.tables.leverage
    cdef const double[:, :] norm_constant = series.norm_constant
    cdef const double[:, :] bias_centers = series.bias_centers
    cdef const double[:, :] filter_centers = series.filter_centers
    cdef const double[:, :] half_ranges = series.half_ranges
    cdef const double[:, :] expansion_points = series.expansion_points
    cdef const double[:, :] epsilons = series.epsilons
    cdef const double[:, :] noise_vars = series.noise_vars
    cdef const double[:, :] slopes = series.slopes
    cdef const double[:, ::1] min_pivot = batch.min_pivot
    cdef const double[:, :, ::1] residual_projection = batch.residual_projection
    cdef const double[::1] covariance_scales = batch.covariance_scales
    cdef double downdate_factor = series.downdate_factor
    cdef double series_rtol = series.SERIES_RTOL
    cdef double step_rtol = series.STEP_RTOL
    cdef double min_secant_step = series.MIN_SECANT_STEP
    cdef double min_fraction = series.MIN_REMAINING_FRACTION
    cdef double infinite_tolerance = series.INFINITE_TOLERANCE
    cdef Py_ssize_t max_steps = series.MAX_STEPS
    cdef Py_ssize_t n_terms = norm_table.shape[1]
    cdef Py_ssize_t n_nodes = norm_table.shape[2]
    cdef Py_ssize_t n_folds = residuals.shape[1]
    cdef Py_ssize_t candidate, tile_index, node, m, j
    cdef double e, cross, g, h, scale, constant, value_error, derivative_error, total, margin, point
    cdef double bias_center, filter_center, half_range, expansion_point, max_point
    cdef TileWorkspace workspace = TileWorkspace(1, n_folds, 0)
    cdef SeriesSolver* solver
    cdef Tile* tile
    cdef Lanes* coefs
    cdef Lanes* squares  # the node sums of z², zb⁻ and b⁻² − b², up to factors that the tables hold
    cdef Lanes* fits
    cdef Lanes* norm_changes
    if not 1 < n_terms <= MAX_SERIES_TERMS:
        raise ValueError(f"n_terms must be between 2 and {MAX_SERIES_TERMS}, got {n_terms}.")

    with nogil:
        workspace.allocate(N_SERIES * n_nodes, sizeof(SeriesSolver))
        tile = workspace.tile
        squares = workspace.scratch
        fits = squares + n_nodes
        norm_changes = fits + n_nodes
        solver = <SeriesSolver*>workspace.solver_state
        solver.n_terms = n_terms
        solver.downdate_factor = downdate_factor
        for candidate in range(residuals.shape[0]):
            solver.bias_center = bias_center = bias_centers[candidate, 0]
            solver.filter_center = filter_center = filter_centers[candidate, 0]
            solver.expansion_point = expansion_point = expansion_points[candidate, 0]
            solver.epsilon = epsilons[candidate, 0]
            solver.noise_var = noise_vars[candidate, 0]
            half_range = half_ranges[candidate, 0]
            max_point = 1 / bias_center
            for tile_index in range((n_folds + LANES - 1) // LANES):
                tile.first_fold = tile_index * LANES
                tile.n_valid = min(<Py_ssize_t>LANES, n_folds - tile.first_fold)
                load_lanes(tile, tile.residual_projection, &residual_projection[0, 0, 0])
                load_lanes(tile, tile.min_pivot, &min_pivot[0, 0])
                load_lanes(tile, tile.residual, &residuals[candidate, 0])
                load_lanes(tile, &solver.cov_scale, &covariance_scales[0])
                for node in range(n_nodes):
                    load_lanes(tile, &squares[node], &square_sums[node, 0])
                    load_node_sums(tile, &fits[node], &cross_sums[node_indices[candidate], node, 0])
                    for j in range(LANES):
                        e = tile.residual[0].lane[j]
                        cross = fits[node].lane[j]
                        fits[node].lane[j] = cross - e * squares[node].lane[j]
                        norm_changes[node].lane[j] = -e * (cross + fits[node].lane[j])
                for m in range(n_terms):
                    coefs = &solver.coefs[N_SERIES * m]
                    constant = norm_constant[candidate, m]
                    combine_nodes(&coefs[0], norm_changes, &norm_table[candidate, m, 0], n_nodes, constant)
                    combine_nodes(&coefs[1], fits, &fit_table[candidate, m, 0], n_nodes, 0)
                    combine_nodes(&coefs[2], squares, &leverage_table[candidate, m, 0], n_nodes, 0)
                search_series_root(solver, tile, slopes[candidate, 0], step_rtol, min_secant_step, max_steps)

                for j in range(LANES):
                    solver.power.lane[j] = 1
                for m in range(n_terms - 1):
                    for j in range(LANES):
                        solver.power.lane[j] *= half_range * fabs(solver.point.lane[j])
                constant = norm_constant[candidate, 0]
                for j in range(LANES):
                    point = solver.point.lane[j]
                    g = bias_center * (max_point - point)
                    g = g if g > infinite_tolerance else 0
                    h = 1 + filter_center * point
                    scale = solver.cov_scale.lane[j] * h
                    total = solver.values[0].lane[j]
                    value_error = solver.power.lane[j] * half_range * fabs(point) + DBL_EPSILON
                    derivative_error = n_terms * solver.power.lane[j] * half_range
                    # The fold is accepted if `margin`, the least of the differences, is not negative.
                    margin = step_rtol * h - fabs(solver.step.lane[j])
                    margin = min(margin, solver.slope.lane[j])
                    margin = min(margin, series_rtol - value_error)
                    margin = min(margin, total - min_fraction * constant)
                    margin = min(margin, solver.norm_sq.lane[j] - min_fraction * solver.base_norm_sq.lane[j])
                    margin = min(
                        margin, solver.residual_var.lane[j] - min_fraction * scale * solver.base_loss.lane[j]
                    )
                    margin = min(
                        margin,
                        series_rtol * solver.norm_sq.lane[j]
                        - total * (filter_center * value_error + h * derivative_error),
                    )
                    margin = min(
                        margin,
                        series_rtol * solver.residual_var.lane[j]
                        - scale * h * expansion_point * total * (
                            bias_center * value_error + g * derivative_error
                        ),
                    )
                    margin = min(margin, solver.pivot.lane[j] - tile.min_pivot[0].lane[j])
                    # The last term propagates NaN.
                    solver.norm.lane[j] = (
                        g * sqrt(solver.norm_sq.lane[j]) + (0.0 if margin >= 0 else NAN)
                        + 0 * solver.equation.lane[j]
                    )
                    solver.shrinkage.lane[j] = scale * expansion_point / g
                    solver.correction.lane[j] += tile.residual[0].lane[j]
                store_test_rows(tile, &solver.correction, &out[0, candidate, 0])
                store_test_rows(tile, &solver.norm, &out[1, candidate, 0])
                store_test_rows(tile, &solver.shrinkage, &out[2, candidate, 0])
        workspace.finalize()
