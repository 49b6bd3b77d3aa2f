"""The operations of `Arrays` on PyTorch tensors. None goes through NumPy, and none waits for a CUDA device."""

from collections import deque
from typing import Any

import numpy as np

from replaybank.core.errors import needs_extra
from replaybank.core.leaves import Shape, to_numpy
from replaybank.core.records import Array
from replaybank.integrations.gymnasium.arrays import Arrays

with needs_extra("torch", "Stepper(device=...)"):
    import torch

    from replaybank.integrations.torch import to_torch


class Tensors(Arrays):
    """Works on tensors of one device."""

    def __init__(self, device: Any) -> None:
        try:
            self.device = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"device: expected a PyTorch device, got {device!r}: {error}") from None
        self._on_the_way: deque[tuple[torch.Tensor, torch.cuda.Event]] = deque()

    def read(self, path: str, value: Any) -> Array:
        if not isinstance(value, torch.Tensor):
            return to_torch(to_numpy(path, value).copy(), self.device)
        if value.is_cpu:
            return to_torch(value.detach().clone(), self.device)
        return value.detach().to(self.device, copy=True)

    def copy(self, array: Array) -> Array:
        return array.clone()

    def cast(self, array: Array, dtype: np.dtype) -> Array:
        return array.to(getattr(torch, dtype.name))

    def is_integer(self, array: Array) -> bool:
        return not (array.is_floating_point() or array.is_complex())

    def is_uint8(self, array: Array) -> bool:
        return array.dtype == torch.uint8

    def zeros(self, shape: Shape, like: Array) -> Array:
        return like.new_zeros(shape)

    def flags(self, shape: Shape, value: bool) -> Array:
        return torch.full(shape, value, device=self.device)

    def rows(self, chosen: Array, new: Array, old: Array) -> Array:
        return torch.where(chosen.to(old.device).reshape(-1, *[1] * (old.ndim - 1)), new, old)

    def as_dtype_of(self, array: Array, other: Array) -> Array:
        return array.to(other.dtype)

    def may_have_any(self, flags: Array) -> bool:
        return True

    def known_outside(self, array: Array, low: Any, high: Any) -> bool:
        return array.is_cpu and bool(((array < torch.tensor(low)) | (array > torch.tensor(high))).any())

    def first_set(self, flags: Array | None) -> int | None:
        if flags is not None and flags.is_cuda:
            # Reading the flags now would wait for the simulator. Start a copy, and read it once it has arrived.
            copy = flags.to("cpu", non_blocking=True)
            self._on_the_way.append((copy, torch.cuda.current_stream(flags.device).record_event()))
        elif flags is not None and not flags.is_meta and flags.any():
            return int(flags.nonzero()[0])
        while self._on_the_way and self._on_the_way[0][1].query():
            arrived = self._on_the_way.popleft()[0]
            if arrived.any():
                self._on_the_way.clear()
                return int(arrived.nonzero()[0])
        return None
