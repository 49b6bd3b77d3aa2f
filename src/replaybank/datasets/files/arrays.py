"""Arrays that are read a run of rows at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybank.core.leaves import array_type, kind_of
from replaybank.core.records import Tree
from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.trees import flatten, tree_map

CHUNK_BYTES = 4 << 20
"""How much is read at once: small enough to stay in the cache between reading and storing."""

MOST_ROW_BYTES = 1 << 30
"""No real observation is larger, and one row is the least that can be read."""


class NotNumbers(ValueError):
    """A member is a pickle, so not even its shape is known."""


@dataclass(slots=True, eq=False)
class LazyArray:
    """An array in a file or in memory, of which nothing has been read yet.

    Attributes:
        name: What its source calls it, for messages.
        shape: The whole shape, rows first.
        dtype: The dtype of what `read` gives.
        read: `read(start, stop)` gives those rows, which the caller must not change.
        text: The rows are zero-padded UTF-8, so their width may differ from one episode to the next.
        objection: Why it cannot be read, if it cannot. That is an error only if a step needs it.
        damage: A sentence on its files that are absent or cut off, if any are.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], np.ndarray]
    text: bool = False
    objection: str = ""
    damage: str = ""

    @property
    def rows(self) -> int:
        """The length of the first axis, or -1 for a scalar."""
        return self.shape[0] if self.shape else -1

    @property
    def numeric(self) -> bool:
        """Whether a buffer can store it."""
        return bool(kind_of(self.dtype))

    def describe(self) -> str:
        """Its name, dtype and shape, for messages."""
        return f"{self.name!r} ({self.objection or array_type(self.dtype, self.shape)})"

    def part(self, start: int, stop: int) -> "LazyArray":
        """The rows `start:stop`, still unread."""
        shape = (max(stop - start, 0), *self.shape[1:])
        return LazyArray(
            self.name, shape, self.dtype, lambda a, b: self.read(start + a, start + b), self.text
        )

    def reshaped(self, shape: Sequence[int]) -> "LazyArray":
        """The same rows, each in another shape."""
        if math.prod(shape) != math.prod(self.shape[1:]):
            raise ValueError(f"expected rows of shape {list(shape)}, got {self.describe()}.")
        whole = (self.rows, *shape)
        return LazyArray(self.name, whole, self.dtype, lambda a, b: self.read(a, b).reshape(b - a, *shape))


def in_memory(name: str, array: np.ndarray) -> LazyArray:
    """Present a NumPy array as a `LazyArray`."""
    return LazyArray(name, array.shape, array.dtype, lambda a, b: array[a:b] if array.ndim else array)


def unreadable(name: str, objection: str) -> LazyArray:
    """A member that can only be left out. `objection` says why, as a clause."""
    return LazyArray(name, (), np.dtype(object), lambda start, stop: np.array(None), objection=objection)


def damaged(name: str, cause: str) -> LazyArray:
    """A member whose files are absent or cut off. `cause` says which, as a sentence."""
    return dataclasses.replace(unreadable(name, "it is damaged"), damage=cause)


def trimmed(tree: Tree, rows: int, start: int, stop: int) -> Tree:
    """The rows `start:stop` of those of a tree's arrays that have `rows` rows. The others stay whole."""
    return tree_map(lambda array: array.part(start, stop) if array.rows == rows else array, tree)


def concatenated(first: LazyArray, second: LazyArray) -> LazyArray:
    """The rows of two arrays, one after the other, still unread."""
    if first.shape[1:] != second.shape[1:] or min(first.rows, second.rows) < 0:
        raise ValueError(f"expected rows of one shape, got {first.describe()} and {second.describe()}.")
    dtype, border = np.result_type(first.dtype, second.dtype), first.rows

    def read(start: int, stop: int) -> np.ndarray:
        if stop <= border:
            return first.read(start, stop).astype(dtype, copy=False)
        rest = second.read(max(start - border, 0), stop - border).astype(dtype, copy=False)
        return np.concatenate([first.read(start, border), rest]) if start < border else rest

    return LazyArray(first.name, (border + second.rows, *first.shape[1:]), dtype, read)


def text_array(name: str, lines: Iterable[str | bytes | None]) -> LazyArray:
    """Present strings as zero-padded UTF-8, `uint8[rows, longest]`, which a buffer can store."""
    encoded = np.array([line.encode() if isinstance(line, str) else line or b"" for line in lines], "S")
    array = in_memory(name, encoded.view(np.uint8).reshape(len(encoded), encoded.itemsize))
    array.text = True
    return array


def read_ahead(read: Callable[[int, int], np.ndarray], rows: int, band: int) -> Callable[[int, int], Any]:
    """Wrap `read` so that a forward pass asks for each row once, in whole bands of `band` rows."""
    first, held = 0, None

    def banded(start: int, stop: int) -> np.ndarray:
        nonlocal first, held
        if held is None or not first <= start <= first + len(held):
            first, held = start, read(start, min(stop + -stop % band, rows))
        elif stop > first + len(held):
            old, end = held[start - first :].copy(), first + len(held)
            held = None
            new = read(end, min(stop + -stop % band, rows))
            first, held = start, np.concatenate([old, new]) if len(old) else new
        return held[start - first : stop - first]

    return banded


def read_flags(array: Tree, rows: int) -> np.ndarray:
    """Read an array of one boolean or 0/1 number a row, as `bool[rows]`. For None, no flag is set."""
    if array is None:
        return np.zeros(rows, bool)
    values = read_scalars(array, rows)
    # A damaged file can hold booleans whose byte is neither 0 nor 1. Comparing the bytes gives valid ones.
    flags = (values.view(np.uint8) if values.dtype == bool else values) != 0
    if values.dtype != bool and (odd := flags & (values != 1)).any():
        row = int(odd.argmax())
        raise ValueError(f"{array.name!r}: expected flags of 0 or 1, got {values[row]} in row {row}.")
    return flags


def read_scalars(array: Tree, rows: int) -> np.ndarray:
    """Read an array of one number a row, as `[rows]`."""
    if not isinstance(array, LazyArray):
        raise ValueError(f"expected an array of flags, got a group of {listing(flatten(array))}.")
    if array.damage:
        raise DamagedFile(array.damage)
    if array.objection:
        raise ValueError(f"{array.name!r} cannot be read: {array.objection}.")
    if not array.numeric or array.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"expected {rows} rows of one number each, got {array.describe()}.")
    return array.read(0, rows).reshape(rows)
