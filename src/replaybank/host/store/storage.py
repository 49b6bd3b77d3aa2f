"""Where a store's large arrays live. `folder.Folder` is the same in memory-mapped files."""

import numpy as np

from replaybank.core.memory import require_memory


class Memory:
    """Arrays in the process's own memory. The system gives a page of them only when it is first written."""

    on_disk = False

    def allocate(self, name: str, nbytes: int) -> np.ndarray:
        """Return zeroed bytes. They replace those that had this name."""
        require_memory(nbytes)
        return np.zeros(nbytes, np.uint8)

    def add_segment(self, name: str, nbytes: int) -> np.ndarray:
        """Return more zeroed bytes under a name, and leave the earlier ones where they are."""
        return self.allocate(name, nbytes)

    def release(self) -> None:
        """Give up what the storage holds besides its arrays."""
