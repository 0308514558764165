"""Temporary limits on the number of BLAS threads, which restore the calling program's settings.

MKL, and OpenBLAS built with OpenMP, keep a thread-local limit. Other libraries keep one process-wide limit,
which concurrent fits must share.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  (SciPy's BLAS must be loaded before the libraries are listed)
from threadpoolctl import OpenBLASController, ThreadpoolController


@cache
def _get_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _has_thread_local_limit(library: Any) -> bool:
    # On Windows OpenMP's limit holds for the whole process.
    on_openmp = library.internal_api == "openblas" and library.threading_layer == "openmp"
    return library.internal_api == "mkl" or (on_openmp and sys.platform != "win32")


@cache
def _get_libraries(*, per_thread: bool) -> list[Any]:
    """Return the loaded BLAS libraries whose limit is thread-local (``per_thread``) or process-wide."""
    return [
        library
        for library in _get_controller().lib_controllers
        if _has_thread_local_limit(library) == per_thread
    ]


def _set_process_limit(library: Any, n_threads: int) -> None:
    # After one thread sets OpenBLAS's count, threadpoolctl ignores other threads until that thread exits its
    # outermost limit. An empty limit context releases that control, unless the user's own limit is active.
    with _get_controller().select(user_api=[]).limit():
        library.set_num_threads(n_threads)


class _ProcessLimits:
    """The active process-wide limits. The minimum applies, and the last to exit restores the user's value."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.active: list[int] = []
        # For each lowered library: its original thread count, and the id of the thread that lowered it.
        self.lowered: dict[Any, tuple[int, int]] = {}

    def apply(self) -> None:
        """Set each library's thread count to the minimum of its original count and the active limits."""
        this_thread = threading.get_ident()
        for library in _get_libraries(per_thread=False):
            current_count = library.num_threads
            original_count, lowered_by = self.lowered.pop(library, (current_count, this_thread))
            # Setting a count restarts OpenBLAS's pool after a fork, so only changes are set.
            new_count = min([original_count, *self.active])
            if new_count != current_count:
                if not self.active and lowered_by != this_thread:
                    # The fit that lowered it has finished, but its thread may be inside a user's limit.
                    OpenBLASController.clear_controlling_thread(force=True)
                _set_process_limit(library, new_count)
            if self.active and library.num_threads < original_count:
                self.lowered[library] = original_count, lowered_by

    def reset_in_child(self) -> None:
        """Drop all limits after a fork, because the threads that held them do not exist in the child."""
        self.lock = threading.Lock()
        self.active = []
        if self.lowered:
            self.apply()


_process_limits = _ProcessLimits()
if sys.platform != "win32":  # Windows has no fork.
    os.register_at_fork(after_in_child=_process_limits.reset_in_child)


def limit_thread_local_blas(limit: int) -> list[tuple[Any, int]]:
    """Lower the calling thread's limits to ``limit``. Return (library, value to restore) pairs."""
    lowered = []
    for library in _get_libraries(per_thread=True):
        count = library.num_threads
        if count > limit:
            previous = library.set_num_threads(limit)
            # MKL returns its previous thread-local count, where 0 means that the global count applies.
            lowered.append((library, previous if library.internal_api == "mkl" else count))
    return lowered


@contextmanager
def limit_blas_threads(limit: int) -> Iterator[None]:
    """Run BLAS on at most ``limit`` threads. Safe to nest, and to overlap from several threads."""
    lowered = limit_thread_local_blas(limit)
    # A fork replaces this list, and the limit must be removed from the list to which it was added.
    active = _process_limits.active
    try:
        with _process_limits.lock:
            active.append(limit)
            _process_limits.apply()
        yield
    finally:
        with _process_limits.lock:
            active.remove(limit)
            _process_limits.apply()
        for library, count in lowered:
            library.set_num_threads(count)
