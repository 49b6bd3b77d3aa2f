"""The functions that `front` calls for the host's reads. Each takes the engine, and then checked arguments.

Ids are still as the user gave them, since checking them needs the lock. A `sample` or `get` of items, or of
transitions without `hindsight`, comes here only with lazy frames: `calls.pyx` has those methods whole.
"""

from typing import Any

import numpy as np

from replaybank.core.exclusion import priority_of
from replaybank.core.ids import from_words
from replaybank.core.memory import require_memory
from replaybank.core.options import Hindsight
from replaybank.core.records import Transitions, Tree
from replaybank.host.engine import Engine
from replaybank.host.views import outputs
from replaybank.host.views.choosing import age, sample_ids  # noqa: F401
from replaybank.host.views.chunks import get_chunks, sample_chunks  # noqa: F401
from replaybank.host.views.goals import future_ids, relabelled  # noqa: F401
from replaybank.host.views.unread import read_unread  # noqa: F401
from replaybank.host.views.windows import get_windows, sample_windows  # noqa: F401


def sample_transitions(
    engine: Engine, count: int, gamma: float, n_step: int, hindsight: Hindsight | None, beta: float | None
) -> Transitions:
    engine.require_room("batch_size", count)
    if hindsight is None:
        return engine.sample_transitions(count, gamma, n_step, beta)
    return relabelled(engine, lambda: engine.draw(count), gamma, n_step, hindsight, beta)


def get_transitions(
    engine: Engine, words: Any, gamma: float, n_step: int, hindsight: Hindsight | None, beta: float | None
) -> Transitions:
    engine.require_room("ids", from_words(words).size)
    if hindsight is None:
        return engine.get_transitions(words, gamma, n_step, beta)
    return relabelled(engine, lambda: engine.checked_ids(words), gamma, n_step, hindsight, beta)


def contents(engine: Engine, fields: Any = None) -> Tree:
    with engine.lock.to_read():
        store = engine.opened()
        if fields is None:
            engine.require_room("contents()", store.size)
            return engine.reader(outputs.stored).read(engine.all_ids())
        paths = store.row_format.paths.checked(fields)
        require_memory(store.size * (8 + store.row_format.paths.nbytes(paths)), what="contents()")
        ids = engine.all_ids()
        return {path: engine.reader(outputs.at_path(path)).read(ids) for path in paths}


def priorities(engine: Engine, words: Any) -> np.ndarray:
    with engine.lock.to_read():
        ids = engine.checked_ids(words)
        return priority_of(np, engine.sampler.priorities(ids))
