"""Install replaybank as a user would, in clean environments outside the checkout, and run the quick start."""

import argparse
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOST, JAX = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/index.md").read_text("utf-8"), re.M | re.S)

# For each extra, code that cannot do without it.
NEEDS = {
    "jax": "import replaybank.jax",
    "gymnasium": "import replaybank.integrations.gymnasium",
    "torch": "import replaybank.integrations.torch",
    "sb3": "import replaybank.integrations.sb3",
    "ray": "import replaybank.distributed",
    "datasets": (
        r"open('data.hdf5', 'wb').write(b'\x89HDF\r\n\x1a\n'); "
        "import replaybank.datasets; replaybank.datasets.read('data.hdf5')"
    ),
}


class Environment:
    """A new virtual environment, with a home of its own."""

    def __init__(self, folder: Path, python: str) -> None:
        self.folder = folder
        self.python = folder / "bin/python"
        subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
        (folder / "home").mkdir()

    def install(self, requirement: str) -> None:
        print(f"Installing {requirement}", flush=True)
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        subprocess.run([*pip, "install", "--quiet", "--no-compile", requirement], check=True, cwd=self.folder)

    def run(self, *command: str | Path) -> subprocess.CompletedProcess[str]:
        """Run a command in an empty folder, with none of the caller's settings."""
        variables = {"PATH": os.environ["PATH"], "HOME": str(self.folder / "home")}
        with tempfile.TemporaryDirectory() as empty:
            return subprocess.run(command, cwd=empty, env=variables, capture_output=True, text=True)

    def expect_to_run(self, what: str, code: str, prefix: Sequence[str | Path] = ()) -> None:
        result = self.run(*prefix, self.python, "-c", code)
        expect(result.returncode == 0 and "Warning" not in result.stderr, what, result.stderr)

    def kernels_are_cached(self) -> bool:
        return any(self.folder.rglob("*.nbi"))


def expect(holds: bool, what: str, detail: object = "") -> None:
    if not holds:
        sys.exit(f"FAILED: {what}\n{detail}")
    print(f"ok: {what}", flush=True)


def build(folder: Path) -> Path:
    """Build the sdist, and the wheel from it. Return the wheel."""
    subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT], check=True)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    expect("replaybank/py.typed" in names, "the wheel holds py.typed", names)
    expect(any(name.endswith("/licenses/LICENSE") for name in names), "the wheel holds the licence", names)
    with tarfile.open(sdist) as archive:
        names += archive.getnames()
    strays = [name for name in names if re.search(r"/(\.venv|\.\w+_cache|__pycache__)/", name)]
    expect(not strays, "neither archive holds a cache or an environment", strays)
    return wheel


def check_missing_extras(environment: Environment) -> None:
    commands = {extra: [environment.python, "-c", code] for extra, code in NEEDS.items()}
    commands["cli"] = [environment.folder / "bin/replaybank", "--help"]
    for extra, command in commands.items():
        result = environment.run(*command)
        named = result.returncode != 0 and f'pip install ".[{extra}]"' in result.stderr
        expect(named, f"the missing extra {extra} names its install command", result.stderr)


def check_read_only(environment: Environment) -> None:
    """Run the quick start where neither the install folder nor the home can be written."""
    prefix: list[str | Path] = []
    if os.geteuid() == 0:  # Permissions do not stop root, but a mount does.
        mount = 'mount --bind -o ro "$0" "$0" && exec "$@"'
        prefix = ["unshare", "--mount", "sh", "-c", mount, environment.folder]
    subprocess.run(["chmod", "-R", "a-w", environment.folder], check=True)
    try:
        environment.expect_to_run("quick start, read-only", HOST, prefix)
    finally:
        subprocess.run(["chmod", "-R", "u+w", environment.folder], check=True)
    expect(not environment.kernels_are_cached(), "no cache could be written")


def check(environment: Environment, source: str, *, read_only: bool, jax: bool) -> None:
    environment.install(f"replaybank @ {source}")
    if read_only:
        check_read_only(environment)
    environment.expect_to_run("quick start, no extras", HOST)
    expect(environment.kernels_are_cached(), "the kernels were cached")
    check_missing_extras(environment)
    if jax:
        environment.install(f"replaybank[jax] @ {source}")
        environment.expect_to_run("quick start, jax alone", JAX)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", default=sys.executable, help="the interpreter to install for")
    parser.add_argument("--quick", action="store_true", help="only the wheel, with no extras")
    options = parser.parse_args()
    full = not options.quick
    with tempfile.TemporaryDirectory(prefix="replaybank-") as name:
        scratch = Path(name)
        wheel = build(scratch / "dist")
        check(Environment(scratch / "wheel", options.python), wheel.as_uri(), read_only=full, jax=full)
        if full:  # This installs the last commit, not the working tree.
            environment = Environment(scratch / "git", options.python)
            check(environment, f"git+{ROOT.as_uri()}", read_only=False, jax=True)


if __name__ == "__main__":
    main()
