"""From ids to rows."""

from numba import int64, uint64
from numpy import ndarray

from replaybank.core.ids import NULL
from replaybank.host.format import FOREIGN, GONE, HEAD, SHIFT, SIZE, SPAN
from replaybank.host.kernels.compiler import inlined, kernel


@inlined
def locate(cursors: ndarray, step: int) -> int:
    """Return the env that stores this id; or GONE if it is null or stale, FOREIGN if it was never given out."""
    if step < 0:
        return GONE if step == NULL else FOREIGN
    env = step >> cursors[0, SHIFT]
    if env >= len(cursors) or step >= cursors[env, HEAD]:
        return FOREIGN
    return env if cursors[env, HEAD] - step <= cursors[env, SIZE] else GONE


@inlined
def wrap(step: int, period: int) -> int:
    """`step % period` for a step that is not negative, without the cost of Python's sign rule."""
    return int64(uint64(step) % uint64(period))


@inlined
def row_at(rows: ndarray, cursors: ndarray, env: int, step: int) -> int:
    """Return the byte offset of a step's row."""
    span = cursors[env, SPAN]
    return (env * span + wrap(step, span)) * rows.shape[1]


@inlined
def following(row: int, base: int, width: int, extent: int) -> int:
    """Return the row after `row`, in the ring of `extent` bytes at `base`."""
    return row + width if row + width < base + extent else base


@inlined
def oldest(cursors: ndarray, env: int) -> int:
    """Return the id of an env's oldest stored step."""
    return cursors[env, HEAD] - cursors[env, SIZE]


@kernel
def first_foreign(cursors: ndarray, ids: ndarray) -> int:
    """Return the position of the first id that was never given out, or -1."""
    for i in range(len(ids)):
        if locate(cursors, ids[i]) == FOREIGN:
            return i
    return -1
