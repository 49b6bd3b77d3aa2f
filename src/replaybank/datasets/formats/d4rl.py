"""D4RL: one flat table whose `terminals` and `timeouts` close episodes."""

import json
from contextlib import suppress

from replaybank.datasets import labels
from replaybank.datasets.files.arrays import read_flags
from replaybank.datasets.files.hdf5 import Group
from replaybank.datasets.files.opening import Members
from replaybank.datasets.formats import flat, roles, spellings
from replaybank.datasets.formats.source import Source, other_arrays, require
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet

NAMES = ("observations", "actions", "terminals")
"""The members that every D4RL file has."""


def recognises(source: Source) -> bool:
    """With `keys=`, the caller names the roles, and D4RL's names decide nothing."""
    return all(name in source.members for name in NAMES) and source.options.keys is None


def tables(source: Source) -> TableSet:
    table_set = source.episode_tables(table)
    require(members := source.members, "d4rl", *NAMES)
    keys, names = _roles(members), [name for name in members if name != "metadata"]
    if len(names) > len(keys):
        with flat.proposing_keys(source):
            arrays = {name: roles.member(members, name) for name in names}
            spellings.check_unused(arrays, keys, {}, is_one_episode=len(source.files) > 1)
    if isinstance(members, Group):
        # `write_d4rl` leaves this attribute. Other writers' attributes may hold anything.
        with suppress(KeyError, TypeError, ValueError):
            table_set.tasks, table_set.fps = labels.from_metadata(
                json.loads(members.attributes()["metadata"])
            )
    return table_set


def _roles(members: Members) -> dict[str, str]:
    """The member of each role. Home-made files spell the optional ones in their own ways."""
    # Beside `states`, a `next_states` is no next observation.
    later = [*spellings.next_obs("observations", members), "next_observation"]
    keys = {
        "obs": "observations",
        "next_obs": later[0],
        "action": "actions",
        "reward": spellings.usual("reward", "rewards", members),
        "terminated": "terminals",
        "truncated": spellings.usual("truncated", "timeouts", members),
    }
    return {role: name for role, name in keys.items() if name in members}


def table(members: Members) -> Table:
    """Row t holds an observation, the action chosen on it, and that action's reward and flags."""
    require(members, "d4rl", *NAMES)
    keys = _roles(members)
    obs, action, reward, next_obs, terminals, timeouts = (
        members[keys[role]] if role in keys else None
        for role in ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    )

    def read_stored_flags(rows: int) -> StoredFlags:
        return StoredFlags(read_flags(terminals, rows), read_flags(timeouts, rows))

    extras = other_arrays(members, *keys.values(), "metadata")
    return Table(obs, action, reward, read_stored_flags, next_obs, extras)
