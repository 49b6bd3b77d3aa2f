"""npz files as trees of unread arrays, unpacked a run of rows at a time and never unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from replaybank.datasets.errors import DamagedFile, damage
from replaybank.datasets.files.arrays import CHUNK_BYTES, LazyArray, NotNumbers, read_ahead
from replaybank.datasets.trees import nest

_MOST_INFLATION = 1040
"""Deflate shrinks data by at most this factor, so a member that declares more is damaged."""

zip_damage = damage(
    zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError
)
_header_damage = damage(SyntaxError, TypeError, tokenize.TokenError)  # A header is a Python literal.


@contextmanager
def opened(path: Path) -> Iterator[Mapping[str, Any]]:
    """Open a file for reading, and give its members."""
    with ExitStack() as stack:
        with zip_damage:
            archive = stack.enter_context(zipfile.ZipFile(path))
        yield _Members(archive, stack, path.stat().st_size)


class _Members(UserDict[str, Any]):
    """The arrays of an archive. Their names are known at once; a header is read when it is asked for."""

    def __init__(self, archive: zipfile.ZipFile, stack: ExitStack, size: int) -> None:
        self._archive, self._stack, self._size = archive, stack, size
        arrays = (entry for entry in archive.infolist() if entry.filename.endswith(".npy"))
        self.data = nest({entry.filename.removesuffix(".npy"): entry for entry in arrays})
        self._opened: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._opened:
            self._opened[key] = self._open(self.data[key])
        return self._opened[key]

    @zip_damage
    def _open(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {key: self._open(child) for key, child in node.items()}
        name = node.filename.removesuffix(".npy")
        inflation = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _MOST_INFLATION}.get(node.compress_type)
        if inflation and node.file_size > self._size * inflation:
            raise DamagedFile(f"{name!r} declares {node.file_size:,} bytes, more than the file can hold.")
        return _array(name, self._stack.enter_context(self._archive.open(node)), node.file_size)


def _array(name: str, stream: IO[bytes], size: int) -> LazyArray:
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    with _header_damage:
        shape, by_columns, dtype = read_header(stream)
    if dtype.hasobject:
        raise NotNumbers(f"{name!r} is pickled, and a pickle is never loaded. Save it as a plain array.")
    origin, declared = stream.tell(), math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or declared != size - origin:
        raise DamagedFile(
            f"{name!r} declares {dtype}{list(shape)}, {declared:,} bytes of memory, "
            f"but holds {size - origin:,}."
        )

    def piece(left: int) -> bytes:
        if len(content := stream.read(min(left, CHUNK_BYTES))) < min(left, CHUNK_BYTES):
            raise DamagedFile(f"{name!r} is cut off.")
        return content

    @zip_damage
    def take(offset: int, shape: tuple[int, ...]) -> np.ndarray:
        if stream.tell() > origin + offset:
            stream.seek(0)
        # zipfile stops testing a stored member's checksum after a seek forward, so skip by reading.
        while gap := origin + offset - stream.tell():
            piece(gap)
        array = np.empty(shape, dtype)
        into = array.reshape(-1).view(np.uint8).data
        for at in range(0, len(into), CHUNK_BYTES):
            into[at : at + CHUNK_BYTES] = piece(len(into) - at)
        return array

    if not shape:
        return LazyArray(name, shape, dtype, lambda start, stop: take(0, ()))
    if by_columns:
        # In Fortran order every row is spread over the whole member, so all of it is read at once.
        whole = read_ahead(lambda start, stop: take(0, shape[::-1]).T[start:], shape[0], max(shape[0], 1))
        return LazyArray(name, shape, dtype, whole)
    row_bytes = declared // max(shape[0], 1)

    def read(start: int, stop: int) -> np.ndarray:
        # The checksum is tested at a member's end, so a last row is read even if it will be dropped.
        stop += stop == shape[0] - 1
        return take(start * row_bytes, (stop - start, *shape[1:]))

    return LazyArray(name, shape, dtype, read_ahead(read, shape[0], 1))
