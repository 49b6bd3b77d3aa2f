"""LeRobot v2 and v3: a Parquet row for each frame, with cameras as videos or as columns of images."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files import images, video
from replaybank.datasets.files.arrays import LazyArray, damaged, in_memory, read_scalars, unreadable
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.files.opening import check_file
from replaybank.datasets.formats import lerobot_meta as meta
from replaybank.datasets.formats import lerobot_roles, roles
from replaybank.datasets.formats.lerobot_episodes import Episode, Episodes
from replaybank.datasets.formats.lerobot_video import Camera
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import Table, TableSet, last_row
from replaybank.datasets.options import Options, check_episodes
from replaybank.datasets.trees import ArraySpec

OPTIONS = ("keys",)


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
    numbers, damage, tasks = source.episodes.numbers, list(source.episodes.damage), {}
    try:
        tasks = meta.read_tasks(folder)
    except DamagedFile as error:
        damage.append(f"{error} The texts of the tasks are lost.")
    return TableSet(
        "lerobot",
        [f"episode {number}" for number in numbers],
        source.opened,
        source.info | {"tasks": tasks},
        keeps_last_row=True,
        marks_success=not source.keys.get("terminated"),  # Then only `next.success` terminates.
        has_video=bool(source.cameras),
        numbers=numbers,
        damage=damage,
        fps=meta.as_number(source.info.get("fps")) or None,
        tasks=tasks,
        notes=[*source.notes, *source.episodes.notes()],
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
        self.episodes = episodes = Episodes(folder, self.info)
        wanted = check_episodes(options.episodes or (), episodes.numbers)
        # The first episode that is read gives the columns.
        any_stored = next(iter(episodes.stored.values()))[0]
        file = next(episodes.whole([*sorted(wanted), *episodes.numbers]), any_stored).file
        first = Columns(folder / file, file)
        self._kinds = {name: _kind(each, name in first.names) for name, each in self.info["features"].items()}
        videos = [name for name, kind in self._kinds.items() if kind == "video"]
        self._names = list(dict.fromkeys([*first.names, *videos]))
        cameras = {name for name in self._names if self._kinds.get(name) in ("video", "image")}
        numeric = [name for name in first.names if first.holds_numbers(name)]
        self.keys, self.notes = lerobot_roles.assigned(self._names, cameras, numeric, options.keys or {})
        self._named = roles.named(self.keys)
        # A camera that keys= passes over is not wanted as an extra either.
        self._unused = cameras - self._named
        self._omitted = {name for name in self._named if f"obs/{_label(name)}" in options.omit}
        filmed = [name for name in videos if name in self._named - self._omitted]
        self.cameras = {name: Camera(folder, self.info, name, episodes) for name in filmed}
        self._image_specs: dict[str, ArraySpec] = {}
        self._linked: set[str] = set()

    @contextmanager
    def opened(self) -> Iterator[Callable[[int], Table]]:
        """Give the function from a part's number to its table. It holds one data file at a time."""
        with ExitStack() as stack:
            players = {}
            for name in self.cameras:
                player = video.Player(self._options.image_size, [*self._options.omit, f"obs/{_label(name)}"])
                players[name] = stack.enter_context(closing(player))
            columns_of = functools.lru_cache(1)(lambda file: Columns(self._folder / file, file))

            def table_of(part: int) -> Table:
                episode = self.episodes.find(self.episodes.numbers[part])
                return self._table(episode, columns_of(episode.file), players)

            yield table_of

    def _table(self, episode: Episode, columns: Columns, players: dict[str, video.Player]) -> Table:
        if columns.rows < episode.stop:
            raise ValueError("has changed since it was first read. Call read() again.")
        members = {name: unreadable(name, "it is omitted") for name in self._omitted}
        for name in sorted(self._kinds.keys() - {*self._names, *columns.names}):
            members[name] = unreadable(name, "'info.json' lists it, but the data files have no such column")
        for name in sorted(self._named - {*members, *players, *columns.names}):
            members[name] = damaged(name, f"{episode.file!r} has no column {name!r}.")
        passed_over = {*members, *self._unused, *players}
        for name in [*(name for name in columns.names if name not in passed_over), *players]:
            try:
                if name in players:
                    found, numbers = self.cameras[name].frames(episode, *_clock(members, episode))
                    members[name] = players[name].array(found, numbers)
                else:
                    members[name] = self._column(episode, columns, name)
            except DamagedFile as error:
                members[name] = damaged(name, str(error))
        success = None if "terminated" in (self._options.keys or {}) else members.get("next.success")
        table = roles.table(members, self.keys, last_row, _label, success=success)
        table.has_damage = any(array.damage for array in members.values())
        return table

    def _column(self, episode: Episode, columns: Columns, name: str) -> LazyArray:
        if self._kinds.get(name) == "image" and not columns.holds_numbers(name):
            return self._images(episode, columns, name)
        array = columns.array(name)
        if array.objection:
            return array
        array = array.part(episode.start, episode.stop)
        is_index = name in lerobot_roles.INDICES
        return in_memory(name, meta.whole_numbers(array, episode.file)) if is_index else array

    def _images(self, episode: Episode, columns: Columns, name: str) -> LazyArray:
        """A column of encoded images: plain bytes, or Hugging Face's pair of `bytes` and a `path`."""

        def cells(start: int, stop: int) -> list[Any]:
            found = columns.cells(name).slice(episode.start + start, stop - start).to_pylist()
            return [
                cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell for cell in found
            ]

        def linked(cell: str) -> Path:
            check_file(path := self._folder / meta.inside(cell, f"an image of {name!r}"), cell)
            return path

        def content(cell: Any) -> bytes:
            if not isinstance(cell, str | bytes):
                omit = [*self._options.omit, f"obs/{_label(name)}"]
                raise DamagedFile(f"{name!r} of {episode.file!r} lacks an image. Read with omit={omit!r}.")
            return cell if isinstance(cell, bytes) else linked(cell).read_bytes()

        if name not in self._image_specs:
            (cell,) = cells(0, 1)
            self._image_specs[name] = images.frame_spec(name, content(cell))
            self._linked |= {name} if isinstance(cell, str) else set()
        if name in self._linked:  # Images in files of their own may not all have been downloaded.
            for cell in cells(0, episode.rows):
                if isinstance(cell, str):
                    linked(cell)
        return images.decoded(
            name, episode.rows, self._image_specs[name], lambda a, b: map(content, cells(a, b))
        )


def _clock(members: dict[str, LazyArray], episode: Episode) -> tuple[np.ndarray | None, np.ndarray]:
    """An episode's `timestamp`, if it has one number a row, and its `frame_index`."""

    def column(name: str) -> np.ndarray | None:
        is_there = name in members and members[name].shape in ((episode.rows,), (episode.rows, 1))
        return read_scalars(members[name], episode.rows).astype(float) if is_there else None

    counted = column("frame_index")
    return column("timestamp"), np.arange(episode.rows) if counted is None else counted
