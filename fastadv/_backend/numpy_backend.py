"""The back end for rows in host memory: NumPy's matrix products and the compiled kernels."""

import os
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from scipy import sparse

from fastadv._backend.cython.cpu import get_instruction_sets
from fastadv._backend.interpolation import NodeSums
from fastadv._backend.matrix_products import compute_ridge_residuals, make_l2_series
from fastadv._backend.parallel import get_workspace
from fastadv._backend.protocol import (
    FoldRoute,
    L2Batch,
    L2Candidates,
    LassoBatch,
    LossSums,
    RidgeBatch,
    RidgeCandidates,
    TableauLike,
)
from fastadv._types import Array, Indices, Mask, Matrix, Vector

if TYPE_CHECKING:
    from fastadv._backend.cython.interface import Kernels

# Measured costs for one fold and one candidate, in multiply-adds of a large matrix product.
_RIDGE_KERNEL_COST = 4  # per eigenvalue or node
_L2_KERNEL_COST = 44  # per eigenvalue
_KERNEL_FOLD_OVERHEAD = 16  # the kernels' fixed cost, as a number of eigenvalues
_RIDGE_PRODUCT_OVERHEAD = 120  # the elementwise steps after the products
_SERIES_COST_PER_NODE = 45
_SERIES_ROOT_COST = 600
# The cost of squaring one coordinate, and that of one eigenvalue in a candidate's tables for the series.
_SQUARE_COST = 25
_SERIES_TABLE_COST = 500
# The kernels need less memory and never reject a fold, so products must be this many times faster.
_MIN_PRODUCT_SPEEDUP = 2
# A pass with less work takes under ten milliseconds, and would lose its gain to Python's overhead.
_MIN_PRODUCT_WORK = 2.5e8
# At a lower rank the fixed cost of single-row folds exceeds half of the kernels', so no nodes are computed.
_MIN_PRODUCT_RANK = 32
# Inverting a group's system halves the time once this many candidates share it, or half as many as it has
# rows. Against the vectorized kernels for small groups, it also needs this rank.
_MIN_CANDIDATES_PER_SYSTEM = 16
_MIN_RANK_FOR_SMALL_GROUPS = 128
# A candidate with rejected folds is tried again with this many terms, which reach to max|δu| = 0.2.
_RETRY_TERM_COUNT = 18


@cache
def get_kernels() -> Kernels:
    """Return the build that the environment variable FASTADV_KERNELS names, or else the fastest one."""
    available = get_instruction_sets()
    name = os.environ.get("FASTADV_KERNELS") or available[-1]
    if name not in available:
        raise ValueError(f"FASTADV_KERNELS is {name!r}, but this processor runs only {available}.")
    return cast("Kernels", import_module(f"fastadv._backend.cython.loops_{name}"))


def to_float_array(X: Any) -> Any:
    """Return ``X`` as a dense, aligned float32 or float64 array. A converted copy is in a workspace."""
    if sparse.issparse(X):
        X = X.toarray()
    if X.dtype in (np.float32, np.float64) and X.flags.aligned:
        return X
    # Arrays that were received over a network are often unaligned.
    out = get_workspace("floats", *X.shape)
    out[:] = X
    return out


def _estimate_product_costs(
    candidates: RidgeCandidates, n_rows: int, is_attacked: bool, node_sum_fraction: float
) -> dict[FoldRoute, float]:
    """Estimate the cost per fold and candidate of each route by matrix products, for single-row folds."""
    n_candidates = len(candidates.penalties)
    rank = len(candidates.eigenvalues)
    n_nodes = len(candidates.interpolation.nodes)
    squares_cost = _SQUARE_COST * rank / n_candidates
    sums_per_candidate = (len(np.unique(candidates.target_indices)) + 1) / n_candidates
    node_sum_cost = squares_cost + candidates.interpolation.work_per_target * sums_per_candidate
    node_sum_cost *= node_sum_fraction
    if is_attacked:  # without nodes, the series costs over half as much as the kernel
        series_cost = _SERIES_COST_PER_NODE * n_nodes + _SERIES_ROOT_COST + _SERIES_TABLE_COST * rank / n_rows
        return {FoldRoute.INTERPOLATION: node_sum_cost + series_cost}
    products_per_candidate = 1 + len(np.unique(candidates.penalties)) / n_candidates
    return {
        FoldRoute.PRODUCTS: squares_cost + products_per_candidate * rank + _RIDGE_PRODUCT_OVERHEAD,
        FoldRoute.INTERPOLATION: node_sum_cost + _RIDGE_KERNEL_COST * n_nodes + _RIDGE_PRODUCT_OVERHEAD,
    }


def _are_group_systems_shared(candidates: RidgeCandidates, fold_size: int) -> bool:
    """Return whether enough ridge ``candidates`` share each penalty to pay for inverting its systems."""
    if (
        fold_size <= get_kernels().MAX_TILE_FOLD_SIZE
        and len(candidates.eigenvalues) < _MIN_RANK_FOR_SMALL_GROUPS
    ):
        return False
    candidates_per_penalty = len(candidates.penalties) / len(np.unique(candidates.penalties))
    return candidates_per_penalty >= max(_MIN_CANDIDATES_PER_SYSTEM, fold_size / 2)


def _get_node_sums(batch: RidgeBatch, candidates: RidgeCandidates) -> tuple[NodeSums, Indices]:
    """Return the cached or newly computed node sums, and each candidate's index among their targets."""
    if batch.node_sums is not None:
        return batch.node_sums, candidates.target_indices
    targets, node_indices = np.unique(candidates.target_indices, return_inverse=True)
    node_sums = candidates.interpolation.compute_node_sums(batch.coords, candidates.cross_products[targets])
    return node_sums, node_indices


def _try_ridge_products(batch: RidgeBatch, candidates: RidgeCandidates) -> Matrix | None:
    """Return stage 1's held-out residuals by matrix products, or None if the kernels must compute them."""
    try:
        residuals = compute_ridge_residuals(np, batch, candidates)
    except np.linalg.LinAlgError:  # a group's system is singular
        return None
    # The kernels test a group's precision more sharply, which can save a refit.
    is_rejected = len(batch.sqrt_weight) > 1 and np.isnan(residuals).any()
    return None if is_rejected else np.ascontiguousarray(residuals)


@np.errstate(all="ignore")  # from the folds that are rejected
def _solve_interpolated_l2_folds(
    rows: RidgeBatch, ridge: RidgeCandidates, batch: L2Batch, candidates: L2Candidates, out: Array
) -> Mask:
    """Fill ``out`` as ``row_results``: by the series, then by a longer one, then by the fused kernel.

    Return the mask of the folds whose stage 1 needs a refit. If stage 2 does, the norm is NaN.
    """
    kernels = get_kernels()
    node_sums, node_indices = _get_node_sums(rows, ridge)
    residuals = get_workspace("residuals", *out.shape[1:])
    _, needs_refit = kernels.evaluate_ridge_nodes(rows, ridge, node_sums, node_indices, residuals)
    if "series" not in candidates.cache:
        candidates.cache["series"] = make_l2_series(candidates, interpolated=ridge)
    series = candidates.cache["series"]
    kernels.solve_series_roots(batch, series, node_sums, node_indices, residuals, out)

    indices = np.flatnonzero((np.isnan(out[1]) & ~needs_refit).any(axis=1))
    if not indices.size:
        return needs_refit
    retried = replace(ridge, target_indices=ridge.target_indices[indices], penalties=ridge.penalties[indices])
    series = make_l2_series(candidates.select(indices), _RETRY_TERM_COUNT, retried)
    results = np.empty((3, len(indices), out.shape[2]))
    kernels.solve_series_roots(batch, series, node_sums, node_indices[indices], residuals[indices], results)
    out[:, indices] = results

    is_rejected = np.isnan(out[1]) & ~needs_refit
    for index in np.flatnonzero(is_rejected.any(axis=1)):
        folds = np.flatnonzero(is_rejected[index])
        results = np.empty((3, 1, len(folds)))
        candidate = candidates.select(np.array([index]))
        _, is_imprecise = kernels.evaluate_l2_folds(
            batch.select_folds(folds), candidate, residuals[None, index, folds], results
        )
        results[1, 0, is_imprecise] = np.nan
        out[:, index, folds] = results[:, 0]
    return needs_refit


@dataclass(frozen=True)
class NumpyBackend:
    """Implements ``Backend``, which documents the methods.

    It holds no state, so that each Dask worker selects the kernels for its own processor.
    """

    @property
    def max_tile_fold_size(self) -> int:
        return get_kernels().MAX_TILE_FOLD_SIZE

    @property
    def folds_per_tile(self) -> int:
        return get_kernels().FOLDS_PER_TILE

    def sum_shifted_rows(self, parts: list[Any], weight: Vector | None, origin: Vector) -> Vector:
        sums = np.zeros(len(origin))
        column = 0
        for part in parts:
            if part.shape[1]:
                get_kernels().add_shifted_sums(part, weight, origin[column:], sums[column:])
            column += part.shape[1]
        return sums

    def center_rows(
        self, parts: list[Any], origin: Vector, offset: Vector, row_scales: Vector | None, use_workspace: bool
    ) -> Matrix:
        shape = (parts[0].shape[0], len(origin))
        out = get_workspace("centered", *shape) if use_workspace else np.empty(shape)
        column = 0
        for part in parts:
            if part.shape[1]:
                rows = to_float_array(part)
                get_kernels().center_rows(rows, row_scales, origin[column:], offset[column:], out, column)
            column += part.shape[1]
        return out

    def project_rows(self, table: Matrix, rows: Matrix, workspace_name: str | None = None) -> Matrix:
        out = None if workspace_name is None else get_workspace(workspace_name, len(table), len(rows))
        return np.matmul(table, rows.T, out=out)

    def predict_rows(self, X: Any, coef: Matrix) -> Matrix:
        if not sparse.issparse(X):
            X = X.astype(np.float64, copy=False)
        return X @ coef.T

    def compute_fold_grams(self, coords: Matrix, factors: Vector, fold_size: int) -> Array:
        return get_kernels().compute_fold_grams(coords, factors, fold_size)

    def sum_test_losses(self, residuals: Matrix, max_shifts: Matrix, sqrt_weight: Matrix) -> LossSums:
        return get_kernels().sum_test_losses(residuals, max_shifts, sqrt_weight)

    def choose_fold_route(
        self,
        candidates: RidgeCandidates,
        n_rows: int,
        fold_size: int,
        is_attacked: bool,
        node_sum_fraction: float,
    ) -> FoldRoute:
        rank = len(candidates.eigenvalues)
        kernel_cost = (_L2_KERNEL_COST if is_attacked else _RIDGE_KERNEL_COST) * (
            rank + _KERNEL_FOLD_OVERHEAD
        )
        if kernel_cost * fold_size * n_rows * len(candidates.penalties) < _MIN_PRODUCT_WORK:
            return FoldRoute.KERNELS
        if fold_size > 1:
            is_shared = not is_attacked and _are_group_systems_shared(candidates, fold_size)
            return FoldRoute.PRODUCTS if is_shared else FoldRoute.KERNELS
        if rank < _MIN_PRODUCT_RANK:
            return FoldRoute.KERNELS
        costs = _estimate_product_costs(candidates, n_rows, is_attacked, node_sum_fraction)
        costs[FoldRoute.KERNELS] = kernel_cost / _MIN_PRODUCT_SPEEDUP
        return min(costs, key=costs.__getitem__)

    def evaluate_ridge_folds(
        self, batch: RidgeBatch, candidates: RidgeCandidates, out: Matrix | None
    ) -> LossSums:
        if candidates.route is FoldRoute.INTERPOLATION:
            return get_kernels().evaluate_ridge_nodes(
                batch, candidates, *_get_node_sums(batch, candidates), out
            )
        residuals = _try_ridge_products(batch, candidates) if candidates.route is FoldRoute.PRODUCTS else None
        if residuals is None:
            return get_kernels().evaluate_ridge_folds(batch, candidates, out)
        if out is not None:
            out[:] = residuals
        return self.sum_test_losses(residuals, np.zeros((len(residuals), 1)), batch.sqrt_weight)

    def evaluate_l2_folds(
        self,
        rows: RidgeBatch,
        ridge: RidgeCandidates,
        batch: L2Batch,
        candidates: L2Candidates,
        row_results: Array | None,
    ) -> LossSums:
        shape = (len(ridge.penalties), rows.row_ids.size)
        if ridge.route is FoldRoute.INTERPOLATION:
            results = np.empty((3, *shape)) if row_results is None else row_results
            ridge_needs_refit = _solve_interpolated_l2_folds(rows, ridge, batch, candidates, results)
            max_shifts = candidates.epsilons[:, None] * results[1]
            sums, needs_refit = self.sum_test_losses(results[0], max_shifts, batch.sqrt_weight)
        else:
            residuals = get_workspace("residuals", *shape)
            _, ridge_needs_refit = self.evaluate_ridge_folds(rows, ridge, residuals)
            sums, needs_refit = get_kernels().evaluate_l2_folds(batch, candidates, residuals, row_results)
        return sums, ridge_needs_refit | needs_refit

    def solve_lasso_folds(
        self, tableau: TableauLike, batch: LassoBatch, residuals: Vector, out: Matrix, coefs: Matrix | None
    ) -> None:
        get_kernels().solve_lasso_folds(tableau, batch, residuals, out, coefs)


NUMPY_BACKEND = NumpyBackend()
