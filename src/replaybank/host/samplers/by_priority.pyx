"""`Prioritized`: draws from a sum tree that has a leaf for each slot of each env."""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, log, pow, powf
from libc.stdint cimport int64_t, uint64_t

import numpy as np

from replaybank.core.memory import require_memory

from replaybank.host.native.arrays cimport data_of, int64s, new_like, new_vector
from replaybank.host.native.bytes cimport prefetch
from replaybank.host.samplers.base cimport Sampler
from replaybank.host.samplers.generator cimport Generator, take, uniform
from replaybank.host.samplers.sum_tree cimport FAN, FAN_BITS, SumTree, add_up, add_up_range, choose_child, range_sum
from replaybank.host.store.ring cimport FOREIGN, env_of, oldest
from replaybank.host.store.store cimport Store

cnp.import_array()


@cython.final
cdef class ByPriority(Sampler):
    """Draws a step in proportion to `(priority + eps) ** alpha`.

    A write does not touch the tree. Instead each method here begins with `catch_up`, which gives the default priority
    to the steps written since the last one. So no interrupt can leave a step without a priority.

    Attributes:
        levels: The tree's levels as arrays, leaves first.
    """

    cdef SumTree tree
    cdef float* stored  # The priority that each leaf's mass came from.
    cdef int64_t* known  # For each env, the id up to which its steps have a priority.
    cdef double alpha, beta, eps
    cdef float largest
    cdef readonly list levels
    cdef object stored_array, known_array

    def __cinit__(self, Store store not None, options):
        self.alpha, self.beta, self.eps, self.largest = options.alpha, options.beta, options.eps, 1
        lengths = [store.ring.envs * store.ring.slots]
        while len(lengths) == 1 or lengths[-1] > 1:
            lengths.append((lengths[-1] + FAN - 1) // FAN)
        ends = np.cumsum([FAN * parents for parents in lengths[1:]])
        require_memory(8 * int(ends[-1]) + 4 * lengths[0])
        memory = np.zeros(ends[-1] + FAN)
        start = -memory.ctypes.data % 64 // 8  # A node's children then share a cache line.
        self.levels, self.tree.height = np.split(memory[start : start + ends[-1] + 1], ends), len(lengths)
        for level in range(self.tree.height):
            self.tree.levels[level] = <double*>data_of(self.levels[level], cnp.NPY_FLOAT64)
            self.tree.lengths[level] = lengths[level]
        self.stored_array, self.known_array = np.zeros(lengths[0], np.float32), store.cursors["head"].copy()
        self.stored, self.known = <float*>data_of(self.stored_array, cnp.NPY_FLOAT32), int64s(self.known_array)

    @property
    def condition(self):
        return " with mass above 0"

    @property
    def nbytes(self):
        return sum([level.nbytes for level in self.levels]) + self.stored_array.nbytes

    cdef inline int64_t leaf_of(self, int64_t env, int64_t step) noexcept:
        # By id and not by row, so that a loaded buffer has the same tree as the saved one, and the same draws.
        return env * self.ring.slots + <int64_t>(<uint64_t>step % <uint64_t>self.ring.slots)

    cdef inline double mass_of(self, double priority) noexcept:
        return min(pow(priority + self.eps, self.alpha), 1e290)  # The cap keeps the sums finite whatever alpha is.

    cdef void catch_up(self) noexcept:
        cdef double mass = self.mass_of(self.largest)
        cdef int64_t env, head, step, first, last, leaf
        for env in range(self.ring.envs):
            head, step = self.ring.cursors[env].head, max(self.known[env], oldest(self.ring, env))
            while step < head:
                first = self.leaf_of(env, step)
                last = min(first + head - step, (env + 1) * self.ring.slots) - 1
                for leaf in range(first, last + 1):
                    self.stored[leaf], self.tree.levels[0][leaf] = self.largest, mass
                add_up_range(&self.tree, first, last)
                step += last - first + 1
            self.known[env] = head

    cdef int fill(self, Generator generator, int64_t* ids, Py_ssize_t count, int64_t reserve) except -1:
        cdef int64_t env, newest, slots = self.ring.slots
        cdef const double* nodes
        cdef uint64_t state
        cdef Py_ssize_t i
        cdef int level
        self.catch_up()
        if not self.tree.levels[self.tree.height - 1][0] > 0:
            return 0
        for i in range(count):
            ids[i] = 0
        # Level by level for the whole batch, so that the cache misses overlap.
        for level in range(self.tree.height - 2, -1, -1):
            nodes, state = self.tree.levels[level], take(generator, count)
            for i in range(count):
                ids[i] = ids[i] * FAN + choose_child(nodes + ids[i] * FAN, uniform(state, i))
                if level:
                    prefetch(self.tree.levels[level - 1] + ids[i] * FAN)
        for i in range(count):
            env = ids[i] // slots
            newest = self.ring.cursors[env].head - 1
            ids[i] = newest - <int64_t>((<uint64_t>newest + slots - (ids[i] - env * slots)) % <uint64_t>slots)
        return 1

    cdef cnp.ndarray leaves_of(self, cnp.ndarray ids):
        """Return each id's leaf, or a negative number as `env_of` does."""
        cdef int64_t* steps = int64s(ids)
        cdef cnp.ndarray found = new_like(ids, cnp.NPY_INT64)
        cdef int64_t* leaves = <int64_t*>cnp.PyArray_DATA(found)
        cdef int64_t env
        cdef Py_ssize_t i
        self.catch_up()
        for i in range(cnp.PyArray_SIZE(ids)):
            env = env_of(self.ring, steps[i])
            leaves[i] = self.leaf_of(env, steps[i]) if env >= 0 else env
            if env >= 0:
                prefetch(self.tree.levels[0] + leaves[i])
        return found

    def priorities(self, ids):
        leaves = self.leaves_of(ids)
        return np.where(leaves >= 0, self.stored_array[np.maximum(leaves, 0)], np.float32(0))

    def weighed_masses(self, ids):
        leaves = self.leaves_of(ids)
        return np.where(leaves >= 0, self.levels[0][np.maximum(leaves, 0)], 0)

    def masses(self, ids, reserve):
        return self.weighed_masses(ids)

    def log_mass(self, cnp.ndarray firsts, cnp.ndarray counts, reserve):
        cdef cnp.ndarray found = self.leaves_of(firsts)
        cdef int64_t* leaves = int64s(found)
        cdef int64_t* lengths = int64s(counts, len(found))
        cdef int64_t low, high, start, slots = self.ring.slots
        cdef double total = 0
        cdef Py_ssize_t i
        for i in range(len(found)):
            if leaves[i] >= 0:
                # A run may go round the end of its env's leaves.
                low, start = leaves[i], leaves[i] - leaves[i] % slots
                high = low + min(lengths[i], slots)
                total += range_sum(&self.tree, low, min(high, start + slots))
                total += range_sum(&self.tree, start, high - slots)
        return log(total) if total > 0 else -INFINITY

    cpdef int weigh(self, cnp.ndarray ids, object beta, cnp.ndarray weights) except -1:
        cdef double exponent = self.beta if beta is None else beta
        cdef cnp.ndarray found = self.leaves_of(ids)
        cdef int64_t* leaves = int64s(found)
        cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
        cdef float* out = <float*>data_of(weights, cnp.NPY_FLOAT32, count)
        cdef const double* masses = self.tree.levels[0]
        cdef double ratio, least = INFINITY
        for i in range(count):
            if leaves[i] >= 0 and out[i] and masses[leaves[i]] > 0:
                least = min(least, masses[leaves[i]])
            else:
                out[i] = 0
        for i in range(count):
            if out[i]:
                ratio = least / masses[leaves[i]]
                out[i] = powf(<float>ratio, <float>exponent) if ratio > 1e-30 else <float>pow(ratio, exponent)
        return 0

    def assign(self, cnp.ndarray ids, values):
        """Of repeated ids, the largest priority wins."""
        cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
        cdef cnp.ndarray own = np.array(values, order="C")  # No other thread can change it after the check.
        cdef float* priorities = <float*>data_of(own, cnp.NPY_FLOAT32, count)
        cdef cnp.ndarray found = self.leaves_of(ids)
        cdef int64_t* leaves = int64s(found)
        cdef int64_t node
        cdef int level
        for i in range(count):
            if leaves[i] == FOREIGN or not 0 <= priorities[i] < INFINITY:
                return False
        for i in range(count):
            if leaves[i] >= 0:
                self.stored[leaves[i]] = -1
        for i in range(count):
            if leaves[i] >= 0 and priorities[i] > self.stored[leaves[i]]:
                self.stored[leaves[i]], self.tree.levels[0][leaves[i]] = priorities[i], self.mass_of(priorities[i])
                self.largest = max(self.largest, priorities[i])
        for level in range(1, self.tree.height):
            if self.tree.lengths[level] <= count:
                for node in range(self.tree.lengths[level]):
                    add_up(&self.tree, level, node)
            else:
                for i in range(count):
                    if leaves[i] >= 0:
                        add_up(&self.tree, level, leaves[i] >> FAN_BITS * level)
        return True

    @property
    def largest_priority(self):
        return self.largest

    def raise_largest_priority(self, float priority):
        if priority > self.largest:
            self.catch_up()  # Steps already written keep the default of their time.
            self.largest = priority

    def clear(self):
        # If an interrupt keeps the store from being cleared, its steps get the default again.
        cdef int64_t env
        for env in range(self.ring.envs):
            self.known[env] = oldest(self.ring, env)
        for level in self.levels:
            level[:] = 0
