"""Checks for damage in a file's global heaps, where HDF5 keeps strings and other values of variable length.

The HDF5 library loops for ever, beyond the reach of Ctrl-C, on a heap that has an entry of size 0. It
also fills as much memory as a value's stated length asks for before it looks at the heap.
"""

import functools
import os
import struct
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from replaybank.datasets.errors import DamagedFile

_SIGNATURE = b"GCOL\x01\0\0\0"
_HEADER = struct.Struct("<H6xQ")
"""Both a heap and each entry in it begin with 16 bytes that end in a size. An entry's begin with its number."""

_BLOCK = 1 << 20
_REACH = 64 << 20
"""Heaps cannot be listed, only searched for. A large file is searched this far from each of its ends."""


def check_heaps(path: str) -> None:
    """Refuse a file with a heap that HDF5 would never finish reading."""
    status = os.stat(path)
    _check(path, status.st_size, status.st_ctime_ns)


def check_lengths(path: str, references: Iterable[bytes]) -> None:
    """Refuse values longer than their file. A reference is 16 bytes, of which the first 4 are a length."""
    size = os.path.getsize(path)
    for block in references:
        longest = np.frombuffer(block, "<u4", len(block) // 16 * 4)[::4].max(initial=0)
        if longest > size:
            raise DamagedFile(
                f"damaged: a string or an image declares {longest:,} bytes, more than the file has."
            )


def check_type(encoded: bytes) -> None:
    """Refuse a type of variable length that is neither a sequence nor a string, on which HDF5 crashes."""
    if encoded[2] & 15 == 9 and encoded[3] & 15 > 1:
        raise DamagedFile("damaged: a string or an image has an impossible type.")


@functools.lru_cache(maxsize=8)
def _check(path: str, size: int, changed: int) -> None:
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
