"""Eager calls of a buffer on a CPU run through NumPy, on the memory of its tensors.

An add and a draw are about ninety small operations. In PyTorch each costs several times what it does in NumPy, which
made the two calls half as fast as TorchRL's. The engine, the data and the numbers drawn are the same either way.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybank.core.cursors import Cursor
from replaybank.core.nesting import map_leaves
from replaybank.core.records import Record
from replaybank.device.store.format import Format, Store
from replaybank.torch.changes import Changes
from replaybank.torch.numpy_backend import NumpyBackend, NumpyPacking
from replaybank.torch.random import Random
from replaybank.torch.storage import named_tensors


def _as_numpy(value: Any) -> Any:
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(map(_as_numpy, value))
    if kind is dict:
        return {key: _as_numpy(entry) for key, entry in value.items()}
    if kind is Cursor:
        return map_leaves(_as_numpy, value)
    return value.numpy(force=value.is_neg()) if issubclass(kind, Tensor) else value


def _as_tensors(value: Any) -> Any:
    if type(value) is np.ndarray:
        return torch.from_numpy(value)
    if isinstance(value, Record):  # `map_leaves` would do, in twice the time.
        kind: Any = type(value)
        return kind(*[_as_tensors(getattr(value, name)) for name in kind.__match_args__])
    return map_leaves(torch.from_numpy, value)


class NumpyView:
    """A store and its random counter, seen as NumPy arrays."""

    def __init__(self, store: Store, counter: Tensor) -> None:
        old = store.format
        format = Format(old.config, old.layout, old.episodic, NumpyPacking, old.sampler)
        arrays = {name: _as_numpy(value) for name, value in vars(store).items()}
        self._store = Store(**{**arrays, "xp": NumpyBackend(counter.device), "format": format})
        self._counter = counter.numpy()
        self._tensors = [counter, *named_tensors(store).values()]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    @staticmethod
    def suits(store: Store) -> bool:
        """Whether the store is on a CPU, with fields that are real numbers kept in their own dtypes."""
        format: Any = store.format
        kept = format.rows.keeps_dtypes and (not format.depth or format.frames.keeps_dtypes)
        real = all(field.dtype.kind != "c" for field in format.inputs)
        return type(store.head) is Tensor and store.head.is_cpu and kept and real

    def is_current(self) -> bool:
        """False once a tensor's data has moved, as `torch.multiprocessing` makes it do when it shares one."""
        return list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def change(self, changes: Changes, function: Callable[..., None], *args: Any) -> None:
        with np.errstate(all="ignore"):  # As in PyTorch, an overflow or a NaN is no warning.
            changes.make(self._store, function, *map(_as_numpy, args))

    def read(self, function: Callable[..., Any], *args: Any) -> Any:
        with np.errstate(all="ignore"):
            return _as_tensors(function(self._store, *map(_as_numpy, args)))

    def draw(self, function: Callable[..., Any], *args: Any) -> Any:
        random = Random(self._store.xp, self._counter)
        record = self.read(function, random, *args)
        random.finish()
        return record
