"""`Uniform` and `Recent`: draws that need nothing but the write positions."""

cimport cython
cimport numpy as cnp
from libc.math cimport expm1, log1p
from libc.stdint cimport int64_t, uint64_t

import numpy as np

from replaybank.host.native.arrays cimport zeroed
from replaybank.host.samplers.base cimport Sampler
from replaybank.host.samplers.generator cimport Generator, take, uniform
from replaybank.host.store.ring cimport WriteHead
from replaybank.host.store.store cimport Store

cnp.import_array()


@cython.final
cdef class ByAge(Sampler):
    """Draws among each env's `newest` steps, in proportion to `exp(-rate * age)`."""

    cdef int64_t newest
    cdef double rate
    cdef list kept
    cdef double* totals  # During a draw: the mass of each env and those before it.

    def __cinit__(self, Store store not None, options):
        self.keeps_reserve = True
        self.newest, self.rate = store.config.recency
        self.has_start_trees = self.rate == 0 and self.newest >= store.ring.slots
        self.kept = []
        self.totals = <double*>zeroed(self.kept, store.ring.envs * sizeof(double))

    cdef inline int64_t candidates(self, int64_t env, int64_t reserve) noexcept:
        return min(max(self.ring.cursors[env].size - reserve, 0), self.newest)

    cdef int fill(self, Generator generator, int64_t* ids, Py_ssize_t count, int64_t reserve) except -1:
        cdef const WriteHead* cursors = self.ring.cursors
        cdef int64_t env, envs = self.ring.envs, most = 0, steps = 0, own, position
        cdef double total = 0, share, age, rate = self.rate
        cdef uint64_t state
        cdef Py_ssize_t i
        if self.store.totals.size == envs * self.ring.slots:  # A full store's envs are equal, however many.
            most = self.candidates(0, reserve)
            steps = most * envs
        else:
            for env in range(envs):
                own = self.candidates(env, reserve)
                most, steps = max(most, own), steps + own
        if most == 0:
            return 0

        if rate == 0 and steps == most * envs:  # With equal envs there is nothing to search.
            state = take(generator, count)
            for i in range(count):
                position = min(<int64_t>(uniform(state, i) * steps), steps - 1)
                env = <unsigned int>position // <unsigned int>most if envs > 1 else 0
                ids[i] = cursors[env].head - 1 - reserve - (position - env * most)
            return 1

        for env in range(envs):
            own = self.candidates(env, reserve)
            total += -expm1(-rate * own) if rate else own
            self.totals[env] = total
        state = take(generator, 2 * count)
        for i in range(count):
            env = first_above(self.totals, envs, uniform(state, 2 * i) * total)
            own, share = self.candidates(env, reserve), uniform(state, 2 * i + 1)
            age = -log1p(share * expm1(-rate * own)) / rate if rate else share * own
            ids[i] = cursors[env].head - 1 - reserve - min(<int64_t>age, own - 1)
        return 1

    def _ages(self, ids, reserve):
        return self.store.cursors["head"][ids >> self.ring.env_shift] - 1 - reserve - ids

    def masses(self, ids, reserve):
        ages = self._ages(ids, reserve)
        # Measured from the youngest, so that they cannot all round to 0.
        return np.exp(-self.rate * (ages - ages.min())) * (ages < self.newest)

    def log_mass(self, firsts, counts, reserve):
        ages = self._ages(firsts + counts - 1, reserve)
        drawn = ages < self.newest
        if not drawn.any():
            return -np.inf
        ages, counts = ages[drawn], np.minimum(counts, self.newest - ages)[drawn]
        if self.rate == 0:
            return float(np.log(counts.sum()))
        masses = np.exp(-self.rate * (ages - ages.min())) * -np.expm1(-self.rate * counts)
        return float(np.log(masses.sum()) - self.rate * ages.min())


cdef inline int64_t first_above(const double* totals, int64_t length, double value) noexcept nogil:
    """Return the first index whose total exceeds `value`, or the last. It has no branch for the processor to guess."""
    cdef int64_t half, low = 0
    while length > 1:
        half = length >> 1
        low += half * (totals[low + half - 1] <= value)
        length -= half
    return low
