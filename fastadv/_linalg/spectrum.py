"""Eigendecompositions of scatter matrices that keep small eigenvalues to high relative accuracy.

The eigenvalues of a Gram matrix FᵀF have an error of eps times the largest one. But for the eigenvectors W of
the small eigenvalues, the product FW can be computed from F itself, and its Gram matrix has an error of eps
times the largest of the small eigenvalues. ``refine_small_eigenpairs`` repeats this until only rounding error
remains. Linearly dependent one-hot columns take one round, with one column of W for each dependency.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from scipy.linalg.lapack import dgejsv

from fastadv._data.rows import MAX_BLOCK_ROWS
from fastadv._linalg.limits import check_jacobi_order
from fastadv._types import Matrix, Vector

EPS = float(np.finfo(np.float64).eps)
# A Gram matrix needs no refinement up to this condition number, which leaves ten significant digits.
MAX_GRAM_CONDITION = 1e6
# With a larger ratio of column scales, an ordinary SVD loses more than five significant digits.
_MIN_JACOBI_SCALE_RATIO = 1e5
# The error of a Jacobi SVD relative to that of its input, with a safety factor for its sweeps.
_JACOBI_ERROR_FACTOR = 16
# With a smaller ratio of column scales, an SVD loses under two digits, so the columns are not rescaled.
_MAX_UNSCALED_RATIO = 30
# The rank tolerance covers a sum of at least this many terms, to allow for the operations that follow it.
_MIN_TERMS = 1024
# The formulas take fourth powers of scales, which must neither overflow nor underflow.
MAX_SCALE = 1e45


@dataclass(frozen=True)
class Spectrum:
    """The eigendecomposition V diag(values) Vᵀ, with V = ``vectors`` and the ``values`` ascending.

    ``relative_errors`` bounds the relative error of each eigenvalue. ``null_basis`` is set if refining a Gram
    matrix FᵀF found dependent columns. It is scaled so that ‖F·null_basis‖ is at most the rank tolerance.
    """

    values: Vector
    vectors: Matrix
    relative_errors: Vector | float = EPS
    null_basis: Matrix | None = None

    @classmethod
    def from_zero_matrix(cls, n_features: int) -> Spectrum:
        """Return a placeholder with one zero eigenvector, so that no later array is empty."""
        return cls(np.ones(1), np.zeros((n_features, 1)))


def make_scale_error() -> ValueError:
    """Return the error for a scale above ``MAX_SCALE`` or below its inverse."""
    return ValueError("X, y or sample_weight varies on a scale beyond 1e±45: change its units.")


def eigh(matrix: Matrix) -> tuple[Vector, Matrix]:
    """Return the eigenpairs of ``matrix`` by divide and conquer, or by QR iteration if that fails."""
    try:
        return np.linalg.eigh(matrix)
    except np.linalg.LinAlgError:
        return scipy.linalg.eigh(matrix, driver="ev")


def svd(matrix: Matrix) -> tuple[Matrix, Vector, Matrix]:
    """Return U, σ and Vᵀ with σ descending. U is square, so its last columns span the left null space."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    try:
        return np.linalg.svd(matrix, full_matrices=is_tall)
    except np.linalg.LinAlgError:
        return scipy.linalg.svd(matrix, full_matrices=is_tall, lapack_driver="gesvd")


def compute_rank_tolerance(n_terms: int) -> float:
    """Return the fraction of the largest singular value below which a singular value is rounding error.

    The errors of a sum of ``n_terms`` rows accumulate without canceling if the terms repeat, as those of a
    one-hot column do.
    """
    return EPS * min(max(n_terms, _MIN_TERMS), MAX_BLOCK_ROWS)


def _make_spectrum(singular_values: Vector, right: Matrix, errors: Vector | float) -> Spectrum:
    """Return the spectrum of FᵀF from F's descending singular values and the columns ``right`` of V."""
    return Spectrum(singular_values[::-1] ** 2, np.ascontiguousarray(right[:, ::-1]), errors)


def _compute_jacobi_svd(factor: Matrix) -> tuple[Matrix, Vector, Matrix] | None:
    """Return U, σ and V, accurate for any column scales, or None if LAPACK does not converge."""
    check_jacobi_order(len(factor))
    # One-sided Jacobi with full pivoting, and with small values neither cut off nor perturbed.
    singular_values, right, left, work, _, info = dgejsv(factor.T, joba=2, jobr=0, jobp=0)
    if info != 0:
        return None
    singular_values = singular_values * (work[0] / work[1])  # LAPACK scales them against overflow
    # The entry of a large column in the vector of a small singular value is tiny, and has an absolute error
    # of eps. One correction of FV = Uσ, along the larger singular values, restores its relative accuracy.
    residual = factor @ right - left * singular_values
    projected_residual = left.T @ residual
    correction = np.triu(projected_residual / singular_values[:, None], 1)
    return left, singular_values, right - right @ correction


def decompose_scaled_factor(core: Matrix, scales: Vector, core_error: float) -> tuple[Matrix, Spectrum]:
    """Return U and the spectrum of FᵀF for F = core·diag(scales).

    The rows of ``core`` are orthogonal and nonzero, and have the relative error ``core_error``.
    """
    factor = core * scales
    nonzero_scales = scales[scales > 0]
    scale_ratio = nonzero_scales.max() / nonzero_scales.min()
    jacobi = _compute_jacobi_svd(factor) if scale_ratio > _MIN_JACOBI_SCALE_RATIO else None
    if jacobi is not None:
        left, singular_values, right = jacobi
        return left[:, ::-1], _make_spectrum(singular_values, right, _JACOBI_ERROR_FACTOR * core_error)
    left, singular_values, right_rows = svd(factor)
    error = core_error + EPS * singular_values[0] / singular_values[-1]
    return left[:, ::-1], _make_spectrum(singular_values, right_rows.T, error)


def decompose_factor(
    factor: Matrix, n_rows: int, magnitudes: Vector | float = 0
) -> tuple[Matrix, Matrix, Spectrum]:
    """Return the left singular vectors of F = ``factor``, its left null space, and the spectrum of FᵀF.

    F summarizes ``n_rows`` rows. The rank is determined with every column scaled to unit norm, so it does not
    depend on the column scales. For a column that results from a computation, the rounding error is relative
    to its entry in ``magnitudes``, if that exceeds its norm.
    """
    norms = np.sqrt(np.einsum("ji,ji->i", factor, factor))
    if not norms.any() and factor.any():
        raise make_scale_error()
    tolerance = compute_rank_tolerance(n_rows)
    is_nonzero = norms > tolerance * magnitudes
    if not is_nonzero.any():
        return np.zeros((len(factor), 1)), np.eye(len(factor)), Spectrum.from_zero_matrix(factor.shape[1])
    column_sizes: Vector = np.maximum(norms, magnitudes)
    scales: Vector = np.where(is_nonzero, column_sizes, 0)
    largest_scale = scales.max()
    is_well_scaled = largest_scale < _MAX_UNSCALED_RATIO * scales[is_nonzero].min()
    if is_well_scaled:
        scales[is_nonzero] = largest_scale

    divisors = np.where(is_nonzero, scales, np.inf)  # the other columns become zero
    basis, singular_values, right_rows = svd(factor / divisors)
    reference_norm = max(singular_values[0], 1)  # rounding errors are relative to this
    rank = max(1, int(np.count_nonzero(singular_values > tolerance * reference_norm)))
    left = basis[:, :rank]
    null = basis[:, rank:]
    singular_values = singular_values[:rank]
    right_rows = np.where(is_nonzero, right_rows[:rank], 0)
    errors = EPS * reference_norm / singular_values
    if is_well_scaled:
        return (
            left[:, ::-1],
            null,
            _make_spectrum(largest_scale * singular_values, right_rows.T, errors[::-1]),
        )
    rotation, spectrum = decompose_scaled_factor(singular_values[:, None] * right_rows, scales, errors[-1])
    return left @ rotation, null, spectrum


# Maps W to (FW)ᵀ[F, y] and (FW)ᵀFW, without forming FᵀF.
type GramOperator = Callable[[Matrix], tuple[Matrix, Matrix]]

# Eigenvectors with a smaller relative eigengap are not rotated: the first-order formula fails there, and
# their coupling is negligible.
_MIN_RELATIVE_EIGENGAP = 0.01


@dataclass(frozen=True)
class RefinedSpectrum:
    """The spectrum of FᵀF on its range, its null space, and VᵀFᵀy with shape (n_targets, rank)."""

    spectrum: Spectrum
    null: Matrix
    cross: Matrix


def count_small_eigenvalues(values: Vector) -> int:
    """Return how many of a Gram matrix's ascending eigenvalues ``values`` need refinement."""
    return int(np.searchsorted(values, values[-1] / MAX_GRAM_CONDITION))


def _decouple_eigenvectors(values: Vector, coupling: Matrix, bases: list[Matrix]) -> None:
    """Rotate ``bases`` in place so that the (n_small, n_large) ``coupling`` vanishes to first order."""
    small = slice(len(coupling))
    large = slice(len(coupling), None)
    eigengaps = values[large] - values[small, None]
    is_separated = eigengaps > _MIN_RELATIVE_EIGENGAP * values[large]
    angles = np.divide(coupling, eigengaps, out=np.zeros_like(eigengaps), where=is_separated)
    for basis in bases:
        increment = basis[:, small] @ angles
        basis[:, small] -= basis[:, large] @ angles.T
        basis[:, large] += increment


def refine_small_eigenpairs(
    values: Vector, vectors: Matrix, cross: Matrix, gram_operator: GramOperator, floor: float
) -> RefinedSpectrum:
    """Refine the eigenpairs ``values`` and ``vectors`` of FᵀF from ``eigh``, and ``cross`` = VᵀFᵀy.

    These three arrays are overwritten. An eigenvalue of at most ``floor`` counts as zero.
    """
    order = len(values)
    n_small = count_small_eigenvalues(values)
    round_maxima = np.full(order, values[-1])  # for each eigenvalue, the largest of the round that found it
    while n_small:
        small = slice(n_small)
        large = slice(n_small, None)
        image, inner = gram_operator(vectors[:, small])
        cross[:, small] = image[:, order:].T
        coupling = image[:, :order] @ vectors[:, large]
        # removes the components of W along the large eigenvectors
        inner -= (coupling / values[large]) @ coupling.T
        values[small] = 0
        if inner.trace() > floor:
            values[small], rotation = eigh(inner)
            coupling = rotation.T @ coupling
            vectors[:, small] = vectors[:, small] @ rotation
            cross[:, small] = cross[:, small] @ rotation
        _decouple_eigenvectors(values, coupling, [vectors, cross])
        largest_small = values[n_small - 1]
        if largest_small <= floor:
            break
        round_maxima[small] = largest_small
        n_null = int(np.searchsorted(values[small], floor, side="right"))
        n_small = max(count_small_eigenvalues(values[small]), n_null)

    nonzero_values = values[n_small:]
    # The rounding error is that of the round that computed the eigenvalue, or else that of F itself.
    round_ratios: Vector = round_maxima[n_small:] / nonzero_values
    factor_ratios: Vector = np.sqrt(nonzero_values[-1] / nonzero_values)
    errors = EPS * np.maximum(round_ratios, factor_ratios)
    spectrum = Spectrum(nonzero_values, vectors[:, n_small:], errors)
    return RefinedSpectrum(spectrum, vectors[:, :n_small], cross[:, n_small:])
