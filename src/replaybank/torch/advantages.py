"""Advantages and value targets of trajectories of tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from replaybank.core import advantages
from replaybank.core.advantages import HINT, any_of, ceiling, double_spans, estimate, series_shape
from replaybank.core.arguments import fraction
from replaybank.core.leaves import describe
from replaybank.torch.backend import TorchBackend
from replaybank.torch.dtypes import INTEGERS
from replaybank.torch.inputs import MASK, Expected, conform

_FLAGS = (Expected.of(advantages.TERMINATED), Expected.of(advantages.TRUNCATED), MASK)
_NUMBERS = {
    dtype: tuple(map(Expected.of, advantages.number_fields(numpy_dtype)))
    for dtype, numpy_dtype in ((torch.float32, advantages.FLOAT32), (torch.float64, advantages.FLOAT64))
}

_WIDE = 256
"""From this many numbers in a row on, a CPU is faster with a loop over time than with doubling."""


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor | None = None,
    *,
    gamma: float | Tensor,
    gae_lambda: float | Tensor,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `advantage` and `returns` as `replaybank.gae` does, on the tensors' device and without waiting for it.

    `gamma` and `gae_lambda` may be scalar tensors. The results are targets, so no gradient flows through them.
    """
    arrays = _checked((reward, value, next_value), (terminated, truncated, mask))
    scalar = partial(_scalar, arrays[0])
    return estimate(_Operations, _traces, [scalar("gamma", gamma), scalar("gae_lambda", gae_lambda)], arrays)


def vtrace(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    log_ratio: Tensor,
    terminated: Tensor,
    truncated: Tensor | None = None,
    *,
    gamma: float | Tensor,
    vtrace_lambda: float | Tensor = 1.0,
    clip_rho: float | Tensor = 1.0,
    clip_c: float | Tensor = 1.0,
    clip_pg_rho: float | Tensor = 1.0,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `advantage` and `returns` as `replaybank.vtrace` does. Device, scalars and gradients as in `gae`."""
    arrays = _checked((reward, value, next_value, log_ratio), (terminated, truncated, mask))
    scalar = partial(_scalar, arrays[0])
    constants = [
        scalar("gamma", gamma),
        scalar("vtrace_lambda", vtrace_lambda),
        scalar("clip_rho", clip_rho, ceiling),
        scalar("clip_c", clip_c, ceiling),
        scalar("clip_pg_rho", clip_pg_rho, ceiling),
    ]
    return estimate(_Operations, _traces, constants, arrays)


def _checked(numbers: tuple[Any, ...], flags: tuple[Any, Any, Any]) -> list[Any]:
    """Do what `checked_series` does, without reading a tensor and in a form that `torch.compile` can trace."""
    devices = [array.device for array in numbers + flags if isinstance(array, Tensor) and not array.is_cpu]
    xp, dtype = TorchBackend(devices[0] if devices else torch.device("cpu")), torch.float32
    for field, array in zip(_NUMBERS[dtype], numbers, strict=False):
        if isinstance(array, Tensor):
            dtype = torch.float64 if array.dtype == torch.float64 else dtype
        elif describe(field.path, array)[1] == advantages.FLOAT64:
            dtype = torch.float64
    value = numbers[1]
    shape = series_shape(tuple(value.shape) if isinstance(value, Tensor) else describe("value", value)[0])
    arrays = [
        conform(xp, field, array, shape, HINT) for field, array in zip(_NUMBERS[dtype], numbers, strict=False)
    ]
    return arrays + [
        None if array is None and field.role != "flag" else conform(xp, field, array, shape, HINT)
        for field, array in zip(_FLAGS, flags, strict=True)
    ]


def _scalar(like: Tensor, name: str, value: Any, check: Callable[[str, Any], float] = fraction) -> Tensor:
    """Return a scalar in the dtype and on the device of `like`. A tensor's value is checked if that needs no wait."""
    if isinstance(value, Tensor) and not value.ndim:
        if is_dynamo_compiling() or not value.is_cpu:
            return value.detach().to(like)
        value = value.item()
    # A fill does not wait for the device, as a copy from the host would.
    return like.new_full((), check(name, value))


def _is_eager_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not is_dynamo_compiling()


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(INTEGERS[tensor.itemsize])


def _bit_mask(drop: Tensor, like: Tensor) -> Tensor:
    """Return integers as wide as the numbers of `like`, with no bit set where `drop` is True, and all elsewhere."""
    return drop.to(INTEGERS[like.itemsize]).sub_(1)


class _Operations:
    """The `xp` of `estimate`."""

    minimum, exp, concatenate, zeros_like = torch.minimum, torch.exp, torch.cat, torch.zeros_like

    @staticmethod
    def where(condition: Tensor, one: Any, other: Any) -> Tensor:
        # On a CPU, PyTorch 2.13 does not vectorise `where`: on 24 x 4,096 floats it takes 400 us, as long as all
        # the rest of `gae`. Clearing bits takes 50.
        if _is_eager_on_cpu(condition):
            for drop_if, zero, kept in ((True, one, other), (False, other, one)):
                if type(zero) is int and zero == 0:
                    bits = _bit_mask(condition if drop_if else ~condition, kept)
                    return bits.bitwise_and_(_bits(kept)).view(kept.dtype)
        return torch.where(condition, one, other)


def _traces(gain: Tensor, decay: Tensor, ends: list[Tensor]) -> Tensor:
    """Solve `trace[t] = gain[t] + decay[t] * trace[t + 1]` within each episode, for `estimate`."""
    by_loop = _is_eager_on_cpu(gain) and gain.numel() >= _WIDE * len(gain)
    return (_by_loop if by_loop else _by_doubling)(gain, decay.expand_as(gain), any_of(ends))


def _by_loop(gain: Tensor, decay: Tensor, ended: Tensor) -> Tensor:
    """Turn the gains into traces in place, last row first, with two operations for each row."""
    rows, bits, kept, factors = (
        array.unbind() for array in (gain, _bits(gain), _bit_mask(ended, gain), decay)
    )
    later = torch.empty_like(rows[0])
    later_bits = _bits(later)
    for time in reversed(range(len(rows) - 1)):
        torch.bitwise_and(bits[time + 1], kept[time], out=later_bits)
        rows[time].addcmul_(factors[time], later)
    return gain


def _by_doubling(gain: Tensor, decay: Tensor, ended: Tensor) -> Tensor:
    """Sum the traces in log2(time) turns, since a loop over time would launch kernels for every row."""

    def moved_up(array: Tensor) -> Tensor:
        return torch.cat([array[span:], torch.zeros_like(array[:span])])

    span = 1
    while span < len(gain):
        gain, decay, ended = double_spans(_Operations, moved_up, gain, decay, ended)
        span *= 2
    return gain
