from libc.stdint cimport int64_t


cdef class Lock:
    cdef unsigned long owner
    cdef Py_ssize_t depth
    cdef list waiting

    cdef int acquire(self) except -1
    cdef int acquire_to_read(self) except -1
    cdef int acquire_to_add(self) except -1
    cdef void allow_adds(self, int64_t count) noexcept
    cdef int release(self) except -1
    cdef Py_ssize_t own_depth(self) noexcept
