"""The model that is making, loading or training on a buffer.

SB3 passes a buffer neither the model nor its `gamma` and `n_steps`, and has no hook after `load_replay_buffer`.
The call stack is the only place where the two meet, so the model is looked up there.
"""

import sys
import weakref
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from replaybank.integrations.gymnasium import reused_arrays


def running_call(method: str, own_frames: int = 1) -> Mapping[str, Any]:
    """Return the variables of the innermost running call of a model's method, or {}. The model is `"self"`.

    The nearest `own_frames` callers are the buffer's methods. They are skipped, as Python is slow to make their frames.
    """
    frame: FrameType | None = sys._getframe(1 + own_frames)
    while frame is not None:
        if frame.f_code.co_name == method:
            variables = frame.f_locals  # Each read of it copies them.
            if isinstance(variables.get("self"), OffPolicyAlgorithm):
                return variables
        frame = frame.f_back
    return {}


class _Moment(NamedTuple):
    """Where a model stood at an `add`: its count of steps, its first env's, and the observation that it acted on."""

    model_steps: int
    env_steps: int | None
    obs: Any


class ModelLink:
    """Watches how a model collects steps, for the two ways in which SB3 gives `add` a step that never happened.

    Attributes:
        model: A weak reference, so that a dropped model frees its buffer at once.
    """

    def __init__(self, model: OffPolicyAlgorithm) -> None:
        self.model = weakref.ref(model)
        self._first_env = _keep_final_obs(model.env)
        self._latest = _Moment(model.num_timesteps, None, None)

    def step_is_false(self) -> bool:
        """Note that the model is adding a step, and say whether that step's `obs` is out of date.

        If Ctrl-C or a callback ends `learn` between an env's step and the end of `add`, the model keeps the
        observation from before that step. `learn(reset_num_timesteps=False)` then pairs it with a later `next_obs`.
        The same happens if the model is evaluated on its own env between two calls of `learn`.
        """
        model, before, env = self.model(), self._latest, self._first_env
        if model is None or model.num_timesteps == before.model_steps:
            return False
        now = self._latest = _Moment(model.num_timesteps, env.calls if env else None, model._last_obs)
        start = model._num_timesteps_at_start
        if now.model_steps != start + model.n_envs or not running_call("_store_transition"):
            return False
        # This is the first step of a `learn`, and `set_env` may have changed the env since the last one.
        self._first_env = _keep_final_obs(model.env)
        if self._first_env is not env:
            self._latest = now._replace(env_steps=None)
            return False
        env_moved = before.env_steps is not None and now.env_steps != before.env_steps + 1
        return start > 0 and (before.model_steps != start or env_moved or before.obs is now.obs)


def _keep_final_obs(env: Any) -> reused_arrays.CopyingStep | None:
    """Keep a VecEnv from overwriting `terminal_observation` as it resets an env that reuses its array."""
    base = getattr(env, "unwrapped", None)
    is_known = isinstance(base, DummyVecEnv) or (isinstance(base, SubprocVecEnv) and not base.closed)
    return reused_arrays.copy_last_steps(base) if is_known else None
