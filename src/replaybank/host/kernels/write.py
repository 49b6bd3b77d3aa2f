"""Writing rows.

`data` holds `count` entries of each array, array after array, and last the mask. Entries run over time and
then over envs.
"""

from typing import Final

from numpy import ndarray

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.steps import CUT
from replaybank.host.format import (
    AGE,
    ANCHOR,
    CHUNK,
    FLAG,
    FLAGS,
    HEAD,
    KIND,
    LAST_AGE,
    LAST_ANCHOR,
    NBYTES,
    NEXT_ANCHOR,
    NEXT_SINCE,
    NO_ANCHOR,
    OBS,
    PACKED,
    PACKED_NEXT,
    PARTS,
    SINCE,
    SIZE,
    SLOTS,
    SPAN,
    STORED,
    WHOLE,
)
from replaybank.host.kernels.compiler import inlined, kernel
from replaybank.host.kernels.raw import (
    copy,
    equal,
    load_i32,
    load_u8,
    prefetch,
    store_i32,
    store_u8,
    store_u16,
)
from replaybank.host.kernels.ring import following, locate, row_at

# The rows of `placed`, which has a column for each entry of a block that was given a row.
TARGET: Final = 0  # The byte offset of the row.
ENTRY: Final = 1


@inlined
def is_written(data: bytes, count: int, entry: int) -> bool:
    return entry >= 0 and load_u8(data, len(data) - count + entry) != 0


@inlined
def append(
    rows: ndarray, cursors: ndarray, flags: ndarray, data: bytes, count: int, entry: int, env: int
) -> int:
    """Make an entry the env's newest step, with the header that the plan's lines of `flags` give it.

    Return the offset of its row, which `fill` then completes.
    """
    row = row_at(rows, cursors, env, cursors[env, HEAD])
    if len(flags):
        bits, since = 0, cursors[env, NEXT_SINCE]
        for line in range(len(flags)):
            bits |= flags[line, STORED] * (load_u8(data, flags[line, PACKED] * count + entry) != 0)
        store_i32(rows, row + SINCE, since)
        store_u8(rows, row + FLAGS, bits)
        cursors[env, NEXT_SINCE] = 0 if bits else min(since + 1, INDEX_LIMIT)
    cursors[env, HEAD] += 1
    cursors[env, SIZE] = min(cursors[env, SIZE] + 1, cursors[env, SLOTS])
    if count == len(cursors):
        # The env's next `add` will find its row in the cache.
        width = rows.shape[1]
        for ahead in range(width + 63, width + min(width, 256) + 63, 64):
            prefetch(rows, row + ahead)
    return row


@inlined
def fill(rows: ndarray, plan: ndarray, data: bytes, count: int, placed: ndarray, number: int) -> None:
    """Copy the fields and newest frames of a block, array by array, so that branches on sizes are predicted."""
    for line in plan:
        if line[KIND] != FLAG:
            size, stored = line[NBYTES], line[STORED]
            kept = size // line[PARTS]
            start = line[PACKED_NEXT if line[KIND] == OBS else PACKED] * count + size - kept
            for i in range(number):
                copy(rows, placed[TARGET, i] + stored, data, start + placed[ENTRY, i] * size, kept)


@inlined
def lines_of(plan: ndarray, kind: int) -> slice:
    """Return the lines of one kind. They are consecutive."""
    first = 0
    while first < len(plan) and plan[first, KIND] != kind:
        first += 1
    stop = first
    while stop < len(plan) and plan[stop, KIND] == kind:
        stop += 1
    return slice(first, stop)


@inlined
def end_episode(rows: ndarray, cursors: ndarray, env: int) -> None:
    """Put a cut after the env's newest step, unless its episode has ended."""
    if cursors[env, NEXT_SINCE] > 0 and cursors[env, SIZE] > 0:
        store_u8(rows, row_at(rows, cursors, env, cursors[env, HEAD] - 1) + FLAGS, CUT)
    cursors[env, NEXT_SINCE] = 0


@kernel
def cut(rows: ndarray, cursors: ndarray, mask: bytes) -> None:
    for env in range(len(cursors)):
        if load_u8(mask, env):
            end_episode(rows, cursors, env)


@kernel
def write_rows(
    rows: ndarray, cursors: ndarray, placed: ndarray, plan: ndarray, data: bytes, count: int
) -> None:
    flags, env = plan[lines_of(plan, FLAG)], -1
    for begin in range(0, count, CHUNK):
        number = 0
        for entry in range(begin, min(begin + CHUNK, count)):
            env = env + 1 if env + 1 < len(cursors) else 0
            if is_written(data, count, entry):
                placed[TARGET, number] = append(rows, cursors, flags, data, count, entry, env)
                placed[ENTRY, number] = entry
                number += 1
        fill(rows, plan, data, count, placed, number)


@inlined
def copy_whole(
    target: ndarray, number: int, leaves: ndarray, which: int, data: bytes, count: int, entry: int
) -> None:
    """Copy an entry's `obs` (`which` is PACKED) or `next_obs` (PACKED_NEXT) to `target[number]`."""
    for leaf in leaves:
        size = leaf[NBYTES]
        copy(target, number * target.shape[1] + leaf[WHOLE], data, leaf[which] * count + entry * size, size)


@inlined
def take_entry(free: ndarray) -> int:
    free[0] -= 1
    return free[free[0] + 1]


@inlined
def release(free: ndarray, anchor: int, successor: int) -> None:
    """Free an anchor unless the next observation has it too. Its users are consecutive, and leave in order."""
    if anchor != NO_ANCHOR and anchor != successor:
        free[0] += 1
        free[free[0]] = anchor


@inlined
def compare(
    last: ndarray, leaves: ndarray, data: bytes, count: int, entry: int, env: int
) -> tuple[bool, bool]:
    """Say whether `obs` is the env's previous `next_obs`, and whether `next_obs` is `obs` moved on by a frame."""
    follows = shifts = True
    before = entry - len(last)
    in_data = is_written(data, count, before)
    for leaf in range(len(leaves)):
        size = leaves[leaf, NBYTES]
        obs, next_obs = leaves[leaf, PACKED] * count + entry * size, leaves[leaf, PACKED_NEXT] * count
        if in_data:
            follows = follows and equal(data, next_obs + before * size, data, obs, size)
        else:
            follows = follows and equal(last, env * last.shape[1] + leaves[leaf, WHOLE], data, obs, size)
        if leaves[leaf, PARTS] > 1:
            frame = size // leaves[leaf, PARTS]
            shifts = shifts and equal(data, obs + frame, data, next_obs + entry * size, size - frame)
    return follows, shifts


@kernel
def write_steps(
    rows: ndarray,
    cursors: ndarray,
    spill: ndarray,
    free: ndarray,
    last: ndarray,
    placed: ndarray,
    plan: ndarray,
    data: bytes,
    count: int,
    begin: int,
) -> int:
    """Write the entries from `begin` on. Return where it stopped: before `count` if `spill` may run out.

    `free[1 : 1 + free[0]]` lists the unused entries of `spill`. `last` is each env's newest `next_obs`. It is
    brought up to date only when `data` will not serve in its place.
    """
    leaves, flags = plan[lines_of(plan, OBS)], plan[lines_of(plan, FLAG)]
    envs, width, extent = len(cursors), rows.shape[1], cursors[0, SPAN] * rows.shape[1]
    depth = cursors[0, SPAN] - cursors[0, SLOTS]
    entry, env, number = begin, begin % envs, 0
    # It stops only between rows of time, so that an `add` is stored for all envs or for none.
    while entry < count and (env > 0 or free[0] >= envs * min(depth, 2)):
        if is_written(data, count, entry):
            follows, shifts = compare(last, leaves, data, count, entry, env)
            anchor, age = cursors[env, LAST_ANCHOR], cursors[env, LAST_AGE]
            if not follows or cursors[env, SIZE] == 0:
                end_episode(rows, cursors, env)
                anchor, age = take_entry(free), 0
                copy_whole(spill, anchor, leaves, PACKED, data, count, entry)

            evicts = cursors[env, SIZE] == cursors[env, SLOTS]
            row = append(rows, cursors, flags, data, count, entry, env)
            store_i32(rows, row + ANCHOR, anchor)
            store_u16(rows, row + AGE, age)
            if not shifts:
                anchor, age = take_entry(free), 0
                copy_whole(spill, anchor, leaves, PACKED_NEXT, data, count, entry)
            elif age + 1 < depth:
                age += 1
            else:
                anchor, age = NO_ANCHOR, depth
            store_i32(rows, row + NEXT_ANCHOR, anchor)
            cursors[env, LAST_ANCHOR], cursors[env, LAST_AGE] = anchor, age

            if evicts:
                # The ring has `depth` rows more than slots, so that is how far ahead the step that leaves lies.
                gone = row + depth * width
                gone -= extent if gone >= (env + 1) * extent else 0
                kept = following(gone, env * extent, width, extent)
                between = load_i32(rows, gone + NEXT_ANCHOR)
                release(free, load_i32(rows, gone + ANCHOR), between)
                release(free, between, load_i32(rows, kept + ANCHOR))
                prefetch(rows, kept + width + ANCHOR)

            placed[TARGET, number], placed[ENTRY, number] = row, entry
            number += 1
            if number == CHUNK:
                fill(rows, plan, data, count, placed, number)
                number = 0
        elif is_written(data, count, entry - envs):
            copy_whole(last, env, leaves, PACKED_NEXT, data, count, entry - envs)
        entry, env = entry + 1, env + 1 if env + 1 < envs else 0

    fill(rows, plan, data, count, placed, number)
    for final in range(entry - envs, entry):
        if is_written(data, count, final):
            copy_whole(last, env, leaves, PACKED_NEXT, data, count, final)
        env = env + 1 if env + 1 < envs else 0
    return entry


@kernel
def overwrite(rows: ndarray, cursors: ndarray, plan: ndarray, data: bytes, ids: ndarray) -> None:
    """Replace fields of the steps that are still stored, in order, so that the last of repeated ids wins."""
    for entry in range(len(ids)):
        env = locate(cursors, ids[entry])
        if env >= 0:
            row = row_at(rows, cursors, env, ids[entry])
            for line in range(len(plan)):
                size = plan[line, NBYTES]
                copy(rows, row + plan[line, STORED], data, plan[line, PACKED] * len(ids) + entry * size, size)
