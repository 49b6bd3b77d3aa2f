"""Where episodes begin and end, and the windows that follow from that."""

from numpy import ndarray

from replaybank.core.ids import NULL
from replaybank.host.format import HEAD, SINCE
from replaybank.host.kernels.compiler import inlined, kernel
from replaybank.host.kernels.raw import load_i32, prefetch
from replaybank.host.kernels.ring import locate, oldest, row_at


@inlined
def behind(rows: ndarray, cursors: ndarray, env: int, step: int) -> int:
    """Count the stored steps of a step's episode that come before it."""
    return min(load_i32(rows, row_at(rows, cursors, env, step) + SINCE), step - oldest(cursors, env))


@inlined
def narrow(
    rows: ndarray, cursors: ndarray, env: int, step: int, low: int, high: int, probe: int
) -> tuple[int, int, int]:
    """Tighten the bounds on how many steps of its episode follow a step, by reading the row `probe` ahead.

    Return them with the next probe.
    """
    start = probe - behind(rows, cursors, env, step + probe)
    if start <= 0:
        return probe, high, min(high, 4 * probe)
    # The probe fell in a later episode, whose start bounds this one. Most often it is the next.
    high = start - 1
    return low, high, high if high - low <= 512 else (low + high + 1) >> 1


@inlined
def ahead(rows: ndarray, cursors: ndarray, env: int, step: int, limit: int) -> int:
    """Count the stored steps of a step's episode that come after it, up to `limit`."""
    low = 0
    high = probe = min(limit, cursors[env, HEAD] - 1 - step)
    while low < high:
        low, high, probe = narrow(rows, cursors, env, step, low, high, probe)
    return low


@kernel
def extents(rows: ndarray, cursors: ndarray, ids: ndarray, out: ndarray) -> None:
    """Set `out[0]` and `out[1]` to the counts behind and ahead of each step, or 0 if it is gone.

    `out[2:4]` is scratch space. The searches take turns, so that their cache misses overlap.
    """
    for i in range(len(ids)):
        env = locate(cursors, ids[i])
        high = cursors[env, HEAD] - 1 - ids[i] if env >= 0 else 0
        out[0, i], out[1, i], out[2, i], out[3, i] = 0, 0, high, min(high, 128)
        if env >= 0:
            prefetch(rows, row_at(rows, cursors, env, ids[i]))
            prefetch(rows, row_at(rows, cursors, env, ids[i] + out[3, i]))
    searching = True
    while searching:
        searching = False
        for i in range(len(ids)):
            if out[1, i] < out[2, i]:
                env, searching = locate(cursors, ids[i]), True
                out[1, i], out[2, i], out[3, i] = narrow(
                    rows, cursors, env, ids[i], out[1, i], out[2, i], out[3, i]
                )
                prefetch(rows, row_at(rows, cursors, env, ids[i] + out[3, i]))
    for i in range(len(ids)):
        env = locate(cursors, ids[i])
        if env >= 0:
            out[0, i] = behind(rows, cursors, env, ids[i])


@inlined
def has_window(rows: ndarray, cursors: ndarray, env: int, step: int, length: int, within: bool) -> bool:
    if env < 0 or cursors[env, HEAD] - step < length:
        return False
    return not within or behind(rows, cursors, env, step + length - 1) >= length - 1


@kernel
def keep_starts(
    rows: ndarray, cursors: ndarray, ids: ndarray, length: int, within: bool, out: ndarray
) -> int:
    """Copy the ids that start a full window to `out` until that is full, and count them."""
    kept = 0
    for step in ids:
        if kept < len(out) and has_window(rows, cursors, locate(cursors, step), step, length, within):
            out[kept] = step
            kept += 1
    return kept


@kernel
def list_starts(rows: ndarray, cursors: ndarray, length: int, within: bool, out: ndarray) -> int:
    """List every start of a full window in `out`, and count them. Reads one row of each episode."""
    count = 0
    for env in range(len(cursors)):
        last = cursors[env, HEAD] - 1
        while last >= oldest(cursors, env):
            first = last - behind(rows, cursors, env, last) if within else oldest(cursors, env)
            for step in range(first, min(last - length + 2, first + len(out) - count)):
                out[count] = step
                count += 1
            last = first - 1
    return count


@kernel
def window_ids(
    rows: ndarray, cursors: ndarray, starts: ndarray, pad: bool, within: bool, align: bool, out: ndarray
) -> None:
    """Set each row of `out` to the ids of a start's window, null where it shows nothing."""
    length = out.shape[1]
    for i in range(len(starts)):
        start, real = starts[i], 0
        env = locate(cursors, start)
        if pad and env >= 0:
            real = 1 + ahead(rows, cursors, env, start, length - 1)
        elif has_window(rows, cursors, env, start, length, within):
            real = length
            if align:
                # An episode that ends on the window's last row, or runs past it, leaves it in place.
                end = start + ahead(rows, cursors, env, start, length - 1)
                start = end - min(length - 1, behind(rows, cursors, env, end))
        for j in range(length):
            out[i, j] = start + j if j < real else NULL
