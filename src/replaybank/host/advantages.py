"""Advantages and value targets of NumPy trajectories."""

from typing import Any

import numpy as np

from replaybank.core.advantages import ceiling, checked_series
from replaybank.core.arguments import fraction
from replaybank.core.hints import ArrayLike
from replaybank.core.leaves import conform
from replaybank.core.records import Array
from replaybank.host.advantage_loops import backward_pass

_WIDEST = np.dtype(np.float64)


def gae(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    *,
    gamma: float,
    gae_lambda: float,
    mask: ArrayLike | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute generalised advantage estimates. Every array is `[time, ...]`, all of one shape.

    Args:
        reward: The reward of each step.
        value: The value of its `obs`.
        next_value: The value of its `next_obs`: at a truncation, that of the final observation.
        terminated: Stops the bootstrap and the trace.
        truncated: Stops only the trace.
        gamma: The discount, in 0..1.
        gae_lambda: The decay of the trace, in 0..1.
        mask: False on rows to skip. They get 0, and the trace passes over them unless they have a flag.

    Returns:
        `advantage` and `returns = advantage + value`: float64 if any input is, else float32.
    """
    gamma, gae_lambda = fraction("gamma", gamma), fraction("gae_lambda", gae_lambda)
    result = backward_pass([reward, value, next_value, terminated, truncated, mask], gamma, gae_lambda)
    if result is not None:
        return result
    arrays = checked_series(conform, _WIDEST, (reward, value, next_value), terminated, truncated, mask)
    return _run(arrays, gamma, gae_lambda)


def vtrace(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    log_ratio: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    *,
    gamma: float,
    vtrace_lambda: float = 1.0,
    clip_rho: float = 1.0,
    clip_c: float = 1.0,
    clip_pg_rho: float = 1.0,
    mask: ArrayLike | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute V-trace advantages and value targets for off-policy steps. Other arguments are as in `gae`.

    Args:
        log_ratio: The log-probability of the action under the learner's policy, less that under the actor's.
        vtrace_lambda: The decay of the trace, in 0..1.
        clip_rho: The bound on the ratio that weighs a step's own error. `math.inf` for none.
        clip_c: The bound on the ratio that weighs the trace.
        clip_pg_rho: The bound on the ratio that weighs the advantage.

    Returns:
        `advantage`, for the policy gradient and already weighted, and `returns`, the targets for `value`.
    """
    gamma, vtrace_lambda = fraction("gamma", gamma), fraction("vtrace_lambda", vtrace_lambda)
    clips = ceiling("clip_rho", clip_rho), ceiling("clip_c", clip_c), ceiling("clip_pg_rho", clip_pg_rho)
    numbers = (reward, value, next_value, log_ratio)
    arrays = checked_series(conform, _WIDEST, numbers, terminated, truncated, mask)
    with np.errstate(over="ignore"):
        arrays[3] = np.exp(arrays[3])
    return _run(arrays, gamma, vtrace_lambda, clips)


def _run(arrays: list[Array], *settings: Any) -> tuple[np.ndarray, np.ndarray]:
    """Make the backward pass over checked arrays."""
    result = backward_pass(
        [None if x is None else np.require(x, requirements=["C", "A", "E"]) for x in arrays], *settings
    )
    assert result is not None
    return result
