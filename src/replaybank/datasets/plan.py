"""From a file's flags to steps: which rows are kept, and where episodes end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replaybank.datasets.options import Options
from replaybank.datasets.table import Marks


@dataclass(slots=True, eq=False)
class Flags:
    """The flags of all tables, joined. Each is `bool[rows]`.

    Attributes:
        terminated: Terminations that count.
        truncated: Truncations that count.
        end: The row is an episode's last whatever its flags say, as a table's last row is.
        spacer: The row only holds a final observation.
        paired: The row's next observation is stored, even if it ends an episode.
        inner: A flag was set inside an episode whose ends the file marks in another way.
    """

    terminated: np.ndarray
    truncated: np.ndarray
    end: np.ndarray
    spacer: np.ndarray
    paired: np.ndarray
    inner: np.ndarray


def table_flags(marks: Marks, has_next: bool, has_final: bool, options: Options) -> Flags:
    """Complete the marks of a table that has at least one row."""
    nowhere = np.zeros(len(marks.terminated), bool)
    spacer = nowhere if marks.spacer is None else marks.spacer
    terminated = marks.terminated & ~spacer
    truncated = nowhere if marks.truncated is None else marks.truncated & ~spacer
    before_spacer = following(spacer) & ~spacer
    end = before_spacer | (nowhere if marks.end is None else marks.end & ~spacer)
    paired = np.ones_like(end) if has_next else before_spacer
    if marks.goes_on is not None:
        paired[:-1] |= marks.goes_on[:-1]
    paired[-1] |= has_final
    inner = nowhere
    if marks.end is not None and options.inner_flags == "ignore":
        inner = (terminated | truncated) & ~end
        terminated, truncated = terminated & end, truncated & end
    end[-1] = not spacer[-1]
    return Flags(terminated, truncated, end, spacer, paired, inner)


def join_flags(parts: Sequence[Flags]) -> Flags:
    """The flags of several tables, one after another."""
    if len(parts) == 1:
        return parts[0]
    return Flags(*(np.concatenate([getattr(part, name) for part in parts]) for name in Flags.__slots__))


def following(flags: np.ndarray) -> np.ndarray:
    """For each row, the flag of the row after it."""
    return np.append(flags[1:], False)


def preceding(flags: np.ndarray) -> np.ndarray:
    """For each row, the flag of the row before it."""
    return np.append(False, flags[:-1])


class Plan:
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

    def __init__(self, flags: Flags, options: Options, resets: np.ndarray, unwanted: np.ndarray) -> None:
        """`resets` are the numbers of rows that also end an episode, `unwanted` of rows to leave out."""
        terminated, truncated = flags.terminated.copy(), flags.truncated.copy()
        self.unflagged = flags.end & ~terminated & ~truncated
        keep = ~flags.spacer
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
        blind = self.closed & ~flags.paired
        self.repeat = blind & terminated
        self.dropped["no_next_obs"] = np.flatnonzero(blind & ~terminated)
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
