"""replaybank on the host, through its public API, with every default and check left on."""

from typing import Any

import numpy as np

import replaybank as rb
from benchmarks import data
from benchmarks.data import BATCH, GAMMA, LENGTH, WINDOWS
from benchmarks.harness import Contender

NAME = "replaybank"


def filled(steps: rb.Step, capacity: int | None = None, **options: Any) -> rb.ReplayBuffer:
    capacity = capacity or steps.reward.size
    buffer = rb.ReplayBuffer(capacity, data.num_envs(steps), seed=0, **options)
    for lap in data.laps(steps, capacity):
        buffer.extend(lap)
    data.expect_size(len(buffer), capacity)
    return buffer


def check(batch: rb.Transitions, steps: rb.Step, size: int) -> None:
    assert batch.mask.all(), "Some rows of the batch are empty."
    as_step = rb.Step(batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated)
    data.expect_transitions(data.columns(as_step), steps, size)


def sample_items(steps: rb.Step, batch: int) -> Contender:
    buffer = rb.ItemBuffer(steps.reward.size, seed=0)
    buffer.extend(data.columns(steps))
    return Contender(
        NAME,
        lambda: buffer.sample(batch),
        "ours",
        check=lambda got: data.expect_transitions(got.data, steps, batch),
    )


def sample(
    steps: rb.Step, batch: int, n_step: int = 1, hindsight: rb.Hindsight | None = None, **options: Any
) -> Contender:
    buffer = filled(steps, **options)
    return Contender(
        NAME,
        lambda: buffer.sample(batch, gamma=GAMMA, n_step=n_step, hindsight=hindsight),
        "ours",
        check=lambda got: check(got, steps, batch),
    )


def add(steps: rb.Step, tape: rb.Step, **options: Any) -> Contender:
    buffer, step = filled(steps, **options), data.looped(data.one_by_one(tape))
    return Contender(
        NAME,
        lambda: buffer.add(step()),
        "ours",
        check=lambda _: data.expect_size(len(buffer), buffer.capacity),
    )


def prioritized(steps: rb.Step, initial: np.ndarray, updates: np.ndarray) -> Contender:
    buffer = rb.ReplayBuffer(steps.reward.size, sampler=rb.Prioritized(data.ALPHA, data.BETA), seed=0)
    buffer.extend(steps, priority=initial)
    update = data.looped(updates)

    def call() -> rb.Transitions:
        batch = buffer.sample(BATCH, gamma=GAMMA)
        buffer.update_priorities(batch.ids, update())
        return batch

    return Contender(NAME, call, "ours", check=lambda got: check(got, steps, BATCH))


def add_and_windows(steps: rb.Step, tape: rb.Step, boundaries: Any) -> Contender:
    buffer = rb.SequenceBuffer(steps.reward.size, seed=0)
    buffer.extend(data.row(steps), done=data.done(steps))
    following = data.looped((data.row(step), data.done(step)) for step in data.one_by_one(tape))

    def call() -> rb.Windows:
        row, done = following()
        buffer.add(row, done=done)
        return buffer.sample(WINDOWS, LENGTH, boundaries)

    like = data.row(data.example(steps))
    return Contender(NAME, call, "ours", check=lambda got: data.expect(got.data, like, WINDOWS, LENGTH))
