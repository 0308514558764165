"""Data sources: tables whose rows are processed by mapping a pure function over blocks and merging."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, TypeIs, cast

import numpy as np
from scipy import sparse

from fastadv._backend.blas import limit_blas_threads
from fastadv._backend.numpy_backend import NUMPY_BACKEND
from fastadv._backend.parallel import ParallelExecutor
from fastadv._backend.protocol import Backend
from fastadv._data.boxes import RowBoxes, stack_rows
from fastadv._data.tables import take_columns
from fastadv._types import Array, Indices, Mask, Matrix, Vector
from fastadv._validation.arrays import NonFiniteError

BLOCK_ENTRIES = 1 << 18  # 2 MB of float64, which stays in cache and outweighs Python's overhead per block
# A table with at most this many entries is one block, since a pass over it ends before a thread starts.
_MAX_SINGLE_BLOCK_ENTRIES = BLOCK_ENTRIES
# This bounds the temporaries of shape (n_rows, n_candidates), however few columns there are.
MAX_BLOCK_ROWS = 32768
# Matrix products are efficient from the first of these row counts, and gain nothing beyond the second.
_MIN_EFFICIENT_ROWS = 1024
_MAX_EFFICIENT_ROWS = 4096
# With very many columns, a block may exceed the cache to reach those row counts, up to 32 MB.
_MAX_BLOCK_ENTRIES = 16 * BLOCK_ENTRIES
# This many blocks balance the load of a few threads.
_PREFERRED_BLOCK_COUNT = 8
# Python's overhead per block holds the GIL, and so limits the speedup on many cores. Beyond this many blocks,
# they therefore grow instead of multiplying, up to 8 MB and a row count that keeps narrow blocks smaller.
_MANY_CORE_BLOCK_COUNT = 48
_MAX_GROWN_ENTRIES = 4 * BLOCK_ENTRIES
_MAX_GROWN_ROWS = 8192
# A block count above the first of these is rounded up to a multiple of the second, which balances the usual
# core counts. A smaller one is made even.
_MAX_EVEN_BLOCK_COUNT = 24
_BLOCK_COUNT_MULTIPLE = 16
# For matrices of lower order, BLAS's threads gain nothing, and their busy-waiting slows the worker threads.
MIN_THREADED_ORDER = 400

LABELED_FOLDS_ADVICE = "If the rows have no groups and no order in time, use fastadv.LabeledKFold."


def compute_block_size(n_rows: int, n_features: int) -> int:
    """Return the rows per block: enough for efficient matrix products, and few enough to balance threads."""
    if n_rows == 0:
        return 1
    if n_rows <= MAX_BLOCK_ROWS and n_rows * n_features <= _MAX_SINGLE_BLOCK_ENTRIES:
        return n_rows
    cache_size = BLOCK_ENTRIES // n_features
    preferred_size = min(cache_size, n_rows // _PREFERRED_BLOCK_COUNT, MAX_BLOCK_ROWS)
    efficient_size = min(max(cache_size // 2, _MIN_EFFICIENT_ROWS), _MAX_EFFICIENT_ROWS)
    min_size = min(efficient_size, _MAX_BLOCK_ENTRIES // n_features)
    grown_size = min(
        math.ceil(n_rows / _MANY_CORE_BLOCK_COUNT), _MAX_GROWN_ENTRIES // n_features, _MAX_GROWN_ROWS
    )
    n_blocks = math.ceil(n_rows / max(preferred_size, min_size, grown_size, 1))
    if n_blocks > 1:
        n_blocks += -n_blocks % (_BLOCK_COUNT_MULTIPLE if n_blocks > _MAX_EVEN_BLOCK_COUNT else 2)
    return math.ceil(n_rows / n_blocks)


def _to_contiguous_float64(values: Any) -> Array:
    return np.require(values, np.float64, ["C_CONTIGUOUS", "ALIGNED"])


def _take_rows(table: Any, indices: Indices | slice) -> Any:
    # ``take`` is over twice as fast as indexing, but it would first copy a table that is not C-contiguous.
    is_contiguous = isinstance(table, np.ndarray) and table.flags.c_contiguous and table.flags.aligned
    return table.take(indices, axis=0) if is_contiguous and not isinstance(indices, slice) else table[indices]


def check_finite_features(X: Any) -> None:
    """Raise ``NonFiniteError`` if the dense or sparse ``X`` contains NaN or infinity."""
    values = X.data if sparse.issparse(X) else X
    if not np.isfinite(values).all():
        raise NonFiniteError.from_values(X)


def check_has_labels(has_labels: bool) -> None:
    if not has_labels:
        raise ValueError(
            "y has no labeled row: every label is NaN or has a sample_weight of zero. "
            f"In cross-validation every fold needs some. {LABELED_FOLDS_ADVICE}"
        )


def check_row_count(name: str, row_count: int, expected_count: int) -> None:
    """Raise if the argument ``name`` has ``row_count`` rows where X has ``expected_count``."""
    if row_count != expected_count:
        raise ValueError(f"{name} has {row_count} rows, but X has {expected_count}.")


def check_target_and_weight(y: Any, weight: Any) -> None:
    if np.isinf(y).any():
        raise ValueError("Input y contains infinity. Use NaN to mark an unlabeled row.")
    if weight is not None and len(weight) and not 0 <= weight.min() <= weight.max() < np.inf:
        raise ValueError("sample_weight must be finite and not negative.")


def get_label_mask(y: Any) -> Mask:
    """Return which entries of a validated ``y`` are labels. Validation converts every missing one to NaN."""
    return ~np.isnan(y)


@dataclass(frozen=True)
class RowBlock:
    """Some rows of a data source. ``X`` has the user's dtype and format, and the other values are float64."""

    X: Any
    y: Matrix  # (n_rows, n_targets)
    weight: Vector | None
    row_ids: Indices  # each row's index in the whole table
    groups: Indices | None = None  # encoded as integers from 0
    backend: Backend = NUMPY_BACKEND
    boxes: RowBoxes | None = None  # if set, X has their centers, and held-out rows are scored on them

    def __len__(self) -> int:
        return len(self.row_ids)

    def select(self, mask: Mask) -> Self:
        """Return the rows where ``mask`` is true."""
        if mask.all():
            return self
        indices = np.flatnonzero(mask)
        X = _take_rows(self.X, indices)
        y = _take_rows(self.y, indices)
        weight = None if self.weight is None else self.weight[indices]
        groups = None if self.groups is None else self.groups[indices]
        boxes = self.boxes and self.boxes.take_rows(indices)
        return type(self)(X, y, weight, self.row_ids[indices], groups, self.backend, boxes)

    def has_label(self) -> Mask:
        """Return which rows have a label for the first target. The targets of one fit share these rows."""
        return get_label_mask(self.y[:, 0])

    def select_weighted(self) -> Self:
        """Return the rows of positive weight."""
        return self if self.weight is None else self.select(self.weight > 0)

    def select_labeled(self) -> Self:
        """Return the labeled rows of positive weight."""
        return self.select(self.has_label()).select_weighted()

    def check_finite(self) -> None:
        """Raise ``NonFiniteError`` if ``X`` contains NaN or infinity."""
        check_finite_features(self.X)

    def get_weights(self) -> Vector:
        """Return the sample weights, which are 1 if none were given."""
        return np.ones(len(self)) if self.weight is None else self.weight


class RowSource(Protocol):
    """A table in memory or on a cluster. Callers ask for its capabilities, and never test its class."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def n_targets(self) -> int: ...

    @property
    def workers(self) -> ParallelExecutor: ...

    @property
    def backend(self) -> Backend:
        """The back end that does the per-row work on this source's blocks."""
        ...

    @property
    def supports_random_access(self) -> bool:
        """Whether it has the interface of ``InMemoryRows``: rows by index, and labels without a pass."""
        ...

    @property
    def is_distributed(self) -> bool:
        """Whether the rows stay on a cluster, so that no step may gather them or list their indices."""
        ...

    def select_targets(self, targets: Indices) -> Self: ...

    def reduce[Result](
        self,
        function: Callable[[RowBlock], Result],
        merge: Callable[[Result, Result], Result],
        label: str,
    ) -> Result:
        """Apply ``function`` to each block and ``merge`` the results. ``label`` names the progress bar."""
        ...


def has_random_access(rows: RowSource) -> TypeIs[InMemoryRows]:
    """Return ``rows.supports_random_access``, in a form that narrows the type of ``rows``."""
    return rows.supports_random_access


class DistributedRows(RowSource, Protocol):
    """A table on a cluster. It is stored in chunks, each of which has many blocks."""

    def reduce_chunks[Result](
        self,
        function: Callable[[RowBlock], Result],
        merge: Callable[[Result, Result], Result],
        label: str,
    ) -> Result:
        """Do ``reduce`` with each chunk as one block, for results too large to compute for every block."""
        ...


@dataclass(frozen=True)
class TransformedRows:
    """A view of ``source`` that applies ``transform`` to each block in every pass."""

    source: RowSource
    transform: Callable[[RowBlock], RowBlock]

    supports_random_access = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    @property
    def n_targets(self) -> int:
        return self.source.n_targets

    @property
    def workers(self) -> ParallelExecutor:
        return self.source.workers

    @property
    def backend(self) -> Backend:
        return self.source.backend

    @property
    def is_distributed(self) -> bool:
        return self.source.is_distributed

    def select_targets(self, targets: Indices) -> Self:
        return replace(self, source=self.source.select_targets(targets))

    def _compose[Result](self, function: Callable[[RowBlock], Result]) -> Callable[[RowBlock], Result]:
        transform = self.transform  # a closure over ``self`` would send the source to the workers too
        return lambda block: function(transform(block))

    def reduce[Result](
        self, function: Callable[[RowBlock], Result], merge: Callable[[Result, Result], Result], label: str
    ) -> Result:
        return self.source.reduce(self._compose(function), merge, label)

    def reduce_chunks[Result](
        self, function: Callable[[RowBlock], Result], merge: Callable[[Result, Result], Result], label: str
    ) -> Result:
        return cast(DistributedRows, self.source).reduce_chunks(self._compose(function), merge, label)


@dataclass(frozen=True)
class InMemoryRows:
    """An array, a memory map or a CSR matrix ``X``, with its labels ``y`` (n_rows, n_targets)."""

    X: Any
    y: Any
    weight: Any = None
    workers: ParallelExecutor = field(default_factory=ParallelExecutor)
    index: Indices | None = None  # selects some of the rows without a copy
    row_ids: Indices | None = None  # each row's index in a larger table
    original_y: Any = None  # the user's y if that is a series or a frame, whose index a splitter may read
    groups: Indices | None = None
    backend: Backend = NUMPY_BACKEND
    boxes: RowBoxes | None = None  # if set, X has their centers, and held-out rows are scored on them

    supports_random_access = True
    is_distributed = False

    @classmethod
    def from_block(cls, block: RowBlock) -> InMemoryRows:
        return cls(
            block.X,
            block.y,
            block.weight,
            row_ids=block.row_ids,
            groups=block.groups,
            backend=block.backend,
            boxes=block.boxes,
        )

    @property
    def shape(self) -> tuple[int, int]:
        n_rows = self.X.shape[0] if self.index is None else len(self.index)
        return n_rows, self.X.shape[1]

    @property
    def n_targets(self) -> int:
        return int(self.y.shape[1])

    @property
    def block_size(self) -> int:
        """The number of rows in a block."""
        n_rows, n_features = self.shape
        return compute_block_size(n_rows, n_features + self.n_targets)

    def select_targets(self, targets: Indices) -> InMemoryRows:
        if len(targets) == self.n_targets:
            return self
        original_y = None if self.original_y is None else take_columns(self.original_y, targets)
        return replace(self, y=self.y[:, targets], original_y=original_y)

    def take(self, index: Indices) -> InMemoryRows:
        """Return a view of the rows at ``index``, which counts among the rows already selected."""
        return replace(self, index=index if self.index is None else self.index[index])

    def get_label_mask(self) -> Mask:
        """Return which entries of y are labels, of shape (n_rows, n_targets)."""
        return get_label_mask(self.y if self.index is None else self.y[self.index])

    def has_label(self) -> Mask:
        """Return which rows have a label for any target."""
        return np.any(self.get_label_mask(), axis=1)

    def get_block(self, start: int, stop: int) -> RowBlock:
        """Return the selected rows from ``start`` to ``stop``. Consecutive rows are not copied."""
        if self.index is None:
            index = np.arange(start, min(stop, self.shape[0]))
            is_consecutive = True
        else:
            index = self.index[start:stop]
            is_consecutive = bool((np.diff(index) == 1).all())
        key = slice(index[0], index[-1] + 1) if is_consecutive and len(index) else index
        y = _to_contiguous_float64(_take_rows(self.y, key))
        weight = None if self.weight is None else _to_contiguous_float64(self.weight[key])
        row_ids = index if self.row_ids is None else self.row_ids[key]
        groups = None if self.groups is None else self.groups[key]
        boxes = self.boxes and self.boxes.take_rows(key)
        return RowBlock(_take_rows(self.X, key), y, weight, row_ids, groups, self.backend, boxes)

    def reduce[Result](
        self,
        function: Callable[[RowBlock], Result],
        merge: Callable[[Result, Result], Result],
        label: str,
        block_size: int | None = None,
    ) -> Result:
        """Merge ``function`` of each block, in an order that does not depend on the number of threads."""
        block_size = block_size or self.block_size
        starts = range(0, max(self.shape[0], 1), block_size)  # an empty table has one empty block

        def process_block(start: int) -> Result:
            return function(self.get_block(start, start + block_size))

        return self.workers.reduce(process_block, merge, starts, label)


def gather_rows(rows: RowSource, select: Callable[[RowBlock], RowBlock]) -> RowBlock:
    """Concatenate the rows that ``select`` returns for each block. They must fit in memory."""
    return concatenate_blocks(rows.reduce(lambda block: [select(block)], operator.add, "rows"))


def concatenate_blocks(blocks: list[RowBlock]) -> RowBlock:
    X = stack_rows([block.X for block in blocks])
    y = np.vstack([block.y for block in blocks])
    weight = None
    if blocks[0].weight is not None:
        weight = np.concatenate([block.get_weights() for block in blocks])
    row_ids = np.concatenate([block.row_ids for block in blocks])
    groups = None
    if blocks[0].groups is not None:
        groups = np.concatenate([cast(Indices, block.groups) for block in blocks])
    boxes = blocks[0].boxes and RowBoxes.concatenate([cast(RowBoxes, block.boxes) for block in blocks])
    return RowBlock(X, y, weight, row_ids, groups, boxes=boxes)


def limit_blas_for_order(order: int, workers: ParallelExecutor) -> AbstractContextManager[None]:
    """Give BLAS the threads of ``workers`` if matrices of this ``order`` gain from them, and else one."""
    return limit_blas_threads(workers.n_threads if order >= MIN_THREADED_ORDER else 1)


@contextmanager
def manage_fit_threads(rows: RowSource) -> Iterator[None]:
    """Share one thread pool among the passes of a fit, and limit BLAS's threads for the steps between."""
    with limit_blas_for_order(min(rows.shape), rows.workers), rows.workers.share_thread_pool():
        yield


def _encode_keys(keys: Iterator[bytes | tuple[int, int]]) -> list[int]:
    """Encode ``keys`` as integers from 0, in order of first appearance."""
    codes: dict[object, int] = {}
    return [codes.setdefault(key, len(codes)) for key in keys]


def group_targets_by_label_mask(rows: RowSource) -> list[Indices]:
    """Partition the target indices into groups that have labels in the same rows."""
    if rows.n_targets == 1:
        return [np.zeros(1, dtype=np.intp)]
    if hasattr(rows, "group_targets_by_label_mask"):  # a source may do without a pass on the host
        return list(rows.group_targets_by_label_mask())
    codes = rows.reduce(
        lambda block: _encode_keys(column.tobytes() for column in get_label_mask(block.y).T),
        lambda first, second: _encode_keys(zip(first, second, strict=True)),
        "labels",
    )
    return [np.flatnonzero(np.equal(codes, code)) for code in range(max(codes) + 1)]
