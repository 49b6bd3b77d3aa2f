"""D4RL: one flat table whose `terminals` and `timeouts` close episodes."""

from replaybank.datasets.files.arrays import read_flags
from replaybank.datasets.files.opening import DataFile, Members
from replaybank.datasets.formats.table import (
    StoredFlags,
    Table,
    TableSet,
    one_table,
    other_arrays,
    require,
)
from replaybank.datasets.options import Options

USUAL_KEYS = ("observations", "actions", "rewards", "terminals")


def tables(file: DataFile, options: Options) -> TableSet:
    """The one table of a D4RL file or mapping."""
    return one_table("d4rl", file, table)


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
