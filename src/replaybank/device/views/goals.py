"""Transitions with new goals. `core.hindsight` has the rules, and this file gives it the stored steps."""

from typing import Any

from replaybank.core.hindsight import Pick, decay_rate, relabel
from replaybank.core.nesting import map_leaves
from replaybank.core.options import Hindsight
from replaybank.core.records import Array, Transitions, Tree
from replaybank.device.backend import Random
from replaybank.device.samplers.by_age import decaying_below
from replaybank.device.store import episodes, ring
from replaybank.device.store.format import Store
from replaybank.device.store.reading import DONE, STORED, read_fields
from replaybank.device.store.ring import Place


class _Surroundings:
    def __init__(self, store: Store, random: Random, place: Place, ids: Array) -> None:
        self._store, self._random, self._place = store, random, place
        self.xp: Any = store.xp
        self.ids, self.behind, self.ahead = ids, episodes.behind(store, place), episodes.ahead(store, place)

    def read(self, pick: Pick, offsets: Array | None) -> Tree:
        place = self._place
        if offsets is not None:
            place = ring.later(place, offsets) if offsets.ndim == 1 else ring.spread(place, offsets)
        wanted, numbers = pick(self._store.format.nesting.numbers, DONE, STORED), []
        map_leaves(lambda number: numbers.append(number) or number, wanted)  # type: ignore[func-returns-value]
        found = read_fields(self._store, place, numbers)
        return map_leaves(lambda number: found[number], wanted)

    def convert(self, path: str, value: Any) -> Array:
        return self.xp.asarray(path, value)

    def chance(self, ratio: float) -> Array:
        return self._random.shares(self._place.ok.shape) < ratio

    def below(self, counts: Array, decay: Any = None) -> Array:
        if decay is None:
            return self._random.below(counts, counts.shape)
        xp = self.xp
        rate = decay_rate(xp, xp.zeros((), xp.float32) + decay)
        return decaying_below(xp, self._random, counts, rate, counts.shape[0])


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
    batch.weight = store.format.sampler.weights(store, place, beta)
    return batch
