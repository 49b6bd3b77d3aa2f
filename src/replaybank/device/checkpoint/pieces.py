"""Data crosses between device and host in pieces of one size, so that JAX compiles each function once."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from replaybank.checkpoint import blocks
from replaybank.checkpoint.files import PIECE_BYTES
from replaybank.checkpoint.manifest import Description
from replaybank.core.nesting import map_leaves
from replaybank.core.records import Array, Tree
from replaybank.device.store.format import Format, Store
from replaybank.device.store.ring import Place


def batch_bytes(buffer: Description) -> int:
    """Return how much data to handle at a time. Each call has a cost, so a large buffer takes more."""
    return min(max(buffer.config.capacity * buffer.records.width // 128, PIECE_BYTES), 4 * PIECE_BYTES)


def pieces(format: Format, nbytes: int, width: int, *arrays: Tree) -> Iterator[tuple[int, Any]]:
    """Cut arrays, whose entries stand for `width` bytes each, into pieces of about `nbytes`.

    Yield each piece's length, and the piece padded with zeros. The first argument is an array, the rest any trees.
    """
    size, total = max(1, min(format.row_count, nbytes // max(width, 8))), len(arrays[0])

    def piece(start: int, array: np.ndarray) -> np.ndarray:
        padded = np.empty((size, *array.shape[1:]), array.dtype)
        padded[: total - start] = array[start : start + size]
        padded[total - start :] = 0
        return padded

    for start in range(0, total, size):
        yield min(size, total - start), map_leaves(partial(piece, start), arrays)


def envs_and_ages(buffer: Description, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the env and the age of each step of these blocks."""
    envs, steps = blocks.steps_of(table)
    return envs.astype(np.int32), (buffer.written[envs] - 1 - steps).astype(np.int32)


def place_of(store: Store, env: Array, age: Array) -> Place:
    xp = store.xp
    return Place(xp.astype(env, xp.int), xp.astype(age, xp.int), xp.full(age.shape, True, xp.bool))
