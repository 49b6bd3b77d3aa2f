"""The compiled loop in which every JAX contender runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import data
from benchmarks.harness import Contender, Role
from replaybank import Step


@dataclass
class Buffer:
    """A full JAX buffer, behind one interface.

    Attributes:
        add: `(state, step) -> state`, with one `Step` of all envs.
        sample: `(state, key) -> batch`.
        check: Raises if a batch is wrong.
        update: `(state, batch) -> state`, to write priorities back.
    """

    name: str
    role: Role
    state: Any
    add: Callable[[Any, Step], Any]
    sample: Callable[[Any, jax.Array], Any]
    check: Callable[[Any], object]
    update: Callable[[Any, Any], Any] = lambda state, batch: state


def new_priorities(reward: jax.Array, weight: jax.Array, weighted: bool) -> jax.Array:
    """Stand in for TD errors: like them, these depend on the batch.

    Unless they depend on its weights too, XLA on a CPU cannot order the read of Flashbax's sum tree before
    the write, and copies the tree in every iteration. `weighted` is therefore its fastest form.
    """
    return jnp.abs(reward * weight if weighted else reward) + 1e-3


def in_scan(buffer: Buffer, tape: Step, iterations: int = 128, sample_first: bool = False) -> Contender:
    """Add, sample and update in a `scan` whose state is donated.

    The whole batch is part of the carry and is returned. XLA must therefore write out every leaf in every
    iteration, as for a learner, and nothing is spent on reducing it.
    """
    tape = jax.device_put(tape)

    @partial(jax.jit, donate_argnums=0)
    def loop(carried: tuple[Any, ...], tape: Step) -> tuple[Any, ...]:
        def iteration(carry: tuple[Any, ...], key: jax.Array) -> tuple[tuple[Any, ...], None]:
            state, time, _ = carry
            step = jax.tree.map(lambda leaf: leaf[time], tape)
            if sample_first:
                batch = buffer.sample(state, key)
                state = buffer.add(state, step)
            else:
                state = buffer.add(state, step)
                batch = buffer.sample(state, key)
            return (buffer.update(state, batch), (time + 1) % len(tape.reward), batch), None

        key, *carry = carried
        keys = jax.random.split(key, iterations + 1)
        return keys[0], *jax.lax.scan(iteration, tuple(carry), keys[1:])[0]

    key = jax.random.key(0)
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(buffer.sample, buffer.state, key))
    carried = (key, buffer.state, jnp.zeros((), jnp.int32), empty)

    def call() -> Any:
        nonlocal carried
        carried = jax.block_until_ready(loop(carried, tape))
        return carried[-1]

    return Contender(buffer.name, call, buffer.role, check=buffer.check, repeats=iterations)


def from_python(buffer: Buffer, tape: Step) -> Contender:
    """Add and sample as two calls from Python, and wait for the batch."""
    step = data.looped(jax.device_put(data.one_by_one(tape)))
    key = data.looped(jax.random.split(jax.random.key(0), 4096))

    def call() -> Any:
        buffer.state = buffer.add(buffer.state, step())
        return jax.block_until_ready(buffer.sample(buffer.state, key()))

    return Contender(buffer.name, call, buffer.role, check=buffer.check)


def floor(item_bytes: int, batch: int, stored_bytes: int) -> Contender:
    """Copy a batch's bytes in one piece from a moving place, in a `scan` that adds nothing."""
    size, stored, iterations = item_bytes * batch // 4, stored_bytes // 4, 128
    memory = jnp.ones(stored + size, jnp.uint32)
    starts = data.looped(jax.random.randint(jax.random.key(0), (64, iterations), 0, stored))

    @jax.jit
    def loop(memory: jax.Array, starts: jax.Array) -> jax.Array:
        def iteration(_: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
            return jax.lax.dynamic_slice_in_dim(memory, start, size), None

        return jax.lax.scan(iteration, memory[:size], starts)[0]

    return Contender(
        "bare copy", lambda: loop(memory, starts()).block_until_ready(), "floor", repeats=iterations
    )


def gae(name: str, role: Role, function: Callable[..., Any], arrays: Any, rollout: data.Rollout) -> Contender:
    """One jitted call, on arrays that are already on the device."""
    compiled, arrays = jax.jit(function), jax.device_put(arrays)
    return Contender(name, lambda: jax.block_until_ready(compiled(*arrays)), role, check=rollout.check)
