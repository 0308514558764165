"""The box of feature values that an attacker can reach from each row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from fastadv._types import Array, Indices


def stack_rows(tables: Sequence[Any]) -> Any:
    """Concatenate the rows of arrays and CSR matrices. The result is sparse if any of them is."""
    if any(map(sparse.issparse, tables)):
        return sparse.vstack([sparse.csr_array(table) for table in tables], format="csr")
    return np.vstack(tables)


@dataclass(frozen=True, eq=False)
class RowBoxes:
    """The boxes of specific rows at one ε, which need not be a function of those rows' features.

    The two tables have shape (n_rows, n_columns). They are dense, except in ``RowBlock.boxes`` of a sparse X.
    """

    n_features: int
    columns: Indices  # the ascending indices of the features that can change
    center_offsets: Any  # the centers minus the unperturbed features
    half_widths: Any  # divided by ε, as radii are. At ε = 0 they are those of ε = 1.

    @classmethod
    def concatenate(cls, parts: Sequence[RowBoxes]) -> RowBoxes:
        """Join the rows of ``parts``, which have the same columns."""
        center_offsets = stack_rows([part.center_offsets for part in parts])
        half_widths = stack_rows([part.half_widths for part in parts])
        return replace(parts[0], center_offsets=center_offsets, half_widths=half_widths)

    def expand_columns(self, columns: Indices) -> RowBoxes:
        """Return the same dense boxes with entries for ``columns``, a sorted superset of ``self.columns``."""
        tables = np.zeros((2, len(self.half_widths), len(columns)))
        tables[:, :, np.searchsorted(columns, self.columns)] = self.center_offsets, self.half_widths
        return RowBoxes(self.n_features, columns, tables[0], tables[1])

    def convert(self, function: Any) -> RowBoxes:
        """Apply ``function`` to both tables."""
        return RowBoxes(
            self.n_features, self.columns, function(self.center_offsets), function(self.half_widths)
        )

    def take_rows(self, rows: Indices | slice) -> RowBoxes:
        return self.convert(lambda table: table[rows])

    def compute_shifts(self, coef: Array) -> tuple[Array, Array]:
        """Return center_offsets·θ and half_widths·|θ| for ``coef``, (n_features,) or (n_models, n_features).

        The results have shape (n_rows,) or (n_rows, n_models).
        """
        movable_coef = coef[..., self.columns].T
        return self.center_offsets @ movable_coef, self.half_widths @ np.abs(movable_coef)
