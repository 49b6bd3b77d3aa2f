"""D4RL: one flat table whose `terminals` and `timeouts` close episodes."""

import json
from contextlib import suppress

from replaybank.datasets import labels
from replaybank.datasets.files.arrays import read_flags
from replaybank.datasets.files.hdf5 import Group
from replaybank.datasets.files.opening import Members
from replaybank.datasets.formats import flat
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import (
    StoredFlags,
    Table,
    TableSet,
    other_arrays,
    require,
)
from replaybank.datasets.options import Options

USUAL_KEYS = ("observations", "actions", "rewards", "terminals")
OPTIONS = ()


def has_names(members: Members) -> bool:
    """Whether the members include those that every D4RL file has."""
    return all(key in members for key in ("observations", "actions", "terminals"))


def recognises(source: Source, options: Options) -> bool:
    """With `keys=`, the caller names the roles, and D4RL's names decide nothing."""
    return has_names(source.members) and options.keys is None


def tables(source: Source, options: Options) -> TableSet:
    """A table for each file."""
    table_set = source.episode_tables("d4rl", table, joins=bool(options.format))
    table_set.notes += [] if options.format else flat.unused_members(list(source.members))
    if isinstance(source.members, Group):
        # `write_d4rl` leaves this attribute. Other writers' attributes may hold anything.
        with suppress(KeyError, TypeError, ValueError):
            table_set.tasks, table_set.fps = labels.from_metadata(
                json.loads(source.members.attributes()["metadata"])
            )
    return table_set


def table(members: Members) -> Table:
    """Row t holds an observation, the action chosen on it, and that action's reward and flags."""
    require(members, "d4rl", "observations", "actions", "terminals")
    # Home-made files often spell these three in the singular.
    rewards, timeouts, next_obs = (
        key if key in members else key[:-1] for key in ("rewards", "timeouts", "next_observations")
    )

    def read_stored_flags(rows: int) -> StoredFlags:
        truncated = read_flags(members[timeouts], rows) if timeouts in members else None
        return StoredFlags(read_flags(members["terminals"], rows), truncated)

    return Table(
        members["observations"],
        members["actions"],
        members.get(rewards),
        read_stored_flags,
        members.get(next_obs),
        other_arrays(members, *USUAL_KEYS, rewards, timeouts, next_obs, "metadata"),
    )
