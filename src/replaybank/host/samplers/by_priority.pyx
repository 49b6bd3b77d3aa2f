"""`Prioritized` and `Weighted`: draws from a sum tree that has a leaf for each slot of each env."""

cimport cython
cimport numpy as cnp
from libc.float cimport FLT_MIN
from libc.math cimport INFINITY, fabsf, log, pow, powf
from libc.stdint cimport int64_t
from libc.string cimport memset

import numpy as np

from replaybank.core.memory import require_memory
from replaybank.core.options import Weighted

from replaybank.host.native.arrays cimport data_of, int64s, keep, new_like
from replaybank.host.native.bytes cimport prefetch
from replaybank.host.native.ordering cimport keep_order
from replaybank.host.samplers.base cimport Sampler
from replaybank.host.samplers.generator cimport Generator
from replaybank.host.samplers.starts cimport StartTree
from replaybank.host.samplers.sum_tree cimport (
    FAN_BITS, SumTree, add_up, add_up_range, descend, id_at, leaf_of, range_sum, set_up
)
from replaybank.host.store.ring cimport FOREIGN, env_of, header_of, oldest
from replaybank.host.store.store cimport Store

cnp.import_array()


cdef enum:
    MOST_LOGGED = 1 << 16


cdef struct Shared:  # What all processes that use the tree must agree on, besides its arrays.
    int64_t known_added  # The store's `num_added` at the last `catch_up`, or -1.
    int64_t logged  # How many changes of a leaf there have been.
    float largest


# These two are explained in core/exclusion.py.

cdef inline float as_stored(float priority, bint excluded) noexcept:
    return -max(priority, FLT_MIN) if excluded else priority


cdef inline float priority_of(float stored) noexcept:
    return 0 if stored == -FLT_MIN else fabsf(stored)


@cython.final
cdef class ByPriority(Sampler):
    """Draws a step in proportion to `(priority + eps) ** alpha`. One that is excluded or off the period has no mass.

    A write does not touch the tree. Instead each method here begins with `catch_up`, which gives the default priority
    to the steps written since the last one. So no interrupt can leave a step without a priority.

    The trees of allowed starts are each process's own. They learn of new priorities from a log of the changed leaves,
    and are made anew if that has wrapped since their last use.

    Attributes:
        levels: The tree's levels as arrays, leaves first.
    """

    cdef SumTree tree
    cdef float* stored  # The priority that each leaf's mass came from, negative if its step is excluded.
    cdef int64_t* known  # For each env, the id up to which its steps have a priority.
    cdef double alpha, beta, eps
    cdef bint is_weighted  # A new step gets 1, and a batch has no importance weights.
    cdef Shared* shared
    cdef int64_t* log  # A ring of the leaves whose priorities were set last.
    cdef int64_t log_length, log_read
    cdef readonly list levels
    cdef object stored_array
    cdef list kept

    def __cinit__(self, Store store not None, options):
        self.is_weighted = isinstance(options, Weighted)
        self.alpha, self.beta, self.eps = (1, 0, 0) if self.is_weighted else (options.alpha, options.beta, options.eps)
        self.keeps_period = self.has_start_trees = True
        leaves, zeroed = store.ring.envs * store.ring.slots, store.storage.bookkeeping
        require_memory(13 * leaves)  # A priority, a mass, and a seventh more for the sums.
        self.levels, self.stored_array = set_up(&self.tree, leaves, zeroed), zeroed(4 * leaves).view(np.float32)
        self.kept, self.log_length = [], min(leaves // 16 + 1, MOST_LOGGED)
        known = zeroed(8 * store.ring.envs).view(np.int64)
        self.stored, self.known = <float*>data_of(self.stored_array, cnp.NPY_FLOAT32), <int64_t*>keep(self.kept, known)
        self.shared = <Shared*>keep(self.kept, zeroed(sizeof(Shared)))
        self.log = <int64_t*>keep(self.kept, zeroed(8 * self.log_length))
        if store.storage.is_new:
            self.shared.largest, known[:] = 1, store.cursors["head"]

    @property
    def condition(self):
        return " with mass above 0 (an excluded one has none)"

    @property
    def nbytes(self):
        arrays = (*self.levels, self.stored_array)
        return sum([each.nbytes for each in arrays]) + 8 * self.log_length + self.start_tree_bytes()

    def start_tree(self, starts):
        cdef int64_t entry
        self.catch_up()
        if self.shared.logged - self.log_read > self.log_length:
            self.start_trees.clear()
        for tree in self.start_trees.values():
            for entry in range(self.log_read, self.shared.logged):
                (<StartTree>tree).refresh(self.log[entry % self.log_length])
        self.log_read = self.shared.logged
        return self.kept_start_tree(starts, self.levels[0])

    cdef inline bint is_on_period(self, int64_t step) noexcept:
        return self.period == 1 or header_of(self.ring, step >> self.ring.env_shift, step).since % self.period == 0

    cdef inline double mass_of(self, double priority) noexcept:
        return min(pow(priority + self.eps, self.alpha), 1e290)  # The cap keeps the sums finite whatever alpha is.

    cdef void catch_up(self) noexcept:
        if self.shared.known_added == self.store.totals.num_added:
            return
        cdef float priority = 1 if self.is_weighted else self.shared.largest
        cdef double mass = self.mass_of(priority)
        cdef int64_t env, head, step, first, last, leaf
        for env in range(self.ring.envs):
            head, step = self.ring.cursors[env].head, max(self.known[env], oldest(self.ring, env))
            while step < head:
                first = leaf_of(self.ring, env, step)
                last = min(first + head - step, (env + 1) * self.ring.slots) - 1
                for leaf in range(first, last + 1):
                    self.stored[leaf], self.tree.levels[0][leaf] = priority, mass
                for leaf in range(first, last + 1 if self.period > 1 else first):
                    self.tree.levels[0][leaf] *= self.is_on_period(step + leaf - first)
                add_up_range(&self.tree, first, last)
                step += last - first + 1
            keep_order()
            self.known[env] = head
        keep_order()
        self.shared.known_added = self.store.totals.num_added

    cdef void mend(self) noexcept:
        cdef int64_t env, step, leaf
        self.forget_masses()
        for env in range(self.ring.envs):
            for step in range(oldest(self.ring, env), self.known[env]):
                leaf = leaf_of(self.ring, env, step)
                if self.stored[leaf] >= 0 and self.is_on_period(step):
                    self.tree.levels[0][leaf] = self.mass_of(self.stored[leaf])
        add_up_range(&self.tree, 0, self.tree.lengths[0] - 1)

    cdef void forget_masses(self) noexcept:
        """Zero the tree, and have every process drop its trees of starts."""
        cdef int level
        self.shared.known_added = -1
        self.shared.logged += self.log_length + 1
        for level in range(self.tree.height):
            memset(self.tree.levels[level], 0, self.tree.lengths[level] * sizeof(double))

    cdef int fill(self, Generator generator, int64_t* ids, Py_ssize_t count, int64_t reserve) except -1:
        cdef Py_ssize_t i
        self.catch_up()
        if not self.tree.levels[self.tree.height - 1][0] > 0:
            return 0
        descend(&self.tree, generator, ids, count)
        for i in range(count):
            ids[i] = id_at(self.ring, ids[i])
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
            leaves[i] = leaf_of(self.ring, env, steps[i]) if env >= 0 else env
            if env >= 0:
                prefetch(self.tree.levels[0] + leaves[i])
        return found

    def priorities(self, ids):
        leaves = self.leaves_of(ids)
        return np.where(leaves >= 0, self.stored_array[np.maximum(leaves, 0)], np.float32(0))

    def priority_table(self):
        self.catch_up()
        return self.stored_array.reshape(self.ring.envs, -1).copy()

    def excluded(self, ids):
        return self.priorities(ids) < 0

    def weighed_masses(self, ids):
        return None if self.is_weighted else self.masses(ids, 0)

    def masses(self, ids, reserve):
        leaves = self.leaves_of(ids)
        return np.where(leaves >= 0, self.levels[0][np.maximum(leaves, 0)], 0)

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
        if self.is_weighted:
            return 0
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
        for i in range(count):
            if leaves[i] == FOREIGN or not 0 <= priorities[i] < INFINITY:
                return False
        self.set_leaves(leaves, priorities, count)
        return True

    def set_excluded(self, cnp.ndarray ids, bint excluded):
        cdef cnp.ndarray found = self.leaves_of(ids)
        cdef int64_t* leaves = int64s(found)
        cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
        cdef int64_t entry = self.shared.logged % self.log_length
        for i in range(count):
            if leaves[i] >= 0:
                entry = self.set_leaf(leaves[i], as_stored(priority_of(self.stored[leaves[i]]), excluded), entry)
        self.sum_above(leaves, count)

    cdef void assign_written(self, int64_t* ids, const float* priorities, Py_ssize_t count) noexcept:
        cdef int64_t env
        cdef Py_ssize_t i
        self.catch_up()
        for i in range(count):
            env = env_of(self.ring, ids[i])
            ids[i] = leaf_of(self.ring, env, ids[i]) if env >= 0 else env
        self.set_leaves(ids, priorities, count)

    cdef void set_leaves(self, const int64_t* leaves, const float* priorities, Py_ssize_t count) noexcept:
        """Give priorities to the leaves that are not negative."""
        cdef int64_t leaf, entry = self.shared.logged % self.log_length
        cdef double* masses = self.tree.levels[0]
        cdef Py_ssize_t i
        for i in range(count):
            if leaves[i] >= 0:
                masses[leaves[i]] = -1  # Marks a leaf that this call has yet to set.
                prefetch(self.stored + leaves[i])
        for i in range(count):
            leaf = leaves[i]
            if leaf >= 0 and (masses[leaf] < 0 or priorities[i] > priority_of(self.stored[leaf])):
                self.shared.largest = max(self.shared.largest, priorities[i])
                keep_order()  # A checkpoint with a priority above the largest would count as damaged.
                entry = self.set_leaf(leaf, as_stored(priorities[i], self.stored[leaf] < 0), entry)
        self.sum_above(leaves, count)

    cdef inline int64_t set_leaf(self, int64_t leaf, float stored, int64_t entry) noexcept:
        """Set a leaf's stored priority and its mass, and note that at `entry` of the log. Return the next entry."""
        cdef bint has_mass = stored >= 0 and (self.period == 1 or self.is_on_period(id_at(self.ring, leaf)))
        self.stored[leaf], self.tree.levels[0][leaf] = stored, self.mass_of(stored) if has_mass else 0
        self.log[entry] = leaf
        self.shared.logged += 1
        return entry + 1 if entry + 1 < self.log_length else 0

    cdef void sum_above(self, const int64_t* leaves, Py_ssize_t count) noexcept:
        """Sum afresh the nodes above the leaves that are not negative."""
        cdef int64_t node
        cdef Py_ssize_t i
        cdef int level
        for level in range(1, self.tree.height):
            if self.tree.lengths[level] <= count:
                for node in range(self.tree.lengths[level]):
                    add_up(&self.tree, level, node)
            else:
                for i in range(count):
                    if leaves[i] >= 0:
                        add_up(&self.tree, level, leaves[i] >> FAN_BITS * level)

    @property
    def largest_priority(self):
        return self.shared.largest

    def raise_largest_priority(self, float priority):
        if priority > self.shared.largest:
            self.catch_up()  # Steps already written keep the default of their time.
            self.shared.largest = priority

    def clear(self):
        # If a kill keeps the store from being cleared, `mend` gives its steps their masses back.
        self.start_trees.clear()
        self.forget_masses()
