"""Run tests/lerobot beside LeRobot itself. Arguments go to pytest.

`LEROBOT_PYTHON` names the Python of an environment that has LeRobot, which is left as it is. Without it, micromamba
makes one of several GB. `LEROBOT_FOLDER` names a dataset of version 3 on which to compare batches and train.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/lerobot-tests"
LEROBOT = "lerobot[dataset,diffusion]==0.7.1"


def lerobot_python() -> Path:
    if given := os.environ.get("LEROBOT_PYTHON"):
        return Path(given)
    prefix = ROOT / "build/lerobot"
    python = prefix / "bin/python"
    if not python.exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        subprocess.run([*create, "python=3.12", "ffmpeg", "pip"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", LEROBOT], check=True)
    return python


def main() -> int:
    theirs, python, library = lerobot_python(), FOLDER / "venv/bin/python", FOLDER / "lib"
    subprocess.run([theirs, "-m", "venv", "--without-pip", FOLDER / "venv"], check=True)
    ask = "import sysconfig; print(sysconfig.get_path('purelib'))"
    borrowed, own = (
        subprocess.check_output([each, "-c", ask], text=True).strip() for each in (theirs, python)
    )
    Path(own, "borrowed.pth").write_text(f"{library}\n{borrowed}\n")
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    needed = [
        *settings["build-system"]["requires"],
        *settings["project"]["dependencies"],
        "hypothesis",
        "pytest",
    ]
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", *needed], check=True
    )

    for stale in library.rglob("*.py"):  # `build` would leave a module that the source no longer has.
        stale.unlink()
    variables = os.environ | {"PYTHONPATH": "", "HF_HUB_OFFLINE": "1", "HF_HOME": str(FOLDER / "hub")}
    build = [python, "setup.py", "--quiet", "build", "--build-base", FOLDER, "--build-lib", library]
    subprocess.run(build, cwd=ROOT, env={"CFLAGS": "-O1"} | variables, check=True)
    tests = [python, "-m", "pytest", "-o", "testpaths=tests/lerobot", *sys.argv[1:]]
    return subprocess.run(tests, cwd=ROOT, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
