"""Sampling in a background thread."""

import atexit
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from replaybank.core.arguments import whole_number

T = TypeVar("T")

_POLL_SECONDS = 0.005
_EXIT_SECONDS = 5.0


def _current_devices() -> list[tuple[Any, int]]:
    """Return this thread's PyTorch devices other than 0, each with its module, such as `torch.cuda`.

    The current device belongs to a thread, and a new thread's is 0. Asking an unused backend for its device
    would start it, and selecting device 0 would take memory on a GPU that the program may never use.
    """
    backends = (getattr(sys.modules.get("torch"), name, None) for name in ("cuda", "xpu"))
    started = [backend for backend in backends if backend is not None and backend.is_initialized()]
    return [(backend, device) for backend in started if (device := backend.current_device())]


class PrefetchThread(threading.Thread, Generic[T]):
    """Fills `batches`. It has no reference to its `Prefetcher`, so dropping that can stop it.

    Attributes:
        on_delivery: Functions for the batch that is being made. The thread that takes that batch calls them first.
    """

    def __init__(self, sample: Callable[[], T], depth: int, ready: Callable[[], object] | None) -> None:
        super().__init__(name="replaybank-prefetch", daemon=True)
        self.sample, self.depth, self.ready = sample, depth, ready
        self.devices = _current_devices()
        self.changed = threading.Condition()
        self.batches: deque[tuple[T, list[Callable[[], None]]]] = deque()
        self.on_delivery: list[Callable[[], None]] = []
        self.error: BaseException | None = None
        self.stopped = False

    def run(self) -> None:
        # A thread that the interpreter's exit finds inside PyTorch or XLA aborts the process.
        atexit.register(self._finish)
        try:
            for backend, device in self.devices:
                backend.set_device(device)
            while self._wait_for_turn():
                batch = self.sample()
                with self.changed:
                    if not self.stopped:
                        self.batches.append((batch, self.on_delivery))
                    self.on_delivery = []
                    self.changed.notify_all()
        except BaseException as error:
            with self.changed:
                self.error = None if self.stopped else error
                self.stopped = True
                self.changed.notify_all()
        finally:
            atexit.unregister(self._finish)

    def _wait_for_turn(self) -> bool:
        """Wait for room and for data. Return False once stopped."""
        with self.changed:
            self.changed.wait_for(lambda: self.stopped or len(self.batches) < self.depth)
        while not (self.stopped or self.ready is None or self.ready()):
            with self.changed:
                self.changed.wait_for(lambda: self.stopped, _POLL_SECONDS)
        return not self.stopped

    def stop(self) -> None:
        with self.changed:
            self.stopped, self.error = True, None
            self.batches.clear()
            self.changed.notify_all()

    def _finish(self) -> None:
        self.stop()
        self.join(_EXIT_SECONDS)


class Prefetcher(Generic[T]):
    """What `prefetch` returns: an iterator over batches, and a context manager that closes it."""

    def __init__(self, worker: PrefetchThread[T]) -> None:
        self._worker, self._process = worker, os.getpid()
        weakref.finalize(self, worker.stop)
        worker.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if os.getpid() != self._process:
            raise RuntimeError(
                "prefetch: its thread stayed in the parent process. Call prefetch after the fork."
            )
        worker = self._worker
        with worker.changed:
            worker.changed.wait_for(lambda: worker.batches or worker.stopped)
            if worker.batches:
                worker.changed.notify_all()
                batch, on_delivery = worker.batches.popleft()
                for call in on_delivery:
                    call()
                return batch
            error, worker.error = worker.error, None
        raise StopIteration if error is None else error

    def close(self) -> None:
        """Drop the waiting batches, end the iteration, and wait for the thread to finish its last call."""
        self._worker.stop()
        if threading.current_thread() is not self._worker:
            self._worker.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def prefetch(
    sample: Callable[[], T], depth: int = 2, *, ready: Callable[[], object] | None = None
) -> Prefetcher[T]:
    """Call `sample` again and again in a background thread, and iterate over its results.

    An exception in the thread is raised by the iterator, after the batches drawn before it, and ends the
    iteration. The thread stops at `close()`, at the end of a `with` block, or when the iterator is dropped.
    It has the caller's current CUDA device, so `"cuda"` means the same GPU in both.

    Args:
        sample: Makes one batch, as `lambda: buffer.sample(256)` does. Move it to the device here too.
        depth: The most batches drawn ahead. They do not see later writes or priorities.
        ready: If given, each draw waits until this is true. Usually `buffer.can_sample`.
    """
    if not callable(sample):
        raise TypeError(
            f"sample: expected a function such as lambda: buffer.sample(256), got a {type(sample).__name__}."
        )
    if ready is not None and not callable(ready):
        raise TypeError(f"ready: expected a function such as buffer.can_sample, not called, got {ready!r}.")
    return Prefetcher(PrefetchThread(sample, whole_number("depth", depth), ready))
