"""Decompose the d × d scatter matrix of tall data, or a covariance matrix that the user passes.

X̃ and ỹ are the centered features and targets, W is the diagonal matrix of weights, and V holds the
eigenvectors of X̃ᵀWX̃. A Gram matrix loses the precision of its small eigenvalues, which a further pass over
the rows restores. A factor F, with FᵀF equal to the scatter matrix, keeps that precision when the rows are no
longer available, and ``convert_to_factor`` computes one at about the cost of the Gram matrix.

A null vector of some rows is also one of any subset of them, such as a training fold. If the null vectors N
of a superset span the small eigenvectors W up to a tiny remainder R = W − NC, then FW = FR. The rounding
error of the Gram matrix times R is negligible, so that product replaces the pass over the rows.
"""

import operator
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.linalg

from fastadv._data.device import DeviceBlock, reduce_without_transfer
from fastadv._data.rows import RowBlock, RowSource
from fastadv._linalg.centering import CompensatedMean, center_rows
from fastadv._linalg.kernel import decompose_rows
from fastadv._linalg.spectrum import (
    EPS,
    MAX_GRAM_CONDITION,
    GramOperator,
    Spectrum,
    compute_rank_tolerance,
    decompose_factor,
    decompose_scaled_factor,
    eigh,
    refine_small_eigenpairs,
)
from fastadv._linalg.statistics import Moments, ScatterFormat
from fastadv._types import Matrix, Vector
from fastadv._validation.devices import copy_to_host

# If two diagonal entries have a larger ratio, the diagonal is scaled to 1 before the rank is determined.
_MAX_UNSCALED_DIAGONAL_RATIO = 1e5
# The same for the standard deviations of a given covariance.
_MAX_UNSCALED_STD_RATIO = 100
# An eigenvalue below this fraction of the largest, times the order of the matrix, is rounding error.
_EIGH_RTOL = 4 * EPS
# The largest norm of the remainder R. The error of RᵀFᵀFR is then far below the squared rank tolerance.
_MAX_NULL_REMAINDER = 1e-7
# A superset's null vectors are used if their error bound is within this multiple of the subset's tolerance.
# It is not if the subset lacks a row that dominates the superset.
_MAX_NULL_ERROR_RATIO = 4
# The relative error allowed in a given covariance's entries, which are long sums in its own precision.
FLOAT32_TOLERANCE = 1e-5
FLOAT64_TOLERANCE = 1e-9


class IllConditionedError(Exception):
    """The Gram matrix is nearly singular and no ``GramOperator`` is available, so a factor is required."""


def _multiply_block(block: RowBlock, mean: CompensatedMean, directions: Matrix) -> Matrix:
    """Return [PᵀF, PᵀP, Pᵀ√w] for the weighted, centered rows F = [X, y], with P = X · directions."""
    n_targets = len(mean.origin) - len(directions)
    # Moments without targets are those of all rows.
    block = block.select_labeled() if n_targets else block.select_weighted()
    if isinstance(block, DeviceBlock):
        xp = block.device.xp
        row_scales = xp.sqrt(block.get_weights())[:, None]
        rows = xp.concat(block.center(mean.origin, mean.offset), axis=1) * row_scales
        image = rows[:, : len(directions)] @ block.device.upload(directions)
        return np.hstack([copy_to_host(image.T @ each) for each in (rows, image, row_scales)])
    sqrt_weight = None if block.weight is None else np.sqrt(block.weight)
    rows = center_rows(
        [block.X, block.y[:, :n_targets]], mean, sqrt_weight, use_workspace=True, backend=block.backend
    )
    projections = directions.T @ rows[:, : len(directions)].T
    sums = projections.sum(axis=1) if sqrt_weight is None else projections @ sqrt_weight
    return np.column_stack([projections @ rows, projections @ projections.T, sums])


def make_gram_operator(
    rows: RowSource, moments: Moments, intercept: bool, scales: Vector | None
) -> GramOperator:
    """Return a ``GramOperator`` that makes a pass over the ``rows`` of ``moments``, on X / ``scales``."""
    divisors = np.ones(len(moments.mean.origin))
    if scales is not None:
        divisors[: moments.n_features] = scales

    def multiply(directions: Matrix) -> tuple[Matrix, Matrix]:
        unscaled_directions = directions / divisors[: len(directions), None]
        multiply_block = partial(_multiply_block, mean=moments.mean, directions=unscaled_directions)
        products = reduce_without_transfer(rows, multiply_block, operator.add, "small eigenvalues")
        image = products[:, : len(divisors)]
        inner = products[:, len(divisors) : -1]
        if intercept:
            # Otherwise the rounding error of the mean would count as variance.
            sums = products[:, -1:]
            inner = inner - sums / moments.weight * sums.T
        return image / divisors, inner

    return multiply


def decompose_scatter(
    moments: Moments,
    magnitudes: Vector | float,
    gram_operator: GramOperator | None,
    null_basis: Matrix | None = None,
) -> tuple[Spectrum, Matrix]:
    """Return the spectrum of X̃ᵀWX̃ on its range, and VᵀX̃ᵀWỹ with shape (n_targets, rank).

    ``magnitudes`` is as in ``decompose_factor``. ``gram_operator`` refines the small eigenvalues of a Gram
    matrix. If it is needed and is None, ``IllConditionedError`` is raised. ``null_basis`` is that of the
    spectrum of a superset of the rows, and can make ``gram_operator`` unnecessary.
    """
    features = moments.scatter[:, : moments.n_features]
    targets = moments.scatter[:, moments.n_features :]
    if moments.form is ScatterFormat.GRAM:
        tolerance = compute_rank_tolerance(moments.count)
        return _decompose_gram(features, targets, gram_operator, tolerance, null_basis)
    if 0 < len(features) < moments.n_features:
        rows = decompose_rows(features, weight=None, intercept=False, magnitudes=magnitudes)
        left = rows.left
        spectrum = rows.to_spectrum()
    else:
        left, _, spectrum = decompose_factor(features, moments.count, magnitudes)
    return spectrum, (targets.T @ left) * np.sqrt(spectrum.values)


def _subtract_null_components(directions: Matrix, null_basis: Matrix, max_eigenvalue: float) -> Matrix | None:
    """Return the remainder R of the orthonormal ``directions``, or None unless ``null_basis`` spans them."""
    coefs = np.linalg.lstsq(null_basis, directions)[0]
    remainder = directions - null_basis @ coefs
    is_spanned = np.linalg.norm(remainder) <= _MAX_NULL_REMAINDER
    is_precise = np.linalg.norm(coefs, axis=0).max() <= _MAX_NULL_ERROR_RATIO * np.sqrt(max_eigenvalue)
    return remainder if is_spanned and is_precise else None


def _decompose_gram(
    gram: Matrix,
    targets: Matrix,
    gram_operator: GramOperator | None,
    tolerance: float,
    null_basis: Matrix | None,
) -> tuple[Spectrum, Matrix]:
    """Implement ``decompose_scatter`` for ``gram`` = X̃ᵀWX̃ and ``targets`` = X̃ᵀWỹ."""
    n_features = len(gram)
    nonconstant_columns = np.flatnonzero(gram.diagonal())
    if not nonconstant_columns.size:
        return Spectrum.from_zero_matrix(n_features), np.zeros((targets.shape[1], 1))
    if nonconstant_columns.size < n_features:
        gram = gram[np.ix_(nonconstant_columns, nonconstant_columns)]
        targets = targets[nonconstant_columns]
    # Column scales alone cost no precision, since the error in Sᵢₖ is relative to √(SᵢᵢSₖₖ).
    diagonal = gram.diagonal()
    is_well_scaled = diagonal.max() < _MAX_UNSCALED_DIAGONAL_RATIO * diagonal.min()
    if is_well_scaled:
        scales = np.ones((len(nonconstant_columns), 1))
    else:
        scales = np.sqrt(diagonal)[:, None]
        gram = gram / scales / scales.T
    values, vectors = eigh(gram)
    max_eigenvalue = values[-1]

    def pad_with_zeros(vectors: Matrix) -> Matrix:
        out = np.zeros((n_features, vectors.shape[1]))
        out[nonconstant_columns] = vectors
        return out

    def multiply_nonconstant(directions: Matrix) -> tuple[Matrix, Matrix]:
        if null_basis is not None:
            scaled_basis = null_basis[nonconstant_columns] * scales
            remainder = _subtract_null_components(directions, scaled_basis, max_eigenvalue)
            if remainder is not None:
                image = remainder.T @ gram
                return np.hstack([image, remainder.T @ (targets / scales)]), image @ remainder
        if gram_operator is None:
            raise IllConditionedError
        image, inner = gram_operator(pad_with_zeros(directions / scales))
        return np.hstack([image[:, nonconstant_columns] / scales.T, image[:, n_features:]]), inner

    cross = (targets / scales).T @ vectors
    refined = refine_small_eigenpairs(
        values, vectors, cross, multiply_nonconstant, floor=tolerance**2 * max_eigenvalue
    )
    spectrum = refined.spectrum
    cross = refined.cross
    if not is_well_scaled:
        singular_values = np.sqrt(spectrum.values)
        core = (spectrum.vectors * singular_values).T
        left, spectrum = decompose_scaled_factor(core, scales[:, 0], float(np.max(spectrum.relative_errors)))
        rotated = (cross / singular_values) @ left
        cross = rotated * np.sqrt(spectrum.values)
    vectors = (
        pad_with_zeros(spectrum.vectors)
        if nonconstant_columns.size < n_features
        else np.ascontiguousarray(spectrum.vectors)
    )
    null_vectors = (
        pad_with_zeros(refined.null / scales / np.sqrt(max_eigenvalue)) if refined.null.size else None
    )
    return Spectrum(spectrum.values, vectors, spectrum.relative_errors, null_vectors), cross


def decompose_covariance(matrix: Matrix, tolerance: float) -> Spectrum:
    """Return all d eigenpairs of a covariance ``matrix`` with the relative error ``tolerance``."""
    diagonal = matrix.diagonal()
    if diagonal.min() < -tolerance * diagonal.max():
        raise ValueError("covariance must be positive semi-definite, but its diagonal has a negative entry.")
    scales = np.sqrt(np.maximum(diagonal, 0))
    is_nonconstant = scales > 0
    divisors = np.full_like(scales, scales.max() if is_nonconstant.any() else 1)
    is_badly_scaled = scales.max() > _MAX_UNSCALED_STD_RATIO * scales[is_nonconstant].min(initial=np.inf)
    if is_badly_scaled:
        divisors[is_nonconstant] = scales[is_nonconstant]
    scaled = matrix / divisors / divisors[:, None]
    if np.abs(scaled - scaled.T).max() > tolerance:
        raise ValueError("covariance must be symmetric, but it differs from its transpose.")
    values, vectors = eigh((scaled + scaled.T) / 2)
    if values[0] < -tolerance * values[-1]:
        raise ValueError("covariance must be positive semi-definite, but it has a negative eigenvalue.")
    is_nonzero = values > _EIGH_RTOL * len(values) * values[-1]
    if not is_badly_scaled:
        return Spectrum(np.where(is_nonzero, values, 0) * divisors[0] ** 2, vectors)
    core = (vectors[:, is_nonzero] * np.sqrt(values[is_nonzero])).T
    _, range_spectrum = decompose_scaled_factor(core, scales, EPS)
    basis, _ = scipy.linalg.qr(range_spectrum.vectors)
    null = basis[:, len(range_spectrum.values) :]
    values = np.concatenate([np.zeros(null.shape[1]), range_spectrum.values])
    return Spectrum(values, np.hstack([null, range_spectrum.vectors]))


def spectrum_to_factor(spectrum: Spectrum, cross: Matrix, scales: Vector | None) -> Matrix:
    """Return a factor of [X, y] from the ``spectrum`` of X / ``scales`` and from ``cross`` = VᵀX̃ᵀWỹ."""
    singular_values = np.sqrt(spectrum.values)
    features = spectrum.vectors * singular_values
    if scales is not None:
        features *= scales[:, None]
    return np.vstack([features, cross / singular_values]).T


def _compute_cholesky_factor(moments: Moments, scales: Vector) -> Matrix | None:
    """Return a factor of [X, y], or None if the Gram matrix of X / ``scales`` is ill-conditioned."""
    gram, products = np.hsplit(moments.rescale(scales).scatter, [moments.n_features])
    try:
        # With a unit diagonal the error is about eps in every direction, so test the smallest eigenvalue.
        np.linalg.cholesky(gram - np.eye(len(gram)) / MAX_GRAM_CONDITION)
    except np.linalg.LinAlgError:
        return None
    lower = np.linalg.cholesky(gram)
    if not np.isfinite(lower.diagonal()).all():  # OpenBLAS reports success for a matrix with NaN
        return None
    return np.hstack([lower.T * scales, np.linalg.solve(lower, products)])


def convert_to_factor(moments: Moments, rows: RowSource, intercept: bool) -> Moments:
    """Return ``moments`` with a factor for its Gram matrix. Small eigenvalues take a pass over ``rows``."""
    if moments.form is not ScatterFormat.GRAM:
        return moments
    norms = np.sqrt(moments.scatter.diagonal())
    scales = np.where(norms > 0, norms, 1)
    factor = _compute_cholesky_factor(moments, scales)
    if factor is None:
        gram_operator = make_gram_operator(rows, moments, intercept, scales)
        spectrum, cross = decompose_scatter(moments.rescale(scales), 0, gram_operator)
        factor = spectrum_to_factor(spectrum, cross, scales)
    return replace(moments, scatter=factor, form=ScatterFormat.FACTOR)
