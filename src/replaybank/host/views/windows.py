"""Windows: drawing the starts that `boundaries` allows, and reading from them."""

import numpy as np

from replaybank.core.ids import stored_ids, to_words
from replaybank.core.records import Windows
from replaybank.host.samplers.base import Sampler
from replaybank.host.samplers.generator import Generator
from replaybank.host.store.store import Store
from replaybank.host.views.episodes import keep_starts, start_runs, window_ids
from replaybank.host.views.reader import Reader


def draw_starts(
    store: Store, sampler: Sampler, generator: Generator, count: int, length: int, boundaries: str
) -> np.ndarray | None:
    """Draw allowed starts, each with exactly its share. Return None if there is none.

    Rejection is exact, and so is a draw from the list of all allowed starts. The list takes over once
    rejection has cost about as much as making it.
    """
    reserve = 0 if boundaries == "pad" else length - 1
    within = boundaries == "within"
    if reserve == 0 or (sampler.keeps_reserve and not within):
        return sampler.draw(generator, count, reserve)

    starts, found = np.empty(count, np.int64), 0
    tries, budget = count + count // 2 + 8, 4 * count + 32 + store.size // 4
    while tries <= budget:
        ids = sampler.draw(generator, tries, reserve)
        if ids is None:
            return None
        found += keep_starts(store, ids, length, within, starts[found:])
        if found == count:
            return starts
        budget -= tries
        tries *= 2

    firsts, counts = start_runs(store, length, within)
    ids = stored_ids(firsts + counts, counts)
    totals = np.cumsum(sampler.masses(ids, reserve)) if len(ids) else np.zeros(1)
    if not totals[-1] > 0:
        return None
    return ids[np.searchsorted(totals / totals[-1], generator.uniform(count), side="right")]


def log_start_mass(store: Store, sampler: Sampler, length: int, boundaries: str) -> float:
    """Return the logarithm of the mass of all allowed starts, on a scale that equal samplers share."""
    length = 1 if boundaries == "pad" else length
    return sampler.log_mass(*start_runs(store, length, boundaries == "within" and length > 1), length - 1)


def read_windows(store: Store, rows: Reader, starts: np.ndarray, length: int, boundaries: str) -> Windows:
    """Read the window of each start, with weight 1. A start that is gone or not allowed shows nothing."""
    data, first, done, ids, mask = rows.read(window_ids(store, starts, length, boundaries))
    return Windows(data, first, done, ids, to_words(starts), mask[..., 0].astype(np.float32), mask)
