"""The interface of a sampler. A sampler sees ids, write positions and a step's number in its episode, never data."""

cimport numpy as cnp

from replaybank.host.native.arrays cimport new_vector
from replaybank.host.samplers.starts cimport StartTree

cnp.import_array()


cdef enum:
    MOST_START_TREES = 4


cdef class Sampler:
    """Gives each stored step a mass, and draws steps in proportion to it.

    A subclass writes `fill`, `masses` and `log_mass`. The other methods suit one that keeps nothing for each step.

    A window needs stored steps after its start: that count is the `reserve` of a draw. A sampler that sets
    `keeps_reserve` draws only steps that have it. For any other, the caller rejects those that do not. The same
    goes for the period and `keeps_period`. A sampler whose masses do not depend on age sets `has_start_trees`, and
    so is quick also where few steps are allowed. drawing.pyx has that caller.
    """

    def __cinit__(self, Store store not None, *options):
        self.store, self.ring = store, &store.ring
        self.period, self.start_trees = store.config.sampler.period, {}
        if self.period > 1 and not store.routes.flag_count:
            raise SystemError("Items have no episodes.")

    cdef int fill(self, Generator generator, int64_t* ids, Py_ssize_t count, int64_t reserve) except -1:
        """Draw `count` ids independently. Return 0, and leave the generator alone, if no step has mass."""
        raise NotImplementedError

    def masses(self, ids, reserve):
        """Return numbers in proportion to the chances that a draw gives these flat ids."""
        raise NotImplementedError

    def log_mass(self, firsts, counts, reserve):
        """Return the logarithm of the mass of runs of stored ids, on a scale that samplers of equal options share."""
        raise NotImplementedError

    cpdef cnp.ndarray draw(self, Generator generator, Py_ssize_t count, int64_t reserve=0):
        """Return what `fill` draws, or None."""
        cdef cnp.ndarray ids = new_vector(count, cnp.NPY_INT64)
        return ids if self.fill(generator, <int64_t*>cnp.PyArray_DATA(ids), count, reserve) else None

    cdef void catch_up(self) noexcept:
        """Take in the writes since the last call. Until the next write, draws then change no array of the storage."""

    cdef void mend(self) noexcept:
        """Agree with the store again, after a process was killed anywhere in a call and the store was mended."""

    def start_tree(self, starts):
        """Return the `StartTree` of the steps that `starts` and the period allow. Only with `has_start_trees`."""
        return self.kept_start_tree(starts, None)

    cdef object kept_start_tree(self, starts, masses):
        """Return the tree for `starts`: one of the few that were used last, or else a new one."""
        tree = self.start_trees.pop(starts, None)
        if tree is None:
            if len(self.start_trees) == MOST_START_TREES:
                del self.start_trees[next(iter(self.start_trees))]
            tree = StartTree(self.store, starts, self.period, masses)
        self.start_trees[starts] = tree
        return tree

    cdef object start_tree_bytes(self):
        return sum([tree.nbytes for tree in list(self.start_trees.values())])

    cpdef int weigh(self, cnp.ndarray ids, object beta, cnp.ndarray weights) except -1:
        """Change a batch's `weights`, which come as 1 for each stored step, to its importance weights."""
        return 0

    def weighed_masses(self, ids):
        """Return the masses that `weigh` goes by, for a batch that is joined from several buffers, or None."""
        return None

    def priorities(self, ids):
        """Return the priorities of `ids` in the stored form of `core.exclusion`, 0 for a stale one."""
        self.store.config.prioritized("priorities")

    def priority_table(self):
        """Return a copy of all stored priorities as `[env, slots]`. A step's lies at its id modulo the slots."""
        self.store.config.prioritized("priorities")

    def assign(self, ids, values):
        """Set float32 priorities. Return False, with nothing changed, on a foreign id or a bad value."""
        self.store.config.prioritized("update_priorities")

    def excluded(self, ids):
        """Return which of `ids` are excluded, or None if this sampler cannot exclude steps."""
        return None

    def set_excluded(self, ids, excluded):
        """Exclude or include the stored ones among `ids`."""
        self.store.config.prioritized("exclude")

    cdef void assign_written(self, int64_t* ids, const float* priorities, Py_ssize_t count) noexcept:
        """Set the checked priorities of a write, for those of its ids that were stored. This overwrites `ids`."""

    @property
    def largest_priority(self):
        """The largest priority so far, which `Prioritized` gives a new step."""
        return 1.0

    def raise_largest_priority(self, priority):
        """Take note of a priority that was set elsewhere: before a save, or in another shard."""

    def clear(self):
        """Forget all steps. The store is cleared next, with nothing between that can fail."""

    @property
    def condition(self):
        """What a step needs besides being stored to be drawn, as words to follow "a stored step" in an error."""
        return ""

    @property
    def nbytes(self):
        return self.start_tree_bytes()
