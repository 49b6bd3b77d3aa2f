"""Where episodes begin and end."""

from typing import Any

from replaybank.core.records import Array
from replaybank.device.store import ring
from replaybank.device.store.format import SINCE, Store
from replaybank.device.store.reading import read_columns
from replaybank.device.store.ring import Place


def behind(store: Store, place: Place) -> Array:
    """Count the stored steps of a step's episode that come before it. 0 where a place is not `ok`."""
    xp = store.xp
    older = ring.of_env(xp, store.size, place.env) - 1 - place.age
    return xp.minimum(read_columns(store, place, [SINCE])[0], xp.maximum(older, 0))


def in_episode(store: Store, moved: Place, offsets: Any) -> Place:
    """Of places that were moved forward by `offsets`, keep `ok` those still in the episode that they came from."""
    return ring.only(moved, read_columns(store, moved, [SINCE])[0] >= offsets)


def ahead(store: Store, place: Place) -> Array:
    """Count the stored steps of a step's episode that come after it, by bisection."""
    xp = store.xp

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = high - (high - low) // 2
        inside = in_episode(store, ring.later(place, middle), middle).ok
        return xp.where(inside, middle, low), xp.where(inside, high, xp.maximum(middle - 1, low))

    high = xp.where(place.ok, place.age, 0)
    return xp.repeat_times(store.format.slots.bit_length(), halve, (high * 0, high))[0]
