"""Where a store's large arrays live: in memory, or in memory-mapped files."""

import copy
import errno
import math
import mmap
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.folders import FolderInUse, FolderLock, names_in
from replaybank.core.memory import machine_memory, require_memory

_LOCK = "storage.lock"
_ARRAYS = ("rows", "spill", "cursors")
_FILES = {_LOCK, *(f"storage.{name}" for name in _ARRAYS)}


def writable(state: dict[str, Any]) -> dict[str, Any]:
    """Return an unpickled buffer's attributes, as a copy if an array of theirs or of their parts is read-only.

    Ray and joblib hand large arrays over that way, in memory that other processes share.
    """
    parts = [state, *(vars(part) for part in state.values() if hasattr(part, "__dict__"))]
    shared = any(isinstance(x, np.ndarray) and not x.flags.writeable for part in parts for x in part.values())
    return copy.deepcopy(state) if shared else state


class Memory:
    """Arrays in the process's own memory."""

    on_disk = False

    def zeros(self, name: str, shape: tuple[int, int], dtype: Any = np.uint8) -> np.ndarray:
        require_memory(math.prod(shape) * np.dtype(dtype).itemsize)
        return np.zeros(shape, dtype)

    def grown(self, name: str, array: np.ndarray, length: int) -> np.ndarray:
        """Return `array` with more rows."""
        longer = self.zeros(name, (length, array.shape[1]))
        longer[: len(array)] = array
        return longer


class Folder(Memory):
    """Arrays in the files of a folder, which is this buffer's alone until the object is collected.

    The files are working storage and no checkpoint: they are removed at the end, and those that a killed
    process left are replaced.
    """

    on_disk = True

    def __init__(self, folder: Any) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"folder: expected a path, got {folder!r}.")
        if os.name != "posix":
            raise ValueError("folder: expected a POSIX system, whose memory maps it needs, got another.")
        self.path = Path(folder).absolute()
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"folder: expected a folder, got the file {self.path}.")
        self.path.mkdir(parents=True, exist_ok=True)
        others = [name for name in names_in(self.path) if name not in _FILES]
        if others:
            raise ValueError(
                f"folder: expected an empty or new one, got {self.path}, which holds {others[0]!r}."
            )
        self.release = weakref.finalize(self, _release, self.path, _claim(self.path), os.getpid())

    def zeros(self, name: str, shape: tuple[int, int], dtype: Any = np.uint8) -> np.ndarray:
        # A new file, because arrays of an earlier store may still map the old one.
        (self.path / f"storage.{name}").unlink(missing_ok=True)
        return self._map(name, shape, np.dtype(dtype))

    def grown(self, name: str, array: np.ndarray, length: int) -> np.ndarray:
        return self._map(name, (length, array.shape[1]), array.dtype)

    def _map(self, name: str, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        size = max(1, math.prod(shape) * dtype.itemsize)
        descriptor = os.open(self.path / f"storage.{name}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            self._reserve(descriptor, size)
            memory = mmap.mmap(descriptor, size)
        finally:
            os.close(descriptor)
        if 2 * size > (machine_memory() or size):
            # The file will not stay cached, so reading ahead of each miss would only push out other rows.
            memory.madvise(mmap.MADV_RANDOM)
        return np.ndarray(shape, dtype, memory)

    def _reserve(self, descriptor: int, size: int) -> None:
        """Get the disk space now. Without it, a full disk would kill the process at some later write."""
        held, free = os.fstat(descriptor).st_size, shutil.disk_usage(self.path).free
        try:
            # Asked first, so that a hopeless request never fills the disk for others.
            if size - held > free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if size > held:
                _allocate(descriptor, held, size)
        except OSError as error:
            os.ftruncate(descriptor, held)
            raise NoRoom(
                error.errno,
                f"folder: expected room for {size - held:,} more bytes in {self.path}, got {free:,} free "
                f"({error.strerror}). Lower the capacity, or name a folder on a larger disk.",
            ) from None


class NoRoom(OSError, ValueError):
    """The disk cannot hold a buffer's storage."""


def _allocate(descriptor: int, start: int, stop: int) -> None:
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(descriptor, start, stop - start)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
    zeros = bytes(1 << 20)
    while start < stop:
        start += os.pwrite(descriptor, zeros[: stop - start], start)


def _claim(folder: Path) -> FolderLock:
    try:
        return FolderLock(folder / _LOCK, timeout=0)
    except FolderInUse:
        raise ValueError(
            f"folder: expected one that is free, got {folder}, which another buffer is using. "
            "Delete that buffer first, or name another folder."
        ) from None


def _release(folder: Path, lock: FolderLock, owner: int) -> None:
    if os.getpid() == owner:
        for name in [*(_FILES - {_LOCK}), _LOCK]:
            with suppress(OSError):
                (folder / name).unlink()
    lock.release()


class ForkGuard:
    """Stands in for the lock of a memory-mapped buffer in a forked process.

    The files are shared with the parent and no lock is. So a call is refused if the parent has written
    since the fork, and with that every batch that could be torn.
    """

    def __init__(self, cursors: np.ndarray | None) -> None:
        self._cursors = cursors
        self._at_fork = None if cursors is None else cursors.tobytes()

    def __enter__(self) -> None:
        if self._cursors is None or self._cursors.tobytes() != self._at_fork:
            raise RuntimeError(
                "This memory-mapped buffer belongs to the parent process, which has written to it since the "
                "fork or had not filled it. Sample in that process, or fork after the last write."
            )

    def __exit__(self, *_: object) -> None:
        self.__enter__()
