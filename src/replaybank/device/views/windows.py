"""Windows: consecutive steps from the starts that `boundaries` allows."""

from replaybank.core.records import Array, Windows
from replaybank.device.store import ring
from replaybank.device.store.episodes import behind, in_episode
from replaybank.device.store.format import Store
from replaybank.device.store.reading import DONE, FIRST, read_fields
from replaybank.device.store.ring import Place


def read_windows(
    store: Store, start: Place, ids: Array, length: int, boundaries: str, weight: Array
) -> Windows:
    """Read the window of each allowed start, which has the given id and weight."""
    xp, format = store.xp, store.format
    offsets = xp.arange(length)
    place = ring.spread(start, offsets)
    padded = boundaries in ("pad", "episode")
    if padded:
        place = in_episode(store, place, offsets)
    elif boundaries == "align_end":
        end = ring.later(start, in_episode(store, place, offsets).ok.sum(axis=-1, dtype=xp.int) - 1)
        place = ring.spread(ring.later(end, -xp.minimum(behind(store, end), length - 1)), offsets)
    numbers = range(format.field_count)
    found = read_fields(store, place, [*numbers, FIRST, DONE], runs=not padded)
    data = format.nesting.join([found[number] for number in numbers])
    return Windows(data, found[FIRST], found[DONE], ring.ids_of(store, place), ids, weight, place.ok)
