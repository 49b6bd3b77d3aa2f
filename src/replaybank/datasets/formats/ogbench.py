"""OGBench: D4RL's key names, but `terminals` only marks where a trajectory stops."""

import functools

import numpy as np

from replaybank.datasets.errors import NeedsOption, listing
from replaybank.datasets.files import hdf5
from replaybank.datasets.files.arrays import read_flags
from replaybank.datasets.files.opening import Members
from replaybank.datasets.formats import d4rl, spellings
from replaybank.datasets.formats.source import Source, require
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet, count_rows

_OWN_KEYS = {"masks", "valids"}


def recognises(source: Source) -> bool:
    """D4RL's names, with a key that only OGBench has or with neither rewards nor timeouts."""
    if not d4rl.recognises(source):
        return False
    names = set(source.members)
    if rewards := spellings.hinted("reward", names):
        return bool(names & _OWN_KEYS and spellings.ordinary("reward", rewards))
    return bool(names & _OWN_KEYS) or not spellings.hinted("truncated", names)


def tables(source: Source) -> TableSet:
    if not source.options.format and not _is_certain(source):
        raise NeedsOption(
            f"cannot tell D4RL from OGBench by the keys {listing(source.members)}. Pass format='d4rl' if "
            "'terminals' are terminations, or format='ogbench' if they only mark where trajectories stop."
        )
    # If `masks` are not read as terminations, a critic needs them among the extras.
    make = functools.partial(table, keeps_masks=source.options.terminals in ("truncate", "ignore"))
    table_set = source.episode_tables(make)
    table_set.marks_success = True
    return table_set


def _is_certain(source: Source) -> bool:
    """OGBench stores no timeouts. A file without its own keys must be an npz of trajectories of one length."""
    members = source.members
    if not _OWN_KEYS.isdisjoint(members):
        return not spellings.hinted("truncated", members)
    stops = read_flags(members["terminals"], count_rows(members["actions"], "actions"))
    lengths = np.diff(np.flatnonzero(stops), prepend=-1)
    if isinstance(members, hdf5.Group) or (len(source.files) > 1 and len(lengths) < 2):
        return False
    # A slice of OGBench's arrays may stop in the middle of a trajectory, but not run on past its length.
    return not len(lengths) or lengths.min() == lengths.max() >= len(stops) - lengths.sum()


def table(members: Members, keeps_masks: bool) -> Table:
    """The table of a raw file, or of the arrays that OGBench's regular or compact load gives."""
    require(members, "ogbench", *d4rl.NAMES)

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
