"""Input checks that never wait for a device, and that `torch.compile` can trace.

What shapes and dtypes tell is refused at the call. Values are checked too where that costs no wait: in NumPy arrays,
numbers and CPU tensors, outside a compiled function.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from replaybank.core import ages, arguments, layout, leaves
from replaybank.core.ids import batch_shape, stacked_ids
from replaybank.core.leaves import Field, Shape, cast_rule, check_shape
from replaybank.core.records import Tree
from replaybank.device.store.format import Format
from replaybank.torch.backend import TorchBackend
from replaybank.torch.dtypes import described, from_numpy, numpy_dtype, to_numpy, torch_dtype

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, which has no types of its own and so would hide a signature from editors."""
    return torch.compiler.disable(function)


class Expected(NamedTuple):
    """A `Field` with PyTorch's dtype."""

    path: str
    shape: Shape
    dtype: torch.dtype
    role: Any = "data"

    @classmethod
    def of(cls, field: Field) -> "Expected":
        return cls(field.path, field.shape, torch_dtype(field.path, field.dtype), field.role)

    def field(self) -> Field:
        return Field(self.path, self.shape, numpy_dtype(self.path, self.dtype), self.role)


MASK, PRIORITY, PRIORITIES = map(Expected.of, (leaves.MASK, leaves.PRIORITY, leaves.PRIORITIES))


def conform(xp: TorchBackend, expected: Expected, value: Any, lead: Shape, hint: str = "") -> Tensor:
    """Check an input. Return it on the device, in the field's dtype and of shape `lead + expected.shape`."""
    if not isinstance(value, Tensor):
        return _conform_other(xp, expected, value, lead, hint)
    if value.requires_grad:
        value = value.detach()
    if value.shape != lead + expected.shape or value.dtype != expected.dtype:
        value = _convert(expected, value, lead, hint)
    if expected.dtype.is_complex:
        value = value.resolve_conj()
    return value if value.device == xp.device else value.to(xp.device)


def _conform_other(xp: TorchBackend, expected: Expected, value: Any, lead: Shape, hint: str) -> Tensor:
    if value is False and expected.role == "optional flag":
        return xp.constant(False, torch.bool).expand(lead)
    if type(value) in _NUMBERS and expected.role == "one for all":
        return xp.full(lead, value, expected.dtype)
    if isinstance(value, list | tuple) and value and all(isinstance(entry, Tensor) for entry in value):
        if all(entry.shape == value[0].shape for entry in value):
            return conform(xp, expected, torch.stack(list(value)), lead, hint)
    elif is_dynamo_compiling():
        if type(value) not in _NUMBERS:
            return conform(xp, expected, torch.as_tensor(value), lead, hint)
        if not lead + expected.shape and _rule(_NUMBERS[type(value)], expected) != "never":
            return xp.full((), value, expected.dtype)
    return _from_host(xp, expected, value, lead, hint)


@torch.compiler.disable
def _from_host(xp: TorchBackend, expected: Expected, value: Any, lead: Shape, hint: str) -> Tensor:
    array = leaves.conform(expected.field(), value, lead, hint)
    if type(value) in _NUMBERS and not array.shape and array.dtype.kind != "u":
        # A fill does not wait for the device, as a copy from the host would.
        return xp.full((), array.item(), expected.dtype)
    return from_numpy(expected.path, array).to(xp.device)


def _rule(dtype: torch.dtype, expected: Expected) -> str:
    return _cast_rule(expected.path, dtype, expected.dtype, expected.role)


@torch.compiler.assume_constant_result
def _cast_rule(path: str, source: torch.dtype, target: torch.dtype, role: str) -> str:
    return cast_rule(numpy_dtype(path, source), numpy_dtype(path, target), role)


def _convert(expected: Expected, value: Tensor, lead: Shape, hint: str) -> Tensor:
    """Bring a tensor to the field's shape and dtype, or refuse it."""
    shape, rule = lead + expected.shape, _rule(value.dtype, expected)
    spreads = leaves.may_spread(expected.role, tuple(value.shape), value.dtype == torch.bool, lead)
    if spreads and expected.role == "one for all":
        value, spreads = value.expand(shape), False
    if (rule == "if it fits" or spreads) and value.is_cpu and not is_dynamo_compiling():
        array = leaves.conform(expected.field(), to_numpy(expected.path, value), lead, hint)
        return from_numpy(expected.path, array)
    is_column = value.shape == (*lead, 1) and not expected.shape and expected.role not in ("data", "mask")
    unseen = rule == "if it fits" and not expected.role.endswith("flag")
    if (value.shape != shape and not is_column) or rule == "never" or unseen:
        _refuse(expected, value, lead, hint, unseen)
    return value.reshape(shape).to(expected.dtype)


@torch.compiler.disable
def _refuse(expected: Expected, value: Tensor, lead: Shape, hint: str, unseen: bool) -> None:
    came = numpy_dtype(expected.path, value.dtype)
    check_shape(expected.field(), tuple(value.shape), came, lead, hint)
    reason = "Its values cannot be checked to fit without waiting for the device: cast it first."
    raise leaves.wrong_dtype(expected.field(), came, reason if unseen else "")


def time_length(expected: Expected, leaf: Any, hint: str) -> int:
    """Return the length of the first axis of a leaf given to `extend`."""
    if isinstance(leaf, list | tuple):
        return len(leaf)
    if shape := getattr(leaf, "shape", None):
        return shape[0]
    return layout.time_length(expected.field(), described(expected.path, leaf)[0], hint)


def check_ids(xp: TorchBackend, ids: Any, width: int = 2) -> Tensor:
    if isinstance(ids, list | tuple):
        even = ids and all(isinstance(entry, Tensor) and entry.shape == ids[0].shape for entry in ids)
        ids = torch.stack(list(ids)) if even else stacked_ids(ids)
    if isinstance(ids, Tensor) and ids.dtype == torch.int32 and ids.shape[-1:] == (width,):
        return ids if ids.device == xp.device else ids.to(xp.device)
    lead = batch_shape(described("ids", ids)[0], width)
    return conform(xp, Expected("ids", (width,), torch.int32), ids, lead)


def integers(device: torch.device | None, name: str, value: Any) -> Tensor:
    """Return integers of any shape as int64 on the device. One that is too large for that becomes negative."""
    if type(value) is int and abs(value) < 2**63:
        return torch.full((), value, dtype=torch.int64, device=device)  # A copy from the host would wait.
    if not isinstance(value, Tensor):
        value = (
            torch.as_tensor(value) if is_dynamo_compiling() else from_numpy(name, ages.integers(name, value))
        )
    if value.dtype.is_floating_point or value.dtype.is_complex or value.dtype == torch.bool:
        raise ages.not_integers(name, value.dtype)
    return value.to(device, torch.int64)


def check_update_mask(xp: TorchBackend, mask: Any, ids: Tensor) -> Tensor | None:
    """Check the mask of an update, which has a flag for each id or one for the whole call."""
    if mask is None:
        return None
    scalar = not isinstance(mask, list | tuple) and getattr(mask, "ndim", 0) == 0
    lead = () if scalar else tuple(ids.shape[:-1])
    return conform(xp, MASK, mask, lead, "Give one for each id, or one for the call.")


def fraction(xp: TorchBackend, name: str, value: Any) -> Any:
    """Return a number in 0..1, or a scalar tensor. Its value is checked only if that needs no wait."""
    if not isinstance(value, Tensor):
        return arguments.fraction(name, value)
    if value.ndim:
        came = leaves.array_type(numpy_dtype(name, value.dtype), tuple(value.shape))
        raise ValueError(f"{name}: expected a scalar, got {came}.")
    if value.is_cpu and not is_dynamo_compiling():
        arguments.fraction(name, value.item())
    return value.detach().to(xp.device, torch.float32)


def split(format: Format, tree: Tree) -> list[Any]:
    """Like `Layout.split`, which `torch.compile` cannot trace."""
    found: dict[int, Any] = {}
    if is_dynamo_compiling() and _find_leaves(format.nesting.numbers, tree, found):
        return [found[number] for number in range(len(found))]
    return format.layout.split(tree)


def split_update(format: Format, values: Tree, reward: Any, action: Tree, terminated: Any) -> dict[int, Any]:
    """Like `Layout.split_update`, which `torch.compile` cannot trace."""
    found: dict[int, Any] = {}
    if is_dynamo_compiling():
        numbers = format.nesting.numbers
        places = (numbers.extras, numbers.reward, numbers.action) if format.depth else (numbers, None, None)
        fits = _find_leaves(places, (values, reward, action), found, partial=True)
        if fits and (found if terminated is None else format.depth):
            return found
    return format.layout.split_update(values, reward, action, terminated)


def _find_leaves(numbers: Tree, value: Any, found: dict[int, Any], partial: bool = False) -> bool:
    """Note the leaves of `value` under the numbers that `numbers` has in their places. `partial` allows gaps.

    Return False where the layout must decide: for a structure that differs, and for a container of the user's.
    """
    if value is None:
        return partial or numbers is None
    if type(numbers) is int:
        found[numbers] = value
        return True
    if isinstance(numbers, dict) and isinstance(value, Mapping):
        keys = list(value.keys())
        if not all(key in numbers for key in keys) or (len(keys) < len(numbers) and not partial):
            return False
        return all(_find_leaves(numbers[key], value[key], found, partial) for key in keys)
    if isinstance(numbers, tuple | list) and isinstance(value, tuple | list) and len(value) == len(numbers):
        if hasattr(numbers, "_fields") and getattr(value, "_fields", None) != numbers._fields:
            return False
        return all(
            _find_leaves(own, entry, found, partial) for own, entry in zip(numbers, value, strict=True)
        )
    return False
