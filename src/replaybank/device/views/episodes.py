"""Whole episodes. Their number and lengths depend on the data, so the device only reads and the host lists them."""

import math
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from replaybank.core.episodes import Episodes, list_episodes, whole_episodes
from replaybank.core.ids import NULL, from_words, stored_ids, to_words
from replaybank.core.records import Array
from replaybank.device.store import episodes, reading, ring
from replaybank.device.store.format import Store

Read = Callable[..., Any]
"""`read(function, ids)` calls `function(store, ids)` on the device, with NumPy arrays in and out."""

_FEWEST_IDS: Final = 1024
_MOST_IDS: Final = 1 << 18
"""How many ids are read at a time, which bounds the memory that a list takes on the device."""


def _read_ends(store: Store, ids: Array) -> list[Array]:
    format, numbers = store.format, [reading.DONE]
    if format.depth:
        numbers += [format.at.reward[0], format.at.terminated[0]]
    found = reading.read_fields(store, ring.locate(store, ids), numbers)
    return [found[number] for number in numbers]


def _read_extents(store: Store, ids: Array) -> list[Array]:
    place = ring.locate(store, ids)
    return [place.ok, episodes.behind(store, place), episodes.ahead(store, place)]


def _read_padded(read: Read, function: Read, ids: np.ndarray) -> list[np.ndarray]:
    """Read in pieces of a power of two of ids, so that JAX compiles only a few times as a buffer fills."""
    size = min(max(_FEWEST_IDS, 1 << (len(ids) - 1).bit_length()), _MOST_IDS)
    padded = np.full(size * max(1, math.ceil(len(ids) / size)), NULL, np.int64)
    padded[: len(ids)] = ids
    pieces = [read(function, to_words(piece)) for piece in padded.reshape(-1, size)]
    return [np.concatenate(parts)[: len(ids)] for parts in zip(*pieces, strict=True)]


def stored_episodes(read: Read, heads: np.ndarray, sizes: np.ndarray) -> Episodes[np.ndarray]:
    """List the episodes, given each env's next id and how many steps it holds."""
    ids = stored_ids(heads, sizes)
    return list_episodes(ids, sizes, *_read_padded(read, _read_ends, ids))


def episode_ids(read: Read, start: np.ndarray) -> np.ndarray:
    ids = from_words(start).reshape(-1)
    return whole_episodes(ids, *_read_padded(read, _read_extents, ids))
