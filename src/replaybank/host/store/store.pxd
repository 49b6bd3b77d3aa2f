cimport cython
from libc.stdint cimport int64_t

from replaybank.host.store.append cimport Added, Places
from replaybank.host.store.checker cimport Checker, Write
from replaybank.host.store.frames cimport Frames
from replaybank.host.store.ring cimport Ring


@cython.final
cdef class Store:
    cdef Ring ring
    cdef Places places
    cdef int64_t* change_count
    cdef readonly int64_t size, num_added, noticed_cuts, own_changes
    cdef readonly Frames frames
    cdef readonly Checker checker
    cdef readonly object config, layout, row_format, storage, rows, cursors, changes
    cdef public bint read_only
    cdef readonly dict logs
    cdef list log_writers

    cpdef int append(self, Write write, Py_ssize_t first_env=*) except -1
    cpdef int begin_change(self) except -1
    cdef int append_along_time(self, Write write, Py_ssize_t env) except -1
    cdef void count(self, Added added) noexcept
    cdef Write with_handles(self, Write write, Py_ssize_t time, Py_ssize_t first_env)
    cdef int make_room(self, Py_ssize_t needed) except -1
