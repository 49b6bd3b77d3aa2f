"""Where episodes begin and end, and the windows and chunks that follow from that.

No list of episodes is kept. A row says how many steps of its episode came before it, which gives the episode's start
at once, and its end by a short search.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

import numpy as np

from replaybank.host.native.arrays cimport int64s, new_like
from replaybank.host.native.bytes cimport prefetch
from replaybank.host.store.ring cimport NULL_ID, Ring, env_of, header_of, steps_behind, steps_running
from replaybank.host.store.store cimport Store

cnp.import_array()


cdef struct Search:  # For how many stored steps of its episode follow a step.
    int64_t low  # The answer is at least this,
    int64_t high  # and at most this.
    int64_t probe  # How far ahead to look next.


cdef const Ring* episodic_ring(Store store) except NULL:
    if store is None or not store.routes.flag_count:
        raise SystemError("Items have no episodes.")
    return &store.ring


cdef inline void narrow(const Ring* ring, int64_t env, int64_t step, Search* search) noexcept nogil:
    """Tighten the bounds of a search by reading one row."""
    cdef int64_t start = search.probe - steps_behind(ring, env, step + search.probe)
    if start <= 0:
        search.low, search.probe = search.probe, min(search.high, 4 * search.probe)
    else:
        # The probe fell in a later episode, whose start bounds this one. Most often it is the very next.
        search.high = start - 1
        search.probe = search.high if search.high - search.low <= 512 else (search.low + search.high + 1) >> 1


cdef inline int64_t steps_ahead(const Ring* ring, int64_t env, int64_t step, int64_t limit) noexcept nogil:
    """Count the stored steps of a step's episode that come after it, up to `limit`."""
    cdef int64_t high = min(limit, ring.cursors[env].head - 1 - step)
    cdef Search search = Search(0, high, high)
    while search.low < search.high:
        narrow(ring, env, step, &search)
    return search.low


cdef inline bint has_window(const Ring* ring, int64_t env, int64_t step, int64_t length, bint within) noexcept nogil:
    if env < 0 or length < 1 or ring.cursors[env].head - step < length:
        return False
    return not within or steps_behind(ring, env, step + length - 1) >= length - 1


cdef inline bint begins_finished_episode(const Ring* ring, int64_t env, int64_t step) noexcept nogil:
    return step < ring.cursors[env].head - steps_running(ring, env) and header_of(ring, env, step).since == 0


def extents(Store store, cnp.ndarray ids):
    """Count the stored steps of its episode before and after each of flat `ids`. Both are 0 for a step that is gone."""
    cdef const Ring* ring = episodic_ring(store)
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
    behind_array, search_array = np.zeros(count, np.int64), np.zeros((count, 3), np.int64)
    cdef int64_t* steps = int64s(ids)
    cdef int64_t* behind = int64s(behind_array)
    cdef Search* searches = <Search*>int64s(search_array)
    cdef int64_t env, high
    cdef bint searching = True
    for i in range(count):
        env = env_of(ring, steps[i])
        if env >= 0:
            high = ring.cursors[env].head - 1 - steps[i]
            searches[i] = Search(0, high, min(high, 128))
            prefetch(header_of(ring, env, steps[i]))
            prefetch(header_of(ring, env, steps[i] + searches[i].probe))
    # The searches take turns, so that their cache misses overlap.
    while searching:
        searching = False
        for i in range(count):
            if searches[i].low < searches[i].high:
                env, searching = env_of(ring, steps[i]), True
                narrow(ring, env, steps[i], &searches[i])
                prefetch(header_of(ring, env, steps[i] + searches[i].probe))
    for i in range(count):
        env = env_of(ring, steps[i])
        if env >= 0:
            behind[i] = steps_behind(ring, env, steps[i])
    return behind_array, search_array[:, 0]


def chunk_ids(Store store, cnp.ndarray ids, cnp.ndarray offsets, bint edge):
    """Return the ids at `offsets` from each of `ids`, in the shape of both joined, and which are in its episode.

    For the others, give the nearest that is if `edge` is set, and else null.
    """
    cdef const Ring* ring = episodic_ring(store)
    cdef const int64_t* steps = int64s(ids)
    cdef const int64_t* distances = int64s(offsets)
    cdef Py_ssize_t i, j, count = cnp.PyArray_SIZE(ids), width = cnp.PyArray_SIZE(offsets)
    cdef cnp.ndarray found = np.empty((<object>ids).shape + (<object>offsets).shape, np.int64)
    cdef cnp.ndarray valid = new_like(found, cnp.NPY_BOOL)
    cdef int64_t* out = int64s(found)
    cdef uint8_t* inside = <uint8_t*>cnp.PyArray_DATA(valid)
    cdef int64_t env, low, high, nearest, least = 0, most = 0
    for j in range(width):
        least, most = min(least, distances[j]), max(most, distances[j])
    for i in range(count):
        env = env_of(ring, steps[i])
        if env >= 0:
            prefetch(header_of(ring, env, steps[i]))
            prefetch(header_of(ring, env, min(steps[i] + most, ring.cursors[env].head - 1)))
    for i in range(count):
        env, low, high = env_of(ring, steps[i]), 0, 0
        if env >= 0:
            low, high = -steps_behind(ring, env, steps[i]) if least else 0, steps_ahead(ring, env, steps[i], most)
        for j in range(width):
            nearest = min(max(distances[j], low), high)
            inside[i * width + j] = env >= 0 and nearest == distances[j]
            out[i * width + j] = steps[i] + nearest if inside[i * width + j] or (edge and env >= 0) else NULL_ID
    return found, valid


def window_ids(Store store, cnp.ndarray starts, int64_t length, str boundaries):
    """Return the ids of each start's window along one more axis, null where it shows nothing."""
    cdef const Ring* ring = episodic_ring(store)
    cdef bint pad = boundaries == "pad", within = boundaries == "within", align = boundaries == "align_end"
    cdef bint episode = boundaries == "episode"
    cdef int64_t* steps = int64s(starts)
    ids = np.empty((*(<object>starts).shape, length), np.int64)
    cdef int64_t* out = int64s(ids)
    cdef int64_t env, start, end, real, j
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(starts)):
        start, real = steps[i], 0
        env = env_of(ring, start)
        if pad or episode:
            if env >= 0 and (pad or begins_finished_episode(ring, env, start)):
                real = 1 + steps_ahead(ring, env, start, length - 1)
        elif has_window(ring, env, start, length, within):
            real = length
            if align:
                # An episode that ends on the window's last row, or runs past it, leaves it in place.
                end = start + steps_ahead(ring, env, start, length - 1)
                start = end - min(length - 1, steps_behind(ring, env, end))
        for j in range(length):
            out[i * length + j] = start + j if j < real else NULL_ID
    return ids
