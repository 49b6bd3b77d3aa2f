"""In docs/migration.md, the code before and after holds the same data and gives the same targets.

Flashbax and cpprb are skipped where they are missing. `make test-simulators` installs them.
"""

from pathlib import Path

import jax
import numpy as np
import pytest
from support import assert_same, assert_shares
from support.manual import run, sections

import replaybank as rb
import replaybank.jax as rbx

PAGE = sections("migration.md")
KEY = jax.random.key(1)
# By hand, for each step t of the page's episodes: reward t, and a critic that gives t + 1, or t + 2 in the second.
TARGETS = np.array([0.99, 2.98, 4.97, 3, 9.94, 11.93, 13.92, 15.91, 17.9, 19.89])


def before_and_after(heading):
    return [run(*PAGE[""], block) for block in PAGE[heading]]


def assert_right_targets(target, obs):
    np.testing.assert_allclose(target, TARGETS[np.asarray(obs)[:, 0].astype(int)], rtol=1e-6)


def assert_same_columns(columns, steps):
    """`columns` are obs, action, reward, next_obs and terminated, in any dtype."""
    for column, field in zip(columns, steps[:5], strict=True):
        np.testing.assert_array_equal(column, field)


def test_every_section_has_a_test():
    source = Path(__file__).read_text("utf-8")
    assert [heading for heading in PAGE if heading and f'after("{heading}")' not in source] == []


def test_numpy_ring_holds_the_same_steps_also_after_it_wraps():
    old, new = before_and_after("A NumPy ring with a dataset loader")
    assert_right_targets(old.target, old.obs)
    assert_right_targets(new.target, new.batch.obs)
    assert_same_columns([column[:11] for column in old.buffer.columns], new.buffer.contents())

    for row in old.rows[1:]:
        old.buffer.add(*row[:5])
        new.buffer.add(rb.Step(*row))
    assert_same_columns([np.roll(column, -20, 0) for column in old.buffer.columns], new.buffer.contents())


def test_ring_of_named_arrays_holds_the_same_steps_and_skills():
    old, new = before_and_after("A JAX ring of named arrays with a skill index")
    *columns, skill = [np.roll(column, -10, 0) for column in old.ring.values()]
    steps = new.buffer.contents(new.state)
    assert_same_columns(columns, steps)
    assert skill.tolist() == steps.extras["skill"].tolist() == [0, 0, 1, 1, 1, 1, 2, 2]

    for inputs in np.asarray(old.inputs), np.asarray(new.inputs):
        np.testing.assert_array_equal(inputs[:, 2:], np.eye(3)[inputs[:, 0].astype(int) // 4])


def test_pytree_ring_holds_the_same_items_under_any_mask():
    old, new = before_and_after("A JAX pytree ring with a masked add")
    for items in old.items, new.items:
        assert set(items["rewards"].tolist()) <= set(range(9))

    ring, count, state = old.ring, old.count, new.state
    for mask in np.random.default_rng(0).random((5, 10)) < 0.6:
        ring, count = old.add(ring, count, old.data, mask)
        state = new.buffer.extend(state, new.data, mask=mask)
        slots = np.arange(int(count))[-16:] % 16
        assert_same(new.buffer.contents(state), {name: np.asarray(ring[name])[slots] for name in ring})
    assert count > 32


def test_windows_have_the_same_valid_steps_and_the_newest_steps_are_starts_too():
    old, new = before_and_after("A JAX buffer of windows with a terminal column")
    windows = new.buffer.get(new.state, new.buffer.ids(new.state), 4, "pad")
    data, mask = np.asarray(windows.data), np.asarray(windows.mask)
    assert mask.sum(axis=1).tolist() == [4, 3, 2, 1, 4, 4, 4, 3, 2, 1]

    for code, expected_starts in (old, range(7)), (new, range(10)):
        obs, valid = np.asarray(code.obs), np.asarray(code.valid)
        starts = obs[:, 0, 0].astype(int)
        assert max(starts) == max(expected_starts)
        assert_same((obs * valid[..., None], valid), (data[starts], mask[starts]))


def test_ppo_batch_gets_the_same_advantages_on_the_host_and_jax():
    old, new = before_and_after("A PPO batch with no `next_obs`")
    on_jax = rbx.gae(new.reward, new.values, new.next_values, new.done, gamma=0.99, gae_lambda=0.95)
    for result in (new.advantage, new.returns), on_jax:
        np.testing.assert_allclose(result, (old.advantage, old.returns), atol=1e-5)
    assert new.returns[9] == 9

    # As the page goes on: with the flags apart, the time limit bootstraps.
    flags = new.data["terminals"], new.data["timeouts"]
    _, returns = rb.gae(new.reward, new.values, new.next_values, *flags, gamma=0.99, gae_lambda=0.95)
    np.testing.assert_allclose(returns[[3, 9]], TARGETS[[3, 9]], rtol=1e-6)


def test_sb3_holds_the_same_steps():
    old, new = before_and_after("Stable-Baselines3")
    assert_right_targets(old.target, old.batch.observations)
    assert_right_targets(new.target, new.batch.obs)

    held = old.buffer._get_samples(np.arange(10))
    columns = [held.observations, held.actions, held.rewards, held.next_observations, held.dones]
    assert_same_columns([column.squeeze(1) for column in columns], new.buffer.contents())


def test_torchrl_and_the_weights_draw_an_episode_and_then_a_window():
    old, new = before_and_after("TorchRL")
    assert old.obs.shape == new.obs.shape == (32, 3, 2)
    theirs = old.buffer.sample(3000 * 3)["obs"].reshape(3000, 3, 2).numpy()
    for obs in theirs, new.buffer.sample(3000, 3, "within").data:
        assert_shares(obs[:, 0, 0].astype(int), {0: 2, 1: 2, 4: 1, 5: 1, 6: 1, 7: 1})
        assert_same(obs, old.observations[obs[:, :1, 0].astype(int) + np.arange(3)])


def test_cpprb_holds_the_same_steps():
    pytest.importorskip("cpprb")
    old, new = before_and_after("cpprb")
    assert_right_targets(old.target, old.batch["obs"])
    assert_right_targets(new.target, new.batch.obs)

    held = old.buffer.get_all_transitions()
    columns = [held[name].squeeze() for name in ("obs", "act", "rew", "next_obs", "done")]
    assert_same_columns(columns, new.buffer.contents())


def test_flashbax_holds_the_same_rows_but_pairs_one_with_the_next_episode():
    pytest.importorskip("flashbax")
    old, new = before_and_after("Flashbax")
    assert_right_targets(old.target, old.pair.first["observations"])
    assert_right_targets(new.target, new.batch.obs)

    steps = new.buffer.contents(new.state)
    assert_same_columns([old.state.experience[name][0, :10] for name in list(old.data)[:5]], steps)
    after_the_end = old.pair.second["observations"][old.pair.first["terminals"]]
    assert after_the_end[0].tolist() == [4, 1]
    assert steps.next_obs[3].tolist() == [4, 0]


def test_flashbax_lengths_and_period_have_the_counterparts_of_the_table():
    flashbax = pytest.importorskip("flashbax")
    envs, length = 2, 4
    theirs = flashbax.make_trajectory_buffer(
        envs, 256, length, period=3, min_length_time_axis=5, max_length_time_axis=12
    )
    ours = rbx.SequenceBuffer(12 * envs, envs, min_size=5 * envs, sampler=rbx.Uniform(period=3))
    their_state, state = theirs.init(np.int32(0)), ours.init(np.int32(0))
    their_add, their_sample = jax.jit(theirs.add), jax.jit(theirs.sample)

    def distinct(windows):
        return np.unique(windows, axis=0).tolist()

    for count in range(1, 19):
        row = np.int32([0, 100]) + count - 1
        their_state, state = their_add(their_state, row[:, None]), ours.add(state, row)
        assert ours.can_sample(state, length) == theirs.can_sample(their_state) == (count >= 5)
        assert ours.is_full(state) == their_state.is_full
        if count >= 5:
            their_windows = distinct(their_sample(their_state, KEY).experience)
            windows = distinct(ours.sample(state, KEY, 256, length).data)
            oldest = max(count - 12, 0)
            assert their_windows[0][0] == oldest  # Flashbax counts its period from there.
            assert (windows == their_windows) == (oldest % 3 == 0)
