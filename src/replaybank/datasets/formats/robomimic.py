"""robomimic and Isaac Lab: a group for each demonstration, whose `dones` never split it."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.datasets.errors import listing
from replaybank.datasets.files.arrays import LazyArray, read_flags
from replaybank.datasets.files.hdf5 import Group
from replaybank.datasets.formats.table import StoredFlags, Table, other_arrays, require


def demos(root: Group, split: str | None) -> list[str]:
    """The names of the demonstrations in order, or of those that `mask/<split>` lists."""
    require(root, "robomimic", "data")
    data = root.group("data")
    names = sorted((name for name in data if re.fullmatch(r"demo_\d+", name)), key=lambda name: int(name[5:]))
    if len(data) and not names:
        raise ValueError(f"expected groups named 'demo_<i>' in 'data', found {listing(data)}.")
    if split is None:
        return _with_steps(data, names)
    masks = root.group("mask") if "mask" in root else {}
    if split not in masks or not isinstance(array := masks[split], LazyArray) or len(array.shape) != 1:
        raise ValueError(f"split: expected one of {listing(masks)}, got {split!r}.")
    listed = {name.decode() if isinstance(name, bytes) else name for name in array.read(0, array.rows)}
    if missing := listed.difference(names):
        raise ValueError(f"split {split!r} lists {listing(missing)}, which the file does not hold.")
    return _with_steps(data, [name for name in names if name in listed])


def _with_steps(data: Group, names: list[str]) -> list[str]:
    """Isaac Lab writes a demonstration that ended before its first action with no `actions` at all."""

    def is_empty(demo: Group) -> bool:
        return "actions" not in demo and demo.attributes().get("num_samples") == 0

    return [name for name in names if not is_empty(data.group(name))]


def metadata(root: Group) -> dict[str, Any]:
    """The env's arguments and the names of the splits."""
    found: dict[str, Any] = {"splits": list(root.group("mask")) if "mask" in root else []}
    if isinstance(text := root.group("data").attributes().get("env_args"), str):
        try:
            found["env_args"] = json.loads(text)
        except ValueError:
            found["env_args"] = text
    return found


def table(demo: Mapping[str, Any], obs_key: str | None) -> Table:
    """The table of one demonstration."""
    key = obs_key or "obs"
    obs = demo.get(key)
    if key == "obs" and not obs and "states" in demo:
        raise ValueError(
            f"has no 'obs', only {listing(demo)}. Extract observations with robomimic's "
            "dataset_states_to_obs.py, or read with obs_key='states' to observe the simulator's state."
        )
    require(demo, "robomimic", key, "actions")

    def read_stored_flags(rows: int) -> StoredFlags:
        end = np.arange(rows) == rows - 1
        dones = read_flags(demo["dones"], rows) if "dones" in demo else np.zeros(rows, bool)
        return StoredFlags(dones, end & ~dones, end)

    extras = other_arrays(
        demo, key, f"next_{key}", "next_obs", "actions", "rewards", "dones", "initial_state"
    )
    next_obs = demo.get(f"next_{key}") or None
    return Table(
        obs, demo["actions"], demo.get("rewards"), read_stored_flags, next_obs, extras, may_hold_final=True
    )
