"""Compile the Cython kernels. FASTADV_CHECKED=1 enables bounds checks and AddressSanitizer."""

import os
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CHECKED = os.environ.get("FASTADV_CHECKED") == "1"

# The -fno flags change no result. They allow loops with a square root or a condition to be vectorized.
UNIX_FLAGS = ["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"]
CHECKED_FLAGS = ["-O1", "-g", "-fsanitize=address"] if CHECKED else []
X86_FLAGS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f", "-mfma", "-mprefer-vector-width=512"],
}


class BuildKernels(build_ext):
    """Adds the compiler flags for the compiler in use and its target architecture."""

    def is_x86_target(self) -> bool:
        """Return whether the compiler targets only x86-64. A cross or universal build may differ from the
        host.
        """
        with tempfile.TemporaryDirectory() as directory:
            source_path = Path(directory, "probe.c")
            source_path.write_text(
                "#ifndef __x86_64__\n#error Not x86-64, so no AVX flags.\n#endif\nint probe;\n"
            )
            try:
                self.compiler.compile([str(source_path)], output_dir=directory)
            except CompileError:
                return False
        return True

    def build_extensions(self) -> None:
        if self.compiler.compiler_type != "msvc":
            is_x86 = self.is_x86_target()
            for extension in self.extensions:
                extension.extra_compile_args += UNIX_FLAGS + CHECKED_FLAGS
                extension.extra_link_args += CHECKED_FLAGS
                if is_x86:
                    extension.extra_compile_args += X86_FLAGS.get(extension.name.rpartition("_")[2], [])
        super().build_extensions()


setup(
    cmdclass={"build_ext": BuildKernels},
    options={"build_ext": {"parallel": os.cpu_count()}},
    ext_modules=cythonize(
        [
            Extension(".".join(path.with_suffix("").parts), [path.as_posix()])
            for path in sorted(Path("fastadv").rglob("*.pyx"))
        ],
        build_dir="build/checked" if CHECKED else "build",
        compiler_directives={
            "language_level": 3,
            "boundscheck": CHECKED,
            "initializedcheck": CHECKED,
            "show_performance_hints": not CHECKED,
            "wraparound": False,
            "cdivision": True,
            "freethreading_compatible": True,
        },
    ),
)
