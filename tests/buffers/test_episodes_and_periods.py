"""Draws of whole episodes, samplers with a period, and rare starts while a buffer changes."""

import copy
import pickle

import numpy as np
import pytest
from support import HOST, TORCH, Chunk, NStep, Window, assert_drawn_evenly, assert_same, assert_shares
from support.checkpoints import load, read_manifest
from support.filled import empty, filled, rows_of, samplers, vary_priorities
from support.mixtures import mix

import replaybank as rb

KINDS = ["SequenceBuffer", "ReplayBuffer"]
SAMPLERS = list(samplers())


def test_finished_episodes_with_their_first_step_are_drawn_equally_often(runtime):
    episodes = range(5), range(10, 11), range(100, 150), range(200, 204)
    buffer = rows_of(runtime, *episodes, capacity=58, running=True)
    windows = buffer.sample(1000, 3, "episode")
    assert_drawn_evenly(map(tuple, windows.data["obs"].tolist()), [(10, 0, 0), (100, 101, 102)])
    assert (windows.mask.sum(axis=1) == np.where(windows.data["obs"][:, 0] == 10, 1, 3)).all()


def test_an_episode_can_be_drawn_once_it_is_cut(runtime):
    buffer = rows_of(runtime, range(1, 4), running=True)
    assert not buffer.can_sample(4, "episode")
    with pytest.raises(rb.NotEnoughData):
        buffer.sample(1, 4, "episode")
    buffer.cut()
    assert buffer.sample(1, 4, "episode").data["obs"].tolist() == [[1, 2, 3, 0]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_whole_episodes_read_as_in_the_model(runtime, kind, sampler):
    pair = filled(runtime, kind, samplers()[sampler])
    assert pair.check_sample(Window(4, "episode"))
    pair.check_get(Window(4, "episode"))


@pytest.mark.parametrize("sampler", [rb.Uniform(period=3), rb.Prioritized(period=3), rb.Recent(20, period=3)])
def test_a_period_counts_from_each_episodes_start(runtime, sampler):
    buffer = rows_of(runtime, range(7), range(10, 13), sampler=sampler)
    assert_drawn_evenly(buffer.sample(1000, 2, "pad").data["obs"][:, 0], [0, 3, 6, 10])


def test_a_period_counts_overwritten_steps_too(runtime):
    buffer = rows_of(runtime, range(9), capacity=7, sampler=rb.Uniform(period=3))
    assert_drawn_evenly(buffer.sample(200, 1).data["obs"][:, 0], [3, 6])


def test_a_step_off_the_period_keeps_a_priority_but_has_no_mass(runtime):
    buffer = rows_of(runtime, range(4), sampler=rb.Prioritized(1.0, 1.0, 0.0, period=2))
    buffer.update_priorities(buffer.ids(), np.float32([1, 100, 3, 100]))
    assert buffer.priorities(buffer.ids()).tolist() == [1, 100, 3, 100]
    assert_shares(buffer.sample(1000, 1).data["obs"][:, 0], {0: 1, 2: 3})
    np.testing.assert_allclose(buffer.get(buffer.ids(), 1).weight, [1, 0, 1 / 3, 0], rtol=1e-5)


VIEWS = {name: Window(3, name) for name in ("cross", "within", "pad", "align_end", "episode")}
VIEWS |= {"3-step": NStep(3), "chunks": Chunk({"action": [0, 1]}, margin=(1, 1))}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_view_draws_on_the_period_as_in_the_model(runtime, sampler):
    pair = filled(runtime, "ReplayBuffer", samplers(2)[sampler])
    for view in VIEWS.values():
        assert pair.check_sample(view, ask=not runtime.is_jax)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("period", [1, 4])
def test_rare_starts_stay_exact_while_the_buffer_changes(sampler, period):
    """The host keeps trees of rare starts, which must follow writes, laps, cuts, clears and priorities."""
    pair, source = empty(HOST, "SequenceBuffer", samplers(period)[sampler], 38, 2)
    views = [Window(2, "episode"), Window(9, "within"), Window(17), Chunk({"n": 0}, margin=(6, 2))]
    random = np.random.default_rng(period)
    for turn in range(40):
        words = random.choice(list(".T-"), (random.choice([1, 1, 3, 8, 45]), 2), p=[0.75, 0.1, 0.15])
        source.extend(pair, words)
        if turn % 7 == 6:
            pair.cut(np.array([True, False]))
        if turn % 17 == 16:
            pair.clear()
        if turn % 3 == 0:
            vary_priorities(pair, turn)
        for view in views + [Window(11, "within")] * (turn % 9 == 8):
            pair.check_sample(view, 200)


def test_within_windows_follow_the_priorities_of_starts_that_have_fallen_far(runtime):
    buffer = rows_of(runtime, range(6), range(10, 15), sampler=rb.Prioritized(1.0, 1.0, 0.0))
    starts = buffer.ids()[[0, 1, 2, 6, 7]]
    for priorities in ([1, 2, 3, 4, 0], [0, 5, 1, 1, 2]):
        buffer.update_priorities(starts, np.float32(priorities) * np.float32(1e-9))
        drawn = buffer.sample(1000, 4, "within").data["obs"][:, 0]
        assert_shares(drawn, dict(zip([0, 1, 2, 10, 11], priorities, strict=True)))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_checkpoint_keeps_the_period_and_each_steps_place_in_its_episode(runtime, sampler, tmp_path):
    pair = filled(runtime, "SequenceBuffer", samplers(3)[sampler])
    pair.buffer.save(tmp_path)
    assert read_manifest(tmp_path)["options"]["sampler"]["period"] == 3
    for reader in {runtime, HOST}:
        pair.buffer = load(reader, tmp_path)
        assert pair.buffer.sampler == samplers(3)[sampler]
        assert pair.check_sample(Window(2))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_copy_draws_the_rare_starts_that_the_original_does(sampler, tmp_path):
    pair, source = empty(HOST, "ReplayBuffer", samplers(5)[sampler])
    for words in (["..T"] * 9, ["T..", "...", ".T."] * 2):
        source.extend(pair, words)
        pair.buffer.sample_sequences(8, 2, "episode"), pair.buffer.sample(8, gamma=0.5)
    buffer = pair.buffer
    buffer.save(tmp_path)
    draws = [
        (each.sample_sequences(32, 2, "episode"), each.sample(32, gamma=0.5))
        for each in (rb.load(tmp_path), pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer), buffer)
    ]
    for episodes, steps in draws[:-1]:
        assert_same(episodes, draws[-1][0])
        assert_same(steps, draws[-1][1])


def test_a_mixture_draws_whole_episodes_and_keeps_each_members_period(runtime):
    one = rows_of(runtime, range(3), range(5, 7), sampler=rb.Uniform(period=2))
    mixture = mix([one, rows_of(runtime, range(10, 12), range(20, 21))])
    assert_drawn_evenly(mixture.sample(400, 2, "episode").data["obs"][:, 0], [0, 5, 10, 20])
    assert_drawn_evenly(mixture.sample(600, 1).data["obs"][:, 0], [0, 2, 5, 10, 11, 20])


def test_an_item_buffer_refuses_a_period(runtime):
    with pytest.raises(ValueError, match="no period for an ItemBuffer"):
        runtime.ItemBuffer(4, example=np.int32(0), sampler=rb.Uniform(period=2))


@pytest.mark.parametrize("make", [rb.Uniform, rb.Prioritized, lambda period: rb.Recent(5, period=period)])
@pytest.mark.parametrize(
    ("period", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError), (None, TypeError)]
)
def test_a_period_is_a_whole_number_of_1_or_more(make, period, error):
    with pytest.raises(error, match="period: expected an integer"):
        make(period=period)


def test_a_sampler_shows_its_period_only_if_it_has_one():
    assert repr(rb.Uniform()) == "Uniform()"
    assert repr(rb.Recent(5)) == "Recent(newest=5, half_life=None)"
    assert repr(rb.Prioritized(period=40)) == "Prioritized(alpha=0.6, beta=0.4, eps=1e-06, period=40)"
    assert rb.Uniform(period=2) != rb.Uniform() == rb.Uniform(period=1)


DRAWS = {
    "episodes": lambda buffer: buffer.sample(64, 2, "episode").start,
    "chunks": lambda buffer: buffer.sample_chunks(64, {"obs": 0}).ids,
    "filled rows": lambda buffer: buffer.unread(buffer.cursor(), 64, 2, fill=True)[0].start,
    "future ids": lambda buffer: buffer.future_ids(buffer.ids()[np.zeros(64, int)])[0],
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("runtime", [HOST, TORCH], ids=["host", "torch"])
def test_a_buffer_with_its_own_generator_does_not_repeat_a_draw(runtime, draw):
    buffer = rows_of(runtime, range(5), range(10, 15))
    assert (draw(buffer) != draw(buffer)).any()
