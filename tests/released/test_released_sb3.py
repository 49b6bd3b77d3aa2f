"""Files that `save_replay_buffer` wrote with each release, beside SB3's own buffer given the same steps."""

import numpy as np
import pytest
from gymnasium import spaces
from released import sb3_recipes
from released.recipes import KEPT
from released.sb3_recipes import ADDED, ENVS, NAMES, PRIORITIES, SLOTS, arguments
from stable_baselines3.common import buffers
from support import assert_same
from support.sb3_envs import arrays, rows

ARRAYS = ["observations", "next_observations", "actions", "rewards", "dones", "timeouts", "pos", "full"]


def resumed(release, name):
    model = sb3_recipes.model(name)
    model.load_replay_buffer(KEPT / release / f"sb3/{name}.pkl", truncate_last_traj=False)
    return model


@pytest.mark.parametrize("name", NAMES)
def test_a_released_sb3_buffer_holds_what_sb3s_own_does_and_trains_on(release, name):
    model = resumed(release, name)
    kind = (
        buffers.DictReplayBuffer if isinstance(model.observation_space, spaces.Dict) else buffers.ReplayBuffer
    )
    ours, theirs = (
        model.replay_buffer,
        kind(ENVS * SLOTS, model.observation_space, model.action_space, "cpu", ENVS),
    )
    sb3_recipes.fill(name, theirs)
    for time in range(ADDED, ADDED + 4):
        for array in ARRAYS:
            np.testing.assert_equal(getattr(ours, array), getattr(theirs, array), err_msg=array)
        for buffer in ours, theirs:
            buffer.add(*arguments(name, time))
    if name == "plain":
        assert rows(ours.sample(1000)) == rows(theirs.sample(1000))
    model.learn(60)
    assert model._n_updates > 0


def test_a_released_sb3_buffer_keeps_its_n_steps_and_gamma(release):
    batch = arrays(resumed(release, "dict").replay_buffer.sample(1000))
    (found,) = np.nonzero(batch.observations["speed"][:, 0] == 120)
    assert set(batch.rewards[found, 0]) == {-120 - 121 / 2 - 122 / 4}
    assert set(batch.discounts[found, 0]) == {0.125}


def test_a_released_prioritized_sb3_buffer_keeps_its_priorities(release):
    buffer = resumed(release, "prioritized").replay_buffer.buffer
    assert_same(buffer.priorities(buffer.ids()), PRIORITIES)


def test_a_released_her_buffer_relabels_with_the_infos_that_it_kept(release):
    batch = arrays(resumed(release, "her").replay_buffer.sample(100))
    at, goal = (batch.observations[key][20:, 0] for key in ("achieved_goal", "desired_goal"))
    assert ((goal > at) & (goal // 10 == at // 10)).all()
    np.testing.assert_equal(batch.rewards[20:, 0], goal - (at + 1) + 1000 * at)
