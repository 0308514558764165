# Stage 1 (ridge regression) of each fold: the held-out residuals e = (I − H)⁻¹(y − Xb) of its test rows.
#
# H is the test rows' block of the hat matrix, and b the full fit's coefficients. Both factors vanish where
# the fit interpolates, so each is split into its least-squares part and a multiple of the ridge penalty a.
# Let s be the eigenvalues of the scatter matrix, and z the test rows and c = Xᵀy in its eigenbasis. With the
# least-squares residuals r⁰ and the weights wᵢ = a/(sᵢ(sᵢ + a)),
#
#     I − H = residual_projection + Σᵢ wᵢzᵢzᵢᵀ,    y − Xb = r⁰ + Σᵢ wᵢcᵢzᵢ.
#
# `leverage_weights` holds w and `residual_weights` holds w∘c. tile.pxi describes the array layout.


def compute_fold_grams(const double[:, ::1] coords, const double[::1] factors, Py_ssize_t fold_size):
    """Return Σᵢ factorsᵢ zᵢzᵢᵀ for each fold, of shape (fold_size, fold_size, n_folds).

    zᵢ holds the fold's entries in row i of ``coords``, which has at least ``len(factors)`` rows.
    """
    if fold_size > MAX_FOLD_SIZE:
        return large_folds.compute_fold_grams(np.asarray(coords), np.asarray(factors), fold_size)
    cdef Py_ssize_t i, m, other, j
    cdef Py_ssize_t n_folds = coords.shape[1] // fold_size
    sums = np.empty((fold_size, fold_size, n_folds))
    cdef double[:, :, ::1] sums_view = sums
    cdef const double* left_row
    cdef const double* right_row
    cdef double* total
    cdef double factor
    if not n_folds:
        return sums
    with nogil:
        for m in range(fold_size):
            for other in range(m + 1):
                total = &sums_view[m, other, 0]
                memset(total, 0, n_folds * sizeof(double))
                for i in range(factors.shape[0]):
                    factor = factors[i]
                    left_row = &coords[i, m * n_folds]
                    right_row = &coords[i, other * n_folds]
                    for j in range(n_folds):
                        total[j] += factor * left_row[j] * right_row[j]
                for j in range(n_folds):
                    sums_view[other, m, j] = total[j]
    return sums


cdef enum:
    # Candidates that share each load of the rows. With half a strip, their accumulators fill AVX2's
    # registers.
    CANDIDATES_PER_BLOCK = 3


cdef inline void compute_weighted_sums(
    Lanes* fit, Lanes* leverage, const Lanes* z, const Lanes* other, const double* leverage_weights,
    const double* residual_weights, Py_ssize_t rank, Py_ssize_t n_candidates,
) noexcept nogil:
    # Set `fit` to Σ residual_weights·z and `leverage` to Σ leverage_weights·z·other, for `n_candidates` rows
    # of the weight tables. `n_candidates` is 1 or CANDIDATES_PER_BLOCK.
    cdef Py_ssize_t strip, i, j, k, candidate
    cdef Py_ssize_t n_packs = PACKS_PER_STRIP if n_candidates == 1 else PACKS_PER_STRIP // 2
    cdef pack coord, product
    cdef pack fits[CANDIDATES_PER_BLOCK * PACKS_PER_STRIP]
    cdef pack leverages[CANDIDATES_PER_BLOCK * PACKS_PER_STRIP]
    for strip in range(LANES // (n_packs * PACK)):
        j = strip * n_packs
        for k in range(n_candidates * n_packs):
            fits[k] = ZERO
            leverages[k] = ZERO
        for i in range(rank):
            for k in range(n_packs):
                coord = as_packs(z[i].lane, j)[k]
                product = coord * as_packs(other[i].lane, j)[k]
                for candidate in range(n_candidates):
                    fits[candidate * n_packs + k] += residual_weights[candidate * rank + i] * coord
                    leverages[candidate * n_packs + k] += leverage_weights[candidate * rank + i] * product
        for candidate in range(n_candidates):
            for k in range(n_packs):
                as_packs(fit[candidate].lane, j)[k] = fits[candidate * n_packs + k]
                as_packs(leverage[candidate].lane, j)[k] = leverages[candidate * n_packs + k]


cdef struct RidgeTables:
    # Pointers to the arrays of a RidgeCandidates, and to the least-squares residuals (n_targets, n_rows).
    const double* leverage_weights
    const double* residual_weights
    const Py_ssize_t* target_indices
    const double* ols_residuals
    Py_ssize_t rank
    LaneTotals* totals
    double* out


cdef inline void evaluate_candidates(
    Tile* tile,
    const RidgeTables* ridge,
    const Lanes* z,
    Py_ssize_t start,
    Py_ssize_t n_candidates,
    Py_ssize_t fold_size,
) noexcept nogil:
    # Accumulate the tile's losses for `n_candidates` candidates from index `start`. More than one candidate
    # requires `fold_size` = 1.
    cdef Py_ssize_t candidate, m, other, j
    cdef Py_ssize_t rank = ridge.rank
    cdef Py_ssize_t n_rows = fold_size * tile.n_folds
    cdef const double* ols_residuals
    cdef Lanes fits[MAX_FOLD_SIZE]
    cdef Lanes leverages[MAX_FOLD_SIZE * MAX_FOLD_SIZE]
    cdef double zero_shift[LANES]
    for j in range(LANES):
        zero_shift[j] = 0
    for m in range(fold_size):
        for other in range(m + 1):
            compute_weighted_sums(
                &fits[m], &leverages[m * fold_size + other], z + m * rank, z + other * rank,
                ridge.leverage_weights + start * rank,
                ridge.residual_weights + start * rank,
                rank,
                n_candidates,
            )
    for candidate in range(n_candidates):
        ols_residuals = ridge.ols_residuals + ridge.target_indices[start + candidate] * n_rows
        for m in range(fold_size):
            load_lanes(tile, &tile.residual[m], ols_residuals + m * tile.n_folds)
            for j in range(LANES):
                tile.residual[m].lane[j] += fits[candidate + m].lane[j]
            for other in range(m * fold_size, m * fold_size + m + 1):
                for j in range(LANES):
                    tile.system[other].lane[j] = (
                        tile.residual_projection[other].lane[j] + leverages[candidate + other].lane[j]
                    )
        solve_fold_systems(tile, tile.residual, fold_size)
        add_losses(&ridge.totals[start + candidate], tile, zero_shift, fold_size)
        if ridge.out != NULL:
            store_test_rows(tile, tile.residual, ridge.out + (start + candidate) * n_rows)


def evaluate_ridge_folds(batch, candidates, double[:, ::1] out):
    """Return each candidate's loss sums without an attack, and the refit mask (n_folds,).

    ``batch`` is a ``RidgeBatch`` and ``candidates`` a ``RidgeCandidates``. Unless it is None, ``out``
    (n_candidates, n_rows) receives the held-out residuals e.
    """
    if len(batch.residual_projection) > MAX_FOLD_SIZE:
        return large_folds.evaluate_ridge_folds(batch, candidates, out)
    cdef const double[:, ::1] coords = batch.coords
    cdef const double[:, ::1] ols_residuals = batch.ols_residuals
    cdef const double[:, ::1] sqrt_weight = batch.sqrt_weight
    cdef const double[:, ::1] min_pivot = batch.min_pivot
    cdef const double[:, :, ::1] residual_projection = batch.residual_projection
    cdef const double[:, ::1] leverage_weights = candidates.leverage_weights
    cdef const double[:, ::1] residual_weights = candidates.residual_weights
    cdef const Py_ssize_t[::1] target_indices = candidates.target_indices
    cdef Py_ssize_t tile_index, candidate
    cdef Py_ssize_t fold_size = residual_projection.shape[0]
    cdef Py_ssize_t n_folds = residual_projection.shape[2]
    cdef Py_ssize_t n_candidates = leverage_weights.shape[0]
    cdef Py_ssize_t rank = leverage_weights.shape[1]
    cdef Py_ssize_t n_blocked = n_candidates - n_candidates % CANDIDATES_PER_BLOCK if fold_size == 1 else 0
    cdef TileWorkspace workspace = TileWorkspace(fold_size, n_folds, n_candidates)
    cdef Tile* tile
    cdef Lanes* z
    cdef RidgeTables ridge = RidgeTables(
        &leverage_weights[0, 0],
        &residual_weights[0, 0],
        &target_indices[0],
        &ols_residuals[0, 0],
        rank,
        NULL,
        NULL,
    )
    if out is not None:
        ridge.out = &out[0, 0]
    with nogil:
        workspace.allocate(fold_size * rank, 0)
        tile = workspace.tile
        z = workspace.scratch
        ridge.totals = workspace.totals
        for tile_index in range((n_folds + LANES - 1) // LANES):
            start_tile(
                tile, tile_index * LANES, &sqrt_weight[0, 0], &residual_projection[0, 0, 0], &min_pivot[0, 0]
            )
            load_coords(tile, z, &coords[0, 0], rank)
            # Literal arguments make the compiler specialize the inlined loops.
            for candidate in range(n_blocked // CANDIDATES_PER_BLOCK):
                evaluate_candidates(
                    tile, &ridge, z, candidate * CANDIDATES_PER_BLOCK, CANDIDATES_PER_BLOCK, 1
                )
            for candidate in range(n_blocked, n_candidates):
                if fold_size == 1:
                    evaluate_candidates(tile, &ridge, z, candidate, 1, 1)
                else:
                    evaluate_candidates(tile, &ridge, z, candidate, 1, fold_size)
            workspace.finish_tile()
        workspace.finalize()
    return workspace.to_arrays()
