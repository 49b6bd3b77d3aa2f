"""Episodes that are given as `Step`s of `[time, ...]` arrays, as a `Dataset` yields them."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from replaybank.core.leaves import to_numpy
from replaybank.core.records import Step
from replaybank.datasets.files.arrays import in_memory, read_flags
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet, last_row
from replaybank.datasets.trees import differs, paths_of, tree_map


@dataclass(frozen=True)
class Episodes:
    """A run of episodes in a list that `read` was given. They are read as one source."""

    steps: Sequence[Step]


def tables(episodes: Episodes) -> TableSet:
    """A table for each episode."""
    steps = [_as_arrays(episode) for episode in episodes.steps]
    # A Dataset makes up the next_obs of a last row that has none by repeating its obs. If every unterminated
    # episode ends like that, the repeats are taken to be made up, and a critic must not bootstrap from them.
    open_ended = [each for each in steps if each.terminated.size and not each.terminated.flat[-1]]
    made_up = bool(open_ended) and all(map(_repeats_last_obs, open_ended))
    has_rewards = not made_up or any(each.reward.any() for each in steps)

    def table_of(part: int) -> Table:
        step = tree_map(in_memory, paths_of(steps[part]), steps[part])

        def read_stored_flags(rows: int) -> StoredFlags:
            flags = read_flags(step.terminated, rows), read_flags(step.truncated, rows)
            return StoredFlags(*flags, lacks_next_obs=last_row(rows) & made_up)

        reward = step.reward if has_rewards else None
        return Table(step.obs, step.action, reward, read_stored_flags, step.next_obs, step.extras)

    parts = [f"episode {number}" for number in range(len(steps))]
    return TableSet("episodes", parts, lambda: nullcontext(table_of), keeps_last_row=True)


def _as_arrays(episode: Step) -> Step:
    """Rewards and flags may be lists, and a flag may be one value for all steps."""
    reward, terminated, truncated = (
        to_numpy(name, getattr(episode, name)) for name in ("reward", "terminated", "truncated")
    )
    if not reward.ndim:
        raise ValueError(
            "expected episodes of [time, ...] arrays, got a single step. Stack each episode's steps."
        )
    flags = (flag if flag.ndim else np.full(len(reward), flag) for flag in (terminated, truncated))
    episode = episode._replace(reward=reward, terminated=next(flags), truncated=next(flags))
    return tree_map(to_numpy, paths_of(episode), episode)


def _repeats_last_obs(episode: Step) -> bool:
    obs, next_obs = tree_map(lambda leaf: leaf[-1:], (episode.obs, episode.next_obs))
    return not differs(obs, next_obs).any()
