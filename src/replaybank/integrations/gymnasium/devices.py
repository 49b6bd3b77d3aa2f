"""The ways from NumPy to PyTorch, which is imported only once tensors are in use."""

from typing import Any

from replaybank.core.records import Tree
from replaybank.integrations.gymnasium.arrays import Arrays


def arrays_on(device: Any) -> Arrays:
    """Return the operations for tensors on `device`, or for NumPy if that is None."""
    if device is None:
        return Arrays()
    from replaybank.integrations.gymnasium.tensors import Tensors

    return Tensors(device)


def as_tensors(tree: Tree, device: Any) -> Tree:
    from replaybank.integrations.torch import to_torch

    return to_torch(tree, device)
