"""LeRobot v2 and v3: a Parquet row for each frame, with cameras as videos or as columns of images."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from replaybank.datasets.errors import listing
from replaybank.datasets.files import images, video
from replaybank.datasets.files.arrays import LazyArray, in_memory, unreadable
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.files.opening import check_file
from replaybank.datasets.findings import Finding
from replaybank.datasets.formats import lerobot_meta as meta
from replaybank.datasets.formats import roles
from replaybank.datasets.formats.lerobot_meta import Episode
from replaybank.datasets.formats.lerobot_video import Camera
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import Table, TableSet, last_row
from replaybank.datasets.options import Options, check_episodes
from replaybank.datasets.trees import ArraySpec

OPTIONS = ("keys",)
_INDICES = ("index", "episode_index", "frame_index", "task_index")
_USUAL = {"reward": "next.reward", "terminated": "next.terminated", "truncated": "next.truncated"}


def _folder(source: Source) -> Path | None:
    """The dataset's folder, given it or its `info.json`."""
    path = source.path
    if path is not None and path.match(meta.INFO):
        return path.parents[1]
    return path if path is not None and (path / meta.INFO).exists() else None


def recognises(source: Source, options: Options) -> bool:
    """A folder with `meta/info.json`, unless its steps are in HDF5 or npz files."""
    folder = _folder(source)
    return folder is not None and (any(folder.glob("data/**/*.parquet")) or not source.files)


def tables(given: Source, options: Options) -> TableSet:
    """A table for each episode."""
    if (folder := _folder(given)) is None:
        raise given.mismatch("lerobot", f"a folder with {meta.INFO!r}")
    source = _LeRobotFolder(folder, options)
    tasks = meta.read_tasks(folder)
    return TableSet(
        "lerobot",
        [f"episode {episode.number}" for episode in source.episodes],
        source.opened,
        source.info | {"tasks": tasks},
        keeps_last_row=True,
        has_video=bool(source.cameras),
        numbers=[episode.number for episode in source.episodes],
        fps=meta.as_number(source.info.get("fps")) or None,
        tasks=tasks,
        notes=list(source.notes()),
    )


def _label(name: str) -> str:
    return name.removeprefix("observation.")


def _kind(feature: dict[str, Any], has_column: bool) -> str:
    """A feature's dtype. Only a video has no column, so a camera is not lost to a wrong or missing dtype."""
    kind = str(feature.get("dtype")).strip().lower()
    return kind if has_column or re.match("u?int|float|bool|string|binary|language|audio", kind) else "video"


class _LeRobotFolder:
    """What is learnt about a dataset once, and makes its tables on every pass."""

    def __init__(self, folder: Path, options: Options) -> None:
        self._folder, self._options = folder, options
        self.info = meta.read_info(folder)
        self._all = self.episodes = meta.find_episodes(folder, self.info)
        self._listed = meta.listed_episodes(folder)
        if options.episodes is not None:
            wanted = check_episodes(options.episodes, [episode.number for episode in self._all])
            self.episodes = [episode for episode in self._all if episode.number in wanted]
        first = Columns(folder / self.episodes[0].file, self.episodes[0].file)
        self._kinds = {name: _kind(each, name in first.names) for name, each in self.info["features"].items()}
        videos = [name for name, kind in self._kinds.items() if kind == "video"]
        self._names = list(dict.fromkeys([*first.names, *videos]))
        self._keys = self._roles(first)
        named = {name for names in self._keys.values() for name in roles.names_of(names)}
        # A camera that keys= passes over is not wanted as an extra either.
        self._unused = {name for name in self._names if self._is_camera(name) and name not in named}
        self._omitted = {name for name in named if f"obs/{_label(name)}" in options.omit}
        self.cameras = {
            name: Camera(folder, self.info, name, self._all, self._listed)
            for name in videos
            if name in named and name not in self._omitted
        }
        self._image_specs: dict[str, ArraySpec] = {}
        self._check_cameras()

    def _is_camera(self, name: str) -> bool:
        return self._kinds.get(name) in ("video", "image")

    def _roles(self, first: Columns) -> dict[str, Any]:
        names = self._names

        def in_full(name: str) -> str:
            if name not in names and f"observation.{name}" not in names:
                raise ValueError(f"keys: expected names among {listing(names, 60)}, got {name!r}.")
            return name if name in names else f"observation.{name}"

        keys: dict[str, Any] = {role: name for role, name in _USUAL.items() if name in names}
        for role, value in (self._options.keys or {}).items():
            keys[role] = in_full(value) if isinstance(value, str) else value and tuple(map(in_full, value))
        if not keys.get("action"):
            found = (
                ["action"] if "action" in names else [n for n in names if re.match(r"actions?($|[._])", n)]
            )
            if len(found) != 1:
                problem = f"has {len(found)} candidates for the action" if found else "has no 'action' among"
                example = roles.as_option({**(self._options.keys or {}), "action": (found or names)[0]})
                raise ValueError(
                    f"{problem}: {listing(found or names, 60)}. Choose, as in {example}. A list gives a dict."
                )
            keys["action"] = found[0]
        if not keys.get("obs"):
            used = {
                name for role, value in keys.items() if role != "action" for name in roles.names_of(value)
            }
            keys["obs"] = tuple(
                name
                for name in names
                if name not in used and name != keys["action"] and self._is_observed(name, first)
            )
            if not keys["obs"]:
                free = [name for name in names if name not in (*_INDICES, "timestamp", keys["action"])]
                example = roles.as_option({**(self._options.keys or {}), "obs": free[:20] or ["NAME"]})
                raise ValueError(
                    f"has no 'observation.*' among {listing(names, 60)}. Choose, as in {example}."
                )
        return keys

    def _is_observed(self, name: str, first: Columns) -> bool:
        if self._is_camera(name):
            return True
        return bool(re.match(r"(observations?|states?)($|\.)", name)) and first.holds_numbers(name)

    def _advice(self, *cameras: str) -> str:
        omit = [*self._options.omit, *(f"obs/{_label(name)}" for name in cameras)]
        return f"Read with omit={omit!r} to do without, or with episodes= to pass over a bad episode."

    def _check_cameras(self) -> None:
        """Refuse all cameras that cannot be read at once, so that one `omit` mends it."""
        problems = {}
        for name, camera in self.cameras.items():
            try:
                camera.frames(self.episodes[0], None)
            except ValueError as error:
                problems[name] = str(error)
        if problems:
            raise ValueError(f"{' '.join(list(problems.values())[:4])} {self._advice(*problems)}")

    @contextmanager
    def opened(self) -> Iterator[Callable[[int], Table]]:
        """Give the function from a part's number to its table. It holds one data file at a time."""
        with ExitStack() as stack:
            players = {
                name: stack.enter_context(closing(video.Player(self._options.image_size, self._advice(name))))
                for name in self.cameras
            }
            columns_of = functools.lru_cache(1)(lambda file: Columns(self._folder / file, file))
            yield lambda part: self._table(self.episodes[part], columns_of(self.episodes[part].file), players)

    def _table(self, episode: Episode, columns: Columns, players: dict[str, video.Player]) -> Table:
        if columns.rows < episode.stop:
            raise ValueError("has changed since it was first read. Call read() again.")
        members = {name: unreadable(name, "it is omitted") for name in self._omitted}
        for name in sorted(self._kinds.keys() - {*self._names, *columns.names}):
            members[name] = unreadable(name, "'info.json' lists it, but the data files have no such column")
        for name in columns.names:
            if name not in members and name not in self._unused and name not in players:
                members[name] = self._column(episode, columns, name)
        for name, player in players.items():
            try:
                members[name] = player.array(*self.cameras[name].frames(episode, members.get("timestamp")))
            except ValueError as error:
                raise ValueError(f"{error} {self._advice(name)}") from None
        return roles.table(members, self._keys, last_row, _label)

    def _column(self, episode: Episode, columns: Columns, name: str) -> LazyArray:
        if self._kinds.get(name) == "image" and not columns.holds_numbers(name):
            return self._images(episode, columns, name)
        array = columns.array(name)
        if array.objection:
            return array
        array = array.part(episode.start, episode.stop)
        return in_memory(name, meta.whole_numbers(array, episode.file)) if name in _INDICES else array

    def _images(self, episode: Episode, columns: Columns, name: str) -> LazyArray:
        """A column of encoded images: plain bytes, or Hugging Face's pair of `bytes` and a `path`."""

        def content(cell: Any) -> bytes:
            if isinstance(cell, dict):
                cell = cell.get("bytes") or cell.get("path")
            if isinstance(cell, str):
                path = self._folder / meta.inside(cell, f"an image of {name!r}")
                check_file(path, cell)
                return path.read_bytes()
            if not isinstance(cell, bytes):
                raise ValueError(f"{name!r} of {episode.file!r} lacks an image. {self._advice(name)}")
            return cell

        def encoded(start: int, stop: int) -> Iterator[bytes]:
            return map(content, columns.cells(name).slice(episode.start + start, stop - start).to_pylist())

        if name not in self._image_specs:
            self._image_specs[name] = images.frame_spec(name, next(encoded(0, 1)))
        return images.decoded(name, episode.stop - episode.start, self._image_specs[name], encoded)

    def notes(self) -> Iterator[Finding]:
        """What the report says of this reading."""
        if "next.done" in self._names and not self._keys.get("terminated"):
            keys = {**(self._options.keys or {}), "terminated": "next.done"}
            message = (
                "'next.done' is among the extras. It is also set at time limits, so no episode terminates."
            )
            remedy = f"If it marks terminations here, read with {roles.as_option(keys)}."
            yield Finding(
                kind="keys", suspicious=False, count=1, message=message, remedy=remedy, options={"keys": keys}
            )
        lengths = {episode.number: episode.stop - episode.start for episode in self.episodes}
        numbers = self._listed if self._options.episodes is None else self._listed.keys() & lengths.keys()
        short = [
            number
            for number in sorted(numbers)
            if number not in lengths
            or meta.as_number(self._listed[number].get("length")) not in (None, lengths[number])
        ]
        if short:
            message = f"Episodes whose rows are missing, or not as many as 'meta' lists: {listing(short)}."
            remedy = "Download the data again, or choose the episodes that you want with episodes= instead."
            yield Finding(kind="missing_episodes", count=len(short), message=message, remedy=remedy)
