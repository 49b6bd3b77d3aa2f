"""d3rlpy: flat arrays up to release 1.1, and a set of arrays for each episode from 2.1 on."""

from typing import Any

import numpy as np

from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.files.arrays import LazyArray, read_flags, trimmed
from replaybank.datasets.files.opening import Members
from replaybank.datasets.formats import d4rl
from replaybank.datasets.formats.source import Source, other_arrays, require
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet, count_rows, last_row

_FLAT = ("observations", "actions", "rewards", "terminals")
_SETTINGS = ("episode_terminals", "discrete_action", "version", "create_mask", "mask_size")


def recognises(source: Source) -> bool:
    """Flat files have D4RL's names and some of their own. Layout 2.1 counts its episodes."""
    names = set(source.members)
    if names.issuperset(d4rl.NAMES):
        return bool(names & {"episode_terminals", "discrete_action"})
    return "num_episodes" in names and bool(names & {"columns", "version"})


def tables(source: Source) -> TableSet:
    """A table for each episode of layout 2.1, or the one table of an older file."""
    source.only_file()
    if _version(members := source.members) != "2.1" and "num_episodes" not in members:
        return source.tables(_flat_table)
    count = _scalar(members, "num_episodes")
    if not isinstance(count, int) or not 0 <= count <= len(members):
        raise ValueError(f"declares {count!r} episodes, but holds only {listing(members)}.")
    if f"actions_{count}" in members:
        raise ValueError(f"holds more episodes than its 'num_episodes' of {count}. Correct that number.")
    return source.tables_in_file([f"episode {i}" for i in range(count)], _episode_table)


def _version(members: Members) -> str | None:
    """The version of the layout, which the oldest files do not state."""
    if "version" not in members:
        return None
    found = _scalar(members, "version")
    found = found.decode() if isinstance(found, bytes) else str(found)
    if found not in ("1.0", "2.1"):
        raise ValueError(f"expected d3rlpy's layout version '1.0' or '2.1', got {found[:20]!r}.")
    return found


def _scalar(members: Members, key: str) -> Any:
    require(members, "d3rlpy", key)
    array = members[key]
    if not isinstance(array, LazyArray) or array.shape not in ((), (1,)):
        raise ValueError(f"expected a single value in {key!r}.")
    return np.asarray(array.read(0, 1)).item()


def _flat_table(members: Members) -> Table:
    """The table of a file of release 1.1 or earlier."""
    require(members, "d3rlpy", *_FLAT)
    obs, action, reward, terminals = (members[key] for key in _FLAT)
    extras, is_old = other_arrays(members, *_FLAT, *_SETTINGS), _version(members) is None

    def read_stored_flags(rows: int) -> StoredFlags:
        ends = members.get("episode_terminals", terminals)
        make = StoredFlags.from_next_rows if is_old else StoredFlags.of_episodes
        return make(read_flags(terminals, rows + is_old), read_flags(ends, rows + is_old))

    # Up to release 1.0 an action's reward and flags are in the next row, and last rows are no steps.
    if is_old:
        total = count_rows((obs, action, reward), "observations, actions and rewards")
        action, extras = trimmed((action, extras), total, 0, total - 1)
        reward = trimmed(reward, total, 1, total)
    return Table(obs, action, reward, read_stored_flags, extras=extras, may_hold_final=is_old)


def _episode_table(episode: int, members: Members) -> Table:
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
        return StoredFlags.of_episodes(last_row(rows) & bool(_scalar(members, f"terminated_{episode}")))

    return Table(member("observations"), member("actions"), member("rewards"), read_stored_flags)
