"""Relabelling the ends of episodes, for `update(terminated=)`."""

from replaybank.core.episodes import relabelled
from replaybank.core.records import Array
from replaybank.core.returns import all_out
from replaybank.device.backend import NOWHERE
from replaybank.device.store import ring, writing
from replaybank.device.store.format import FLAGS, OBS_FRAME, Store
from replaybank.device.store.reading import read_columns
from replaybank.device.store.ring import Place


def _spare_row(store: Store) -> Array:
    return store.xp.full((1,), store.format.row_count, store.xp.int)


def ignored(store: Store) -> Array:
    """Count, as a vector of one, the steps inside episodes that `relabel` was given.

    Saved states fix a store's arrays, so the count has none of its own. It takes the `OBS_FRAME` of the row of zeros,
    which no read follows: a place that is not `ok` gets the frame of zeros.
    """
    return store.format.rows.read(store.xp, store.rows, [OBS_FRAME], _spare_row(store), False)[0]


def _flags_and_inner(store: Store, place: Place) -> tuple[Array, Array]:
    (flags,) = read_columns(store, place, [FLAGS])
    return flags, place.ok & (flags == 0) & (place.age > 0)


def inner_steps(store: Store, place: Place) -> Array:
    """Return which of flat places have a later step in their episode."""
    return _flags_and_inner(store, place)[1]


def relabel(store: Store, place: Place, values: dict[int, Array], terminated: Array) -> None:
    """Like `writing.overwrite`, and set `terminated`. If any step is inside an episode, only count those."""
    xp, format = store.xp, store.format
    flags, inner = _flags_and_inner(store, place)
    refused = inner.sum(axis=0, dtype=xp.int)
    count = xp.count_on(ignored(store), refused)
    store.rows = format.rows.write(xp, store.rows, _spare_row(store), {OBS_FRAME: count})

    if format.agents:
        values = {**values, format.at.terminated[0]: terminated}
    flags = relabelled(xp, flags, all_out(terminated, 1))
    rows = writing.overwrite(store, ring.only(place, refused == 0), values, flags)
    ends_newest = (rows != NOWHERE) & (place.age == 0) & (flags != 0)
    envs = xp.where(ends_newest, place.env, format.envs)
    ended = xp.set_at(xp.zeros((format.envs + 1,), xp.int), (envs,), envs * 0 + 1)
    store.next_since = xp.where(ended[:-1] > 0, 0, store.next_since)
