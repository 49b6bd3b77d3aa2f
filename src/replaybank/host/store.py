"""The store: a ring of packed rows for each env, its write positions and its ids."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from replaybank.core import leaves
from replaybank.core.config import Config
from replaybank.core.ids import NULL, env_shift, first_ids, from_words, stored_ids, to_words
from replaybank.core.layout import Layout
from replaybank.core.leaves import Field, conform
from replaybank.core.memory import require_memory
from replaybank.core.records import Tree
from replaybank.core.steps import TERMINATED, TRUNCATED, StepLayout
from replaybank.host import format as fmt
from replaybank.host import kernels
from replaybank.host.packing import Packer
from replaybank.host.views import Column, View, flag, make_plan


def _starts(fields: Sequence[Field], first: int = 0) -> list[int]:
    """Return where each field begins when they are packed from `first`, and last where they end."""
    return list(accumulate((field.nbytes for field in fields), initial=first))


class Store:
    """Rows of any layout. An `episodic` store also takes `done` with each row, after the layout's leaves.

    `columns` says where each field of the layout is kept.
    """

    def __init__(self, config: Config, layout: Layout, episodic: bool = False) -> None:
        starts = _starts(layout.fields, fmt.SEQUENCE_HEADER if episodic else 0)
        self.columns = [
            Column(fmt.FIELD, field, at) for field, at in zip(layout.fields, starts, strict=False)
        ]
        written = self.columns + [flag(TRUNCATED)] * episodic
        fields = layout.fields + (leaves.DONE,) * episodic
        self._plan = make_plan(
            [column.line(at) for column, at in zip(written, _starts(fields), strict=False)]
        )
        self.packer = Packer(config, fields, {})
        self._allocate(config, layout, width=starts[-1], history=0)

    def _allocate(self, config: Config, layout: Layout, width: int, history: int) -> None:
        self.config, self.layout = config, layout
        span = config.slots + history
        require_memory(config.envs * span * width)
        self.rows = np.zeros((config.envs * span, width), np.uint8)
        self.spill = np.zeros((0, 0), np.uint8)
        self.scratch = np.zeros((5, fmt.BLOCK + 8), np.int64)
        self.cursors = np.zeros((config.envs, fmt.CURSOR_COLUMNS), np.int64)
        self.cursors[:, fmt.HEAD] = first_ids(config.envs)
        self.cursors[:, [fmt.SLOTS, fmt.SPAN, fmt.SHIFT]] = config.slots, span, env_shift(config.envs)
        self._views: dict[Any, View] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_views": {}}

    def __len__(self) -> int:
        if self.config.envs == 1:
            return self.cursors.item(fmt.SIZE)
        return int(self.cursors[:, fmt.SIZE].sum())

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))

    def write(self, data: bytes, count: int) -> None:
        """Store what the packer made."""
        kernels.write.write_rows(self.rows, self.cursors, self.scratch, self._plan, data, count)

    def cut(self, mask: Any) -> None:
        kernels.write.cut(self.rows, self.cursors, self.packer.env_mask(mask))

    def clear(self) -> None:
        """Forget every step. The ids count on, so that those given out stay stale."""
        self.cursors[:, [fmt.SIZE, fmt.NEXT_SINCE]] = 0

    def overwrite(self, ids: np.ndarray, values: dict[int, Any]) -> None:
        """Check new values for some fields, by their numbers, and store them for `ids`."""
        columns = [self.columns[number] for number in values]
        hint = "Each value needs the leading axes of the ids."
        arrays = [
            conform(column.field, value, ids.shape, hint)
            for column, value in zip(columns, values.values(), strict=True)
        ]
        starts = _starts([column.field for column in columns])
        plan = make_plan([column.line(at) for column, at in zip(columns, starts, strict=False)])
        data = b"".join(array.tobytes() for array in arrays)
        kernels.write.overwrite(self.rows, self.cursors, plan, data, ids.reshape(-1))

    def view(self, choose: Callable[[Any], Tree]) -> View:
        """Return the view of `choose(store)`, a tree of columns. It is made once for each function."""
        view = self._views.get(choose)
        if view is None:
            view = self._views[choose] = View(choose(self))
        return view

    def tree(self) -> Tree:
        """Return the columns in the structure that was added."""
        return self.layout.join(self.columns)

    def check_ids(self, words: Any) -> np.ndarray:
        """Return a user's ids as int64. Refuse any that this store never gave out."""
        ids = from_words(words)
        flat = ids.reshape(-1)
        position = kernels.ring.first_foreign(self.cursors, flat)
        if position >= 0:
            raise ValueError(
                f"ids: expected ids that this buffer gave out, got {to_words(flat)[position].tolist()} "
                f"at position {position}."
            )
        return ids

    def all_ids(self) -> np.ndarray:
        """Return the stored ids, oldest first, env after env."""
        return stored_ids(self.cursors[:, fmt.HEAD], self.cursors[:, fmt.SIZE])

    def newest_ids(self, count: int) -> np.ndarray:
        """Return `[count, envs]` ids, oldest first, null where an env has fewer."""
        back = np.arange(count, 0, -1)[:, None]
        return np.where(back <= self.cursors[:, fmt.SIZE], self.cursors[:, fmt.HEAD] - back, NULL)


class StepStore(Store):
    """Steps, with each frame of their observations stored once. `format` tells how."""

    layout: StepLayout

    def __init__(self, config: Config, layout: StepLayout) -> None:
        fields, at = layout.fields, layout.at
        columns = {at.terminated[0]: flag(TERMINATED), at.truncated[0]: flag(TRUNCATED)}
        width, whole = fmt.STEP_HEADER, 0
        for number in layout.payload:
            columns[number] = Column(fmt.FIELD, fields[number], width)
            width += fields[number].nbytes
        for obs, next_obs, stack in zip(at.obs, at.next_obs, layout.stacks, strict=True):
            columns[obs] = Column(fmt.OBS, fields[obs], width, stack, whole)
            columns[next_obs] = Column(fmt.NEXT_OBS, fields[next_obs], width, stack, whole)
            width += fields[obs].nbytes // stack.parts
            whole += fields[obs].nbytes
        self.columns = [columns[number] for number in range(len(fields))]

        packed = _starts(fields)
        self._plan = make_plan(
            [
                columns[obs].line(packed[obs], packed[after])
                for obs, after in zip(at.obs, at.next_obs, strict=True)
            ]
            + [
                columns[number].line(packed[number])
                for number in (*layout.payload, *at.terminated, *at.truncated)
            ]
        )
        interleaved = {number: column.stack for number, column in columns.items() if column.stack.outer > 1}
        self.packer = Packer(config, fields, interleaved)
        self._allocate(config, layout, width, history=layout.depth)
        self.last = np.zeros((config.envs, whole), np.uint8)
        self.spill = np.zeros((0, whole), np.uint8)
        self.free = np.zeros(1, np.int32)

    def write(self, data: bytes, count: int) -> None:
        done = 0
        while True:
            done = kernels.write.write_steps(
                self.rows,
                self.cursors,
                self.spill,
                self.free,
                self.last,
                self.scratch,
                self._plan,
                data,
                count,
                done,
            )
            if done == count:
                return
            self._grow_spill()

    def _grow_spill(self) -> None:
        config, old = self.config, len(self.spill)
        # Each step can need an entry for `obs` and, if it is stacked, one for `next_obs`.
        most = config.envs * config.slots * min(self.layout.depth, 2) + 2
        new = min(old + old // 4 + config.envs + 4, most)
        spill = np.zeros((new, self.spill.shape[1]), np.uint8)
        spill[:old] = self.spill
        unused = np.concatenate([np.arange(old, new)[::-1], self.free[1 : 1 + self.free[0]]])
        free = np.zeros(new + 1, np.int32)
        free[0], free[1 : 1 + len(unused)] = len(unused), unused
        self.spill, self.free = spill, free

    def clear(self) -> None:
        spill, free = self.spill[:0].copy(), np.zeros(1, np.int32)
        # One statement without a call, so that no interrupt comes between the three.
        self.cursors[:, [fmt.SIZE, fmt.NEXT_SINCE]], self.spill, self.free = 0, spill, free
