"""Batches as PyTorch tensors, and a buffer as an `IterableDataset`."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaybank.core.arguments import whole_number
from replaybank.core.errors import needs_extra
from replaybank.core.layout import flatten
from replaybank.core.leaves import to_numpy
from replaybank.core.records import Tree, register_with_frameworks
from replaybank.host.buffer import Buffer, engine_of
from replaybank.host.mixture import Mixture
from replaybank.host.replay import ReplayBuffer

with needs_extra("torch", "replaybank.integrations.torch"):
    import torch
    from torch.utils.data import IterableDataset, get_worker_info

register_with_frameworks()

__all__ = ["ReplayDataset", "to_torch"]

_PINNED_FOR = ("cuda", "xpu")


def to_torch(batch: Tree, device: torch.device | str | int | None = None) -> Tree:
    """Return a batch, or any tree of arrays, with tensors for leaves. Structure and dtypes are kept.

    Args:
        batch: A record or a tree, of NumPy arrays, JAX arrays, tensors or numbers.
        device: Where to put it. On the CPU, the default, a tensor shares memory with its array, unless that
            is read-only. A GPU gets it through pinned memory, and the call does not wait for the copy.
    """
    device = None if device is None else torch.device(device)
    leaves, structure = flatten(batch)
    try:
        tensors = [_tensor("batch", leaf) for leaf in leaves]
    except TypeError:
        # Paths are slow to work out, so they are only made for the message.
        for accessor, leaf in zip(structure.accessors(), leaves, strict=True):
            _tensor(accessor.codify("batch"), leaf)
        raise
    return structure.unflatten(tensors if device is None else [_moved(each, device) for each in tensors])


def _tensor(path: str, leaf: Any) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor):
        return leaf
    array = leaf if type(leaf) is np.ndarray and leaf.dtype.kind in "biuf" else to_numpy(path, leaf)
    dtype, flags = array.dtype, array.flags
    regular = all(step >= 0 and step % dtype.itemsize == 0 for step in array.strides)
    if not (regular and flags.writeable and flags.aligned and dtype.isnative):
        array = array.astype(dtype if dtype.isnative else dtype.newbyteorder("="), order="C")
    try:
        if dtype.type.__module__ == "ml_dtypes":
            return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.name))
        return torch.from_numpy(array)
    except (AttributeError, TypeError):
        raise TypeError(f"{path}: expected a dtype that PyTorch has, got {dtype}. Cast it first.") from None


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type in _PINNED_FOR and tensor.is_cpu:
        # PyTorch does not reuse a pinned block before the copy from it has finished.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class ReplayDataset(IterableDataset):
    """Yields whole batches of tensors from a host buffer. Give the `DataLoader` `batch_size=None`.

    Each `DataLoader` worker draws numbers of its own, from a copy of the buffer as it was when the worker
    started. Without workers the buffer itself is read.

    Args:
        buffer: A host buffer or `Mixture`.
        batch_size: The rows in each batch.
        num_batches: How many batches one pass has, over all workers. By default it never ends.
        **options: For the buffer's `sample`. With `length=`, a `ReplayBuffer` gives windows.
    """

    def __init__(
        self, buffer: Buffer | Mixture, batch_size: int, num_batches: int | None = None, **options: Any
    ) -> None:
        if not isinstance(buffer, Buffer | Mixture):
            came = f"{type(buffer).__module__}.{type(buffer).__name__}"
            raise TypeError(f"buffer: expected a host replay buffer or Mixture, got a {came}.")
        self.buffer, self.options = buffer, options
        self.batch_size = whole_number("batch_size", batch_size)
        self.num_batches = None if num_batches is None else whole_number("num_batches", num_batches, 0)
        first = self._members()[0]
        windows = isinstance(first, ReplayBuffer) and "length" in options
        self._method = "sample_sequences" if windows else "sample"
        try:
            inspect.signature(getattr(first, self._method)).bind(batch_size, **options)
        except TypeError as error:
            raise TypeError(
                f"options: expected those of {type(first).__name__}.{self._method}: {error}."
            ) from None

    def __len__(self) -> int:
        if self.num_batches is None:
            raise TypeError("A ReplayDataset without num_batches has no length.")
        return self.num_batches

    def __iter__(self) -> Iterator[Any]:
        worker, first, stride = get_worker_info(), 0, 1
        if worker is not None:
            first, stride = worker.id, worker.num_workers
            for number, member in enumerate(self._members()):
                # The worker's seed is new in each pass, unless it persists: then its generator has moved on.
                member.reseed([engine_of(member).generator.state, worker.seed, number])
        sample = getattr(self.buffer, self._method)
        for _ in itertools.count() if self.num_batches is None else range(first, self.num_batches, stride):
            yield to_torch(sample(self.batch_size, **self.options))

    def _members(self) -> tuple[Buffer, ...]:
        return self.buffer.buffers if isinstance(self.buffer, Mixture) else (self.buffer,)
