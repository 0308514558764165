"""The registry of benchmark cases, and the measurement of time and memory.

A case is a generator function. It asserts that its results are correct, and yields a `Comparison` for
each measurement. It never asserts a speed: a missed target is only reported.
"""

import gc
import json
import subprocess
import sys
import time
import tracemalloc
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

# A call is repeated for at least this long, so that the minimum of a short call is stable.
MIN_TOTAL_SECONDS = 0.4
# A shorter call runs at least twice, so that imports and page faults in its first run do not count.
MAX_REPEATED_SECONDS = 2.5
# OpenBLAS's idle threads spin for about this long after a call, and would slow the next measurement.
BLAS_SPIN_SECONDS = 0.15

CASES = {}


@dataclass
class Settings:
    """The command-line options that the cases read."""

    is_quick: bool = False
    baseline_directory: Path | None = None


SETTINGS = Settings()


class SkipCase(Exception):
    """Raised by a case whose hardware or input is absent. The message gives the reason."""


class Comparison(NamedTuple):
    """One measurement of fastadv and of a reference, in the same unit.

    The ratio is `reference_value / value`, so a higher ratio is better. `target` is the lowest ratio that
    meets the project's goal, if it has one.
    """

    data: str
    shape: tuple[int, ...]
    task: str
    value: float
    reference: str
    reference_value: float
    target: float | None = None
    unit: str = "s"


class Timing(NamedTuple):
    """The shortest wall-clock time of a call, and what the last call returned."""

    seconds: float
    result: Any


def register_case(name, arguments=None):
    """Return a decorator that registers the case `name`, or `name/argument` for each of `arguments`."""

    def register(function):
        if arguments is None:
            CASES[name] = function
        else:
            CASES.update({f"{name}/{argument}": partial(function, argument) for argument in arguments})
        return function

    return register


def choose_size(full, quick):
    """Return `quick` in a run with --quick, and `full` otherwise."""
    return quick if SETTINGS.is_quick else full


def measure_time(function, *args, **kwargs):
    """Return the `Timing` of `function(*args, **kwargs)`."""
    gc.collect()
    time.sleep(choose_size(BLAS_SPIN_SECONDS, 0))
    durations = []
    while True:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        durations.append(time.perf_counter() - start)
        min_total = MAX_REPEATED_SECONDS if len(durations) == 1 else MIN_TOTAL_SECONDS
        if SETTINGS.is_quick or sum(durations) >= min_total:
            return Timing(min(durations), result)


def measure_peak_megabytes(function, *args):
    """Return the peak memory that `function(*args)` allocates through Python and NumPy, and its result."""
    tracemalloc.start()
    try:
        result = function(*args)
        return tracemalloc.get_traced_memory()[1] / 1e6, result
    finally:
        tracemalloc.stop()


def run_child(command, table_names, launcher=(), environment=None):
    """Run `command` of child.py, as an argument of the program `launcher` if given, and return its result."""
    script = Path(__file__).with_name("child.py")
    arguments = [*launcher, sys.executable, script, command, choose_size("full", "quick"), *table_names]
    output = subprocess.run(arguments, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))
