"""The saved results: one JSON file for each machine, with one entry for each case."""

import json
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import joblib
import psutil
from threadpoolctl import threadpool_info

import fastadv

LIBRARIES = ["numpy", "scipy", "scikit-learn", "himalaya", "cvxpy", "dask", "torch"]


def describe_hardware():
    """Return the processor, the number of usable cores, the memory in GB, and the first GPU or None."""
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpu_info.read_text()) if cpu_info.exists() else None
    gpu = None
    if shutil.which("nvidia-smi"):
        gpu = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": joblib.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "gpu": gpu and gpu.splitlines()[0],
    }


def describe_software():
    """Return the versions of fastadv, Python, the installed LIBRARIES and BLAS, as one line of text."""
    versions = [f"fastadv {fastadv.__version__}", f"Python {platform.python_version()}"]
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{library} {version(library)}")
    blas = next(library for library in threadpool_info() if library["user_api"] == "blas")
    return ", ".join(
        [*versions, f"{blas['internal_api']} {blas['version']} ({blas.get('architecture')} kernels)"]
    )


def save_case(directory, name, comparisons):
    """Replace the entry `name` in this machine's file, or delete it if `comparisons` is empty."""
    hardware = describe_hardware()
    machine = f"{hardware['processor']} {hardware['cores']} cores {hardware['gpu'] or ''}"
    path = directory / f"{re.sub(r'[^a-z0-9]+', '-', machine.lower()).strip('-')}.json"
    cases = json.loads(path.read_text("utf-8"))["cases"] if path.exists() else {}
    if comparisons:
        cases[name] = {
            "date": date.today().isoformat(),
            "software": describe_software(),
            "comparisons": comparisons,
        }
    else:
        cases.pop(name, None)
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")  # an interrupt must not truncate the earlier results
    temporary_path.write_text(
        json.dumps({"hardware": hardware, "cases": cases}, indent=1, ensure_ascii=False) + "\n", "utf-8"
    )
    temporary_path.replace(path)
