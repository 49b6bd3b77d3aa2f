"""robomimic and Isaac Lab: a group for each demonstration, whose `dones` never split it."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from replaybank.core.records import Tree
from replaybank.datasets.errors import NeedsOption, listing
from replaybank.datasets.files.arrays import LazyArray, concatenated, in_memory, read_flags
from replaybank.datasets.files.hdf5 import Group
from replaybank.datasets.formats import spellings
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import (
    StoredFlags,
    Table,
    TableSet,
    check_length,
    count_rows,
    last_row,
    other_arrays,
    require,
    wrong_total,
)
from replaybank.datasets.options import Options
from replaybank.datasets.trees import flatten, nest

OPTIONS = ("obs_key", "split")


def recognises(source: Source, options: Options) -> bool:
    """An HDF5 file whose group `data` holds demonstrations, or is all that a recording without any has."""
    if not isinstance(root := source.members, Group) or "data" not in root:
        return False
    names = root.names_in("data")
    return any(re.fullmatch(r"demo_\d+", name) for name in names) if names else set(root) <= {"data", "mask"}


def tables(source: Source, options: Options) -> TableSet:
    """A table for each demonstration."""
    return demonstrations(source, options, "robomimic", lambda demo: table(demo, options.obs_key))


def demonstrations(source: Source, options: Options, format: str, make: Callable[[Group], Table]) -> TableSet:
    """The tables that `make` gives for the groups of a file in robomimic's layout."""
    file, root = source.only_file(format), source.members
    if not isinstance(root, Group):
        raise source.mismatch(format, "an HDF5 file")
    names = _demos(root, options.split)

    @contextmanager
    def opened() -> Iterator[Callable[[int], Table]]:
        with file.open() as root:
            data = root.group("data")
            yield lambda part: make(data.group(names[part]))

    table_set = TableSet(format, names, opened, _metadata(root, names), files=lambda *_: [str(file.path)])
    if options.split is None:
        data = root.group("data")
        samples = [data.group(name).number_attribute("num_samples") for name in names]
        table_set.notes += wrong_total("'total'", data.number_attribute("total"), samples)
    return table_set


def _demos(root: Group, split: str | None) -> list[str]:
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
        return "actions" not in demo and demo.number_attribute("num_samples") == 0

    return [name for name in names if not is_empty(data.group(name))]


def _metadata(root: Group, names: list[str]) -> dict[str, Any]:
    """The env's arguments, the names of the splits, and which of Isaac Lab's demonstrations succeeded."""
    found: dict[str, Any] = {"splits": list(root.group("mask")) if "mask" in root else []}
    data = root.group("data")
    outcomes = {name: data.group(name).number_attribute("success") for name in names}
    if success := {name: bool(outcome) for name, outcome in outcomes.items() if outcome is not None}:
        found["success"] = success
    if isinstance(text := data.attributes().get("env_args"), str):
        try:
            found["env_args"] = json.loads(text)
        except ValueError:
            found["env_args"] = text
    return found


def table(demo: Group, obs_key: str | None) -> Table:
    """The table of one demonstration."""
    key = obs_key or "obs"
    obs = demo.get(key)
    if key == "obs" and not obs and "states" in demo:
        raise NeedsOption(
            f"has no 'obs', only {listing(demo)}. Extract observations with robomimic's "
            "dataset_states_to_obs.py, or read with obs_key='states' to observe the simulator's state."
        )
    require(demo, "robomimic", key, "actions")

    def read_stored_flags(rows: int) -> StoredFlags:
        end = last_row(rows)
        dones = read_flags(demo["dones"], rows) if "dones" in demo else np.zeros(rows, bool)
        return StoredFlags(dones, end & ~dones, end)

    action, next_obs = demo["actions"], demo.get(f"next_{key}") or None
    rows, rewards = count_rows(action, "actions"), spellings.usual("reward", "rewards", demo)
    check_length("'num_samples'", demo.number_attribute("num_samples"), rows)
    extras = other_arrays(demo, key, f"next_{key}", "next_obs", "actions", rewards, "dones", "initial_state")
    if (success := demo.number_attribute("success")) is not None and "success" not in extras:
        extras["success"] = in_memory("success", np.broadcast_to(bool(success), rows))
    if key == "states" and next_obs is None and _is_isaac_lab(demo, obs):
        obs = _states_from_reset(demo, obs)
    return Table(obs, action, demo.get(rewards), read_stored_flags, next_obs, extras, may_hold_final=True)


def _is_isaac_lab(demo: Group, states: Tree) -> bool:
    """robomimic's `states` is one array. Isaac Lab's is a group of the scene's assets, by their kind."""
    kinds = {"articulation", "rigid_object", "deformable_object"}
    return "initial_state" in demo or (isinstance(states, dict) and bool(kinds & set(states)))


def _states_from_reset(demo: Group, states: Tree) -> Tree:
    """Isaac Lab records `states` after each action, and the state before the first as `initial_state`."""
    after, start = flatten(states, "states"), flatten(demo.get("initial_state"), "states")
    if missing := [path.replace("states", "initial_state", 1) for path in after if path not in start]:
        raise ValueError(
            f"lacks {listing(missing)}. Isaac Lab records 'states' after each action, so the state before "
            "the first is unknown. Read its 'obs' instead, and take the states from the extras."
        )

    def last_reset(first: LazyArray, later: LazyArray) -> LazyArray:
        # An env that was reset several times before its first action has a row for each reset.
        if first.shape != later.shape[1:]:
            return first.part(max(first.rows - 1, 0), first.rows)
        return in_memory(first.name, np.asarray(first.read(0, max(first.rows, 1)))[None])

    joined = {path: concatenated(last_reset(start[path], array), array) for path, array in after.items()}
    return nest(joined)["states"]
