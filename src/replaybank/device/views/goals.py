"""Goals: transitions with new ones (the device's side of `core.hindsight`), and the future steps that give them."""

from typing import Any

from replaybank.core.hindsight import Pick, decay_rate, relabel
from replaybank.core.options import Hindsight
from replaybank.core.records import Array, Transitions, Tree
from replaybank.device.backend import Backend, Random
from replaybank.device.samplers.base import sampler_of
from replaybank.device.samplers.by_age import decaying_below
from replaybank.device.store import episodes, ring
from replaybank.device.store.format import Store
from replaybank.device.store.reading import DONE, STORED, read_tree
from replaybank.device.store.ring import Place


class _Surroundings:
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
    return decaying_below(
        xp, random, counts, decay_rate(xp, xp.zeros((), xp.float32) + decay), counts.shape[0]
    )


def draw_future(store: Store, random: Random, place: Place, decay: Any, clip: bool) -> tuple[Array, Array]:
    """Draw for each step one from itself to its episode's last. Return their ids and distances."""
    xp, ahead = store.xp, episodes.ahead(store, place)
    distance = _below(xp, random, ahead + 1, decay)
    if clip:  # Without a limit, a distance would pass the end with this chance.
        distance = xp.where(
            random.shares(ahead.shape) < decay ** xp.astype(ahead + 1, xp.float32), ahead, distance
        )
    return ring.ids_of(store, ring.later(place, distance)), xp.astype(distance, xp.int32)


def read_relabelled(
    store: Store,
    random: Random,
    place: Place,
    ids: Array,
    gamma: Any,
    n_step: int,
    options: Hindsight,
    beta: Any,
) -> Transitions:
    batch = relabel(options, _Surroundings(store, random, place, ids), gamma, n_step)
    batch.weight = sampler_of(store).weights(store, place, beta)
    return batch
