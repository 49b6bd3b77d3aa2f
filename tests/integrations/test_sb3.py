"""The SB3 buffer against SB3's own, both fed by one training loop."""

import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from support import assert_same
from support.sb3_envs import CHOICE, VECTOR, arrays, envs, model, rows

import replaybank as rb
from replaybank.integrations.sb3 import ReplayBuffer

TORQUE = spaces.Box(-2, 2, (2,), np.float64)
IMAGE = spaces.Box(0, 255, (16, 16, 1), np.uint8)
MIXED = spaces.Dict(
    vector=VECTOR,
    room=spaces.Discrete(5),
    doors=spaces.MultiBinary(2),
    wide=spaces.Box(-1, 1, (2,), np.float64),
)
ARRAYS = ["observations", "next_observations", "actions", "rewards", "dones", "timeouts"]


def trained_beside(agent, kind=None, steps=80, **options):
    """Train, and return an SB3 buffer that got every call of `add` that the agent's own got."""
    kind = kind or (
        buffers.DictReplayBuffer if isinstance(agent.observation_space, spaces.Dict) else buffers.ReplayBuffer
    )
    theirs = kind(
        agent.buffer_size, agent.observation_space, agent.action_space, "cpu", agent.n_envs, **options
    )
    ours = agent.replay_buffer
    ours.add = lambda *step: (ReplayBuffer.add(ours, *step), theirs.add(*step))
    agent.learn(steps)
    del ours.add
    assert agent._n_updates > 0
    return theirs


def at_every_position(buffer, env=None):
    """Read each ring position eight times, from envs that NumPy's global generator picks."""
    np.random.seed(0)  # noqa: NPY002
    return arrays(buffer._get_samples(np.arange(buffer.size()).repeat(8), env))


def assert_alike(ours, theirs, env=None):
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    for name in ARRAYS:
        assert_same(getattr(ours, name), getattr(theirs, name))
    assert_same(at_every_position(ours, env), at_every_position(theirs, env))
    assert rows(ours.sample(1000, env)) == rows(theirs.sample(1000, env))


@pytest.mark.parametrize(
    ("algorithm", "count", "observation_space", "steps"),
    [
        (DQN, 1, VECTOR, 40),
        (DQN, 3, spaces.Discrete(7), 80),
        (DQN, 1, spaces.MultiDiscrete([3, 4]), 80),
        (DQN, 2, MIXED, 80),
        (SAC, 3, VECTOR, 80),
        (TD3, 1, MIXED, 80),
    ],
)
def test_it_holds_and_yields_the_transitions_of_sb3s_buffer(algorithm, count, observation_space, steps):
    env = envs(
        count, observation_space=observation_space, action_space=CHOICE if algorithm is DQN else TORQUE
    )
    agent = model(algorithm, env, ReplayBuffer)
    theirs = trained_beside(agent, steps=steps)
    assert 0 < theirs.timeouts.sum() < theirs.dones.sum()
    assert_alike(agent.replay_buffer, theirs)


def test_time_limits_can_count_as_terminations():
    options = {"handle_timeout_termination": False}
    agent = model(DQN, envs(2), ReplayBuffer, options)
    assert_alike(agent.replay_buffer, trained_beside(agent, **options))


@pytest.mark.parametrize(("space", "keys"), [(VECTOR, None), (MIXED, ["vector", "wide"])])
def test_vec_normalize_is_applied_when_sampling(space, keys):
    env = VecNormalize(envs(2, observation_space=space), norm_obs_keys=keys, clip_reward=0.5)
    agent = model(DQN, env, ReplayBuffer)
    assert_alike(agent.replay_buffer, trained_beside(agent), env)
    assert agent.replay_buffer.sample(100, env).rewards.max() == 0.5 < agent.replay_buffer.rewards.max()


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("normalize", [False, True])
def test_n_step_returns_are_those_of_sb3s_n_step_buffer(normalize):
    env, options = (
        VecNormalize(envs(2), clip_reward=0.5) if normalize else envs(2),
        {"n_steps": 3, "gamma": 0.9},
    )
    agent = model(DQN, env, ReplayBuffer, **options)
    theirs = trained_beside(agent, buffers.NStepReplayBuffer, **options)
    got, expected = (
        at_every_position(each, env if normalize else None) for each in (agent.replay_buffer, theirs)
    )
    assert len(np.unique(expected.discounts)) == 3
    for name in "rewards", "discounts":
        np.testing.assert_allclose(getattr(got, name), getattr(expected, name), atol=1e-6, strict=True)
    assert_same(got[:4], expected[:4])
    assert len(agent.replay_buffer.sample(100).discounts.unique()) == 3


@pytest.mark.parametrize(
    "space", [IMAGE, spaces.Box(0, 255, (1, 16, 16), np.uint8), spaces.Box(0, 1, (8, 8, 1), np.float32)]
)
def test_stacked_frames_come_back_exactly_and_are_stored_once(space):
    env = VecFrameStack(envs(2, observation_space=space, limit=60), 4)
    agent = model(DQN, env, ReplayBuffer, {"frame_stack": 4}, buffer_size=200)
    ours, theirs = agent.replay_buffer, trained_beside(agent, steps=240)
    assert theirs.dones.any()
    assert_same(at_every_position(ours), at_every_position(theirs))
    # SB3 keeps eight frames a step. Whole stacks, each stored once, would be four.
    assert ours.buffer.nbytes < 2 * 200 * space.sample().nbytes


def test_stacked_dict_observations_come_back_exactly():
    space = spaces.Dict(pixels=spaces.Box(0, 1, (4, 4, 1)), vector=VECTOR)
    agent = model(DQN, VecFrameStack(envs(2, observation_space=space), 3), ReplayBuffer, {"frame_stack": 3})
    assert_alike(agent.replay_buffer, trained_beside(agent))


def test_model_and_buffer_are_saved_loaded_and_trained_on(tmp_path):
    agent = model(DQN, envs(2, observation_space=MIXED), ReplayBuffer, {"n_steps": 2, "gamma": 0.9})
    agent.learn(80).save(tmp_path / "model")
    agent.save_replay_buffer(tmp_path / "buffer")
    loaded = DQN.load(tmp_path / "model", envs(2, observation_space=MIXED))
    assert type(loaded.replay_buffer) is ReplayBuffer and loaded.replay_buffer.size() == 0
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert_same(at_every_position(loaded.replay_buffer), at_every_position(agent.replay_buffer))
    loaded.learn(40, reset_num_timesteps=False)
    assert loaded.replay_buffer.pos == 60 % 25


@pytest.mark.parametrize("kind", [buffers.ReplayBuffer, ReplayBuffer])
def test_the_models_seed_fixes_the_draws_also_from_a_loaded_buffer(tmp_path, kind):
    model(DQN, envs(), kind).learn(20).save_replay_buffer(tmp_path / "buffer")
    draws = []
    for seed in 1, 1, 2:
        agent = model(DQN, envs(), kind, seed=seed)
        agent.load_replay_buffer(tmp_path / "buffer")
        draws.append(agent.replay_buffer.sample(16).rewards.tolist())
    assert draws[0] == draws[1] != draws[2]
    agent.set_random_seed(1)
    assert agent.replay_buffer.sample(16).rewards.tolist() == draws[0]
    assert agent.replay_buffer.sample(16).rewards.tolist() != draws[0]


def test_size_and_position_follow_every_write_and_cannot_be_moved():
    buffer, zeros = ReplayBuffer(4, VECTOR, CHOICE, "cpu"), np.zeros((1, 3))
    for _ in range(2):
        for reward in range(6):
            assert (buffer.size(), buffer.pos, buffer.full) == (min(reward, 4), reward % 4, reward >= 4)
            buffer.buffer.add(rb.Step(zeros, [[0]], [reward], zeros, [False]))
        assert buffer.rewards[:, 0].tolist() == [4, 5, 2, 3]
        for name in "pos", "full":
            with pytest.raises(ValueError, match=f"{name}: .*reset"):
                setattr(buffer, name, 0)
        buffer.reset()


def test_subclass_with_its_own_get_samples_is_sampled_through_it():
    class Doubled(ReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            samples = super()._get_samples(batch_inds, env)
            return samples._replace(rewards=2 * samples.rewards)

    agent = model(DQN, envs(2), Doubled)
    theirs = trained_beside(agent)
    assert set(agent.replay_buffer.sample(1000).rewards[:, 0].tolist()) == set(2 * theirs.rewards.ravel())
    with pytest.raises(ValueError, match=r"sampler.*_get_samples"):
        model(DQN, envs(), Doubled, {"sampler": rb.Recent(5)})


@pytest.mark.parametrize("steps", [40, 80])
@pytest.mark.parametrize(
    ("kind", "space", "shared"), [(None, MIXED, False), (None, VECTOR, True), (ReplayBuffer, VECTOR, False)]
)
def test_extend_from_takes_over_the_steps_of_another_buffer_in_order(kind, space, shared, steps):
    options = {"handle_timeout_termination": not shared}
    agent = model(DQN, envs(2, observation_space=space), kind, options, optimize_memory_usage=shared)
    old, new = agent.learn(steps).replay_buffer, ReplayBuffer(100, space, CHOICE, "cpu", 2)
    new.extend_from(old)
    assert rows(new.sample(1000)) == rows(old.sample(1000))
    in_order = np.roll(old.rewards[: old.size()], -old.pos, axis=0)[shared and old.full :]
    assert_same(new.rewards[: new.size()], in_order)


def test_extend_from_refuses_a_buffer_that_does_not_fit():
    buffer = ReplayBuffer(8, VECTOR, CHOICE)
    with pytest.raises(ValueError, match=r"other\.action_space"):
        buffer.extend_from(buffers.ReplayBuffer(8, VECTOR, TORQUE))
    with pytest.raises(TypeError, match="got a str"):
        buffer.extend_from("buffer.pkl")


def test_samples_follow_the_device_and_reset_empties():
    buffer = model(DQN, envs(observation_space=MIXED), ReplayBuffer).learn(20).replay_buffer
    buffer.device = torch.device("meta")
    assert all(leaf.is_meta for leaf in optree.tree_leaves(buffer.sample(2)))
    with pytest.raises(ValueError, match="read-only"):
        buffer.rewards[0] = 1
    buffer.reset()
    assert buffer.size() == 0
    with pytest.raises(rb.NotEnoughData):
        buffer.sample(2)


def test_refused_step_changes_nothing():
    buffer = ReplayBuffer(8, VECTOR, CHOICE, "cpu", n_envs=2)
    good = [np.zeros((2, 3)), np.zeros((2, 3)), np.zeros(2, int), np.zeros(2), np.zeros(2, bool), [{}, {}]]
    for position, name in enumerate(["obs", "next_obs", "action", "reward", "dones", "infos"]):
        with pytest.raises(ValueError, match=name):
            buffer.add(*good[:position], good[position][:1], *good[position + 1 :])
    assert buffer.size() == len(buffer.buffer) == 0


@pytest.mark.parametrize(
    ("buffer_options", "options", "error", "message"),
    [
        ({}, {"optimize_memory_usage": True}, ValueError, "optimize_memory_usage.*frame_stack"),
        ({"n_steps": 0}, {}, ValueError, "n_steps"),
        ({"n_steps": 2, "gamma": 1.5}, {}, ValueError, "gamma"),
        ({"frame_stack": 2}, {}, ValueError, "frame_stack=2"),
        ({"frame_stack": {"pixels": 4}}, {}, ValueError, "pixels"),
        ({"sampler": "recent"}, {}, TypeError, "sampler"),
        ({"n_step": 3}, {}, TypeError, "n_step"),
    ],
)
def test_bad_options_are_refused_when_the_model_is_made(buffer_options, options, error, message):
    with pytest.raises(error, match=message):
        model(DQN, envs(), ReplayBuffer, buffer_options, **options)


@pytest.mark.parametrize(
    "space",
    [spaces.Tuple([VECTOR]), spaces.Dict(inner=spaces.Tuple([VECTOR])), spaces.MultiDiscrete([[2, 2]])],
)
def test_unsupported_spaces_are_refused_at_once(space):
    with pytest.raises(TypeError, match=r"observation_space.*expected a Box"):
        ReplayBuffer(8, space, CHOICE)
    with pytest.raises(TypeError, match="action_space: expected a Box"):
        ReplayBuffer(8, VECTOR, space)


def test_dict_observation_without_one_of_its_keys_is_refused_by_name():
    buffer = ReplayBuffer(8, spaces.Dict(b=VECTOR, a=CHOICE), CHOICE, "cpu")
    obs, rest = {"b": [1, 2, 3], "a": 1}, (0, 0.0, False, {})
    with pytest.raises(ValueError, match=r"next_obs: expected the keys \['a', 'b'\], got \['b'\]"):
        buffer.add(obs, {"b": obs["b"]}, *rest)
    buffer.add(obs, obs, *rest)
    assert {key: leaf[0].tolist() for key, leaf in buffer.observations.items()} == {
        "a": [[1]],
        "b": [[1, 2, 3]],
    }
