"""Joining the records of a mixture's members. `core.mixture` has the shares and the order of the rows."""

from typing import Any

import numpy as np

from replaybank.core.ids import NULL
from replaybank.core.mixture import mixed_record, seating
from replaybank.core.nesting import map_leaves
from replaybank.core.records import Array, Windows
from replaybank.core.returns import with_trailing_axes
from replaybank.device.backend import Backend


def row_order(shares: tuple[float, ...], count: int) -> np.ndarray:
    """Return where each row of a batch lies once the members' rows are put one after another."""
    return np.argsort(np.concatenate(list(seating(shares, count).rows.values())))


def interleave(xp: Backend, parts: list[Any], order: Array, source: Array) -> Any:
    """Make a batch of what the members drew. If one drew nothing, the shares cannot hold, and all of it is empty."""
    whole = xp.concatenate([part.mask.any()[None] for part in parts]).all()
    surely_whole = xp.surely(whole)

    def combine(*leaves: Array) -> Array:
        joint = xp.take(xp.concatenate(leaves), order)
        return joint if surely_whole else xp.where(whole, joint, xp.zeros((), joint.dtype))

    record = map_leaves(combine, *parts)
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
