"""What a buffer's `metadata` may hold."""

import math
from typing import Any

import numpy as np

_MOST_DEPTH = 100


def _json_copy(path: str, value: Any, depth: int = 0) -> Any:
    """Copy a value as JSON gives it back: tuples become lists, and NumPy's scalars Python's. Refuse all else."""
    if depth > _MOST_DEPTH:
        raise ValueError(
            f"{path[:60]}...: expected at most {_MOST_DEPTH} levels, got more, or a value that contains itself."
        )
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{path}: expected a finite number, as JSON has no others, got {value}. Use None.")
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_json_copy(f"{path}[{i}]", item, depth + 1) for i, item in enumerate(value)]
    if not isinstance(value, dict):
        raise TypeError(
            f"{path}: expected a JSON value (a str, number, bool, None, or a list or dict of those), got a "
            f"{type(value).__name__}. Convert it first, as with str(path) or array.tolist()."
        )
    items = list(value.items())  # In one step, as another thread may add a key.
    for key, _ in items:
        if not isinstance(key, str):
            raise TypeError(f"{path}: expected keys that are str, as JSON has no others, got {key!r}.")
    return {str(key): _json_copy(f"{path}[{key!r}]", item, depth + 1) for key, item in items}


def checked_metadata(value: Any) -> dict[str, Any]:
    """Return a copy of a whole `metadata`, or refuse it."""
    if not isinstance(value, dict):
        raise TypeError(f"metadata: expected a dict, got a {type(value).__name__}.")
    return _json_copy("metadata", value)
