"""What a program can call: the public names with their signatures, and the command's flags and answers.

`write.py` ran this on the release. The tests run it on today's code, and compare.
"""

import contextlib
import importlib
import inspect
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
from released.recipes import KEPT
from support import dataset_files

MODULES = [
    "replaybank",
    "replaybank.checkpoint",
    "replaybank.datasets",
    "replaybank.distributed",
    "replaybank.integrations.gymnasium",
    "replaybank.integrations.lerobot",
    "replaybank.integrations.pettingzoo",
    "replaybank.integrations.sb3",
    "replaybank.integrations.torch",
    "replaybank.jax",
    "replaybank.jax.sharding",
    "replaybank.torch",
]

_PROTOCOLS = ("__len__", "__iter__", "__getitem__", "__enter__", "__exit__")
_MADE_BY_THE_LIBRARY = ("Dataset", "State")


def signature(member):
    """Return a callable's signature without annotations and `self`."""
    kept = [each for each in inspect.signature(member).parameters.values() if each.name != "self"]
    return inspect.Signature([each.replace(annotation=each.empty) for each in kept])


def public_lines():
    """Yield `module:name(arguments)` for all that can be called, and `module:name` for the rest."""
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            value, place = getattr(module, name), f"{module_name}:{name}"
            is_error = isinstance(value, type) and issubclass(value, Exception)
            yield place if is_error or name in _MADE_BY_THE_LIBRARY else f"{place}{signature(value)}"
            if isinstance(value, type) and name != "State":
                for member_name in _public_members(value):
                    member = getattr(value, member_name)
                    yield f"{place}.{member_name}{signature(member) if callable(member) else ''}"


def _public_members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("replaybank")]
    names = {name for base in ours for name in vars(base) if name[0] != "_" or name in _PROTOCOLS}
    # A dataclass's fields are in its constructor's signature, and on the class only if they have a default.
    return sorted(names - getattr(cls, "__dataclass_fields__", {}).keys())


COMMANDS = ["inspect", "audit", "stats", "convert", "verify"]
CALLS = [
    "inspect good.hdf5 --plot",
    "inspect good.hdf5 --plot other.svg --overwrite --format d4rl --no-extras",
    "inspect demos.hdf5 --split valid --obs-key obs",
    "inspect steps",
    "inspect sequences",
    "inspect items",
    "inspect missing.hdf5",
    "inspect good.hdf5 --no-such-flag",
    "audit good.hdf5",
    "audit good.hdf5 --quick",
    "audit timed.hdf5",
    "audit timed.hdf5 --time-limit 5",
    "audit steps",
    "stats good.hdf5",
    "stats good.hdf5 action",
    "convert good.hdf5 made --capacity 100 --num-envs 2 --frame-stack 1 --stack-axis 0",
    "convert good.hdf5 made",
    "convert good.hdf5 made --overwrite",
    "convert good.hdf5 made.hdf5",
    "convert good.hdf5 made-v0 --to minari",
    "convert good.hdf5 made-lerobot --to lerobot --fps 10 --tasks push",
    "convert good.hdf5 made.npz",
    "convert steps smaller --to checkpoint --capacity 4",
    "verify good.hdf5",
    "verify steps",
    "verify sharded",
    "verify damaged",
    "verify missing",
]
"""Run in order, each with `--json`, in a folder that `make_inputs` has filled."""


def make_inputs(folder: Path):
    dataset_files.d4rl(folder / "good.hdf5", dataset_files.play())
    timed = [episode._replace(terminated=True) for episode in dataset_files.play([5] * 4)]
    dataset_files.d4rl(folder / "timed.hdf5", timed)
    dataset_files.robomimic(folder / "demos.hdf5", dataset_files.play())
    for name, kept in [
        ("steps", "host/steps-stacks-prioritized"),
        ("sequences", "host/sequences-recent"),
        ("items", "host/items"),
        ("damaged", "host/steps"),
        ("sharded", "sharded"),
    ]:
        shutil.copytree(KEPT / "0.1.0" / kept, folder / name)
    file = next((folder / "damaged").glob("steps-*.npy"))
    np.save(file, ~np.load(file))


def run(*arguments):
    """Return the command's exit status and its stdout."""
    from replaybank.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        return int(main(list(arguments))), out.getvalue()


def flags(*command):
    """List the flags that `--help` shows, and as `--flag value` each of their choices."""
    found = []
    for names, choices in re.findall(
        r"^  (-[-\w]+(?:, -[-\w]+)*)(?: \[(\S+\|\S+)\])?", run(*command, "--help")[1], re.M
    ):
        found += names.split(", ") + [f"{names} {choice}" for choice in choices.split("|") if choice]
    return found


def keys(value, path=""):
    """Return the paths through a JSON value, each with the type at its end. A null promises only its key."""
    if isinstance(value, dict):
        return {path + ": object"}.union(*(keys(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {path + ": array"}.union(*(keys(item, f"{path}[]") for item in value))
    kinds = {bool: ": boolean", int: ": number", float: ": number", str: ": string", type(None): ""}
    return {path + kinds[type(value)]}


def answers(folder: Path):
    """Return the exit status and the JSON keys of each of `CALLS`."""
    make_inputs(folder)
    with contextlib.chdir(folder):
        results = {call: run(*call.split(), "--json") for call in CALLS}
    return {
        call: {"status": status, "keys": sorted(keys(json.loads(out)))}
        for call, (status, out) in results.items()
    }
