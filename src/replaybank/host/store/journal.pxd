"""What a shared store is in the middle of, so that another process can mend it if this one is killed.

`sharing/mending.pxd` reads it. Each function here notes all that mending needs, and only then says what has begun.
"""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from replaybank.host.native.ordering cimport keep_order
from replaybank.host.store.checker cimport Write, env_for, is_written
from replaybank.host.store.ring cimport Ring, WriteHead


cdef enum Change:
    NO_CHANGE
    APPENDING
    OVERWRITING
    CLEARING


cdef struct Appended:  # One env of an append.
    int64_t env
    WriteHead before


cdef struct Journal:  # It is followed by `count` of `Appended`, or by `count` bytes that are being overwritten.
    Change change
    Py_ssize_t count
    Py_ssize_t place  # Of overwritten bytes, from the start of the rows.


cdef inline void note(Journal* journal, Change change) noexcept nogil:
    """Say what begins now. A store that is not shared has no journal."""
    if journal != NULL:
        keep_order()
        journal.change = change
        keep_order()


cdef inline void note_append(
    Journal* journal, const Ring* ring, Write write, Py_ssize_t time, Py_ssize_t first_env
) noexcept:
    """Begin to append one row of time."""
    cdef Appended* appended = <Appended*>(journal + 1)
    cdef Py_ssize_t entry, env
    journal.count = 0
    for entry in range(write.checker.envs):
        if is_written(write, time, entry):
            env = env_for(write, first_env, entry)
            appended[journal.count].env, appended[journal.count].before = env, ring.cursors[env]
            journal.count += 1
    note(journal, APPENDING)


cdef inline void note_overwrite(Journal* journal, const Ring* ring, uint8_t* start, Py_ssize_t nbytes) noexcept nogil:
    """Begin to overwrite some bytes of one row."""
    if journal != NULL:
        journal.place, journal.count = start - ring.rows, nbytes
        memcpy(journal + 1, start, nbytes)
        note(journal, OVERWRITING)
