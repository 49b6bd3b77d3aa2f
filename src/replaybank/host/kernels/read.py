"""Reading steps by id, each with the n-step sum that starts at it."""

from typing import Final

from numba import float32
from numpy import ndarray

from replaybank.core.steps import TERMINATED
from replaybank.host.format import (
    AGE,
    ANCHOR,
    CHUNK,
    DISCOUNT,
    FIELD,
    FIRST,
    FLAG,
    FLAGS,
    HEAD,
    KIND,
    NBYTES,
    NEXT_ANCHOR,
    NEXT_OBS,
    NO_ANCHOR,
    OBS,
    PACKED,
    PARTS,
    PRESENT,
    RETURN,
    SINCE,
    SLOTS,
    SPAN,
    STEPS,
    STORED,
    WHOLE,
)
from replaybank.host.kernels.compiler import inlined, kernel
from replaybank.host.kernels.raw import (
    copy,
    load_f32,
    load_i32,
    load_u8,
    load_u16,
    prefetch,
    store_f32,
    store_i32,
    store_u8,
    zero,
)
from replaybank.host.kernels.ring import locate, row_at

# The rows of `found`, which has a column for each step of a chunk.
ROW: Final = 0  # The byte offset of the step's row, or -1.
LAST_ROW: Final = 1  # That of the last step of its sum.
TAKEN: Final = 2  # The number of steps in the sum.
BASE: Final = 3  # The byte offset of the env's first row.

# The processor follows longer runs of bytes by itself.
PREFETCH_LIMIT: Final = 768


@inlined
def following(row: int, base: int, width: int, extent: int) -> int:
    """Return the row after `row`, in the ring of `extent` bytes at `base`."""
    return row + width if row + width < base + extent else base


@inlined
def find(
    rows: ndarray, cursors: ndarray, ids: ndarray, begin: int, count: int, found: ndarray, n_step: int
) -> None:
    """Fill `found` and prefetch the rows."""
    width = rows.shape[1]
    span = cursors[0, SPAN]
    before = min((span - cursors[0, SLOTS]) * width, PREFETCH_LIMIT) if width < PREFETCH_LIMIT else 0
    after = min(min(n_step, PREFETCH_LIMIT) * width, PREFETCH_LIMIT)
    for i in range(count):
        step = ids[begin + i]
        env = locate(cursors, step)
        row = -1
        if env >= 0:
            row = row_at(rows, cursors, env, step)
            found[BASE, i] = env * span * width
            found[TAKEN, i] = min(n_step, cursors[env, HEAD] - step)
            for offset in range(row - before, row + after, 64):
                prefetch(rows, offset)
            prefetch(rows, row + after - 1)
        found[ROW, i] = found[LAST_ROW, i] = row
    if n_step > 1:
        for i in range(count):
            row, taken = found[ROW, i], 1
            while row >= 0 and taken < found[TAKEN, i] and not load_u8(rows, row + FLAGS):
                row = following(row, found[BASE, i], width, span * width)
                taken += 1
            found[LAST_ROW, i], found[TAKEN, i] = row, taken


@inlined
def read_observations(
    rows: ndarray,
    spill: ndarray,
    extent: int,
    plan: ndarray,
    line: int,
    found: ndarray,
    count: int,
    out: ndarray,
    to: int,
) -> None:
    """Put together one leaf of `obs` or `next_obs`, from its anchor's frames and those in the rows."""
    width, parts, stored = rows.shape[1], plan[line, PARTS], plan[line, STORED]
    size, whole, is_next = plan[line, NBYTES], plan[line, WHOLE], plan[line, KIND] == NEXT_OBS
    frame = size // parts
    for i in range(count):
        row = found[LAST_ROW if is_next else ROW, i]
        if row < 0:
            continue
        anchor = load_i32(rows, row + (NEXT_ANCHOR if is_next else ANCHOR))
        target, part = to + i * size, 0
        if anchor != NO_ANCHOR:
            age = load_u16(rows, row + AGE) + 0
            if is_next:
                age = age + 1 if anchor == load_i32(rows, row + ANCHOR) else 0
            if age < parts:
                part = parts - age
                copy(out, target, spill, anchor * spill.shape[1] + whole + age * frame, part * frame)
        while part < parts:
            source = row - (parts - part - is_next) * width
            if source < found[BASE, i]:
                source += extent
            copy(out, target + part * frame, rows, source + stored, frame)
            part += 1


@inlined
def read_returns(
    rows: ndarray,
    extent: int,
    stored: int,
    size: int,
    found: ndarray,
    count: int,
    gamma: float,
    out: ndarray,
    to: int,
) -> None:
    for i in range(count):
        if found[ROW, i] < 0:
            continue
        for element in range(0, size, 4):
            row = found[ROW, i]
            reward = load_f32(rows, row + stored + element)
            if found[TAKEN, i] > 1:
                total, scale = reward + 0.0, 1.0
                for _ in range(1, found[TAKEN, i]):
                    row = following(row, found[BASE, i], rows.shape[1], extent)
                    scale *= gamma
                    total += scale * load_f32(rows, row + stored + element)
                reward = float32(total)
            store_f32(out, to + i * size + element, reward)


@inlined
def read_facts(
    rows: ndarray,
    kind: int,
    bits: int,
    size: int,
    found: ndarray,
    count: int,
    gamma: float,
    out: ndarray,
    to: int,
) -> None:
    """Write one of the arrays that say something about a step, rather than hold its data."""
    for i in range(count):
        row, target = found[LAST_ROW, i], to + i * size
        if row < 0:
            continue
        if kind == FLAG:
            store_u8(out, target, load_u8(rows, row + FLAGS) & bits != 0)
        elif kind == FIRST:
            store_u8(out, target, load_i32(rows, row + SINCE) == 0)
        elif kind == PRESENT:
            store_u8(out, target, 1)
        elif kind == STEPS:
            store_i32(out, target, found[TAKEN, i])
        elif kind == DISCOUNT:
            discount = 0.0 if load_u8(rows, row + FLAGS) & TERMINATED else gamma
            for _ in range(1, found[TAKEN, i]):
                discount *= gamma
            element = 0
            while element < size:
                store_f32(out, target + element, discount)
                element += 4
        else:
            store_f32(out, target, 1.0)


@kernel
def read(
    rows: ndarray,
    cursors: ndarray,
    spill: ndarray,
    found: ndarray,
    plan: ndarray,
    ids: ndarray,
    out: ndarray,
    n_step: int,
    gamma: float,
) -> None:
    """Fill the plan's arrays in `out`, with zeros for an id that names no stored step."""
    extent = cursors[0, SPAN] * rows.shape[1]
    for begin in range(0, len(ids), CHUNK):
        count = min(CHUNK, len(ids) - begin)
        find(rows, cursors, ids, begin, count, found, n_step)
        # Array by array, so that the branches on its kind and size are predicted.
        for line in range(len(plan)):
            kind, size, stored = plan[line, KIND], plan[line, NBYTES], plan[line, STORED]
            to = plan[line, PACKED] + begin * size
            if kind == FIELD:
                for i in range(count):
                    if found[ROW, i] >= 0:
                        copy(out, to + i * size, rows, found[ROW, i] + stored, size)
            elif kind in (OBS, NEXT_OBS):
                read_observations(rows, spill, extent, plan, line, found, count, out, to)
            elif kind == RETURN:
                read_returns(rows, extent, stored, size, found, count, gamma, out, to)
            else:
                read_facts(rows, kind, stored, size, found, count, gamma, out, to)
        for i in range(count):
            if found[ROW, i] < 0:
                for line in range(len(plan)):
                    zero(out, plan[line, PACKED] + (begin + i) * plan[line, NBYTES], plan[line, NBYTES])
