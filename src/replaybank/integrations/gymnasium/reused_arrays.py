"""Keeping the final observation of an env that writes every observation into the same array.

The vector envs of Gymnasium (in same-step mode) and of Stable-Baselines3 hold on to a finished env's observation
by reference while they reset that env, so the reset overwrites it. The loss cannot be seen afterwards, since an
episode may really end where the next begins. So each env is made to return a copy from its last step.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium

from replaybank.integrations.gymnasium import infos

_COPIES = "replaybank_copies_last_steps"


class CopyingStep:
    """Stands in for an env's `step`. It also counts the `calls`, which shows if anyone else has stepped the env."""

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self.step, self.calls = step, 0

    def __call__(self, action: Any) -> tuple[Any, ...]:
        self.calls += 1
        obs, reward, terminated, truncated, info = self.step(action)
        if terminated or truncated:
            return *copy.deepcopy((obs, reward, terminated, truncated)), infos.snapshot(info)
        return obs, reward, terminated, truncated, info


def _copy_last_steps(env: Any) -> CopyingStep:
    if not isinstance(env.step, CopyingStep):
        env.step = CopyingStep(env.step)
    return env.step


def copy_last_steps(envs: Any) -> CopyingStep | None:
    """Make each env of a vector env return copies from the last step of an episode. A second call changes nothing.

    Returns:
        The `step` of the first env, if that is in this process.
    """
    if hasattr(envs, "envs"):
        steps = [_copy_last_steps(env) for env in envs.envs]
        return steps[0]
    envs.set_attr(_COPIES, _RunInWorker())
    if not all(envs.get_attr(_COPIES)):
        raise ValueError(
            f"env: expected the workers of this {type(envs).__name__} to keep their env in a variable named `env`, "
            "as the default worker does. Otherwise a reset may overwrite the final observation. Rename the "
            "variable, or use next-step mode."
        )
    return None


class _RunInWorker:
    """A worker has no command that runs a function on its env, so this one runs as the worker unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy_in_this_worker, ()


def _copy_in_this_worker() -> bool:
    """Find the env in the worker's loop, which is waiting for this message. Return whether it was there."""
    frame = inspect.currentframe()
    # A forked worker still has its parent's calls on the stack. They lie beyond the start of the process.
    while (frame := frame and frame.f_back) and frame.f_globals["__name__"] != "multiprocessing.process":
        if isinstance(env := frame.f_locals.get("env"), gymnasium.Env):
            _copy_last_steps(env)
            return True
    return False
