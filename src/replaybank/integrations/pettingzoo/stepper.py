"""The loop around the `reset` and `step` of parallel envs."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from pettingzoo import AECEnv

from replaybank.core.records import Array, Step, Tree
from replaybank.integrations.gymnasium.arrays import copied
from replaybank.integrations.pettingzoo.episode import Episode
from replaybank.integrations.pettingzoo.team import TeamSpace, stacked


class Stepper:
    """Steps one PettingZoo parallel env or a list of them, with a reward and a termination for each agent.

    Agents lie along one axis, after the env axis if there is one. Observations are a dict by agent instead if
    their spaces differ, and so are actions. An absent agent's are zeros. Finished episodes are reset for you.
    Every array returned is a NumPy copy, in the dtype of its space.

    An absent agent's reward is 0 unless the env gives one. An agent that terminates while others go on is already
    zeros in that step's `next_obs`, which no target uses, as its discount is 0. An episode's last step has the final
    observations of the agents that acted in it. An agent that joins late is absent, and not terminated, until then.
    If all the others terminate before it joins, it counts as terminated on the last step.

    Args:
        envs: A parallel env with `possible_agents`, or a list of envs with the same agents and spaces.

    Attributes:
        envs: The envs, as a list.
        num_envs: The length of the env axis, or None for a single env: what a buffer takes.
        possible_agents: The agents, in the order of their axis.
        info: The latest dict of infos by agent, or a list with one for each env. Where a step also reset an
            env, it is the reset's, and the step's own is under `"final_info"`.
    """

    def __init__(self, envs: Any) -> None:
        is_list = isinstance(envs, list | tuple)
        self.envs: list[Any] = list(envs) if is_list else [envs]
        self.num_envs: int | None = len(self.envs) if is_list else None
        self._names = [f"envs[{i}]" for i in range(len(self.envs))] if is_list else ["env"]
        _check_envs(self.envs, self._names)
        self.possible_agents: list[Hashable] = list(self.envs[0].possible_agents)
        self.info: Any = self._listed([{} for _ in self.envs])
        self._axes = (len(self.envs),) if is_list else ()
        self._obs_space, self._action_space = self._team_space("observation"), self._team_space("action")
        self._episodes: list[Episode] = []
        self._shown: Tree = None

    @property
    def obs(self) -> Tree:
        """The observation to choose the next action on."""
        self._started()
        return self._shown

    @property
    def alive(self) -> np.ndarray:
        """Which agents act on `obs`: the next step's `extras["alive"]`."""
        return self._batched([episode.flags(episode.acting) for episode in self._started()])

    def example(self, extras: Mapping[str, Tree] | None = None) -> Step:
        """Make one step of zeros from the spaces, with no env axis: a buffer's `example`."""
        count = len(self.possible_agents)
        return Step(
            obs=self._obs_space.join({}),
            action=self._action_space.join({}),
            reward=np.zeros(count, np.float32),
            next_obs=self._obs_space.join({}),
            terminated=np.zeros(count, bool),
            truncated=np.False_,
            extras={"alive": np.zeros(count, bool), **_checked_extras(extras)},
        )

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Tree, Any]:
        """Reset every env, and return `obs` and `info`. Env i gets `seed + i`, or its entry of a list of seeds."""
        count = len(self.envs)
        if isinstance(seed, int | np.integer):
            seed = range(int(seed), int(seed) + count)
        seeds = [None] * count if seed is None else seed
        if np.shape(np.array(seeds, object)) != (count,):
            raise ValueError(
                f"seed: expected an integer, or a list of {count}, one for each env, got {seed!r}."
            )
        self._episodes = []
        self._show(
            [
                Episode(env, name, self._obs_space, None if own is None else int(own), options)
                for env, name, own in zip(self.envs, self._names, seeds, strict=True)
            ]
        )
        return self.obs, self.info

    def step(self, action: Tree, *, extras: Mapping[str, Tree] | None = None) -> tuple[Step, Array]:
        """Take `action` on `obs`. The actions of absent agents are ignored.

        Returns:
            The step and a mask, as `add` takes them. `reward` and `terminated` have an agent axis, and
            `truncated` has none. `extras` has the given entries and `"alive"`, which says who acted. The mask is
            all True, since no call only resets.

        Raises:
            ValueError: An agent was truncated while others go on, or came back after its termination.
        """
        extras, episodes = _checked_extras(extras), self._started()
        actions = self._action_space.split(action, self._axes, [episode.acting for episode in episodes])

        self._episodes = []  # Should an env raise from here on, nobody knows what state it is in.
        steps = []
        for i, (episode, own) in enumerate(zip(episodes, actions, strict=True)):
            steps.append(episode.step(own, self._action_space))
            if not episode.acting:
                episodes[i] = Episode(self.envs[i], self._names[i], self._obs_space)
                episodes[i].info = {**episodes[i].info, "final_info": episode.info}
        self._show(episodes)
        step = self._batched(steps)
        return step._replace(extras={**step.extras, **extras}), np.ones(self._axes, bool)[()]

    def close(self) -> None:
        """Close the envs."""
        for env in self.envs:
            if hasattr(env, "close"):
                env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _team_space(self, kind: str) -> TeamSpace:
        first, *others = (
            {agent: getattr(env, f"{kind}_space")(agent) for agent in self.possible_agents}
            for env in self.envs
        )
        for name, other in zip(self._names[1:], others, strict=True):
            for agent, space in first.items():
                if other[agent] != space:
                    raise ValueError(
                        f"{name}.{kind}_space({agent!r}): expected {space}, as in envs[0], got {other[agent]}. "
                        "Give unlike envs a Stepper each."
                    )
        return TeamSpace(kind, first)

    def _started(self) -> list[Episode]:
        if not self._episodes:
            raise ValueError("The env has not been reset, or its last step failed. Call reset() first.")
        return self._episodes

    def _show(self, episodes: list[Episode]) -> None:
        # The caller gets a copy, so that preprocessing in place cannot reach the next step's `obs`.
        self._shown = copied(self._batched([episode.obs for episode in episodes]))
        self._episodes, self.info = episodes, self._listed([episode.info for episode in episodes])

    def _batched(self, trees: list[Tree]) -> Tree:
        return trees[0] if self.num_envs is None else stacked(trees)

    def _listed(self, values: list[Any]) -> Any:
        return values[0] if self.num_envs is None else values


def _check_envs(envs: list[Any], names: list[str]) -> None:
    if not envs:
        raise ValueError("envs: expected at least one env, got an empty list.")
    if len({id(env) for env in envs}) < len(envs):
        raise ValueError("envs: expected separate envs, got the same one twice. Make each with its own call.")
    for env, name in zip(envs, names, strict=True):
        if isinstance(env, AECEnv):
            raise TypeError(
                f"{name}: expected a parallel env, got an AEC env, whose agents take turns. Make it with "
                "parallel_env(), or convert it with pettingzoo.utils.aec_to_parallel."
            )
        methods = ("reset", "step", "observation_space", "action_space")
        if isinstance(env, type) or not all(callable(getattr(env, method, None)) for method in methods):
            raise TypeError(
                f"{name}: expected a PettingZoo parallel env, got {type(env).__name__}. For a Gymnasium env, use "
                "replaybank.integrations.gymnasium.Stepper."
            )
        agents = list(getattr(env, "possible_agents", ()))
        if not agents or len(set(agents)) < len(agents):
            raise ValueError(
                f"{name}.possible_agents: expected every agent that can appear, once each, got {agents}. "
                "Each needs a fixed place in the step."
            )
        if agents != list(envs[0].possible_agents):
            raise ValueError(
                f"{name}.possible_agents: expected {list(envs[0].possible_agents)}, as in envs[0], got {agents}. "
                "Give unlike envs a Stepper each."
            )


def _checked_extras(extras: Any) -> Mapping[str, Tree]:
    if extras is None:
        return {}
    if not isinstance(extras, Mapping):
        raise TypeError(f'extras: expected a dict, which "alive" is added to, got {type(extras).__name__}.')
    if "alive" in extras:
        raise ValueError(
            'extras: expected no key "alive", since the Stepper sets it. Give yours another name.'
        )
    return extras
