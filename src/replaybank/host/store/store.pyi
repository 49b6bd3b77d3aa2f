from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from replaybank.core.config import Config
from replaybank.host.store.checker import Checker, Write
from replaybank.host.store.compression.frame_log import FrameLog
from replaybank.host.store.frames import Frames
from replaybank.host.store.row_format import RowFormat
from replaybank.host.store.storage import Memory

CURSOR: np.dtype

def memory_fence() -> None: ...

class Store:
    config: Config
    layout: Any  # A `Layout`, and for a `ReplayBuffer` a `StepLayout`.
    row_format: RowFormat
    storage: Memory
    checker: Checker
    frames: Frames
    logs: dict[int, FrameLog]
    rows: np.ndarray
    cursors: np.ndarray
    changes: np.ndarray
    own_changes: int
    size: int
    num_added: int
    noticed_cuts: int
    nbytes: int
    read_only: str | None
    copies_outdated: np.ndarray | None
    saving: np.ndarray
    save_limits: np.ndarray
    save_guard: Any  # A `saving.guard.SaveGuard`, or None.
    def __init__(self, config: Config, row_format: RowFormat, storage: Memory) -> None: ...
    def first_foreign(self, ids: np.ndarray) -> int: ...
    def checker_for(self, env_axis: tuple[int, ...]) -> Checker: ...
    def begin_change(self) -> int: ...
    def outdate_copies(self) -> int: ...
    def append(self, write: Write, first_env: int = 0) -> int: ...
    def extend(self, piece_at: Callable[[Any], Write], places: Iterable[Any], first_env: int = 0) -> int: ...
    def pause(self) -> None: ...
    def cut(self, mask: np.ndarray, first_env: int = 0) -> None: ...
