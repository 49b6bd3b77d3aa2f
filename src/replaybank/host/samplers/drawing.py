"""Drawing only the steps that a read may start from, each with exactly its share of the sampler's mass."""

import math

import numpy as np

from replaybank.core.starts import Starts
from replaybank.host.samplers.base import Sampler
from replaybank.host.samplers.generator import Generator
from replaybank.host.samplers.starts import allowed_runs, allows
from replaybank.host.store.store import Store

_MOST_TRIES = 6
"""Where a start takes more candidates than this, a sampler that can have a tree of the allowed starts uses that."""


def _needs_rows(sampler: Sampler, starts: Starts) -> bool:
    """Whether it takes a look at a row to tell if a step that the sampler drew is allowed."""
    return starts.depends_on_episodes or (sampler.period > 1 and not sampler.keeps_period)


def draw_starts(
    store: Store, sampler: Sampler, generator: Generator, count: int, starts: Starts
) -> np.ndarray | None:
    """Draw `count` allowed starts, or return None if there is none.

    There are three exact ways, so a batch may mix them. Rejection needs no memory, and is quickest while many
    candidates are allowed. Where few are, a tree of the allowed starts takes over. `Recent` can have no tree, since all
    its masses change with every write. It lists the allowed starts once rejection has cost about as much as that.
    """
    if not _needs_rows(sampler, starts) and (sampler.keeps_reserve or not starts.reserve):
        return sampler.draw(generator, count, starts.reserve)

    found, missing = [], count
    tries, budget = count + count // 2 + 8, 4 * count + 32 + store.size // 4
    while tries <= budget and not (starts.episode and sampler.has_start_trees):
        ids = sampler.draw(generator, tries, starts.reserve)
        if ids is None:
            return None
        kept = ids[allows(store, starts, sampler.period, ids)]
        if len(kept) >= missing:
            return np.concatenate([*found, kept[:missing]]) if found else kept[:count].copy()
        found.append(kept)
        missing -= len(kept)
        if sampler.has_start_trees and len(kept) * _MOST_TRIES < tries:
            break
        budget -= tries
        tries *= 2

    if sampler.has_start_trees:
        rest = sampler.start_tree(starts).draw(generator, missing)
    else:
        rest = _draw_from_list(store, sampler, generator, missing, starts)
    return None if rest is None else np.concatenate([*found, rest])


def allowed_ids(store: Store, starts: Starts, period: int) -> np.ndarray:
    """Return the ids of all allowed steps, oldest first, env after env."""
    firsts, counts = allowed_runs(store, starts, period)
    before = np.cumsum(counts) - counts
    return np.arange(counts.sum()) * period + np.repeat(firsts - before * period, counts)


def _draw_from_list(
    store: Store, sampler: Sampler, generator: Generator, count: int, starts: Starts
) -> np.ndarray | None:
    ids = allowed_ids(store, starts, sampler.period)
    totals = np.cumsum(sampler.masses(ids, starts.reserve)) if len(ids) else np.zeros(1)
    if not totals[-1] > 0:
        return None
    return ids[np.searchsorted(totals / totals[-1], generator.uniform(count), side="right")]


def log_start_mass(store: Store, sampler: Sampler, starts: Starts) -> float:
    """Return the logarithm of the mass of all allowed starts, on a scale that equal samplers share."""
    if _needs_rows(sampler, starts) and sampler.has_start_trees:
        total = sampler.start_tree(starts).total()
        return math.log(total) if total > 0 else -math.inf
    if sampler.period == 1 or sampler.keeps_period:
        return sampler.log_mass(*allowed_runs(store, starts, 1), starts.reserve)
    ids = allowed_ids(store, starts, sampler.period)
    return sampler.log_mass(ids, np.ones_like(ids), starts.reserve)
