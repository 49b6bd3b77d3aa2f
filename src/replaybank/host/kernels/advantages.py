"""Backward passes over `[time, lanes]` arrays. The inner loops run along lanes, so that they vectorise.

Terms are dropped by selection and never by a factor of zero, which would let a NaN through. Constants come
in the arrays' dtype, as one float64 would widen the whole loop.
"""

import numpy as np

from replaybank.host.kernels.compiler import inlined, kernel


@inlined
def _row(back: int, length: int) -> np.uint64:
    # The remainder changes no value. It hides from LLVM that rows run backwards: seeing that, it lifts its
    # overlap check out of the time loop, fails it and takes the scalar path, at half the speed.
    return np.uint64(length - 1 - back) % np.uint64(length)


@kernel
def gae(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    mask: np.ndarray | None,
    gamma: float,
    gae_lambda: float,
    trace: np.ndarray,
    advantage: np.ndarray,
    returns: np.ndarray,
) -> None:
    """Fill `advantage` and `returns`. `trace` is scratch space of one zero a lane."""
    real = trace.dtype.type
    zero, discount, decay = real(0), real(gamma), real(gamma * gae_lambda)
    for back in range(len(reward)):
        t = _row(back, len(reward))
        for i in range(len(trace)):
            bootstrap, before, later = discount * next_value[t, i], value[t, i], trace[i]
            error = reward[t, i] + (zero if terminated[t, i] else bootstrap) - before
            total = error + (zero if terminated[t, i] | truncated[t, i] else decay * later)
            kept = True if mask is None else mask[t, i]
            trace[i] = total if kept else later
            advantage[t, i] = total if kept else zero
            returns[t, i] = total + before if kept else zero


@kernel
def vtrace(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    ratio: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    mask: np.ndarray | None,
    constants: np.ndarray,
    trace: np.ndarray,
    advantage: np.ndarray,
    returns: np.ndarray,
) -> None:
    """As `gae`. `constants` holds gamma, lambda, and the bounds on rho, c and the policy gradient's rho."""
    zero = trace.dtype.type(0)
    discount, decay = constants[0], constants[0] * constants[1]
    clip_rho, clip_c, clip_pg_rho = constants[2], constants[3], constants[4]
    for back in range(len(reward)):
        t = _row(back, len(reward))
        for i in range(len(trace)):
            bootstrap, before, later, rho = discount * next_value[t, i], value[t, i], trace[i], ratio[t, i]
            error = reward[t, i] + (zero if terminated[t, i] else bootstrap) - before
            ahead = zero if terminated[t, i] | truncated[t, i] else decay * later
            total = np.minimum(rho, clip_rho) * error + np.minimum(rho, clip_c) * ahead
            kept = True if mask is None else mask[t, i]
            trace[i] = total if kept else later
            advantage[t, i] = np.minimum(rho, clip_pg_rho) * (error + ahead) if kept else zero
            returns[t, i] = total + before if kept else zero
