"""Looking along the time axis of a masked write, without a loop over time."""

import jax.numpy as jnp
from jax import lax

from replaybank.core.records import Array
from replaybank.core.returns import with_trailing_axes


class Stream:
    """The `[time, env]` entries of a write. Those whose `mask` is False are passed over.

    Attributes:
        rank: How many entries of the env come before this one.
        count: `[env]`: how many the env writes.
        age: How many come after it, which will be its age.
    """

    def __init__(self, shape: tuple[int, int], mask: Array | None) -> None:
        time = lax.broadcasted_iota(jnp.int32, shape, 0)
        if mask is None:
            # Running sums of a constant mask would take XLA seconds to work out while it compiles.
            self.mask, upto, self._latest = jnp.ones(shape, bool), time + 1, time
        else:
            self.mask = mask.reshape(shape)
            upto = self.running_sum(self.mask.astype(jnp.int32))
            self._latest = self.latest(jnp.where(self.mask, time, -1))
        self.rank, self.count, self.age = upto - self.mask, upto[-1], upto[-1] - upto

    def running_sum(self, values: Array) -> Array:
        return values if len(values) == 1 else jnp.cumsum(values, axis=0, dtype=values.dtype)

    def latest(self, values: Array) -> Array:
        """Return the running maximum."""
        return values if len(values) == 1 else lax.cummax(values, axis=0)

    def previous(self, values: Array, stored: Array) -> Array:
        """Return the value of the env's entry before each one. For its first, that is `stored[env]`."""
        if len(values) == 1:
            return stored[None]
        return jnp.concatenate([stored[None], self._at(self._latest[:-1], values, stored)])

    def last(self, values: Array, stored: Array) -> Array:
        """Return the value of each env's last entry, or `stored[env]` if it has none."""
        return self._at(self._latest[-1], values, stored)

    def _at(self, time: Array, values: Array, stored: Array) -> Array:
        found = values[0] if len(values) == 1 else values[jnp.maximum(time, 0), jnp.arange(values.shape[1])]
        return jnp.where(with_trailing_axes(time >= 0, found), found, stored)
