"""LeRobot v2 and v3: a Parquet row for each frame, with cameras as videos or as columns of images."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files import decoder
from replaybank.datasets.files.arrays import LazyArray, damaged, in_memory, unreadable
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.formats import lerobot_meta as meta
from replaybank.datasets.formats import lerobot_roles, roles
from replaybank.datasets.formats.lerobot_episodes import Episode, Episodes
from replaybank.datasets.formats.lerobot_images import ImageColumn
from replaybank.datasets.formats.lerobot_supplement import Supplement
from replaybank.datasets.formats.lerobot_video import LeRobotVideos
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import Table, TableSet, last_row
from replaybank.datasets.options import Options, check_episodes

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
        has_video=bool(source.videos),
        cameras={**source.videos, **source.images},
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
        self._supplement = supplement = Supplement(folder, self.info)
        self._given = {**supplement.roles, **(options.keys or {})}
        self.keys, self.notes = lerobot_roles.assigned(self._names, cameras, numeric, self._given)
        self._observed = set(roles.names_of(self.keys["obs"]))
        others = roles.named({**self.keys, "obs": None})
        # `keys=` may make an observation of a column that has no final value, or give one a second role.
        can_end = self._observed <= set(supplement.roles.get("obs", ())) - others and not self.keys.get(
            "next_obs"
        )
        self._has_final = supplement.has_final if can_end else lambda number, rows: False
        self._named = roles.named(self.keys)
        # A camera that keys= passes over is not wanted as an extra either.
        self._unused = cameras - self._named
        self._omitted = {name for name in self._named if f"obs/{_label(name)}" in options.omit}
        filmed = [name for name in videos if name in self._named - self._omitted]
        self.videos = {
            name: LeRobotVideos(folder, self.info, name, episodes, options, self._has_final)
            for name in filmed
        }
        self.images = {
            name: ImageColumn(folder, name, episodes, options.image_size, self._without(name))
            for name, kind in self._kinds.items()
            if kind == "image" and name not in numeric
        }

    def _without(self, camera: str) -> list[str]:
        """The `omit` that also leaves out this camera."""
        return [*self._options.omit, f"obs/{_label(camera)}"]

    @contextmanager
    def opened(self) -> Iterator[Callable[[int], Table]]:
        """Give the function from a part's number to its table. It holds one data file at a time."""
        with ExitStack() as stack:
            players = {
                name: stack.enter_context(closing(decoder.Player(self._without(name))))
                for name in self.videos
            }
            columns_of = functools.lru_cache(1)(lambda file: Columns(self._folder / file, file))

            def table_of(part: int) -> Table:
                episode = self.episodes.find(self.episodes.numbers[part])
                return self._table(episode, columns_of(episode.file), players)

            yield table_of

    def _table(self, episode: Episode, columns: Columns, players: dict[str, decoder.Player]) -> Table:
        if columns.rows < episode.stop:
            raise ValueError("has changed since it was first read. Call read() again.")
        members = {name: unreadable(name, "it is omitted") for name in self._omitted}
        for name in sorted(self._kinds.keys() - {*self._names, *columns.names}):
            members[name] = unreadable(name, "'info.json' lists it, but the data files have no such column")
        for name in sorted(self._named - {*members, *players, *columns.names}):
            members[name] = damaged(name, f"{episode.file!r} has no column {name!r}.")
        has_final = self._has_final(episode.number, episode.rows)
        passed_over = {*members, *self._unused, *players}
        for name in [*(name for name in columns.names if name not in passed_over), *players]:
            try:
                if name in players:
                    rows = episode.rows + (has_final and name in self._observed)
                    members[name] = self.videos[name].array(episode.number, rows, players[name])
                else:
                    array = self._column(episode, columns, name)
                    if has_final and name in self._observed and not array.objection:
                        array = self._supplement.with_final(episode, array)
                    members[name] = self._supplement.shaped(array)
            except DamagedFile as error:
                members[name] = damaged(name, str(error))
        success = None if "terminated" in self._given else members.get("next.success")
        table = roles.table(members, self.keys, last_row, _label, success=success)
        if isinstance(table.action, dict) and "action" not in (self._options.keys or {}):
            table.action = {name.removeprefix("action."): array for name, array in table.action.items()}
        table.has_damage = any(array.damage for array in members.values())
        return table

    def _column(self, episode: Episode, columns: Columns, name: str) -> LazyArray:
        if name in self.images and not columns.holds_numbers(name):
            return self.images[name].array(episode, columns)
        array = columns.array(name)
        if array.objection:
            return array
        array = array.part(episode.start, episode.stop)
        is_index = name in lerobot_roles.INDICES
        return in_memory(name, meta.whole_numbers(array, episode.file)) if is_index else array
