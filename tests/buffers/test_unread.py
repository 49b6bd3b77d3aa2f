"""Cursors: each step once, in order, while it stays in the buffer."""

import pickle

import numpy as np
import pytest
from support import HOST, Window, assert_same, assert_shares
from support.checkpoints import load
from support.filled import empty, filled
from support.model import Reader

import replaybank as rb
from replaybank.host.buffer import engine_of


def counting(runtime, capacity, count, **options):
    buffer = runtime.SequenceBuffer(capacity, example=np.int32(0), **options)
    buffer.extend(np.arange(count, dtype=np.int32))
    return buffer


def drain(buffer, cursor, length, **options):
    """Read one window at a time until there is none."""
    seen = []
    for _ in range(100):
        windows, cursor = buffer.unread(cursor, 1, length, **options)
        if not windows.mask.any():
            return seen, cursor
        seen.append("".join(map(str, windows.data[0])))
    raise AssertionError(f"The cursor never reached the end: {seen}")


@pytest.mark.parametrize(("overlap", "first"), [(0, ["012", "345"]), (1, ["012", "234", "456"])])
def test_windows_come_once_and_in_order(runtime, overlap, first):
    buffer = counting(runtime, 20, 7)
    seen, cursor = drain(buffer, buffer.cursor(), 3, overlap=overlap)
    assert seen == first and buffer.backlog(cursor).tolist() == 1
    buffer.extend(np.int32([7, 8]))
    assert drain(buffer, cursor, 3, overlap=overlap)[0] == ["678"]


def test_steps_that_were_overwritten_unread_are_counted(runtime):
    buffer = runtime.SequenceBuffer(4, example=np.int32(0))
    cursor = buffer.cursor()
    buffer.extend(np.arange(7, dtype=np.int32))
    seen, cursor = drain(buffer, cursor, 2)
    assert seen == ["34", "56"] and cursor.skipped == 3


def test_an_overlap_that_was_overwritten_is_not_counted_as_skipped(runtime):
    buffer = counting(runtime, 4, 4)
    _, cursor = drain(buffer, buffer.cursor(), 4, overlap=2)
    buffer.extend(np.arange(4, 8, dtype=np.int32))
    seen, cursor = drain(buffer, cursor, 4, overlap=2)
    assert seen == ["4567"] and cursor.skipped == 0


@pytest.mark.parametrize("kind", ["SequenceBuffer", "ReplayBuffer"])
def test_readers_of_several_envs_go_round_as_in_the_model(runtime, kind):
    pair, source = empty(runtime, kind, rb.Uniform(period=2), 21)
    calls = [(2, 3, 1), (7, 2, 0)] + [(1, 1, 0), (4, 7, 6), (20, 3, 2)] * (not runtime.is_jax)
    readers = {call: (pair.buffer.cursor(), Reader(pair.model)) for call in calls}
    random = np.random.default_rng(0)
    for turn in range(30):
        source.play(
            pair, random.choice(list(".Tj-"), (random.choice([0, 1, 2, 4, 12]), 3), p=[0.5, 0.1, 0.1, 0.3])
        )
        if turn == 20:
            pair.clear()
        if turn == 10:
            readers[calls[0]] = pair.buffer.cursor(), Reader(pair.model)
        for (batch_size, length, overlap), (cursor, reader) in readers.items():
            assert_same(pair.buffer.backlog(cursor), np.int32([len(reader.waiting(env)) for env in range(3)]))
            windows, cursor = pair.buffer.unread(cursor, batch_size, length, overlap=overlap)
            firsts = reader.unread(batch_size, length, overlap)
            assert pair.entries(windows.start) == firsts + [None] * (batch_size - len(firsts))
            pair.check_record(windows, Window(length), windows.start)
            assert cursor.skipped == reader.skipped
            readers[batch_size, length, overlap] = cursor, reader
    assert all(reader.skipped for _, reader in readers.values())


def test_an_env_whose_windows_run_out_takes_no_turn_in_the_last_round(runtime):
    buffer = runtime.SequenceBuffer(12, num_envs=3, example=np.int32(0))
    buffer.add(np.int32([0, 10, 20]))
    buffer.add(np.int32([1, 11, 21]), mask=np.array([False, True, True]))
    windows, cursor = buffer.unread(buffer.cursor(), 4, 1)
    assert windows.data[:, 0].tolist() == [0, 10, 20, 11] and buffer.backlog(cursor).tolist() == [0, 0, 1]


def test_fill_draws_the_rows_left_over_with_the_samplers_weights(runtime):
    buffer = counting(runtime, 8, 4, sampler=rb.Prioritized(1.0, 1.0, 0.0))
    buffer.update_priorities(buffer.ids(), np.float32([2, 4, 0, 9]))
    windows, cursor = buffer.unread(buffer.cursor(), 600, 2, fill=True)
    first = windows.data[:, 0]
    assert windows.mask.all() and first[:2].tolist() == [0, 2] and buffer.backlog(cursor) == 0
    assert_shares(first[2:], {0: 1, 1: 2})
    np.testing.assert_allclose(windows.weight, [1, 1, *np.where(first[2:] == 0, 1, 0.5)], rtol=1e-5)


def test_fill_draws_from_every_env_and_across_episodes(runtime):
    pair = filled(runtime, "SequenceBuffer", rb.Uniform())
    count = len(Reader(pair.model).unread(1000, 3))
    windows, _ = pair.buffer.unread(pair.buffer.cursor(), 1000, 3, fill=True)
    assert_shares(pair.entries(windows.start)[count:], Window(3).shares(pair.model))
    pair.check_record(windows, Window(3), windows.start)


def test_fill_gives_the_unread_windows_even_if_the_sampler_has_none(runtime):
    buffer = counting(runtime, 8, 2, sampler=rb.Prioritized(eps=0.0))
    buffer.update_priorities(buffer.ids(), np.float32([0, 0]))
    windows, cursor = buffer.unread(buffer.cursor(), 2, 2, fill=True)
    assert windows.mask[:, 0].tolist() == [True, False] and windows.weight.tolist() == [1, 0]
    if runtime.is_host:
        with pytest.raises(rb.NotEnoughData):
            buffer.unread(cursor, 2, 2, fill=True)


def test_a_cursor_is_left_unchanged_and_goes_on_after_a_checkpoint(runtime, tmp_path):
    buffer = counting(runtime, 8, 6)
    cursor = buffer.unread(buffer.cursor(), 1, 2)[1]
    kept = pickle.dumps(cursor)
    assert drain(buffer, cursor, 2)[0] == drain(buffer, cursor, 2)[0] == ["23", "45"]
    buffer.save(tmp_path)
    for reader in {runtime, HOST}:
        assert drain(load(reader, tmp_path), pickle.loads(kept), 2)[0] == ["23", "45"]


def test_a_cursor_may_be_made_before_the_layout_is_known():
    buffer = rb.SequenceBuffer(8)
    cursor = buffer.cursor()
    assert buffer.backlog(cursor) == 0
    with pytest.raises(rb.NotEnoughData):
        buffer.unread(cursor, 1, 2)
    buffer.extend(np.arange(3))
    assert drain(buffer, cursor, 2)[0] == ["01"]


def test_bad_cursors_and_overlaps_are_refused(runtime):
    buffer, other = counting(runtime, 8, 4), runtime.SequenceBuffer(8, 2, example=np.int32(0))
    for call in (buffer.backlog, lambda cursor: buffer.unread(cursor, 1, 2)):
        with pytest.raises(ValueError, match="this buffer's 1 envs, got one for 2"):
            call(other.cursor())
        with pytest.raises(TypeError, match="cursor: expected what"):
            call(None)
    for overlap in (2, 3, -1):
        with pytest.raises(ValueError, match="overlap: expected"):
            buffer.unread(buffer.cursor(), 1, 2, overlap=overlap)
    with pytest.raises(ValueError, match="length: expected at most the 8 slots"):
        buffer.unread(buffer.cursor(), 1, 9)


@pytest.mark.parametrize("overlap", [0, 3])
def test_the_host_refuses_a_cursor_that_is_ahead_of_the_buffer(overlap):
    longer, buffer = counting(HOST, 8, 4), counting(HOST, 8, 3)
    cursor = longer.unread(longer.cursor(), 1, 4, overlap=overlap)[1]
    for call in (buffer.backlog, lambda cursor: buffer.unread(cursor, 1, 2)):
        with pytest.raises(ValueError, match="the 3 steps that env 0 has written, got one that has read 4"):
            call(cursor)


def test_a_batch_too_large_for_memory_is_refused(runtime):
    buffer = counting(runtime, 2**16, 4)
    with pytest.raises(ValueError, match="batch_size: expected data that fits"):
        buffer.unread(buffer.cursor(), 2**30, 2**16)


@pytest.mark.parametrize("overlap", [0, 3])
def test_on_a_device_a_cursor_that_is_ahead_goes_on_from_the_next_step(runtime, overlap):
    if runtime.is_host:
        pytest.skip("the host refuses it")
    longer, buffer = counting(runtime, 8, 8), counting(runtime, 8, 3)
    cursor = longer.unread(longer.cursor(), 1, 8, overlap=overlap)[1]
    seen, cursor = drain(buffer, cursor, 2)
    assert not seen and buffer.backlog(cursor) == 0 and cursor.skipped == 0
    buffer.extend(np.int32([3, 4, 5]))
    assert drain(buffer, cursor, 2)[0] == ["34"]


def test_on_a_device_a_cursor_is_seen_to_be_ahead_across_2_to_the_31_steps(runtime, tmp_path):
    if runtime.is_host:
        pytest.skip("the host refuses it")
    longer = rb.SequenceBuffer(8, example=np.int32(0))
    engine_of(longer).store.cursors["head"] = 2**31 - 5
    longer.extend(np.arange(3, dtype=np.int32))
    longer.save(tmp_path)
    longer.extend(np.arange(5, dtype=np.int32))
    assert load(runtime, tmp_path).backlog(drain(longer, longer.cursor(), 2)[1]) == 0
