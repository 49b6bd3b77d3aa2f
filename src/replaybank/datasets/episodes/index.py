"""From a file's flags to steps: which rows are kept, and where episodes end."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from replaybank.datasets.formats.table import Table
from replaybank.datasets.options import Options
from replaybank.datasets.trees import following, tree_map

_NO_ROWS = np.zeros(0, np.int64)


class Doubt(NamedTuple):
    """An open question about some episodes' ends.

    `text` has the cause and the options that decide it. If those are values of `last_row`, `choices` lists them.
    """

    text: str
    choices: tuple[str, ...] = ()


class RowFlags(NamedTuple):
    """What is known of each row of one or more tables. Each is `bool[rows]`, and must not be changed.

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
        lacks_reward: The row's table stores no rewards.
        left_out: The row belongs to an episode that was not selected.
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
    lacks_reward: np.ndarray
    left_out: np.ndarray


def table_flags(table: Table, rows: int, has_final: bool, options: Options) -> RowFlags:
    """Read and complete the flags of a table of one or more `rows`. With `has_final`, its `obs` has one row more."""
    stored, nowhere = table.read_stored_flags(rows), np.zeros(rows, bool)
    final_only = nowhere if stored.final_only is None else stored.final_only
    goes_on = nowhere if stored.goes_on is None else stored.goes_on
    terminated, truncated = stored.terminated, stored.truncated
    end = np.zeros(rows, bool) if stored.end is None else stored.end.copy()
    has_next_obs = np.zeros(rows, bool) if table.next_obs is None else np.ones(rows, bool)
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
    inner = nowhere, nowhere
    if stored.end is not None and options.inner_flags == "ignore":
        inner = (terminated | truncated) & ~end, terminated & ~end
        terminated, truncated = terminated & end, truncated & end
    if not stored.continues:
        end[-1] = not final_only[-1]
    unknown = terminated if stored.may_be_limits else nowhere, ~nowhere if table.reward is None else nowhere
    return RowFlags(terminated, truncated, end, final_only, has_next_obs, goes_on, *inner, *unknown, nowhere)


def join_flags(parts: Sequence[RowFlags]) -> RowFlags:
    """The flags of several tables, one after another."""
    if len(parts) == 1:
        return parts[0]
    # Most sources never set most of the flags, so those share one array.
    nowhere = np.zeros(sum(len(part.end) for part in parts), bool)
    columns = map(np.concatenate, zip(*parts, strict=True))
    return RowFlags(*(column if column.any() else nowhere for column in columns))


def run_rows(terminated: np.ndarray, truncated: np.ndarray, flags: RowFlags) -> np.ndarray:
    """The terminations that another directly follows, with nothing else that ends an episode between."""
    return np.flatnonzero(terminated & following(terminated) & ~truncated & ~flags.end)


class StepIndex:
    """What becomes of each row under some options.

    Args:
        flags: The flags of all rows.
        options: Those of `read`.
        true_ends: The terminations that a reset follows, so that a flag on the next row makes no run.
        resets: Rows with no flag that also end an episode, as the observations show.
        nonfinite: Rows to leave out.
        terminations: Last rows that terminate, whatever their flags say.
        keeps_last_row: Any other last row with no next observation is a step too.

    Attributes:
        keep: `bool[rows]`: the row is a step. `terminated` and `truncated` are masks too, and all others row numbers.
        repeats_obs: The steps with no next observation, whose `next_obs` repeats `obs`.
        kept_last: Those of `repeats_obs` that did not terminate, and are kept by `last_row`.
        closed: The rows that ended an episode before any row was dropped.
        unflagged: The rows on which an episode stops with no flag in the file.
        shuffled: If the rows are not in time order, those that the next row does not go on from.
        dropped: The rows left out, by the reason.
        doubts: The last rows that are in doubt, by the question. `ends` fills it in.
        first_rows: The first step of each episode.
        last_rows: The last step of each episode. All rows between the two are steps.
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
        steps_so_far = self.last_rows + 1 - np.searchsorted(gaps, self.last_rows)
        self.first_rows = self.last_rows + 1 - np.diff(steps_so_far, prepend=0)

    @property
    def lengths(self) -> np.ndarray:
        """The steps in each episode."""
        return self.last_rows + 1 - self.first_rows

    @property
    def num_steps(self) -> int:
        return int(self.lengths.sum())

    @property
    def doubt(self) -> str | None:
        """What is in doubt about the episodes' ends, and the options that decide it. None if nothing is."""
        return " ".join(each.text for each, rows in self.doubts.items() if len(rows)) or None

    def rows_in(self, episodes: list[int]) -> np.ndarray:
        """`bool[rows]`: the row is in one of these episodes. A row that is no step goes with the episode before it."""
        spans = np.diff(np.append(self.first_rows[1:], len(self.keep)), prepend=0)
        return np.repeat(np.isin(np.arange(len(spans)), episodes), spans)

    def within(self, chosen: np.ndarray) -> Self:
        """The index of only the episodes whose rows are `chosen`."""
        index = copy.copy(self)
        narrowed = tree_map(lambda old: old & chosen if old.dtype == bool else old[chosen[old]], vars(self))
        vars(index).update(narrowed)
        return index


def join_indices(indices: Sequence[StepIndex]) -> StepIndex:
    """The index of several sources whose rows are laid end to end."""
    offsets = np.cumsum([0, *(len(index.keep) for index in indices[:-1])])

    def shifted(parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], dict):
            keys = dict.fromkeys(key for part in parts for key in part)
            return {key: shifted([part.get(key, _NO_ROWS) for part in parts]) for key in keys}
        if parts[0].dtype == bool:
            return np.concatenate(parts)
        return np.concatenate([part + offset for part, offset in zip(parts, offsets, strict=True)])

    whole = copy.copy(indices[0])
    vars(whole).update(shifted([vars(index) for index in indices]))
    return whole


def _limits(end: np.ndarray, limit: int) -> np.ndarray:
    """The rows on which an episode has run for a multiple of `limit` steps."""
    stops = np.flatnonzero(end) + 1
    starts = np.append(0, stops[:-1])
    counts = (stops - starts) // limit
    nth = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts) + 1
    return np.repeat(starts, counts) + nth * limit - 1
