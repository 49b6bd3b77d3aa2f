"""Opening a checkpoint, checking it and handing out its blocks."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from replaybank.checkpoint import blocks, compression, files, manifest
from replaybank.checkpoint.blocks import COUNT, ENV, FILE, OFFSET, START, WHOLE_NEXT_COUNT, WHOLE_OBS_COUNT
from replaybank.checkpoint.files import damaged
from replaybank.checkpoint.manifest import Description, Manifest
from replaybank.checkpoint.shrinking import RebuiltBlocks, keep_newest
from replaybank.checkpoint.workers import ProgressMeter, run_all
from replaybank.core.arguments import Progress, flag, whole_number
from replaybank.core.memory import TooLarge
from replaybank.core.records import Tree
from replaybank.core.seeds import state_for_rank
from replaybank.core.steps import PAUSED

BlockSink: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], bool]
"""Takes the numbers of some blocks in `Reader.table`, a table of them, and the bytes that its offsets refer to.

It returns False if the records' flags do not agree with the table. A file's checksum is known only once all of
it is read, so the function must be safe with any bytes.
"""


def read_index(folder: Path, saved: Manifest) -> np.ndarray:
    """Return the table of blocks, checked to cover the stored steps exactly and to lie within its files."""
    buffer, path = saved.buffer, folder / saved.index.name
    files.check_present(folder, saved.index)
    count, rest = divmod(saved.index.length, blocks.COLUMNS)
    if rest or count > buffer.size or (buffer.size and not count):
        raise damaged(path, f"it does not list the blocks of {buffer.size:,} steps")
    table = files.read_array(folder, saved.index).reshape(count, blocks.COLUMNS)
    if count and not (covers_stored_steps(table, buffer) and _lies_within_files(table, saved)):
        raise damaged(path, "its blocks do not agree with the manifest")
    return table


def covers_stored_steps(table: np.ndarray, buffer: Description) -> bool:
    """Whether a table of one block or more lists each stored step once, in order."""
    counts, envs = table[:, COUNT], table[:, ENV]
    if counts.min() < 1 or counts.max() > buffer.config.slots or counts.sum() != buffer.size:
        return False
    # Each block must lie where it would if the stored steps were numbered through, env after env.
    ends, before = np.cumsum(buffer.sizes), blocks.offsets(counts)
    return bool(
        (envs == np.searchsorted(ends, before, side="right")).all()
        and (before + counts <= ends[envs]).all()
        and (table[:, START] == buffer.written[envs] - ends[envs] + before).all()
    )


def _lies_within_files(table: np.ndarray, saved: Manifest) -> bool:
    records, numbers = saved.buffer.records, table[:, FILE]
    wholes = table[:, [WHOLE_OBS_COUNT, WHOLE_NEXT_COUNT]]
    if (
        table[:, : blocks.HASH].min() < 0
        or (wholes > table[:, [COUNT]] * [records.depth > 0, records.depth > 1]).any()
        or numbers.max() >= len(saved.steps)
        or table[:, OFFSET].max() > 1 << 48
        or int(table[:, COUNT].max()) * (records.width + 2 * records.whole_width) > 1 << 60
    ):
        return False
    # A small compressed file could otherwise claim a block of any size, and a block is unpacked whole.
    if saved.buffer.config.compress and table[:, COUNT].max() > max(
        files.PIECE_BYTES // max(records.width, 1), 1
    ):
        return False
    ordered = table[np.lexsort((table[:, OFFSET], numbers))]
    ends, lengths = (
        ordered[:, OFFSET] + records.nbytes(ordered),
        np.array([f.block_bytes for f in saved.steps]),
    )
    overlaps = (ends[:-1] > ordered[1:, OFFSET]) & (np.diff(ordered[:, FILE]) == 0)
    return not overlaps.any() and bool((ends <= lengths[ordered[:, FILE]]).all())


class Reader:
    """A checkpoint, as the buffer that `load` is to make of it.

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
        self.table = self._index = read_index(folder, self.saved)
        self._rebuilt: list[RebuiltBlocks] = []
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
        self.table, self._rebuilt = keep_newest(self.folder, self.saved, self._index, sizes)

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
        self, sink: BlockSink, progress: Progress | None, threads: int, size: int = files.PIECE_BYTES
    ) -> None:
        """Give every block to `sink`, in any order, about `size` bytes at a time."""
        table = self.table
        if not len(table):
            return
        records, in_file = self.buffer.records, np.ones(len(table), bool)
        nbytes = records.nbytes(table)
        meter = ProgressMeter(progress, int(nbytes.sum()))
        is_oldest = np.diff(table[:, ENV], prepend=-1) != 0
        pauses = (np.diff(table[:, ENV], append=-1) != 0) & self._pauses[table[:, ENV]]

        def give(numbers: np.ndarray, data: np.ndarray, base: int, path: Path) -> None:
            part = table[numbers]
            part[:, OFFSET] -= base
            newest = part[pauses[numbers]]
            data[newest[:, OFFSET] + (newest[:, COUNT] - 1) * records.width + blocks.FLAGS] |= PAUSED
            firsts = part[is_oldest[numbers], OFFSET]
            begins_whole = not records.depth or (data[firsts + blocks.FLAGS] & blocks.WHOLE_OBS).all()
            if not begins_whole or not sink(numbers, part, data):
                raise damaged(path, blocks.INCONSISTENT)
            meter.add(int(nbytes[numbers].sum()))

        def read_file(numbers: np.ndarray) -> None:
            with compression.open_steps(self.folder, self.saved.steps[table[numbers[0], FILE]]) as file:
                for batch in blocks.batches(table[numbers, OFFSET], size):
                    first, last = numbers[batch][[0, -1]]
                    start, stop = table[first, OFFSET], table[last, OFFSET] + nbytes[last]
                    give(numbers[batch], file.read(start, stop), start, file.path)

        for numbers, data in self._rebuilt:
            in_file[numbers] = False
            path = self.folder / self.saved.steps[table[numbers[0], FILE]].name
            for batch in blocks.batches(table[numbers, OFFSET], size):
                give(numbers[batch], data, 0, path)
        order = np.lexsort((table[:, OFFSET], table[:, FILE]))
        order = order[in_file[order]]
        jobs = [order[batch] for batch in blocks.batches(table[order, FILE], 1)]
        # Neighbouring files fill neighbouring memory. Two threads that first touch the same huge page each have
        # the system zero a copy, so the jobs are ordered for threads to work far apart.
        stride = -(-len(jobs) // threads)
        run_all(read_file, (job for first in range(stride) for job in jobs[first::stride]), threads)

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
) -> Iterator[Reader]:
    """Open a checkpoint, with the arguments of `load`. No save changes it until the block ends."""
    folder, cut = files.as_folder(path), flag("cut", cut)
    with files.naming_disk_errors(folder), files.locked(folder, writing=False):
        yield Reader(folder, capacity, example, cut)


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
    with opened(path) as reader:
        reader.pour(lambda _, table, data: reader.buffer.records.split(table, data) is not None, progress, 2)
        if reader.buffer.prioritized:
            reader.priorities()
