"""Spaces as Minari serialises them, made without Minari or Gymnasium."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.core.records import Tree
from replaybank.datasets.formats.minari import Space, space_shape
from replaybank.datasets.trees import ArraySpec, storable


def children(tree: Tree) -> dict[str, Tree] | list[Tree] | None:
    """One level of a tree of fields or paths as a Dict or a Tuple space would have it, or None for a leaf."""
    if isinstance(tree, ArraySpec | str):
        return None
    if isinstance(tree, Mapping):
        return {str(key): child for key, child in tree.items() if child is not None}
    if hasattr(tree, "_asdict"):
        return children(tree._asdict())
    if isinstance(tree, tuple | list):
        return [child for child in tree if child is not None]
    return children(vars(tree))


def serialised(space: Any) -> Space:
    """Describe a Gymnasium space."""
    kinds = [kind.__name__ for kind in type(space).__mro__]
    if "Dict" in kinds:
        return {"type": "Dict", "subspaces": {key: serialised(part) for key, part in space.spaces.items()}}
    if "Tuple" in kinds:
        return {"type": "Tuple", "subspaces": [serialised(part) for part in space.spaces]}
    for kind, names in (
        ("Box", ("shape", "low", "high")),
        ("Discrete", ("n", "start")),
        ("MultiDiscrete", ("nvec", "start")),
        ("MultiBinary", ("n",)),
    ):
        if kind in kinds:
            values = {name: np.asarray(getattr(space, name)).tolist() for name in names}
            return {"type": kind, "dtype": str(space.dtype), **values}
    raise TypeError(f"env: expected spaces of arrays, or Dicts and Tuples of them, got {space!r}.")


def oldest_minari(space: Space) -> str:
    """The oldest release of Minari from which on all can read the space's values as they are written here."""
    if parts := space.get("subspaces"):
        return max(map(oldest_minari, parts.values() if isinstance(parts, dict) else parts))
    # 0.5.3 decodes every image as JPEG. From 0.5.4 on, `jpeg_encoding` can say that pixels are raw.
    if _is_image(space):
        return "0.5.4"
    return "0.5.2" if space.get("type") in ("MultiDiscrete", "MultiBinary") else "0.5.0"


def _is_image(space: Space) -> bool:
    """Whether Minari takes the space for an image."""
    if space.get("type") != "Box" or space.get("dtype") != "uint8" or len(space["shape"]) not in (2, 3):
        return False
    whole_range = np.all(np.equal(space["low"], 0)) and np.all(np.equal(space["high"], 255))
    return min(space["shape"][:2]) >= 32 and bool(whole_range)


def fitted(spec: Tree, declared: Space, path: str, strict: bool) -> Space:
    """The space of the fields `spec`: `declared` where that fits, else a Box of all the dtype's values.

    With `strict`, a declared space that does not fit is refused.
    """
    level = children(spec)
    parts = declared.get("subspaces")
    if isinstance(level, dict):
        if strict and (not isinstance(parts, dict) or set(parts) != set(level)):
            raise ValueError(f"env: expected a Dict space with the keys {list(level)} for {path}.")
        parts = parts if isinstance(parts, dict) else {}
        named = {key: fitted(level[key], parts.get(key, {}), f"{path}/{key}", strict) for key in level}
        return {"type": "Dict", "subspaces": named}
    if level is not None:
        if not isinstance(parts, list) or len(parts) != len(level):
            if strict:
                raise ValueError(f"env: expected a Tuple space of {len(level)} for {path}.")
            parts = [{}] * len(level)
        listed = [fitted(child, parts[i], f"{path}/{i}", strict) for i, child in enumerate(level)]
        return {"type": "Tuple", "subspaces": listed}
    if space_shape(declared) == spec.shape:
        return declared
    if strict:
        came = f"a {declared['type']} of shape {space_shape(declared)}"
        raise ValueError(f"env: expected a space of shape {spec.shape} for {path}, got {came}.")
    dtype = storable(spec.dtype)
    if dtype.kind == "c":
        raise ValueError(f"{path}: expected real numbers, as no space holds others, got {dtype}.")
    bounds: tuple[Any, Any] = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        bounds = (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = (np.full(spec.shape, bound, dtype).tolist() for bound in bounds)
    return {"type": "Box", "dtype": str(dtype), "shape": list(spec.shape), "low": low, "high": high}
