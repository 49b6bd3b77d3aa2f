"""Blocks: runs of one env's steps, as bytes.

A *record* is the bytes of one step. It holds only the newest frame of `next_obs`, since the rest usually follows
from the step before. An observation that does not follow, such as an episode's first, is stored *whole*.

A block is a record for each step, and then its whole observations. A *table* describes blocks, one in each row
of an int64 `[blocks, COLUMNS]` array. A checkpoint's *index* is the table of all its blocks.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Final, TypeAlias

import numpy as np
import xxhash

from replaybank.checkpoint.files import PIECE_BYTES
from replaybank.core.layout import Layout
from replaybank.core.leaves import INT32, Field
from replaybank.core.steps import ENDS, StepLayout

# The columns of a table.
ENV: Final = 0
START: Final = 1  # How many steps the env had written before the block's first.
COUNT: Final = 2
WHOLE_OBS_COUNT: Final = 3
WHOLE_NEXT_COUNT: Final = 4
FILE: Final = 5
OFFSET: Final = 6
HASH: Final = 7  # The block's 128-bit hash fills this column and the next.
COLUMNS: Final = 9

# Byte offsets in a record. Items have no header.
SINCE: Final = 0  # int32: how many steps of the episode came before this one.
FLAGS: Final = 4  # uint8: the bits of `core.steps`, and the two below.
HEADER: Final = 5
WHOLE_OBS: Final = 8  # `obs` is not the `next_obs` before it, or the step is its env's oldest.
WHOLE_NEXT: Final = 16  # `next_obs` is not `obs` moved on by a frame.

_SHORT_RANGE = 2048
_MANY_RANGES = 64

INCONSISTENT = "a block's flags do not agree with the index"

BlockSink: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], bool]
"""Takes the row numbers of some blocks in a larger table, their own table, and the bytes that its offsets refer to.

It returns False if the records' flags do not agree with the table. A file's checksum is known only once all of
it is read, so the function must be safe with any bytes.
"""


class RecordFormat:
    """Where everything lies in the bytes of a step.

    Attributes:
        payload: The offset of each field that is kept as it came, by its number in the layout.
        frames: For each leaf of `obs`: one frame, and the offset of the newest frame of `next_obs`.
        wholes: For each leaf: all its frames, oldest first, and their offset in a whole observation.
        flags: The bits that a record may have set.
    """

    def __init__(self, layout: Layout, episodic: bool) -> None:
        self.episodic, self.depth, self.flags = episodic, 0, ENDS
        numbers, frames, wholes = list(range(len(layout.fields))), [], []
        if isinstance(layout, StepLayout):
            self.depth = layout.depth
            self.flags |= WHOLE_OBS | WHOLE_NEXT * (self.depth > 1)
            numbers = layout.payload
            for field, stack in zip(layout.parts.obs.fields, layout.stacks, strict=True):
                frames.append(field._replace(shape=(1, stack.outer, stack.inner)))
                wholes.append(field._replace(shape=(stack.parts, stack.outer, stack.inner)))
        fields = [layout.fields[number] for number in numbers] + frames
        *starts, self.width = accumulate((field.nbytes for field in fields), initial=HEADER * episodic)
        self.payload = dict(zip(numbers, starts, strict=False))
        self.frames = list(zip(frames, starts[len(numbers) :], strict=True))
        *starts, self.whole_width = accumulate((field.nbytes for field in wholes), initial=0)
        self.wholes = list(zip(wholes, starts, strict=True))

    def nbytes(self, table: np.ndarray) -> np.ndarray:
        """Return the size of each block."""
        return table[:, COUNT] * self.width + whole_counts(table) * self.whole_width

    def join(self, table: np.ndarray, records: np.ndarray, wholes: np.ndarray) -> np.ndarray:
        """Return the bytes of blocks, one after the other, and fill in the table's counts of wholes."""
        if not self.depth:
            return records.reshape(-1)
        table[:, [WHOLE_OBS_COUNT, WHOLE_NEXT_COUNT]] = _count_wholes(table, records)
        own, whole = table[:, COUNT] * self.width, whole_counts(table) * self.whole_width
        data, starts = np.empty(records.size + wholes.size, np.uint8), offsets(own + whole)
        _copy_ranges(data, starts, records.reshape(-1), offsets(own), own)
        _copy_ranges(data, starts + own, wholes.reshape(-1), offsets(whole), whole)
        return data

    def split(self, table: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Undo `join`, for blocks at their `OFFSET` in `data`. Return None if they are not as the table says."""
        own, whole = table[:, COUNT] * self.width, whole_counts(table) * self.whole_width
        records, wholes = np.empty(own.sum(), np.uint8), np.empty(whole.sum(), np.uint8)
        _copy_ranges(records, offsets(own), data, table[:, OFFSET], own)
        _copy_ranges(wholes, offsets(whole), data, table[:, OFFSET] + own, whole)
        records = records.reshape(table[:, COUNT].sum(), self.width)
        if self.episodic and (
            (records[:, FLAGS] & (0xFF ^ self.flags)).any()
            or (records[:, SINCE + 3] >= 0x80).any()
            or (_count_wholes(table, records) != table[:, [WHOLE_OBS_COUNT, WHOLE_NEXT_COUNT]]).any()
        ):
            return None
        return records, wholes.reshape(whole_counts(table).sum(), self.whole_width)

    def splitting(self, visit: Callable[[np.ndarray, np.ndarray, np.ndarray], object]) -> BlockSink:
        """Return a sink that calls `visit` with the blocks' row numbers, their records and their whole observations."""

        def sink(numbers: np.ndarray, table: np.ndarray, data: np.ndarray) -> bool:
            if (parts := self.split(table, data)) is not None:
                visit(numbers, *parts)
            return parts is not None

        return sink


def _copy_ranges(
    target: np.ndarray, to: np.ndarray, source: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> None:
    """Copy `lengths[i]` bytes from `source[starts[i]:]` to `target[to[i]:]`, for every `i`."""
    # With thousands of envs the ranges are short, and a slice for each would cost more than its bytes. Short
    # ones of equal length are therefore copied in one call, each as a single element of that size.
    is_short = (lengths < _SHORT_RANGE) & (len(lengths) > _MANY_RANGES)
    for length in np.flatnonzero(np.bincount(lengths[is_short & (lengths > 0)])).tolist():
        into, out_of = (
            np.ndarray(len(array) - length + 1, f"V{length}", array, strides=(1,))
            for array in (target, np.ascontiguousarray(source))
        )
        chosen = lengths == length
        into[to[chosen]] = out_of[starts[chosen]]
    for at, start, length in zip(*(each[~is_short].tolist() for each in (to, starts, lengths)), strict=True):
        target[at : at + length] = source[start : start + length]


def column(rows: np.ndarray, field: Field, offset: int) -> np.ndarray:
    """View a field of uint8 `[n, width]` rows as `[n, *field.shape]`."""
    return rows[:, offset : offset + field.nbytes].view(field.dtype).reshape(len(rows), *field.shape)


def since(records: np.ndarray) -> np.ndarray:
    """View the `SINCE` of episodic records."""
    return column(records, Field("since", (), INT32), SINCE)


def copy_rows(target: np.ndarray, source: np.ndarray) -> None:
    """Copy uint8 `[n, width]`. Viewing each row as one element makes narrow rows several times quicker."""
    if width := source.shape[1]:
        target.view(f"V{width}")[:] = source.view(f"V{width}")


def whole_counts(table: np.ndarray) -> np.ndarray:
    """Return how many whole observations each block has."""
    return table[:, WHOLE_OBS_COUNT] + table[:, WHOLE_NEXT_COUNT]


def whole_places(records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each whole observation in turn: the number of its record, and whether it is that step's `next_obs`."""
    marked = np.flatnonzero(records[:, FLAGS] >= WHOLE_OBS)
    which, is_next = np.nonzero(records[marked, FLAGS, None] & np.array([WHOLE_OBS, WHOLE_NEXT], np.uint8))
    return marked[which], is_next.astype(bool)


def _count_wholes(table: np.ndarray, records: np.ndarray) -> np.ndarray:
    steps, is_next = whole_places(records)
    blocks = np.searchsorted(np.cumsum(table[:, COUNT]), steps, side="right")
    return np.bincount(2 * blocks + is_next, minlength=2 * len(table)).reshape(-1, 2)


def steps_of(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each step's env, and how many steps that env had written before it."""
    return np.repeat(table[:, ENV], table[:, COUNT]), ranges(table[:, START], table[:, COUNT])


def new_table(envs: np.ndarray, starts: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
    table = np.zeros((len(envs), COLUMNS), np.int64)
    table[:, ENV], table[:, START], table[:, COUNT] = envs, starts, counts
    return table


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Return where each of consecutive ranges of these lengths begins."""
    return np.cumsum(lengths) - lengths


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the integers of all ranges with these starts and lengths, one range after the other."""
    return np.repeat(starts - offsets(lengths), lengths) + np.arange(lengths.sum())


def distinct(values: np.ndarray) -> np.ndarray:
    """Like `np.unique` for integers of 0 or more. That is many times slower, and first imports `numpy.ma`."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) > 0]


def batches(positions: np.ndarray, size: int) -> list[slice]:
    """Divide ascending positions of 0 or more into slices, one for each value of `position // size`."""
    starts = np.flatnonzero(np.diff(positions // size, prepend=-1)).tolist()
    return [slice(*pair) for pair in pairwise([*starts, len(positions)])]


def divide_into_blocks(written: np.ndarray, sizes: np.ndarray, slots: int, width: int) -> np.ndarray:
    """Divide what each env stores into blocks, and return their table, env after env.

    Blocks begin at multiples of one number of steps, so that the next save finds most of them unchanged. Only an
    env's oldest and newest blocks change, so a block holds under a hundredth of the env's slots, unless that would
    make it tiny. The steps after the last multiple are divided at its halves, quarters and so on, which keeps a
    save small while the buffer is still nearly empty.
    """
    width = max(width, 1)
    steps = min(max(slots // 128, (1 << 12) // width), PIECE_BYTES // width)
    grid = 1 << max(steps, 1).bit_length() - 1
    halves = grid >> np.arange(1, grid.bit_length())
    halves = halves[halves * width >= 1 << 10]

    envs = np.flatnonzero(sizes)
    end = written[envs]
    first = end - sizes[envs]
    cells = (end - 1) // grid - first // grid + 1
    on_grid = ranges(first // grid, cells) * grid
    on_halves = end[:, None] - end[:, None] % halves
    # Number the stored steps through, env after env, so that one sort orders the beginnings of all blocks.
    before, total = offsets(sizes[envs]), sizes.sum()
    beginnings = [
        np.maximum(on_grid - np.repeat(first, cells), 0) + np.repeat(before, cells),
        (np.maximum(on_halves - first[:, None], 0) + before[:, None]).reshape(-1),
    ]
    edges = distinct(np.concatenate([*beginnings, [total]]))
    owner = np.searchsorted(before, edges[:-1], side="right") - 1
    return new_table(envs[owner], edges[:-1] + (first - before)[owner], np.diff(edges))


def hashes(data: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the two `HASH` columns for consecutive blocks of these lengths."""
    view, edges = data.data, [0, *np.cumsum(lengths).tolist()]
    digests = b"".join([xxhash.xxh3_128_digest(view[start:stop]) for start, stop in pairwise(edges)])
    return np.frombuffer(digests, "<i8").reshape(-1, 2)
