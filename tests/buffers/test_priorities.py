"""Prioritized: shares, weights, late updates and bad priorities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import define_prng_impl
from support import HOST, JAX, Item, Pair, Rows, assert_drawn_evenly, assert_same, assert_shares

import replaybank as rb
from replaybank.host.buffer import engine_of

EXACT = rb.Prioritized(alpha=1.0, beta=1.0, eps=0.0)
INT = np.int32(0)
BAD = [np.nan, np.inf, -np.inf, -1.0]


def filled(runtime, priorities, sampler=EXACT, capacity=4):
    """Items 0, 1, ... with these priorities. None takes the default."""
    buffer = runtime.ItemBuffer(capacity, example=INT, sampler=sampler)
    for item, priority in enumerate(priorities):
        buffer.add(item, priority=None if priority is None else np.float32(priority))
    return buffer


def stored(buffer):
    return buffer.priorities(buffer.ids()).tolist()


def test_priorities_1_and_3_are_drawn_1_to_3_with_weights_1_and_a_third(runtime):
    buffer = filled(runtime, [1, 3])
    for options, weight in ({}, 1 / 3), ({"beta": 0.5}, 3**-0.5), ({"beta": 0.0}, 1):
        batch = buffer.sample(1024, **options)
        assert_shares(batch.data, {0: 1, 1: 3})
        np.testing.assert_allclose(batch.weight, np.where(batch.data, weight, 1), rtol=1e-5)


def test_weights_are_scaled_by_the_batch_not_the_buffer(runtime):
    batch = filled(runtime, [1e-12, 2, 8]).sample(1024)
    np.testing.assert_allclose(batch.weight, np.where(batch.data == 1, 1, 0.25), rtol=1e-5)


@pytest.mark.parametrize(("alpha", "priority"), [(1.0, 2.5), (0.5, 16.0)])
def test_new_item_takes_the_largest_priority_with_alpha_applied_once(runtime, alpha, priority):
    buffer = filled(runtime, [None], rb.Prioritized(alpha, 1.0, 0.0))
    assert stored(buffer) == [1]
    buffer.update_priorities(buffer.ids(), [priority])
    buffer.add(1)
    assert stored(buffer) == [priority, priority]
    assert_drawn_evenly(buffer.sample(1024).data, [0, 1])


def test_largest_priority_starts_at_1_and_outlasts_its_step_and_a_clear(runtime):
    assert stored(filled(runtime, [0.25, None])) == [0.25, 1]
    buffer = filled(runtime, [8, 2, 2, 2, 2, None])
    assert stored(buffer) == [2, 2, 2, 8]
    buffer.clear()
    buffer.add(7)
    assert stored(buffer) == [8]
    assert (buffer.sample(1024).data == 7).all()


def test_priority_of_a_masked_entry_counts_for_nothing(runtime):
    buffer = filled(runtime, [])
    buffer.extend([0, 1, 2], [True, False, False], priority=[2.0, 1000.0, np.nan])
    buffer.add(3)
    assert stored(buffer) == [2, 2]
    assert runtime.is_host or buffer.ignored_priorities() == 0


def test_priority_of_an_entry_that_its_own_write_drops_counts_for_nothing(runtime):
    buffer = filled(runtime, [], capacity=2)
    buffer.extend([0, 1, 2], priority=[9.0, 2.0, 2.0])
    buffer.add(3)
    assert stored(buffer) == [2, 2]


def test_late_update_for_an_overwritten_item_changes_nothing(runtime):
    buffer = filled(runtime, [None, None], capacity=2)
    stale = buffer.ids()[:1]
    buffer.add(2)
    buffer.update_priorities(stale, [1000.0])
    assert stored(buffer) == [1, 1]
    assert buffer.priorities(stale).tolist() == [0]
    buffer.add(3)
    assert stored(buffer) == [1, 1]


def test_of_repeated_ids_the_largest_wins_even_below_the_old_priority(runtime):
    buffer = filled(runtime, [100, 100])
    buffer.update_priorities(buffer.ids()[[0, 0, 1, 0, 1, 1]], [1.0, 3.0, 1.0, 2.0, 0.0, 0.5])
    assert stored(buffer) == [3, 1]
    assert_shares(buffer.sample(1024).data, {0: 3, 1: 1})


def test_sums_stay_exact_through_a_million_updates_of_decaying_scale(runtime):
    buffer = runtime.ItemBuffer(1024, example=INT, sampler=EXACT)
    buffer.extend(np.arange(1, 1001, dtype=np.int32))
    ids, rng = buffer.ids(), np.random.default_rng(0)
    for scale in np.geomspace(100, 0.01, 1000):
        order, priorities = rng.permutation(1000), np.float32(scale * rng.random(1000))
        buffer.update_priorities(ids[order], priorities)
    assert_same(buffer.priorities(ids[order]), priorities)
    assert_shares(buffer.sample(2**16).data, dict(zip(order + 1, priorities, strict=True)))


def test_huge_priority_leaves_no_trace_once_lowered(runtime):
    buffer = filled(runtime, [1e-20, 1e30, 3e-20])
    buffer.update_priorities(buffer.ids()[1:2], [0.0])
    assert_shares(buffer.sample(1024).data, {0: 1, 2: 3})


def test_host_priorities_whose_sum_overflows_float32_are_still_drawn_fairly():
    batch = filled(HOST, [1e38, 3e38, 3e38]).sample(1024)
    assert_shares(batch.data, {0: 1, 1: 3, 2: 3})
    np.testing.assert_allclose(batch.weight, np.where(batch.data, 1 / 3, 1), rtol=1e-4)


def test_jax_caps_masses_as_documented_so_that_their_sum_stays_finite():
    # With 4 slots the cap is 2.5e37.
    batch = filled(JAX, [1.25e37, 1e38, 3e38]).sample(1024)
    assert_shares(batch.data, {0: 1, 1: 2, 2: 2})
    np.testing.assert_allclose(batch.weight, np.where(batch.data, 1 / 2, 1), rtol=1e-4)


@pytest.mark.parametrize("priorities", [[0.1, 0.2, 0.3, 0], [0, 0.1, 0, 0.7], [1, 1, 1, 1]])
def test_full_buffer_draws_all_that_has_mass_and_nothing_else(runtime, priorities):
    buffer = filled(runtime, priorities)
    drawn = np.concatenate([buffer.sample(1024).data for _ in range(20)])
    assert_shares(drawn, dict(enumerate(priorities)))


def test_zero_mass_read_by_id_has_weight_0(runtime):
    buffer = filled(runtime, [0, 1, 4])
    batch = buffer.get(buffer.ids())
    np.testing.assert_allclose(batch.weight, [0, 1, 0.25], rtol=1e-5)
    assert batch.data.tolist() == [0, 1, 2]


def test_all_mass_zero_gives_nothing_until_a_priority_is_raised(runtime):
    buffer = filled(runtime, [0, 0])
    assert not buffer.can_sample()
    with pytest.raises(rb.NotEnoughData):
        buffer.sample(1024)
    buffer.update_priorities(buffer.ids()[1:], [0.5])
    assert buffer.can_sample()
    assert (buffer.sample(1024).data == 1).all()


@pytest.mark.parametrize(
    ("sampler", "shares"), [(rb.Prioritized(0.5, 1.0, 1.0), [1, 2, 3]), (rb.Prioritized(0.0), [1, 1, 1])]
)
def test_eps_is_added_before_alpha_and_only_stored_items_get_it(runtime, sampler, shares):
    buffer = filled(runtime, [0, 3, 8], sampler)
    assert_shares(buffer.sample(1024).data, dict(enumerate(shares)))
    assert stored(buffer) == [0, 3, 8]


def test_zeroing_each_start_drawn_uses_up_aligned_windows(runtime):
    buffer = runtime.SequenceBuffer(5, example=INT, sampler=EXACT)
    for row in range(7):
        buffer.add(row, done=row == 4)
    for _ in range(3):
        windows = buffer.sample(1, 3, "align_end")
        assert windows.data.tolist() == [[2, 3, 4]]
        buffer.update_priorities(windows.start, [0.0])
    assert not buffer.can_sample(3, "align_end")
    with pytest.raises(rb.NotEnoughData):
        buffer.sample(1, 3, "align_end")


def test_shares_and_weights_hold_in_a_large_wrapped_buffer_of_unequal_envs(runtime):
    rows, rng = Rows(3, episodes=False), np.random.default_rng(0)
    pair = Pair.make(runtime, "ItemBuffer", 901, 3, example=rows.example, sampler=rb.Prioritized())
    for _ in range(3):
        words = np.where(rng.random((200, 3)) < [1, 0.7, 0.1], ".", "-")
        rows.extend(pair, words, priority=rng.exponential(size=(200, 3)) ** 2)
    pair.check_contents()
    pair.check_sample(Item(), 2**15)


@pytest.mark.parametrize("bad", BAD)
def test_bad_priority_in_an_update_is_refused_on_the_host_and_counted_on_a_device(runtime, bad):
    buffer = filled(runtime, [1, 3])
    if not runtime.is_host:
        buffer.update_priorities(buffer.ids()[[0, 1, 0]], [2.0, bad, bad])
        assert buffer.ignored_priorities() == 2
    else:
        with pytest.raises(ValueError, match="priorit"):
            buffer.update_priorities(buffer.ids(), [2.0, bad])
    buffer.add(2)
    expected = [1, 3, 3] if runtime.is_host else [2, 1 if bad == -1 else 3, 3]
    assert stored(buffer) == expected
    assert_shares(buffer.sample(1024).data, dict(enumerate(expected)))


@pytest.mark.parametrize("bad", BAD)
def test_bad_priority_in_a_write_is_refused_on_the_host_and_counted_on_a_device(runtime, bad):
    buffer = filled(runtime, [1, 3, 1, 1])
    if not runtime.is_host:
        buffer.add(4, priority=np.float32(bad))
        assert (stored(buffer), buffer.ignored_priorities()) == ([3, 1, 1, 1 if bad == -1 else 3], 1)
    else:
        with pytest.raises(ValueError, match="priorit"):
            buffer.add(4, priority=bad)
        with pytest.raises(ValueError, match="priorit"):
            buffer.extend([4, 5], priority=[9.0, bad])
        assert (stored(buffer), buffer.contents().tolist()) == ([1, 3, 1, 1], [0, 1, 2, 3])


@pytest.mark.parametrize("top", [False, True], ids=["bottom", "top"])
def test_jax_random_bits_at_the_ends_of_their_range_never_draw_zero_mass(top):
    constant = define_prng_impl(
        key_shape=(1,),
        seed=lambda seed: jnp.zeros(1, jnp.uint32),
        split=lambda key, shape: jnp.broadcast_to(key, (*shape, 1)),
        fold_in=lambda key, data: key,
        random_bits=lambda key, width, shape: jnp.full(
            shape, np.array(2**width - 1 if top else 0, f"uint{width}")
        ),
    )
    key = jax.random.key(0, impl=constant)
    for priorities in [0.1, 0.2, 0.3, 0], [0, 0.1, 0.2, 0.3], [0, 0, 0.7, 0], [0.1, 0.7]:
        held = filled(JAX, priorities)
        batch = held.buffer.sample(held.state, key, 1)
        assert batch.mask[0] and priorities[batch.data[0]] > 0


def test_host_random_number_at_the_ends_of_its_range_never_draws_zero_mass():
    # Masses of 1, 2 and 3 of the least float64 make one draw in 6 round to 0 or to the whole sum.
    tiny = [2**-107.4 * count**0.1 for count in (1, 2, 3)]
    buffer = filled(HOST, [0, *tiny, 0], rb.Prioritized(10.0, 1.0, 0.0), capacity=100)
    assert set(buffer.sample(1024).data) == {1, 2, 3}


def test_a_larger_priority_from_another_shard_applies_only_to_later_steps():
    buffer = rb.ItemBuffer(4, sampler=rb.Prioritized())
    buffer.add(0)
    engine_of(buffer).sampler.raise_largest_priority(5)
    buffer.add(1)
    assert buffer.priorities(buffer.ids()).tolist() == [1, 5]
