"""Between PettingZoo's dicts of the agents that are present, and arrays with a place for every agent."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import optree
from gymnasium.spaces import Text

from replaybank.core.leaves import Shape
from replaybank.core.records import Tree
from replaybank.integrations.gymnasium import spaces
from replaybank.integrations.gymnasium.arrays import copied, each


class TeamSpace:
    """The observations, or the actions, of all agents: along one axis if their spaces are equal, else in a dict.

    Args:
        name: "observation" or "action".
        by_agent: Each agent's space, in the order of `possible_agents`.
    """

    def __init__(self, name: str, by_agent: dict[Hashable, Any]) -> None:
        self.name, self.by_agent = name, by_agent
        self._forms = {agent: spaces.form_of(space) for agent, space in by_agent.items()}
        for agent, form in self._forms.items():
            for leaf in optree.tree_leaves(form):
                if leaf.shape is None or (name == "action" and isinstance(leaf.space, Text)):
                    raise TypeError(
                        f"{name}_space({agent!r}): expected arrays of a fixed shape, got {leaf.space}. "
                        "Pad or encode them in a wrapper."
                    )
        self._zeros = {agent: spaces.zeros(form, name) for agent, form in self._forms.items()}
        self._first, self._places = next(iter(by_agent)), {agent: i for i, agent in enumerate(by_agent)}
        self._has_axis = all(space == by_agent[self._first] for space in by_agent.values())

    def read(self, agent: Hashable, value: Any, path: str, axes: Shape = ()) -> Tree:
        """Copy a value of the agent's space, with `axes` in front, into arrays of the space's dtypes."""
        value = spaces.read(self._forms[agent], value, path, batched=bool(axes))
        return _fitted(self._zeros[agent], value, path, axes)

    def join(self, present: Mapping[Hashable, Tree]) -> Tree:
        """Make one env's value from those that `read` gave, with zeros for the other agents."""
        every = {agent: present.get(agent, zeros) for agent, zeros in self._zeros.items()}
        return stacked(list(every.values())) if self._has_axis else copied(every)

    def split(self, action: Tree, envs: Shape, acting: Sequence[Sequence[Hashable]]) -> list[dict[Any, Tree]]:
        """Check an action of all agents, and return for each env a dict of the agents that act there."""
        if self._has_axis:
            if isinstance(action, Mapping) and action and action.keys() <= self.by_agent.keys():
                raise TypeError(
                    f"action: expected the agents along one axis, in the order {list(self.by_agent)}, since "
                    "their action spaces are equal. Got a dict by agent: stack its values."
                )
            whole = self.read(self._first, action, "action", (*envs, len(self.by_agent)))
            return [
                {agent: self._member(agent, whole, (*env, self._places[agent])) for agent in agents}
                for env, agents in zip(np.ndindex(envs), acting, strict=True)
            ]
        needed = {agent for agents in acting for agent in agents}
        if not isinstance(action, Mapping) or not needed <= action.keys() <= self.by_agent.keys():
            came = list(action) if isinstance(action, Mapping) else type(action).__name__
            raise ValueError(
                f"action: expected a dict with keys {list(self.by_agent)}, since the agents' action spaces "
                f"differ, got {came}. Only an absent agent may be left out."
            )
        columns = {agent: self.read(agent, action[agent], f"action[{agent!r}]", envs) for agent in needed}
        return [
            {agent: self._member(agent, columns[agent], env) for agent in agents}
            for env, agents in zip(np.ndindex(envs), acting, strict=True)
        ]

    def _member(self, agent: Hashable, actions: Tree, index: tuple[int, ...]) -> Tree:
        action = each(lambda leaf: leaf[index], actions)
        return spaces.checked_action(self._forms[agent], action, f"action of {agent!r}", ())


def stacked(trees: Sequence[Tree]) -> Tree:
    return optree.tree_map(lambda *leaves: np.array(leaves), *trees)


def _fitted(zeros: Tree, value: Tree, path: str, axes: Shape) -> Tree:
    """Give a value the dtypes of `zeros`, so that they do not depend on which agents are present."""
    if type(zeros) is dict:
        if value.keys() != zeros.keys():
            raise ValueError(f"{path}: expected a dict with keys {list(zeros)}, got {list(value)}.")
        return {key: _fitted(zeros[key], value[key], f"{path}[{key!r}]", axes) for key in zeros}
    if type(zeros) is tuple:
        return tuple(_fitted(part, value[i], f"{path}[{i}]", axes) for i, part in enumerate(zeros))
    if type(value) is dict:
        raise TypeError(f"{path}: expected an array of numbers, got a dict.")
    if value.shape != axes + zeros.shape:
        raise ValueError(f"{path}: expected shape {axes + zeros.shape}, got {value.shape}.")
    if (dtype := zeros.dtype) == value.dtype:
        return value
    with np.errstate(invalid="ignore"):
        cast = value.astype(dtype)
    if dtype.kind != "f" and (changed := cast != value).any():
        raise ValueError(
            f"{path}: expected values that its space's {dtype} can hold, got {value[changed][0]}."
        )
    return cast
