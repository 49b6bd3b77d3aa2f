"""Frames that stay in a dataset's own files, and are decoded when they are asked for.

A step then holds a frame number in place of each frame. Numbers count the rows of the dataset's tables, with
one more after each table for a final observation. A clip is one table's share of them.
"""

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
from replaybank.datasets.episodes.catalog import Arrays, Catalog
from replaybank.datasets.errors import DamagedFile, errors_named
from replaybank.datasets.files import images
from replaybank.datasets.files.arrays import LazyArray, in_memory
from replaybank.datasets.files.opening import stamp_of
from replaybank.datasets.formats.detect import recognise
from replaybank.datasets.formats.table import Table, TableSet
from replaybank.datasets.joining import sources_of
from replaybank.datasets.options import Options
from replaybank.datasets.trees import ArraySpec, flatten, tree_map

_NUMBER = ArraySpec((), np.dtype(np.int64))

_ZARR_BLOCK = 32
"""A block is the rows whose files are checked together before a read. It is a whole clip, except in zarr."""

Targets = dict[int, list[np.ndarray]]
"""By rising frame numbers, the arrays that each frame is copied to."""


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
        self._sources = [_StoredField(each) for each in state["sources"]]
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

    def blocks(self, numbers: np.ndarray, outs: Any) -> dict[int, Targets]:
        """For each block that has some of the frames with these `numbers`, where those go."""
        if len(numbers := np.asarray(numbers)) and numbers.max() >= self.starts[-1]:
            raise IndexError(f"expected frame numbers below {self.starts[-1]}, got {numbers.max()}.")
        wanted: dict[int, Targets] = {}
        order = np.argsort(numbers)[np.count_nonzero(numbers < 0) :]
        blocks = self.state["blocks"].searchsorted(numbers[order], "right") - 1
        for at, number, block in zip(order.tolist(), numbers[order].tolist(), blocks.tolist(), strict=True):
            wanted.setdefault(block, {}).setdefault(number, []).append(outs[at])
        return wanted

    def fill(self, block: int, targets: Targets) -> None:
        """Decode some frames of one block."""
        start, stop = self.state["blocks"][block : block + 2].tolist()
        clip = int(self.starts.searchsorted(start, "right")) - 1
        member = int(self._first_clips.searchsorted(clip, "right")) - 1
        source, first = self._sources[member], int(self.starts[clip])
        label = source.state["parts"][clip - self._first_clips[member]]
        with errors_named(source.state["name"], label):
            part = source.part(label)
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
                source.check(part, start - first, stop - first, self.state["seals"][block])
                raise
            # The files are checked afterwards, so that a change in the middle of the read is noticed too.
            source.check(part, start - first, stop - first, self.state["seals"][block])


def read_frames(requests: Sequence[tuple[Frames, np.ndarray, Any]], threads: int) -> None:
    """Decode frames on so many threads. Each is decoded once, however often it is asked for.

    Args:
        requests: For each camera: its frames, `int64[n]` numbers, and `n` arrays to fill, or one of `n` rows.
            A negative number leaves its array as it is. After an error, any of the arrays may hold anything.
        threads: The most that work at once, the caller's included.

    Raises:
        ValueError: A file is missing, changed or damaged. The message names it and the episode.
    """
    jobs = deque(
        (frames, *block)
        for frames, numbers, outs in requests
        for block in frames.blocks(numbers, outs).items()
    )

    def work() -> None:
        try:
            while job := _taken(jobs):
                Frames.fill(*job)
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


class _StoredField:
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

    def check(self, part: int, start: int, stop: int, seal: int) -> None:
        """Refuse rows whose files are no longer as they were when `sealed` gave `seal`."""
        files, now, _ = self.sealed(part, start, stop)
        if now != seal:
            lost = [file for file in files if stamp_of(file).size < 0]
            also = ", or what the dataset says of it," * (self.state["array"] in self.table_set.cameras)
            what = f"{self.named(lost[:1])} is missing" if lost else f"{self.named(files)}{also} has changed"
            raise DamagedFile(f"{what} since the dataset was loaded. Put it back, or load the dataset again.")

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
            array = flatten(opened[2](part).obs)[self.state["field"]]
            size = self.state["options"]["image_size"]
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


def lazy_sources(dataset: Dataset) -> dict[str, list[_StoredField]]:
    """By their paths, the sources of the frames that can be lazy.

    Every source must keep them in files that can be read at random, with no separate array of next observations.
    """
    found = [_sources(each._catalog) for each in sources_of(dataset)]
    lazy = (path for path in dataset._catalog.cameras if all(path in each for each in found))
    return {path: [each[path] for each in found] for path in lazy}


def left_in_files(dataset: Dataset) -> tuple[Dataset, dict[str, Frames]]:
    """The dataset with frame numbers in place of frames, and the `Frames` of each such field, by its path."""
    catalog, lazy = dataset._catalog, lazy_sources(dataset)
    frames = {path: _frames(catalog, catalog.fields[path], sources) for path, sources in lazy.items()}
    if not frames:
        return dataset, frames

    def numbers(part: int) -> LazyArray:
        first, stop = (catalog.starts[part : part + 2] + part).tolist()
        return in_memory("frame numbers", np.arange(first, stop + 1))

    @contextmanager
    def tables() -> Iterator[Callable[[int], Arrays]]:
        with catalog.tables() as arrays_of:
            yield lambda part: arrays_of(part) | dict.fromkeys(frames, numbers(part))

    obs = tree_map(lambda path: _NUMBER if path in frames else catalog.fields[path], catalog.paths.obs)
    numbered = dataclasses.replace(catalog, spec=catalog.spec._replace(obs=obs, next_obs=obs), tables=tables)
    return Dataset(dataset._source, numbered, dataset._index), frames


def _sources(catalog: Catalog) -> dict[str, _StoredField]:
    """By their paths, the observations of one source that can be read at random."""
    table_set, sources = catalog.table_set, dict[str, _StoredField]()
    options = vars(catalog.options) | {"episodes": None}
    state = {"path": table_set.path, "name": catalog.name, "options": options, "parts": list(table_set.parts)}
    for path in catalog.observed if table_set.path and not catalog.has_next else ():
        if (name := catalog.names[path]) in table_set.cameras or table_set.files:
            field = catalog.origins[path].partition("/")[2]
            sources[path] = _StoredField(state | {"array": name, "field": field})
            sources[path].table_set = table_set
    return sources


def _frames(catalog: Catalog, spec: ArraySpec, sources: list[_StoredField]) -> Frames:
    """Note what the files are like now, without opening a video."""
    starts = catalog.starts + np.arange(len(catalog.starts))
    blocks, seals, identities = [], [], bytearray()
    clips = ((source, part) for source in sources for part in range(len(source.table_set.parts)))
    for (source, part), first, rows in zip(clips, starts.tolist(), np.diff(starts).tolist(), strict=False):
        array, tables = source.state["array"], source.table_set
        size = _ZARR_BLOCK if tables.format == "zarr" and array not in tables.cameras else rows
        digests = []
        for start in range(0, rows, size):
            _, seal, digest = source.sealed(part, start, min(start + size, rows))
            blocks.append(first + start)
            seals.append(seal)
            digests.append(digest)
        identities += _digest(digests, array, source.state["options"]["channels"])
    state: dict[str, Any] = {"shape": spec.shape, "dtype": spec.dtype.str}
    state["sources"] = [source.state for source in sources]
    state |= {"starts": starts, "blocks": np.array([*blocks, starts[-1]]), "seals": np.array(seals)}
    frames = Frames(state | {"identities": np.frombuffer(bytes(identities), np.uint8).reshape(-1, 16)})
    frames._sources = sources
    return frames
