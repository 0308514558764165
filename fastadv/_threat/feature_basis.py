"""Choose the features in which a box fits the reachable set of a row most tightly.

Training bounds the change in a prediction by Σₖ hₖ|θₖ|, as if each feature varied independently. That is too
high if one raw column drives several features whose effects cancel, such as adjacent bins, or x and x². The
bound depends on the basis, while the set of models does not. So the outputs φ of each such column are
replaced by combinations Φ = φB, which are chosen from the increments of φ between a row's candidate values.

- Ordered bins and B-splines become cumulative sums Φₖ = Σ_{l≥k} φₗ, whose coefficients are θₖ − θₖ₋₁. These
  are monotone in the raw value, so the bound is exact wherever the model is monotone.
- For any other outputs, the coefficients become the effects of a few extreme increments, of which the others
  are combinations with small weights. These are the slopes near the ends of the range for a polynomial, the
  slope in each group for an interaction with a flag, and the effects of single level changes for a ``Swap``.
"""

from typing import Any

import numpy as np
from scipy import linalg, sparse

from fastadv._data.tables import get_column_values, replace_columns, to_dense, to_table
from fastadv._threat.candidates import ColumnCandidates
from fastadv._types import Indices, Matrix
from fastadv._validation.arrays import to_numeric_array
from fastadv._validation.frames import is_frame

# Below this relative size, an increment, a singular value or the range of a feature is rounding error. It
# allows for outputs in float32.
_ROUNDING_RTOL = 1e-6
# An increment replaces a selected one only if the determinant grows by this factor, so that the search ends.
_MIN_VOLUME_GAIN = 1.01
# A column with more outputs keeps them, since the selection of increments has cubic cost.
_MAX_COLUMN_OUTPUTS = 256


def change_basis(output: Any, basis: sparse.csr_array | None) -> Any:
    """Return ``output @ basis`` in the container of the transformer's ``output``. None is the identity."""
    if basis is None:
        return output
    features = to_numeric_array(output, "The transformer's output") @ basis
    if is_frame(output):
        return replace_columns(to_table(output), np.arange(basis.shape[1]), to_dense(features))
    return features


def _compute_increments(candidates: ColumnCandidates, outputs: Indices) -> Matrix:
    """Return the distinct changes of ``outputs`` to another level, or up to a row's next candidate value."""
    increments = candidates.changes[:, outputs]
    if candidates.trace is not None:
        values = candidates.values.copy()
        values[candidates.starts] = candidates.trace.column.values
        order = np.lexsort((values, candidates.rows))
        increments = np.diff(increments[order], axis=0)[np.diff(candidates.rows) == 0]
    return np.unique(increments, axis=0)


def _are_monotone(increments: Matrix, magnitudes: Matrix) -> bool:
    """Return whether each column of ``increments`` has one sign, up to the rounding of ``magnitudes``."""
    minority_sizes = np.minimum(increments.max(axis=0), -increments.min(axis=0))
    return bool(np.all(minority_sizes <= _ROUNDING_RTOL * magnitudes.max(axis=0)))


def _find_cumulative_basis(increments: Matrix) -> Matrix | None:
    """Return the cumulative sums that make outputs monotone which are not, or None if there are none."""
    if _are_monotone(increments, np.abs(increments)):
        return None
    n_outputs = increments.shape[1]
    # Bins and B-splines sum to 1. If a later step has scaled them, the null vector undoes the scales.
    null_vectors = linalg.null_space(np.linalg.qr(increments, mode="r"), rcond=_ROUNDING_RTOL).T
    all_weights = [np.ones(n_outputs), *null_vectors[:1]]
    suffix_sums = np.tri(n_outputs)
    for weights in all_weights:
        relative_weights = weights / weights[np.abs(weights).argmax()]
        for sums in suffix_sums, suffix_sums.T:  # prefix sums are for a basis without its last function
            basis = relative_weights[:, None] * sums
            if relative_weights.min() > _ROUNDING_RTOL and _are_monotone(
                increments @ basis, np.abs(increments) @ basis
            ):
                return basis
    return None


def _select_extreme_rows(matrix: Matrix) -> Indices:
    """Return rows of ``matrix``, which has full column rank, whose determinant is locally maximal."""
    orthonormal, _ = np.linalg.qr(matrix)
    selected = linalg.qr(orthonormal.T, mode="r", pivoting=True)[1][: matrix.shape[1]]
    while True:
        # Replacing a selected row by another multiplies the determinant by its weight in that other row.
        weights = np.abs(orthonormal @ np.linalg.inv(orthonormal[selected]))
        row, position = np.unravel_index(weights.argmax(), weights.shape)
        if weights[row, position] < _MIN_VOLUME_GAIN:
            return np.sort(selected)
        selected[position] = row


def _find_extreme_basis(increments: Matrix) -> Matrix:
    """Return the basis in which each extreme increment changes one feature. The other features are fixed."""
    scales = np.abs(increments).max(axis=0)
    scaled = increments / scales
    triangle, pivots = linalg.qr(scaled, mode="r", pivoting=True)
    diagonal = np.abs(triangle.diagonal())
    independent = np.sort(pivots[: np.count_nonzero(diagonal > _ROUNDING_RTOL * diagonal[0])])
    inverse = np.eye(len(scales))
    inverse[independent] = scaled[_select_extreme_rows(scaled[:, independent])]
    basis = np.linalg.inv(inverse) / scales[:, None]
    # A largest weight of 1 keeps each feature on the scale of the outputs, to which the penalty applies.
    return basis / basis[np.abs(basis).argmax(axis=0), np.arange(len(basis))]


def choose_basis(
    columns: list[ColumnCandidates], output: Any, has_intercept: bool
) -> sparse.csr_array | None:
    """Return B for the transformer's ``output``, or None if no movable column has several outputs.

    No two of those ``columns`` may share an output. If the model ``has_intercept``, a constant feature, such
    as the sum of all bins, is replaced by zero, so that no estimator can fit its rounding error.
    """
    basis = sparse.eye_array(output.shape[1], format="lil")
    is_identity = True
    for candidates in columns:
        outputs = np.flatnonzero(candidates.changes.any(axis=0))
        if not 1 < len(outputs) <= _MAX_COLUMN_OUTPUTS:
            continue
        increments = _compute_increments(candidates, outputs)
        block = None if candidates.trace is None else _find_cumulative_basis(increments)
        if block is None:
            block = _find_extreme_basis(increments)
        if has_intercept:
            values = to_dense(get_column_values(output, outputs))
            magnitudes = np.ptp(values, axis=0) @ np.abs(block)
            block[:, np.ptp(values @ block, axis=0) < _ROUNDING_RTOL * magnitudes] = 0
        basis[np.ix_(outputs, outputs)] = block
        is_identity = False
    return None if is_identity else basis.tocsr()
