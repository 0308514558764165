"""Preprocessing of a design and its threat, which all targets, radii and penalties reuse.

The columns are transformed so that the threat has one radius eᵢ per column. A column is fixed if eᵢ = 0. The
other symbols are defined in program.py.
"""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve, qr

from fastadv._solvers.column_transform import ColumnTransform
from fastadv._solvers.design import (
    Design,
    compute_gram,
    compute_root_mean_squares,
    make_scale_error,
    take_columns,
)
from fastadv._solvers.regression.program import ConeProgram
from fastadv._solvers.regression.screening import is_tall
from fastadv._threat import RadiiThreat, Threat
from fastadv._types import Array, Indices, Mask, Matrix, Vector

# Eigenvalues of a Gram matrix above this fraction of the largest are accurate to seven digits.
_EIGENVALUE_RTOL = 1e-9
# Standardized columns are linearly dependent if a combination of them is this small. The value allows for the
# rounding error of columns with an offset of 1e5.
_DEPENDENCE_TOL = 1e-10
_SUMMATION_RTOL = 1e-13  # the relative rounding error of a sum over the rows
_MIN_NULL_ENTRY = 1e-6  # a smaller entry of a standardized null vector is rounding error


class ColumnSpan:
    """Least squares on a subset of ``columns``, which may be linearly dependent and badly scaled.

    ``compute_gram`` is their Xᵀ diag(w) X. They are centered if there is an intercept. X·``whitener``
    has orthonormal
    columns, and X·``null_basis`` is zero. ``redundant`` has the indices, within ``columns``, of those that
    are linear combinations of the others. ``rounding_rtol`` bounds the error of the inner product of a column
    with a unit vector, relative to the column's root mean square.
    """

    def __init__(self, design: Design, columns: Indices, gram: Matrix) -> None:
        self.design = design
        self.columns = columns
        self.mean = design.mean[columns] if design.has_intercept else np.zeros(len(columns))
        self.column_rms = np.sqrt(gram.diagonal())
        covariance = gram - np.outer(self.mean, self.mean)
        eigenvalues, vectors = np.linalg.eigh(covariance / np.outer(self.column_rms, self.column_rms))
        is_nonzero = eigenvalues > _EIGENVALUE_RTOL * max(eigenvalues[-1], 1)
        vectors /= self.column_rms[:, None]
        self.whitener: Matrix = vectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
        self.null_basis: Matrix = vectors[:, ~is_nonzero]
        self.redundant: Indices = np.empty(0, dtype=np.intp)
        self.rounding_rtol = _SUMMATION_RTOL
        if not is_nonzero.all():
            self._refine_null_space()

    def _refine_null_space(self) -> None:
        """Distinguish small singular values from zero with a second pass over X."""
        projections = self.compute_correlations(self.predict(self.null_basis.T)) @ self.whitener
        candidates = self.null_basis - self.whitener @ projections.T
        fitted = self.predict(candidates.T)
        eigenvalues, vectors = np.linalg.eigh((fitted * self.design.weight) @ fitted.T)
        candidates = candidates @ vectors
        is_nonzero = eigenvalues > _DEPENDENCE_TOL**2
        resolved = candidates[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
        self.whitener = np.hstack([self.whitener, resolved])
        self.rounding_rtol += np.sqrt(np.abs(eigenvalues[~is_nonzero]).max(initial=0))
        self.null_basis = candidates[:, ~is_nonzero]
        if self.null_basis.size:
            # The pivots are the columns of smallest scale, which a ridge penalty affects most.
            null_vectors = self.null_basis.T
            is_involved = np.abs(null_vectors) * self.column_rms > _MIN_NULL_ENTRY
            _, pivots = qr(np.where(is_involved, null_vectors, 0.0), mode="r", pivoting=True)
            self.redundant = pivots[: len(null_vectors)]
            self.null_basis = np.linalg.qr(self.null_basis)[0]

    def is_within_rounding(self, correlations: Vector, dual_norm: float) -> Mask:
        """Flag the ``correlations`` with a vector of norm ``dual_norm`` that are zero up to rounding."""
        return np.abs(correlations) <= self.rounding_rtol * dual_norm * self.column_rms

    def predict(self, coef: Array) -> Array:
        """Multiply the centered columns by ``coef``, whose first axis may index several models."""
        full_coef = np.zeros((*coef.shape[:-1], self.design.X.shape[1]))
        full_coef[..., self.columns] = coef
        return full_coef @ self.design.X.T - (coef @ self.mean)[..., None]

    def compute_correlations(self, values: Array) -> Array:
        """Compute Xᵀ(w∘values) on the columns. With an intercept, ``values`` must be centered."""
        return ((self.design.weight * values) @ self.design.X)[..., self.columns]

    def solve_correlations(self, correlations: Vector) -> Vector:
        """Return the minimum-norm u, of shape (n_rows,), with Xᵀ(w∘u) = ``correlations``."""
        return self.predict(self.whitener @ (correlations @ self.whitener))

    def remove_null_component(self, coef: Array) -> Array:
        """Remove the null-space component of ``coef``, or of each of its columns, preserving predictions."""
        return coef - self.null_basis @ (self.null_basis.T @ coef)

    def fit_ridge(self, y: Vector, penalty: float) -> tuple[Vector, Vector]:
        """Return the ridge coefficients and residuals for a centered y."""
        basis = self.remove_null_component(self.whitener)
        coef = np.zeros(len(self.columns))
        residual = y
        if not basis.size:
            return coef, residual
        upper: Any = np.eye(basis.shape[1])
        if penalty:
            upper = np.linalg.qr(np.vstack([np.sqrt(penalty) * basis, upper]), mode="r")
        for _ in range(2):  # The second iteration corrects the rounding error of the Gram matrix.
            gradient = (self.compute_correlations(residual) - penalty * coef) @ basis
            coef += basis @ cho_solve((upper, False), gradient, check_finite=False)
            residual = y - self.predict(coef)
        return coef, residual


# A column is nearly fixed if its ratio of root mean square to radius exceeds the reference ratio by this
# factor.
_NEARLY_FIXED_RATIO = 1e3
_MIN_COLUMN_RMS = 1e-140  # below this root mean square, the squares of a column underflow
# A ridge penalty below this fraction of a column's mean square is lost to rounding.
_MIN_RELATIVE_RIDGE = 1e-10
_MAX_REFINEMENT_STEPS = 3  # each step of iterative refinement gains at least seven digits


def compute_column_rms(design: Design) -> Vector:
    """Compute the weighted root mean square of each column."""
    if is_tall(*design.X.shape):
        return np.sqrt(design.column_gram.diagonal())
    return compute_root_mean_squares(design.X, design.weight)


def _find_nearly_fixed(column_rms: Vector, radii: Vector, n_rows: int) -> Mask:
    """Flag the columns whose radius, relative to their scale, is negligible compared with the others."""
    relative_radii = radii / radii.max()
    is_used = (relative_radii > 0) & (column_rms > 0)
    ratios = np.sort(column_rms[is_used] / relative_radii[is_used])
    # At most n_rows columns determine the scale of the fit. The reference is the smallest of their ratios.
    largest_ratios = ratios[-n_rows:]
    reference_ratio = largest_ratios[0] if len(largest_ratios) else 0.0
    return column_rms > _NEARLY_FIXED_RATIO * relative_radii * reference_ratio


class PreprocessedDesign:
    """A design with a diagonal threat, and a factorization of its fixed columns.

    ``threat.radii`` are divided by their maximum, ``max_radius``. ``column_rms`` has the root mean square of
    each column. ``is_nearly_fixed`` flags the columns whose radius is zero or negligible, so that the
    stationarity condition Xᵢᵀ(w∘u) = ridge·θᵢ + eᵢvᵢ cannot be solved for vᵢ.
    """

    def __init__(self, design: Design, threat: Threat, *, is_reused: bool = False) -> None:
        """Preprocess ``design`` for ``threat``, which is given in the units of the original X.

        ``is_reused`` means that many solves follow, which justifies compressing the columns.
        """
        coordinates = ColumnTransform(design, threat)
        self.coordinates = coordinates
        if sparse.issparse(coordinates.design.X):
            coordinates.drop_empty_columns()
        self.column_rms = compute_column_rms(coordinates.design)
        is_fixed = coordinates.radii == 0
        tiny_columns = np.flatnonzero(is_fixed & (self.column_rms < _MIN_COLUMN_RMS))
        if len(tiny_columns) and abs(take_columns(coordinates.design.X, tiny_columns)).max():
            raise make_scale_error("A fixed column of X")
        if np.count_nonzero(self.column_rms[is_fixed]) > len(design.weight):
            coordinates.compress_fixed_columns(self.column_rms)
            self.column_rms = compute_column_rms(coordinates.design)
        self.is_nearly_fixed = _find_nearly_fixed(self.column_rms, coordinates.radii, len(design.weight))
        if is_reused and not is_fixed.any() and coordinates.compress_equal_radius_columns():
            self.column_rms = compute_column_rms(coordinates.design)
            if self.is_nearly_fixed.any():
                self.is_nearly_fixed = _find_nearly_fixed(
                    self.column_rms, coordinates.radii, len(design.weight)
                )
            else:  # The new columns differ in scale, but XXᵀ is unchanged.
                self.is_nearly_fixed = np.zeros(len(self.column_rms), dtype=bool)
        self.design = coordinates.design
        radii = coordinates.radii
        self.max_radius = float(radii.max())
        # The coefficient of an all-zero column is zero at every radius.
        self.threat = RadiiThreat(np.where(self.column_rms > 0, radii / self.max_radius, 1), threat.norm)
        self.fixed_span = self._make_span(self.threat.radii == 0)

    def _make_span(self, column_mask: Mask) -> ColumnSpan | None:
        design = self.design
        columns = np.flatnonzero(column_mask)
        if not len(columns):
            return None
        if is_tall(*design.X.shape):
            return ColumnSpan(design, columns, design.column_gram[np.ix_(columns, columns)])
        return ColumnSpan(design, columns, compute_gram(take_columns(design.X, columns), design.weight))

    @cached_property
    def _constrained_spans(self) -> list[ColumnSpan]:
        """The nearly fixed span, and then the fixed span, whose equations must hold exactly."""
        nearly_fixed_span = (
            self._make_span(self.is_nearly_fixed) if self.threat.radii[self.is_nearly_fixed].any() else None
        )
        return [span for span in (nearly_fixed_span, self.fixed_span) if span is not None]

    def make_program(self, y: Vector, epsilon: float, ridge: float) -> ConeProgram:
        """Build the program for the targets y, the attack radius ``epsilon`` and the penalty ``ridge``."""
        design = self.design
        diagonal_shift = np.zeros(len(self.column_rms))
        if self.fixed_span is not None:
            # Redundant columns make the Newton matrix singular, unless the ridge penalty or a diagonal shift
            # regularizes them.
            redundant = self.fixed_span.columns[self.fixed_span.redundant]
            mean_squares = self.column_rms[redundant] ** 2
            diagonal_shift[redundant] = np.where(ridge < _MIN_RELATIVE_RIDGE * mean_squares, mean_squares, 0)
        return ConeProgram(
            design.X,
            y,
            design.weight,
            epsilon * self.max_radius,
            ridge,
            self.threat,
            design.has_intercept,
            self.column_rms,
            self.is_nearly_fixed,
            diagonal_shift,
        )

    def project_dual(self, dual: Vector, expected: Vector) -> tuple[Vector, Vector]:
        """Project ``dual`` so that g = Xᵀ(w∘u) equals ``expected`` on the nearly fixed columns.

        Return the projected multipliers u, and g.
        """
        X = self.design.X
        weight = self.design.weight
        if self.design.has_intercept:
            dual = dual - weight @ dual
        correlation = (weight * dual) @ X
        dual_norm = np.sqrt((weight * dual) @ dual)
        for span in self._constrained_spans:
            for _ in range(_MAX_REFINEMENT_STEPS):
                violation = (expected - correlation)[span.columns]
                if span.is_within_rounding(violation, dual_norm).all():
                    break
                dual = dual + span.solve_correlations(violation)
                correlation = (weight * dual) @ X
        for span in self._constrained_spans:  # A remaining violation within rounding error counts as zero.
            violation = (expected - correlation)[span.columns]
            satisfied = span.columns[span.is_within_rounding(violation, dual_norm)]
            correlation[satisfied] = expected[satisfied]
        return dual, correlation

    @cached_property
    def row_gram(self) -> Matrix:
        """The kernel matrix Σ xᵢxᵢᵀ/eᵢ², of shape (n_rows, n_rows), without the nearly fixed columns."""
        radii = np.where(self.is_nearly_fixed, np.inf, self.threat.radii)
        return compute_gram(self.design.X.T, radii**-2.0)

    def to_original_units(self, coef: Vector, intercept: float) -> tuple[Array, float]:
        """Map ``coef`` and ``intercept`` to the minimum-norm equivalent model on the original columns."""
        fixed_span = self.fixed_span
        if fixed_span is not None:
            fixed_coef = coef[fixed_span.columns]
            coef = coef.copy()
            coef[fixed_span.columns] = fixed_span.remove_null_component(fixed_coef)
            intercept += float(fixed_span.mean @ (fixed_coef - coef[fixed_span.columns]))
        return self.coordinates.to_original_units(coef, intercept)
