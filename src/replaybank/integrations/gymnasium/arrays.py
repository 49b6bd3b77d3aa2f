"""The array operations that stepping needs, on NumPy. `tensors.py` has the same ones on PyTorch."""

from typing import Any

import numpy as np

from replaybank.core.leaves import Shape, kind_of, to_numpy
from replaybank.core.records import Array


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


class Arrays:
    """Works on NumPy arrays."""

    def read(self, path: str, value: Any) -> Array:
        """Copy a value of the env's or the caller's, which either may overwrite later."""
        return to_numpy(path, value).copy()

    def copy(self, array: Array) -> Array:
        return array.copy()

    def cast(self, array: Array, dtype: np.dtype) -> Array:
        return array.astype(dtype, copy=False)

    def is_integer(self, array: Array) -> bool:
        """Booleans count as integers."""
        return kind_of(array.dtype) in ("b", "i")

    def is_uint8(self, array: Array) -> bool:
        return array.dtype == np.uint8

    def zeros(self, shape: Shape, like: Array) -> Array:
        return np.zeros(shape, like.dtype)

    def flags(self, shape: Shape, value: bool) -> Array:
        return np.ones(shape, bool) if value else np.zeros(shape, bool)

    def rows(self, chosen: Array, new: Array, old: Array) -> Array:
        """Take the `chosen` envs' rows from `new`, and the others from `old`."""
        return np.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    def as_dtype_of(self, array: Array, other: Array) -> Array:
        return array.astype(other.dtype, copy=False)

    def may_have_any(self, flags: Array) -> bool:
        """False if no flag is set, provided that this can be seen without waiting for a device."""
        return bool(flags.any())

    def known_outside(self, array: Array, low: Any, high: Any) -> bool:
        """True if an entry is outside `low..high`, provided that this can be seen without waiting for a device."""
        return bool(((array < low) | (array > high)).any())

    def first_set(self, flags: Array | None) -> int | None:
        """Return the number of an env whose flag is set. On a GPU it may be a flag given to an earlier call."""
        return int(flags.argmax()) if flags is not None and flags.any() else None
