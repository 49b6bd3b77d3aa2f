"""Reading each step once and in order, from a cursor that the caller keeps."""

import numpy as np

from replaybank.core.arguments import whole_number
from replaybank.core.cursors import Cursor, check_cursor
from replaybank.core.ids import NULL, first_ids, from_words, to_words
from replaybank.core.leaves import INT32, Field, conform
from replaybank.core.records import Windows
from replaybank.core.starts import Starts
from replaybank.host.engine import Engine
from replaybank.host.views.windows import read_windows

_INT64 = np.dtype(np.int64)


def _stored(engine: Engine) -> tuple[np.ndarray, np.ndarray]:
    """Return the id of each env's oldest stored step, and the id that its next step will get."""
    if engine.store is None:
        return first_ids(engine.config.envs), first_ids(engine.config.envs)
    heads = engine.heads
    return heads - engine.store.cursors["size"], heads


def new_cursor(engine: Engine, skip_stored: bool) -> Cursor:
    with engine.lock.to_read():
        oldest, heads = _stored(engine)
    start = heads if skip_stored else oldest
    return Cursor(to_words(start), np.zeros(len(start), INT32), np.zeros((), INT32), np.zeros((), _INT64))


def _checked(cursor: Cursor, heads: np.ndarray) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Return the id of each env's next window, that of its first unread step, `turn` and `skipped`."""
    check_cursor(cursor, len(heads))
    start, firsts = from_words(cursor.start), first_ids(len(heads))
    overlap = conform(Field("cursor.overlap", (), INT32), cursor.overlap, heads.shape)
    if (start < firsts).any() or (overlap < 0).any():
        raise ValueError(
            "cursor: expected one as cursor() or unread() returned it, got one that was changed."
        )
    if (ahead := start - heads + overlap > 0).any():
        env = int(ahead.argmax())
        read, written = int(start[env] - firsts[env]) + int(overlap[env]), heads[env] - firsts[env]
        raise ValueError(
            f"cursor: expected one within the {written} steps that env {env} has written, got one that has read "
            f"{read}. It is from another buffer, or newer than this one's checkpoint: make a new one with cursor()."
        )
    turn = whole_number("cursor.turn", cursor.turn, 0, len(heads) - 1)
    return start, start + overlap, turn, whole_number("cursor.skipped", cursor.skipped, 0, 2**63 - 1)


def backlog(engine: Engine, cursor: Cursor) -> np.ndarray:
    with engine.lock.to_read():
        oldest, heads = _stored(engine)
    start = np.maximum(_checked(cursor, heads)[0], oldest)
    return (heads - start).astype(INT32).reshape(engine.config.env_axis)


def _deal(ready: np.ndarray, turn: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Go round the envs from `turn`, taking one of the `ready` windows of each, until there are `count` or no more.

    Return the env of each window taken, and how many that env had given before it.
    """
    envs = np.flatnonzero(ready)
    envs = np.roll(envs, -np.searchsorted(envs, turn))[:count]
    ready = np.minimum(ready[envs], count)
    in_round = len(envs) - np.cumsum(np.bincount(ready))
    ready = np.minimum(ready, np.searchsorted(np.cumsum(in_round), count) + 1)
    rounds = np.arange(ready.sum()) - np.repeat(np.cumsum(ready) - ready, ready)
    order = np.argsort(rounds, kind="stable")[:count]
    return np.repeat(envs, ready)[order], rounds[order]


def read_unread(
    engine: Engine, cursor: Cursor, count: int, length: int, overlap: int, fill: bool
) -> tuple[Windows, Cursor]:
    engine.require_room("batch_size", count * length)
    with engine.lock.to_read():
        oldest, heads = _stored(engine)
        start, unread, turn, skipped = _checked(cursor, heads)
        engine.opened()
        if length > 1:
            engine.check_cuts()
        skipped += int(np.maximum(oldest - unread, 0).sum())
        start, stride = np.maximum(start, oldest), length - overlap
        envs, rounds = _deal(np.maximum((heads - start - overlap) // stride, 0), turn, count)
        starts, taken = np.full(count, NULL, _INT64), len(envs)
        starts[:taken] = start[envs] + rounds * stride

        generator = engine.generator.copy()
        if fill and taken < count:
            drawn = engine.draw_starts(generator, count - taken, Starts.of_windows(length, "cross"))
            if drawn is not None:
                starts[taken:] = drawn
            elif not taken:
                raise engine.nothing_to_draw(f"start of a 'cross' window of {length}")
        windows = read_windows(engine, starts, length, "cross")
        engine.sampler.weigh(starts[taken:], None, windows.weight[taken:])
        engine.generator.state = generator.state

    given = np.bincount(envs, minlength=len(heads))
    start += given * stride
    seen = np.maximum(unread - start, np.where(given > 0, overlap, 0)).astype(INT32)
    turn = (envs[-1] + 1) % len(heads) if taken else turn
    return windows, Cursor(to_words(start), seen, np.array(turn, INT32), np.array(skipped, _INT64))
