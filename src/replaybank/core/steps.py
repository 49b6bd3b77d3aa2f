"""The layout of a `Step`: which leaves are observations, and how they divide into frames."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import optree

from replaybank.core.config import Config, PerKey
from replaybank.core.layout import Canonical, Layout, check_lists, flatten
from replaybank.core.leaves import (
    BOOL,
    FLOAT32,
    INT32,
    Field,
    Shape,
    array_type,
    cast_rule,
    check_shape,
    describe,
)
from replaybank.core.records import NAMESPACE, Step, Tree

# The bits of a stored step's flags. The user gives the first two. The buffer sets CUT where an episode ends
# without either: at `cut()`, or when the next step's `obs` is not this one's `next_obs`.
TERMINATED = 1
TRUNCATED = 2
CUT = 4
ENDS = TERMINATED | TRUNCATED | CUT
# Set on the newest row of each running episode of a restored `SequenceBuffer`, whose rows never terminate. The next
# row begins a new episode, as after any flag. Until that row is written, reads still show the episode as running.
PAUSED = TERMINATED

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class Stack(NamedTuple):
    """An observation leaf seen as `[outer, parts, inner]` elements. A frame is one of the parts."""

    outer: int
    parts: int
    inner: int


@dataclass(frozen=True)
class StepLayout(Layout):
    """The layout of a `Step`, with a `Stack` for each leaf of `obs`."""

    stacks: tuple[Stack, ...]

    @classmethod
    def of(
        cls,
        step: Any,
        frame_stack: PerKey = 1,
        stack_axis: PerKey = 0,
        axes: int = 0,
        hint: str = "",
        canonical: Canonical = np.dtype,
        first_axis: int | None = None,
    ) -> "StepLayout":
        """Read the layout off an example or a first write. `infer_layout` explains the last four arguments."""
        if getattr(step, "_fields", None) != Step._fields:
            raise TypeError(f"step: expected a replaybank.Step, got a {type(step).__name__}.")
        reward_shape, reward_dtype = describe("step.reward", step.reward)
        if len(reward_shape) > axes + 1:
            came = array_type(reward_dtype, reward_shape)
            raise ValueError(f"step.reward: expected a scalar or a vector for each step, got {came}. {hint}")
        obs = Layout.infer("step.obs", step.obs, axes, hint, canonical)
        # Rewards and flags are arrays even when they come as lists, so arrays stand in for them here.
        scalar, reward = np.zeros((1,) * axes), np.broadcast_to(0, reward_shape)
        outline = Step(step.obs, step.action, scalar, step.obs, scalar, scalar, step.extras)
        plain = Layout.infer("step", outline, axes, hint, canonical)
        check_lists(
            "step", Step(step.obs, step.action, reward, None, None, None, step.extras), axes, first_axis
        )
        stacks = tuple(
            _stack(field, _for_leaf(frame_stack, keys, 1), _for_leaf(stack_axis, keys, 0))
            for field, keys in zip(obs.fields, obs.structure.paths(), strict=True)
        )
        for name, option in (("frame_stack", frame_stack), ("stack_axis", stack_axis)):
            _check_keys(name, option, obs.structure.paths())

        fields = list(plain.fields)
        at = _numbers(plain)
        vector = () if reward_shape[axes:] == (1,) else reward_shape[axes:]
        fields[at.reward[0]] = Field("step.reward", vector, FLOAT32, "column")
        fields[at.terminated[0]] = Field("step.terminated", _flag_shape(step, vector, axes), BOOL, "flag")
        fields[at.truncated[0]] = Field("step.truncated", (), BOOL, "optional flag")
        for number, leaf in zip(at.extras, flatten(step.extras)[0], strict=True):
            # NumPy would make a Python int int64, and JAX int32. With int32 on both, an index or a counter in
            # `extras` has one dtype on every runtime.
            if _small_python_ints(leaf):
                fields[number] = fields[number]._replace(dtype=INT32)
        layout = cls("step", plain.structure, tuple(fields), stacks)
        if axes == 0:  # A write's leaves are checked when it is stored, but an example is never stored.
            for field, leaf in zip(fields, layout.split(step), strict=True):
                check_shape(field, *describe(field.path, leaf), (), "An example is one step of one env.")
        return layout

    @cached_property
    def at(self) -> Step:
        """For each field of `Step`, the range of its leaves in `fields`."""
        return _numbers(self)

    @cached_property
    def parts(self) -> Step:
        """For each field of `Step`, a layout of its own."""
        return Step._make(
            Layout(f"step.{name}", structure, self.fields[numbers.start : numbers.stop])
            for name, structure, numbers in zip(Step._fields, self.structure.children(), self.at, strict=True)
        )

    @property
    def depth(self) -> int:
        """The most frames in any leaf's stack."""
        return max(stack.parts for stack in self.stacks)

    @property
    def reward(self) -> Field:
        return self.fields[self.at.reward[0]]

    @property
    def agents(self) -> int:
        """How many agents have a termination each, or 0 if a step has one for its env."""
        field = self.fields[self.at.terminated[0]]
        return field.size if field.shape else 0

    @property
    def payload(self) -> list[int]:
        """The numbers of the fields that are stored as they come, in a checkpoint's order.

        Agents' terminations are among them. The step's TERMINATED bit then says that all agents are out.
        """
        agents = self.at.terminated if self.agents else ()
        return [*self.at.reward, *agents, *self.at.action, *self.at.extras]

    @cached_property
    def goal_fault(self) -> str | None:
        """Why the goals of these steps cannot be relabelled, or None if they can."""
        fields = self.parts.obs.fields
        obs = self.parts.obs.join(range(len(fields)))
        if not isinstance(obs, dict) or ACHIEVED not in obs or DESIRED not in obs:
            came = f"the keys {list(obs)}" if isinstance(obs, dict) else "no dict"
            return f"step.obs: expected a dict with '{ACHIEVED}' and '{DESIRED}' for hindsight, got {came}."
        achieved, structure = optree.tree_flatten(obs[ACHIEVED], namespace=NAMESPACE)
        desired, other = optree.tree_flatten(obs[DESIRED], namespace=NAMESPACE)
        if structure != other:
            return f"step.obs['{ACHIEVED}']: expected the structure of '{DESIRED}', {other}, got {structure}."
        for source, target in ((fields[a], fields[d]) for a, d in zip(achieved, desired, strict=True)):
            if source.shape != target.shape or cast_rule(source.dtype, target.dtype, "data") != "always":
                wanted, came = array_type(target.dtype, target.shape), array_type(source.dtype, source.shape)
                return f"{source.path}: expected what fits in {target.path}, {wanted}, got {came}."
        return None

    def split_update(
        self, values: Any, reward: Any = None, action: Any = None, terminated: Any = None
    ) -> dict[int, Any]:
        """Map field numbers to the leaves given to `update`. `values` has the structure of `extras`.

        `terminated` is not among them, since it also changes where episodes end.
        """
        only_values = reward is None and action is None and terminated is None
        if not self.at.extras and (values is not None or only_values):
            raise ValueError(
                "values: expected steps with extras, which is what values replaces, got none. "
                "To rewrite rewards or actions, give reward= or action=."
            )
        parts, at = self.parts, self.at
        return {
            numbers[number]: leaf
            for name, tree, part, numbers in (
                ("values", values, parts.extras, at.extras),
                ("reward", reward, parts.reward, at.reward),
                ("action", action, parts.action, at.action),
            )
            for number, leaf in part.split_some(tree, name).items()
        }


def infer_layout(
    kind: str, config: Config, tree: Tree, axes: int = 0, hint: str = "", first_axis: int | None = None
) -> Layout:
    """Return the layout that an example or a first write gives a buffer whose class is named `kind`.

    `tree` has `axes` leading axes (time, env), which `hint` explains in an error. `first_axis` is the length of the
    first if that is fixed, as `num_envs` is in `add`. A list of another length is then read as a container.
    """
    if kind == "ReplayBuffer":
        return StepLayout.of(tree, config.frame_stack, config.stack_axis, axes, hint, first_axis=first_axis)
    layout = Layout.infer("item" if kind == "ItemBuffer" else "row", tree, axes, hint)
    check_lists(layout.name, tree, axes, first_axis)
    return layout


def _numbers(layout: Layout) -> Step:
    edges = accumulate((child.num_leaves for child in layout.structure.children()), initial=0)
    return Step._make(range(start, stop) for start, stop in pairwise(edges))


def _flag_shape(step: Step, reward: Shape, axes: int) -> Shape:
    """Return the stored shape of `terminated`: that of the stored reward if each agent has its own, else ()."""
    shape, dtype = describe("step.terminated", step.terminated)
    if not reward or shape[axes:] in ((), (1,)):
        return ()
    if shape[axes:] != reward or reward == (0,):
        lead = describe("step.reward", step.reward)[0][:axes]
        raise ValueError(
            f"step.terminated: expected {array_type(BOOL, lead)}, or {array_type(BOOL, lead + reward)} like the "
            f"reward for a flag for each agent, got {array_type(dtype, shape)}."
        )
    return reward


def _small_python_ints(leaf: Any) -> bool:
    if type(leaf) is list:
        return all(map(_small_python_ints, leaf))
    return type(leaf) is int and -(2**31) <= leaf < 2**31


def _for_leaf(option: PerKey, keys: tuple[Any, ...], default: int) -> int:
    if isinstance(option, int):
        return option
    return _for_leaf(dict(option).get(keys[0], default), keys[1:], default) if keys else default


def _check_keys(name: str, option: PerKey, paths: list[tuple[Any, ...]]) -> None:
    if isinstance(option, int):
        return
    known = list(dict.fromkeys(path[0] for path in paths if path))
    for key, below in option:
        if key not in known:
            raise ValueError(f"{name}: expected keys of step.obs, which has {known}, got {key!r}.")
        _check_keys(f"{name}[{key!r}]", below, [path[1:] for path in paths if path[0] == key])


def _stack(field: Field, parts: int, axis: int) -> Stack:
    if parts == 1:
        return Stack(1, 1, field.size)
    shape = field.shape
    if not -len(shape) <= axis < len(shape) or shape[axis] % parts:
        raise ValueError(
            f"{field.path}: expected axis {axis} to divide into frame_stack={parts} equal parts, got "
            f"{array_type(field.dtype, shape)}. Set stack_axis, or give frame_stack as a dict of the stacked keys."
        )
    axis %= len(shape)
    return Stack(math.prod(shape[:axis]), parts, math.prod(shape[axis:]) // parts)
