"""Blocks: runs of one env's steps, as bytes.

A block is a record for each step, and then the observations that its records flag as whole. A table of blocks,
such as the index, is int64 `[blocks, COLUMNS]`.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Final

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
HASH: Final = 7  # And the next column.
COLUMNS: Final = 9

# Byte offsets in a record. Items have no header.
SINCE: Final = 0  # int32: how many steps of the episode came before this one.
FLAGS: Final = 4  # uint8: the bits of `core.steps`, and the two below.
HEADER: Final = 5
WHOLE_OBS: Final = 8  # `obs` is not the `next_obs` before it, or the step is its env's oldest.
WHOLE_NEXT: Final = 16  # `next_obs` is not `obs` moved on by a frame.

INCONSISTENT = "a block's flags do not agree with the index"


class Records:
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
        pieces: list[np.ndarray] = []
        for own, whole in zip(spans(table[:, COUNT]), spans(whole_counts(table)), strict=True):
            pieces += records[own], wholes[whole]
        return np.concatenate(pieces, axis=None)

    def split(self, table: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Undo `join`, for blocks at their `OFFSET` in `data`. Return None if they are not as the table says."""
        starts = table[:, OFFSET]
        middles, stops = starts + table[:, COUNT] * self.width, starts + self.nbytes(table)
        records, wholes = (
            np.concatenate([data[a:b] for a, b in zip(first.tolist(), last.tolist(), strict=True)])
            for first, last in ((starts, middles), (middles, stops))
        )
        records = records.reshape(table[:, COUNT].sum(), self.width)
        if self.episodic and (
            (records[:, FLAGS] & (0xFF ^ self.flags)).any()
            or (records[:, SINCE + 3] >= 0x80).any()
            or (_count_wholes(table, records) != table[:, [WHOLE_OBS_COUNT, WHOLE_NEXT_COUNT]]).any()
        ):
            return None
        return records, wholes.reshape(whole_counts(table).sum(), self.whole_width)

    def drop_front(
        self, records: np.ndarray, wholes: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Drop an env's first `count` steps, and make the `obs` of the next one whole.

        The records must begin with the env's oldest step, or `depth` steps before the first that is kept.
        """
        if not self.depth:
            return records[count:].copy(), wholes
        steps, is_next = whole_places(records)
        kept, later = records[count:].copy(), wholes[steps >= count]
        if kept[0, FLAGS] & WHOLE_OBS:
            return kept, later
        obs, begin = np.zeros(self.whole_width, np.uint8), 0
        if last := len(wholes) - len(later):
            obs, begin = wholes[last - 1].copy(), steps[last - 1] + is_next[last - 1]
        for record in records[max(begin, count - self.depth) : count]:
            for (frame, at), (stack, start) in zip(self.frames, self.wholes, strict=True):
                leaf = obs[start : start + stack.nbytes]
                leaf[:] = np.concatenate([leaf[frame.nbytes :], record[at : at + frame.nbytes]])
        kept[0, FLAGS] |= WHOLE_OBS
        return kept, np.concatenate([obs[None], later])


def column(rows: np.ndarray, field: Field, offset: int) -> np.ndarray:
    """View a field of uint8 `[n, width]` rows as `[n, *field.shape]`."""
    return rows[:, offset : offset + field.nbytes].view(field.dtype).reshape(len(rows), *field.shape)


def since(records: np.ndarray) -> np.ndarray:
    """View the `SINCE` of episodic records."""
    return column(records, Field("since", (), INT32), SINCE)


def copy_rows(target: np.ndarray, source: np.ndarray) -> None:
    """Copy uint8 `[n, width]`. As one element a row, it is several times quicker for narrow rows."""
    if width := source.shape[1]:
        target.view(f"V{width}")[:] = source.view(f"V{width}")


def whole_counts(table: np.ndarray) -> np.ndarray:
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
    counts = table[:, COUNT]
    before = np.repeat(table[:, START] - (np.cumsum(counts) - counts), counts)
    return np.repeat(table[:, ENV], counts), before + np.arange(len(before))


def spans(lengths: np.ndarray) -> Iterator[slice]:
    """Yield consecutive slices of these lengths."""
    return (slice(*pair) for pair in pairwise([0, *np.cumsum(lengths).tolist()]))


def batches(positions: np.ndarray, size: int) -> list[slice]:
    """Group ascending positions by the multiple of `size` that they have passed."""
    return list(spans(np.unique(positions // size, return_counts=True)[1]))


def cut(written: np.ndarray, sizes: np.ndarray, slots: int, width: int) -> np.ndarray:
    """Divide what each env stores into blocks, and return their table, env after env.

    Blocks lie on a grid of step counts, so that most are the same in the next save. An env's two outermost
    are not, and so a block holds under a hundredth of its slots. The newest cell is divided further, into
    halves of halves, which keeps a save small while the buffer is still nearly empty.
    """
    width = max(width, 1)
    steps = min(max(slots // 128, (1 << 12) // width), PIECE_BYTES // width)
    grid = 1 << max(steps, 1).bit_length() - 1
    halves = grid >> np.arange(1, grid.bit_length())
    halves = halves[halves * width >= 1 << 10]
    tables = [np.zeros((0, COLUMNS), np.int64)]
    for env in np.flatnonzero(sizes):
        first, end = written[env] - sizes[env], written[env]
        edges = np.concatenate(
            [[first], np.arange(first - first % grid, end, grid), end - end % halves, [end]]
        )
        edges = np.unique(edges[edges >= first])
        table = np.zeros((len(edges) - 1, COLUMNS), np.int64)
        table[:, ENV], table[:, START], table[:, COUNT] = env, edges[:-1], np.diff(edges)
        tables.append(table)
    return np.concatenate(tables)


def hashes(data: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the two `HASH` columns for consecutive blocks of these lengths."""
    view = data.data
    digests = b"".join([xxhash.xxh3_128_digest(view[span]) for span in spans(lengths)])
    return np.frombuffer(digests, "<i8").reshape(-1, 2)
