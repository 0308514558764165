"""Orthogonal transformations of a design's columns that diagonalize the threat or reduce the column count.

An orthogonal transformation preserves the ridge penalty, and the ℓ₂ norm of coefficients that have the same
radius. X has n rows and d columns.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import qr

from fastadv._linalg.limits import check_memory
from fastadv._solvers.design import (
    MAX_SPARSE_DENSITY,
    Design,
    compute_gram,
    compute_root_mean_squares,
    take_columns,
)
from fastadv._threat import DirectionsThreat, Threat
from fastadv._types import Array, Indices, Matrix, Vector

# Maps coefficients of the transformed columns to those of the original columns. The first axis may index
# several models.
type InverseMap = Callable[[Array], Array]

# Radii within this relative tolerance are equal. Dividing by the column scales introduces such rounding
# errors.
_RADIUS_RTOL = 1e-12
# The QR factorization of X saves time only if it divides the column count by at least this factor.
_MIN_COMPRESSION_RATIO = 3
_N_RANDOM_VECTORS = 8  # enough random vectors to estimate a norm within a small factor
_CANCELLATION_RTOL = 1e-13  # a sum this small relative to its terms is rounding error
# Columns whose scales differ by at most this factor can be combined in one Gram matrix.
_MAX_SCALE_RATIO = 100


def _take_dense_columns(X: Any, columns: Indices) -> Matrix:
    """Return X[:, columns] as a dense array, after checking that it fits in memory."""
    check_memory(3 * X.shape[0] * len(columns), f"This threat mixes {len(columns):,} columns of X, which")
    return X[:, columns].toarray() if sparse.issparse(X) else X.take(columns, axis=1)


class _HouseholderReflectors:
    """The orthogonal factor Q = I − YᵀTY of a QR factorization, in compact WY form.

    For k Householder reflectors of length d, Y has shape (k, d) and T has shape (k, k).
    """

    def __init__(self, packed: Matrix, tau: Vector) -> None:
        """Build Y and T from LAPACK's raw QR output, with one reflector per row. Overwrites ``packed``."""
        n_reflectors, self.order = packed.shape
        packed[:, :n_reflectors] = np.triu(packed[:, :n_reflectors], 1) + np.eye(n_reflectors)
        is_identity = tau == 0
        packed[is_identity] = 0
        self.vectors = packed  # Y
        inner_products = np.triu(packed @ packed.T, 1)
        # The matrix T.
        self.triangular_factor = np.linalg.inv(inner_products + np.diag(1 / np.where(is_identity, 1, tau)))

    def transform_rows(self, rows: Matrix) -> Matrix:
        """Return rows·Q, for ``rows`` of shape (n, d)."""
        projection = rows @ self.vectors.T @ self.triangular_factor
        update = projection @ self.vectors
        return np.subtract(rows, update, out=update)

    def inverse_transform_coef(self, coef: Array) -> Array:
        """Return Q·coef, after padding the last axis of ``coef`` with zeros to length d."""
        n_coefs = coef.shape[-1]
        projection = coef @ self.vectors[:, :n_coefs].T @ self.triangular_factor.T
        full_coef = -projection @ self.vectors
        full_coef[..., :n_coefs] += coef
        return full_coef

    def zero_canceled_columns(self, transformed: Matrix, column_rms: Vector, weight: Vector) -> None:
        """Set to zero, in place, the columns of ``transformed`` that contain only rounding error.

        ``column_rms`` has the root mean square of each column before the transformation.
        """
        # Transformed random vectors estimate the magnitude of each column without cancellation.
        random_vectors = np.random.default_rng(0).normal(size=(self.order, _N_RANDOM_VECTORS)).T * column_rms
        expected_squares = np.mean(
            self.transform_rows(random_vectors)[:, : transformed.shape[1]] ** 2, axis=0
        )
        transformed[
            :, compute_root_mean_squares(transformed, weight) < _CANCELLATION_RTOL * np.sqrt(expected_squares)
        ] = 0


class ColumnTransform:
    """A transformed ``design`` whose threat is diagonal, with the inverse map for coefficients.

    ``radii`` has one attack radius per transformed column. A column is fixed if its radius is zero, and
    movable otherwise.
    """

    def __init__(self, design: Design, threat: Threat) -> None:
        """Diagonalize ``threat``, which is given in the units of the original X."""
        self.original_design = design
        self.design = design
        self.norm = threat.norm
        self.inverse_maps: list[InverseMap] = []
        threat = threat.rescale(design.scales)
        if isinstance(threat, DirectionsThreat):
            self.radii = np.zeros(design.X.shape[1])
            self._rotate_to_principal_axes(threat)
        else:
            self.radii = threat.compute_sensitivity(np.ones(1))

    def to_original_units(self, coef: Array, intercept: Any) -> tuple[Array, Any]:
        """Map ``coef`` and ``intercept`` to the original columns. The first axis may index several models."""
        for inverse_map in reversed(self.inverse_maps):
            coef = inverse_map(coef)
        return self.original_design.to_original_units(coef, intercept)

    def _replace_columns(
        self, old_columns: Indices, transformed: Matrix, new_radii: Vector | float, inverse_map: InverseMap
    ) -> None:
        """Remove the columns ``old_columns``, and append ``transformed`` with the radii ``new_radii``.

        ``inverse_map`` maps coefficients of the appended columns to those of the removed columns.
        """
        X = self.design.X
        other_columns = np.delete(np.arange(X.shape[1]), old_columns)
        if not transformed.size:
            X = take_columns(X, other_columns)
        # Otherwise a dense array needs less memory.
        elif sparse.issparse(X) and len(other_columns) > transformed.shape[1] / 2:
            X = sparse.hstack([X[:, other_columns], sparse.csr_array(transformed)], format="csr")
        elif not len(other_columns):
            X = np.ascontiguousarray(transformed)
        else:
            X = np.hstack([_take_dense_columns(X, other_columns), transformed])

        def restore_coef(coef: Array) -> Array:
            full_coef = np.empty((*coef.shape[:-1], len(other_columns) + len(old_columns)))
            full_coef[..., other_columns] = coef[..., : len(other_columns)]
            full_coef[..., old_columns] = inverse_map(coef[..., len(other_columns) :])
            return full_coef

        self.design = replace(self.design, X=X)
        self.radii = np.append(self.radii[other_columns], np.broadcast_to(new_radii, transformed.shape[1]))
        self.inverse_maps.append(restore_coef)

    def _rotate_to_principal_axes(self, threat: DirectionsThreat) -> None:
        """Rotate the movable columns to the principal axes of ``threat``. Surplus columns become fixed."""
        lengths, axes = threat.principal_axes
        _, pivots = qr(axes[:, threat.movable], mode="r", pivoting=True)
        old_columns = threat.movable[pivots]
        reflectors = _HouseholderReflectors(*np.linalg.qr(axes[:, old_columns].T, mode="raw"))
        block = _take_dense_columns(self.design.X, old_columns)
        column_rms = compute_root_mean_squares(block, self.design.weight)
        transformed = reflectors.transform_rows(block)
        reflectors.zero_canceled_columns(transformed, column_rms, self.design.weight)
        self._replace_columns(
            old_columns,
            transformed,
            np.pad(lengths, (0, len(old_columns) - len(lengths))),
            reflectors.inverse_transform_coef,
        )

    def _compress_to_row_space(
        self, old_columns: Indices, column_rms: Vector, radius: float, use_pivoting: bool
    ) -> None:
        """Replace more than n columns with the same ``radius`` by n columns with the same span.

        ``use_pivoting`` selects the rank-revealing QR factorization.
        """
        # Sorting by decreasing scale lets QR preserve the relative accuracy of each column.
        old_columns = old_columns[np.argsort(-column_rms[old_columns])]
        block = _take_dense_columns(self.design.X, old_columns)
        if use_pivoting:
            (packed, tau), upper, pivots = qr(block.T, mode="raw", pivoting=True, check_finite=False)
            packed = packed.T
            transformed = upper.T[np.argsort(pivots)]
        else:
            packed, tau = np.linalg.qr(block.T, mode="raw")
            transformed = np.tril(packed[:, : len(block)])
        reflectors = _HouseholderReflectors(packed, tau)
        reflectors.zero_canceled_columns(transformed, column_rms[old_columns], self.design.weight)
        self._replace_columns(old_columns, transformed, radius, reflectors.inverse_transform_coef)

    def drop_empty_columns(self) -> None:
        """Remove the all-zero columns of a sparse X, but keep at least one movable column.

        Feature hashing and cross-validation on text data produce many such columns.
        """
        X = self.design.X
        is_empty = np.bincount(X.indices, minlength=X.shape[1]) == 0
        is_empty[self.radii.argmax()] = False
        old_columns = np.flatnonzero(is_empty)
        self._replace_columns(
            old_columns, np.empty((X.shape[0], 0)), 0.0, lambda _: np.zeros(len(old_columns))
        )

    def compress_fixed_columns(self, column_rms: Vector) -> None:
        """Replace more than n fixed columns by about n columns with the same span.

        The attack does not penalize fixed columns, so their numerical rank must be determined.
        """
        X = self.design.X
        n_rows = X.shape[0]
        old_columns = np.flatnonzero((self.radii == 0) & (column_rms > 0))
        if not sparse.issparse(X) or X.nnz >= MAX_SPARSE_DENSITY * n_rows * len(old_columns):
            self._compress_to_row_space(old_columns, column_rms, 0.0, use_pivoting=True)
            return
        # With XXᵀ = UΛUᵀ, the new columns are U√Λ. Columns of much larger scale would dominate XXᵀ, so they
        # are left unchanged.
        old_columns = old_columns[np.argsort(-column_rms[old_columns])]
        old_columns = old_columns[
            column_rms[old_columns] <= _MAX_SCALE_RATIO * column_rms[old_columns[n_rows]]
        ]
        submatrix = X[:, old_columns]
        eigenvalues, vectors = np.linalg.eigh(compute_gram(submatrix.T, np.ones(len(old_columns))))
        is_nonzero = eigenvalues > _CANCELLATION_RTOL * eigenvalues[-1]
        singular_values = np.sqrt(eigenvalues[is_nonzero])
        vectors = vectors[:, is_nonzero]
        self._replace_columns(
            old_columns,
            vectors * singular_values,
            0.0,
            lambda coef: (coef / singular_values) @ vectors.T @ submatrix,
        )

    def compress_equal_radius_columns(self) -> bool:
        """Replace the columns of a wide, dense X that have the median radius by n columns.

        Their optimal coefficients lie in the row space of X. The reduction costs about as much as one simple
        solve, so it applies only if most columns have that radius, as under an ℓ₂ ball. Return whether the
        design changed.
        """
        X = self.design.X
        radius = float(np.median(self.radii))
        if sparse.issparse(X) or (radius > 0 and self.norm != 2):
            return False
        equal_radius_columns = np.flatnonzero(np.abs(self.radii - radius) <= _RADIUS_RTOL * radius)
        n_remaining = X.shape[1] - len(equal_radius_columns) + X.shape[0]
        if _MIN_COMPRESSION_RATIO * n_remaining > X.shape[1]:
            return False
        self._compress_to_row_space(
            equal_radius_columns, compute_root_mean_squares(X, self.design.weight), radius, use_pivoting=False
        )
        return True
