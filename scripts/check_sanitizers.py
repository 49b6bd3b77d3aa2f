"""Run the host's tests on a core built with AddressSanitizer and UndefinedBehaviorSanitizer.

Arguments go to pytest, in place of the usual tests. It needs Linux and GCC.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/sanitize"
LIBRARY = FOLDER / "lib"
FLAGS = [
    "-O1",
    "-g1",
    "-fno-wrapv",  # CPython's own flags define signed overflow, which MSVC does not.
    "-fno-omit-frame-pointer",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
]
TESTS = [
    "tests/hardening",
    "tests/buffers",
    "tests/onpolicy",
    "tests/checkpoint",
    "tests/processes/test_shared.py",
    "tests/released/test_released_checkpoints.py",
    "tests/released/test_released_pickles.py",
    "tests/test_memory_maps.py",
    "tests/test_mixture.py",
    "tests/test_threads.py",
    "--numprocesses=2",
    "--dist=worksteal",
    # The other runtimes, and tests that count memory, of which a sanitizer holds back what is freed.
    "-k",
    "not (jax or torch or orbax or runtimes or each_runtime or _states.py or _peers or _imports or _soak or _leaks)",
]


def build() -> None:
    for stale in LIBRARY.rglob("*.py"):  # `build` would leave a module that the source no longer has.
        stale.unlink()
    command = [sys.executable, "setup.py", "--quiet", "build", "--build-base", FOLDER, "--build-lib", LIBRARY]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CC": "gcc", "CFLAGS": " ".join(FLAGS)}, check=True)
    includes = [f"-I{folder}" for folder in (sysconfig.get_path("include"), np.get_include())]
    source, target = ROOT / "scripts/uncached_arrays.c", LIBRARY / "uncached_arrays.so"
    subprocess.run(["gcc", "-shared", "-fPIC", *includes, source, "-o", target], check=True)


def gcc_library(name: str) -> str:
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def main() -> int:
    build()
    variables = {
        "PYTHONPATH": str(LIBRARY),
        "REPLAYBANK_SANITIZED": str(LIBRARY),
        # Python was not linked with the sanitizer, which must come first, and must find C++'s `throw` as it starts.
        "LD_PRELOAD": f"{gcc_library('libasan.so')} {gcc_library('libstdc++.so.6')}",
        # Python's own allocator would hide the bounds of small blocks.
        "PYTHONMALLOC": "malloc",
        # Python frees little at exit, so test_leaks.py looks for leaks instead. Tests ask for too much memory on
        # purpose, and expect a MemoryError.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    # A sanitizer writes its report and ends the process, so pytest must not hold back the real stderr.
    pytest = [sys.executable, "-m", "pytest", "-p", "uncached_arrays", "--capture=sys"]
    return subprocess.run(
        [*pytest, *(sys.argv[1:] or TESTS)], cwd=ROOT, env=os.environ | variables
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
