"""Goal relabelling, over arrays of either runtime."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Protocol

import optree

from replaybank.core.leaves import Field, cast_rule, check_shape, spell
from replaybank.core.options import Hindsight
from replaybank.core.records import NAMESPACE, Array, Step, Transitions, Tree
from replaybank.core.returns import against, n_step_return
from replaybank.core.steps import StepLayout

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"

Pick = Callable[[Step, Array, Array], Tree]
"""Chooses what to read of `(step, done, mask)`, by structure alone."""

_map = functools.partial(optree.tree_map, namespace=NAMESPACE)


class Surroundings(Protocol):
    """What a runtime provides about a flat batch of steps."""

    xp: Any
    behind: Array
    """How many stored steps of its episode come before each step. 0 if the step is gone."""
    ahead: Array
    """How many come after."""

    def read(self, pick: Pick, offsets: Array) -> Tree:
        """Read the steps at `[batch]` or `[batch, n]` offsets from those of the batch."""

    def chance(self, ratio: float) -> Array:
        """Draw a boolean for each step."""

    def below(self, counts: Array, decay: Any = None) -> Array:
        """Draw integers below `counts`: uniformly, or in proportion to `decay ** integer`."""


def check_goals(hindsight: Any, layout: StepLayout) -> None:
    """Refuse an argument that is no `Hindsight`, and observations without matching goals."""
    if not isinstance(hindsight, Hindsight):
        raise TypeError(f"hindsight: expected a Hindsight(reward_fn), got {hindsight!r}.")
    fields = layout.parts.obs.fields
    obs = layout.parts.obs.join(range(len(fields)))
    if not isinstance(obs, dict) or ACHIEVED not in obs or DESIRED not in obs:
        came = f"the keys {list(obs)}" if isinstance(obs, dict) else "no dict"
        raise ValueError(
            f"step.obs: expected a dict with '{ACHIEVED}' and '{DESIRED}' for hindsight, got {came}."
        )
    achieved, structure = optree.tree_flatten(obs[ACHIEVED], namespace=NAMESPACE)
    desired, other = optree.tree_flatten(obs[DESIRED], namespace=NAMESPACE)
    if structure != other:
        raise ValueError(
            f"step.obs['{ACHIEVED}']: expected the structure of '{DESIRED}', {other}, got {structure}."
        )
    for source, target in ((fields[a], fields[d]) for a, d in zip(achieved, desired, strict=True)):
        if source.shape != target.shape or cast_rule(source.dtype, target.dtype, "data") != "always":
            raise ValueError(
                f"{source.path}: expected what fits in {target.path}, {spell(target.dtype, target.shape)}, "
                f"got {spell(source.dtype, source.shape)}."
            )


def _start(step: Step, done: Array, mask: Array) -> Tree:
    return step.obs, step.action, step.extras, mask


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


def relabel(
    options: Hindsight, around: Surroundings, gamma: Any, n_step: int, convert: Callable[[Any], Array]
) -> Transitions:
    """Read transitions with new goals. `convert` makes an array of a function's result.

    The caller sets `ids`, and `weight` if the sampler has weights.
    """
    xp, count = around.xp, len(around.ahead)
    obs, action, extras, mask = around.read(_start, xp.zeros_like(around.ahead))
    chosen = around.chance(options.ratio) & mask
    goal = _map(
        lambda old, new: xp.where(against(chosen, old), new.astype(old.dtype), old),
        obs[DESIRED],
        around.read(_goal, _goal_offsets(options, around, gamma)),
    )

    # Past its episode's end a row repeats the last step, so the user's functions see only real data.
    distance = xp.arange(n_step, dtype=xp.int32)
    offsets = xp.minimum(distance, around.ahead[:, None])
    achieved, reward, terminated, done = around.read(_run, offsets)
    arguments = [_map(_flat, achieved), _map(lambda leaf: xp.repeat(leaf, n_step, axis=0), goal)]
    if options.with_extras:
        arguments.append(_map(_flat, around.read(_extras, offsets)))

    def recompute(name: str, function: Callable[..., Array], stored: Array) -> Array:
        result = convert(function(*arguments))
        field = Field(f"{name}(...)", stored.shape[2:], stored.dtype, "column")
        check_shape(field, result.shape, result.dtype, (count * n_step,), "It is called on a batch.")
        return xp.where(against(chosen, stored), result.reshape(stored.shape).astype(stored.dtype), stored)

    reward = recompute("reward_fn", options.reward_fn, reward)
    if options.terminated_fn is not None:
        terminated = recompute("terminated_fn", options.terminated_fn, terminated)
    stored = mask[:, None] & (distance <= around.ahead[:, None])
    total = n_step_return(xp, reward, terminated, done | terminated, stored, gamma)

    next_obs = copy.copy(around.read(_end, xp.maximum(total.steps - 1, 0)))
    obs = copy.copy(obs)
    obs[DESIRED] = goal
    next_obs[DESIRED] = _map(
        lambda old, new: xp.where(against(chosen, old), new, old), next_obs[DESIRED], goal
    )
    weight = mask.astype(xp.float32)
    return Transitions(
        obs=obs,
        action=action,
        next_obs=next_obs,
        extras=extras,
        ids=None,
        weight=weight,
        mask=mask,
        **total._asdict(),
    )


def _flat(leaf: Array) -> Array:
    return leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])


def geometric_below(xp: Any, share: Array, counts: Array, rate: Any) -> Array:
    """Turn numbers in [0, 1) into integers below `counts`, in proportion to `exp(-rate * integer)`."""
    value = -xp.log1p(share * xp.expm1(-rate * counts)) / rate
    return xp.minimum(value.astype(counts.dtype), counts - 1)


def decay_rate(xp: Any, decay: Any) -> Array:
    """Return `-log(decay)`, kept finite and above 0 so that decays of 0 and 1 need no cases of their own."""
    return xp.maximum(-xp.log(xp.maximum(decay, 1e-30)), 1e-20)
