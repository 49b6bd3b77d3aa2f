"""Calls that do part of their work outside a buffer's lock, from many threads at once.

They bite hardest without the GIL: `make test-free-threaded`.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaybank as rb

THREADS = 4


def together(*functions):
    barrier, interval = threading.Barrier(len(functions)), sys.getswitchinterval()

    def run(function):
        barrier.wait()
        return function()

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(functions)) as pool:
            return list(pool.map(run, functions))
    finally:
        sys.setswitchinterval(interval)


def test_first_writes_that_race_make_one_store_and_lose_no_item():
    for _ in range(50):
        buffer = rb.ItemBuffer(100, sampler=rb.Prioritized())

        def write(first, buffer=buffer):
            for n in range(first, 5 * THREADS, THREADS):
                buffer.add({"n": n})
                buffer.sample(2)

        together(*(lambda first=first, write=write: write(first) for first in range(THREADS)))
        assert sorted(buffer.contents()["n"]) == list(range(5 * THREADS))


@pytest.mark.filterwarnings("ignore:.*obs was not the next_obs")
def test_threads_that_share_their_arguments_and_a_reader_get_whole_rows():
    def step(n):
        stack = np.full((8, 4), n, np.uint8)
        return rb.Step(stack, n, float(n), stack + 1, False, False, {"n": [n]})

    steps, buffer = list(map(step, range(100))), rb.ReplayBuffer(50, frame_stack=4, stack_axis=-1)
    buffer.add(steps[0])

    def work():
        for each in steps * 5:
            buffer.add(each)
            batch = buffer.sample(8, gamma=0.5)
            for values in batch.obs.T, batch.next_obs.T - 1, batch.reward, batch.extras["n"].T:
                assert (values == batch.action).all()

    together(*[work] * THREADS)
    assert buffer.num_added == 1 + THREADS * 500


def test_containers_that_another_thread_changes_during_an_add_are_stored_whole_or_refused():
    tree, done = {"list": [np.ones(300), np.ones(300)], "array": np.ones(300)}, threading.Event()
    buffer = rb.ItemBuffer(4000, example=tree)

    def change():
        while not done.is_set():
            tree["list"].pop()
            tree["list"].append(np.ones(300))
            del tree["array"]
            tree["array"] = np.ones(300)

    def add():
        stored = 0
        try:
            for _ in range(2000):
                try:
                    buffer.add(tree)
                    stored += 1
                except (KeyError, IndexError, RuntimeError, TypeError, ValueError):
                    pass
        finally:
            done.set()
        return stored

    assert together(add, change)[0] == len(buffer)
    contents = buffer.contents()
    assert (np.array([*contents["list"], contents["array"]]) == 1).all()
