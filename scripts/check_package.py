"""Install replaybank as a user would, in clean environments outside the checkout, and run the quick start."""

import argparse
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOST, JAX = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/index.md").read_text("utf-8"), re.M | re.S)

# For each extra, code that cannot do without it.
NEEDS = {
    "jax": "import replaybank.jax",
    "gymnasium": "import replaybank.integrations.gymnasium",
    "pettingzoo": "import replaybank.integrations.pettingzoo",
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

    def pip(self, command: str, *arguments: str | Path, **variables: str) -> None:
        print("pip", command, *arguments, flush=True)
        pip = [sys.executable, "-m", "pip", "--python", self.python, command, "--quiet", *arguments]
        subprocess.run(pip, check=True, cwd=self.folder, env=os.environ | variables)

    def install(self, *arguments: str | Path, **variables: str) -> None:
        self.pip("install", "--no-compile", *arguments, **variables)

    def run(self, *command: str | Path) -> subprocess.CompletedProcess[str]:
        """Run a command in an empty folder, with none of the caller's settings."""
        variables = {"PATH": os.environ["PATH"], "HOME": str(self.folder / "home")}
        with tempfile.TemporaryDirectory() as empty:
            return subprocess.run(command, cwd=empty, env=variables, capture_output=True, text=True)

    def expect_to_run(self, what: str, code: str, prefix: Sequence[str | Path] = ()) -> None:
        result = self.run(*prefix, self.python, "-c", code)
        expect(result.returncode == 0 and "Warning" not in result.stderr, what, result.stderr)


def expect(holds: bool, what: str, detail: object = "") -> None:
    if not holds:
        sys.exit(f"FAILED: {what}\n{detail}")
    print(f"ok: {what}", flush=True)


def sources(*suffixes: str) -> set[str]:
    package = ROOT / "src/replaybank"
    return {
        path.relative_to(package.parent).as_posix() for path in package.rglob("*") if path.suffix in suffixes
    }


def build_sdist(folder: Path) -> Path:
    subprocess.run(
        [sys.executable, "-m", "build", "--quiet", "--sdist", "--outdir", folder, ROOT], check=True
    )
    (sdist,) = folder.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = archive.getnames()
    missing = sources(".py", ".pyi", ".pyx", ".pxd", ".h") - {name.partition("/src/")[2] for name in names}
    expect(not missing, "the sdist holds every source", missing)
    strays = [
        name for name in names if re.search(r"/(\.venv|\.\w+_cache|__pycache__|build)/|\.(c|so|pyd)$", name)
    ]
    expect(not strays, "the sdist holds nothing that was built", strays)
    return sdist


def build_wheel(environment: Environment, sdist: Path) -> Path:
    """Build from the sdist, for the environment's Python."""
    environment.pip("wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", sdist.parent, sdist)
    (wheel,) = sdist.parent.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if name.startswith("replaybank/")}
        compiled = {name: archive.read(name) for name in names if name.endswith((".so", ".pyd"))}
        expect(any(name.endswith("/LICENSE") for name in archive.namelist()), "the wheel holds the licence")
    odd = (names - compiled.keys()) ^ sources(".py", ".pyi", ".typed")
    expect(not odd, "the wheel holds the modules, the stubs and py.typed, and no other source", odd)
    odd = {name.partition(".")[0] + ".pyx" for name in compiled} ^ sources(".pyx")
    expect(not odd, "the wheel holds the whole core", odd)
    expect(not any(b".debug_info" in code for code in compiled.values()), "the core has no debug information")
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


def check_wheel(environment: Environment, wheel: Path, *, full: bool) -> None:
    environment.install("--only-binary=:all:", wheel, CC="false")
    environment.expect_to_run("quick start from the wheel, installed with no compiler", HOST)
    check_missing_extras(environment)
    if full:
        check_read_only(environment)
        environment.install(f"{wheel}[jax]")
        environment.expect_to_run("quick start, jax alone", JAX)
    # NumPy 1.26 has no wheels for Python 3.13 or later.
    if (
        environment.run(environment.python, "-c", "import sys; assert sys.version_info < (3, 13)").returncode
        == 0
    ):
        environment.install("--no-warn-conflicts", "numpy==1.26.*")
        environment.expect_to_run("quick start from the wheel, on NumPy 1.26", HOST)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", default=sys.executable, help="the interpreter to install for")
    parser.add_argument("--quick", action="store_true", help="only the wheel, with no extras")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="replaybank-") as name:
        scratch = Path(name)
        sdist, environment = build_sdist(scratch / "dist"), Environment(scratch / "wheel", options.python)
        check_wheel(environment, build_wheel(environment, sdist), full=not options.quick)
        if options.quick:
            return

        environment = Environment(scratch / "sdist", options.python)
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
        environment.install(*project["build-system"]["requires"], *project["project"]["dependencies"])
        environment.install("--no-index", "--no-build-isolation", "--no-cache-dir", sdist)
        environment.expect_to_run("quick start from the sdist, built offline", HOST)

        environment = Environment(scratch / "git", options.python)
        environment.install(f"replaybank @ git+{ROOT.as_uri()}")  # The last commit, not the working tree.
        environment.expect_to_run("quick start from a git URL", HOST)


if __name__ == "__main__":
    main()
