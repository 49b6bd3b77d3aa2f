"""ReplayBuffer: episode ends, n-step sums, cuts and rewards, in small cases with known answers."""

import numpy as np
import pytest
from support import NStep, Pair, Steps, assert_drawn_evenly, assert_same, chain, stack, step, take
from support.trees import fields

import replaybank as rb


def filled(runtime, steps, example=None):
    buffer = runtime.ReplayBuffer(4, example=example or step(0, 0))
    for each in steps:
        buffer.add(each)
    return buffer


def read(buffer, gamma=0.5, n_step=3):
    """The transition from each stored step, oldest first, as a dict of fields."""
    batch = buffer.get(buffer.ids(newest=4), gamma=gamma, n_step=n_step)
    return take(fields(batch), batch.mask)


def assert_first_is(transitions, **expected):
    assert {name: transitions[name][0] for name in expected} == expected


def test_truncated_step_bootstraps_from_its_final_observation(runtime):
    buffer = filled(runtime, [*chain(0, 1, 2, truncated=True), step(100, 101)])
    batch = buffer.sample(1024, gamma=0.5)
    assert_drawn_evenly(zip(batch.obs, batch.next_obs, strict=True), [(0, 1), (1, 2), (100, 101)])
    assert (batch.discount == 0.5).all() and not batch.terminated.any()
    assert_same(batch.done, batch.obs == 1)


def test_autoreset_filler_is_skipped_and_envs_are_not_weighted_equally(runtime):
    buffer = runtime.ReplayBuffer(8, 2, example=step(0, 0))
    buffer.add(stack([step(0, 1, terminated=True), step(10, 11)]), [True, True])
    buffer.add(stack([step(1, 100), step(11, 12)]), [False, True])
    buffer.add(stack([step(100, 101), step(12, 13)]), [True, True])
    batch = buffer.sample(1024, gamma=0.5)
    assert len(buffer) == 5
    steps = [(0, 1), (100, 101), (10, 11), (11, 12), (12, 13)]
    assert_drawn_evenly(zip(batch.obs, batch.next_obs, strict=True), steps)


def test_n_step_and_gamma_belong_to_the_call(runtime):
    buffer = filled(runtime, chain(0, 1, 2, 3, rewards=[1, 2, 4]))
    assert_first_is(read(buffer, n_step=1), reward=1, discount=0.5, steps=1, next_obs=1)
    assert_first_is(read(buffer), reward=3, discount=0.125, steps=3, next_obs=3)
    assert_first_is(read(buffer, gamma=0.0), reward=1, discount=0, steps=3, terminated=False)


@pytest.mark.parametrize(("n_step", "sums"), [(3, [12, 15, 11, 6]), (9, [18, 15, 11, 6])])
def test_sum_stops_at_the_newest_step_and_never_reaches_the_oldest(runtime, n_step, sums):
    got = read(filled(runtime, chain(*range(7), rewards=[1, 2, 3, 4, 5, 6])), gamma=1.0, n_step=n_step)
    assert got["reward"].tolist() == sums
    assert not got["done"].any()


@pytest.mark.parametrize(
    ("terminated", "truncated", "discount"), [(False, True, 0.25), (True, False, 0), (True, True, 0)]
)
def test_sum_stops_at_the_end_of_the_episode(runtime, terminated, truncated, discount):
    episode = chain(0, 1, 2, rewards=[1, 2], terminated=terminated, truncated=truncated)
    got = read(filled(runtime, [*episode, step(50, 51, reward=100)]))
    assert_first_is(got, reward=2, discount=discount, next_obs=2, steps=2, done=True, terminated=terminated)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_reward_of_the_next_episode_cannot_poison_a_sum(runtime, poison):
    got = read(filled(runtime, [step(0, 1, reward=1, truncated=True), step(5, 6, reward=poison)]))
    assert_same(got["reward"], np.float32([1, poison]))


def test_one_step_reward_keeps_its_bits(runtime):
    rewards = np.float32([-0.0, 0.1, -np.inf, 1e-42])
    buffer = filled(runtime, chain(0, 1, 2, 3, 4, rewards=list(rewards)))
    assert_same(buffer.contents().reward, rewards)
    assert_same(read(buffer, n_step=1)["reward"], rewards)


def test_explicit_cut_is_a_truncation_that_contents_do_not_show(runtime):
    buffer = filled(runtime, [step(0, 1, reward=1)])
    buffer.cut()
    assert_first_is(read(buffer), done=True)
    buffer.add(step(1, 2, reward=1))
    assert_first_is(read(buffer, n_step=2), reward=1, done=True, terminated=False, discount=0.5, next_obs=1)
    assert_same(buffer.contents(), stack(chain(0, 1, 2, rewards=[1, 1])))


def test_cut_leaves_a_termination_a_termination(runtime):
    buffer = filled(runtime, [step(0, 1, terminated=True)])
    buffer.cut()
    assert_first_is(read(buffer), terminated=True, discount=0)


@pytest.mark.parametrize(
    ("next_obs", "obs", "is_cut"),
    [(1, 2, True), (0.0, -0.0, True), (0.0, 1e-42, True), (np.nan, np.nan, False)],
)
def test_cut_is_noticed_by_comparing_bits(runtime, next_obs, obs, is_cut):
    steps = [step(7, next_obs, reward=1), step(obs, 8, reward=2)]
    buffer = filled(runtime, steps)
    assert_first_is(read(buffer), reward=1 if is_cut else 2, done=is_cut, terminated=False)
    assert_same(buffer.contents(), stack(steps))


def test_cut_is_judged_in_the_stored_dtype(runtime):
    steps = [step(0, 0)._replace(next_obs=np.float64(0.1)), step(0, 1)._replace(obs=np.float64(0.1 + 1e-12))]
    assert_first_is(read(filled(runtime, steps)), steps=2, done=False)


def test_shuffled_steps_come_back_whole_and_unjoined(runtime):
    steps = take(stack(chain(0, 1, 2, 3, 4, rewards=[1, 2, 3, 4])), [2, 0, 3, 1])
    buffer = filled(runtime, [])
    buffer.extend(steps)
    got = read(buffer)
    assert_same([got["obs"], got["reward"], got["next_obs"]], [steps.obs, steps.reward, steps.next_obs])


def test_first_reward_as_an_integer_does_not_make_rewards_integers(runtime):
    first = step(0, 1)._replace(reward=0)
    buffer = filled(runtime, [first, step(1, 2)._replace(reward=0.5)], example=first)
    assert_same(buffer.contents().reward, np.float32([0, 0.5]))


@pytest.mark.parametrize("example_reward", [np.float32(0), np.zeros(1)], ids=["scalar", "column"])
def test_rewards_and_flags_added_as_columns_come_back_flat(runtime, example_reward):
    steps = stack(chain(0, 1, 2, 3, 4, rewards=[1, 2, 3, 4], terminated=True))
    buffer = filled(runtime, [], example=step(0, 0)._replace(reward=example_reward))
    columns = {name: getattr(steps, name)[:, None] for name in ("reward", "terminated", "truncated")}
    buffer.extend(steps._replace(**columns))
    got = read(buffer, n_step=1)
    assert_same([got["reward"], got["discount"]], [steps.reward, np.float32([0.5, 0.5, 0.5, 0])])
    assert_same(buffer.contents(), steps)


def test_vector_rewards_are_summed_apart_and_discount_has_their_shape(runtime):
    steps = chain(0, 1, 2, rewards=[[1, 2, 3], [10, 20, 30]], truncated=True)
    got = read(filled(runtime, steps, example=steps[0]))
    assert_same(got["reward"], np.float32([[6, 12, 18], [10, 20, 30]]))
    assert_same(got["discount"], np.float32([[0.25] * 3, [0.5] * 3]))


@pytest.mark.parametrize("dtype", [np.int64, np.float32, np.uint8])
def test_flags_may_be_numbers_and_truncated_may_be_left_out(runtime, dtype):
    buffer = runtime.ReplayBuffer(8, 2, example=step(0, 0))
    steps = stack([step(0, 1, terminated=True), step(5, 6)])
    buffer.add(rb.Step(*steps[:4], dtype([1, 0])))
    assert_same(buffer.contents(), steps)


def test_python_integers_in_extras_come_back_as_int32(runtime):
    steps = [step(t, t + 1, extras={"skill": 7, "t": t}) for t in range(3)]
    got = read(filled(runtime, steps, example=steps[0]))
    assert_same(got["extras"], {"skill": np.int32([7, 7, 7]), "t": np.int32([0, 1, 2])})


def test_host_layout_comes_from_the_first_write_of_either_kind():
    for write in "add", "extend":
        steps = Steps(2)
        pair = Pair(rb.ReplayBuffer(6, 2, seed=0), steps.example)
        getattr(steps, write)(pair, "-." if write == "add" else ["-.", ".T"])
        steps.play(pair, ["..", "U."])
        pair.check_contents()
        pair.check_sample(NStep(2))


def test_host_first_step_may_be_all_python_values():
    buffer = rb.ReplayBuffer(4)
    buffer.add(rb.Step([0.0, 1.0], 2, 0, [1.0, 2.0], 0, extras={"t": 0}))
    buffer.add(rb.Step([1.0, 2.0], 3, 0.5, [2.0, 3.0], True, extras={"t": 1}))
    obs = np.float64([[0, 1], [1, 2]])
    flags = np.bool_([False, True]), np.bool_([False, False])
    expected = rb.Step(obs, np.int64([2, 3]), np.float32([0, 0.5]), obs + 1, *flags, {"t": np.int32([0, 1])})
    assert_same(buffer.contents(), expected)
