"""Advantages and value targets of JAX trajectories."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from replaybank.core.advantages import any_of, ceiling, checked_series, double_spans, estimate
from replaybank.core.arguments import fraction
from replaybank.core.hints import ArrayLike, Scalar
from replaybank.core.records import Array
from replaybank.jax.compiler import compiled
from replaybank.jax.inputs import canonical, conform, is_traced


def gae(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    *,
    gamma: Scalar,
    gae_lambda: Scalar,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """Compute `advantage` and `returns` as `replaybank.gae` does. `gamma` and `gae_lambda` may be traced.

    The results are targets, so no gradient flows through them unless `stop_gradient` is False.
    """
    constants = _scalar("gamma", gamma), _scalar("gae_lambda", gae_lambda)
    arrays = _checked((reward, value, next_value), terminated, truncated, mask)
    return _estimate(bool(stop_gradient), constants, arrays)


def vtrace(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    log_ratio: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    *,
    gamma: Scalar,
    vtrace_lambda: Scalar = 1.0,
    clip_rho: Scalar = 1.0,
    clip_c: Scalar = 1.0,
    clip_pg_rho: Scalar = 1.0,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """Compute `advantage` and `returns` as `replaybank.vtrace` does. Tracing and gradients as in `gae`."""
    constants = (
        _scalar("gamma", gamma),
        _scalar("vtrace_lambda", vtrace_lambda),
        _scalar("clip_rho", clip_rho, ceiling),
        _scalar("clip_c", clip_c, ceiling),
        _scalar("clip_pg_rho", clip_pg_rho, ceiling),
    )
    arrays = _checked((reward, value, next_value, log_ratio), terminated, truncated, mask)
    return _estimate(bool(stop_gradient), constants, arrays)


def _scalar(name: str, value: Any, check: Callable[[str, Any], float] = fraction) -> Any:
    if is_traced(value) and not value.ndim:
        return value
    return check(name, value)


def _checked(numbers: tuple[Any, ...], terminated: Any, truncated: Any, mask: Any) -> list[Array]:
    return checked_series(conform, canonical(np.dtype(np.float64)), numbers, terminated, truncated, mask)


@compiled(0, inline=True)
def _estimate(stop_gradient: bool, constants: Any, arrays: list[Array]) -> tuple[Array, Array]:
    # The gradient of a loop that works in place would pass over the whole array in every turn.
    method = partial(
        lax.platform_dependent, cpu=_in_place if stop_gradient else _by_scan, default=_by_doubling
    )
    if stop_gradient:
        constants, arrays = lax.stop_gradient((constants, arrays))
    return estimate(jnp, method, [jnp.asarray(constant, arrays[0].dtype) for constant in constants], arrays)


def _varying_as(array: Array, *others: Array) -> Array:
    """Under `shard_map` a loop's carry has to vary over the devices as its inputs do. `zeros_like` hands that on."""
    return array + sum(jnp.zeros_like(other, array.dtype, ()) for other in others)


def _by_scan(gain: Array, decay: Array, ends: list[Array]) -> Array:
    def turn(later: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        gain, decay, ended = row
        trace = gain + decay * jnp.where(ended, 0, later)
        return trace, trace

    zeros = _varying_as(jnp.zeros_like(gain[0]), decay, *ends)
    return lax.scan(turn, zeros, (gain, jnp.broadcast_to(decay, gain.shape), any_of(ends)), reverse=True)[1]


def _in_place(gain: Array, decay: Array, ends: list[Array]) -> Array:
    """Turn the gains into traces in place, last row first. A `scan` would fill and copy one more array."""

    def turn(done: Array, trace: Array) -> Array:
        # Signed: under vmap, JAX 0.7 writes to the wrong row of an update with an unsigned start.
        time = len(trace) - 2 - done

        def row(array: Array, at: Array = time) -> Array:
            return (
                lax.dynamic_slice_in_dim(array, at, 1, allow_negative_indices=False) if array.ndim else array
            )

        ahead = row(decay) * jnp.where(any_of(map(row, ends)), 0, row(trace, time + 1))
        return lax.dynamic_update_slice_in_dim(
            trace, row(trace) + ahead, time, 0, allow_negative_indices=False
        )

    return lax.fori_loop(0, len(gain) - 1, turn, _varying_as(gain, decay, *ends))


def _by_doubling(gain: Array, decay: Array, ends: list[Array]) -> Array:
    """Take few turns, because on an accelerator a turn costs more than its work."""

    def turn(number: Array, spans: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        def later(array: Array) -> Array:
            padded = jnp.concatenate([array, jnp.zeros_like(array)])
            return lax.dynamic_slice_in_dim(padded, 1 << jnp.uint32(number), len(array))

        return double_spans(jnp, later, *spans)

    spans = gain, jnp.broadcast_to(decay, gain.shape), any_of(ends)
    spans = _varying_as(gain, decay, *ends), _varying_as(spans[1], *ends), spans[2]
    return lax.fori_loop(0, (len(gain) - 1).bit_length(), turn, spans)[0]
