"""Chunks: some fields of the steps around a drawn one, each at offsets of its own."""

from typing import Any

from replaybank.core.chunks import CheckedOffsets
from replaybank.core.records import Array, Chunks
from replaybank.core.starts import Starts
from replaybank.device.samplers.base import sampler_of
from replaybank.device.store import episodes
from replaybank.device.store.format import Store
from replaybank.device.store.reading import read_tree
from replaybank.device.store.ring import Place


def read_chunks(
    store: Store, place: Place, ids: Array, starts: Starts, offsets: CheckedOffsets, pad: str, beta: Any
) -> Chunks:
    """Read around steps that `starts` allows, so that no episode ends within its margins."""
    xp, format = store.xp, store.format
    listed = [(own,) if isinstance(own, int) else own for _, own in offsets]
    earliest, latest = min([min(own) for own in listed]), max([max(own) for own in listed])
    # Each step's episode reaches from `first` to `last`, as far as any offset cares.
    first = -episodes.behind(store, place)[:, None] if -earliest > starts.before else -starts.before
    last = (
        episodes.ahead(store, place, latest, starts.after)[:, None] if latest > starts.after else starts.after
    )
    env, age, ok = place.env[:, None], place.age[:, None], place.ok[:, None]

    data, valid = {}, {}
    for (path, given), own in zip(offsets, listed, strict=True):
        wanted = xp.integers(own)
        nearest = xp.minimum(xp.maximum(wanted, first), last)
        real = ok & (nearest == wanted)
        steps = Place(env, age - nearest, real if pad == "zero" else real | ok)
        if isinstance(given, int):
            steps, real = Place(place.env, steps.age[:, 0], steps.ok[:, 0]), real[:, 0]
        data[path], valid[path] = read_tree(store, steps, format.paths.numbers(path)), real
    return Chunks(data, valid, ids, sampler_of(store).weights(store, place, beta), place.ok)
