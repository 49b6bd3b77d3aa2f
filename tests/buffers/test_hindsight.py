"""Hindsight: small cases with known answers."""

import itertools

import numpy as np
import pytest
from support import assert_drawn_evenly, assert_same, assert_shares, stack, step

import replaybank as rb

STORED_GOAL, STORED_REWARD = 99, -5


def reached(achieved, desired):
    return achieved == desired


def sparse(achieved, desired):
    return (achieved == desired) - 1.0


def episode(*achieved, goal=STORED_GOAL, **ending):
    def observe(value):
        return {"achieved_goal": np.float32(value), "desired_goal": np.float32(goal)}

    steps = [
        step(0, 0, STORED_REWARD, extras={"bonus": np.float32(10 * b)})._replace(
            obs=observe(a), next_obs=observe(b)
        )
        for a, b in itertools.pairwise(achieved)
    ]
    return [*steps[:-1], steps[-1]._replace(**dict.fromkeys(ending, np.True_))]


def filled(runtime, steps):
    buffer = runtime.ReplayBuffer(4, example=steps[0])
    for each in steps:
        buffer.add(each)
    return buffer


def draw(buffer, strategy, ratio=1.0, n_step=1, reward_fn=sparse, **options):
    hindsight = rb.Hindsight(reward_fn, strategy, ratio, **options)
    batch = buffer.sample(1024, gamma=0.5, n_step=n_step, hindsight=hindsight)
    assert_same(batch.obs["desired_goal"], batch.next_obs["desired_goal"])
    return batch


def goals(batch, start):
    return batch.obs["desired_goal"][batch.obs["achieved_goal"] == start]


def outcomes(batch, start, *names):
    rows = batch.obs["achieved_goal"] == start
    return set(zip(*(getattr(batch, name)[rows].tolist() for name in names), strict=True))


@pytest.mark.parametrize(
    ("strategy", "options", "from_first", "from_last"),
    [
        ("final", {}, {3: 1}, {3: 1}),
        ("future", {}, {1: 1, 2: 1, 3: 1}, {3: 1}),
        ("episode", {}, {1: 1, 2: 1, 3: 1}, {1: 1, 2: 1, 3: 1}),
        ("geometric", {}, {1: 4, 2: 2, 3: 1}, {3: 1}),
        ("geometric", {"decay": 1.0}, {1: 1, 2: 1, 3: 1}, {3: 1}),
        ("geometric", {"decay": 0.0}, {1: 1}, {3: 1}),
    ],
)
def test_goals_are_those_achieved_after_an_action(runtime, strategy, options, from_first, from_last):
    for ending in {}, {"truncated": True}:
        batch = draw(filled(runtime, episode(0, 1, 2, 3, **ending)), strategy, **options)
        assert_shares(goals(batch, 0), from_first)
        assert_shares(goals(batch, 2), from_last)
        assert_same(
            batch.reward, np.float32(sparse(batch.next_obs["achieved_goal"], batch.obs["desired_goal"]))
        )


@pytest.mark.parametrize("ending", [{"terminated": True}, {"truncated": True}, {}], ids=str)
def test_goals_come_from_no_other_episode_and_no_overwritten_step(runtime, ending):
    buffer = filled(runtime, episode(0, 1, 2, 3, **ending) + episode(10, 11, 12, 13))
    assert_drawn_evenly(goals(draw(buffer, "future"), 11), [12, 13])
    assert_drawn_evenly(goals(draw(buffer, "episode"), 11), [11, 12, 13])
    for strategy in "future", "final", "episode", "geometric":
        assert set(goals(draw(buffer, strategy), 2)) == {3}


def test_goals_never_cross_an_explicit_cut(runtime):
    buffer = filled(runtime, episode(0, 1, 2))
    buffer.cut()
    buffer.add(*episode(2, 3))
    batch = draw(buffer, "episode")
    assert (set(goals(batch, 0)), set(goals(batch, 2))) == ({1, 2}, {3})


def test_rows_are_relabelled_one_by_one_and_storage_is_left_alone(runtime):
    buffer = filled(runtime, episode(0, 1, 2, 3))
    before = buffer.contents()
    batch = draw(buffer, "final", ratio=0.75)
    kept = batch.obs["desired_goal"] == STORED_GOAL
    assert_shares(kept[:256], {True: 1, False: 3})
    assert_same(batch.reward == STORED_REWARD, kept)
    assert_same(buffer.contents(), before)


def test_each_reward_of_an_n_step_sum_is_recomputed_with_its_own_extras(runtime):
    def reward_fn(achieved, desired, extras):
        return sparse(achieved, desired) + extras["bonus"]

    batch = draw(
        filled(runtime, episode(0, 1, 2, 3)), "final", n_step=3, reward_fn=reward_fn, with_extras=True
    )
    assert outcomes(batch, 0, "reward", "discount") == {(9 + 0.5 * 19 + 0.25 * 30, 0.125)}


def test_success_under_the_new_goal_terminates_and_stops_the_sum(runtime):
    batch = draw(filled(runtime, episode(0, 1, 2, 3)), "future", n_step=2, terminated_fn=reached)
    assert outcomes(batch, 0, "steps", "reward", "discount", "terminated", "done") == {
        (1, 0, 0, True, True),
        (2, -1, 0, True, True),
        (2, -1.5, 0.25, False, False),
    }
    assert (batch.next_obs["achieved_goal"] == batch.obs["achieved_goal"] + batch.steps).all()


def test_real_success_relabelled_to_a_goal_not_reached_bootstraps(runtime):
    buffer = filled(runtime, episode(0, 1, 2, goal=2, terminated=True) + episode(10, 11))
    batch = draw(buffer, "episode", n_step=2, terminated_fn=reached)
    assert outcomes(batch, 1, "reward", "discount", "terminated", "done") == {
        (-1, 0.5, False, True),
        (0, 0, True, True),
    }


def test_stored_termination_stands_without_terminated_fn(runtime):
    batch = draw(filled(runtime, episode(0, 1, 2, goal=2, terminated=True)), "episode")
    assert outcomes(batch, 1, "discount", "terminated") == {(0, True)}


def test_goals_are_found_at_the_far_ends_of_long_episodes(runtime):
    buffer = runtime.ReplayBuffer(3000, example=episode(0, 1)[0])
    buffer.extend(stack(episode(*range(2501), terminated=True) + episode(*range(5000, 6501))))
    batch = draw(buffer, "final")
    assert_same(
        batch.obs["desired_goal"], np.where(batch.obs["achieved_goal"] < 5000, *np.float32([2500, 6500]))
    )
    thirds = (draw(buffer, "episode").obs["desired_goal"] - 1) // 500
    assert_drawn_evenly(thirds, [2, 3, 4, 10, 11, 12])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward_fn": lambda a, d: 0.0}, "reward_fn"),
        ({"reward_fn": lambda a, d: a[:1]}, "reward_fn"),
        ({"reward_fn": lambda a, d: a[..., None] * np.ones(2)}, "reward_fn"),
        ({"terminated_fn": lambda a, d: (a == d).any()}, "terminated_fn"),
    ],
)
def test_function_that_returns_the_wrong_shape_is_refused(runtime, options, message):
    buffer = filled(runtime, episode(0, 1, 2))
    before = buffer.contents()
    with pytest.raises(ValueError, match=message):
        draw(buffer, "future", **options)
    assert_same(buffer.contents(), before)


@pytest.mark.parametrize(
    "obs",
    [
        np.float32(0),
        {"achieved_goal": np.float32(0)},
        {"achieved_goal": np.float32([0, 0]), "desired_goal": np.float32([0, 0, 0])},
    ],
    ids=["no dict", "a key missing", "shapes differ"],
)
def test_observations_without_matching_goals_are_refused(runtime, obs):
    buffer = filled(runtime, [step(0, 0)._replace(obs=obs, next_obs=obs)])
    with pytest.raises((ValueError, TypeError), match="desired_goal"):
        draw(buffer, "future")
