"""The on-policy part of `replaybank.torch` behind the host's interface: it is given tensors, and returns NumPy."""

import numpy as np
import optree
import torch

import replaybank.torch as rbt
from replaybank.core.records import NAMESPACE


def _tensors(tree):
    """Only arrays become tensors. Lists and numbers go in as they are, as a user may give them."""
    return optree.tree_map(
        lambda leaf: torch.from_numpy(np.array(leaf)) if isinstance(leaf, np.ndarray | np.generic) else leaf,
        tree,
        namespace=NAMESPACE,
    )


def _arrays(tree):
    return optree.tree_map(torch.Tensor.numpy, tree, namespace=NAMESPACE)


def _on_tensors(function):
    return lambda *args, **options: _arrays(function(*_tensors(args), **_tensors(options)))


gae, vtrace, minibatches = map(_on_tensors, (rbt.gae, rbt.vtrace, rbt.minibatches))


class RolloutBuffer(rbt.RolloutBuffer):
    def add(self, *args, **options):
        super().add(*_tensors(args), **_tensors(options))

    def finish(self, next_value, **options):
        given = (lambda obs: next_value(_arrays(obs))) if callable(next_value) else _tensors(next_value)
        return _arrays(super().finish(given, **options))
