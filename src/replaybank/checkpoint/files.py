"""A checkpoint's folder: which files are its own, and how they are locked, written and checked."""

import errno
import io
import os
import re
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from replaybank.core.folders import FolderLock

MANIFEST = "replaybank.json"
LOCK = "replaybank.lock"
DTYPES: dict[str, np.dtype] = {
    "steps": np.dtype("u1"),
    "index": np.dtype("<i8"),
    "priorities": np.dtype("<f4"),
}
HEADER_BYTES = 128
PIECE_BYTES = 1 << 20
"""Data is handled in pieces of about this size, which stay in the cache from one pass to the next."""

_ARRAY_NAME = re.compile(r"(steps|index|priorities)-([0-9a-f]{32})\.npy")
_TEMPORARY_NAME = re.compile(r"replaybank-[0-9a-f]{32}\.tmp")
_held: set[tuple[int, int, str]] = set()  # The process, thread and folder of each `locked` block in progress.


class CheckpointError(ValueError):
    """A checkpoint is damaged, too new, or not one at all. The message begins with the file."""


def damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason.rstrip('.')}. Restore it from a copy, or save again.")


def as_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path: expected a str or a Path, got a {type(path).__name__}.")
    if not os.fspath(path) or "://" in os.fsdecode(path):
        raise ValueError(f"path: expected the name of a local folder, got {path!r}.")
    return Path(os.fsdecode(path)).expanduser()


class File(NamedTuple):
    """A one-dimensional `.npy` file of `length` elements. Its name gives its kind and its data's checksum."""

    name: str
    length: int

    @property
    def kind(self) -> str:
        """A key of `DTYPES`, or "" if no file of a checkpoint can have this name."""
        match = _ARRAY_NAME.fullmatch(self.name)
        return match[1] if match else ""

    @property
    def nbytes(self) -> int:
        return self.length * DTYPES[self.kind].itemsize


def _header(kind: str, length: int) -> bytes:
    # Spelled out, because readers compare it byte for byte and NumPy is free to change its padding.
    text = f"{{'descr': '{DTYPES[kind].str}', 'fortran_order': False, 'shape': ({length},), }}"
    return b"\x93NUMPY\x01\x00\x76\x00" + text.ljust(HEADER_BYTES - 11).encode() + b"\n"


@contextmanager
def _temporary(folder: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """Open a new file, which is on the disk once the block has ended."""
    path = folder / f"replaybank-{os.urandom(16).hex()}.tmp"
    with open(path, "xb") as stream:
        yield stream, path
        stream.flush()
        os.fsync(stream.fileno())


def write_array(folder: Path, kind: str, pieces: Iterable[np.ndarray]) -> File:
    """Write contiguous pieces as one array, and give the file its name once it is whole."""
    checksum, length = xxhash.xxh3_128(), 0
    with _temporary(folder) as (stream, path):
        stream.seek(HEADER_BYTES)
        for piece in pieces:
            checksum.update(piece.data)
            stream.write(piece.data)
            length += len(piece)
        stream.seek(0)
        stream.write(_header(kind, length))
    file = name_array(kind, checksum.hexdigest(), length)
    os.replace(path, folder / file.name)
    return file


def name_array(kind: str, checksum: str, length: int) -> File:
    return File(f"{kind}-{checksum}.npy", length)


def commit(folder: Path, manifest: bytes) -> None:
    """Replace the manifest. Up to the last line the folder holds the old checkpoint, and then the new one."""
    with _temporary(folder) as (stream, path):
        stream.write(manifest)
    sync_folder(folder)
    os.replace(path, folder / MANIFEST)


def sync_folder(folder: Path) -> None:
    """Put the folder's list of names on the disk."""
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems have no such operation.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def own_files(folder: Path) -> list[str]:
    """List the names that only a save gives, the manifest and the lock aside."""
    names = os.listdir(folder)
    return [name for name in names if _ARRAY_NAME.fullmatch(name) or _TEMPORARY_NAME.fullmatch(name)]


def sweep(folder: Path, keep: Iterable[File]) -> None:
    """Delete what earlier saves left, but for `keep`. What cannot be deleted now is left to the next save."""
    with suppress(OSError):
        for name in set(own_files(folder)) - {file.name for file in keep}:
            with suppress(OSError):
                os.unlink(folder / name)


def check_present(folder: Path, file: File) -> os.stat_result:
    """Refuse a file that is missing, a link, or of the wrong size, without opening it."""
    path, size = folder / file.name, HEADER_BYTES + file.nbytes
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. Copy a checkpoint's folder whole.") from None
    if not stat.S_ISREG(status.st_mode):
        raise CheckpointError(f"{path}: expected a plain file, got a link or a special file. Copy it here.")
    if status.st_size != size:
        if status.st_size < 1024:
            refuse_pointer(path, path.read_bytes())
        raise damaged(path, f"expected {size:,} bytes, got {status.st_size:,}")
    return status


def refuse_pointer(path: Path, content: bytes) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def _check_header(stream: BinaryIO, path: Path, file: File) -> None:
    stream.seek(0)
    if stream.read(HEADER_BYTES) != _header(file.kind, file.length):
        raise damaged(path, "its header is not that of the array which the manifest lists")


def read_range(folder: Path, file: File, start: int, size: int) -> np.ndarray:
    """Read some bytes of an array, which the caller must check."""
    with open(folder / file.name, "rb") as stream:
        _check_header(stream, folder / file.name, file)
        stream.seek(HEADER_BYTES + start)
        return np.frombuffer(stream.read(size), np.uint8)


class Scan:
    """Reads a file from front to back. Leaving the `with` block reads the rest and checks the checksum."""

    def __init__(self, folder: Path, file: File) -> None:
        self.path, self._file = folder / file.name, file
        self._checksum, self._position = xxhash.xxh3_128(), 0
        self._buffer = np.empty(0, np.uint8)

    def __enter__(self) -> "Scan":
        self._stream = io.FileIO(self.path)
        return self

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a range of the data's bytes that lies past the last one. The next call overwrites it."""
        if self._position == 0:
            _check_header(self._stream, self.path, self._file)
        while self._position < start:
            self._next(min(PIECE_BYTES, start - self._position))
        return self._next(stop - start)

    def _next(self, size: int) -> np.ndarray:
        if len(self._buffer) < size:
            self._buffer = np.empty(size + size // 4, np.uint8)
        piece, filled = self._buffer[:size], 0
        while filled < size:
            count = self._stream.readinto(piece[filled:].data)
            if not count:
                raise damaged(self.path, "it ends early")
            filled += count
        self._checksum.update(piece.data)
        self._position += size
        return piece

    def __exit__(self, kind: Any, *_: Any) -> None:
        with self._stream:
            if kind is None:
                self.read(self._file.nbytes, self._file.nbytes)
                if name_array(self._file.kind, self._checksum.hexdigest(), self._file.length) != self._file:
                    raise damaged(self.path, "its checksum does not match its name")


def read_array(folder: Path, file: File) -> np.ndarray:
    with Scan(folder, file) as scan:
        data = scan.read(0, file.nbytes)
    return data.view(DTYPES[file.kind])


@contextmanager
def locked(folder: Path, writing: bool) -> Iterator[None]:
    """Wait for the folder: one writer, or any number of readers. The system frees a killed process's lock."""
    holder = os.getpid(), threading.get_ident(), os.path.realpath(folder)
    if holder in _held:
        raise RuntimeError(f"{folder} is in use by a save or load that this call interrupted. Let it finish.")
    lock = FolderLock(folder / LOCK, shared=not writing)
    try:
        _held.add(holder)
        yield
    finally:
        _held.discard(holder)
        lock.release()
