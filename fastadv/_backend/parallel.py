"""Thread-level parallelism: an ordered, cancellable map, and reusable per-thread work arrays.

``ParallelExecutor.map`` runs tasks on the calling thread and on worker threads that are joined before the
public call returns. It does not use ``Executor.map``, whose caller executes no tasks and waits without a
timeout: that is slower on short passes, and delays a ``KeyboardInterrupt`` raised by
``_thread.interrupt_main``.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral

import joblib
import numpy as np
from tqdm.auto import tqdm

from fastadv._backend.blas import limit_blas_threads, limit_thread_local_blas
from fastadv._types import Matrix, Vector

# An interrupt from a notebook or an IDE does not wake a blocked thread, so each wait has a short timeout.
_WAIT_TIMEOUT_SECONDS = 0.1
# Enough queued tasks to keep every thread busy, and few enough that their results use little memory.
_MAX_PENDING_TASKS_PER_THREAD = 2


# Flat work arrays, by name.
type Workspace = dict[str, Vector]


class _ThreadState(threading.local):
    """Thread-local state. In a worker, ``cancelled`` is set when the map that owns its task has exited."""

    cancelled: threading.Event | None = None
    workspace: Workspace | None = None  # inside ``reuse_workspace``


_thread_state = _ThreadState()


def _get_default_n_threads() -> int:
    """Return the number of usable cores, capped by ``OMP_NUM_THREADS``."""
    n_cores = int(joblib.cpu_count())  # respects CPU affinity and container quotas
    # OMP_NUM_THREADS may list one count for each level of nesting.
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(n_cores, int(requested))
    return n_cores


def raise_if_cancelled() -> None:
    """Raise ``CancelledError`` in a worker thread if the map that owns its task has exited.

    Long tasks call this periodically, so that Ctrl-C takes effect promptly.
    """
    cancelled = _thread_state.cancelled
    if cancelled is not None and cancelled.is_set():
        raise CancelledError


def _map_serial[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    for item in items:
        raise_if_cancelled()
        yield function(item)


def _run_in_worker[Item, Result](
    function: Callable[[Item], Result], item: Item, cancelled: threading.Event
) -> Result:
    _thread_state.cancelled = cancelled
    return function(item)


@dataclass
class _Task[Item, Result]:
    """An item that was submitted to the thread pool, and the future of its result."""

    item: Item
    future: Future[Result]


def _run_unstarted_task[Item, Result](
    function: Callable[[Item], Result], pending: deque[_Task[Item, Result]]
) -> bool:
    """Run the first unstarted task of ``pending`` on the calling thread. Return whether there was one."""
    for task in pending:
        if task.future.cancel():
            task.future = Future()
            task.future.set_result(function(task.item))
            return True
    return False


def _pop_first_result[Item, Result](
    function: Callable[[Item], Result], pending: deque[_Task[Item, Result]]
) -> Result:
    """Remove the first task of ``pending`` and return its result, running unstarted tasks while waiting."""
    first = pending[0]
    while not first.future.done():
        if not _run_unstarted_task(function, pending):
            wait([first.future], timeout=_WAIT_TIMEOUT_SECONDS)
    return pending.popleft().future.result()


@dataclass
class ParallelExecutor:
    """The thread budget and progress reporting of one public call.

    ``max_threads`` includes the calling thread, and None means all usable cores. ``verbose`` shows progress
    bars.
    """

    max_threads: int | None = 1
    verbose: bool = False
    # None outside ``share_thread_pool``. Inside, it is empty until a map needs the pool, and then holds it.
    shared_pool: list[ThreadPoolExecutor] | None = None
    # The work arrays of finished ``reduce`` tasks, which are freed at the end of ``share_thread_pool``.
    idle_workspaces: deque[Workspace] = field(default_factory=deque, init=False, compare=False)

    @classmethod
    def create(cls, n_threads: int | None = None, verbose: bool = False) -> ParallelExecutor:
        """Validate ``n_threads`` and return an executor. As for ``n_jobs``, −k means all but k − 1 cores."""
        if n_threads is not None and (not isinstance(n_threads, Integral) or n_threads == 0):
            raise ValueError(f"n_threads must be a nonzero integer or None, got {n_threads!r}.")
        if n_threads is not None and n_threads < 0:
            n_threads = max(joblib.cpu_count() + 1 + n_threads, 1)
        return cls(None if n_threads is None else int(n_threads), bool(verbose))

    @property
    def n_threads(self) -> int:
        """The number of threads. It is resolved lazily, because counting the cores reads several files."""
        if self.max_threads is None:
            self.max_threads = _get_default_n_threads()
        return self.max_threads

    def as_serial(self) -> ParallelExecutor:
        """Return an executor that uses only the calling thread."""
        return ParallelExecutor(1, self.verbose)

    @contextmanager
    def share_thread_pool(self) -> Iterator[list[ThreadPoolExecutor]]:
        """Reuse one thread pool for all maps in the context: starting threads can cost more than a map."""
        if self.shared_pool is not None:
            yield self.shared_pool
            return
        shared_pool: list[ThreadPoolExecutor] = []
        self.shared_pool = shared_pool
        try:
            yield shared_pool
        finally:
            self.shared_pool = None
            self.idle_workspaces.clear()
            for pool in shared_pool:
                pool.shutdown(cancel_futures=True)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], label: str
    ) -> Iterable[Result]:
        """Yield ``function(item)`` for each of ``items`` in order, buffering a bounded number of results.

        ``label`` is the progress bar's description. Consume the result in one loop: BLAS is limited to one
        thread until it is exhausted.
        """
        if len(items) > 1 and self.n_threads > 1:
            results = self._map_parallel(function, items)
        else:
            results = _map_serial(function, items)
        return tqdm(results, desc=label, total=len(items)) if self.verbose else results

    def reduce[Item, Result](
        self,
        function: Callable[[Item], Result],
        merge: Callable[[Result, Result], Result],
        items: Sequence[Item],
        label: str,
    ) -> Result:
        """Merge ``function(item)`` for each of ``items``, in order, whatever the number of threads.

        The tasks reuse each other's work arrays, so a result must not be a view of one.
        """

        def run_task(item: Item) -> Result:
            try:
                workspace = self.idle_workspaces.pop()
            except IndexError:
                workspace = {}
            with reuse_workspace(workspace):
                result = function(item)
            self.idle_workspaces.append(workspace)
            return result

        with self.share_thread_pool():
            return functools.reduce(merge, self.map(run_task, items, label))

    def _map_parallel[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        pending: deque[_Task[Item, Result]] = deque()
        cancelled = threading.Event()
        with limit_blas_threads(1), self.share_thread_pool() as shared_pool:
            if not shared_pool:
                pool = ThreadPoolExecutor(
                    max_workers=self.n_threads - 1,
                    thread_name_prefix="fastadv",
                    initializer=limit_thread_local_blas,
                    initargs=(1,),
                )
                shared_pool.append(pool)
            try:
                for item in items:
                    future = shared_pool[0].submit(_run_in_worker, function, item, cancelled)
                    pending.append(_Task(item, future))
                    if len(pending) > _MAX_PENDING_TASKS_PER_THREAD * self.n_threads:
                        yield _pop_first_result(function, pending)
                while pending:
                    yield _pop_first_result(function, pending)
            finally:
                cancelled.set()
                started = [task.future for task in pending if not task.future.cancel()]
                wait(started)


@contextmanager
def reuse_workspace(workspace: Workspace) -> Iterator[None]:
    """Keep the arrays of the calling thread's ``get_workspace`` calls in ``workspace``, within the context.

    The allocator returns large arrays to the operating system when they are freed. Allocating temporaries for
    each block would therefore cause page faults, which can cost more than the block's arithmetic.
    """
    previous = _thread_state.workspace
    _thread_state.workspace = workspace
    try:
        yield
    finally:
        _thread_state.workspace = previous


def get_workspace(name: str, n_rows: int, n_columns: int) -> Matrix:
    """Return an uninitialized (n_rows, n_columns) array, valid until this thread requests ``name`` again."""
    buffers = {} if _thread_state.workspace is None else _thread_state.workspace
    if name not in buffers or len(buffers[name]) < n_rows * n_columns:
        buffers[name] = np.empty(n_rows * n_columns)
    return buffers[name][: n_rows * n_columns].reshape(n_rows, n_columns)
