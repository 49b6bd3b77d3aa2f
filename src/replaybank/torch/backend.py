"""The device engine's operations in PyTorch. `device.backend.Backend` says what each must do."""

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling  # `is_compiling` is also True while another thread compiles.

from replaybank.core import leaves
from replaybank.core.ids import NULL, env_shift
from replaybank.core.leaves import Shape
from replaybank.core.memory import machine_memory
from replaybank.device.backend import Carry, Tables
from replaybank.torch.dtypes import INTEGERS, from_numpy, numpy_dtype

_HUGE_BYTES = 4 << 20
_CACHE_LINE = 64
_MOST_CONSTANTS = 256
_LONGEST_CONSTANT = 1 << 17


@torch.compiler.assume_constant_result
def _memory_of(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return (machine_memory() if device.type == "cpu" else None) or math.inf


@torch.library.custom_op("replaybank::search", mutates_args=())
def _search_on_cpu(totals: Tensor, values: Tensor) -> Tensor:
    """Divide if the totals are evenly spaced, as those of equally full envs are. A search takes ten times as long.

    It is an operator so that compiled code can make that choice too.
    """
    if (first := int(totals[0])) > 0 and bool((totals.diff() == first).all()):
        return torch.div(values, first, rounding_mode="trunc").clamp_(0, len(totals) - 1)
    return torch.searchsorted(totals[:-1], values, right=True)


_search_on_cpu.register_fake(lambda totals, values: torch.empty_like(values))


def _is_large_on_cpu(tensor: Tensor) -> bool:
    """Whether a plain call should avoid those of PyTorch's kernels that go element by element."""
    return (
        not is_dynamo_compiling() and type(tensor) is Tensor and tensor.is_cpu and tensor.numel() >= 1 << 13
    )


class TorchBackend:
    """The operations of one buffer, on its device. Some are written a second way, which suits a compiler better.

    Attributes:
        deferred: The writes that `put` and `erase` have left to `changes.Changes`, each a function and its arguments.
        traced: The operations are being recorded for a compiled form.
    """

    int, flags = torch.int64, torch.uint8
    uint8, int32, float32, bool = torch.uint8, torch.int32, torch.float32, torch.bool
    # Each level of a tree costs several operations, and a wide level costs little more than a narrow one.
    fan = 32
    spare = 1
    traced = False

    exp = staticmethod(torch.exp)
    minimum = staticmethod(torch.clamp_max)
    maximum = staticmethod(torch.clamp_min)
    count_all = staticmethod(torch.sum)

    def __init__(self, device: torch.device) -> None:
        self.device, self._type, self.memory = device, device.type, _memory_of(device)
        self.deferred: list[tuple[Any, ...]] = []
        # Never dropped, because a CUDA graph may have been captured with their addresses.
        self._constants: dict[Any, Tensor] = {}

    def can_loop(self) -> builtins.bool:
        return not (is_dynamo_compiling() or self._type == "meta" or self._capturing())

    def _capturing(self) -> builtins.bool:
        return self._type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _kept(self, make: Callable[..., Tensor], *args: Any) -> Tensor:
        """Return `make(*args)`, which the caller must not change. Plain calls make it only once."""
        if self.traced or is_dynamo_compiling():
            return make(*args)
        if (constant := self._constants.get(args)) is None:
            constant = make(*args)
            # What a capture makes gets its values only when the graph runs. A subclass is a tracer's fake tensor.
            lasting = type(constant) is Tensor and not self._capturing()
            if lasting and len(self._constants) < _MOST_CONSTANTS and constant.numel() <= _LONGEST_CONSTANT:
                self._constants[args] = constant
        return constant

    def constant(self, value: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        """Given a Python number, an operation makes a tensor of it, which for `where` on a GPU is one more kernel."""
        return self._kept(self.full, (), value, dtype)

    def _operand(self, value: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return value if isinstance(value, Tensor) else self.constant(value, dtype)

    def arange(self, stop: Any, dtype: Any = None) -> Tensor:
        return self._kept(self._arange, stop, dtype)

    def _arange(self, stop: Any, dtype: Any) -> Tensor:
        return torch.arange(stop, dtype=dtype, device=self.device)

    def integers(self, values: tuple[Any, ...]) -> Tensor:
        return self._kept(self._integers, values)

    def _integers(self, values: tuple[Any, ...]) -> Tensor:
        # Evenly spaced values are made on the device, because a copy from the host waits for it.
        step = values[1] - values[0] if len(values) > 1 else 1
        if all(value == values[0] + step * place for place, value in enumerate(values)):
            return self.arange(len(values)) * step + values[0]
        return torch.tensor(values, device=self.device)

    def zeros(self, shape: Shape, dtype: Any) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def table(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Like `zeros`. On a CPU NumPy allocates, because it asks for huge pages, which speed up random reads."""
        nbytes = math.prod(shape) * dtype.itemsize
        if self._type != "cpu" or nbytes < _HUGE_BYTES:
            return self.zeros(shape, dtype)
        memory = np.zeros(nbytes + _CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE  # From there, a row spans as few lines as it can.
        return torch.from_numpy(
            memory[start : start + nbytes].view(numpy_dtype("table", dtype)).reshape(shape)
        )

    def full(self, shape: Shape, value: Any, dtype: Any) -> Tensor:
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def asarray(self, path: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            value = from_numpy(path, leaves.to_numpy(path, value))
        return value.detach().to(self.device)

    def astype(self, array: Tensor, dtype: Any) -> Tensor:
        return array.to(dtype=dtype)

    def where(self, condition: Tensor, one: Any, other: Any) -> Tensor:
        if not isinstance(one, Tensor):
            one = self.constant(one, other.dtype if isinstance(other, Tensor) else torch.int64)
        return torch.where(condition, one, self._operand(other, one.dtype))

    # The next five methods decide what is drawn. In float32, compiled code would round them differently, and now
    # and then draw another step.

    def log(self, array: Tensor) -> Tensor:
        return array.double().log().float()

    def expm1(self, array: Tensor) -> Tensor:
        return array.double().expm1()

    def log1p(self, array: Tensor) -> Tensor:
        return array.double().log1p()

    def power(self, array: Tensor, exponent: float) -> Tensor:
        return (array.double() ** exponent).float()

    def sum_rows(self, level: Tensor) -> Tensor:
        return level.sum(1, dtype=torch.float64).float()

    def broadcast_to(self, array: Tensor, shape: Shape) -> Tensor:
        return array if array.shape == shape else array.expand(shape)

    def concatenate(self, arrays: Sequence[Tensor], axis: Any = 0) -> Tensor:
        if (dtype := arrays[0].dtype).is_floating_point and dtype.itemsize < 4:
            # Autocast on a CPU refuses to join small floats other than its own.
            return torch.cat([array.view(INTEGERS[dtype.itemsize]) for array in arrays], axis).view(dtype)
        return torch.cat(list(arrays), axis)

    def repeat(self, array: Tensor, count: Any, axis: Any) -> Tensor:
        return array.repeat_interleave(count, axis)

    def cumsum(self, array: Tensor, axis: Any = 0, dtype: Any = None) -> Tensor:
        if axis:  # A GPU is slow along a short last axis.
            return array.swapaxes(0, axis).cumsum(0, dtype=dtype).swapaxes(0, axis)
        return array.cumsum(0, dtype=dtype)

    def cummax(self, array: Tensor) -> Tensor:
        return array.cummax(0)[0]

    def sort(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        return vector.sort(stable=True)

    def advance(self, position: Tensor, distance: Any, period: Any) -> Tensor:
        if (self.traced or is_dynamo_compiling()) and isinstance(distance, int) and distance <= period:
            return self.retreat(position, period - distance, period)
        return (position + self._operand(distance)).remainder_(self.constant(period))

    def retreat(self, position: Tensor, distance: Any, period: Any) -> Tensor:
        if self.traced or is_dynamo_compiling():
            # Operations then cost little, but a division is repeated for each element gathered.
            return torch.where(position < distance, position - distance + period, position - distance)
        return (position - self._operand(distance)).remainder_(self.constant(period))

    def add_up_to(self, count: Tensor, more: Any, most: Any) -> Tensor:
        return (count + self._operand(more)).clamp_max_(most)

    def count_on(self, count: Tensor, more: Tensor) -> Tensor:
        return count + more

    def divide(self, count: Tensor, by: Any) -> Tensor:
        return torch.div(count, self._operand(by), rounding_mode="trunc")

    def pack_flags(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.add(first, second.to(dtype=torch.uint8), alpha=2)

    # An id is one int64. Outside a compiled graph, a view of its bits costs less than arithmetic on its words.

    def next_ids(self, words: Tensor) -> Tensor:
        if self.traced or is_dynamo_compiling():
            return words[:, 1].long() * 2**32 + (words[:, 0].long() & 0xFFFFFFFF)
        return words.clone(memory_format=torch.contiguous_format).view(-1).view(torch.int64)

    def ids_after(self, next_ids: Tensor, count: Any) -> Tensor:
        return next_ids + self._operand(count)

    def ids_at(self, next_ids: Tensor, env: Tensor, age: Tensor, ok: Tensor | None) -> Tensor:
        newest = next_ids - self.constant(1)
        ids = (newest if newest.shape[0] == 1 else self.pick(newest, env)) - age
        if ok is not None:
            ids = self.where(ok, ids, NULL)
        if self.traced or is_dynamo_compiling():
            return torch.stack([ids, ids >> 32], -1).int()
        return ids.unsqueeze(-1).view(torch.int32)

    def ages_of(self, next_ids: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        ids, envs = self.next_ids(words), next_ids.shape[0]
        newest = next_ids - self.constant(1)
        if envs == 1:
            return self.arange(1), newest - ids
        env = (ids >> self.constant(env_shift(envs))).clamp_(0, envs - 1)
        return env, self.pick(newest, env) - ids

    def take(self, table: Tensor, index: Tensor) -> Tensor:
        # On a CPU `index_select` copies whole rows, and `table[index]` goes element by element.
        if index.ndim == 1:
            return table.index_select(0, index)
        return table.index_select(0, index.reshape(-1)).view(index.shape + table.shape[1:])

    pick = take

    def put(self, table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        if is_dynamo_compiling():
            return table.index_put_((index,), rows)
        if _is_large_on_cpu(rows):  # NumPy copies whole rows, in a fifth of the time or less.
            self.deferred.append((operator.setitem, table.numpy(), (index.numpy(),), rows.numpy(force=True)))
        else:
            self.deferred.append((Tensor.index_put_, table, (index,), rows))
        return table

    def erase(self, tables: Tables) -> Tables:
        if is_dynamo_compiling():
            return tuple([table.zero_() for table in tables])
        self.deferred += [(Tensor.zero_, table) for table in tables]
        return tables

    def set_at(self, array: Tensor, index: tuple[Tensor, ...], values: Tensor) -> Tensor:
        array.index_put_(index, values)
        return array

    def set_largest(self, vector: Tensor, index: Tensor, values: Tensor) -> Tensor:
        if not (self.traced or is_dynamo_compiling()):
            # Among floats of one sign, the bits as an integer grow with the distance from 0.
            bits = values.view(torch.int32)
            vector.view(torch.int32).scatter_reduce_(0, index, bits, "amax", include_self=False)
            return vector
        # Inductor would copy the whole vector for that. So find the winners in an array of the batch's size.
        group = torch.searchsorted(index.sort()[0], index)
        largest = torch.zeros_like(values).scatter_reduce(0, group, values.abs(), "amax")
        return self.set_at(vector, (index,), largest[group].copysign(values))

    def same_bits(self, one: Tensor, other: Tensor, axes: Any) -> Tensor:
        if one.is_complex():
            one, other = torch.view_as_real(one), torch.view_as_real(other)
        if one.is_floating_point():
            bits = INTEGERS[one.element_size()]
            one, other = one.view(bits), other.view(bits)
        same = one == other
        if not (inner := tuple(range(axes, same.ndim))):
            return same
        return same.view(torch.uint8).amin(inner).bool() if _is_large_on_cpu(same) else same.all(inner)

    def search(self, totals: Tensor, values: Tensor) -> Tensor:
        if self._type == "cpu" and values.numel() >= 1024:
            return _search_on_cpu(totals, values)
        return torch.searchsorted(totals[:-1], values, right=True)

    def choose_child(self, level: Tensor, node: Tensor | None, share: Tensor) -> Tensor:
        # A GPU does not sum in order. In float32, rounding could then give a chance to a child of priority 0.
        if node is None:
            running = level[0].cumsum(0, dtype=torch.float64)
            child = torch.searchsorted(running, share * running[-1:], right=True)
        else:
            running = self.take(level, node).cumsum(1, dtype=torch.float64)
            child = torch.searchsorted(running, share.unsqueeze(1) * running[:, -1:], right=True).squeeze(1)
        # The search ends past the last child only if all priorities are 0.
        return child & self.constant(self.fan - 1)

    def repeat_times(self, count: Any, step: Callable[[Carry], Carry], carry: Carry) -> Carry:
        for _ in range(count):
            carry = step(carry)
        return carry

    def repeat_while(
        self, wanted: Callable[[Carry], Any], step: Callable[[Any, Carry], Carry], carry: Carry, most: Any
    ) -> Carry:
        for turn in range(most):
            if not wanted(carry):
                break
            carry = step(turn, carry)
        return carry
