"""The experience that every contender is given, and the check of what it gives back."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from optree import tree_leaves, tree_map

from replaybank import Step

T = TypeVar("T")

FULL = 2**20
TENTH = FULL // 10
BATCH = 256
GAMMA = 0.99
GAE_LAMBDA = 0.95
ALPHA, BETA = 0.6, 0.4
WINDOWS, LENGTH = 16, 64
OBS, ACTION = 17, 6
EPISODE_LENGTHS = (200, 500)
MANY_LEAVES = {f"sensor{number:02}": 4 for number in range(16)}
GOAL_LEAVES = {"observation": OBS, "achieved_goal": 3, "desired_goal": 3}


def episodes(size: int, envs: int | None = None, obs: int | Mapping[str, int] = OBS, seed: int = 0) -> Step:
    """Make `size` steps of random floats, `[time, env, ...]`, with no env axis if `envs` is None.

    Within an episode `obs` is the previous `next_obs`. Episodes end at different times in each env, half
    of them by truncation. The last step ends one too, so the steps can be played in a loop.
    """
    rng = np.random.default_rng(seed)
    shape = (size // (envs or 1), envs or 1)
    ends = rng.integers(*EPISODE_LENGTHS, (shape[0] // EPISODE_LENGTHS[0] + 1, shape[1])).cumsum(axis=0)
    done = np.zeros(shape, bool)
    done[np.minimum(ends, shape[0]) - 1, np.arange(shape[1])] = True
    terminated = done & (rng.random(shape) < 0.5)

    def following(now: np.ndarray) -> np.ndarray:
        after = np.roll(now, -1, axis=0)
        after[done] = rng.random(after[done].shape, np.float32)
        return after

    now = tree_map(lambda width: rng.random((*shape, width), np.float32), obs)
    action, reward = rng.random((*shape, ACTION), np.float32), rng.random(shape, np.float32)
    steps = Step(now, action, reward, tree_map(following, now), terminated, done & ~terminated)
    return steps if envs else tree_map(lambda leaf: leaf[:, 0], steps)


def tape(envs: int | None = None, obs: int | Mapping[str, int] = OBS) -> Step:
    """Make the steps that a timed `add` plays in a loop."""
    return episodes(512 * (envs or 1), envs, obs, seed=1)


def simulator_tape(envs: int, length: int = 32) -> Step:
    """Make a short loop of steps with the sizes of a legged robot's: 48 + 120 observation floats, and 12 of action.

    The first step follows from the last, so episodes end as seldom as in `episodes`, not once in every lap.
    """
    rng, shape = np.random.default_rng(1), (length, envs)
    done = rng.random(shape) < 1 / np.mean(EPISODE_LENGTHS)
    done &= (
        done.cumsum(axis=0) == 1
    )  # A second end would recur in every lap, as an endless run of short episodes.
    terminated = done & (rng.random(shape) < 0.5)
    obs = {name: rng.random((*shape, width), np.float32) for name, width in (("policy", 48), ("critic", 120))}
    next_obs = tree_map(lambda now: np.roll(now, -1, axis=0) + done[..., None], obs)
    action, reward = rng.random((*shape, 12), np.float32), rng.random(shape, np.float32)
    return Step(obs, action, reward, next_obs, terminated, done & ~terminated)


def breakout(size: int) -> Step:
    return atari("breakout", size)


def atari(game: str, size: int) -> Step:
    """Play whole games at random until there are `size` steps of uint8 `[4, 84, 84]` stacks."""
    from ale_py.vector_env import AtariVectorEnv

    env = AtariVectorEnv(game, num_envs=1)
    rng = np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    steps, over = [], False
    while len(steps) < size or not over:
        action = rng.integers(env.single_action_space.n, size=1)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        # The step after a game's end only resets the env.
        if not over:
            steps.append(Step(obs, action, reward.astype(np.float32), next_obs, terminated, truncated))
        obs, over = next_obs, bool(terminated[0] or truncated[0])
    env.close()
    return tree_map(lambda *leaves: np.concatenate(leaves), *steps)


def laps(steps: Step, capacity: int) -> Iterable[Step]:
    """Repeat `steps` until they make `capacity`, for recordings shorter than a buffer."""
    length, total = len(steps.reward), capacity // (num_envs(steps) or 1)
    for start in range(0, total, length):
        yield part(steps, slice(total - start))


def part(tree: T, index: Any) -> T:
    return tree_map(lambda leaf: leaf[index], tree)


def num_envs(steps: Step) -> int | None:
    return steps.reward.shape[1] if steps.reward.ndim == 2 else None


def example(steps: Step) -> Step:
    """One step, with no time or env axis."""
    return part(steps, (0,) * steps.reward.ndim)


def done(steps: Step) -> Any:
    return steps.terminated | steps.truncated


def flat(steps: Step) -> Step:
    """Merge the time and env axes."""
    return tree_map(lambda leaf: leaf.reshape(-1, *leaf.shape[steps.reward.ndim :]), steps)


def columns(steps: Step) -> dict[str, Any]:
    """The five fields of a transition as a flat dict. Dict observations give `obs_KEY` and `next_obs_KEY`."""
    fields = {"action": steps.action, "reward": steps.reward, "terminated": steps.terminated}
    for name, value in (("obs", steps.obs), ("next_obs", steps.next_obs)):
        fields |= {f"{name}_{key}": value[key] for key in value} if isinstance(value, dict) else {name: value}
    return fields


def row(steps: Step) -> dict[str, Any]:
    """What a sequence buffer stores of a step, besides `done`. The next row holds the next observation."""
    return {"obs": steps.obs, "action": steps.action, "reward": steps.reward, "terminated": steps.terminated}


def one_by_one(steps: Step) -> list[Step]:
    """Split along time. As from Gymnasium, a single env's reward and flags are Python scalars."""
    split = [part(steps, time) for time in range(len(steps.reward))]
    return [tree_map(lambda leaf: leaf if leaf.ndim else leaf.item(), step) for step in split]


def looped(values: Iterable[T]) -> Callable[[], T]:
    """Prepare all the values now, and return a function that gives them in turn, for ever."""
    return itertools.cycle(list(values)).__next__


def priorities(shape: int | tuple[int, ...]) -> np.ndarray:
    """Make float32 priorities with the long tail of TD errors."""
    return np.random.default_rng(2).exponential(size=shape).astype(np.float32) + 1e-3


def goal_reward(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """The sparse reward of the Fetch tasks."""
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


class Rollout(NamedTuple):
    """The input of GAE, `[time, env]`. `values` has one more row. The peers know of no truncation."""

    reward: np.ndarray
    values: np.ndarray
    terminated: np.ndarray

    @classmethod
    def make(cls, length: int, envs: int) -> "Rollout":
        rng = np.random.default_rng(0)
        reward, values = rng.random((length, envs), np.float32), rng.random((length + 1, envs), np.float32)
        return cls(reward, values, rng.random((length, envs)) < 1 / np.mean(EPISODE_LENGTHS))

    def arguments(self) -> tuple[np.ndarray, ...]:
        """What our `gae` takes."""
        return self.reward, self.values[:-1], self.values[1:], self.terminated, np.zeros_like(self.terminated)

    def check(self, got: Sequence[Any]) -> None:
        """Raise unless `got` is the advantages and returns that the textbook's loop gives."""
        advantage = np.zeros(self.values.shape)
        for time in reversed(range(len(self.reward))):
            ahead = (
                GAMMA * ~self.terminated[time] * (self.values[time + 1] + GAE_LAMBDA * advantage[time + 1])
            )
            advantage[time] = self.reward[time] + ahead - self.values[time]
        np.testing.assert_allclose(got, [advantage[:-1], (advantage + self.values)[:-1]], atol=1e-3)


def nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree))


def expect(got: Mapping[str, Any], like: Mapping[str, Any], *lead: int) -> None:
    """Raise unless each field of `like` is in `got`, with the axes `lead` in front, and holds data.

    A scalar may come back as a column, and a flag in any dtype.
    """
    for name, one in like.items():
        value, shape = np.asarray(got[name]), (*lead, *np.shape(one))
        if value.shape != shape and (np.ndim(one) or value.shape != (*lead, 1)):
            raise AssertionError(f"{name}: expected shape {shape}, got {value.shape}.")
        if np.ndim(one) and (value.dtype != one.dtype or not value.any()):
            raise AssertionError(f"{name}: expected {one.dtype} data, got {value.dtype} up to {value.max()}.")


def expect_transitions(got: Mapping[str, Any], steps: Step, batch: int) -> None:
    """Raise unless `got` is a batch of the `columns` of such steps."""
    expect(got, columns(example(steps)), batch)


def expect_size(size: int, capacity: int) -> None:
    if size != capacity:
        raise AssertionError(f"Expected a full buffer of {capacity} steps, got {size}.")
