# Shared data structures of the vectorized cross-validation kernels.
#
# A tile is a block of LANES folds, with one fold in each SIMD lane. Every inner loop runs across the lanes,
# so the compiler vectorizes it.
#
# Each fold has `fold_size` test rows. An array over rows lists the first test row of every fold, then the
# second, and so on. Each row is multiplied by the square root of its sample weight. A candidate is one
# combination of target, ridge penalty, attack radius and noise variance. `rank` is the dimension of the
# eigenbasis in which the rows are expressed.

cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, NAN, fabs, isnan, sqrt
from libc.stdlib cimport free, malloc
from libc.string cimport memset

import numpy as np

from fastadv._backend.cython import large_folds

from fastadv._backend.cython.tolerances cimport cancellation_rtol, min_relative_norm_sq, pivot_safety_factor

cdef extern from *:
    """
    #if defined(__AVX512F__)
    #define PACK 8
    #elif defined(__AVX__)
    #define PACK 4
    #else
    #define PACK 2
    #endif
    #if defined(__GNUC__)
    typedef double pack __attribute__((vector_size(8 * PACK), aligned(8), may_alias));
    #else
    #undef PACK
    #define PACK 1
    typedef double pack;
    #endif
    static const pack ZERO = {0};
    """
    # One SIMD register of PACK lanes. The compiler keeps accumulators of this type in registers, which it
    # does not do for arrays of doubles.
    ctypedef double pack
    const int PACK
    const pack ZERO

cdef enum:
    LANES = 32
    PACKS_PER_STRIP = 4  # enough independent accumulators to hide the latency of a multiply-add
    MAX_FOLD_SIZE = 16  # larger folds are delegated to large_folds.pyx
    CACHE_LINE_BYTES = 64
    LOSS_BLOCK_SIZE = 8  # candidates whose residuals are read together: few enough streams to be prefetched
    N_PARTIAL_SUMS = 8  # accumulators of the sum across lanes, as in NumPy's pairwise summation

MAX_TILE_FOLD_SIZE = MAX_FOLD_SIZE
FOLDS_PER_TILE = LANES
MIN_RELATIVE_NORM_SQ = min_relative_norm_sq()
MIN_RELATIVE_PIVOT = cancellation_rtol()


cdef struct Lanes:
    double lane[LANES]


cdef struct Tile:
    double valid_mask[LANES]  # 1, or 0 in a padding lane
    double weight[LANES]  # total sample weight of the fold's test rows
    double precision_loss[LANES]  # positive where the last solve lost too much precision
    double needs_refit[LANES]  # nonzero where that happened for any candidate
    Lanes sqrt_weight[MAX_FOLD_SIZE]
    Lanes min_pivot[MAX_FOLD_SIZE]  # a smaller pivot of `system` is dominated by rounding error
    Lanes residual[MAX_FOLD_SIZE]
    # Symmetric (fold_size, fold_size) matrices, of which the lower triangle is used. `residual_projection` is
    # I minus the test rows' block of the hat matrix.
    Lanes residual_projection[MAX_FOLD_SIZE * MAX_FOLD_SIZE]
    Lanes system[MAX_FOLD_SIZE * MAX_FOLD_SIZE]
    # The scalars come last, so that the arrays above stay aligned to cache lines.
    Py_ssize_t fold_size
    Py_ssize_t n_folds  # in the input arrays
    Py_ssize_t first_fold
    Py_ssize_t n_valid  # number of lanes that are not padding


cdef struct LaneTotals:
    double loss[LANES]
    double clean_loss[LANES]
    double loss_sq[LANES]
    double weighted_loss[LANES]


cdef inline pack* as_packs(const double* lanes, Py_ssize_t index) noexcept nogil:
    return <pack*>lanes + index


cdef inline char* align_to_cache_line(char* address) noexcept nogil:
    # Round `address` up, since a vector load that straddles two cache lines costs twice as much.
    return address + (CACHE_LINE_BYTES - <size_t>address % CACHE_LINE_BYTES) % CACHE_LINE_BYTES


cdef int raise_memory_error(size_t n_bytes) except -1 with gil:
    raise MemoryError(f"Unable to allocate a kernel workspace of {n_bytes} bytes.")


cdef double sum_lanes(const double* lanes) noexcept nogil:
    # Sum the LANES values of `lanes` pairwise.
    cdef Py_ssize_t j
    cdef Py_ssize_t n_sums = N_PARTIAL_SUMS
    cdef double partial_sums[N_PARTIAL_SUMS]
    for j in range(N_PARTIAL_SUMS):
        partial_sums[j] = 0
    for j in range(LANES):
        partial_sums[j % N_PARTIAL_SUMS] += lanes[j]
    while n_sums > 1:
        n_sums //= 2
        for j in range(n_sums):
            partial_sums[j] = partial_sums[2 * j] + partial_sums[2 * j + 1]
    return partial_sums[0]


cdef inline void load_lanes(const Tile* tile, Lanes* lanes, const double* fold_values) noexcept nogil:
    # Load the tile's part of `fold_values` (n_folds,). An incomplete tile is padded with the last fold, so
    # that every lane holds a solvable problem.
    cdef Py_ssize_t j
    cdef Py_ssize_t n_valid = tile.n_valid
    cdef const double* source = fold_values + tile.first_fold
    if n_valid == LANES:
        for j in range(LANES):
            lanes.lane[j] = source[j]
    else:
        for j in range(LANES):
            lanes.lane[j] = source[min(j, n_valid - 1)]


cdef inline void load_test_rows(const Tile* tile, Lanes* lanes, const double* rows) noexcept nogil:
    cdef Py_ssize_t m
    for m in range(tile.fold_size):
        load_lanes(tile, &lanes[m], rows + m * tile.n_folds)


cdef inline void load_coords(
    const Tile* tile, Lanes* lanes, const double* coords, Py_ssize_t rank
) noexcept nogil:
    # Transpose the tile's part of `coords` (rank, n_rows) into `lanes` (fold_size, rank).
    cdef Py_ssize_t m, i
    for m in range(tile.fold_size):
        for i in range(rank):
            load_lanes(tile, &lanes[m * rank + i], coords + (i * tile.fold_size + m) * tile.n_folds)


cdef inline void store_test_rows(const Tile* tile, const Lanes* lanes, double* rows) noexcept nogil:
    cdef Py_ssize_t m, j
    cdef double* destination
    for m in range(tile.fold_size):
        destination = rows + m * tile.n_folds + tile.first_fold
        if tile.n_valid == LANES:
            for j in range(LANES):
                destination[j] = lanes[m].lane[j]
        else:
            for j in range(tile.n_valid):
                destination[j] = lanes[m].lane[j]


cdef void start_tile(
    Tile* tile,
    Py_ssize_t first_fold,
    const double* sqrt_weight,
    const double* residual_projection,
    const double* min_pivot,
) noexcept nogil:
    # Load the sample weights, residual projections and pivot bounds of the folds from `first_fold` on.
    cdef Py_ssize_t m, j
    tile.first_fold = first_fold
    tile.n_valid = min(<Py_ssize_t>LANES, tile.n_folds - first_fold)
    load_test_rows(tile, tile.sqrt_weight, sqrt_weight)
    if residual_projection != NULL:  # NULL when the caller solves no system
        load_test_rows(tile, tile.min_pivot, min_pivot)
        for m in range(tile.fold_size * tile.fold_size):
            load_lanes(tile, &tile.residual_projection[m], residual_projection + m * tile.n_folds)
    for j in range(LANES):
        tile.valid_mask[j] = j < tile.n_valid
        tile.weight[j] = 0
        tile.needs_refit[j] = 0
    for m in range(tile.fold_size):
        for j in range(LANES):
            tile.weight[j] += tile.sqrt_weight[m].lane[j] * tile.sqrt_weight[m].lane[j]


cdef void check_pivot(Tile* tile, const Lanes* bounds, Py_ssize_t m, Py_ssize_t fold_size) noexcept nogil:
    # Raise `tile.precision_loss` where pivot `m` is below its propagated error bound. The pivot is
    # vᵀ·system·v for column `m` of L⁻ᵀ, v, so it inherits the rounding error of each test row in proportion
    # to vᵢ².
    cdef Py_ssize_t i, other, j
    cdef Lanes inverse_column[MAX_FOLD_SIZE]
    cdef Lanes bound = bounds[m]
    for i in range(m - 1, -1, -1):
        for j in range(LANES):
            inverse_column[i].lane[j] = -tile.system[m * fold_size + i].lane[j]
        for other in range(i + 1, m):
            for j in range(LANES):
                inverse_column[i].lane[j] -= (
                    tile.system[other * fold_size + i].lane[j] * inverse_column[other].lane[j]
                )
        for j in range(LANES):
            bound.lane[j] += bounds[i].lane[j] * inverse_column[i].lane[j] * inverse_column[i].lane[j]
    for j in range(LANES):
        tile.precision_loss[j] = max(
            tile.precision_loss[j], bound.lane[j] - tile.system[m * fold_size + m].lane[j]
        )


cdef inline void solve_fold_systems(Tile* tile, Lanes* rhs, Py_ssize_t fold_size) noexcept nogil:
    # Overwrite `rhs` with system⁻¹·rhs by an in-place LDLᵀ factorization, and set `tile.precision_loss`.
    cdef Py_ssize_t m, other, i, j
    cdef Lanes* row
    cdef Lanes* previous_row
    cdef double factor
    cdef Py_ssize_t n_small_pivots
    cdef Lanes bounds[MAX_FOLD_SIZE]
    for j in range(LANES):
        tile.precision_loss[j] = 0
    for m in range(fold_size):
        row = &tile.system[m * fold_size]
        for j in range(LANES):
            bounds[m].lane[j] = tile.min_pivot[m].lane[j] + cancellation_rtol() * row[m].lane[j]
        for other in range(m):
            previous_row = &tile.system[other * fold_size]
            for i in range(other):
                for j in range(LANES):
                    row[other].lane[j] -= row[i].lane[j] * previous_row[i].lane[j]
        for other in range(m):
            previous_row = &tile.system[other * fold_size]
            for j in range(LANES):
                factor = row[other].lane[j] * previous_row[other].lane[j]
                row[m].lane[j] -= factor * row[other].lane[j]
                row[other].lane[j] = factor
                rhs[m].lane[j] -= factor * rhs[other].lane[j]
        for j in range(LANES):
            tile.precision_loss[j] = max(tile.precision_loss[j], bounds[m].lane[j] - row[m].lane[j])
        if m > 0:
            n_small_pivots = 0
            for j in range(LANES):
                n_small_pivots += row[m].lane[j] < pivot_safety_factor() * bounds[m].lane[j]
            if n_small_pivots:
                check_pivot(tile, bounds, m, fold_size)
        for j in range(LANES):
            row[m].lane[j] = 1 / row[m].lane[j]
    for m in range(fold_size - 1, -1, -1):
        for j in range(LANES):
            rhs[m].lane[j] *= tile.system[m * fold_size + m].lane[j]
        for other in range(m + 1, fold_size):
            for j in range(LANES):
                rhs[m].lane[j] -= tile.system[other * fold_size + m].lane[j] * rhs[other].lane[j]


cdef inline void add_losses(
    LaneTotals* totals, Tile* tile, const double* max_shift, Py_ssize_t fold_size
) noexcept nogil:
    # Add the tile's losses to `totals`. The adversarial loss of a row with residual r is (|r| + max_shift)²,
    # where `max_shift` is the largest change that an attack can cause in the prediction. A fold with a
    # positive `precision_loss` turns the candidate's sums into NaN.
    cdef Py_ssize_t m, j
    cdef double residual, attacked_error, nan_flag
    cdef double loss[LANES]
    cdef double clean_loss[LANES]
    for j in range(LANES):
        loss[j] = clean_loss[j] = 0
    for m in range(fold_size):
        for j in range(LANES):
            residual = tile.residual[m].lane[j]
            attacked_error = fabs(residual) + tile.sqrt_weight[m].lane[j] * max_shift[j]
            loss[j] += attacked_error * attacked_error
            clean_loss[j] += residual * residual
    for j in range(LANES):
        nan_flag = NAN if tile.precision_loss[j] > 0 else 0 * loss[j]  # NaN too if the loss is not finite
        tile.needs_refit[j] += nan_flag
        loss[j] = tile.valid_mask[j] * loss[j] + nan_flag
        totals.loss[j] += loss[j]
        totals.loss_sq[j] += loss[j] * loss[j]
        totals.weighted_loss[j] += tile.weight[j] * loss[j]
        totals.clean_loss[j] += tile.valid_mask[j] * clean_loss[j] + nan_flag


@cython.final
cdef class TileWorkspace:
    """The memory of one kernel call: a tile, each candidate's loss sums, and the folds' refit mask."""

    cdef char* storage
    cdef Py_ssize_t fold_size
    cdef double[:, ::1] sums
    cdef unsigned char[::1] needs_refit
    cdef Tile* tile
    cdef LaneTotals* totals
    cdef Lanes* scratch  # scratch arrays for the calling kernel
    cdef void* solver_state

    def __init__(self, Py_ssize_t fold_size, Py_ssize_t n_folds, Py_ssize_t n_candidates):
        if not 0 < fold_size <= MAX_FOLD_SIZE:
            raise ValueError(f"fold_size must be between 1 and {MAX_FOLD_SIZE}, got {fold_size}.")
        self.fold_size = fold_size
        self.sums = np.empty((n_candidates, 4))
        self.needs_refit = np.zeros(n_folds, dtype=np.uint8)

    def __dealloc__(self):
        free(self.storage)

    cdef int allocate(self, Py_ssize_t n_scratch, size_t state_bytes) except -1 nogil:
        # Allocate the totals, the tile, `n_scratch` lane arrays, and `state_bytes` of `solver_state`.
        cdef size_t totals_bytes = self.sums.shape[0] * sizeof(LaneTotals)
        cdef size_t tile_bytes = sizeof(Tile) + n_scratch * sizeof(Lanes)
        cdef size_t n_bytes = totals_bytes + tile_bytes + state_bytes + 3 * CACHE_LINE_BYTES
        self.storage = <char*>malloc(n_bytes)
        if self.storage == NULL:
            raise_memory_error(n_bytes)
        self.totals = <LaneTotals*>align_to_cache_line(self.storage)
        memset(self.totals, 0, totals_bytes)
        self.tile = <Tile*>(self.totals + self.sums.shape[0])
        self.tile.fold_size = self.fold_size
        self.tile.n_folds = self.needs_refit.shape[0]
        self.scratch = <Lanes*>align_to_cache_line(<char*>(self.tile + 1))
        self.solver_state = align_to_cache_line(<char*>(self.scratch + n_scratch))
        return 0

    cdef inline void finish_tile(self) noexcept nogil:
        cdef Py_ssize_t j
        for j in range(self.tile.n_valid):
            self.needs_refit[self.tile.first_fold + j] |= self.tile.needs_refit[j] != 0

    cdef void finalize(self) noexcept nogil:
        # Reduce the totals across lanes into `sums`, and free the memory of `allocate`.
        cdef Py_ssize_t candidate
        for candidate in range(self.sums.shape[0]):
            self.sums[candidate, 0] = sum_lanes(self.totals[candidate].loss)
            self.sums[candidate, 1] = sum_lanes(self.totals[candidate].clean_loss)
            self.sums[candidate, 2] = sum_lanes(self.totals[candidate].loss_sq)
            self.sums[candidate, 3] = sum_lanes(self.totals[candidate].weighted_loss)
        free(self.storage)
        self.storage = NULL

    cdef tuple to_arrays(self):
        return np.asarray(self.sums), np.asarray(self.needs_refit).view(bool)


def sum_test_losses(
    const double[:, ::1] residuals, const double[:, ::1] max_shifts, const double[:, ::1] sqrt_weight
):
    """Return each candidate's loss sums (n_candidates, 4), and the refit mask (n_folds,).

    ``residuals`` has shape (n_candidates, n_rows), and ``sqrt_weight`` (fold_size, n_folds). ``max_shifts``
    is the largest adversarial change in a prediction, of shape (n_candidates, n_folds) or (n_candidates, 1).
    """
    if sqrt_weight.shape[0] > MAX_FOLD_SIZE:
        return large_folds.sum_test_losses(residuals, max_shifts, sqrt_weight)
    cdef Py_ssize_t block, start, tile_index, candidate, j
    cdef Py_ssize_t n_candidates = residuals.shape[0]
    cdef Py_ssize_t n_folds = sqrt_weight.shape[1]
    cdef TileWorkspace workspace = TileWorkspace(sqrt_weight.shape[0], n_folds, n_candidates)
    cdef Tile* tile
    cdef Lanes* max_shift
    with nogil:
        workspace.allocate(1, 0)
        tile = workspace.tile
        max_shift = workspace.scratch
        for block in range((n_candidates + LOSS_BLOCK_SIZE - 1) // LOSS_BLOCK_SIZE):
            start = block * LOSS_BLOCK_SIZE
            for tile_index in range((n_folds + LANES - 1) // LANES):
                start_tile(tile, tile_index * LANES, &sqrt_weight[0, 0], NULL, NULL)
                for j in range(LANES):
                    tile.precision_loss[j] = 0
                for candidate in range(start, min(start + LOSS_BLOCK_SIZE, n_candidates)):
                    load_test_rows(tile, tile.residual, &residuals[candidate, 0])
                    if max_shifts.shape[1] == 1:
                        for j in range(LANES):
                            max_shift.lane[j] = max_shifts[candidate, 0]
                    else:
                        load_lanes(tile, max_shift, &max_shifts[candidate, 0])
                    add_losses(&workspace.totals[candidate], tile, max_shift.lane, tile.fold_size)
                workspace.finish_tile()
        workspace.finalize()
    return workspace.to_arrays()
