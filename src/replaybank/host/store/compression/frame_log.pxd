cimport cython
from libc.stdint cimport int64_t, uint8_t

from replaybank.host.native.lock cimport Lock


@cython.final
@cython.no_gc
cdef class Group:
    cdef object token  # While the group is open, the bytearray that it fills.
    cdef int64_t last_user  # No step with a later id shows one of its frames.
    cdef Py_ssize_t length  # Of its stored bytes.
    cdef int number, count
    cdef int full_at  # The count from which it is sealed.
    cdef bint is_open


@cython.final
cdef class FrameLog:
    cdef readonly object field
    cdef readonly Py_ssize_t frame_bytes, parts
    cdef Py_ssize_t runs, group_frames, open_bytes
    cdef object codec, blobs, storage
    cdef dict loading  # For each thread of a load, the env and the open group that it is filling.
    cdef readonly Lock lock
    cdef int64_t published_at, published_count
    cdef list groups, unused_numbers, open_groups, queues

    cdef int prepare(self, Py_ssize_t env, int64_t oldest) except -1
    cdef int64_t put(self, Py_ssize_t env, const uint8_t* frame, int64_t last_user) noexcept
    cdef int fetch(self, object handles, object targets) except -1
    cdef int rewrite(self, object handles, object values, list rewritten) except -1
    cdef void swap(self, list rewritten) noexcept
    cdef int discard(self, list rewritten) except -1
    cdef Group group_at(self, int64_t number)
    cdef Group new_group(self, bytearray space, Py_ssize_t full_at)
    cdef bytearray close(self, Group group)
    cdef int seal(self, Group group, object frames) except -1
    cdef object frames_of(self, Group group)
