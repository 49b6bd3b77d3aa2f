"""Compressing bytes, and keeping the results: in memory, in the cells of a mapped file, or in shared memory."""

from typing import Any

import numpy as np

from replaybank.core.errors import needs_extra
from replaybank.host.store.storage import Memory

_LEVEL = 1  # Higher levels are slower, and make Atari frames only 3% smaller.
_QUICK_LEVEL = -1  # It does no Huffman coding, and so builds no table for that on each read.
_BYTES_OBJECT = 40  # What Python needs for a `bytes` besides its data.


class Codec:
    """zstd. One thread at a time may use an instance."""

    def __init__(self) -> None:
        with needs_extra("compress", "compress="):
            import zstandard
        self.compress = zstandard.ZstdCompressor(_LEVEL).compress
        self._compress_quickly = zstandard.ZstdCompressor(_QUICK_LEVEL).compress
        self._decompress, self._library = zstandard.ZstdDecompressor().decompress, zstandard

    def compress_group(self, frames: Any) -> bytes:
        """Like `compress`, but frames that are mostly repeats, as in games, take a tenth more and unpack sooner."""
        packed = self._compress_quickly(frames)
        return packed if 10 * len(packed) < len(frames) else self.compress(frames)

    def decompress(self, data: Any, nbytes: int) -> bytes:
        """Undo `compress`. Raise `ValueError` unless that gives `nbytes`, before any larger allocation."""
        try:
            if self._library.frame_content_size(data) == nbytes:
                return self._decompress(data)
        except self._library.ZstdError:
            pass
        raise ValueError("Compressed data is damaged.")


class MemoryBlobs:
    """Keeps runs of bytes. `put` gives a token, which is here a copy of the bytes."""

    nbytes = 0

    def __init__(self, storage: Memory) -> None:
        self._growth = storage.growth

    def put(self, data: Any) -> bytes:
        self._growth.take(len(data) + _BYTES_OBJECT)
        # A copy, since the codec shrinks its result in place, which leaves holes in the heap that are seldom reused.
        token = bytes(memoryview(data))
        self.nbytes += len(token) + _BYTES_OBJECT
        return token

    def get(self, token: bytes, length: int) -> bytes:
        return token

    def free(self, token: bytes) -> None:
        self.nbytes -= len(token) + _BYTES_OBJECT
        self._growth.taken -= len(token) + _BYTES_OBJECT


class FileBlobs(MemoryBlobs):
    """Keeps each run in cells of one size, so that any freed cell can be used again. A token lists its cells."""

    def __init__(self, storage: Memory, cell_bytes: int, raw_bytes: int) -> None:
        self._storage, self._cell_bytes = storage, cell_bytes
        self._segments: list[memoryview] = []
        self._total, self._raw_cells = 0, raw_bytes // cell_bytes
        self._free = bytearray()  # Of each free cell, its segment and its number there, as two int32.

    def _cell(self, segment: int, number: int) -> memoryview:
        return self._segments[segment][number * self._cell_bytes : (number + 1) * self._cell_bytes]

    def put(self, data: Any) -> bytes:
        data, size = memoryview(data), self._cell_bytes
        count = -(-len(data) // size)
        if len(self._free) < 8 * count:
            # Grow by an eighth, since a process may have only so many maps. Grow by less near `raw_bytes`, which is
            # all that data needs even if it does not compress.
            near_raw = abs(self._raw_cells - self._total) + self._total // 400
            self._grow(max(count, min(self._total // 8, near_raw)))
        token = bytes(self._free[-8 * count :])
        del self._free[-8 * count :]
        for start, cell in zip(range(0, len(data), size), _cells(token), strict=True):
            piece = data[start : start + size]
            self._cell(*cell)[: len(piece)] = piece
        return token

    def _grow(self, count: int) -> None:
        self._segments.append(self._storage.add_segment("compressed", count * self._cell_bytes).data)
        cells = np.stack([np.full(count, len(self._segments) - 1), np.arange(count)], axis=1)
        self._total += count
        self.nbytes += count * (self._cell_bytes + 8)
        self._free += cells.astype(np.int32).tobytes()

    def get(self, token: bytes, length: int) -> bytes:
        return b"".join([self._cell(*cell) for cell in _cells(token)])[:length]

    def free(self, token: bytes) -> None:
        self._free += token


class SharedBlobs:
    """Keeps each run at the end of a `sharing.memory.SharedMemory`, for good. A token is its offset."""

    def __init__(self, storage: Any) -> None:
        self.get, self._storage, self.nbytes = storage.read, storage, 0

    def put(self, data: Any) -> int:
        nbytes = memoryview(data).nbytes
        if not self._storage.on_disk:
            self._storage.growth.take(nbytes)
        self.nbytes += nbytes
        return self._storage.append(data)

    def free(self, token: int) -> None:
        pass


def _cells(token: bytes) -> list[list[int]]:
    return np.frombuffer(token, np.int32).reshape(-1, 2).tolist()
