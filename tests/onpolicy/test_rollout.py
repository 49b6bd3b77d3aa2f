"""RolloutBuffer on the host and on PyTorch, against worked cases and a list of what was added."""

import pickle

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import assert_same, take, zeros_like

import replaybank as rb
import replaybank.jax as rbx
from replaybank.integrations.gymnasium import Stepper

PLAIN = {"gamma": 1, "gae_lambda": 1}


def step(obs, next_obs, reward=1.0, terminated=False, truncated=False):
    shape = np.shape(obs)
    reward, terminated, truncated = (np.broadcast_to(x, shape) for x in (reward, terminated, truncated))
    return rb.Step(np.float32(obs), np.zeros(shape, int), reward, np.float32(next_obs), terminated, truncated)


@pytest.fixture
def filled(make):
    def fill(*steps, num_steps=4, num_envs=None):
        buffer = make(num_steps, num_envs)
        for one in steps:
            buffer.add(one, value=np.zeros_like(one.reward))
        return buffer

    return fill


def identity(obs):
    return obs


def test_time_limit_bootstraps_from_the_final_observation_and_only_that_is_evaluated(filled):
    asked = []
    buffer = filled(step(0, 10, truncated=True), step(100, 101, 1000, terminated=True))
    rollout = buffer.finish(lambda obs: asked.append(obs.tolist()) or obs, gamma=0.9, gae_lambda=1)
    assert (rollout.advantage.tolist(), asked) == ([10, 1000], [[10]])


def test_last_step_is_used_and_a_part_filled_rollout_is_as_long_as_it_got(filled):
    buffer = filled(step(0, 1, 1), step(1, 2, 2), step(2, 3, 100))
    assert (len(buffer), buffer.is_full()) == (3, False)
    assert buffer.finish(0, gamma=0.5, gae_lambda=1).advantage.tolist() == [27, 52, 100]
    assert len(buffer) == 0


def test_critic_is_not_called_when_no_value_is_needed(filled):
    assert filled(step(0, 1, terminated=True)).finish(lambda obs: 1 / 0, **PLAIN).returns == [1]


def test_rollout_does_not_change_with_later_writes_or_with_its_inputs(make):
    buffer, value, mask = make(1, 2), np.float32([1, 2]), np.array([True, True])
    buffer.add(step([0, 10], [1, 11]), mask, value=value)
    value[:], mask[:] = 9, False
    rollout = buffer.finish(identity, **PLAIN)
    for start in range(1, 4):
        buffer.add(step([start, 5], [7, 7], 50), value=value)
        buffer.finish(identity, **PLAIN)
    assert (rollout.steps.next_obs.tolist(), rollout.value.tolist()) == ([[1, 11]], [[1, 2]])
    assert (rollout.advantage.tolist(), rollout.mask.all()) == ([[1, 10]], True)


def test_explicit_cut_bootstraps_and_stops_the_trace(filled):
    buffer = filled(step([0, 0], [5, 5]), num_envs=2)
    buffer.cut([True, False])
    buffer.add(step([5, 5], [6, 6]), value=[0, 0])
    rollout = buffer.finish(identity, **PLAIN)
    assert rollout.advantage.tolist() == [[6, 8], [7, 7]]
    assert rollout.first[1].tolist() == [True, False]
    assert not rollout.steps.truncated.any()


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_a_flag_on_a_masked_entry_ends_the_episode_even_if_the_next_begins_alike(filled, flag):
    buffer = filled(step([0, 0], [0, 0]), num_envs=2)
    buffer.add(step([0, 0], [0, 0], **{flag: [True, False]}), [False, False], value=[0, 0])
    buffer.add(step([0, 0], [0, 0], 100), value=[0, 0])
    rollout = buffer.finish(identity, **PLAIN)
    assert (rollout.advantage[0].tolist(), rollout.first[2].tolist()) == ([1, 101], [True, False])


def test_episodes_run_on_into_the_next_rollout_until_cleared(filled):
    buffer = filled(step([0, 0, 0], [1, 1, 1], terminated=[False, False, True]), num_envs=3)
    buffer.finish(identity, **PLAIN)
    buffer.add(step([1, 50, 1], [2, 2, 2]), value=[0] * 3)
    assert pickle.loads(pickle.dumps(buffer)).finish(identity, **PLAIN).first.tolist() == [
        [False, True, True]
    ]
    buffer.clear()
    buffer.add(step([2, 2, 2], [3, 3, 3]), value=[0] * 3)
    assert buffer.finish(identity, **PLAIN).first.tolist() == [[True] * 3]


def test_array_of_next_values_is_read_only_where_needed(filled):
    steps = step([0, 0], [1, 1], truncated=[True, False]), step([5, 1], [6, 2], terminated=[True, False])
    next_value = np.array([[10, np.nan], [np.nan, 20]])
    for array in (next_value, next_value[..., None]):
        assert filled(*steps, num_envs=2).finish(array, **PLAIN).advantage.tolist() == [[11, 22], [1, 21]]


def test_last_values_serve_a_truncated_last_row_and_a_paused_env(filled):
    buffer = filled(step([0, 0], [1, 1]), num_envs=2)
    buffer.add(step([1, 9], [2, 9], truncated=[True, False]), [True, False], value=[[0], [np.nan]])
    assert buffer.finish([[10], [20]], **PLAIN).returns.tolist() == [[12, 21], [11, 0]]


@pytest.mark.parametrize(
    ("truncated", "obs", "mask"), [(True, 100, True), (True, 1, False), (False, 100, True)], ids=str
)
def test_last_values_are_refused_when_an_earlier_truncation_or_cut_needs_its_own(
    filled, truncated, obs, mask
):
    buffer = filled(step([0, 0], [1, 1], truncated=[False, truncated]), num_envs=2)
    buffer.add(step([1, obs], [2, 101]), [True, mask], value=[0, 0])
    with pytest.raises(ValueError, match=r"next_value: .*\(2, 2\).*at \[0, 1\]"):
        buffer.finish([0, 0], **PLAIN)
    assert buffer.finish(identity, **PLAIN).advantage[0].tolist() == [4, 2]


def test_rollout_of_only_masked_rows_finishes_as_zeros(make):
    buffer = make(1)
    buffer.add(step(1, 2), False, value=3)
    assert (buffer.is_full(), len(buffer)) == (True, 0)
    assert not any(leaf.any() for leaf in jax.tree.leaves(buffer.finish(identity, **PLAIN)))


def check_against_log(rollout, log, critic, previous):
    """Compare one env's rollout with the (step, mask, value) rows added. Return its last real step."""
    # A flag on a masked row counts as a truncation of the real step before it.
    real = [(None, previous, None)]
    for t, (one, mask, value) in enumerate(log):
        if mask:
            assert_same(take(rollout.steps, t), one)
            real.append((t, one, value))
        elif (one.terminated or one.truncated) and real[-1][1] is not None:
            real[-1] = real[-1][0], real[-1][1]._replace(truncated=True), real[-1][2]
    previous = real.pop(0)[1]
    assert rollout.mask.tolist() == [mask for _, mask, _ in log]
    for t in np.flatnonzero(~rollout.mask):
        row = jax.tree.map(lambda leaf, t=t: leaf[t], rollout)
        assert_same(row.steps, zeros_like(log[t][0]))
        assert not any(leaf.any() for leaf in jax.tree.leaves(row))

    def joined(one, later):
        same = all(map(np.array_equal, jax.tree.leaves(one.next_obs), jax.tree.leaves(later.obs)))
        return same and not one.terminated and not one.truncated

    for i, (t, one, value) in enumerate(real):
        assert rollout.first[t] == (previous is None or not joined(previous, one))
        previous, advantage = one, 0
        for k, (_, here, before) in enumerate(real[i:]):
            goes_on = i + k + 1 < len(real) and joined(here, real[i + k + 1][1])
            after = real[i + k + 1][2] if goes_on else critic(take(here.next_obs, None))[0]
            advantage += (0.9 * 0.8) ** k * (here.reward + 0.9 * after * ~here.terminated - before)
            if not goes_on:
                break
        assert_allclose((rollout.advantage[t], rollout.returns[t]), (advantage, advantage + value), atol=1e-4)
    return previous


def collect_and_check(buffer, row, critic, lengths):
    envs = [...] if buffer.num_envs is None else range(buffer.num_envs)
    previous = dict.fromkeys(envs)
    for length in lengths:
        log = [row() for _ in range(length)]
        for one, mask, value in log:
            buffer.add(one, mask, value=value)
        assert buffer.is_full() == (length == buffer.num_steps)
        rollout = buffer.finish(critic, gamma=0.9, gae_lambda=0.8)
        for env in envs:
            mine = jax.tree.map(lambda leaf, env=env: leaf[:, env], rollout)
            previous[env] = check_against_log(
                mine, [take(entry, env) for entry in log], critic, previous[env]
            )


@pytest.mark.parametrize(
    ("num_envs", "rewards", "axis"), [(None, (), 0), (3, (), -1), (2, (2,), 0), (None, (3,), 0)]
)
def test_random_streams_of_frame_stacks_with_masks_flags_and_cuts_match_the_log(
    make, num_envs, rewards, axis
):
    rng, lead = np.random.default_rng(0), () if num_envs is None else (num_envs,)
    state = {"pixels": np.zeros((*lead, 3, 2), np.uint8)}

    def chance(p):
        return np.array(rng.random(lead) < p)

    def row():
        noise = rng.integers(256, size=(*lead, 4, 2), dtype=np.uint8)
        old = np.where(chance(0.15)[..., None, None], noise[..., :3, :], state["pixels"])
        new = np.concatenate([old[..., 1:, :], noise[..., 3:, :]], -2)
        mask = chance(0.75)
        state["pixels"] = np.where(mask[..., None, None], new, old)
        obs, next_obs = ({"pixels": np.swapaxes(x, -1, -2) if axis else x} for x in (old, new))
        reward, value = rng.normal(size=(2, *lead, *rewards)).astype(np.float32)
        extras = {"log_prob": rng.normal(size=lead)}
        return rb.Step(obs, noise, reward, next_obs, chance(0.1), chance(0.1), extras), mask, value

    def critic(obs):
        return np.multiply.outer(obs["pixels"].mean((1, 2)) / 50, np.ones(rewards))

    buffer = make(6, num_envs, {"pixels": 3}, axis)
    collect_and_check(buffer, row, critic, [6, 6, 1, 3, 6] * 3)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_cartpole_with_a_time_limit_matches_the_log(make, mode):
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 13}
    env = Stepper(gymnasium.make_vec("CartPole-v1", 2, "sync", **options))
    env.reset(seed=0)
    env.env.action_space.seed(0)

    def critic(obs):
        return obs.sum(1)

    def row():
        value = critic(env.obs)
        return *env.step(env.env.action_space.sample()), value

    collect_and_check(make(20, 2, example=env.example()), row, critic, [20] * 4)


def test_one_frame_a_step_is_stored():
    buffer, frames = (
        rb.RolloutBuffer(200, frame_stack=4),
        np.ones((204, 32, 32), np.uint8).cumsum(0, np.uint8),
    )
    for t in range(200):
        buffer.add(rb.Step(frames[t : t + 4], 0, 0, frames[t + 1 : t + 5], False), value=0)
    assert buffer.nbytes < 1.25 * frames.nbytes


def test_rollout_goes_into_minibatches_and_jit_with_its_own_mask(lib):
    buffer = rb.RolloutBuffer(1, 3)
    buffer.add(step([0, 1, 2], [10, 20, 30]), [True, False, True], value=[0] * 3)
    options = {"key": jax.random.key(0)} if lib is rbx else {}
    batches = lib.minibatches(buffer.finish(identity, **PLAIN), 3, **options)
    total = jax.jit(lambda batch: (batch.data.returns.sum(), batch.mask.sum()))
    assert total(batches if lib is rbx else batches[0]) == (42, 2)


def test_torch_critic_may_give_a_column_or_squeeze_a_batch_of_one(make):
    import torch

    weight = torch.ones(1, requires_grad=True)
    for critic in (lambda obs: torch.tensor(obs)[:, None] * weight, lambda obs: torch.tensor(obs).squeeze()):
        buffer = make(2)
        buffer.add(step(0, 5), value=2 * weight)
        assert buffer.finish(critic, **PLAIN).advantage.tolist() == [4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.add(step([1, 1], [2, 2]), value=0), r"value: expected float32\[2\]"),
        (lambda b: b.add(step([1, 1], [2, 2]), value=None), "value: expected an array"),
        (lambda b: b.add(step([1, 1], [2, 2]), [1, 0], value=[0, 0]), "mask: expected bool"),
        (lambda b: b.add(step(1, 2), value=[0, 0]), r"step\.obs: .*env axis"),
        (lambda b: b.cut([True]), r"mask: expected bool\[2\]"),
        (lambda b: b.finish(identity, gamma=2, gae_lambda=1), "gamma"),
        (lambda b: b.finish(identity, gamma=1, gae_lambda=-1), "gae_lambda"),
        (lambda b: b.finish(np.zeros((3, 2)), **PLAIN), r"next_value: expected float32\[1, 2\].*function"),
        (lambda b: b.finish(0.0, **PLAIN), "next_value: expected"),
        (lambda b: b.finish(None, **PLAIN), "next_value: expected"),
        (lambda b: b.finish(lambda obs: obs[:1], **PLAIN), r"next_value\(obs\): expected float32\[2\]"),
        (lambda b: b.finish(lambda obs: obs.fill(7) or int("critic"), **PLAIN), "critic"),
    ],
)
def test_refused_call_leaves_the_rollout_as_it_was(filled, call, message):
    buffer = filled(step([0, 0], [1, 1]), num_envs=2)
    with pytest.raises((TypeError, ValueError), match=message):
        call(buffer)
    buffer.add(step([1, 1], [2, 3]), value=[0, 0])
    rollout = buffer.finish(identity, **PLAIN)
    assert (rollout.steps.next_obs.tolist(), rollout.returns.tolist()) == ([[1, 1], [2, 3]], [[4, 5], [3, 4]])


def test_full_rollout_refuses_a_row_and_an_empty_one_refuses_to_finish(filled, make):
    buffer = filled(step(0, 1), num_steps=1)
    with pytest.raises(ValueError, match=r"num_steps=1.*finish"):
        buffer.add(step(1, 2), value=0)
    assert buffer.finish(identity, **PLAIN).returns.tolist() == [2]
    for empty in (buffer, make(1)):
        with pytest.raises(rb.NotEnoughData, match="empty rollout"):
            empty.finish(identity, **PLAIN)


def test_refused_first_write_fixes_no_layout(make):
    buffer = make(1)
    with pytest.raises(ValueError, match="value"):
        buffer.add(step(0, 1)._replace(extras=1), value=[1, 2])
    buffer.add(step(0, 1), value=0)
    assert len(buffer) == 1


@pytest.mark.parametrize(
    "options", [{"num_steps": 0}, {"num_steps": 1.5}, {"num_envs": 0}, {"frame_stack": 0}]
)
def test_bad_sizes_are_refused_by_name(make, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        make(**{"num_steps": 4, **options})
