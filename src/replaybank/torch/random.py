"""Random numbers from a counter on the device.

A `torch.Generator` cannot be used under `torch.compile`, and its state is not the same on every device. So a buffer
counts the numbers that it has drawn in one int64 tensor, and each number is a hash of its count.
"""

import math
from typing import Any, cast

import numpy as np
import torch

from replaybank.core.leaves import Shape
from replaybank.core.records import Array
from replaybank.device.backend import Backend
from replaybank.torch.backend import TorchBackend

# The multipliers of SplitMix64 (Steele, Lea and Flood 2014) as int64, each with the shift that follows it.
_ROUNDS = (
    (0x9E3779B97F4A7C15 - 2**64, 30),
    (0xBF58476D1CE4E5B9 - 2**64, 27),
    (0x94D049BB133111EB - 2**64, 31),
)


def first_count(seed: Any) -> int:
    """Return where a buffer's counter begins. Without a seed, PyTorch's global generator decides."""
    if seed is None or isinstance(seed, torch.Generator):
        device = "cpu" if seed is None else seed.device
        return int(torch.randint(-(2**63), 2**63 - 1, (), generator=seed, device=device))
    try:
        return int(np.random.default_rng(seed).integers(-(2**63), 2**63, dtype=np.int64))
    except (TypeError, ValueError):
        raise ValueError(
            f"seed: expected None, an integer of 0 or more or a Generator, got {seed!r}."
        ) from None


def as_count(state: int) -> int:
    """Return the int64 that has the lowest 64 bits of `state`."""
    return (state + 2**63) % 2**64 - 2**63


class Random:
    """See `device.backend.Random`. The counter moves only at `finish`, so a call that fails draws nothing."""

    def __init__(self, xp: Backend, counter: Array) -> None:
        self._xp, self._counter, self._used = cast(TorchBackend, xp), counter, 0

    def finish(self, only_if: Array = None) -> None:
        if self._used:
            self._counter.add_(self._xp.constant(self._used) if only_if is None else only_if * self._used)

    def _bits(self, shape: Shape) -> Array:
        """Draw integers of 63 bits."""
        xp, count = self._xp, math.prod(shape)
        bits = xp.arange(count) + (self._counter + self._used if self._used else self._counter)
        self._used += count
        # The products below overflow, which C++ leaves undefined. If GCC sees that a multiple of a loop's index
        # overflows, it drops the loop's bound. Flipping the lowest bit hides the index from it.
        bits ^= xp.constant(1)
        for factor, shift in _ROUNDS:
            bits *= xp.constant(factor)
            # PyTorch's shift repeats the sign bit, unlike SplitMix64's. So the top bit is 0, and the rest is uniform.
            bits ^= bits >> xp.constant(shift)
        return bits if len(shape) == 1 else bits.reshape(shape)

    def below(self, counts: Array, shape: Shape) -> Array:
        # A count is under 2**31, so no remainder is more likely than another by more than one part in 2**32.
        return self._bits(shape) % counts.clamp_min(1)

    def shares(self, shape: Shape) -> Array:
        xp = self._xp
        return xp.astype(self._bits(shape) >> xp.constant(63 - 24), xp.float32) * 2.0**-24

    def for_turn(self, turn: Any) -> "Random":
        return self
