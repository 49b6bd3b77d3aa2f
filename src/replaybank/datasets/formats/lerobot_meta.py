"""The folder `meta` of a LeRobot dataset, and where it says that rows and frames are."""

import re
import string
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from replaybank.datasets.errors import listing
from replaybank.datasets.files import json_files
from replaybank.datasets.files.arrays import LazyArray, read_scalars
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.files.opening import natural_order

INFO = "meta/info.json"


@dataclass(frozen=True)
class Episode:
    """Where an episode's rows are: `start:stop` of a data file, named relative to the dataset's folder."""

    number: int
    file: str
    start: int
    stop: int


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
            filled(info, key, "camera", 0, 0, 0)
    return info


def as_number(value: Any) -> float | None:
    """A number of a JSON file, which may be in quotes, or None if it is none."""
    return float(value) if re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?", str(value)) else None


def positive(info: dict[str, Any], key: str, default: float | None = None) -> float:
    """A number of `info.json`."""
    value = as_number(info.get(key) or default)
    if value is None or not 0 < value < 1e12:
        raise ValueError(f"{INFO!r}: expected a positive number as {key!r}, got {info.get(key)!r:.40}.")
    return value


def template_fields(info: dict[str, Any], key: str) -> set[str]:
    """The fields of a path's template. `str.format` would also look up attributes, or pad without limit."""
    if not isinstance(template := info.get(key), str):
        raise ValueError(f"{INFO!r}: expected a path as {key!r}, got {str(template)[:40]!r}.")
    try:
        parts = [part for part in string.Formatter().parse(template) if part[1] is not None]
    except ValueError:
        parts = [("", "", "", None)]
    for _, name, padding, conversion in parts:
        if name not in _fields("", 0, 0, 0) or conversion or not re.fullmatch(r"[0-9]{0,3}d?", padding or ""):
            raise ValueError(
                f"{INFO!r}: expected only the fields {listing(_fields('', 0, 0, 0))} in {key!r}, "
                f"got {template[:200]!r}. Correct it there."
            )
    return {str(part[1]) for part in parts}


def _fields(camera: str, episode: int, chunk: int, file: int) -> dict[str, Any]:
    chunks = {"chunk_index": chunk, "episode_chunk": chunk}
    return {"video_key": camera, "episode_index": episode, **chunks, "file_index": file, "episode_file": file}


def filled(info: dict[str, Any], key: str, camera: str, episode: int, chunk: int, file: int) -> str:
    """The path that a template of `info.json` gives, relative to the dataset's folder."""
    template_fields(info, key)
    return inside(info[key].format(**_fields(camera, episode, chunk, file)), f"{key!r} of {INFO!r}")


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
    values = read_scalars(array, array.rows)
    if not (np.abs(values.astype(float)) < 2**53).all() or (values % 1).any():
        raise ValueError(f"{file!r}: expected whole numbers in {array.name!r}, got {listing(values, 5)}.")
    return values.astype(np.int64)


def find_episodes(folder: Path, info: dict[str, Any]) -> list[Episode]:
    """Every episode that the data files hold, by number. Some writers' templates and tables miss them."""
    top = str(info.get("data_path")).partition("/")[0]
    top = top if re.fullmatch(r"[-\w]+", top) and (folder / top).is_dir() else "data"
    episodes: dict[int, Episode] = {}
    for file in files_under(folder, f"{top}/**/*.parquet"):
        for episode in _episodes_in(Columns(folder / file, file), file):
            if (other := episodes.setdefault(episode.number, episode)) is not episode:
                raise ValueError(
                    f"the rows of episode {episode.number} are in two places, {other.file!r} and {file!r}. "
                    "Remove the file that does not belong, or sort the rows by episode."
                )
    if not episodes:
        raise ValueError(f"holds no steps: {top!r} has no Parquet file with rows. Download the data too.")
    return [episodes[number] for number in sorted(episodes)]


def _episodes_in(columns: Columns, file: str) -> list[Episode]:
    if not columns.rows:
        return []
    named = re.search(r"episode_([0-9]+)\.parquet$", file)
    if "episode_index" in columns.names:
        numbers = whole_numbers(columns.array("episode_index"), file)
    elif named:
        numbers = np.zeros(columns.rows, np.int64)
    else:
        raise ValueError(f"{file!r} has no column 'episode_index', only {listing(columns.names)}.")
    same = np.diff(numbers) == 0
    if "frame_index" in columns.names:
        backwards = same & (np.diff(whole_numbers(columns.array("frame_index"), file)) < 0)
        if backwards.any():
            raise ValueError(
                f"{file!r}: 'frame_index' falls after row {backwards.argmax()}. Sort the rows by it."
            )
    starts = [0, *(np.flatnonzero(~same) + 1).tolist()]
    # In v2 the file's name is what ties it to its videos, and merged sets do not always renumber the column.
    if named and len(starts) == 1:
        return [Episode(int(named[1]), file, 0, columns.rows)]
    stops = [*starts[1:], columns.rows]
    return [Episode(int(numbers[a]), file, a, b) for a, b in zip(starts, stops, strict=True)]


def listed_episodes(folder: Path) -> dict[int, dict[str, Any]]:
    """The row of each episode in v3's table, or its line in v2's `episodes.jsonl`."""
    rows = []
    for file in files_under(folder, "meta/episodes/**/*.parquet"):
        columns = Columns(folder / file, file)
        names = [
            name for name in columns.names if name in ("episode_index", "length") or name.startswith("videos")
        ]
        values = [read_scalars(columns.array(name), columns.rows).tolist() for name in names]
        rows += [dict(zip(names, row, strict=True)) for row in zip(*values, strict=True)]
    if rows:
        return _by_index(rows, "episode_index", "meta/episodes")
    name = "meta/episodes.jsonl"
    return _by_index(json_files.read_lines(folder / name, name), "episode_index", name)


def read_tasks(folder: Path) -> dict[int, str]:
    """The text of each task, by its `task_index`."""
    name = "meta/tasks.parquet"
    if (folder / name).exists() and (folder / name).stat().st_size:
        columns = Columns(folder / name, name)
        cells = {column: columns.cells(column).to_pylist() for column in columns.names}
        # The text is pandas' index, whose name depends on the writer.
        texts = [column for column, values in cells.items() if values and isinstance(values[0], str)]
        tasks = cells.get("task") if "task" in texts else cells[texts[0]] if texts else ()
        numbers = cells.get("task_index", range(columns.rows))
        rows = [
            {"task_index": number, "task": task} for number, task in zip(numbers, tasks or (), strict=False)
        ]
    else:
        name = "meta/tasks.jsonl"
        rows = json_files.read_lines(folder / name, name)
    if any(row.get("task") is None for row in rows):
        raise ValueError(f"{name!r}: expected 'task' in every entry.")
    return {number: str(row["task"]) for number, row in _by_index(rows, "task_index", name).items()}


def _by_index(rows: list[dict[str, Any]], key: str, name: str) -> dict[int, dict[str, Any]]:
    for row in rows:
        if not re.fullmatch(r"[0-9]{1,15}(\.0)?", str(row.get(key))):
            raise ValueError(
                f"{name!r}: expected a whole number as {key!r} in every entry, got {str(row)[:80]}."
            )
    return dict(sorted(((int(float(row[key])), row) for row in rows), key=lambda pair: pair[0]))
