"""The steps files of a buffer with `compress=`, which hold their blocks compressed by Zstandard.

Such a file is a row of *parts*. Each is a prefix that gives its sizes, and then one Zstandard frame. The prefix
lets a reader pass over a part, and bounds what it unpacks. It is itself a frame of the kind that Zstandard skips,
so any decoder turns the whole array into the bytes that the index's offsets count.
"""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.checkpoint import files
from replaybank.checkpoint.files import ArrayFile, damaged
from replaybank.core.errors import needs_extra
from replaybank.core.memory import machine_memory

MOST_PART_BYTES = 1 << 22
MOST_RATIO = 1 << 15
"""Zstandard needs at least 4 bytes for every 128 KiB, so no file unpacks to more than this many times its size."""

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
    """Return an empty array. With compression, the size of a file no longer shows that its blocks fit in memory."""
    if (available := machine_memory()) is not None and nbytes > available:
        raise files.CheckpointError(
            f"{path}: expected blocks that fit in {available:,} bytes of memory, got {nbytes:,} bytes. It is "
            "damaged, or needs a larger machine."
        )
    return np.empty(nbytes, np.uint8)


class UnpackingStream:
    """Like `files.CheckedStream`, for the unpacked bytes. Only the parts that a read touches are unpacked."""

    def __init__(self, folder: Path, file: ArrayFile) -> None:
        self.path, self._file, self._stored = folder / file.name, file, files.CheckedStream(folder, file)
        self._zstandard = _zstandard()
        self._decompressor = self._zstandard.ZstdDecompressor()
        # The current part: where its frame lies in the file, and which of the unpacked bytes it holds.
        self._frame, self._holds = range(0), range(0)
        self._unpacked: np.ndarray | None = None

    def __enter__(self) -> "UnpackingStream":
        self._stored.__enter__()
        return self

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a range of the unpacked bytes that lies past the last one."""
        out, position = room_for_blocks(self.path, stop - start), start
        while position < stop:
            while position >= self._holds.stop:
                self._next_part()
            if self._unpacked is None:
                self._unpacked = self._unpack()
            piece = self._unpacked[position - self._holds.start : stop - self._holds.start]
            out[position - start :][: len(piece)] = piece
            position += len(piece)
        return out

    def _next_part(self) -> None:
        start = self._frame.stop + _PREFIX.size
        if start > self._file.length:
            raise self._wrong_sizes()
        mark, size, raw_size = _PREFIX.unpack(self._stored.read(self._frame.stop, start).data)
        self._frame, self._unpacked = range(start, start + size), None
        self._holds = range(self._holds.stop, self._holds.stop + raw_size)
        if (
            mark != _SKIPPABLE
            or not 0 < raw_size <= min(MOST_PART_BYTES, MOST_RATIO * size)
            or self._frame.stop > self._file.length
            or self._holds.stop > self._file.block_bytes
        ):
            raise self._wrong_sizes()

    def _unpack(self) -> np.ndarray:
        frame = self._stored.read(self._frame.start, self._frame.stop).data
        try:
            # The decoder allocates as much as the frame declares, and refuses a frame that holds more or less.
            if self._zstandard.frame_content_size(frame) != len(self._holds):
                raise self._wrong_sizes()
            return np.frombuffer(self._decompressor.decompress(frame, allow_extra_data=False), np.uint8)
        except self._zstandard.ZstdError as error:
            raise damaged(self.path, f"a part of it cannot be unpacked ({error})") from None

    def _wrong_sizes(self) -> files.CheckpointError:
        return damaged(self.path, "the sizes of its compressed parts do not agree with the manifest")

    def __exit__(self, kind: Any, *_: Any) -> None:
        try:
            while kind is None and self._frame.stop < self._file.length:
                self._next_part()
            if kind is None and self._holds.stop != self._file.block_bytes:
                raise self._wrong_sizes()
        except BaseException as error:
            kind = type(error)
            raise
        finally:
            self._stored.__exit__(kind)


def open_steps(folder: Path, file: ArrayFile) -> files.CheckedStream | UnpackingStream:
    """Return a stream of the blocks in a steps file, compressed or not."""
    return (files.CheckedStream if file.raw_length is None else UnpackingStream)(folder, file)


def read_ranges(
    folder: Path, file: ArrayFile, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray
) -> None:
    """Like `files.read_ranges`, for a steps file that may be compressed."""
    if file.raw_length is None:
        files.read_ranges(folder, file, starts, lengths, out)
        return
    with UnpackingStream(folder, file) as stream:
        ranges = zip(starts.tolist(), lengths.tolist(), strict=True)
        np.concatenate([stream.read(start, start + length) for start, length in ranges], out=out)
