"""Frame storage: each frame of a step's observations is stored once.

A step's row keeps only the newest frame of its `next_obs`. The other frames of both its observations are in the
rows before it. An observation that does not follow from the one before, such as an episode's first, has frames that
no row holds. It is kept whole, in an entry outside the rings, and is the *anchor* of the observations that still show
some of its frames. CONTRIBUTING.md has a diagram.

Writes, reads and checkpoints all find a stored frame through `frame_at`.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from replaybank.host.store.ring cimport Header, Ring, anchors_of, row_at, slot_after, slot_before


cdef enum:
    NO_ANCHOR = -1


cdef struct Leaf:  # As `ObservationLeaf` in row_format.py.
    Py_ssize_t obs
    Py_ssize_t next_obs
    Py_ssize_t offset
    Py_ssize_t whole_offset
    Py_ssize_t parts
    Py_ssize_t frame_bytes
    Py_ssize_t runs


cdef struct Room:
    int32_t made  # How many entries have memory.
    int32_t free_count


cdef struct Wholes:  # The entries for whole observations. They lie in pages, which never move.
    uint8_t** pages
    int page_shift  # A page has `1 << page_shift` entries.
    Py_ssize_t entry_bytes
    int32_t count  # How many entries the pages hold. A shared store has addresses for all that it could ever need.
    int32_t* free  # The unused entries. The last is taken first.
    Room* room


cdef struct Observation:  # Where one stored observation's frames are.
    int64_t env
    int64_t slot  # The slot of the step whose `obs` it is, or would be.
    int32_t anchor
    int32_t age


@cython.final
cdef class Frames:
    cdef Leaf* leaves
    cdef Py_ssize_t leaf_count
    cdef readonly int32_t depth
    cdef int64_t most_entries
    cdef Wholes wholes
    cdef object storage, page_table, free_list, shared_entries, shared_list
    cdef list kept

    cdef void free_all(self) noexcept


cdef inline Observation obs_at(const Ring* ring, int64_t env, int64_t slot) noexcept nogil:
    cdef uint8_t* row = row_at(ring, env, slot)
    return Observation(env, slot, anchors_of(row).obs, (<Header*>row).age)


cdef inline Observation next_obs_at(const Ring* ring, int64_t env, int64_t slot) noexcept nogil:
    cdef uint8_t* row = row_at(ring, env, slot)
    cdef int32_t anchor = anchors_of(row).next_obs
    cdef int32_t age = (<Header*>row).age + 1 if anchor == anchors_of(row).obs else 0
    return Observation(env, slot_after(ring, slot, 1), anchor, age)


cdef inline Observation newest_next_obs(const Ring* ring, int64_t env) noexcept nogil:
    return Observation(env, ring.cursors[env].slot, ring.cursors[env].anchor, ring.cursors[env].age)


cdef inline uint8_t* entry_at(const Wholes* wholes, int32_t entry) noexcept nogil:
    return wholes.pages[entry >> wholes.page_shift] + (entry & ((1 << wholes.page_shift) - 1)) * wholes.entry_bytes


cdef inline const uint8_t* frame_at(
    const Ring* ring, const Wholes* wholes, const Leaf* leaf, Observation where, Py_ssize_t part
) noexcept nogil:
    """Return one frame of one leaf of a stored observation. Part 0 is the oldest."""
    # As unsigned, NO_ANCHOR is out of range. So is an entry that a forked process's parent has added to a shared file.
    if <uint32_t>where.anchor < <uint32_t>wholes.count and where.age + part < leaf.parts:
        return entry_at(wholes, where.anchor) + leaf.whole_offset + (where.age + part) * leaf.frame_bytes
    return row_at(ring, where.env, slot_before(ring, where.slot, leaf.parts - part)) + leaf.offset


cdef inline void free_entry(Wholes* wholes, int32_t entry) noexcept nogil:
    if <uint32_t>entry < <uint32_t>wholes.count and wholes.room.free_count < wholes.count:  # Even in a damaged file.
        wholes.free[wholes.room.free_count] = entry
        wholes.room.free_count += 1
