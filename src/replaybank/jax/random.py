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
        """Draw two arrays of uint32."""
        self._draws += 1
        seed, count = jax.random.key_data(self._key), math.prod(shape)
        if seed.shape == (2,) and xla.using("threefry"):
            return [words.reshape(shape) for words in _threefry(seed, self._draws, count)]
        return list(jax.random.bits(jax.random.fold_in(self._key, self._draws), (2, *shape), jnp.uint32))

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


def _threefry(seed: Array, number: int, count: int) -> tuple[Array, Array]:
    """JAX's default generator, Threefry-2x32 with 20 rounds (Salmon et al. 2011), written out.

    On a CPU JAX runs the rounds as a loop, which adds a fifth to an add and a draw.
    """
    schedule = seed[0], seed[1], seed[0] ^ seed[1] ^ 0x1BD11BDA
    one, other = np.uint32(number) + schedule[0], jnp.arange(count, dtype=jnp.uint32) + schedule[1]
    for turn in range(1, 6):
        for bits in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            one = one + other
            other = one ^ (other << bits | other >> 32 - bits)
        one, other = one + schedule[turn % 3], other + schedule[(turn + 1) % 3] + turn
    return one, other


def _high_product(a: Array, b: Array) -> Array:
    """Return the upper word of `a * b`."""
    a_low, a_high, b_low, b_high = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    one = a_high * b_low + (a_low * b_low >> 16)
    other = a_low * b_high + (one & 0xFFFF)
    return a_high * b_high + (one >> 16) + (other >> 16)
