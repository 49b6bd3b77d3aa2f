"""Checks of scalar arguments."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

INDEX_LIMIT = 2**31 - 1
"""The most slots that a buffer can address: JAX indexes with int32."""

Progress: TypeAlias = Callable[[int, int], object]
"""Called as `progress(done, total)` while long work advances, one call at a time, from any thread."""


def whole_number(name: str, value: Any, least: int = 1, most: int = INDEX_LIMIT) -> int:
    """Return `value` as an int in `least..most`. A float such as 1e6 passes if it is whole."""
    if type(value) is int and least <= value <= most:
        return value
    if type(value) is not int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            static = " Under jit it must be static." if hasattr(value, "aval") else ""
            raise TypeError(f"{name}: expected an integer, got {value!r}.{static}") from None
    if not least <= value <= most:
        raise ValueError(f"{name}: expected an integer from {least} to {most}, got {value}.")
    return int(value)


def real_number(name: str, value: Any, least: float = 0.0, most: float = math.inf) -> float:
    """Return `value` as a finite float in `least..most`."""
    if type(value) is not float:
        try:
            if isinstance(value, str | bytes | bool) or getattr(value, "ndim", 0) != 0:
                raise TypeError
            value = float(value)
        except (TypeError, ValueError):
            raise TypeError(f"{name}: expected a number, got {value!r}.") from None
    if not least <= value <= most or value == math.inf:
        bounds = f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{name}: expected a finite number {bounds}, got {value}.")
    return float(value)


def fraction(name: str, value: Any) -> float:
    """Return `value` as a float in 0..1."""
    if type(value) is float and 0.0 <= value <= 1.0:
        return value
    return real_number(name, value, 0.0, 1.0)


def check_progress(progress: Any) -> None:
    """Refuse what is neither a `Progress` nor None."""
    if progress is not None and not callable(progress):
        raise TypeError(f"progress: expected a function of (done, total) or None, got {progress!r}.")


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    """Return `value` if it is among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def flag(name: str, value: Any) -> bool:
    """Return `value` if it is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}: expected True or False, got {value!r}.")
    return bool(value)
