"""Arrays that are read a run of rows at a time, and trees of them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from replaybank.core.leaves import array_type, kind_of
from replaybank.core.records import NAMESPACE, Tree

CHUNK_BYTES = 4 << 20
"""How much is read at once: small enough to stay in the cache between reading and storing."""

MOST_ROW_BYTES = 1 << 30
"""No real observation is larger, and one row is the least that can be read."""


@dataclass(frozen=True)
class Field:
    """The shape and dtype of one step's value of a field."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        """The bytes that one step's value takes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return array_type(self.dtype, self.shape)


@dataclass(slots=True, eq=False)
class Column:
    """An array in a file or in memory, of which nothing has been read yet.

    Attributes:
        name: What its source calls it, for messages.
        shape: The whole shape, rows first.
        dtype: The dtype of what `read` gives.
        read: `read(start, stop)` gives those rows, which the caller must not change.
        text: The rows are zero-padded UTF-8, so their width may differ from one episode to the next.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], np.ndarray]
    text: bool = False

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
        return f"{self.name!r} ({array_type(self.dtype, self.shape)})"

    def part(self, start: int, stop: int) -> "Column":
        """The rows `start:stop`, still unread."""
        shape = (max(stop - start, 0), *self.shape[1:])
        return Column(self.name, shape, self.dtype, lambda a, b: self.read(start + a, start + b), self.text)

    def reshaped(self, shape: Sequence[int]) -> "Column":
        """The same rows, each in another shape."""
        if math.prod(shape) != math.prod(self.shape[1:]):
            raise ValueError(f"expected rows of shape {list(shape)}, got {self.describe()}.")
        whole = (self.rows, *shape)
        return Column(self.name, whole, self.dtype, lambda a, b: self.read(a, b).reshape(b - a, *shape))


def in_memory(name: str, array: np.ndarray) -> Column:
    """Present an array as a column."""
    return Column(name, array.shape, array.dtype, lambda a, b: array[a:b] if array.ndim else array)


def text_column(name: str, lines: Iterable[str | bytes | None]) -> Column:
    """Present strings as zero-padded UTF-8, `uint8[rows, longest]`, which a buffer can store."""
    encoded = np.array([line.encode() if isinstance(line, str) else line or b"" for line in lines], "S")
    column = in_memory(name, encoded.view(np.uint8).reshape(len(encoded), encoded.itemsize))
    column.text = True
    return column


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


def read_flags(column: Tree, rows: int) -> np.ndarray:
    """Read a column of `rows` booleans or 0/1 numbers, `(rows,)` or `(rows, 1)`, as `bool[rows]`."""
    values = read_scalars(column, rows)
    # Compared as bytes: that is quick, and makes a true boolean of any byte in a damaged file.
    flags = (values.view(np.uint8) if values.dtype == bool else values) != 0
    if values.dtype != bool and (odd := flags & (values != 1)).any():
        row = int(odd.argmax())
        raise ValueError(f"{column.name!r}: expected flags of 0 or 1, got {values[row]} in row {row}.")
    return flags


def read_scalars(column: Tree, rows: int) -> np.ndarray:
    """Read a column of one number a row, as `[rows]`."""
    if not isinstance(column, Column):
        raise ValueError(f"expected an array of flags, got a group of {listing(flatten(column))}.")
    if not column.numeric or column.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"expected {rows} rows of one number each, got {column.describe()}.")
    return column.read(0, rows).reshape(rows)


def flatten(tree: Tree, prefix: str = "") -> dict[str, Any]:
    """The leaves of a tree by their paths, such as `obs/pixels`."""
    if isinstance(tree, Mapping):
        children: Iterable[tuple[Any, Any]] = tree.items()
    elif isinstance(tree, tuple | list):
        children = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    elif tree is None:
        return {}
    elif isinstance(tree, Column | Field | np.ndarray) or optree.tree_is_leaf(tree, namespace=NAMESPACE):
        return {prefix: tree}
    else:
        level = optree.tree_flatten_one_level(tree, namespace=NAMESPACE)
        children = zip(level[2], level[0], strict=True)
    leaves = {}
    for key, child in children:
        leaves.update(flatten(child, f"{prefix}/{key}" if prefix else str(key)))
    return leaves


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to the matching leaves of trees."""
    return optree.tree_map(function, tree, *others, namespace=NAMESPACE)


def leaves_of(tree: Tree) -> list[Any]:
    """The leaves in the order in which `tree_map` visits them."""
    return optree.tree_leaves(tree, namespace=NAMESPACE)


def nest(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Turn keys such as `infos/qpos` into nested dicts."""
    tree: dict[str, Any] = {}
    for path, leaf in leaves.items():
        *groups, last = path.split("/")
        node: Any = tree
        for group in groups:
            node = node.setdefault(group, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or last in node:
            raise ValueError(f"{path!r} is both an array and a group of arrays.")
        node[last] = dict(leaf) if isinstance(leaf, dict) else leaf
    return tree


def rows_of(tree: Tree, start: int, stop: int) -> Tree:
    """Views of the rows `start:stop` of every array."""
    return tree_map(lambda leaf: leaf[start:stop], tree)


def joined(trees: Sequence[Tree]) -> Tree:
    """The rows of several trees, one after another. A single tree is not copied."""
    if len(trees) == 1:
        return trees[0]
    return tree_map(lambda *leaves: np.concatenate(leaves), *trees)


def listing(names: Iterable[Any], most: int = 20) -> str:
    """Names from a file, quoted so that they hold no terminal codes, and cut short."""
    quoted = [repr(str(name)[:80]) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more if quoted else "nothing"
