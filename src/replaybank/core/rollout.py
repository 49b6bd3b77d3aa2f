"""The record of a finished rollout."""

from dataclasses import dataclass

from replaybank.core.records import Array, Record, Step, pytree


@pytree
@dataclass(slots=True, eq=False)
class Rollout(Record):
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
    value: Array
    advantage: Array
    returns: Array
    first: Array
    mask: Array
