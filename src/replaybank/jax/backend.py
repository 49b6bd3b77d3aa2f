"""The device engine's operations in JAX. `device.backend.Backend` says what each must do.

Without x64 JAX has no integers of 64 bits. So indices and counts are int32, and an id is a pair of words.
"""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.ids import NULL, env_shift
from replaybank.core.leaves import to_numpy
from replaybank.core.memory import machine_memory
from replaybank.core.records import Array
from replaybank.device.backend import Carry, Tables
from replaybank.jax import launches, tree, xla


def _unsigned(value: Any) -> Array:
    return np.uint32(value) if isinstance(value, int) else value.astype(jnp.uint32)


def capped_sum(counts: Array) -> Array:
    """Sum a vector of counts. If they have 32 bits, the sum is int32 and stops at 2**31 - 1."""
    if counts.dtype.itemsize == 8:
        return counts.sum()
    # The unsigned sum is exact below 2**32. The float sum is rough, but does not wrap.
    exact = jnp.minimum(counts.astype(jnp.uint32).sum(dtype=jnp.uint32), np.uint32(INDEX_LIMIT))
    return jnp.where(counts.astype(jnp.float32).sum() < 3e9, exact.astype(jnp.int32), np.int32(INDEX_LIMIT))


@functools.cache
def device_memory() -> int | None:
    """Return the bytes that an accelerator has, or None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


class JaxBackend:
    """The operations of one traced call.

    Attributes:
        reads: For each gather so far of what `update` can change, a token for `xla.after`.
        joint: Set for a call none of whose `put`s overlap.
    """

    int = flags = int32 = jnp.int32
    uint8, float32, bool = jnp.uint8, jnp.float32, jnp.bool_
    fan = tree.FAN
    spare = 0  # A scatter drops an index that is out of range.

    minimum, maximum = staticmethod(jnp.minimum), staticmethod(jnp.maximum)
    exp, expm1 = staticmethod(jnp.exp), staticmethod(jnp.expm1)
    log, log1p = staticmethod(jnp.log), staticmethod(jnp.log1p)
    zeros, full = staticmethod(jnp.zeros), staticmethod(jnp.full)
    broadcast_to, concatenate = staticmethod(jnp.broadcast_to), staticmethod(jnp.concatenate)
    repeat, power = staticmethod(jnp.repeat), staticmethod(jnp.power)
    choose_child, count_all = staticmethod(tree.choose_child), staticmethod(capped_sum)

    def __init__(self) -> None:
        self.memory = device_memory() or machine_memory() or math.inf
        self.reads: list[Array] = []
        self.joint: launches.JointScatters | None = None

    def arange(self, stop: Any, dtype: Any = None) -> Array:
        return jnp.arange(stop, dtype=dtype or jnp.int32)

    def asarray(self, path: str, value: Any) -> Array:
        return jnp.asarray(value if isinstance(value, jax.Array) else to_numpy(path, value))

    def integers(self, values: tuple[Any, ...]) -> Array:
        return jnp.asarray(np.array(values, np.int32))

    def astype(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype)

    def where(self, condition: Array, one: Any, other: Any) -> Array:
        # With x64, two Python integers would give int64.
        return jnp.where(condition, np.int32(one) if type(one) is type(other) is int else one, other)

    def cumsum(self, array: Array, axis: Any = 0, dtype: Any = None) -> Array:
        array = array.astype(dtype or array.dtype)
        return launches.running_sum(array) if array.ndim == 1 else jnp.cumsum(array, axis, array.dtype)

    def cummax(self, array: Array) -> Array:
        return lax.cummax(array, axis=0)

    def sort(self, vector: Array) -> tuple[Array, Array]:
        values, order = lax.sort((vector, self.arange(len(vector))), num_keys=1, is_stable=True)
        return values, order

    def advance(self, position: Array, distance: Any, period: Any) -> Array:
        if isinstance(distance, int) and distance <= period:
            return self.retreat(position, period - distance, period)  # No division is needed.
        return ((_unsigned(position) + _unsigned(distance)) % _unsigned(period)).astype(jnp.int32)

    def retreat(self, position: Array, distance: Any, period: Any) -> Array:
        position = position - distance
        return jnp.where(position < 0, position + period, position)

    def add_up_to(self, count: Array, more: Any, most: Any) -> Array:
        return count + jnp.minimum(more, most - count)

    def count_on(self, count: Array, more: Array) -> Array:
        return self.add_up_to(count, more.astype(jnp.int32), INDEX_LIMIT)

    def divide(self, count: Array, by: Any) -> Array:
        return lax.div(count, jnp.asarray(by, jnp.int32))

    def pack_flags(self, first: Array, second: Array) -> Array:
        return first.astype(jnp.int32) + 2 * second.astype(jnp.int32)

    def next_ids(self, words: Array) -> tuple[Array, Array]:
        return _unsigned(words[:, 0]), words[:, 1]

    def ids_after(self, next_ids: Any, count: Any) -> tuple[Array, Array]:
        low, high = next_ids
        return low + _unsigned(count), high + (low + _unsigned(count) < low)

    def ids_at(self, next_ids: Any, env: Array, age: Array, ok: Array | None) -> Array:
        low, high = (self.pick(word, env) for word in next_ids)
        back = _unsigned(age + 1)
        words = jnp.stack([(low - back).astype(jnp.int32), high - (back > low)], axis=-1)
        return words if ok is None else jnp.where(ok[..., None], words, NULL)

    def ages_of(self, next_ids: Any, words: Array) -> tuple[Array, Array]:
        low, high = self.next_ids(words)
        envs = len(next_ids[0])
        env = jnp.clip(high >> (env_shift(envs) - 32), 0, envs - 1)
        next_low, next_high = (self.pick(word, env) for word in next_ids)
        age = (next_low - low - 1).astype(jnp.int32)
        return env, jnp.where(high == next_high - (low >= next_low), age, -1)

    def pick(self, vector: Array, index: Array) -> Array:
        if len(vector) == 1:
            return jnp.broadcast_to(vector[0], index.shape)
        return vector.at[_unsigned(index)].get(mode="promise_in_bounds")

    def take(self, table: Array, index: Array) -> Array:
        return xla.gather(table, index)

    def put(self, table: Array, index: Array, rows: Array, start: builtins.int = 0) -> Array:
        """`rows` may be only some columns, from `start` on. As an unsigned index, `NOWHERE` is out of range."""
        if table.ndim == 1:
            return self.set_at(table, (index,), rows)
        written = table.at[_unsigned(index), start : start + rows.shape[-1]].set(rows, mode="drop")
        return self.joint.join(table, written, _unsigned(index), rows, start) if self.joint else written

    def erase(self, tables: Tables) -> Tables:
        return tuple(table * 0 for table in tables)  # A product keeps a table's sharding. None holds a NaN.

    def sum_rows(self, level: Array) -> Array:
        return level.sum(axis=1)

    def set_at(self, array: Array, index: tuple[Array, ...], values: Array) -> Array:
        return array.at[tuple(map(_unsigned, index))].set(values, mode="drop")

    def set_largest(self, vector: Array, index: Array, values: Array) -> Array:
        index, values = xla.once(_unsigned(index)), xla.once(values)
        # The first write depends on `values`, which were read from the vector, so XLA need not copy that.
        vector = vector.at[index].set(values, mode="drop")
        vector = vector.at[index].max(jnp.where(values < 0, -jnp.inf, values), mode="drop")
        return vector.at[index].min(jnp.where(values < 0, values, jnp.inf), mode="drop")

    def same_bits(self, one: Array, other: Array, axes: Any) -> Array:
        return xla.all_equal(one, other, tuple(range(axes, one.ndim)))  # Tables hold unsigned words.

    def search(self, totals: Array, values: Array) -> Array:
        # Unrolled, because `jnp.searchsorted` is a loop, or else compares each value with every total.
        totals = xla.once(totals)
        low, length = jnp.zeros(values.shape, jnp.int32), len(totals)
        while length > 1:
            half = length >> 1
            low = jnp.where(self.pick(totals, low + (half - 1)) <= values, low + half, low)
            length -= half
        return xla.once(low)

    def repeat_times(self, count: Any, step: Callable[[Carry], Carry], carry: Carry) -> Carry:
        # The first turn is outside the loop so that, under shard_map, the carry varies as its result does.
        return lax.fori_loop(1, count, lambda _, carry: step(carry), step(carry))

    def can_loop(self) -> builtins.bool:
        return True

    def repeat_while(
        self, wanted: Callable[[Carry], Array], step: Callable[[Any, Carry], Carry], carry: Carry, most: Any
    ) -> Carry:
        # Even one turn is a loop and no `cond`, which under vmap would always run both branches.
        def going_on(state: tuple[Array, Carry]) -> Array:
            return (state[0] < most) & wanted(state[1])

        def turn(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
            return state[0] + 1, step(*state)

        return lax.while_loop(going_on, turn, (jnp.int32(0), carry))[1] if most else carry
