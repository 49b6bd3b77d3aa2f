"""A buffer's tensors: making them, moving them and naming them."""

from collections.abc import Mapping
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


def with_tensors(store: Store, xp: TorchBackend, tensors: Mapping[str, Tensor]) -> Store:
    """Return a store like this one, with another backend and these tensors, named as by `named_tensors`."""
    arrays: dict[str, Any] = {"xp": xp}
    for name in ARRAYS:
        value = getattr(store, name)
        if isinstance(value, tuple):
            arrays[name] = tuple(tensors[f"{name}_{number}"] for number in range(len(value)))
        elif value is not None:
            arrays[name] = tensors[name]
    return replace(store, **arrays)


def count_bytes(store: Store) -> int:
    return sum(tensor.nbytes for tensor in named_tensors(store).values())


def outline(format: Format) -> Store:
    """Return a store on the `meta` device, which has shapes and no memory."""
    return calls.allocate(TorchBackend(torch.device("meta")), format)


@torch.inference_mode(False)
def allocate(format: Format, device: torch.device) -> Store:
    """Make an empty store, or refuse one that is too large."""
    available = machine_memory() if device.type == "cpu" else None
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        available = torch.cuda.mem_get_info(device)[0] + unused
    require_storage(format, count_bytes(outline(format)), available, f"memory on {device}")
    return calls.allocate(TorchBackend(device), format)


def moved(store: Store, device: torch.device) -> Store:
    new = allocate(store.format, device)
    if not store.head.is_meta:
        for target, source in zip(named_tensors(new).values(), named_tensors(store).values(), strict=True):
            target.copy_(source)
    return new
