"""Isolate the mutable state of an object that several Dask tasks use.

A worker can pickle a task's input for another worker while its own tasks read that input. If one of them
fills a cached property at that moment, pickling fails and the computation never finishes. So tasks share
only an immutable pickle, and each thread fills the caches of a private copy.
"""

import io
import pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from fastadv._validation.arrays import is_dask


def _is_shared(value: Any) -> bool:
    """Return whether ``value`` is not copied: data is large, and a user's model may not be picklable."""
    is_model = any(hasattr(type(value), method) for method in ("predict", "decision_function"))
    return isinstance(value, np.ndarray) or is_dask(value) or is_model


class _ReferencePickler(cloudpickle.Pickler):
    """Appends each shared value to ``references``, and pickles only its index."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.references: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if not _is_shared(value):
            return None
        self.references.append(value)
        return len(self.references) - 1


class ThreadLocalCopies[Value]:
    """A copy of one object for each thread. The copies share its arrays, which tasks must only read."""

    def __init__(self, references: list[Any], payload: bytes) -> None:
        self._references = references
        self._payload = payload
        self._local = threading.local()

    @classmethod
    def from_object(cls, value: Value) -> ThreadLocalCopies[Value]:
        file = io.BytesIO()
        pickler = _ReferencePickler(file)
        pickler.dump(value)
        return cls(pickler.references, file.getvalue())

    def __reduce__(self) -> tuple[Any, ...]:
        """Exclude the threads' copies, which running tasks mutate."""
        return type(self), (self._references, self._payload)

    def get_copy(self) -> Value:
        """Return the calling thread's copy. Its caches persist between that thread's tasks."""
        if not hasattr(self._local, "copy"):
            unpickler = pickle.Unpickler(io.BytesIO(self._payload))
            unpickler.persistent_load = self._references.__getitem__  # type: ignore[method-assign]
            self._local.copy = unpickler.load()
        copy: Value = self._local.copy
        return copy


def _call_copy[Result](copies: ThreadLocalCopies[Callable[[Any], Result]], chunk: Any) -> Result:
    return copies.get_copy()(chunk)


def isolate_function[Result](function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Return a function for Dask tasks that calls a thread-local copy of ``function``."""
    return partial(_call_copy, ThreadLocalCopies.from_object(function))
