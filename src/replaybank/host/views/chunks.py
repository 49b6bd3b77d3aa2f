"""Chunks: some fields of the steps around a drawn one, each at offsets of its own."""

from typing import Any

import numpy as np

from replaybank.core.chunks import CheckedOffsets
from replaybank.core.ids import to_words
from replaybank.core.memory import require_memory
from replaybank.core.records import Chunks, Tree
from replaybank.core.starts import Starts
from replaybank.host.engine import Engine
from replaybank.host.store.row_format import RowFormat
from replaybank.host.views import outputs
from replaybank.host.views.episodes import chunk_ids


def sample_chunks(
    engine: Engine, count: int, starts: Starts, offsets: CheckedOffsets, pad: str, beta: float | None
) -> Chunks:
    with engine.lock.to_read():
        _check(engine, offsets, "batch_size", count)
        generator = engine.generator.copy()
        ids = engine.draw_starts(generator, count, starts)
        if ids is None:
            needs = f" that has a margin of ({starts.before}, {starts.after})"
            raise engine.nothing_to_draw("step" + needs * starts.depends_on_episodes)
        chunks = _read(engine, ids, offsets, pad, beta)
        engine.generator.state = generator.state
        return chunks


def get_chunks(engine: Engine, words: Any, offsets: CheckedOffsets, pad: str, beta: float | None) -> Chunks:
    with engine.lock.to_read():
        ids = engine.checked_ids(words)
        _check(engine, offsets, "ids", ids.size)
        return _read(engine, ids, offsets, pad, beta)


def _check(engine: Engine, offsets: CheckedOffsets, what: str, count: int) -> None:
    require_memory(count * engine.opened().row_format.paths.chunk_bytes(offsets), what=what)
    for _, own in offsets:
        if own not in (0, (0,)):
            engine.check_cuts()
            break


def _mask_and_weight(row_format: RowFormat) -> Tree:
    return outputs.MASK, outputs.WEIGHT


def _read(engine: Engine, ids: np.ndarray, offsets: CheckedOffsets, pad: str, beta: float | None) -> Chunks:
    store, data, valid = engine.opened(), {}, {}
    for path, own in offsets:
        steps, valid[path] = chunk_ids(store, ids, np.array(own, np.int64), pad == "edge")
        data[path] = engine.reader(outputs.at_path(path)).read(steps)
    mask, weight = engine.reader(_mask_and_weight).read(ids)
    engine.sampler.weigh(ids, beta, weight)
    return Chunks(data, valid, to_words(ids), weight, mask)
