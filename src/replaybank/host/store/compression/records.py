"""Between a checkpoint's records, which hold frames, and those of a store that has logs, which hold handles."""

import threading
from typing import NamedTuple

import numpy as np

from replaybank.checkpoint import blocks
from replaybank.core.ids import first_ids
from replaybank.core.layout import Layout
from replaybank.core.steps import StepLayout
from replaybank.host.store.compression.frame_log import FrameLog
from replaybank.host.store.store import Store


class _Column(NamedTuple):
    """One field's bytes in a record or a whole observation: `plain` with frames, and `stored` with handles."""

    log: FrameLog | None
    plain: slice
    stored: slice
    handle: np.dtype


class RecordConverter:
    """Converts blocks for one store. Several threads may use it, and take turns.

    The outer records have `layout`: the store's own, or its `given_layout`, in which lazy fields keep their handles.
    """

    def __init__(self, store: Store, layout: Layout) -> None:
        episodic = store.row_format.header_bytes > 0
        fields, stored_fields = layout.fields, store.row_format.stored_layout.fields
        self.plain = plain = blocks.RecordFormat(layout, episodic)
        self.stored = stored = blocks.RecordFormat(store.row_format.stored_layout, episodic)
        self._logs = {number: log for number, log in store.logs.items() if fields[number] is log.field}
        self._first_ids, self._lock = first_ids(store.config.envs), threading.Lock()

        def column(number: int, at: int, nbytes: int, stored_at: int, stored_bytes: int) -> _Column:
            places = slice(at, at + nbytes), slice(stored_at, stored_at + stored_bytes)
            return _Column(self._logs.get(number), *places, stored_fields[number].dtype)

        self._records = [column(-1, 0, blocks.HEADER * episodic, 0, blocks.HEADER * episodic)]
        for number, at in plain.payload.items():
            sizes = fields[number].nbytes, stored.payload[number], stored_fields[number].nbytes
            self._records.append(column(number, at, *sizes))
        self._wholes: list[_Column] = []
        leaves = layout.at.obs if isinstance(layout, StepLayout) else ()
        for columns, ours, theirs in (
            (self._records, plain.frames, stored.frames),
            (self._wholes, plain.wholes, stored.wholes),
        ):
            for number, (field, at), (stored_field, stored_at) in zip(leaves, ours, theirs, strict=True):
                columns.append(column(number, at, field.nbytes, stored_at, stored_field.nbytes))

    def expand(self, records: np.ndarray, wholes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Put frames in place of the handles in what `store.blocks.encode` returned."""
        with self._lock:
            records = _expand(self._records, records, self.plain.width)
            return records, _expand(self._wholes, wholes, self.plain.whole_width)

    def compress(self, table: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Log the frames of a checkpoint's blocks. Return the blocks with handles, or None if they are unsound."""
        if (table[:, blocks.OFFSET] + self.plain.nbytes(table)).max() > len(data):
            return None
        if (parts := self.plain.split(table, data)) is None:
            return None
        table, counts = table.copy(), (table[:, blocks.COUNT], blocks.whole_counts(table))
        with self._lock:
            records = self._compress(self._records, table, parts[0], counts[0], self.stored.width)
            wholes = self._compress(self._wholes, table, parts[1], counts[1], self.stored.whole_width)
        data = self.stored.join(table, records, wholes)
        table[:, blocks.OFFSET] = blocks.offsets(self.stored.nbytes(table))
        return table, data

    def _compress(
        self, columns: list[_Column], table: np.ndarray, rows: np.ndarray, counts: np.ndarray, width: int
    ) -> np.ndarray:
        out = np.empty((len(rows), width), np.uint8)
        envs = table[:, blocks.ENV]
        last_steps = self._first_ids[envs] + table[:, blocks.START] + table[:, blocks.COUNT] - 1
        runs, rows = np.stack([envs, last_steps, counts], axis=1).tolist(), np.ascontiguousarray(rows)
        for log, plain, stored, _ in columns:
            if log is None:
                out[:, stored] = rows[:, plain]
            else:
                log.load(runs, rows, plain, out, stored)
        return out

    def finish_loading(self) -> None:
        for log in self._logs.values():
            log.finish_loading()


def _expand(columns: list[_Column], rows: np.ndarray, width: int) -> np.ndarray:
    out = np.empty((len(rows), width), np.uint8)
    for log, plain, stored, handle in columns if len(rows) else ():
        values = rows[:, stored] if log is None else log.frames([rows[:, stored].copy().view(handle)])[0]
        out[:, plain] = values.reshape(len(rows), plain.stop - plain.start)
    return out
