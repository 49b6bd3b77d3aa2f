"""The n-step sum, over arrays of either runtime. `xp` is `numpy` or `jax.numpy`."""

from typing import Any, NamedTuple

from replaybank.core.records import Array


class Return(NamedTuple):
    """The fields of `Transitions` that the sum decides."""

    reward: Array
    terminated: Array
    done: Array
    discount: Array
    steps: Array


def against(flags: Array, array: Array) -> Array:
    """Give `flags` trailing axes of 1, so that it selects along the leading axes of `array`."""
    return flags.reshape(flags.shape + (1,) * (array.ndim - flags.ndim))


def n_step_return(
    xp: Any, reward: Array, terminated: Array, done: Array, stored: Array, gamma: Any
) -> Return:
    """Sum each row of `[batch, n]` consecutive steps, up to its first `done` or its last `stored` step."""
    taken = stored & (xp.cumsum(done, axis=1, dtype=xp.int32) == done) if done.shape[1] > 1 else stored
    steps = taken.sum(axis=1, dtype=xp.int32)
    powers = gamma ** xp.arange(done.shape[1] + 1, dtype=xp.float32)
    total = reward[:, 0]
    if done.shape[1] > 1:
        # Selected and not multiplied by 0, or a NaN of the next episode would get in.
        terms = xp.where(against(taken, reward), reward, 0) * against(powers[None, :-1], reward)
        total = xp.where(against(steps > 1, total), terms.sum(axis=1), total)
    terminated = (taken & terminated).any(axis=1)
    discount = xp.where(terminated | (steps == 0), 0, powers[steps]).astype(xp.float32)
    discount = discount if total.ndim == 1 else xp.repeat(discount[:, None], total.shape[1], axis=1)
    return Return(total.astype(xp.float32), terminated, (taken & done).any(axis=1), discount, steps)
