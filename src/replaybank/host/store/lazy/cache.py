"""Decoded frames in a folder that processes share.

One file holds all *records*, each a tag, a checksum and a frame's bytes. The tag says which frame of which source
the record is for. Each source has an index file, with the offset of each of its frames' records.

Nothing on the disk is trusted. A frame is used only if its tag and checksum are right, and is otherwise decoded again
and written to the same place. So a kill, a power loss, a deletion or another process can cost time, and nothing else.
The folder's lock only keeps processes from giving out the same room twice. No file stays open between calls.
"""

import os
import re
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import FileIO
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_digest, xxh3_128_digest, xxh3_128_hexdigest

from replaybank.core.errors import Escaped, printable, warn
from replaybank.core.folders import FolderInUse, FolderLock, names_in

_RECORDS, _LOCK = "replaybank.frames", "replaybank.frames.lock"
_OWN_NAME = re.compile(r"replaybank\.frames(\.lock|\.[0-9a-f]{32})?")

_NUMBER = struct.Struct("<Q")
"""An entry of an index. The records' file starts with one too, which counts the bytes of all indices."""

_TAG_BYTES, _HEADER_BYTES = 16, 24
_INDEX_BLOCK = 4096  # An index is counted in whole blocks, as the disk does.
_MOST_KEPT_FREE = 10 << 30
_LOCK_SECONDS = 1.0


class UnusableCache(Escaped, OSError, ValueError):
    """A cache's folder cannot be made or written to."""


class Entry(NamedTuple):
    """One frame of a source, and an array for its pixels. Whatever changes those pixels also changes `key`."""

    key: str
    number: int
    pixels: np.ndarray

    @property
    def tag(self) -> bytes:
        return xxh3_128_digest(
            f"{self.key} {self.number} {self.pixels.nbytes}".encode(errors="backslashreplace")
        )

    def checksum(self) -> bytes:
        return xxh3_64_digest(self.pixels.data, int.from_bytes(self.tag[:8]))


class FrameCache:
    """The frames in `folder`, whose files take at most `most_bytes`. Any thread or process may use it."""

    def __init__(self, folder: str, most_bytes: int | None) -> None:
        self.folder, self.most_bytes = Path(folder), most_bytes
        self._has_warned = False

    def check_folder(self) -> None:
        """Make the folder. Refuse one that holds other files, or that cannot be written to."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            others = [name for name in names_in(self.folder) if not _OWN_NAME.fullmatch(name)]
            if not others:
                self._open(_RECORDS, writing=True).close()
                self._open(_LOCK, writing=True).close()
        except OSError as error:
            raise UnusableCache(
                f"cache: expected a folder that can be written to, got {self.folder} ({error.strerror}). "
                "Name another folder, or leave cache= out."
            ) from None
        if others:
            raise ValueError(
                f"cache: expected a new or empty folder, or an earlier cache, got {printable(self.folder)}, which "
                f"holds {others[0]!r}. Name a folder for the cache alone, so that deleting it loses nothing."
            )

    def read(self, entries: Sequence[Entry]) -> np.ndarray:
        """Fill the entries that the cache holds, and return their mask. Other entries' pixels may be overwritten."""
        found = np.zeros(len(entries), bool)
        with suppress(OSError), self._open(_RECORDS) as records:
            for key, run in groupby(enumerate(entries), lambda pair: pair[1].key):
                with suppress(OSError), self._open(_index_name(key)) as index:
                    for place, entry in run:
                        if _find(records, index, entry):
                            checksum = records.read(_HEADER_BYTES - _TAG_BYTES)
                            records.readinto(entry.pixels.data)
                            found[place] = checksum == entry.checksum()
        return found

    def write(self, entries: Sequence[Entry]) -> None:
        """Keep as many of these frames as there is room for. If the disk refuses, warn once."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)  # It may have been deleted.
            with self._open(_RECORDS, writing=True) as records:
                lock = FolderLock(self.folder / _LOCK, timeout=_LOCK_SECONDS)
                try:
                    places = list(self._places(records, entries))
                finally:
                    lock.release()
                for entry, offset in places:
                    records.seek(offset + _TAG_BYTES)
                    records.write(entry.checksum())
                    records.write(entry.pixels.data)
        except (FolderInUse, FileNotFoundError):
            pass  # A stopped process holds the lock, or the folder is being deleted. A later read tries again.
        except OSError as error:
            self._warn(error.strerror)

    def _places(self, records: FileIO, entries: Sequence[Entry]) -> Iterator[tuple[Entry, int]]:
        """Find or add the record of each entry that there is room for. The caller holds the lock."""
        index_bytes, end = _number_at(records, 0), max(records.seek(0, os.SEEK_END), _NUMBER.size)
        disk = shutil.disk_usage(self.folder)
        on_disk = disk.free - min(disk.total // 20, _MOST_KEPT_FREE)
        allowed = on_disk + 1 if self.most_bytes is None else self.most_bytes - end - index_bytes
        room = min(on_disk, allowed)
        for entry in entries:
            name = _index_name(entry.key)
            offset = index_size = 0
            with suppress(FileNotFoundError), self._open(name) as index:
                offset, index_size = _find(records, index, entry), index.seek(0, os.SEEK_END)
            if not offset:
                growth = max(_in_blocks((entry.number + 1) * _NUMBER.size) - _in_blocks(index_size), 0)
                nbytes = _HEADER_BYTES + entry.pixels.nbytes
                if nbytes + growth > room:
                    if on_disk < allowed:
                        self._warn(f"its disk has only {disk.free:,} bytes free")
                    continue
                offset, end, room = end, end + nbytes, room - nbytes - growth
                if growth:
                    index_bytes += growth
                    _write_at(records, 0, _NUMBER.pack(index_bytes))
                records.truncate(end)
                _write_at(records, offset, entry.tag)
                with self._open(name, writing=True) as index:
                    _write_at(index, entry.number * _NUMBER.size, _NUMBER.pack(offset))
            yield entry, offset

    def _open(self, name: str, writing: bool = False) -> FileIO:
        def opener(path: str, flags: int) -> int:
            # A link could lead a write out of the folder, and a named pipe would hang the call.
            careful = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
            return os.open(path, flags | careful | os.O_CREAT * writing, 0o600)

        return FileIO(os.path.join(self.folder, name), "r+" if writing else "r", opener=opener)

    def _warn(self, cause: str | None) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"The cache in {self.folder} has stopped growing: {cause}. The frames that it lacks are decoded at "
                "each read. Make room, shrink the frames with image_size=, or name another folder."
            )


def _index_name(key: str) -> str:
    return f"{_RECORDS}.{xxh3_128_hexdigest(key.encode(errors='backslashreplace'))}"


def _find(records: FileIO, index: FileIO, entry: Entry) -> int:
    """Return the offset of an entry's record, or 0. `records` is left just after its tag."""
    offset = _number_at(index, entry.number * _NUMBER.size)
    with suppress(OSError, OverflowError):  # A damaged index may hold an offset that no file can have.
        if offset and records.seek(offset) and records.read(_TAG_BYTES) == entry.tag:
            return offset
    return 0


def _number_at(file: FileIO, offset: int) -> int:
    file.seek(offset)
    return int.from_bytes(file.read(_NUMBER.size), "little")


def _write_at(file: FileIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    file.write(data)


def _in_blocks(nbytes: int) -> int:
    return nbytes + -nbytes % _INDEX_BLOCK
