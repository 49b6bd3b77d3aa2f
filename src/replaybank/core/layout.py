"""The structure, shapes and dtypes of what a buffer stores."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from replaybank.core.leaves import ONE_SHAPE, Field, Shape, array_type, describe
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
        """Read the layout off a tree that messages call `name`. `steps.infer_layout` explains the other arguments."""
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

    def split_update(
        self, values: Tree, reward: Any = None, action: Tree = None, terminated: Any = None
    ) -> dict[int, Any]:
        """Map field numbers to the leaves given to `update`, which may leave out dict keys or hold None."""
        for name, given in (("reward", reward), ("action", action), ("terminated", terminated)):
            if given is not None:
                raise TypeError(
                    f"{name}: expected only for a ReplayBuffer. Give the fields of a stored {self.name} in values."
                )
        return self.split_some(values, "values")

    def split_some(self, tree: Tree, name: str) -> dict[int, Any]:
        """Map field numbers to the leaves of a tree that may leave out dict keys or hold None."""
        leaves = _walk(self.structure, tree, name, partial=True)
        return {number: leaf for number, leaf in enumerate(leaves) if leaf is not _LEFT_OUT}

    def join(self, leaves: Any) -> Tree:
        return self.structure.unflatten(leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled PyTreeSpec only loads where its node types are registered, and a new process has not yet
        # registered those taken over from JAX. So pickle a tree of that structure, and flatten it on loading.
        state = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return _rebuild, (type(self), {**state, "structure": self.join(field.path for field in self.fields)})


def _rebuild(cls: type[Layout], state: dict[str, Any]) -> Layout:
    return cls(**{**state, "structure": flatten(state["structure"])[1]})


def flatten(tree: Tree) -> tuple[list[Any], optree.PyTreeSpec]:
    """Flatten an example or a first write.

    An evenly nested list of Python numbers is one array. A Mapping that is no pytree container, such as a
    TensorDict, is a dict.
    """
    leaves, structure = optree.tree_flatten(tree, _is_number_list, namespace=NAMESPACE)
    if not any(issubclass(kind, Mapping) for kind in set(map(type, leaves))):
        return leaves, structure
    return flatten(structure.unflatten(dict(x.items()) if isinstance(x, Mapping) else x for x in leaves))


def check_lists(name: str, tree: Tree, axes: int, first_axis: int | None = None) -> None:
    """Check the lists of a first write. They are read as containers, but may have been meant as its first axis.

    Refuse a write that is valid under both readings, and a list of entries that vary in size.
    """
    if not axes:
        return
    leaves, structure = flatten(tree)
    shapes = [describe(name, leaf)[0] for leaf in leaves]
    leads = {shape[:axes] for shape in shapes if shape}  # A default `truncated=False` has no axes.
    lists = list(_lists_of_alike(structure, name, shapes))
    for path, entries in lists:
        if len({shape[:axes] for entry in entries for shape in entry}) > 1:
            pairs = (pair for entry in entries for pair in zip(entries[0], entry, strict=True))
            if uneven := next((pair for pair in pairs if pair[0] != pair[1]), None):
                raise ValueError(
                    f"{path}: expected an array, got a list of entries of varying size, with the "
                    f"shapes {list(uneven[0])} and {list(uneven[1])}. {ONE_SHAPE}"
                )
    # Had a list been meant as the time axis, its arrays would lead with the env axis, so with two leading
    # axes both readings are valid only if those are equally long.
    if len(leads) != 1 or len(set(lead := leads.pop())) != 1:
        return
    lists = [(path, entries) for path, entries in lists if all(entry == entries[0] for entry in entries)]
    in_lists = sum(len(entries) * len(entries[0]) for _, entries in lists)
    only_lists = in_lists == sum(map(bool, shapes)) and len({len(entries) for _, entries in lists}) == 1
    for path, entries in lists:
        count = len(entries)
        if count == lead[0] or (only_lists and first_axis is None):
            raise ValueError(
                f"{path}: a list of {count} elements whose arrays have length {lead[0]} can be read in two ways. "
                f"If it is {count} entries, one for each element, stack the elements' arrays with np.stack. If it "
                f"is {lead[0]} entries that each hold {count} parts, give a tuple, or give the buffer an example=."
            )


def _lists_of_alike(
    node: optree.PyTreeSpec, path: str, shapes: list[Shape]
) -> Iterator[tuple[str, list[list[Shape]]]]:
    """Yield the outermost lists whose elements have one structure: the path, and each element's leaf shapes."""
    children, start, parts = node.children(), 0, []
    for child in children:
        parts.append(shapes[start : start + child.num_leaves])
        start += child.num_leaves
    if node.type is list and shapes and all(child == children[0] for child in children):
        yield path, parts
    elif children:
        for accessor, child, part in zip(node.one_level().accessors(), children, parts, strict=True):  # type: ignore[union-attr]
            yield from _lists_of_alike(child, accessor.codify(path), part)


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
    """Yield the leaves of `value`, which must have the structure `node`.

    This is slower than optree, but its errors name the field. It also takes any Mapping for a dict, and a
    list for a tuple. With `partial`, missing keys and None yield `_LEFT_OUT`.
    """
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
    if kind in (tuple, list):
        if not isinstance(value, tuple | list):
            raise TypeError(f"{path}: expected a {kind.__name__} of {len(entries)}, got {came}.")
        if len(value) != len(entries):
            raise ValueError(
                f"{path}: expected a {kind.__name__} of {len(entries)}, got {len(value)}. {ONE_SHAPE}"
            )
        return [(f"[{i}]", child) for i, child in enumerate(value)]
    # Field names are compared, not types: a checkpoint imports nothing, so a loaded layout has NamedTuple classes of
    # its own in place of the user's NamedTuples and dataclasses.
    names = kind._fields if optree.is_namedtuple_class(kind) else None
    if getattr(value, "_fields", None) == (names or tuple(entries)):
        return [(f".{name}", child) for name, child in zip(value._fields, value, strict=True)]
    _adopt_jax_node(value)
    children, level = optree.tree_flatten(value, lambda child: child is not value, namespace=NAMESPACE)
    has_names = names and not isinstance(value, Mapping) and tuple(level.entries()) == names
    if not has_names and level != node.one_level():
        expected = f"({', '.join(names)})" if names else " like the example's"
        raise TypeError(f"{path}: expected a {kind.__name__}{expected}, got {came}.")
    return [(f".{name}", child) for name, child in zip(names or entries, children, strict=True)]


def time_length(field: Field, leaf: Any, hint: str) -> int:
    """Return the length of the first axis of a leaf given to `extend`."""
    if isinstance(leaf, list | tuple):
        return len(leaf)
    shape, dtype = describe(field.path, leaf)
    if not shape:
        raise ValueError(f"{field.path}: expected a leading axis, got {array_type(dtype, shape)}. {hint}")
    return shape[0]
