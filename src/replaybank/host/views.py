"""Reading a chosen tree of arrays for a batch of ids."""

import math
import operator
from dataclasses import dataclass
from itertools import accumulate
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


class _Pass(NamedTuple):
    """One call of the kernel, which fills one block of memory with the columns of these `numbers`."""

    plan: np.ndarray
    numbers: list[int]
    offsets: list[int]
    nbytes: int


class _Passes(NamedTuple):
    """How a view is read for one batch shape.

    Small arrays are parts of one block, as a record's fields: that is the quickest way to make many arrays.
    Large ones have another block, so that keeping a batch's rewards does not keep its images. In a huge read
    each array has its own.
    """

    plan: np.ndarray
    block: np.dtype
    split: Any
    large: list[_Pass]


class View:
    """Reads a tree of `Column`s from a store's arrays."""

    def __init__(self, tree: Tree) -> None:
        self._columns, self._structure = optree.tree_flatten(tree, namespace=NAMESPACE)
        self._passes: dict[Shape, _Passes] = {}

    def _pass(self, numbers: list[int], count: int) -> _Pass:
        columns = [self._columns[number] for number in numbers]
        *offsets, end = accumulate((-(-count * c.field.nbytes // 64) * 64 for c in columns), initial=0)
        return _Pass(make_plan(list(map(Column.line, columns, offsets))), numbers, offsets, end + 1)

    def _prepare(self, shape: Shape) -> _Passes:
        count, columns = math.prod(shape), self._columns
        huge = count * sum(column.field.nbytes for column in columns) > 1 << 27
        apart = [n for n, c in enumerate(columns) if huge or c.field.nbytes >= 1024 or c.stack.outer > 1]
        groups = [[number] for number in apart] if huge else [apart] * bool(apart)
        large = [self._pass(numbers, count) for numbers in groups]
        plan, numbers, offsets, nbytes = self._pass([n for n in range(len(columns)) if n not in apart], count)
        names = list(map(str, numbers))
        formats = [(columns[number].field.dtype, shape + columns[number].field.shape) for number in numbers]
        block = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": nbytes})
        split = operator.itemgetter(*names) if len(names) > 1 else lambda record: [record[n] for n in names]
        if len(self._passes) >= 64:
            self._passes.clear()
        passes = self._passes[shape] = _Passes(plan, block, split, large)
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
            for plan, numbers, offsets, nbytes in large:
                out = np.empty(nbytes, _BYTE)
                read(store.rows, store.cursors, store.spill, store.scratch, plan, ids, out, n_step, gamma)
                for number, offset in zip(numbers, offsets, strict=True):
                    leaves.insert(number, _array(self._columns[number], shape, out, offset))
        return self._structure.unflatten(leaves)


def _array(column: Column, shape: Shape, block: np.ndarray, offset: int) -> np.ndarray:
    """Return a column's array in a block, with the frames of a stack back on their axis."""
    field, stack = column.field, column.stack
    array = np.ndarray(shape + field.shape, field.dtype, block, offset)
    if stack.outer == 1 or not array.size:
        return array
    out = np.empty(array.nbytes, _BYTE)
    size = stack.inner * field.dtype.itemsize
    kernels.stacks.swap_axes(block[offset : offset + array.nbytes], out, stack.parts, stack.outer, size)
    return np.ndarray(array.shape, field.dtype, out)
