"""Per-row work that expresses test rows in stage 2's bases, and their residual projections.

A solver computes its d × d tables once, as a ``CovarianceProjection`` and an ``L2Projection``. The functions
here apply those tables to one batch of folds.

The residual projection of a fold is I − H, where H is its test rows' block of the least-squares hat matrix.
For one row it is 1 − leverage. A row has unit leverage if it alone spans a direction.
"""

from dataclasses import dataclass

import numpy as np

from fastadv._backend.protocol import Backend, L2Batch, RidgeBatch, TestRowBatch
from fastadv._linalg.spectrum import Spectrum
from fastadv._two_stage.decomposition import GramDecomposition
from fastadv._types import Array, Mask, Matrix, Vector

# A value of 1 − leverage above this is always precise enough for a downdate.
SAFE_ONE_MINUS_LEVERAGE = 1e-2
# Up to this rank a refit takes a few milliseconds.
MAX_CHEAP_REFIT_RANK = 128
# The influences of the penalties in one batch have at most this many entries, so that they stay in cache.
MAX_INFLUENCE_ENTRIES = 1 << 20
# 1 − leverage must be this many times its error: nine digits where refits are cheap, and otherwise seven.
_STRICT_ERROR_RATIO = 1e9
_RELAXED_ERROR_RATIO = 1e7
# The errors of a group's rows can add up, so its pivots need one more digit.
_GROUP_SAFETY_FACTOR = 10
# A value counts as zero within this multiple of its estimated error, plus the rounding error of a
# subtraction from 1, but never above the last bound.
_ZERO_ERROR_MULTIPLE = 64
_SUBTRACTION_ERROR = 1e-13
_MAX_ZERO_TOLERANCE = 1e-9


@dataclass(frozen=True)
class CovarianceProjection:
    """The tables that map a ``RidgeBatch`` to the eigenbasis of stage 2's covariance Σ."""

    mean_leverage: float  # the leverage that the mean of all rows gives to a row of unit weight
    # Maps ``RidgeBatch.coords`` to the coordinates of the rows minus that mean. None keeps the coordinates.
    coords_table: Matrix | None = None
    # Where Σ is estimated with unlabeled rows: the spectrum of their scatter matrix with the labeled rows,
    # and the same map for ``RidgeBatch.features``.
    all_rows_spectrum: Spectrum | None = None
    features_table: Matrix | None = None


@dataclass(frozen=True)
class L2Projection:
    """The tables that map test rows from Σ's eigenbasis to the one in which an ℓ₂ threat is the unit ball."""

    decomposition: GramDecomposition
    downdate_factor: float
    # Maps the labeled eigenbasis to this one. None means that a row's influence is a multiple of its
    # coordinates in each direction.
    influence_table: Matrix | None = None
    coords_table: Matrix | None = None  # maps Σ's eigenbasis to this one; None keeps the coordinates
    mean_shift: Vector | None = None  # for Σ = I, the labeled mean minus that of all rows, in this basis
    # If stage 2's matrix has a diagonal shift, the weights by which it lowers each row's leverage.
    leverage_weights: Vector | None = None
    min_pivot: float = 0


def compute_zero_tolerance(errors: Array | float, floor: float = _SUBTRACTION_ERROR) -> Array:
    """Return the magnitude up to which a value with the estimated rounding ``errors`` counts as zero."""
    return np.minimum(_ZERO_ERROR_MULTIPLE * errors + floor, _MAX_ZERO_TOLERANCE)


def make_stacked_identity(fold_size: int) -> Array:
    """Return an identity matrix that broadcasts against the shape (fold_size, fold_size, n_folds)."""
    return np.eye(fold_size)[:, :, None]


def get_stacked_diagonal(matrices: Array) -> Matrix:
    """Return a writable view (fold_size, n_folds) of the diagonals of (fold_size, fold_size, n_folds)."""
    return np.einsum("mmj->mj", matrices)


def compute_residual_projection(
    coords: Matrix, sqrt_weight: Matrix, spectrum: Spectrum, mean_leverage: float, backend: Backend
) -> tuple[TestRowBatch, Mask]:
    """Compute I − H by subtraction. Return the batch, and the mask of the rows with unit leverage.

    ``coords`` are in the eigenbasis of ``spectrum``. ``mean_leverage`` is 1/(the total weight), or 0 without
    an intercept. ``sqrt_weight`` and the mask have shape (fold_size, n_folds).
    """
    fold_size = len(sqrt_weight)
    inverse_eigenvalues = 1 / spectrum.values
    intercept_term = mean_leverage * sqrt_weight * sqrt_weight[:, None]
    feature_term = backend.compute_fold_grams(coords, inverse_eigenvalues, fold_size)
    residual_projection = make_stacked_identity(fold_size) - intercept_term - feature_term
    diagonal = get_stacked_diagonal(residual_projection).ravel()
    min_pivot = np.zeros(len(diagonal))
    has_unit_leverage = np.zeros(len(diagonal), dtype=bool)
    # A group's matrix can be singular although no diagonal entry is small, so all of its rows need a bound.
    is_checked = (diagonal < SAFE_ONE_MINUS_LEVERAGE) | (fold_size > 1)
    indices = np.flatnonzero(is_checked)
    if indices.size:
        rank = len(inverse_eigenvalues)
        squares = np.square(coords[:rank, indices])
        errors = np.sqrt((inverse_eigenvalues * spectrum.relative_errors**2) @ squares)
        error_ratio = _STRICT_ERROR_RATIO if rank <= MAX_CHEAP_REFIT_RANK else _RELAXED_ERROR_RATIO
        bounds = np.maximum(error_ratio * errors, 1 / _RELAXED_ERROR_RATIO)
        if fold_size > 1:
            bounds *= _GROUP_SAFETY_FACTOR
        min_pivot[indices] = np.minimum(bounds, SAFE_ONE_MINUS_LEVERAGE)
        has_unit_leverage[indices] = np.abs(diagonal[indices]) <= compute_zero_tolerance(errors)
    min_pivots = min_pivot.reshape(fold_size, -1)
    batch = TestRowBatch(coords, sqrt_weight, residual_projection, min_pivots, backend=backend)
    return batch, has_unit_leverage.reshape(fold_size, -1)


def zero_unit_leverage_rows(batch: TestRowBatch, has_unit_leverage: Mask) -> None:
    """Set the residual projection of the rows with unit leverage to exactly zero, in place."""
    if has_unit_leverage.any():
        batch.residual_projection[has_unit_leverage | has_unit_leverage[:, None]] = 0
        batch.min_pivot[has_unit_leverage] = 0


def project_to_covariance_basis(rows: RidgeBatch, projection: CovarianceProjection | None) -> TestRowBatch:
    """Return ``rows`` minus the mean of all rows in Σ's eigenbasis, with their residual projection there.

    A ``projection`` of None means that Σ is the labeled rows' own covariance, so that nothing changes.
    """
    if projection is None:
        return rows
    backend = rows.backend
    sqrt_weight = rows.sqrt_weight
    coords = rows.coords
    if len(rows.features) and projection.features_table is not None:
        sqrt_weight = rows.features[-1].reshape(sqrt_weight.shape)
        coords = backend.project_rows(projection.features_table, rows.features.T)
    elif projection.coords_table is not None:
        coords = backend.project_rows(projection.coords_table, coords.T)

    spectrum = projection.all_rows_spectrum
    mean_leverage = projection.mean_leverage
    if spectrum is None:  # with a given Σ, a fold changes only the mean
        intercept_term = mean_leverage * sqrt_weight * sqrt_weight[:, None]
        residual_projection = make_stacked_identity(len(sqrt_weight)) - intercept_term
        min_pivot = np.zeros_like(sqrt_weight)
        return TestRowBatch(coords, sqrt_weight, residual_projection, min_pivot, backend=backend)
    batch, has_unit_leverage = compute_residual_projection(
        coords, sqrt_weight, spectrum, mean_leverage, backend
    )
    zero_unit_leverage_rows(batch, has_unit_leverage)
    return batch


def compute_covariance_scales(covariance_rows: TestRowBatch, downdate_factor: float) -> Vector:
    """Return T/(T − w) for each fold of weight w: the factor that renormalizes its estimate of Σ."""
    return 1 / (1 - downdate_factor * covariance_rows.fold_weights)


def compute_influences(
    rows: RidgeBatch, decomposition: GramDecomposition, table: Matrix, penalties: Vector
) -> Array:
    """Return table·A⁻¹x̃, of shape (n_penalties, len(table), n_rows), where A is the ridge system's matrix.

    Each penalty costs one matrix product. The diagonal A⁻¹ scales the smaller of its two factors.
    """
    inverse = 1 / (decomposition.labeled_spectrum.values + penalties[:, None])
    coords = rows.coords[:-1]
    if len(table) < coords.shape[1]:
        return (table * inverse[:, None]) @ coords
    return table @ (inverse[:, :, None] * coords)


def make_l2_batch(
    rows: RidgeBatch, covariance_rows: TestRowBatch, projection: L2Projection, penalties: Vector
) -> L2Batch:
    """Return the test rows for ``Backend.evaluate_l2_folds``, with influences at distinct ``penalties``."""
    backend = rows.backend
    coords = covariance_rows.coords
    residual_projection = covariance_rows.residual_projection
    influences = None
    if projection.influence_table is not None:
        influences = compute_influences(rows, projection.decomposition, projection.influence_table, penalties)
    if projection.mean_shift is not None:
        influences = coords[None]
        coords = coords[:-1] + projection.mean_shift[:, None] * coords[-1]
    if projection.leverage_weights is not None:
        fold_size = len(residual_projection)
        leverage_change = backend.compute_fold_grams(coords, projection.leverage_weights, fold_size)
        residual_projection = residual_projection + leverage_change
    if projection.coords_table is not None:
        rank = projection.coords_table.shape[1]
        coords = backend.project_rows(projection.coords_table, coords[:rank].T)
    return L2Batch(
        coords=coords,
        sqrt_weight=rows.sqrt_weight,
        residual_projection=residual_projection,
        min_pivot=np.maximum(covariance_rows.min_pivot, projection.min_pivot),
        covariance_scales=compute_covariance_scales(covariance_rows, projection.downdate_factor),
        influences=influences,
        backend=backend,
    )
