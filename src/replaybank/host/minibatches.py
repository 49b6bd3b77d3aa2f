"""One shuffled pass over NumPy trajectories."""

import math
from collections.abc import Sequence

import numpy as np

from replaybank.core.arguments import whole_number
from replaybank.core.hints import ArrayLike
from replaybank.core.leaves import MASK, conform, to_numpy
from replaybank.core.minibatches import HINT, checked_source
from replaybank.core.records import Batch, Tree


def minibatches(
    tree: Tree,
    batch_size: int,
    *,
    seed: "int | np.random.Generator | None" = None,
    mask: ArrayLike | None = None,
    batch_axes: Sequence[int] = (0, 1),
) -> list[Batch[np.ndarray]]:
    """Shuffle `tree` and deal every real step once into batches of one shape. The last is padded.

    Args:
        tree: Arrays that share their axes up to the last of `batch_axes`.
        batch_size: The length of the one axis that takes the place of `batch_axes`.
        seed: An int always gives the same order. Pass a generator for a new order each epoch.
        mask: Booleans over those shared axes, False on steps to leave out. A `Rollout` brings its own.
        batch_axes: The adjacent axes to shuffle. With `(1,)` time stays whole and first, and leaves are
            `[time, batch, ...]`.

    Returns:
        Batches of copies. `ids` is `[batch]`: the flat positions taken along `batch_axes`, 0 on padding.
        `mask` and `weight` have the leaves' leading axes. Where `mask` is False, `weight` and the data are zero.
    """
    batch_size = whole_number("batch_size", batch_size)
    source = checked_source(tree, mask, batch_axes)
    lead, axis = source.whole + source.shuffled, len(source.whole)
    flat = (*source.whole, math.prod(source.shuffled))
    real = np.ones(lead, bool) if source.mask is None else conform(MASK, source.mask, lead, HINT)
    real = real.reshape(flat)
    arrays = [to_numpy(path, leaf) for path, leaf in zip(source.paths, source.leaves, strict=True)]
    arrays = [a.reshape(flat + a.shape[len(lead) :]) if a.ndim else np.full(flat, a) for a in arrays]
    if not isinstance(seed, np.random.Generator | np.random.SeedSequence | None):
        seed = whole_number("seed", seed, 0, 2**128)
    order = np.random.default_rng(seed).permutation(np.flatnonzero(real.any(tuple(range(axis)))))

    batches = []
    for start in range(0, len(order), batch_size):
        taken = order[start : start + batch_size]
        ids = np.zeros(batch_size, np.int32)
        ids[: len(taken)] = taken
        kept = real.take(ids, axis)
        kept[..., len(taken) :] = False
        leaves = [array.take(ids, axis) for array in arrays]
        if not kept.all():
            for leaf in leaves:
                leaf[~kept] = 0
        batches.append(Batch(source.structure.unflatten(leaves), ids, kept.astype(np.float32), kept))
    return batches
