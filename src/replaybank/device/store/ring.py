"""Ring arithmetic: the places of steps, their rows in the tables, and their ids."""

from typing import Any, NamedTuple

from replaybank.core.records import Array
from replaybank.device.backend import Backend
from replaybank.device.store.format import Format, Store


class Place(NamedTuple):
    """Steps, by env and by age: 0 is the env's newest. Where `ok` is False the rest means nothing.

    `age` and `ok` have one shape, with at least one axis. `env` broadcasts to it.
    """

    env: Array
    age: Array
    ok: Array


def only(place: Place, condition: Array) -> Place:
    return Place(place.env, place.age, place.ok & condition)


def later(place: Place, offsets: Any) -> Place:
    """Move each step forward in time by its own offset. A step past the newest is not `ok`."""
    age = place.age - offsets
    return Place(place.env, age, place.ok & (age >= 0))


def spread(place: Place, offsets: Array) -> Place:
    """Like `later`, for several offsets from each step, along a new last axis."""
    return later(Place(place.env[..., None], place.age[..., None], place.ok[..., None]), offsets)


def of_env(xp: Backend, values: Array, env: Array) -> Array:
    """Look up a number that each env has. The result broadcasts as `env` does."""
    return values if values.shape[0] == 1 else xp.pick(values, env)


def at_ages(store: Store, age: Array) -> Place:
    """Return the places of `[..., env]` or `[..., 1]` ages. Those of steps that are not stored are not `ok`."""
    ok = (age >= 0) & (age < store.size)
    return Place(store.xp.arange(store.format.envs), store.xp.broadcast_to(age, ok.shape), ok)


def row_of_slot(format: Format, env: Array, slot: Array) -> Array:
    if format.envs == 1:
        return slot
    return slot * format.envs + env if format.time_major else env * format.slots + slot


def row_of(store: Store, place: Place) -> Array:
    """Return the rows of places, as indices into the tables. Where a place is not `ok` it may be out of range."""
    xp, format = store.xp, store.format
    slot = xp.retreat(of_env(xp, store.head, place.env), place.age + 1, format.slots)
    return row_of_slot(format, place.env, slot)


def row_or_spare(store: Store, place: Place) -> Array:
    """Like `row_of`, with the index just past the last row where a place is not `ok`."""
    return store.xp.where(place.ok, row_of(store, place), store.format.row_count)


def at_rows(store: Store, row: Array) -> Place:
    """Undo `row_of`."""
    xp, format = store.xp, store.format
    if format.envs == 1:
        env, slot = xp.arange(1), row
    elif format.time_major:
        slot = xp.divide(row, format.envs)
        env = row - slot * format.envs
    else:
        env = xp.divide(row, format.slots)
        slot = row - env * format.slots
    age = xp.retreat(of_env(xp, store.head, env), slot + 1, format.slots)
    return Place(env, age, age < of_env(xp, store.size, env))


def ids_of(store: Store, place: Place) -> Array:
    return store.xp.ids_at(store.next_ids, place.env, place.age, place.ok)


def locate(store: Store, ids: Array) -> Place:
    """Return the places of `[n, 2]` ids. One that is null, stale or foreign is not `ok`."""
    xp = store.xp
    env, age = xp.ages_of(store.next_ids, ids)
    ok = (age >= 0) & (age < of_env(xp, store.size, env))
    return Place(env, xp.where(ok, age, 0), ok)
