"""An engine as the blocks of a checkpoint, and back. Pickles hold the same blocks."""

import errno
import os
import shutil
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from replaybank.checkpoint import blocks, files, reading, writing
from replaybank.checkpoint.files import PIECE_BYTES
from replaybank.checkpoint.manifest import Description
from replaybank.checkpoint.workers import cores
from replaybank.core.arguments import Progress, check_progress
from replaybank.core.exclusion import priority_of
from replaybank.core.ids import first_ids
from replaybank.core.memory import require_memory
from replaybank.core.metadata import checked_metadata
from replaybank.host.engine import Engine
from replaybank.host.store.blocks import Decoder, Moment, encode
from replaybank.host.store.compression.records import RecordConverter
from replaybank.host.store.folder import NoRoom

_reporting: set[tuple[int, int, object]] = set()
"""The process, thread and buffer of each call of a `progress` function that is under way."""


class EngineToSave:
    """A `checkpoint.writing.BufferToSave`, for an engine whose lock is held.

    Unless it `decodes`, its records keep the handles of lazy frames.
    """

    batch_bytes = PIECE_BYTES

    def __init__(self, engine: Engine, decodes: bool = True) -> None:
        self._engine, self._first_ids = engine, first_ids(engine.config.envs)
        store, metadata = engine.store, checked_metadata(engine.metadata.current())
        self.buffer = Description.empty(
            engine.kind,
            engine.config,
            generator=engine.generator.state,
            metadata=metadata,
            doubt=engine.doubt,
        )
        if store is not None:
            layout = store.layout if decodes else store.row_format.given_layout
            self._converter = RecordConverter(store, layout) if store.logs else None
            self._moment = Moment(store)
            # A read unpacks whole groups of frames, so a batch holds about a group of each compressed field.
            self.batch_bytes = max(self.batch_bytes, len(store.logs) << 15)
            self.buffer = replace(
                self.buffer,
                layout=layout,
                written=engine.heads - self._first_ids,
                sizes=store.cursors["size"].astype(np.int64),
                next_since=store.cursors["next_since"].astype(np.int64),
                largest_priority=engine.sampler.largest_priority,
                noticed_cuts=store.noticed_cuts,
            )

    def steps(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        try:
            parts = encode(self._moment, np.ascontiguousarray(table))
            return self._converter.expand(*parts) if self._converter else parts
        finally:
            # The lock checks this too, but only after the checkpoint is replaced, and in the background never.
            self._engine.check_not_torn()

    def priorities(self, table: np.ndarray) -> np.ndarray:
        envs, steps = blocks.steps_of(table)
        return self._engine.sampler.priorities(self._first_ids[envs] + steps)


def check_room(engine: Engine, path: Any) -> None:
    """Refuse a save of lazy frames that cannot fit, and do not first fill the disk for hours."""
    if not engine.is_lazy:
        return
    folder = files.as_folder(path).absolute()
    needed = engine.size * blocks.RecordFormat(engine.opened().layout, True).width
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    # An earlier save's files serve again, where their steps have not changed.
    held = sum((folder / name).stat().st_size for name in files.own_files(folder)) if folder.is_dir() else 0
    if needed > free + held:
        raise NoRoom(
            errno.ENOSPC,
            f"path: expected room for {needed:,} bytes in {folder}, got {free:,} free. A save holds the decoded frames "
            "of a lazy buffer. Save to a larger disk, or pickle the buffer, which keeps all else and names the "
            "dataset's files.",
        )


def checked_progress(engine: Engine, progress: Progress | None) -> Progress | None:
    """Refuse a save that a `progress` function makes of its own buffer. Return the function for this save to call."""

    def caller() -> tuple[int, int, object]:
        # The turn stands for the buffer, since `attach` gives a shared buffer more engines with the same turn.
        return os.getpid(), threading.get_ident(), engine.save_turn

    def report(done: int, total: int) -> None:
        own = caller()  # Not in the `finally`: Ctrl-C during this call would skip the `discard`.
        try:
            _reporting.add(own)
            progress(done, total)  # type: ignore[misc]
        finally:
            _reporting.discard(own)

    check_progress(progress)
    if caller() in _reporting:
        raise RuntimeError(
            "save: called from the progress function of a save of the same buffer, so each save would wait for the "
            "other. Save again after the first save has ended."
        )
    return None if progress is None else report


def save(engine: Engine, path: Any, progress: Progress | None) -> None:
    with engine.save_turn:  # A background save that began earlier must not end later.
        pass
    with engine.lock.to_read():
        writing.save(path, EngineToSave(engine), progress)


class BlockLoader:
    """Fills a new engine with the blocks of `table`: give each to `take`, in any order, and then call `finish`."""

    def __init__(self, engine: Engine, saved: Description, table: np.ndarray) -> None:
        self._engine, self._saved = engine, saved
        store, counts = engine.opened(), blocks.whole_counts(table)
        self._first_entries, total = blocks.offsets(counts), int(counts.sum())
        if not engine.storage.on_disk:
            require_memory(store.nbytes + total * store.row_format.whole_bytes)
        self._decoder = Decoder(store, saved, total)
        self._converter = RecordConverter(store, store.row_format.given_layout) if store.logs else None

    def take(self, numbers: np.ndarray, table: np.ndarray, data: np.ndarray) -> bool:
        """A `checkpoint.blocks.BlockSink`."""
        if self._converter:
            if (converted := self._converter.compress(table, data)) is None:
                return False
            table, data = converted
        return self._decoder.decode(np.ascontiguousarray(table), self._first_entries[numbers], data)

    def finish(self, priorities: Callable[[], np.ndarray]) -> None:
        self._decoder.finish()
        if self._converter:
            self._converter.finish_loading()
        if self._saved.prioritized:
            sampler, ids, stored = self._engine.sampler, self._engine.all_ids(), priorities()
            sampler.assign(ids, priority_of(np, stored))
            sampler.set_excluded(ids[stored < 0], True)
            sampler.raise_largest_priority(self._saved.largest_priority)


def fill(engine: Engine, checkpoint: reading.Checkpoint, progress: Progress | None) -> None:
    """Give a new engine the steps of a checkpoint."""
    with checkpoint.allocating():
        loader = BlockLoader(engine, checkpoint.buffer, checkpoint.table)
    checkpoint.pour(loader.take, progress, min(4, cores()))
    loader.finish(checkpoint.priorities)
