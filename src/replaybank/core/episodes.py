"""The list of stored episodes, and the rules for relabelling an episode's end. Each engine only reads the steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from replaybank.core.arrays import Namespace
from replaybank.core.hints import ArrayT, NewArrayT
from replaybank.core.ids import stored_ids, to_words
from replaybank.core.leaves import BOOL, Field, Shape
from replaybank.core.memory import require_memory
from replaybank.core.records import Array, Record, pytree
from replaybank.core.steps import CUT, TERMINATED, TRUNCATED

LABEL = Field("terminated", (), BOOL, "flag")
"""The `terminated=` of an update. `label_shape` gives its axes."""
LABEL_HINT = "Give one for each id (and agent, if each has its own), or one for the whole call."


@pytree
@dataclass(slots=True, eq=False)
class Episodes(Record, Generic[ArrayT]):
    """A row for each stored episode, oldest first and env after env.

    An env's oldest episode may have lost its first steps. Its row then describes the steps that are left.

    Attributes:
        start: The id of the episode's first stored step.
        env: Its env, int32.
        length: How many of its steps are stored, int32.
        returns: The undiscounted sum of their rewards, float32, with the axis of a vector reward. None from a
            `SequenceBuffer`, as is `terminated`.
        terminated: Its last stored step's `terminated`, with the axis of agents if each has its own.
        finished: It has ended, by a termination, a truncation or a cut. Only an env's newest episode can be running.
    """

    start: ArrayT
    env: ArrayT
    length: ArrayT
    returns: ArrayT
    terminated: ArrayT
    finished: ArrayT

    if TYPE_CHECKING:

        def map(self, function: Callable[[Any], NewArrayT]) -> "Episodes[NewArrayT]":
            """Return a record of `function(array)` for every array in this one."""


def list_episodes(
    ids: np.ndarray, sizes: np.ndarray, done: np.ndarray, reward: Any = None, terminated: Any = None
) -> Episodes[np.ndarray]:
    """Divide all stored steps, which come env after env, into episodes. `sizes` counts each env's steps."""
    env_stops = np.cumsum(sizes)
    is_last = done.copy()
    is_last[env_stops[sizes > 0] - 1] = True
    lasts = np.flatnonzero(is_last)
    lengths = np.diff(lasts, prepend=-1)
    firsts, returns = lasts - lengths + 1, None
    if reward is not None:
        with np.errstate(all="ignore"):  # Rewards may be infinite.
            returns = np.add.reduceat(reward, firsts, dtype=np.float64).astype(np.float32)
        terminated = terminated[lasts]
    envs = np.searchsorted(env_stops, lasts, side="right").astype(np.int32)
    return Episodes[Any](
        to_words(ids[firsts]), envs, lengths.astype(np.int32), returns, terminated, done[lasts]
    )


def no_episodes(has_rewards: bool) -> Episodes[np.ndarray]:
    """Return the episodes of a buffer whose layout is not known yet."""
    none, flags = np.zeros(0, np.int64), np.zeros(0, bool)
    return list_episodes(none, none, flags, *(none, flags) if has_rewards else ())


def whole_episodes(ids: np.ndarray, stored: np.ndarray, behind: np.ndarray, ahead: np.ndarray) -> np.ndarray:
    """Return the ids of the episodes around flat `ids`, which reach `behind` steps back and `ahead` steps on."""
    lengths = np.where(stored, behind.astype(np.int64) + ahead + 1, 0)
    require_memory(3 * 8 * int(lengths.sum()), what="episode_ids")
    return to_words(stored_ids(ids + ahead + 1, lengths))


def label_shape(terminated: Any, lead: Shape, agents: int) -> Shape:
    """Return the shape that `terminated=` must have, for ids that lead with `lead`."""
    if not isinstance(terminated, list | tuple) and getattr(terminated, "ndim", 0) == 0:
        return ()
    return (*lead, agents) if agents else lead


def relabelled(xp: Namespace, flags: Array, terminated: Array) -> Array:
    """Return the flags of episodes' last steps under a new `terminated`. An episode that has ended stays ended."""
    without = xp.where(flags == TERMINATED, CUT, flags & (TRUNCATED | CUT))
    return xp.where(terminated, flags & TRUNCATED | TERMINATED, without)


def refuse_inner_steps(inner: np.ndarray) -> None:
    """Refuse `terminated=` if any of its ids, as `inner` says, has a later step in its episode."""
    if inner.any():
        raise ValueError(
            f"terminated: expected ids of episodes' last stored steps, got a step inside an episode at position "
            f"{np.argmax(inner)}. Give episode_ids(start)[-1], or leave the others out with mask=. Nothing was changed."
        )
