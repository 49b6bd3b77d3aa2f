"""A checkpoint's folder: which files are its own, and how they are locked, written and checked."""

import errno
import json
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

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
_RESTORE = " Restore it from a copy, or save again."
_NO_ROOM = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is used up",
    errno.EFBIG: "a file would be larger than the system allows",
}
_held: set[tuple[int, int, str]] = set()  # The process, thread and folder of each `locked` block in progress.

ReadRange: TypeAlias = Callable[[int, int], np.ndarray]
"""`read(start, stop)` returns a range of bytes that lies past the last one. The next call may overwrite them."""


class CheckpointError(Escaped, ValueError):
    """A checkpoint is damaged, too new, or not one at all. The message begins with the file."""


class BrokenLink(CheckpointError, FileNotFoundError):
    """A checkpoint's path is a symbolic link to nothing."""


class NotOverwritable(CheckpointError):
    """The manifest is a newer release's, or no plain file, so a save must leave it alone."""


@contextmanager
def _naming_disk_errors(folder: Path, saving: bool) -> Iterator[None]:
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
    return CheckpointError(f"{path} is damaged: {reason.rstrip('.')}.{_RESTORE}")


def left_alone(error: CheckpointError) -> CheckpointError:
    """Return the refusal of a save that could not read what it would replace."""
    reason = str(error).removesuffix(_RESTORE)
    return CheckpointError(f"{reason} It was left alone: save to another path, or delete it.")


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
    """Replace the file that says what `folder` holds. The rename switches from the old save to the new in one step."""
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


def _make_folder(folder: Path) -> None:
    """Create a save's folder, if it is new, so that a power cut will not lose it."""
    _refuse_broken_link(folder)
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
            _refuse_lfs_pointer(path, path.read_bytes())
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


def _refuse_broken_link(folder: Path) -> None:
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
    _refuse_broken_link(folder)
    if not folder.exists():
        raise FileNotFoundError(f"{printable(folder)}: there is no such checkpoint.")
    # A folder that may not be entered would otherwise look like one without a manifest.
    with suppress(FileNotFoundError, NotADirectoryError):
        os.lstat(folder / MANIFEST)


def _refuse_lfs_pointer(path: Path, content: bytes) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def read_document(path: Path, format: str, newest: int, most_bytes: int) -> dict[str, Any]:
    """Read a JSON object that names its `format`, and a version no higher than `newest`."""
    status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode):
        raise NotOverwritable(not_plain(path, "a plain file"))
    if status.st_size > most_bytes:
        raise NotOverwritable(f"{path}: expected at most {most_bytes:,} bytes, got {status.st_size:,}.")
    _refuse_lfs_pointer(path, text := path.read_bytes())
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})" if text else "it is empty") from None
    if not isinstance(document, dict) or document.get("format") != format:
        raise CheckpointError(f"{path} is not the manifest of a replaybank checkpoint.")
    if type(version := document.get("version")) is int and version > newest:
        raise NotOverwritable(
            f"{path} has format version {version}, newer than the {newest} that this release knows. "
            "Upgrade replaybank."
        )
    return document


@contextmanager
def open_array(folder: Path, file: ArrayFile) -> Iterator[ReadRange]:
    """Read an array's bytes from front to back. Leaving the block reads the rest, and checks the checksum."""
    path, checksum, buffer = folder / file.name, xxhash.xxh3_128(), np.empty(0, np.uint8)

    def take(size: int) -> np.ndarray:
        nonlocal buffer
        if len(buffer) < size:
            buffer = np.empty(size + size // 4, np.uint8)
        if stream.readinto(buffer[:size].data) < size:
            raise damaged(path, "it ends early")
        checksum.update(buffer[:size].data)
        return buffer[:size]

    def read(start: int, stop: int) -> np.ndarray:
        while (gap := HEADER_BYTES + start - stream.tell()) > 0:
            take(min(gap, PIECE_BYTES))
        return take(stop - start)

    with path.open("rb") as stream:
        if stream.read(HEADER_BYTES) != _header(file.kind, file.length):
            raise damaged(path, "its header is not that of the array which the manifest lists")
        yield read
        read(file.nbytes, file.nbytes)
    if file_named_for(file.kind, checksum.hexdigest(), file.length).name != file.name:
        raise damaged(path, "its checksum does not match its name")


def read_array(folder: Path, file: ArrayFile) -> np.ndarray:
    with open_array(folder, file) as read:
        return read(0, file.nbytes).view(DTYPES[file.kind])


@contextmanager
def locked(path: Any, saving: bool) -> Iterator[Path]:
    """Wait for a folder, and give it to one save, which creates it, or to any number of readers."""
    folder = as_folder(path)
    holder = os.getpid(), threading.get_ident(), os.path.realpath(folder)
    if holder in _held:
        raise RuntimeError(
            f"{printable(folder)} is in use by a save or load that this call interrupted. Let it finish."
        )
    with _naming_disk_errors(folder, saving):
        if saving:
            _make_folder(folder)
        lock = FolderLock(folder / LOCK, shared=not saving)
        try:
            _held.add(holder)
            yield folder
        finally:
            _held.discard(holder)
            lock.release()
