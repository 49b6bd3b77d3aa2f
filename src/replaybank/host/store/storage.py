"""Where a store's large arrays live. `folder.Folder` is the same in files, and `sharing.memory` for processes."""

from typing import Any

import numpy as np

from replaybank.core.caching import cached_property
from replaybank.core.memory import Growth, require_memory


class Sparse:
    """Zeroed bytes of which only a part may ever be used. Call `reserve` for a range before writing to it."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes

    @cached_property
    def array(self) -> np.ndarray:
        return np.zeros(self._nbytes, np.uint8)

    def reserve(self, start: int, stop: int) -> None:
        pass

    def discard(self) -> None:
        """Give the memory back. The bytes may then hold anything."""
        vars(self).pop("array", None)


class Memory:
    """Arrays in the process's own memory. The system gives a page of them only when it is first written.

    Attributes:
        name: What other processes find the arrays by, or None if they are not shared.
        is_new: False if another process has made the arrays, and filled them.
        lazy: Where the frames are that stay in a dataset's files: a `lazy.frames.LazyFrames`, or None.
    """

    on_disk = False
    name: str | None = None
    is_new = True
    lazy: Any = None

    @cached_property
    def growth(self) -> Growth:
        """The memory that the store takes as its steps come."""
        return Growth()

    def allocate(self, name: str, nbytes: int) -> np.ndarray:
        """Return zeroed bytes. They replace those that had this name."""
        require_memory(nbytes)
        return np.zeros(nbytes, np.uint8)

    def add_segment(self, name: str, nbytes: int) -> np.ndarray:
        """Return more zeroed bytes under a name, and leave the earlier ones where they are."""
        return self.allocate(name, nbytes)

    def bookkeeping(self, nbytes: int) -> np.ndarray:
        """Return zeroed bytes for counts, cursors and priorities. Only a shared buffer keeps those in its file."""
        return np.zeros(nbytes, np.uint8)

    def sparse(self, nbytes: int) -> Sparse:
        return Sparse(nbytes)

    def release(self) -> None:
        """Give up what the storage holds besides its arrays."""
