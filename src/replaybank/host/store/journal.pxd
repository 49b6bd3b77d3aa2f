"""What a shared store is in the middle of, so that another process can mend it if this one is killed.

`sharing/mending.pxd` reads it. Each function here notes all that mending needs, and only then says what has begun.
"""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from replaybank.host.native.ordering cimport keep_order
from replaybank.host.store.append cimport BLOCK
from replaybank.host.store.checker cimport Write, entry_of
from replaybank.host.store.ring cimport Cursor, Ring


cdef enum Change:
    NO_CHANGE
    APPENDING
    OVERWRITING
    CLEARING


cdef struct Appended:  # One env of an append.
    int64_t env
    int64_t steps
    Cursor before


cdef struct Journal:  # It is followed by room for one row.
    Change change
    Py_ssize_t count
    Appended appended[BLOCK]
    Py_ssize_t place  # Of overwritten bytes, from the start of the rows.
    Py_ssize_t nbytes


cdef inline uint8_t* old_bytes(Journal* journal) noexcept nogil:
    return <uint8_t*>(journal + 1)


cdef inline void note(Journal* journal, Change change) noexcept nogil:
    """Say what begins now. A store that is not shared has no journal."""
    if journal != NULL:
        keep_order()
        journal.change = change
        keep_order()


cdef inline void note_append(
    Journal* journal,
    const Ring* ring,
    Write write,
    Py_ssize_t time,
    Py_ssize_t start,
    Py_ssize_t stop,
    Py_ssize_t first_env,
    Py_ssize_t env_step,
) noexcept:
    """Begin an `append_block` with these arguments."""
    cdef Py_ssize_t entry, env
    journal.count = 0
    for entry in range(start, stop):
        if entry_of(&write.inputs[write.count - 1], time, entry)[0]:
            if env_step or not journal.count:
                env = first_env + entry * env_step
                journal.appended[journal.count].env = env
                journal.appended[journal.count].steps = 0
                journal.appended[journal.count].before = ring.cursors[env]
                journal.count += 1
            journal.appended[journal.count - 1].steps += 1
    note(journal, APPENDING)


cdef inline void note_overwrite(Journal* journal, const Ring* ring, uint8_t* start, Py_ssize_t nbytes) noexcept nogil:
    """Begin to overwrite some bytes of one row."""
    if journal != NULL:
        journal.place, journal.nbytes = start - ring.rows, nbytes
        memcpy(old_bytes(journal), start, nbytes)
        note(journal, OVERWRITING)
