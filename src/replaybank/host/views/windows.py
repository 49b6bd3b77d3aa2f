"""Windows: consecutive steps from the starts that `boundaries` allows."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank.core.ids import to_words
from replaybank.core.records import Tree, Windows
from replaybank.core.starts import Starts
from replaybank.host.engine import Engine
from replaybank.host.store.row_format import RowFormat
from replaybank.host.views import outputs
from replaybank.host.views.episodes import window_ids

_starts_of_windows = functools.lru_cache(maxsize=64)(Starts.of_windows)


def sample_windows(engine: Engine, count: int, length: int, boundaries: str, beta: float | None) -> Windows:
    engine.require_room("batch_size", count * length)
    with engine.lock.to_read():
        if length > 1:
            engine.check_cuts()
        generator = engine.generator.copy()
        starts = engine.draw_starts(generator, count, _starts_of_windows(length, boundaries))
        if starts is None:
            raise engine.nothing_to_draw(f"start of a {boundaries!r} window of {length}")
        windows = read_windows(engine, starts, length, boundaries)
        engine.sampler.weigh(starts, beta, windows.weight)
        engine.generator.state = generator.state
        return windows


def get_windows(engine: Engine, words: Any, length: int, boundaries: str, beta: float | None) -> Windows:
    with engine.lock.to_read():
        if length > 1:
            engine.check_cuts()
        starts = engine.checked_ids(words)
        engine.require_room("ids", starts.size * length)
        windows = read_windows(engine, starts, length, boundaries)
        engine.sampler.weigh(starts, beta, windows.weight)
        return windows


def steps_without_lazy_frames(engine: Engine, words: Any) -> Windows:
    """Read windows of one step, with a bool in place of each lazy frame. Nothing is decoded."""
    with engine.lock.to_read():
        return read_windows(engine, engine.checked_ids(words), 1, "cross", _rows_without_lazy_frames)


def _rows_without_lazy_frames(row_format: RowFormat) -> Tree:
    layout, (data, *others) = row_format.layout, outputs.window_rows(row_format)
    fields = zip(layout.split(data), row_format.given_layout.fields, strict=True)
    return layout.join(output if output.field is given else outputs.MASK for output, given in fields), *others


def read_windows(
    engine: Engine,
    starts: np.ndarray,
    length: int,
    boundaries: str,
    rows: Callable[[RowFormat], Tree] = outputs.window_rows,
) -> Windows:
    """Read the window of each start, with weight 1. A start that is gone or not allowed shows nothing."""
    steps = window_ids(engine.opened(), starts, length, boundaries)
    data, first, done, ids, mask = engine.reader(rows).read(steps)
    return Windows(data, first, done, ids, to_words(starts), mask[..., 0].astype(np.float32), mask)
