"""One shuffled pass over JAX trajectories."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from replaybank.core.arguments import whole_number
from replaybank.core.hints import ArrayLike
from replaybank.core.leaves import MASK, Field, Shape, describe
from replaybank.core.minibatches import HINT, checked_source
from replaybank.core.records import Array, Batch, Tree
from replaybank.core.returns import with_trailing_axes
from replaybank.jax.compiler import compiled
from replaybank.jax.inputs import canonical, check_key, conform


def minibatches(
    tree: Tree,
    batch_size: int,
    *,
    key: jax.Array,
    mask: ArrayLike | None = None,
    batch_axes: Sequence[int] = (0, 1),
) -> Batch[jax.Array]:
    """Deal `tree` as `replaybank.minibatches` does, with the batches stacked on a leading axis for `scan`.

    The number of batches follows from the shapes alone. Real steps come first, so with a `mask` the last
    few batches may be all padding.
    """
    batch_size = whole_number("batch_size", batch_size)
    source = checked_source(tree, mask, batch_axes)
    lead = source.whole + source.shuffled
    arrays = []
    for path, leaf in zip(source.paths, source.leaves, strict=True):
        shape, dtype = describe(path, leaf)
        array = conform(Field(path, shape, canonical(dtype)), leaf, ())
        arrays.append(array if shape else jnp.full(lead, array))
    real = None if source.mask is None else conform(MASK, source.mask, lead, HINT)
    leaves, ids, weight, kept = _deal(source.whole, source.shuffled, batch_size, check_key(key), arrays, real)
    return Batch(source.structure.unflatten(leaves), ids, weight, kept)


@compiled(0, 1, 2, inline=True)
def _deal(
    whole: Shape, shuffled: Shape, batch_size: int, key: Array, arrays: list[Array], real: Array
) -> tuple[list[Array], Array, Array, Array]:
    axis, size = len(whole), math.prod(shuffled)
    batches = -(-size // batch_size)
    order = jax.random.permutation(key, jnp.arange(size, dtype=jnp.int32))
    count: Array = size
    if real is not None:
        wanted = real.reshape(*whole, size).any(tuple(range(axis)))
        count = wanted.sum()
        order = order[jnp.nonzero(wanted[order], size=size)[0]]
    filled = (jnp.arange(batches * batch_size) < count).reshape(batches, batch_size)
    ids = jnp.where(filled, jnp.pad(order, (0, filled.size - size)).reshape(filled.shape), 0)

    def take(array: Array) -> Array:
        flat = array.reshape(*whole, size, *array.shape[axis + len(shuffled) :])
        return jnp.moveaxis(jnp.take(flat, ids, axis, mode="clip"), axis, 0)

    kept = jnp.broadcast_to(filled.reshape(batches, *[1] * axis, batch_size), (batches, *whole, batch_size))
    leaves = [take(array) for array in arrays]
    if real is not None:
        kept &= take(real)
    if real is not None or filled.size > size:
        leaves = [
            jnp.where(with_trailing_axes(kept, leaf), leaf, jnp.zeros((), leaf.dtype)) for leaf in leaves
        ]
    return leaves, ids, kept.astype(jnp.float32), kept
