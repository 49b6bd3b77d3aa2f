"""Run tests on the lowest versions that pyproject.toml allows. Arguments go to pytest, in place of the subset.

Run it with the development environment's Python. PyTorch, which is gigabytes, and the test tools are borrowed
from there, so PyTorch's lowest version is not tried. The core is the checkout's, built against NumPy 2 as a wheel's is.
"""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/lowest"
SUBSET = [
    "tests/test_cli.py",
    "tests/test_docs.py",
    "tests/test_sharding.py",
    "tests/buffers/test_imports.py",
    "tests/buffers/test_inputs.py",
    "tests/buffers/test_jax_shortcuts.py",
    "tests/buffers/test_jax_transforms.py",
    "tests/checkpoint/test_layouts.py",
    "tests/datasets",
    "tests/hardening/test_input_fuzz.py",
    "tests/integrations/test_gymnasium.py",
    "tests/integrations/test_pettingzoo.py",
    "tests/integrations/test_sb3.py",
    "tests/integrations/test_torch.py",
    "tests/onpolicy/test_advantages.py",
    "tests/released/test_released_interface.py",
    "tests/released/test_released_pickles.py",
    "tests/test_folders.py",
]


def lowest_versions() -> dict[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    lines = project["dependencies"] + [
        line for extra in project["optional-dependencies"].values() for line in extra
    ]
    versions = {}
    for requirement in map(Requirement, lines):
        if requirement.name not in ("replaybank", "torch"):
            bounds = [bound.version for bound in requirement.specifier if bound.operator == ">="]
            if not bounds:
                sys.exit(f"pyproject.toml: expected a lowest version (>=), got {requirement}.")
            versions[requirement.name] = bounds[0]
    return versions


def main() -> int:
    pins = {name: f"{name}=={version}" for name, version in lowest_versions().items()}
    print("Installing", *pins.values(), flush=True)
    venv.create(FOLDER, symlinks=True)
    python = FOLDER / "bin/python"
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(FOLDER)}))
    borrowed = packages / "borrowed.pth"
    borrowed.unlink(missing_ok=True)  # Or pip would take borrowed packages as installed.

    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    install += ["--no-warn-conflicts"]
    # Stable-Baselines3 would bring PyTorch. Its other needs are among the pins, or are named here.
    subprocess.run([*install, "--no-deps", pins.pop("stable-baselines3")], check=True)
    subprocess.run([*install, *pins.values(), "cloudpickle", "pandas"], check=True)
    borrowed.write_text(f"{ROOT / 'src'}\n{sysconfig.get_path('purelib')}\n")

    tests = [
        python,
        "-m",
        "pytest",
        "-p",
        "scripts.lowest_plugin",
        "--numprocesses",
        "2",
        "--dist",
        "worksteal",
    ]
    tests += sys.argv[1:] or SUBSET
    return subprocess.run(tests, cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
