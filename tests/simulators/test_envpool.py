"""Stepper on the real EnvPool."""

import zlib

import gymnasium
import numpy as np
import optree
import pytest
import torch

import replaybank as rb
from replaybank.integrations.gymnasium import Stepper

envpool = pytest.importorskip("envpool")


def cartpole_after(obs, action):
    """Gymnasium's CartPole has the same equations."""
    env = gymnasium.make("CartPole-v1").unwrapped
    env.reset()
    env.state = obs.astype(float)
    return env.step(int(action))[0]


@pytest.mark.parametrize("mode", [None, "Disabled"])
@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("count", [1, 4])  # With 4, the space of one env looks like that of all.
def test_every_stored_step_follows_the_equations_of_cartpole(count, device, mode):
    pool = envpool.make_gymnasium("CartPole-v1", num_envs=count, max_episode_steps=16, seed=0)
    with Stepper(pool, device=device, autoreset_mode=mode) as env:
        buffer = rb.ReplayBuffer(1000, env.num_envs, example=env.example())
        env.reset()
        for action in np.random.default_rng(0).integers(2, size=(150, count)):
            step, mask = env.step(action if device is None else torch.tensor(action))
            buffer.add(step, mask)
    assert isinstance(step.obs, np.ndarray if device is None else torch.Tensor)
    steps = buffer.contents()
    assert steps.terminated.any() and steps.truncated.any() and len(buffer) > 130 * count
    np.testing.assert_allclose(steps.next_obs, list(map(cartpole_after, steps.obs, steps.action)), atol=1e-5)
    assert (buffer.get(buffer.ids(), gamma=1).done == steps.terminated | steps.truncated).all()


def test_partial_reset_which_returns_only_some_rows_keeps_the_others():
    env = Stepper(envpool.make_gymnasium("CartPole-v1", num_envs=3, max_episode_steps=1))
    env.reset()
    step, _ = env.step([0, 0, 0])
    obs, _ = env.reset(options={"reset_mask": np.array([False, True, False])})
    assert (obs == step.next_obs).all(axis=1).tolist() == [True, False, True]
    step, mask = env.step([0, 0, 0])
    assert mask.tolist() == [False, True, False]
    np.testing.assert_allclose(step.next_obs[1], cartpole_after(obs[1], 0), atol=1e-5)


@pytest.mark.parametrize(
    ("task", "options", "stack"),
    [("Pendulum-v1", {}, 1), ("MiniGrid-Empty-5x5-v0", {}, 1), ("Breakout-v5", {"episodic_life": True}, 4)],
)
def test_steps_are_those_of_a_twin_that_is_stepped_by_hand(task, options, stack):
    pool, twin = (envpool.make_gymnasium(task, num_envs=3, max_episode_steps=30, **options) for _ in range(2))
    env = Stepper(pool)
    buffer = rb.ReplayBuffer(300, 3, frame_stack=stack, example=env.example())
    env.reset()
    obs, ended, logs = twin.reset()[0], np.zeros(3, bool), [[], [], []]
    for _ in range(70):
        action = np.ones((3, *pool.action_space.shape), pool.action_space.dtype)
        buffer.add(*env.step(action))
        next_obs, _, terminated, truncated, _ = twin.step(action)
        for i in np.flatnonzero(~ended):
            logs[i].append(optree.tree_map(lambda leaf, i=i: leaf[i].copy(), (obs, next_obs)))
        obs, ended = next_obs, terminated | truncated
    steps, expected = buffer.contents(), optree.tree_map(lambda *rows: np.stack(rows), *sum(logs, []))  # noqa: RUF017
    assert len(buffer) < 210
    optree.tree_map_(np.testing.assert_array_equal, (steps.obs, steps.next_obs), expected)


@pytest.mark.parametrize(
    ("task", "batch", "device", "stack"),
    [
        ("CartPole-v1", 4, None, 1),  # The space of one env looks like that of a batch.
        ("CartPole-v1", 1, "cpu", 1),
        ("Pendulum-v1", 3, None, 1),
        ("MiniGrid-Empty-5x5-v0", 2, None, 1),
        ("Breakout-v5", 2, None, 4),
    ],
)
def test_asynchronous_pool_gives_each_env_the_steps_of_a_synchronous_twin(task, batch, device, stack):
    options = {"num_envs": 5, "max_episode_steps": 12, "num_threads": 2, "seed": 0}
    pool = envpool.make_gymnasium(task, batch_size=batch, **options)
    twin, space = envpool.make_gymnasium(task, **options), pool.action_space

    def policy(obs):
        """An action that depends on the observation alone, so that the order of the envs cannot matter."""
        rows = zip(*map(np.asarray, optree.tree_leaves(obs)), strict=True)
        bits = [zlib.crc32(b"".join(leaf.tobytes() for leaf in row)) % 2 for row in rows]
        return np.array(bits, space.dtype).reshape(-1, *space.shape)

    env, calls = Stepper(pool, device=device), np.zeros(5, int)
    buffer = rb.ReplayBuffer(2000, env.num_envs, frame_stack=stack, example=env.example(extras=0))
    env.reset()
    for _ in range(200 // batch):
        calls[env.env_ids] += 1
        step, mask = env.step(policy(env.obs), extras=env.env_ids)
        buffer.add(step, mask, env=env.env_ids)

    obs, ended, logs = twin.reset()[0], np.zeros(5, bool), [[] for _ in range(5)]
    calls[np.setdiff1d(range(5), env.env_ids)] -= 1  # Their last steps are still under way.
    for call in range(calls.max()):
        next_obs, reward, terminated, truncated, _ = twin.step(policy(obs))
        step = rb.Step(obs, policy(obs), reward, next_obs, terminated, truncated, np.arange(5))
        for i in np.flatnonzero(~ended & (call < calls)):
            logs[i].append(optree.tree_map(lambda leaf, i=i: leaf[i].copy(), step))
        obs, ended = next_obs, terminated | truncated
    expected = optree.tree_map(lambda *rows: np.stack(rows), *sum(logs, []))  # noqa: RUF017
    assert len(buffer) > 150 and (expected.terminated | expected.truncated).sum() > 5
    optree.tree_map_(np.testing.assert_array_equal, buffer.contents(), expected)


def test_asynchronous_pool_under_a_wrapper_that_cannot_name_envs_is_refused():
    pool = envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2)
    with pytest.raises(TypeError, match=r"step takes \(action, env_id\), got VectorWrapper"):
        Stepper(gymnasium.vector.VectorWrapper(pool))
