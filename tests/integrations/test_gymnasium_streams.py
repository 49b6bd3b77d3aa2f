"""Real envs through Stepper and ReplayBuffer, compared bit for bit with a plain log."""

import functools

import ale_py
import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation, MaxAndSkipObservation, TransformObservation
from support import HOST, JAX, assert_same, stack, take

import replaybank as rb
from replaybank.integrations.gymnasium import Stepper

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")
gymnasium.register_envs(ale_py)
ENVS = 2


def logged(obs, action, reward, next_obs, terminated, truncated):
    obs, next_obs = np.array(obs), np.array(next_obs)
    return rb.Step(
        obs, np.int32(action), np.float32(reward), next_obs, np.bool_(terminated), np.bool_(truncated)
    )


class Log(gymnasium.Wrapper):
    """Notes each step inside the vector env, where no autoreset can get at it."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        self.obs = np.array(obs)
        return obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.steps.append(logged(self.obs, action, reward, obs, terminated, truncated))
        self.obs = np.array(obs)
        return obs, reward, terminated, truncated, info


def cartpole():
    return Log(gymnasium.make("CartPole-v1", max_episode_steps=16))


def breakout():
    env = MaxAndSkipObservation(gymnasium.make("ALE/Breakout-v5", obs_type="grayscale", frameskip=1))
    env = TransformObservation(
        env, lambda obs: obs[34:202:2, 38:122], gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    )
    return Log(FrameStackObservation(gymnasium.wrappers.TimeLimit(env, 20), 4))


def play(env, count):
    """Return the (step, mask) pairs of `count` random actions."""
    env.reset(seed=0)
    env.env.action_space.seed(0)
    return [env.step(np.int32(env.env.action_space.sample())) for _ in range(count)]


def check(env, played, logs, **options):
    """Both runtimes must hold the newest 48 steps of each env's log, and give their transitions."""
    expected = stack([step for log in logs for step in log[-48:]])
    assert all(len(log) > 48 for log in logs)
    assert (expected.terminated | expected.truncated).sum() >= len(logs)
    for runtime in (HOST, JAX):
        example = env.example()._replace(action=np.int32(0))
        buffer = runtime.ReplayBuffer(48 * len(logs), env.num_envs, example=example, **options)
        for step, mask in played:
            buffer.add(step, mask)
        assert_same(buffer.contents(), expected)
        batch = buffer.get(buffer.ids(), gamma=0.5)
        assert_same((batch.obs, batch.next_obs), (expected.obs, expected.next_obs))
        assert (batch.discount == 0.5 * ~expected.terminated).all()
        assert (batch.done == expected.terminated | expected.truncated).all()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_cartpole_with_a_time_limit(kind, mode):
    with Stepper(kind([cartpole] * ENVS, copy=False, autoreset_mode=mode)) as env:
        played = play(env, 100)
        logs = env.env.get_attr("steps")
    steps = stack(logs[0] + logs[1])
    assert steps.terminated.any() and steps.truncated.any()
    assert sum(mask.sum() for _, mask in played) == len(steps.reward)
    check(env, played, logs)


def test_single_cartpole():
    env = Stepper(cartpole())
    check(env, play(env, 100), [env.env.steps])


def test_native_vector_cartpole_obeys_the_physics_of_the_single_env():
    env = Stepper(gymnasium.make_vec("CartPole-v1", ENVS, "vector_entry_point", max_episode_steps=16))
    played, single = play(env, 100), gymnasium.make("CartPole-v1").unwrapped
    logs = [[take(step, i) for step, mask in played if mask[i]] for i in range(ENVS)]
    for step in logs[0] + logs[1]:
        single.state, single.steps_beyond_terminated = step.obs.astype(float), None
        next_obs, reward, terminated, *_ = single.step(step.action)
        np.testing.assert_allclose(step.next_obs, next_obs, atol=1e-5)
        assert (step.reward, step.terminated) == (reward, terminated)
    fillers = sum((~mask).sum() for _, mask in played)
    assert fillers == sum((step.terminated | step.truncated).sum() for step, _ in played[:-1])
    check(env, played, logs)


def test_breakout_by_wrappers_that_repeat_the_first_frame():
    with Stepper(SyncVectorEnv([breakout] * ENVS, autoreset_mode="SameStep")) as env:
        played = play(env, 64)
    logs = env.env.get_attr("steps")
    assert (logs[0][20].obs == logs[0][20].obs[0]).all()
    check(env, played, logs, frame_stack=4)


def ale(mode, count=ENVS, **options):
    return AtariVectorEnv("breakout", count, num_threads=1, autoreset_mode=mode, **options)


@functools.cache
def ale_log(count=ENVS, **options):
    """Play in next-step mode with no Stepper, each env taking action 1, 2, 3, 1, ... on its real steps."""
    envs, logs = ale("NextStep", count, **options), [[] for _ in range(count)]
    obs, info = envs.reset(seed=0)
    while min(map(len, logs)) < 70:
        action = np.array([1 + len(log) % 3 for log in logs])
        before, frame = np.array(obs), np.array(info["episode_frame_number"])
        obs, reward, terminated, truncated, info = envs.step(action)
        for i in np.flatnonzero(info["episode_frame_number"] > frame):
            logs[i].append(logged(before[i], action[i], reward[i], obs[i], terminated[i], truncated[i]))
    return logs


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("lives", ["episodic_life", "life_loss_info"])
def test_breakout_by_the_native_vector_env_that_pads_with_zeros(mode, lives):
    options = {lives: True, "max_num_frames_per_episode": 160}
    envs = ale(mode, **options)
    # Every ALE vector env shares one metadata dict, which now names the other mode.
    ale("SameStep" if mode == "NextStep" else "NextStep")
    env, played, counts = Stepper(envs), [], np.zeros(ENVS, np.int32)
    env.reset(seed=0)
    for _ in range(64):
        played.append(env.step(1 + counts % 3))
        counts += played[-1][1]
    logs = [log[:count] for log, count in zip(ale_log(**options), counts, strict=True)]
    assert any(step.terminated for step in logs[0]) and sum(not step.obs[0].any() for step in logs[0]) > 3
    check(env, played, logs, frame_stack=4)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("lives", ["episodic_life", "life_loss_info"])
def test_asynchronous_breakout_gives_each_env_the_steps_of_a_synchronous_run(mode, lives):
    options = {lives: True, "max_num_frames_per_episode": 160}
    env, counts = Stepper(ale(mode, 3, batch_size=2, **options)), np.zeros(3, np.int32)
    buffer = rb.ReplayBuffer(300, env.num_envs, frame_stack=4)
    env.reset(seed=0)
    for _ in range(90):
        step, mask = env.step(1 + counts[env.env_ids] % 3)
        buffer.add(step, mask, env=env.env_ids)
        counts[env.env_ids] += mask
    logs = [log[:count] for log, count in zip(ale_log(3, **options), counts, strict=True)]
    expected = stack([step for log in logs for step in log])
    assert counts.min() > 50 and expected.terminated.any()
    # Losing a life ends each episode before the time limit.
    assert expected.truncated.any() or lives == "episodic_life"
    assert_same(buffer.contents(), expected)
    assert buffer.noticed_cuts == 0
