"""Dividing the rows of a batch among the shards, and joining their answers.

A service's id is a shard's own two words and then a tag: `run * shards + shard`, with a new run at each start.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replaybank.core.ids import batch_shape, stacked_ids
from replaybank.core.leaves import INT32, Field, conform
from replaybank.core.records import Array
from replaybank.distributed.remote import Call, Remote, results
from replaybank.host.updates import update_mask

_IDS = Field("ids", (3,), INT32)


class Routes:
    """A user's ids, checked, with the positions of each shard's. Ids where `mask` is False go to no shard."""

    def __init__(self, shards: list[Remote], ids: Array, mask: Array = None) -> None:
        ids = stacked_ids(ids)
        self.shape = batch_shape(ids, _IDS.size)
        self.ids = flat = conform(_IDS, ids, self.shape).reshape(-1, _IDS.size)
        self.chosen = np.ones(len(flat), bool) if mask is None else update_mask(mask, self.shape).reshape(-1)
        foreign = self.chosen & (flat[:, 2] < len(shards)) & (flat[:, :2] != -1).any(axis=1)
        if foreign.any():
            came = flat[foreign][0].tolist()
            raise ValueError(f"ids: expected ids that this service gave out, got {came}.")
        row_shards = np.where(self.chosen, flat[:, 2] % len(shards), -1)
        self._shards, self._positions = shards, positions_by_shard(row_shards) or {0: np.arange(0)}

    def calls(self, method: str, *args: Any, columns: Sequence[np.ndarray] = ()) -> list[Call]:
        """Make a call of `method(ids, *args, *columns)` for each shard, with its rows of the flat columns."""
        return [
            Call(self._shards[shard], method, self.ids[where], *args, *(each[where] for each in columns))
            for shard, where in self._positions.items()
        ]

    def read(self, method: str, *args: Any) -> list[np.ndarray]:
        """Return the arrays that a method of the shards gives, with the order and the leading axes of the ids."""
        parts = results(self.calls(method, *args))
        return [
            x.reshape(self.shape + x.shape[1:]) for x in interleaved(parts, list(self._positions.values()))
        ]


def positions_by_shard(row_shards: np.ndarray) -> dict[int, np.ndarray]:
    """Map each shard that occurs in `row_shards` to its positions there. -1 is no shard."""
    shards = range(row_shards.max(initial=-1) + 1)
    return {shard: where for shard in shards if len(where := np.flatnonzero(row_shards == shard))}


def interleaved(parts: list[list[np.ndarray]], positions: list[np.ndarray]) -> list[np.ndarray]:
    """Join the shards' lists of arrays, with each shard's rows at its positions.

    The results are copies, since Ray's arrays are read-only and hold its memory.
    """
    if len(parts) == 1:
        return [leaf.copy() for leaf in parts[0]]
    count = sum(map(len, positions))
    joints = [np.empty((count, *leaf.shape[1:]), leaf.dtype) for leaf in parts[0]]
    for part, where in zip(parts, positions, strict=True):
        for joint, leaf in zip(joints, part, strict=True):
            joint[where] = leaf
    return joints
