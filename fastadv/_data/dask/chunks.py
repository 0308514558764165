"""Split X, y, the weights and the groups into matching chunks of one Dask graph.

Dask optimizes each collection separately. Two selections from one merged frame would each get their own
shuffle, and their rows would be in different orders. So no input is optimized separately here.

Rows are paired by position, so ``check_shuffles`` requires all inputs to depend on the same tasks that
reorder rows. A task's name hashes its inputs, so equal names guarantee equal row orders.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, batched, pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task
from scipy import sparse

from fastadv._validation.arrays import is_dask, to_numeric_array

# A chunk is a list of column blocks with the same rows, each a delayed result or an in-memory array.
type Chunk = list[Any]
# A range of rows of an input, as pairs of a chunk and a slice of its rows.
type ChunkSlices = list[tuple[Chunk, slice]]

FAN_IN = 8  # results that one task merges: few enough to hold at once, and the tree stays shallow
INPUT_CHANGED_MESSAGE = (
    "The Dask input changed between two passes over it, as an unseeded sample does. "
    "Call persist() on it first, or write it to a file."
)


def merge_as_tree(merge: Callable[..., Any], leaves: list[Any], fan_in: int = FAN_IN) -> Any:
    """Return a task that merges all ``leaves``. ``merge`` makes one task from up to ``fan_in`` others."""
    level = leaves
    while len(level) > 1:
        level = [merge(*batch) for batch in batched(level, fan_in, strict=False)]
    return level[0]


def chunk_to_array(chunk: Chunk, name: str) -> Any:
    """Convert a computed ``chunk`` to one array or CSR matrix."""
    pieces = [to_numeric_array(piece, name) for piece in chunk]
    if len(pieces) == 1:
        return pieces[0]
    if any(map(sparse.issparse, pieces)):
        return sparse.hstack([sparse.csr_array(piece) for piece in pieces], format="csr")
    return np.hstack(pieces)


def _count_expressions(frame: Any) -> Counter[str]:
    """Count the Dask expressions of each class that ``frame`` depends on, except column selections."""
    counts = Counter(type(expression).__name__ for expression in frame.expr.walk())
    del counts["Projection"]
    return counts


def _get_joint_partitions(frames: list[Any]) -> list[Any]:
    """Return one delayed tuple for each partition of ``frames``. Their graph reads only the used columns."""
    import dask.dataframe as dd

    joint = dd.map_partitions(
        lambda *partitions: partitions,
        *frames,
        meta=(None, object),
        enforce_metadata=False,
        align_dataframes=False,
    )
    simplified = joint.simplify()
    # If the optimizer has duplicated an expression, the frames no longer share it.
    if _count_expressions(simplified) <= _count_expressions(joint):
        joint = simplified
    return list(joint.to_delayed(optimize_graph=False))


def _get_chunks(data: Any) -> list[Chunk]:
    """Return the chunks of one input. In-memory ``data`` is a single chunk."""
    if not is_dask(data):
        return [[data]]
    grid = data.to_delayed(optimize_graph=False)
    if isinstance(data, da.Array):
        return list(grid.reshape(len(grid), -1).tolist())
    return [[partition] for partition in grid]


def split_into_chunks(inputs: dict[str, Any]) -> dict[str, list[Chunk]]:
    """Return the chunks of each of ``inputs``, in which a computation that they share is a single task."""
    dask_inputs = {name: data for name, data in inputs.items() if is_dask(data)}
    are_frames = not any(isinstance(data, da.Array) for data in dask_inputs.values())
    chunks = {}
    if are_frames and len({frame.npartitions for frame in dask_inputs.values()}) == 1:
        partitions = _get_joint_partitions(list(dask_inputs.values()))
        for index, name in enumerate(dask_inputs):
            chunks[name] = [[partition[index]] for partition in partitions]
    for name, data in inputs.items():
        if name not in chunks:
            chunks[name] = _get_chunks(data)
    return chunks


def rechunk_rows(
    chunks: list[Chunk], chunk_sizes: list[int], target_sizes: list[int]
) -> Iterator[ChunkSlices]:
    """Regroup the rows of ``chunks``, which have ``chunk_sizes`` rows, into ranges of ``target_sizes``."""
    starts = list(accumulate(chunk_sizes, initial=0))
    for low, high in pairwise(accumulate(target_sizes, initial=0)):
        # An empty range takes an empty slice of one chunk, which determines its columns.
        first = min(bisect_right(starts, low), len(chunks)) - 1
        stop = max(bisect_left(starts, high), first + 1)
        yield [(chunks[k], slice(max(low - starts[k], 0), high - starts[k])) for k in range(first, stop)]


type TasksByName = list[tuple[str, Any]]

# Dask names a task after its expression class. These tasks order rows by their time of arrival.
_NONDETERMINISTIC_SHUFFLE = re.compile("diskshuffle|p2pshuffle|hashjoinp2p")
# The others order rows by input partition, and the optimizer repartitions each column selection differently.
_ANY_SHUFFLE = re.compile(f"{_NONDETERMINISTIC_SHUFFLE.pattern}|taskshuffle|simpleshuffle|broadcastjoin")
# The qualified names of the functions that sort or aggregate one partition.
_PARTITION_REORDERING = re.compile(r"^dask\.dataframe\..*(groupby\.|SortValuesBlockwise|SetIndexBlockwise)")


def _iterate_tasks(graph: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and the task of each key in ``graph``, including those inside fused tasks."""
    for key, task in graph.items():
        if isinstance(task, Task) and task.has_subgraph():
            yield from _iterate_tasks(task.args[0])
        else:
            yield str(key[0] if isinstance(key, tuple) else key), task


def _reorders_partition(name: str, task: Any) -> bool:
    """Return whether ``task`` reorders rows without a shuffle, so that the partitioning sets their order."""
    if not isinstance(task, Task):
        return False
    if name.startswith("blockwisemerge"):
        # A left or inner join with a single right partition keeps the order of the left rows.
        _, right_partition_index = task.args[1].key
        return task.kwargs["how"] not in ("left", "inner", "leftsemi") or right_partition_index > 0
    function_name = f"{getattr(task.func, '__module__', '')}.{getattr(task.func, '__qualname__', '')}"
    return bool(_PARTITION_REORDERING.search(function_name))


def _may_be_repartitioned(inputs: dict[str, Any], graphs: dict[str, TasksByName]) -> bool:
    """Return whether the optimizer may have merged Parquet partitions differently for each input.

    It runs on conversion to an array and on ``compute()``, so it has not run if all inputs are Dask frames.
    """
    if all(is_dask(data) and not isinstance(data, da.Array) for data in inputs.values()):
        return False
    return any(name.startswith("read_parquet") for tasks in graphs.values() for name, _ in tasks)


def check_shuffles(inputs: dict[str, Any]) -> bool:
    """Raise ValueError unless all ``inputs`` depend on the same tasks that reorder rows.

    Return whether the row order within a partition can differ between passes.
    """
    graphs = {
        name: list(_iterate_tasks(data.__dask_graph__())) if is_dask(data) else []
        for name, data in inputs.items()
    }
    is_repartitioned = _may_be_repartitioned(inputs, graphs)

    def find_shuffles(tasks: TasksByName) -> set[str]:
        return {
            name
            for name, task in tasks
            if _ANY_SHUFFLE.search(name) or (is_repartitioned and _reorders_partition(name, task))
        }

    x_shuffles = find_shuffles(graphs.pop("X"))
    for name, tasks in graphs.items():
        if find_shuffles(tasks) != x_shuffles:
            raise ValueError(
                f"X and {name} do not come from the same shuffles (merge, set_index, sort_values, "
                "drop_duplicates, groupby), so their rows may be in different orders. Pass them as columns "
                "of one Dask frame, without .values or to_dask_array(), or persist() that frame first."
            )
    return any(map(_NONDETERMINISTIC_SHUFFLE.search, x_shuffles))
