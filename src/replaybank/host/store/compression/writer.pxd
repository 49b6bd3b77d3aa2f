cimport cython
from libc.stdint cimport int64_t, uint8_t

from replaybank.host.store.checker cimport Write
from replaybank.host.store.compression.frame_log cimport FrameLog
from replaybank.host.store.frames cimport Frames
from replaybank.host.store.ring cimport Ring


@cython.final
cdef class LogWriter:
    cdef readonly FrameLog log
    cdef Py_ssize_t number, next_number, leaf_number
    cdef list kept
    cdef int64_t* handles  # `[2, envs, parts]`: those of `obs`, and of `next_obs`.
    cdef uint8_t* last  # `[envs, bytes]`: each env's newest `next_obs`,
    cdef uint8_t* knows_last  # unless the env has not been written to since a load.

    cdef int prepare(self, const Ring* ring, Frames frames, Write write, Py_ssize_t first_env) except -1
    cdef void put(self, const Ring* ring, Frames frames, Write row, Py_ssize_t first_env) noexcept
    cdef void copy_newest_handles(self, const Ring* ring, Frames frames, int64_t env, int64_t* out) noexcept
