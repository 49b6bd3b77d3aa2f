"""A buffer's tensors: making them, moving them and naming them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from replaybank.core.config import Config
from replaybank.core.layout import Layout
from replaybank.core.memory import machine_memory
from replaybank.device import calls
from replaybank.device.samplers import make_sampler
from replaybank.device.store.format import Format, Store
from replaybank.device.store.room import require_storage
from replaybank.torch.backend import TorchBackend
from replaybank.torch.packing import Packing

ARRAYS = tuple(name for name in Store.__match_args__ if name not in ("xp", "format"))


def make_format(config: Config, layout: Layout, episodic: bool) -> Format:
    return Format(config, layout, episodic, Packing, make_sampler(config))


def named_tensors(store: Store) -> dict[str, Tensor]:
    named = {}
    for name in ARRAYS:
        value = getattr(store, name)
        if isinstance(value, tuple):
            named.update({f"{name}_{number}": table for number, table in enumerate(value)})
        elif value is not None:
            named[name] = value
    return named


def count_bytes(store: Store) -> int:
    return sum(tensor.nbytes for tensor in named_tensors(store).values())


def outline(format: Format) -> Store:
    """Return a store on the `meta` device, which has shapes and no memory."""
    return calls.allocate(TorchBackend(torch.device("meta")), format)


def allocate(format: Format, device: torch.device) -> Store:
    """Make an empty store, or refuse one that is too large. Call this outside `inference_mode`."""
    _require_room(outline(format), device)
    store = calls.allocate(TorchBackend(device), format)
    for tensor in named_tensors(store).values():
        pin_address(tensor)
    return store


def from_tensors(format: Format, device: torch.device, tensor_for: Callable[[str], Tensor]) -> Store:
    """Make a store of the tensors that `tensor_for` gives for the names of `named_tensors`."""
    return with_tensors(outline(format), TorchBackend(device), lambda name: pin_address(tensor_for(name)))


def with_tensors(store: Store, xp: TorchBackend, tensor_for: Callable[[str], Tensor]) -> Store:
    """Return a store like this one, with another backend and the tensors that `tensor_for` gives."""
    arrays: dict[str, Any] = {"xp": xp}
    for name in ARRAYS:
        value = getattr(store, name)
        if isinstance(value, tuple):
            arrays[name] = tuple(tensor_for(f"{name}_{number}") for number in range(len(value)))
        elif value is not None:
            arrays[name] = tensor_for(name)
    return replace(store, **arrays)


def moved(store: Store, device: torch.device) -> Store:
    if store.head.is_meta:
        return allocate(store.format, device)
    _require_room(store, device)
    tensors = named_tensors(store)
    return from_tensors(store.format, device, lambda name: tensors[name].to(device))


def pin_address(tensor: Tensor) -> Tensor:
    """Let the CUDA graphs of `torch.compile` write to this tensor where it lies, as to a module's registered buffers.

    A replay buffer registers none: `half()` would cast them, and `DistributedDataParallel` would give every rank
    those of rank 0.
    """
    torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


def _require_room(store: Store, device: torch.device) -> None:
    available = None
    if device.type == "cpu":
        available = machine_memory()
    elif device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        available = torch.cuda.mem_get_info(device)[0] + unused
    require_storage(store.format, count_bytes(store), available, f"memory on {device}")
