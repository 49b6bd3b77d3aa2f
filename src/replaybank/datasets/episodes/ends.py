"""What an episode's end means where the flags leave it open, for every format.

A critic needs to know whether to bootstrap from an episode's last step. Two kinds of source do not say:

- An unterminated last row has no next observation. `last_row` decides what becomes of it.
- The only flag is one that time limits set too, such as Gym's `done`, and it piles up at one length.

Until an option decides, such ends are in doubt. The steps can be read, but a buffer refuses a critic's read of them.
"""

from functools import cached_property, partial
from itertools import chain

import numpy as np

from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import Doubt, RowFlags, StepIndex
from replaybank.datasets.episodes.stream import pieces
from replaybank.datasets.errors import UnreadableDataset
from replaybank.datasets.trees import as_matrix

_WHEN = {
    "terminate_if_rewarded": "if the rewarded ones terminated",
    "terminate": "if all of them terminated",
    "drop": "if they were only stopped",
    "keep": "to bootstrap from a repeated observation",
}


def step_index(catalog: Catalog, **found: np.ndarray) -> tuple[StepIndex, str | None]:
    """The index under the catalog's options, and why its `last_row` must be refused, if so.

    `found` has the rows that `StepIndex` takes from a pass over the observations.
    """
    flags, options, table_set = catalog.flags, catalog.options, catalog.table_set
    choice = options.last_row or ("keep" if table_set.keeps_last_row else "drop")
    index = StepIndex(flags, options, keeps_last_row=choice == "keep", **found)
    last_rows, refusal = _LastRows(catalog, index), None
    if objection := last_rows.objection(choice):
        if options.last_row is None:
            index = StepIndex(flags, options, keeps_last_row=True, **found)
        else:
            # Without the '=', so that this is not taken for advice.
            refusal = f"last_row: {choice!r} {objection}. {_advice(last_rows.choices())}"
    elif len(terminations := last_rows.terminations(choice)):
        index = StepIndex(flags, options, terminations=terminations, keeps_last_row=False, **found)

    if not index.num_steps:
        why = "are not finite or have" if len(index.dropped["nonfinite"]) else "have"
        count = sum(map(len, index.dropped.values()))
        raise UnreadableDataset(
            f"{catalog.name}: holds no steps: its {count} rows {why} no next observation."
        )
    if options.last_row is None and len(rows := np.intersect1d(index.kept_last, last_rows.with_rewards)):
        index.doubts[about_last_rows(last_rows.choices())] = rows
    says_what_flags_mean = options.terminals is not None or options.time_limit is not None
    if not says_what_flags_mean and catalog.has_rewards and flags.may_be_limit[index.closed].any():
        limit, rows = pile(flags, index)
        if len(rows := rows[flags.may_be_limit[rows]]):
            index.doubts[_about_limit(limit)] = rows
    # A buffer's steps may no longer show its doubt, after a transform or later writes.
    is_decided = says_what_flags_mean or options.last_row == "keep" or len(last_rows.rows)
    if table_set.doubt and not index.doubts and not is_decided:
        index.doubts[Doubt(table_set.doubt)] = index.last_rows
    return index, refusal


def about_last_rows(choices: tuple[str, ...] = ("terminate", "drop", "keep")) -> Doubt:
    """The doubt about last rows that are kept, with the values of `last_row` that would be accepted."""
    cause = (
        "The dataset has no observation after an episode's last row, and does not say whether it terminated."
    )
    return Doubt(f"{cause} {_advice(choices)}", choices)


def _advice(choices: tuple[str, ...]) -> str:
    return f"Read it with {', or with '.join(f'last_row={each!r} {_WHEN[each]}' for each in choices)}."


def _about_limit(limit: int) -> Doubt:
    return Doubt(
        f"The dataset's flags pile up on step {limit} of its episodes, and time limits set such flags too. "
        f"Read it with time_limit={limit} if that is the env's limit, or with terminals='terminate' if the "
        "episodes did terminate there."
    )


def pile(flags: RowFlags, index: StepIndex) -> tuple[int, np.ndarray]:
    """The greatest length of an episode, and the terminations that pile up there as under a time limit, if any."""
    ends, lengths = index.closed, _stored_lengths(flags, index)
    limit = int(lengths.max())
    longest = ends[(lengths == limit) & ~(np.isin(ends, index.unflagged) & (ends == ends[-1]))]
    # Under a time limit, far more episodes have the greatest length than are one step shorter.
    piled = len(longest) > 2 * np.count_nonzero(lengths == limit - 1)
    enough = len(longest) >= 3 or len(longest) == np.count_nonzero(index.terminated) == 2
    # If some episodes of that length are truncated, the file records its limits and the others did terminate.
    is_pile = limit > 1 and piled and enough and index.terminated[longest].all()
    return limit, longest if is_pile else longest[:0]


def _stored_lengths(flags: RowFlags, index: StepIndex) -> np.ndarray:
    """For each row of `index.closed`, the length of its episode before any row was dropped."""
    # An episode begins after the last row of the one before, after that one's final observation, or after rows that
    # were not selected.
    borders = np.union1d(index.closed, np.flatnonzero(flags.final_only | flags.left_out))
    return np.diff(borders, prepend=-1)[np.isin(borders, index.closed)]


class _LastRows:
    """The unterminated last rows that have no next observation, and what each `last_row` would make of them.

    Attributes:
        rows: Their numbers.
        with_rewards: Those in tables that store rewards.
    """

    def __init__(self, catalog: Catalog, index: StepIndex) -> None:
        self._catalog, self._index = catalog, index
        self.rows = np.union1d(index.kept_last, index.dropped["no_next_obs"])
        self.with_rewards = self.rows[~catalog.flags.lacks_reward[self.rows]]

    def choices(self) -> tuple[str, ...]:
        """The values of `last_row` that are worth offering."""
        useless = () if len(self.terminations("terminate_if_rewarded")) else ("terminate_if_rewarded",)
        return tuple(choice for choice in _WHEN if choice not in useless and not self.objection(choice))

    def terminations(self, choice: str) -> np.ndarray:
        """The rows that this value of `last_row` makes terminations. Unless it is "keep", it drops the others."""
        if choice == "terminate" and (limit := self._catalog.options.time_limit):
            lengths = _stored_lengths(self._catalog.flags, self._index)
            return np.setdiff1d(self.rows, self._index.closed[lengths == limit])
        if choice == "terminate_if_rewarded" and self._sparse_rewards:
            return np.intersect1d(self.rows, self._sparse_rewards[0])
        return self.rows if choice == "terminate" else self.rows[:0]

    def objection(self, choice: str) -> str | None:
        """Why this value of `last_row` would give a wrong result, if it would."""
        if choice == "keep" or not len(self.rows):
            return None
        if choice == "terminate_if_rewarded":
            if not len(self.with_rewards):
                return "needs rewards, and none are stored"
            return None if self._sparse_rewards else "needs one reward on all earlier rows, but they vary"
        dropped = np.setdiff1d(self.rows, self.terminations(choice))
        if len(dropped) and self._sparse_rewards:
            unusual = np.concatenate(self._sparse_rewards)
            if len(unusual) and np.isin(unusual, dropped).all():
                return "would erase a sparse reward, which only the dropped last rows have"
        return None

    @cached_property
    def _sparse_rewards(self) -> tuple[np.ndarray, np.ndarray] | None:
        """If all rows but the episodes' last have one reward: the last rows with more, and those with less."""
        if not len(self.with_rewards):
            return None
        closed, usual, last_rewards = self._index.closed, None, []
        is_last = np.zeros(len(self._index.keep), bool)
        is_last[closed] = True
        read = partial(pieces, self._catalog, self._index, ["reward"], keep=self._index.keep | is_last)
        for piece in chain(read(stop=1024), read(start=1024)):  # Most rewards vary from the start.
            rewards, are_last = as_matrix(piece["reward"]), is_last[piece["row"]]
            earlier = rewards[~are_last]
            usual = earlier[0] if usual is None and len(earlier) else usual
            if usual is not None and (earlier != usual).any():
                return None
            last_rewards.append(rewards[are_last])
        if usual is None:
            return None
        last = np.concatenate(last_rewards)
        return closed[(last > usual).any(axis=1)], closed[(last < usual).any(axis=1)]
