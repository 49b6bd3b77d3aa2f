"""The folder `meta` of a LeRobot dataset: `info.json`, the paths that its templates give, and the tasks."""

import functools
import re
import string
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.files import json_files
from replaybank.datasets.files.arrays import LazyArray, read_scalars
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.files.opening import natural_order

INFO = "meta/info.json"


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


def template_fields(info: dict[str, Any], key: str) -> frozenset[str]:
    """The fields of a path's template. `str.format` would also look up attributes, or pad without limit."""
    if not isinstance(template := info.get(key), str):
        raise ValueError(f"{INFO!r}: expected a path as {key!r}, got {str(template)[:40]!r}.")
    return _checked_fields(template, key)


@functools.lru_cache(16)
def _checked_fields(template: str, key: str) -> frozenset[str]:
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
    return frozenset(str(part[1]) for part in parts)


def _fields(camera: str, episode: int, chunk: int, file: int) -> dict[str, Any]:
    chunks = {"chunk_index": chunk, "episode_chunk": chunk}
    return {"video_key": camera, "episode_index": episode, **chunks, "file_index": file, "episode_file": file}


def filled(info: dict[str, Any], key: str, camera: str, episode: int, chunk: int, file: int) -> str:
    """The path that a template of `info.json` gives, relative to the dataset's folder."""
    template_fields(info, key)
    return inside(info[key].format(**_fields(camera, episode, chunk, file)), f"{key!r} of {INFO!r}")


def has_own_files(info: dict[str, Any], key: str) -> bool:
    """Whether a template gives each episode a file of its own, as v2's do."""
    return "episode_index" in template_fields(info, key)


def listed_number(row: dict[str, Any], camera: str, what: str) -> float | None:
    """A number in an episode's row of the table, such as the `file_index` of a camera or, for "", of the data."""
    parts = ["videos", camera, what] if camera else ["data", what]
    value = row.get("/".join(parts), row.get("_".join(parts)))
    if value is not None and not (isinstance(value, int | float) and 0 <= value < 1e12):
        raise DamagedFile(f"'meta/episodes' gives {str(value)[:40]} as its {'/'.join(parts)!r}.")
    return value


def listed_path(info: dict[str, Any], key: str, camera: str, number: int, row: dict[str, Any]) -> str | None:
    """The file that a template gives an episode, or None if its row of the table does not say which."""
    chunk, file = (listed_number(row, camera, what) for what in ("chunk_index", "file_index"))
    if has_own_files(info, key):
        chunk = number // positive(info, "chunks_size", 1000) if chunk is None else chunk
    elif file is None:
        return None
    return filled(info, key, camera, number, int(chunk or 0), int(file or 0))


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
    texts_of: dict[int, str] = {}
    for number, row in numbered(rows, "task_index", name):
        if texts_of.setdefault(number, text := str(row["task"])) != text:
            raise DamagedFile(f"{name!r} gives task {number} two texts: {listing([texts_of[number], text])}.")
    return dict(sorted(texts_of.items()))


def numbered(rows: list[dict[str, Any]], key: str, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row of the file `name`, with the whole number that it has as `key`."""
    for row in rows:
        if not re.fullmatch(r"[0-9]{1,15}(\.0)?", str(row.get(key))):
            raise ValueError(
                f"{name!r}: expected a whole number as {key!r} in every entry, got {str(row)[:80]}."
            )
        yield int(float(row[key])), row
