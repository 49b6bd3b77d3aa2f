"""Goals: drawing later steps of an episode, for hindsight and for `future_ids`."""

from typing import Any

from replaybank.core.hindsight import Pick, decay_rate
from replaybank.core.records import Array, Tree
from replaybank.device.backend import Backend, Random
from replaybank.device.samplers.by_age import decaying_below
from replaybank.device.store import episodes, ring
from replaybank.device.store.format import Store
from replaybank.device.store.reading import DONE, STORED, read_tree
from replaybank.device.store.ring import Place


class Surroundings:
    """What `core.hindsight.relabel` may read and draw around a batch of steps."""

    def __init__(self, store: Store, random: Random, place: Place, ids: Array) -> None:
        self._store, self._random, self._place = store, random, place
        self.xp = store.xp
        self.ids, self.behind, self.ahead = ids, episodes.behind(store, place), episodes.ahead(store, place)

    def read(self, pick: Pick, offsets: Array | None) -> Tree:
        place = self._place
        if offsets is not None:
            place = ring.later(place, offsets) if offsets.ndim == 1 else ring.spread(place, offsets)
        return read_tree(self._store, place, pick(self._store.format.nesting.numbers, DONE, STORED))

    def convert(self, path: str, value: Any) -> Array:
        return self.xp.asarray(path, value)

    def chance(self, ratio: float) -> Array:
        return self._random.shares(self._place.ok.shape) < ratio

    def below(self, counts: Array, decay: Any = None) -> Array:
        return _below(self.xp, self._random, counts, decay)


def _below(xp: Backend, random: Random, counts: Array, decay: Any) -> Array:
    """Draw integers below `counts`: uniformly, or in proportion to `decay ** integer`."""
    if decay is None:
        return random.below(counts, counts.shape)
    rate = decay_rate(xp, xp.zeros((), xp.float32) + decay)
    return decaying_below(xp, random, counts, rate, counts.shape[0])


def draw_future(store: Store, random: Random, place: Place, decay: Any, clip: bool) -> tuple[Array, Array]:
    """For each step, draw a step from itself to its episode's last. Return the ids drawn and their distances."""
    xp, ahead = store.xp, episodes.ahead(store, place)
    distance = _below(xp, random, ahead + 1, decay)
    if clip:  # Without a limit, a distance would pass the end with this chance.
        chance = decay ** xp.astype(ahead + 1, xp.float32)
        distance = xp.where(random.shares(ahead.shape) < chance, ahead, distance)
    return ring.ids_of(store, ring.later(place, distance)), xp.astype(distance, xp.int32)
