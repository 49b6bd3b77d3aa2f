"""Random numbers, and draws that need nothing but the write positions."""

import math

from numba import int64, uint64
from numpy import ndarray

from replaybank.host.format import HEAD, SIZE
from replaybank.host.kernels.compiler import inlined, kernel


@inlined
def uniform(generator: ndarray) -> float:
    """Return one of 2**53 numbers in [0, 1), by SplitMix64 (Steele, Lea and Flood 2014)."""
    bits = generator[0] + uint64(0x9E3779B97F4A7C15)
    generator[0] = bits
    bits = (bits ^ bits >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> uint64(27)) * uint64(0x94D049BB133111EB)
    return int64((bits ^ bits >> uint64(31)) >> uint64(11)) * 2.0**-53


@kernel
def fill_uniform(generator: ndarray, out: ndarray) -> None:
    for i in range(len(out)):
        out[i] = uniform(generator)


@inlined
def candidates(cursors: ndarray, env: int, reserve: int, newest: int) -> int:
    return min(max(cursors[env, SIZE] - reserve, 0), newest)


@inlined
def search(totals: ndarray, value: float) -> int:
    """Return the first index whose running total exceeds `value`, or the last."""
    low, length = 0, len(totals)
    while length > 1:
        half = length >> 1
        low += half * (totals[low + half - 1] <= value)
        length -= half
    return low


@kernel
def by_age(
    cursors: ndarray,
    generator: ndarray,
    totals: ndarray,
    reserve: int,
    newest: int,
    rate: float,
    ids: ndarray,
) -> bool:
    """Draw among each env's `newest` steps that have `reserve` steps after them. Return False if there is none.

    A step's chance is in proportion to `exp(-rate * age)`. `totals` is scratch space, a float for each env.
    """
    total, most = 0.0, 0
    for env in range(len(cursors)):
        count = candidates(cursors, env, reserve, newest)
        total += -math.expm1(-rate * count) if rate else count
        totals[env] = total
        most = max(most, count)
    if most == 0:
        return False
    if not rate and total == most * len(cursors):
        for i in range(len(ids)):
            # With equal envs there is nothing to search.
            position = int(uniform(generator) * total)
            env = int(uint64(position) // uint64(most))
            ids[i] = cursors[env, HEAD] - 1 - reserve - (position - env * most)
        return True
    for i in range(len(ids)):
        env = search(totals, uniform(generator) * total)
        count = candidates(cursors, env, reserve, newest)
        share = uniform(generator)
        age = -math.log1p(share * math.expm1(-rate * count)) / rate if rate else share * count
        ids[i] = cursors[env, HEAD] - 1 - reserve - min(int(age), count - 1)
    return True
