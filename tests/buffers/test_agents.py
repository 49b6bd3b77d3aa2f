"""A termination for each agent."""

import pickle

import numpy as np
import pytest
from support import HOST, Chunk, NStep, Pair, Window, assert_same, stack, step
from support.checkpoints import load
from support.filled import samplers, vary_priorities
from support.mixtures import mix
from support.streams import Agents

import replaybank as rb
from replaybank import datasets


def team(runtime, *flags, **options):
    """Steps 0>1>2... of two agents with every reward 1. Each of `flags` is one step's `terminated`."""
    steps = [step(t, t + 1, [1, 1], out) for t, out in enumerate(flags)]
    buffer = runtime.ReplayBuffer(8, example=steps[0], **options)
    buffer.extend(stack(steps))
    return buffer


def filled(runtime, sampler):
    source = Agents(2)
    options = {"example": source.example, "sampler": sampler, "frame_stack": {"observation": 2}}
    pair = Pair.make(runtime, "ReplayBuffer", 28, 2, **options)
    source.play(pair, zip("..1T.0..2.1..1.U.2.", "-.-0.-j.2-.T-1.0.--", strict=True))
    vary_priorities(pair)
    return pair


def test_each_agents_sum_stops_at_its_own_termination(runtime):
    buffer = team(runtime, [0, 0], [0, 1], [0, 1])
    batch = buffer.get(buffer.ids(), gamma=0.5, n_step=3)
    assert batch.reward.tolist() == [[1.75, 1.5], [1.5, 1], [1, 1]]
    assert batch.discount.tolist() == [[0.125, 0], [0.25, 0], [0.5, 0]]
    assert batch.terminated.tolist() == [[False, True]] * 3
    assert batch.steps.tolist() == [3, 2, 1] and batch.next_obs.tolist() == [3, 3, 3] and not batch.done.any()


def test_the_episode_ends_when_the_last_agent_is_out(runtime):
    buffer = team(runtime, [0, 0], [0, 1], [1, 1], [0, 0])
    batch = buffer.get(buffer.ids()[0], gamma=0.5, n_step=4)
    assert (batch.reward.tolist(), batch.discount.tolist(), batch.steps, batch.done) == (
        [1.75, 1.5],
        [0, 0],
        3,
        True,
    )
    windows = buffer.get_sequences(buffer.ids()[0], 4, "episode")
    assert windows.done.tolist() == [0, 0, 1, 0] and windows.mask.tolist() == [1, 1, 1, 0]
    assert windows.data.terminated.tolist() == [[0, 0], [0, 1], [1, 1], [0, 0]]


def test_a_nan_reward_of_an_agent_that_is_out_spoils_no_earlier_sum(runtime):
    steps = [step(0, 1, [1, 2], [0, 1]), step(1, 2, [1, np.nan], [0, 1])]
    buffer = runtime.ReplayBuffer(4, example=steps[0])
    buffer.extend(stack(steps))
    assert buffer.get(buffer.ids()[0], gamma=1.0, n_step=2).reward.tolist() == [2, 2]


def closeness(achieved, desired):
    return 1 / (1 + abs(achieved - desired)[:, np.array([0, 1, 0])] * np.float32([1, 2, 3]))


def nearly_there(achieved, desired):
    """Each agent is out once the goal is less than its own distance ahead."""
    return (desired - achieved)[:, :1] <= np.float32([0, 4, 9])


VIEWS = {
    "1-step": NStep(1, 0.9),
    "4-step": NStep(4, 0.9),
    "goals": NStep(3, 0.9, rb.Hindsight(closeness)),
    "goals that end, 1-step": NStep(1, 0.9, rb.Hindsight(closeness, terminated_fn=nearly_there)),
    "goals that end": NStep(3, 0.9, rb.Hindsight(closeness, "episode", terminated_fn=nearly_there)),
    "within": Window(3, "within"),
    "episode": Window(5, "episode"),
    "chunks": Chunk({"terminated": [0, 1], "reward": [0, 1]}),
}


@pytest.mark.parametrize("view", list(VIEWS))
def test_every_view_reads_as_in_the_model(runtime, view):
    pair = filled(runtime, rb.Prioritized())
    assert pair.check_sample(VIEWS[view], ask=False)
    pair.check_get(VIEWS[view])


@pytest.mark.parametrize("sampler", list(samplers()))
def test_a_period_counts_from_the_teams_first_step(runtime, sampler):
    assert filled(runtime, samplers(2)[sampler]).check_sample(NStep(3), ask=False)


def test_checkpoints_keep_each_agents_flags(runtime, tmp_path):
    pair = filled(runtime, rb.Uniform())
    pair.check_contents()
    pair.buffer.save(tmp_path)
    for buffer in (load(runtime, tmp_path), pickle.loads(pickle.dumps(load(HOST, tmp_path)))):
        pair.buffer = buffer
        pair.check_contents()
        pair.check_get(NStep(4))


def test_a_host_checkpoint_of_agents_loads_on_every_runtime(runtime, tmp_path):
    buffer = team(HOST, [0, 0], [0, 1], [1, 1], [1, 0])
    buffer.save(tmp_path)
    loaded = load(runtime, tmp_path)
    assert_same(loaded.get(loaded.ids(), gamma=0.5, n_step=3), buffer.get(buffer.ids(), gamma=0.5, n_step=3))


def test_a_mixture_gives_each_agents_discount_and_refuses_a_member_without_agents(runtime):
    batch = mix([team(runtime, [0, 1]), team(runtime, [1, 0])]).sample(4, gamma=0.5)
    assert batch.discount.tolist() == [[[0.5, 0], [0, 0.5]][member] for member in batch.source]
    with pytest.raises(ValueError, match=r"step.terminated as bool\[2\]"):
        mix([team(runtime, [0, 1]), team(runtime, False)]).sample(4, gamma=0.5)


def test_a_vector_reward_with_one_flag_for_the_env_is_as_before(runtime):
    buffer = team(runtime, [False], [True])
    batch = buffer.get(buffer.ids(), gamma=0.5)
    assert batch.terminated.tolist() == [False, True] and batch.discount.tolist() == [[0.5, 0.5], [0, 0]]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (step(0, 1, [1, 1], [0, 0, 0]), r"step.terminated: expected bool\[\], or bool\[2\] like the reward"),
        (step(0, 1, 1, [0, 0]), "step.terminated: .* if the reward is a vector"),
        (step(0, 1, [1, 1], [0, 0], [0, 0]), "step.truncated: .* one flag for each env"),
    ],
)
def test_flags_of_neither_the_envs_shape_nor_the_rewards_are_refused(runtime, example, message):
    with pytest.raises(ValueError, match=message):
        runtime.ReplayBuffer(4, example=example)


@pytest.mark.parametrize(("first", "then"), [([0, 0], False), (False, [0, 0]), ([0, 0], [0, 0, 0])])
def test_a_later_write_must_keep_to_the_first_ones_flags(runtime, first, then):
    buffer = team(runtime, first)
    with pytest.raises(ValueError, match=r"step\.terminated: expected"):
        buffer.add(step(1, 2, [1, 1], then))
    assert len(buffer) == 1


def test_a_first_write_of_several_envs_tells_agents_from_envs():
    obs, reward = np.zeros(2, np.float32), np.ones((2, 2), np.float32)
    for terminated, discount in (([True, False], [[0, 0], [1, 1]]), ([[1, 0], [0, 0]], [[0, 1], [1, 1]])):
        buffer = rb.ReplayBuffer(4, 2)
        buffer.add(rb.Step(obs, obs, reward, obs + 1, terminated))
        assert buffer.get(buffer.ids(), gamma=1.0).discount.tolist() == discount


def test_a_rollout_stops_each_agents_bootstrap_and_trace(runtime):
    if runtime.is_jax:
        pytest.skip("JAX has no RolloutBuffer")
    buffer = runtime.module.RolloutBuffer(5)
    for t, out in enumerate([[0, 0], [0, 1], [1, 1], [0, 0], [1, 0]]):
        buffer.add(step(t, t + 1, [1, 1], out), value=np.float32([2, 4]))
    asked = []

    def next_value(obs):
        asked.extend(obs.tolist())
        return np.float32([[np.nan, 8]])

    rollout = buffer.finish(next_value, gamma=0.5, gae_lambda=1.0)
    # With lambda 1 a return is the discounted rewards up to the agent's end, and then the bootstrap.
    assert rollout.returns.tolist() == [[1.75, 1.5], [1.5, 1], [1, 1], [1.5, 3.5], [1, 5]]
    assert rollout.first.tolist() == [1, 0, 0, 1, 0] and asked == [5]
    assert rollout.steps.terminated.tolist()[1] == [False, True]


def test_a_buffer_of_agents_is_refused_as_a_dataset():
    with pytest.raises(ValueError, match="a termination for each agent"):
        datasets.read(team(HOST, [0, 1]))
