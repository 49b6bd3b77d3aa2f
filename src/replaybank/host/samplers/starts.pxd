cimport cython
from libc.stdint cimport int64_t, uint8_t

from replaybank.host.samplers.sum_tree cimport SumTree
from replaybank.host.store.ring cimport Ring
from replaybank.host.store.store cimport Store


cdef struct Rule:  # A `core.starts.Starts`, and the sampler's period.
    int64_t reserve
    int64_t before
    int64_t after
    int64_t period
    bint episode


cdef struct Seen:  # One env when a tree last looked at it.
    int64_t oldest
    int64_t frontier


cdef Rule rule_of(Store store, starts, int64_t period) except *
cdef Py_ssize_t keep_allowed(
    const Ring* ring, const Rule* rule, const int64_t* ids, Py_ssize_t count, int64_t* out, Py_ssize_t room
) noexcept


@cython.final
cdef class StartTree:
    cdef Store store
    cdef Rule rule
    cdef SumTree tree
    cdef const double* masses
    cdef uint8_t* allowed
    cdef Seen* seen
    cdef list kept
    cdef object mass_array

    cdef void catch_up(self) noexcept
    cdef void forbid(self, int64_t env, int64_t low, int64_t high) noexcept
    cdef void allow(self, int64_t env, int64_t low, int64_t high) noexcept
    cdef void sum_steps(self, int64_t env, int64_t low, int64_t high) noexcept
    cdef void group_masses(self, int64_t group, double* masses) noexcept
    cdef void sum_groups(self, int64_t first, int64_t last) noexcept
    cdef void refresh(self, int64_t leaf) noexcept
