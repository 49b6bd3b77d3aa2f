"""OGBench: D4RL's key names, but `terminals` only marks where a trajectory stops."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.datasets.errors import errors_named, listing
from replaybank.datasets.files import hdf5
from replaybank.datasets.files.arrays import read_flags
from replaybank.datasets.findings import Finding, on_rows
from replaybank.datasets.formats import d4rl
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet, count_rows, require
from replaybank.datasets.options import Options

OPTIONS = ()
_OWN_KEYS = {"masks", "valids"}


def recognises(source: Source, options: Options) -> bool:
    """D4RL's names, with a key that only OGBench has or with neither rewards nor timeouts."""
    names = set(source.members)
    like_d4rl = names & {"rewards", "reward", "timeouts", "timeout"}
    return d4rl.recognises(source, options) and bool(names & _OWN_KEYS or not like_d4rl)


def tables(source: Source, options: Options) -> TableSet:
    """A table for each file."""
    members = source.members
    is_guess = _OWN_KEYS.isdisjoint(members)
    # OGBench writes npz, and stores no timeouts.
    unlike = isinstance(members, hdf5.Group) if is_guess else "timeouts" in members
    if unlike and not options.format:
        raise ValueError(
            f"cannot tell D4RL from OGBench by the keys {listing(members)}. Pass format='d4rl' if "
            "'terminals' are terminations, or format='ogbench' if they only mark where trajectories stop."
        )
    # If `masks` are not read as terminations, a critic needs them among the extras.
    make = functools.partial(table, keeps_masks=options.terminals in ("truncate", "ignore"))
    table_set = source.episode_tables("ogbench", make, joins=bool(options.format))
    if is_guess and not options.format:
        table_set.notes += _doubts(source)
    return table_set


def _doubts(source: Source) -> list[Finding]:
    """A finding if the trajectories differ in length, which OGBench's never do."""
    stops = np.zeros(0, bool)
    for file in source.files:
        with errors_named(source.name, file.name), file.open() as members:
            stops = np.append(
                stops, read_flags(members["terminals"], count_rows(members["actions"], "actions"))
            )
    ends = np.flatnonzero(stops)
    lengths = np.diff(ends, prepend=-1)
    # A slice of OGBench's arrays may stop in the middle of a trajectory, but not run on past its length.
    if not len(ends) or (lengths.min() == lengths.max() >= len(stops) - 1 - ends[-1]):
        return []
    message = (
        "Read as OGBench, in which 'terminals' are no terminations. But its episodes have one length, "
        "and these differ, as D4RL's do. Flags read as truncations"
    )
    remedy = (
        'Read with format="d4rl" if the episodes terminated there. If they were only stopped, '
        'confirm this reading with format="ogbench".'
    )
    return [on_rows("ambiguous_format", ends, message, remedy, options={"format": "d4rl"})]


def table(members: Mapping[str, Any], keeps_masks: bool) -> Table:
    """The table of a raw file, or of the arrays that OGBench's regular or compact load gives."""
    require(members, "ogbench", "observations", "actions", "terminals")

    def read_stored_flags(rows: int) -> StoredFlags:
        stops = read_flags(members["terminals"], rows)
        success = ~read_flags(members["masks"], rows) if "masks" in members else np.zeros(rows, bool)
        final_only = ~read_flags(members["valids"], rows) if "valids" in members else None
        return StoredFlags(success, stops, final_only=final_only, goes_on=~stops)

    found = d4rl.table({key: member for key, member in members.items() if key not in _OWN_KEYS})
    found.read_stored_flags = read_stored_flags
    if keeps_masks and "masks" in members:
        found.extras["masks"] = members["masks"]
    return found
