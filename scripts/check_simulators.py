"""Step real simulators, in an environment of their own: EnvPool, and with --all also ManiSkill and mjlab.

A second one runs the manual's blocks for gymnax, Flashbax, cpprb and rsl_rl, as gymnax needs an older Gymnasium.
Run this with the development environment's Python, from which PyTorch and the test tools are borrowed.
"""

import argparse
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run_tests(folder: Path, group: str, modules: list[str], tests: list[str]) -> int:
    """Install a dependency group, which brings `modules`, and give `tests` to pytest."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)}))
    (packages / "borrowed.pth").write_text(f"{ROOT / 'src'}\n{sysconfig.get_path('purelib')}\n")
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--group", group]
    subprocess.run(install, cwd=ROOT, check=True)
    # The tests skip a library that is missing. Here that has to fail.
    subprocess.run([python, "-c", f"import {', '.join(modules)}"], check=True)
    return subprocess.run([python, "-m", "pytest", *tests], cwd=ROOT).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="also ManiSkill and mjlab")
    everything = parser.parse_args().all
    group, modules = (
        ("simulators", ["envpool", "mani_skill", "mjlab"]) if everything else ("envpool", ["envpool"])
    )
    tests = [f"tests/simulators/test_{module}.py" for module in modules]
    status = run_tests(ROOT / "build/simulators", group, modules, tests)

    modules = ["cpprb", "flashbax", "gymnax", "rsl_rl"]
    tests = ["tests/test_migration.py", "tests/test_recipes.py", "-k", " or ".join(modules)]
    return run_tests(ROOT / "build/manual", "manual", modules, tests) or status


if __name__ == "__main__":
    sys.exit(main())
