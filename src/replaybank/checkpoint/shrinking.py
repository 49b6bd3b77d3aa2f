"""Loading into a smaller capacity: making each env's blocks begin at the oldest step that still fits.

An env's new oldest step usually lies inside a block, and its `obs` is stored only as frames of the steps before
it. So that block is rebuilt in memory. All envs are handled together, as there may be tens of thousands.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from replaybank.checkpoint import blocks
from replaybank.checkpoint.blocks import COUNT, ENV, FILE, FLAGS, OFFSET, START, WHOLE_OBS, RecordFormat
from replaybank.checkpoint.compression import room_for_blocks
from replaybank.checkpoint.manifest import Manifest

ReadBlocks = Callable[[np.ndarray, blocks.BlockSink], None]


def keep_newest(
    folder: Path, saved: Manifest, index: np.ndarray, sizes: np.ndarray, read: ReadBlocks
) -> tuple[np.ndarray, np.ndarray]:
    """Return the table of each env's newest `sizes` steps, and the bytes of its blocks that had to be rebuilt.

    Those blocks get the `FILE` number after the checkpoint's last. `read` gives blocks of `index` to a sink.
    """
    envs, starts, records = index[:, ENV], index[:, START], saved.buffer.records
    stops, oldest = starts + index[:, COUNT], (saved.buffer.written - sizes)[envs]
    is_kept, reaches_back = stops > oldest, (sizes < saved.buffer.sizes)[envs] & (starts <= oldest)
    # The block that holds the new oldest step, and any earlier ones that hold frames of its `obs`.
    needed = index[reaches_back & (stops > oldest - records.depth)]
    is_cut = reaches_back & is_kept
    new = blocks.new_table(envs[is_cut], oldest[is_cut], (stops - oldest)[is_cut])
    ends = np.cumsum(needed[:, COUNT])[np.searchsorted(needed[:, ENV], new[:, ENV], side="right") - 1]
    steps = _drop_oldest(records, *_gather(folder, records, needed, read), ends, new[:, COUNT])
    data = records.join(new, *steps)
    new[:, FILE], new[:, OFFSET] = len(saved.steps), blocks.offsets(records.nbytes(new))
    table = index[is_kept]
    table[is_cut[is_kept]] = new
    return table, data


def _gather(
    folder: Path, records: RecordFormat, table: np.ndarray, read: ReadBlocks
) -> tuple[np.ndarray, np.ndarray]:
    """Return the records and the whole observations of a table's blocks, in its order."""
    steps, wholes = table[:, COUNT], blocks.whole_counts(table)
    first_step, first_whole = blocks.offsets(steps), blocks.offsets(wholes)
    data, edge = room_for_blocks(folder, int(records.nbytes(table).sum())), steps.sum() * records.width
    all_records = data[:edge].reshape(steps.sum(), records.width)
    all_wholes = data[edge:].reshape(wholes.sum(), records.whole_width)

    def keep(numbers: np.ndarray, own_records: np.ndarray, own_wholes: np.ndarray) -> None:
        all_records[blocks.ranges(first_step[numbers], steps[numbers])] = own_records
        all_wholes[blocks.ranges(first_whole[numbers], wholes[numbers])] = own_wholes

    read(table, records.splitting(keep))
    return all_records, all_wholes


def _drop_oldest(
    records: RecordFormat, rows: np.ndarray, wholes: np.ndarray, ends: np.ndarray, counts: np.ndarray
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
    records: RecordFormat,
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
