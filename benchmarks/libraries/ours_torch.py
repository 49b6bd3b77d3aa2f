"""replaybank on PyTorch, through its public API, with every default and check left on."""

from collections.abc import Iterator
from typing import Any

import torch

import replaybank.torch as rbt
from benchmarks import data
from benchmarks.data import BATCH, GAE_LAMBDA, GAMMA, LENGTH, WINDOWS
from benchmarks.libraries import torch_loop

NAME = "replaybank"


def _check(got: rbt.Transitions, steps: rbt.Step, batch: int) -> None:
    assert got.mask.all(), "Some rows of the batch are empty."
    as_step = rbt.Step(got.obs, got.action, got.reward, got.next_obs, got.terminated)
    torch_loop.expect(data.columns(as_step), data.columns(data.example(steps)), batch)


def transitions(
    tape: rbt.Step, slots: int, batch: int, draws: int, n_step: int, episode_length: int | None = None
) -> torch_loop.Buffer:
    envs = data.num_envs(tape)
    buffer = rbt.ReplayBuffer(slots * (envs or 1), envs, episode_length=episode_length, seed=0)
    for lap in torch_loop.laps(tape, slots):
        buffer.extend(lap)
    data.expect_size(len(buffer), buffer.capacity)

    def iteration(step: rbt.Step) -> list[Any]:
        buffer.add(step)
        return [buffer.sample(batch, gamma=GAMMA, n_step=n_step) for _ in range(draws)]

    inputs = torch_loop.one_by_one(tape)
    return torch_loop.Buffer(
        NAME, inputs, iteration, lambda got: _check(got, tape, batch), "ours", buffer.nbytes, small=not envs
    )


def windows(steps: rbt.Step, tape: rbt.Step, adding: bool) -> torch_loop.Buffer:
    buffer = rbt.SequenceBuffer(len(steps.reward), seed=0)
    buffer.extend(data.row(steps), done=data.done(steps))

    def iteration(row_and_done: tuple[Any, torch.Tensor]) -> list[Any]:
        if adding:
            buffer.add(row_and_done[0], done=row_and_done[1])
        return [buffer.sample(WINDOWS, LENGTH, "within")]

    def check(got: rbt.Windows) -> None:
        assert got.mask.all(), "Some windows are empty or padded."
        torch_loop.expect(got.data, data.row(data.example(steps)), WINDOWS, LENGTH)

    inputs = [(data.row(step), data.done(step)) for step in torch_loop.one_by_one(tape)]
    return torch_loop.Buffer(NAME, inputs, iteration, check, "ours")


def prioritized(steps: rbt.Step, initial: torch.Tensor, updates: torch.Tensor) -> torch_loop.Buffer:
    buffer = rbt.ReplayBuffer(len(steps.reward), sampler=rbt.Prioritized(data.ALPHA, data.BETA), seed=0)
    buffer.extend(steps, priority=initial)

    def iteration(priorities: torch.Tensor) -> list[Any]:
        batch = buffer.sample(BATCH, gamma=GAMMA)
        buffer.update_priorities(batch.ids, priorities)
        return [batch]

    return torch_loop.Buffer(NAME, list(updates), iteration, lambda got: _check(got, steps, BATCH), "ours")


def rollouts(
    tape: rbt.Step, length: int, epochs: int, batches: int, episode_length: int, copy: bool = False
) -> torch_loop.Learner:
    envs, following = data.num_envs(tape), data.looped(torch_loop.one_by_one(tape))
    buffer = rbt.RolloutBuffer(length, envs, episode_length=episode_length)
    deal = rbt.minibatches if copy else buffer.minibatches

    def critic(obs: dict[str, torch.Tensor]) -> torch.Tensor:
        return obs["critic"][:, 0]

    def learn() -> Iterator[rbt.Batch]:
        for _ in range(length):
            step = following()
            buffer.add(step, value=critic(step.obs))
        rollout = buffer.finish(critic, gamma=GAMMA, gae_lambda=GAE_LAMBDA, copy=copy, next_obs=copy)
        for _ in range(epochs):
            yield from deal(rollout, length * envs // batches)

    def fields(got: rbt.Batch) -> dict[str, torch.Tensor]:
        assert got.mask.all(), "Some steps were masked out."
        return {**got.data.steps.obs, "action": got.data.steps.action, "advantage": got.data.advantage}

    return torch_loop.Learner(NAME, learn, fields, lambda: buffer.nbytes, "ours")
