"""Checks for damage in a file's global heaps, where HDF5 keeps strings and other values of variable length.

The HDF5 library loops for ever, beyond the reach of Ctrl-C, on a heap that has an entry of size 0. It
also fills as much memory as a value's stated length asks for before it looks at the heap.
"""

import functools
import os
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from replaybank.datasets.errors import DamagedFile

_SIGNATURE = b"GCOL\x01\0\0\0"
_HEADER = struct.Struct("<H6xQ")
"""A heap and each entry in it begin with 16 bytes that end in a size. An entry's first two are its number."""

_BLOCK = 1 << 20
_REACH = 64 << 20
"""Heaps cannot be listed, only searched for. A large file is searched this far from each of its ends."""


def check_strings(h5py: Any, handle: Any) -> None:
    """Refuse an attribute or a dataset of variable length that HDF5 could not read safely."""
    encoded = handle.get_type().encode()
    if encoded[2] & 15 == 9 and encoded[3] & 15 > 1:  # HDF5 crashes if it is neither a sequence nor a string.
        raise DamagedFile("damaged: a string or an image has an impossible type.")
    file = h5py.h5i.get_file_id(handle)
    if file.get_create_plist().get_sizes() != (8, 8) or not os.path.isfile(path := os.fsdecode(file.name)):
        return
    status = os.stat(path)
    _check_heaps(path, status.st_size, status.st_ctime_ns)
    if isinstance(handle, h5py.h5d.DatasetID) and h5py.check_vlen_dtype(handle.dtype):
        for block in _references(h5py, handle, path):
            # A reference is 16 bytes, of which the first 4 are the length of its value.
            longest = np.frombuffer(block, "<u4", len(block) // 16 * 4)[::4].max(initial=0)
            if longest > status.st_size:
                raise DamagedFile(
                    f"damaged: a string or an image declares {longest:,} bytes, more than the file has."
                )


def _references(h5py: Any, handle: Any, path: str) -> Iterator[Any]:
    """The stored bytes of a dataset of strings, unless they are compressed or kept in its header."""
    settings = handle.get_create_plist()
    if (offset := handle.get_offset()) is not None and (size := handle.get_storage_size()):
        with open(path, "rb") as file:
            file.seek(offset)
            yield file.read(min(size, os.path.getsize(path)))
    elif settings.get_layout() == h5py.h5d.CHUNKED and not settings.get_nfilters():
        for number in range(handle.get_num_chunks()):
            yield handle.read_direct_chunk(handle.get_chunk_info(number).chunk_offset)[1]


@functools.lru_cache(maxsize=8)
def _check_heaps(path: str, size: int, changed: int) -> None:
    with open(path, "rb") as file:
        for start in _heaps(file, size):
            file.seek(start)
            at, end = start + _HEADER.size, min(start + _HEADER.unpack(file.read(_HEADER.size))[1], size)
            while at + _HEADER.size <= end:
                file.seek(at)
                number, length = _HEADER.unpack(file.read(_HEADER.size))
                if length > size or not (number or length):
                    raise DamagedFile(
                        f"damaged: the heap of strings at byte {start} has an impossible entry."
                    )
                # Entry 0 is the free space, whose size counts its header. The others are padded to 8 bytes.
                at += _HEADER.size + length + -length % 8 if number else length


def _heaps(file: IO[bytes], size: int) -> Iterator[int]:
    for offset in (*range(0, min(size, _REACH), _BLOCK), *range(max(size - _REACH, _REACH), size, _BLOCK)):
        file.seek(offset)
        block = file.read(_BLOCK + _HEADER.size - 1)
        at = block.find(_SIGNATURE)
        while 0 <= at <= len(block) - _HEADER.size:
            yield offset + at
            at = block.find(_SIGNATURE, at + 1)
