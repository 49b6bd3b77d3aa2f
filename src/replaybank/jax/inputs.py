"""Input checks for values that may be traced. What shapes and dtypes tell is refused at trace time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from replaybank.core import ages, leaves
from replaybank.core.arguments import fraction as concrete_fraction
from replaybank.core.ids import batch_shape, stacked_ids
from replaybank.core.leaves import BOOL, INT32, MASK, Field, Shape, cast_rule, check_shape, kind_of
from replaybank.core.records import Array


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def any_traced(tree: Any) -> bool:
    return any(map(is_traced, jax.tree.leaves(tree)))


def canonical(dtype: np.dtype) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def conform(field: Field, value: Any, lead: Shape, hint: str = "") -> Array:
    """Check an input and return it in the field's dtype, of shape `lead + field.shape`."""
    if isinstance(value, list | tuple) and any_traced(value):
        value = jnp.asarray(value)
    if isinstance(value, jax.Array):
        if value.shape == lead + field.shape and value.dtype == field.dtype:
            return value
        if not isinstance(value.dtype, np.dtype) or not kind_of(value.dtype):
            raise TypeError(f"{field.path}: expected an array of numbers, got {value.dtype}.")
        if is_traced(value) or cast_rule(value.dtype, field.dtype, field.role) == "always":
            return _conform_on_device(field, value, lead, hint)
    # A copy: JAX may go on reading a NumPy array after the call has returned.
    return np.array(leaves.conform(field, value, lead, hint))


def _conform_on_device(field: Field, value: Array, lead: Shape, hint: str) -> Array:
    if leaves.may_spread(field.role, value.shape, value.dtype == BOOL, lead):
        if not is_traced(value):
            return leaves.conform(field, value, lead, hint)
        # jit makes a traced scalar of the default False, and scan stacks that along the time axis.
        value = jnp.broadcast_to(value.reshape(value.shape + (1,) * (len(lead) - value.ndim)), lead)
    check_shape(field, value.shape, value.dtype, lead, hint)
    rule = cast_rule(value.dtype, field.dtype, field.role)
    if rule == "never":
        raise leaves.wrong_dtype(field, value.dtype)
    if rule == "if it fits" and not field.role.endswith("flag"):
        way_out = "Traced values cannot be checked to fit: cast them first."
        raise leaves.wrong_dtype(field, value.dtype, way_out)
    return value.reshape(lead + field.shape).astype(field.dtype)


def check_ids(ids: Any, width: int = 2) -> Array:
    if isinstance(ids, list | tuple):
        ids = jnp.asarray(ids) if any_traced(ids) else stacked_ids(ids)
    return conform(Field("ids", (width,), INT32), ids, batch_shape(ids, width))


def integers(name: str, value: Any) -> Array:
    """Return integers of any shape as int32. An integer that does not fit becomes negative."""
    if isinstance(value, list | tuple) and any_traced(value):
        value = jnp.asarray(value)
    if not isinstance(value, jax.Array):
        value = ages.integers(name, value)
    elif not jnp.issubdtype(value.dtype, jnp.integer):
        raise ages.not_integers(name, value.dtype)
    narrow = value.astype(INT32)
    if value.dtype.itemsize <= INT32.itemsize:
        return narrow
    where = jnp.where if isinstance(value, jax.Array) else np.where
    return where(narrow.astype(value.dtype) == value, narrow, -1)


def check_update_mask(mask: Any, ids: Array) -> Array | None:
    """Check the mask of an update, which has a flag for each id or one for the whole call."""
    if mask is None:
        return None
    scalar = not isinstance(mask, list | tuple) and np.ndim(mask) == 0
    return conform(MASK, mask, () if scalar else ids.shape[:-1], "Give one for each id, or one for the call.")


def fraction(name: str, value: Any) -> Any:
    """Return a number in 0..1, or a traced scalar, whose value cannot be checked."""
    if not is_traced(value):
        return concrete_fraction(name, value)
    if value.shape:
        raise ValueError(f"{name}: expected a scalar, got {leaves.array_type(value.dtype, value.shape)}.")
    return value.astype(jnp.float32)


def check_key(key: Any) -> Array:
    """Refuse anything but one random key, typed or raw."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is None or shape is None:
        raise TypeError(
            f"key: expected a JAX random key, got {key!r}. A read that draws takes (state, key, ...)."
        )
    typed = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == np.uint32 and len(shape) == 1):
        raise TypeError(f"key: expected one JAX random key, got {leaves.array_type(dtype, shape)}.")
    return key
