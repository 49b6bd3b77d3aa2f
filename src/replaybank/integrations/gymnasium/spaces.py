"""What one env's observations and actions look like, and turning them into arrays.

A `Form` is a nesting of dicts and tuples over `Leaf`s, made from the env's spaces. None stands for a value
that no space describes, which is read as it comes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import optree
from gymnasium import spaces

from replaybank.core.leaves import Shape
from replaybank.core.records import Array, Tree
from replaybank.integrations.gymnasium import arrays

Form: TypeAlias = Any


@dataclass(frozen=True)
class Leaf:
    """One array of one env.

    Attributes:
        space: The space that says which values it may have.
        shape: Its shape without an env axis, or None if the space has no fixed one.
        float_dtype: The space's dtype, if that is a float.
        may_lack_env_axis: The action space of a batched env describes one env, so its samples have no such axis.
        takes_floats: A MultiDiscrete that a vector env presents as a Box. Whole floats pass for its integers.
    """

    space: Any
    shape: Shape | None
    float_dtype: np.dtype | None = None
    may_lack_env_axis: bool = False
    takes_floats: bool = False

    @cached_property
    def is_discrete(self) -> bool:
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)


def _parts(space: Any) -> Mapping[Any, Any] | None:
    """Return the members of a dict space. mjlab has space classes of its own, so this goes by attribute."""
    parts = getattr(space, "spaces", space)
    return parts if isinstance(parts, Mapping) else None


def shapes_of(space: Any) -> list[Shape]:
    """Return the shapes of a space's arrays, sorted."""
    return sorted(leaf.shape or () for leaf in optree.tree_leaves(form_of(space)))


def form_of(space: Any, single: Any = None, envs: int | None = None) -> Form:
    """Make the form of one env.

    Args:
        space: The env's space, which may describe one env or all of them.
        single: Its `single_..._space`, if any. `space` wins where they differ, as wrappers may change only it.
        envs: The length of the env axis, if `space` may have one.
    """
    if space is None:
        return None
    if (parts := _parts(space)) is not None:
        singles = _parts(single) or {}
        return {key: form_of(part, singles.get(key), envs) for key, part in parts.items()}
    if isinstance(space, spaces.Tuple):
        if isinstance(single, spaces.Tuple) and len(single) == len(space):
            return tuple(form_of(part, one, envs) for part, one in zip(space, single, strict=True))
        if envs == len(space) and type(single) is type(space[0]) and single.shape is None:
            return form_of(single)  # Gymnasium batches texts and graphs as a tuple with one for each env.
        return tuple(form_of(part, None, envs) for part in space)
    if isinstance(space, spaces.Text):
        widest = max((len(character.encode()) for character in space.character_set), default=1)
        return Leaf(space, (space.max_length * widest,))
    if space.shape is None:
        return Leaf(space, None)
    shape, single_shape = tuple(space.shape), getattr(single, "shape", None)
    is_float = space.dtype is not None and np.dtype(space.dtype).kind == "f"
    if isinstance(single, spaces.MultiDiscrete) and shape == (envs, *single.shape) and not is_float:
        # Gymnasium batches a MultiDiscrete as a Box, which does not say that only its members will do.
        return Leaf(single, single.shape, takes_floats=True)
    has_env_axis = shape[:1] == (envs,) and shape != single_shape
    return Leaf(space, shape[has_env_axis:], np.dtype(space.dtype) if is_float else None, not has_env_axis)


def read(form: Form, value: Any, path: str, batched: bool, device: Any = None) -> Tree:
    """Copy a value into arrays, or tensors on `device`. The form tells whether a list is an array or holds several.

    A dict keeps the keys that it has: Isaac Lab's tasks may return groups that their space does not name.
    """
    is_array = type(form) is Leaf and type(value) is np.ndarray
    if is_array and (value.dtype.kind == "f" or form.is_discrete):
        return arrays.read(path, value, device)  # The usual case, which needs none of the checks below.
    if isinstance(value, Mapping):
        forms = form if type(form) is dict else {}
        keys = list(value.keys())
        keys = [key for key in forms if key in keys] + [key for key in keys if key not in forms]
        return {key: read(forms.get(key), value[key], f"{path}[{key!r}]", batched, device) for key in keys}
    if type(form) is dict:
        raise ValueError(f"{path}: expected a dict with keys {list(form)}, got {type(value).__name__}.")
    if type(form) is tuple:
        if not hasattr(value, "__len__") or len(value) != len(form):
            raise ValueError(f"{path}: expected a tuple of {len(form)}, got {value!r:.60}.")
        return tuple(read(part, value[i], f"{path}[{i}]", batched, device) for i, part in enumerate(form))
    if form is None:
        return arrays.read(path, value, device)
    if isinstance(form.space, spaces.Graph):
        return _read_graph(form.space, value, path, batched, device)
    if isinstance(form.space, spaces.Text):
        value = [_utf8(form, text, path) for text in value] if batched else _utf8(form, value, path)
    array = arrays.read(path, value, device)
    # A reset often returns integer zeros. They would make a buffer's field an integer, which refuses floats.
    # Images stay bytes, a quarter of the size: Isaac Lab declares float32 for all groups, cameras included.
    if form.float_dtype is None or not arrays.is_integer(array):
        return array
    is_image = str(array.dtype) in ("uint8", "torch.uint8") and array.ndim >= 2 + batched
    return array if is_image else arrays.cast(array, form.float_dtype)


def _utf8(leaf: Any, text: Any, path: str) -> np.ndarray:
    if not isinstance(text, str):
        raise TypeError(f"{path}: expected a str, as in a Text space, got a {type(text).__name__}.")
    data, (width,) = text.encode(), leaf.shape
    if len(data) > width:
        raise ValueError(
            f"{path}: expected text of at most {width} bytes in UTF-8, got {len(data)}. "
            "Raise the max_length of the Text space, or name all its characters in charset."
        )
    return np.frombuffer(data.ljust(width, b"\0"), np.uint8)


def _read_graph(space: spaces.Graph, value: Any, path: str, batched: bool, device: Any) -> Tree:
    graphs = value if batched else [value]
    if not all(isinstance(graph, tuple) and len(graph) == 3 for graph in graphs):
        raise TypeError(f"{path}: expected a GraphInstance for each env, got {value!r:.60}.")
    forms = form_of(space.node_space), form_of(space.edge_space), None
    fields = []
    for name, form, parts in zip(spaces.GraphInstance._fields, forms, zip(*graphs, strict=True), strict=True):
        is_absent, given = all(part is None for part in parts), parts if batched else parts[0]
        fields.append(None if is_absent else read(form, given, f"{path}.{name}", batched, device))
    return spaces.GraphInstance._make(fields)


def has_leaf_of(form: Form, *kinds: type) -> bool:
    """Whether any leaf has a space of one of these classes."""
    return any(isinstance(leaf.space, kinds) for leaf in optree.tree_leaves(form))


def checked_action(form: Form, action: Tree, path: str, envs: Shape) -> Tree:
    """Refuse an action, as `read` gave it, that would leave a vector env half stepped or kill its worker."""
    if type(form) is dict:
        if action.keys() != form.keys():
            raise ValueError(f"{path}: expected a dict with keys {list(form)}, got {list(action)}.")
        return {key: checked_action(form[key], action[key], f"{path}[{key!r}]", envs) for key in form}
    if type(form) is tuple:
        return tuple(checked_action(x, action[i], f"{path}[{i}]", envs) for i, x in enumerate(form))
    if form is None or form.shape is None:
        return action
    if type(action) is dict:
        raise TypeError(f"{path}: expected an array of numbers, got a dict.")
    space, shape = form.space, tuple(action.shape)
    if envs == (1,) and form.may_lack_env_axis and shape == form.shape:
        action = action[None]
    elif shape != envs + form.shape:
        raise ValueError(f"{path}: expected shape {envs + form.shape}, for {space}, got {shape}.")
    if form.is_discrete:
        if not arrays.is_integer(action) and (
            not form.takes_floats or arrays.known_outside(action % 1 != 0, False, False)
        ):
            raise TypeError(f"{path}: expected integers, as in {space}, got {action.dtype}.")
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if arrays.known_outside(action, space.start, space.start + (count - 1)):
            raise ValueError(f"{path}: expected a member of {space}, got {action}.")
    return action


def zeros(form: Form, name: str) -> Tree:
    """Make one env's value of zeros, in NumPy."""

    def of_leaf(leaf: Leaf | None) -> Array:
        if leaf is None or leaf.shape is None:
            remedy = "Call reset() first" if name == "observation" else "Give the env one"
            raise TypeError(
                f"env: expected an {name} space of a fixed shape, got {leaf and leaf.space}. {remedy}, or, "
                "if the size varies, pad it in a wrapper."
            )
        return np.zeros(leaf.shape, np.uint8 if isinstance(leaf.space, spaces.Text) else leaf.space.dtype)

    return optree.tree_map(of_leaf, form, none_is_leaf=True)
