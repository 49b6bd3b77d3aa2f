"""The threads of a background save."""

import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from replaybank.checkpoint import files, writing
from replaybank.checkpoint.workers import cores
from replaybank.core.arguments import Progress
from replaybank.core.errors import printable
from replaybank.core.folders import lock_library
from replaybank.host import checkpoints
from replaybank.host.engine import Engine
from replaybank.host.saving.snapshot import Snapshot


def save(engine: Engine, path: Any, progress: Progress | None) -> "Future[None]":
    """Wait for an earlier save, take a snapshot, and return while a thread writes it."""
    folder, has_turn = files.as_folder(path).absolute(), threading.Event()
    sources: SimpleQueue[checkpoints.EngineToSave | None] = SimpleQueue()
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def save_in_turn() -> None:
        """A shared buffer's turn belongs to a thread. So this thread takes it, and then the caller takes the lock."""
        with engine.save_turn:
            try:
                # A killed process may have left its guard up. An update that waits for that holds the lock, which the
                # snapshot needs, and cannot take the guard down itself now that the turn is taken.
                _let_writers_go(engine)
                has_turn.set()
                if isinstance(source := sources.get(), Snapshot):
                    _write(folder, source, progress)
                elif source is not None:
                    writing.save(folder, source, progress)
            finally:
                _let_writers_go(engine)

    def run() -> None:
        try:
            save_in_turn()
        except BaseException as error:
            # Also logged, since a caller that never asks for the result would not learn of it.
            logging.getLogger("replaybank").error(
                printable(f"The background save to {folder} failed: {error}")
            )
            future.set_exception(error)
        else:
            future.set_result(None)

    if not threading.main_thread().is_alive():  # Python is exiting, and would not wait for a new thread.
        checkpoints.save(engine, path, progress)
        future.set_result(None)
        return future
    lock_library()  # Not in the new thread, where a fork or Python's exit could come in the middle of the import.
    source = None
    try:
        threading.Thread(target=run, name="replaybank-save", daemon=False).start()
        has_turn.wait()
        with engine.lock:
            source = checkpoints.EngineToSave(engine) if engine.store is None else Snapshot(engine)
    finally:
        sources.put(source)
    return future


def _let_writers_go(engine: Engine) -> None:
    if engine.store is not None and engine.store.save_guard is not None:
        engine.store.save_guard.end()


def _write(folder: Path, snapshot: Snapshot, progress: Progress | None) -> None:
    over = threading.Event()
    keeper = threading.Thread(target=snapshot.keep_ahead, args=[over], name="replaybank-save", daemon=True)
    # Python 3.12 starts no thread once the main one has ended. Writers then wait for the whole save.
    with suppress(RuntimeError):
        keeper.start()
    threads = min(max(cores() - 1, 1), writing.THREADS)  # One core is left to the training loop.
    try:
        writing.save(folder, snapshot, progress, snapshot.note_written, threads)
    finally:
        over.set()
        if keeper.is_alive():
            keeper.join()
