"""d3rlpy: flat arrays up to release 1.1, and a set of arrays for each episode from 2.1 on."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.files.arrays import LazyArray, read_flags
from replaybank.datasets.formats import d4rl
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import (
    StoredFlags,
    Table,
    TableSet,
    count_rows,
    last_row,
    other_arrays,
    require,
    tables_in_file,
    unequal,
)
from replaybank.datasets.options import Options
from replaybank.datasets.trees import tree_map

OPTIONS = ()
_FLAT = ("observations", "actions", "rewards", "terminals")
_SETTINGS = ("episode_terminals", "discrete_action", "version", "create_mask", "mask_size")


def recognises(source: Source, options: Options) -> bool:
    """Flat files have D4RL's names and some of their own. Layout 2.1 counts its episodes."""
    names = set(source.members)
    if d4rl.has_names(source.members):
        return bool(names & {"episode_terminals", "discrete_action"})
    return "num_episodes" in names and bool(names & {"columns", "version"})


def tables(source: Source, options: Options) -> TableSet:
    """A table for each episode of layout 2.1, or the one table of an older file."""
    file, members = source.only_file("d3rlpy"), source.members
    if _version(members) != "2.1" and "num_episodes" not in members:
        return source.tables("d3rlpy", _flat_table)
    parts = [f"episode {i}" for i in range(_count_episodes(members))]
    return tables_in_file("d3rlpy", file, parts, _episode_table)


def _version(members: Mapping[str, Any]) -> str | None:
    """The version of the layout, which the oldest files do not state."""
    if "version" not in members:
        return None
    found = _scalar(members, "version")
    found = found.decode() if isinstance(found, bytes) else str(found)
    if found not in ("1.0", "2.1"):
        raise ValueError(f"expected d3rlpy's layout version '1.0' or '2.1', got {found[:20]!r}.")
    return found


def _scalar(members: Mapping[str, Any], key: str) -> Any:
    require(members, "d3rlpy", key)
    array = members[key]
    if not isinstance(array, LazyArray) or array.shape not in ((), (1,)):
        raise ValueError(f"expected a single value in {key!r}.")
    return np.asarray(array.read(0, 1)).item()


def _flat_table(members: Mapping[str, Any]) -> Table:
    """The table of a file of release 1.1 or earlier."""
    require(members, "d3rlpy", *_FLAT)
    obs, action, reward, terminals = (members[key] for key in _FLAT)
    ends = members.get("episode_terminals", terminals)
    extras = other_arrays(members, *_FLAT, *_SETTINGS)
    if _version(members) is not None:

        def read_stored_flags(rows: int) -> StoredFlags:
            terminated, end = read_flags(terminals, rows), read_flags(ends, rows)
            return StoredFlags(terminated, end & ~terminated, end)

        return Table(obs, action, reward, read_stored_flags, extras=extras)

    # Up to release 1.0 an action's reward and flags are in the next row, and last rows are no steps.
    total = count_rows(obs, "observations")
    for tree, what in ((action, "actions"), (reward, "rewards")):
        if count_rows(tree, what) != total:
            raise unequal(obs, tree)

    def read_shifted_flags(rows: int) -> StoredFlags:
        terminated, end = read_flags(terminals, total), read_flags(ends, total)
        return StoredFlags(terminated[1:], (end & ~terminated)[1:], end[1:], final_only=end[:-1])

    action, extras = tree_map(lambda c: c.part(0, total - 1) if c.rows == total else c, (action, extras))
    reward = tree_map(lambda array: array.part(1, total), reward)
    return Table(obs, action, reward, read_shifted_flags, extras=extras, may_hold_final=True)


def _count_episodes(members: Mapping[str, Any]) -> int:
    """The number of episodes in a file of version 2.1."""
    episodes = _scalar(members, "num_episodes")
    if not isinstance(episodes, int) or not 0 <= episodes <= len(members):
        raise ValueError(f"declares {episodes!r} episodes, but holds only {listing(members)}.")
    if f"actions_{episodes}" in members:
        raise ValueError(f"holds more episodes than its 'num_episodes' of {episodes}. Correct that number.")
    return episodes


def _episode_table(members: Mapping[str, Any], episode: int) -> Table:
    """The table of one episode in a file of version 2.1."""
    if f"terminated_{episode}" not in members:  # It is written last.
        raise DamagedFile("is absent or unfinished, although 'num_episodes' counts it.")

    def member(name: str) -> Any:
        key = f"{name}_{episode}"
        if f"{key}_0" not in members:
            require(members, "d3rlpy", key)
            return members[key]
        parts: list[Any] = []
        while (part := f"{key}_{len(parts)}") in members:
            parts.append(members[part])
        return tuple(parts)

    def read_stored_flags(rows: int) -> StoredFlags:
        end = last_row(rows)
        terminated = end & bool(_scalar(members, f"terminated_{episode}"))
        return StoredFlags(terminated, end & ~terminated, end)

    return Table(member("observations"), member("actions"), member("rewards"), read_stored_flags)
