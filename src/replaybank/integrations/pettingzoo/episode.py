"""One parallel env's running episode: who acts, who is out, and how it ends."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from replaybank.core.leaves import to_numpy
from replaybank.core.records import Array, Step, Tree
from replaybank.integrations.gymnasium import infos
from replaybank.integrations.gymnasium.arrays import copied
from replaybank.integrations.pettingzoo.team import TeamSpace

_AS_ENVS = (
    "Store agents as envs instead: step the env yourself, give the buffer num_envs=len(possible_agents), and "
    "pass add a mask of the agents that acted."
)


class Episode:
    """Resets an env, and follows it until no agent is left.

    Attributes:
        acting: The agents that act on the next step. Empty once the episode is over.
        obs: The team's observation, with zeros for the other agents.
        info: The env's latest info.
    """

    def __init__(
        self, env: Any, name: str, obs_space: TeamSpace, seed: int | None = None, options: Any = None
    ) -> None:
        self._env, self._name, self._obs_space = env, name, obs_space
        self._agents = list(obs_space.by_agent)
        self._out: set[Hashable] = set()
        obs, info = self._dicts("reset", env.reset(seed=seed, options=options), "observations, infos")
        self.acting = self._listed()
        if not self.acting:
            raise ValueError(f"{name}.agents: expected at least one agent after a reset, got none.")
        self.obs, self.info = self._team_obs(obs, self.acting), info

    def flags(self, agents: Any) -> Array:
        """Return a flag for each possible agent, which says whether it is among `agents`."""
        agents = set(agents)
        return np.array([agent in agents for agent in self._agents])

    def step(self, actions: dict[Hashable, Tree], action_space: TeamSpace) -> Step:
        """Take the actions of the agents in `acting`."""
        acted, action = self.acting, action_space.join(actions)
        names = "observations, rewards, terminations, truncations, infos"
        obs, rewards, terminations, truncations, info = self._dicts("step", self._env.step(actions), names)

        terminated = {agent for agent in acted if terminations.get(agent)}
        truncated = [agent for agent in acted if truncations.get(agent)]
        stopped = [agent for agent in truncated if agent not in terminated]
        going = self._going_on(terminations, {*terminated, *stopped})
        if stopped and going:
            raise ValueError(
                f"{self._name}: expected a truncation to end the episode for all agents, got one for {stopped} "
                f"while {going} go on. A step has one truncated flag for each env. {_AS_ENVS}"
            )
        self._out.update(terminated)
        if not going and not stopped:
            # A buffer ends the episode when all agents are out, so those that never joined count as out now.
            self._out.update(self._agents)

        # Within an episode `next_obs` has to be the next step's `obs`, or a buffer would take the step for the
        # episode's last. So an agent that terminates before the others is zeros already.
        shown = going or [agent for agent in acted if agent in obs or agent in stopped]
        before, self.obs = self.obs, self._team_obs(obs, shown)
        self.acting, self.info = going, info if going else infos.snapshot(info)
        reward = np.array([self._reward(rewards, agent) for agent in self._agents], np.float32)
        is_truncated, extras = np.bool_(truncated != [] and not going), {"alive": self.flags(acted)}
        return Step(before, action, reward, copied(self.obs), self.flags(self._out), is_truncated, extras)

    def _going_on(self, terminations: Mapping[Any, Any], ended: set[Hashable]) -> list[Hashable]:
        """Return who acts next. Some envs leave ended agents in `agents`, so the flags decide before that list."""
        listed = dict.fromkeys(self._listed())
        if lost := [agent for agent in self.acting if agent not in listed and agent not in ended]:
            raise ValueError(
                f"{self._name}: expected a termination or truncation for each agent that leaves env.agents, got "
                f"neither for {lost}. Set one in the env's step."
            )
        if back := [agent for agent in listed if agent in self._out and not terminations.get(agent)]:
            raise ValueError(
                f"{self._name}: expected a terminated agent to stay out until the reset, got {back} back in "
                f"env.agents. {_AS_ENVS}"
            )
        return [agent for agent in listed if agent not in ended and agent not in self._out]

    def _listed(self) -> list[Hashable]:
        listed = list(self._env.agents)
        if unknown := [agent for agent in listed if agent not in self._obs_space.by_agent]:
            raise ValueError(
                f"{self._name}.agents: expected some of possible_agents {self._agents}, got {unknown}. "
                "List every agent that can appear in possible_agents."
            )
        return listed

    def _team_obs(self, obs: Mapping[Any, Any], agents: list[Hashable]) -> Tree:
        if missing := [agent for agent in agents if agent not in obs]:
            raise ValueError(
                f"{self._name}: expected an observation for each agent that goes on or is truncated, got none "
                f"for {missing}."
            )
        space = self._obs_space
        return space.join({agent: space.read(agent, obs[agent], f"obs[{agent!r}]") for agent in agents})

    def _reward(self, rewards: Mapping[Any, Any], agent: Hashable) -> float:
        reward = to_numpy(f"rewards[{agent!r}]", rewards.get(agent, 0.0))
        if reward.size != 1:
            raise ValueError(
                f"rewards[{agent!r}]: expected one number, got shape {reward.shape}. Combine them in a wrapper."
            )
        return reward.item()

    def _dicts(self, method: str, result: Any, names: str) -> tuple[Any, ...]:
        is_tuple = isinstance(result, tuple | list)
        if is_tuple and len(result) == names.count(",") + 1 and all(isinstance(x, Mapping) for x in result):
            return tuple(result)
        came = f"({', '.join(type(x).__name__ for x in result)})" if is_tuple else type(result).__name__
        raise TypeError(f"{self._name}.{method}: expected ({names}), each a dict by agent, got {came}.")
