"""OGBench: D4RL's key names, but `terminals` only marks where a trajectory stops."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.datasets.files.arrays import read_flags
from replaybank.datasets.files.opening import DataFile, Members
from replaybank.datasets.formats import d4rl
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet, one_table, require
from replaybank.datasets.options import Options


def tables(file: DataFile, options: Options) -> TableSet:
    """The one table of an OGBench file or mapping."""
    table_set = one_table("ogbench", file, table)
    with file.open() as members:
        table_set.guessed = is_guess(members)
    return table_set


def is_guess(members: Members) -> bool:
    """Whether the members lack the keys that only OGBench has."""
    return "masks" not in members and "valids" not in members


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
