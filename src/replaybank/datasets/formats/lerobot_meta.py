"""The folder `meta` of a LeRobot dataset: `info.json`, its templates of paths, the tasks and our supplement."""

import functools
import json
import re
import string
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.files import json_files
from replaybank.datasets.files.arrays import LazyArray, concatenated, read_scalars
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.files.opening import natural_order
from replaybank.datasets.options import Options

INFO = "meta/info.json"
SUPPLEMENT, SUPPLEMENT_KEY = "meta/replaybank.parquet", b"replaybank"
_FIELDS = ("video_key", "episode_index", "chunk_index", "episode_chunk", "file_index", "episode_file")


def read_info(folder: Path) -> dict[str, Any]:
    """The contents of `info.json`, checked for what the reader needs."""
    info = json_files.read_object(folder / INFO, INFO)
    version = str(info.get("codebase_version", "v2"))
    if not re.match(r"v?[23](\.|$)", version):
        raise ValueError(
            f"{INFO!r}: expected LeRobot v2 or v3, got {version[:20]!r}. Convert it with LeRobot's own scripts."
        )
    features = info.get("features")
    if not isinstance(features, dict) or not all(isinstance(each, dict) for each in features.values()):
        raise ValueError(f"{INFO!r}: expected 'features', with an object for each; found {listing(info)}.")
    for key in ("data_path", "video_path"):
        if info.get(key) is not None:
            Template(info, key).filled("camera", 0, 0, 0)
    return info


def as_number(value: Any) -> float | None:
    """A number of a JSON file, which may be in quotes, or None if it is none."""
    return float(value) if re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?", str(value)) else None


class Template:
    """The pattern that `info.json` has under `key` for the paths of data files or of videos.

    Attributes:
        has_own_files: It gives each episode a file of its own, as v2's do.
    """

    def __init__(self, info: dict[str, Any], key: str) -> None:
        if not isinstance(text := info.get(key), str):
            raise ValueError(f"{INFO!r}: expected a path as {key!r}, got {str(text)[:40]!r}.")
        try:
            parts = [part[1:] for part in string.Formatter().parse(text) if part[1] is not None]
        except ValueError:
            parts = [("", "", None)]
        # `str.format` would also look up attributes, or pad without limit.
        for name, padding, conversion in parts:
            if name not in _FIELDS or conversion or not re.fullmatch(r"[0-9]{0,3}d?", padding or ""):
                raise ValueError(
                    f"{INFO!r}: expected only the fields {listing(_FIELDS)} in {key!r}, "
                    f"got {text[:200]!r}. Correct it there."
                )
        self._info, self._key = info, key
        self.has_own_files = any(part[0] == "episode_index" for part in parts)

    def chunk_size(self) -> float:
        """How many files a numbered folder holds."""
        given = self._info.get("chunks_size")
        if not 0 < (size := as_number(given or 1000) or 0) < 1e12:
            raise ValueError(f"{INFO!r}: expected a positive number as 'chunks_size', got {given!r:.40}.")
        return size

    def filled(self, camera: str, episode: int, chunk: int, file: int) -> str:
        """A path, relative to the dataset's folder."""
        fields = dict(zip(_FIELDS, (camera, episode, chunk, chunk, file, file), strict=True))
        return inside(self._info[self._key].format(**fields), f"{self._key!r} of {INFO!r}")

    def listed(self, camera: str, episode: int, row: dict[str, Any]) -> str | None:
        """An episode's file, or None if its row of the table of episodes does not say which."""
        chunk, file = (listed_number(row, camera, what) for what in ("chunk_index", "file_index"))
        if self.has_own_files:
            chunk = episode // self.chunk_size() if chunk is None else chunk
        elif file is None:
            return None
        return self.filled(camera, episode, int(chunk or 0), int(file or 0))


def listed_number(row: dict[str, Any], camera: str, what: str) -> float | None:
    """A number in an episode's row of the table, such as the `file_index` of a camera or, for "", of the data."""
    parts = ["videos", camera, what] if camera else ["data", what]
    value = row.get("/".join(parts), row.get("_".join(parts)))
    if value is not None and not (isinstance(value, int | float) and 0 <= value < 1e12):
        raise DamagedFile(f"'meta/episodes' gives {str(value)[:40]} as its {'/'.join(parts)!r}.")
    return value


@functools.lru_cache(64)
def inside(path: str, origin: str) -> str:
    """Refuse a path that leaves the dataset's folder. Links may, since Hugging Face's cache is made of them."""
    parsed = PureWindowsPath(path)  # It knows the separators and the roots of every system.
    if parsed.anchor or ".." in parsed.parts:
        raise ValueError(
            f"{origin} leads to {path[:200]!r}, outside the dataset's folder, which is never opened. "
            "Move the files inside, and correct the path."
        )
    return parsed.as_posix()


def files_under(folder: Path, pattern: str) -> list[str]:
    """The files that match, in the order of their numbers, without hidden ones."""
    found = (path.relative_to(folder) for path in folder.glob(pattern))
    names = [path.as_posix() for path in found if not any(part.startswith(".") for part in path.parts)]
    return sorted(names, key=natural_order)


def whole_numbers(array: LazyArray, file: str) -> np.ndarray:
    """A column of indices as int64. Some writers store them as floats, or as lists of one."""
    if array.objection or array.shape[1:] not in ((), (1,)):
        raise DamagedFile(f"{file!r}: expected a whole number in each row, got {array.describe()}.")
    values = read_scalars(array, array.rows)
    if not (np.abs(values.astype(float)) < 2**53).all() or (values % 1).any():
        raise DamagedFile(f"{file!r}: expected whole numbers in {array.name!r}, got {listing(values, 5)}.")
    return values.astype(np.int64)


def read_tasks(folder: Path) -> dict[int, str]:
    """The text of each task, by its `task_index`."""
    name = "meta/tasks.parquet"
    if (folder / name).exists() and (folder / name).stat().st_size:
        columns = Columns(folder, name)
        cells = {column: columns.cells(column).to_pylist() for column in columns.names}
        # The text is pandas' index, whose name depends on the writer.
        texts = [column for column, values in cells.items() if values and isinstance(values[0], str)]
        tasks = cells.get("task") if "task" in texts else cells[texts[0]] if texts else ()
        numbers = cells.get("task_index", range(columns.rows))
        rows = [{"task_index": i, "task": task} for i, task in zip(numbers, tasks or (), strict=False)]
    else:
        name = "meta/tasks.jsonl"
        rows = json_files.read_lines(folder / name, name)
    if any(row.get("task") is None for row in rows):
        raise ValueError(f"{name!r}: expected 'task' in every entry.")
    texts_of: dict[int, str] = {}
    for number, row in with_numbers(rows, "task_index", name):
        if texts_of.setdefault(number, text := str(row["task"])) != text:
            raise DamagedFile(f"{name!r} gives task {number} two texts: {listing([texts_of[number], text])}.")
    return dict(sorted(texts_of.items()))


def with_numbers(rows: list[dict[str, Any]], key: str, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row of the file `name`, with the whole number that it has as `key`."""
    for row in rows:
        if not re.fullmatch(r"[0-9]{1,15}(\.0)?", str(row.get(key))):
            raise ValueError(
                f"{name!r}: expected a whole number as {key!r} in every entry, got {str(row)[:80]}."
            )
        yield int(float(row[key])), row


class Supplement:
    """What `write_lerobot` keeps that LeRobot's format has no place for. LeRobot neither reads nor copies it.

    It is one Parquet file, with a row for each episode whose final observation is known: its `episode_index`, its
    `length` and that observation. A video has the final frame right after the episode's `to_timestamp`. The file's
    metadata has the `roles` of the columns, which are the default of `keys=`, and the `shapes` of all features, since
    LeRobot stores a vector of one number as a scalar.

    It is empty if the features have been changed since. It has no final observations once the dataset has fewer
    episodes than it lists: LeRobot renumbers those that it keeps, and an upload over the earlier version leaves this
    file in place.
    """

    def __init__(self, folder: Path, info: dict[str, Any]) -> None:
        self.roles: dict[str, Any] = {}
        self._single: set[str] = set()
        self._rows: dict[tuple[int, int], int] = {}
        if not (folder / SUPPLEMENT).exists():
            return
        try:
            self._columns = columns = Columns(folder, SUPPLEMENT)
            said = json.loads(columns.schema.metadata[SUPPLEMENT_KEY])
            if said["shapes"].keys() == info["features"].keys():
                self.roles = dict(Options(keys=said["roles"]).keys or {})
                self._single = {name for name, shape in said["shapes"].items() if shape == [1]}
                numbers = whole_numbers(columns.array("episode_index"), SUPPLEMENT).tolist()
                lengths = whole_numbers(columns.array("length"), SUPPLEMENT).tolist()
                if max(numbers, default=0) < (as_number(info.get("total_episodes")) or np.inf):
                    self._rows = {each: row for row, each in enumerate(zip(numbers, lengths, strict=True))}
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DamagedFile(
                f"{SUPPLEMENT!r} is damaged. Fetch it again, or delete it to do without the final observations."
            ) from None

    def has_final(self, number: int, rows: int) -> bool:
        """Whether the final observation of an episode of so many rows is stored."""
        return (number, rows) in self._rows

    def shaped(self, array: LazyArray) -> LazyArray:
        """A column with the shape that it had before it was written."""
        return array.reshaped((1,)) if array.name in self._single and len(array.shape) == 1 else array

    def with_final(self, number: int, array: LazyArray) -> LazyArray:
        """An episode's rows of an observation's column, and then its final value."""
        row = self._rows[number, array.rows]
        return concatenated(array, self._columns.array(array.name).part(row, row + 1))
