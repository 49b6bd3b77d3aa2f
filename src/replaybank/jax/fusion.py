"""Steering XLA on a CPU: what it computes once, and in which order."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from replaybank.core.records import Array

Values = TypeVar("Values")


def once(values: Values) -> Values:
    """Return a tree of arrays unchanged, but computed once and kept in memory.

    On a CPU, XLA would fuse the arithmetic behind an index into each gather, and repeat it for every word
    gathered. It drops `optimization_barrier` before it fuses. A scatter is never fused, and one whose indices are
    out of range does nothing.
    """
    return jax.tree.map(_through_scatter, values) if jax.default_backend() == "cpu" else values


def after(array: Array, earlier: Array) -> Array:
    """Return `array` unchanged, but computed only after `earlier`, which came from `once`.

    On a CPU, XLA copies an array before a write unless the write depends on every read of it.
    """
    if jax.default_backend() != "cpu" or not earlier.size:
        return array
    return _through_scatter(array, earlier[(0,) * earlier.ndim])


def _through_scatter(array: Array, value: Array = None) -> Array:
    if array.size < 2:
        return array
    # Two indices, because XLA rewrites a scatter with one as an update that it can fuse. They descend, as do the
    # values, because XLA makes a constant of equal or counting elements anew in each turn of a loop.
    two = np.array([1, 0], np.uint32)
    values = two.astype(array.dtype) if value is None else jnp.full(2, value, array.dtype)
    # The array keeps its shape: flattened, whatever computes it would pay a division for each element.
    return array.at[tuple(length + two for length in array.shape)].set(values, mode="drop")
