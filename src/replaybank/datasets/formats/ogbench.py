"""OGBench: D4RL's key names, but `terminals` only marks where a trajectory stops."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.datasets.files.arrays import read_flags
from replaybank.datasets.formats import d4rl
from replaybank.datasets.formats.table import StoredFlags, Table, require


def table(members: Mapping[str, Any]) -> Table:
    """The table of a raw file, or of the arrays that OGBench's regular or compact load gives."""
    require(members, "ogbench", "observations", "actions", "terminals")

    def read_stored_flags(rows: int) -> StoredFlags:
        stops = read_flags(members["terminals"], rows)
        success = ~read_flags(members["masks"], rows) if "masks" in members else np.zeros(rows, bool)
        final_only = ~read_flags(members["valids"], rows) if "valids" in members else None
        return StoredFlags(success, stops, final_only=final_only, goes_on=~stops)

    found = d4rl.table({key: member for key, member in members.items() if key not in ("masks", "valids")})
    found.read_stored_flags = read_stored_flags
    return found
