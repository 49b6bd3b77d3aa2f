"""Build the core for a free-threaded Python, in an environment of its own, and run the thread tests without the GIL."""

import argparse
import os
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/free-threaded"
TESTS = [
    "tests/test_threads.py",
    "tests/test_prefetch.py",
    "tests/hardening/test_input_fuzz.py",
    "tests/hardening/test_races.py",
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", help="such as python3.14t. By default micromamba installs one.")
    base = parser.parse_args().python
    if base is None:
        base = FOLDER / "conda/bin/python"
        if not base.exists():
            create = ["micromamba", "create", "--quiet", "--yes", "--prefix", FOLDER / "conda"]
            subprocess.run([*create, "--channel", "conda-forge", "python-freethreading"], check=True)
    subprocess.run([base, "-m", "venv", "--clear", "--without-pip", FOLDER / "venv"], check=True)
    python, library = FOLDER / "venv/bin/python", FOLDER / "lib"

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    needs = [
        *project["build-system"]["requires"],
        *project["project"]["dependencies"],
        "hypothesis",
        "pytest",
        "scipy",
    ]
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *needs], check=True)
    for stale in library.rglob("*.py"):  # `build` would leave a module that the source no longer has.
        stale.unlink()
    build = [python, "setup.py", "--quiet", "build", "--build-base", FOLDER, "--build-lib", library]
    subprocess.run(build, cwd=ROOT, check=True)

    # Python turns the GIL back on for a module that does not declare that it can do without.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHON_GIL"}
    variables["PYTHONPATH"] = str(library)
    check = "import sys, replaybank; assert not sys._is_gil_enabled(), 'The GIL is on.'"
    subprocess.run([python, "-c", check], env=variables, check=True)
    pytest = [python, "-m", "pytest", "-W", "error:The global interpreter lock:RuntimeWarning"]
    return subprocess.run([*pytest, *TESTS, "-k", "not (cuda or gpu)"], cwd=ROOT, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
