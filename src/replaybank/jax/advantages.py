"""Advantages and value targets of JAX trajectories."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from replaybank.core.advantages import ceiling, checked_series
from replaybank.core.arguments import fraction
from replaybank.core.records import Array
from replaybank.jax.compiler import compiled
from replaybank.jax.inputs import canonical, conform, is_traced


def gae(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array = None,
    *,
    gamma: float | Array,
    gae_lambda: float | Array,
    mask: Array = None,
    stop_gradient: bool = True,
) -> tuple[Array, Array]:
    """Compute `advantage` and `returns` as `replaybank.gae` does. `gamma` and `gae_lambda` may be traced.

    The results are targets, so no gradient flows through them unless `stop_gradient` is False.
    """
    constants = _scalar("gamma", gamma), _scalar("gae_lambda", gae_lambda)
    arrays = _checked((reward, value, next_value), terminated, truncated, mask)
    results = _backward(_gae_row, constants, arrays)
    return jax.lax.stop_gradient(results) if stop_gradient else results


def vtrace(
    reward: Array,
    value: Array,
    next_value: Array,
    log_ratio: Array,
    terminated: Array,
    truncated: Array = None,
    *,
    gamma: float | Array,
    vtrace_lambda: float | Array = 1.0,
    clip_rho: float | Array = 1.0,
    clip_c: float | Array = 1.0,
    clip_pg_rho: float | Array = 1.0,
    mask: Array = None,
    stop_gradient: bool = True,
) -> tuple[Array, Array]:
    """Compute `advantage` and `returns` as `replaybank.vtrace` does. Tracing and gradients as in `gae`."""
    constants = (
        _scalar("gamma", gamma),
        _scalar("vtrace_lambda", vtrace_lambda),
        _scalar("clip_rho", clip_rho, ceiling),
        _scalar("clip_c", clip_c, ceiling),
        _scalar("clip_pg_rho", clip_pg_rho, ceiling),
    )
    arrays = _checked((reward, value, next_value, log_ratio), terminated, truncated, mask)
    results = _backward(_vtrace_row, constants, arrays)
    return jax.lax.stop_gradient(results) if stop_gradient else results


def _scalar(name: str, value: Any, check: Callable[[str, Any], float] = fraction) -> Any:
    if is_traced(value) and not value.ndim:
        return value
    return check(name, value)


def _checked(numbers: tuple[Any, ...], terminated: Any, truncated: Any, mask: Any) -> list[Array]:
    return checked_series(conform, canonical(np.dtype(np.float64)), numbers, terminated, truncated, mask)


def _gae_row(error: Array, ahead: Array) -> tuple[Array, None]:
    return error + ahead, None


def _vtrace_row(
    error: Array, ahead: Array, log_ratio: Array, clip_rho: Array, clip_c: Array, clip_pg_rho: Array
) -> tuple[Array, Array]:
    ratio = jnp.exp(log_ratio)
    total = jnp.minimum(ratio, clip_rho) * error + jnp.minimum(ratio, clip_c) * ahead
    return total, jnp.minimum(ratio, clip_pg_rho) * (error + ahead)


@compiled(0, inline=True)
def _backward(rule: Callable[..., Any], constants: Any, arrays: list[Array]) -> tuple[Array, Array]:
    """Scan from the last row to the first, and return the advantages and the value targets.

    `rule` turns a row's one-step error and the discounted trace ahead of it into the row's own trace and,
    where that is not the same thing, its advantage.
    """
    mask = arrays[-1]
    if mask is not None:
        # Rubbish in a masked row would not reach the results, but it would reach their gradients.
        arrays = [jnp.where(mask, array, 0) for array in arrays[:-3]] + arrays[-3:]
    value = arrays[1]
    gamma, trace_lambda, *clips = (jnp.asarray(constant, value.dtype) for constant in constants)

    def step(later: Array, row: list[Array]) -> tuple[Array, Any]:
        reward, before, after, *log_ratio, terminated, truncated, kept = row
        ended = terminated if truncated is None else terminated | truncated
        # Terms are dropped by selection: a factor of zero would let a NaN through.
        error = reward + gamma * jnp.where(terminated, 0, after) - before
        ahead = gamma * trace_lambda * jnp.where(ended, 0, later)
        trace, advantage = rule(error, ahead, *log_ratio, *clips)
        if kept is not None:
            trace = jnp.where(kept, trace, later)
        return trace, (trace, advantage)

    # In shard_map the carry has to vary over the devices as any input does, and zeros_like passes that on.
    inputs = jax.tree.leaves((arrays, gamma, trace_lambda, clips))
    zeros = sum(jnp.zeros_like(array, value.dtype, value.shape[1:]) for array in inputs)
    _, (trace, advantage) = jax.lax.scan(step, zeros, arrays, reverse=True)
    advantage, returns = trace if advantage is None else advantage, trace + value
    if mask is None:
        return advantage, returns
    return jnp.where(mask, advantage, 0), jnp.where(mask, returns, 0)
