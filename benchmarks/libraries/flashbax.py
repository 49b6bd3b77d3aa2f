"""Flashbax, used as its README advises: under `jit`, with the state donated.

It stores each observation once and reads the next one from the following row. That loses an episode's
final observation, which ours keeps, so it does a little less work.
"""

from functools import partial
from typing import Any

import flashbax as fbx
import jax
import jax.numpy as jnp

from benchmarks import data
from benchmarks.data import LENGTH, WINDOWS
from benchmarks.libraries import jax_loop
from replaybank import Step

NAME = "Flashbax"


def _row(step: Step) -> dict[str, Any]:
    return data.row(step) | {"truncated": step.truncated}


def _options(steps: Step, batch: int) -> dict[str, Any]:
    envs = data.num_envs(steps)
    return {"min_length": envs, "sample_batch_size": batch, "add_batch_size": envs}


def _fill(buffer: Any, steps: Step, capacity: int) -> Any:
    """Fill a buffer that takes sequences, `[env, time]`."""
    state = buffer.init(jax.tree.map(jnp.asarray, _row(data.example(steps))))
    add = jax.jit(buffer.add, donate_argnums=0)
    for lap in data.laps(steps, capacity):
        state = add(state, jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), _row(lap)))
    assert state.is_full
    return state


def _check(pair: Any, steps: Step, batch: int) -> None:
    first = pair.first
    as_step = Step(first["obs"], first["action"], first["reward"], pair.second["obs"], first["terminated"])
    data.expect_transitions(data.columns(as_step), steps, batch)


def transitions(steps: Step, batch: int, capacity: int | None = None) -> jax_loop.Buffer:
    capacity = capacity or steps.reward.size
    options = _options(steps, batch)
    buffer = fbx.make_flat_buffer(capacity, **options)
    return jax_loop.Buffer(
        NAME,
        "peer",
        _fill(fbx.make_flat_buffer(capacity, add_sequences=True, **options), steps, capacity),
        jax.jit(lambda state, step: buffer.add(state, _row(step)), donate_argnums=0),
        jax.jit(buffer.sample),
        lambda got: _check(got.experience, steps, batch),
    )


def _with_weights(buffer: Any, state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
    """Draw a batch. Ours returns importance weights, and Flashbax leaves them to the caller."""
    got = buffer.sample(state, key)
    weight = got.probabilities**-data.BETA
    return got, weight / weight.max()


def prioritized(steps: Step, batch: int, device: str, weighted: bool) -> jax_loop.Buffer:
    capacity = steps.reward.size
    # `device` picks the sum tree code that Flashbax tuned for it.
    options = _options(steps, batch) | {"priority_exponent": data.ALPHA, "device": device}
    buffer = fbx.make_prioritised_flat_buffer(capacity, **options)

    def update(state: Any, sampled: tuple[Any, jax.Array]) -> Any:
        got, weight = sampled
        priorities = jax_loop.new_priorities(got.experience.first["reward"], weight, weighted)
        return buffer.set_priorities(state, got.indices, priorities)

    return jax_loop.Buffer(
        NAME,
        "peer",
        _fill(fbx.make_prioritised_flat_buffer(capacity, add_sequences=True, **options), steps, capacity),
        lambda state, step: buffer.add(state, _row(step)),
        partial(_with_weights, buffer),
        lambda sampled: _check(sampled[0].experience, steps, batch),
        update,
    )


def windows(steps: Step) -> jax_loop.Buffer:
    time, envs = steps.reward.shape
    # With `period=1` a window may start anywhere, as with our "cross".
    buffer = fbx.make_trajectory_buffer(
        envs, WINDOWS, LENGTH, period=1, min_length_time_axis=time, max_length_time_axis=time
    )
    return jax_loop.Buffer(
        NAME,
        "peer",
        _fill(buffer, steps, steps.reward.size),
        lambda state, step: buffer.add(state, jax.tree.map(lambda leaf: leaf[:, None], _row(step))),
        buffer.sample,
        lambda got: data.expect(got.experience, _row(data.example(steps)), WINDOWS, LENGTH),
    )


def prioritized_windows(steps: Step, length: int, period: int, device: str) -> jax_loop.Buffer:
    """Its period counts slots, and so takes no notice of episodes. It keeps a whole number of periods."""
    steps = data.part(steps, slice(len(steps.reward) // period * period))
    time, envs = steps.reward.shape
    buffer = fbx.make_prioritised_trajectory_buffer(
        envs,
        WINDOWS,
        length,
        period,
        length,
        max_length_time_axis=time,
        priority_exponent=data.ALPHA,
        device=device,
    )

    def update(state: Any, sampled: tuple[Any, jax.Array]) -> Any:
        got, weight = sampled
        priorities = jax_loop.new_priorities(got.experience["reward"][:, 0], weight, weighted=True)
        return buffer.set_priorities(state, got.indices, priorities)

    return jax_loop.Buffer(
        NAME,
        "peer",
        _fill(buffer, steps, steps.reward.size),
        lambda state, step: buffer.add(state, jax.tree.map(lambda leaf: leaf[:, None], _row(step))),
        partial(_with_weights, buffer),
        lambda sampled: data.expect(sampled[0].experience, _row(data.example(steps)), WINDOWS, length),
        update,
    )
