"""The arguments of `ids_at`. A step's age is how many steps its env has stored after it."""

from typing import Any

import numpy as np

from replaybank.core.config import Config
from replaybank.core.leaves import Shape, to_numpy


def not_integers(name: str, dtype: Any) -> TypeError:
    return TypeError(f"{name}: expected integers, got {dtype}. Round them and cast them to an integer dtype.")


def integers(name: str, value: Any) -> np.ndarray:
    """Return concrete integers as contiguous int64. One that is too large for that becomes negative."""
    array = to_numpy(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise not_integers(name, array.dtype)
    return np.asarray(array, np.int64, order="C")


def check_env_numbers(config: Config, env: np.ndarray) -> None:
    if (outside := (env < 0) | (env >= config.envs)).any():
        raise ValueError(f"env: expected numbers from 0 to {config.envs - 1}, got {env[outside][0]}.")


def shape_of_ages(config: Config, age: Any, env: Any) -> Shape:
    """Return the shape that the arrays `age` and `env` have together. `env` may be None."""
    if env is None:
        if config.envs > 1:
            raise ValueError(
                f"env: expected each age's env, as the buffer has {config.envs} envs, got None. "
                "Give env= in the shape of age, or one number for all."
            )
        return age.shape
    if age.ndim and env.ndim and age.shape != env.shape:
        raise ValueError(
            f"env: expected the shape of age, {list(age.shape)}, or one number, got {list(env.shape)}."
        )
    return age.shape if age.ndim else env.shape
