"""The imitation library's trajectories: T actions, T+1 observations and one `terminal` flag each.

Its `infos` are pickles or jsonpickle text, and are never read.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from replaybank.core.records import Tree
from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.files.arrays import read_flags, read_scalars, trimmed
from replaybank.datasets.files.columns import Columns, as_array
from replaybank.datasets.files.opening import Members, check_file, natural_order
from replaybank.datasets.formats.source import Source, require
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet, count_rows, last_row

_KEYS = {"obs", "acts", "terminal"}


def recognises(source: Source) -> bool:
    """An npz file with the library's names, or Arrow or Parquet files with those columns."""
    return _KEYS | {"indices"} <= set(source.members) or bool(_shards(source))


def _shards(source: Source) -> list[Path]:
    """The files that Hugging Face's `datasets` wrote, if they hold trajectories."""
    if source.files or source.path is None:
        return []
    paths = [source.path]
    if (folder := source.path).is_dir():
        patterns = ("*.arrow", "train/*.arrow", "*.parquet", "data/*.parquet")
        found = (
            [p for p in folder.glob(each) if not p.name.startswith((".", "cache-"))] for each in patterns
        )
        paths = sorted(next(filter(None, found), []), key=lambda path: natural_order(path.name))
    is_table = paths and check_file(paths[0]).startswith((b"PAR1", b"\xff\xff\xff\xff"))
    return paths if is_table and set(_columns(paths[0]).names) >= _KEYS else []


def _columns(path: Path) -> Columns:
    return Columns(path.parent, path.name)


def tables(source: Source) -> TableSet:
    shards = _shards(source)
    return _arrow_tables(shards) if shards else _npz_tables(source)


def _npz_tables(source: Source) -> TableSet:
    """An npz file joins the trajectories, and lists the cuts in `indices`."""
    source.only_file()
    require(members := source.members, "imitation", "obs", "acts", "terminal", "indices")
    steps, episodes = count_rows(members["acts"], "actions"), count_rows(members["terminal"], "flags")
    if not episodes:
        raise ValueError("holds no steps.")
    terminal = read_flags(members["terminal"], episodes)
    cuts = np.concatenate([[0], read_scalars(members["indices"], episodes - 1), [steps]])
    if not (np.diff(cuts) >= 0).all() or (cuts % 1).any():
        raise ValueError(f"'indices': expected rising row numbers up to {steps}, got {listing(cuts[1:-1])}.")
    if (rows := count_rows(members["obs"], "observations")) != steps + episodes:
        raise ValueError(
            f"'obs': expected {steps} rows and one more for each of {episodes} episodes, got {rows}."
        )
    if "rews" in members and (rows := count_rows(members["rews"], "rewards")) != steps:
        raise ValueError(f"'rews': expected {steps} rows, as 'acts' has, got {rows}.")

    def make(k: int, members: Members) -> Table:
        start, stop = int(cuts[k]), int(cuts[k + 1])
        obs = trimmed(members["obs"], steps + episodes, start + k, stop + k + 1)
        action, reward = trimmed((members["acts"], members.get("rews")), steps, start, stop)
        return _table(obs, action, reward, terminal[k])

    return source.tables_in_file([f"episode {k}" for k in range(episodes)], make)


def _arrow_tables(paths: Sequence[Path]) -> TableSet:
    """A table for each row of the Arrow or Parquet files that Hugging Face's `datasets` wrote."""
    places: list[tuple[Path, int]] = []
    damage = []
    for path in paths:
        try:
            places += [(path, row) for row in range(_columns(path).rows)]
        except DamagedFile as error:
            damage.append(str(error))

    @contextmanager
    def opened() -> Iterator[Callable[[int], Table]]:
        columns_of = functools.lru_cache(1)(_columns)
        yield lambda part: _row_table(columns_of(places[part][0]), places[part][1])

    # A file's name says how many there are, as in `data-00000-of-00003.arrow`.
    declared = re.search(r"-of-([0-9]+)", paths[0].name)
    if declared and int(declared[1]) > len(paths):
        damage.append(f"holds {len(paths)} of its {int(declared[1])} files.")
    return TableSet("imitation", [f"{path.name}, row {row}" for path, row in places], opened, damage=damage)


def _row_table(columns: Columns, row: int) -> Table:
    require(dict.fromkeys(columns.names), "imitation", *sorted(_KEYS))
    obs, action, reward = (
        as_array(name, columns.cells(name)[row].values) if name in columns.names else None
        for name in ("obs", "acts", "rews")
    )
    return _table(obs, action, reward, read_flags(columns.array("terminal").part(row, row + 1), 1)[0])


def _table(obs: Tree, action: Tree, reward: Tree, terminal: bool) -> Table:
    def read_stored_flags(rows: int) -> StoredFlags:
        return StoredFlags.of_episodes(last_row(rows) & terminal, may_be_limits=True)

    return Table(obs, action, reward, read_stored_flags, may_hold_final=True)
