"""LeRobot v2 and v3: a Parquet row for each frame, with cameras as videos or as columns of images."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.files import images, video
from replaybank.datasets.files.arrays import LazyArray, damaged, in_memory, read_scalars, unreadable
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.files.opening import check_file
from replaybank.datasets.findings import Finding
from replaybank.datasets.formats import lerobot_meta as meta
from replaybank.datasets.formats import roles
from replaybank.datasets.formats.lerobot_episodes import Episode, Episodes
from replaybank.datasets.formats.lerobot_video import Camera
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import Table, TableSet, last_row
from replaybank.datasets.options import Options, check_episodes
from replaybank.datasets.trees import ArraySpec

OPTIONS = ("keys",)
_INDICES = ("index", "episode_index", "frame_index", "task_index")
_ENV_STATES = ("agent_pos", "environment_state")
"""What LeRobot's own envs call the state."""

_NOT_OBSERVED = re.compile(
    rf"({'|'.join(_INDICES)}|timestamp|seed|reward|done|success)$|(next|actions?)($|[._])"
)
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
        self.notes: list[Finding] = []
        # The first episode that is read gives the columns.
        wanted = (
            episodes.numbers
            if options.episodes is None
            else sorted(check_episodes(options.episodes, episodes.numbers))
        )
        file = next(
            episodes.whole([*wanted, *episodes.numbers]), next(iter(episodes.stored.values()))[0]
        ).file
        first = Columns(folder / file, file)
        self._kinds = {name: _kind(each, name in first.names) for name, each in self.info["features"].items()}
        videos = [name for name, kind in self._kinds.items() if kind == "video"]
        self._names = list(dict.fromkeys([*first.names, *videos]))
        self._keys = self._roles(first)
        named = {name for names in self._keys.values() for name in roles.names_of(names)}
        # A camera that keys= passes over is not wanted as an extra either.
        self._unused = {name for name in self._names if self._is_camera(name) and name not in named}
        self._omitted = {name for name in named if f"obs/{_label(name)}" in options.omit}
        self.cameras = {
            name: Camera(folder, self.info, name, episodes)
            for name in videos
            if name in named - self._omitted
        }
        self._named = named
        self._image_specs: dict[str, ArraySpec] = {}
        self._linked: set[str] = set()
        if "next.done" in self._names and not self._keys.get("terminated"):
            message = (
                "'next.done' is among the extras. It is also set at time limits, so it terminates no episode."
            )
            self._advise(message, "If it marks terminations here", terminated="next.done")

    def _advise(self, message: str, condition: str, **more: Any) -> None:
        keys = {**(self._options.keys or {}), **more}
        remedy = f"{condition}, read with {roles.as_option(keys)}."
        self.notes.append(
            Finding(
                kind="keys", suspicious=False, count=1, message=message, remedy=remedy, options={"keys": keys}
            )
        )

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
            free = [name for name in names if name not in used and name != keys["action"]]
            keys["obs"] = self._observed(
                [n for n in free if self._is_camera(n) or first.holds_numbers(n)], keys["action"]
            )
        return keys

    def _observed(self, names: list[str], action: Any) -> tuple[str, ...]:
        """Which of these cameras and columns of numbers are observations."""
        usual = [name for name in names if re.match(r"(observations?|states?)($|\.)", name)]
        has_state = not all(map(self._is_camera, usual))
        known = [
            name
            for name in names
            if name in usual or self._is_camera(name) or (not has_state and name in _ENV_STATES)
        ]
        unknown = [
            name
            for name in names
            if name not in {*known, *roles.names_of(action)} and not _NOT_OBSERVED.match(name)
        ]
        # `lerobot-eval` keeps the env's own names, so any of the other columns may be the state.
        if not known or (unknown and not usual):
            example = roles.as_option(
                {**(self._options.keys or {}), "obs": [*known, *unknown][:30] or names[:1]}
            )
            raise ValueError(
                f"has no 'observation.*' among {listing(self._names, 60)}. Choose, as in {example}."
            )
        if unknown and not has_state:
            message = f"No column is named as a state, and {listing(unknown)} went to the extras."
            self._advise(message, "If the policy is to see them", obs=[*known, *unknown])
        return tuple(known)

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
                    members[name] = players[name].array(
                        *self.cameras[name].frames(episode, *_clock(members, episode))
                    )
                else:
                    members[name] = self._column(episode, columns, name)
            except DamagedFile as error:
                members[name] = damaged(name, str(error))
        success = None if "terminated" in (self._options.keys or {}) else members.get("next.success")
        table = roles.table(members, self._keys, last_row, _label, success=success)
        table.has_damage = any(array.damage for array in members.values())
        return table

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
