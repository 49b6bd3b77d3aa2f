"""From a file's flags to steps: which rows are kept, and where episodes end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from replaybank.datasets.formats.table import StoredFlags
from replaybank.datasets.options import Options
from replaybank.datasets.trees import following

_NO_ROWS = np.zeros(0, np.int64)


class Doubt(NamedTuple):
    """An open question about some episodes' ends.

    Attributes:
        about: `"last_row"` or `"time_limit"`, or `"source"` for one that a buffer brought along.
        text: The cause, and the options that decide it.
        choices: The values of `last_row` among those options.
    """

    about: str
    text: str
    choices: tuple[str, ...] = ()


@dataclass(slots=True, eq=False)
class RowFlags:
    """The flags of all tables, joined. Each is `bool[rows]`.

    Attributes:
        terminated: Terminations that count.
        truncated: Truncations that count.
        end: The row is an episode's last whatever its flags say, as a table's last row is.
        final_only: The row only holds a final observation.
        has_next_obs: The row's next observation is stored, even if it ends an episode.
        goes_on: The format defines that no reset follows the row, even if it is flagged.
        inner: A flag was set inside an episode whose ends the file marks in another way.
        inner_terminated: That flag is a termination.
        may_be_limit: The row's termination is a flag that time limits set too.
    """

    terminated: np.ndarray
    truncated: np.ndarray
    end: np.ndarray
    final_only: np.ndarray
    has_next_obs: np.ndarray
    goes_on: np.ndarray
    inner: np.ndarray
    inner_terminated: np.ndarray
    may_be_limit: np.ndarray


def table_flags(stored: StoredFlags, has_next: bool, has_final: bool, options: Options) -> RowFlags:
    """Complete the stored flags of a table that has at least one row.

    Args:
        stored: The flags as the file has them.
        has_next: The table stores next observations in arrays of their own.
        has_final: Its observations have one row more than its actions.
        options: Those of `read`.
    """
    nowhere = np.zeros(len(stored.terminated), bool)
    final_only = nowhere if stored.final_only is None else stored.final_only
    goes_on = nowhere if stored.goes_on is None else stored.goes_on
    terminated, truncated = stored.terminated, nowhere if stored.truncated is None else stored.truncated
    end = np.zeros(len(nowhere), bool) if stored.end is None else stored.end.copy()
    has_next_obs = np.ones_like(end) if has_next else np.zeros(len(end), bool)
    if stored.final_only is not None:
        before_final = following(final_only) & ~final_only
        terminated, truncated = terminated & ~final_only, truncated & ~final_only
        end = end & ~final_only | before_final
        has_next_obs |= before_final
    if stored.goes_on is not None:
        has_next_obs[:-1] |= goes_on[:-1]
    has_next_obs[-1] |= has_final
    if stored.lacks_next_obs is not None:
        has_next_obs &= ~stored.lacks_next_obs
    inner = inner_terminated = nowhere
    if stored.end is not None and options.inner_flags == "ignore":
        inner, inner_terminated = (terminated | truncated) & ~end, terminated & ~end
        terminated, truncated = terminated & end, truncated & end
    if not stored.continues:
        end[-1] = not final_only[-1]
    may_be_limit = terminated if stored.may_be_limits else nowhere
    return RowFlags(
        terminated, truncated, end, final_only, has_next_obs, goes_on, inner, inner_terminated, may_be_limit
    )


def join_flags(parts: Sequence[RowFlags]) -> RowFlags:
    """The flags of several tables, one after another."""
    if len(parts) == 1:
        return parts[0]
    return RowFlags(*(np.concatenate([getattr(part, name) for part in parts]) for name in RowFlags.__slots__))


def run_rows(terminated: np.ndarray, truncated: np.ndarray, flags: RowFlags) -> np.ndarray:
    """The terminations that another directly follows, with nothing else that ends an episode between."""
    return np.flatnonzero(terminated & following(terminated) & ~truncated & ~flags.end)


class StepIndex:
    """What becomes of each row under some options.

    Attributes:
        keep: `bool[rows]`: the row is a step.
        terminated: `bool[rows]`.
        truncated: `bool[rows]`.
        repeats_obs: The numbers of the steps with no next observation, whose `next_obs` repeats `obs`.
        kept_last: Those of them that did not terminate, and are kept by `last_row`.
        closed: The numbers of the rows that ended an episode before any was dropped.
        unflagged: The numbers of the rows on which an episode stops with no flag in the file.
        resets: The numbers of the rows that end an episode only because the observations show a reset.
        shuffled: Where the rows are not in time order, the numbers of those that the next does not go on from.
        dropped: The numbers of the rows left out, by the reason.
        doubts: The numbers of the last rows that are in doubt, by the question. `ends` fills it in.
        last_rows: The row of each episode's last step.
        lengths: The steps in each episode.
    """

    def __init__(
        self,
        flags: RowFlags,
        options: Options,
        true_ends: np.ndarray = _NO_ROWS,
        resets: np.ndarray = _NO_ROWS,
        nonfinite: np.ndarray = _NO_ROWS,
        terminations: np.ndarray = _NO_ROWS,
        keeps_last_row: bool = False,
    ) -> None:
        """The arrays hold row numbers, found by reading the observations or rewards.

        Args:
            flags: The flags of all rows.
            options: Those of `read`.
            true_ends: Terminations that a reset follows, so that a flag on the next row makes no run.
            resets: Rows with no flag that also end an episode.
            nonfinite: Rows to leave out.
            terminations: Last rows that terminate, whatever their flags say.
            keeps_last_row: Any other last row with no next observation is a step too.
        """
        terminated, truncated = flags.terminated.copy(), flags.truncated.copy()
        # Ends are few, so most of the work is on their row numbers. Temporary arrays as long as the
        # source, with their page faults, took a third as long as reading all of a D4RL file.
        ends = np.flatnonzero(flags.end)
        self.unflagged = ends[~terminated[ends] & ~truncated[ends]]
        self.resets, self.shuffled = resets, _NO_ROWS
        keep = ~flags.final_only
        self.dropped: dict[str, np.ndarray] = {}
        self.doubts: dict[Doubt, np.ndarray] = {}

        if options.flag_runs != "keep":
            runs = np.setdiff1d(run_rows(terminated, truncated, flags), true_ends)
            if options.flag_runs == "last":
                terminated[runs] = False
            else:
                self.dropped["flag_runs"] = runs + 1
                keep[self.dropped["flag_runs"]] = False
        if options.terminals == "truncate":
            truncated |= terminated
        terminals_count = options.terminals in (None, "terminate")
        if not terminals_count:
            terminated[:] = False
        truncated[ends] |= ~terminated[ends]
        if options.time_limit is not None:
            limits = _limits(terminated | truncated | ~keep, options.time_limit)
            terminated[limits], truncated[limits] = False, True
        if terminals_count:
            # A termination that was ignored for lying inside an episode is real if a reset follows it.
            terminated[resets] |= flags.inner_terminated[resets]
        truncated[resets] |= ~terminated[resets]
        terminated[terminations], truncated[terminations] = True, False

        closed = np.flatnonzero(terminated | truncated)
        self.closed = closed = closed[keep[closed]]
        lack_next_obs = closed[~flags.has_next_obs[closed]]
        is_step = terminated[lack_next_obs] | keeps_last_row
        self.repeats_obs = lack_next_obs[is_step]
        self.kept_last = np.setdiff1d(self.repeats_obs[~terminated[self.repeats_obs]], nonfinite)
        self.dropped["no_next_obs"] = lack_next_obs[~is_step]
        self.dropped["nonfinite"] = nonfinite
        keep[self.dropped["no_next_obs"]] = False
        keep[nonfinite] = False

        # The step before a row that is left out ends its episode.
        gaps = np.flatnonzero(~keep)
        before = gaps[gaps > 0] - 1
        truncated[before] |= ~terminated[before]
        terminated[gaps] = truncated[gaps] = False
        self.keep, self.terminated, self.truncated = keep, terminated, truncated
        self.last_rows = np.flatnonzero(terminated | truncated)
        self.lengths = np.diff(self.last_rows + 1 - np.searchsorted(gaps, self.last_rows), prepend=0)

    def select(self, episodes: list[int]) -> np.ndarray:
        """Keep only these episodes, in order. Give `bool[rows]`: the row belongs to one of them."""
        # A row that is no step goes with the episode before it, whose dropped last row it usually is.
        firsts = np.flatnonzero(self.keep)[np.cumsum(self.lengths) - self.lengths]
        spans = np.diff(np.append(firsts[1:], len(self.keep)), prepend=0)
        chosen = np.repeat(np.isin(np.arange(len(spans)), episodes), spans)
        for flags in (self.keep, self.terminated, self.truncated):
            flags &= chosen
        self.repeats_obs, self.kept_last, self.closed, self.unflagged = (
            rows[chosen[rows]] for rows in (self.repeats_obs, self.kept_last, self.closed, self.unflagged)
        )
        self.resets, self.shuffled = (rows[chosen[rows]] for rows in (self.resets, self.shuffled))
        self.dropped = {reason: rows[chosen[rows]] for reason, rows in self.dropped.items()}
        self.doubts = {doubt: rows[chosen[rows]] for doubt, rows in self.doubts.items()}
        self.last_rows, self.lengths = self.last_rows[episodes], self.lengths[episodes]
        return chosen


def _limits(end: np.ndarray, limit: int) -> np.ndarray:
    """The rows on which an episode has run for a multiple of `limit` steps."""
    stops = np.flatnonzero(end) + 1
    starts = np.append(0, stops[:-1])
    counts = (stops - starts) // limit
    nth = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts) + 1
    return np.repeat(starts, counts) + nth * limit - 1
