"""A store's large arrays in the memory-mapped files of a folder."""

import errno
import mmap
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.errors import Escaped, printable
from replaybank.core.folders import FolderInUse, FolderLock, names_in
from replaybank.core.memory import machine_memory
from replaybank.host.store.mapping import Mapping
from replaybank.host.store.storage import Memory

_LOCK = "storage.lock"
# Only a killed process of release 0.1.0 leaves "cursors".
_ARRAYS = ("rows", "spill", "compressed", "changes", "cursors")
_FILES = {_LOCK, *(f"storage.{name}" for name in _ARRAYS)}


class Folder(Memory):
    """Arrays in the files of a folder, which is this buffer's alone until the object is collected.

    The files are working storage and no checkpoint: they are removed at the end, and those that a killed
    process left are replaced.
    """

    on_disk = True

    def __init__(self, folder: Any) -> None:
        self.path = made_folder(folder)
        others = [name for name in names_in(self.path) if name not in _FILES]
        if others:
            raise ValueError(
                f"folder: expected an empty or new one, got {printable(self.path)}, which holds {others[0]!r}."
            )
        self._release = weakref.finalize(self, _release, self.path, _claim(self.path), os.getpid())
        with suppress(OSError):  # Some file systems have no modes.
            (self.path / _LOCK).chmod(0o600)

    def allocate(self, name: str, nbytes: int) -> np.ndarray:
        # "rows" begins a new store. The store of a refused first write may still map the old files, so replace all.
        for each in _ARRAYS if name == "rows" else [name]:
            (self.path / f"storage.{each}").unlink(missing_ok=True)
        return self.add_segment(name, nbytes)

    def add_segment(self, name: str, nbytes: int) -> np.ndarray:
        descriptor = os.open(self.path / f"storage.{name}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            start, size = os.fstat(descriptor).st_size, max(1, nbytes)
            start += -start % mmap.ALLOCATIONGRANULARITY
            self._reserve(descriptor, start + size)
            memory = Mapping(descriptor, start, size)
        finally:
            os.close(descriptor)
        if 2 * (start + size) > (machine_memory() or size):
            # The file will not stay cached, so reading ahead of each miss would only push out other rows.
            memory.advise(mmap.MADV_RANDOM)
        return np.asarray(memory)[:nbytes]

    def release(self) -> None:
        self._release()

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


class NoRoom(Escaped, OSError, ValueError):
    """The disk, or shared memory, cannot hold a buffer's storage."""


def made_folder(folder: Any) -> Path:
    """Check a `folder=`, and make it if it is new."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder: expected a path, got {folder!r}.")
    if os.name != "posix":
        raise ValueError("folder: expected a POSIX system, whose memory maps it needs, got another.")
    path = Path(folder).absolute()
    if path.exists() and not path.is_dir():
        raise ValueError(f"folder: expected a folder, got the file {printable(path)}.")
    path.mkdir(parents=True, exist_ok=True)
    return path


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
            f"folder: expected one that is free, got {printable(folder)}, which another buffer is using. "
            "Delete that buffer first, or name another folder."
        ) from None


def _release(folder: Path, lock: FolderLock, owner: int) -> None:
    if os.getpid() == owner:
        for name in [*(_FILES - {_LOCK}), _LOCK]:
            with suppress(OSError):
                (folder / name).unlink()
    lock.release()
