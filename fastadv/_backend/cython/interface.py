"""The type annotations of the compiled kernels. protocol.py describes their arguments."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fastadv._backend.interpolation import NodeSums
from fastadv._backend.matrix_products import L2Series
from fastadv._backend.protocol import (
    L2Batch,
    L2Candidates,
    LassoBatch,
    LossSums,
    RidgeBatch,
    RidgeCandidates,
    TableauLike,
)
from fastadv._types import Array, Indices, Matrix, Vector

type FloatArray = NDArray[np.float32] | NDArray[np.float64]


class Kernels(Protocol):
    """The functions of loops.pxi, compiled for one instruction set. Each is documented in its .pxi file."""

    MAX_TILE_FOLD_SIZE: int  # the largest fold that the vectorized kernels solve
    FOLDS_PER_TILE: int  # the number of folds that they solve together
    MIN_RELATIVE_NORM_SQ: float  # a smaller ‖b⁻‖²/‖b‖² is dominated by cancellation error
    MIN_RELATIVE_PIVOT: float  # the same bound for a pivot divided by its diagonal entry

    def add_shifted_sums(
        self, rows: FloatArray, weight: Vector | None, origin: Vector, out: Vector
    ) -> None: ...

    def center_rows(
        self,
        rows: FloatArray,
        scales: Vector | None,
        origin: Vector,
        offset: Vector,
        out: Matrix,
        first_column: int,
    ) -> None: ...

    def compute_fold_grams(self, coords: Matrix, factors: Vector, fold_size: int) -> Array: ...

    def sum_test_losses(self, residuals: Matrix, max_shifts: Matrix, sqrt_weight: Matrix) -> LossSums: ...

    def evaluate_ridge_folds(
        self, batch: RidgeBatch, candidates: RidgeCandidates, out: Matrix | None
    ) -> LossSums: ...

    def evaluate_l2_folds(
        self, batch: L2Batch, candidates: L2Candidates, residuals: Matrix, row_results: Array | None
    ) -> LossSums: ...

    def evaluate_ridge_nodes(
        self,
        batch: RidgeBatch,
        candidates: RidgeCandidates,
        node_sums: NodeSums,
        node_indices: Indices,
        out: Matrix | None,
    ) -> LossSums: ...

    def solve_series_roots(
        self,
        batch: L2Batch,
        series: L2Series,
        node_sums: NodeSums,
        node_indices: Indices,
        residuals: Matrix,
        out: Array,
    ) -> None: ...

    def solve_lasso_tableau(
        self, tableau: TableauLike, max_pivots: int
    ) -> tuple[Vector, Vector, float, bool]: ...

    def solve_lasso_folds(
        self, tableau: TableauLike, batch: LassoBatch, residuals: Vector, out: Matrix, coefs: Matrix | None
    ) -> None: ...
