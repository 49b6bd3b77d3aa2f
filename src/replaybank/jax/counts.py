"""Counts that can pass 2**31, which without x64 is more than JAX's integers hold."""

import jax.numpy as jnp
import numpy as np

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.ids import first_ids, to_words
from replaybank.core.records import Array
from replaybank.device.store.format import Store
from replaybank.jax.inputs import canonical


def capped_sum(counts: Array) -> Array:
    """Sum a vector of counts. If they have 32 bits, the sum is int32 and stops at 2**31 - 1."""
    if counts.dtype.itemsize == 8:
        return counts.sum()
    # The unsigned sum is exact below 2**32. The float one is rough, but does not wrap.
    exact = jnp.minimum(counts.astype(jnp.uint32).sum(dtype=jnp.uint32), np.uint32(INDEX_LIMIT))
    return jnp.where(counts.astype(jnp.float32).sum() < 3e9, exact.astype(jnp.int32), np.int32(INDEX_LIMIT))


def num_added(store: Store) -> Array:
    """Count the steps ever written, which is how far the envs' ids have come."""
    low, high = store.next_ids
    high = high - to_words(first_ids(store.format.envs))[:, 1]
    if canonical(np.dtype(np.int64)) == np.int64:
        return ((high.astype(jnp.int64) << 32) + low.astype(jnp.int64)).sum()
    return capped_sum(jnp.where(high > 0, np.uint32(INDEX_LIMIT), low))
