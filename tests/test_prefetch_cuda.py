"""prefetch with a copy to CUDA: the order of its calls on a stand-in, and their effect on a GPU."""

import contextlib
import ctypes
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import replaybank as rb
from replaybank.integrations.torch import to_torch

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture
def calls(monkeypatch):
    """Replace CUDA by a log. As in CUDA, each thread has a current stream."""
    log, current = [], threading.local()

    class Stream:
        def __init__(self, device=0, priority=0, name="side"):
            self.device, self.name = device, name

        def synchronize(self):
            log.append(f"wait for {self.name}")

    def current_stream(device=None):
        return getattr(current, "stream", Stream(name="default"))

    @contextlib.contextmanager
    def use(stream):
        before, current.stream = current_stream(), stream
        yield
        current.stream = before

    def pinned(tensor):
        def to(device, non_blocking):
            log.append(f"copy on {current_stream().name}")
            return tensor

        log.append("pin")
        return SimpleNamespace(to=to)

    def exchange(mode):
        log.append(f"capture mode {ctypes.cast(mode, ctypes.POINTER(ctypes.c_int))[0]}")
        return 0

    for name, value in {
        "Stream": Stream,
        "stream": use,
        "current_stream": current_stream,
        "init": int,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pinned)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: log.append(f"used on {stream.name}"))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuThreadExchangeStreamCaptureMode=exchange))
    return log


def test_a_copy_ends_on_its_own_stream_and_its_memory_is_kept_for_each_stream_that_uses_it(calls):
    turns = threading.Semaphore(1)

    def sample():
        return {"doubled": 2 * to_torch(np.ones(1), "cuda:0")}

    one_batch = ["pin", "copy on side", "wait for side", "used on default"]
    with rb.prefetch(sample, ready=lambda: turns.acquire(blocking=False)) as batches:
        with torch.cuda.stream(torch.cuda.Stream(name="learner")):
            assert next(batches)["doubled"].tolist() == [2]
        # Mode 2 is "relaxed", in which another thread's capture forbids nothing.
        assert calls == ["capture mode 2", *one_batch, "used on learner"]
        calls.clear()
        turns.release()
        next(batches)
        assert calls == [*one_batch, "used on default"]


def test_outside_prefetch_a_copy_stays_on_the_current_stream(calls):
    to_torch(np.ones(1), "cuda:0")
    assert calls == ["pin", "copy on default"]


def numbered_batches(growth=0):
    numbers = iter(range(10**6))
    return rb.prefetch(lambda: to_torch(np.full(2**18 + growth * (n := next(numbers)), n), "cuda"))


@NEEDS_CUDA
def test_batches_arrive_while_the_learners_stream_is_busy_and_stay_whole_until_it_reads_them():
    with numbered_batches() as batches:
        totals = [next(batches).max()]
        torch.cuda._sleep(10**10)  # Some seconds
        busy = torch.cuda.current_stream().record_event()
        for _ in range(10):
            totals.append(next(batches).max())
        assert not busy.query()
    assert torch.stack(totals).tolist() == list(range(11))


@NEEDS_CUDA
def test_a_graph_can_be_captured_while_the_thread_allocates_and_copies():
    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with numbered_batches(growth=2**18) as batches:
        with torch.cuda.graph(graph):
            total += 1
            taken = []
            taker = threading.Thread(target=lambda: taken.extend(next(batches) for _ in range(8)))
            taker.start()
            taker.join()
        graph.replay()
    assert (total.item(), [batch[-1].item() for batch in taken]) == (1, list(range(8)))
