"""Dropping the oldest steps when the ring of frames laps before the ring of rows does."""

from typing import Any

from replaybank.core.records import Array
from replaybank.device.store import ring
from replaybank.device.store.format import OBS_FRAME, Format, Store
from replaybank.device.store.frames import Written
from replaybank.device.store.stream import Stream


def most_dropped(format: Format, length: int) -> int:
    """Bound the steps of an env that a write of `length` entries can drop for want of frames."""
    if not format.depth or format.always_fits:
        return 0
    # Each step begins at a later frame than the one before, so a frame written costs at most one step.
    return min(format.slots, 2 * format.depth * length)


def drop_overwritten(store: Store, stream: Stream, written: Written) -> None:
    """After a write: drop the steps whose frames it has overwritten."""
    xp, format = store.xp, store.format
    slots, most = format.frame_slots, most_dropped(format, stream.length)

    def unchanged(size: Array, surplus: Array, *_: Any) -> tuple[Array, Array]:
        return size, surplus

    def measured(
        size: Array, surplus: Array, rows: Any, head: Array, frame_head: Array, new: Any, written: Any
    ) -> tuple[Array, Array]:
        first_slot, count, intact = written
        age = size - 1 - xp.arange(most)[:, None]
        row = ring.row_of_slot(format, xp.arange(format.envs), xp.retreat(head, age + 1, format.slots))
        (pointers,) = format.rows.read(xp, rows, [OBS_FRAME], xp.where(age >= 0, row, 0), False)
        gone = (age >= new) & (xp.retreat(pointers, first_slot, slots) < count)
        kept = size - gone.sum(axis=0, dtype=xp.int)
        if intact is not None:
            kept = xp.where(intact < new, xp.minimum(size, intact), kept)
        # If the oldest step stays, its pointer gives the exact surplus. That of a new step may not be stored yet.
        used = slots - xp.retreat(pointers[0], frame_head, slots)
        return kept, xp.where((kept == size) & (size > new), used - size, surplus)

    # The oldest rows are out of the cache, and while there is spare room nothing need look at them.
    size, store.surplus = xp.shortcut(
        lambda: store.surplus <= slots - store.size,
        unchanged,
        measured,
        *(store.size, store.surplus, store.rows, store.head, store.frame_head, stream.count),
        (written.first_slot, written.count, written.intact),
    )
    if size is not store.size:
        store.evicted = xp.count_on(store.evicted, store.size - size)
        store.lapped, store.size = store.lapped | (size < store.size), size
