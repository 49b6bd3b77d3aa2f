"""Counting a dataset's passes alike in the main process and in `DataLoader` workers, which have copies of it.

The loader tells neither side that a pass begins or ends. So each worker starts from where the main process stood
when it launched worker 0, and the two sides leave each other notes in shared memory: the main process a new
position, for persistent workers, and worker 0 the epoch that it has begun.
"""

import os
import threading
from collections import deque
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from replaybank.core.seeds import is_spawning
from replaybank.integrations.worker_copies import CopiedToWorkers

_MOST_WORKERS = 1024
# The rows of the shared notes. Each has a version, which counts the main process's moves, and then a position.
_MOVED, _BEGUN, _ENDED = range(3)


class Position(NamedTuple):
    """`batch` is the number, within the epoch, of the next batch that this process gives."""

    seed: int
    epoch: int
    batch: int = 0

    def next_epoch(self) -> "Position":
        return Position(self.seed, self.epoch + 1)

    def after(self, batches: int) -> "Position":
        return Position(self.seed, self.epoch, self.batch + batches)


def worker_share() -> tuple[int, int]:
    """Return this process's first batch of a pass, and the distance between its batches."""
    worker = get_worker_info()
    return (0, 1) if worker is None else (worker.id, worker.num_workers)


class Passes(CopiedToWorkers):
    """Where the next pass begins, and how far the current one is.

    Attributes:
        current: The position in the pass that this process is in or has left early, if any.
    """

    def __init__(self, start: Position) -> None:
        self.current: Position | None = None
        self._next, self._version, self._process = start, 1, os.getpid()
        self._notes: torch.Tensor | None = None
        self._launches: deque[tuple[int, int, Position]] = deque(maxlen=_MOST_WORKERS)
        super().__init__()

    def upcoming(self) -> Position:
        """Return where the next pass begins. In a worker, that is the first batch of all workers."""
        self._settle()
        if get_worker_info() is None:
            version, begun = self._read(_BEGUN)
            return begun.next_epoch() if version == self._version else self._next
        version, moved = self._read(_MOVED)
        if version > self._version and self.current is not None:  # A persistent worker.
            self._version, self._next = version, moved
        return self._next

    def move(self, position: Position) -> None:
        """Make the next pass begin at `position`."""
        self._settle()
        self._next, self.current = position, None
        if get_worker_info() is None:
            self._version += 1
            self._write(_MOVED, position)

    def begin(self, start: Position) -> None:
        """Begin the pass at `start`. The next pass is the next epoch, whether or not this one is finished."""
        self.move(start.next_epoch())
        self.current = start.after(worker_share()[0])
        if (worker := get_worker_info()) is not None and worker.id == 0:
            self._write(_BEGUN, start)

    def end(self, start: Position) -> None:
        # A worker keeps its position after its last batch, since other workers may still be in this epoch.
        if (worker := get_worker_info()) is None:
            self.current = None
        elif worker.id == 0 and self._read(_BEGUN) == (self._version, start):
            self._write(_ENDED, start)

    def position(self) -> Position:
        """Return the position to save."""
        upcoming = self.upcoming()
        if get_worker_info() is not None:
            return self.current or upcoming.after(worker_share()[0])
        if (begun := self._read(_BEGUN))[0] != self._version:
            return self.current or upcoming
        if begun != self._read(_ENDED):
            raise RuntimeError(
                "state_dict: expected no unfinished pass in DataLoader workers, since only the loader knows which of "
                "their batches have arrived. Use torchdata's StatefulDataLoader and save its state_dict(), or save "
                "after the pass."
            )
        return upcoming

    def before_copy(self) -> None:
        if get_worker_info() is None:
            upcoming = self.upcoming()
            if self._notes is None:
                self._notes = torch.zeros((3, 4), dtype=torch.int64, device="cpu").share_memory_()
            self._launches.append((threading.get_ident(), self._version, upcoming))

    def _settle(self) -> None:
        """On the first use in a new process, take up the position that was left for it."""
        if self._process == os.getpid():
            return
        self._process, worker = os.getpid(), get_worker_info()
        if self._launches:
            # A loader launches its workers in order and from one thread, and the last launch was this process.
            own = [launch for launch in self._launches if launch[0] == self._launches[-1][0]]
            _, self._version, self._next = own[max(0, len(own) - 1 - worker_share()[0])]
            self._launches.clear()
        if worker is None:  # Such as a rank that was started with the dataset. It counts its own passes.
            self._notes = None
        else:
            self.current = None

    def _read(self, row: int) -> tuple[int, Position]:
        version, *position = (0, 0, 0) if self._notes is None else self._notes.numpy()[row].tolist()
        return version, Position(*position)

    def _write(self, row: int, position: Position) -> None:
        if self._notes is not None:
            notes = self._notes.numpy()
            notes[row, 1:] = position
            notes[row, 0] = self._version

    def __getstate__(self) -> dict[str, Any]:
        if is_spawning():
            return super().__getstate__()
        launches: deque[Any] = deque(maxlen=_MOST_WORKERS)
        return {**vars(self), "_next": self.upcoming(), "_notes": None, "_launches": launches}
