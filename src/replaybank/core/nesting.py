"""Walking trees of arrays in plain Python, because `torch.compile` cannot trace optree's structures."""

from collections.abc import Callable, Sequence
from typing import Any

import optree

from replaybank.core.layout import Layout
from replaybank.core.records import NAMESPACE, Array, Record, Tree


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Like `optree.tree_map`. The other trees may hold a list for a tuple, or any mapping for a dict."""
    kind = type(tree)
    if kind is int or hasattr(tree, "dtype"):
        return function(tree, *others)
    if tree is None:
        return None
    if kind is dict or kind.__name__ == "OrderedDict":
        items = {key: map_leaves(function, tree[key], *[other[key] for other in others]) for key in tree}
        return items if kind is dict else kind(items)
    if kind is tuple or kind is list or hasattr(kind, "_fields"):
        children = [map_leaves(function, *group) for group in zip(tree, *others, strict=True)]
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    if isinstance(tree, Record):
        groups = [[getattr(each, name) for each in (tree, *others)] for name in kind.__match_args__]
        return kind(*[map_leaves(function, *group) for group in groups])
    # A container of the user's, which another tree may spell as a NamedTuple after a checkpoint.
    paths, leaves, structure = optree.tree_flatten_with_path(tree, namespace=NAMESPACE)
    by_path = [
        dict(zip(*optree.tree_flatten_with_path(other, namespace=NAMESPACE)[:2], strict=True))
        for other in others
    ]
    return structure.unflatten(
        function(leaf, *(other[path] for other in by_path)) for path, leaf in zip(paths, leaves, strict=True)
    )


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
