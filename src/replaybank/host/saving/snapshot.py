"""A buffer as it was at one moment, read while writers push its steps out."""

import threading
from typing import NamedTuple

import numpy as np

from replaybank.checkpoint import blocks
from replaybank.checkpoint.blocks import COUNT, ENV, START
from replaybank.core.steps import ENDS
from replaybank.host.checkpoints import EngineToSave
from replaybank.host.engine import Engine
from replaybank.host.saving.guard import NOTHING_NEEDED, SaveGuard
from replaybank.host.store.store import memory_fence

# About how much is copied aside at a time. A writer may have to wait for one such copy.
_COPY_BYTES = 1 << 21


class _Copy(NamedTuple):
    """Steps that were copied aside, in the order of their ids. `ends` has the id after each env's last, or 0."""

    ids: np.ndarray
    records: np.ndarray
    whole_ids: np.ndarray
    wholes: np.ndarray
    ends: np.ndarray

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)


class Snapshot(EngineToSave):
    """A `checkpoint.writing.BufferToSave` that needs the engine's lock only to be made."""

    batch_bytes = _COPY_BYTES

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        saved, store = self.buffer, engine.opened()
        store.save_guard = store.save_guard or SaveGuard(store, engine.save_turn)
        self._guard, self._cursors, self._slots = store.save_guard, store.cursors, saved.config.slots
        self._priorities = engine.sampler.priority_table() if saved.prioritized else None
        self._heads = self._first_ids + saved.written
        # For each env, the first id that is read from the store. Earlier steps are in `_copies`, or already written.
        self._in_store_from = self._heads - saved.sizes
        self._copies: list[_Copy] = []
        row_bytes = max(1, saved.records.width * saved.config.envs)
        self._lead = max(1, min(_COPY_BYTES // row_bytes, self._slots // 64))  # An env's steps in one copy.
        self._written: list[np.ndarray] = []
        self._lock = threading.Lock()  # Keeps a step from being given up while another thread reads it.
        self._guard.begin(engine.nbytes)

    def priorities(self, table: np.ndarray) -> np.ndarray:
        assert self._priorities is not None
        envs, steps = blocks.steps_of(table)
        return self._priorities[envs, (self._first_ids[envs] + steps) % self._slots]

    def steps(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            gone = np.clip(self._in_store_from[table[:, ENV]] - self._starts(table), 0, table[:, COUNT])
            rest = blocks.new_table(table[:, ENV], table[:, START] + gone, table[:, COUNT] - gone)
            stored = self._from_store(rest[rest[:, COUNT] > 0])
            if not gone.any():
                return stored
            copies, in_store_from = self._copies, self._in_store_from
        envs, steps = blocks.steps_of(table)
        ids = self._first_ids[envs] + steps
        return self._joined(ids, ids >= in_store_from[envs], stored, copies)

    def _from_store(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        records, wholes = super().steps(table)
        self._guard.undo_updates(table, records)
        # An episode that was running at the moment of the save may have been cut since.
        envs = table[:, ENV]
        is_newest = table[:, START] + table[:, COUNT] == self.buffer.written[envs]
        running = is_newest & (self.buffer.next_since[envs] > 0)
        if running.any():  # Items have no flags to clear.
            records[np.cumsum(table[:, COUNT])[running] - 1, blocks.FLAGS] &= 0xFF ^ ENDS
        return records, wholes

    def _starts(self, table: np.ndarray) -> np.ndarray:
        """Return the id of each block's first step."""
        return self._first_ids[table[:, ENV]] + table[:, START]

    def _whole_places(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.buffer.records.depth:
            return blocks.whole_places(records)
        return np.zeros(0, np.int64), np.zeros(0, bool)

    def _joined(
        self,
        ids: np.ndarray,
        in_store: np.ndarray,
        stored: tuple[np.ndarray, np.ndarray],
        copies: list[_Copy],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Put together the steps with these ids, from what the store still had and from the copies."""
        records = np.empty((len(ids), self.buffer.records.width), np.uint8)
        records[in_store] = stored[0]
        for copy in copies:
            places = np.searchsorted(copy.ids, ids)
            found = copy.ids[np.minimum(places, len(copy.ids) - 1)] == ids
            records[found] = copy.records[places[found]]
        owners, is_next = self._whole_places(records)
        wholes, whole_ids = np.empty((len(owners), self.buffer.records.whole_width), np.uint8), ids[owners]
        wholes[in_store[owners]] = stored[1]
        for copy in copies:
            # If a step stores two whole observations, `obs` comes before `next_obs`.
            first = np.searchsorted(copy.whole_ids, whole_ids, "left")
            stop = np.searchsorted(copy.whole_ids, whole_ids, "right")
            wholes[first < stop] = copy.wholes[np.where(is_next, stop - 1, first)[first < stop]]
        return records, wholes

    def note_written(self, table: np.ndarray) -> None:
        """Take note that the save will not ask for these blocks again."""
        self._written.append(table)

    def keep_ahead(self, over: threading.Event) -> None:
        """Until the save is `over`, free the steps that it has written, and copy aside those about to be pushed out."""
        saved, guard = self.buffer, self._guard
        table = blocks.divide_into_blocks(saved.written, saved.sizes, self._slots, saved.records.width)
        starts = self._starts(table)
        is_needed, needed_from = np.ones(len(table), bool), self._in_store_from
        while not over.is_set():
            if self._written:
                while self._written:
                    is_needed[np.searchsorted(starts, self._starts(self._written.pop()))] = False
                needed = np.append(starts[is_needed], NOTHING_NEEDED)
                needed_from = np.minimum(needed[np.searchsorted(needed, self._first_ids)], self._heads)
            reached = np.maximum(self._cursors["head"] - self._slots, guard.wanted)
            with self._lock:
                self._copies = [copy for copy in self._copies if (copy.ends > needed_from).any()]
                self._in_store_from = np.maximum(self._in_store_from, needed_from)
                guard.counts["copied"] = sum(copy.nbytes for copy in self._copies)
                copied = self._copy_aside(reached)
                memory_fence()
                guard.limits[:] = np.where(
                    self._in_store_from < self._heads, self._in_store_from, NOTHING_NEEDED
                )
            over.wait(0 if copied else 0.001)

    def _copy_aside(self, reached: np.ndarray) -> bool:
        """Copy the next steps of each env whose writers have `reached` close to them, if the budget allows."""
        first = self._in_store_from
        counts = np.minimum(self._heads - first, self._lead) * (first - reached <= self._lead // 2)
        counts[np.cumsum(counts) * (self.buffer.records.width + 8) > self._guard.spare_bytes] = 0
        envs = np.flatnonzero(counts)
        if not len(envs):
            return False
        table = blocks.new_table(envs, (first - self._first_ids)[envs], counts[envs])
        records, wholes = self._from_store(table)
        ids, ends = blocks.ranges(first, counts), (first + counts) * (counts > 0)
        copy = _Copy(ids, records, ids[self._whole_places(records)[0]], wholes, ends)
        self._copies, self._in_store_from = [*self._copies, copy], first + counts
        return True
