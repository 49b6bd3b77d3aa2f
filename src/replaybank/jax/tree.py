"""A sum tree of float32 masses.

A tree is a tuple of levels, leaves first. A level is `[nodes, FAN]`: each row holds the children of one node of
the level above, and the last level has one row. A draw takes a fresh number at every level, so float32 need only
tell sixteen siblings apart.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from replaybank.core.records import Array
from replaybank.jax.fusion import once

FAN = 16
Levels = tuple[Array, ...]


@dataclass(frozen=True)
class Priorities:
    """The tree of masses, each slot's priority, the largest so far, and how many bad ones were ignored."""

    levels: Levels
    values: Array
    largest: Array
    ignored: Array


def _as_level(masses: Array) -> Array:
    return jnp.pad(masses, (0, -len(masses) % FAN)).reshape(-1, FAN)


def build(masses: Array) -> Levels:
    levels = [_as_level(masses)]
    while len(levels[-1]) > 1:
        levels.append(_as_level(levels[-1].sum(axis=1)))
    return tuple(levels)


def total(levels: Levels) -> Array:
    return levels[-1].sum()


def masses(levels: Levels, leaves: Array) -> Array:
    return levels[0].reshape(-1).at[leaves.astype(jnp.uint32)].get(mode="promise_in_bounds")


def assign(levels: Levels, leaves: Array, keep: Array, masses: Array) -> Levels:
    """Set the masses of flat `leaves` where `keep` is True. Repeated leaves must have equal masses."""
    nodes = once(jnp.where(keep, leaves.astype(jnp.uint32), np.uint32(levels[0].size)))
    changed = [levels[0].at[nodes // FAN, nodes % FAN].set(masses, mode="drop")]
    for level in levels[1:]:
        # Parents are summed afresh: adding differences drifts until empty slots have mass.
        below, nodes = changed[-1], nodes // FAN
        if len(below) <= 2 * len(nodes):
            changed.append(_as_level(below.sum(axis=1)))
        else:
            nodes = jnp.minimum(nodes, len(below) - 1)
            sums = below.at[nodes].get(mode="promise_in_bounds").sum(axis=1)
            changed.append(level.at[nodes // FAN, nodes % FAN].set(sums, mode="promise_in_bounds"))
    return tuple(changed)


def descend(levels: Levels, shares: Array) -> Array:
    """Draw leaves by mass, from `[levels, ...]` numbers in [0, 1). Leaf 0 if there is no mass."""
    node = jnp.zeros(shares.shape[1:], jnp.uint32)
    for level, share in zip(reversed(levels), shares, strict=True):
        # Children first, so that the arithmetic runs along the batch, where it is vectorised.
        child = jnp.arange(FAN, dtype=jnp.uint32).reshape(FAN, *[1] * node.ndim)
        children = once(level.reshape(-1).at[node * FAN + child].get(mode="promise_in_bounds"))
        node = once(node * FAN + _choose(children, share))
    return node.astype(jnp.int32)


def _choose(children: Array, share: Array) -> Array:
    running = [children[0]]
    for child in range(1, FAN):
        running.append(running[-1] + children[child])
    # Summed in order, a child without mass repeats the total before it, and so is passed. The second test
    # stops at the last child with mass, should the product round up.
    value = share * running[-1]
    return sum(((upto <= value) & (upto < running[-1])).astype(jnp.uint32) for upto in running[:-1])
