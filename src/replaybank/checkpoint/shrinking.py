"""Loading into a smaller capacity: making each env's blocks begin at the oldest step that still fits.

An env's new oldest step usually lies inside a block, and its `obs` is stored only as frames of the steps before
it. So that block is rebuilt in memory. All envs are handled together, as there may be tens of thousands.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaybank.checkpoint import blocks, compression, files
from replaybank.checkpoint.blocks import COUNT, ENV, FILE, FLAGS, HASH, OFFSET, START, WHOLE_OBS, Records
from replaybank.checkpoint.files import damaged
from replaybank.checkpoint.manifest import Manifest


class RebuiltBlocks(NamedTuple):
    """Blocks that lie in `data` rather than in a file, by their row `numbers` in a table."""

    numbers: np.ndarray
    data: np.ndarray


def keep_newest(
    folder: Path, saved: Manifest, index: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, list[RebuiltBlocks]]:
    """Return the table of each env's newest `sizes` steps, and those of its blocks that had to be rebuilt."""
    envs, starts = index[:, ENV], index[:, START]
    stops, oldest = starts + index[:, COUNT], (saved.buffer.written - sizes)[envs]
    is_kept, shrinks = stops > oldest, (sizes < saved.buffer.sizes)[envs]
    table = index[is_kept]
    if not shrinks.any():
        return table, []

    # The block that holds the new oldest step, and any earlier ones that hold frames of its `obs`.
    records = saved.buffer.records
    needed = index[shrinks & (starts <= oldest) & (stops > oldest - records.depth)]
    numbers = np.flatnonzero((shrinks & (starts <= oldest))[is_kept])
    table[numbers, COUNT] = (stops - oldest)[is_kept][numbers]
    table[numbers, START] = oldest[is_kept][numbers]

    # The rows of `needed` from `bounds[i]` to `bounds[i + 1]` make the block `numbers[i]`.
    bounds = np.append(np.searchsorted(needed[:, ENV], table[numbers, ENV]), len(needed))
    rebuilt = []
    for batch in blocks.batches(blocks.offsets(records.nbytes(needed))[bounds[:-1]], 2 * files.PIECE_BYTES):
        old, new = needed[bounds[batch.start] : bounds[batch.stop]], table[numbers[batch]]
        ends = np.cumsum(old[:, COUNT])[bounds[1:][batch] - bounds[batch.start] - 1]
        steps = _drop_oldest(records, *_read(folder, saved, old), ends, new[:, COUNT])
        data = records.join(new, *steps)
        new[:, OFFSET] = blocks.offsets(records.nbytes(new))
        table[numbers[batch]] = new
        rebuilt.append(RebuiltBlocks(numbers[batch], data))
    return table, rebuilt


def _read(folder: Path, saved: Manifest, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the records and the whole observations of some blocks, each checked by its own hash."""
    records, table = saved.buffer.records, table.copy()
    order, nbytes = np.lexsort((table[:, OFFSET], table[:, FILE])), records.nbytes(table)
    groups = [order[batch] for batch in blocks.batches(table[order, FILE], 1)]
    by_file = [(saved.steps[table[rows[0], FILE]], rows) for rows in groups]
    data, in_file = compression.room_for_blocks(folder, int(nbytes.sum())), table[:, OFFSET].copy()
    table[order, OFFSET] = blocks.offsets(nbytes[order])
    for file, rows in by_file:
        piece = data[table[rows[0], OFFSET] :][: nbytes[rows].sum()]
        compression.read_ranges(folder, file, in_file[rows], nbytes[rows], piece)
        if (blocks.hashes(piece, nbytes[rows]) != table[rows, HASH:]).any():
            raise damaged(folder / file.name, "the checksum of a block does not match")
    if (steps := records.split(table, data)) is None:
        file = next(file for file, rows in by_file if records.split(table[rows], data) is None)
        raise damaged(folder / file.name, blocks.INCONSISTENT)
    return steps


def _drop_oldest(
    records: Records, rows: np.ndarray, wholes: np.ndarray, ends: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Keep the last `counts` steps of each env, whose `rows` stop at `ends`. Make the first one's `obs` whole."""
    firsts = ends - counts
    is_kept = np.arange(len(rows)) >= np.repeat(firsts, np.diff(ends, prepend=0))
    kept = rows.compress(is_kept, axis=0)
    if not records.depth:
        return kept, wholes
    owners, is_next = blocks.whole_places(rows)
    lacking = firsts[rows[firsts, FLAGS] & WHOLE_OBS == 0]
    kept[blocks.offsets(counts), FLAGS] |= WHOLE_OBS
    places = np.searchsorted(owners[is_kept[owners]], lacking)
    added = _observations(records, rows, wholes, owners, is_next, lacking)
    return kept, np.insert(wholes.compress(is_kept[owners], axis=0), places, added, axis=0)


def _observations(
    records: Records,
    rows: np.ndarray,
    wholes: np.ndarray,
    owners: np.ndarray,
    is_next: np.ndarray,
    steps: np.ndarray,
) -> np.ndarray:
    """Put together the `obs` of some steps: the last whole observation before each, moved on by later frames.

    Each step must come after a whole observation of its env, or after `records.depth` of its env's rows.
    `owners` and `is_next` are the `whole_places` of `rows`.
    """
    latest = np.searchsorted(owners, steps) - 1
    # How many frames came after that observation. With none before a step, all its frames are in the rows.
    moved = steps - np.append(owners + is_next, -records.depth)[latest]
    out = np.empty((len(steps), records.whole_width), np.uint8)
    for (frame, in_row), (stack, in_whole) in zip(records.frames, records.wholes, strict=True):
        depth, size = stack.shape[0], frame.nbytes
        earlier = wholes[:, in_whole : in_whole + stack.nbytes].reshape(len(wholes), depth, size)
        for part in range(depth):
            target = out[:, in_whole + part * size : in_whole + (part + 1) * size]
            target[:] = rows[np.maximum(steps - depth + part, 0), in_row : in_row + size]
            old = np.flatnonzero(part + moved < depth)
            target[old] = earlier[latest[old], part + moved[old]]
    return out
