"""A sum tree whose nodes have eight children, which fill one cache line."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from replaybank.host.native.arrays cimport data_of
from replaybank.host.native.bytes cimport prefetch
from replaybank.host.samplers.generator cimport Generator, take, uniform
from replaybank.host.store.ring cimport Ring


cdef enum:
    FAN_BITS = 3
    FAN = 8
    MOST_LEVELS = 12  # For 2**31 leaves.


cdef struct SumTree:
    double* levels[MOST_LEVELS]  # Leaves first. The last is the root alone, and the others are padded with zeros.
    int64_t lengths[MOST_LEVELS]  # Without the padding.
    int height


cdef inline list set_up(SumTree* tree, Py_ssize_t leaves, zeroed_bytes):
    """Give a tree memory from `zeroed_bytes(nbytes)`. Return its levels as arrays, which the caller keeps."""
    cdef Py_ssize_t level, start, total = 1
    tree.lengths[0], tree.height = leaves, 1
    while tree.height == 1 or tree.lengths[tree.height - 1] > 1:
        tree.lengths[tree.height] = (tree.lengths[tree.height - 1] + FAN - 1) // FAN
        total += FAN * tree.lengths[tree.height]
        tree.height += 1
    memory, levels = zeroed_bytes(8 * (total + FAN)).view(float), []
    start = -<size_t>data_of(memory, cnp.NPY_FLOAT64) % 64 // 8  # A node's children then share a cache line.
    for level in range(tree.height):
        levels.append(memory[start : start + (FAN * tree.lengths[level + 1] if level + 1 < tree.height else 1)])
        tree.levels[level] = <double*>data_of(levels[level], cnp.NPY_FLOAT64)
        start += len(levels[level])
    return levels


cdef inline int64_t leaf_of(const Ring* ring, int64_t env, int64_t step) noexcept nogil:
    # By id and not by row, so that a loaded buffer has the same tree as the saved one, and the same draws.
    return env * ring.slots + <int64_t>(<uint64_t>step % <uint64_t>ring.slots)


cdef inline int64_t id_at(const Ring* ring, int64_t leaf) noexcept nogil:
    """Undo `leaf_of`, for a stored step."""
    cdef int64_t env = leaf // ring.slots, newest = ring.cursors[env].head - 1
    return newest - <int64_t>((<uint64_t>newest + ring.slots - (leaf - env * ring.slots)) % <uint64_t>ring.slots)


cdef inline void add_up(const SumTree* tree, int level, int64_t node) noexcept nogil:
    """Sum a node afresh from its children. Adding differences would drift until empty slots had mass."""
    cdef const double* c = tree.levels[level - 1] + node * FAN
    tree.levels[level][node] = ((c[0] + c[1]) + (c[2] + c[3])) + ((c[4] + c[5]) + (c[6] + c[7]))


cdef inline void add_up_range(const SumTree* tree, int64_t first, int64_t last) noexcept nogil:
    """Sum afresh all nodes above the leaves from `first` to `last`."""
    cdef int level
    cdef int64_t node
    for level in range(1, tree.height):
        first, last = first >> FAN_BITS, last >> FAN_BITS
        for node in range(first, last + 1):
            add_up(tree, level, node)


cdef inline int64_t choose_child(const double* children, double share) noexcept nogil:
    """Pick one of eight siblings by mass, with a number in [0, 1).

    It counts the running totals that the number has passed, because a processor cannot predict branches on a random
    number. A sibling without mass repeats the total before it, and so is passed along with that.
    """
    cdef double totals[FAN]
    cdef int64_t i, passed = 0
    totals[0] = children[0]
    for i in range(1, FAN):
        totals[i] = totals[i - 1] + children[i]
    cdef double value = share * totals[FAN - 1]
    for i in range(FAN - 1):
        passed += totals[i] <= value
    # A share of a tiny total can round to the whole, and pass the last sibling that has mass.
    while children[passed] == 0 and passed > 0:
        passed -= 1
    return passed


cdef inline void descend(const SumTree* tree, Generator generator, int64_t* leaves, Py_ssize_t count) noexcept:
    """Draw `count` leaves of a tree that has mass: level by level for the whole batch, so that cache misses overlap."""
    cdef const double* nodes
    cdef uint64_t state
    cdef Py_ssize_t i
    cdef int level
    for i in range(count):
        leaves[i] = 0
    for level in range(tree.height - 2, -1, -1):
        nodes, state = tree.levels[level], take(generator, count)
        for i in range(count):
            leaves[i] = leaves[i] * FAN + choose_child(nodes + leaves[i] * FAN, uniform(state, i))
            if level:
                prefetch(tree.levels[level - 1] + leaves[i] * FAN)


cdef inline double range_sum(const SumTree* tree, int64_t low, int64_t high) noexcept nogil:
    """Add up the leaves from `low` to before `high`, by whole nodes where it can."""
    cdef double total = 0
    cdef int level = 0
    while low < high:
        while low < high and low % FAN:
            total += tree.levels[level][low]
            low += 1
        while low < high and high % FAN:
            high -= 1
            total += tree.levels[level][high]
        low, high, level = low >> FAN_BITS, high >> FAN_BITS, level + 1
    return total
