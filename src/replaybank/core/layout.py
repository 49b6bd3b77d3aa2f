"""The structure, shapes and dtypes of what a buffer stores."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from replaybank.core.leaves import Field, Shape, array_type, describe
from replaybank.core.records import NAMESPACE, Tree

Canonical = Callable[[np.dtype], np.dtype]
"""Maps an example's dtype to the stored one, as JAX without x64 does."""

_LEFT_OUT = object()
_NUMBERS = (bool, int, float, complex)


@dataclass(frozen=True)
class Layout:
    """A tree structure with a `Field` for each leaf."""

    name: str
    structure: optree.PyTreeSpec
    fields: tuple[Field, ...]

    @classmethod
    def infer(
        cls, name: str, tree: Tree, axes: int = 0, hint: str = "", canonical: Canonical = np.dtype
    ) -> "Layout":
        """Read the layout off an example, or off a write whose leaves have `axes` leading axes."""
        leaves, structure = flatten(tree)
        if not leaves:
            raise ValueError(f"{name}: expected at least one array, got {tree!r}.")
        fields = []
        for accessor, leaf in zip(structure.accessors(), leaves, strict=True):
            path = accessor.codify(name)
            shape, dtype = describe(path, leaf)
            if len(shape) < axes:
                raise ValueError(
                    f"{path}: expected {axes} or more axes, got {array_type(dtype, shape)}. {hint}"
                )
            fields.append(Field(path, shape[axes:], np.dtype(canonical(dtype))))
        return Layout(name, structure, tuple(fields))

    def split(self, tree: Tree) -> list[Any]:
        """Return the leaves of `tree`, unchecked, in the order of `fields`. Refuse another structure."""
        try:
            return self.structure.flatten_up_to(tree)
        except (TypeError, ValueError):
            return list(_walk(self.structure, tree, self.name, partial=False))

    def split_update(self, values: Tree, reward: Any = None, action: Tree = None) -> dict[int, Any]:
        """Map field numbers to the leaves given to `update`, which may leave out dict keys or hold None."""
        if reward is not None or action is not None:
            raise TypeError(
                f"{'action' if reward is None else 'reward'}: expected only for a ReplayBuffer. "
                f"Give the fields of a stored {self.name} in values."
            )
        return self.split_some(values, "values")

    def split_some(self, tree: Tree, name: str) -> dict[int, Any]:
        """Map field numbers to the leaves of a tree that may leave out dict keys or hold None."""
        leaves = _walk(self.structure, tree, name, partial=True)
        return {number: leaf for number, leaf in enumerate(leaves) if leaf is not _LEFT_OUT}

    def join(self, leaves: Any) -> Tree:
        return self.structure.unflatten(leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        # A structure names registered node types, which a new process has yet to meet. A tree does not.
        state = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return _rebuild, (type(self), {**state, "structure": self.join(field.path for field in self.fields)})


def _rebuild(cls: type[Layout], state: dict[str, Any]) -> Layout:
    return cls(**{**state, "structure": flatten(state["structure"])[1]})


def flatten(tree: Tree) -> tuple[list[Any], optree.PyTreeSpec]:
    """Flatten an example, taking an evenly nested list of Python numbers as one array."""
    return optree.tree_flatten(tree, _is_number_list, namespace=NAMESPACE)


def _is_number_list(node: Any) -> bool:
    if type(node) is list:
        return _even_shape(node) is not None
    _adopt_jax_node(node)
    return False


def _even_shape(node: Any) -> Shape | None:
    if type(node) in _NUMBERS:
        return ()
    if type(node) is not list or not node:
        return None
    shapes = {_even_shape(child) for child in node}
    inner = shapes.pop()
    return None if shapes or inner is None else (len(node), *inner)


def _adopt_jax_node(node: Any) -> None:
    """Teach optree a container type that only JAX knows, such as a Flax or Chex dataclass."""
    trees = sys.modules.get("jax.tree_util")
    if trees is None or trees.all_leaves([node]):
        return
    if optree.register_pytree_node.get(type(node), namespace=NAMESPACE) is not None:
        return

    def one_level(parent: Any) -> tuple[list[Any], Any, tuple[Any, ...]]:
        pairs, definition = trees.tree_flatten_with_path(parent, lambda child: child is not parent)
        keys = (path[0] for path, _ in pairs)
        names = tuple(getattr(key, "name", getattr(key, "key", i)) for i, key in enumerate(keys))
        return [child for _, child in pairs], definition, names

    optree.register_pytree_node(type(node), one_level, trees.tree_unflatten, namespace=NAMESPACE)


def _walk(node: optree.PyTreeSpec, value: Any, path: str, partial: bool) -> Iterator[Any]:
    """Yield the leaves of `value` along `node`. Slower than optree, but more lenient, and it names places."""
    if value is _LEFT_OUT or (partial and value is None):
        yield from [_LEFT_OUT] * node.num_leaves
    elif node.is_leaf():
        yield value
    else:
        children = _children(node, value, path, partial)
        for (step, child), below in zip(children, node.children(), strict=True):
            yield from _walk(below, child, path + step, partial)


def _children(node: optree.PyTreeSpec, value: Any, path: str, partial: bool) -> list[tuple[str, Any]]:
    kind: Any = node.type
    entries = node.entries()
    came = "None" if value is None else f"a {type(value).__name__}"
    if kind is type(None):
        if value is not None:
            raise ValueError(f"{path}: expected None, as in the example or first write, got {came}.")
        return []
    if issubclass(kind, Mapping):
        if not isinstance(value, Mapping):
            raise TypeError(f"{path}: expected a dict with the keys {entries}, got {came}.")
        keys = list(value.keys())
        if any(key not in entries for key in keys) or (not partial and len(keys) < len(entries)):
            raise ValueError(f"{path}: expected the keys {entries}, got {keys}.")
        return [(f"[{key!r}]", value[key] if key in keys else _LEFT_OUT) for key in entries]
    if optree.is_namedtuple_class(kind):
        # By fields, not by type: a loaded checkpoint holds stand-ins for the user's types.
        if getattr(value, "_fields", None) != kind._fields:
            raise TypeError(f"{path}: expected a {kind.__name__}({', '.join(kind._fields)}), got {came}.")
        return [(f".{name}", child) for name, child in zip(kind._fields, value, strict=True)]
    if kind in (tuple, list):
        if not isinstance(value, tuple | list):
            raise TypeError(f"{path}: expected a {kind.__name__} of {len(entries)}, got {came}.")
        if len(value) != len(entries):
            raise ValueError(f"{path}: expected a {kind.__name__} of {len(entries)}, got {len(value)}.")
        return [(f"[{i}]", child) for i, child in enumerate(value)]
    children, level = optree.tree_flatten(value, lambda child: child is not value, namespace=NAMESPACE)
    if level != node.one_level():
        raise TypeError(f"{path}: expected a {kind.__name__} like the example's, got {came}.")
    return [(f".{name}", child) for name, child in zip(entries, children, strict=True)]


def time_length(field: Field, leaf: Any, hint: str) -> int:
    """Return the length of the first axis of a leaf given to `extend`."""
    if isinstance(leaf, list | tuple):
        return len(leaf)
    shape, dtype = describe(field.path, leaf)
    if not shape:
        raise ValueError(f"{field.path}: expected a leading axis, got {array_type(dtype, shape)}. {hint}")
    return shape[0]
