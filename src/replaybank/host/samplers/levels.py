"""The memory of a sum tree. sum_tree.pxd has what is done with it."""

from collections.abc import Callable

import numpy as np

from replaybank.core.memory import require_memory

FAN = 8  # As in sum_tree.pxd.


def new_levels(
    leaves: int, more_bytes: int, zeroed_bytes: Callable[[int], np.ndarray]
) -> tuple[list[np.ndarray], list[int]]:
    """Return zeroed levels, leaves first, and their lengths without padding. The caller needs `more_bytes` too."""
    lengths = [leaves]
    while len(lengths) == 1 or lengths[-1] > 1:
        lengths.append((lengths[-1] + FAN - 1) // FAN)
    ends = np.cumsum([FAN * parents for parents in lengths[1:]])
    require_memory(8 * int(ends[-1]) + more_bytes)
    memory = zeroed_bytes(8 * int(ends[-1] + FAN)).view(np.float64)
    start = -memory.ctypes.data % 64 // 8  # A node's children then share a cache line.
    return np.split(memory[start : start + ends[-1] + 1], ends), lengths
