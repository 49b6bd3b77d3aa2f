"""replaybank on JAX, through its public API, with every default left on."""

from functools import partial
from typing import Any

import replaybank.jax as rbx
from benchmarks import data
from benchmarks.data import GAMMA, LENGTH, WINDOWS
from benchmarks.harness import Contender
from benchmarks.libraries import jax_loop, ours
from benchmarks.libraries.ours import NAME
from replaybank import Prioritized, Step


def transitions(
    steps: Step, batch: int, capacity: int | None = None, prioritized: bool = False, **options: Any
) -> jax_loop.Buffer:
    capacity = capacity or steps.reward.size
    if prioritized:
        options["sampler"] = Prioritized(data.ALPHA, data.BETA)
    buffer = rbx.ReplayBuffer(capacity, data.num_envs(steps), **options)
    state = buffer.init(data.example(steps))
    for lap in data.laps(steps, capacity):
        state = buffer.extend(state, lap)
    assert buffer.is_full(state)
    contender = jax_loop.Buffer(
        NAME,
        "ours",
        state,
        buffer.add,
        lambda state, key: buffer.sample(state, key, batch, gamma=GAMMA),
        lambda got: ours.check(got, steps, batch),
    )
    if prioritized:
        contender.update = lambda state, got: buffer.update_priorities(
            state, got.ids, jax_loop.new_priorities(got.reward)
        )
    return contender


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


def gae(rollout: data.Rollout) -> Contender:
    function = partial(rbx.gae, gamma=GAMMA, gae_lambda=data.GAE_LAMBDA)
    return jax_loop.gae(NAME, "ours", function, rollout.arguments(), rollout)
