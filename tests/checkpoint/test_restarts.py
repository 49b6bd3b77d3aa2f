"""What must differ when a run starts again from a checkpoint: its episodes, and the draws of its other processes."""

import copy
import functools
import itertools
import multiprocessing
import pickle
import sys
import types

import numpy as np
import pytest
from support.checkpoints import load

import replaybank as rb

ROW = np.int32(0)


def saved_rows(path, **options):
    """Two envs, each with a finished episode of rows 0..3 and a running one of 4..9. Env 1's rows are 50 higher."""
    buffer = rb.SequenceBuffer(40, 2, example=ROW, **options)
    rows = np.arange(10, dtype=np.int32)[:, None] + np.int32([0, 50])
    buffer.extend(rows, done=rows % 50 == 3)
    buffer.save(path)
    return buffer


def rows_where(buffer, flag):
    windows = buffer.get(buffer.ids(), 1)
    return windows.data[getattr(windows, flag)].tolist()


def finished_episodes(buffer):
    windows = buffer.get(buffer.ids(), 1, "episode")
    starts = windows.data[windows.mask].tolist()
    assert set(buffer.sample(200, 1, "episode").data[:, 0].tolist()) == set(starts)
    return starts


def test_what_is_written_after_a_load_begins_a_new_episode_and_until_then_nothing_differs(runtime, tmp_path):
    saved_rows(tmp_path)
    buffer = load(runtime, tmp_path)
    assert (rows_where(buffer, "done"), finished_episodes(buffer)) == ([3, 53], [0, 50])

    buffer.add(np.int32([100, 150]), np.array([True, False]))
    assert (rows_where(buffer, "done"), finished_episodes(buffer)) == ([3, 9, 53], [0, 4, 50])

    # Env 1 has still not written, so even a run that restores the envs of this one must not join its rows.
    buffer.save(tmp_path)
    buffer = load(runtime, tmp_path, cut=False)
    assert rows_where(buffer, "done") == [3, 9, 53]
    buffer.extend(np.int32([[101, 150], [102, 151]]))
    assert rows_where(buffer, "done") == [3, 9, 53, 59]
    assert rows_where(buffer, "first") == [0, 4, 100, 50, 54, 150]
    windows = buffer.get(buffer.ids(), 2, "within")
    assert set(np.diff(windows.data[windows.mask[:, 0]]).ravel().tolist()) == {1}


def test_a_run_that_restores_its_envs_goes_on_with_their_episodes(runtime, tmp_path):
    saved_rows(tmp_path)
    buffer = load(runtime, tmp_path, cut=False)
    buffer.add(np.int32([10, 60]))
    assert (rows_where(buffer, "done"), rows_where(buffer, "first")) == ([3, 53], [0, 4, 50, 54])


def test_a_cut_after_a_load_shows_at_once(runtime, tmp_path):
    saved_rows(tmp_path)
    buffer = load(runtime, tmp_path)
    buffer.cut(np.array([False, True]))
    assert (rows_where(buffer, "done"), finished_episodes(buffer)) == ([3, 53, 59], [0, 50, 54])


@pytest.mark.parametrize("options", [{"capacity": 6}, {"capacity": 2}, {"shared": True}])
def test_the_new_episode_also_begins_in_a_resized_a_shared_and_a_copied_buffer(tmp_path, options):
    saved_rows(tmp_path)
    loaded = rb.load(tmp_path, **options)
    for buffer in copy.deepcopy(loaded), rb.attach(loaded.name) if loaded.name else loaded:
        assert not {9, 59} & set(rows_where(buffer, "done"))
        buffer.add(np.int32(100), env=0)
        assert 100 in rows_where(buffer, "first")


def test_the_new_episode_begins_in_a_compressed_checkpoint(tmp_path):
    buffer = rb.SequenceBuffer(8, compress=True)
    buffer.extend(np.zeros((3, 2000), np.uint8))
    buffer.save(tmp_path)
    (buffer := rb.load(tmp_path)).add(np.ones(2000, np.uint8))
    assert buffer.get(buffer.ids(), 1).done[:, 0].tolist() == [False, False, True, False]


def test_the_new_episode_begins_in_every_shard(tmp_path):
    import jax

    import replaybank.jax as rbx
    from replaybank.jax import sharding

    buffer = rbx.SequenceBuffer(4)
    add = jax.vmap(buffer.add)
    sharding.save(buffer, add(jax.vmap(buffer.init)(rows := np.int32([0, 1])), rows), tmp_path)
    first = jax.vmap(lambda own: buffer.get(own, buffer.ids(own, newest=1), 1).first[0, 0])
    for options, expected in ({}, True), ({"cut": False}, False):
        assert first(add(sharding.load(tmp_path, **options)[1], rows)).tolist() == [expected] * 2


@pytest.fixture(params=["host", "torch"])
def module(request):
    return rb if request.param == "host" else pytest.importorskip("replaybank.torch")


def test_a_pickle_or_state_dict_begins_a_new_episode_as_a_load_does_and_a_copy_goes_on(module):
    original = module.SequenceBuffer(40, 2, example=ROW)
    original.extend(np.int32([[0, 50], [1, 51]]), done=np.array([[False, False], [False, True]]))
    restored = [pickle.loads(pickle.dumps(original))]
    if module is not rb:
        restored.append(module.SequenceBuffer(40, 2))
        restored[-1].load_state_dict(original.state_dict())
    copy.copy(original)
    for buffer in [*restored, copy.deepcopy(original), original]:
        assert rows_where(buffer, "done") == [51]
        buffer.add(np.int32([100, 150]))
        assert rows_where(buffer, "first") == ([0, 100, 50, 150] if buffer in restored else [0, 50, 150])


def items(module, **options):
    buffer = module.ItemBuffer(1000, **options)
    buffer.extend(np.arange(1000))
    return buffer


def draw(buffer):
    return tuple(buffer.sample(16).data.tolist())


def restorers(module, buffer, path):
    """Save in each way that a buffer has, and return functions that each give a restored one."""
    buffer.save(path)
    pickled, state = pickle.dumps(buffer), None if module is rb else copy.deepcopy(buffer.state_dict())

    def from_state():
        (fresh := module.ItemBuffer(1000)).load_state_dict(state)
        return fresh

    return [lambda: module.load(path), lambda: pickle.loads(pickled), *([from_state] if state else [])]


@pytest.mark.parametrize("saver", [0, 2])
def test_ranks_that_resume_from_one_save_draw_apart_and_the_savers_draws_on(
    module, saver, tmp_path, monkeypatch
):
    monkeypatch.setenv("RANK", str(saver))
    buffer = items(module)
    ways = restorers(module, buffer, tmp_path)
    expected = draw(buffer)
    for restore in ways:
        draws = []
        for rank in [0, 1, 2, 3, 3]:
            monkeypatch.setenv("RANK", str(rank))
            draws.append(draw(restore()))
        assert draws[saver] == expected
        assert len(set(draws)) == 4 and draws[3] == draws[4]


def test_a_seed_given_to_load_decides_on_every_rank(module, tmp_path, monkeypatch):
    items(module).save(tmp_path)
    monkeypatch.setenv("RANK", "3")
    assert draw(module.load(tmp_path, seed=5)) == draw(items(module, seed=5))


@pytest.mark.parametrize("value", ["", "worker", "-1"])
def test_a_rank_that_is_no_number_counts_as_0(tmp_path, monkeypatch, value):
    (buffer := items(rb)).save(tmp_path)
    monkeypatch.setenv("RANK", value)
    assert draw(rb.load(tmp_path)) == draw(buffer)


def test_the_rank_of_a_framework_in_use_counts_as_the_variable_does(tmp_path, monkeypatch):
    import jax

    items(rb).save(tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "3")
        expected = draw(rb.load(tmp_path))
    assert draw(rb.load(tmp_path)) != expected
    with monkeypatch.context() as patch:
        group = types.SimpleNamespace(
            is_available=lambda: True, is_initialized=lambda: True, get_rank=lambda: 3
        )
        patch.setitem(sys.modules, "torch.distributed", group)
        assert draw(rb.load(tmp_path)) == expected
    jax.devices()
    monkeypatch.setattr(jax, "process_index", lambda: 3)
    assert draw(rb.load(tmp_path)) == expected


def send_draws(buffers, pipe):
    pipe.send([draw(buffer) for buffer in buffers])


def draws_of_children(method, buffers, count):
    context, found = multiprocessing.get_context(method), []
    for _ in range(count):
        ours, theirs = context.Pipe()
        (child := context.Process(target=send_draws, args=(buffers, theirs))).start()
        theirs.close()
        found.append(ours.recv())
        child.join()
    return list(zip(*found, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_draw_apart_unless_the_buffer_was_given_a_seed(module, tmp_path):
    seeded, plain = items(module, seed=1), items(module)
    seeded.save(tmp_path)
    mixture, twin = module.Mixture([items(module), items(module)], [0.5, 0.5]), copy.deepcopy(plain)
    same, *others = draws_of_children("fork", [seeded, plain, module.load(tmp_path), mixture], 4)
    assert set(same) == {draw(seeded)}
    assert [len(set(draws)) for draws in others] == [4, 4, 4]
    assert draw(plain) == draw(twin) not in others[0]  # The parent's own draws are untouched.


def test_spawned_children_draw_apart_as_forked_ones_do(module):
    seeded = items(module, seed=1)
    same, apart = draws_of_children("spawn", [seeded, items(module)], 2)
    assert (set(same), len(set(apart))) == ({draw(seeded)}, 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_workers_of_a_pool_draw_apart_from_a_buffer_that_each_is_sent(module):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for options, count in ({}, 3), ({"seed": 1}, 1):
            assert len(set(pool.map(draw, [items(module, **options)] * 3, chunksize=1))) == count


def with_handler(call, at, handler):
    """Run `handler` where Python could run a signal's: as the `at`th function is entered, or a built-in one returns."""
    points, ran = itertools.count(), []

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(points) == at:
            ran.append(handler())

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return bool(ran)


@pytest.mark.parametrize("width", [1, 1 << 13])
def test_a_read_by_a_signal_handler_at_any_point_of_a_torch_write_spoils_no_step(width):
    import replaybank.torch as rbt

    def add(time):
        buffer.add(np.full(width, time))

    for at in itertools.count():
        buffer = rbt.SequenceBuffer(3)
        for time in range(3):
            add(time)
        if not with_handler(lambda: add(3), at, buffer.contents):
            break
        assert buffer.contents()[:, -1].tolist() == [1, 2, 3]


def test_a_save_by_a_signal_handler_during_a_write_holds_whole_steps_and_spoils_none(module, tmp_path):
    def add(time):
        buffer.add(rb.Step(time, time, 0.0, time + 1, False), priority=10.0 - time)

    def times(buffer):
        steps, priorities = buffer.contents(), buffer.priorities(buffer.ids())
        assert steps.obs.tolist() == steps.action.tolist() == (10 - priorities).tolist()
        return tuple(steps.obs.tolist())

    saved = set()
    for at in itertools.count(0, 9):
        buffer = module.ReplayBuffer(3, sampler=rb.Prioritized())
        for time in range(3):
            add(time)
        if not with_handler(lambda: add(3), at, functools.partial(buffer.save, tmp_path)):
            break
        assert times(buffer) == (1, 2, 3)
        saved.add(times(rb.load(tmp_path)))
    assert (0, 1, 2) in saved <= {(0, 1, 2), (1, 2, 3)}
