"""Run tests on conda-forge's newest usable Python, with the newest release of each dependency.

Arguments go to pytest, in place of the subset. PyTorch is left out, as it is gigabytes, and with it Stable-Baselines3.
So is Ray, which `make test-ray` tests.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PYTHON = "3.14"
"""The newest for which every dependency has a wheel. h5py has none for 3.15."""

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/newest"
LEFT_OUT = {"ray", "replaybank", "stable-baselines3", "torch"}
TEST_TOOLS = ["hypothesis", "minari", "pandas", "pytest", "pytest-xdist", "scipy"]
WITHOUT_TORCH = "not torch and not tensors"
SUBSET = [
    "tests/test_cli.py",
    "tests/test_folders.py",
    "tests/test_threads.py",
    "tests/buffers/test_jax_transforms.py",
    "tests/buffers/test_steps.py",
    "tests/checkpoint/test_atomic.py",
    "tests/checkpoint/test_background.py",
    "tests/checkpoint/test_layouts.py",
    "tests/datasets",
    "tests/hardening/test_input_fuzz.py",
    "tests/hardening/test_signals.py",
    "tests/integrations/test_gymnasium.py",
    "tests/onpolicy/test_advantages.py",
    "tests/processes/test_shared.py",
    "tests/released/test_released_jax_pickles.py",
    "tests/released/test_released_pickles.py",
]


def requirements() -> list[str]:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    lines = settings["build-system"]["requires"] + settings["project"]["dependencies"]
    for extra in settings["project"]["optional-dependencies"].values():
        lines += extra
    return [line for line in lines if Requirement(line).name not in LEFT_OUT]


def main() -> int:
    prefix, library = FOLDER / f"python-{PYTHON}", FOLDER / "lib"
    python = prefix / "bin/python"
    if not python.exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        subprocess.run([*create, f"python={PYTHON}", "python-gil"], check=True)
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--quiet",
        "--only-binary",
        ":all:",
    ]
    install += ["--upgrade", "--upgrade-strategy", "eager", "--no-compile"]
    subprocess.run([*install, *requirements(), *TEST_TOOLS], check=True)

    for stale in library.rglob("*.py"):  # `build` would leave a module that the source no longer has.
        stale.unlink()
    build = [python, "setup.py", "--quiet", "build", "--build-base", FOLDER, "--build-lib", library]
    # The core's speed is not tested here, and it compiles much sooner this way.
    subprocess.run(build, cwd=ROOT, env=os.environ | {"CFLAGS": "-O1"}, check=True)

    tests = [python, "-m", "pytest", "--numprocesses", "2", "--dist", "worksteal", "-k", WITHOUT_TORCH]
    variables = os.environ | {"PYTHONPATH": str(library)}
    return subprocess.run([*tests, *(sys.argv[1:] or SUBSET)], cwd=ROOT, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
