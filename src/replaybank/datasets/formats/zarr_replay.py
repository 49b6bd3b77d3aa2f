"""The zarr stores of diffusion_policy, DP3 and UMI: arrays `data/<key>`, cut at `meta/episode_ends`."""

import itertools
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.errors import NeedsOption, listing
from replaybank.datasets.files import decoder, images, zarr_store
from replaybank.datasets.files.arrays import LazyArray, damaged, read_scalars, unreadable
from replaybank.datasets.findings import Finding, note
from replaybank.datasets.formats import roles, spellings, zarr_video
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import Table, TableSet, count_rows, last_row
from replaybank.datasets.options import Options

_ENDS = "meta/episode_ends"
_UMI_ACTION = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
_RECORDING = "replay_buffer.zarr"
"""diffusion_policy's real-robot recordings keep this store beside `videos/<episode>/<camera>.mp4`."""


def _store_path(source: Source) -> Path | None:
    """The folder or the zip file that is a zarr store, whole or not."""
    markers = (".zgroup", *zarr_store.DESCRIPTIONS)
    if source.path and any((source.path / name).exists() for name in (*markers, _ENDS, _RECORDING)):
        return source.path
    path = source.files[0].path if len(source.files) == 1 else None
    names = zarr_store.file_names(path) if path and zipfile.is_zipfile(path) else []
    return path if any(name.rpartition("/")[2] in markers or f"{_ENDS}/" in name for name in names) else None


def recognises(source: Source) -> bool:
    """A folder or a zip file with one of zarr's descriptions, or with `meta/episode_ends`."""
    return _store_path(source) is not None


def tables(source: Source) -> TableSet:
    """One table for all episodes, or one for each if the store has videos beside it or is incomplete."""
    if (path := _store_path(source)) is None:
        raise source.mismatch("a zarr store")
    replay = _Replay(path, source.options)
    numbers = range(len(replay.bounds) - 1) if replay.by_episode else None
    return TableSet(
        "zarr",
        [""] if numbers is None else [f"episode {number}" for number in numbers],
        replay.opened,
        keeps_last_row=True,
        has_video=bool(replay.cameras),
        numbers=numbers,
        damage=replay.damage,
        notes=list(replay.notes()),
        cameras=replay.videos,
        files=replay.files,
    )


class _Replay:
    """What is learnt about a store once, and makes its tables on every pass.

    Attributes:
        bounds: The row on which each episode starts, and the row after the last.
        cameras: The names of the cameras whose frames are in videos.
        videos: Those of them that are not omitted, by name.
        damage: Sentences on `meta/episode_ends`, if it is cut off or stops short of the arrays.
        by_episode: Each episode is a table, since it has videos of its own or may be damaged.
    """

    def __init__(self, path: Path, options: Options) -> None:
        is_recording, self._options = (path / _RECORDING).exists(), options
        self._store, root = _store(path / _RECORDING if is_recording else path, options)
        data = f"{root}data/"
        paths = {full.removeprefix(data): full for full in self._store.arrays if full.startswith(data)}
        videos = path.glob("videos/[0-9]*/[!.]*.mp4") if is_recording else ()
        cameras = sorted({f"camera_{file.stem}" for file in videos})
        self._keys, self._joined = _roles([*paths, *cameras], options)
        self._named = named = roles.named(self._keys)
        self.cameras = [name for name in cameras if name in named]
        with self._store.opened([root + _ENDS, *paths.values()]) as arrays:
            self.bounds, self.damage = _bounds(arrays[root + _ENDS], self._store.chunks.get(root + _ENDS))
            # A camera that keys= passes over is not wanted as an extra either.
            self._paths = {
                n: full for n, full in paths.items() if n in named or not _holds_frames(arrays[full])
            }
            columns = {name: arrays[full] for name, full in self._paths.items()}
            action = self._joined or roles.names_of(self._keys["action"])
            self._rows = count_rows([roles.member(columns, name) for name in action], "actions")
            self.videos = {
                name: zarr_video.RecordedVideos(path, name, columns.get("timestamp"), self.bounds, options)
                for name in self.cameras
                if f"obs/{name}" not in options.omit
            }
        self._chunks = {
            n: self._store.chunks[full] for n, full in self._paths.items() if full in self._store.chunks
        }
        lengths = {name: array.rows for name, array in columns.items() if name in named and array.rows >= 0}
        lengths = {name: rows for name, rows in lengths.items() if f"obs/{name}" not in options.omit}
        end, observed = self.bounds[-1], roles.names_of(self._keys["obs"])
        # A crash leaves some arrays longer than others. But `obs` as a whole may end in a final observation.
        has_final = all(lengths.get(name, end + 1) == end + 1 for name in observed)
        odd = {name: rows for name, rows in lengths.items() if rows != end + (has_final and name in observed)}
        if (longest := max([self._rows, *odd.values()])) > end and not self.damage:
            self.damage.append(f"{_ENDS!r} ends at row {end:,}, but the arrays have {longest:,} rows.")
        lacks_chunks = any(chunks.damage(0, self._rows) for chunks in self._chunks.values())
        self.by_episode = bool(self.cameras or self.damage or odd or self._rows != end or lacks_chunks)

    @contextmanager
    def opened(self) -> Iterator[Callable[[int], Table]]:
        """Give the function from a part's number to its table."""
        with self._store.opened(list(self._paths.values())) as arrays, ExitStack() as stack:
            players = {name: stack.enter_context(closing(decoder.Player())) for name in self.videos}

            def table_of(part: int) -> Table:
                members = {
                    name: self._rows_of(name, arrays[full], part) for name, full in self._paths.items()
                }
                members |= {name: unreadable(name, "it is omitted") for name in self.cameras}
                for name, player in players.items():
                    rows = self.bounds[part + 1] - self.bounds[part]
                    members[name] = self.videos[name].array(part, rows, player)
                if self._joined:
                    members["action"] = _side_by_side([members[name] for name in self._joined])
                return roles.table(members, self._keys, last_row if self.by_episode else self._last_rows)

            yield table_of

    def files(self, part: str, array: str, start: int, stop: int) -> list[str]:
        """The files that hold some of a part's rows of an array."""
        first = self.bounds[int(part.removeprefix("episode "))] if part else 0
        return self._store.files(array, first + start, first + stop)

    def _last_rows(self, rows: int) -> np.ndarray:
        return np.isin(np.arange(1, rows + 1), self.bounds)

    def _rows_of(self, name: str, array: LazyArray, part: int) -> LazyArray:
        """A part's rows of an array. An extra that has no row for each step stays whole, and is skipped later."""
        if not self.by_episode or array.rows < 0 or (array.rows != self._rows and name not in self._named):
            return array
        start, stop = self.bounds[part : part + 2]
        if array.rows < stop:
            return damaged(
                name, f"{_ENDS!r} ends at row {self.bounds[-1]:,}, but {name!r} has {array.rows:,}."
            )
        why = self._chunks[name].damage(start, stop) if name in self._chunks else ""
        return damaged(name, why) if why else array.part(start, stop)

    def notes(self) -> Iterator[Finding]:
        """What the report says of this reading."""
        yield from zarr_video.notes(list(self.videos.values()))
        if joined := self._joined:
            message = f"The store has no 'action', so {listing(joined)} were joined into one, as UMI does."
            remedy = "These are the poses of the same row. Take later ones as targets, or choose with keys= instead."
            yield note("keys", message, remedy, len(joined))
        for name, each in self._chunks.items():
            if each.absent and self._options.missing == "fill" and f"obs/{name}" not in self._options.omit:
                message = (
                    f"Chunks of {name!r} that have no file, and read as its fill value: {each.absent:,}."
                )
                yield note("missing_chunks", message, count=each.absent)


def _bounds(ends: LazyArray, chunks: zarr_store.ChunkFiles | None) -> tuple[list[int], list[str]]:
    """The episodes' bounds as far as they can be read, and why the later ones cannot."""
    count, damage = count_rows(ends, "the ends of episodes"), []
    if chunks and (why := chunks.damage(0, count)):
        count, damage = next(at for at in range(0, count, chunks.rows) if chunks.damage(at, at + 1)), [why]
    if not count:
        raise ValueError(damage[0] if damage else "holds no steps.")
    stops = read_scalars(ends.part(0, count), count)
    are_rising = (np.diff(stops.astype(float), prepend=0) >= 0).all()
    if not are_rising or stops[-1] > 2**53 or (stops % 1).any():
        raise ValueError(f"{_ENDS!r}: expected rising row numbers, got {listing(stops)}.")
    return [0, *map(int, stops)], damage


def _store(path: Path, options: Options) -> tuple[zarr_store.ZarrStore, str]:
    """The store, and the folder within it that holds `data` and `meta`: a zip file may have one."""
    store = zarr_store.ZarrStore(path, fill=options.missing == "fill")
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
            raise NeedsOption(
                f"has no array 'action' among {listing(names, 60)}. "
                f"Name the action, as in {roles.as_option({**keys, 'action': likely})}."
            )
        keys["action"], joined = (found[0], []) if len(found) == 1 else ("action", parts)
    outcomes = {role: spellings.ordinary(role, names) for role in ("reward", "terminated", "truncated")}
    named = roles.named(keys)
    for role, found in outcomes.items():
        # `done` is also set at time limits, so it stays an extra.
        if role not in keys and len(found) == 1 and found[0] not in named and not roles.is_done(found[0]):
            keys[role] = found[0]
    spellings.check_rewards(names, keys, options.keys or {})
    if not keys.get("obs"):
        keys["obs"] = tuple(name for name in names if name not in named.union(*outcomes.values()))
    return keys, joined


def _side_by_side(parts: list[LazyArray]) -> LazyArray:
    if why := next((part.damage for part in parts if part.damage), ""):
        return damaged("action", why)
    rows = count_rows(parts, "a robot's pose")
    parts = [part.reshaped((int(np.prod(part.shape[1:])),)) for part in parts]
    shape = rows, sum(part.shape[1] for part in parts)
    dtype = np.result_type(*(part.dtype for part in parts))
    return LazyArray("action", shape, dtype, lambda a, b: np.hstack([part.read(a, b) for part in parts]))
