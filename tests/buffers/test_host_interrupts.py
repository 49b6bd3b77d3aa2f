"""Each writing call of a host buffer, stopped at every line, and with each of its allocations failing in turn."""

import errno
import itertools
import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from support import assert_same, take
from support.interrupts import interrupted

import replaybank as rb
from replaybank.host import engine
from replaybank.host.buffer import engine_of

ENVS, SLOTS, STORED = 3, 6, 5
NOISE = np.random.default_rng(0).integers(256, size=(1000, 64), dtype=np.uint8)
PLACES = {
    "plain": {},
    "compressed": {"compress": True},
    "folder": {"folder": True},
    "compressed in a folder": {"compress": True, "folder": True},
    "shared": {"shared": True},
}


def written(kind, n):
    """The entries with these numbers. Env e's count up from 100 e, and no episode ends."""
    n = np.asarray(n, np.int64)
    extras = {"n": n, "a": NOISE[n], "b": NOISE[n + 1], "mark": n}
    if kind != "ReplayBuffer":
        return extras
    obs, next_obs = (np.stack([NOISE[n + k], NOISE[n + k + 1]], axis=-2) for k in (0, 1))
    return rb.Step(obs, n, np.float32(n), next_obs, n < 0, n < 0, extras)


def times(start, stop):
    return np.arange(start, stop)[:, None] + 100 * np.arange(ENVS)


class Trial:
    """A new prioritized buffer with `stored` entries in each env. Entry n has the priority n + 2."""

    def __init__(self, kind, place, folder, stored=STORED):
        options = PLACES[place] | {"sampler": rb.Prioritized(alpha=1, eps=0), "seed": 0}
        steps = kind == "ReplayBuffer"
        if steps:
            options["frame_stack"] = 2
        if "compress" in options:
            options["compress"] = ["obs", "extras/a", "extras/b"] if steps else ["a", "b"]
        if "folder" in options:
            options["folder"] = folder
        if "shared" in options:
            options["example"] = written(kind, 0)
        self.kind, self.buffer = kind, getattr(rb, kind)(ENVS * SLOTS, ENVS, **options)
        if stored:
            self.buffer.extend(written(kind, times(0, stored)), priority=times(0, stored) + 2)

    def fields(self):
        contents = self.buffer.contents()
        return contents.extras if self.kind == "ReplayBuffer" else contents

    def count(self):
        """Assert that every env holds its newest entries, whole and with their priorities. Say how many it got."""
        count, rest = divmod(self.buffer.num_added, ENVS)
        n = times(max(0, count - SLOTS), count).T.ravel()
        assert rest == 0 and len(self.buffer) == len(n)
        if count:
            assert_same(self.buffer.contents(), written(self.kind, n))
            assert self.priorities() == (n + 2).tolist()
        return count

    def priorities(self):
        """Assert that the draws go by the stored priorities, and return those."""
        priorities = self.buffer.priorities(self.buffer.ids())
        assert engine_of(self.buffer).sampler.levels[-1][0] == priorities.sum()
        return priorities.tolist()

    def ended(self):
        """Say for each env whether its newest entry ends an episode."""
        read = self.buffer.get_sequences if self.kind == "ReplayBuffer" else self.buffer.get
        return read(self.buffer.ids(newest=1)[0], 1, "pad").done[:, 0].tolist()

    def goes_on(self):
        more = times(50, 52 + SLOTS)
        self.buffer.extend(written(self.kind, more))
        assert_same(self.buffer.contents(), written(self.kind, more[2:].T.ravel()))


# Each call is a generator: it yields the call, and is sent whether that was stopped, to check the buffer.


def appending(trial, before, count):
    n = times(before, before + count)
    n, write = (n, trial.buffer.extend) if count > 1 else (n[0], trial.buffer.add)
    entries, priority = written(trial.kind, n), n + 2
    stopped = yield lambda: write(entries, priority=priority)
    stored = trial.count() - before
    assert 0 <= stored <= count and (stopped or stored == count)
    if trial.kind != "ItemBuffer" and len(trial.buffer):
        assert trial.ended() == [0 < stored < count] * ENVS


def first_write(trial):
    return appending(trial, 0, 2)


def add(trial):
    return appending(trial, STORED, 1)


def extend(trial):
    return appending(trial, STORED, 4)


def update(trial):
    old, ids = trial.fields(), trial.buffer.ids()
    new = old | {"a": ~old["a"], "b": ~old["b"], "mark": -1 - old["mark"]}
    stopped = yield lambda: trial.buffer.update(ids, new)
    got = trial.fields()
    assert_same(got, old if stopped and got["mark"][0] >= 0 else new)


def relabel(trial):
    buffer, labels = trial.buffer, [True, False, True]
    ids, noise = buffer.ids(newest=1)[0], ~NOISE[:ENVS]
    stopped = yield lambda: buffer.update(ids, {"a": noise}, terminated=labels)
    is_new = (buffer.get(ids, gamma=1).extras["a"] == noise).all()
    expected = labels if is_new else [False] * ENVS
    assert (is_new or stopped) and buffer.episodes().terminated.tolist() == expected
    buffer.add(written(trial.kind, times(STORED, STORED + 1)[0]))
    assert buffer.get_sequences(buffer.ids(newest=1)[0], 1).first[:, 0].tolist() == expected


def update_priorities(trial):
    old, ids = trial.priorities(), trial.buffer.ids()
    new = [priority + 1000 for priority in old]
    stopped = yield lambda: trial.buffer.update_priorities(ids, new)
    assert trial.priorities() in [new, *[old] * stopped]


def exclude(trial):
    old, ids = trial.priorities(), trial.buffer.ids()
    stopped = yield lambda: trial.buffer.exclude(ids[1:])
    assert engine_of(trial.buffer).sampler.levels[-1][0] in [old[0], *[sum(old)] * stopped]
    trial.buffer.include(ids)
    assert trial.priorities() == old


def cut(trial):
    stopped = yield lambda: trial.buffer.cut(env=[2, 0])
    assert trial.count() == STORED
    assert trial.ended() in [[True, False, True], *[[False] * 3] * stopped]


def clear(trial):
    stopped = yield trial.buffer.clear
    assert (stopped and trial.count() == STORED) if len(trial.buffer) else trial.priorities() == []


def out_of_memory(call, at):
    """Fail the `at`th allocation of Python's allocators in the call's change. Return whether the call raised.

    Finding a first write's layout and taking an update apart change nothing, and are left alone: optree crashes there.
    """
    import _testcapi

    armed = []

    def failing(change):
        def wrapped(*arguments, **options):
            if armed or getattr(arguments[0], "store", True) is None:
                return change(*arguments, **options)
            armed.append(True)
            try:
                _testcapi.set_nomemory(at, at + 1)
                return change(*arguments, **options)
            finally:
                _testcapi.remove_mem_hooks()

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "append_pieces", "update_priorities", "set_excluded", "cut", "clear"):
            patch.setattr(engine.Engine, name, failing(getattr(engine.Engine, name)))
        patch.setattr(engine, "overwrite", failing(engine.overwrite))
        try:
            call()
        except Exception:  # NumPy, ctypes and Python give failed allocations many names.
            return True
    return False


def outcomes(stop, make_call, kind, place, folder):
    """Yield whether the call was stopped, for each place at which `stop` may stop it."""
    # Frames in files run the same lines for each env and field, and each trial takes long.
    for at in itertools.count(
        step=7 if place == "compressed in a folder" and stop in (interrupted, out_of_memory) else 1
    ):
        trial = Trial(kind, place, folder / str(at), 0 if make_call is first_write else STORED)
        checks = make_call(trial)
        stopped = stop(next(checks), at)
        with pytest.raises(StopIteration):
            checks.send(stopped)
        trial.goes_on()
        assert at < 10_000, "The call fails by itself."
        yield stopped


CASES = [
    pytest.param(call, kind, place, id=f"{call.__name__}-{kind}-{place}")
    for call in (first_write, add, extend, update, relabel, update_priorities, exclude, cut, clear)
    for kind, place in [
        ("ItemBuffer", "plain"),
        ("SequenceBuffer", "compressed"),
        ("SequenceBuffer", "shared"),
    ]
    + [("ReplayBuffer", place) for place in PLACES]
    if (call, kind) != (cut, "ItemBuffer") and (call is not relabel or kind == "ReplayBuffer")
]


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(engine, "CHUNK_BYTES", 1000)


@pytest.mark.parametrize(("call", "kind", "place"), CASES)
def test_ctrl_c_at_any_line_leaves_whole_steps_with_their_priorities(call, kind, place, tmp_path):
    assert list(itertools.takewhile(bool, outcomes(interrupted, call, kind, place, tmp_path)))


@pytest.mark.parametrize(("call", "kind", "place"), CASES)
def test_any_allocation_that_fails_leaves_whole_steps_with_their_priorities(call, kind, place, tmp_path):
    pytest.importorskip("_testcapi")
    passed_in_a_row = 0
    for stopped in outcomes(out_of_memory, call, kind, place, tmp_path):
        passed_in_a_row = 0 if stopped else passed_in_a_row + 1
        if passed_in_a_row == 20:  # Python gets over some failures, so one call that passes is not the end.
            break


@contextmanager
def disk_that_fills(monkeypatch, after):
    allocate, calls = os.posix_fallocate, itertools.count()

    def until_full(*arguments):
        if next(calls) >= after:
            raise OSError(errno.ENOSPC, "No space left on device")
        allocate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", until_full)
        yield


@pytest.mark.skipif(sys.platform != "linux", reason="needs posix_fallocate")
@pytest.mark.parametrize("call", [first_write, extend, update])
def test_a_disk_that_fills_at_any_point_leaves_whole_steps(call, tmp_path, monkeypatch):
    def full_disk(call, at):
        with disk_that_fills(monkeypatch, at):
            try:
                call()
            except OSError as error:
                assert error.errno == errno.ENOSPC
                return True
        return False

    stops = outcomes(full_disk, call, "ReplayBuffer", "compressed in a folder", tmp_path)
    assert len(list(itertools.takewhile(bool, stops))) > 1


def test_an_interrupted_extend_cuts_only_the_envs_that_it_wrote_to():
    rows, mask = written("SequenceBuffer", times(STORED, 12)[:, :2]), np.tile([True, False], (12 - STORED, 1))
    for at in itertools.count():
        trial = Trial("SequenceBuffer", "plain", None)
        if not interrupted(lambda: trial.buffer.extend(rows, mask, env=[2, 1]), at):  # noqa: B023
            break
        assert trial.ended() == [False, False, 0 < trial.buffer.num_added - ENVS * STORED < len(mask)]


def test_ctrl_c_in_an_extend_says_how_many_steps_were_stored():
    rows, notes = written("SequenceBuffer", times(STORED, 12)), {}

    def extend(buffer):
        try:
            buffer.extend(rows)
        except KeyboardInterrupt as error:
            notes[buffer.num_added - ENVS * STORED] = getattr(error, "__notes__", None)
            raise

    for at in itertools.count():
        buffer = Trial("SequenceBuffer", "plain", None).buffer
        if not interrupted(lambda: extend(buffer), at):  # noqa: B023
            break
    parts = [count for count in notes if 0 < count < rows["n"].size]
    assert parts and all(notes[count] == [f"The first {count} steps were stored."] for count in parts)


def extend_until_killed(buffer, entries, at):
    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_filename == engine.__file__ and next(lines) == at:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    lines = itertools.count()
    sys.settrace(trace)
    buffer.extend(entries, env=1)


@pytest.mark.skipif(sys.platform != "linux", reason="shares a buffer")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["SequenceBuffer", "ReplayBuffer"])
def test_no_window_joins_the_part_of_a_killed_extend_to_the_next_actors_steps(kind):
    parts = set()
    for at in itertools.count():
        trial = Trial(kind, "shared", None, stored=0)
        buffer, episode = trial.buffer, written(kind, range(100, 108))
        actor = multiprocessing.get_context("fork").Process(
            target=extend_until_killed, args=(buffer, episode, at)
        )
        actor.start()
        actor.join()
        if actor.exitcode != -signal.SIGKILL:
            break
        if 0 < (stored := buffer.num_added) < 8:
            parts.add(stored)
            buffer.extend(take(episode, slice(stored, stored + 1)), env=1)
            read = buffer.get_sequences if kind == "ReplayBuffer" else buffer.get
            assert read(buffer.ids()[-2:], 2, "pad").mask.tolist() == [[True, False]] * 2
    assert parts and actor.exitcode == 0 and not trial.ended()[1]
