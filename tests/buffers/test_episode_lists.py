"""`episodes`, `episode_ids` and `update(terminated=)`. The state machines compare them with the model too."""

import jax
import numpy as np
import pytest
import torch
from support import HOST, JAX, TORCH, Rows, assert_same
from support.checkpoints import load
from support.streams import Agents, chain, step

import replaybank as rb
import replaybank.jax as rbx
import replaybank.torch as rbt

EXAMPLE = step(0, 0)
INSIDE = "terminated: expected ids of episodes' last stored steps, got a step inside an episode at position 1"


def filled(runtime, capacity=8, **options):
    """Holds the episodes 0..2, terminated, and 10..11, running. Every reward is 1."""
    buffer = runtime.ReplayBuffer(capacity, example=EXAMPLE, **options)
    for each in chain(0, 1, 2, 3, rewards=[1] * 3, terminated=True) + chain(10, 11, 12, rewards=[1] * 2):
        buffer.add(each)
    return buffer


def table(buffer):
    episodes = buffer.episodes()
    columns = episodes.length, episodes.returns, episodes.terminated, episodes.finished
    return list(zip(*(column.tolist() for column in columns), strict=True))


def discounts(buffer):
    return buffer.get(buffer.ids(newest=5), gamma=0.5).discount.tolist()


def test_each_episode_has_a_row_and_lists_its_steps(runtime):
    buffer = filled(runtime)
    ids, episodes = buffer.ids(), buffer.episodes()
    expected = {
        "start": ids[[0, 3]],
        "env": np.int32([0, 0]),
        "length": np.int32([3, 2]),
        "returns": np.float32([3, 2]),
        "terminated": np.array([True, False]),
        "finished": np.array([True, False]),
    }
    assert type(episodes) is runtime.module.Episodes
    assert_same({name: getattr(episodes, name) for name in episodes.__match_args__}, expected)
    assert_same(buffer.episode_ids(episodes.start[0]), ids[:3])
    assert_same(buffer.episode_ids(ids[4]), ids[3:])
    assert_same(buffer.episode_ids(episodes.start[::-1].copy()), ids[[3, 4, 0, 1, 2]])
    assert_same(buffer.episode_ids(episodes.start[:0]), ids[:0])


def test_a_partly_evicted_episode_is_what_is_left_of_it_and_a_stale_start_has_no_steps(runtime):
    buffer = filled(runtime)
    start = buffer.episodes().start[0]
    for each in chain(12, 13, 14, 15, 16, rewards=[2] * 4, truncated=True):
        buffer.add(each)
    assert table(buffer) == [(2, 2, True, True), (6, 10, False, True)]
    assert_same(buffer.episode_ids(buffer.episodes().start[0]), buffer.ids()[:2])
    assert buffer.episode_ids(start).shape == (0, 2)
    buffer.clear()
    assert table(buffer) == [] and buffer.episodes().start.shape == (0, 2)


@pytest.mark.parametrize("runtime", [JAX, TORCH], ids=["jax", "torch"])
def test_a_device_lists_episodes_that_span_the_pieces_in_which_it_reads(runtime, monkeypatch):
    monkeypatch.setattr("replaybank.device.views.episodes._MOST_IDS", 2)
    buffer = filled(runtime)
    ids = buffer.ids()
    assert table(buffer) == [(3, 3, True, True), (2, 2, False, False)]
    assert_same(buffer.episode_ids(ids[[4, 3, 1]]), ids[[3, 4, 3, 4, 0, 1, 2]])


def test_more_episodes_than_fit_in_memory_are_refused(runtime, monkeypatch):
    buffer = filled(runtime)
    ids = np.repeat(buffer.ids()[:1], 1000, axis=0)
    monkeypatch.setattr("replaybank.core.memory.machine_memory", lambda: 20_000)
    with pytest.raises(ValueError, match="episode_ids: expected data that fits in 20,000 bytes"):
        buffer.episode_ids(ids)


@pytest.mark.parametrize("module", [rb, rbt])
def test_a_buffer_that_has_no_layout_yet_has_no_episodes(module):
    episodes = module.ReplayBuffer(4).episodes()
    assert episodes.start.shape == (0, 2) and episodes.returns.shape == episodes.finished.shape == (0,)
    assert module.SequenceBuffer(4).episodes().returns is None


def test_returns_are_summed_in_float64_and_a_nan_stays_in_its_episode(runtime):
    buffer = runtime.ReplayBuffer(8, example=EXAMPLE)
    episodes = [[np.inf, -np.inf], [2**24, 1, 1, -(2**24)], [5]]
    for rewards in episodes:
        for each in chain(*range(len(rewards) + 1), rewards=rewards):
            buffer.add(each)
    np.testing.assert_array_equal(buffer.episodes().returns, [np.nan, 2, 5])


def test_rows_have_episodes_without_rewards_and_a_load_leaves_the_last_running(runtime, tmp_path):
    rows = Rows(2)
    buffer = runtime.SequenceBuffer(8, 2, example=rows.example)
    rows.play(buffer, [".-", "T-", ".-"])
    buffer.save(tmp_path)
    buffer = load(runtime, tmp_path)
    episodes = buffer.episodes()
    assert episodes.returns is None and episodes.terminated is None
    assert (episodes.length.tolist(), episodes.finished.tolist()) == ([2, 1], [True, False])
    rows.play(buffer, [".."])
    episodes = buffer.episodes()
    assert (episodes.env.tolist(), episodes.finished.tolist()) == ([0, 0, 0, 1], [True, True, False, False])
    with pytest.raises(TypeError, match="terminated: expected only for a ReplayBuffer"):
        buffer.update(buffer.ids()[-1], terminated=True)


def test_a_success_judged_later_stops_the_bootstrap_and_ends_the_episode(runtime):
    buffer = filled(runtime)
    buffer.update(buffer.ids()[4], terminated=True)
    assert discounts(buffer) == [0.5, 0.5, 0, 0.5, 0]
    buffer.add(step(12, 13, 1))
    assert table(buffer) == [(3, 3, True, True), (2, 2, True, True), (1, 1, False, False)]
    assert buffer.noticed_cuts == 0


def test_false_restores_the_bootstrap_but_neither_ends_nor_joins_episodes(runtime):
    buffer = filled(runtime)
    buffer.update(buffer.ids()[[2, 4]], terminated=False)
    assert discounts(buffer) == [0.5] * 5
    buffer.add(step(12, 13, 1))
    assert table(buffer) == [(3, 3, False, True), (3, 3, False, False)]


def test_a_label_on_an_earlier_episode_leaves_a_cut_and_the_running_episode_alone(runtime):
    buffer = filled(runtime)
    buffer.cut()
    buffer.add(step(12, 13, 1))
    buffer.update(buffer.ids()[[2, 4]], terminated=[True, False])
    buffer.add(step(13, 14, 1))
    assert table(buffer) == [(3, 3, True, True), (2, 2, False, True), (2, 2, False, False)]
    assert_same(buffer.episode_ids(buffer.ids_at(0)), buffer.ids()[5:])


def test_the_episodes_of_more_than_a_thousand_steps_are_listed(runtime):
    buffer, rows = runtime.SequenceBuffer(1500, example=np.int32(0)), np.arange(1025, dtype=np.int32)
    buffer.extend(rows, done=rows % 400 == 399)
    assert buffer.episodes().length.tolist() == [400, 400, 225]


def test_of_repeated_ids_the_last_wins_and_a_truncation_stays(runtime):
    buffer = filled(runtime)
    buffer.update(buffer.ids()[[4, 4]], terminated=[True, False])
    buffer.add(step(12, 13, 1, truncated=True))
    buffer.update(buffer.ids()[[5, 5]], terminated=[False, True])
    assert table(buffer)[1:] == [(3, 3, True, True)] and buffer.contents().truncated[-1]


def test_a_step_inside_an_episode_is_refused_with_nothing_changed_unless_it_is_masked(runtime):
    buffer = filled(runtime)
    before, ids = buffer.contents(), buffer.ids()[[4, 3]]
    for label in True, False:
        with pytest.raises(ValueError, match=INSIDE):
            buffer.update(ids, reward=[7, 7], terminated=label)
    with pytest.raises(ValueError, match=r"terminated: expected bool\[2\], got bool\[3\]"):
        buffer.update(ids, terminated=[True] * 3)
    with pytest.raises(ValueError, match="terminated: expected bool, or only 0 and 1"):
        buffer.update(ids[0], terminated=0.5)
    assert_same(buffer.contents(), before)
    assert runtime.is_host or buffer.ignored_terminations() == 0
    buffer.update(ids, reward=[7, 7], terminated=True, mask=np.array([True, False]))
    assert table(buffer)[1] == (2, 8, True, True)


def test_agents_have_a_return_and_a_label_each_and_the_episode_ends_when_all_are_out(runtime):
    agents = Agents(1)
    buffer = runtime.ReplayBuffer(4, 1, example=agents.example)
    agents.play(buffer, [".", "0"])
    last, rewards = buffer.ids()[-1], buffer.contents().reward
    buffer.update(last, terminated=[True, True, False])
    assert table(buffer) == [(2, rewards.sum(0).tolist(), [True, True, False], False)]
    assert buffer.get(last, gamma=0.5).discount.tolist() == [0, 0, 0.5]
    buffer.update(last, terminated=True)
    assert table(buffer)[0][2:] == ([True] * 3, True)
    buffer.update(last, terminated=[True, False, False])
    assert table(buffer)[0][2:] == ([True, False, False], True)


@pytest.mark.parametrize("runtime", [HOST, TORCH, JAX], ids=lambda runtime: runtime.name)
def test_a_mixture_relabels_in_every_member_or_in_none(runtime):
    members = [filled(runtime), filled(runtime)]
    mixture = runtime.module.Mixture([getattr(member, "buffer", member) for member in members], [0.5, 0.5])

    def relabel(*positions):
        ids = np.column_stack([members[0].ids()[list(positions)], [0, 1]]).astype(np.int32)
        if runtime.is_jax:
            states = mixture.update(tuple(member.state for member in members), ids, terminated=True)
            members[0].state, members[1].state = states
        else:
            mixture.update(ids, terminated=True)

    with pytest.raises(ValueError, match=INSIDE):
        relabel(4, 3)
    assert [discounts(member)[-1] for member in members] == [0.5, 0.5]
    relabel(4, 4)
    assert [discounts(member)[-1] for member in members] == [0, 0]


@pytest.mark.parametrize("runtime", [TORCH, JAX], ids=lambda runtime: runtime.name)
def test_a_compiled_mixture_relabels_in_every_member_or_in_none(runtime):
    members = [filled(runtime), filled(runtime)]
    mixture = runtime.module.Mixture([member.buffer for member in members], [0.5, 0.5])

    def update(*state_ids_and_mask):
        return mixture.update(*state_ids_and_mask[:-1], terminated=True, mask=state_ids_and_mask[-1])

    compiled = (
        jax.jit(update) if runtime.is_jax else torch.compile(update, backend="aot_eager", fullgraph=True)
    )

    def relabel(*mask):
        """The first member's newest step, and the second's last two."""
        arrays = np.column_stack([members[0].ids()[[4, 3, 4]], [0, 1, 1]]).astype(np.int32), np.array(mask)
        if runtime.is_jax:
            members[0].state, members[1].state = compiled(tuple(each.state for each in members), *arrays)
        else:
            compiled(*(torch.as_tensor(array, device=members[0].device) for array in arrays))
        return [(discounts(member)[-1], member.ignored_terminations()) for member in members]

    assert relabel(True, True, True) == [(0.5, 0), (0.5, 1)]
    assert relabel(True, False, False) == [(0, 0), (0.5, 1)]


def test_a_label_reaches_an_incremental_save_and_every_runtime(runtime, tmp_path):
    buffer = filled(runtime)
    buffer.save(tmp_path)
    buffer.update(buffer.ids()[[2, 4]], terminated=[False, True])
    buffer.save(tmp_path)
    for other in HOST, TORCH, JAX:
        loaded = load(other, tmp_path)
        loaded.add(step(12, 13, 1))
        assert table(loaded) == [(3, 3, False, True), (2, 2, True, True), (1, 1, False, False)]


def test_ends_in_doubt_are_listed_as_not_terminated_and_a_label_does_not_settle_the_others():
    obs, dones = np.arange(40.0)[:, None], np.arange(40) % 10 == 9
    data = {"observations": obs, "next_observations": obs + 1, "actions": obs, "rewards": np.ones(40)}
    buffer = rb.ReplayBuffer.from_dataset(data | {"dones": dones})
    buffer.update(buffer.ids()[9], terminated=True)
    assert [row[:2] for row in table(buffer)] == [(10, 10)] * 4 and table(buffer)[0][2]
    with pytest.raises(ValueError, match=r"doubt|time limit"):
        buffer.sample(1, gamma=0.9)


@pytest.mark.parametrize("runtime", [TORCH, JAX], ids=lambda runtime: runtime.name)
def test_compiled_code_changes_nothing_and_counts_the_steps_inside_an_episode(runtime):
    buffer = filled(runtime)
    own, before, ids = buffer.buffer, buffer.contents(), buffer.ids()

    def relabel(*state_and_ids):
        *state, ids = state_and_ids
        return own.update(*state, ids, reward=ids[:, 0] * 0 + 7, terminated=True)

    compiled = (
        jax.jit(relabel) if runtime.is_jax else torch.compile(relabel, backend="aot_eager", fullgraph=True)
    )

    def run(ids):
        if runtime.is_jax:
            buffer.state = compiled(buffer.state, ids)
        else:
            compiled(torch.as_tensor(ids, device=own.device))

    run(ids[[4, 3]])
    run(ids[[0, 1]])
    assert buffer.ignored_terminations() == 3
    assert_same(buffer.contents(), before)
    null = buffer.get(np.full((5, 2), -1, np.int32), gamma=0.5)
    assert not any(np.any(leaf) for leaf in (null.obs, null.next_obs, null.reward, null.done))
    run(ids[[2, 4]])
    assert table(buffer) == [(3, 9, True, True), (2, 8, True, True)] and buffer.ignored_terminations() == 3


def test_under_jit_the_lists_are_refused():
    buffer = rbx.ReplayBuffer(8)
    for call in buffer.episodes, lambda state: buffer.episode_ids(state, np.zeros(2, np.int32)):
        with pytest.raises(TypeError, match="expected a concrete one"):
            jax.jit(call)(buffer.init(EXAMPLE))
