"""Builds the compiled core: every `.pyx` file under src/. All other settings are in pyproject.toml."""

import os
import shlex
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

DIRECTIVES = {"language_level": 3, "cdivision": True, "auto_pickle": False, "freethreading_compatible": True}

# For GCC and Clang. A store is bytes that are read as several types, hence no strict aliasing. Without
# -fno-trapping-math, GCC does not vectorise a loop that selects between floats. No flag assumes an instruction set.
FLAGS = ["-O3", "-g0", "-fno-strict-aliasing", "-fno-trapping-math"]


class BuildCore(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()
        if self.inplace:
            # An editable install would build in a temporary folder, and `build_ext --inplace` then all over again.
            self.build_lib = self.build_temp = "build/inplace"

    def build_extensions(self) -> None:
        # Translated only here, so that an sdist holds no generated C, and reading the metadata is quick.
        translated = cythonize(
            self.extensions,
            build_dir=f"build/cython-numpy-{numpy.__version__}",  # The C fits only that NumPy's headers.
            include_path=["src"],
            compiler_directives=DIRECTIVES,
            quiet=not self.verbose,
        )
        for extension, in_c in zip(self.extensions, translated, strict=True):
            extension.sources = in_c.sources
            if self.compiler.compiler_type != "msvc":
                # CFLAGS come once more after ours, so that they have the last word.
                extension.extra_compile_args = FLAGS + shlex.split(os.environ.get("CFLAGS", ""))
        super().build_extensions()


extensions = [
    Extension(
        ".".join(path.with_suffix("").parts[1:]),
        [path.as_posix()],
        depends=["setup.py", *map(Path.as_posix, Path("src").rglob("*.h"))],
        include_dirs=[numpy.get_include(), "src/replaybank/host/native"],
        # The core is built against NumPy 2, and uses nothing that 1.26 lacks, whose C interface is that of 1.25.
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_25_API_VERSION"),
        ],
    )
    for path in sorted(Path("src").rglob("*.pyx"))
]
setup(cmdclass={"build_ext": BuildCore}, ext_modules=extensions)
