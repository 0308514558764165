"""Compute Σᵢ f(ρᵢ²)·kᵢkᵢᵀ for many functions f, from one pass over the columns kᵢ of a wide matrix.

ρᵢ is the threat's radius for feature i. The dual ℓ₂ solver needs f = 1/(x + ρ²) and its square, for many x ≥
0. As functions of log ρ² these have no pole within π of the real axis, so polynomials of low degree
approximate them well. The features are sorted into bins of log ρ², and within a bin f is replaced by its
interpolant at a few Chebyshev nodes. The sum is then Σₖ f(nodeₖ)·Gₖ, where the Gram matrix Gₖ weights each
kᵢkᵢᵀ by the Lagrange polynomial of node k and does not depend on f.

Each node costs one matrix product with the columns. So a bin is processed in blocks of features whose radii
are so close that fewer nodes suffice, and f at a block's nodes is interpolated from the bin's.
"""

import math
import operator
from functools import partial

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander

from fastadv._backend.parallel import ParallelExecutor, raise_if_cancelled
from fastadv._types import Indices, Matrix, Vector

# In log ρ². Wider bins need fewer nodes in total, but lose relative accuracy where f is small.
_MAX_BIN_WIDTH = 2.5
# −log of the interpolation's relative error.
_LOG_ACCURACY = 24
# Gₖ is stored only for a bin with this many features per node. Other features are multiplied for each f.
_MIN_FEATURES_PER_NODE = 3
# The stored Gₖ take at most this multiple of the columns' memory, or this many entries (64 MB) if larger.
_MAX_STORED_COPIES = 2
_MAX_STORED_ENTRIES = 1 << 23
# A block is large enough for efficient matrix products. Each bin has several tasks, for parallelism.
_FEATURES_PER_BLOCK = 320
_FEATURES_PER_TASK = 8192
_MIN_TASKS_PER_BIN = 2


def count_chebyshev_nodes(half_width: float) -> int:
    """Return the node count for a function with no pole within π of an interval of this ``half_width``."""
    if half_width == 0:
        return 1
    return math.ceil(_LOG_ACCURACY / math.asinh(math.pi / half_width))


def pack_lower(matrix: Matrix) -> Vector:
    """Return the lower triangle of a symmetric ``matrix``, row by row, as a vector."""
    return matrix[np.tri(len(matrix), dtype=bool)]


class _Interval:
    """The interval spanned by some ascending values of log ρ², and its Chebyshev nodes."""

    def __init__(self, log_radii_sq: Vector, n_extra_nodes: int = 0) -> None:
        self.center = (log_radii_sq[-1] + log_radii_sq[0]) / 2
        self.half_width = (log_radii_sq[-1] - log_radii_sq[0]) / 2
        n_nodes = count_chebyshev_nodes(self.half_width)
        points = chebpts1(n_nodes + n_extra_nodes if self.half_width else 1)
        self.nodes = self.center + self.half_width * points
        # Maps a function's values at the nodes to its coefficients in the basis of ``evaluate_basis``.
        self.to_basis = np.linalg.inv(2 + chebvander(points, len(points) - 1))

    def evaluate_basis(self, log_radii_sq: Vector) -> Matrix:
        """Return the basis polynomials at ``log_radii_sq``, with shape (n_points, n_nodes).

        They are Chebyshev polynomials plus 2. Being positive, they have square roots, so a sum weighted by
        one is a symmetric rank-k update.
        """
        points = np.clip((log_radii_sq - self.center) / (self.half_width or 1), -1, 1)
        return 2 + np.cos(np.outer(np.arccos(points), np.arange(len(self.nodes))))


def _compute_node_grams(
    columns: Matrix, features: Indices, log_radii_sq: Vector, bin_interval: _Interval
) -> Matrix:
    """Return the contribution of ``features`` to each packed Gₖ of their bin. ``log_radii_sq`` ascends."""
    rank = columns.shape[1]
    is_lower = np.tri(rank, dtype=bool)
    total = np.zeros((len(bin_interval.nodes), rank * (rank + 1) // 2))
    for indices in np.array_split(np.arange(len(features)), math.ceil(len(features) / _FEATURES_PER_BLOCK)):
        raise_if_cancelled()
        block_interval = _Interval(log_radii_sq[indices])
        block = columns[features[indices]]
        weighted = np.empty_like(block)
        sums = np.empty((len(block_interval.nodes), total.shape[1]))
        for k, sqrt_weights in enumerate(np.sqrt(block_interval.evaluate_basis(log_radii_sq[indices])).T):
            np.multiply(block, sqrt_weights[:, None], out=weighted)
            sums[k] = (weighted.T @ weighted)[is_lower]
        from_bin = (
            block_interval.to_basis
            @ bin_interval.evaluate_basis(block_interval.nodes)
            @ bin_interval.to_basis
        )
        total += from_bin.T @ sums
    return total


def _bin_features(log_radii_sq: Vector) -> list[Indices]:
    """Return each bin's feature indices by ascending radius, with the largest bin first."""
    order = np.argsort(log_radii_sq)
    n_bins = math.ceil(np.ptp(log_radii_sq) / _MAX_BIN_WIDTH)
    edges = np.linspace(log_radii_sq.min(), log_radii_sq.max(), n_bins + 1)[1:-1]
    bins = np.split(order, np.searchsorted(log_radii_sq[order], edges))
    return sorted(filter(len, bins), key=len, reverse=True)


class WeightedGrams:
    """The sums Σᵢ f(ρᵢ²)·kᵢkᵢᵀ for ``columns`` (n_features, rank) and ``radii`` (n_features,)."""

    def __init__(self, columns: Matrix, radii: Vector, workers: ParallelExecutor) -> None:
        log_radii_sq = 2 * np.log(radii)
        rank = columns.shape[1]
        n_packed_entries = rank * (rank + 1) // 2
        max_nodes = max(_MAX_STORED_COPIES * columns.size, _MAX_STORED_ENTRIES) // n_packed_entries
        is_unbinned = np.ones(len(columns), dtype=bool)
        nodes: list[float] = []
        tasks = []
        node_slices = []
        for features in _bin_features(log_radii_sq):
            # The extra node makes up for the variation of f over the bin.
            bin_interval = _Interval(log_radii_sq[features], n_extra_nodes=1)
            n_nodes = len(bin_interval.nodes)
            if len(features) < _MIN_FEATURES_PER_NODE * n_nodes or len(nodes) + n_nodes > max_nodes:
                continue
            n_tasks = max(math.ceil(len(features) / _FEATURES_PER_TASK), _MIN_TASKS_PER_BIN)
            for task_features in np.array_split(features, n_tasks):
                tasks.append(
                    partial(
                        _compute_node_grams, columns, task_features, log_radii_sq[task_features], bin_interval
                    )
                )
                node_slices.append(slice(len(nodes), len(nodes) + n_nodes))
            nodes.extend(bin_interval.nodes)
            is_unbinned[features] = False

        self.node_grams = np.zeros((len(nodes), n_packed_entries))
        for grams, node_slice in zip(workers.map(operator.call, tasks, "radii"), node_slices, strict=True):
            self.node_grams[node_slice] += grams
        self.unbinned_columns = columns[is_unbinned]
        self.is_lower = np.tri(rank, dtype=bool)
        # The points at which the caller evaluates f: the nodes, and then the unbinned features.
        self.radii_sq = np.concatenate([np.exp(nodes), radii[is_unbinned] ** 2])

    def compute_sums(self, weights: Matrix) -> Matrix:
        """Return a packed sum for each row of ``weights``, which holds a positive f at ``radii_sq``."""
        n_nodes = len(self.node_grams)
        sums = weights[:, :n_nodes] @ self.node_grams
        if len(self.unbinned_columns):
            for total, sqrt_weights in zip(sums, np.sqrt(weights[:, n_nodes:]), strict=True):
                weighted = self.unbinned_columns * sqrt_weights[:, None]
                total += (weighted.T @ weighted)[self.is_lower]
        return sums
