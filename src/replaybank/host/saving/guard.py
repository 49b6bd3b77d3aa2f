"""What a background save and the writers agree on. For a shared buffer it lies in shared memory."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank.checkpoint import blocks
from replaybank.core.ids import env_shift
from replaybank.core.memory import machine_memory
from replaybank.core.steps import ENDS
from replaybank.host.checkpoints import EngineToSave
from replaybank.host.engine import Engine
from replaybank.host.store.store import Store, memory_fence

NOTHING_NEEDED = np.iinfo(np.int64).max

_POLL_SECONDS = 0.0005
_LEAST_BUDGET = 1 << 20
_COUNTS = np.dtype([("budget", "i8"), ("copied", "i8"), ("kept", "i8")])


class SaveGuard:
    """Holds writers back from the steps that a save has yet to read, and keeps the values that updates replace.

    Attributes:
        limits: For each env, the first id that the save still reads from the store. Earlier steps may be pushed out.
        wanted: For each env, the limit that a waiting writer needs.
        heads: For each env, the first id that is too new for the save.
        counts: The `budget` of bytes to set aside, the bytes that the save has `copied`, and the steps `kept` here.
    """

    def __init__(self, store: Store, turn: Any) -> None:
        config, storage = store.config, store.storage
        self._turn, self._slots, self._shift = turn, config.slots, env_shift(config.envs)
        self._cursors, self._saving, self.limits = store.cursors, store.saving, store.save_limits
        self.wanted, self.heads = storage.bookkeeping(16 * config.envs).view(np.int64).reshape(2, -1)
        self.counts = storage.bookkeeping(_COUNTS.itemsize).view(_COUNTS)[0]
        # An update can change a record from its flags to its first frame.
        records = blocks.RecordFormat(store.layout, store.row_format.header_bytes > 0)
        first = blocks.FLAGS * records.episodic
        stop = records.frames[0][1] if records.frames else records.width
        self._columns = slice(first, stop)
        self._entry = np.dtype([("id", "i8"), ("old", "u1", (stop - first,))])
        steps = config.envs * config.slots
        self._room = min(steps, _budget(steps * records.width) // self._entry.itemsize + 1)
        self._entries = storage.sparse(self._room * self._entry.itemsize)
        self._index = storage.sparse(4 * steps)  # For each slot, the uint32 number of its entry.

    def begin(self, nbytes: int) -> None:
        """Guard all that is stored, in a buffer of `nbytes`. The caller has the turn to save, and the lock."""
        self.heads[:] = self._cursors["head"]
        self.limits[:] = np.where(self._cursors["size"], self.heads - self._cursors["size"], NOTHING_NEEDED)
        self.wanted[:] = 0
        self.counts["budget"], self.counts["copied"], self.counts["kept"] = _budget(nbytes), 0, 0
        self._saving[0] = True

    def end(self) -> None:
        """Let the writers go. The caller has the turn to save."""
        self._saving[0] = False
        self._entries.discard()
        self._index.discard()

    @property
    def spare_bytes(self) -> int:
        counts = self.counts
        return int(counts["budget"] - counts["copied"] - counts["kept"] * self._entry.itemsize)

    def _wait_until(self, is_over: Callable[[], Any]) -> None:
        while self._saving[0] and not is_over():
            if self._turn.acquire(blocking=False):  # The process that was saving has been killed.
                try:
                    self.end()
                finally:
                    self._turn.release()
            time.sleep(_POLL_SECONDS)

    def wait_to_write(self, envs: slice | np.ndarray, length: int) -> None:
        """Wait until the save needs none of the steps that `length` new ones would push out of these envs."""

        def has_room() -> bool:
            needed = self._cursors["head"][envs] + length - self._slots
            self.wanted[envs] = np.maximum(self.wanted[envs], needed)
            return bool((needed <= self.limits[envs]).all())

        self._wait_until(has_room)

    def wait_to_clear(self) -> None:
        self._wait_until(lambda: (self.limits == NOTHING_NEEDED).all())

    def keep(self, engine: Engine, ids: np.ndarray) -> None:
        """Before an update of checked ids: keep what the save must still see of them. The caller holds the lock."""

        def still_needed() -> np.ndarray:
            envs = new >> self._shift
            return new[(self.limits[envs] <= new) & (new < self.heads[envs])]

        def fits() -> bool:
            return len(still_needed()) <= max(0, min(self._room - count, self.spare_bytes // size))

        count, size = int(self.counts["kept"]), self._entry.itemsize
        new = blocks.distinct(ids[ids >= 0])
        new = new[self._find(new, count) < 0]
        self._wait_until(fits)
        new = still_needed()
        if not self._saving[0] or not len(new):
            return
        if not count:
            self._index.reserve(0, len(self._index.array))
        self._entries.reserve(count * size, (count + len(new)) * size)
        table = blocks.new_table(*divmod(new, 1 << self._shift), 1)
        entries = self._entries.array.view(self._entry)[count : count + len(new)]
        records, _ = EngineToSave(engine, decodes=False).steps(table)
        entries["id"], entries["old"] = new, records[:, self._columns]
        self._index.array.view(np.uint32)[self._slots_of(new)] = np.arange(count, count + len(new))
        memory_fence()
        self.counts["kept"] = count + len(new)
        memory_fence()

    def undo_updates(self, table: np.ndarray, records: np.ndarray) -> None:
        """Put the kept values into records that were just read, which an update may have changed even meanwhile."""
        memory_fence()
        if count := int(self.counts["kept"]):
            memory_fence()
            envs, steps = blocks.steps_of(table)
            found = self._find((envs << self._shift) + steps, count)
            kept = np.flatnonzero(found >= 0)
            old = self._entries.array.view(self._entry)["old"][found[kept]]
            if self._columns.start:  # The other flags say which observations this save stores whole.
                old[:, 0] = old[:, 0] & ENDS | records[kept, blocks.FLAGS] & (0xFF ^ ENDS)
            records[kept, self._columns] = old

    def _slots_of(self, ids: np.ndarray) -> np.ndarray:
        return (ids >> self._shift) * self._slots + ids % self._slots

    def _find(self, ids: np.ndarray, count: int) -> np.ndarray:
        """Return each id's place among the first `count` entries, or -1. The index may hold an earlier save's."""
        if not count:
            return np.full(len(ids), -1)
        places = self._index.array.view(np.uint32)[self._slots_of(ids)].astype(np.int64).clip(max=count - 1)
        return np.where(self._entries.array.view(self._entry)["id"][places] == ids, places, -1)


def _budget(nbytes: int) -> int:
    return max(min(nbytes, machine_memory() or nbytes) // 10, _LEAST_BUDGET)
