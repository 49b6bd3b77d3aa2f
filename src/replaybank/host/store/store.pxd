cimport cython
from libc.stdint cimport int64_t

from replaybank.host.store.append cimport Routes
from replaybank.host.store.checker cimport Checker, Write
from replaybank.host.store.frames cimport Frames
from replaybank.host.store.journal cimport Journal
from replaybank.host.store.ring cimport Ring, Totals


@cython.final
cdef class Store:
    cdef Ring ring
    cdef Routes routes
    cdef int64_t* change_count
    cdef Totals* totals
    cdef Journal* journal  # NULL unless the store is shared.
    cdef const int64_t* limits
    cdef int64_t* extending  # For each env of a running `extend`, 1 more than its `head` before that. Otherwise 0.
    cdef int64_t unchecked_rows  # How many unwritten rows `expect_steps` has yet to find memory for.
    cdef int64_t checked_rows  # How many more steps may be stored before `expect_steps` is due.
    cdef readonly int64_t own_changes
    cdef readonly Frames frames
    cdef readonly Checker checker
    cdef readonly object config, layout, row_format, storage, rows, cursors, changes, saving, save_limits
    cdef public object read_only, save_guard, copies_outdated
    cdef list kept
    cdef dict checkers
    cdef readonly dict logs
    cdef list log_writers

    cpdef int append(self, Write write, Py_ssize_t first_env=*) except -1
    cpdef int begin_change(self) except -1
    cpdef int outdate_copies(self) except -1
    cpdef int extend(self, object piece_at, object places, Py_ssize_t first_env=*) except -1
    cdef void cut_unfinished(self) noexcept
    cdef int expect_steps(self, int64_t steps, object more_bytes) except -1
    cpdef int clear(self) except -1
    cdef int append_along_time(self, Write write, Py_ssize_t env) except -1
    cdef void append_row(self, Write write, Py_ssize_t time, Py_ssize_t first_env) noexcept
    cpdef Checker checker_for(self, tuple env_axis)
    cdef int wait_for_save(self, Write write, Py_ssize_t first_env) except -1
    cdef int check_envs(self, Write write, Py_ssize_t first_env) except -1
    cdef Write with_handles(self, Write write, Py_ssize_t time, Py_ssize_t first_env)
    cdef int make_room(self, Py_ssize_t needed) except -1
