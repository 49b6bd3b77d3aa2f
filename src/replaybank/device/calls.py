"""What a buffer's methods do, once their arguments are checked. Each joins the store, the sampler and a view.

Ids come as int32 `[..., 2]`, with any leading axes.
"""

import math
from typing import Any

from replaybank.core.chunks import CheckedOffsets
from replaybank.core.exclusion import priority_of
from replaybank.core.ids import NULL
from replaybank.core.nesting import map_leaves
from replaybank.core.options import Hindsight
from replaybank.core.records import Array, Batch, Chunks, Transitions, Tree, Windows
from replaybank.core.starts import ANY_STEP, Starts
from replaybank.device.backend import Backend, Random
from replaybank.device.samplers.base import sampler_of
from replaybank.device.samplers.by_priority import priorities_of
from replaybank.device.samplers.starts import allowed, draw_starts, needs_rejection
from replaybank.device.store import reading, ring, writing
from replaybank.device.store.format import FLAGS, Format, Store
from replaybank.device.store.ring import Place
from replaybank.device.store.room import require_room
from replaybank.device.store.stream import OneEntry, Stream
from replaybank.device.views import batches, goals
from replaybank.device.views.unread import read_unread  # noqa: F401


def allocate(xp: Backend, format: Format) -> Store:
    store = writing.allocate(xp, format)
    sampler_of(store).allocate(store)
    return store


def clear(store: Store) -> None:
    writing.clear(store)
    sampler_of(store).clear(store)


def write(store: Store, arrays: list[Array], mask: Array, priority: Array, length: int | None) -> None:
    """Add arrays that lead with `[env]`, or if `length` is given with `[length, env]`. `mask` may be None."""
    if length == 0:
        return
    xp, format = store.xp, store.format
    stream = OneEntry(xp, mask) if length is None else Stream(xp, (length, format.envs), mask)
    sampler_of(store).after_write(store, stream, writing.append(store, arrays, stream), priority)


def _locate(store: Store, ids: Array, mask: Array = None) -> Place:
    place = ring.locate(store, ids if ids.ndim == 2 else ids.reshape(-1, 2))
    return place if mask is None else ring.only(place, mask.reshape(-1))


def _shaped_like(ids: Array, flat: Tree) -> Tree:
    """Give what was read for the flattened ids their leading axes."""
    if ids.ndim == 2:
        return flat
    return map_leaves(lambda leaf: leaf.reshape((*ids.shape[:-1], *leaf.shape[1:])), flat)


def update(store: Store, ids: Array, values: dict[int, Array], mask: Array, terminated: Array = None) -> None:
    """`values` maps numbers of the layout's fields to arrays. `mask` is None, a scalar or one for each id."""
    place = _locate(store, ids, mask)
    if count := place.ok.shape[0]:
        axes = ids.ndim - 1
        flat = {number: array.reshape((count, *array.shape[axes:])) for number, array in values.items()}
        if terminated is None:
            writing.overwrite(store, place, flat)
        else:
            shape = (count, store.format.agents) if store.format.agents else (count,)
            given = terminated.reshape(shape) if terminated.ndim else store.xp.broadcast_to(terminated, shape)
            writing.relabel(store, place, flat, given)


def inner_steps(store: Store, ids: Array, mask: Array) -> Array:
    """Return which ids of an update have a later step in their episode."""
    place = _locate(store, ids, mask)
    return _shaped_like(ids, writing.is_inner(place, *reading.read_columns(store, place, [FLAGS])))


def update_priorities(store: Store, ids: Array, priorities: Array, mask: Array) -> None:
    place, given = _locate(store, ids, mask), ids[..., 1] != NULL
    if place.ok.shape[0]:
        given = given if mask is None else given & mask
        priorities_of(store).set_priorities(store, place, given.reshape(-1), priorities.reshape(-1))


def priorities(store: Store, ids: Array) -> Array:
    stored = priorities_of(store).priorities(store, _locate(store, ids))
    return _shaped_like(ids, priority_of(store.xp, stored))


def set_excluded(store: Store, ids: Array, mask: Array, excluded: Any) -> None:
    place = _locate(store, ids, mask)
    if place.ok.shape[0]:
        priorities_of(store).set_excluded(store, place, excluded)


def size(store: Store) -> Array:
    return store.size.sum(dtype=store.xp.int)


def newest_ids(store: Store, count: int, starts: Starts | None = None) -> Array:
    """With `starts`, the ids of steps that it does not allow, and of excluded steps, are null."""
    require_room(store, "newest", count * store.format.envs)
    place = ring.at_ages(store, count - 1 - store.xp.arange(count)[:, None])
    if starts is not None:
        place = sampler_of(store).included(store, allowed(store, place, starts))
    ids = ring.ids_of(store, place)
    return ids[:, 0] if store.format.config.num_envs is None else ids


def sizes(store: Store) -> Array:
    counts = store.xp.astype(store.size, store.xp.int32)
    return counts.reshape(()) if store.format.config.num_envs is None else counts


def ids_at(store: Store, age: Array, env: Array) -> Array:
    """`age` and `env` have one shape, or either is a scalar. `env` is None for a lone env."""
    xp, shape = store.xp, age.shape if age.ndim or env is None else env.shape
    age = xp.broadcast_to(age, shape).reshape(-1)
    ok = age >= 0
    if env is None:
        env = xp.zeros(age.shape, xp.int)
    else:
        env = xp.broadcast_to(env, shape).reshape(-1)
        ok = ok & (env >= 0) & (env < store.format.envs)
        env = xp.where(ok, env, 0)
    ok = ok & (age < ring.of_env(xp, store.size, env))
    return ring.ids_of(store, Place(env, age, ok)).reshape((*shape, 2))


def age(store: Store, ids: Array) -> Array:
    xp, place = store.xp, _locate(store, ids)
    return _shaped_like(ids, xp.astype(xp.where(place.ok, place.age, -1), xp.int32))


def next_ids(store: Store) -> Array:
    """Return the id that each env's next step will get."""
    xp, envs = store.xp, store.format.envs
    return xp.ids_at(store.next_ids, xp.arange(envs), xp.full((envs,), -1, xp.int), None)


def can_sample(store: Store, random: Random, starts: Starts) -> Array:
    # A buffer that is full for want of spare room may never reach `min_size`.
    enough = (size(store) >= store.format.config.min_size) | reading.is_full(store)
    if needs_rejection(store, starts):
        return enough & draw_starts(store, random, 1, starts).ok[0]
    return enough & (sampler_of(store).total_mass(store, starts.reserve) > 0)


def contents(store: Store, ids: Array, paths: tuple[str, ...] | None) -> Tree:
    """With `paths`, return a list with the values at each."""
    place = _locate(store, ids)
    if paths is None:
        return batches.read_data(store, place)
    return [reading.read_tree(store, place, store.format.paths.numbers(path)) for path in paths]


def sample_ids(store: Store, random: Random, count: int, starts: Starts) -> Array:
    require_room(store, "batch_size", count)
    return ring.ids_of(store, draw_starts(store, random, count, starts))


def sample_items(store: Store, random: Random, count: int, beta: Any) -> Batch:
    require_room(store, "batch_size", count, store.format.entry_bytes)
    place = sampler_of(store).draw(store, random, count)
    return batches.read_items(store, place, ring.ids_of(store, place), beta)


def get_items(store: Store, ids: Array, beta: Any) -> Batch:
    return _shaped_like(ids, batches.read_items(store, _locate(store, ids), ids.reshape(-1, 2), beta))


def sample_transitions(
    store: Store, random: Random, count: int, gamma: Any, n_step: int, hindsight: Hindsight | None, beta: Any
) -> Transitions:
    require_room(store, "batch_size", count, store.format.entry_bytes, n_step)
    place = draw_starts(store, random, count, ANY_STEP)
    ids = ring.ids_of(store, place)
    return batches.read_transitions(store, random, place, ids, gamma, n_step, hindsight, beta)


def get_transitions(
    store: Store, random: Random, ids: Array, gamma: Any, n_step: int, hindsight: Hindsight | None, beta: Any
) -> Transitions:
    place, flat = _locate(store, ids), ids.reshape(-1, 2)
    batch = batches.read_transitions(store, random, place, flat, gamma, n_step, hindsight, beta)
    return _shaped_like(ids, batch)


def sample_windows(
    store: Store, random: Random, count: int, length: int, boundaries: str, beta: Any
) -> Windows:
    require_room(store, "batch_size", count * length, store.format.entry_bytes)
    start = draw_starts(store, random, count, Starts.of_windows(length, boundaries))
    weight = sampler_of(store).weights(store, start, beta)
    return batches.read_windows(store, start, ring.ids_of(store, start), length, boundaries, weight)


def get_windows(store: Store, ids: Array, length: int, boundaries: str, beta: Any) -> Windows:
    require_room(store, "ids", math.prod(ids.shape[:-1]) * length, store.format.entry_bytes)
    start = allowed(store, _locate(store, ids), Starts.of_windows(length, boundaries))
    weight = sampler_of(store).weights(store, start, beta)
    windows = batches.read_windows(store, start, ids.reshape(-1, 2), length, boundaries, weight)
    return _shaped_like(ids, windows)


def sample_chunks(
    store: Store, random: Random, count: int, starts: Starts, offsets: CheckedOffsets, pad: str, beta: Any
) -> Chunks:
    require_room(store, "batch_size", count, store.format.paths.chunk_bytes(offsets))
    place = draw_starts(store, random, count, starts)
    return batches.read_chunks(store, place, ring.ids_of(store, place), starts, offsets, pad, beta)


def get_chunks(store: Store, ids: Array, offsets: CheckedOffsets, pad: str, beta: Any) -> Chunks:
    require_room(store, "ids", math.prod(ids.shape[:-1]), store.format.paths.chunk_bytes(offsets))
    place, flat = _locate(store, ids), ids.reshape(-1, 2)
    return _shaped_like(ids, batches.read_chunks(store, place, flat, ANY_STEP, offsets, pad, beta))


def future_ids(store: Store, random: Random, ids: Array, decay: Any, clip: bool) -> tuple[Array, Array]:
    return _shaped_like(ids, goals.draw_future(store, random, _locate(store, ids), decay, clip))
