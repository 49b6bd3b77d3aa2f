"""replaybank on JAX, through its public API, with every default left on."""

from dataclasses import replace
from functools import partial
from typing import Any

import replaybank.jax as rbx
from benchmarks import data
from benchmarks.data import GAMMA, LENGTH, WINDOWS
from benchmarks.harness import Contender
from benchmarks.libraries import jax_loop, ours
from benchmarks.libraries.ours import NAME
from replaybank import Prioritized, Step, Transitions


def _filled(steps: Step, batch: int, buffer: rbx.ReplayBuffer) -> jax_loop.Buffer:
    state = buffer.init(data.example(steps))
    for lap in data.laps(steps, buffer.capacity):
        state = buffer.extend(state, lap)
    assert buffer.is_full(state)
    return jax_loop.Buffer(
        NAME,
        "ours",
        state,
        buffer.add,
        lambda state, key: buffer.sample(state, key, batch, gamma=GAMMA),
        lambda got: ours.check(got, steps, batch),
    )


def transitions(steps: Step, batch: int, capacity: int | None = None, **options: Any) -> jax_loop.Buffer:
    return _filled(
        steps, batch, rbx.ReplayBuffer(capacity or steps.reward.size, data.num_envs(steps), **options)
    )


def prioritized(steps: Step, batch: int, weighted: bool) -> jax_loop.Buffer:
    buffer = rbx.ReplayBuffer(
        steps.reward.size, data.num_envs(steps), sampler=Prioritized(data.ALPHA, data.BETA)
    )

    def update(state: Any, got: Transitions) -> Any:
        return buffer.update_priorities(
            state, got.ids, jax_loop.new_priorities(got.reward, got.weight, weighted)
        )

    return replace(_filled(steps, batch, buffer), update=update)


def windows(steps: Step, boundaries: Any = "cross") -> jax_loop.Buffer:
    buffer, like = rbx.SequenceBuffer(steps.reward.size, data.num_envs(steps)), data.row(data.example(steps))
    return jax_loop.Buffer(
        NAME,
        "ours",
        buffer.extend(buffer.init(like), data.row(steps), done=data.done(steps)),
        lambda state, step: buffer.add(state, data.row(step), done=data.done(step)),
        lambda state, key: buffer.sample(state, key, WINDOWS, LENGTH, boundaries),
        lambda got: data.expect(got.data, like, WINDOWS, LENGTH),
    )


def prioritized_windows(steps: Step, length: int, period: int) -> jax_loop.Buffer:
    sampler, like = Prioritized(data.ALPHA, data.BETA, period=period), data.row(data.example(steps))
    buffer = rbx.SequenceBuffer(steps.reward.size, data.num_envs(steps), sampler=sampler)

    def update(state: Any, got: rbx.Windows) -> Any:
        priorities = jax_loop.new_priorities(got.data["reward"][:, 0], got.weight, weighted=True)
        return buffer.update_priorities(state, got.start, priorities)

    return jax_loop.Buffer(
        NAME,
        "ours",
        buffer.extend(buffer.init(like), data.row(steps), done=data.done(steps)),
        lambda state, step: buffer.add(state, data.row(step), done=data.done(step)),
        lambda state, key: buffer.sample(state, key, WINDOWS, length),
        lambda got: data.expect(got.data, like, WINDOWS, length),
        update,
    )


def gae(rollout: data.Rollout) -> Contender:
    function = partial(rbx.gae, gamma=GAMMA, gae_lambda=data.GAE_LAMBDA)
    return jax_loop.gae(NAME, "ours", function, rollout.arguments(), rollout)
