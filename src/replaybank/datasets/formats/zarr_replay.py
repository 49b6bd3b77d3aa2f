"""The zarr stores of diffusion_policy, DP3 and UMI: arrays `data/<key>`, cut at `meta/episode_ends`."""

import itertools
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.files import images, video, zarr_store
from replaybank.datasets.files.arrays import LazyArray, damaged, read_scalars, unreadable
from replaybank.datasets.findings import Finding
from replaybank.datasets.formats import roles, spellings
from replaybank.datasets.formats.row_frames import nearest
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import Table, TableSet, count_rows, last_row
from replaybank.datasets.options import Options, as_ranges

OPTIONS = ("keys",)
_ENDS = "meta/episode_ends"
_UMI_ACTION = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
_RECORDING = "replay_buffer.zarr"
"""diffusion_policy's real-robot recordings keep this store beside `videos/<episode>/<camera>.mp4`."""

_MOST_REPEATS = 10
"""diffusion_policy's own reader repeats a video's last frame for so many rows."""


def _store_path(source: Source) -> Path | None:
    """The folder or the zip file that is a zarr store, whole or not."""
    markers = (".zgroup", *zarr_store.DESCRIPTIONS)
    if source.path and any((source.path / name).exists() for name in (*markers, _ENDS, _RECORDING)):
        return source.path
    path = source.files[0].path if len(source.files) == 1 else None
    names = zarr_store.file_names(path) if path and zipfile.is_zipfile(path) else []
    return path if any(name.rpartition("/")[2] in markers or f"{_ENDS}/" in name for name in names) else None


def recognises(source: Source, options: Options) -> bool:
    """A folder or a zip file with one of zarr's descriptions, or with `meta/episode_ends`."""
    return _store_path(source) is not None


def tables(source: Source, options: Options) -> TableSet:
    """One table for all episodes, or one for each if the store has videos beside it or is incomplete."""
    if (path := _store_path(source)) is None:
        raise source.mismatch("zarr", "a zarr store")
    videos = path / "videos" if (path / _RECORDING).exists() else None
    store, root = _store(path / _RECORDING if videos else path, options)
    paths = {
        name.removeprefix(f"{root}data/"): name for name in store.arrays if name.startswith(f"{root}data/")
    }
    cameras = sorted({f"camera_{file.stem}" for file in videos.glob("*/*.mp4")}) if videos else []
    keys, joined = _roles([*paths, *cameras], options)
    named = {name for names in keys.values() for name in roles.names_of(names)}
    with store.opened([root + _ENDS, *paths.values()]) as arrays:
        bounds, damage = _bounds(arrays[root + _ENDS], store.chunks.get(root + _ENDS))
        # A camera that keys= passes over is not wanted as an extra either.
        paths = {
            name: full for name, full in paths.items() if name in named or not _holds_frames(arrays[full])
        }
        cameras = [name for name in cameras if name in named]
        columns = {name: arrays[full] for name, full in paths.items()}
        rows = count_rows(
            [roles.member(columns, name) for name in joined or roles.names_of(keys["action"])], "actions"
        )
        if rows > bounds[-1] and not damage:
            damage.append(f"{_ENDS!r} ends at row {bounds[-1]:,}, but the arrays have {rows:,} rows.")
        films = (
            _Films(videos, cameras, options, columns.get("timestamp"), bounds) if videos and cameras else None
        )
        # A crash may leave some arrays longer than others.
        uneven = any(0 <= columns[name].rows != rows for name in named & columns.keys())
    chunks = {name: store.chunks[full] for name, full in paths.items() if full in store.chunks}
    by_episode = bool(
        films or damage or uneven or rows != bounds[-1] or any(c.damage(0, rows) for c in chunks.values())
    )

    def episode_of(name: str, array: LazyArray, start: int, stop: int) -> LazyArray:
        if array.rows < 0 or (array.rows != rows and name not in named):
            return array
        if array.rows < stop:
            return damaged(
                name, f"{_ENDS!r} ends at row {bounds[-1]:,}, but {name!r} has {array.rows:,} rows."
            )
        why = chunks[name].damage(start, stop) if name in chunks else ""
        return damaged(name, why) if why else array.part(start, stop)

    @contextmanager
    def opened() -> Iterator[Callable[[int], Table]]:
        with store.opened(list(paths.values())) as arrays, ExitStack() as stack:
            players = {
                name: stack.enter_context(
                    closing(video.Player(options.image_size, [*options.omit, f"obs/{name}"]))
                )
                for name in cameras
            }

            def table_of(part: int) -> Table:
                members = {name: arrays[full] for name, full in paths.items()}
                if by_episode:
                    members = {
                        name: episode_of(name, array, *bounds[part : part + 2])
                        for name, array in members.items()
                    }
                if films:
                    members |= {name: films.array(name, part, players[name]) for name in cameras}
                if joined:
                    members["action"] = _side_by_side([members[name] for name in joined])
                table = roles.table(
                    members,
                    keys,
                    last_row if by_episode else lambda rows: np.isin(np.arange(1, rows + 1), bounds),
                )
                table.has_damage = by_episode
                return table

            yield table_of

    numbers = range(len(bounds) - 1) if by_episode else None
    return TableSet(
        "zarr",
        [""] if numbers is None else [f"episode {number}" for number in numbers],
        opened,
        keeps_last_row=True,
        has_video=bool(cameras),
        numbers=numbers,
        damage=damage,
        notes=[*_notes(chunks, joined, options), *(films.notes() if films else ())],
    )


def _bounds(ends: LazyArray, chunks: zarr_store.Chunks | None) -> tuple[list[int], list[str]]:
    """The row on which each episode starts, and the row after the last. And why later ends are lost, if they are."""
    count, damage = count_rows(ends, "the ends of episodes"), []
    if chunks and (why := chunks.damage(0, count)):
        count, damage = next(at for at in range(0, count, chunks.rows) if chunks.damage(at, at + 1)), [why]
    if not count:
        raise ValueError(damage[0] if damage else "holds no steps.")
    stops = read_scalars(ends.part(0, count), count)
    if (
        not (np.diff(stops.astype(float), prepend=0) >= 0).all()
        or not (stops < 2**53).all()
        or (stops % 1).any()
    ):
        raise ValueError(f"{_ENDS!r}: expected rising row numbers, got {listing(stops)}.")
    return [0, *map(int, stops)], damage


def _store(path: Path, options: Options) -> tuple[zarr_store.ZarrStore, str]:
    """The store, and the folder within it that holds `data` and `meta`: a zip file may have one."""
    names = [name for name in zarr_store.file_names(path) if not name.startswith("__MACOSX/")]
    store = zarr_store.ZarrStore(path, names, fill=options.missing == "fill")
    if lost := sorted(name for name in store.undescribed if re.search(rf"(^|/)(data/|{_ENDS}$)", name)):
        raise ValueError(
            f"is a zarr store without its dot-files: {listing(lost)} have no '.zarray'. "
            "Copy or unpack it again, with the hidden files."
        )
    roots = [name.removesuffix(_ENDS) for name in store.arrays if f"/{name}".endswith(f"/{_ENDS}")]
    if len(roots) != 1:
        raise ValueError(
            f"expected a zarr store with one {_ENDS!r} and arrays in 'data', found {listing(store.arrays)}. "
            "For another layout, open it in Python and give datasets.read a mapping of its arrays."
        )
    return store, roots[0]


def _holds_frames(array: LazyArray) -> bool:
    return images.height_axis(array.shape[1:], array.dtype) is not None


def _roles(names: list[str], options: Options) -> tuple[dict[str, Any], list[str]]:
    """The roles, and the arrays from which the action has to be joined if the store has none."""
    keys: dict[str, Any] = dict(options.keys or {})
    joined: list[str] = []
    if not keys.get("action"):
        robots = itertools.takewhile(lambda robot: f"robot{robot}_eef_pos" in names, itertools.count())
        parts = [
            name for robot in robots for part in _UMI_ACTION if (name := f"robot{robot}_{part}") in names
        ]
        found = ["action"] if "action" in names else spellings.ordinary("action", names)
        if len(found) != 1 and not parts:
            likely = [*spellings.hinted("action", names), *names, "NAME"][0]
            raise ValueError(
                f"has no array 'action' among {listing(names, 60)}. "
                f"Name the action, as in {roles.as_option({**keys, 'action': likely})}."
            )
        keys["action"], joined = (found[0], []) if len(found) == 1 else ("action", parts)
    outcomes = {role: spellings.ordinary(role, names) for role in ("reward", "terminated", "truncated")}
    named = {name for value in keys.values() for name in roles.names_of(value)}
    for role, found in outcomes.items():
        # `done` is also set at time limits, so it stays an extra.
        if role not in keys and len(found) == 1 and found[0] not in named and not roles.is_done(found[0]):
            keys[role] = found[0]
    if not keys.get("obs"):
        keys["obs"] = tuple(name for name in names if name not in named.union(*outcomes.values()))
    return keys, joined


def _side_by_side(parts: list[LazyArray]) -> LazyArray:
    if why := next((part.damage for part in parts if part.damage), ""):
        return damaged("action", why)
    rows = count_rows(parts, "a robot's pose")
    parts = [part.reshaped((int(np.prod(part.shape[1:])),)) for part in parts]
    shape, dtype = (
        (rows, sum(part.shape[1] for part in parts)),
        np.result_type(*(part.dtype for part in parts)),
    )
    return LazyArray("action", shape, dtype, lambda a, b: np.hstack([part.read(a, b) for part in parts]))


class _Films:
    """The videos of a real-robot recording. Each starts with its episode's first row, and runs faster."""

    def __init__(
        self, folder: Path, cameras: list[str], options: Options, clock: LazyArray | None, bounds: list[int]
    ) -> None:
        self._frames: dict[tuple[str, int], tuple[video.Video, np.ndarray] | str] = {}
        self._repeats: Counter[int] = Counter()
        wanted = [name for name in cameras if f"obs/{name}" not in options.omit]
        parts = [
            part for part in range(len(bounds) - 1) if options.episodes is None or part in options.episodes
        ]
        for part, name in itertools.product(parts, wanted):
            file = f"videos/{part}/{name.removeprefix('camera_')}.mp4"
            try:
                if clock is None or clock.rows < bounds[part + 1]:
                    raise DamagedFile(f"{file!r} cannot be matched to rows that have no 'timestamp'.")
                found = video.probe(folder.parent / file, file)
                self._frames[name, part] = (
                    found,
                    self._numbers(found, clock.part(*bounds[part : part + 2]), part),
                )
            except DamagedFile as error:
                self._frames[name, part] = str(error)

    def _numbers(self, found: video.Video, clock: LazyArray, part: int) -> np.ndarray:
        seconds = read_scalars(clock, clock.rows).astype(float)
        if not np.isfinite(seconds).all() or (seconds < seconds[:1]).any():
            raise DamagedFile("'timestamp' has values that are not finite, or before the episode's first.")
        seconds = seconds - seconds[:1]
        if (late := int((seconds > found.times[-1] + found.period / 2).sum())) > _MOST_REPEATS:
            raise DamagedFile(f"{found.name!r} has fewer frames than rows: it ends {late:,} rows early.")
        self._repeats += Counter({part: late})
        return nearest(found.times, seconds)

    def array(self, name: str, part: int, player: video.Player) -> LazyArray:
        """A camera's frames for the rows of an episode."""
        if (frames := self._frames.get((name, part))) is None:
            return unreadable(name, "it is omitted")
        return damaged(name, frames) if isinstance(frames, str) else player.array(*frames)

    def notes(self) -> Iterator[Finding]:
        """The finding on videos that end early."""
        if count := self._repeats.total():
            message = (
                f"Frames that repeat a video's last, as in diffusion_policy's reader, because it ends before "
                f"its episode: {count:,}, in episodes {as_ranges(sorted(self._repeats))}."
            )
            remedy = "A few do little harm. Otherwise leave those episodes out."
            yield Finding(kind="repeated_frames", count=count, message=message, remedy=remedy)


def _notes(chunks: dict[str, zarr_store.Chunks], joined: list[str], options: Options) -> Iterator[Finding]:
    if joined:
        message = f"The store has no 'action', so {listing(joined)} were joined into one, as UMI does."
        remedy = (
            "These are the poses of the same row. Take later ones as targets, or choose with keys= instead."
        )
        yield Finding(kind="keys", suspicious=False, count=len(joined), message=message, remedy=remedy)
    for name, each in chunks.items():
        if each.absent and options.missing == "fill" and f"obs/{name}" not in options.omit:
            message = f"Chunks of {name!r} that have no file, and read as its fill value: {each.absent:,}."
            yield Finding(kind="missing_chunks", suspicious=False, count=each.absent, message=message)
