"""Estimate a threat of directions from the same samples measured on two instruments.

The drifts δᵢ are the differences of the k pairs. Let rᵢ be δᵢ minus its projection on the other drifts, C the
orthonormal discrete cosine transform (DCT), and P the smoothed mean of (Crᵢ)². The directions are δᵢ/√k,
followed by the rows of diag(√P)C, which model the drift outside the span of the pairs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from scipy.fft import dct, idct
from scipy.ndimage import convolve1d

from fastadv._data.tables import iter_row_slices, to_dense, to_table
from fastadv._linalg.limits import check_memory
from fastadv._threat.parsing import align_to_columns, has_directions, read_labels_and_values
from fastadv._types import Matrix, TableLike
from fastadv._validation.arrays import to_numeric_array
from fastadv._validation.devices import copy_arguments_to_host
from fastadv._validation.frames import check_index_order, get_column_names, is_pandas, normalize_arrow
from fastadv._validation.parameters import check_finite

# A single pair cannot be held out, so this fraction of its drift replaces its held-out residual.
_SINGLE_PAIR_RESIDUAL_FRACTION = 0.1
# A singular value below this fraction of the largest is rounding error of the differences.
_RANK_RTOL = 1e-10
# A drift whose leverage exceeds this is linearly independent of the others.
_UNIT_LEVERAGE_THRESHOLD = 1 - 1e-9
# The power at a frequency is averaged with that of its two neighbors, since few pairs estimate it.
_SMOOTHING_KERNEL = np.full(3, 1 / 3)
# A fit holds about this many arrays of the threat's size: its copies and its singular vectors.
_THREAT_COPIES = 12
# The relative error within which a row is a cosine. It allows for a threat that was stored in float32.
_COSINE_RTOL = 1e-5
# Each fold of pairs costs a refit. Ten folds keep 90% of the pairs.
_MAX_PAIR_FOLDS = 10
# A fold without training pairs has no threat. A threat cannot be zero, so it is scaled by this instead.
_NEGLIGIBLE_SCALE = 1e-6


def _check_samples(table: Any, name: str) -> Matrix:
    """Return the argument ``name`` as a finite, nonempty 2-D array."""
    rows = np.atleast_2d(to_dense(to_numeric_array(table, name)))
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"{name} must be a table of at least one row and one column, got {rows.shape}.")
    return check_finite(rows, name)


def _compute_distinct_drifts(first: Matrix, second: Matrix) -> Matrix:
    """Return ``second - first`` without repeated pairs, whose held-out residuals would be zero."""
    _, first_indices = np.unique(np.hstack([first, second]), axis=0, return_index=True)
    return (second - first)[np.sort(first_indices)]


def _compute_held_out_residuals(drifts: Matrix) -> Matrix:
    """Return each row of ``drifts`` minus its projection on the other rows.

    Row i of the transposed pseudo-inverse, p, is orthogonal to every other drift and has p·δᵢ = 1, unless
    the others span δᵢ. So the residual is p / ‖p‖².
    """
    if len(drifts) == 1:
        return _SINGLE_PAIR_RESIDUAL_FRACTION * drifts
    dual_basis = np.linalg.pinv(drifts, rtol=_RANK_RTOL).T
    is_independent = np.vecdot(dual_basis, drifts) > _UNIT_LEVERAGE_THRESHOLD
    residuals = np.zeros_like(drifts)
    residuals[is_independent] = dual_basis[is_independent] / np.square(dual_basis[is_independent]).sum(
        axis=1, keepdims=True
    )
    return residuals


def _build_threat(drifts: Matrix) -> Matrix:
    """Stack ``drifts`` over √pairs and diag(√P)C, with no temporary of the result's size."""
    n_pairs, n_features = drifts.shape
    power = np.square(dct(_compute_held_out_residuals(drifts), norm="ortho")).mean(axis=0)
    power = convolve1d(power, _SMOOTHING_KERNEL, mode="nearest")
    threat = np.zeros((n_pairs + n_features, n_features))
    threat[:n_pairs] = drifts / np.sqrt(n_pairs)
    cosines = threat[n_pairs:]
    np.fill_diagonal(cosines, np.sqrt(power))
    for rows in iter_row_slices(*cosines.shape):
        cosines[rows] = idct(cosines[rows], norm="ortho")
    return threat


def _are_cosines(rows: Matrix) -> bool:
    """Return whether row j of the square ``rows`` is a multiple of the DCT's j-th cosine."""
    spectra = dct(rows, norm="ortho")
    np.fill_diagonal(spectra, 0)
    return bool(np.linalg.norm(spectra) <= _COSINE_RTOL * np.linalg.norm(rows))


@dataclass(frozen=True, eq=False)
class DriftPairs:
    """The differences of the pairs in a ``drift_threat``, over the columns named by ``labels``.

    They are read from the array itself, so they survive scaling, cloning and storage in any format.
    """

    drifts: Matrix
    labels: list[Any] | None

    @classmethod
    def from_threat(cls, threat: Any) -> Self | None:
        """Return None unless the user's ``threat`` has the layout that ``drift_threat`` returns."""
        if not has_directions(threat):
            return None
        labels, values = read_labels_and_values(threat)
        n_pairs = len(values) - values.shape[1]
        if n_pairs < 1 or not values[:n_pairs].any() or not _are_cosines(values[n_pairs:]):
            return None
        return cls(np.sqrt(n_pairs) * values[:n_pairs], labels)

    def align_columns(self, directions: Matrix, X: Any) -> Matrix:
        """Reorder ``directions`` from the threat's columns to X's."""
        return align_to_columns(self.labels, directions, to_table(X).shape[1], get_column_names(X))

    def split(self) -> Iterator[tuple[Matrix, Matrix]]:
        """Yield the threat of the other pairs and the held-out drifts, for each fold that has any drift."""
        n_pairs = len(self.drifts)
        for test in np.array_split(np.arange(n_pairs), min(n_pairs, _MAX_PAIR_FOLDS)):
            training_drifts = np.delete(self.drifts, test, axis=0)
            if self.drifts[test].any():
                if not training_drifts.any():
                    training_drifts = _NEGLIGIBLE_SCALE * self.drifts
                yield _build_threat(training_drifts), self.drifts[test]


def _to_frame_like(table: Any, values: Matrix) -> Any:
    """Return ``values`` as a data frame of the same library, and with the same columns, as ``table``."""
    if is_pandas(table):
        return type(table)(values, columns=table.columns)
    frame = nw.from_native(normalize_arrow(table), eager_only=True)
    return nw.from_numpy(values, schema=frame.columns, backend=frame.implementation).to_native()


@copy_arguments_to_host
def drift_threat(first: TableLike, second: TableLike) -> Any:
    """Make a threat from the same few samples, measured on two instruments.

    A model can be orthogonal to a few differences, and its loss under them then underestimates the effect
    of drift on a new sample. So the threat also models drift outside their span. Each pair is held out in
    turn, and its residual from the other pairs estimates the power spectrum of that drift along the columns.

    Parameters
    ----------
    first : array or data frame of shape (pairs, features)
        The samples on one instrument. The columns should be in their natural order, as in a spectrum.
    second : array or data frame of shape (pairs, features)
        The same samples, in the same order, on the other. No labels are needed.

    Returns
    -------
    ndarray or data frame of shape (pairs + features, features)
        Directions, for ``threat``: the differences over √pairs, and then a cosine for each frequency.
        A repeated pair counts once. If ``first`` is a frame, this is one with the same columns.

    Raises
    ------
    ValueError
        If a fit against the threat, which holds about 12 arrays of its size, would exceed the memory.

    Examples
    --------
    >>> from fastadv import drift_threat
    >>> drift_threat([[1.0, 2.0, 3.0], [2.0, 2.0, 1.0]], [[1.1, 2.1, 3.2], [2.1, 2.2, 1.1]]).shape
    (5, 3)
    """
    first_samples = _check_samples(first, "first")
    second_samples = _check_samples(second, "second")
    if first_samples.shape != second_samples.shape:
        raise ValueError(
            "first and second must be paired, but have shapes "
            f"{first_samples.shape} and {second_samples.shape}."
        )
    names = get_column_names(first)
    if names is not None and get_column_names(second) not in (None, names):
        raise ValueError("first and second must have the same columns, in the same order.")
    check_index_order(first, second=second)
    n_pairs, n_features = first_samples.shape
    check_memory(
        _THREAT_COPIES * (n_pairs + n_features) * n_features,
        f"A fit against the drift_threat of {n_features:,} columns (bin the columns to reduce it)",
    )
    drifts = _compute_distinct_drifts(first_samples, second_samples)
    if not drifts.any():
        raise ValueError("first and second are equal, so they show no drift.")

    threat = _build_threat(drifts)
    return threat if names is None else _to_frame_like(first, threat)
