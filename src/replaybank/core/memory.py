"""Refusing storage that cannot fit, before the system kills the process for it."""

import functools
import os
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def machine_memory() -> int | None:
    """Return the bytes of memory of the machine or container, or None where that is not known."""
    limits = []
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)


def require_memory(nbytes: int, available: int | None = None, what: str | None = None) -> None:
    """Refuse `nbytes` of storage, or for `what`, if that exceeds `available`: by default the machine's memory."""
    available = available or machine_memory()
    if available is None or nbytes <= available:
        return
    sizes = f"that fits in {available:,} bytes of memory, got {nbytes:,} bytes."
    if what is not None:
        raise ValueError(
            f"{what}: expected data {sizes} Read it in parts with ids() and get(), or use save()."
        )
    raise ValueError(
        f"capacity: expected storage {sizes} Lower the capacity, store images as uint8, give frame_stack= for "
        "stacked observations, or keep a host buffer in memory-mapped files with folder=."
    )
