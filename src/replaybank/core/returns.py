"""The n-step sum, over arrays of any runtime. `xp` is `numpy` or a backend of the device engine."""

from typing import Any, NamedTuple

from replaybank.core.arrays import Namespace
from replaybank.core.records import Array, Step, Transitions, Tree


class Return(NamedTuple):
    """The fields of `Transitions` that the sum decides."""

    reward: Array
    terminated: Array
    done: Array
    discount: Array
    steps: Array

    def transitions(self, step: Step, next_obs: Tree, ids: Array, mask: Array) -> Transitions:
        """Join the sum with its first step and its last observation."""
        reward, terminated, done, discount, steps = self
        weight = cast(mask, discount.dtype)
        return Transitions(
            step.obs,
            step.action,
            reward,
            next_obs,
            terminated,
            done,
            discount,
            steps,
            step.extras,
            ids,
            weight,
            mask,
        )


def cast(array: Array, dtype: Any) -> Array:
    """Return a NumPy array, a JAX array or a tensor in another dtype. It is not copied if it has that one."""
    return array.astype(dtype, copy=False) if hasattr(array, "astype") else array.to(dtype)


def with_trailing_axes(flags: Array, array: Array) -> Array:
    """Give `flags` trailing axes of 1, so that it selects along the leading axes of `array`."""
    if flags.ndim == array.ndim:
        return flags
    return flags.reshape(flags.shape + (1,) * (array.ndim - flags.ndim))


def _like(xp: Namespace, discount: Array, reward: Array) -> Array:
    """Give a discount the shape of the reward."""
    return discount if discount.ndim == reward.ndim else xp.repeat(discount[:, None], reward.shape[1], axis=1)


def all_out(terminated: Array, axes: int) -> Array:
    """Return whether the episode terminates, for flags with `axes` leading axes and perhaps one of agents."""
    return terminated if terminated.ndim == axes else terminated.all(axis=-1)


def one_step_return(
    xp: Namespace, reward: Array, terminated: Array, done: Array, stored: Array, gamma: Any
) -> Return:
    """Like `n_step_return`, for `[batch]` steps that are zero where not `stored`."""
    discount = cast(with_trailing_axes(stored, terminated) & ~terminated, xp.float32) * gamma
    return Return(reward, terminated, done, _like(xp, discount, reward), cast(stored, xp.int32))


def n_step_return(
    xp: Namespace, reward: Array, terminated: Array, done: Array, stored: Array, gamma: Any
) -> Return:
    """Sum each row of `[batch, n]` consecutive steps, up to its first `done` or its last `stored` step.

    If `terminated` is `[batch, n, agents]`, each agent's sum also stops after its own first termination.
    """
    taken = counted = stored & (xp.cumsum(done, axis=1, dtype=xp.int32) == done)
    if terminated.ndim > done.ndim:
        counted = taken[..., None] & (xp.cumsum(terminated, axis=1, dtype=xp.int32) == terminated)
    steps = taken.sum(axis=1, dtype=xp.int32)
    powers = cast(gamma ** xp.arange(done.shape[1] + 1, dtype=xp.float32), xp.float32)
    # Use `where`, not a product with the mask: 0 * NaN is NaN, so a NaN reward of the next episode would
    # spoil the sum.
    terms = xp.where(with_trailing_axes(counted, reward), reward, 0) * with_trailing_axes(
        powers[None, :-1], reward
    )
    total = xp.where(with_trailing_axes(steps > 1, reward[:, 0]), terms.sum(axis=1), reward[:, 0])
    terminated = (counted & terminated).any(axis=1)
    stopped = terminated | with_trailing_axes(steps == 0, terminated)
    discount = xp.where(stopped, 0, with_trailing_axes(powers[steps], terminated))
    return Return(total, terminated, (taken & done).any(axis=1), _like(xp, discount, total), steps)
