"""Recent: worked shares. The combinations test compares it with the model in every view."""

import numpy as np
import pytest
from support import assert_drawn_evenly, assert_shares

import replaybank as rb

INT = np.int32(0)


def test_newest_draws_only_the_newest_and_all_there_is_before_that(runtime):
    buffer = runtime.ItemBuffer(8, example=INT, sampler=rb.Recent(newest=3))
    for item in range(11):
        buffer.add(item)
        batch = buffer.sample(1024)
        assert_drawn_evenly(batch.data, range(item + 1)[-3:])
        assert (batch.weight == 1).all()


@pytest.mark.parametrize(
    ("sampler", "shares"),
    [
        (rb.Recent(half_life=1), {2: 1, 3: 2, 4: 4, 5: 8}),
        (rb.Recent(newest=2, half_life=0.5), {4: 1, 5: 4}),
        (rb.Recent(newest=100, half_life=1e15), {2: 1, 3: 1, 4: 1, 5: 1}),
        (rb.Recent(half_life=1e-3), {5: 1}),
    ],
    ids=repr,
)
def test_chance_halves_with_every_half_life(runtime, sampler, shares):
    buffer = runtime.ItemBuffer(4, example=INT, sampler=sampler)
    buffer.extend(np.arange(6, dtype=np.int32))
    assert_shares(buffer.sample(1024).data, shares)


def test_envs_take_equal_parts_of_newest_and_half_life(runtime):
    buffer = runtime.ItemBuffer(8, 2, example=INT, sampler=rb.Recent(newest=4, half_life=2))
    buffer.extend([[1, 11], [2, 12], [3, 13]], [[True, True], [True, False], [True, False]])
    assert_shares(buffer.sample(1024).data, {2: 1, 3: 2, 11: 2})


def test_age_of_a_full_window_counts_from_the_newest_full_window(runtime):
    buffer = runtime.SequenceBuffer(8, example=INT, sampler=rb.Recent(newest=2))
    buffer.extend(np.arange(10, dtype=np.int32))
    assert_drawn_evenly(buffer.sample(1024, 4).data[:, 0], [5, 6])
    assert_drawn_evenly(buffer.sample(1024, 4, "pad").data[:, 0], [8, 9])


def test_long_half_life_reaches_odd_and_even_items_of_a_large_buffer_alike(runtime):
    buffer = runtime.ItemBuffer(2**20, example=INT, sampler=rb.Recent(half_life=2**18))
    buffer.extend(np.arange(2**20, dtype=np.int32))
    drawn = buffer.sample(2**14).data
    assert_drawn_evenly(drawn % 4, range(4))
    assert_shares(drawn >> 18, {0: 1, 1: 2, 2: 4, 3: 8})
