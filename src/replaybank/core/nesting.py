"""Walking trees of arrays in plain Python, because `torch.compile` cannot trace optree's structures."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import optree

from replaybank.core.layout import Layout
from replaybank.core.records import NAMESPACE, Array, Record, Tree


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Like `optree.tree_map`, but the other trees' containers need only have the same keys or field names."""
    kind = type(tree)
    if kind is int or hasattr(tree, "dtype"):
        return function(tree, *others)
    if tree is None:
        return None
    if kind is dict or kind.__name__ == "OrderedDict":
        items = {key: map_leaves(function, tree[key], *[other[key] for other in others]) for key in tree}
        return items if kind is dict else kind(items)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, *group) for group in zip(tree, *others, strict=True)])
    if isinstance(tree, Record) or hasattr(kind, "_fields"):
        names = kind.__match_args__ if isinstance(tree, Record) else kind._fields
        groups = [[getattr(each, name) for each in (tree, *others)] for name in names]
        return kind(*[map_leaves(function, *group) for group in groups])
    return map_with_optree(function, tree, *others)


def map_with_optree(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Like `map_leaves`, and faster, for code that is not compiled."""
    leaves, structure = optree.tree_flatten(tree, namespace=NAMESPACE)
    columns = [leaves]
    for other in others:
        leaves, own = optree.tree_flatten(other, namespace=NAMESPACE)
        # An OrderedDict flattens in another order than a dict, and a load turns a dataclass into a NamedTuple.
        columns.append(leaves if own == structure else [leaves[i] for i in _order(own, structure)])
    return structure.unflatten(map(function, *columns))


@functools.lru_cache(maxsize=64)
def _order(own: optree.PyTreeSpec, wanted: optree.PyTreeSpec) -> list[int]:
    numbers = {path: number for number, path in enumerate(key_paths(own))}
    return [numbers[path] for path in key_paths(wanted)]


def key_paths(structure: optree.PyTreeSpec) -> list[tuple[Any, ...]]:
    """Return each leaf's keys, with the fields of NamedTuples by name."""
    return [
        tuple(entry.field if isinstance(entry, optree.NamedTupleEntry) else entry.entry for entry in accessor)
        for accessor in structure.accessors()
    ]


class Nesting:
    """The structure of a layout.

    Attributes:
        numbers: The tree with each leaf's number in its place.
    """

    def __init__(self, layout: Layout) -> None:
        self.numbers = layout.join(range(len(layout.fields)))

    def join(self, leaves: Sequence[Array]) -> Tree:
        if type(self.numbers) is int:
            return leaves[0]
        return map_leaves(lambda number: leaves[number], self.numbers)
