"""Batches drawn from several buffers in fixed shares."""

import functools
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybank.core.arguments import whole_number
from replaybank.core.errors import NotEnoughData
from replaybank.core.hints import Seed
from replaybank.core.layout import Layout
from replaybank.core.mixture import ID_WIDTH, own_ids
from replaybank.core.seating import roundings
from replaybank.device.calls import inner_steps
from replaybank.device.mixture import interleave, mask_of_labels, seat_tables, select, select_future
from replaybank.front import mixture as front
from replaybank.torch import inputs
from replaybank.torch.dtypes import torch_dtype
from replaybank.torch.items import ItemBuffer
from replaybank.torch.random import first_count
from replaybank.torch.replay import ReplayBuffer
from replaybank.torch.sequences import SequenceBuffer


@torch.compiler.assume_constant_result
def _row_count(shares: tuple[float, ...], count: int, member: int) -> int:
    return roundings(shares, count).most[member]


@torch.compiler.assume_constant_result
def _edges(shares: tuple[float, ...], count: int, device: torch.device) -> Tensor:
    return _tables_on_device(shares, count, device)[0]


@torch.compiler.assume_constant_result
def _seats(shares: tuple[float, ...], count: int, device: torch.device) -> Tensor:
    return _tables_on_device(shares, count, device)[1]


# Kept for good, because a copy from the host would wait, and a CUDA graph may have been captured with the address.
@functools.cache
def _tables_on_device(shares: tuple[float, ...], count: int, device: torch.device) -> list[Tensor]:
    with torch.inference_mode(False):
        return [torch.tensor(table, device=device) for table in seat_tables(shares, count)]


def _interleave(store: Any, *args: Any) -> Any:
    """Join the members' records. This runs as a read of one member, so that it is compiled as their draws are."""
    return interleave(store.xp, *args)


def _shift(store: Any, random: Any) -> Tensor:
    return random.shares((1,))


class Mixture(front.Mixture[ItemBuffer | ReplayBuffer | SequenceBuffer, Tensor]):
    """Draws exact shares of each batch from several buffers on one device. Write to the buffers themselves.

    Its arguments and records are those of `replaybank.Mixture`. It holds no data and is no `nn.Module`: move and
    save its members. The first draw of each batch size copies the order of the rows to the device.
    """

    def __init__(
        self,
        buffers: Sequence[ItemBuffer | ReplayBuffer | SequenceBuffer],
        shares: Sequence[float],
        *,
        widen: bool = False,
    ) -> None:
        kinds = ItemBuffer, ReplayBuffer, SequenceBuffer
        super().__init__(buffers, shares, widen, kinds, "replaybank.torch")

    def size(self) -> Tensor:
        """The number of stored steps as an int64 tensor, without waiting for the device."""
        return functools.reduce(operator.add, [buffer.size() for buffer in self._buffers])

    def reseed(self, seed: "Seed | torch.Generator") -> None:
        """Reseed every member, each with a seed of its own that follows from this one."""
        count = first_count(seed) % 2**64
        for number, buffer in enumerate(self._buffers):
            buffer.reseed(None if seed is None else [count, number])

    def ignored_priorities(self) -> int:
        """Count the NaN, infinite and negative priorities that the members were given so far."""
        return sum(self._buffers[m].ignored_priorities() for m in self._prioritized("ignored_priorities"))

    def _future_ids(self, ids: Any, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        source, routes = self._route(ids)
        parts = {m: self._reader(m, "future_ids", options)(own) for m, own in routes.items()}
        return select_future(self._backend(list(routes)), parts, source)

    def _checked_priorities(self, priorities: Any, mask: Any, source: Tensor) -> Any:
        return priorities  # Each member skips unusable priorities, so none refuses after another has written.

    def _total(self, found: list[Tensor], source: Tensor) -> Tensor:
        return sum(found, torch.zeros_like(source, dtype=torch.float32))

    def _mask_of_labels(self, routes: list[tuple[Any, Tensor]], mask: Any) -> Any:
        if self._can_read_ids():
            return super()._mask_of_labels(routes, mask)
        mask = inputs.check_update_mask(self._backend(self._opened()), mask, routes[0][1])
        return mask_of_labels([inner_steps(buffer._opened(), own, mask) for buffer, own in routes], mask)

    def _can_read_ids(self) -> bool:
        return self._backend(self._opened()).can_loop()

    def _held(self, changing: bool = False) -> nullcontext[None]:
        return nullcontext()  # The members have no locks.

    def _opened(self) -> list[int]:
        members = super()._opened()
        for member in members[1:]:
            device, first = self._buffers[member].device, self._buffers[members[0]].device
            if device != first:
                raise ValueError(
                    f"buffers[{member}]: expected the device of buffers[{members[0]}], {first}, got {device}. "
                    "Move it with to(), or give both the same device=."
                )
        return members

    _check_layouts = inputs.never_compiled(front.Mixture._check_layouts)

    def _layouts(self) -> dict[int, Layout]:
        stores = [buffer._store for buffer in self._buffers]
        return {member: store.format.layout for member, store in enumerate(stores) if store is not None}

    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        return self._backend(self._opened()).zeros(shape, torch_dtype("chunks", dtype))

    def _backend(self, members: list[int]) -> Any:
        if not members:
            raise NotEnoughData("Nothing has been added to the buffers of this Mixture yet.")
        return self._buffers[members[0]]._xp

    def _route(self, ids: Any, mask: Any = None) -> tuple[Tensor, dict[int, Tensor]]:
        """Check ids. Return the member of each, and the `own_ids` of the members that have a layout."""
        members = self._opened()
        xp = self._backend(members)
        ids = inputs.check_ids(xp, ids, ID_WIDTH)
        return ids[..., 2].clone(), {member: own_ids(xp, ids, member) for member in members}

    def _sample(self, batch_size: int, read: front.Read) -> Any:
        count, members = operator.index(whole_number("batch_size", batch_size)), self._opened()
        # Adding 0 gives `torch.compile` a plain constant. In PyTorch 2.13 it fails on `type()` of the result itself.
        counts = {member: _row_count(self._shares, count, member) + 0 for member in self._drawn()}
        xp = self._backend(members)
        for member in counts:
            if member not in members:
                raise NotEnoughData(f"buffers[{member}]: Nothing has been added to it yet. Give it example=.")
        parts = {member: read(member, rows) for member, rows in counts.items()}
        edges, seats = _edges(self._shares, count, xp.device), _seats(self._shares, count, xp.device)
        # The shares are rounded by a member's random numbers, so its seed and checkpoints fix the mixture's draws.
        shift = self._buffers[self._drawn()[0]]._draw(_shift) if len(edges) else None
        return self._buffers[members[0]]._read(_interleave, parts, edges, seats, shift)

    def _get(self, ids: Any, read: front.Read) -> Any:
        """Have each member read its own ids, and take each row from its member."""
        source, routes = self._route(ids)
        parts = {member: read(member, own) for member, own in routes.items()}
        return select(self._backend(list(parts)), parts, source)
