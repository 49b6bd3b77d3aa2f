"""Refusing storage that cannot fit, before the system kills the process for it."""

import functools
import os
from contextlib import suppress

_ROOT = ""  # Put before the paths of /proc and /sys. They are strings, as pathlib would slow every start.

_LIMIT_FILES = {"cgroup2": "memory.max", "cgroup": "memory.limit_in_bytes"}
"""The file that holds a control group's memory limit, by the type of its file system: version 2 or 1."""

WORTH_A_LOOK = 1 << 22
"""Below this many bytes, an allocation is not worth the cost of calling `spare_memory`."""

_LEAST_FREE, _MOST_FREE = 1 << 24, 1 << 28


class TooLarge(ValueError):
    """A buffer's storage of `nbytes` is more than the `available` memory."""

    def __init__(self, message: str, nbytes: int = 0, available: int = 0) -> None:
        super().__init__(message)
        self.nbytes, self.available = nbytes, available


@functools.cache
def machine_memory() -> int | None:
    """Return the bytes of memory of the machine, container or job, or None where that is not known."""
    limits = list(_cgroup_limits().values())
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits, default=None)


def spare_memory() -> int | None:
    """Return the most bytes that could be taken now without a kill, or None. Caches and free swap count as spare."""
    machine = _counts(f"{_ROOT}/proc/meminfo")  # In KiB.
    swap, spare = 1024 * machine.get("SwapFree", 0), []
    if "MemTotal" in machine:
        held = sum(machine.get(name, 0) for name in ("AnonPages", "Shmem", "PageTables", "SUnreclaim"))
        spare.append(1024 * (machine["MemTotal"] - held) + swap)
    for folder, limit in _cgroup_limits().items():
        used = _counts(f"{folder}/memory.stat")
        if "anon" in used:
            names: tuple[str, ...] = ("anon", "shmem", "pagetables", "slab_unreclaimable")
            own_swap = _number(f"{folder}/memory.swap.max", swap) - _number(f"{folder}/memory.swap.current")
        else:
            names = ("total_rss", "total_shmem")
            both = _number(f"{folder}/memory.memsw.limit_in_bytes", limit + swap)
            own_swap = both - limit - used.get("total_swap", 0)
        spare.append(limit - sum(used.get(name, 0) for name in names) + max(0, min(swap, own_swap)))
    return min(spare, default=None)


class Growth:
    """Counts the memory that a buffer takes bit by bit, and refuses the bit that would get the process killed.

    Learning what is spare takes several files. So this looks again only when the buffer has grown by a small part of
    what was spare at the last look, and never once it has stopped growing.
    """

    def __init__(self) -> None:
        self.taken, self._next_look = 0, WORTH_A_LOOK
        self._spare: int | None = None
        self._taken_then = 0

    def take(self, nbytes: int) -> None:
        """Call this before writing to that many new bytes. Whoever frees them lowers `taken`."""
        if self.taken + nbytes > self._next_look:
            self._look(self.taken + nbytes)
        self.taken += nbytes

    def _look(self, wanted: int) -> None:
        most, spare = machine_memory() or 1 << 62, spare_memory()
        # The system's counts lag. If they have not moved, they lack what was taken since the last look.
        if spare != self._spare:
            self._spare, self._taken_then = spare, self.taken
        if spare is not None:
            # The rest of the program needs some memory too, if only to handle the error and save the buffer.
            kept_free = min(_LEAST_FREE + most // 64, _MOST_FREE)
            most = max(1, min(most, self._taken_then + spare - kept_free))
        require_memory(wanted, most)
        self._next_look = wanted + (most - wanted) // 16


def _number(path: str, default: int = 0) -> int:
    words = _lines(path)
    return int(words[0]) if words and words[0].isdecimal() else default


def _counts(path: str) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in _lines(path))
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _cgroup_limits() -> dict[str, int]:
    """Return the memory limits of this process's control group and its ancestors, by folder.

    Slurm and systemd put a job in a nested group, and often set the limit on a group above the process's own.
    """
    groups = dict.fromkeys(_LIMIT_FILES, "/")
    for line in _lines(f"{_ROOT}/proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = group

    # Each mount is its type, its place, and the group at its top. A container's top is its own group.
    mounts = {("cgroup2", "/sys/fs/cgroup"): "/", ("cgroup", "/sys/fs/cgroup/memory"): "/"}
    for line in _lines(f"{_ROOT}/proc/self/mountinfo"):
        mount, _, file_system = (part.split(" ") for part in line.partition(" - "))
        if file_system[0] in _LIMIT_FILES:
            mounts[file_system[0], mount[4]] = mount[3]

    limits = {}
    for (kind, place), top in mounts.items():
        group, top = (f"{path.rstrip('/')}/" for path in (groups[kind], top))
        names = group.removeprefix(top).split("/")[:-1] if group.startswith(top) else []
        for depth in range(len(names) + 1):
            folder = "/".join([_ROOT + place, *names[:depth]])
            # A group without a limit has no such file, or "max" in it.
            if (limit := _number(f"{folder}/{_LIMIT_FILES[kind]}", -1)) >= 0:
                limits[folder] = limit
    return limits


def _lines(path: str) -> list[str]:
    try:
        with open(path, errors="surrogateescape") as stream:
            return [line for line in stream.read().split("\n") if line]
    except OSError:
        return []


def require_memory(nbytes: int, available: int | None = None, what: str | None = None) -> None:
    """Refuse `nbytes` if that is more than `available`, which by default is `machine_memory()`.

    The bytes are a buffer's storage, or, if `what` is given, the result of the read that it names.
    """
    available = available or machine_memory()
    if available is None or nbytes <= available:
        return
    sizes = f"that fits in {available:,} bytes of memory, got {nbytes:,} bytes."
    if what is not None:
        raise ValueError(
            f"{what}: expected data {sizes} Read it in parts with ids() and get(), or use save()."
        )
    raise TooLarge(
        f"capacity: expected storage {sizes} Lower the capacity, store images as uint8, give frame_stack= for "
        "stacked observations, or keep a host buffer in memory-mapped files with folder=.",
        nbytes,
        available,
    )
