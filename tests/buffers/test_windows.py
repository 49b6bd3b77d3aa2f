"""Windows: small cases with known answers, then every small case against the model."""

import itertools

import numpy as np
import pytest
from support import (
    HOST,
    JAX,
    TORCH,
    Pair,
    Rows,
    Steps,
    Window,
    assert_drawn_evenly,
    assert_same,
    assert_shares,
)

import replaybank as rb

BOUNDARIES = ["cross", "within", "pad", "align_end"]
INT = np.int32(0)


def filled(runtime, capacity, rows, ends=(), **options):
    buffer = runtime.SequenceBuffer(capacity, example=INT, **options)
    for row in rows:
        buffer.add(row, done=row in ends)
    return buffer


def drawn(buffer, length, boundaries="cross"):
    return list(map(tuple, buffer.sample(1024, length, boundaries).data.tolist()))


@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Prioritized()], ids=["uniform", "prioritized"])
def test_window_never_joins_the_newest_row_to_the_oldest(runtime, sampler):
    buffer = filled(runtime, 5, range(7), sampler=sampler)
    assert_drawn_evenly(drawn(buffer, 3), [(2, 3, 4), (3, 4, 5), (4, 5, 6)])


def test_within_draws_only_from_episodes_that_are_long_enough(runtime):
    buffer = filled(runtime, 128, [0, 1, 10, 11, 12, 20], ends=[1, 12, 20])
    assert set(drawn(buffer, 3, "within")) == {(10, 11, 12)}


def test_within_is_uniform_over_windows_not_episodes(runtime):
    buffer = filled(runtime, 128, range(103), ends=[2, 102])
    short = [window == (0, 1, 2) for _ in range(10) for window in drawn(buffer, 3, "within")]
    assert_shares(short, {True: 1, False: 98})


def test_pad_starts_anywhere_and_masks_all_but_the_real_steps(runtime):
    episodes = [[1], [11, 12, 13], [21, 22, 23, 24, 25]]
    buffer = filled(runtime, 128, itertools.chain(*episodes), ends=[1, 13, 25])
    windows = buffer.sample(1024, 4, "pad")
    expected = [(*episode[t:], 0, 0, 0)[:4] for episode in episodes for t in range(len(episode))]
    assert_drawn_evenly(map(tuple, windows.data.tolist()), expected)
    assert_same(windows.mask, windows.data != 0)
    assert_same(windows.first, np.isin(windows.data, [1, 11, 21]))
    assert_same(windows.done, np.isin(windows.data, [1, 13, 25]))


def test_can_sample_waits_for_a_full_window(runtime):
    buffer = filled(runtime, 5, [1, 2])
    assert not buffer.can_sample(3)
    assert buffer.can_sample(3, "pad")
    with pytest.raises(rb.NotEnoughData):
        drawn(buffer, 3)
    buffer.add(3, done=False)
    assert buffer.can_sample(3)


def test_align_end_moves_the_window_but_start_names_the_draw(runtime):
    buffer = filled(runtime, 128, range(1, 7), ends=[4])
    windows = buffer.get(buffer.ids(), 3, "align_end")
    assert windows.data[:, 0].tolist() == [1, 2, 2, 2, 0, 0]
    assert_same(windows.start[:4], buffer.ids()[:4])
    assert_drawn_evenly(drawn(buffer, 3, "align_end"), [(1, 2, 3), *[(2, 3, 4)] * 3])


@pytest.mark.parametrize(
    ("capacity", "rows", "windows"),
    [(3, [1, 2, 3], [(1, 2), (2, 3)]), (2, [1, 2], [(1, 2)]), (3, [1, 2], [(1, 2)])],
)
def test_align_end_never_moves_before_the_oldest_row(runtime, capacity, rows, windows):
    assert_drawn_evenly(drawn(filled(runtime, capacity, rows, ends=[1]), 2, "align_end"), windows)


def test_oldest_row_is_first_only_if_it_began_its_episode(runtime):
    buffer = filled(runtime, 3, [1, 2, 3, 4], ends=[2])
    assert buffer.sample(1024, 3).first[0].tolist() == [False, True, False]
    buffer.add(5, done=False)
    assert buffer.sample(1024, 3).first[0].tolist() == [True, False, False]
    buffer.clear()
    for row in 6, 7, 8:
        buffer.add(row, done=False)
    assert buffer.sample(1024, 3).first[0].tolist() == [True, False, False]


def histories(longest, end="T"):
    """Every pattern of episode ends, over every number of rows up to `longest`."""
    return [
        "".join(letters) for n in range(longest + 1) for letters in itertools.product("." + end, repeat=n)
    ]


def check_every_history_at_once(pair, source, cases, lengths, draw=True):
    """Give each history an env of its own, so that one read by id and one draw cover them all."""
    source.extend(pair, list(itertools.zip_longest(*cases, fillvalue="-")))
    for length, boundaries in itertools.product(lengths, BOUNDARIES):
        pair.check_get(Window(length, boundaries))
        if draw:
            pair.check_sample(Window(length, boundaries), 2**13, ask=False)


@pytest.mark.parametrize(
    ("runtime", "slots"),
    [*((HOST, slots) for slots in range(1, 6)), (JAX, 4), (TORCH, 4)],
    ids=lambda x: getattr(x, "name", x),
)
def test_every_small_case_of_rows_matches_the_model(runtime, slots):
    cases = histories(slots + 2)
    rows = Rows(len(cases))
    pair = Pair.make(runtime, "SequenceBuffer", slots * len(cases), len(cases), example=rows.example)
    # JAX compiles anew for each length, so its lengths are spread over this test and the next two.
    check_every_history_at_once(pair, rows, cases, [3] if runtime.is_jax else range(1, slots + 1))


@pytest.mark.parametrize("end", "TUj")
def test_every_small_case_of_stacked_steps_matches_the_model(runtime, end):
    cases = histories(5, end)
    steps = Steps(len(cases), np.float32, depth=2)
    pair = Pair.make(runtime, "ReplayBuffer", 4 * len(cases), len(cases), 2, example=steps.example)
    check_every_history_at_once(pair, steps, cases, [4] if runtime.is_jax else [2, 3, 4], draw=False)


@pytest.mark.parametrize("boundaries", BOUNDARIES)
def test_every_small_case_alone_can_be_sampled_just_when_the_model_can(runtime, boundaries):
    for capacity, history in itertools.product([3] if runtime.is_jax else [1, 2, 3], histories(4)):
        pair = Pair.make(runtime, "SequenceBuffer", capacity, example=INT)
        for row, letter in enumerate(history, 1):
            pair.add(row, done=letter == "T")
        for length in [2] if runtime.is_jax else range(1, capacity + 1):
            pair.check_sample(Window(length, boundaries))


RARE = {
    "uniform": (rb.Uniform(), [500, 3000], [1, 1]),
    "prioritized": (rb.Prioritized(1.0, 1.0, 0.0), [500, 3000], [1, 3]),
    "decaying": (rb.Recent(half_life=1250), [500, 3000], [1, 4]),
    "decayed beyond any float": (rb.Recent(half_life=2), [500, 504], [1, 4]),
    "newest": (rb.Recent(newest=3000), [500, 2000, 3000], [0, 1, 1]),
}


@pytest.mark.parametrize(("sampler", "starts", "shares"), RARE.values(), ids=RARE)
def test_two_allowed_starts_in_thousands_get_exactly_their_shares(runtime, sampler, starts, shares):
    rows = np.arange(4400, dtype=np.int32)
    done = rows % 2 == 1
    done[np.add(starts, 1)] = False
    options = {}
    if isinstance(sampler, rb.Prioritized):
        options["priority"] = np.full(len(rows), 1e6, np.float32)
        options["priority"][starts] = shares
    buffer = runtime.SequenceBuffer(4000, example=INT, sampler=sampler)
    buffer.extend(rows, done=done, **options)
    windows = buffer.sample(1024, 4, "within")
    if not runtime.is_jax or sampler == rb.Uniform():
        assert buffer.can_sample(4, "within")
    assert_shares(windows.data[:, 0], dict(zip(starts, shares, strict=True)))
    assert_same(windows.data, windows.data[:, :1] + np.int32([0, 1, 2, 3]))
    weights = np.where(windows.data[:, 0] == 3000, 1 / 3, 1) if options else 1
    np.testing.assert_allclose(windows.weight, weights, rtol=1e-5)


def test_mass_on_starts_with_no_full_window_does_not_starve_the_others(runtime):
    buffer = runtime.SequenceBuffer(5, example=INT, sampler=rb.Prioritized(1.0, 1.0, 0.0))
    for row, priority in enumerate([1e9, 1e9, 1e-3, 3e-3, 0, 1e9, 1e9]):
        buffer.add(row, priority=priority)
    assert_shares(drawn(buffer, 3), {(2, 3, 4): 1, (3, 4, 5): 3})
