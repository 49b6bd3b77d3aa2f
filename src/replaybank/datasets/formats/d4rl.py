"""D4RL: one flat table whose `terminals` and `timeouts` close episodes."""

from collections.abc import Mapping
from typing import Any

from replaybank.datasets.columns import read_flags
from replaybank.datasets.table import Marks, Table, others, require

KEYS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations", "metadata")


def table(members: Mapping[str, Any]) -> Table:
    """The table of a D4RL file or mapping."""
    require(members, "d4rl", "observations", "actions", "terminals")

    def marks(rows: int) -> Marks:
        timeouts = read_flags(members["timeouts"], rows) if "timeouts" in members else None
        return Marks(read_flags(members["terminals"], rows), timeouts)

    return Table(
        members["observations"],
        members["actions"],
        members.get("rewards"),
        marks,
        members.get("next_observations"),
        others(members, *KEYS),
    )
