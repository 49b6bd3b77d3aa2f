"""From a file's flags to steps: which rows are kept, and where episodes end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replaybank.datasets.formats.table import StoredFlags
from replaybank.datasets.options import Options


@dataclass(slots=True, eq=False)
class RowFlags:
    """The flags of all tables, joined. Each is `bool[rows]`.

    Attributes:
        terminated: Terminations that count.
        truncated: Truncations that count.
        end: The row is an episode's last whatever its flags say, as a table's last row is.
        final_only: The row only holds a final observation.
        has_next_obs: The row's next observation is stored, even if it ends an episode.
        inner: A flag was set inside an episode whose ends the file marks in another way.
    """

    terminated: np.ndarray
    truncated: np.ndarray
    end: np.ndarray
    final_only: np.ndarray
    has_next_obs: np.ndarray
    inner: np.ndarray


def table_flags(
    read_stored_flags: StoredFlags, has_next: bool, has_final: bool, options: Options
) -> RowFlags:
    """Complete the marks of a table that has at least one row."""
    nowhere = np.zeros(len(read_stored_flags.terminated), bool)
    final_only = nowhere if read_stored_flags.final_only is None else read_stored_flags.final_only
    terminated = read_stored_flags.terminated & ~final_only
    truncated = nowhere if read_stored_flags.truncated is None else read_stored_flags.truncated & ~final_only
    before_final = following(final_only) & ~final_only
    end = before_final | (nowhere if read_stored_flags.end is None else read_stored_flags.end & ~final_only)
    has_next_obs = np.ones_like(end) if has_next else before_final
    if read_stored_flags.goes_on is not None:
        has_next_obs[:-1] |= read_stored_flags.goes_on[:-1]
    has_next_obs[-1] |= has_final
    inner = nowhere
    if read_stored_flags.end is not None and options.inner_flags == "ignore":
        inner = (terminated | truncated) & ~end
        terminated, truncated = terminated & end, truncated & end
    end[-1] = not final_only[-1]
    return RowFlags(terminated, truncated, end, final_only, has_next_obs, inner)


def join_flags(parts: Sequence[RowFlags]) -> RowFlags:
    """The flags of several tables, one after another."""
    if len(parts) == 1:
        return parts[0]
    return RowFlags(*(np.concatenate([getattr(part, name) for part in parts]) for name in RowFlags.__slots__))


def following(flags: np.ndarray) -> np.ndarray:
    """For each row, the flag of the row after it."""
    return np.append(flags[1:], False)


def preceding(flags: np.ndarray) -> np.ndarray:
    """For each row, the flag of the row before it."""
    return np.append(False, flags[:-1])


class StepIndex:
    """What becomes of each row under some options.

    Attributes:
        keep: `bool[rows]`: the row is a step.
        terminated: `bool[rows]`.
        truncated: `bool[rows]`.
        repeat: `bool[rows]`: a termination with no next observation, so `next_obs` repeats `obs`.
        closed: `bool[rows]`: the row ended an episode before any was dropped.
        unflagged: `bool[rows]`: an episode stops here with no flag in the file.
        dropped: The numbers of the rows left out, by the reason.
        last_rows: The row of each episode's last step.
        lengths: The steps in each episode.
    """

    def __init__(self, flags: RowFlags, options: Options, resets: np.ndarray, unwanted: np.ndarray) -> None:
        """`resets` are the numbers of rows that also end an episode, `unwanted` of rows to leave out."""
        terminated, truncated = flags.terminated.copy(), flags.truncated.copy()
        self.unflagged = flags.end & ~terminated & ~truncated
        keep = ~flags.final_only
        self.dropped: dict[str, np.ndarray] = {}

        if options.flag_runs != "keep":
            continued = terminated & following(terminated) & ~truncated & ~flags.end
            if options.flag_runs == "last":
                terminated &= ~continued
            else:
                self.dropped["flag_runs"] = np.flatnonzero(continued) + 1
                keep[self.dropped["flag_runs"]] = False
        if options.terminals == "truncate":
            truncated |= terminated
        if options.terminals != "terminate":
            terminated[:] = False
        truncated |= flags.end & ~terminated
        if options.time_limit is not None:
            limits = _limits(terminated | truncated | ~keep, options.time_limit)
            terminated[limits], truncated[limits] = False, True
        truncated[resets] |= ~terminated[resets]

        self.closed = (terminated | truncated) & keep
        lacks_next_obs = self.closed & ~flags.has_next_obs
        self.repeat = lacks_next_obs & terminated
        self.dropped["no_next_obs"] = np.flatnonzero(lacks_next_obs & ~terminated)
        self.dropped["nonfinite"] = unwanted
        keep[self.dropped["no_next_obs"]] = False
        keep[unwanted] = False
        truncated |= ~following(keep) & ~terminated
        self.keep, self.terminated, self.truncated = keep, terminated & keep, truncated & keep

        done = self.terminated | self.truncated
        self.last_rows = np.flatnonzero(done)
        self.lengths = self.last_rows + 1 - np.flatnonzero(keep & ~preceding(keep & ~done))


def _limits(end: np.ndarray, limit: int) -> np.ndarray:
    """The rows on which an episode has run for a multiple of `limit` steps."""
    stops = np.flatnonzero(end) + 1
    starts = np.append(0, stops[:-1])
    counts = (stops - starts) // limit
    nth = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts) + 1
    return np.repeat(starts, counts) + nth * limit - 1
