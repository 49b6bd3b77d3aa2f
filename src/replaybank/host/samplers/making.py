"""From the options that a user gives to the objects that draw."""

import os
from typing import Any

import numpy as np

from replaybank.core.options import Prioritized, Recent, Uniform, Weighted
from replaybank.host.samplers.base import Sampler
from replaybank.host.samplers.by_age import ByAge
from replaybank.host.samplers.by_priority import ByPriority
from replaybank.host.store.store import Store

_SAMPLERS: dict[type, type[Sampler]] = {
    Uniform: ByAge,
    Recent: ByAge,
    Prioritized: ByPriority,
    Weighted: ByPriority,
}


def make_sampler(store: Store) -> Sampler:
    """Return the sampler for a store's options. A subclass of an option's class draws as that class does."""
    options = store.config.sampler
    for kind, sampler in _SAMPLERS.items():
        if isinstance(options, kind):
            return sampler(store, options)
    raise TypeError(f"sampler: expected one that the host has, got {options!r}.")


def generator_state(seed: Any) -> int:
    """Return a state for a `Generator`, from anything that seeds NumPy's."""
    if seed is None:  # Without importing `numpy.random`, which would add a tenth to a short script.
        return int.from_bytes(os.urandom(8))
    try:
        return int(np.random.default_rng(seed).integers(2**64, size=1, dtype=np.uint64)[0])
    except (TypeError, ValueError):
        raise ValueError(
            f"seed: expected None, an integer of 0 or more or a Generator, got {seed!r}."
        ) from None
