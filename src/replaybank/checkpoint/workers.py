"""Working on several files at once, and reporting progress."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from replaybank.core.arguments import Progress, check_progress

Job = TypeVar("Job")


class ProgressMeter:
    """Adds up the work that threads report."""

    def __init__(self, progress: Progress | None, total: int) -> None:
        check_progress(progress)
        self._progress, self._done, self._total = progress, 0, total
        self._lock = threading.Lock()

    def add(self, amount: int) -> None:
        if self._progress is not None:
            with self._lock:
                self._done += amount
                self._progress(self._done, self._total)


def cores() -> int:
    """Count the cores that this process may use."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def run_all(work: Callable[[Job], object], jobs: Iterable[Job], threads: int) -> None:
    """Do the jobs on up to `threads` threads, this one included. Stop at the first error, and raise it.

    `concurrent.futures` would refuse a save made from `atexit`.
    """
    waiting = deque(jobs)
    errors: list[BaseException] = []

    def serve() -> None:
        try:
            while not errors:
                try:
                    job = waiting.popleft()
                except IndexError:
                    return
                work(job)
        except BaseException as error:
            errors.append(error)

    helpers = []
    try:
        for _ in range(min(threads, len(waiting)) - 1):
            helper = threading.Thread(target=serve, name="replaybank-checkpoint")
            with suppress(RuntimeError):  # The interpreter is shutting down.
                helper.start()
                helpers.append(helper)
        serve()
    finally:
        waiting.clear()
        # No helper may outlive the locks that the caller holds, even after Ctrl-C.
        while helpers:
            try:
                helpers[-1].join()
                helpers.pop()
            except KeyboardInterrupt as interrupt:
                errors.append(interrupt)
    if errors:
        raise errors[0]
