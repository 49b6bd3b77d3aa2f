"""The record of a finished rollout, and the messages that the runtimes' `RolloutBuffer`s share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic

from replaybank.core.errors import NotEnoughData
from replaybank.core.hints import ArrayT, NewArrayT
from replaybank.core.leaves import Shape
from replaybank.core.records import Array, Record, Step, pytree
from replaybank.core.returns import all_out

ONE_VALUE_EACH = "Return one value for each observation."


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


def masked_ends(mask: Array, terminated: Array, truncated: Array) -> Array:
    """Return the envs whose entry is masked out but has a flag. Their episodes end at their last real step."""
    return ~mask & (all_out(terminated, mask.ndim) | truncated)


def is_last_values(shape: Shape, envs: Shape, reward: Shape) -> bool:
    """Whether a `next_value` of this shape is for the last step alone. A scalar value may come as a column."""
    return shape in (envs + reward, envs + (reward or (1,)))


def next_value_hint(last_values: Shape) -> str:
    return f"Give a function, that array, or the last step's values alone, of shape {last_values}."


def last_values_error(wanted: Shape, place: list[int]) -> ValueError:
    return ValueError(
        f"next_value: expected a function or an array of shape {wanted}, got values for the last step only. "
        f"The truncation or cut at {place} needs its own."
    )


def full_error(num_steps: int) -> ValueError:
    return ValueError(
        f"add: expected at most num_steps={num_steps} rows in a rollout, got one more. Call finish first."
    )


def empty_error() -> NotEnoughData:
    return NotEnoughData("finish: expected at least one row, got an empty rollout. Call add first.")
