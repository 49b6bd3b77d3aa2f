"""The shapes and dtypes in which SB3 stores the values of a space."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape

from replaybank.core.arguments import whole_number
from replaybank.core.leaves import Shape
from replaybank.core.records import Step, Tree

_SIMPLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def _check(name: str, space: Any, also: str = "") -> None:
    if not isinstance(space, _SIMPLE) or (isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1):
        raise TypeError(
            f"{name}: expected a Box, Discrete, MultiBinary or flat MultiDiscrete{also}, got {space}. "
            "Flatten it with a Gymnasium wrapper."
        )


def _observation(name: str, space: Any, also: str = "") -> np.ndarray:
    _check(name, space, also)
    return np.zeros(get_obs_shape(space), space.dtype)  # type: ignore[arg-type]


def example_step(observation_space: Any, action_space: Any) -> Step:
    """Return one step of zeros. Refuse spaces that SB3 cannot store."""
    obs: Tree
    if isinstance(observation_space, spaces.Dict):
        obs = {key: _observation(f"observation_space[{key!r}]", s) for key, s in observation_space.items()}
    else:
        obs = _observation("observation_space", observation_space, ", or a Dict of them")
    _check("action_space", action_space)
    if isinstance(action_space, spaces.MultiBinary) and not isinstance(action_space.n, int):
        raise TypeError(f"action_space: expected a flat MultiBinary, got {action_space}.")
    dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype
    return Step(obs, np.zeros(get_action_dim(action_space), dtype), 0.0, obs, False)


def guess_stack_axis(obs: Tree, frame_stack: Any) -> Any:
    """Return the `stack_axis` for an example: of the first and last axes, the shorter that the frames divide.

    `VecFrameStack` stacks an image's channels, which SB3 may then move to the front, and the last axis of
    anything else. A wrong guess costs only memory.
    """
    if isinstance(obs, dict):
        depths = frame_stack if isinstance(frame_stack, Mapping) else dict.fromkeys(obs, frame_stack)
        return {key: guess_stack_axis(leaf, depths.get(key, 1)) for key, leaf in obs.items()}
    if isinstance(frame_stack, Mapping) or not obs.ndim:
        return 0
    depth = whole_number("frame_stack", frame_stack)
    return min((0, -1), key=lambda axis: (obs.shape[axis] % depth != 0, obs.shape[axis]))


def leaf_forms(example: Tree, envs: int) -> list[tuple[str | None, Any, Shape]]:
    """Return the key (None for a plain array), type and shape of each leaf of all envs' observation, as stored."""
    leaves = sorted(example.items()) if isinstance(example, dict) else [(None, example)]
    return [(key, leaf.dtype.type, (envs, *leaf.shape)) for key, leaf in leaves]


def stored_leaves(obs: Tree, forms: list[tuple[str | None, Any, Shape]]) -> list[np.ndarray]:
    """Cast an observation as SB3's buffer does, and give it the shapes of `leaf_forms`."""
    leaves = []
    for key, kind, shape in forms:
        array = np.asarray(obs if key is None else obs[key], kind)
        # A `Discrete` observation lacks its last axis, and that of a single env may lack its first.
        lacks_axis = array.ndim < len(shape) and array.shape in (shape[:-1], shape[1:], ())
        leaves.append(array.reshape(shape) if lacks_axis and array.size == math.prod(shape) else array)
    return leaves
