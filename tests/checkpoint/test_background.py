"""`save(background=True)`. A `progress` function that waits stands in for a slow disk."""

import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import pytest
from support import Rows, Steps, assert_same
from support.checkpoints import STACKS, read_manifest, stacked, words

import replaybank as rb

READS = {"ItemBuffer": {}, "SequenceBuffer": {"length": 1}, "ReplayBuffer": {"gamma": 1}}
PLACES = {
    "plain": lambda folder: {},
    "compressed": lambda folder: {"compress": [""]},
    "folder": lambda folder: {"folder": folder},
    "shared": lambda folder: {"shared": True},
}


@contextmanager
def stalled_save(buffer, folder):
    """Run the block while a save has begun, and has read nothing."""
    go = threading.Event()
    future = buffer.save(folder, background=True, progress=lambda done, total: go.wait(60))
    try:
        yield go
    finally:
        go.set()
    assert future.result(60) is None


def assert_same_files(folder, other):
    """A manifest has the checksums of all files."""
    assert read_manifest(folder) == read_manifest(other)
    assert_same(rb.load(folder).contents(), rb.load(other).contents())


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", READS)
def test_checkpoint_holds_the_moment_of_the_call_whatever_comes_after(kind, place, tmp_path):
    if kind == "ReplayBuffer":
        source, letters, options = Steps(2, stacked, depth=3), Steps.LETTERS, STACKS
    else:
        source, letters, options = Rows(2, episodes=kind == "SequenceBuffer"), "T-", {}
    options = options | PLACES[place](tmp_path / "maps")
    buffer = getattr(rb, kind)(400, 2, example=source.example, sampler=rb.Prioritized(), **options)
    writer, rng = rb.attach(buffer.name) if place == "shared" else buffer, np.random.default_rng(0)
    for turn, count in enumerate([0, 30, 150, 7, 260, 1]):
        buffer.save(tmp_path / "in front")
        with stalled_save(buffer, tmp_path / "behind"):
            for piece in range(3):
                if kind == "ReplayBuffer" and len(writer):
                    episodes = writer.episodes()
                    lasts = writer.ids()[episodes.length.cumsum() - 1]
                    writer.update(lasts, terminated=rng.random(len(lasts)) < 0.5)
                if kind != "ItemBuffer":
                    writer.cut(np.array([piece == 0, piece == 1]))
                if len(writer):
                    ids = writer.ids()[rng.integers(len(writer), size=20)]
                    writer.update(ids, {"n": rng.integers(99, size=20)})
                    writer.update_priorities(ids, rng.uniform(1, 5, 20))
                if count:
                    source.extend(writer, words(10 * turn + piece, count, letters))
                source.add(writer, "..")
                assert writer.sample(4, **READS[kind]).mask.all()
        assert_same_files(tmp_path / "behind", tmp_path / "in front")


def large(**options):
    """32 MB, of which a tenth is 400 items."""
    buffer = rb.ItemBuffer(4000, example=np.zeros(1000), **options)
    buffer.extend(np.repeat(np.arange(4000.0)[:, None], 1000, 1))
    return buffer


CHANGES = {
    "extend": lambda buffer, count: buffer.extend(np.full((count, 1000), -1.0)),
    "add": lambda buffer, count: [buffer.add(np.full(1000, -1.0)) for _ in range(count)],
    "update": lambda buffer, count: buffer.update(buffer.ids()[-count:], np.full((count, 1000), -1.0)),
}


@pytest.mark.parametrize("shared", [False, True], ids=["plain", "shared"])
@pytest.mark.parametrize("change", CHANGES)
def test_changes_of_up_to_about_a_tenth_go_on_and_more_wait_for_the_disk(change, shared, tmp_path):
    buffer = large(shared=shared)
    with ThreadPoolExecutor() as pool, stalled_save(buffer, tmp_path) as go:
        pool.submit(CHANGES[change], buffer, 300).result(60)
        more = pool.submit(CHANGES[change], buffer, 600)
        assert not wait([more], 0.3).done
        if change != "update":
            assert pool.submit(buffer.sample, 4).result(60).mask.all()
        go.set()
        more.result(60)
    assert (rb.load(tmp_path).contents() == np.arange(4000)[:, None]).all()
    assert (buffer.contents()[:, 0] == -1).sum() == (600 if change == "update" else 900)


def test_writer_that_laps_the_buffer_during_saves_never_shows_in_one(tmp_path):
    buffer, stop = large(), threading.Event()

    def write():
        for n in range(4000, 10**6, 50):
            buffer.extend(np.repeat(np.arange(n, n + 50.0)[:, None], 1000, 1))
            if stop.is_set():
                break

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            for _ in range(4):
                before, future, after = (
                    buffer.num_added,
                    buffer.save(tmp_path, background=True),
                    buffer.num_added,
                )
                future.result(60)
                saved = rb.load(tmp_path)
                assert before <= saved.num_added <= after
                assert (saved.contents() == np.arange(saved.num_added - 4000, saved.num_added)[:, None]).all()
        finally:
            stop.set()
        writing.result()


@pytest.mark.parametrize("then", ["clear", "save", "background save"])
def test_a_clear_and_a_second_save_wait_their_turn(then, tmp_path):
    buffer = large()
    calls = {
        "clear": buffer.clear,
        "save": lambda: buffer.save(tmp_path),
        "background save": lambda: buffer.save(tmp_path, background=True).result(),
    }
    with ThreadPoolExecutor() as pool, stalled_save(buffer, tmp_path) as go:
        buffer.add(np.full(1000, 4000.0))
        second = pool.submit(calls[then])
        assert not wait([second], 0.2).done and buffer.sample(1).mask.all()
        go.set()
        second.result(60)
    assert rb.load(tmp_path).contents()[-1, 0] == (3999 if then == "clear" else 4000)


def save_to_its_end(buffer, path, **options):
    """Save on a thread that cannot keep the tests from ending."""
    outcome = Future()

    def save():
        try:
            saving = buffer.save(path, **options)
            outcome.set_result(saving and saving.result())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=save, daemon=True).start()
    outcome.result(60)


@pytest.mark.parametrize("inner", [False, True], ids=["inner plain", "inner background"])
@pytest.mark.parametrize("outer", [False, True], ids=["outer plain", "outer background"])
@pytest.mark.parametrize("shared", [False, True], ids=["private", "attached"])
def test_progress_that_saves_its_own_buffer_is_refused_on_every_thread(shared, outer, inner, tmp_path):
    buffer, calls = large(shared=shared), []
    same = rb.attach(buffer.name) if shared else buffer

    def save_again(done, total):
        with pytest.raises(RuntimeError, match="from the progress function of a save of the same buffer"):
            same.save(tmp_path / "inner", background=inner)
        calls.append(done)

    save_to_its_end(buffer, tmp_path / "outer", progress=save_again, background=outer)
    assert len(calls) > 4 and not (tmp_path / "inner").exists()
    assert_same(rb.load(tmp_path / "outer").contents(), buffer.contents())


@pytest.mark.parametrize("background", [False, True])
def test_refused_inner_save_fails_the_outer_one_and_later_saves_work(background, tmp_path):
    buffer, other = rb.ItemBuffer(8), rb.ItemBuffer(8)
    buffer.add(1)
    other.add(2)
    with pytest.raises(RuntimeError, match="progress function"):
        saving = buffer.save(tmp_path / "a", progress=lambda *_: buffer.save(tmp_path), background=background)
        saving.result(60)
    buffer.save(tmp_path / "a", progress=lambda *_: other.save(tmp_path / "b"))
    assert [rb.load(tmp_path / name).contents().tolist() for name in "ab"] == [[1], [2]]


def test_ctrl_c_just_after_a_progress_call_does_not_bar_later_saves(tmp_path):
    def interrupt_next_function(frame, event, _):
        if event == "call":
            raise KeyboardInterrupt

    buffer = rb.ItemBuffer(8)
    buffer.add(1)
    with pytest.raises(KeyboardInterrupt):
        buffer.save(tmp_path, progress=lambda *_: sys.setprofile(interrupt_next_function))
    buffer.save(tmp_path)
    assert rb.load(tmp_path).contents().tolist() == [1]


def test_error_reaches_the_future_and_the_log_and_frees_the_writers(tmp_path, caplog):
    buffer = large()
    (tmp_path / "file").touch()
    future = buffer.save(tmp_path / "file", background=True)
    assert isinstance(future.exception(60), (OSError, ValueError)) and "background save" in caplog.text
    buffer.extend(np.zeros((4000, 1000)))
    buffer.save(tmp_path / "saved", background=True).result(60)
    assert not rb.load(tmp_path / "saved").contents().any()


def test_bad_arguments_are_refused_at_the_call(tmp_path):
    buffer = rb.ItemBuffer(8)
    for options in ({"path": 3}, {"progress": 3}, {"background": "yes"}):
        with pytest.raises(TypeError, match=next(iter(options))):
            buffer.save(**{"path": tmp_path, "background": True} | options)


def test_buffer_without_a_layout_is_saved_empty_even_if_its_first_write_comes_meanwhile(tmp_path):
    buffer = rb.ItemBuffer(8)
    with stalled_save(buffer, tmp_path):
        buffer.add(1)
    assert len(rb.load(tmp_path)) == 0


def test_relative_path_means_the_folder_that_was_current_at_the_call(tmp_path, monkeypatch):
    buffer = large()
    monkeypatch.chdir(tmp_path)
    with stalled_save(buffer, "saved"):
        monkeypatch.chdir(tmp_path.parent)
    assert len(rb.load(tmp_path / "saved")) == 4000
