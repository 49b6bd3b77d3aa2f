"""rlox's Rust buffers, called directly, with inputs already in the dtypes and order that they take."""

import itertools
from typing import Any

import numpy as np
import rlox

from benchmarks import data
from benchmarks.data import ACTION, BATCH, OBS
from benchmarks.harness import Contender
from replaybank import Step

NAME = "rlox"


def _for_push_batch(steps: Step) -> tuple[np.ndarray, ...]:
    flags = steps.terminated.astype(np.uint8), steps.truncated.astype(np.uint8)
    return tuple(field.ravel() for field in (steps.obs, steps.next_obs, steps.action, steps.reward, *flags))


def filled(steps: Step) -> rlox.ReplayBuffer:
    buffer = rlox.ReplayBuffer(steps.reward.size, OBS, ACTION)
    buffer.push_batch(*_for_push_batch(steps))
    data.expect_size(len(buffer), steps.reward.size)
    return buffer


def _check(got: dict[str, Any], steps: Step, batch: int) -> None:
    data.expect_transitions(got | {"action": got["actions"], "reward": got["rewards"]}, steps, batch)


def sample(steps: Step, batch: int) -> Contender:
    # Its docs advise the step counter as the seed. A fixed one would draw the same cached rows every time.
    buffer, seed = filled(steps), itertools.count().__next__
    return Contender(NAME, lambda: buffer.sample(batch, seed()), check=lambda got: _check(got, steps, batch))


def add(steps: Step, tape: Step) -> Contender:
    buffer, split = filled(steps), data.one_by_one(tape)
    if data.num_envs(tape):
        push, arguments = buffer.push_batch, data.looped(map(_for_push_batch, split))
    else:
        push = buffer.push
        arguments = data.looped(
            (s.obs, s.action, s.reward, s.terminated, s.truncated, s.next_obs) for s in split
        )
    return Contender(NAME, lambda: push(*arguments()))


def prioritized(steps: Step, initial: np.ndarray, updates: np.ndarray) -> Contender:
    buffer = rlox.PrioritizedReplayBuffer(steps.reward.size, OBS, ACTION, data.ALPHA, data.BETA)
    scalars = steps.reward.tolist(), steps.terminated.tolist(), steps.truncated.tolist()
    # This buffer has no bulk write.
    for arguments in zip(steps.obs, steps.action, *scalars, steps.next_obs, initial.tolist(), strict=True):
        buffer.push(*arguments)
    seed, update = itertools.count().__next__, data.looped(updates.astype(np.float64))

    def call() -> dict[str, Any]:
        batch = buffer.sample(BATCH, seed())
        buffer.update_priorities(batch["indices"], update())
        return batch

    return Contender(NAME, call, check=lambda got: _check(got, steps, BATCH))


def gae(rollout: data.Rollout, dtype: type) -> Contender:
    """rlox takes and gives env after env. The transposes that a time-first caller needs are not timed."""
    function = rlox.compute_gae_batched_f32 if dtype is np.float32 else rlox.compute_gae_batched
    length, envs = rollout.reward.shape
    fields = rollout.reward, rollout.values[:-1], rollout.terminated, rollout.values[-1]
    arrays = [field.T.astype(dtype).ravel() for field in fields]
    return Contender(
        f"rlox, {dtype.__name__}",
        lambda: function(*arrays, length, data.GAMMA, data.GAE_LAMBDA),
        check=lambda got: rollout.check([array.reshape(envs, length).T for array in got]),
    )
