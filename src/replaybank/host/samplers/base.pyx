"""The interface of a sampler. A sampler sees ids and write positions, never data."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from replaybank.host.native.arrays cimport new_vector
from replaybank.host.samplers.generator cimport Generator
from replaybank.host.store.store cimport Store

cnp.import_array()


cdef class Sampler:
    """Gives each stored step a mass, and draws steps in proportion to it.

    A subclass writes `fill`, `masses` and `log_mass`. The other methods suit one that keeps nothing for each step.

    A window needs stored steps after its start: that count is the `reserve` of a draw. A sampler that sets
    `keeps_reserve` draws only steps that have it. For any other, the caller rejects those that do not.
    """

    def __cinit__(self, Store store not None, *options):
        self.store, self.ring = store, &store.ring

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

    cpdef int weigh(self, cnp.ndarray ids, object beta, cnp.ndarray weights) except -1:
        """Change a batch's `weights`, which come as 1 for each stored step, to its importance weights."""
        return 0

    def weighed_masses(self, ids):
        """Return the masses that `weigh` goes by, for a batch that is joined from several buffers, or None."""
        return None

    def priorities(self, ids):
        """Return the priorities of `ids` as float32, 0 for a stale one."""
        self.store.config.prioritized("priorities")

    def assign(self, ids, values):
        """Set float32 priorities. Return False, with nothing changed, on a foreign id or a bad value."""
        self.store.config.prioritized("update_priorities")

    @property
    def largest_priority(self):
        """The priority that a new step gets."""
        return 1.0

    def raise_largest_priority(self, priority):
        """Take note of a priority that was set elsewhere: before a save, or in another shard."""

    def clear(self):
        """Forget all steps. The store is cleared next."""

    @property
    def condition(self):
        """What a step needs besides being stored to be drawn, as words to follow "a stored step" in an error."""
        return ""

    @property
    def nbytes(self):
        return 0
