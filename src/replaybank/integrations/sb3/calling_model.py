"""Comparing a buffer's options with those of the model that is making or loading it.

SB3 passes a buffer neither the model nor its `gamma`, and has no hook after `load_replay_buffer`. A buffer
that sums rewards with another discount than the model's trains on wrong targets with no error. The call stack
is the only place where the two meet, so the model is looked up there.
"""

import inspect
import math
import warnings
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

if TYPE_CHECKING:
    from replaybank.integrations.sb3.buffer import ReplayBuffer


def _arguments_of(method: Any) -> dict[str, Any] | None:
    """Return the local variables of the innermost running call of `method`, or None if there is none."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not method.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals


def check_discount(buffer: "ReplayBuffer") -> None:
    """Warn if a model is making this buffer, and has another discount."""
    if (call := _arguments_of(OffPolicyAlgorithm._setup_model)) is not None:
        _compare_gamma(buffer, call["self"], "Give the model's in replay_buffer_kwargs.")


def check_loaded(buffer: "ReplayBuffer") -> None:
    """If a model is loading this buffer, end the saved run's episodes, and warn of options that differ."""
    if (call := _arguments_of(OffPolicyAlgorithm.load_replay_buffer)) is None:
        return
    model = call["self"]
    if call["truncate_last_traj"]:
        buffer.buffer.cut()
    if not getattr(model, "_sets_buffer_gamma", False):
        _compare_gamma(buffer, model, "Set model.replay_buffer.gamma = model.gamma.")
    n_steps = getattr(model.replay_buffer, "n_steps", 1)
    if n_steps != buffer.n_steps:
        warnings.warn(
            f"n_steps: the loaded buffer keeps its {buffer.n_steps}, where the model's had {n_steps}. "
            "To change that, set model.replay_buffer.n_steps and model.replay_buffer.gamma.",
            stacklevel=2,
        )


def _compare_gamma(buffer: "ReplayBuffer", model: OffPolicyAlgorithm, remedy: str) -> None:
    if buffer._uses_gamma() and not math.isclose(buffer.gamma, model.gamma, rel_tol=1e-6):
        warnings.warn(
            f"gamma: the buffer has {buffer.gamma} and the model has {model.gamma}. Training will use the "
            f"buffer's. {remedy}",
            stacklevel=3,
        )
