"""LeRobot v2 and v3: a Parquet row for each frame, with cameras as videos or as columns of images."""

import functools
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from replaybank.datasets.errors import DamagedFile, NeedsOption, listing
from replaybank.datasets.files import decoder
from replaybank.datasets.files.arrays import LazyArray, damaged, in_memory, unreadable
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.findings import Finding, note
from replaybank.datasets.formats import lerobot_meta as meta
from replaybank.datasets.formats import roles, spellings
from replaybank.datasets.formats.lerobot_cameras import ImageColumn, LeRobotVideos
from replaybank.datasets.formats.lerobot_episodes import Episode, EpisodeIndex
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import Table, TableSet, last_row
from replaybank.datasets.options import Keys, Options, check_episodes

_INDICES = ("index", "episode_index", "frame_index", "task_index")
_USUAL = {"reward": "next.reward", "terminated": "next.terminated", "truncated": "next.truncated"}
_NOT_OBSERVED = re.compile(rf"({'|'.join(_INDICES)}|timestamp|seed|done|success)$|(next|actions?)($|[._])")
_ENV_STATES = ("agent_pos", "environment_state")
"""What LeRobot's own envs call the state."""


def _folder(source: Source) -> Path | None:
    """The dataset's folder, given it or its `info.json`."""
    path = source.path
    if path is not None and path.match(meta.INFO):
        return path.parents[1]
    return path if path is not None and (path / meta.INFO).exists() else None


def recognises(source: Source) -> bool:
    """A folder with `meta/info.json`, unless its steps are in HDF5 or npz files."""
    folder = _folder(source)
    return folder is not None and (any(folder.glob("data/**/*.parquet")) or not source.files)


def tables(source: Source) -> TableSet:
    if (folder := _folder(source)) is None:
        raise source.mismatch(f"a folder with {meta.INFO!r}")
    reader = _LeRobotFolder(folder, source.options)
    numbers, damage, tasks = reader.episodes.numbers, list(reader.episodes.damage), {}
    try:
        tasks = meta.read_tasks(folder)
    except DamagedFile as error:
        damage.append(f"{error} The texts of the tasks are lost.")
    return TableSet(
        "lerobot",
        [f"episode {number}" for number in numbers],
        reader.opened,
        reader.info | {"tasks": tasks},
        keeps_last_row=True,
        marks_success=not reader.keys.get("terminated"),  # Then only `next.success` terminates.
        has_video=bool(reader.videos),
        cameras={**reader.videos, **reader.images},
        numbers=numbers,
        damage=damage,
        fps=meta.as_number(reader.info.get("fps")) or None,
        tasks=tasks,
        notes=[*reader.notes, *reader.episodes.notes()],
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
        self._options = options
        self.info = meta.read_info(folder)
        self.episodes = episodes = EpisodeIndex(folder, self.info)
        wanted = check_episodes(options.episodes or (), episodes.numbers)
        # The first episode that is read gives the columns.
        any_stored = next(iter(episodes.stored.values()))[0]
        file = next(episodes.whole([*sorted(wanted), *episodes.numbers]), any_stored).file
        first = Columns(folder, file)
        self._kinds = {name: _kind(each, name in first.names) for name, each in self.info["features"].items()}
        videos = [name for name, kind in self._kinds.items() if kind == "video"]
        self._names = list(dict.fromkeys([*first.names, *videos]))
        cameras = {name for name in self._names if self._kinds.get(name) in ("video", "image")}
        numeric = [name for name in first.names if first.holds_numbers(name)]
        self._supplement = supplement = meta.Supplement(folder, self.info)
        self._given = {**supplement.roles, **(options.keys or {})}
        self.keys, self.notes = _assigned(self._names, cameras, numeric, self._given)
        self._observed = set(roles.names_of(self.keys["obs"]))
        others = roles.named({**self.keys, "obs": None})
        # `keys=` may make an observation of a column that has no final value, or give one a second role.
        with_final = set(supplement.roles.get("obs", ())) - others
        can_end = self._observed <= with_final and not self.keys.get("next_obs")
        self._has_final = supplement.has_final if can_end else lambda number, rows: False
        self._named = roles.named(self.keys)
        # A camera that keys= passes over is not wanted as an extra either.
        self._unused = cameras - self._named
        self._omitted = {name for name in self._named if f"obs/{_label(name)}" in options.omit}
        filmed = [name for name in videos if name in self._named - self._omitted]
        self.videos = {name: LeRobotVideos(name, episodes, options, self._has_final) for name in filmed}
        encoded = [name for name, kind in self._kinds.items() if kind == "image" and name not in numeric]
        self.images = {name: ImageColumn(name, episodes, options) for name in encoded}

    @contextmanager
    def opened(self) -> Iterator[Callable[[int], Table]]:
        """Give the function from a part's number to its table. It holds one data file at a time."""
        with ExitStack() as stack:
            players = {name: stack.enter_context(closing(decoder.Player())) for name in self.videos}
            columns_of = functools.lru_cache(1)(functools.partial(Columns, self.episodes.folder))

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
                        array = self._supplement.with_final(episode.number, array)
                    members[name] = self._supplement.shaped(array)
            except DamagedFile as error:
                members[name] = damaged(name, str(error))
        success = None if "terminated" in self._given else members.get("next.success")
        table = roles.table(members, self.keys, last_row, _label, success=success)
        if isinstance(table.action, dict) and "action" not in (self._options.keys or {}):
            table.action = {name.removeprefix("action."): array for name, array in table.action.items()}
        return table

    def _column(self, episode: Episode, columns: Columns, name: str) -> LazyArray:
        if name in self.images and not columns.holds_numbers(name):
            return self.images[name].array(episode, columns)
        array = columns.array(name)
        if array.objection:
            return array
        array = array.part(episode.start, episode.stop)
        is_index = name in _INDICES
        return in_memory(name, meta.whole_numbers(array, episode.file)) if is_index else array


def _assigned(
    names: list[str], cameras: Collection[str], numeric: Collection[str], given: Keys
) -> tuple[dict[str, Any], list[Finding]]:
    """The name or names of each role, and notes on other readings.

    `names` are all columns and cameras, of which `numeric` hold numbers. `given` is the caller's `keys=`.
    """

    def in_full(name: str) -> str:
        if name not in names and f"observation.{name}" not in names:
            raise ValueError(f"keys: expected names among {listing(names, 60)}, got {name!r}.")
        return name if name in names else f"observation.{name}"

    keys: dict[str, Any] = {role: name for role, name in _USUAL.items() if name in names}
    if "reward" not in keys and len(rewards := spellings.ordinary("reward", numeric)) == 1:
        keys["reward"] = rewards[0]
    for role, value in given.items():
        keys[role] = in_full(value) if isinstance(value, str) else value and tuple(map(in_full, value))
    keys["action"] = keys.get("action") or _action(names, given)
    spellings.check_rewards([name for name in numeric if name not in cameras], keys, given)
    notes = []
    if not keys.get("obs"):
        used = {name for role, value in keys.items() if role != "action" for name in roles.names_of(value)}
        free = [name for name in names if name not in used and name != keys["action"]]
        usual = [name for name in free if re.match(r"(observations?|states?)($|\.)", name)]
        states = [name for name in usual if name in numeric and name not in cameras]
        observed = {*cameras, *(states or _ENV_STATES)}
        keys["obs"] = known = tuple(name for name in free if name in observed)
        others = [name for name in free if name in numeric and name not in observed]
        others = [name for name in others if not _NOT_OBSERVED.match(name)]
        # `lerobot-eval` keeps the env's own names, so any of the other columns may be the state.
        if not known or (others and not usual):
            example = roles.as_option({**given, "obs": [*known, *others][:30] or names[:1]})
            raise NeedsOption(f"has no 'observation.*' among {listing(names, 60)}. Choose, as in {example}.")
        if others and not states:
            message = f"No column is named as a state, and {listing(others)} went to the extras."
            notes.append(_note(message, "If the policy is to see them", {**given, "obs": [*known, *others]}))
    if "next.done" in names and not keys.get("terminated"):
        message = (
            "'next.done' is among the extras. It is also set at time limits, so it terminates no episode."
        )
        notes.append(_note(message, "If it marks terminations here", {**given, "terminated": "next.done"}))
    return keys, notes


def _action(names: list[str], given: Keys) -> str:
    if "action" in names:
        return "action"
    found = [name for name in names if re.match(r"actions?($|[._])", name)]
    if len(found) != 1:
        problem = f"has {len(found)} candidates for the action" if found else "has no 'action' among"
        example = roles.as_option({**given, "action": (found or names)[0]})
        raise NeedsOption(
            f"{problem}: {listing(found or names, 60)}. Choose, as in {example}. A list gives a dict."
        )
    return found[0]


def _note(message: str, condition: str, keys: Keys) -> Finding:
    return note("keys", message, f"{condition}, read with {roles.as_option(keys)}.", keys=keys)
