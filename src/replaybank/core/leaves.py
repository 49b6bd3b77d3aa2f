"""The rules for one array of a write: which shapes and dtypes a field takes."""

import functools
import math
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from replaybank.core.errors import needs_extra

Shape = tuple[int, ...]

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
FLOAT32 = np.dtype(np.float32)

ONE_SHAPE = (
    "A field has one shape, that of the example or first write. If its size varies, pad it to the largest "
    "and store its length or a mask beside it."
)

_FLAG_SHAPES = {
    "step.terminated": " It is one flag for each agent if the reward is a vector and the example or first write had "
    "it in the reward's shape, and otherwise one for each env.",
    "step.truncated": " It is one flag for each env, also where each agent has its own termination.",
}

_SEQUENCES = (list, tuple, deque)


class Field(NamedTuple):
    """One array of a layout, without batch, env or time axes.

    `role` says what the field takes besides an array of its own shape:

    - "data": nothing else.
    - "column": a scalar field, such as the reward, may come with a trailing axis of 1.
    - "one for all": as "column", and a single number stands for all envs and steps.
    - "flag": as "column", and the numbers 0 and 1 stand for False and True.
    - "optional flag": as "flag", and False stands for all envs and steps. So does a False for each step, which is
      what stacking steps makes of the default.
    - "mask": nothing else, and only booleans.
    """

    path: str
    shape: Shape
    dtype: np.dtype
    role: Literal["data", "column", "one for all", "flag", "optional flag", "mask"] = "data"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


MASK = Field("mask", (), BOOL, "mask")
DONE = Field("done", (), BOOL, "optional flag")
PRIORITY = Field("priority", (), FLOAT32, "one for all")
# One number for a whole batch is refused: it is far more often a loss that was averaged by mistake.
PRIORITIES = Field("priorities", (), FLOAT32, "column")


def array_type(dtype: Any, shape: Shape) -> str:
    """Name an array's type, as in `uint8[4, 84, 84]`."""
    return f"{dtype}[{', '.join(map(str, shape))}]"


@functools.cache
def kind_of(dtype: np.dtype) -> str:
    """Return "b", "i", "f" or "c" for a dtype that can be stored, and "" for any other."""
    if dtype.type.__module__ == "ml_dtypes":
        return "f" if dtype.name.startswith(("bfloat", "float8")) else ""
    if dtype.kind in "bifc":
        return dtype.kind
    return "i" if dtype.kind == "u" else ""


def to_numpy(path: str, value: Any) -> np.ndarray:
    """View or convert a concrete input as a numeric NumPy array."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if type(value) is float or type(value) is bool:
        return np.asarray(value)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.detach().cpu().resolve_conj().resolve_neg()
        if value.dtype == torch.bfloat16:
            with needs_extra("torch", "Storing bfloat16 tensors"):
                import ml_dtypes
            value = value.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    try:
        # NumPy would read a Mapping as the list of its keys, and a masked array without its mask.
        hidden = _hides_a_value(value)
        array = np.asarray(None if hidden or isinstance(value, Mapping) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _not_an_array(path, value, f" ({error})") from None
    if hidden:
        raise ValueError(
            f"{path}: expected an array of numbers, got a masked array that hides some. A buffer keeps no "
            "mask for an array: give array.filled(value), and array.mask as a field of its own if you need it."
        )
    if not kind_of(array.dtype):
        if type(value) is int:
            raise ValueError(f"{path}: expected an integer of at most 64 bits, got {value}.")
        raise _not_an_array(path, value, ".")
    return array


def _hides_a_value(value: Any) -> bool:
    """Whether `value` is a masked array with a masked entry, or a nested list that holds one."""
    masked = sys.modules.get("numpy.ma.core")
    masked_array = getattr(masked, "MaskedArray", None)
    if masked_array is None:
        return False
    if isinstance(value, _SEQUENCES):
        nested = any(issubclass(kind, (masked_array, *_SEQUENCES)) for kind in set(map(type, value)))
        return nested and any(map(_hides_a_value, value))
    return isinstance(value, masked_array) and bool(value.mask.any())


def _not_an_array(path: str, value: Any, ending: str) -> TypeError:
    if (sizes := uneven_sizes(value)) is not None:
        return TypeError(f"{path}: expected an array of numbers, got {sizes}. {ONE_SHAPE}")
    return TypeError(f"{path}: expected an array of numbers, got {_brief(value)}{ending}")


def uneven_sizes(value: Any, depth: int = 8) -> str | None:
    """For an error message, describe a nested list or object array whose entries differ in shape, or give None."""
    of_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    if not depth or not (of_objects or isinstance(value, _SEQUENCES)):
        return None
    shapes: dict[Shape, None] = {}
    for entry in value:
        if (inner := uneven_sizes(entry, depth - 1)) is not None:
            return inner
        try:
            shapes[tuple(np.shape(entry))] = None
        except (TypeError, ValueError, RuntimeError):
            return None
        if len(shapes) > 1:
            return "entries of varying size, with the shapes {} and {}".format(*map(list, shapes))
    return None


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return array_type(value.dtype, value.shape)
    return "None" if value is None else f"a {type(value).__name__}"


def describe(path: str, value: Any) -> tuple[Shape, np.dtype]:
    """Return the shape and dtype of a leaf, which may be traced or a `ShapeDtypeStruct`."""
    dtype = getattr(value, "dtype", None)
    if not (isinstance(dtype, np.dtype) and kind_of(dtype) and hasattr(value, "shape")):
        value = to_numpy(path, value)
    return tuple(value.shape), value.dtype.newbyteorder("=") if not value.dtype.isnative else value.dtype


def may_spread(role: str, shape: Shape, is_bool: bool, lead: Shape) -> bool:
    """Whether a field with this role repeats a value of this shape along the axes of `lead` that it lacks."""
    if role == "optional flag":
        return is_bool and len(shape) < len(lead) and shape == lead[: len(shape)]
    return role == "one for all" and not shape


def check_shape(field: Field, shape: Shape, dtype: Any, lead: Shape, hint: str) -> None:
    """Refuse a shape other than `lead + field.shape`, unless the field's role allows a trailing axis of 1."""
    wanted = lead + field.shape
    if shape == wanted or (shape == (*lead, 1) and not field.shape and field.role not in ("data", "mask")):
        return
    if len(shape) != len(wanted) or shape[: len(lead)] != lead:
        advice = f" {hint}" if hint else ""
        if field.path in _FLAG_SHAPES and shape[: len(lead)] == lead:
            advice += _FLAG_SHAPES[field.path]
    else:
        advice = f" {ONE_SHAPE}" if field.role == "data" else ""
    raise ValueError(
        f"{field.path}: expected {array_type(field.dtype, wanted)}, got {array_type(dtype, shape)}.{advice}"
    )


@functools.cache
def cast_rule(source: np.dtype, target: np.dtype, role: str) -> Literal["always", "if it fits", "never"]:
    """Say when values of dtype `source` may be stored in a field of dtype `target`."""
    came, stored = kind_of(source), kind_of(target)
    if came == "b":
        return "always"
    if role == "mask" or (came == "c" and stored != "c"):
        return "never"
    if role.endswith("flag"):
        return "if it fits"
    if stored in "fc":
        return "always"
    if came == "f":
        return "never"
    return "always" if np.can_cast(source, target, "safe") else "if it fits"


def wrong_dtype(field: Field, dtype: np.dtype, reason: str = "") -> TypeError:
    """Make the error for a dtype that a field does not take."""
    if field.role == "mask":
        reason = "A mask is boolean: compare or cast it first."
    reason = reason or "Storing it would lose values: cast it first, or give an example of that dtype."
    return TypeError(f"{field.path}: expected {field.dtype}, got {dtype}. {reason}")


def conform(field: Field, value: Any, lead: Shape, hint: str = "") -> np.ndarray:
    """Check a concrete input and return it in the field's dtype, of shape `lead + field.shape`.

    The result may share memory with the input. `hint` explains the leading axes in an error.
    """
    array = value if type(value) is np.ndarray and value.dtype.kind in "biuf" else to_numpy(field.path, value)
    wanted = lead + field.shape
    if array.shape != wanted:
        spreads = may_spread(field.role, array.shape, array.dtype == BOOL, lead)
        if spreads and field.dtype != BOOL:
            array = np.full(wanted, array)
        elif spreads and not array.any():
            return np.zeros(wanted, BOOL)
        check_shape(field, array.shape, array.dtype, lead, hint)
        array = array.reshape(wanted)
    if array.dtype == field.dtype:
        return array
    rule = cast_rule(array.dtype, field.dtype, field.role)
    if rule != "always" and array.size:
        if rule == "never":
            raise wrong_dtype(field, array.dtype)
        _check_fit(field, array)
    return array.astype(field.dtype)


class OutOfRange(ValueError):
    """An integer does not fit the dtype of the field at `path`."""

    path = ""


def _check_fit(field: Field, array: np.ndarray) -> None:
    if field.dtype == BOOL:
        misfits = array[(array != 0) & (array != 1)]
        if misfits.size:
            raise ValueError(f"{field.path}: expected bool, or only 0 and 1, got {misfits[0]}.")
        return
    limits = np.iinfo(field.dtype)
    for extreme in (int(array.min()), int(array.max())):
        if not limits.min <= extreme <= limits.max:
            error = OutOfRange(
                f"{field.path}: expected {field.dtype}, from {limits.min} to {limits.max}, got {extreme}. "
                "Give an example of a wider dtype (on JAX, 64 bits need jax_enable_x64)."
            )
            error.path = field.path
            raise error
