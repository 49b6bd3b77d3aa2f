"""Saving a PyTorch buffer."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank.checkpoint import writing
from replaybank.checkpoint.files import PIECE_BYTES
from replaybank.checkpoint.manifest import Description
from replaybank.core.arguments import Progress
from replaybank.core.nesting import map_leaves
from replaybank.core.records import Tree
from replaybank.device.checkpoint.saving import StoreToSave
from replaybank.device.store.format import Store
from replaybank.torch.dtypes import to_numpy
from replaybank.torch.module import BufferModule


def on_device(store: Store, arrays: Tree) -> Tree:
    return map_leaves(lambda array: store.xp.asarray("checkpoint", array), arrays)


def read_with(store: Store, function: Callable[..., Tree], *arrays: Tree) -> Tree:
    """Call `function(store, *arrays)`, with NumPy arrays in and out."""
    return map_leaves(
        lambda tensor: to_numpy("checkpoint", tensor), function(store, *on_device(store, arrays))
    )


class _NoSteps:
    """What is saved of a buffer that has no layout yet. It is never asked for steps."""

    batch_bytes = PIECE_BYTES

    def __init__(self, buffer: BufferModule, **rest: Any) -> None:
        none = np.zeros(buffer._config.envs, np.int64)
        self.buffer = Description(buffer._kind, buffer._config, None, none, none, none, none, **rest)


def save(buffer: BufferModule, path: Any, progress: Progress | None) -> None:
    # Reading the counter also waits for the writes on this thread's stream. Other threads then read the tables.
    store, generator = buffer._store, buffer._random_count() % 2**64
    rest: dict[str, Any] = {"generator": generator, "metadata": buffer._metadata, "doubt": buffer._doubt}
    if store is None:
        writing.save(path, _NoSteps(buffer, **rest), progress)  # type: ignore[arg-type]
        return
    read = functools.partial(read_with, store)
    writing.save(path, StoreToSave(buffer._kind, store.format, read, **rest), progress)
