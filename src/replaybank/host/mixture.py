"""Batches drawn from several buffers in fixed shares."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replaybank.core.arguments import whole_number
from replaybank.core.errors import NotEnoughData
from replaybank.core.hints import Seed
from replaybank.core.ids import NULL, batch_shape, stacked_ids
from replaybank.core.layout import Layout
from replaybank.core.leaves import INT32, PRIORITIES, Field, conform
from replaybank.core.mixture import ID_WIDTH, mixed_record, own_ids
from replaybank.core.nesting import map_with_optree
from replaybank.core.records import Array
from replaybank.core.seating import roundings, seating
from replaybank.front import mixture as front
from replaybank.host.buffer import engine_of
from replaybank.host.calls import AllHeld
from replaybank.host.items import ItemBuffer
from replaybank.host.replay import ReplayBuffer
from replaybank.host.samplers.making import generator_state
from replaybank.host.sequences import SequenceBuffer
from replaybank.host.store.lazy.deferring import decoding_after
from replaybank.host.updates import check_priorities, update_mask

_IDS = Field("ids", (ID_WIDTH,), INT32)
_SMALL_BYTES = 1 << 16


class Mixture(front.Mixture[ItemBuffer | ReplayBuffer | SequenceBuffer, np.ndarray]):
    """Draws exact shares of each batch from several buffers. Write to the buffers themselves.

    Reads take the arguments of the members' method of the same name, and return its record with one more
    field, `source`: the number of each row's buffer. A row keeps the weight that its buffer gave it.

    Args:
        buffers: Of one class and layout. Capacities, envs, frame stacks and samplers may differ.
        shares: Each buffer's part of a batch. They add up to 1. Where a part is no whole number of rows, it
            is rounded up or down at random, so that it is exact on average.
        widen: Serve chunks from members whose layouts differ. A vector is padded with zeros to the longest, a path
            that a member lacks is zeros, and `chunks.present[path]` marks what is real.
    """

    _zeros = staticmethod(np.zeros)

    def __init__(
        self,
        buffers: Sequence[ItemBuffer | ReplayBuffer | SequenceBuffer],
        shares: Sequence[float],
        *,
        widen: bool = False,
    ) -> None:
        super().__init__(buffers, shares, widen, (ItemBuffer, ReplayBuffer, SequenceBuffer), "replaybank")

    def reseed(self, seed: Seed) -> None:
        """Start every member's generator afresh, each from a seed of its own that follows from this one."""
        state = generator_state(seed)
        for number, buffer in enumerate(self._buffers):
            buffer.reseed(None if seed is None else [state, number])

    def _future_ids(self, ids: Any, options: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        def read(member: int, own: np.ndarray) -> Any:
            return self._reader(member, "future_ids", options)(own)

        (later, distance), source = _joined(*self._read_own(ids, read))
        return np.concatenate([later, source[..., None]], axis=-1), distance

    def _checked_priorities(self, priorities: Any, mask: Any, source: np.ndarray) -> np.ndarray:
        """Check all priorities before any member gets its own."""
        values = conform(PRIORITIES, priorities, source.shape, "Give one for each id.")
        if mask is not None:
            values = np.where(update_mask(mask, source.shape), values, np.float32(0))
        check_priorities("priorities", values)
        return values

    def _total(self, found: list[np.ndarray], source: np.ndarray) -> np.ndarray:
        return np.asarray(sum(found, np.zeros(source.shape, np.float32)))

    def _held(self, changing: bool = False) -> AllHeld:
        """Hold every member's lock, and take back the members' draws if the call is refused."""
        # In one order for all mixtures and processes, so that two with shared members cannot wait for each other.
        engines = sorted(
            map(engine_of, self._buffers), key=lambda engine: (engine.storage.name or "", id(engine))
        )
        return AllHeld(engines, changing)

    def _layouts(self) -> dict[int, Layout]:
        stores = (engine_of(buffer).store for buffer in self._buffers)
        return {member: store.layout for member, store in enumerate(stores) if store is not None}

    def _route(self, ids: Array, mask: Array = None) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """Check ids. Return the member of each, and the `own_ids` of the members that are named."""
        ids = stacked_ids(ids)
        ids = conform(_IDS, ids, batch_shape(ids, ID_WIDTH))
        source, opened = ids[..., 2].copy(), self._opened()
        if not opened:
            raise NotEnoughData("Nothing has been added to the buffers of this Mixture yet.")
        if mask is not None:
            null = np.array([NULL, NULL, opened[0]], np.int32)
            ids = np.where(update_mask(mask, source.shape)[..., None], ids, null)
            source = ids[..., 2].copy()
        named = np.unique(source).tolist() or opened[:1]
        for member in named:
            if member not in opened:
                came = ids[source == member][0].tolist()
                raise ValueError(f"ids: expected ids that this mixture gave out, got {came}.")
        routes = {member: own_ids(np, ids, member) for member in named}
        for member, own in routes.items():
            engine_of(self._buffers[member]).checked_ids(own)
        return source, routes

    def _finished(self, read: Callable[..., Any], *args: Any) -> Any:
        """Call a function that reads the members, and then decode their lazy frames, with no lock held."""
        for buffer in self._buffers:
            if engine_of(buffer).is_lazy:
                return decoding_after(read, *args, includes_inner=True)
        return read(*args)

    def _draw_parts(self, batch_size: int, read: front.Read) -> Any:
        """Return each member's draw, and how many rows of the batch each gets."""
        counts, edges, most = roundings(self._shares, whole_number("batch_size", batch_size))
        parts = {}
        with self._held():
            self._opened()
            # A member's generator rounds, so that its seed and its checkpoints also fix the mixture's draws.
            shift = engine_of(self._buffers[min(most)]).generator.uniform(1)[0] if edges else 0
            rounding = counts[bisect.bisect(edges, shift)]
            for member in most:
                try:
                    # A member with no row in this batch draws one too, or an empty member would pass by chance.
                    parts[member] = read(member, rounding[member] or 1)
                except NotEnoughData as error:
                    raise NotEnoughData(f"buffers[{member}]: {error}") from None
        return parts, rounding

    def _sample(self, batch_size: int, read: front.Read) -> Any:
        parts, rounding = self._finished(self._draw_parts, batch_size, read)
        source, rows = seating(self._shares, rounding)
        return mixed_record(np, *_joined(parts, {member: rows[member] for member in parts}, source.copy()))

    def _read_own(
        self, ids: Any, read: front.Read
    ) -> tuple[dict[int, Any], dict[int, np.ndarray], np.ndarray]:
        """Have each member read only its own ids. Return the arguments of `_joined`."""
        with self._held():
            source, routes = self._route(ids)
            rows = {member: np.flatnonzero(source == member) for member in routes}
            parts = {member: read(member, own.reshape(-1, 2)[rows[member]]) for member, own in routes.items()}
        return parts, rows, source

    def _get(self, ids: Any, read: front.Read) -> Any:
        return mixed_record(np, *_joined(*self._finished(self._read_own, ids, read)))


def _joined(parts: dict[int, Any], rows: dict[int, np.ndarray], source: np.ndarray) -> tuple[Any, np.ndarray]:
    """Put each member's part at its flat `rows` of a batch in the shape of `source`. Return both."""
    order, first = np.empty(source.size, np.intp), 0  # Where each row lies in the parts, laid end to end.
    for own in rows.values():
        order[own] = np.arange(first, first + len(own))
        first += len(own) or 1  # A member with no row has drawn one all the same.

    def join(*leaves: np.ndarray) -> np.ndarray:
        # For short rows this is several times faster. For a large leaf, the second copy would cost more.
        if source.ndim and leaves[0].nbytes * source.size < _SMALL_BYTES * len(leaves[0]):
            return np.concatenate(leaves).take(order.reshape(source.shape), axis=0)
        joint = np.empty((source.size, *leaves[0].shape[1:]), leaves[0].dtype)
        for own, leaf in zip(rows.values(), leaves, strict=True):
            joint[own] = leaf
        return joint.reshape(source.shape + joint.shape[1:])

    return map_with_optree(join, *parts.values()), source
