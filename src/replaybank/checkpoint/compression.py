"""The steps files of a buffer with `compress=`, which hold their blocks compressed by Zstandard.

Such a file is a row of *parts*. Each is a prefix that gives its sizes, and then one Zstandard frame. The prefix
lets a reader pass over a part, and bounds what it unpacks. It is itself a frame of the kind that Zstandard skips,
so any decoder turns the whole array into the bytes that the index's offsets count.
"""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.checkpoint import files
from replaybank.checkpoint.files import ArrayFile, ReadRange, damaged
from replaybank.core.errors import needs_extra
from replaybank.core.memory import machine_memory

MOST_PART_BYTES = 1 << 22
MOST_RATIO = 1 << 15
"""Zstandard needs at least 4 bytes for every 128 KiB, so no file unpacks to more than this many times its size."""

_WRONG_SIZES = "the sizes of its compressed parts do not agree with the manifest"
_LEVEL = 1
_SKIPPABLE = struct.pack("<II", 0x184D2A50, 8)
_PREFIX = struct.Struct("<8sII")  # `_SKIPPABLE`, the bytes of the frame, and the bytes that it unpacks to.


def _zstandard() -> Any:
    with needs_extra("compress", "A compressed checkpoint"):
        import zstandard
    return zstandard


def write_steps(folder: Path, pieces: Iterable[np.ndarray]) -> ArrayFile:
    """Like `files.write_array`, for a compressed steps file."""
    compressor, raw_length = _zstandard().ZstdCompressor(_LEVEL), 0

    def parts() -> Iterator[np.ndarray]:
        nonlocal raw_length
        for piece in pieces:
            raw_length += len(piece)
            for start in range(0, len(piece), MOST_PART_BYTES):
                raw = piece[start : start + MOST_PART_BYTES]
                frame = compressor.compress(raw.data)
                yield np.frombuffer(_PREFIX.pack(_SKIPPABLE, len(frame), len(raw)) + frame, np.uint8)

    file = files.write_array(folder, "steps", parts())
    return file._replace(raw_length=raw_length)


def room_for_blocks(path: Path, nbytes: int) -> np.ndarray:
    """Return an empty array. A small compressed file may claim blocks that do not fit in memory."""
    if (available := machine_memory()) is not None and nbytes > available:
        raise files.CheckpointError(
            f"{path}: expected blocks that fit in {available:,} bytes of memory, got {nbytes:,} bytes. It is "
            "damaged, or needs a larger machine."
        )
    return np.empty(nbytes, np.uint8)


def _parts(path: Path, file: ArrayFile, read: ReadRange) -> Iterator[tuple[range, Callable[[], np.ndarray]]]:
    """Yield for each part which of the unpacked bytes it holds, and a function that returns them."""
    library = _zstandard()
    decompress = library.ZstdDecompressor().decompress

    def unpack() -> np.ndarray:
        data = read(frame.start, frame.stop).data
        try:
            # The decoder allocates as much as the frame declares, and refuses a frame that holds more or less.
            if library.frame_content_size(data) != len(held):
                raise damaged(path, _WRONG_SIZES)
            return np.frombuffer(decompress(data, allow_extra_data=False), np.uint8)
        except library.ZstdError as error:
            raise damaged(path, f"a part of it cannot be unpacked ({error})") from None

    frame = held = range(0)
    while (start := frame.stop + _PREFIX.size) <= file.length:
        mark, size, raw_size = _PREFIX.unpack(read(frame.stop, start).data)
        frame, held = range(start, start + size), range(held.stop, held.stop + raw_size)
        is_sound = mark == _SKIPPABLE and 0 < raw_size <= min(MOST_PART_BYTES, MOST_RATIO * size)
        if not is_sound or frame.stop > file.length or held.stop > file.block_bytes:
            raise damaged(path, _WRONG_SIZES)
        yield held, functools.cache(unpack)
    if (frame.stop, held.stop) != (file.length, file.block_bytes):
        raise damaged(path, _WRONG_SIZES)


@contextmanager
def open_compressed(folder: Path, file: ArrayFile) -> Iterator[ReadRange]:
    """Like `files.open_array`, for the unpacked bytes. Only the parts that a read touches are unpacked."""
    path, held = folder / file.name, range(0)
    unpack: Callable[[], np.ndarray]

    def read(start: int, stop: int) -> np.ndarray:
        nonlocal held, unpack
        out, position = room_for_blocks(path, stop - start), start
        while position < stop:
            while position >= held.stop:
                held, unpack = next(parts)
            piece = unpack()[position - held.start : stop - held.start]
            out[position - start :][: len(piece)] = piece
            position += len(piece)
        return out

    with files.open_array(folder, file) as read_stored:
        parts = _parts(path, file, read_stored)
        yield read
        for _ in parts:  # Checks the sizes of the parts that no read reached.
            pass
