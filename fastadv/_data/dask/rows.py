"""Dask arrays and data frames as a source of rows. This module is imported only if the user passes one.

Every pass recomputes the user's graph, and must find the same rows under the same row ids. So the rows of a
shuffled chunk are put in a canonical order, and the fingerprint (a checksum) of each pass must match that of
the first.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import dask
import dask.array as da
import numpy as np
from scipy import sparse
from tqdm.auto import tqdm
from tqdm.dask import TqdmCallback

from fastadv._backend.blas import limit_blas_threads
from fastadv._backend.numpy_backend import NUMPY_BACKEND
from fastadv._backend.parallel import ParallelExecutor, get_workspace, reuse_workspace
from fastadv._data.dask.chunks import (
    FAN_IN,
    INPUT_CHANGED_MESSAGE,
    Chunk,
    ChunkSlices,
    check_shuffles,
    chunk_to_array,
    merge_as_tree,
    rechunk_rows,
    split_into_chunks,
)
from fastadv._data.dask.isolation import ThreadLocalCopies
from fastadv._data.dask.metadata import GroupCategories, GroupEncoder, collect_chunk_metadata
from fastadv._data.rows import (
    InMemoryRows,
    RowBlock,
    check_row_count,
    check_target_and_weight,
    get_label_mask,
)
from fastadv._types import Indices, Matrix, Vector
from fastadv._validation.arrays import is_dask, to_numeric_array

# A different order of summation, as in a groupby, changes a fingerprint by less than this relative amount.
_FINGERPRINT_RTOL = 1e-6
# The results of whole chunks can be large, so a task holds only two.
_CHUNK_FAN_IN = 2
# Dask warns of large graphs, but the graph is the only way to send the folds' models to the workers.
_LARGE_GRAPH_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1GB"}


def _hash_row_ids(ids: Indices) -> Matrix:
    """Hash ``ids`` to pseudo-random numbers of shape (2, n_rows), with the multipliers of SplitMix64."""
    mixed = (ids.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    mixed ^= mixed >> 29
    mixed *= 0xBF58476D1CE4E5B9
    mixed ^= mixed >> 32
    halves = mixed.view(np.int32).reshape(-1, 2).T
    return np.multiply(halves, 2.0**-62, order="C")  # below 2⁻³¹, so that sums over the rows do not overflow


def _to_blas_operand(X: Any) -> Any:
    """Return the block ``X`` in a form that NumPy can multiply without making a slow copy."""
    if sparse.issparse(X) or (X.dtype == np.float64 and X.flags.aligned):
        return X
    out = get_workspace("floats", *X.shape)
    out[:] = X
    return out


def _compute_fingerprint(block: RowBlock) -> Matrix:
    """Return two sums of each column of ``block``, with pseudo-random weights that depend on the row ids."""
    factors = _hash_row_ids(block.row_ids)
    is_label = get_label_mask(block.y)
    parts = [
        _to_blas_operand(block.X),
        np.where(is_label, block.y, 0),
        is_label,
        block.get_weights()[:, None],
    ]
    if block.groups is not None:
        parts.append(block.groups[:, None])
    with np.errstate(invalid="ignore"):
        # Two products with a vector take half as long as one with a matrix.
        return np.column_stack([np.concatenate([row @ part for part in parts]) for row in factors])


def _check_fingerprint(fingerprint: Matrix, first_fingerprint: Matrix) -> None:
    """Raise ValueError if ``fingerprint`` differs from that of the first pass."""
    with np.errstate(invalid="ignore"):
        change = np.abs(fingerprint - first_fingerprint).sum(axis=1)
    magnitude = np.abs(first_fingerprint).sum(axis=1)
    if (change > _FINGERPRINT_RTOL * magnitude).any():
        raise ValueError(INPUT_CHANGED_MESSAGE)


def _compute_canonical_order(rows: InMemoryRows) -> Indices:
    """Return a permutation of ``rows`` that depends only on their values.

    The rows are sorted by a random linear combination of the scaled columns. Then they are permuted with a
    fixed seed, since a fold of consecutive rows would otherwise hold out the extreme values.
    """
    y = rows.y
    columns = [*rows.X.T, *y.T]
    columns += [column for column in (rows.weight, rows.groups) if column is not None]
    rng = np.random.default_rng(0)
    factors = rng.uniform(1, 2, len(columns))
    key = np.zeros(len(y))
    for factor, column in zip(factors, columns, strict=True):
        is_finite = np.isfinite(column)
        values = np.where(is_finite, column, 0).astype(np.float64)
        largest = np.abs(values).max(initial=0)
        if largest > 0:
            values /= largest
        values[~is_finite] = np.pi  # outside [−1, 1], the range of the scaled values
        key += factor * values
    return rng.permutation(np.lexsort((y[:, 0], key)))


def _concatenate_slices(slices: ChunkSlices, name: str) -> Any:
    parts = [chunk_to_array(chunk, name)[rows] for chunk, rows in slices]
    return np.concatenate([part.toarray() if sparse.issparse(part) else part for part in parts])


@dataclass(frozen=True)
class _ChunkProcessor:
    """Applies one pass to each chunk. Every result is paired with the fingerprint of its rows."""

    function: Callable[[RowBlock], Any]
    merge: Callable[[Any, Any], Any]
    targets: Indices
    is_shuffled: bool
    group_encoder: GroupEncoder
    uses_whole_chunks: bool  # whether ``function`` is given a whole chunk as one block

    def _apply_function(self, block: RowBlock) -> Any:
        if len(self.targets) < block.y.shape[1]:
            block = replace(block, y=block.y.take(self.targets, axis=1))
        return self.function(block)

    def _process_block(self, block: RowBlock) -> tuple[Any, Matrix]:
        fingerprint = _compute_fingerprint(block)
        return self._apply_function(block), fingerprint

    def merge_results(self, *results: tuple[Any, Matrix]) -> tuple[Any, Matrix]:
        values, fingerprints = zip(*results, strict=True)
        with limit_blas_threads(1):
            return reduce(self.merge, values), reduce(operator.add, fingerprints)

    def _load_rows(
        self, X: Any, y: Any, weight: Any, groups: Any, first_id: int, n_rows: int
    ) -> InMemoryRows:
        X = chunk_to_array(X, "X")
        y = _concatenate_slices(y, "y")
        if isinstance(weight, float):
            weight = np.full(n_rows, weight)
        elif weight is not None:
            weight = _concatenate_slices(weight, "sample_weight")
        if groups is not None:
            groups = np.concatenate(
                [self.group_encoder.encode_rows(chunk[0])[row_slice] for chunk, row_slice in groups]
            )
        if any(part is not None and part.shape[0] != n_rows for part in (X, y, weight, groups)):
            raise ValueError(INPUT_CHANGED_MESSAGE)
        if y.ndim == 1:
            y = y[:, None]
        check_target_and_weight(y, weight)
        rows = InMemoryRows(X, y, weight, groups=groups)
        if self.is_shuffled and not sparse.issparse(X):
            rows = InMemoryRows.from_block(rows.take(_compute_canonical_order(rows)).get_block(0, n_rows))
        return replace(rows, row_ids=np.arange(first_id, first_id + n_rows))

    def process_chunk(self, *chunk: Any) -> tuple[Any, Matrix]:
        rows = self._load_rows(*chunk)
        # Dask runs a task on each core, so BLAS must not start threads of its own.
        with limit_blas_threads(1), reuse_workspace({}):
            if not self.uses_whole_chunks:
                return rows.reduce(self._process_block, self.merge_results, "")
            fingerprint = rows.reduce(_compute_fingerprint, operator.add, "")
            return self._apply_function(rows.get_block(0, rows.shape[0])), fingerprint


def _process_chunk(copies: ThreadLocalCopies[_ChunkProcessor], *chunk: Any) -> tuple[Any, Matrix]:
    return copies.get_copy().process_chunk(*chunk)


def _merge_results(
    copies: ThreadLocalCopies[_ChunkProcessor], *results: tuple[Any, Matrix]
) -> tuple[Any, Matrix]:
    return copies.get_copy().merge_results(*results)


def _compute_with_progress(root: Any, leaves: list[Any], label: str, verbose: bool) -> Any:
    """Compute the task ``root``. If ``verbose``, show a progress bar over its ``leaves``."""
    if not verbose:
        return root.compute()
    # On a cluster the scheduler is a method of the client.
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    if client is None:
        with TqdmCallback(desc=label):
            return root.compute()
    from dask.distributed import as_completed

    futures = client.compute([*leaves, root])
    for _ in tqdm(as_completed(futures), desc=label, total=len(futures)):
        pass
    return futures[-1].result()


def _split_in_memory(column: Any, chunk_sizes: list[int]) -> list[ChunkSlices]:
    """Split an in-memory ``column`` into chunks, so that each task receives only its own rows."""
    parts = np.split(column, list(accumulate(chunk_sizes[:-1])))
    return [[([part], slice(None))] for part in parts]


@dataclass(frozen=True)
class DaskRows:
    """X, y, the weights and the groups, in matching chunks that stay on the workers."""

    chunks: list[tuple[Any, ...]]  # the arguments of ``_ChunkProcessor._load_rows``
    shape: tuple[int, int]
    targets: Indices
    is_shuffled: bool
    group_categories: GroupCategories  # None if there are no groups, or too many
    workers: ParallelExecutor
    fingerprints: list[Matrix] = field(default_factory=list)  # of the passes so far

    backend = NUMPY_BACKEND  # each worker processes its chunks as NumPy arrays
    supports_random_access = False
    is_distributed = True

    @classmethod
    def align(
        cls,
        X: Any,
        y: Any,
        weight: Any,
        groups: Any,
        workers: ParallelExecutor,
        original_inputs: dict[str, Any],
    ) -> DaskRows:
        """Split the other inputs into the chunks of ``X``. ``weight`` may be None, or one float for all rows.

        ``original_inputs`` holds y, sample_weight and groups as the user passed them.
        """
        inputs = {"X": X, "y": y}
        if weight is not None and not isinstance(weight, float):
            inputs["sample_weight"] = weight
        if groups is not None:
            inputs["groups"] = groups
        is_shuffled = check_shuffles(inputs)
        chunks = split_into_chunks(inputs)
        chunk_sizes, group_categories = collect_chunk_metadata(inputs, chunks, original_inputs)
        x_chunk_sizes = chunk_sizes["X"]
        n_rows = sum(x_chunk_sizes)

        slices: dict[str, Any] = {
            "sample_weight": [weight] * len(x_chunk_sizes),
            "groups": [None] * len(x_chunk_sizes),
        }
        for name, data in inputs.items():
            if name == "X":
                continue
            check_row_count(name, sum(chunk_sizes[name]), n_rows)
            if is_dask(data):
                slices[name] = list(rechunk_rows(chunks[name], chunk_sizes[name], x_chunk_sizes))
            else:
                slices[name] = _split_in_memory(data, x_chunk_sizes)
        first_ids = accumulate(x_chunk_sizes[:-1], initial=0)
        columns = [slices[name] for name in ("y", "sample_weight", "groups")]
        arguments = list(zip(chunks["X"], *columns, first_ids, x_chunk_sizes, strict=True))
        targets = np.arange(y.shape[1] if y.ndim == 2 else 1)
        return cls(arguments, (n_rows, int(X.shape[1])), targets, is_shuffled, group_categories, workers)

    @property
    def n_targets(self) -> int:
        return len(self.targets)

    def select_targets(self, targets: Indices) -> DaskRows:
        return replace(self, targets=self.targets[targets])

    def reduce[Result](
        self,
        function: Callable[[RowBlock], Result],
        merge: Callable[[Result, Result], Result],
        label: str,
    ) -> Result:
        """Run the in-memory pass on each chunk, and merge the results as a tree."""
        return self._run_pass(function, merge, label, uses_whole_chunks=False)

    def reduce_chunks[Result](
        self,
        function: Callable[[RowBlock], Result],
        merge: Callable[[Result, Result], Result],
        label: str,
    ) -> Result:
        with dask.config.set(_LARGE_GRAPH_CONFIG):
            return self._run_pass(function, merge, label, uses_whole_chunks=True)

    def _run_pass[Result](
        self,
        function: Callable[[RowBlock], Result],
        merge: Callable[[Result, Result], Result],
        label: str,
        uses_whole_chunks: bool,
    ) -> Result:
        processor = _ChunkProcessor(
            function,
            merge,
            self.targets,
            self.is_shuffled,
            GroupEncoder(self.group_categories),
            uses_whole_chunks,
        )
        copies = ThreadLocalCopies.from_object(processor)
        # One task holds the function and its arrays, so that each worker receives them once.
        shared = dask.delayed(lambda: copies)()
        leaves = [dask.delayed(_process_chunk)(shared, *chunk) for chunk in self.chunks]
        fan_in = _CHUNK_FAN_IN if uses_whole_chunks else FAN_IN
        root = merge_as_tree(partial(dask.delayed(_merge_results), shared), leaves, fan_in)
        result: Result
        result, fingerprint = _compute_with_progress(root, leaves, label, self.workers.verbose)
        self.fingerprints.append(fingerprint)
        _check_fingerprint(fingerprint, self.fingerprints[0])
        return result


def _apply_to_array_chunk(chunk: Chunk, function: Callable[[Any], Any]) -> Any:
    return function(chunk_to_array(chunk, "X"))


def _apply_to_partition(partition: Any, function: Callable[[Any], Any]) -> Any:
    import pandas as pd

    values = function(to_numeric_array(partition, "X"))
    if values.ndim == 1:
        return pd.Series(values, index=partition.index)
    return pd.DataFrame(values, index=partition.index)


def map_dask_column(function: Callable[[Any], Any], column: Any) -> Any:
    """Apply ``function``, which returns one float for each row, lazily to each chunk of ``column``."""
    if isinstance(column, da.Array):
        chunks = column.rechunk({1: -1}) if column.ndim == 2 else column
        return chunks.map_blocks(function, drop_axis=range(1, column.ndim), meta=np.empty(0))
    return column.map_partitions(function, meta=(None, np.float64))


def map_dask_rows(function: Callable[[Any], Vector | Matrix], X: Any) -> Any:
    """Apply ``function`` lazily to each chunk of ``X``. The result for a frame keeps its index."""
    if not isinstance(X, da.Array):
        meta = _apply_to_partition(X._meta.astype(np.float64), function)
        return X.map_partitions(partial(_apply_to_partition, function=function), meta=meta)
    meta = function(np.empty((0, X.shape[1])))
    task = partial(_apply_to_array_chunk, function=function)
    if meta.ndim == 1:
        return da.blockwise(task, "i", X, "ij", meta=meta, dtype=meta.dtype)
    return da.blockwise(task, "ik", X, "ij", new_axes={"k": meta.shape[1]}, meta=meta, dtype=meta.dtype)
