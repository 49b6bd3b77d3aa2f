"""Step real simulators, in an environment of their own: EnvPool, and with --all also ManiSkill and mjlab.

Run it with the development environment's Python, from which PyTorch and the test tools are borrowed.
"""

import argparse
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/simulators"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="also ManiSkill and mjlab")
    everything = parser.parse_args().all
    group, modules = (
        ("simulators", ["envpool", "mani_skill", "mjlab"]) if everything else ("envpool", ["envpool"])
    )

    venv.create(FOLDER, symlinks=True)
    python = FOLDER / "bin/python"
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(FOLDER)}))
    (packages / "borrowed.pth").write_text(f"{ROOT / 'src'}\n{sysconfig.get_path('purelib')}\n")
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--group", group]
    subprocess.run(install, cwd=ROOT, check=True)
    # The tests skip a simulator that is missing. Here that has to fail.
    subprocess.run([python, "-c", f"import {', '.join(modules)}"], check=True)
    tests = [f"tests/simulators/test_{module}.py" for module in modules]
    return subprocess.run([python, "-m", "pytest", *tests], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
