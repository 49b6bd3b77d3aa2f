"""Trees of arrays, with paths such as `obs/pixels` for their leaves."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import optree

from replaybank.core.leaves import array_type
from replaybank.core.records import NAMESPACE, Tree


@dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of one step's value of a field."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        """The bytes that one step's value takes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return array_type(self.dtype, self.shape)


def storable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """HDF5, Arrow and NumPy's sort have no bfloat16 or float8, and float32 holds their values exactly."""
    return np.dtype(np.float32) if dtype.type.__module__ == "ml_dtypes" else dtype


def flatten(tree: Tree, prefix: str = "") -> dict[str, Any]:
    """The leaves of a tree by their paths, such as `obs/pixels`."""
    if isinstance(getattr(tree, "dtype", None), np.dtype):  # The usual leaves, without asking optree.
        return {prefix: tree}
    if isinstance(tree, Mapping):
        children: Iterable[tuple[Any, Any]] = tree.items()
    elif isinstance(tree, tuple | list):
        children = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    elif tree is None:
        return {}
    elif optree.tree_is_leaf(tree, namespace=NAMESPACE):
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


def paths_of(tree: Tree) -> Tree:
    """The same tree with each leaf's path in its place."""
    numbers = count()
    numbered = tree_map(lambda _: next(numbers), tree)
    paths = {number: path for path, number in flatten(numbered).items()}
    if len(paths) < next(numbers):
        raise ValueError(
            "expected a path of its own for each field, but two share one, as {'a/b': x, 'a': {'b': y}} do. "
            "Rename one of the keys."
        )
    return tree_map(paths.__getitem__, numbered)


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


def rows_of(tree: Tree, start: int, stop: int | None) -> Tree:
    """Views of the rows `start:stop` of every array."""
    return tree_map(lambda leaf: leaf[start:stop], tree)


def taken(tree: Tree, rows: np.ndarray) -> Tree:
    """Copies of these rows of every array. The axes of `rows` lead."""
    return tree_map(lambda leaf: leaf.take(rows, axis=0), tree)


def joined(trees: Sequence[Tree]) -> Tree:
    """The rows of several trees, one after another. A single tree is not copied."""
    if len(trees) == 1:
        return trees[0]
    return tree_map(lambda *leaves: np.concatenate(leaves), *trees)


def differs(one: Tree, other: Tree) -> np.ndarray:
    """`bool[rows]`: the two trees' rows differ in some bit."""
    pairs = zip(leaves_of(one), leaves_of(other), strict=True)
    return np.logical_or.reduce([_any_in_row(_bits(a) != _bits(b)) for a, b in pairs])


def _any_in_row(flags: np.ndarray) -> np.ndarray:
    """`flags.any(axis=1)`. NumPy is slow along a short axis, so where few flags are set, those are looked up."""
    if np.count_nonzero(flags) > len(flags):
        return np.asarray(flags.any(axis=1))
    found = np.zeros(len(flags), bool)
    found[np.flatnonzero(flags) // max(flags.shape[1], 1)] = True
    return found


def as_matrix(leaf: np.ndarray) -> np.ndarray:
    """The same values as `[rows, elements]`."""
    return leaf.reshape(len(leaf), math.prod(leaf.shape[1:]))


def _bits(leaf: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(as_matrix(leaf)).view(f"u{min(leaf.itemsize, 8)}")


def following(flags: np.ndarray) -> np.ndarray:
    """For each row, the flag of the row after it."""
    return np.append(flags[1:], False)
