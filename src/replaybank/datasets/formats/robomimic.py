"""robomimic and Isaac Lab: a group for each demonstration, whose `dones` never split it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from replaybank.core.records import Tree
from replaybank.datasets.errors import NeedsOption, listing
from replaybank.datasets.files.arrays import LazyArray, concatenated, in_memory, read_flags
from replaybank.datasets.files.hdf5 import Group
from replaybank.datasets.files.opening import Members, numbered
from replaybank.datasets.formats import spellings
from replaybank.datasets.formats.source import Source, other_arrays, require
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet, count_rows, wrong_total
from replaybank.datasets.trees import flatten, nest


def recognises(source: Source) -> bool:
    """An HDF5 file whose group `data` holds demonstrations, or is all that a recording without any has."""
    if not isinstance(root := source.members, Group) or "data" not in root:
        return False
    names = root.names_in("data")
    return bool(numbered(names, "demo_#")) if names else set(root) <= {"data", "mask"}


def tables(source: Source) -> TableSet:
    return demonstrations(source, lambda demo: table(demo, source.options.obs_key))


def demonstrations(source: Source, make: Callable[[Group], Table]) -> TableSet:
    """The tables that `make` gives for the groups of a file in robomimic's layout."""
    file, root = source.only_file(), source.members
    if not isinstance(root, Group):
        raise source.mismatch("an HDF5 file")
    require(root, "robomimic", "data")
    data, splits = root.group("data"), root.group("mask") if "mask" in root else {}
    lengths, success = {}, {}
    for name in _chosen(data, splits, source.options.split):
        length = (demo := data.group(name)).number_attribute("num_samples")
        # Isaac Lab writes a demonstration that ended before its first action with no `actions` at all.
        if "actions" in demo or length != 0:
            lengths[name] = length
            if (outcome := demo.number_attribute("success")) is not None:
                success[name] = bool(outcome)
    names = list(lengths)
    metadata: dict[str, Any] = {"splits": list(splits)} | ({"success": success} if success else {})
    if isinstance(text := data.attributes().get("env_args"), str):
        metadata["env_args"] = text
        with suppress(ValueError):
            metadata["env_args"] = json.loads(text)

    @contextmanager
    def opened() -> Iterator[Callable[[int], Table]]:
        with file.open() as root:
            data = root.group("data")
            yield lambda part: make(data.group(names[part]))

    table_set = TableSet(source.format, names, opened, metadata, files=lambda *_: [str(file.path)])
    if source.options.split is None:
        table_set.notes += wrong_total("'total'", data.number_attribute("total"), list(lengths.values()))
    return table_set


def _chosen(data: Group, splits: Members, split: str | None) -> list[str]:
    """The names of the demonstrations in order, or of those that `mask/<split>` lists."""
    if not (names := numbered(data, "demo_#")) and len(data):
        raise ValueError(f"expected groups named 'demo_<i>' in 'data', found {listing(data)}.")
    if split is None:
        return names
    if not isinstance(array := splits.get(split), LazyArray) or len(array.shape) != 1:
        raise ValueError(f"split: expected one of {listing(splits)}, got {split!r}.")
    listed = {name.decode() if isinstance(name, bytes) else name for name in array.read(0, array.rows)}
    if missing := listed.difference(names):
        raise ValueError(f"split {split!r} lists {listing(missing)}, which the file does not hold.")
    return [name for name in names if name in listed]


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
        return StoredFlags.of_episodes(read_flags(demo.get("dones"), rows))

    action, next_obs = demo["actions"], demo.get(f"next_{key}") or None
    rows, rewards = count_rows(action, "actions"), spellings.usual("reward", "rewards", demo)
    extras = other_arrays(demo, key, f"next_{key}", "next_obs", "actions", rewards, "dones", "initial_state")
    if (success := demo.number_attribute("success")) is not None and "success" not in extras:
        extras["success"] = in_memory("success", np.broadcast_to(bool(success), rows))
    if key == "states" and next_obs is None and _is_isaac_lab(demo, obs):
        obs = _states_from_reset(demo, obs)
    found = Table(obs, action, demo.get(rewards), read_stored_flags, next_obs, extras, may_hold_final=True)
    return found.check_length("'num_samples'", demo.number_attribute("num_samples"))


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
