"""Sums over the labeled eigenbasis, compressed to a few interpolation nodes.

Let s be the eigenvalues of the labeled rows' scatter matrix, z a row's coordinates and c a target's cross
products. Stage 1 of a fold, and stage 2 if it shares this basis, need only sums of two kinds,

    Σᵢ f(sᵢ)·cᵢzᵢ/sᵢ    and    Σᵢ f(sᵢ)·zᵢ²/sᵢ,

where f is a rational function that depends on the candidate and has its poles at negative s. As a function
of log s, f has no pole within π of the real axis, whatever the candidate. So the eigenvalues are sorted into
bins along that axis, and in each bin f is replaced by its polynomial through K Chebyshev nodes ŝₖ:

    Σᵢ f(sᵢ)·xᵢ ≈ Σₖ f(ŝₖ)·x̂ₖ,    x̂ₖ = Σᵢ ℓₖ(sᵢ)·xᵢ,

with the Lagrange polynomials ℓₖ. In a bin of half-width h the error falls like exp(−K·asinh(π/h)). The node
sums x̂ serve every penalty and radius. A bin with no more eigenvalues than nodes keeps its eigenvalues.

Each node costs a matrix product with the rows. So a bin is read in runs of eigenvalues, which are so close
together that about half as many nodes suffice, and the runs' node sums are then merged into the bin's.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, starmap

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander

from fastadv._backend.parallel import raise_if_cancelled
from fastadv._types import Array, Matrix, Vector

# In log s. Wider bins need fewer nodes in all, but each node sum then costs more, and f loses relative
# accuracy at the end where it is small.
_MAX_BIN_WIDTH = 3.0
# −log of the interpolation's relative error for a simple pole, which is then 5e-12.
_LOG_ACCURACY = 26
# Shorter runs need fewer nodes, but their products are less efficient and their merge costs more.
_MAX_RUN_LENGTH = 128
# With this many targets a run's product is efficient, and the sums of all runs stay in cache.
_TARGETS_PER_PRODUCT = 32


@dataclass(frozen=True)
class NodeSums:
    """The node sums x̂ of a batch of rows."""

    cross: Array  # of cz/s, (n_targets, n_nodes, n_rows)
    squares: Matrix  # of z²/s, (n_nodes, n_rows)


@dataclass(frozen=True)
class _Bin:
    """Some consecutive eigenvalues, and the nodes that replace them."""

    nodes: Vector
    # For each run, the slice of its eigenvalues, and ℓₖ(sᵢ)/sᵢ of shape (n_run_nodes, n_run_eigenvalues).
    runs: list[tuple[slice, Matrix]]
    merge_table: Matrix  # the bin's ℓₖ at the nodes of all runs, (n_nodes, n_run_nodes)

    def compute_sums(self, rows: Matrix, factors: Matrix, out: Array) -> None:
        """Fill ``out`` (n_sums, n_nodes, n_rows) with the node sums of factor·rows/s, for each factor."""
        n_rows = rows.shape[1]
        n_run_nodes = self.merge_table.shape[1]
        buffer = np.empty(n_run_nodes * min(len(factors), _TARGETS_PER_PRODUCT) * n_rows)
        for start in range(0, len(factors), _TARGETS_PER_PRODUCT):
            raise_if_cancelled()
            block = factors[start : start + _TARGETS_PER_PRODUCT]
            run_sums = buffer[: n_run_nodes * len(block) * n_rows].reshape(n_run_nodes * len(block), n_rows)
            first = 0
            for eigenvalues, weights in self.runs:
                table = (weights[:, None] * block[:, eigenvalues]).reshape(-1, weights.shape[1])
                np.matmul(table, rows[eigenvalues], out=run_sums[first : first + len(table)])
                first += len(table)
            by_target = run_sums.reshape(n_run_nodes, len(block), n_rows).swapaxes(0, 1)
            np.matmul(self.merge_table, by_target, out=out[start : start + len(block)])


def _interpolate(values: Vector, points: Vector | None = None) -> tuple[Vector, Matrix]:
    """Return nodes for the range of ``values``, and their ℓₖ at ``points`` (or ``values``)."""
    lowest = values.min()
    half_width = math.log(values.max() / lowest) / 2
    n_nodes = math.ceil(_LOG_ACCURACY / math.asinh(math.pi / half_width)) if half_width else 1
    points = values if points is None else points
    if n_nodes >= len(points):
        return points, np.eye(len(points))
    unit_nodes = chebpts1(n_nodes)
    unit_points = np.log(points / lowest) / (half_width or 1) - 1
    lagrange = np.linalg.solve(chebvander(unit_nodes, n_nodes - 1).T, chebvander(unit_points, n_nodes - 1).T)
    return lowest * np.exp(half_width * (unit_nodes + 1)), lagrange


def _make_bin(eigenvalues: Vector, start: int, stop: int) -> _Bin:
    n_runs = math.ceil((stop - start) / _MAX_RUN_LENGTH)
    edges = np.linspace(start, stop, n_runs + 1).astype(int).tolist()
    runs = []
    run_nodes = []
    for run in starmap(slice, pairwise(edges)):
        nodes, lagrange = _interpolate(eigenvalues[run])
        runs.append((run, lagrange / eigenvalues[run]))
        run_nodes.append(nodes)
    nodes, merge_table = _interpolate(eigenvalues[start:stop], np.concatenate(run_nodes))
    return _Bin(nodes, runs, merge_table)


class SpectrumInterpolation:
    """The bins and nodes of positive, ascending ``eigenvalues``. They are computed on first use."""

    def __init__(self, eigenvalues: Vector) -> None:
        self.eigenvalues = eigenvalues

    @cached_property
    def _bins(self) -> list[_Bin]:
        logs = np.log(self.eigenvalues)
        n_bins = max(1, math.ceil((logs[-1] - logs[0]) / _MAX_BIN_WIDTH))
        inner_edges = np.searchsorted(logs, np.linspace(logs[0], logs[-1], n_bins + 1)[1:-1])
        edges = np.unique([0, *inner_edges, len(logs)]).tolist()
        return [_make_bin(self.eigenvalues, start, stop) for start, stop in pairwise(edges)]

    @cached_property
    def nodes(self) -> Vector:
        return np.concatenate([spectrum_bin.nodes for spectrum_bin in self._bins])

    @property
    def work_per_target(self) -> int:
        """The number of multiply-adds that the node sums of one target cost for one row."""
        run_work = sum(weights.size for spectrum_bin in self._bins for _, weights in spectrum_bin.runs)
        return run_work + sum(spectrum_bin.merge_table.size for spectrum_bin in self._bins)

    def compute_node_sums(self, coords: Matrix, cross_products: Matrix) -> NodeSums:
        """Compress ``coords`` (at least rank, n_rows), for ``cross_products`` (n_targets, rank)."""
        shape = (len(self.nodes), coords.shape[1])
        cross = np.empty((len(cross_products), *shape))
        squares = np.empty((1, *shape))
        squared_coords = np.square(coords)
        ones = np.ones((1, len(self.eigenvalues)))
        first = 0
        for spectrum_bin in self._bins:
            nodes = slice(first, first + len(spectrum_bin.nodes))
            first = nodes.stop
            spectrum_bin.compute_sums(coords, cross_products, cross[:, nodes])
            spectrum_bin.compute_sums(squared_coords, ones, squares[:, nodes])
        return NodeSums(cross, squares[0])
