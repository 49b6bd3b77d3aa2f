"""Folders that the library keeps files in: locking one, keeping its files private, and telling them from clutter."""

import errno
import functools
import math
import operator
import os
import re
import stat
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from replaybank.core.errors import Escaped, warn

_CLUTTER = re.compile(
    r"""
      lost\+found | \.Trash-\d+ | \.directory                      # Linux
    | \.nfs.* | \.fuse_hidden.* | \.smb.* | \.__afs.* | \.panfs.*  # Deleted while open, on a mounted file system
    | \.snapshots? | \.zfs | \.lustre                              # Kept by a file server
    | \.DS_Store | \._.* | \.localized | \.Trashes | \.TemporaryItems | \.Spotlight-V100 | \.fseventsd  # macOS
    | [Tt]humbs\.db | [Dd]esktop\.ini | \$RECYCLE\.BIN | System\ Volume\ Information  # Windows
    """,
    re.VERBOSE,
)
# 524 is Linux's internal ENOTSUPP, which some cluster file systems let through.
_NO_LOCKS = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOLCK, errno.EINVAL, 524)
_RETRY_SECONDS = 0.05


def names_in(folder: Path) -> list[str]:
    """List a folder in order, without what operating systems and file servers put there unasked."""
    return sorted(name for name in os.listdir(folder) if not _CLUTTER.fullmatch(name))


def copy_access(path: Path, *models: Path) -> None:
    """Give a new file or folder the group of the first of `models` that exists, and only the rights that all have."""
    found = [model.stat() for model in models if model.exists()]
    if not found:
        return
    mode = functools.reduce(operator.and_, (stat.S_IMODE(status.st_mode) for status in found))
    if path.stat().st_gid != found[0].st_gid:
        try:
            os.chown(path, -1, found[0].st_gid)
        except OSError:  # This user is not in that group, whose rights must not go to another.
            mode &= ~stat.S_IRWXG | mode << 3
    with suppress(OSError):  # FAT and some network file systems have no modes.
        path.chmod(mode)


def create_like(path: Path, model: Path) -> BinaryIO:
    """Open a new file to write, with the access of `model` if that exists. It is private until then."""
    path.touch(0o600 if model.exists() else 0o666, exist_ok=False)
    stream = open(path, "wb")  # noqa: SIM115
    copy_access(path, model)  # Only now, as the model may be read-only.
    return stream


class FolderInUse(Exception):
    """Another holder kept a folder's lock for longer than the caller would wait."""


def lock_library() -> Any:
    """Import portalocker, which is too slow to import at every start.

    It is the one library that has shared locks of the system's kind: filelock's need a writable folder.
    """
    if not threading.main_thread().is_alive():
        # portalocker imports redis if that is installed, and redis cannot be imported while Python exits.
        sys.modules.setdefault("portalocker.redis", None)  # type: ignore[arg-type]
    import portalocker

    return portalocker


class FolderLock:
    """A lock on a folder, held from construction until `release`, its collection or the end of the process.

    It is the system's lock on a file in the folder (`flock` on POSIX), so a kill frees it, and it also holds
    between threads and against earlier releases. A forked process does not inherit it. Where the file system
    has no locks, an exclusive holder is warned and goes on.

    Args:
        path: The lock file. An exclusive holder creates it.
        shared: Admit other shared holders. This writes nothing, so it works in a read-only folder, and it
            locks nothing if the file cannot be opened, as a copy of a folder need not have it.
        timeout: The seconds to wait before raising `FolderInUse`.
    """

    _descriptor: int | None = None

    def __init__(self, path: Path, *, shared: bool = False, timeout: float = math.inf) -> None:
        self._library, self._path, self._shared = lock_library(), path, shared
        deadline = time.monotonic() + timeout
        try:
            while not self._try_to_lock(blocking=timeout == math.inf):
                self._close()
                if time.monotonic() >= deadline:
                    raise FolderInUse(path.parent)
                time.sleep(_RETRY_SECONDS)
        except BaseException:
            self._close()
            raise

    def _try_to_lock(self, blocking: bool) -> bool:
        """Return False if the caller must try again."""
        library, path = self._library, self._path
        # Without O_NONBLOCK, a named pipe in the file's place would hang the call.
        mode = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)
        try:
            self._descriptor = os.open(
                path, mode | (os.O_RDONLY if self._shared else os.O_RDWR | os.O_CREAT), 0o666
            )
        except OSError:
            if self._shared:
                return True
            if path.is_symlink():
                message = "expected a plain lock file, got a symbolic link. Delete it: it holds no data."
                raise LinkedLock(errno.ELOOP, f"{path}: {message}") from None
            raise
        _OPEN_LOCKS.add(self)
        flags = library.LOCK_SH if self._shared else library.LOCK_EX
        try:
            library.lock(self._descriptor, flags if blocking else flags | library.LOCK_NB)
            # The last holder may have deleted the file while this one waited, and a newcomer would lock another.
            return os.path.samestat(os.fstat(self._descriptor), os.stat(path))
        except (library.AlreadyLocked, FileNotFoundError):
            return False
        except library.LockException as error:
            cause = error.__cause__ if isinstance(error.__cause__, OSError) else OSError(str(error))
        if cause.errno not in _NO_LOCKS:
            raise OSError(cause.errno, cause.strerror or str(cause), str(path))
        if self._shared:
            return True
        warn(f"{path.parent} cannot be locked ({cause.strerror}): use it from one process at a time.")
        # Holders within this process can still be told apart.
        others = (os.path.realpath(other._path) for other in list(_OPEN_LOCKS) if other is not self)
        return os.path.realpath(path) not in others

    def release(self) -> None:
        """Give the folder up. A second call, or one in a forked process, does nothing."""
        try:
            if self._descriptor is not None:
                # Closing alone would leave the lock with a process that native code has forked meanwhile.
                with suppress(OSError, self._library.LockException):
                    self._library.unlock(self._descriptor)
        finally:
            self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            _OPEN_LOCKS.discard(self)
            os.close(descriptor)

    __del__ = _close


class LinkedLock(Escaped, OSError, ValueError):
    """A lock file is a symbolic link, which could lead out of its folder."""


_OPEN_LOCKS: weakref.WeakSet[FolderLock] = weakref.WeakSet()


def _close_inherited_locks() -> None:
    """A child shares its parent's locks, and would keep them after the parent was killed."""
    for lock in list(_OPEN_LOCKS):
        lock._close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_locks)
