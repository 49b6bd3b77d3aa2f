"""Crossing between NumPy's dtypes and arrays, in which layouts and checkpoints are stated, and PyTorch's."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
import torch

from replaybank.core.layout import flatten
from replaybank.core.leaves import kind_of
from replaybank.core.records import Tree

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The dtype in which the bits of an element of each size are moved and compared."""


def torch_dtype(path: str, dtype: np.dtype) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"{path}: expected a dtype that PyTorch has, got {dtype}. Cast it first.")
    return found


@functools.cache
def numpy_dtype(path: str, dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    found = getattr(np, name + "_" * (name == "bool"), None) or getattr(ml_dtypes, name, None)
    if found is None or not kind_of(np.dtype(found)):
        raise TypeError(
            f"{path}: expected a tensor of numbers that NumPy has too, got {dtype}. Cast it first."
        )
    return np.dtype(found)


def from_numpy(path: str, array: np.ndarray) -> torch.Tensor:
    """Return a CPU tensor, which shares the array's memory if it can."""
    dtype, flags = array.dtype, array.flags
    regular = all(step >= 0 and step % dtype.itemsize == 0 for step in array.strides)
    if not (regular and flags.writeable and flags.aligned and dtype.isnative):
        array = array.astype(dtype if dtype.isnative else dtype.newbyteorder("="), order="C")
    wanted = torch_dtype(path, dtype)
    if dtype.kind in "bc":
        return torch.from_numpy(array)
    # As integers, because PyTorch takes neither the floats of ml_dtypes nor all of NumPy's names for an integer.
    return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(wanted)


def to_numpy(path: str, tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's values on the host. This waits for its device."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        return tensor.numpy()
    return tensor.view(INTEGERS[tensor.itemsize]).numpy().view(numpy_dtype(path, tensor.dtype))


def described(name: str, tree: Tree) -> tuple[Tree, torch.device | None]:
    """Replace the tensors of an example or a write by arrays of their shapes and dtypes, without reading them.

    Also return their device: of several, one that is not the CPU.
    """

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        devices.append(leaf.device)
        return np.broadcast_to(np.zeros((), numpy_dtype(name, leaf.dtype)), tuple(leaf.shape))

    devices: list[torch.device] = []
    leaves, structure = flatten(tree)
    tree = structure.unflatten([stand_in(leaf) for leaf in leaves])
    return tree, min(devices, key=lambda device: device.type == "cpu", default=None)
