"""Batches as PyTorch tensors, and a buffer as an `IterableDataset`."""

import hashlib
import inspect
import threading
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, overload

import numpy as np
import optree

from replaybank.core.arguments import whole_number
from replaybank.core.errors import needs_extra
from replaybank.core.hints import Seed
from replaybank.core.ids import NULL, to_words
from replaybank.core.layout import flatten
from replaybank.core.leaves import to_numpy
from replaybank.core.mixture import MixedBatch, MixedChunks, MixedTransitions, MixedWindows
from replaybank.core.options import Prioritized
from replaybank.core.records import (
    NAMESPACE,
    Batch,
    Chunks,
    Transitions,
    Tree,
    Windows,
    register_with_frameworks,
)
from replaybank.core.rollout import Rollout
from replaybank.core.seeds import process_rank, state_for_rank
from replaybank.host.buffer import Buffer, engine_of
from replaybank.host.mixture import Mixture
from replaybank.host.prefetch import PrefetchThread
from replaybank.host.replay import ReplayBuffer
from replaybank.host.samplers.making import generator_state
from replaybank.host.views import outputs

with needs_extra("torch", "replaybank.integrations.torch"):
    import torch
    from torch.utils.data import IterableDataset, get_worker_info

from replaybank.integrations.cuda_copies import copy_beside_learner
from replaybank.integrations.passes import Passes, Position, worker_share
from replaybank.integrations.worker_copies import WorkerCopies

register_with_frameworks()

__all__ = ["ReplayDataset", "to_torch"]

_PINNED_FOR = ("cuda", "xpu")
_MOST = 2**63 - 1  # Seeds and epochs are shared with workers as int64.
_PROBES = 32
_JOINED_BYTES = 1 << 18
_ALIGNMENT = 64  # In bytes, as of a new tensor. Views of another dtype, and some kernels, need aligned data.
_MISMATCH = {
    "replacement": "expected a position saved with replacement={}, got one with {}.",
    "batch_size": "expected a position saved with batch_size={}, got one with {}.",
    "buffers": "expected a position saved with {} buffers, got one with {}.",
    "world_size": "expected a position saved with {} ranks, got one with {}.",
    "steps": "expected a position in this dataset of {} steps, got one in another dataset of {}.",
    "checksum": "expected a position in this dataset, got one in another that has as many steps but other values.",
    "workers": "expected a position saved with {} DataLoader workers, got one with {}.",
    "seed": "expected this rank's position, got that of a rank with another seed. Give all ranks one seed=.",
}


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
    leaves, structure = optree.tree_flatten(batch, namespace=NAMESPACE)
    if set(map(type, leaves)) != {np.ndarray}:
        leaves, structure = flatten(batch)  # Slower, but it knows lists of numbers and JAX's containers.
    try:
        tensors = [_tensor("batch", leaf) for leaf in leaves]
    except TypeError:
        # Paths are slow to work out, so they are only made for the message.
        for accessor, leaf in zip(structure.accessors(), leaves, strict=True):
            _tensor(accessor.codify("batch"), leaf)
        raise
    if device is None:
        return structure.unflatten(tensors)
    if device.type == "cuda" and isinstance(thread := threading.current_thread(), PrefetchThread):
        return structure.unflatten(copy_beside_learner(tensors, device, thread))
    return structure.unflatten([_moved(each, device) for each in tensors])


def _tensor(path: str, leaf: Any) -> torch.Tensor:
    if type(leaf) is not np.ndarray and isinstance(leaf, torch.Tensor):
        return leaf
    array = to_numpy(path, leaf)
    try:
        return torch.from_numpy(array if array.flags.behaved else array.copy())
    except ValueError:  # PyTorch takes neither its strides nor another byte order.
        return _tensor(path, array.astype(array.dtype.newbyteorder("="), order="C"))
    except TypeError:
        if (dtype := array.dtype).type.__module__ != "ml_dtypes" or not hasattr(torch, dtype.name):
            raise TypeError(
                f"{path}: expected a dtype that PyTorch has, got {dtype}. Cast it first."
            ) from None
        return _tensor(path, array.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.name))


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type in _PINNED_FOR and tensor.is_cpu:
        # PyTorch does not reuse a pinned block before the copy from it has finished.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _in_few_storages(batch: Tree) -> Tree:
    """Make the small tensors of each dtype views of one. A worker takes a fixed time to send each storage."""
    tensors, structure = optree.tree_flatten(batch, namespace=NAMESPACE)
    for dtype in {tensor.dtype for tensor in tensors}:
        small = {i: x for i, x in enumerate(tensors) if x.dtype == dtype and x.nbytes <= _JOINED_BYTES}
        if len(small) > 1:
            lengths = [(x.nbytes + -x.nbytes % _ALIGNMENT) // dtype.itemsize for x in small.values()]
            pieces = torch.zeros(sum(lengths), dtype=dtype, device="cpu").split(lengths)
            for (i, tensor), piece in zip(small.items(), pieces, strict=True):
                tensors[i] = piece[: tensor.numel()].view(tensor.shape).copy_(tensor)
    return structure.unflatten(tensors)


class ReplayDataset(IterableDataset):
    """Yields whole batches of tensors from a host buffer. Give the `DataLoader` `batch_size=None`.

    Each `DataLoader` worker draws numbers of its own. Unless the buffer is shared, a worker reads a copy, and
    raises an error once the main process has changed the buffer. Each pass that is begun is the next epoch.

    Args:
        buffer: A host buffer or `Mixture`.
        batch_size: The rows in each batch.
        num_batches: How many batches one pass has, over all workers. By default it never ends.
        replacement: If False, a pass is an epoch: each step that `margin`, `boundaries` and the sampler's period
            allow comes once, in random order, unless it was excluded before the epoch began. The steps are
            divided among workers and ranks.
        seed: With the epoch it fixes the batches, whatever the number of workers. By default an epoch's order
            follows from the buffer's seed, and draws with replacement use the buffer's own generator.
        rank: For epochs: this process's number. The default is that in `torch.distributed`.
        world_size: For epochs: among how many processes the steps are divided. They must hold equal buffers.
        **options: For the buffer's `sample`. With `offsets=` they go to `sample_chunks`, and with `length=` a
            `ReplayBuffer` gives windows.
    """

    _epochs: "_Epochs | None" = None
    _has_seed = False

    def __init__(
        self,
        buffer: Buffer | Mixture,
        batch_size: int,
        num_batches: int | None = None,
        *,
        replacement: bool = True,
        seed: Seed = None,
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
        engine, self._has_seed = engine_of(first), seed is not None
        if seed is None and not engine.has_seed and self._epochs is not None and self._epochs.world_size > 1:
            seed = 0  # Ranks with one seed can all resume from the position that one of them saved.
        number = engine.generator.state if seed is None else generator_state(seed)
        self._passes = Passes(Position(number & _MOST, 0))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_copies" not in state:  # Pickled before release 0.3.0
            self._copies, old = WorkerCopies(self._members()), vars(self._epochs or self)
            self._passes = Passes(Position(old.get("seed", 0) & _MOST, old.get("epoch", 0)))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, also in persistent workers. A position loaded within that epoch is kept."""
        epoch, upcoming = whole_number("epoch", epoch, 0, _MOST), self._passes.upcoming()
        self._passes.move(upcoming if epoch == upcoming.epoch else Position(upcoming.seed, epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch given, as JSON values. `"epoch"` is the epoch that it is in.

        With workers, save the state of a torchdata `StatefulDataLoader`, which calls this in each of them.
        """
        worker = get_worker_info()
        state = {**self._passes.position()._asdict(), "workers": 0 if worker is None else worker.num_workers}
        if self._epochs is not None:
            return {**state, "rank": self._epochs.rank, **self._setting(self._passes.current is not None)}
        generators = [engine_of(member).generator.state for member in self._members()]
        return {**state, "rank": process_rank(), "generators": generators, **self._setting()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with the saved seed.

        Raises:
            ValueError: It was saved with other data, or another batch size or number of ranks or workers.
        """
        setting, worker = self._setting(), get_worker_info()
        needed = {*Position._fields, "workers", "rank", "replacement"}
        if not isinstance(state, Mapping) or not needed <= state.keys():
            came = f"the keys {list(state)}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
            raise ValueError(f"state: expected what a ReplayDataset's state_dict() gave, got {came}.")
        if state["workers"]:  # The main process's position suits any number of workers.
            setting["workers"] = 0 if worker is None else worker.num_workers
        if self._epochs is not None and state["rank"] != self._epochs.rank:
            setting["seed"] = self._passes.upcoming().seed
        for name, own in setting.items():
            if state.get(name) != own:
                raise ValueError(
                    f"state: {_MISMATCH[name].format(own, state.get(name))} To begin the saved epoch anew, call "
                    f"set_epoch({state['epoch']}) instead."
                )
        saved = Position(*(whole_number(f"state[{key!r}]", state[key], 0, _MOST) for key in Position._fields))
        self._passes.move(saved.after(-worker_share()[0]) if state["workers"] else saved)
        if self._epochs is None and not self._has_seed:
            for member, generator in zip(self._members(), state["generators"], strict=True):
                engine_of(member).generator.state = state_for_rank(generator, state["rank"])
            self._resumed_in_worker = worker is not None

    def _setting(self, in_pass: bool = False) -> dict[str, Any]:
        """Return the values that must be equal where a position is saved and where it is loaded."""
        setting = {"replacement": self._epochs is None, "batch_size": self.batch_size}
        if self._epochs is None:  # No checksum: with replacement, the buffer may be written to all the time.
            return {**setting, "buffers": len(self._members())}
        return {**setting, "world_size": self._epochs.world_size, **self._epochs.fingerprint(in_pass)}

    def __len__(self) -> int:
        if self._epochs is not None:
            return self._epochs.count(len(self._epochs.allowed_ids()))
        if self.num_batches is None:
            raise TypeError("A ReplayDataset without num_batches has no length.")
        return self.num_batches

    def __iter__(self) -> Iterator[Any]:
        start, worker = self._passes.upcoming(), get_worker_info()
        if self._epochs is not None:
            self._epochs.probed = None  # The buffer may have changed since the last pass.
        if worker is None:
            # Loaders and trainers make iterators that they never use, so the pass begins with its first batch.
            self._passes.current = start
            return self._pass(None)
        self._passes.begin(start)  # Every worker must count the pass, even if it is asked for no batch.
        if not vars(self).pop("_resumed_in_worker", False):
            for number, member in enumerate(self._members()):
                # Each pass draws anew: a new worker has a new seed, and a persistent one's generator has moved on.
                member.reseed([engine_of(member).generator.state, worker.seed, number])
        return self._pass(start)

    def _pass(self, start: Position | None) -> Iterator[Any]:
        check = self._copies.check if get_worker_info() is not None else lambda: None
        check()  # An outdated copy may have no batch to give.
        if start is None:
            self._passes.begin(start := self._passes.upcoming())
        first, stride = worker_share()
        at = start.after(first)
        batches = (
            self._drawn(at, stride) if self._epochs is None else self._in_order(self._epochs, at, stride)
        )
        for batch in self._delivered(batches):
            self._passes.current = at = at.after(stride)
            yield batch
            check()
        self._passes.end(start)

    def _delivered(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Turn the buffer's batches into the caller's. A subclass may read ahead without moving the position."""
        tensors = map(to_torch, batches)
        return tensors if get_worker_info() is None else map(_in_few_storages, tensors)

    def _in_order(self, epochs: "_Epochs", at: Position, stride: int) -> Iterator[Any]:
        get = getattr(self.buffer, self._method.replace("sample", "get"))
        options = {name: value for name, value in self.options.items() if name != "margin"}
        if isinstance(self._members()[0].sampler, Prioritized) and options.get("beta") is None:
            options["beta"] = 0.0  # No priority chose these steps, so there is no bias to correct.
        for ids in epochs.batches(at, stride):
            yield get(to_words(ids), **options)

    def _drawn(self, at: Position, stride: int) -> Iterator[Any]:
        sample, rank = getattr(self.buffer, self._method), process_rank()
        generators = [engine_of(member).generator for member in self._members() if self._has_seed]
        for number in range(at.batch, _MOST if self.num_batches is None else self.num_batches, stride):
            # With a seed, each batch has numbers of its own, and the buffers get their generators back.
            own = [generator.state for generator in generators]
            try:
                for member, generator in enumerate(generators):
                    name = str([at.seed, at.epoch, number, rank, member]).encode()
                    generator.state = int.from_bytes(hashlib.blake2b(name, digest_size=8).digest())
                batch = sample(self.batch_size, **self.options)
            finally:
                for generator, state in zip(generators, own, strict=True):
                    generator.state = state
            yield batch

    def _members(self) -> tuple[Buffer, ...]:
        return self.buffer.buffers if isinstance(self.buffer, Mixture) else (self.buffer,)


class _Epochs:
    """Divides a dataset's allowed steps among ranks, batches and workers, none of which talk to each other.

    A rank's part depends only on the epoch, so that ranks agree on it even if their seeds differ.
    """

    probed: tuple[int, np.ndarray] | None = None  # The pass's count of steps, and the ids for its checksum.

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
        self.buffer, self.batch_size = buffer, dataset.batch_size
        self.starts = engine_of(buffer).config.starts(
            options.get("length"), options.get("boundaries", "cross"), options.get("margin")
        )

    def allowed_ids(self) -> np.ndarray:
        return engine_of(self.buffer).allowed_ids(self.starts, self.buffer.sampler.period)

    def count(self, steps: int) -> int:
        """Return the batches of a pass. All ranks have as many, or one would wait for the others for ever."""
        return -(-steps // (self.world_size * self.batch_size))

    def fingerprint(self, in_pass: bool) -> dict[str, int]:
        """Tell this data from other data, by the number of steps and the values of a few. It reads no frame."""
        steps, probes = self.probed if in_pass and self.probed else self._probe(self.allowed_ids())
        engine, arrays = engine_of(self.buffer), []
        if steps:
            fields = engine.opened().row_format.layout.fields
            small = tuple(number for number, field in enumerate(fields) if len(field.shape) < 2)
            with engine.lock.to_read():
                arrays = engine.reader(outputs.numbered(small)).read(probes)
        return {"steps": steps, "checksum": zlib.crc32(b"".join(array.tobytes() for array in arrays))}

    @staticmethod
    def _probe(ids: np.ndarray) -> tuple[int, np.ndarray]:
        return len(ids), ids[np.linspace(0, len(ids) - 1, min(len(ids), _PROBES), dtype=int)]

    def batches(self, at: Position, stride: int) -> Iterator[np.ndarray]:
        """Yield the ids of every `stride`th batch of this rank's part of an epoch, from a position on."""
        ids = self.allowed_ids()
        count, self.probed = self.count(len(ids)), self._probe(ids)
        if self.world_size > 1:
            np.random.default_rng(at.epoch).shuffle(ids)
            ids = ids[self.rank :: self.world_size].copy()
        np.random.default_rng([at.seed, at.epoch]).shuffle(ids)
        # A rank may have a step fewer than another. If its last batch would be empty, it takes a step of the previous.
        numbers = np.arange(count + 1)
        edges = np.clip(len(ids) - count + numbers, 0, numbers * self.batch_size)
        for number in range(at.batch, count, stride):
            batch = ids[edges[number] : edges[number + 1]]
            yield batch if len(batch) else np.full(1, NULL, np.int64)
