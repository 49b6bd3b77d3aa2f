"""The two rings that JAX users write by hand. All envs add at once, to one ring that stores `next_obs` as well.

The plain ring has an array for each field. The packed one flattens a step into one row of floats, as Brax's queue
does, but wraps around where that queue would roll all of its rows. Neither checks its input or knows of episodes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks import data
from benchmarks.data import LENGTH, WINDOWS
from benchmarks.libraries import jax_loop
from replaybank import Step

PLAIN, PACKED = "plain ring", "Brax-style ring"


class Ring(NamedTuple):
    tables: Any
    head: jax.Array
    size: jax.Array


def add(ring: Ring, rows: Any) -> Ring:
    """Scatter `[env, ...]` rows, which may wrap around the end."""
    envs, capacity = (len(jax.tree.leaves(tree)[0]) for tree in (rows, ring.tables))
    index = (ring.head + jnp.arange(envs)) % capacity
    tables = jax.tree.map(lambda table, new: table.at[index].set(new), ring.tables, rows)
    return Ring(tables, (ring.head + envs) % capacity, jnp.minimum(ring.size + envs, capacity))


def add_slice(ring: Ring, rows: jax.Array) -> Ring:
    """Like `add`, for one table whose length is a multiple of the number of envs."""
    envs, capacity = len(rows), len(ring.tables)
    table = jax.lax.dynamic_update_slice_in_dim(ring.tables, rows, ring.head, axis=0)
    return Ring(table, (ring.head + envs) % capacity, jnp.minimum(ring.size + envs, capacity))


def sample(ring: Ring, key: jax.Array, batch: int) -> Any:
    index = jax.random.randint(key, (batch,), 0, ring.size)
    return jax.tree.map(lambda table: table[index], ring.tables)


def sample_windows(ring: Ring, key: jax.Array, envs: int) -> Any:
    """Draw windows that may cross the ends of episodes, but not the ring's head. An env's rows lie `envs` apart."""
    capacity = len(jax.tree.leaves(ring.tables)[0])
    start = ring.head - ring.size + jax.random.randint(key, (WINDOWS, 1), 0, ring.size - envs * (LENGTH - 1))
    index = (start + envs * jnp.arange(LENGTH)) % capacity
    return jax.tree.map(lambda table: table[index], ring.tables)


def _full(tables: Any, capacity: int) -> Ring:
    """Repeat the rows until they fill a ring."""
    tables = jax.tree.map(lambda rows: jnp.asarray(np.resize(rows, (capacity, *rows.shape[1:]))), tables)
    return Ring(tables, jnp.int32(0), jnp.int32(capacity))


def _rings(
    steps: Step,
    capacity: int,
    fields: Callable[[Step], dict[str, Any]],
    draw: Callable[[Ring, jax.Array], Any],
    check: Callable[[Any], object],
) -> list[jax_loop.Buffer]:
    def buffer(name: str, rows: Any, add: Any, sample: Any) -> jax_loop.Buffer:
        state = _full(rows, capacity - capacity % data.num_envs(steps))
        return jax_loop.Buffer(name, "peer", state, jax.jit(add, donate_argnums=0), jax.jit(sample), check)

    rows, example = fields(data.flat(steps)), fields(data.example(steps))
    plain = buffer(PLAIN, rows, lambda ring, step: add(ring, fields(step)), draw)
    if any(leaf.dtype == np.uint8 for leaf in jax.tree.leaves(example)):
        return [plain]  # Nobody stores images as floats.

    pack, unpack_row = jax.vmap(lambda row: ravel_pytree(row)[0]), ravel_pytree(example)[1]

    def unpack(rows: jax.Array) -> Any:
        return unpack_row(rows) if rows.ndim == 1 else jax.vmap(unpack)(rows)

    packed = buffer(
        PACKED,
        jax.jit(pack)(rows),
        lambda ring, step: add_slice(ring, pack(fields(step))),
        lambda ring, key: unpack(draw(ring, key)),
    )
    return [plain, packed]


def transitions(steps: Step, batch: int, capacity: int | None = None) -> list[jax_loop.Buffer]:
    check = partial(data.expect_transitions, steps=steps, batch=batch)
    return _rings(steps, capacity or steps.reward.size, data.columns, partial(sample, batch=batch), check)


def windows(steps: Step) -> list[jax_loop.Buffer]:
    def fields(step: Step) -> dict[str, Any]:
        return data.row(step) | {"done": data.done(step)}

    def check(got: Any) -> None:
        data.expect(got, fields(data.example(steps)), WINDOWS, LENGTH)

    return _rings(steps, steps.reward.size, fields, partial(sample_windows, envs=data.num_envs(steps)), check)
