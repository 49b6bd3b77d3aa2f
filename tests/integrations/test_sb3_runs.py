"""Steps that move between SB3 runs: other envs, other discounts, and where one run ends."""

import warnings

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from support import assert_same
from support.sb3_envs import CHOICE, VECTOR, Counting, envs, model

from replaybank.integrations.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer

NUMBER = spaces.Box(0, 1e6, (1,), np.float32)
KINDS = pytest.mark.parametrize("kind", [buffers.ReplayBuffer, ReplayBuffer])


def filled(kind, *rows, n_envs=1, size=100):
    """A buffer of rows `(obs, next_obs, reward)`, each with a number for every env."""
    buffer = kind(size, NUMBER, CHOICE, "cpu", n_envs)
    for row in rows:
        add(buffer, *row)
    return buffer


def add(buffer, obs, next_obs, reward):
    zeros, column = np.zeros(buffer.n_envs), lambda x: np.reshape(x, (-1, 1))
    buffer.add(column(obs), column(next_obs), zeros, np.ravel(reward), zeros, [{}] * buffer.n_envs)


def sums(ours):
    return ours.buffer.get(ours.buffer.ids(), gamma=1, n_step=3).reward.tolist()


@KINDS
def test_no_sum_joins_the_steps_of_extend_from_to_those_before_or_after(kind):
    ours = filled(ReplayBuffer, (1, 0, 1))
    ours.extend_from(filled(kind, (0, 2, 50), (2, 0, 100)))
    add(ours, 0, 1, 1000)
    assert sums(ours) == [1, 150, 100, 1000]
    assert not ours.dones.any()
    again = filled(ReplayBuffer)
    again.extend_from(ours)
    assert sums(again) == [1, 150, 100, 1000]


@KINDS
def test_no_sum_joins_two_envs_that_were_laid_end_to_end(kind):
    ours = filled(ReplayBuffer)
    ours.extend_from(filled(kind, ([1, 0], [0, 2], [1, 50]), n_envs=2))
    assert sums(ours) == [1, 50]


@pytest.mark.parametrize(("truncate", "expected"), [(True, [1, 50]), (False, [51, 50])])
def test_loading_a_buffer_ends_its_run_unless_told_to_go_on(tmp_path, truncate, expected):
    agent = model(DQN, envs(observation_space=NUMBER), ReplayBuffer)
    add(agent.replay_buffer, 1, 0, 1)
    agent.save_replay_buffer(tmp_path / "buffer")
    agent.load_replay_buffer(tmp_path / "buffer", truncate)
    add(agent.replay_buffer, 0, 2, 50)
    assert sums(agent.replay_buffer) == expected


def counting(kind, n_envs, steps):
    """Env e counts from 100 e, and is paid its observation."""
    starts = 100 * np.arange(n_envs)
    return filled(kind, *[(starts + t, starts + t + 1, starts + t) for t in range(steps)], n_envs=n_envs)


@KINDS
@pytest.mark.parametrize(("theirs", "steps", "mine"), [(1, 8, 2), (3, 5, 1), (3, 7, 2), (2, 5, 4), (1, 2, 3)])
def test_extend_from_stores_every_step_of_another_number_of_envs(kind, theirs, steps, mine):
    ours, expected = (
        filled(ReplayBuffer, n_envs=mine),
        [100 * e + t for e in range(theirs) for t in range(steps)],
    )
    for copies in (1, 2, 3):
        ours.extend_from(counting(kind, theirs, steps))
        batch = ours.buffer.get(ours.buffer.ids(), gamma=1, n_step=2)
        assert sorted(batch.obs[:, 0]) == sorted(copies * expected)
        assert (batch.next_obs - batch.obs == batch.steps[:, None]).all()
        # Only a stream's last step, and one more for each new env, lacks its successor.
        assert (batch.steps == 1).sum() < copies * (theirs + mine)
        assert ours.size() == ours.pos == copies * len(expected) // mine
        assert_same(ours.observations[..., 0], ours.rewards)
    back = filled(ReplayBuffer)
    back.extend_from(ours)
    assert sorted(back.rewards[: back.size(), 0]) == sorted(3 * expected)


@KINDS
def test_extend_from_keeps_the_newest_steps_if_not_all_fit(kind):
    ours = filled(ReplayBuffer, n_envs=3, size=6)
    ours.extend_from(counting(kind, 2, 9))
    assert ours.full and sorted(ours.rewards.ravel()) == [6, 7, 8, 106, 107, 108]


@pytest.mark.parametrize("before", [1, 2, 4])
@pytest.mark.parametrize("after", [2, 4, 5])
def test_a_reset_forgets_which_envs_an_uneven_extend_from_put_ahead(before, after):
    ours = filled(ReplayBuffer, n_envs=3)
    ours.extend_from(counting(ReplayBuffer, 1, before))
    ours.reset()
    ours.extend_from(counting(ReplayBuffer, 1, after))
    assert ours.size() == ours.pos == after // 3
    assert (ours.next_observations[: ours.pos] == ours.observations[: ours.pos] + 1).all()


def test_infos_stay_with_their_steps_through_an_uneven_extend_from():
    def run(count):
        agent = model(DQN, envs(count, Counting), HerReplayBuffer, {"copy_info_dict": True}, buffer_size=30)
        return agent.learn(20)

    agent, other = run(3), run(1).replay_buffer
    ours = agent.replay_buffer
    for _ in range(3):
        ours.extend_from(other)
        steps = ours.buffer.contents()
        bonuses = [info["bonus"] for info in ours.infos.reshape(-1)[steps.extras]]
        assert bonuses == (1000 * steps.next_obs["observation"][:, 0]).tolist()
        agent.learn(3, reset_num_timesteps=False)


@pytest.mark.parametrize(
    "space",
    [
        VECTOR,
        NUMBER,
        spaces.Discrete(5),
        spaces.Box(0, 1, (1, 2, 2)),
        spaces.Dict(a=VECTOR, b=spaces.Discrete(5)),
    ],
)
def test_one_env_may_add_without_an_env_axis(space):
    is_dict = isinstance(space, spaces.Dict)
    theirs = (buffers.DictReplayBuffer if is_dict else buffers.ReplayBuffer)(4, space, CHOICE, "cpu")
    ours, info = ReplayBuffer(4, space, CHOICE, "cpu"), {"TimeLimit.truncated": True}
    space.seed(0)
    for infos in ([info], info):
        step = space.sample(), space.sample(), np.array(1), 0.5, True
        ours.add(*step, infos)
        theirs.add(*step, [info])
    for name in "observations", "next_observations", "actions", "rewards", "dones", "timeouts":
        assert_same(getattr(ours, name), getattr(theirs, name))


def test_several_envs_never_share_one_observation():
    with pytest.raises(ValueError, match="obs"):
        ReplayBuffer(4, VECTOR, CHOICE, n_envs=3).add(*[np.zeros(3)] * 5, [{}] * 3)


def discounts(agent):
    samples = agent.replay_buffer.sample_with_weights(200)[0]
    return set(samples.discounts[:, 0].tolist())


def test_prioritized_dqn_uses_the_gamma_of_the_model(tmp_path):
    with warnings.catch_warnings(action="error"):
        agent = model(PrioritizedDQN, envs(), None, {"gamma": 0.9}, n_steps=2, gamma=0.5).learn(20)
        assert discounts(agent) == {0.5, 0.25}
        agent.save_replay_buffer(tmp_path / "buffer")
        agent = model(PrioritizedDQN, envs(), n_steps=2, gamma=0.25)
        agent.load_replay_buffer(tmp_path / "buffer")
    assert discounts(agent) == {0.25, 0.0625}
    agent.gamma = 0.75
    assert discounts(agent.learn(20)) == {0.75, 0.5625}
