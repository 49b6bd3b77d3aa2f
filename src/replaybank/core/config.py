"""A buffer's constructor arguments, checked, and what follows from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from replaybank.core.arguments import INDEX_LIMIT, fraction, one_of, whole_number
from replaybank.core.leaves import Shape
from replaybank.core.options import (
    BOUNDARIES,
    KEEPS_PRIORITIES,
    Prioritized,
    Recent,
    Sampler,
    Uniform,
    Weighted,
    set_frozen,
)
from replaybank.core.starts import Starts

PerKey: TypeAlias = "int | tuple[tuple[Any, PerKey], ...]"
"""An integer for every leaf of an observation, or a hashable form of a dict that gives it by key."""

UNIFORM = Uniform()
MAX_STACK = 2**15


def freeze(name: str, option: Any, least: int, most: int) -> PerKey:
    """Check an option that is an integer or a dict of them, and make it hashable."""
    if isinstance(option, tuple) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in option):
        option = dict(option)
    if not isinstance(option, Mapping):
        return whole_number(name, option, least, most)
    keys = sorted(option, key=repr)
    return tuple((key, freeze(f"{name}[{key!r}]", option[key], least, most)) for key in keys)


def thaw(option: PerKey, renamed: Mapping[Any, Any] | None = None) -> Any:
    """Undo `freeze`, and replace the keys that `renamed` has."""
    if isinstance(option, int):
        return option
    return {(renamed or {}).get(key, key): thaw(below, renamed) for key, below in option}


def _checked_compress(option: Any) -> bool | tuple[str, ...]:
    if isinstance(option, bool | np.bool_):
        return bool(option)
    paths = (option,) if isinstance(option, str) else option
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str) for path in paths):
        raise TypeError(
            f"compress: expected True, False or a list of paths such as 'obs/pixels', got {option!r}."
        )
    return tuple(paths) or False


@dataclass(frozen=True)
class Config:
    """A buffer's constructor arguments, except for its example, seed and folder."""

    capacity: int
    num_envs: int | None = None
    min_size: int = 1
    sampler: Sampler = UNIFORM
    frame_stack: Any = 1
    stack_axis: Any = 0
    episode_length: int | None = None
    compress: Any = False  # On the host: True, False or a tuple of paths.

    def __post_init__(self) -> None:
        capacity = whole_number("capacity", self.capacity)
        set_frozen(
            self,
            capacity=capacity,
            min_size=whole_number("min_size", self.min_size, 0),
            frame_stack=freeze("frame_stack", self.frame_stack, 1, MAX_STACK),
            stack_axis=freeze("stack_axis", self.stack_axis, -64, 63),
            compress=_checked_compress(self.compress),
        )
        for name in ("num_envs", "episode_length"):
            if getattr(self, name) is not None:
                set_frozen(self, **{name: whole_number(name, getattr(self, name))})
        if self.min_size > capacity:
            raise ValueError(f"min_size: expected at most the capacity, {capacity}, got {self.min_size}.")
        if self.envs * self.slots > INDEX_LIMIT:
            came = f"{self.envs} envs of {self.slots}"
            raise ValueError(f"capacity: expected at most {INDEX_LIMIT} slots in all, got {came}.")
        if not isinstance(self.sampler, Sampler):
            raise TypeError(
                f"sampler: expected Uniform(), Prioritized(), Weighted() or Recent(), got {self.sampler!r}."
            )

    @cached_property
    def envs(self) -> int:
        return self.num_envs or 1

    @cached_property
    def slots(self) -> int:
        """How many steps each env keeps."""
        return self.per_env(self.capacity)

    @cached_property
    def env_axis(self) -> Shape:
        """The leading shape of the leaves given to `add`."""
        return () if self.num_envs is None else (self.num_envs,)

    @property
    def recency(self) -> tuple[int, float]:
        """How many of an env's newest steps can be drawn, and the rate at which chances fall with their age."""
        if not isinstance(recent := self.sampler, Recent):
            return INDEX_LIMIT, 0.0
        rate = math.log(2) * self.envs / recent.half_life if recent.half_life else 0.0
        return self.per_env(recent.newest or INDEX_LIMIT), rate

    def per_env(self, steps: int) -> int:
        return -(-steps // self.envs)

    def hint(self, extending: bool) -> str:
        """Explain the leading axes of a write, for an error message."""
        if self.num_envs is None:
            if extending:
                return "extend needs the same leading axis on every field; add takes a single entry."
            return "add takes a single entry; extend takes several, and num_envs= adds an env axis."
        axes = "leading [time, env] axes" if extending else "a leading env axis"
        return f"With num_envs={self.num_envs} every field needs {axes}."

    def window(self, length: Any, boundaries: Any) -> int:
        """Check the arguments that describe a window, and return its length."""
        one_of("boundaries", boundaries, BOUNDARIES)
        length = whole_number("length", length)
        if length > self.slots:
            raise ValueError(
                f"length: expected at most the {self.slots} slots of an env, got {length}. "
                "Raise the capacity or shorten the window."
            )
        return length

    def margin(self, margin: Any) -> Starts:
        """Check a `margin`, and return the steps that it allows."""
        if not isinstance(margin, (tuple, list)) or len(margin) != 2:
            raise TypeError(f"margin: expected two counts of steps, (before, after), got {margin!r}.")
        before, after = whole_number("margin[0]", margin[0], 0), whole_number("margin[1]", margin[1], 0)
        if before + after >= self.slots:
            raise ValueError(
                f"margin: expected one that fits with its step in the {self.slots} slots of an env, got "
                f"({before}, {after}). Raise the capacity or narrow the margin."
            )
        return Starts(reserve=after, before=before, after=after)

    def starts(self, length: Any, boundaries: Any, margin: Any = None) -> Starts:
        """Check the arguments of `can_sample`, and return the steps that they allow."""
        window = self.window(1 if length is None else length, boundaries)
        if margin is None:
            return Starts.of_windows(window, boundaries)
        if length is not None or boundaries != "cross":
            raise ValueError(
                "margin: expected it alone, for chunks, got it beside the arguments of a window."
            )
        return self.margin(margin)

    def for_items(self) -> "Config":
        """Return this config. Refuse a sampler's period, which needs episodes that an `ItemBuffer` does not have."""
        if self.sampler.period != 1:
            raise ValueError(
                f"sampler: expected no period for an ItemBuffer, which has no episodes, got {self.sampler}. "
                "Use a SequenceBuffer."
            )
        return self

    def prioritized(self, what: str) -> Prioritized | Weighted:
        """Return the sampler. If it keeps no priorities, refuse the call or argument named `what`."""
        if not isinstance(self.sampler, KEEPS_PRIORITIES):
            raise ValueError(
                f"{what}: expected a buffer with sampler=Prioritized() or Weighted(), got {self.sampler}."
            )
        return self.sampler

    def beta(self, override: Any) -> float:
        """Return the exponent of the importance weights for a call that gave `beta=override`."""
        if not isinstance(self.sampler, Prioritized):
            raise ValueError(f"beta: expected a buffer with sampler=Prioritized(), got {self.sampler}.")
        return self.sampler.beta if override is None else fraction("beta", override)


def _shown(name: str, value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    return list(value) if name == "compress" else thaw(value)


class Configured:
    """Shows a buffer's `Config` as read-only attributes."""

    _config: Config

    @property
    def capacity(self) -> int:
        """The capacity as given. Each env has `ceil(capacity / num_envs)` slots."""
        return self._config.capacity

    @property
    def num_envs(self) -> int | None:
        """The length of a write's env axis, or None if it has none."""
        return self._config.num_envs

    @property
    def min_size(self) -> int:
        """The size below which `can_sample` is False."""
        return self._config.min_size

    @property
    def sampler(self) -> Sampler:
        """How steps are drawn."""
        return self._config.sampler

    def __repr__(self) -> str:
        values = ((field, getattr(self._config, field.name)) for field in fields(Config))
        shown = (
            f"{field.name}={_shown(field.name, value)!r}" for field, value in values if value != field.default
        )
        return f"{type(self).__name__}({', '.join(shown)})"
