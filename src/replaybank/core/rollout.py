"""The record of a finished rollout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic

from replaybank.core.hints import ArrayT, NewArrayT
from replaybank.core.records import Record, Step, pytree


@pytree
@dataclass(slots=True, eq=False)
class Rollout(Record, Generic[ArrayT]):
    """On-policy steps with their advantages. Every leaf is `[time, env, ...]`, or `[time, ...]` with no envs.

    Attributes:
        steps: The steps, with their flags as they were added.
        value: The value of each `obs`, as it was added, float32 in the shape of the reward.
        advantage: Generalised advantage estimates, not normalised.
        returns: `advantage + value`, the targets for the critic.
        first: The step is the first of its episode, which is where a recurrent state starts afresh.
        mask: False where an entry was masked out. Everything there is zero.
    """

    steps: Step
    value: ArrayT
    advantage: ArrayT
    returns: ArrayT
    first: ArrayT
    mask: ArrayT

    if TYPE_CHECKING:

        def map(self, function: Callable[[Any], NewArrayT]) -> "Rollout[NewArrayT]":
            """Return a record of `function(array)` for every array in this one."""
