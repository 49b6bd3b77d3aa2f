"""A layout as JSON, and the example that stands for it after a load. Nothing that a file names is imported."""

import collections
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from replaybank.core.arguments import INDEX_LIMIT, whole_number
from replaybank.core.config import PerKey
from replaybank.core.errors import needs_extra
from replaybank.core.layout import Layout, flatten
from replaybank.core.leaves import Field, Shape, array_type, kind_of
from replaybank.core.nesting import key_paths
from replaybank.core.records import NAMESPACE, Step, Tree

_NUMPY_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefdgFDG"}
NARROWED = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}


@dataclass(frozen=True)
class Leaf:
    """A leaf of an example, which takes no memory, and its number among the layout's fields."""

    number: int
    shape: Shape
    dtype: np.dtype


class Opaque(str):
    """Stands for a dict key of a type that JSON cannot hold, as its `repr`."""

    __slots__ = ()


def encode_key(key: Any) -> Any:
    if isinstance(key, np.generic):
        key = key.item()
    if key is None or isinstance(key, bool):
        return key
    if isinstance(key, Opaque):
        return {"repr": str(key)}
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int):
        return int(key)
    if isinstance(key, float):
        return {"float": key.hex()}
    if isinstance(key, bytes):
        return {"bytes": key.hex()}
    if isinstance(key, tuple):
        return [encode_key(part) for part in key]
    return {"repr": repr(key)}


def decode_key(node: Any) -> Any:
    if isinstance(node, list):
        return tuple(map(decode_key, node))
    if not isinstance(node, dict):
        return node
    ((kind, text),) = node.items()
    decoders: dict[str, Any] = {"float": float.fromhex, "bytes": bytes.fromhex, "repr": Opaque}
    return decoders[kind](text)


def encode_option(option: PerKey) -> Any:
    if isinstance(option, int):
        return option
    return [[encode_key(key), encode_option(below)] for key, below in option]


def decode_option(node: Any) -> Any:
    return {decode_key(key): decode_option(below) for key, below in node} if isinstance(node, list) else node


def example_of(layout: Layout, fields: tuple[Field, ...] | None = None) -> Tree:
    """Return an example of the layout's structure, with its own shapes and dtypes or those of `fields`."""
    return layout.join(Leaf(i, field.shape, field.dtype) for i, field in enumerate(fields or layout.fields))


def encode_tree(node: Tree) -> Any:
    """Encode what `example_of` returned."""
    if node is None:
        return None
    if isinstance(node, Leaf):
        return {"type": "array", "number": node.number, "dtype": node.dtype.name, "shape": list(node.shape)}
    if isinstance(node, Mapping):
        kind = "ordered dict" if isinstance(node, collections.OrderedDict) else "dict"
        return {"type": kind, "keys": [*map(encode_key, node)], "items": [*map(encode_tree, node.values())]}
    children, level = optree.tree_flatten(node, lambda child: child is not node, namespace=NAMESPACE)
    names = getattr(node, "_fields", None) or level.entries()
    items = [*map(encode_tree, children)]
    if all(isinstance(name, str) for name in names) and type(node) not in (tuple, list):
        return {"type": "record", "name": type(node).__name__, "keys": list(names), "items": items}
    return {"type": "tuple" if isinstance(node, tuple) else "list", "items": items}


def decode_tree(node: Any) -> Tree:
    """Undo `encode_tree`, with stand-ins for the user's types."""
    if node is None:
        return None
    kind = node["type"]
    if kind == "array":
        return _decode_leaf(node)
    items = [*map(decode_tree, node["items"])]
    if kind in ("tuple", "list"):
        return tuple(items) if kind == "tuple" else items
    if kind == "record":
        return make_record(node["name"], tuple(node["keys"]), items)
    pairs = list(zip(map(decode_key, node["keys"]), items, strict=True))
    mapping = {"dict": dict, "ordered dict": collections.OrderedDict}[kind](pairs)
    if leaf_numbers(mapping) == sorted(leaf_numbers(mapping)):
        return mapping
    # Leaves are numbered in the order of the user's sorted keys. Their stand-ins sort differently, so fix the order.
    return collections.OrderedDict(sorted(pairs, key=lambda pair: leaf_numbers(pair[1])))


def leaf_numbers(example: Tree) -> list[int]:
    return [leaf.number for leaf in flatten(example)[0]]


def _decode_leaf(node: Any) -> Leaf:
    name = node["dtype"]
    if name in _NUMPY_DTYPES:
        dtype = np.dtype(name)
    else:
        if not name.startswith(("bfloat16", "float8_")):
            raise ValueError(f"expected a numeric dtype, got {name!r}")
        with needs_extra("torch", f"Loading {name!r}"):
            import ml_dtypes
        dtype = np.dtype(getattr(ml_dtypes, name))
    shape = tuple(whole_number("shape", length, 0) for length in node["shape"])
    nbytes = math.prod(max(length, 1) for length in shape) * dtype.itemsize
    if not kind_of(dtype) or len(shape) > 62 or nbytes > INDEX_LIMIT:
        raise ValueError(f"expected a field of at most {INDEX_LIMIT} bytes, got {array_type(dtype, shape)}")
    return Leaf(whole_number("number", node["number"], 0), shape, dtype)


@functools.cache
def _record_type(name: str, fields: tuple[str, ...]) -> Any:
    if (name, fields) == ("Step", Step._fields):
        return Step
    base = collections.namedtuple("Record", fields, rename=True)  # type: ignore[misc]
    # Pickle looks a type up in its module, where this one is not. So it is told to call `make_record`.
    members = {"__slots__": (), "__reduce__": lambda record: (make_record, (name, fields, tuple(record)))}
    return type(name if name.isidentifier() else "Record", (base,), members)


def make_record(name: str, fields: tuple[str, ...], items: Any) -> Any:
    """Make a stand-in for a NamedTuple or dataclass. Equal names give one type, so that loads agree.

    Pickles of stand-ins call this function by its module and name, so both must stay.
    """
    return _record_type(name, fields)(*items)


def check_example(saved: Layout, given: Layout) -> dict[Any, Any]:
    """Refuse an example that is not of the saved layout. Map the saved keys to the example's."""
    mine, theirs = key_paths(saved.structure), key_paths(given.structure)
    keys = {a: b for one, other in zip(mine, theirs, strict=False) for a, b in zip(one, other, strict=False)}
    opaque = {key: own for key, own in keys.items() if _is_opaque(key) and _is_opaque(own)}
    if [tuple(opaque.get(key, key) for key in path) for path in mine] != theirs:
        expected, came = ([field.path for field in layout.fields] for layout in (saved, given))
        raise ValueError(f"example: expected the stored fields, {expected}, got {came}.")
    for field, other in zip(saved.fields, given.fields, strict=True):
        # The same Python numbers give 64 bits on the host and 32 on JAX.
        one, two = (NARROWED.get(dtype.name, dtype.name) for dtype in (field.dtype, other.dtype))
        if field.shape != other.shape or one != two:
            raise ValueError(
                f"example: expected {other.path} as it is stored, {array_type(field.dtype, field.shape)}, "
                f"got {array_type(other.dtype, other.shape)}. An example has no batch, env or time axis."
            )
    return opaque


def _is_opaque(key: Any) -> bool:
    if isinstance(key, tuple):
        return any(map(_is_opaque, key))
    return isinstance(encoded := encode_key(key), dict) and "repr" in encoded
