"""Builds the compiled core: every `.pyx` file under src/. All other settings are in pyproject.toml."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildCore(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extensions(self) -> None:
        if self.compiler.compiler_type != "msvc":
            # A store is bytes that are read as several types, hence no strict aliasing. Without -fno-trapping-math,
            # GCC does not vectorise a loop that selects between floats. No flag assumes an instruction set.
            for extension in self.extensions:
                extension.extra_compile_args += ["-O3", "-fno-strict-aliasing", "-fno-trapping-math"]
        super().build_extensions()


extensions = [
    Extension(
        ".".join(path.with_suffix("").parts[1:]),
        [path.as_posix()],
        include_dirs=[numpy.get_include()],
        # Built against NumPy 2, the core then also runs on 1.26.
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
    )
    for path in sorted(Path("src").rglob("*.pyx"))
]
directives = {"language_level": 3, "cdivision": True, "auto_pickle": False, "freethreading_compatible": True}
setup(
    cmdclass={"build_ext": BuildCore},
    ext_modules=cythonize(
        extensions, build_dir="build/cython", include_path=["src"], compiler_directives=directives
    ),
)
