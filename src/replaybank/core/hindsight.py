"""Goal relabelling, over arrays of any runtime."""

import math
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeAlias, get_args

from replaybank.core.arguments import one_of
from replaybank.core.arrays import Namespace
from replaybank.core.leaves import Field, check_shape
from replaybank.core.nesting import map_leaves
from replaybank.core.options import Hindsight
from replaybank.core.records import Array, Step, Transitions, Tree
from replaybank.core.returns import all_out, cast, n_step_return, one_step_return, with_trailing_axes
from replaybank.core.steps import ACHIEVED, DESIRED, StepLayout

Overflow: TypeAlias = Literal["redraw", "clip"]

Pick = Callable[[Step, Array, Array], Tree]
"""Chooses which parts of `(step, done, mask)` to read. It may get placeholders, so it must not look at values."""


class Surroundings(Protocol):
    """What a runtime provides about a flat batch of steps."""

    @property
    def xp(self) -> Namespace: ...

    ids: Array
    behind: Array
    """How many stored steps of its episode come before each step. 0 if the step is gone."""
    ahead: Array
    """How many stored steps of its episode come after each step."""

    def read(self, pick: Pick, offsets: Array | None) -> Tree:
        """Read the steps of the batch, or those at `[batch]` or `[batch, n]` offsets from them."""

    def convert(self, path: str, value: Any) -> Array:
        """Make an array of what a user's function returned."""

    def chance(self, ratio: float) -> Array:
        """Draw a boolean for each step."""

    def below(self, counts: Array, decay: Any = None) -> Array:
        """Draw integers below `counts`: uniformly, or in proportion to `decay ** integer`."""


def check_goals(hindsight: Any, layout: StepLayout) -> None:
    """Refuse an argument that is no `Hindsight`, and observations without matching goals."""
    if not isinstance(hindsight, Hindsight):
        raise TypeError(f"hindsight: expected a Hindsight(reward_fn), got {hindsight!r}.")
    if layout.goal_fault is not None:
        raise ValueError(layout.goal_fault)


def clips(overflow: Any, decay: Any) -> bool:
    """Check the `overflow` of `future_ids`, and return whether it is "clip"."""
    clip = one_of("overflow", overflow, get_args(Overflow)) == "clip"
    if clip and decay is None:
        raise ValueError(
            'decay: expected a number with overflow="clip", got None. Without one, no distance passes the '
            "episode's end. OGBench uses its discount."
        )
    return clip


def _whole(step: Step, done: Array, mask: Array) -> Tree:
    return step, done, mask


def _goal(step: Step, done: Array, mask: Array) -> Tree:
    return step.next_obs[ACHIEVED]


def _run(step: Step, done: Array, mask: Array) -> Tree:
    return step.next_obs[ACHIEVED], step.reward, step.terminated, done


def _extras(step: Step, done: Array, mask: Array) -> Tree:
    return step.extras


def _end(step: Step, done: Array, mask: Array) -> Tree:
    return step.next_obs


def _goal_offsets(options: Hindsight, around: Surroundings, gamma: Any) -> Array:
    if options.strategy == "final":
        return around.ahead
    if options.strategy == "episode":
        return around.below(around.behind + around.ahead + 1) - around.behind
    if options.strategy == "geometric":
        return around.below(around.ahead + 1, gamma if options.decay is None else options.decay)
    return around.below(around.ahead + 1)


def _choose(xp: Namespace, chosen: Array, new: Tree, old: Tree) -> Tree:
    return map_leaves(
        lambda mine, other: xp.where(with_trailing_axes(chosen, other), cast(mine, other.dtype), other),
        new,
        old,
    )


def _recompute(
    name: str,
    function: Callable[..., Array],
    arguments: list[Tree],
    stored: Array,
    axes: int,
    around: Surroundings,
) -> Array:
    """Call a user's function on a flat batch, and return its result in the shape and dtype of `stored`."""
    result = around.convert(f"{name}(...)", function(*(map_leaves(_copy, tree) for tree in arguments)))
    field = Field(f"{name}(...)", stored.shape[axes:], stored.dtype, "column")
    check_shape(
        field, result.shape, result.dtype, (math.prod(stored.shape[:axes]),), "It is called on a batch."
    )
    return cast(result.reshape(stored.shape), stored.dtype)


def relabel(options: Hindsight, around: Surroundings, gamma: Any, n_step: int) -> Transitions:
    """Read transitions with new goals. The caller sets `weight` if the sampler has weights."""
    xp = around.xp
    step, done, mask = around.read(_whole, None)
    chosen = around.chance(options.ratio) & mask
    goal = _choose(xp, chosen, around.read(_goal, _goal_offsets(options, around, gamma)), step.obs[DESIRED])

    if n_step == 1:
        reward, terminated, arguments = step.reward, step.terminated, [step.next_obs[ACHIEVED], goal]
        if options.with_extras:
            arguments.append(step.extras)
    else:
        # Past its episode's end a row repeats the last step, so the user's functions see only real data.
        distance = xp.arange(n_step, dtype=xp.int32)
        offsets = xp.minimum(distance, around.ahead[:, None])
        achieved, reward, terminated, done = around.read(_run, offsets)
        arguments = [
            map_leaves(_flat, achieved),
            map_leaves(lambda leaf: xp.repeat(leaf, n_step, axis=0), goal),
        ]
        if options.with_extras:
            arguments.append(map_leaves(_flat, around.read(_extras, offsets)))

    reward = _choose(
        xp, chosen, _recompute("reward_fn", options.reward_fn, arguments, reward, done.ndim, around), reward
    )
    if options.terminated_fn is not None:
        reached = _recompute("terminated_fn", options.terminated_fn, arguments, terminated, done.ndim, around)
        terminated = _choose(xp, chosen, reached, terminated)
        done = done | all_out(terminated, done.ndim)

    if n_step == 1:
        total, next_obs = one_step_return(xp, reward, terminated, done, mask, gamma), step.next_obs
    else:
        stored = mask[:, None] & (distance <= around.ahead[:, None])
        total = n_step_return(xp, reward, terminated, done, stored, gamma)
        next_obs = around.read(_end, xp.maximum(total.steps - 1, 0))
    # The reads above made new dicts, so changing them in place touches nothing that is stored.
    step.obs[DESIRED], next_obs[DESIRED] = goal, _choose(xp, chosen, goal, next_obs[DESIRED])
    return total.transitions(step, next_obs, around.ids, mask)


def _copy(leaf: Array) -> Array:
    """Copy an argument of the user's function, which may change it in place."""
    return leaf.copy() if hasattr(leaf, "copy") else leaf.clone()


def _flat(leaf: Array) -> Array:
    return leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])


def geometric_below(xp: Namespace, share: Array, counts: Array, rate: Any) -> Array:
    """Turn numbers in [0, 1) into integers below `counts`, in proportion to `exp(-rate * integer)`."""
    value = -xp.log1p(share * xp.expm1(-rate * counts)) / rate
    return xp.minimum(cast(value, counts.dtype), counts - 1)


def decay_rate(xp: Namespace, decay: Any) -> Array:
    """Return `-log(decay)`, kept finite and above 0 so that decays of 0 and 1 need no cases of their own."""
    return xp.maximum(-xp.log(xp.maximum(decay, 1e-30)), 1e-20)
