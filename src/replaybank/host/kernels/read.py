"""Reading steps by id, each with the n-step sum that starts at it."""

from typing import Final

from numpy import ndarray

from replaybank.core.steps import TERMINATED
from replaybank.host.format import (
    AGE,
    ANCHOR,
    BLOCK,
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
    SPAN,
    STEPS,
    STORED,
    WHOLE,
)
from replaybank.host.kernels.compiler import inlined, kernel
from replaybank.host.kernels.raw import (
    copy,
    gather,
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
from replaybank.host.kernels.ring import following, locate, row_at

# The rows of `found`, which has a column for each step of a block of ids.
ROW: Final = 0  # The byte offset of the step's row. A step that is gone borrows the first row.
LAST_ROW: Final = 1  # That of the last step of its sum.
TAKEN: Final = 2  # The number of steps in the sum, 0 if the step is gone.
BASE: Final = 3  # The byte offset of the env's first row.
SOURCE: Final = 4  # Scratch space.

# The processor follows longer runs of bytes by itself.
PREFETCH_LIMIT: Final = 768


@inlined
def reach(rows: ndarray, plan: ndarray, n_step: int) -> tuple[int, int]:
    """Return the range of bytes that the plan reads, from the start of a step's row."""
    width, low, high = rows.shape[1], 0, 1
    for line in range(len(plan)):
        kind, stored = plan[line, KIND], plan[line, STORED]
        if kind == OBS:
            low = min(low, stored - plan[line, PARTS] * width)
        elif kind == NEXT_OBS or kind == FIELD or kind == RETURN:  # noqa: SIM109
            high = max(high, stored + plan[line, NBYTES] // plan[line, PARTS])
    high += min(n_step - 1, PREFETCH_LIMIT) * width
    return low if low > -PREFETCH_LIMIT else 0, min(high, PREFETCH_LIMIT)


@inlined
def fetch(rows: ndarray, found: ndarray, begin: int, end: int, low: int, high: int) -> None:
    for i in range(begin, end):
        offset, last = found[ROW, i] + low, found[ROW, i] + high - 1
        while offset < last:
            prefetch(rows, offset)
            offset += 64
        prefetch(rows, last)


@inlined
def find(rows: ndarray, cursors: ndarray, ids: ndarray, found: ndarray, n_step: int) -> bool:
    """Fill `found`, but for the ends of sums. Return whether every step is stored."""
    extent, complete = cursors[0, SPAN] * rows.shape[1], True
    for i in range(len(ids)):
        env = locate(cursors, ids[i])
        row, base, taken = 0, 0, 0
        if env >= 0:
            row, base = row_at(rows, cursors, env, ids[i]), env * extent
            taken = min(n_step, cursors[env, HEAD] - ids[i])
        else:
            complete = False
        found[ROW, i], found[LAST_ROW, i], found[TAKEN, i], found[BASE, i] = row, row, taken, base
        if i < CHUNK:
            prefetch(rows, row)
    return complete


@inlined
def end_sums(rows: ndarray, extent: int, found: ndarray, begin: int, end: int) -> None:
    for i in range(begin, end):
        row, taken = found[ROW, i], min(found[TAKEN, i], 1)
        while taken < found[TAKEN, i] and not load_u8(rows, row + FLAGS):
            row = following(row, found[BASE, i], rows.shape[1], extent)
            taken += 1
        found[LAST_ROW, i], found[TAKEN, i] = row, taken


@inlined
def read_observations(
    rows: ndarray,
    spill: ndarray,
    extent: int,
    line: ndarray,
    found: ndarray,
    begin: int,
    end: int,
    out: ndarray,
    to: int,
) -> None:
    """Put together one leaf of `obs` or `next_obs`: from the rows, and then over that from its anchor."""
    size, parts, is_next = line[NBYTES], line[PARTS], line[KIND] == NEXT_OBS
    frame, which = size // parts, LAST_ROW if is_next else ROW
    for part in range(parts):
        back = (parts - part - is_next) * rows.shape[1]
        for i in range(begin, end):
            source = found[which, i] - back
            found[SOURCE, i] = source + extent if source < found[BASE, i] else source
        gather(
            out, to + begin * size + part * frame, size, rows, found[SOURCE, begin:end], line[STORED], frame
        )
    if is_next and parts == 1:
        return
    for i in range(begin, end):
        row = found[which, i]
        anchor = load_i32(rows, row + (NEXT_ANCHOR if is_next else ANCHOR))
        # In a forked process, the parent may have grown a memory-mapped `spill` since.
        if NO_ANCHOR < anchor < len(spill) and found[TAKEN, i]:
            age = load_u16(rows, row + AGE) + 0
            if is_next:
                age = age + 1 if anchor == load_i32(rows, row + ANCHOR) else 0
            if age < parts:
                start = anchor * spill.shape[1] + line[WHOLE] + age * frame
                copy(out, to + i * size, spill, start, (parts - age) * frame)


@inlined
def read_returns(
    rows: ndarray,
    extent: int,
    line: ndarray,
    found: ndarray,
    begin: int,
    end: int,
    gamma: float,
    out: ndarray,
    to: int,
) -> None:
    """Replace the rewards in `out` by sums, where those take more than one step."""
    size, stored = line[NBYTES], line[STORED]
    for element in range(size >> 2):
        for i in range(begin, end):
            if found[TAKEN, i] > 1:
                row, scale = found[ROW, i], 1.0
                total = load_f32(rows, row + stored + 4 * element) * scale
                for _ in range(1, found[TAKEN, i]):
                    row = following(row, found[BASE, i], rows.shape[1], extent)
                    scale *= gamma
                    total += scale * load_f32(rows, row + stored + 4 * element)
                store_f32(out, to + i * size + 4 * element, total)


@inlined
def read_facts(
    rows: ndarray, line: ndarray, found: ndarray, begin: int, end: int, gamma: float, out: ndarray, to: int
) -> None:
    """Write one of the arrays that say something about a step, rather than hold its data."""
    kind, bits, size = line[KIND], line[STORED], line[NBYTES]
    if kind == FLAG:
        for i in range(begin, end):
            store_u8(out, to + i, load_u8(rows, found[LAST_ROW, i] + FLAGS) & bits != 0)
    elif kind == FIRST:
        for i in range(begin, end):
            store_u8(out, to + i, load_i32(rows, found[ROW, i] + SINCE) == 0)
    elif kind == PRESENT:
        for i in range(begin, end):
            store_u8(out, to + i, 1)
    elif kind == STEPS:
        for i in range(begin, end):
            store_i32(out, to + 4 * i, found[TAKEN, i])
    elif kind == DISCOUNT:
        for element in range(size >> 2):
            for i in range(begin, end):
                discount = 0.0 if load_u8(rows, found[LAST_ROW, i] + FLAGS) & TERMINATED else gamma
                for _ in range(1, found[TAKEN, i]):
                    discount *= gamma
                store_f32(out, to + i * size + 4 * element, discount)
    else:
        for i in range(begin, end):
            store_f32(out, to + 4 * i, 1.0)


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
    """Fill the plan's arrays in `out`, with zeros for an id that names no stored step.

    Reading is bound by cache misses. So it goes chunk by chunk, and between the arrays of one chunk it asks for a
    few rows of the next: the copying is then done while the memory works.
    """
    extent = cursors[0, SPAN] * rows.shape[1]
    low, high = reach(rows, plan, n_step)
    # Images go step by step, so that the frames which `obs` and `next_obs` share are read from memory once.
    entry_bytes = 1
    for line in plan:
        entry_bytes += line[NBYTES]
    chunk = min(CHUNK, 1 + 32768 // entry_bytes)
    share = CHUNK // max(len(plan), 1) + 1
    for first in range(0, len(ids), BLOCK):
        count = min(BLOCK, len(ids) - first)
        complete = find(rows, cursors, ids[first : first + count], found, n_step)
        fetched = min(CHUNK, count)
        fetch(rows, found, 0, fetched, low, high)
        for begin in range(0, count, chunk):
            end = min(begin + chunk, count)
            if n_step > 1:
                end_sums(rows, extent, found, begin, end)
            for number in range(len(plan)):
                upto = min(fetched + share, end + CHUNK, count)
                fetch(rows, found, fetched, upto, low, high)
                fetched = upto
                line = plan[number]
                kind, size = line[KIND], line[NBYTES]
                to = line[PACKED] + first * size
                if kind == FIELD or kind == RETURN:  # noqa: SIM109
                    gather(out, to + begin * size, size, rows, found[ROW, begin:end], line[STORED], size)
                    if kind == RETURN and n_step > 1:
                        read_returns(rows, extent, line, found, begin, end, gamma, out, to)
                elif kind == OBS or kind == NEXT_OBS:  # noqa: SIM109
                    read_observations(rows, spill, extent, line, found, begin, end, out, to)
                else:
                    read_facts(rows, line, found, begin, end, gamma, out, to)
        for i in range(0 if complete else count):
            if not found[TAKEN, i]:
                for line in plan:
                    zero(out, line[PACKED] + (first + i) * line[NBYTES], line[NBYTES])
