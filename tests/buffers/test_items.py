"""ItemBuffer: small cases with known answers."""

import numpy as np
import pytest
from support import HOST, Item, Pair, Rows, assert_drawn_evenly, assert_same, assert_shares

import replaybank as rb

INT = np.int32(0)


def test_write_longer_than_the_capacity_keeps_the_newest(runtime):
    buffer = runtime.ItemBuffer(2, example=INT)
    buffer.extend([1, 2, 3, 4, 5])
    assert_same(buffer.contents(), np.int32([4, 5]))


def test_oldest_item_leaves_first(runtime):
    buffer = runtime.ItemBuffer(2, example=INT)
    buffer.extend([1, 2])
    buffer.add(3)
    assert_same(buffer.contents(), np.int32([2, 3]))


def test_masked_entries_leave_no_hole(runtime):
    buffer = runtime.ItemBuffer(8, example=INT)
    for mask in [True, False, True, True, False], [False] * 5:
        buffer.extend([1, 2, 3, 4, 5], mask)
        assert_same(buffer.contents(), np.int32([1, 3, 4]))
    assert_drawn_evenly(buffer.sample(1024).data, [1, 3, 4])


def test_long_masked_write_keeps_the_newest_real_entries(runtime):
    buffer = runtime.ItemBuffer(2, example=INT)
    buffer.extend([1, 2, 3, 4, 5], [True, True, True, False, False])
    assert_same(buffer.contents(), np.int32([2, 3]))


def test_write_of_no_entries_changes_nothing(runtime):
    buffer = runtime.ItemBuffer(2, example=INT)
    buffer.add(1)
    buffer.extend(np.int32([]))
    assert_same(buffer.contents(), np.int32([1]))


def test_new_or_cleared_buffer_has_nothing_to_sample(runtime):
    buffer = runtime.ItemBuffer(8, example=INT)
    for _ in range(2):
        assert (len(buffer), buffer.can_sample(), buffer.is_full()) == (0, False, False)
        assert_same(buffer.contents(), np.int32([]))
        with pytest.raises(rb.NotEnoughData):
            buffer.sample(1024)
        for n in range(1, 10):
            buffer.add(n)
        assert buffer.is_full()
        buffer.clear()


def test_min_size_holds_back_can_sample_but_not_sample(runtime):
    buffer = runtime.ItemBuffer(8, example=INT, min_size=2)
    buffer.add(7)
    assert not buffer.can_sample()
    assert (buffer.sample(1024).data == 7).all()
    buffer.add(8)
    assert buffer.can_sample()


def test_odd_and_even_items_are_drawn_equally_often_among_2_to_the_24(runtime):
    if runtime.compress:
        pytest.skip("slow, and compression has no part in a draw")
    buffer = runtime.ItemBuffer(2**24, example=INT)
    for start in range(0, 2**24, 2**20):
        buffer.extend(np.arange(start, start + 2**20, dtype=np.int32))
    drawn = buffer.sample(2**14).data
    assert_drawn_evenly(drawn % 8, range(8))
    assert_drawn_evenly(drawn >> 21, range(8))


def test_draws_are_uniform_over_items_when_envs_are_filled_unequally(runtime):
    rows = Rows(3, episodes=False)
    pair = Pair.make(runtime, "ItemBuffer", 13, 3, example=rows.example)
    rows.play(pair, [".-.", *["--."] * 7])
    assert (len(pair.buffer), pair.buffer.is_full()) == (6, False)
    pair.check_sample(Item())


@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Prioritized()], ids=["uniform", "prioritized"])
def test_rows_of_a_batch_are_independent_so_any_slice_is_fair(runtime, sampler):
    buffer = runtime.ItemBuffer(8, example=INT, sampler=sampler)
    for n in range(3):
        buffer.add(n)
    drawn = buffer.sample(1024).data
    assert_drawn_evenly(drawn[:256], range(3))
    assert_shares(3 * drawn[::2] + drawn[1::2], dict.fromkeys(range(9), 1))


def test_seed_fixes_the_draws(runtime):
    def draws(seed):
        buffer = runtime.ItemBuffer(8, example=INT, seed=seed)
        buffer.extend([1, 2, 3, 4, 5], [True] * 5)
        return [buffer.sample(1024).data.tolist() for _ in range(2)]

    first, second = draws(1)
    assert draws(1) == [first, second]
    assert first not in (second, draws(2)[0])


def test_nbytes_is_near_the_size_of_the_data_and_does_not_grow(runtime):
    if runtime.compress:
        pytest.skip("compressed storage grows with the data")
    buffer = runtime.ItemBuffer(1000, example=np.zeros(1000, np.float32))
    empty = buffer.nbytes
    buffer.add(np.ones(1000, np.float32))
    assert 4_000_000 <= buffer.nbytes == empty < 4_200_000


def test_host_buffer_with_no_layout_yet_has_nothing_to_give():
    buffer = rb.ItemBuffer(4)
    assert (len(buffer), buffer.can_sample(), buffer.is_full()) == (0, False, False)
    for read in buffer.contents, lambda: buffer.sample(1):
        with pytest.raises(rb.NotEnoughData):
            read()


def test_host_buffer_leaves_the_global_generator_alone():
    before = np.random.get_state()[1:3]  # noqa: NPY002
    buffer = HOST.ItemBuffer(4, example=INT)
    buffer.add(1)
    buffer.sample(8)
    assert_same(np.random.get_state()[1:3], before)  # noqa: NPY002
