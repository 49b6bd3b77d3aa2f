"""Reading what is stored at given places. Everything is zero where a place is not `ok`."""

from collections.abc import Sequence
from typing import Final

from replaybank.core.nesting import map_leaves
from replaybank.core.records import Array, Tree
from replaybank.core.steps import TERMINATED, TRUNCATED
from replaybank.device.store import frames, ring
from replaybank.device.store.format import FLAGS, NEXT_FRAME, OBS_FRAME, SINCE, Format, Store
from replaybank.device.store.ring import Place

# Facts about a step that `read_fields` takes beside the numbers of fields.
FIRST: Final = -1  # It begins its episode.
DONE: Final = -2  # It ends its episode.
STORED: Final = -3  # Its place is `ok`.


def is_full(store: Store) -> Array:
    full = store.size == store.format.slots
    return (full | store.lapped if store.format.depth else full).all()


def read_columns(store: Store, place: Place, columns: Sequence[int], runs: bool = False) -> list[Array]:
    """Read columns of the rows. `runs` says that the places' last axis is consecutive steps."""
    format = store.format
    index = ring.row_or_spare(store, place)
    return format.rows.read(store.xp, store.rows, columns, index, runs and not format.time_major)


def next_obs_column(format: Format) -> int:
    """Return the column from which `next_obs_pointer` works."""
    return NEXT_FRAME if format.depth > 1 else OBS_FRAME


def next_obs_pointer(store: Store, column: Array) -> Array:
    format = store.format
    return column if format.depth > 1 else store.xp.advance(column, 1, format.frame_slots)


def read_next_obs(store: Store, place: Place) -> list[Array]:
    (column,) = read_columns(store, place, [next_obs_column(store.format)])
    return frames.read(store, place, next_obs_pointer(store, column))


def _column_for(format: Format, number: int) -> int:
    if number in format.columns:
        return format.columns[number]
    if number < 0:
        return SINCE if number == FIRST else FLAGS
    if number in format.at.obs:
        return OBS_FRAME
    return next_obs_column(format) if number in format.at.next_obs else FLAGS


def read_fields(store: Store, place: Place, numbers: Sequence[int], runs: bool = False) -> dict[int, Array]:
    """Read the fields of the layout that have these numbers, and `FIRST`, `DONE` or `STORED` if asked."""
    xp, format = store.xp, store.format
    columns = sorted({_column_for(format, number) for number in numbers if number != STORED})
    row = dict(zip(columns, read_columns(store, place, columns, runs), strict=True))
    found = {STORED: place.ok}
    for number in numbers:
        if number in found:
            continue
        column = row[_column_for(format, number)]
        if number in format.columns:
            found[number] = column
        elif number == FIRST:
            found[number] = place.ok & (column == 0)
        elif number == DONE and format.depth:
            found[number] = xp.astype(column, xp.bool)
        elif number == DONE:  # Any flag ends an episode, except `PAUSED`, which is 1, on the newest row.
            found[number] = column > xp.astype(place.age == 0, column.dtype)
        elif number in format.at.obs or number in format.at.next_obs:
            own = format.at.obs if number in format.at.obs else format.at.next_obs
            pointer = column if number in format.at.obs else next_obs_pointer(store, column)
            leaves = [leaf for leaf in range(len(own)) if own[leaf] in numbers]
            for leaf, array in zip(leaves, frames.read(store, place, pointer, leaves), strict=True):
                found[own[leaf]] = array
        else:
            flag = TERMINATED if number in format.at.terminated else TRUNCATED
            found[number] = xp.astype(column & flag, xp.bool)
    return found


def read_tree(store: Store, place: Place, wanted: Tree) -> Tree:
    """Like `read_fields`, for a tree of numbers. Return it with each field in its number's place."""
    numbers: list[int] = []
    map_leaves(lambda number: numbers.append(number) or number, wanted)  # type: ignore[func-returns-value]
    found = read_fields(store, place, numbers)
    return map_leaves(lambda number: found[number], wanted)
