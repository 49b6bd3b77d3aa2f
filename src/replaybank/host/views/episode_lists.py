"""Whole episodes, found from the rows' headers and rewards. No observation is read."""

from typing import Any

import numpy as np

from replaybank.core.episodes import Episodes, list_episodes, no_episodes, whole_episodes
from replaybank.core.records import Tree
from replaybank.core.steps import StepLayout
from replaybank.host.engine import Engine
from replaybank.host.store.row_format import RowFormat
from replaybank.host.views import outputs
from replaybank.host.views.episodes import extents


def _ends(row_format: RowFormat) -> Tree:
    if not isinstance(row_format.layout, StepLayout):
        return (outputs.DONE,)
    step = outputs.stored(row_format)
    return outputs.DONE, step.reward, step.terminated


def _mask(row_format: RowFormat) -> Tree:
    return outputs.MASK


def stored_episodes(engine: Engine) -> Episodes[np.ndarray]:
    with engine.lock.to_read():
        if engine.store is None:
            return no_episodes(engine.kind == "ReplayBuffer")
        ids, sizes = engine.all_ids(), engine.store.cursors["size"].astype(np.int64)
        ends = engine.reader(_ends).read(ids)
    return list_episodes(ids, sizes, *ends)


def episode_ids(engine: Engine, words: Any) -> np.ndarray:
    with engine.lock.to_read():
        ids = engine.checked_ids(words).reshape(-1)
        return whole_episodes(ids, engine.reader(_mask).read(ids), *extents(engine.opened(), ids))
