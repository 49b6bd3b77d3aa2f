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

from replaybank.core.errors import Escaped, printable, warn
from replaybank.core.folders import FolderLock, create_like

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
_NO_ROOM = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is used up",
    errno.EFBIG: "a file would be larger than the system allows",
}
_held: set[tuple[int, int, str]] = set()  # The process, thread and folder of each `locked` block in progress.


class CheckpointError(Escaped, ValueError):
    """A checkpoint is damaged, too new, or not one at all. The message begins with the file."""


class BrokenLink(CheckpointError, FileNotFoundError):
    """A checkpoint's path is a symbolic link to nothing."""


@contextmanager
def naming_disk_errors(folder: Path, saving: bool = False) -> Iterator[None]:
    """Add the path to a disk's errors. The system gives none with those of `read`, `write` and `fsync`."""
    try:
        yield
    except OSError as error:
        if saving and error.errno in _NO_ROOM:
            raise OSError(
                error.errno,
                f"{printable(folder)}: the save failed, as {_NO_ROOM[error.errno]} ({os.strerror(error.errno)}). "
                "The folder holds what it held before. A save needs room for what changed beside the old files: "
                "make room, or save elsewhere",
            ) from None
        if error.errno in (errno.EIO, errno.ESTALE, errno.EROFS) and error.filename is None:
            error.filename = str(folder)
        raise


def damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason.rstrip('.')}. Restore it from a copy, or save again.")


def as_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path: expected a str or a Path, got a {type(path).__name__}.")
    if not os.fspath(path) or "://" in os.fsdecode(path):
        raise ValueError(f"path: expected the name of a local folder, got {path!r}.")
    return Path(os.fsdecode(path)).expanduser()


class ArrayFile(NamedTuple):
    """A one-dimensional `.npy` file of `length` elements. Its name gives its kind and its data's checksum.

    Only a compressed steps file has a `raw_length`: the bytes that it unpacks to.
    """

    name: str
    length: int
    raw_length: int | None = None

    @property
    def kind(self) -> str:
        """A key of `DTYPES`, or "" if no file of a checkpoint can have this name."""
        match = _ARRAY_NAME.fullmatch(self.name)
        return match[1] if match else ""

    @property
    def nbytes(self) -> int:
        return self.length * DTYPES[self.kind].itemsize

    @property
    def block_bytes(self) -> int:
        """Of a steps file: the bytes that the index's offsets count."""
        return self.length if self.raw_length is None else self.raw_length


def _header(kind: str, length: int) -> bytes:
    # Not written by NumPy, which is free to change its padding: readers compare the header byte for byte.
    text = f"{{'descr': '{DTYPES[kind].str}', 'fortran_order': False, 'shape': ({length},), }}"
    return b"\x93NUMPY\x01\x00\x76\x00" + text.ljust(HEADER_BYTES - 11).encode() + b"\n"


@contextmanager
def _temporary(folder: Path, like: str = MANIFEST) -> Iterator[tuple[BinaryIO, Path]]:
    """Open a new file, as private as the folder's file named `like`. It is on the disk once the block has ended."""
    path = folder / f"replaybank-{os.urandom(16).hex()}.tmp"
    with create_like(path, folder / like) as stream:
        yield stream, path
        stream.flush()
        os.fsync(stream.fileno())


def write_array(folder: Path, kind: str, pieces: Iterable[np.ndarray]) -> ArrayFile:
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
    file = file_named_for(kind, checksum.hexdigest(), length)
    os.replace(path, folder / file.name)
    return file


def file_named_for(kind: str, checksum: str, length: int) -> ArrayFile:
    return ArrayFile(f"{kind}-{checksum}.npy", length)


def commit(folder: Path, content: bytes, name: str = MANIFEST) -> None:
    """Replace the file that says what `folder` holds. Until the last line that is the old save, and then the new."""
    with _temporary(folder, name) as (stream, path):
        stream.write(content)
    sync_folder(folder)
    os.replace(path, folder / name)


def is_synced(folder: Path) -> bool:
    """Put a `commit` on the disk. If that fails, a power cut could bring the old save back, so its files must stay."""
    try:
        sync_folder(folder)
    except OSError as error:
        warn(f"{folder} was saved, but may not be on the disk yet: {error}")
        return False
    return True


def make_folder(folder: Path) -> None:
    """Create a save's folder, if it is new, so that a power cut will not lose it."""
    refuse_broken_link(folder)
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder}: expected a folder or a new name, got a file. It was left alone.")
    made = [parent for parent in (folder, *folder.parents) if not parent.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for parent in made:
        sync_folder(parent.parent)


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
    """List the arrays and temporary files that saves have written in `folder`."""
    names = os.listdir(folder)
    return [name for name in names if _ARRAY_NAME.fullmatch(name) or _TEMPORARY_NAME.fullmatch(name)]


def delete_unlisted(folder: Path, keep: Iterable[ArrayFile]) -> None:
    """Delete `own_files`, except `keep`. What cannot be deleted now is left to the next save."""
    with suppress(OSError):
        for name in set(own_files(folder)) - {file.name for file in keep}:
            with suppress(OSError):
                os.unlink(folder / name)


def check_present(folder: Path, file: ArrayFile) -> os.stat_result:
    """Refuse a file that is missing, a link, or of the wrong size, without opening it."""
    path, size = folder / file.name, HEADER_BYTES + file.nbytes
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. Copy a checkpoint's folder whole.") from None
    if not stat.S_ISREG(status.st_mode):
        raise CheckpointError(not_plain(path, "a plain file"))
    if status.st_size != size:
        if status.st_size < 1024:
            refuse_lfs_pointer(path, path.read_bytes())
        raise damaged(path, f"expected {size:,} bytes, got {status.st_size:,}")
    return status


def not_plain(path: Path, expected: str) -> str:
    """Return the message for a link, or something of the wrong type, inside a checkpoint."""
    if path.is_symlink():
        return (
            f"{path}: expected {expected}, got a symbolic link to {os.readlink(path)!r}. Links inside a "
            "checkpoint are not followed. Copy it with the files in their place, as `cp -rL` does."
        )
    got = "a folder" if path.is_dir() else "a file" if path.is_file() else "a special file"
    return f"{path}: expected {expected}, got {got}. Restore the checkpoint from a copy."


def refuse_broken_link(folder: Path) -> None:
    """Refuse a path that is, or leads through, a link to nothing, as when a scratch disk is not mounted."""
    for path in (folder, *folder.parents):
        if path.exists():
            return
        if path.is_symlink():
            raise BrokenLink(
                f"{path}: expected a folder, got a symbolic link to {os.readlink(path)!r}, which leads nowhere."
            )


def require_folder(folder: Path) -> None:
    """Raise the real reason if there is no checkpoint to look into at `folder`."""
    refuse_broken_link(folder)
    if not folder.exists():
        raise FileNotFoundError(f"{printable(folder)}: there is no such checkpoint.")
    # A folder that may not be entered would otherwise look like one without a manifest.
    with suppress(FileNotFoundError, NotADirectoryError):
        os.lstat(folder / MANIFEST)


def refuse_lfs_pointer(path: Path, content: bytes) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def _check_header(stream: BinaryIO, path: Path, file: ArrayFile) -> None:
    stream.seek(0)
    if stream.read(HEADER_BYTES) != _header(file.kind, file.length):
        raise damaged(path, "its header is not that of the array which the manifest lists")


def read_ranges(
    folder: Path, file: ArrayFile, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray
) -> None:
    """Read ascending ranges of an array's bytes into `out`, joined. The caller must check them for damage."""
    stops = starts + lengths
    after_gap = np.append(True, starts[1:] != stops[:-1])
    filled = 0
    with open(folder / file.name, "rb") as stream:
        _check_header(stream, folder / file.name, file)
        for start, stop in zip(
            starts[after_gap].tolist(), stops[np.roll(after_gap, -1)].tolist(), strict=True
        ):
            stream.seek(HEADER_BYTES + start)
            filled += stream.readinto(out.data[filled : filled + stop - start])
    if filled < len(out):
        raise damaged(folder / file.name, "it ends early")


class CheckedStream:
    """Reads a file from front to back. Leaving the `with` block reads the rest and checks the checksum."""

    def __init__(self, folder: Path, file: ArrayFile) -> None:
        self.path, self._file = folder / file.name, file
        self._checksum, self._position = xxhash.xxh3_128(), 0
        self._buffer = np.empty(0, np.uint8)

    def __enter__(self) -> "CheckedStream":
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
                found = file_named_for(self._file.kind, self._checksum.hexdigest(), self._file.length)
                if found.name != self._file.name:
                    raise damaged(self.path, "its checksum does not match its name")


def read_array(folder: Path, file: ArrayFile) -> np.ndarray:
    with CheckedStream(folder, file) as scan:
        data = scan.read(0, file.nbytes)
    return data.view(DTYPES[file.kind])


@contextmanager
def locked(folder: Path, writing: bool) -> Iterator[None]:
    """Wait for the folder: one writer, or any number of readers. The system frees a killed process's lock."""
    holder = os.getpid(), threading.get_ident(), os.path.realpath(folder)
    if holder in _held:
        raise RuntimeError(
            f"{printable(folder)} is in use by a save or load that this call interrupted. Let it finish."
        )
    lock = FolderLock(folder / LOCK, shared=not writing)
    try:
        _held.add(holder)
        yield
    finally:
        _held.discard(holder)
        lock.release()
