"""Writing rows.

`data` holds `count` entries of each array, array after array, and last the mask. Entries run over time and
then over envs.
"""

from numpy import ndarray

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.steps import CUT
from replaybank.host.format import (
    AGE,
    ANCHOR,
    FIELD,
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
from replaybank.host.kernels.ring import locate, oldest, row_at


@inlined
def append(
    rows: ndarray, cursors: ndarray, plan: ndarray, data: bytes, count: int, entry: int, env: int
) -> int:
    """Store an entry's fields and flags as the env's newest step, and return its row's offset."""
    row = row_at(rows, cursors, env, cursors[env, HEAD])
    flags, episodic = 0, False
    for line in range(len(plan)):
        size = plan[line, NBYTES]
        start = plan[line, PACKED] * count + entry * size
        if plan[line, KIND] == FIELD:
            copy(rows, row + plan[line, STORED], data, start, size)
        elif plan[line, KIND] == FLAG:
            episodic = True
            if load_u8(data, start):
                flags |= plan[line, STORED]
    if episodic:
        since = cursors[env, NEXT_SINCE]
        store_i32(rows, row + SINCE, since)
        store_u8(rows, row + FLAGS, flags)
        cursors[env, NEXT_SINCE] = 0 if flags else min(since + 1, INDEX_LIMIT)
    cursors[env, HEAD] += 1
    cursors[env, SIZE] = min(cursors[env, SIZE] + 1, cursors[env, SLOTS])
    # The env's next write will find its row in the cache.
    for ahead in range(rows.shape[1], min(2 * rows.shape[1], rows.shape[1] + 256) + 64, 64):
        prefetch(rows, row + ahead)
    return row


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
def write_rows(rows: ndarray, cursors: ndarray, plan: ndarray, data: bytes, count: int) -> None:
    for entry in range(count):
        if load_u8(data, len(data) - count + entry):
            append(rows, cursors, plan, data, count, entry, entry % len(cursors))


@inlined
def keep_whole(spill: ndarray, free: ndarray, last: ndarray, env: int) -> int:
    """Copy the env's entry of `last` into a free entry of `spill`, and return that entry."""
    anchor = free[free[0]]
    free[0] -= 1
    size = spill.shape[1]
    copy(spill, anchor * size, last, env * size, size)
    return anchor


@inlined
def release(free: ndarray, anchor: int, successor: int) -> None:
    """Free an anchor unless the next observation has it too. Its users are consecutive, and leave in order."""
    if anchor != NO_ANCHOR and anchor != successor:
        free[0] += 1
        free[free[0]] = anchor


@kernel
def write_steps(
    rows: ndarray,
    cursors: ndarray,
    spill: ndarray,
    free: ndarray,
    last: ndarray,
    plan: ndarray,
    data: bytes,
    count: int,
    begin: int,
) -> int:
    """Write the entries from `begin` on. Return where it stopped: before `count` if `spill` ran out.

    `free[1 : 1 + free[0]]` lists the unused entries of `spill`. `last` is each env's newest `next_obs`.
    The plan's observations come first.
    """
    leaves = 0
    while plan[leaves, KIND] == OBS:
        leaves += 1
    depth = cursors[0, SPAN] - cursors[0, SLOTS]
    env = begin % len(cursors) - 1
    for entry in range(begin, count):
        env = env + 1 if env + 1 < len(cursors) else 0
        if not load_u8(data, len(data) - count + entry):
            continue
        if free[0] < 2:
            return entry
        mine = env * last.shape[1]

        follows, shifts = cursors[env, SIZE] > 0, True
        for leaf in range(leaves):
            size = plan[leaf, NBYTES]
            obs = plan[leaf, PACKED] * count + entry * size
            follows = follows and equal(last, mine + plan[leaf, WHOLE], data, obs, size)
            if plan[leaf, PARTS] > 1:
                frame = size // plan[leaf, PARTS]
                next_obs = plan[leaf, PACKED_NEXT] * count + entry * size
                shifts = shifts and equal(data, obs + frame, data, next_obs, size - frame)

        anchor, age = cursors[env, LAST_ANCHOR], cursors[env, LAST_AGE]
        if not follows:
            end_episode(rows, cursors, env)
            for leaf in range(leaves):
                size = plan[leaf, NBYTES]
                copy(last, mine + plan[leaf, WHOLE], data, plan[leaf, PACKED] * count + entry * size, size)
            anchor, age = keep_whole(spill, free, last, env), 0

        evicts = cursors[env, SIZE] == cursors[env, SLOTS]
        row = append(rows, cursors, plan, data, count, entry, env)
        for leaf in range(leaves):
            size = plan[leaf, NBYTES]
            frame = size if plan[leaf, PARTS] == 1 else size // plan[leaf, PARTS]
            next_obs = plan[leaf, PACKED_NEXT] * count + entry * size
            copy(rows, row + plan[leaf, STORED], data, next_obs + size - frame, frame)
            copy(last, mine + plan[leaf, WHOLE], data, next_obs, size)
        store_i32(rows, row + ANCHOR, anchor)
        store_u16(rows, row + AGE, age)

        if not shifts:
            anchor, age = keep_whole(spill, free, last, env), 0
        elif age + 1 < depth:
            age += 1
        else:
            anchor, age = NO_ANCHOR, depth
        store_i32(rows, row + NEXT_ANCHOR, anchor)
        cursors[env, LAST_ANCHOR], cursors[env, LAST_AGE] = anchor, age

        if evicts:
            gone = row_at(rows, cursors, env, oldest(cursors, env) - 1)
            kept = row_at(rows, cursors, env, oldest(cursors, env))
            between = load_i32(rows, gone + NEXT_ANCHOR)
            release(free, load_i32(rows, gone + ANCHOR), between)
            release(free, between, load_i32(rows, kept + ANCHOR))
    return count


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
