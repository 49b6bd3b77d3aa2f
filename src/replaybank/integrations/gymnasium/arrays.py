"""Operations that work alike on NumPy arrays and PyTorch tensors. None waits for a CUDA device.

A `device` of None stands for NumPy. PyTorch is imported only once tensors are in use.
"""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import optree

from replaybank.core.errors import needs_extra
from replaybank.core.leaves import Shape, kind_of, to_numpy
from replaybank.core.records import Array, Tree


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def checked_device(device: Any) -> Any:
    with needs_extra("torch", "Stepper(device=...)"):
        import torch
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device: expected a PyTorch device, got {device!r}: {error}") from None


def as_tensors(tree: Tree, device: Any) -> Tree:
    if device is None:
        return tree
    from replaybank.integrations.torch import to_torch

    return to_torch(tree, device)


def read(path: str, value: Any, device: Any = None) -> Array:
    """Copy a value of the env's or the caller's, which either may overwrite later."""
    if device is None or not is_tensor(value):
        return as_tensors(to_numpy(path, value).copy(), device)
    if value.is_cpu:
        return as_tensors(value.detach().clone(), device)
    return value.detach().to(device, copy=True)


def each(function: Callable[[Array], Array], tree: Tree) -> Tree:
    """Like `tree_map`, and quicker for a tree that is one array."""
    return function(tree) if type(tree) is np.ndarray else optree.tree_map(function, tree)


def copied(tree: Tree) -> Tree:
    return each(lambda leaf: leaf.clone() if is_tensor(leaf) else leaf.copy(), tree)


def cast(array: Array, dtype: Any) -> Array:
    """Give an array a NumPy dtype, or a tensor a dtype of either kind."""
    if not is_tensor(array):
        return array.astype(dtype, copy=False)
    return array.to(getattr(sys.modules["torch"], dtype.name) if isinstance(dtype, np.dtype) else dtype)


def is_integer(array: Array) -> bool:
    """Booleans count as integers."""
    if is_tensor(array):
        return not (array.is_floating_point() or array.is_complex())
    return kind_of(array.dtype) in ("b", "i")


def flags(shape: Shape, value: bool, device: Any) -> Array:
    if device is None:
        return np.ones(shape, bool) if value else np.zeros(shape, bool)
    return sys.modules["torch"].full(shape, value, device=device)


def rows(chosen: Array, new: Array, old: Array) -> Array:
    """Take the `chosen` envs' rows from `new`, and the others from `old`."""
    chosen = chosen.reshape(-1, *[1] * (old.ndim - 1))
    return new.where(chosen.to(old.device), old) if is_tensor(old) else np.where(chosen, new, old)


def known_outside(array: Array, low: Any, high: Any) -> bool:
    """True if an entry is outside `low..high`, provided that this can be seen without waiting for a device."""
    if is_tensor(array):
        tensor = sys.modules["torch"].tensor
        return array.is_cpu and bool(((array < tensor(low)) | (array > tensor(high))).any())
    if not array.ndim:
        return not low <= array.item() <= high
    return bool(np.count_nonzero((array < low) | (array > high)))


def first_set(flags: Array, on_the_way: deque[Any]) -> int | None:
    """Return the number of an env whose flag is set.

    Reading flags on CUDA would wait for the simulator. So their copy goes into `on_the_way`, and a later call reads it.
    """
    if getattr(flags, "is_cuda", False):
        stream = sys.modules["torch"].cuda.current_stream(flags.device)
        on_the_way.append((flags.to("cpu", non_blocking=True), stream.record_event()))
    elif flags is not None and not getattr(flags, "is_meta", False) and flags.any():
        return flags.tolist().index(True)
    while on_the_way and on_the_way[0][1].query():
        if (arrived := on_the_way.popleft()[0]).any():
            on_the_way.clear()
            return arrived.tolist().index(True)
    return None
