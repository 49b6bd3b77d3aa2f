"""Items: what was added, as it was added."""

from typing import Any

from replaybank.core.records import Array, Batch, Tree
from replaybank.device.samplers.base import sampler_of
from replaybank.device.store.format import Store
from replaybank.device.store.reading import read_fields
from replaybank.device.store.ring import Place


def read_data(store: Store, place: Place) -> Tree:
    numbers = range(store.format.field_count)
    found = read_fields(store, place, numbers)
    return store.format.nesting.join([found[number] for number in numbers])


def read_items(store: Store, place: Place, ids: Array, beta: Any) -> Batch:
    return Batch(read_data(store, place), ids, sampler_of(store).weights(store, place, beta), place.ok)
