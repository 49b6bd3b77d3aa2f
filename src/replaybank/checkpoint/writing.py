"""Saving: finding the blocks that a folder lacks, writing them, and then switching the manifest over."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash

from replaybank.checkpoint import blocks, compression, files, manifest
from replaybank.checkpoint.blocks import COUNT, ENV, FILE, HASH, OFFSET, START
from replaybank.checkpoint.files import ArrayFile, CheckpointError
from replaybank.checkpoint.manifest import Description, Manifest
from replaybank.checkpoint.narrowing import refuse_rounding
from replaybank.checkpoint.reading import read_index
from replaybank.checkpoint.workers import ProgressMeter, run_all
from replaybank.core.arguments import Progress
from replaybank.core.ids import first_ids

MOST_DEAD_SHARE = 0.2
"""How many bytes of steps that have left the buffer its files may hold, as a share of the stored steps' bytes."""

MOST_SMALL_FILES = 32
_PRIORITIES_PER_FILE = 1 << 20
THREADS = 4  # Even on fewer cores, because a thread spends most of its time waiting for the disk.


class BufferToSave(Protocol):
    """What a save reads from a runtime's buffer, which must not change until the save ends."""

    buffer: Description
    batch_bytes: int  # About how much to ask `steps` for at a time.

    def steps(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the records of these blocks and their whole observations. Threads call this at once."""

    def priorities(self, table: np.ndarray) -> np.ndarray:
        """Return the priorities of these blocks' steps."""


Done = Callable[[np.ndarray], None]


def save(
    path: Any,
    source: BufferToSave,
    progress: Progress | None = None,
    done: Done = lambda table: None,
    threads: int = THREADS,
) -> None:
    """Make `path` a checkpoint of `source`. If this raises, it holds what it held before.

    `done` is called with each table of blocks that `source` will not be asked for again, roughly oldest first.
    """
    with files.locked(path, saving=True) as folder:
        old = _previous_manifest(folder)
        # What a killed save left may be what fills the disk, so it is deleted first.
        if old is None:
            _delete_leftovers(folder)
        else:
            refuse_rounding(folder, old.buffer, source.buffer)
            files.delete_unlisted(folder, old.files)
        try:
            new = _DataWriter(folder, source, old).write(progress, done, threads)
            files.commit(folder, manifest.encode(new))
        except BaseException:
            _delete_leftovers(folder)
            raise
        if files.is_synced(folder):
            files.delete_unlisted(folder, new.files)


def _previous_manifest(folder: Path) -> Manifest | None:
    """Return the manifest that the save replaces, or None if there is none to build on."""
    if not os.path.lexists(folder / files.MANIFEST):
        return None
    try:
        return manifest.read(folder)
    except CheckpointError as error:
        if isinstance(error, files.NotOverwritable) or not files.own_files(folder):
            raise files.left_alone(error) from None
        return None


def _delete_leftovers(folder: Path) -> None:
    """Delete the files that the manifest on the disk does not list. That is safe wherever a save was stopped."""
    with suppress(OSError, CheckpointError):
        files.delete_unlisted(
            folder, manifest.read(folder).files if files.MANIFEST in os.listdir(folder) else ()
        )


def _find_blocks(table: np.ndarray, index: np.ndarray, envs: int) -> np.ndarray:
    """Return, for each block of `table`, the row of `index` that holds the same steps, or -1."""
    if not len(index):
        return np.full(len(table), -1)
    ours, theirs = (first_ids(envs)[each[:, ENV]] + each[:, START] for each in (table, index))
    found = np.minimum(np.searchsorted(theirs, ours), len(index) - 1)
    columns = [ENV, START, COUNT]
    return np.where((index[:, columns][found] == table[:, columns]).all(axis=1), found, -1)


class _DataWriter:
    """Writes everything but the manifest. A block's `FILE` is -1 until a file holds it."""

    def __init__(self, folder: Path, source: BufferToSave, old: Manifest | None) -> None:
        self.folder, self.source, self.buffer, self.old = folder, source, source.buffer, old
        self.width = self.buffer.records.width if self.buffer.layout else 0
        self.table = blocks.divide_into_blocks(
            self.buffer.written, self.buffer.sizes, self.buffer.config.slots, self.width
        )
        self.table[:, FILE] = -1
        self.file_bytes = min(max(self.buffer.size * self.width // 32, 1 << 20), 1 << 26)

    def write(self, progress: Progress | None, done: Done, threads: int) -> Manifest:
        table, self.done = self.table, done
        self.meter = ProgressMeter(progress, self.buffer.size * self.width)
        steps = dict(enumerate(self._reuse_old_blocks(min(threads, 2))))
        done(table[table[:, FILE] >= 0])
        self.meter.add(int(table[table[:, FILE] >= 0, COUNT].sum()) * self.width)

        # Blocks of the same age share a file. They leave the buffer together, and the file can then be deleted.
        new = np.flatnonzero(table[:, FILE] < 0)
        new = new[np.argsort(table[new, START] - self.buffer.written[table[new, ENV]], kind="stable")]

        def write_file(job: tuple[int, np.ndarray]) -> None:
            number, chosen = job
            if self.buffer.config.compress:
                steps[number] = compression.write_steps(self.folder, self._pieces(chosen))
            else:
                steps[number] = files.write_array(self.folder, "steps", self._pieces(chosen))
            nbytes = self.buffer.records.nbytes(table[chosen])
            table[chosen, FILE], table[chosen, OFFSET] = number, blocks.offsets(nbytes)

        run_all(write_file, enumerate(self._batches(new, self.file_bytes), len(steps)), threads)
        used = blocks.distinct(table[:, FILE])
        table[:, FILE] = np.searchsorted(used, table[:, FILE])
        return Manifest(
            self.buffer,
            self._write_if_changed("index", table.reshape(-1)),
            tuple(steps[number] for number in used.tolist()),
            tuple(self._priorities()),
        )

    def _batches(self, chosen: np.ndarray, size: int, width: int | None = None) -> list[np.ndarray]:
        nbytes = self.table[chosen, COUNT] * (width or max(self.width, 8))
        return [chosen[batch] for batch in blocks.batches(blocks.offsets(nbytes), size)]

    def _encode(self, chosen: np.ndarray) -> np.ndarray:
        """Return the bytes of some blocks, and note their counts and hashes in the table."""
        records, part = self.buffer.records, self.table[chosen]
        data = records.join(part, *self.source.steps(part))
        part[:, HASH:] = blocks.hashes(data, records.nbytes(part))
        self.table[chosen] = part
        return data

    def _pieces(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        for batch in self._batches(chosen, self.source.batch_bytes):
            data = self._encode(batch)
            self.done(self.table[batch])
            yield data
            self.meter.add(int(self.table[batch, COUNT].sum()) * self.width)

    def _reuse_old_blocks(self, threads: int) -> tuple[ArrayFile, ...]:
        """Point blocks at the old files that hold the same bytes, and return those files."""
        if self.old is None or not len(self.table):
            return ()
        if bool(self.old.buffer.config.compress) != bool(self.buffer.config.compress):
            return ()  # A checkpoint's steps files are all compressed, or none is.
        try:
            index = read_index(self.folder, self.old)
        except CheckpointError:
            return ()
        found = _find_blocks(self.table, index, max(self.buffer.config.envs, self.old.buffer.config.envs))
        chosen = np.flatnonzero(found >= 0)
        run_all(self._encode, self._batches(chosen, self.source.batch_bytes), threads)
        chosen = chosen[(self.table[chosen, HASH:] == index[found[chosen], HASH:]).all(axis=1)]
        theirs = index[found[chosen]]
        live = np.bincount(
            theirs[:, FILE], self.buffer.records.nbytes(self.table[chosen]), len(self.old.steps)
        )
        kept = self._worth_keeping(self.old.steps, live)[theirs[:, FILE]]
        self.table[chosen[kept], FILE : OFFSET + 1] = theirs[kept, FILE : OFFSET + 1]
        return self.old.steps

    def _worth_keeping(self, old: tuple[ArrayFile, ...], live: np.ndarray) -> np.ndarray:
        """Say which old files stay, given the bytes of each that are still needed."""
        kept = np.array(
            [needed > 0 and self._is_intact(file) for file, needed in zip(old, live, strict=True)], bool
        )
        lengths = np.array([file.block_bytes for file in old])
        dead = (lengths - live) * kept
        fullest = np.argsort(dead / np.maximum(lengths, 1), kind="stable")
        kept[fullest[np.cumsum(dead[fullest]) > MOST_DEAD_SHARE * live.sum()]] = False
        # Every save adds a file, however little it wrote. When small ones pile up, half are written again as one.
        small = np.flatnonzero(kept & (lengths < self.file_bytes // 4))
        if len(small) > MOST_SMALL_FILES:
            kept[small[np.argsort(lengths[small])[: len(small) // 2]]] = False
        return kept

    def _is_intact(self, file: ArrayFile) -> bool:
        """Whether an old file can be relied on. It is read only if it was touched after its manifest."""
        try:
            changed = files.check_present(self.folder, file).st_ctime_ns
            if changed >= os.stat(self.folder / files.MANIFEST).st_mtime_ns:
                with files.open_array(self.folder, file):
                    pass
        except CheckpointError:
            return False
        return True

    def _priorities(self) -> Iterable[ArrayFile]:
        if self.buffer.prioritized:
            for batch in self._batches(np.arange(len(self.table)), _PRIORITIES_PER_FILE, 1):
                parts = self._batches(batch, _PRIORITIES_PER_FILE // 16, 1)
                values = np.concatenate([self.source.priorities(self.table[part]) for part in parts])
                yield self._write_if_changed("priorities", values)

    def _write_if_changed(self, kind: str, array: np.ndarray) -> ArrayFile:
        file = files.file_named_for(kind, xxhash.xxh3_128_hexdigest(array.data), len(array))
        if self.old is not None and file in self.old.files and self._is_intact(file):
            return file
        return files.write_array(self.folder, kind, [array])
