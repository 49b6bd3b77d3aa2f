"""Reading each step once and in order, from a cursor that the caller keeps.

A position is held here as a lag: how many steps the env has written from that position on.
"""

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.cursors import Cursor
from replaybank.core.records import Array, Windows
from replaybank.core.starts import Starts
from replaybank.device.backend import Backend, Random
from replaybank.device.samplers.base import sampler_of
from replaybank.device.samplers.starts import draw_starts
from replaybank.device.store import ring
from replaybank.device.store.format import Store
from replaybank.device.store.ring import Place
from replaybank.device.store.room import require_room
from replaybank.device.views.batches import read_windows

_SIGN = -(2**31)


def _ids_at(store: Store, lag: Array) -> Array:
    return ring.ids_of(store, Place(store.xp.arange(store.format.envs), lag - 1, lag >= 0))


def _lag_of(store: Store, start: Array) -> Array:
    """Undo `_ids_at`. A cursor that is ahead of the buffer cannot be refused without waiting, and gets 0."""
    xp = store.xp
    lag, coming = xp.ages_of(store.next_ids, start)[1] + 1, _ids_at(store, store.size * 0)
    # JAX has no age for a step that lies 2**31 or more back, so compare the words. The low one is unsigned.
    lower = (start[:, 0] ^ _SIGN) < (coming[:, 0] ^ _SIGN)
    earlier = xp.where(start[:, 1] == coming[:, 1], lower, start[:, 1] < coming[:, 1])
    return xp.where(lag > 0, lag, xp.where(earlier, INDEX_LIMIT, 0))


def new_cursor(store: Store, skip_stored: bool) -> Cursor:
    xp = store.xp
    overlap = xp.zeros((store.format.envs,), xp.int32)
    start = _ids_at(store, store.size * 0 if skip_stored else store.size)
    return Cursor(start, overlap, xp.zeros((), xp.int32), xp.zeros((), xp.int))


def backlog(store: Store, cursor: Cursor) -> Array:
    xp = store.xp
    steps = xp.astype(xp.minimum(_lag_of(store, cursor.start), store.size), xp.int32)
    return steps.reshape(()) if store.format.config.num_envs is None else steps


def _shares(xp: Backend, ready: Array, count: int) -> Array:
    """Count the windows that each env gives, if envs take turns to give a `ready` one until there are `count`."""
    ready = xp.minimum(ready, count)
    ascending = xp.concatenate([xp.sort(ready)[0], xp.full((1,), count, xp.int)])
    in_round = ready.shape[0] - xp.search(ascending, xp.arange(count))
    whole_rounds = (xp.cumsum(in_round) <= count).sum(dtype=xp.int)
    given, has_more = xp.minimum(ready, whole_rounds), ready > whole_rounds
    in_last_round = has_more & (xp.cumsum(has_more, 0, xp.int) <= count - given.sum(dtype=xp.int))
    return given + xp.astype(in_last_round, xp.int)


def _rows(xp: Backend, given: Array, count: int) -> tuple[Array, Array]:
    """Put the windows that the envs give in order. Return each row's env, and its round or `count` if it is empty."""
    totals, row = xp.cumsum(given), xp.arange(count)
    env = xp.search(totals, row)
    rounds, order = xp.sort(xp.where(row < totals[-1], row - xp.pick(totals - given, env), count))
    return xp.pick(env, order), rounds


def read_unread(
    store: Store, random: Random, cursor: Cursor, count: int, length: int, overlap: int, fill: bool
) -> tuple[Windows, Cursor]:
    """Read the next windows, and return the cursor after them. Only `fill` draws from `random`."""
    require_room(store, "batch_size", count * length, store.format.entry_bytes)
    xp, envs, stride = store.xp, store.format.envs, length - overlap
    lag = _lag_of(store, cursor.start)
    unread = xp.maximum(lag - xp.maximum(cursor.overlap, 0), 0)
    skipped = xp.count_on(cursor.skipped.reshape(1), xp.count_all(xp.maximum(unread - store.size, 0)))
    lag = xp.minimum(lag, store.size)

    # `_shares` and `_rows` see the envs in the order of their turns.
    turn = xp.minimum(xp.maximum(xp.astype(cursor.turn.reshape(1), xp.int), 0), envs - 1)
    ready = xp.divide(xp.maximum(lag - overlap, 0), stride)
    in_turn = _shares(xp, xp.pick(ready, xp.advance(xp.arange(envs), turn, envs)), count)
    position, rounds = _rows(xp, in_turn, count)
    env, real = xp.advance(position, turn, envs), rounds < count
    start = Place(env, xp.where(real, xp.pick(lag, env) - 1 - rounds * stride, 0), real)

    weight = xp.astype(real, xp.float32)
    if fill:
        drawn = ring.only(draw_starts(store, random, count, Starts.of_windows(length, "cross")), ~real)
        weight = weight + sampler_of(store).weights(store, drawn, None)
        start = Place(xp.where(real, env, drawn.env), xp.where(real, start.age, drawn.age), real | drawn.ok)
    windows = read_windows(store, start, ring.ids_of(store, start), length, "cross", weight)

    given = xp.pick(in_turn, xp.retreat(xp.arange(envs), turn, envs))
    lag = lag - given * stride
    seen = xp.maximum(lag - unread, xp.where(given > 0, overlap, 0))
    last_env = xp.pick(env, xp.maximum(real.sum(dtype=xp.int).reshape(1) - 1, 0))
    turn = xp.astype(xp.where(real[:1], xp.advance(last_env, 1, envs), turn), xp.int32)
    seen = xp.astype(seen, xp.int32)
    return windows, Cursor(_ids_at(store, lag), seen, turn.reshape(()), skipped.reshape(()))
