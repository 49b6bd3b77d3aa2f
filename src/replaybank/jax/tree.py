"""JAX's part of the sum tree of `device.samplers.sum_tree`."""

from dataclasses import dataclass

import jax.numpy as jnp

from replaybank.core.records import Array
from replaybank.jax.xla import once

FAN = 16


# Pickles of release 0.1.0 name this class by its module.
@dataclass(frozen=True)
class Priorities:
    """The tree of masses, each slot's priority, the largest so far, and how many bad ones were ignored."""

    levels: tuple[Array, ...]
    values: Array
    largest: Array
    ignored: Array


def choose_child(level: Array, node: Array | None, share: Array) -> Array:
    if node is None:
        children = level[0]
    else:
        # Children first, so that the arithmetic runs along the batch, where it is vectorised.
        index = once(node.astype(jnp.uint32)) * FAN + jnp.arange(FAN, dtype=jnp.uint32)[:, None]
        children = once(level.reshape(-1).at[index].get(mode="promise_in_bounds"))
    running = [children[0]]
    for child in range(1, FAN):
        running.append(running[-1] + children[child])
    # Summed in order, a child without mass repeats the total before it, and so is passed.
    total = running.pop()
    # The value must stay below the total, even if that is 0 or so small that the product rounds up. That is tested
    # here, because with a second test for each child XLA finds the sum worth other threads, which slows a draw.
    value = jnp.where(share * total < total, share * total, jnp.where(total > 0, 0, -1))
    return once(sum((upto <= value).astype(jnp.int32) for upto in running))
