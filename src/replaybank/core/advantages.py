"""The input checks of `gae` and `vtrace`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank.core.arguments import real_number
from replaybank.core.leaves import BOOL, FLOAT32, MASK, Field, Shape, describe
from replaybank.core.records import Array

Conform = Callable[[Field, Any, Shape, str], Array]
"""A runtime's way to check an array and cast it, as `core.leaves.conform` does."""

_TERMINATED = Field("terminated", (), BOOL, "flag")
_TRUNCATED = Field("truncated", (), BOOL, "optional flag")
_FLOAT64 = np.dtype(np.float64)
_HINT = "Every argument has an entry for each step, time first, in the shape of value."


def checked_series(
    conform: Conform, widest: np.dtype, numbers: tuple[Any, ...], terminated: Any, truncated: Any, mask: Any
) -> list[Array]:
    """Check the arrays of a call, and give them all the shape of `value`.

    Args:
        conform: The runtime's check of one array.
        widest: The dtype to work in if any of `numbers` is float64. Otherwise it is float32.
        numbers: `reward`, `value`, `next_value` and, for V-trace, `log_ratio`.
        terminated: Flags.
        truncated: Flags, or None.
        mask: Booleans, or None.

    Returns:
        The `numbers` and then the other three, of which None stays None.
    """
    dtype, fields = FLOAT32, _fields(FLOAT32)
    for field, array in zip(fields, numbers, strict=False):
        if getattr(array, "dtype", None) is not FLOAT32 and describe(field.path, array)[1] == _FLOAT64:
            dtype = widest
    value = numbers[1]
    shape = value.shape if type(value) is np.ndarray else describe("value", value)[0]
    if not shape:
        raise ValueError(f"value: expected a leading time axis, got a scalar. {_HINT}")
    if dtype is not FLOAT32:
        fields = _fields(dtype)
    arrays = [conform(field, array, shape, _HINT) for field, array in zip(fields, numbers, strict=False)]
    arrays.append(conform(_TERMINATED, terminated, shape, _HINT))
    arrays.append(None if truncated is None else conform(_TRUNCATED, truncated, shape, _HINT))
    arrays.append(None if mask is None else conform(MASK, mask, shape, _HINT))
    return arrays


@functools.cache
def _fields(dtype: np.dtype) -> tuple[Field, ...]:
    others = (Field(name, (), dtype) for name in ("value", "next_value", "log_ratio"))
    return (Field("reward", (), dtype, "column"), *others)


def ceiling(name: str, value: Any) -> float:
    """Return a bound on importance ratios as a float. Infinity means no bound."""
    return math.inf if isinstance(value, float) and value == math.inf else real_number(name, value)
