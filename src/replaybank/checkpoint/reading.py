"""Opening a checkpoint, checking it and handing out its blocks."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from replaybank.checkpoint import blocks, files, manifest
from replaybank.checkpoint.blocks import COUNT, ENV, FILE, OFFSET, START, WHOLE_NEXT_COUNT, WHOLE_OBS_COUNT
from replaybank.checkpoint.compression import open_compressed
from replaybank.checkpoint.files import damaged
from replaybank.checkpoint.manifest import Description, Manifest
from replaybank.checkpoint.shrinking import keep_newest
from replaybank.checkpoint.workers import ProgressMeter, run_all
from replaybank.core.arguments import Progress, flag, whole_number
from replaybank.core.memory import TooLarge
from replaybank.core.records import Tree
from replaybank.core.seeds import state_for_rank
from replaybank.core.steps import PAUSED


def read_index(folder: Path, saved: Manifest) -> np.ndarray:
    """Return the table of blocks, checked to cover the stored steps exactly and to lie within its files."""
    buffer, path = saved.buffer, folder / saved.index.name
    files.check_present(folder, saved.index)
    count, rest = divmod(saved.index.length, blocks.COLUMNS)
    if rest or count > buffer.size:
        raise damaged(path, f"it does not list the blocks of {buffer.size:,} steps")
    table = files.read_array(folder, saved.index).reshape(count, blocks.COLUMNS)
    if not covers_stored_steps(table, buffer) or (count and not _lies_within_files(table, saved)):
        raise damaged(path, "its blocks do not agree with the manifest")
    return table


def covers_stored_steps(table: np.ndarray, buffer: Description) -> bool:
    """Whether a table lists each stored step once and in order, with no more whole observations than it can have."""
    if not len(table):
        return buffer.size == 0
    counts, envs, wholes = table[:, COUNT], table[:, ENV], table[:, [WHOLE_OBS_COUNT, WHOLE_NEXT_COUNT]]
    if counts.min() < 1 or counts.max() > buffer.config.slots or counts.sum() != buffer.size:
        return False
    if wholes.min() < 0 or (wholes > counts[:, None] * (buffer.records.depth > np.arange(2))).any():
        return False
    # Each block must lie where it would if the stored steps were numbered through, env after env.
    ends, before = np.cumsum(buffer.sizes), blocks.offsets(counts)
    return bool(
        (envs == np.searchsorted(ends, before, side="right")).all()
        and (before + counts <= ends[envs]).all()
        and (table[:, START] == buffer.written[envs] - ends[envs] + before).all()
    )


def _lies_within_files(table: np.ndarray, saved: Manifest) -> bool:
    records, numbers, most_steps = saved.buffer.records, table[:, FILE], int(table[:, COUNT].max())
    if (
        table[:, [FILE, OFFSET]].min() < 0
        or numbers.max() >= len(saved.steps)
        or table[:, OFFSET].max() > 1 << 48
        or most_steps * (records.width + 2 * records.whole_width) > 1 << 60
        # A small compressed file could otherwise claim a block of any size, and a block is unpacked whole.
        or (saved.buffer.config.compress and most_steps > max(files.PIECE_BYTES // max(records.width, 1), 1))
    ):
        return False
    ordered = table[np.lexsort((table[:, OFFSET], numbers))]
    ends = ordered[:, OFFSET] + records.nbytes(ordered)
    lengths = np.array([file.block_bytes for file in saved.steps])
    overlaps = (ends[:-1] > ordered[1:, OFFSET]) & (np.diff(ordered[:, FILE]) == 0)
    return not overlaps.any() and bool((ends <= lengths[ordered[:, FILE]]).all())


class Checkpoint:
    """An open checkpoint, as the buffer that `load` is to make of it.

    Attributes:
        buffer: With the capacity asked for and the steps that fit it. Its layout has the saved dtypes.
        example: For the constructor or `init`. None if there is no layout.
        table: The blocks to load, env after env and oldest first.
    """

    def __init__(self, folder: Path, capacity: int | None, example: Tree, cut: bool) -> None:
        self.folder, self.saved = folder, manifest.read(folder)
        self.buffer = saved = self.saved.buffer
        for file in self.saved.files:
            files.check_present(folder, file)
        self.example = example
        if saved.layout is not None:
            config, self.example = manifest.in_types_of(example, saved.kind, saved.config, saved.layout)
            self.buffer = replace(saved, config=config)
        self.table = read_index(folder, self.saved)
        if capacity is not None and whole_number("capacity", capacity) != saved.config.capacity:
            self._resize(whole_number("capacity", capacity))
        self._pauses = (saved.next_since > 0) & (cut and saved.kind == "SequenceBuffer")
        self.buffer = replace(self.buffer, next_since=np.where(self._pauses, 0, saved.next_since))

    @property
    def version(self) -> int:
        """The version of the format that the checkpoint was saved in."""
        return self.saved.version

    @property
    def generator(self) -> int:
        """The state that the buffer's generator is to have in this process, unless it is given a seed."""
        saved = self.buffer.generator
        if saved is None:  # JAX saves none. One made from the data makes such loads repeatable too.
            saved = xxhash.xxh3_64_intdigest(self.saved.index.name.encode())
        return state_for_rank(saved, self.buffer.rank)

    def _resize(self, capacity: int) -> None:
        old = self.buffer
        config = replace(old.config, capacity=capacity, min_size=min(old.config.min_size, capacity))
        sizes = np.minimum(old.sizes, config.slots)
        self.buffer = replace(old, config=config, sizes=sizes, lapped=np.zeros_like(old.lapped))
        if (sizes < old.sizes).any():
            self.table, self._rebuilt = keep_newest(self.folder, self.saved, self.table, sizes, self._read)

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """Name the checkpoint if the buffer is refused, as when it is too large."""
        try:
            yield
        except TooLarge as error:
            hint = "load(path, capacity=...) keeps the newest steps."
            raise ValueError(f"{self.folder / files.MANIFEST}: {error} {hint}") from None
        except ValueError as error:
            if isinstance(error, OSError):
                raise
            # The cause may be another argument of `load`, so the message does not begin with the checkpoint.
            raise ValueError(f"{error} This stopped the load of {self.folder}.") from error

    def pour(
        self, sink: blocks.BlockSink, progress: Progress | None, threads: int, size: int = files.PIECE_BYTES
    ) -> None:
        """Give every block of `table` to `sink`, in any order, about `size` bytes at a time."""
        if not len(self.table):
            return
        records, envs = self.buffer.records, self.table[:, ENV]
        meter = ProgressMeter(progress, int(records.nbytes(self.table).sum()))
        pauses = (np.diff(envs, append=-1) != 0) & self._pauses[envs]

        def give(numbers: np.ndarray, table: np.ndarray, data: np.ndarray) -> bool:
            newest = table[pauses[numbers]]
            data[newest[:, OFFSET] + (newest[:, COUNT] - 1) * records.width + blocks.FLAGS] |= PAUSED
            if is_sound := sink(numbers, table, data):
                meter.add(int(records.nbytes(table).sum()))
            return is_sound

        self._read(self.table, give, threads, size)

    def _read(
        self, table: np.ndarray, sink: blocks.BlockSink, threads: int = 1, size: int = files.PIECE_BYTES
    ) -> None:
        """Give a table's blocks to `sink`, file by file."""
        saved = self.saved.buffer
        ends = table[:, OFFSET] + saved.records.nbytes(table)
        # An env's oldest step has no earlier frames to make its `obs` of.
        begins_whole = (table[:, START] == (saved.written - saved.sizes)[table[:, ENV]]) & (
            saved.records.depth > 0
        )

        def read_file(numbers: np.ndarray) -> None:
            file, opening = self._open(table[numbers[0], FILE])
            with opening as read:
                for batch in blocks.batches(table[numbers, OFFSET], size):
                    part = table[numbers[batch]]
                    data = read(part[0, OFFSET], ends[numbers[batch][-1]])
                    part[:, OFFSET] -= part[0, OFFSET]
                    flags = data[part[begins_whole[numbers[batch]], OFFSET] + blocks.FLAGS]
                    if not (flags & blocks.WHOLE_OBS).all() or not sink(numbers[batch], part, data):
                        raise damaged(self.folder / file.name, blocks.INCONSISTENT)

        order = np.lexsort((table[:, OFFSET], table[:, FILE]))
        jobs = [order[batch] for batch in blocks.batches(table[order, FILE], 1)]
        # Neighbouring files fill neighbouring memory. Two threads that first touch the same huge page each have
        # the system zero a copy, so the jobs are ordered for threads to work far apart.
        stride = -(-len(jobs) // threads)
        run_all(read_file, (job for first in range(stride) for job in jobs[first::stride]), threads)

    def _open(self, number: int) -> tuple[files.ArrayFile, AbstractContextManager[files.ReadRange]]:
        """Open a steps file. The number after the last stands for the blocks that `keep_newest` has rebuilt."""
        if number == len(self.saved.steps):
            return self.saved.index, nullcontext(lambda start, stop: self._rebuilt[start:stop])
        file = self.saved.steps[number]
        return file, (files.open_array if file.raw_length is None else open_compressed)(self.folder, file)

    def priorities(self) -> np.ndarray:
        """Return the priorities of the steps to load, oldest first, env after env. An excluded step's is negative."""
        pieces, largest = [np.zeros(0, np.float32)], self.buffer.largest_priority
        least = -largest if self.saved.version >= 3 else 0
        for file in self.saved.priorities:
            pieces.append(values := files.read_array(self.folder, file))
            if not ((values >= least) & (values <= largest)).all():
                raise damaged(self.folder / file.name, "it holds priorities that no buffer can have")
        saved, sizes = self.saved.buffer.sizes, self.buffer.sizes
        kept = np.repeat(np.tile([False, True], len(sizes)), np.stack([saved - sizes, sizes], axis=1).ravel())
        return np.concatenate(pieces)[kept]


@contextmanager
def opened(
    path: Any, capacity: int | None = None, example: Tree = None, cut: bool = False
) -> Iterator[Checkpoint]:
    """Open a checkpoint, with the arguments of `load`. No save changes it until the block ends."""
    with files.locked(path, saving=False) as folder:
        yield Checkpoint(folder, capacity, example, flag("cut", cut))


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a folder with a checkpoint's manifest. It may still be damaged."""
    return os.path.lexists(files.as_folder(path) / files.MANIFEST)


def summary(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Describe a checkpoint from its manifest alone, in values that JSON can hold.

    Returns:
        `version`; `kind`, the buffer's class; `options`, its constructor's; `size`, the stored steps, and
        `sizes` by env; `written`, all steps ever added; `fields`, each a `path`, `dtype` and `shape`; the
        buffer's `metadata`; and the count of the `files` that the manifest lists, with their `bytes`.
    """
    saved = manifest.read(files.as_folder(path))
    buffer = saved.buffer
    return {
        "version": saved.version,
        "kind": buffer.kind,
        "options": manifest.encode_options(buffer.config),
        "size": buffer.size,
        "sizes": buffer.sizes.tolist(),
        "written": sum(buffer.written.tolist()),
        "fields": [
            {"path": field.path, "dtype": field.dtype.name, "shape": list(field.shape)}
            for field in (buffer.layout.fields if buffer.layout else ())
        ],
        "metadata": buffer.metadata,
        "files": len(set(saved.files)),
        "bytes": sum(files.HEADER_BYTES + file.nbytes for file in set(saved.files)),
    }


def verify(path: str | os.PathLike[str], *, progress: Progress | None = None) -> None:
    """Check all that `load` would, without making the buffer.

    Args:
        path: The checkpoint's folder.
        progress: Called with the bytes done and the bytes in all.

    Raises:
        CheckpointError: Names the first file found damaged.
    """
    with opened(path) as checkpoint:
        if checkpoint.buffer.size:
            checkpoint.pour(checkpoint.buffer.records.splitting(lambda *_: None), progress, 2)
        if checkpoint.buffer.prioritized:
            checkpoint.priorities()
