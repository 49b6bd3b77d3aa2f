"""Reading a store as the blocks of a checkpoint."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank.checkpoint import blocks
from replaybank.checkpoint.files import PIECE_BYTES
from replaybank.checkpoint.manifest import Description
from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.ids import first_ids, from_words
from replaybank.core.records import Array
from replaybank.device import calls
from replaybank.device.checkpoint.pieces import batch_bytes, envs_and_ages, pieces, place_of
from replaybank.device.samplers.by_priority import priorities_of
from replaybank.device.store import frames, reading, ring
from replaybank.device.store.format import FLAGS, NEXT_FRAME, OBS_FRAME, SINCE, Format, Store

Read = Callable[..., Any]


def _frames_first(format: Format, obs: list[Array]) -> list[Array]:
    """Turn the leaves of observations into `[n, parts, outer, inner]`."""
    leaves = zip(obs, format.stacks, strict=True)
    return [leaf.reshape(len(leaf), *stack).swapaxes(1, 2) for leaf, stack in leaves]


def _read_counters(store: Store) -> dict[str, Array]:
    names = (
        "size",
        "next_since",
        "lapped",
        "evicted",
        "noticed_cuts",
        "largest_priority",
        "ignored_priorities",
    )
    counters = {name: getattr(store, name) for name in names if getattr(store, name) is not None}
    return {**counters, "next_ids": calls.next_ids(store)}


def _read_records(store: Store, env: Array, age: Array) -> list[Array]:
    """Read a record's arrays, in its order."""
    xp, format, place = store.xp, store.format, place_of(store, env, age)
    row = reading.read_columns(store, place, range(max(format.columns.values()) + 1))
    payload = [row[column] for column in format.columns.values()]
    if not format.episodic:
        return payload
    flags, newest = row[FLAGS], []
    if format.depth:
        column = reading.next_obs_column(format)
        before = ring.Place(place.env, place.age + 1, place.age + 1 < ring.of_env(xp, store.size, place.env))
        before_next = reading.next_obs_pointer(store, reading.read_columns(store, before, [column])[0])
        flags = flags + xp.where(before.ok & (row[OBS_FRAME] == before_next), 0, blocks.WHOLE_OBS)
        if format.depth > 1:
            shifts = row[NEXT_FRAME] == xp.advance(row[OBS_FRAME], 1, format.frame_slots)
            flags = flags + xp.where(shifts, 0, blocks.WHOLE_NEXT)
        next_obs = frames.read(store, place, reading.next_obs_pointer(store, row[column]))
        newest = [leaf[:, -1:] for leaf in _frames_first(format, next_obs)]
    return [xp.astype(row[SINCE], xp.int32), xp.astype(flags, xp.uint8), *payload, *newest]


def _read_wholes(store: Store, env: Array, age: Array, is_next: Array) -> list[Array]:
    place = place_of(store, env, age)
    pointers = reading.read_columns(store, place, [OBS_FRAME, reading.next_obs_column(store.format)])
    return _frames_first(store.format, frames.read(store, place, store.xp.where(is_next, *pointers[::-1])))


def _read_priorities(store: Store, env: Array, age: Array) -> list[Array]:
    return [priorities_of(store).priorities(store, place_of(store, env, age))]


class StoreToSave:
    """A `checkpoint.writing.BufferToSave`, for a store.

    Args:
        kind: The name of the buffer's class.
        format: The store's.
        read: Reads the store, as the package's docstring says.
        generator: The state of the buffer's generator, if it has one.
        **carried: The buffer's `metadata` and `doubt`.
    """

    def __init__(
        self, kind: str, format: Format, read: Read, generator: int | None = None, **carried: Any
    ) -> None:
        self._format, self._read = format, read
        counters, none = read(_read_counters), np.zeros(format.envs, np.int64)
        self.buffer = Description(
            kind,
            format.config,
            format.layout,
            written=from_words(counters["next_ids"]) - first_ids(format.envs),
            sizes=counters["size"].astype(np.int64),
            next_since=counters.get("next_since", none).astype(np.int64),
            lapped=counters.get("lapped", none),
            largest_priority=float(counters.get("largest_priority", 1)),
            ignored_priorities=min(int(counters.get("ignored_priorities", 0)), INDEX_LIMIT),
            generator=generator,
            noticed_cuts=int(counters.get("noticed_cuts", none).sum(dtype=np.int64)),
            evicted_early=int(counters.get("evicted", none).sum(dtype=np.int64)),
            **carried,
        )
        self.batch_bytes = batch_bytes(self.buffer)

    def _gather(self, function: Read, width: int, nbytes: int, *places: np.ndarray) -> np.ndarray:
        """Return uint8 `[places, width]`: the bytes of the arrays that `function` gives, side by side."""
        out, start = np.empty((len(places[0]), width), np.uint8), 0
        for count, piece in pieces(self._format, nbytes, width, *places):
            at = 0
            for array in self._read(function, *piece):
                data = np.ascontiguousarray(array[:count]).reshape(count, -1).view(np.uint8)
                blocks.copy_rows(out[start : start + count, at : at + data.shape[1]], data)
                at += data.shape[1]
            start += count
        return out

    def steps(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        records, (envs, ages) = self.buffer.records, envs_and_ages(self.buffer, table)
        # A batch ends with a whole block, so most are a little over their size: two pieces.
        out = self._gather(_read_records, records.width, self.batch_bytes * 9 // 16, envs, ages)
        if not records.depth:
            return out, out[:0, :0]
        steps, is_next = blocks.whole_places(out)
        places = envs[steps], ages[steps], is_next
        return out, self._gather(_read_wholes, records.whole_width, PIECE_BYTES // 16, *places)

    def priorities(self, table: np.ndarray) -> np.ndarray:
        out = self._gather(_read_priorities, 4, PIECE_BYTES // 4, *envs_and_ages(self.buffer, table))
        return out.view(np.float32).reshape(-1)
