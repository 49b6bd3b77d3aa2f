"""A store's arrays in one file that several processes map.

The file has no path: it is made with `memfd_create`, or deleted from its folder at once. So the system frees it when
the last process that has it open ends, however that ends, and the size of /dev/shm sets no limit. Another process finds
it among the open files under /proc, which the system shows only to their own user.
"""

import errno
import glob
import json
import mmap
import os
import re
import struct
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from replaybank.core.memory import WORTH_A_LOOK, machine_memory, require_memory, spare_memory
from replaybank.host.store.folder import NoRoom, made_folder
from replaybank.host.store.mapping import Mapping, memory_file
from replaybank.host.store.storage import Memory, Sparse

_NAME = re.compile(r"replaybank-[0-9a-f]{24}")
# The file's first bytes: the offset and length of its description, and of its metadata.
_HEADER = struct.Struct("4q")


class SharedMemory(Memory):
    """Gives out the parts of the file in order. Every process asks for the same sizes, and so gets the same parts.

    Attributes:
        descriptor: The open file, which this object closes.
        is_new: This process made the file, and must fill in what does not start as zeros.
    """

    name: str

    def __init__(self, descriptor: int, name: str, folder: Path | None = None, is_new: bool = False) -> None:
        self._release = weakref.finalize(self, os.close, descriptor)
        self._release.atexit = False  # A later exit handler may still use the buffer.
        os.set_inheritable(descriptor, False)
        self.descriptor, self.name, self.is_new, self._end = descriptor, name, is_new, _HEADER.size
        self._folder, self.on_disk = folder, folder is not None

    @classmethod
    def create(cls, folder: Any) -> Self:
        _require_linux()
        name = f"replaybank-{os.urandom(12).hex()}"
        if folder is None:
            descriptor = memory_file(name)
            os.fchmod(descriptor, 0o600)
        else:
            folder = made_folder(folder)
            descriptor = os.open(folder / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            os.unlink(folder / name)
        return cls(descriptor, name, folder, is_new=True)

    @classmethod
    def find(cls, name: Any) -> Self:
        _require_linux()
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(f"name: expected the `name` of a buffer made with shared=True, got {name!r}.")
        for link in glob.iglob("/proc/[0-9]*/fd/*"):
            with suppress(OSError):  # Processes close files, and end, while this looks.
                if _is_named(link, name):
                    memory = cls(os.open(link, os.O_RDWR), name)
                    if _is_named(f"/proc/self/fd/{memory.descriptor}", name):
                        return memory
        raise FileNotFoundError(
            f"No process of this user has the shared buffer {name} open. A buffer ends with the last process that "
            "uses it, and cannot be reached from another machine or container."
        )

    def allocate(self, name: str, nbytes: int) -> np.ndarray:
        part = self.sparse(nbytes)
        if self.is_new:
            part.reserve(0, nbytes)
        return part.array

    def bookkeeping(self, nbytes: int) -> np.ndarray:
        return self.allocate("bookkeeping", nbytes)

    def sparse(self, nbytes: int) -> "SharedPart":
        start, size = _next_page(self._end), max(1, nbytes)
        self._end = _next_page(start + size)  # `discard` zeroes whole pages.
        with self._explaining(size):
            if self.is_new:
                os.ftruncate(self.descriptor, self._end)
            memory = Mapping(self.descriptor, start, size)
        if self.on_disk and 2 * size > (machine_memory() or size):
            memory.advise(mmap.MADV_RANDOM)  # As in `Folder`.
        return SharedPart(self, memory, start, nbytes)

    def reserve(self, start: int, nbytes: int) -> None:
        """Get memory or disk space now. Without it, a lack of either would kill the process at some later write."""
        if self._folder is None:
            require_memory(nbytes)
        with self._explaining(nbytes):
            self._require_room(nbytes)
            os.posix_fallocate(self.descriptor, start, max(1, nbytes))

    def _require_room(self, nbytes: int) -> None:
        """Refuse a hopeless request. Trying would fill the disk for others, or have some process killed for memory."""
        room: int | None
        if self.on_disk:
            disk = os.fstatvfs(self.descriptor)  # The folder looks empty, and may have been deleted.
            code, room = errno.ENOSPC, disk.f_bavail * disk.f_frsize
        else:
            code, room = errno.ENOMEM, spare_memory() if nbytes >= WORTH_A_LOOK else None
        if room is not None and nbytes > room:
            raise OSError(code, os.strerror(code))

    @contextmanager
    def _explaining(self, nbytes: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOMEM, errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
                raise
            raise NoRoom(
                error.errno,
                f"shared: expected room for {nbytes:,} more bytes in {self._folder or 'shared memory'}, got too "
                f"little ({error.strerror}). Lower the capacity, lift `ulimit -v` and `ulimit -f`, or name a "
                "folder= on a large disk.",
            ) from None

    def append(self, data: Any) -> int:
        """Put bytes after all parts, and return their offset. All parts must have been given out."""
        data, start = memoryview(data).cast("B"), self._end
        with self._explaining(len(data)):
            while self._end < start + len(data):
                self._end += os.pwrite(self.descriptor, data[self._end - start :], self._end)
        return start

    def read(self, offset: int, nbytes: int) -> bytes:
        return os.pread(self.descriptor, nbytes, offset)

    def describe(self, description: dict[str, Any]) -> None:
        """Leave what another process needs to build the same engine."""
        text = json.dumps(description | {"folder": self._folder and str(self._folder)}).encode()
        os.pwrite(self.descriptor, _HEADER.pack(self.append(text), len(text), 0, 0), 0)

    def description(self) -> dict[str, Any]:
        """Return what the file's maker gave to `describe`, and learn where the file lies."""
        description = json.loads(self.read(*self._header()[:2]))
        if description["folder"] is not None:
            self._folder, self.on_disk = Path(description["folder"]), True
        return description

    def _header(self) -> tuple[int, ...]:
        return _HEADER.unpack(self.read(0, _HEADER.size))

    def read_metadata(self) -> bytes:
        return self.read(*self._header()[2:])

    def write_metadata(self, text: bytes) -> None:
        """Replace the metadata, with the lock held. The new text goes beside the old, so a kill leaves one whole."""
        offset, length, old, old_length = self._header()
        first = offset + length  # The description is the last thing appended.
        self._end = first if first + len(text) <= old else max(first, old + old_length)
        os.pwrite(self.descriptor, _HEADER.pack(offset, length, self.append(text), len(text)), 0)

    def release(self) -> None:
        self._release()


class SharedPart(Sparse):
    def __init__(self, storage: SharedMemory, memory: Mapping, start: int, nbytes: int) -> None:
        self._storage, self._memory, self._start = storage, memory, start
        self.array = np.asarray(memory)[:nbytes]

    def reserve(self, start: int, stop: int) -> None:
        self._storage.reserve(self._start + start, stop - start)

    def discard(self) -> None:
        # Where the file system cannot give the space back, the next save uses it again.
        self._memory.advise(mmap.MADV_REMOVE)


def _next_page(offset: int) -> int:
    return offset + -offset % mmap.ALLOCATIONGRANULARITY


def _is_named(link: str, name: str) -> bool:
    return os.readlink(link).endswith(f"{name} (deleted)")


def _require_linux() -> None:
    if sys.platform != "linux":
        raise ValueError(
            f"shared: expected Linux, got {sys.platform}. Use threads, which can share any buffer, or "
            "replaybank.distributed."
        )
