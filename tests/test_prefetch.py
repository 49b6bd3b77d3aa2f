"""prefetch: order, bounds, errors and stopping."""

import gc
import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest
from support import assert_same

import replaybank as rb

PATIENCE = 60


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "replaybank-prefetch"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not workers()


def test_batches_are_those_that_the_buffer_would_have_given():
    buffer, twin = (rb.ItemBuffer(100, seed=0) for _ in range(2))
    for each in buffer, twin:
        each.extend(np.arange(100))
    with rb.prefetch(lambda: buffer.sample(8)) as batches:
        for batch in itertools.islice(batches, 20):
            assert_same(batch, twin.sample(8))
    assert list(batches) == []
    batches.close()


def test_it_draws_ahead_unasked_but_no_further_than_depth():
    drawn, counter = threading.Semaphore(0), itertools.count()

    def sample():
        drawn.release()
        return next(counter)

    with rb.prefetch(sample, depth=3) as batches:
        assert all(drawn.acquire(timeout=PATIENCE) for _ in range(3))
        assert not drawn.acquire(timeout=0.05)
        assert next(batches) == 0
        assert drawn.acquire(timeout=PATIENCE)
    assert next(counter) == 4


def test_error_comes_after_the_earlier_batches_and_ends_the_iteration():
    numbers = iter([1, 2, 0, 4])
    with rb.prefetch(lambda: 4 // next(numbers), depth=8) as batches:
        assert [next(batches), next(batches)] == [4, 2]
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert list(batches) == []


def test_empty_buffer_is_an_error_unless_ready_says_to_wait():
    buffer = rb.ItemBuffer(4, min_size=2, seed=0)
    with rb.prefetch(lambda: buffer.sample(64)) as batches, pytest.raises(rb.NotEnoughData):
        next(batches)
    buffer.add(1)
    with rb.prefetch(lambda: buffer.sample(64), ready=buffer.can_sample) as batches:
        threading.Timer(0.05, buffer.add, [2]).start()
        assert set(next(batches).data) == {1, 2}


def test_close_from_another_thread_frees_a_waiting_learner():
    with rb.prefetch(lambda: 1, ready=lambda: False) as batches:
        threading.Timer(0.05, batches.close).start()
        assert list(batches) == []


def test_dropping_the_iterator_stops_the_thread():
    batches = rb.prefetch(lambda: 1)
    (thread,) = workers()
    del batches
    gc.collect(0)
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_program_that_never_closes_it_exits_after_the_call_in_progress():
    script = """
import threading, time, replaybank as rb
began = threading.Event()
batches = rb.prefetch(lambda: (began.set(), time.sleep(0.2), print("finished")))
began.wait()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr) == (0, "")
    assert "finished" in result.stdout


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match=r"sample: expected a function.*ItemBuffer"):
        rb.prefetch(rb.ItemBuffer(4))
    with pytest.raises(TypeError, match="ready: expected a function"):
        rb.prefetch(int, ready=False)
    with pytest.raises(ValueError, match="depth"):
        rb.prefetch(int, depth=0)


@pytest.mark.parametrize(("started", "device", "selected"), [(True, 3, [3]), (True, 0, []), (False, 0, [])])
def test_the_thread_has_the_callers_cuda_device_and_touches_no_other(monkeypatch, started, device, selected):
    import torch

    current, calls = threading.local(), []

    def current_device():
        assert started, "asking for the device would start CUDA"
        return getattr(current, "device", 0)

    def set_device(index):
        calls.append(index)
        current.device = index

    current.device = device
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: started)
    monkeypatch.setattr(torch.cuda, "current_device", current_device)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    with rb.prefetch(lambda: getattr(current, "device", 0)) as batches:
        assert next(batches) == device
    assert calls == selected


ON_THE_LAST_GPU = """
import numpy as np, torch, replaybank as rb
from replaybank.integrations.torch import to_torch

last = torch.cuda.device_count() - 1
torch.cuda.set_device(last)
with rb.prefetch(lambda: to_torch(np.ones(4), "cuda")) as batches:
    assert next(batches).device == torch.device("cuda", last)
assert [torch._C._cuda_hasPrimaryContext(i) for i in range(last + 1)] == [False] * last + [True]
"""


def test_batches_land_on_the_callers_gpu_and_no_other_gets_a_context():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs CUDA, and proves most with two GPUs")
    subprocess.run([sys.executable, "-c", ON_THE_LAST_GPU], check=True, timeout=300)


def test_a_forked_child_is_refused_and_does_not_wait_for_ever():
    program = """
import os, signal, replaybank as rb
batches = rb.prefetch(int, ready=lambda: False)
if os.fork() == 0:
    signal.alarm(30)
    try:
        next(batches)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert (
        "after the fork"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    )
