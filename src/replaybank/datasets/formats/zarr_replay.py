"""The zarr stores of diffusion_policy, DP3 and UMI: arrays `data/<key>`, cut at `meta/episode_ends`."""

import functools
import itertools
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.errors import listing
from replaybank.datasets.files import images, video, zarr_store
from replaybank.datasets.files.arrays import LazyArray, read_scalars, unreadable
from replaybank.datasets.findings import Finding
from replaybank.datasets.formats import roles, spellings
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import Table, TableSet, count_rows, last_row
from replaybank.datasets.options import Options

OPTIONS = ("keys",)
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


def recognises(source: Source, options: Options) -> bool:
    """A folder or a zip file with one of zarr's descriptions, or with `meta/episode_ends`."""
    return _store_path(source) is not None


def tables(source: Source, options: Options) -> TableSet:
    """A table for each episode if the store has videos beside it, and otherwise one for all."""
    if (path := _store_path(source)) is None:
        raise source.mismatch("zarr", "a zarr store")
    videos = path / "videos" if (path / _RECORDING).exists() else None
    store, root = _store(path / _RECORDING if videos else path)
    paths = {
        name.removeprefix(f"{root}data/"): name for name in store.arrays if name.startswith(f"{root}data/")
    }
    with store.opened([root + _ENDS, *paths.values()]) as arrays:
        episodes = count_rows(arrays[root + _ENDS], "the ends of episodes")
        stops = read_scalars(arrays[root + _ENDS], episodes)
        frames = [name for name, full in paths.items() if _holds_frames(arrays[full])]
    if not (np.diff(stops.astype(float), prepend=0) >= 0).all() or (stops % 1).any():
        raise ValueError(f"{_ENDS!r}: expected rising row numbers, got {listing(stops)}.")
    bounds = [0, *map(int, stops)]
    cameras = {f"camera_{file.stem}": file.name for file in sorted(videos.glob("0/*.mp4"))} if videos else {}
    keys, joined = _roles([*paths, *cameras], options)
    named = {name for names in keys.values() for name in roles.names_of(names)}
    # A camera that keys= passes over is not wanted as an extra either.
    paths = {name: full for name, full in paths.items() if name in named or name not in frames}
    cameras = {name: file for name, file in cameras.items() if name in named}
    probe = functools.cache(video.probe)

    @contextmanager
    def opened() -> Iterator[Callable[[int], Table]]:
        with store.opened(list(paths.values())) as arrays, ExitStack() as stack:
            columns = {name: arrays[full] for name, full in paths.items()}
            if joined:
                columns["action"] = _side_by_side([columns[name] for name in joined])
            action = [roles.member(columns, name) for name in roles.names_of(keys["action"])]
            if (rows := count_rows(action, "actions")) != bounds[-1]:
                raise ValueError(f"{_ENDS!r} ends at row {bounds[-1]:,}, but the arrays have {rows:,} rows.")
            advice = {name: f"Leave the camera out with omit={[f'obs/{name}']!r}." for name in cameras}
            players = {
                name: stack.enter_context(closing(video.Player(options.image_size, advice[name])))
                for name in cameras
            }

            def filmed(name: str, part: int, members: dict[str, LazyArray]) -> LazyArray:
                assert videos is not None
                if f"obs/{name}" in options.omit:
                    return unreadable(name, "it is omitted")
                try:
                    found = probe(videos / str(part) / cameras[name], f"videos/{part}/{cameras[name]}")
                    return players[name].array(found, _seconds(members, found))
                except ValueError as error:
                    raise ValueError(f"{error} {advice[name]}") from None

            def table_of(part: int) -> Table:
                if not cameras:
                    return roles.table(columns, keys, lambda rows: np.isin(np.arange(1, rows + 1), bounds))
                members = {
                    name: array.part(*bounds[part : part + 2]) if array.rows == rows else array
                    for name, array in columns.items()
                }
                members |= {name: filmed(name, part, members) for name in cameras}
                return roles.table(members, keys, last_row)

            yield table_of

    parts = [f"episode {i}" for i in range(episodes)] if cameras else [""]
    notes = list(_notes(store, paths, joined, options))
    return TableSet("zarr", parts, opened, keeps_last_row=True, has_video=bool(cameras), notes=notes)


def _store(path: Path) -> tuple[zarr_store.ZarrStore, str]:
    """The store, and the folder within it that holds `data` and `meta`: a zip file may have one."""
    names = [name for name in zarr_store.file_names(path) if not name.startswith("__MACOSX/")]
    store = zarr_store.ZarrStore(path, names)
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
            likely = spellings.proposal(names, {})["action"]
            raise ValueError(
                f"has no array 'action' among {listing(names, 60)}. "
                f"Name the action, as in {roles.as_option({**keys, 'action': likely})}."
            )
        keys["action"], joined = (found[0], []) if len(found) == 1 else ("action", parts)
    if not keys.get("obs"):
        used = {name for value in keys.values() for name in roles.names_of(value)}
        keys["obs"] = tuple(name for name in names if name not in used)
    return keys, joined


def _side_by_side(parts: list[LazyArray]) -> LazyArray:
    rows = count_rows(parts, "a robot's pose")
    parts = [part.reshaped((int(np.prod(part.shape[1:])),)) for part in parts]
    shape, dtype = (
        (rows, sum(part.shape[1] for part in parts)),
        np.result_type(*(part.dtype for part in parts)),
    )
    return LazyArray("action", shape, dtype, lambda a, b: np.hstack([part.read(a, b) for part in parts]))


def _seconds(members: dict[str, LazyArray], filmed: video.Video) -> np.ndarray:
    """When each of an episode's rows was recorded. Its videos start with its first row, and run faster."""
    if "timestamp" not in members:
        raise ValueError(f"{filmed.name!r} cannot be matched to the rows, which have no 'timestamp'.")
    clock = read_scalars(members["timestamp"], members["timestamp"].rows).astype(float)
    if not np.isfinite(clock).all():
        raise ValueError("'timestamp' has values that are not finite.")
    return np.round((clock - clock[:1]) * filmed.rate) / filmed.rate


def _notes(
    store: zarr_store.ZarrStore, paths: dict[str, str], joined: list[str], options: Options
) -> Iterator[Finding]:
    if joined:
        message = f"The store has no 'action', so {listing(joined)} were joined into one, as UMI does."
        remedy = (
            "These are the poses of the same row. Take later ones as targets, or choose with keys= instead."
        )
        yield Finding(kind="keys", suspicious=False, count=len(joined), message=message, remedy=remedy)
    for name, full in paths.items():
        if (count := store.absent.get(full)) and f"obs/{name}" not in options.omit:
            message = f"Chunks of {name!r} that have no file, and read as its fill value: {count:,}."
            remedy = "zarr 3 leaves out chunks that hold only that value. Otherwise, copy the store again."
            yield Finding(kind="missing_chunks", count=count, message=message, remedy=remedy)
