"""Reading a chosen tree of arrays for a batch of ids."""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optree

from replaybank.core.leaves import BOOL, FLOAT32, Field, Shape
from replaybank.core.records import NAMESPACE, Tree
from replaybank.core.steps import ENDS, Stack
from replaybank.host import format as fmt
from replaybank.host import kernels

_BYTE = np.dtype(np.uint8)
_FLAT = Stack(1, 1, 0)


@dataclass(frozen=True)
class Column:
    """One array that can be read for each step. See the plan's columns in `format`."""

    kind: int
    field: Field
    stored: int = 0
    stack: Stack = _FLAT
    whole: int = 0

    def line(self, packed: int, packed_next: int = 0) -> list[int]:
        return [self.kind, self.field.nbytes, self.stored, self.stack.parts, self.whole, packed, packed_next]


def make_plan(lines: list[list[int]]) -> np.ndarray:
    return np.array(lines, np.int64).reshape(-1, fmt.PLAN_COLUMNS)


def flag(bits: int) -> Column:
    return Column(fmt.FLAG, Field("flag", (), BOOL), bits)


DONE = flag(ENDS)
FIRST = Column(fmt.FIRST, Field("first", (), BOOL))
PRESENT = Column(fmt.PRESENT, Field("mask", (), BOOL))
WEIGHT = Column(fmt.WEIGHT, Field("weight", (), FLOAT32))


class _Passes(NamedTuple):
    """How a view is read for one batch shape.

    Small arrays are parts of one block, as a record's fields: that is the quickest way to make many arrays.
    A large one gets a pass and memory of its own, so that keeping a batch's rewards does not keep its images.
    """

    plan: np.ndarray
    block: np.dtype
    split: Any
    large: list[tuple[int, Column, np.ndarray]]


class View:
    """Reads a tree of `Column`s from a store's arrays."""

    def __init__(self, tree: Tree) -> None:
        self._columns, self._structure = optree.tree_flatten(tree, namespace=NAMESPACE)
        self._passes: dict[Shape, _Passes] = {}

    def _prepare(self, shape: Shape) -> _Passes:
        count = math.prod(shape)
        huge = count * sum(column.field.nbytes for column in self._columns) > 1 << 27
        lines, formats, offsets, large, end = [], [], [], [], 0
        for number, column in enumerate(self._columns):
            if huge or column.field.nbytes >= 1024 or column.stack.outer > 1:
                large.append((number, column, make_plan([column.line(0)])))
            else:
                lines.append(column.line(end))
                formats.append((column.field.dtype, shape + column.field.shape))
                offsets.append(end)
                end += -(-count * column.field.nbytes // 64) * 64
        names = [str(number) for number in range(len(lines))]
        block = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": end + 1})
        split = operator.itemgetter(*names) if len(names) > 1 else lambda record: [record[n] for n in names]
        if len(self._passes) >= 64:
            self._passes.clear()
        passes = self._passes[shape] = _Passes(make_plan(lines), block, split, large)
        return passes

    def read(self, store: Any, ids: np.ndarray, n_step: int = 1, gamma: float = 1.0) -> Tree:
        """Read int64 `ids` of any shape, none of them foreign."""
        shape = ids.shape
        plan, block, split, large = self._passes.get(shape) or self._prepare(shape)
        if len(shape) != 1:
            ids = ids.reshape(-1)
        read = kernels.read.read
        out = np.empty(block.itemsize, _BYTE)
        read(store.rows, store.cursors, store.spill, store.scratch, plan, ids, out, n_step, gamma)
        leaves = split(np.ndarray((), block, out))
        if large:
            leaves = list(leaves)
            for number, column, plan in large:
                field, stack = column.field, column.stack
                out = np.empty(len(ids) * field.nbytes, _BYTE)
                read(store.rows, store.cursors, store.spill, store.scratch, plan, ids, out, n_step, gamma)
                if stack.outer > 1 and out.size:
                    frames, out = out, np.empty_like(out)
                    kernels.stacks.swap_axes(
                        frames, out, stack.parts, stack.outer, stack.inner * field.dtype.itemsize
                    )
                leaves.insert(number, np.ndarray(shape + field.shape, field.dtype, out))
        return self._structure.unflatten(leaves)
