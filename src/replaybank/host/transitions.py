"""Transitions: a step with the n-step sum that starts at it, and perhaps a new goal."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import optree

from replaybank.core.hindsight import Pick, decay_rate, geometric_below, relabel
from replaybank.core.ids import to_words
from replaybank.core.leaves import INT32, Field, to_numpy
from replaybank.core.options import Hindsight
from replaybank.core.records import NAMESPACE, Transitions, Tree
from replaybank.core.returns import with_trailing_axes
from replaybank.host import format as fmt
from replaybank.host import kernels
from replaybank.host.samplers import uniform
from replaybank.host.store import StepStore
from replaybank.host.views import DONE, IDS, PRESENT, WEIGHT, Column, read


def columns(store: StepStore) -> Tree:
    """Choose the fields of `Transitions`, in order."""
    step = store.tree()
    reward = Column(fmt.RETURN, step.reward.field, step.reward.stored)
    discount = Column(fmt.DISCOUNT, step.reward.field)
    steps = Column(fmt.STEPS, Field("steps", (), INT32))
    outcome = step.next_obs, step.terminated, DONE, discount, steps
    return step.obs, step.action, reward, *outcome, step.extras, IDS, WEIGHT, PRESENT


@functools.cache
def _chooser(pick: Pick) -> Callable[[StepStore], Tree]:
    return lambda store: pick(store.tree(), DONE, PRESENT)


class _Surroundings:
    """The host's side of `core.hindsight`."""

    xp: Any = np

    def __init__(self, store: StepStore, generator: np.ndarray, ids: np.ndarray) -> None:
        self._store, self._generator, self._ids = store, generator, ids
        self.ids = to_words(ids)
        counts = np.empty((4, len(ids)), np.int64)
        kernels.episodes.extents(store.rows, store.cursors, ids, counts)
        self.behind, self.ahead = counts[0], counts[1]

    def read(self, pick: Pick, offsets: np.ndarray | None) -> Tree:
        ids = self._ids if offsets is None else with_trailing_axes(self._ids, offsets) + offsets
        return read(self._store, _chooser(pick), ids)

    def convert(self, path: str, value: Any) -> np.ndarray:
        return to_numpy(path, value)

    def chance(self, ratio: float) -> np.ndarray:
        return uniform(self._generator, len(self._ids)) < ratio

    def below(self, counts: np.ndarray, decay: Any = None) -> np.ndarray:
        shares = uniform(self._generator, len(counts))
        if decay is None:
            return (shares * counts).astype(np.int64)
        return geometric_below(np, shares, counts, decay_rate(np, decay))


def read_relabelled(
    store: StepStore, generator: np.ndarray, ids: np.ndarray, gamma: float, n_step: int, options: Hindsight
) -> Transitions:
    around = _Surroundings(store, generator, ids.reshape(-1))
    batch = relabel(options, around, gamma, n_step)
    if ids.ndim != 1:
        batch = optree.tree_map(lambda x: x.reshape(ids.shape + x.shape[1:]), batch, namespace=NAMESPACE)  # type: ignore
    return batch
