"""Where episodes begin and end."""

from typing import Any, Final

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.records import Array
from replaybank.core.steps import PAUSED
from replaybank.device.store import ring
from replaybank.device.store.format import FLAGS, SINCE, Store
from replaybank.device.store.reading import read_columns
from replaybank.device.store.ring import Place

FEW_STEPS: Final = 64
"""Up to this many steps ahead, `ahead` gathers them all at once. Beyond that it bisects."""


def behind(store: Store, place: Place) -> Array:
    """Count the stored steps of a step's episode that come before it. 0 where a place is not `ok`."""
    xp = store.xp
    older = ring.of_env(xp, store.size, place.env) - 1 - place.age
    return xp.minimum(read_columns(store, place, [SINCE])[0], xp.maximum(older, 0))


def in_episode(store: Store, moved: Place, offsets: Any) -> Place:
    """Of places that were moved forward by `offsets`, keep `ok` those still in the episode that they came from."""
    return ring.only(moved, read_columns(store, moved, [SINCE])[0] >= offsets)


def with_margin(store: Store, place: Place, before: int, after: int) -> Place:
    """Keep `ok` the steps that have this many stored steps of their episode on each side."""
    if before:
        place = ring.only(place, place.age < ring.of_env(store.xp, store.size, place.env) - before)
    return Place(place.env, place.age, in_episode(store, ring.later(place, after), before + after).ok)


def running(store: Store) -> Array:
    """Count, for each env, the steps of its episode that has not ended."""
    if store.format.depth:
        return store.next_since
    flags, since = read_columns(store, ring.at_ages(store, store.xp.arange(1)), [FLAGS, SINCE])
    return store.xp.where(flags == PAUSED, since + 1, store.next_since)


def begins_finished_episode(store: Store, place: Place) -> Place:
    """Keep `ok` the first steps of finished episodes."""
    place = ring.only(place, place.age >= ring.of_env(store.xp, running(store), place.env))
    return ring.only(place, read_columns(store, place, [SINCE])[0] == 0)


def on_period(store: Store, place: Place, period: int) -> Place:
    """Keep `ok` the steps whose number in their episode is a multiple of `period`."""
    return place if period == 1 else ring.only(place, read_columns(store, place, [SINCE])[0] % period == 0)


def ahead(store: Store, place: Place, most: int = INDEX_LIMIT, known: int = 0) -> Array:
    """Count the stored steps of a step's episode that come after it, up to `most`. The first `known` surely do."""
    xp = store.xp
    if most - known <= FEW_STEPS:
        offsets = xp.arange(most - known)[:, None] + (known + 1)
        count = in_episode(store, ring.later(place, offsets), offsets).ok.sum(axis=0, dtype=xp.int)
        return count + known if known else count

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = high - (high - low) // 2
        inside = in_episode(store, ring.later(place, middle), middle).ok
        return xp.where(inside, middle, low), xp.where(inside, high, xp.maximum(middle - 1, low))

    most = min(most, store.format.slots)
    high = xp.where(place.ok, xp.minimum(place.age, most), 0)
    return xp.repeat_times(most.bit_length(), halve, (high * 0, high))[0]
