"""Making a store whole again after a process was killed while it held the lock.

The mending may be killed too, and is then done again. The process may have died anywhere, so all that follows from the
rows and cursors is worked out afresh. That reads the start of each row of a `ReplayBuffer` once.
"""

from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcpy

from replaybank.host.store.append cimport end_episode
from replaybank.host.store.frames cimport Wholes
from replaybank.host.store.journal cimport APPENDING, CLEARING, NO_CHANGE, OVERWRITING, Appended, Journal, note
from replaybank.host.store.ring cimport ENDS, Anchors, Ring, WriteHead, anchors_of, header_of, oldest, row_of
from replaybank.host.store.store cimport Store


cdef inline void mend(Store store) noexcept:
    cdef Ring* ring = &store.ring
    cdef Journal* journal = store.journal
    cdef WriteHead* cursor
    cdef Appended appended
    cdef int64_t env
    if journal.change == APPENDING:
        for appended in (<Appended*>(journal + 1))[: journal.count]:
            cursor = &ring.cursors[appended.env]
            cursor[0] = appended.before
            cursor.size = min(cursor.size, ring.slots - 1)  # The oldest step's row may have been written to.
            end_episode(ring, appended.env)
    elif journal.change == OVERWRITING:
        memcpy(ring.rows + journal.place, journal + 1, journal.count)
    store.totals.size = store.totals.num_added = 0
    for env in range(ring.envs):
        cursor = &ring.cursors[env]
        if journal.change == CLEARING:
            cursor.size = 0
        # A cut sets a flag and then `next_since`, and may have been stopped between the two.
        if cursor.size == 0 or (cursor.next_since and header_of(ring, env, cursor.head - 1).flags & ENDS):
            cursor.next_since = 0
        store.totals.size += cursor.size
        store.totals.num_added += cursor.head - (env << ring.env_shift)
    note(journal, NO_CHANGE)
    store.cut_unfinished()
    if store.frames.depth:
        list_free_entries(ring, &store.frames.wholes)


cdef inline void list_free_entries(const Ring* ring, Wholes* wholes) noexcept nogil:
    """List the entries for whole observations that are no stored step's anchor. The list is first used for marks."""
    cdef int32_t entry, count = 0, made = wholes.room.made
    cdef int64_t env, step
    cdef Anchors anchors
    for entry in range(made):
        wholes.free[entry] = True
    for env in range(ring.envs):
        for step in range(oldest(ring, env), ring.cursors[env].head):
            anchors = anchors_of(row_of(ring, env, step))[0]
            if <uint32_t>anchors.obs < <uint32_t>made:
                wholes.free[anchors.obs] = False
            if <uint32_t>anchors.next_obs < <uint32_t>made:
                wholes.free[anchors.next_obs] = False
    for entry in range(made):
        if wholes.free[entry]:
            wholes.free[count] = entry
            count += 1
    wholes.room.free_count = count
