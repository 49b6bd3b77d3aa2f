"""Stable-Baselines3 with its defaults, on the CPU. Its samples are tensors: it offers no other kind."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from optree import tree_map
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks import data
from benchmarks.data import BATCH
from benchmarks.harness import Contender, Figure
from replaybank import Step

NAME = "SB3"


def _space(value: Any) -> spaces.Space:
    if isinstance(value, dict):
        return spaces.Dict({key: _space(leaf) for key, leaf in value.items()})
    return spaces.Box(0, 255, value.shape, value.dtype) if value.shape else spaces.Discrete(4)


def _empty(kind: type, steps: Step, capacity: int, **options: Any) -> Any:
    one, envs = data.example(steps), data.num_envs(steps) or 1
    return kind(capacity, _space(one.obs), _space(one.action), device="cpu", n_envs=envs, **options)


def _arrays(buffer: ReplayBuffer) -> Step:
    return Step(
        buffer.observations,
        buffer.actions,
        buffer.rewards,
        buffer.next_observations,
        buffer.dones,
        buffer.timeouts,
    )


def filled(steps: Step, kind: type | None = None, **options: Any) -> ReplayBuffer:
    kind = kind or (DictReplayBuffer if isinstance(steps.obs, dict) else ReplayBuffer)
    buffer = _empty(kind, steps, steps.reward.size, **options)
    # SB3's `extend` is a Python loop over `add`, so the arrays are set to what that would leave.
    values = steps._replace(terminated=data.done(steps))
    tree_map(lambda array, value: np.copyto(array, value.reshape(array.shape)), _arrays(buffer), values)
    buffer.full = True
    return buffer


def _for_add(step: Step) -> tuple[Any, ...]:
    """Give a step the form in which a `VecEnv` delivers it."""
    if np.ndim(step.reward) == 0:
        step = tree_map(lambda leaf: np.asarray(leaf)[None], step)
    infos = [{"TimeLimit.truncated": flag} for flag in step.truncated.tolist()]
    return step.obs, step.next_obs, step.action, step.reward.astype(np.float32), data.done(step), infos


def _sampler(buffer: ReplayBuffer, steps: Step, batch: int) -> Contender:
    def check(got: Any) -> None:
        as_step = Step(got.observations, got.actions, got.rewards, got.next_observations, got.dones)
        data.expect_transitions(data.columns(as_step), steps, batch)

    return Contender(NAME, lambda: buffer.sample(batch), check=check)


def sample(steps: Step, batch: int) -> Contender:
    return _sampler(filled(steps), steps, batch)


def sample_repeated(steps: Step, batch: int, capacity: int) -> Contender:
    """Like `sample`, for a recording of one env that is repeated to fill `capacity`."""
    buffer, start = _empty(ReplayBuffer, steps, capacity), 0
    for lap in data.laps(steps._replace(terminated=data.done(steps)), capacity):
        for array, value in zip(_arrays(buffer)[:6], lap, strict=False):
            rows = array[start : start + len(value)]
            rows[:] = value.reshape(rows.shape)
        start += len(lap.reward)
    buffer.full = True
    return _sampler(buffer, steps, batch)


def sample_n_step(steps: Step, batch: int, n_step: int) -> Contender:
    return _sampler(filled(steps, NStepReplayBuffer, n_steps=n_step, gamma=data.GAMMA), steps, batch)


def add(steps: Step, tape: Step) -> Contender:
    buffer, arguments = filled(steps), data.looped(map(_for_add, data.one_by_one(tape)))
    return Contender(NAME, lambda: buffer.add(*arguments()))


class _GoalEnv(gymnasium.Env):
    """The HER buffer asks an env for its rewards, and for nothing else."""

    def __init__(self, one: Step) -> None:
        self.observation_space, self.action_space = _space(one.obs), _space(one.action)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return data.goal_reward(achieved, desired)


def sample_hindsight(steps: Step) -> Contender:
    # Its defaults match ours: "future" goals for 4 rows in 5. `copy_info_dict`, which is slow, stays off.
    env = DummyVecEnv([lambda: _GoalEnv(data.example(steps))])
    buffer = _empty(HerReplayBuffer, steps, steps.reward.size, env=env)
    # Only `add` keeps its table of episodes.
    for time in range(len(steps.reward)):
        buffer.add(*_for_add(data.part(steps, time)))
    return _sampler(buffer, steps, BATCH)


def bytes_per_step(steps: Step, capacity: int, **options: Any) -> Figure:
    """Its arrays have their final size from the start, so it need not be filled."""
    buffer = _empty(ReplayBuffer, steps, capacity, **options)
    held = sum(value.nbytes for value in vars(buffer).values() if isinstance(value, np.ndarray))
    return Figure(NAME, [held / capacity])
