"""`minibatches` on every runtime."""

import jax
import numpy as np
import pytest
from scipy.stats import chisquare

import replaybank as rb
import replaybank.jax as rbx

NUMBER = np.arange(1, 21, dtype=np.int32).reshape(4, 5)
TREE = {"number": NUMBER, "rest": (np.stack([NUMBER, NUMBER], -1).astype(np.uint8), NUMBER % 2 == 1)}


@pytest.fixture
def deal(lib):
    """Call a runtime, and return the batches stacked as NumPy arrays."""

    def call(tree, batch_size, seed=0, **options):
        if lib is rbx:
            return jax.tree.map(
                np.array, rbx.minibatches(tree, batch_size, key=jax.random.key(seed), **options)
            )
        batches = lib.minibatches(tree, batch_size, seed=seed, **options)
        return jax.tree.map(lambda *leaves: np.stack(leaves), *batches)

    return call


@pytest.mark.parametrize(("batch_size", "batches"), [(5, 4), (8, 3), (32, 1)])
def test_each_step_comes_once_with_its_own_leaves_and_the_last_batch_is_padded(deal, batch_size, batches):
    batch = deal(TREE, batch_size)
    number, (pair, odd) = batch.data["number"], batch.data["rest"]
    assert number.shape == batch.ids.shape == (batches, batch_size)
    assert batch.mask.ravel().tolist() == [True] * 20 + [False] * (number.size - 20)
    assert sorted(number[batch.mask]) == list(range(1, 21))
    assert (number == (batch.ids + 1) * batch.mask).all()
    assert (pair == number[..., None]).all() and (odd == number % 2).all()
    assert (batch.weight == batch.mask).all()
    assert (pair.dtype, odd.dtype, batch.weight.dtype) == (np.uint8, bool, np.float32)


def test_masked_steps_leave_no_hole_and_no_nan(deal):
    mask = NUMBER % 3 == 0
    batch = deal(np.where(mask, NUMBER, np.nan), 4, mask=mask)
    assert sorted(batch.data.ravel()[:6]) == [3, 6, 9, 12, 15, 18]
    assert batch.mask.ravel()[:6].all() and batch.mask.sum() == 6
    assert not batch.data.ravel()[6:].any()


@pytest.mark.parametrize("mask", [None, (NUMBER % 5 != 2) & (NUMBER != 9)])
def test_shuffling_envs_keeps_time_whole_and_ids_select_initial_states(deal, mask):
    batch = deal(NUMBER, 3, batch_axes=(1,), mask=mask)
    real = NUMBER if mask is None else NUMBER * mask
    assert batch.data.shape == batch.mask.shape == (2, 4, 3)
    taken = batch.mask.any(1)
    assert sorted(batch.ids[taken]) == ([0, 1, 2, 3, 4] if mask is None else [0, 2, 3, 4])
    assert (batch.data.transpose(0, 2, 1) == real.T[batch.ids] * taken[..., None]).all()
    assert (batch.mask == (batch.data > 0)).all()


@pytest.mark.parametrize(("axes", "shape"), [((0,), (2, 2, 5, 2)), ((0, 1, 2), (20, 2)), ((1, 2), (5, 4, 2))])
def test_other_batch_axes_are_merged_where_they_stand(deal, axes, shape):
    data = np.arange(40).reshape(4, 5, 2)
    batch = deal(data, 2, batch_axes=axes)
    assert batch.data.shape == shape
    assert sorted(batch.data.ravel()) == list(range(40))


def test_a_step_may_keep_its_default_truncated(deal):
    batch = deal(rb.Step(NUMBER, NUMBER, NUMBER.tolist(), NUMBER, NUMBER > 9), 5)
    assert batch.data.truncated.shape == (4, 5) and not batch.data.truncated.any()
    assert (batch.data.reward == batch.data.obs).all()


def test_a_seed_fixes_the_order_and_every_real_step_is_as_likely_to_lead(deal):
    mask = NUMBER % 3 == 0
    assert (deal(NUMBER, 4, 7, mask=mask).ids == deal(NUMBER, 4, 7, mask=mask).ids).all()
    leaders = [deal(NUMBER, 4, seed, mask=mask).data[0, 0] for seed in range(300)]
    assert chisquare(np.bincount(leaders)[3::3]).pvalue > 1e-3


def test_host_generator_moves_on_and_batches_are_copies():
    rng, data = np.random.default_rng(0), NUMBER.copy()
    (first,), (second,) = (rb.minibatches(data, 20, seed=rng) for _ in range(2))
    assert (first.ids != second.ids).any()
    assert not np.shares_memory(first.data, data)
    assert rb.minibatches(data, 4, mask=data < 0) == []


def test_jax_batches_go_through_scan_under_jit_and_vmap():
    def total(key, mask):
        batches = rbx.minibatches(NUMBER, 8, key=key, mask=mask)
        return jax.lax.scan(lambda sum_, batch: (sum_ + batch.data.sum(), None), 0, batches)[0]

    masks = np.stack([NUMBER > 0, NUMBER < 4, NUMBER < 0])
    assert jax.jit(jax.vmap(total))(jax.random.split(jax.random.key(0), 3), masks).tolist() == [210, 6, 0]


def test_what_is_no_seed_or_key_is_refused():
    with pytest.raises(TypeError, match="seed: expected an integer"):
        rb.minibatches(NUMBER, 4, seed="0")
    with pytest.raises(TypeError, match="key: expected a JAX random key"):
        rbx.minibatches(NUMBER, 4, key=0)


def test_jax_refuses_integers_that_it_would_damage():
    with pytest.raises(ValueError, match="tree: expected int32"):
        rbx.minibatches(np.full((2, 2), 2**40), 2, key=jax.random.key(0))


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"a": NUMBER, "b": NUMBER.T}, {}, r"tree\['b'\]: expected leading axes \[4, 5\], got int32\[5, 4\]"),
        (NUMBER[0], {}, r"2 or more axes.*pass \(0,\)"),
        ({}, {}, "at least one array"),
        ({"a": "text"}, {}, r"tree\['a'\]: expected an array"),
        (NUMBER, {"batch_size": 0}, "batch_size"),
        (NUMBER, {"batch_axes": ()}, "batch_axes"),
        (NUMBER, {"batch_axes": (1, 0)}, "batch_axes"),
        (NUMBER, {"batch_axes": (-1,)}, "batch_axes"),
        (NUMBER, {"mask": NUMBER}, "mask: expected bool"),
        (NUMBER, {"mask": NUMBER[0] > 0}, r"mask: expected bool\[4, 5\]"),
    ],
)
def test_bad_input_is_refused_by_name(deal, tree, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        deal(tree, **{"batch_size": 4, **options})
