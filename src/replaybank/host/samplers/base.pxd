cimport numpy as cnp
from libc.stdint cimport int64_t

from replaybank.host.samplers.generator cimport Generator
from replaybank.host.store.ring cimport Ring
from replaybank.host.store.store cimport Store


cdef class Sampler:
    cdef Store store
    cdef const Ring* ring
    cdef readonly int64_t period
    cdef readonly bint keeps_reserve, keeps_period, has_start_trees
    cdef dict start_trees

    cdef int fill(self, Generator generator, int64_t* ids, Py_ssize_t count, int64_t reserve) except -1
    cpdef cnp.ndarray draw(self, Generator generator, Py_ssize_t count, int64_t reserve=*)
    cpdef int weigh(self, cnp.ndarray ids, object beta, cnp.ndarray weights) except -1
    cdef void catch_up(self) noexcept
    cdef void assign_written(self, int64_t* ids, const float* priorities, Py_ssize_t count) noexcept
    cdef void mend(self) noexcept
    cdef object kept_start_tree(self, starts, masses)
    cdef object start_tree_bytes(self)
