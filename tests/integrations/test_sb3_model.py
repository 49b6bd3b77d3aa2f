"""What the SB3 buffers take from their model, and the false steps that they keep a model from storing."""

import itertools
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor
from support.interrupts import interrupted
from support.sb3_envs import CHOICE, Counting, envs, model

import replaybank as rb
from replaybank.integrations.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore:`n_steps=.` is ignored", "ignore:.*fork")


class Reusing(gymnasium.Env):
    """Counts from 0 to 5 in one array, with rewards of 1."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), CHOICE

    def __init__(self):
        self.array = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.array[:] = 0
        return self.array, {}

    def step(self, action):
        self.array += 1
        return self.array, 1.0, False, self.array[0] == 5, {}


def counting(algorithm=DQN, buffer_options=None, **options):
    return model(algorithm, envs(kind=Reusing), ReplayBuffer, buffer_options, **options)


def returns(samples):
    """The pairs of a reward and a discount that occur."""
    return set(zip(samples.rewards[:, 0].tolist(), samples.discounts[:, 0].tolist(), strict=True))


THREE_STEPS_OF_A_HALF = {(1, 0.5), (1.5, 0.25), (1.75, 0.125)}


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, PrioritizedDQN])
@pytest.mark.parametrize(
    ("of_model", "of_buffer"),
    [(3, {}), (3, {"n_steps": 2, "gamma": 0.9}), (1, {"n_steps": 3}), (1, {"n_steps": 3, "gamma": 0.9})],
)
def test_returns_have_the_models_gamma_and_n_steps(algorithm, of_model, of_buffer):
    agent = counting(algorithm, of_buffer, n_steps=of_model, gamma=0.5).learn(20)
    assert returns(agent.replay_buffer.sample(200)) == THREE_STEPS_OF_A_HALF


@pytest.mark.parametrize("algorithm", [DQN, PrioritizedDQN])
def test_loaded_buffers_and_models_have_the_options_of_the_model_that_trains(tmp_path, algorithm):
    saved = counting(algorithm, {"n_steps": 2, "gamma": 0.9}, gamma=0.9).learn(20)
    saved.save(tmp_path / "model")
    saved.save_replay_buffer(tmp_path / "buffer")
    agent = algorithm.load(tmp_path / "model", envs(kind=Reusing), gamma=0.5, n_steps=3)
    assert returns(agent.learn(20).replay_buffer.sample(200)) == THREE_STEPS_OF_A_HALF
    agent.load_replay_buffer(tmp_path / "buffer")
    assert returns(agent.replay_buffer.sample(200)) == THREE_STEPS_OF_A_HALF
    one_step = counting(algorithm)
    one_step.load_replay_buffer(tmp_path / "buffer")
    samples = one_step.replay_buffer.sample(200)
    assert samples.discounts is None and set(samples.rewards[:, 0].tolist()) == {1}


def test_a_buffer_follows_a_model_that_is_given_it_or_changes_its_options():
    other, agent = counting(n_steps=2, gamma=0.9).learn(20), counting(n_steps=3, gamma=0.5)
    for buffer in pickle.loads(pickle.dumps(other.replay_buffer)), other.replay_buffer:
        agent.replay_buffer = buffer
        assert returns(agent.learn(20).replay_buffer.sample(200)) == THREE_STEPS_OF_A_HALF
    agent.gamma, agent.n_steps = 0.25, 2
    assert returns(agent.replay_buffer.sample(200)) == {(1, 0.25), (1.25, 0.0625)}
    agent.n_steps = 1
    assert agent.replay_buffer.sample(1).discounts is None


def test_geometric_goals_decay_by_the_models_gamma():
    options = {"goal_selection_strategy": "geometric", "gamma": 0.9}
    agent = model(DQN, envs(kind=Counting), HerReplayBuffer, options, gamma=0.0, n_steps=2).learn(20)
    samples = agent.replay_buffer.sample(500)
    obs = samples.observations
    assert set((obs["desired_goal"] - obs["achieved_goal"])[100:, 0].tolist()) == {1}
    assert set(samples.discounts[:, 0].tolist()) == {0}


def test_a_buffer_that_no_model_makes_needs_a_gamma_for_its_returns():
    with pytest.raises(ValueError, match=r"gamma.*no model"):
        ReplayBuffer(4, Reusing.observation_space, CHOICE, n_steps=3)


def test_a_model_that_sets_no_priorities_is_refused_a_prioritized_buffer():
    with pytest.raises(ValueError, match="Use PrioritizedDQN"):
        counting(DQN, {"sampler": rb.Prioritized()}).learn(20)


@pytest.mark.parametrize("make", [DummyVecEnv, lambda envs: SubprocVecEnv(envs, "fork")])
@pytest.mark.parametrize("set_later", [False, True])
def test_env_that_reuses_its_array_gives_its_terminal_observation(make, set_later):
    env = VecMonitor(make([Reusing]))
    try:
        agent = model(DQN, envs(kind=Reusing) if set_later else env, ReplayBuffer, train_freq=1)
        agent.set_env(env)
        agent.learn(10)
    finally:
        env.close()
    assert agent.replay_buffer.buffer.contents().next_obs[:, 0].tolist() == [1, 2, 3, 4, 5] * 2


def test_no_false_step_is_stored_after_ctrl_c_at_any_line_of_add():
    options = {"learning_starts": 10**6, "train_freq": 1, "buffer_size": 4}
    for at in itertools.count():
        if at % 20 == 0:  # The env's counts must stay within its space.
            agent = model(DQN, envs(kind=Counting), HerReplayBuffer, {"copy_info_dict": True}, **options)
        agent.learn(1)
        if not interrupted(lambda agent=agent: agent.learn(1, reset_num_timesteps=False), at, "integrations"):
            break
        buffer = agent.learn(2, reset_num_timesteps=False).replay_buffer
        steps = buffer.buffer.contents()
        before, after = (obs["observation"][:, 0] for obs in (steps.obs, steps.next_obs))
        assert (after - before == 1).all(), at
        assert [info["bonus"] for info in buffer.infos.reshape(-1)[steps.extras]] == list(1000 * after), at
    assert at > 20


@pytest.mark.parametrize("by_callback", [True, False])
def test_a_step_that_the_model_missed_costs_the_next_one(by_callback):
    agent = counting(learning_starts=100, train_freq=1).learn(1)
    agent.learn(1, reset_num_timesteps=False)
    if by_callback:
        agent.learn(9, ConvertCallback(lambda *_: False), reset_num_timesteps=False)
    else:
        agent.env.step([0])
    steps = agent.learn(2, reset_num_timesteps=False).replay_buffer.buffer.contents()
    assert (steps.obs[:, 0].tolist(), steps.next_obs[:, 0].tolist()) == ([0, 1, 4], [1, 2, 5])
