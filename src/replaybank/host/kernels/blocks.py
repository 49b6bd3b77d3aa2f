"""Between a store's rows and a checkpoint's records.

`moves` is int64 `[n, 3]`: an offset in a record, the offset in a row, and how many bytes. `depth` is that of a
stack, and 0 in a store without observations.
"""

from numpy import ndarray

from replaybank.checkpoint import blocks as disk
from replaybank.core.steps import ENDS
from replaybank.host.format import (
    AGE,
    ANCHOR,
    FLAGS,
    HEAD,
    LAST_AGE,
    LAST_ANCHOR,
    NEXT_ANCHOR,
    NO_ANCHOR,
    SHIFT,
    SINCE,
    SPAN,
)
from replaybank.host.kernels.compiler import inlined, kernel, long_kernel
from replaybank.host.kernels.raw import copy, load_i32, load_u8, store_i32, store_u8, store_u16
from replaybank.host.kernels.ring import following, oldest, row_at


@inlined
def first_id(cursors: ndarray, table: ndarray, block: int) -> int:
    return (table[block, disk.ENV] << cursors[0, SHIFT]) + table[block, disk.START]


@long_kernel
def encode(
    rows: ndarray, cursors: ndarray, table: ndarray, moves: ndarray, episodic: bool, depth: int, out: ndarray
) -> None:
    """Write the records of the table's blocks to `out`, `[steps, width]`."""
    width, to = rows.shape[1], 0
    for block in range(len(table)):
        env, first = table[block, disk.ENV], first_id(cursors, table, block)
        extent = cursors[env, SPAN] * width
        row = row_at(rows, cursors, env, first)
        is_oldest = first == oldest(cursors, env)
        before = NO_ANCHOR
        if depth and not is_oldest:
            before = load_i32(rows, row_at(rows, cursors, env, first - 1) + NEXT_ANCHOR)
        for _ in range(table[block, disk.COUNT]):
            if episodic:
                flags = load_u8(rows, row + FLAGS) + 0
                if depth:
                    anchor, after = load_i32(rows, row + ANCHOR), load_i32(rows, row + NEXT_ANCHOR)
                    if is_oldest or anchor != before:
                        flags |= disk.WHOLE_OBS
                    if after != NO_ANCHOR and after != anchor:
                        flags |= disk.WHOLE_NEXT
                    before, is_oldest = after, False
                store_i32(out, to + disk.SINCE, load_i32(rows, row + SINCE))
                store_u8(out, to + disk.FLAGS, flags)
            for move in range(len(moves)):
                copy(out, to + moves[move, 0], rows, row + moves[move, 1], moves[move, 2])
            to += out.shape[1]
            row = following(row, env * extent, width, extent)


@long_kernel
def decode(
    rows: ndarray,
    cursors: ndarray,
    spill: ndarray,
    owners: ndarray,
    entries: ndarray,
    table: ndarray,
    moves: ndarray,
    episodic: bool,
    depth: int,
    size: int,
    data: ndarray,
) -> bool:
    """Store blocks of `size`-byte records as rows without anchors. Return False on a header that cannot be.

    A block's whole observations go to `spill` from `entries[block]` on. For each, `owners` gets the id of its
    step and whether it is that step's `next_obs`. The table is trusted, and `data` is not.
    """
    width, whole = rows.shape[1], spill.shape[1]
    allowed = ENDS | (disk.WHOLE_OBS | disk.WHOLE_NEXT if depth else 0)
    for block in range(len(table)):
        env, first = table[block, disk.ENV], first_id(cursors, table, block)
        extent = cursors[env, SPAN] * width
        row, at, entry = row_at(rows, cursors, env, first), table[block, disk.OFFSET], entries[block]
        obs_left, next_left = table[block, disk.WHOLE_OBS_COUNT], table[block, disk.WHOLE_NEXT_COUNT]
        if depth:
            copy(
                spill,
                entry * whole,
                data,
                at + table[block, disk.COUNT] * size,
                (obs_left + next_left) * whole,
            )
        for step in range(first, first + table[block, disk.COUNT]):
            if episodic:
                since, flags = load_i32(data, at + disk.SINCE), load_u8(data, at + disk.FLAGS) + 0
                if since < 0 or flags & ~allowed:
                    return False
                store_i32(rows, row + SINCE, since)
                store_u8(rows, row + FLAGS, flags & ENDS)
                if depth:
                    store_u16(rows, row + AGE, depth)
                    store_i32(rows, row + ANCHOR, NO_ANCHOR)
                    store_i32(rows, row + NEXT_ANCHOR, NO_ANCHOR)
                if flags > ENDS:
                    obs_left -= flags & disk.WHOLE_OBS != 0
                    next_left -= flags & disk.WHOLE_NEXT != 0
                    if obs_left < 0 or next_left < 0:
                        return False
                    for is_next in range(2):
                        if flags & (disk.WHOLE_NEXT if is_next else disk.WHOLE_OBS):
                            owners[entry, 0], owners[entry, 1] = step, is_next
                            entry += 1
            for move in range(len(moves)):
                copy(rows, row + moves[move, 1], data, at + moves[move, 0], moves[move, 2])
            at += size
            row = following(row, env * extent, width, extent)
        if obs_left or next_left:
            return False
    return True


@kernel
def link(rows: ndarray, cursors: ndarray, owners: ndarray, depth: int) -> None:
    """Make each entry of `spill` the anchor of the steps that show its frames. A later one takes over."""
    for env in range(len(cursors)):
        cursors[env, LAST_ANCHOR], cursors[env, LAST_AGE] = NO_ANCHOR, depth
    for entry in range(len(owners)):
        step = owners[entry, 0]
        env = step >> cursors[0, SHIFT]
        if owners[entry, 1]:
            store_i32(rows, row_at(rows, cursors, env, step) + NEXT_ANCHOR, entry)
            step += 1
        for age in range(depth):
            if step + age == cursors[env, HEAD]:
                cursors[env, LAST_ANCHOR], cursors[env, LAST_AGE] = entry, age
                break
            row = row_at(rows, cursors, env, step + age)
            store_i32(rows, row + ANCHOR, entry)
            store_u16(rows, row + AGE, age)
            store_i32(rows, row + NEXT_ANCHOR, entry if age + 1 < depth else NO_ANCHOR)
