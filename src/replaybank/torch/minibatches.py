"""One shuffled pass over trajectories of tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybank.core.arguments import whole_number
from replaybank.core.layout import flatten
from replaybank.core.minibatches import HINT, checked_source
from replaybank.core.records import Batch, Tree
from replaybank.core.returns import with_trailing_axes
from replaybank.core.rollout import Rollout
from replaybank.torch.backend import TorchBackend
from replaybank.torch.dtypes import INTEGERS, described
from replaybank.torch.inputs import MASK, conform, never_compiled
from replaybank.torch.random import first_count


@never_compiled
def minibatches(
    tree: Tree,
    batch_size: int,
    *,
    seed: int | torch.Generator | np.random.Generator | None = None,
    mask: Tensor | None = None,
    batch_axes: Sequence[int] = (0, 1),
) -> list[Batch[Tensor]]:
    """Deal `tree` as `replaybank.minibatches` does, on the device of its tensors.

    An int as `seed` always gives the same order on one kind of device. A generator gives a new order on each call,
    and so does the default, which is PyTorch's global generator. With a mask, the call waits for the device once,
    to count the real steps.
    """
    batch_size = whole_number("batch_size", batch_size)
    outline, device = described("tree", tree)
    source, xp = checked_source(outline, None, batch_axes), TorchBackend(device or torch.device("cpu"))
    lead, axis = source.whole + source.shuffled, len(source.whole)
    flat = (*source.whole, math.prod(source.shuffled))
    arrays = [xp.asarray(path, leaf) for path, leaf in zip(source.paths, flatten(tree)[0], strict=True)]
    arrays = [a.reshape(flat + a.shape[len(lead) :]) if a.ndim else a.expand(flat) for a in arrays]

    mask = tree.mask if mask is None and isinstance(tree, Rollout) else mask
    real = None if mask is None else conform(xp, MASK, mask, lead, HINT).reshape(flat)
    order = _permutation(flat[-1], seed, xp.device)
    if real is not None:
        order = order[real.reshape(math.prod(source.whole), flat[-1]).any(0)[order]]

    batches = []
    for start in range(0, len(order), batch_size):
        taken = order[start : start + batch_size]
        ids = torch.nn.functional.pad(taken, (0, batch_size - len(taken)))
        kept = xp.full((*source.whole, batch_size), True, torch.bool) if real is None else real[..., ids]
        kept[..., len(taken) :].fill_(False)
        # A masked step is dealt only as part of a whole axis that has real steps too.
        has_gaps = len(taken) < batch_size or (real is not None and axis > 0)
        leaves = [_take(array, axis, ids, kept if has_gaps else None) for array in arrays]
        batches.append(Batch(source.structure.unflatten(leaves), ids.int(), kept.float(), kept))
    return batches


def _permutation(size: int, seed: Any, device: torch.device) -> Tensor:
    if seed is None or device.type == "meta":
        return torch.randperm(size, device=device)
    if not isinstance(seed, torch.Generator | np.random.Generator | np.random.SeedSequence):
        seed = whole_number("seed", seed, 0, 2**128)
    if not isinstance(seed, torch.Generator) or seed.device.type != device.type:
        seed = torch.Generator(device).manual_seed(first_count(seed))
    return torch.randperm(size, generator=seed, device=device)


def _take(array: Tensor, axis: int, ids: Tensor, kept: Tensor | None) -> Tensor:
    """Gather along an axis, with zeros where `kept` is False."""
    # As integers, because PyTorch can neither gather nor fill some dtypes, such as uint32 and the float8s.
    taken = (array if array.is_complex() else array.view(INTEGERS[array.itemsize])).index_select(axis, ids)
    if kept is not None:
        taken.masked_fill_(~with_trailing_axes(kept, taken), 0)
    return taken.view(array.dtype)
