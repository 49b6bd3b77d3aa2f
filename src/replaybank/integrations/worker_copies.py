"""The copies that `DataLoader` workers get of a dataset, and telling a worker that its buffer is out of date."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from replaybank.core.errors import NotEnoughData
from replaybank.core.seeds import is_spawning
from replaybank.host.buffer import Buffer, engine_of
from replaybank.host.engine import Engine

_REMEDY = "Make the buffer with shared=True, or give the DataLoader num_workers=0."

_ALL: "weakref.WeakSet[CopiedToWorkers]" = weakref.WeakSet()
# The flag that an engine's next change will set. Several datasets may have the same buffer.
_FLAGS: "weakref.WeakKeyDictionary[Engine, torch.Tensor]" = weakref.WeakKeyDictionary()


class CopiedToWorkers:
    """Has `before_copy` called before it goes to a new process, by a fork or in a pickle."""

    def __init__(self) -> None:
        _ALL.add(self)

    def before_copy(self) -> None:
        """Prepare what the new process is to get."""

    def __getstate__(self) -> dict[str, Any]:
        if is_spawning():
            self.before_copy()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _ALL.add(self)


class WorkerCopies(CopiedToWorkers):
    """Gives a new process a flag in shared memory for each buffer that is not shared.

    The next change of the original sets that flag, and the processes started after it get a new one.
    """

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._buffers = buffers
        self._flags: list[torch.Tensor] = []
        super().__init__()

    def check(self) -> None:
        """In a worker, raise if the parent has changed a buffer since the worker started."""
        if any(self._flags):
            raise RuntimeError(
                "buffer: expected no change while DataLoader workers read it, since each has only a copy from when "
                f"it started. The main process has written to it, or updated its steps or priorities. {_REMEDY}"
            )
        if all(engine_of(buffer).store is None for buffer in self._buffers):
            raise NotEnoughData(
                f"buffer: expected steps when a DataLoader worker copies it, got none, and the copy will get no "
                f"later ones. {_REMEDY}"
            )

    def before_copy(self) -> None:
        engines = [engine_of(buffer) for buffer in self._buffers]
        self._flags = [
            _flag_of(each) for each in engines if each.storage.name is None and each.store is not None
        ]


def _flag_of(engine: Engine) -> torch.Tensor:
    store = engine.opened()
    if store.copies_outdated is None:
        _FLAGS[engine] = torch.zeros(1, dtype=torch.bool).share_memory_()
        store.copies_outdated = _FLAGS[engine].numpy()
    return _FLAGS[engine]


def _before_fork() -> None:
    for copies in list(_ALL):
        copies.before_copy()


def _after_fork() -> None:
    # What a child writes to its own copy must not set its parent's flag.
    for engine in list(_FLAGS):
        engine.opened().copies_outdated = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
