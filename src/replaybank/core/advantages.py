"""`gae` and `vtrace`: the input checks of every runtime, and the arithmetic that JAX and PyTorch share."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from replaybank.core.arguments import real_number
from replaybank.core.leaves import BOOL, FLOAT32, MASK, Field, Shape, describe
from replaybank.core.records import Array

Conform = Callable[[Field, Any, Shape, str], Array]
"""A runtime's way to check an array and cast it, as `core.leaves.conform` does."""

TERMINATED = Field("terminated", (), BOOL, "flag")
TRUNCATED = Field("truncated", (), BOOL, "optional flag")
FLOAT64 = np.dtype(np.float64)
HINT = "Every argument has an entry for each step, time first, in the shape of value."


def checked_series(
    conform: Conform, widest: np.dtype, numbers: tuple[Any, ...], terminated: Any, truncated: Any, mask: Any
) -> list[Array]:
    """Check the arrays of a call, and give them all the shape of `value`.

    Args:
        conform: The runtime's check of one array.
        widest: The dtype to work in if any of `numbers` is float64. Otherwise it is float32.
        numbers: `reward`, `value`, `next_value` and, for V-trace, `log_ratio`.
        terminated: Flags.
        truncated: Flags, or None.
        mask: Booleans, or None.

    Returns:
        The `numbers` and then the other three, of which None stays None.
    """
    dtype, fields = FLOAT32, number_fields(FLOAT32)
    for field, array in zip(fields, numbers, strict=False):
        if getattr(array, "dtype", None) is not FLOAT32 and describe(field.path, array)[1] == FLOAT64:
            dtype = widest
    value = numbers[1]
    shape = series_shape(value.shape if type(value) is np.ndarray else describe("value", value)[0])
    if dtype is not FLOAT32:
        fields = number_fields(dtype)
    arrays = [conform(field, array, shape, HINT) for field, array in zip(fields, numbers, strict=False)]
    arrays.append(conform(TERMINATED, terminated, shape, HINT))
    arrays.append(None if truncated is None else conform(TRUNCATED, truncated, shape, HINT))
    arrays.append(None if mask is None else conform(MASK, mask, shape, HINT))
    return arrays


def series_shape(shape: Shape) -> Shape:
    """Return the shape of `value`, if it has a time axis."""
    if not shape:
        raise ValueError(f"value: expected a leading time axis, got a scalar. {HINT}")
    return shape


@functools.cache
def number_fields(dtype: np.dtype) -> tuple[Field, ...]:
    others = (Field(name, (), dtype) for name in ("value", "next_value", "log_ratio"))
    return (Field("reward", (), dtype, "column"), *others)


def ceiling(name: str, value: Any) -> float:
    """Return a bound on importance ratios as a float. Infinity means no bound."""
    return math.inf if isinstance(value, float) and value == math.inf else real_number(name, value)


def estimate(
    xp: ModuleType | type[Any], method: Callable[..., Array], constants: list[Array], arrays: list[Array]
) -> tuple[Array, Array]:
    """Return the advantages and the value targets: those of V-trace if there are ratios, or else of GAE.

    Terms are dropped by selection: a factor of zero would let a NaN through.

    Args:
        xp: Has NumPy's `where`, `minimum`, `exp`, `concatenate` and `zeros_like`.
        method: `method(gain, decay, ends)` solves `trace[t] = gain[t] + decay[t] * trace[t + 1]`, without the
            last term where any of `ends` is True. It may overwrite `gain`, and `decay` may be a scalar.
        constants: Gamma, lambda and, for V-trace, the three bounds, as scalar arrays in the dtype of `value`.
        arrays: As `checked_series` returns them.
    """
    *numbers, terminated, truncated, mask = arrays
    if mask is not None:
        # Rubbish in a masked row would not reach the results, but it would reach their gradients.
        numbers = [xp.where(mask, array, 0) for array in numbers]
    reward, value, next_value, *log_ratio = numbers
    gamma, trace_lambda, *clips = constants
    ends = [terminated] if truncated is None else [terminated, truncated]
    gain = error = reward + gamma * xp.where(terminated, 0, next_value) - value
    decay = gamma * trace_lambda
    if log_ratio:
        ratio = xp.exp(*log_ratio)
        rho, c, pg_rho = (xp.minimum(ratio, clip) for clip in clips)
        gain, decay = rho * error, c * decay
    if mask is not None:
        # A masked row, whose gain is zero, hands on the trace as it is, unless one of its flags ends it.
        decay = xp.where(mask, decay, 1)
    advantage = trace = method(gain, decay, ends) if len(value) > 1 else gain
    if log_ratio:
        later = xp.concatenate([trace[1:], xp.zeros_like(trace[:1])])
        advantage = pg_rho * (error + gamma * trace_lambda * xp.where(any_of(ends), 0, later))
    if mask is None:
        return advantage, trace + value
    return xp.where(mask, advantage, 0), xp.where(mask, trace + value, 0)


def any_of(flags: Iterable[Array]) -> Array:
    return functools.reduce(operator.or_, flags)


def double_spans(
    xp: ModuleType | type[Any], later: Callable[[Array], Array], gain: Array, decay: Array, ended: Array
) -> tuple[Array, Array, Array]:
    """Double the spans of a parallel scan, which solves the trace of `estimate` in log2(time) such calls.

    Row t of the arrays describes the span of steps that starts at t: its trace, the factor on the trace that follows
    it, and whether an episode ends in it. `later` moves rows up by the span's length, and fills with zeros.
    """
    return (
        gain + decay * xp.where(ended, 0, later(gain)),
        decay * xp.where(ended, 0, later(decay)),
        ended | later(ended),
    )
