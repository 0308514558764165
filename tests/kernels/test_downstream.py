"""A downstream extension module compiles against the public Cython interface."""

import os
import subprocess
import sys
from pathlib import Path

import fastadv

EXTENSION = """
from fastadv.cython_shrinkage cimport solve_shrinkage

def shrinkages():
    cdef double[2] coef = [3, 4]
    cdef double[2] eigenvalues = [1, 2]
    cdef double identity, spectrum, invalid
    with nogil:
        identity = solve_shrinkage(coef, NULL, 2, 0.3, 1)
        spectrum = solve_shrinkage(coef, eigenvalues, 2, 0.3, 1)
        invalid = solve_shrinkage(coef, NULL, 2, -1, 1)
    return [identity, spectrum, invalid]
"""


def test_downstream_extension_compiles_and_runs(tmp_path):
    (tmp_path / "downstream.pyx").write_text(EXTENSION)
    # Cython searches sys.path for .pxd files, and an editable install is not on sys.path.
    environment = os.environ | {"PYTHONPATH": str(Path(fastadv.__file__).parents[1])}

    def run_python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    run_python("-m", "Cython.Build.Cythonize", "-i", "-3", "downstream.pyx")
    expected = [fastadv.solve_shrinkage([3, 4], 0.3, 1, eigenvalues) for eigenvalues in (None, [1, 2])]
    assert run_python("-c", "import downstream; print(downstream.shrinkages())").strip() == str(
        [*expected, float("nan")]
    )


def test_package_includes_type_information():
    assert all(
        (Path(fastadv.__file__).parent / name).exists() for name in ("py.typed", "cython_shrinkage.pyi")
    )
