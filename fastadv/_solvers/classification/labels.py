"""The weighted labels that the classification solvers take, and the solution that they return."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastadv._data.rows import InMemoryRows
from fastadv._types import Array, Indices, Matrix, Vector


def get_class_indices(rows: InMemoryRows) -> Indices:
    """Return each row's class index, shape (n_rows,), with −1 where ``rows.y`` is NaN."""
    return np.nan_to_num(rows.y[:, 0], nan=-1).astype(np.intp)


@dataclass(frozen=True)
class WeightedLabels:
    """The terms of a classification loss. Each is a label: a row of X, a class and a positive weight.

    The arrays have shape (n_labels,), and every class occurs at least once. With hard labels there is one
    label per row and ``row_index`` is None. A row with a soft label has one label per class, and
    ``row_index`` then holds each label's row, in ascending order.
    """

    class_index: Indices
    weight: Vector
    row_index: Indices | None = None

    @classmethod
    def from_soft_labels(cls, weights: Matrix) -> WeightedLabels:
        """Create one label per nonzero entry of ``weights`` (n_rows, n_classes), which has no zero row."""
        row_index, class_index = np.nonzero(weights)
        return cls(class_index, weights[row_index, class_index], row_index)

    @cached_property
    def class_weight_sums(self) -> Vector:
        """The total weight of each class, shape (n_classes,)."""
        return np.asarray(np.bincount(self.class_index, self.weight), np.float64)

    @cached_property
    def _row_starts(self) -> Indices:
        return np.flatnonzero(np.diff(np.asarray(self.row_index), prepend=-1))

    def expand_rows(self, row_values: Array) -> Array:
        """Map ``row_values`` (..., n_rows) to (..., n_labels) by giving each label its row's value."""
        return row_values if self.row_index is None else row_values.take(self.row_index, axis=-1)

    def sum_by_row(self, label_values: Array) -> Array:
        """Map ``label_values`` (..., n_labels) to (..., n_rows) by summing over each row's labels."""
        return (
            label_values
            if self.row_index is None
            else np.add.reduceat(label_values, self._row_starts, axis=-1)
        )


class CertifiedSolution(NamedTuple):
    """A fitted model, its relative duality gap and its number of Newton iterations.

    ``coef`` has shape (n_classes, n_features), or (1, n_features) for two classes.
    """

    coef: Matrix
    intercept: Vector
    gap: float
    n_iter: int
