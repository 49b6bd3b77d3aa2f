"""The frames of lazy fields.

As with compression, a row holds a *handle* in place of each frame, and the field's log turns handles into arrays.
With `frame_stack`, each part of a dataset's frame has its own handle. Handle 0 is that of a step that is gone.
"""

import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np

from replaybank.checkpoint.workers import cores
from replaybank.core.chunks import Paths
from replaybank.core.layout import Layout
from replaybank.core.leaves import array_type
from replaybank.core.steps import ACHIEVED, DESIRED, StepLayout
from replaybank.datasets.frames import Frames, read_frames
from replaybank.host.store.lazy import deferring
from replaybank.host.store.lazy.cache import Entry, FrameCache
from replaybank.host.store.row_format import LAZY_HANDLE

_MOST_DEFAULT_THREADS = 16
_BYTES_A_THREAD = 1 << 22  # A thread that copies less than this from the cache does not repay its start.


class _Request(NamedTuple):
    """Frame numbers, int64 `[n]`, and the array `[n, ...]` that their pixels go to. A number below 0 gives zeros."""

    source: Frames
    numbers: np.ndarray
    out: np.ndarray


class LazyFrames:
    """Where a buffer's lazy fields find their frames: in `cameras`, by the field's path, or in a cache."""

    def __init__(
        self, cameras: Mapping[str, Frames], threads: int | None, cache: str | None, cache_bytes: int | None
    ) -> None:
        self.cameras = cameras
        self._options = {"threads": threads, "cache": cache, "cache_bytes": cache_bytes}
        self._threads, self._cache = threads, None if cache is None else FrameCache(cache, cache_bytes)

    def to_state(self) -> dict[str, Any]:
        """Return built-in values and arrays, from which another process makes an equal object."""
        return self._options | {"cameras": {path: source.state for path, source in self.cameras.items()}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        cameras = {path: Frames(each) for path, each in state["cameras"].items()}
        return cls(cameras, state["threads"], state["cache"], state["cache_bytes"])

    def logs(self, layout: Layout) -> dict[int, "LazyLog"]:
        """Return the log of each lazy field, by its number in `obs`."""
        assert isinstance(layout, StepLayout)
        paths, logs = Paths(layout), {}
        for path, source in self.cameras.items():
            number, spec = paths.numbers(path, "example"), source.spec
            field = layout.fields[number] if type(number) is int else None
            if field is None or (field.shape, field.dtype) != (spec.shape, spec.dtype):
                came = "a group" if field is None else array_type(field.dtype, field.shape)
                raise ValueError(
                    f"example: expected {path!r} as the dataset has it, {spec}, got {came}. Lazy frames cannot be "
                    "converted: leave the example out, or give video='decoded'."
                )
            logs[number] = LazyLog(self, path, source, layout, number)
        return logs

    def fill(self, wanted: list[_Request], keep: bool = True) -> None:
        """Get each distinct frame once, straight into one of its places, and copy it to the others.

        With `keep`, newly decoded frames go to the cache.
        """
        jobs, repeats = [], []
        for source in dict.fromkeys(each.source for each in wanted):
            own = [each for each in wanted if each.source is source]
            numbers = np.concatenate([each.numbers for each in own]).tolist()
            firsts: dict[int, np.ndarray] = {}
            for number, place in zip(numbers, (frame for each in own for frame in each.out), strict=True):
                if number < 0:
                    place.fill(0)
                elif firsts.setdefault(number, place) is not place:
                    repeats.append((place, firsts[number]))
            if distinct := sorted(firsts):
                jobs.append((source, np.array(distinct), [firsts[number] for number in distinct]))
        if jobs:
            self._read(jobs, keep)
        for place, first in repeats:
            place[...] = first

    def _read(self, jobs: list[tuple[Frames, np.ndarray, list[np.ndarray]]], keep: bool) -> None:
        cache, threads = self._cache, self._threads or _default_threads()
        if cache is None:
            return read_frames(jobs, threads)
        entries = [entry for job in jobs for entry in _entries(*job)]
        found = _from_cache(cache, entries, threads)
        if not found.all():
            masks = np.split(found, np.cumsum([len(out) for _, _, out in jobs[:-1]], dtype=int))
            pairs = zip(jobs, masks, strict=True)
            read_frames(
                [(each, np.where(mask, -1, numbers), out) for (each, numbers, out), mask in pairs], threads
            )
            if keep:
                cache.write([entries[place] for place in np.flatnonzero(~found)])


class LazyLog:
    """One lazy field, with the reads of a `FrameLog`. It has no state, so it needs no lock."""

    def __init__(self, owner: LazyFrames, path: str, source: Frames, layout: StepLayout, number: int) -> None:
        self._owner, self._source, self.field = owner, source, layout.fields[number]
        leaf = layout.at.obs.index(number)
        self._stack, self._numbers = layout.stacks[leaf], (number, layout.at.next_obs[leaf])
        self.parts = self._stack.parts
        # Relabelling computes with the goals while it holds the lock.
        self._is_goal = f"{path}/".startswith((f"obs/{ACHIEVED}/", f"obs/{DESIRED}/"))
        if (int(source.starts[-1]) + 1) * self.parts > (most := np.iinfo(LAZY_HANDLE).max):
            raise ValueError(
                f"video: expected at most {most:,} lazy frames in {path!r}, got more. Choose some with episodes=."
            )

    def put_handles(self, leaves: list[Any]) -> None:
        """Among the leaves of a write, replace this field's frame numbers by handles."""
        for number in self._numbers:
            firsts = (leaves[number][..., None] + 1) * self.parts
            leaves[number] = (firsts + np.arange(self.parts)).astype(LAZY_HANDLE)

    def arrays(self, handles: list[np.ndarray]) -> list[np.ndarray]:
        """For each `[..., parts]` array of handles, return the field. See `deferring` for when it is filled."""
        wanted = [self._request(each[..., 0]) for each in handles]
        if self._is_goal:
            self._owner.fill(wanted)
        else:
            deferring.request(self._owner.fill, wanted)
        pairs = zip(wanted, handles, strict=True)
        return [each.out.reshape(own.shape[:-1] + self.field.shape) for each, own in pairs]

    def frames(self, handles: list[np.ndarray]) -> list[np.ndarray]:
        """For each array of handles, return their frames as uint8 `[n, bytes]`. This is for a save."""
        wanted = [self._request(each) for each in handles]
        self._owner.fill(wanted, keep=False)
        stacks = [out.reshape(len(out), *self._stack).view(np.uint8) for _, _, out in wanted]
        if self.parts > 1:
            pairs = zip(stacks, handles, strict=True)
            stacks = [each[np.arange(len(each)), :, own.ravel() % self.parts] for each, own in pairs]
        return [each.reshape(len(each), self.field.nbytes // self.parts) for each in stacks]

    def _request(self, handles: np.ndarray) -> _Request:
        numbers = handles.astype(np.int64).ravel() // self.parts - 1
        return _Request(self._source, numbers, np.empty((len(numbers), *self.field.shape), self.field.dtype))


def _default_threads() -> int:
    """Use a thread for each core. The workers of a `DataLoader` divide the cores among them."""
    loading: Any = sys.modules.get("torch.utils.data")
    worker = loading and loading.get_worker_info()
    return min(max(cores() // (worker.num_workers if worker else 1), 1), _MOST_DEFAULT_THREADS)


def _entries(source: Frames, numbers: np.ndarray, out: list[np.ndarray]) -> list[Entry]:
    clips = np.searchsorted(source.starts, numbers, "right") - 1
    keys = {clip: source.identity(clip) for clip in set(clips.tolist())}
    in_clips = (numbers - source.starts[clips]).tolist()
    return list(map(Entry, [keys[clip] for clip in clips.tolist()], in_clips, out))


def _from_cache(cache: FrameCache, entries: list[Entry], threads: int) -> np.ndarray:
    """Do a `cache.read`, on several threads if there is enough to copy."""
    size = max(-(-len(entries) // threads), -(-_BYTES_A_THREAD // entries[0].pixels.nbytes))
    parts = [entries[start : start + size] for start in range(0, len(entries), size)]
    if len(parts) == 1:
        return cache.read(entries)
    with ThreadPoolExecutor(len(parts), "replaybank-cache") as pool:
        return np.concatenate(list(pool.map(cache.read, parts)))
