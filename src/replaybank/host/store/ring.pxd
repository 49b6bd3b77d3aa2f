"""Rings of rows: from an id to its env, its row and its place in its episode.

Each env has a ring of `span` rows, and stores its newest `slots` steps in it. The `span - slots` rows before the
oldest step still hold frames of that step's stack (see frames.pxd).
"""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t


cdef enum:
    NULL_ID = -1
    # What `env_of` returns in place of an env.
    GONE = -1  # The id is null, or its step has left.
    FOREIGN = -2  # The id was never given out.
    # The bits of `Header.flags`, as in core/steps.py.
    TERMINATED = 1
    CUT = 4
    ENDS = 7
    PAUSED = 1


cdef struct Header:  # The start of every row but an item's.
    int32_t since  # How many steps of the episode came before this one.
    uint8_t flags
    uint16_t age  # How many frames `obs` has moved on from its anchor.


cdef struct Anchors:  # Follows the header of a step.
    int32_t obs
    int32_t next_obs


cdef struct WriteHead:  # One env's write position. `CURSOR` in store.pyx is the same as a NumPy dtype.
    int64_t head  # The id that the next step will get.
    int32_t size  # How many steps are stored.
    int32_t next_since  # The `since` of the next step: 0 once an episode has ended.
    int64_t slot  # The row that the next step will get.
    int32_t anchor  # The anchor of the newest step's `next_obs`,
    int32_t age  # and how far that has moved on from it.


cdef struct Totals:
    int64_t size
    int64_t num_added
    int64_t noticed_cuts
    int64_t saving  # Whether a background save is reading the rows.


cdef struct Ring:
    uint8_t* rows
    WriteHead* cursors
    int64_t envs
    int64_t slots
    int64_t span
    int env_shift  # Where the env's number lies in an id.
    Py_ssize_t env_stride  # In bytes.
    Py_ssize_t slot_stride


cdef inline int64_t env_of(const Ring* ring, int64_t step) noexcept nogil:
    """Return the env that stores this id, or GONE or FOREIGN. Any number is safe."""
    if step < 0:
        return GONE if step == NULL_ID else FOREIGN
    cdef int64_t env = step >> ring.env_shift
    if env >= ring.envs or step >= ring.cursors[env].head:
        return FOREIGN
    return env if ring.cursors[env].head - step <= ring.cursors[env].size else GONE


cdef inline int64_t oldest(const Ring* ring, int64_t env) noexcept nogil:
    """Return the id of an env's oldest stored step."""
    return ring.cursors[env].head - ring.cursors[env].size


cdef inline int64_t slot_before(const Ring* ring, int64_t slot, int64_t distance) noexcept nogil:
    """Go back round a ring, by at most its span."""
    return slot - distance + (ring.span if slot < distance else 0)


cdef inline int64_t slot_after(const Ring* ring, int64_t slot, int64_t distance) noexcept nogil:
    """Go on round a ring, by at most its span."""
    return slot + distance - (ring.span if slot + distance >= ring.span else 0)


cdef inline int64_t slot_of(const Ring* ring, int64_t env, int64_t step) noexcept nogil:
    """Return the slot of a stored step."""
    return slot_before(ring, ring.cursors[env].slot, ring.cursors[env].head - step)


cdef inline uint8_t* row_at(const Ring* ring, int64_t env, int64_t slot) noexcept nogil:
    return ring.rows + env * ring.env_stride + slot * ring.slot_stride


cdef inline uint8_t* row_of(const Ring* ring, int64_t env, int64_t step) noexcept nogil:
    return row_at(ring, env, slot_of(ring, env, step))


cdef inline Header* header_of(const Ring* ring, int64_t env, int64_t step) noexcept nogil:
    return <Header*>row_of(ring, env, step)


cdef inline Anchors* anchors_of(const void* row) noexcept nogil:
    return <Anchors*>(<uint8_t*>row + sizeof(Header))


cdef inline bint is_paused(const Ring* ring, int64_t env) noexcept nogil:
    """Whether a load paused the env's episode, and nothing was written since. The ring's rows must have headers."""
    cdef const WriteHead* cursor = &ring.cursors[env]
    if cursor.next_since or not cursor.size or ring.span > ring.slots:  # Only steps with frames have extra rows.
        return False
    return header_of(ring, env, cursor.head - 1).flags == PAUSED


cdef inline int64_t steps_running(const Ring* ring, int64_t env) noexcept nogil:
    """Count the steps of the env's episode that has not ended, if it has one."""
    if is_paused(ring, env):
        return steps_behind(ring, env, ring.cursors[env].head - 1) + 1
    return ring.cursors[env].next_since


cdef inline int64_t steps_behind(const Ring* ring, int64_t env, int64_t step) noexcept nogil:
    """Count the stored steps of a stored step's episode that come before it."""
    # As unsigned, so that the count stays in the ring even if another program has written to a mapped file.
    return min(<int64_t><uint32_t>header_of(ring, env, step).since, step - oldest(ring, env))
