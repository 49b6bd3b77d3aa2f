"""The `env=` of a write or a cut."""

from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from replaybank.core.config import Config
from replaybank.core.leaves import Shape, array_type, to_numpy

Env: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None


class ChosenEnvs(NamedTuple):
    """The leading axes of a write with `env=`: none for one env, or as many entries as the envs named."""

    env_axis: Shape

    def hint(self, extending: bool) -> str:
        """Explain those axes, for an error message."""
        if not self.env_axis:
            return f"With one env= there is no env axis{', only one of time' * extending}."
        axes = "leading [time, env] axes" if extending else "a leading env axis"
        return (
            f"With {self.env_axis[0]} envs in env= every field needs {axes}, with an entry for each of them."
        )


def checked_envs(config: Config, env: Any) -> np.ndarray:
    """Return `env=` as a new int64 array, of no axis or one."""
    if config.num_envs is None:
        raise ValueError(f"env: expected None for a buffer without num_envs, got {env!r}.")
    envs = to_numpy("env", env)
    if envs.ndim > 1 or (envs.dtype.kind not in "iu" and envs.size):
        raise TypeError(
            f"env: expected an integer or a list of them, got {array_type(envs.dtype, envs.shape)}. "
            "To leave envs out by booleans, give a mask."
        )
    numbers = envs.reshape(-1).tolist()
    if numbers and not 0 <= min(numbers) <= max(numbers) < config.num_envs:
        came = next(number for number in numbers if not 0 <= number < config.num_envs)
        raise ValueError(f"env: expected numbers from 0 to {config.num_envs - 1}, got {came}.")
    if len(set(numbers)) < len(numbers):
        values, counts = np.unique(envs, return_counts=True)
        raise ValueError(
            f"env: expected distinct envs, got {values[counts > 1][0]} more than once. "
            "Give one env's consecutive steps to extend."
        )
    return np.array(numbers, np.int64).reshape(envs.shape)
