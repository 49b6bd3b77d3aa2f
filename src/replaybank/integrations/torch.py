"""Batches as PyTorch tensors, and a buffer as an `IterableDataset`."""

import inspect
import itertools
import threading
from collections.abc import Iterator
from typing import Any, TypeAlias, overload

import numpy as np

from replaybank.core.arguments import whole_number
from replaybank.core.errors import needs_extra
from replaybank.core.ids import NULL, to_words
from replaybank.core.layout import flatten
from replaybank.core.leaves import to_numpy
from replaybank.core.mixture import MixedBatch, MixedChunks, MixedTransitions, MixedWindows
from replaybank.core.options import Prioritized
from replaybank.core.records import Batch, Chunks, Transitions, Tree, Windows, register_with_frameworks
from replaybank.core.rollout import Rollout
from replaybank.host.buffer import Buffer, engine_of
from replaybank.host.mixture import Mixture
from replaybank.host.prefetch import PrefetchThread
from replaybank.host.replay import ReplayBuffer

with needs_extra("torch", "replaybank.integrations.torch"):
    import torch
    from torch.utils.data import IterableDataset, get_worker_info

from replaybank.integrations.cuda_copies import copy_beside_learner
from replaybank.integrations.worker_copies import WorkerCopies

register_with_frameworks()

__all__ = ["ReplayDataset", "to_torch"]

_PINNED_FOR = ("cuda", "xpu")


_Device: TypeAlias = torch.device | str | int | None


@overload
def to_torch(batch: MixedBatch, device: _Device = None) -> MixedBatch[torch.Tensor]: ...
@overload
def to_torch(batch: MixedChunks, device: _Device = None) -> MixedChunks[torch.Tensor]: ...
@overload
def to_torch(batch: MixedTransitions, device: _Device = None) -> MixedTransitions[torch.Tensor]: ...
@overload
def to_torch(batch: MixedWindows, device: _Device = None) -> MixedWindows[torch.Tensor]: ...
@overload
def to_torch(batch: Batch, device: _Device = None) -> Batch[torch.Tensor]: ...
@overload
def to_torch(batch: Transitions, device: _Device = None) -> Transitions[torch.Tensor]: ...
@overload
def to_torch(batch: Windows, device: _Device = None) -> Windows[torch.Tensor]: ...
@overload
def to_torch(batch: Chunks, device: _Device = None) -> Chunks[torch.Tensor]: ...
@overload
def to_torch(batch: Rollout, device: _Device = None) -> Rollout[torch.Tensor]: ...
@overload
def to_torch(batch: Tree, device: _Device = None) -> Tree: ...
def to_torch(batch: Tree, device: torch.device | str | int | None = None) -> Tree:
    """Return a batch, or any tree of arrays, with tensors for leaves. Structure and dtypes are kept.

    Args:
        batch: A record or a tree, of NumPy arrays, JAX arrays, tensors or numbers.
        device: Where to put it. On the CPU, the default, a tensor shares memory with its array, unless that
            is read-only. A GPU gets it through pinned memory, and the call does not wait for the copy. Within
            `prefetch`, a copy to CUDA runs on a stream of its own, beside the learner's kernels.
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
    thread = threading.current_thread()
    if isinstance(thread, PrefetchThread) and device is not None and device.type == "cuda":
        return structure.unflatten(copy_beside_learner(tensors, device, thread))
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

    Each `DataLoader` worker draws numbers of its own. Unless the buffer is shared, a worker reads a copy, and
    raises an error once the main process has changed the buffer.

    Args:
        buffer: A host buffer or `Mixture`.
        batch_size: The rows in each batch.
        num_batches: How many batches one pass has, over all workers. By default it never ends.
        replacement: If False, a pass is an epoch: each step that `margin`, `boundaries` and the sampler's period
            allow comes once, in random order. The steps are divided among workers and ranks.
        rank: For epochs: this process's number. The default is that in `torch.distributed`.
        world_size: For epochs: among how many processes the steps are divided. They must hold equal buffers.
        **options: For the buffer's `sample`. With `offsets=` they go to `sample_chunks`, and with `length=` a
            `ReplayBuffer` gives windows.
    """

    _epochs: "_Epochs | None" = None

    def __init__(
        self,
        buffer: Buffer | Mixture,
        batch_size: int,
        num_batches: int | None = None,
        *,
        replacement: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(buffer, Buffer | Mixture):
            came = f"{type(buffer).__module__}.{type(buffer).__name__}"
            raise TypeError(f"buffer: expected a host replay buffer or Mixture, got a {came}.")
        self.buffer, self.options = buffer, options
        self.batch_size = whole_number("batch_size", batch_size)
        self.num_batches = None if num_batches is None else whole_number("num_batches", num_batches, 0)
        self._copies = WorkerCopies(self._members())
        first = self._members()[0]
        windows = isinstance(first, ReplayBuffer) and "length" in options
        self._method = (
            "sample_chunks" if "offsets" in options else "sample_sequences" if windows else "sample"
        )
        if not hasattr(first, self._method):
            raise TypeError("offsets: expected a buffer that has episodes, got an ItemBuffer.")
        try:
            inspect.signature(getattr(first, self._method)).bind(batch_size, **options)
        except TypeError as error:
            raise TypeError(
                f"options: expected those of {type(first).__name__}.{self._method}: {error}."
            ) from None
        if not replacement:
            self._epochs = _Epochs(self, rank, world_size)
        elif (rank, world_size) != (None, None):
            raise ValueError(
                "rank, world_size: expected only with replacement=False. For independent draws, give each rank's "
                "buffer its own seed."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_copies" not in state:  # Pickled before release 0.3.0
            self._copies = WorkerCopies(self._members())

    def set_epoch(self, epoch: int) -> None:
        """Divide the steps among the ranks anew. Give every rank the same number. The order changes without it."""
        if self._epochs is not None:
            self._epochs.epoch = whole_number("epoch", epoch, 0)

    def __len__(self) -> int:
        if self._epochs is not None:
            return self._epochs.count(len(self._epochs.allowed_ids()))
        if self.num_batches is None:
            raise TypeError("A ReplayDataset without num_batches has no length.")
        return self.num_batches

    def __iter__(self) -> Iterator[Any]:
        check = self._copies.check if get_worker_info() is not None else lambda: None
        check()  # An outdated copy may have no batch to give.
        for batch in self._batches():
            yield to_torch(batch)
            check()

    def _batches(self) -> Iterator[Any]:
        worker, first, stride, loader_seed = get_worker_info(), 0, 1, 0
        if worker is not None:
            first, stride, loader_seed = worker.id, worker.num_workers, worker.seed - worker.id
            for number, member in enumerate(self._members()):
                # The worker's seed is new in each pass, unless it persists: then its generator has moved on.
                member.reseed([engine_of(member).generator.state, worker.seed, number])
        if self._epochs is not None:
            get = getattr(self.buffer, self._method.replace("sample", "get"))
            options = {name: value for name, value in self.options.items() if name != "margin"}
            if isinstance(self._members()[0].sampler, Prioritized) and options.get("beta") is None:
                options["beta"] = 0.0  # No priority chose these steps, so there is no bias to correct.
            for ids in self._epochs.batches(loader_seed, first, stride):
                yield get(to_words(ids), **options)
            return
        sample = getattr(self.buffer, self._method)
        for _ in itertools.count() if self.num_batches is None else range(first, self.num_batches, stride):
            yield sample(self.batch_size, **self.options)

    def _members(self) -> tuple[Buffer, ...]:
        return self.buffer.buffers if isinstance(self.buffer, Mixture) else (self.buffer,)


class _Epochs:
    """Divides a dataset's allowed steps among ranks, batches and workers, none of which talk to each other.

    A rank's part depends only on `epoch`, so that all ranks agree on it. Its order depends on seeds that all the
    rank's workers share, and is new in each pass.
    """

    def __init__(self, dataset: ReplayDataset, rank: Any, world_size: Any) -> None:
        buffer, options = dataset.buffer, dataset.options
        if isinstance(buffer, Mixture):
            raise ValueError(
                "replacement: expected True for a Mixture, whose shares cannot hold if each step comes once. "
                "Make a dataset for each of its buffers."
            )
        if dataset.num_batches is not None:
            raise ValueError(
                "num_batches: expected None with replacement=False, where the steps set the length."
            )
        if (rank is None) != (world_size is None):
            raise ValueError("rank, world_size: expected both or neither, got one.")
        if rank is None:
            joined = torch.distributed.is_available() and torch.distributed.is_initialized()
            rank, world_size = (
                (torch.distributed.get_rank(), torch.distributed.get_world_size()) if joined else (0, 1)
            )
        self.world_size = whole_number("world_size", world_size)
        self.rank = whole_number("rank", rank, 0, self.world_size - 1)
        self.buffer, self.batch_size, self.epoch, self.passes = buffer, dataset.batch_size, 0, 0
        engine = engine_of(buffer)
        self.seed = engine.generator.state
        self.starts = engine.config.starts(
            options.get("length"), options.get("boundaries", "cross"), options.get("margin")
        )

    def allowed_ids(self) -> np.ndarray:
        return engine_of(self.buffer).allowed_ids(self.starts, self.buffer.sampler.period)

    def count(self, steps: int) -> int:
        """Return the batches of a pass. All ranks have as many, or one would wait for the others for ever."""
        return -(-steps // (self.world_size * self.batch_size))

    def batches(self, loader_seed: int, first: int, stride: int) -> Iterator[np.ndarray]:
        """Yield the ids of every `stride`th batch of this rank's next pass."""
        ids = self.allowed_ids()
        count, self.passes = self.count(len(ids)), self.passes + 1
        if self.world_size > 1:
            ids = np.random.default_rng(self.epoch).permutation(ids)[self.rank :: self.world_size]
        ids = np.random.default_rng([self.seed, loader_seed, self.epoch, self.passes]).permutation(ids)
        # A rank may have one step fewer than another. If that leaves none for its last batch, the one before gives one.
        numbers = np.arange(count + 1)
        edges = np.clip(len(ids) - count + numbers, 0, numbers * self.batch_size)
        for number in range(first, count, stride):
            batch = ids[edges[number] : edges[number + 1]]
            yield batch if len(batch) else np.full(1, NULL, np.int64)
