cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t

from replaybank.host.native.structure cimport Structure
from replaybank.host.store.store cimport Store


cdef struct Target:  # An `Output`, with the array that the current read fills.
    uint8_t* data
    Py_ssize_t nbytes  # Of one entry.
    Py_ssize_t place
    int kind
    Py_ssize_t leaf_number  # In the tree of outputs.
    PyObject* dtype
    PyObject* shape


cdef struct Found:  # One step of a read.
    int32_t env
    int32_t steps  # In its n-step sum. 0 if the step is gone.
    int64_t slot
    int32_t flags  # Of the sum's last step.
    bint is_first


@cython.final
cdef class Reader:
    cdef Store store
    cdef Structure structure
    cdef list outputs
    cdef Target* targets  # In the order of their kinds.
    cdef Py_ssize_t count, fields_end, obs_end, next_obs_end
    cdef bint has_header
    cdef Py_ssize_t prefetch_bytes, frames_offset, prefetch_frame_bytes, prefetch_rows

    cpdef object read(self, cnp.ndarray ids, int64_t n_step=*, double gamma=*)
    cdef void copy_steps(self, Found* found, Py_ssize_t first, Py_ssize_t count, int64_t n_step) noexcept
    cdef void finish_outputs(
        self, const Found* found, const int64_t* ids, Py_ssize_t first, Py_ssize_t count, double gamma, bint complete
    ) noexcept
