"""Compile and link the core for other platforms, with Zig's C compiler. Nothing that it builds is run.

Arguments name the platforms, by default all. Each gets the headers of its own Python, from conda-forge, and of its
own NumPy wheel.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/platforms"
PYTHON = "3.12"
# For each of conda-forge's names: Zig's target, the tag of NumPy's wheel, and what the linker needs.
PLATFORMS = {
    "linux-aarch64": ("aarch64-linux-gnu.2.28", "manylinux_2_28_aarch64", []),
    "osx-arm64": ("aarch64-macos", "macosx_14_0_arm64", ["-undefined", "dynamic_lookup"]),
    "osx-64": ("x86_64-macos", "macosx_14_0_x86_64", ["-undefined", "dynamic_lookup"]),
    "win-64": ("x86_64-windows-gnu", "win_amd64", [FOLDER / "win-64/python/libs/python312.lib"]),
}
# Where `long` has 32 bits, a pointer to one is no pointer to an int64_t.
FLAGS = ["-shared", "-O1", "-g0", "-Werror=incompatible-pointer-types", "-Werror=pointer-to-int-cast"]
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary", ":all:"]


def headers(platform: str) -> list[Path]:
    python, wheel = FOLDER / platform / "python", FOLDER / platform / f"numpy-{numpy.__version__}"
    if not python.exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--no-deps", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", python, "--platform", platform, f"python={PYTHON}"], check=True)
    if not wheel.exists():
        choice = [
            "--platform",
            PLATFORMS[platform][1],
            "--python-version",
            PYTHON,
            f"numpy=={numpy.__version__}",
        ]
        subprocess.run([*PIP, "--target", wheel, *choice], check=True)
    return [
        next(python.rglob("pyconfig.h")).parent,
        wheel / "numpy/_core/include",
        ROOT / "src/replaybank/host/native",
    ]


def builds(platform: str) -> bool:
    target, _, linking = PLATFORMS[platform]
    compiler = [FOLDER / "zig/ziglang/zig", "cc", "-target", target, *FLAGS]
    compiler += [f"-I{folder}" for folder in headers(platform)]
    modules = sorted(path.relative_to(ROOT) for path in (ROOT / "src").rglob("*.pyx"))
    failed = 0
    for module in modules:
        in_c = ROOT / f"build/cython-numpy-{numpy.__version__}" / module.with_suffix(".c")
        failed += (
            subprocess.run([*compiler, in_c, *linking, "-o", FOLDER / platform / module.stem]).returncode != 0
        )
    print(f"{platform}: built {len(modules) - failed} of {len(modules)} modules")
    return not failed


def main() -> int:
    if not (FOLDER / "zig").exists():
        subprocess.run([*PIP, "--target", FOLDER / "zig", "ziglang"], check=True)
    with ThreadPoolExecutor(2) as pool:
        return 0 if all(list(pool.map(builds, sys.argv[1:] or PLATFORMS))) else 1


if __name__ == "__main__":
    sys.exit(main())
