"""Goals: transitions with new ones (the host's side of `core.hindsight`), and the future steps that give them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import optree

from replaybank.core.hindsight import Pick, decay_rate, geometric_below, relabel
from replaybank.core.ids import NULL, to_words
from replaybank.core.leaves import to_numpy
from replaybank.core.options import Hindsight
from replaybank.core.records import NAMESPACE, Transitions, Tree
from replaybank.core.returns import with_trailing_axes
from replaybank.core.starts import ANY_STEP
from replaybank.host.engine import Engine
from replaybank.host.samplers.starts import allows
from replaybank.host.store.row_format import RowFormat
from replaybank.host.views import outputs
from replaybank.host.views.episodes import extents


@functools.cache
def _chooser(pick: Pick) -> Callable[[RowFormat], Tree]:
    return lambda row_format: pick(outputs.stored(row_format), outputs.DONE, outputs.MASK)


class _Surroundings:
    """A `core.hindsight.Surroundings`."""

    xp: Any = np

    def __init__(self, engine: Engine, ids: np.ndarray) -> None:
        self._engine, self._ids, self.ids = engine, ids, to_words(ids)
        self.behind, self.ahead = extents(engine.opened(), ids)

    def read(self, pick: Pick, offsets: np.ndarray | None) -> Tree:
        ids = self._ids if offsets is None else with_trailing_axes(self._ids, offsets) + offsets
        return self._engine.reader(_chooser(pick)).read(ids)

    def convert(self, path: str, value: Any) -> np.ndarray:
        return to_numpy(path, value)

    def chance(self, ratio: Any) -> np.ndarray:
        return self._engine.generator.uniform(len(self._ids)) < ratio

    def below(self, counts: np.ndarray, decay: Any = None) -> np.ndarray:
        shares = self._engine.generator.uniform(len(counts))
        if decay is None:
            return (shares * counts).astype(np.int64)
        return geometric_below(np, shares, counts, decay_rate(np, decay))


def relabelled(
    engine: Engine,
    choose: Callable[[], np.ndarray],
    gamma: float,
    n_step: int,
    options: Hindsight,
    beta: float | None,
) -> Transitions:
    """Read transitions with new goals, for the ids that `choose` draws or checks."""
    with engine.lock.to_read():
        engine.check_cuts()
        state = engine.generator.state
        try:
            ids = choose()
            batch = relabel(options, _Surroundings(engine, ids.reshape(-1)), gamma, n_step)
        except Exception:
            engine.generator.state = state  # A refused call changes nothing, not even the draws to come.
            raise
        engine.sampler.weigh(ids.reshape(-1), beta, batch.weight)
    if ids.ndim != 1:
        batch = optree.tree_map(lambda x: x.reshape(ids.shape + x.shape[1:]), batch, namespace=NAMESPACE)  # type: ignore
    return batch


def future_ids(engine: Engine, words: Any, decay: float | None, clip: bool) -> tuple[np.ndarray, np.ndarray]:
    with engine.lock.to_read():
        ids = engine.checked_ids(words)
        engine.check_cuts()
        flat = ids.reshape(-1)
        around = _Surroundings(engine, flat)
        distance = around.below(around.ahead + 1, decay)
        if clip:  # Without a limit, a distance would pass the end with this chance.
            distance = np.where(around.chance(decay ** (around.ahead + 1)), around.ahead, distance)
        later = np.where(allows(engine.opened(), ANY_STEP, 1, flat), flat + distance, NULL)
    return to_words(later.reshape(ids.shape)), distance.astype(np.int32).reshape(ids.shape)
