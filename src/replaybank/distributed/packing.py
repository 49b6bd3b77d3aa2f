"""Checking a writer's steps, and packing them as the bytes of a message."""

from typing import Any

import numpy as np

from replaybank.core.leaves import MASK, conform
from replaybank.core.records import Tree
from replaybank.host.store.store import Store


class Packer:
    """Packs writes that fit `store`, an empty one with a single writer's envs. `part.Part` takes the result."""

    def __init__(self, store: Store) -> None:
        self.checker, self._config = store.checker, store.config

    def one(self, tree: Tree, mask: Any, done: Any = None) -> bytes:
        """Check and pack the arguments of `add`. The last byte for each env is its mask."""
        return self.checker.check(tree, done, mask).pack()

    def check_many(self, tree: Tree, mask: Any, done: Any = None) -> list[np.ndarray]:
        """Check the arguments of `extend`. Return the arrays, and last the mask."""
        leaves = self.checker.split(tree, done, mask)
        return self.checker.arrays(leaves, self.checker.time_length(leaves))

    def many(self, arrays: list[np.ndarray]) -> bytes:
        """Pack what `check_many` returned."""
        return self.checker.check_leaves(arrays, len(arrays[-1])).pack()

    def env_mask(self, mask: Any) -> bytes:
        """Check and pack a mask over the envs."""
        config = self._config
        return b"\1" * config.envs if mask is None else conform(MASK, mask, config.env_axis).tobytes()
