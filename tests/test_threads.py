"""Host buffers under threads, Ctrl-C, deepcopy and pickle."""

import copy
import gc
import inspect
import itertools
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import Rows, Steps, assert_same, take
from support.interrupts import interrupted

import replaybank as rb
from replaybank.host import engine

EXACT = rb.Prioritized(alpha=1.0, beta=1.0, eps=0.0)
ENVS, STEPS = 2, 600


def numbered(n):
    """The steps with these numbers. Each has its number in every field, and every seventh ends an episode."""
    n = np.asarray(n, np.int32)
    frames = (n + 100 * (n // 7))[..., None, None] + np.arange(4)[:, None] + np.zeros(64, np.int32)
    extras = {"n": n, "a": n, "b": n}
    return rb.Step(frames[..., :3, :], n, np.float32(n), frames[..., 1:, :], n % 7 == 6, n < 0, extras)


def assert_whole(obs, action, reward, next_obs, extras):
    expected = numbered(action)
    assert_same(
        (obs, reward, next_obs, extras["n"]), (expected.obs, expected.reward, expected.next_obs, action)
    )
    assert_same(extras["a"], extras["b"])


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def through_disk(buffer, path):
    buffer.save(path)
    return rb.load(path)


@pytest.mark.usefixtures("eager_switching")
@pytest.mark.parametrize("capacity", [64, ENVS * STEPS])
@pytest.mark.parametrize(
    "snapshot", [through_disk, lambda buffer, _: copy.deepcopy(buffer)], ids=["save", "copy"]
)
def test_writers_sampler_and_saver_see_no_torn_row_and_lose_no_write(tmp_path, capacity, snapshot):
    buffer = rb.ReplayBuffer(capacity, ENVS, frame_stack=3, sampler=EXACT, seed=0)
    slots, finished = capacity // ENVS, threading.Event()
    sampled, saved = threading.Event(), threading.Event()

    def write(env):
        mask = np.arange(ENVS) == env
        for first in range(env * STEPS, (env + 1) * STEPS, 4):
            n = np.repeat(first + np.arange(4)[:, None], ENVS, axis=1)
            buffer.add(numbered(n[0]), mask, priority=n[0] + 1)
            buffer.extend(numbered(n[1:]), np.tile(mask, (3, 1)), priority=n[1:] + 1)
            # However the threads are scheduled, reads and saves fall among the writes.
            if first % 200 == 0:
                assert sampled.wait(60) and saved.wait(60)
                sampled.clear()
                saved.clear()

    def learn():
        with rb.prefetch(lambda: buffer.sample(16, gamma=1.0), ready=buffer.can_sample) as batches:
            for number, batch in enumerate(batches):
                assert batch.mask.all()
                assert_whole(batch.obs, batch.action, batch.reward, batch.next_obs, batch.extras)
                buffer.update_priorities(batch.ids, batch.action + 1)
                buffer.update(batch.ids, dict.fromkeys("ab", batch.action + number))
                sampled.set()
                if finished.wait(0.0005):
                    return

    def check(kept):
        steps = kept.contents()
        assert_whole(steps.obs, steps.action, steps.reward, steps.next_obs, steps.extras)
        assert_same(kept.priorities(kept.ids()), np.float32(steps.action + 1))
        runs = [steps.action[steps.action // STEPS == env] for env in range(ENVS)]
        for run in filter(len, runs):
            assert (np.diff(run) == 1).all() and len(run) == min(slots, run[-1] % STEPS + 1)
        return runs

    def save():
        while not finished.wait(0.005):
            if len(buffer):
                check(snapshot(buffer, tmp_path / "buffer"))
                saved.set()

    with ThreadPoolExecutor(ENVS + 2) as pool:
        readers, writers = (
            [pool.submit(learn), pool.submit(save)],
            [pool.submit(write, env) for env in range(ENVS)],
        )
        for writer in writers:
            writer.exception()
        finished.set()
        for job in readers + writers:
            job.result()
    assert [run[-1] for run in check(buffer)] == [STEPS - 1, 2 * STEPS - 1]


def jumpy(n):
    """Steps that share no frames, so that each needs all the spare room that a step can."""
    step = numbered(n)
    return step._replace(obs=-step.obs, next_obs=2 * step.next_obs)


def assert_usable(buffer, capacity):
    """Assert that the buffer holds whole, consecutive steps, draws just those, and takes more. Return them."""
    held = buffer.contents().action if len(buffer) else np.int32([])
    if len(held):
        assert_same(buffer.contents(), jumpy(np.arange(held[0], held[-1] + 1)))
        assert (buffer.priorities(buffer.ids()) > 0).all()
        assert set(buffer.sample(64, gamma=1.0).action) <= set(held)
    more = np.arange(1000, 1000 + 2 * capacity)
    # A buffer that has lost track of its spare room would ask for more for ever.
    assert not interrupted(lambda: buffer.extend(jumpy(more)), at=20_000), "the write does not end"
    assert_same(buffer.contents(), jumpy(more[capacity:]))
    return held.tolist()


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("prioritize", [False, True])
def test_ctrl_c_at_any_line_of_a_write_leaves_its_first_steps_whole(monkeypatch, before, prioritize):
    monkeypatch.setattr(engine, "CHUNK_BYTES", 6000)
    new, outcomes = np.arange(before, 10), set()
    steps, priority = jumpy(new), new + 2 if prioritize else None
    for at in itertools.count():
        buffer = rb.ReplayBuffer(8, frame_stack=3, sampler=EXACT, seed=0)
        if before:
            buffer.extend(jumpy(np.arange(before)))
        stopped = interrupted(lambda: buffer.extend(steps, priority=priority), at)  # noqa: B023
        if len(buffer) and prioritize:
            n, got = buffer.contents().action, buffer.priorities(buffer.ids())
            assert ((got == n + 2) | (got == 1)).all()
        held = assert_usable(buffer, 8)
        written = held[-1] + 1 if held else 0
        assert written >= before and len(held) == min(written, 8)
        outcomes.add(written)
        if not stopped:
            break
    assert len(outcomes) > 3 and written == 10


@pytest.mark.parametrize("name", ["add", "clear", "cut", "update_priorities"])
def test_ctrl_c_at_any_line_of_a_short_call_leaves_it_done_or_undone(name):
    for at in itertools.count():
        buffer = rb.ReplayBuffer(8, frame_stack=3, sampler=EXACT, seed=0)
        buffer.extend(jumpy(np.arange(8)))
        arguments = {"add": [jumpy(8)], "update_priorities": [buffer.ids(), np.full(8, 2.0)]}.get(name, [])
        stopped = interrupted(lambda: getattr(buffer, name)(*arguments), at)  # noqa: B023
        assert len(set(buffer.priorities(buffer.ids()))) <= 1
        done = {"add": list(range(1, 9)), "clear": []}.get(name, list(range(8)))
        assert assert_usable(buffer, 8) in ([list(range(8)), done] if stopped else [done])
        if not stopped:
            break


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_real_signals_leave_a_whole_buffer_and_a_free_lock():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    steps = jumpy(np.arange(500))
    singles = [take(steps, n) for n in range(500)]
    rb.ReplayBuffer(8, frame_stack=3, sampler=EXACT).extend(steps, priority=steps.reward)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # An interrupt that lands in a callback of the collector is lost.
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 40):
            buffer = rb.ReplayBuffer(32, frame_stack=3, sampler=EXACT, example=singles[0])
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for step in singles:
                    buffer.add(step, priority=2.0)
                threading.Event().wait(60)
            checker = ThreadPoolExecutor(1)
            checker.submit(assert_usable, buffer, 32).result(60)
            checker.shutdown()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        gc.enable()


def used_buffers():
    """Yield a wrapped buffer of each kind, more to write to it, and the options of a draw."""
    for buffer, source, options in [
        (rb.ItemBuffer(6, 2, sampler=rb.Recent(half_life=3), seed=0), Rows(2, episodes=False), {}),
        (rb.SequenceBuffer(8, 2, sampler=EXACT, seed=0), Rows(2), {"length": 2}),
        (rb.ReplayBuffer(8, 2, 3, sampler=EXACT, seed=0), Steps(2, np.int16, 3), {"gamma": 0.5, "n_step": 2}),
    ]:
        source.play(buffer, ["..", "T-", "..", ".U", "..", ".."])
        if buffer.sampler == EXACT:
            buffer.update_priorities(buffer.ids(), np.arange(len(buffer)))
        buffer.sample(4, **options)
        yield buffer, source.many(["..", "-T"]), options


def go_on(buffer, write, options, cut=False):
    first = buffer.sample(16, **options)
    if cut:
        buffer.cut()
    buffer.extend(write[0], write[1], **write[2])
    return first, buffer.sample(16, **options), buffer.contents(), buffer.ids()


def assert_go_on_alike(got, original, *args, pickled=True):
    """An unpickled `SequenceBuffer` begins new episodes, which the original does after a `cut`."""
    cut = pickled and isinstance(original, rb.SequenceBuffer)
    for one, other in zip(got, go_on(original, *args, cut), strict=True):
        assert_same(one, other)


def as_ray_hands_it_over(buffer):
    """Unpickle with every array in read-only memory. Return that memory too."""
    arrays = []
    pickled = pickle.dumps(buffer, 5, buffer_callback=arrays.append)
    memory = [bytes(array) for array in arrays]
    return pickle.loads(pickled, buffers=memory), memory


def test_buffer_that_arrives_in_read_only_memory_works_and_leaves_that_memory_alone():
    for buffer, write, options in used_buffers():
        arrived, memory = as_ray_hands_it_over(buffer)
        before = list(map(bytearray, memory))
        assert_go_on_alike(go_on(arrived, write, options), buffer, write, options)
        assert memory == before
    arrived, memory = as_ray_hands_it_over(rb.RolloutBuffer(3, example=numbered(0)))
    before = list(map(bytearray, memory))
    arrived.add(numbered(1), value=2.0)
    assert len(arrived) == 1 and memory == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer, 5))])
def test_copy_goes_on_like_the_original_and_shares_nothing_with_it(duplicate):
    for buffer, write, options in used_buffers():
        got = go_on(duplicate(buffer), write, options)
        assert_go_on_alike(got, buffer, write, options, pickled=duplicate is not copy.deepcopy)
    empty = rb.ItemBuffer(4)
    duplicate(empty).add(1.0)
    assert len(empty) == 0


def test_pickle_goes_on_like_the_original_in_a_new_process():
    cases = list(used_buffers())
    script = f"import pickle, sys\n{inspect.getsource(go_on)}\n"
    script += "pickle.dump([go_on(*case) for case in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)"
    result = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(cases), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    for got, case in zip(pickle.loads(result.stdout), cases, strict=True):
        assert_go_on_alike(got, *case)


def test_part_filled_rollout_buffer_can_be_copied():
    buffer = rb.RolloutBuffer(3)
    buffer.add(numbered(0), value=1.0)
    for each in copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer)), buffer:
        each.add(numbered(1), value=2.0)
        rollout = each.finish(np.float32(4), gamma=0.5, gae_lambda=1.0)
        assert rollout.returns.tolist() == [1.5, 3]
        assert_same(rollout.steps.obs, numbered([0, 1]).obs)
