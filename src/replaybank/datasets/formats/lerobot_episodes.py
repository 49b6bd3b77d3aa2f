"""Which episodes a LeRobot dataset has: what `meta` lists, checked against what the data files hold."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.files import json_files
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.files.opening import stamp_of
from replaybank.datasets.findings import Finding
from replaybank.datasets.formats import lerobot_meta as meta
from replaybank.datasets.formats.table import wrong_total
from replaybank.datasets.options import as_ranges

_MOST_UNLISTED = 1_000_000
"""`total_episodes` is believed up to this number, where no table lists the episodes."""


class Episode(NamedTuple):
    """Where an episode's rows are: `start:stop` of a data file, named relative to the dataset's folder."""

    number: int
    file: str
    start: int
    stop: int

    @property
    def rows(self) -> int:
        """How many rows it has."""
        return self.stop - self.start


class EpisodeIndex:
    """A dataset's episodes. Its table of episodes says which count. Without a sound table, all do.

    Attributes:
        numbers: Those of its episodes, rising, whether or not they are whole.
        listed: By number, an episode's row in v3's table, or its line in v2's `episodes.jsonl`.
        stored: By number, the places in the data files that hold an episode's rows, listed or not.
        bad_files: By name, why a data file cannot be read.
        damage: Sentences on files that cannot be read and may concern any episode.
        stamps: By name, the bytes and mtime of each data file when it was read.
    """

    def __init__(self, folder: Path, info: dict[str, Any]) -> None:
        self.folder, self.info = folder, info
        self.damage: list[str] = []
        self.bad_files: dict[str, str] = {}
        self.stamps: dict[str, tuple[int, ...]] = {}
        self.listed: dict[int, dict[str, Any]] = {}
        self.stored: dict[int, list[Episode]] = defaultdict(list)
        self._listed_twice: set[int] = set()
        self._total = int(meta.as_number(info.get("total_episodes")) or 0)
        self._read_table()
        ends_cut_off = self._read_data()
        numbers = set(self.listed)
        if not self.listed or self.damage:
            numbers |= self.stored.keys()
            if len(numbers) < self._total:
                numbers |= set(range(min(self._total, _MOST_UNLISTED)))
            self.damage += self.bad_files.values()
        elif self._total > len(numbers) and ends_cut_off:
            # The recorder crashed before it listed that file's episodes.
            self.damage.append(ends_cut_off)
        self.numbers = sorted(numbers)

    def _read_table(self) -> None:
        for file in meta.files_under(self.folder, "meta/episodes/**/*.parquet") or ["meta/episodes.jsonl"]:
            path, is_v2 = self.folder / file, file.endswith(".jsonl")
            try:
                rows = json_files.read_lines(path, file) if is_v2 else _table_rows(Columns(self.folder, file))
            except DamagedFile as error:
                self.damage.append(str(error))
                continue
            for number, row in meta.with_numbers(rows, "episode_index", file):
                # v2's recorder appends a line for an episode that is recorded again, and the last counts.
                if self.listed.get(number, row) != row and not is_v2:
                    self._listed_twice.add(number)
                self.listed[number] = row

    def _read_data(self) -> str | None:
        """Search all data files, since some writers' templates and tables miss them.

        If the last file does not open, as after a crash, give the reason.
        """
        top = str(self.info.get("data_path")).partition("/")[0]
        top = top if re.fullmatch(r"[-\w]+", top) and (self.folder / top).is_dir() else "data"
        for file in meta.files_under(self.folder, f"{top}/**/*.parquet"):
            columns, self.stamps[file] = None, stamp_of(self.folder / file)[:2]
            try:
                columns = Columns(self.folder, file)
                for episode in _episodes_in(columns, file):
                    self.stored[episode.number].append(episode)
            except DamagedFile as error:
                self.bad_files[file] = str(error)
        if not self.stored:
            why = next(iter(self.bad_files.values()), f"{top!r} has no Parquet file with rows.")
            raise ValueError(f"holds no steps: {why} Download the data again.")
        return self.bad_files[file] if columns is None else None

    def find(self, number: int) -> Episode:
        """Where an episode's rows are. Raises `DamagedFile` unless the files agree with `meta` on that."""
        places, row = self.stored.get(number, []), self.listed.get(number, {})
        if number in self._listed_twice:
            raise DamagedFile("'meta/episodes' has different rows for it. Remove those that do not belong.")
        if len(places) != 1 or self.bad_files:
            template = meta.Template(self.info, "data_path") if self.info.get("data_path") else None
            file = template.listed("", number, row) if template else None
            places = [place for place in places if place.file == file] or places
            if file in self.bad_files:
                raise DamagedFile(self.bad_files[file])
            if not places and file and not (self.folder / file).exists():
                raise DamagedFile(f"{file!r} is missing.")
        if not places:
            raise DamagedFile(next(iter(self.bad_files.values()), "No data file holds its rows."))
        if len(places) > 1:
            raise DamagedFile(
                f"The rows of episode {number} are in two places, {places[0].file!r} and {places[1].file!r}. "
                "Remove the file that does not belong, or sort the rows by episode."
            )
        if (length := meta.as_number(row.get("length"))) not in (None, places[0].rows):
            raise DamagedFile(
                f"{places[0].file!r} has {places[0].rows:,} of its rows, and 'meta' lists {length:,.0f}. "
                "If they were edited on purpose, correct its 'length' there."
            )
        return places[0]

    def whole(self, numbers: Iterable[int]) -> Iterator[Episode]:
        """Those of these episodes whose rows can be found."""
        for number in numbers:
            with suppress(DamagedFile):
                yield self.find(number)

    def notes(self) -> Iterator[Finding]:
        """What the data files hold beside the listed episodes, and totals that those do not come to."""
        if self.listed and self._total == len(self.listed):
            lengths = [meta.as_number(row.get("length")) for row in self.listed.values()]
            yield from wrong_total("'total_frames'", self.info.get("total_frames"), lengths)
        unlisted = sorted(self.stored.keys() - set(self.numbers))
        used = {place.file for number in self.numbers for place in self.stored.get(number, ())}
        doubled = [number for number in self.numbers if len(self.stored.get(number, ())) > 1]
        others = self.bad_files.keys() | ({self.stored[number][0].file for number in unlisted} - used)
        for episode in self.whole(doubled):
            others |= {place.file for place in self.stored[episode.number] if place != episode}
        said = []
        if unlisted:
            said.append(f"Episodes that 'meta' does not list, and are not read: {as_ranges(unlisted)}.")
        if others:
            said.append(f"Data files that are not read: {listing(sorted(others), 5)}.")
        if (lacking := self._total - len(self.numbers)) > 0:
            said.append(
                f"'info.json' counts {self._total:,} episodes, and 'meta' lists {len(self.numbers):,}."
            )
        if said:
            yield Finding(
                kind="unlisted_episodes",
                suspicious=lacking > 0,
                count=len(unlisted) or len(others) or lacking,
                message=" ".join(said),
                remedy="Unless they were struck out on purpose, download 'meta' again.",
            )


def _table_rows(columns: Columns) -> list[dict[str, Any]]:
    """The rows of a file of v3's table, without the statistics. Some writers put a number in a list of one."""
    names = [name for name in columns.names if re.match("episode_index$|length$|(videos|data)[/_]", name)]
    cells = (
        [
            cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
            for cell in columns.cells(name).to_pylist()
        ]
        for name in names
    )
    return [dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True)]


def _episodes_in(columns: Columns, file: str) -> list[Episode]:
    if not columns.rows:
        return []
    named = re.search(r"episode_([0-9]+)\.parquet$", file)
    if "episode_index" in columns.names:
        numbers = meta.whole_numbers(columns.array("episode_index"), file)
    elif named:
        numbers = np.zeros(columns.rows, np.int64)
    else:
        raise DamagedFile(f"{file!r} has no column 'episode_index', only {listing(columns.names)}.")
    same = np.diff(numbers) == 0
    if "frame_index" in columns.names:
        backwards = same & (np.diff(meta.whole_numbers(columns.array("frame_index"), file)) < 0)
        if backwards.any():
            raise DamagedFile(
                f"{file!r}: 'frame_index' falls after row {backwards.argmax()}. Sort the rows by it."
            )
    starts = [0, *(np.flatnonzero(~same) + 1).tolist()]
    # In v2 the file's name is what ties it to its videos, and merged sets do not always renumber the column.
    if named and len(starts) == 1:
        return [Episode(int(named[1]), file, 0, columns.rows)]
    stops = [*starts[1:], columns.rows]
    return [Episode(int(numbers[a]), file, a, b) for a, b in zip(starts, stops, strict=True)]
