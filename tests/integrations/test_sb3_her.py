"""Hindsight through SB3."""

import pickle

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import GoalSelectionStrategy
from support import assert_shares
from support.sb3_envs import VECTOR, Counting, arrays, envs, model, rows

from replaybank.integrations.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer


def trained(steps=6, kind=HerReplayBuffer, env=None, algorithm=sb3.DQN, **options):
    agent = model(algorithm, env or envs(kind=Counting), kind, options, train_freq=1, learning_starts=4)
    return agent.learn(steps)


def goals(buffer):
    """Pairs of a step's achieved goal and the goal that it is shown with."""
    obs = arrays(buffer.sample(2000)).observations
    return list(zip(obs["achieved_goal"][:, 0].tolist(), obs["desired_goal"][:, 0].tolist(), strict=True))


@pytest.mark.parametrize("strategy", ["future", "FINAL", GoalSelectionStrategy.EPISODE])
@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_it_yields_the_rows_that_sb3s_buffer_does(strategy, copy_info_dict):
    options = {"goal_selection_strategy": strategy, "copy_info_dict": copy_info_dict}
    ours, theirs = (
        trained(12, kind, envs(2, Counting), **options).replay_buffer
        for kind in (HerReplayBuffer, sb3.HerReplayBuffer)
    )
    got, expected = ours.sample(1500), theirs.sample(1500)
    # The two runs explore differently, and the env ignores actions.
    assert rows(got._replace(actions=None)) == rows(expected._replace(actions=None))
    assert (got.observations["desired_goal"] < 0).tolist() == (
        expected.observations["desired_goal"] < 0
    ).tolist()
    assert (got.rewards.max() > 100) == copy_info_dict


def test_future_goals_come_evenly_also_from_the_episode_in_progress():
    shares = {(0, 1): 2, (0, 2): 2, (0, 3): 2, (1, 2): 3, (1, 3): 3, (2, 3): 6, (10, 11): 6}
    real = {(achieved, -1): 6 for achieved in (0, 1, 2, 10)}
    assert_shares(goals(trained(4, n_sampled_goal=1).replay_buffer), shares | real)
    assert_shares(goals(trained(4, n_sampled_goal=0).replay_buffer), real)


def test_infos_stay_with_their_steps_after_the_ring_wraps():
    agent = model(sb3.DQN, envs(2, Counting), HerReplayBuffer, {"copy_info_dict": True}, buffer_size=10)
    batch = arrays(agent.learn(40).replay_buffer.sample(100))
    achieved, desired = (batch.next_observations[key][20:] for key in ("achieved_goal", "desired_goal"))
    assert (batch.rewards[20:] == desired - achieved + 1000 * achieved).all()


def test_extend_from_sb3s_buffer_keeps_episodes_and_infos():
    theirs = trained(12, sb3.HerReplayBuffer, envs(2, Counting), copy_info_dict=True).replay_buffer
    ours = model(sb3.DQN, envs(2, Counting), HerReplayBuffer, {"copy_info_dict": True}).replay_buffer
    ours.extend_from(theirs)
    assert rows(ours.sample(1500)) == rows(theirs.sample(1500))


def test_step_stored_just_before_ctrl_c_keeps_its_info_and_its_place(monkeypatch):
    agent = trained(2, copy_info_dict=True)
    store = ReplayBuffer._store

    def interrupted(*step, **options):
        store(*step, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(ReplayBuffer, "_store", interrupted)
    with pytest.raises(KeyboardInterrupt):
        agent.learn(1, reset_num_timesteps=False)
    assert agent.replay_buffer.size() == 3
    assert [info["bonus"] for info in agent.replay_buffer.infos[:3, 0]] == [1000, 2000, 3000]


def test_n_step_rewards_are_recomputed_and_normalized_one_by_one():
    env = VecNormalize(envs(kind=Counting), training=False, norm_obs=False, clip_reward=0.75, epsilon=0)
    env.ret_rms.var = np.float64(4)
    agent = trained(3, env=env, goal_selection_strategy="final", n_steps=2)
    agent.gamma = 0.5
    batch = arrays(agent.replay_buffer.sample(200, env))
    columns = (
        batch.observations["achieved_goal"],
        batch.observations["desired_goal"],
        batch.rewards,
        batch.discounts,
    )
    # The rewards 2, 1, 0 are halved and clipped to 0.75, 0.5, 0. The stored -2, -3, -4 all become -0.75.
    relabelled = {(0, 3, 1, 0.25), (1, 3, 0.5, 0.25), (2, 3, 0, 0.5)}
    assert rows_of(columns) == relabelled | {
        (0, -1, -1.125, 0.25),
        (1, -1, -1.125, 0.25),
        (2, -1, -0.75, 0.5),
    }


def rows_of(columns):
    return set(map(tuple, np.concatenate(columns, axis=1).tolist()))


@pytest.mark.parametrize("truncate", [False, True])
def test_loading_sets_the_env_and_may_end_the_last_episode(tmp_path, truncate):
    agent = trained(1, goal_selection_strategy="final")
    agent.save_replay_buffer(tmp_path / "buffer")
    agent.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=truncate)
    agent.learn(2, reset_num_timesteps=False)
    assert {goal for achieved, goal in goals(agent.replay_buffer) if achieved == 0} == {
        -1,
        1 if truncate else 3,
    }
    with pytest.raises(ValueError, match="set_env"):
        pickle.loads(pickle.dumps(agent.replay_buffer)).sample(8)


def test_it_works_with_priorities_and_geometric_goals():
    buffer = trained(algorithm=PrioritizedDQN, goal_selection_strategy="geometric").replay_buffer
    batch, weights, _ = buffer.sample_with_weights(200)
    ahead = (batch.observations["desired_goal"] - batch.observations["achieved_goal"])[40:]
    assert set(ahead[:, 0].tolist()) == {1, 2, 3} and weights.min() < weights.max() == 1


def test_bad_envs_and_options_are_refused_when_the_model_is_made():
    for env, options, error, message in [
        (envs(), {}, ValueError, "achieved_goal"),
        (envs(observation_space=spaces.Dict(observation=VECTOR)), {}, ValueError, "achieved_goal"),
        (envs(observation_space=Counting.observation_space), {}, TypeError, "compute_reward"),
        (envs(kind=Counting), {"goal_selection_strategy": "random"}, ValueError, "goal_selection_strategy"),
        (envs(kind=Counting), {"n_sampled_goal": -1}, ValueError, "n_sampled_goal"),
    ]:
        with pytest.raises(error, match=message):
            model(sb3.DQN, env, HerReplayBuffer, options)
