"""D4RL: one flat table whose `terminals` and `timeouts` close episodes."""

from collections.abc import Mapping
from typing import Any

from replaybank.datasets.files.arrays import read_flags
from replaybank.datasets.formats.table import StoredFlags, Table, other_arrays, require

KEYS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations", "metadata")


def table(members: Mapping[str, Any]) -> Table:
    """The table of a D4RL file or mapping."""
    require(members, "d4rl", "observations", "actions", "terminals")

    def read_stored_flags(rows: int) -> StoredFlags:
        timeouts = read_flags(members["timeouts"], rows) if "timeouts" in members else None
        return StoredFlags(read_flags(members["terminals"], rows), timeouts)

    return Table(
        members["observations"],
        members["actions"],
        members.get("rewards"),
        read_stored_flags,
        members.get("next_observations"),
        other_arrays(members, *KEYS),
    )
