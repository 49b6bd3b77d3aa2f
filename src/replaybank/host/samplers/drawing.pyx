"""Drawing only the steps that a read may start from, each with exactly its share of the sampler's mass."""

cimport numpy as cnp
from libc.stdint cimport int64_t

import math

import numpy as np

from replaybank.host.samplers.starts import allowed_runs

from replaybank.host.native.arrays cimport int64s, new_vector
from replaybank.host.samplers.base cimport Sampler
from replaybank.host.samplers.generator cimport Generator
from replaybank.host.samplers.starts cimport Rule, keep_allowed, rule_of
from replaybank.host.store.store cimport Store

cnp.import_array()


cdef enum:
    MOST_TRIES = 6  # Where a start takes more candidates than this, a tree of the allowed starts takes over.


cdef inline bint needs_rows(Sampler sampler, const Rule* rule) noexcept:
    """Whether it takes a look at a row to tell if a step that the sampler drew is allowed."""
    return rule.before or rule.after or rule.episode or (rule.period > 1 and not sampler.keeps_period)


def draw_starts(Store store, Sampler sampler not None, Generator generator not None, Py_ssize_t count, starts):
    """Draw `count` allowed starts, or return None if there is none.

    There are three exact ways, so a batch may mix them. Rejection needs no memory, and is quickest while many
    candidates are allowed. Where few are, a tree of the allowed starts takes over. `Recent` can have no tree, since all
    its masses change with every write. It lists the allowed starts once rejection has cost about as much as that.
    """
    cdef Rule rule = rule_of(store, starts, sampler.period)
    if not needs_rows(sampler, &rule) and (sampler.keeps_reserve or not rule.reserve):
        return sampler.draw(generator, count, rule.reserve)

    cdef cnp.ndarray candidates, drawn = new_vector(count, cnp.NPY_INT64)
    cdef int64_t kept, found = 0, tries = count + count // 2 + 8, budget = 4 * count + 32 + store.totals.size // 4
    while tries <= budget and not (rule.episode and sampler.has_start_trees):
        candidates = sampler.draw(generator, tries, rule.reserve)
        if candidates is None:
            return None
        kept = keep_allowed(&store.ring, &rule, int64s(candidates), tries, int64s(drawn) + found, count - found)
        found += kept
        if found == count:
            return drawn
        if sampler.has_start_trees and kept * MOST_TRIES < tries:
            break
        budget -= tries
        tries *= 2

    if sampler.has_start_trees:
        rest = sampler.start_tree(starts).draw(generator, count - found)
    else:
        rest = draw_from_list(store, sampler, generator, count - found, starts)
    if rest is None:
        return None
    drawn[found:] = rest
    return drawn


def allowed_ids(store, starts, period):
    """Return the ids of all allowed steps, oldest first, env after env."""
    firsts, counts = allowed_runs(store, starts, period)
    before = np.cumsum(counts) - counts
    return np.arange(counts.sum()) * period + np.repeat(firsts - before * period, counts)


cdef object draw_from_list(store, sampler, generator, count, starts):
    ids = allowed_ids(store, starts, sampler.period)
    totals = np.cumsum(sampler.masses(ids, starts.reserve)) if len(ids) else np.zeros(1)
    if not totals[-1] > 0:
        return None
    return ids[np.searchsorted(totals / totals[-1], generator.uniform(count), side="right")]


def log_start_mass(Store store, Sampler sampler not None, starts):
    """Return the logarithm of the mass of all allowed starts, on a scale that equal samplers share."""
    cdef Rule rule = rule_of(store, starts, sampler.period)
    if needs_rows(sampler, &rule) and sampler.has_start_trees:
        total = sampler.start_tree(starts).total()
        return math.log(total) if total > 0 else -math.inf
    if sampler.period == 1 or sampler.keeps_period:
        return sampler.log_mass(*allowed_runs(store, starts, 1), rule.reserve)
    ids = allowed_ids(store, starts, sampler.period)
    return sampler.log_mass(ids, np.ones_like(ids), rule.reserve)
