"""Frames that stay in a dataset's own files, and are decoded when they are asked for.

A step then holds a frame number in place of each frame. Numbers count the rows of the dataset's tables, with
one more after each table for a final observation. A clip is one table's share of them.
"""

import copy
import dataclasses
import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from typing import Any

import numpy as np

from replaybank.core.caching import cached_property
from replaybank.datasets.dataset import Dataset
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.errors import DamagedFile, errors_named
from replaybank.datasets.files import images
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.files.opening import stamp_of
from replaybank.datasets.formats.detect import recognise
from replaybank.datasets.formats.table import Table, TableSet
from replaybank.datasets.joining import Join
from replaybank.datasets.options import Options
from replaybank.datasets.trees import ArraySpec, flatten, paths_of, tree_map

_NUMBER = ArraySpec((), np.dtype(np.int64))

_ZARR_BLOCK = 32
"""A block is the rows whose files are checked together before a read. It is a whole clip, except in zarr."""


class Frames:
    """One camera's frames, by number. Threads may share it, and a forked child may use it.

    Attributes:
        state: Plain data from which `Frames(state)` makes it again, in any process.
        spec: The shape and dtype of a frame.
        starts: `int64[clips + 1]`: the first number of each clip.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state
        self.spec = ArraySpec(tuple(state["shape"]), np.dtype(state["dtype"]))
        self.starts: np.ndarray = state["starts"]
        self._sources = [_Source(each) for each in state["sources"]]
        self._first_clips = np.cumsum([0, *(len(each["parts"]) for each in state["sources"])])

    def __reduce__(self) -> tuple[Any, ...]:
        return Frames, (self.state,)

    def identity(self, clip: int) -> str:
        """32 hex digits that differ whenever a clip's frames may. No file is opened."""
        digest: bytes = self.state["identities"][clip].tobytes()
        return _digest(digest, self.spec, self._versions).hex()

    @cached_property
    def _versions(self) -> list[str]:
        versions = []
        for name in ("replaybank", "av", "pillow"):
            with suppress(metadata.PackageNotFoundError):
                versions.append(metadata.version(name))
        return versions

    def _jobs(self, numbers: np.ndarray, outs: Any) -> Iterator[Callable[[], None]]:
        """A function for each block, which fills in the frames that are wanted of it."""
        if len(numbers) and numbers.max() >= self.starts[-1]:
            raise IndexError(f"expected frame numbers below {self.starts[-1]}, got {numbers.max()}.")
        wanted: dict[int, dict[int, list[np.ndarray]]] = {}
        order = np.argsort(numbers)[np.count_nonzero(numbers < 0) :]
        blocks = self.state["blocks"].searchsorted(numbers[order], "right") - 1
        for at, number, block in zip(order.tolist(), numbers[order].tolist(), blocks.tolist(), strict=True):
            wanted.setdefault(block, {}).setdefault(number, []).append(outs[at])
        return (self._job(block, targets) for block, targets in wanted.items())

    def _job(self, block: int, targets: dict[int, list[np.ndarray]]) -> Callable[[], None]:
        start, stop = self.state["blocks"][block : block + 2].tolist()
        clip = int(self.starts.searchsorted(start, "right")) - 1
        member = int(self._first_clips.searchsorted(clip, "right")) - 1
        source, first = self._sources[member], int(self.starts[clip])
        label = source.state["parts"][clip - self._first_clips[member]]
        with errors_named(source.state["name"], label):
            part = source.part(label)

        def check() -> None:
            files, seal, _ = source.sealed(part, start - first, stop - first)
            if seal != self.state["seals"][block]:
                lost = [file for file in files if stamp_of(file).size < 0]
                what = (
                    f"{source.named(lost[:1])} is missing" if lost else f"{source.behind(files)} has changed"
                )
                raise DamagedFile(
                    f"{what} since the dataset was loaded. Put it back, or load the dataset again."
                )

        def job() -> None:
            with errors_named(source.state["name"], label):
                # A file is checked afterwards, so that a change in the middle of the read is noticed too.
                try:
                    frames = source.picked(part, [number - first for number in targets])
                    for outs, frame in zip(targets.values(), frames, strict=True):
                        if frame.shape != self.spec.shape:
                            raise DamagedFile(
                                f"expected frames of {self.spec} throughout, got {list(frame.shape)} in "
                                f"{source.named(source.sealed(part, 0, 1)[0][:1])}. Give all one size with image_size=."
                            )
                        for out in outs:
                            out[...] = frame
                except Exception:
                    check()
                    raise
                check()

        return job


def read_frames(requests: Sequence[tuple[Frames, np.ndarray, Any]], threads: int) -> None:
    """Decode frames on so many threads. Each is decoded once, however often it is asked for.

    Args:
        requests: For each camera: its frames, `int64[n]` numbers, and `n` arrays to fill, or one of `n` rows.
            A negative number leaves its array as it is. After an error, any of the arrays may hold anything.
        threads: The most that work at once, the caller's included.

    Raises:
        ValueError: A file is missing, changed or damaged. The message names it and the episode.
    """
    jobs = deque(job for frames, numbers, outs in requests for job in frames._jobs(np.asarray(numbers), outs))

    def work() -> None:
        try:
            while job := _taken(jobs):
                job()
        finally:
            jobs.clear()  # After an error or Ctrl-C, the other threads stop too.

    try:
        # The threads end with the call, so that there are none to lose in a fork.
        with ThreadPoolExecutor(threads, "replaybank-decode") as pool:
            others = [pool.submit(work) for _ in range(min(threads, len(jobs)) - 1)]
            work()
        for other in others:
            other.result()
    finally:
        for source in (source for frames, _, _ in requests for source in frames._sources):
            source.rest()


def _taken(items: deque[Any]) -> Any:
    """The first of some items that threads share, or None."""
    try:
        return items.popleft()
    except IndexError:
        return None


class _Source:
    """One field of one source: through its format's `Camera` if it has one, and otherwise through its tables."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state
        self._opened: deque[tuple[int, ExitStack, Callable[[int], Table]]] = deque()

    @cached_property
    def table_set(self) -> TableSet:
        """Set by `left_in_files`. In another process the source is recognised again."""
        options = Options(**self.state["options"] | {"defers_videos": True})
        return recognise(self.state["path"], options)[1]

    @cached_property
    def _parts(self) -> dict[str, int]:
        return {label: part for part, label in enumerate(self.table_set.parts)}

    def part(self, label: str) -> int:
        if label not in self._parts:
            raise DamagedFile("is missing since the dataset was loaded. Load the dataset again.")
        return self._parts[label]

    def sealed(self, part: int, start: int, stop: int) -> tuple[Sequence[str], int, bytes]:
        """The files behind some rows, a number that changes with their content, and a stricter digest."""
        tables, name = self.table_set, self.state["array"]
        if (camera := tables.cameras.get(name)) and tables.numbers is not None:
            files, placing = camera.files(tables.numbers[part]), camera.placing(tables.numbers[part])
        else:
            assert tables.files is not None
            files, placing = tables.files(tables.parts[part], name, start, stop), tables.parts[part]
        stamps = [stamp_of(file) for file in files]
        # A new link or owner changes a file's ctime. That may empty a cache, but must not stop a training run.
        seal = _digest(placing, [(stamp.size, stamp.modified) for stamp in stamps])
        return files, int.from_bytes(seal[:7]), _digest(seal, files, [stamp.touched for stamp in stamps])

    def named(self, files: Sequence[str]) -> str:
        """Files as messages name them: from the dataset's folder on, with the latest to change first."""
        ordered = sorted(files, key=lambda file: -stamp_of(file).touched)
        return " or ".join(repr(file.removeprefix(self.state["path"] + os.sep)) for file in ordered[:2])

    def behind(self, files: Sequence[str]) -> str:
        """For a message, what `sealed` covers."""
        is_described = self.state["array"] in self.table_set.cameras
        return self.named(files) + ", or what the dataset says of it," * is_described

    def picked(self, part: int, rows: list[int]) -> Iterator[np.ndarray]:
        tables = self.table_set
        if (camera := tables.cameras.get(self.state["array"])) and tables.numbers is not None:
            yield from camera.picked(tables.numbers[part], rows)
            return
        # A parent's open files are no use to its child, as both would move one position in them.
        if (opened := _taken(self._opened)) is None or opened[0] != os.getpid():
            opened = os.getpid(), (stack := ExitStack()), stack.enter_context(tables.open())
        with ExitStack() as on_error:
            on_error.push(opened[1])
            array, size = (
                flatten(opened[2](part).obs)[self.state["field"]],
                self.state["options"]["image_size"],
            )
            array = (size and images.resized(array, size)) or array
            yield from (array.read(row, row + 1)[0] for row in rows)
            on_error.pop_all()
        self._opened.append(opened)

    def rest(self) -> None:
        """Close what is open. A zarr store stays so, since listing a large zip file takes seconds."""
        while self._opened and self.table_set.format != "zarr" and (opened := _taken(self._opened)):
            opened[1].close()


def _digest(*values: object) -> bytes:
    return hashlib.blake2b(ascii(values).encode(), digest_size=16).digest()


def lazy_sources(dataset: Dataset) -> dict[str, list[_Source]]:
    """By their paths, the sources of the frames that can be lazy.

    Every source must keep them in files that can be read at random, with no separate array of next observations.
    """
    found = [_sources(member) for member in _members(dataset)]
    return {
        path: [each[path] for each in found]
        for path, spec in flatten(dataset._catalog.spec.obs, "obs").items()
        if images.height_axis(spec.shape, spec.dtype) is not None and all(path in each for each in found)
    }


def left_in_files(dataset: Dataset) -> tuple[Dataset, dict[str, Frames]]:
    """The dataset with frame numbers in place of frames, and the `Frames` of each such field, by its path."""
    catalog, fields = dataset._catalog, flatten(dataset._catalog.spec.obs, "obs")
    frames = {path: _frames(catalog, fields[path], each) for path, each in lazy_sources(dataset).items()}
    if not frames:
        return dataset, frames
    numbered, paths = copy.copy(catalog), paths_of(catalog.spec._replace(next_obs=None)).obs
    obs = tree_map(lambda spec, path: _NUMBER if path in frames else spec, catalog.spec.obs, paths)
    numbered.spec = catalog.spec._replace(obs=obs, next_obs=obs)
    numbered.table_set = dataclasses.replace(catalog.table_set, has_video=False)

    @contextmanager
    def tables() -> Iterator[Callable[[int], Table]]:
        def with_numbers(part: int) -> Table:
            table, first = table_of(part), int(catalog.starts[part]) + part

            def numbers(array: LazyArray) -> LazyArray:
                return LazyArray(
                    array.name, (array.rows,), _NUMBER.dtype, lambda a, b: np.arange(a, b) + first
                )

            table.obs = tree_map(
                lambda each, path: numbers(each) if path in frames else each, table.obs, paths
            )
            return table

        with catalog.tables() as table_of:
            yield with_numbers

    numbered.tables = tables  # type: ignore[method-assign]
    twin = copy.copy(dataset)
    Dataset.__init__(twin, dataset._source, numbered, dataset._index, dataset.episode_numbers)
    return twin, frames


def _members(dataset: Dataset) -> Iterator[Dataset]:
    """The datasets that a join is made of, at any depth, or else the dataset itself."""
    if isinstance(dataset._source, Join):
        for member in dataset._source.members:
            yield from _members(member.dataset)
    else:
        yield dataset


def _sources(dataset: Dataset) -> dict[str, _Source]:
    """By their paths, the observations of one source that can be read at random."""
    catalog, table_set = dataset._catalog, dataset._catalog.table_set
    if table_set.path is None or catalog.has_next:
        return {}
    part = int(np.flatnonzero(np.diff(catalog.starts))[0])
    with errors_named(catalog.name, table_set.parts[part]):
        with table_set.open() as table_of:
            fields = {array.name: field for field, array in flatten(table_of(part).obs).items()}
        with catalog.tables() as table_of:
            names = {path: array.name for path, array in flatten(table_of(part).obs, "obs").items()}
    options = vars(catalog.options) | {"episodes": None}
    shared = {
        "path": table_set.path,
        "name": catalog.name,
        "options": options,
        "parts": list(table_set.parts),
    }
    sources = {}
    for path, name in names.items():
        if name in table_set.cameras or table_set.files:
            sources[path] = _Source(shared | {"array": name, "field": fields[name]})
            sources[path].table_set = table_set
    return sources


def _frames(catalog: Catalog, spec: ArraySpec, sources: list[_Source]) -> Frames:
    """Note what the files are like now, without opening a video."""
    starts = catalog.starts + np.arange(len(catalog.starts))
    blocks, seals, identities = [], [], bytearray()
    clips = ((source, part) for source in sources for part in range(len(source.table_set.parts)))
    for (source, part), first, rows in zip(clips, starts.tolist(), np.diff(starts).tolist(), strict=False):
        state, tables = source.state, source.table_set
        size = _ZARR_BLOCK if tables.format == "zarr" and state["array"] not in tables.cameras else rows
        digests = []
        for start in range(0, rows, size):
            _, seal, digest = source.sealed(part, start, min(start + size, rows))
            blocks.append(first + start)
            seals.append(seal)
            digests.append(digest)
        identities += _digest(digests, state["array"], state["options"]["channels"])
    frames = Frames(
        {
            "shape": spec.shape,
            "dtype": spec.dtype.str,
            "starts": starts,
            "blocks": np.array([*blocks, starts[-1]]),
            "seals": np.array(seals),
            "identities": np.frombuffer(bytes(identities), np.uint8).reshape(-1, 16),
            "sources": [source.state for source in sources],
        }
    )
    frames._sources = sources
    return frames
