"""Ids name steps, not slots: reading and writing by id."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import HOST, JAX, Item, NStep, Pair, Rows, Steps, Window, assert_same, chain, stack, step, take
from support.trees import fields

import replaybank as rb

INT = np.int32(0)


@pytest.fixture
def pair(runtime):
    rows = Rows(3)
    pair = Pair.make(runtime, "SequenceBuffer", 13, 3, example=rows.example)
    rows.play(pair, ["...", ".T-", "..-", "T.-", ".--", ".--", ".--"])
    return pair


def test_both_runtimes_give_the_same_int32_ids():
    def ids(runtime):
        rows = Rows(3)
        buffer = runtime.SequenceBuffer(13, 3, example=rows.example)
        rows.play(buffer, ["...", ".-.", ".--"] * 3)
        before = buffer.ids()
        buffer.clear()
        rows.play(buffer, [".-.", "..."])
        return before, buffer.ids(), buffer.ids(newest=5)

    on_host = ids(HOST)
    assert [(each.dtype, each.shape) for each in on_host] == [
        ("int32", s) for s in [(13, 2), (5, 2), (5, 3, 2)]
    ]
    assert_same(ids(JAX), on_host)


def test_newest_ids_are_oldest_first_with_the_missing_front_masked(runtime):
    buffer = runtime.ItemBuffer(8, example=INT)
    buffer.extend([1, 2])
    assert buffer.get(buffer.ids(newest=3)).data.tolist() == [0, 1, 2]
    buffer.extend([3, 4])
    assert buffer.get(buffer.ids(newest=3)).data.tolist() == [2, 3, 4]


@pytest.mark.parametrize("shape", [(), (0,), (2, 1, 3)])
def test_get_takes_any_leading_axes(runtime, shape):
    buffer = runtime.ItemBuffer(8, example=INT)
    buffer.extend([10, 11])
    index = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 2
    ids = buffer.ids()[index]
    expected = rb.Batch(np.int32(10 + index), ids, np.ones(shape, np.float32), np.ones(shape, bool))
    assert_same(buffer.get(ids), expected)


def test_get_gives_again_what_sample_gave(pair):
    windows = pair.buffer.sample(1024, 3, "pad")
    assert_same(pair.buffer.get(windows.start, 3, "pad"), windows)


@pytest.mark.parametrize("how", ["overwritten", "overwritten many times", "cleared"])
def test_stale_id_reads_nothing_and_writes_nothing(runtime, how):
    buffer = runtime.ItemBuffer(2, example=INT)
    buffer.extend([1, 2])
    stale = buffer.ids()
    if how == "cleared":
        buffer.clear()
    for _ in range(256 if how == "overwritten many times" else 1):
        buffer.extend([3, 4])
    buffer.update(stale, [9, 9])
    batch = buffer.get(stale)
    assert not (batch.mask.any() or batch.weight.any() or batch.data.any())
    assert buffer.contents().tolist() == [3, 4]


def test_of_repeated_ids_the_last_wins_for_all_leaves_together(runtime):
    rows = Rows(episodes=False)
    buffer = runtime.ItemBuffer(4, example=rows.example)
    rows.play(buffer, "...")
    index = np.random.default_rng(0).integers(3, size=500)
    buffer.update(buffer.ids()[index], stack([rows.row(n) for n in range(500)]))
    assert_same(buffer.contents(), stack([rows.row(np.flatnonzero(index == n)[-1]) for n in range(3)]))


def test_write_back_along_windows_skips_padding_and_keeps_keys_left_out(pair):
    windows = pair.check_get(Window(3, "pad"))
    Rows(3).play(pair, ["..-"])
    pair.update(windows.ids, {"n": np.arange(1000, 1045, dtype=np.int32).reshape(5, 3, 3)})
    pair.check_contents()
    pair.check_get(Window(3, "pad"))


def test_update_keeps_keys_left_out_of_nested_extras(runtime):
    def extras(h):
        return {"t": np.int32(5), "memory": {"h": np.float32(h), "c": np.float32(2)}}

    buffer = runtime.ReplayBuffer(4, example=step(0, 0, extras=extras(0)))
    buffer.add(step(0, 1, extras=extras(1)))
    buffer.update(buffer.ids(), {"memory": {"h": [7.0]}})
    assert_same(buffer.contents(), stack([step(0, 1, extras=extras(7))]))


@pytest.mark.parametrize("view", [Item(), NStep(2), Window(2, "pad")], ids=repr)
def test_host_ids_may_come_back_as_lists_tensors_or_wider_integers(view):
    kind, source = ("ItemBuffer", Rows(episodes=False)) if type(view) is Item else ("ReplayBuffer", Steps())
    buffer = HOST.make(kind, 4, example=source.example)
    source.play(buffer, "......")
    ids = buffer.ids()
    for other in (
        ids.tolist(),
        ids.astype(np.int64),
        np.asfortranarray(ids),
        torch.tensor(ids),
        jnp.array(ids),
    ):
        assert_same(view.get(buffer, other), view.get(buffer, ids))


@pytest.mark.parametrize("view", [NStep(2), Window(2, "pad")], ids=repr)
@pytest.mark.parametrize("shape", [(), (0,), (2, 1, 3)])
def test_steps_are_read_by_ids_of_any_leading_axes(runtime, view, shape):
    buffer = runtime.ReplayBuffer(4, example=step(0, 0), sampler=rb.Prioritized())
    for each in chain(0, 1, 2, rewards=[1, 2]):
        buffer.add(each)
    ids, index = buffer.ids(), np.arange(np.prod(shape, dtype=int)).reshape(shape) % 2
    assert_same(fields(view.get(buffer, ids[index])), take(fields(view.get(buffer, ids)), index))
