"""Programs with several processes, each run by a test in a new interpreter: `python programs.py name arguments`."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import optree

import replaybank as rb
from replaybank.core.records import NAMESPACE
from replaybank.host.buffer import engine_of

WIDTH = 3000


def numbered(n, depth=2, width=WIDTH):
    """Step `n`, every byte of which follows from that. Episodes have five steps."""
    obs, next_obs = (np.repeat(np.arange(first, first + depth) + n // 5 * 9, width) for first in (n, n + 1))
    shape = (depth, width)
    return rb.Step(
        obs.reshape(shape), np.int64(n), 0.0, next_obs.reshape(shape), n % 5 == 4, False, np.full(width, n)
    )


def check_whole(steps):
    """Assert that no step is torn. An update sets all of `extras` to one number, and the reward to its last digit.

    With a number below -20 it also sets `terminated`, to whether that is odd.
    """
    n, depth = steps.action[:, None, None], steps.obs.shape[1]
    assert (steps.obs == n + n // 5 * 9 + np.arange(depth)[:, None]).all(), "obs is torn"
    assert (steps.next_obs == steps.obs + 1).all(), "next_obs is torn"
    assert (steps.extras == steps.extras[:, :1]).all(), "extras are torn"
    assert (steps.reward == np.where(steps.extras[:, 0] < 0, -steps.extras[:, 0] % 10, 0)).all(), (
        "half an update"
    )
    labelled = steps.extras[:, 0] < -20
    assert (steps.terminated == steps.extras[:, 0] % 2)[labelled].all(), "half a label"


def finish(*processes):
    for process in processes:
        process.join(120)
        assert process.exitcode == 0, process.exitcode


def started(context, target, *args):
    process = context.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def write_steps(buffer, env, count):
    for n in range(env * 10**6, env * 10**6 + count):
        buffer.add(numbered(n, width=50), env=env, priority=1.0 + env if n % 2 else None)


def sample_until_full(buffer, draws):
    deadline, first = time.monotonic() + 100, None
    while time.monotonic() < deadline and (first is None or not buffer.is_full()):
        if buffer.can_sample():
            first = batch = buffer.sample(32, gamma=0.9)
            check_whole(batch)
            buffer.update_priorities(batch.ids, batch.action % 7 + 1.0)
    draws.put(buffer.sample(32, gamma=0.9).action.tolist())


def writers_a_sampler_and_a_saver(method, folder):
    context, count = multiprocessing.get_context(method), 1500
    buffer = rb.ReplayBuffer(
        3 * count, 3, 2, example=numbered(0, width=50), sampler=rb.Prioritized(), shared=True
    )
    draws = context.SimpleQueue()
    processes = [started(context, write_steps, buffer, env, count) for env in range(3)]
    processes += [started(context, sample_until_full, buffer, draws) for _ in range(2)]
    for _ in range(2000):
        was_full = buffer.is_full()
        before = len(buffer)
        buffer.save(folder, background=True).result()
        saved = rb.load(folder).contents()
        check_whole(saved)
        counts = np.bincount(saved.action // 10**6, minlength=3)
        assert saved.action.tolist() == [env * 10**6 + n for env in range(3) for n in range(counts[env])]
        assert before <= counts.sum()
        if was_full or any(process.exitcode for process in processes):
            break
        time.sleep(0.03)
    finish(*processes)
    assert counts.tolist() == [count] * 3 and buffer.num_added == 3 * count and buffer.noticed_cuts == 0
    assert draws.get() != draws.get()


def add_to(buffer):
    buffer.add(7)
    return buffer.sample(8).data.tolist(), buffer.note


class Noted(rb.ItemBuffer):
    note = None


def pools_and_queues(method):
    import pytest

    context, runs = multiprocessing.get_context(method), []
    with context.Pool(1) as pool:
        for _ in range(2):
            buffer = Noted(100, example=0, shared=True, seed=0)
            buffer.note = "kept"
            buffer.extend(np.arange(50))
            runs.append([pool.apply(add_to, [buffer]) for _ in range(3)])
            assert len(buffer) == 53
        assert (
            runs[0] == runs[1] and len({str(draws) for draws, _ in runs[0]}) == 3 and runs[0][0][1] == "kept"
        )
        refused = pool.map_async(add_to, [Noted(100, example=0)])
        with pytest.raises(RuntimeError, match="shared=True"):
            refused.get(60)
    finish(started(context, add_to, Noted(100, example=0, shared=True)))  # This process drops it at once.


def change_for_ever(buffer, first, ready):
    rng, envs, depth = np.random.default_rng(first), buffer.num_envs, buffer._config.frame_stack
    steps = [numbered(n, depth) for n in range(first, first + 10)]
    stacked = rb.Step(*map(np.array, zip(*steps, strict=True)))
    wide = rb.Step(*(leaf[:envs] for leaf in stacked))
    marks, rewards = np.repeat(-np.arange(1, 21)[:, None], WIDTH, 1), np.arange(1, 21) % 10 * 1.0
    job = first // 10 % 6
    os.write(ready, b".")
    for turn in range(10**6):
        if job == 0:
            buffer.add(steps[turn % 10], env=turn // 10 % envs)
        elif job == 1:
            buffer.extend(stacked, env=turn % envs)
        elif job == 2:
            buffer.add(wide)
        elif job == 3 and len(ids := buffer.ids()[:20]):
            order = rng.permutation(20)[: len(ids)]
            buffer.update(ids, marks[order], reward=rewards[order])
        elif job == 4:
            buffer.add(rb.Step(*(leaf[turn % 7 :][:envs] for leaf in stacked)))
            ids, order = np.tile(buffer.ids(newest=1)[0], (7, 1))[:20], rng.permutation(20)
            buffer.update(ids, marks[order] - 20, reward=rewards[order], terminated=order % 2 == 0)
        elif buffer.can_sample():
            batch = buffer.sample(2, gamma=0.9)
            buffer.update_priorities(np.tile(batch.ids, (500, 1)), rng.uniform(1, 9, 1000))
            buffer.cut(env=turn % envs)
            buffer.add(steps[turn % 10], env=0)
            if turn % 9 == 0:
                buffer.clear()
        else:
            buffer.add(wide)


def kills(depth, folder):
    depth, (wait, ready) = int(depth), os.pipe()
    sampler = rb.Prioritized(alpha=1, eps=0)
    buffer = rb.ReplayBuffer(24, 3, depth, example=numbered(0, depth), sampler=sampler, shared=True)
    store, torn = engine_of(buffer).store, 0
    for turn in range(300):
        if not (pid := os.fork()):
            try:
                change_for_ever(buffer, 10 * turn, ready)
            finally:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        os.read(wait, 1)
        time.sleep(random.uniform(0.0002, 0.003))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        before = store.rows.tobytes(), store.cursors.tobytes()
        contents, ids = buffer.contents(), buffer.ids()
        torn += before != (store.rows.tobytes(), store.cursors.tobytes())
        check_whole(contents)
        assert len(buffer) == len(ids) == len(contents.action)
        if len(ids):
            # The tree of sums agrees with the priorities, and has no mass for a step that is gone.
            priorities, batch = buffer.priorities(ids), buffer.sample(64, gamma=0.9)
            assert (priorities > 0).all() and batch.mask.all()
            assert np.isclose(engine_of(buffer).sampler.levels[-1][0], priorities.sum(dtype=float))
            windows = buffer.get_sequences(ids, 2, "pad")
            joined = windows.mask[:, 1]
            assert (np.diff(windows.data.action[joined]) == 1).all()
            pairs = buffer.get_sequences(ids, 2, "cross")
            assert (pairs.first[:, 1] == pairs.done[:, 0]).all()
        if turn % 50 == 0:
            buffer.save(folder)
            assert rb.load(folder).contents().action.tolist() == contents.action.tolist()
    assert torn > 10, f"Only {torn} kills came in the middle of a change."


def kills_in_an_add_of_many_envs():
    rows, (wait, ready) = np.zeros((200, 2000), np.uint8), os.pipe()
    buffer = rb.SequenceBuffer(800, 200, example=rows[0], shared=True)
    for _ in range(20):
        if not (pid := os.fork()):
            try:
                os.write(ready, b".")
                while True:
                    buffer.add(rows)
            finally:
                os._exit(1)
        os.read(wait, 1)
        time.sleep(random.uniform(0.001, 0.003))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        assert len(set(buffer.sizes().tolist())) == 1 and buffer.num_added % 200 == 0


def exclude_for_ever(buffer, ready):
    ids = np.tile(buffer.ids(), (50, 1, 1))
    os.write(ready, b".")
    while True:
        buffer.exclude(ids[:, 1::2])
        buffer.update_priorities(ids, np.broadcast_to(np.arange(64.0), ids.shape[:-1]))
        buffer.include(ids[:, 1::2])


def kills_while_excluding():
    buffer, (wait, ready) = rb.SequenceBuffer(64, example=0, sampler=rb.Weighted(), shared=True), os.pipe()
    buffer.extend(np.arange(64), priority=np.arange(64.0))
    ids, levels, torn = buffer.ids(), engine_of(buffer).sampler.levels, 0
    buffer.exclude(ids[2::4])
    for _ in range(150):
        if not (pid := os.fork()):
            try:
                exclude_for_ever(buffer, ready)
            finally:
                os._exit(1)
        os.read(wait, 1)
        time.sleep(random.uniform(0.0002, 0.003))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        torn += levels[0].sum() != levels[-1][0]
        # No weight is lost, what the child leaves alone stays as it was, and the draws agree with what is listed.
        listed = buffer.get(buffer.ids(margin=(0, 0)), 1).data[:, 0]
        assert buffer.priorities(ids).tolist() == list(range(64))
        assert listed[listed % 2 == 0].tolist() == list(range(0, 64, 4))
        assert levels[-1][0] == listed.sum() and np.isin(buffer.sample(64, 1).data, listed).all()
    assert torn > 2, f"Only {torn} kills came in the middle of a change."


def die_as_an_episode_ends(buffer, how):
    engine = engine_of(buffer)
    with engine.lock:
        buffer.cut(env=1) if how == "cut" else buffer.update(buffer.ids()[-1], terminated=True)
        engine.store.cursors["next_since"][1] = 3  # As it is after the flag is set, and before this is reset.
        os._exit(0)


def killed_as_an_episode_ends(how):
    def steps(n):
        return rb.Step(n, n, n * 0.0, n + 2, n < 0, n < 0)

    buffer = rb.ReplayBuffer(20, 2, example=steps(0), shared=True)
    buffer.extend(steps(np.arange(6).reshape(3, 2)))
    finish(started(multiprocessing.get_context("fork"), die_as_an_episode_ends, buffer, how))
    buffer.add(steps(np.array([6, 7])))
    assert buffer.get_sequences(buffer.ids()[[3, 7]], 1).first[:, 0].tolist() == [False, True]
    assert buffer.num_added == len(buffer) == 8


def save_and_stall(buffer, folder, ready):
    buffer.save(folder, background=True, progress=lambda *_: (ready.set(), time.sleep(100)))


def saver_is_killed(folder):
    context = multiprocessing.get_context("fork")
    buffer, ready = rb.ItemBuffer(4000, example=np.zeros(1000), shared=True), context.Event()
    buffer.extend(np.ones((4000, 1000)))
    saver = started(context, save_and_stall, buffer, folder, ready)
    assert ready.wait(60)
    buffer.extend(np.full((100, 1000), 2.0))  # The other process copies these aside.
    threading.Timer(0.3, saver.kill).start()
    buffer.extend(np.full((3900, 1000), 3.0))
    assert saver.join(60) or saver.exitcode == -signal.SIGKILL
    buffer.save(folder, background=True).result(60)
    assert rb.load(folder).contents()[:, 0].tolist() == [2] * 100 + [3] * 3900


def save_waits_for_a_saver_that_is_killed(folder):
    context = multiprocessing.get_context("fork")
    buffer, ready = rb.ItemBuffer(4000, example=np.zeros(1000), shared=True), context.Event()
    buffer.extend(np.ones((4000, 1000)))
    saver = started(context, save_and_stall, buffer, folder, ready)
    assert ready.wait(60)
    # This is more than can be kept aside, so it waits, with the lock. It is stopped so that the save gets the turn.
    updater = started(context, buffer.update, buffer.ids(), np.full((4000, 1000), 2.0))
    while not is_held_up(context, buffer.ids):
        assert updater.is_alive()
    os.kill(updater.pid, signal.SIGSTOP)
    saver.kill()
    threading.Timer(0.5, os.kill, [updater.pid, signal.SIGCONT]).start()
    saving = started(context, lambda: buffer.save(folder, background=True).result())
    saving.join(30)
    assert saving.exitcode == 0
    finish(updater)
    assert np.unique(rb.load(folder).contents()).tolist() in ([1], [2]) and (buffer.contents() == 2).all()


def is_held_up(context, call, seconds=1.0):
    process = started(context, call)
    process.join(seconds)
    held_up = process.is_alive()
    process.kill()
    return held_up


def interrupt_as_the_lock_comes_free(buffer, both_ready):
    with engine_of(buffer).lock:
        both_ready.wait(60)
        time.sleep(0.11)
        os.kill(os.getppid(), signal.SIGINT)


def ctrl_c_while_a_mixture_waits():
    context = multiprocessing.get_context("fork")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    members = [rb.ItemBuffer(8, example=0, shared=True) for _ in range(2)]
    mixture = rb.Mixture(members, [0.5, 0.5])
    for turn, member in enumerate(members * 3):
        assert not is_held_up(context, lambda: [each.add(1) for each in members], 30), turn
        both_ready = context.Barrier(2)
        holder = started(context, interrupt_as_the_lock_comes_free, member, both_ready)
        try:
            both_ready.wait(60)
            mixture.sample(4)
            time.sleep(60)
        except KeyboardInterrupt:
            finish(holder)
    assert [len(member) for member in members] == [6, 6]


def hold_a_read(buffer, inside, leave):
    with engine_of(buffer).lock.to_read():
        inside.set()
        leave.wait(60)


def readers_overlap_and_writers_wait():
    context = multiprocessing.get_context("fork")
    buffer, inside, leave = rb.ItemBuffer(8, example=0, shared=True), context.Event(), context.Event()
    buffer.add(1)
    reader = started(context, hold_a_read, buffer, inside, leave)
    assert inside.wait(60) and buffer.sample(2).data.tolist() == [1, 1]
    assert waits(lambda: buffer.add(2)) and buffer.contents().tolist() == [1]
    reader.kill()
    buffer.add(3)
    assert buffer.contents().tolist() == [1, 3]


def waits(call):
    """Whether a call is still waiting after a while. It is then interrupted."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 1)
    try:
        call()
    except KeyboardInterrupt:
        return True
    signal.setitimer(signal.ITIMER_REAL, 0)
    return False


class Stalling:
    """A container whose making, which is the last part of a read, can be held up."""

    hold_up = None

    def __init__(self, value):
        self.value = value
        if Stalling.hold_up:
            Stalling.hold_up()


def read_and_stall(buffer, ids, inside):
    buffer.get(ids)  # The first read also makes one before it looks at the rows.
    Stalling.hold_up = lambda: (inside.set(), time.sleep(100))
    buffer.get(ids)


def adds_pass_a_read():
    optree.register_pytree_node(
        Stalling, lambda node: ([node.value], None), lambda _, values: Stalling(*values), namespace=NAMESPACE
    )
    context = multiprocessing.get_context("fork")
    buffer, inside = rb.ItemBuffer(8, example=Stalling(0), shared=True), context.Event()
    buffer.extend(Stalling(np.arange(8)))
    reader = started(context, read_and_stall, buffer, buffer.ids()[[6, 3]], inside)
    assert inside.wait(60)
    assert waits(buffer.clear) and waits(lambda: buffer.extend(Stalling(np.arange(2))))
    # These push out items 0 to 2, and the fourth would overwrite item 3.
    waited = [waits(lambda: buffer.add(Stalling(9))) for _ in range(4)]
    assert waited == [False, False, False, True], waited
    reader.kill()
    buffer.add(Stalling(10))
    assert buffer.contents().value.tolist() == [4, 5, 6, 7, 9, 9, 9, 10]


def add_in_laps(buffer, depth, ready):
    steps = [numbered(n, depth) for n in range(35)]
    ready.set()
    for turn in range(10**8):
        buffer.add(steps[turn % 35])


def reads_beside_adds(depth):
    depth, context = int(depth), multiprocessing.get_context("fork")
    buffer = rb.ReplayBuffer(
        12, frame_stack=depth, example=numbered(0, depth), sampler=rb.Prioritized(), shared=True
    )
    buffer.add(numbered(34, depth))
    writer = started(context, add_in_laps, buffer, depth, ready := context.Event())
    assert ready.wait(60)
    for _ in range(5000):
        batch = buffer.sample(4, gamma=0.9)
        check_whole(batch)
        assert (batch.weight == 1).all()
    assert writer.is_alive() and buffer.num_added > 100


def maker(folder):
    buffer = rb.ItemBuffer(8, example=0, shared=True, folder=folder or None)
    buffer.add(5)
    print(buffer.name, flush=True)
    sys.stdin.read()


def outlives_its_maker(folder):
    command = [sys.executable, __file__, "maker", folder]
    makers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(2)
    ]
    names = [process.stdout.readline().strip() for process in makers]
    buffer = rb.attach(names[0])
    for process in makers:
        process.kill()
        process.wait()
    buffer.add(6)
    assert rb.attach(names[0]).contents().tolist() == [5, 6]
    try:
        rb.attach(names[1])
    except FileNotFoundError:
        return
    raise AssertionError("A buffer outlived its only user.")


def exits_during_a_save(folder, when):
    import atexit

    buffer = rb.ItemBuffer(2000, example=np.zeros(500))
    buffer.extend(np.ones((2000, 500)))

    def save():
        buffer.save(folder, background=True, progress=lambda *_: time.sleep(0.05))

    atexit.register(save) if when == "atexit" else save()


def forks_during_a_save(folder):
    buffer, go = rb.ItemBuffer(4000, example=np.zeros(1000)), threading.Event()
    buffer.extend(np.ones((4000, 1000)))
    future = buffer.save(folder, background=True, progress=lambda *_: go.wait(60))
    finish(
        started(multiprocessing.get_context("fork"), refill_and_save, buffer, Path(folder) / ".." / "child")
    )
    go.set()
    future.result(60)
    assert (rb.load(folder).contents() == 1).all()


def saves_without_importing(folder, compress):
    importers, frame = set(), np.zeros(2000, np.uint8)
    buffer = rb.ReplayBuffer(20, sampler=rb.Prioritized(), compress=compress == "True")
    for _ in range(30):
        buffer.add(rb.Step(frame, 0, 0.0, frame, False))
    sys.addaudithook(lambda event, _: event == "import" and importers.add(threading.current_thread()))
    for _ in range(2):
        buffer.save(folder, background=True).result(60)
    assert importers == {threading.main_thread()}


def refill_and_save(buffer, folder):
    buffer.update(buffer.ids(), np.zeros((4000, 1000)))
    buffer.save(folder, background=True).result(60)
    assert not rb.load(folder).contents().any()


def loader_workers(method):
    from torch.utils.data import DataLoader

    from replaybank.integrations.torch import ReplayDataset

    buffer = rb.ItemBuffer(100, example=0, shared=True)
    buffer.extend(np.arange(100))
    dataset = ReplayDataset(buffer, 16, num_batches=4)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context=method, persistent_workers=True)
    assert len({str(batch.data.tolist()) for batch in loader}) == 4
    buffer.extend(np.arange(100, 200))
    assert [int(batch.data.min()) >= 100 for batch in loader] == [True] * 4


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
