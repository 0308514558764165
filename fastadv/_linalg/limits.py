"""Raise ValueError for a problem that exceeds the memory limit or LAPACK's 32-bit sizes."""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

# Beyond each of these orders n, a size overflows a 32-bit integer.
# The n² entries of a matrix, in the kernels and in the LAPACK of SciPy's wheels.
MAX_ORDER = 46340
# The workspace of SciPy's gejsv, 2n² + 6n entries.
_MAX_JACOBI_ORDER = 32766
# The workspace of gesdd, 4n² + 7n entries, if NumPy was built with a 32-bit LAPACK. syevd's is smaller.
_MAX_LP64_NUMPY_ORDER = 23169
# The matrix, its eigenvectors and LAPACK's workspace, with one more for the merging of moments.
_N_SQUARE_MATRICES = 6
_FLOAT_BYTES = 8
_GIB = 2**30


def get_physical_memory() -> float:
    """Return the physical memory in bytes, or infinity on Windows, which raises MemoryError itself."""
    if sys.platform == "win32":
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@cache
def read_cgroup_memory_limit(root: Path = Path("/")) -> float:
    """Return the lowest limit, in bytes, of this process's cgroup and its ancestors, or infinity."""
    try:
        entries = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # only Linux has cgroups
        return math.inf
    limit = math.inf
    for entry in entries:
        _, controllers, cgroup = entry.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, file_name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # A container may mount its own cgroup as the root, so that the longer paths do not exist.
        path = Path(cgroup.lstrip("/"))
        for directory in (path, *path.parents):
            with suppress(OSError, ValueError):  # a cgroup without a limit has no file, or the value "max"
                limit = min(limit, int((mount / directory / file_name).read_text()))
    return limit


def check_memory(n_floats: float, description: str) -> None:
    """Raise ValueError, starting with ``description``, if ``n_floats`` float64 values exceed the limit."""
    required_bytes = _FLOAT_BYTES * n_floats
    limit = min(get_physical_memory(), read_cgroup_memory_limit())
    if required_bytes > limit:
        raise ValueError(
            f"{description} needs {required_bytes / _GIB:,.1f} GiB, over this process's memory limit of "
            f"{limit / _GIB:,.1f} GiB."
        )


def check_decomposition_size(order: int, shape: tuple[int, int]) -> None:
    """Raise ValueError if an X of this ``shape`` needs an eigendecomposition of too large an ``order``."""
    description = f"X of shape {shape} takes a decomposition of order {order:,}, which"
    if order > MAX_ORDER:
        raise ValueError(f"{description} is over the limit of {MAX_ORDER:,} set by 32-bit matrix indices.")
    if order > _MAX_LP64_NUMPY_ORDER:
        from numpy.testing import HAS_LAPACK64  # a slow import, which smaller problems skip

        if not HAS_LAPACK64:
            raise ValueError(
                f"{description} is over the limit of {_MAX_LP64_NUMPY_ORDER:,} set by this NumPy's 32-bit "
                "LAPACK. Install a NumPy with a 64-bit LAPACK, such as its wheel from PyPI."
            )
    check_memory(_N_SQUARE_MATRICES * order**2, description)


def check_jacobi_order(order: int) -> None:
    """Raise ValueError if a Jacobi SVD of this ``order`` overflows the size of its workspace."""
    if order > _MAX_JACOBI_ORDER:
        raise ValueError(
            f"X's column scales are so unequal that they need a Jacobi SVD, of order {order:,}, which "
            f"is over the limit of {_MAX_JACOBI_ORDER:,} set by its 32-bit workspace. Pass standardize=True."
        )
