"""Joining the records of a mixture's members. `core.seating` has the number and the order of their rows."""

import functools
import operator
from typing import Any

import numpy as np

from replaybank.core.ids import NULL
from replaybank.core.mixture import mixed_record
from replaybank.core.nesting import map_leaves
from replaybank.core.records import Array, Windows
from replaybank.core.returns import with_trailing_axes
from replaybank.core.seating import roundings, seating
from replaybank.device.backend import Backend


def seat_tables(shares: tuple[float, ...], batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `edges` of a batch's roundings, and `[roundings, 2, batch]` seats.

    Shapes are fixed, so every member draws its part rounded up. The seats give each row of the batch its place among
    those draws, put one after another, and its member.
    """
    counts, edges, most = roundings(shares, batch_size)
    seats = np.empty((len(counts), 2, batch_size), np.int32)
    for (order, source), rounding in zip(seats, counts, strict=True):
        source[:], rows = seating(shares, rounding)
        for member, first in zip(most, np.cumsum([0, *most.values()]), strict=False):
            order[rows[member]] = first + np.arange(rounding[member])
    return np.array(edges, np.float32), seats


def interleave(xp: Backend, parts: dict[int, Any], edges: Array, seats: Array, shift: Array | None) -> Any:
    """Make a batch of what the members drew. If a member drew nothing, the shares cannot hold, and all of it is empty.

    Args:
        parts: The record of each member with a share above 0.
        edges: From `seat_tables`.
        seats: From `seat_tables`.
        shift: `[1]`, uniform in 0..1, which picks the rounding. None if there is only one.
    """
    order, source = (seats if shift is None else xp.take(seats, (shift >= edges).sum()[None]))[0]
    source = source + 0  # A copy, as the caller may change it.
    if shift is not None:
        for member, part in parts.items():
            # The largest weight of a member's rows is 1, also when the row that had it is left out.
            kept = xp.arange(len(part.weight)) < (source == member).sum()
            largest = xp.where(kept, part.weight, 0).max()
            part.weight = part.weight / xp.where(largest > 0, largest, 1)
    whole = xp.concatenate([part.mask.any()[None] for part in parts.values()]).all()

    def combine(*leaves: Array) -> Array:
        joint = xp.take(xp.concatenate(leaves), order)
        return xp.where(whole, joint, xp.zeros((), joint.dtype))

    record = map_leaves(combine, *parts.values())
    record.ids = xp.where(whole, record.ids, NULL)
    if isinstance(record, Windows):
        record.start = xp.where(whole, record.start, NULL)
    return mixed_record(xp, record, source)


def select(xp: Backend, parts: dict[int, Any], source: Array) -> Any:
    """Merge what each member read for its own ids. Rows of no member are empty in all parts."""
    chosen = [source == member for member in list(parts)[1:]]

    def combine(joint: Array, *leaves: Array) -> Array:
        for rows, leaf in zip(chosen, leaves, strict=True):
            joint = xp.where(with_trailing_axes(rows, leaf), leaf, joint)
        return joint

    return mixed_record(xp, map_leaves(combine, *parts.values()), source)


def select_future(xp: Backend, parts: dict[int, tuple[Array, Array]], source: Array) -> tuple[Array, Array]:
    """Like `select`, for what each member's `future_ids` gave."""
    later, distance = parts[min(parts)]
    for member in sorted(parts)[1:]:
        later = xp.where((source == member)[..., None], parts[member][0], later)
        distance = xp.where(source == member, parts[member][1], distance)
    return xp.concatenate([later, source[..., None]], -1), distance


def mask_of_labels(inner: list[Array], mask: Array) -> Array:
    """Return the mask of a compiled `update(terminated=)`, given each member's `inner_steps`.

    If any step is inside an episode, the mask keeps only such steps. Their members then count them, and none changes.
    """
    found = functools.reduce(operator.or_, inner)
    return found | (~found.any() if mask is None else ~found.any() & mask)
