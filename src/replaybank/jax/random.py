"""Draws that stay exact in 32 bits."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from replaybank.core.leaves import Shape
from replaybank.core.records import Array
from replaybank.jax import xla


class Random:
    """See `device.backend.Random`. The draws of one key are told apart by their numbers."""

    def __init__(self, key: Array) -> None:
        self._key, self._draws = key, 0

    def _words(self, shape: Shape) -> list[Array]:
        self._draws += 1
        return [words.reshape(shape) for words in xla.random_words(self._key, self._draws, math.prod(shape))]

    def below(self, counts: Array, shape: Shape) -> Array:
        # It scales a 64-bit fraction. A float32 would never reach most slots of a large buffer.
        (high, low), counts = self._words(shape), counts.astype(jnp.uint32)
        middle = high * counts
        carry = middle + _high_product(low, counts) < middle
        return xla.once((_high_product(high, counts) + carry).astype(jnp.int32))

    def shares(self, shape: Shape) -> Array:
        return xla.once(self._words(shape)[0] >> 8).astype(jnp.float32) * np.float32(2.0**-24)

    def for_turn(self, turn: Any) -> "Random":
        return Random(jax.random.fold_in(jax.random.fold_in(self._key, 0), turn))


def _high_product(a: Array, b: Array) -> Array:
    """Return the upper word of `a * b`."""
    a_low, a_high, b_low, b_high = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    one = a_high * b_low + (a_low * b_low >> 16)
    other = a_low * b_high + (one & 0xFFFF)
    return a_high * b_high + (one >> 16) + (other >> 16)
