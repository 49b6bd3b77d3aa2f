"""The input checks of `minibatches`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import optree

from replaybank.core.arguments import whole_number
from replaybank.core.layout import flatten
from replaybank.core.leaves import Shape, array_type, describe
from replaybank.core.records import Tree
from replaybank.core.rollout import Rollout

HINT = "Every leaf and the mask share their axes up to the last of batch_axes. With no env axis, pass (0,)."


class FlatTree(NamedTuple):
    """The checked input of `minibatches`: a tree taken apart, with its axes and mask.

    Attributes:
        paths: The name of each leaf.
        leaves: The leaves as they came. Each leads with `whole + shuffled`, or is a lone `Step.truncated`.
        structure: How to put them together again.
        whole: The shape of the axes before the batch axes, which every minibatch keeps.
        shuffled: The shape of the batch axes.
        mask: The mask as it came, or the tree's own.
    """

    paths: list[str]
    leaves: list[Any]
    structure: optree.PyTreeSpec
    whole: Shape
    shuffled: Shape
    mask: Any


def checked_source(tree: Tree, mask: Any, batch_axes: Sequence[int] | int) -> FlatTree:
    """Check that `batch_axes` are adjacent, and that all leaves agree on the axes up to them."""
    given = batch_axes if isinstance(batch_axes, Sequence) else (batch_axes,)
    axes = [whole_number("batch_axes", axis, 0, 63) for axis in given]
    if not axes or axes != list(range(axes[0], axes[0] + len(axes))):
        raise ValueError(f"batch_axes: expected adjacent axes in order, as in (0, 1), got {batch_axes!r}.")
    leaves, structure = flatten(tree)
    paths = [accessor.codify("tree") for accessor in structure.accessors()]
    lead: Shape = ()
    for path, leaf in zip(paths, leaves, strict=True):
        shape, dtype = describe(path, leaf)
        if not shape and path.endswith(".truncated"):
            continue
        lead = lead or shape[: axes[-1] + 1]
        if len(shape) <= axes[-1] or shape[: len(lead)] != lead:
            wanted = f"leading axes {list(lead)}" if len(lead) > axes[-1] else f"{axes[-1] + 1} or more axes"
            raise ValueError(f"{path}: expected {wanted}, got {array_type(dtype, shape)}. {HINT}")
    if not lead:
        raise ValueError(f"tree: expected at least one array, got {tree!r}.")
    if mask is None and isinstance(tree, Rollout):
        mask = tree.mask
    return FlatTree(paths, leaves, structure, lead[: axes[0]], lead[axes[0] :], mask)
