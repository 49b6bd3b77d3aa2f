"""The threads of a background save."""

import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

# A save imports these two when it first needs them. In its own thread, a fork at that moment would leave the child
# with the module's import lock held for good.
import numpy.ma  # noqa: F401
import portalocker  # noqa: F401

from replaybank.checkpoint import files, writing
from replaybank.checkpoint.workers import cores
from replaybank.core.arguments import Progress
from replaybank.core.errors import printable
from replaybank.host import checkpoints
from replaybank.host.engine import Engine
from replaybank.host.saving.guard import SaveGuard
from replaybank.host.saving.snapshot import Snapshot


def save(engine: Engine, path: Any, progress: Progress | None) -> "Future[None]":
    """Wait for an earlier save, take a snapshot, and return while a thread writes it."""
    job = _Save(engine, files.as_folder(path).absolute(), progress)
    if not threading.main_thread().is_alive():  # Python is exiting, and would not wait for a new thread.
        checkpoints.save(engine, path, progress)
        job.future.set_result(None)
        return job.future
    source = None
    try:
        threading.Thread(target=job.run, name="replaybank-save", daemon=False).start()
        job.has_turn.wait()
        source = job.take_snapshot()
    finally:
        job.sources.put(source)
    return job.future


class _Save:
    """Its thread holds the turn to save, since a shared buffer's turn belongs to a thread. The caller has the lock."""

    def __init__(self, engine: Engine, folder: Path, progress: Progress | None) -> None:
        self._engine, self._folder, self._progress = engine, folder, progress
        self.has_turn = threading.Event()
        self.sources: SimpleQueue[checkpoints.EngineToSave | None] = SimpleQueue()
        self.future: Future[None] = Future()
        self.future.set_running_or_notify_cancel()

    def take_snapshot(self) -> checkpoints.EngineToSave:
        engine = self._engine
        with engine.lock:
            if engine.store is None:
                return checkpoints.EngineToSave(engine)
            if engine.store.save_guard is None:
                engine.store.save_guard = SaveGuard(engine.store, engine.save_turn)
            return Snapshot(engine, engine.store.save_guard)

    def run(self) -> None:
        try:
            self._save_in_turn()
        except BaseException as error:
            # Also logged, since a caller that never asks for the result would not learn of it.
            logging.getLogger("replaybank").error(
                printable(f"The background save to {self._folder} failed: {error}")
            )
            self.future.set_exception(error)
        else:
            self.future.set_result(None)

    def _save_in_turn(self) -> None:
        with self._engine.save_turn:
            try:
                # A killed process may have left its guard up. An update that waits for that holds the lock, which the
                # snapshot needs, and cannot take the guard down itself now that the turn is taken.
                self._let_writers_go()
                self.has_turn.set()
                source = self.sources.get()
                if isinstance(source, Snapshot):
                    self._write(source)
                elif source is not None:
                    writing.save(self._folder, source, self._progress)
            finally:
                self._let_writers_go()

    def _let_writers_go(self) -> None:
        if (store := self._engine.store) is not None and store.save_guard is not None:
            store.save_guard.end()

    def _write(self, snapshot: Snapshot) -> None:
        over = threading.Event()
        keeper = threading.Thread(
            target=snapshot.keep_ahead, args=[over], name="replaybank-save", daemon=True
        )
        # Python 3.12 starts no thread once the main one has ended. Writers then wait for the whole save.
        with suppress(RuntimeError):
            keeper.start()
        threads = min(max(cores() - 1, 1), writing.THREADS)  # One core is left to the training loop.
        try:
            writing.save(self._folder, snapshot, self._progress, snapshot.note_written, threads)
        finally:
            over.set()
            if keeper.is_alive():
                keeper.join()
