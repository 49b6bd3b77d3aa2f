cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t

from replaybank.host.native.lock cimport Lock
from replaybank.host.native.structure cimport Structure
from replaybank.host.store.frames cimport Leaf
from replaybank.host.store.store cimport Store


cdef enum:
    BLOCK = 256  # How many steps are looked up at a time.


cdef struct Target:  # An `Output`, with the array that the current read fills.
    uint8_t* data
    Py_ssize_t nbytes  # Of one entry.
    Py_ssize_t place
    int kind
    PyObject* dtype
    int ndim
    cnp.npy_intp* shape


cdef struct Found:  # A block of steps. A step that is gone is read from the first row, and then zeroed.
    uint8_t* rows[BLOCK]
    uint8_t* last_rows[BLOCK]  # Those of the last steps of their n-step sums.
    uint8_t* obs[BLOCK]  # Without stacks: where the step's `obs` lies, in the row before or in its anchor.
    int64_t slots[BLOCK]
    int32_t envs[BLOCK]
    int32_t steps[BLOCK]  # In the sum. 0 if the step is gone.
    uint8_t flags[BLOCK]  # Of the sum's last step.


cdef struct Stretch:  # Bytes near a step that a read needs.
    int64_t rows_back
    int64_t start  # In that row.
    int64_t nbytes


@cython.final
cdef class Reader:
    cdef Store store
    cdef Structure structure
    cdef list outputs, kept
    cdef dict compressed
    cdef Target* targets
    cdef Py_ssize_t count, stretch_count, reward_offset, step_bytes, small_bytes, largest_count
    cdef bint has_header, has_obs
    cdef Stretch* stretches
    cdef uint8_t** frames  # Room for the addresses of the frames of `AT_ONCE` stacks.

    cpdef object read(self, cnp.ndarray ids, int64_t n_step=*, double gamma=*, Lock lock=*)
    cdef list new_arrays(self, cnp.ndarray ids)
    cdef void prefetch_rows(self, const Found* found, Py_ssize_t count) noexcept
    cdef void visit_rows(self, Found* found, Py_ssize_t start, Py_ssize_t stop) noexcept
    cdef void copy_data(self, Found* found, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t first) noexcept
    cdef void copy_stacks(
        self, Leaf leaf, const Found* found, Py_ssize_t start, Py_ssize_t stop, int kind, uint8_t* out
    ) noexcept
    cdef void write_facts(
        self, const Found* found, const int64_t* ids, Py_ssize_t first, Py_ssize_t count, int64_t n_step, double gamma
    ) noexcept
    cdef void zero_gone(self, const Found* found, Py_ssize_t first, Py_ssize_t count) noexcept
