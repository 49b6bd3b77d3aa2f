"""Hindsight goals behind the interface of SB3's `HerReplayBuffer`."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY

from replaybank.core.arguments import one_of, real_number
from replaybank.core.hindsight import DESIRED, check_goals
from replaybank.core.options import STRATEGIES, Hindsight
from replaybank.core.records import Array, Transitions
from replaybank.core.steps import StepLayout
from replaybank.integrations.sb3.buffer import ReplayBuffer


# SB3 passes the env, and sets it again after a load, only to subclasses of its own class.
class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """Pass this as `replay_buffer_class` for envs with goals and a vectorized `compute_reward`.

    It takes the arguments of SB3's class, and the options of this module's `ReplayBuffer`. Unlike SB3's, it
    also draws from the episode in progress, and from what is left of the oldest, and it ends an episode at a reset in
    its middle, as by a new `learn`. With `n_steps`, each reward of the sum is recomputed.

    Args:
        n_sampled_goal: How many relabelled rows a batch has for each real one.
        goal_selection_strategy: `"future"`, `"final"`, `"episode"`, SB3's enum of them, or `"geometric"`,
            which decays by the model's `gamma`.
        copy_info_dict: Keep each step's info for `compute_reward`, which otherwise gets empty dicts.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: her.GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        name: Any = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        one_of("goal_selection_strategy", name, STRATEGIES)
        self._strategy = name
        self.goal_selection_strategy = KEY_TO_GOAL_STRATEGY.get(name, name)
        self.n_sampled_goal = n_sampled_goal
        self.her_ratio = 1 - 1 / (real_number("n_sampled_goal", n_sampled_goal) + 1)
        self.env, self.copy_info_dict = env, copy_info_dict
        self._example_extras = np.int32(0) if copy_info_dict else None
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            **options,
        )
        check_goals(self._hindsight(None), StepLayout.of(self._example))
        if not env.has_attr("compute_reward"):
            raise TypeError("env: expected a method compute_reward(achieved, desired, infos), got none.")
        if copy_info_dict:
            self.infos = np.empty((self.buffer_size, self.n_envs), object)

    def _store(self, step: tuple[Any, ...], mask: Array = None, extras: tuple[Array, ...] = ()) -> None:
        """Infos are not arrays, so they are kept in `infos`, and a step's extra is its info's flat index there."""
        if not self.copy_info_dict:
            return super()._store(step, mask)
        envs, added = np.arange(self.n_envs), self.buffer.num_added
        slots = (self.pos + (envs >= self.n_envs - self._envs_ahead)) % self.buffer_size
        places, chosen = (slots * self.n_envs + envs).astype(np.int32), slice(None) if mask is None else mask

        def keep_infos() -> None:
            if self.buffer.num_added > added:
                self.infos.reshape(-1)[places[chosen]] = np.reshape(step[-1], -1)[chosen]

        try:
            super()._store(step, mask, (places,))
            keep_infos()
        except BaseException:
            # Ctrl-C may come when the step is already stored. In a `finally`, it could also cut this call short.
            keep_infos()
            raise

    def _uses_gamma(self) -> bool:
        return super()._uses_gamma() or self._strategy == "geometric"

    def truncate_last_trajectory(self) -> None:
        """End the episodes in progress, as a time limit would."""
        self.buffer.cut()

    def _hindsight(self, env: VecNormalize | None) -> Hindsight:
        reward_fn = functools.partial(self._compute_reward, env)
        return Hindsight(reward_fn, self._strategy, 1.0, with_extras=self.copy_info_dict)

    def _compute_reward(self, env: VecNormalize | None, achieved: Any, desired: Any, at: Any = None) -> Any:
        if self.env is None:
            raise ValueError(
                "env: expected one to compute rewards with, got None. Call set_env after loading."
            )
        infos = (
            [{} for _ in range(len(achieved))] if at is None else copy.deepcopy(self.infos.reshape(-1)[at])
        )
        rewards = self.env.env_method("compute_reward", achieved, desired, infos, indices=[0])[0]
        return self._normalize_reward(np.asarray(rewards, np.float32), env)

    def _finish(self, batch: Transitions, env: VecNormalize | None) -> None:
        """Relabel a fixed number of rows, at the end of the batch, as SB3 does."""
        super()._finish(batch, env)
        count = int(self.her_ratio * len(batch.ids))
        if count:
            ids, hindsight = batch.ids[-count:], self._hindsight(env)
            virtual = self.buffer.get(ids, gamma=self.gamma, n_step=self.n_steps, hindsight=hindsight)
            batch.reward[-count:] = virtual.reward
            batch.obs[DESIRED][-count:] = batch.next_obs[DESIRED][-count:] = virtual.obs[DESIRED]
