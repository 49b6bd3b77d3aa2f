"""What stands in for the lock of a memory-mapped buffer in a forked process."""

from replaybank.host.native.lock cimport Lock


cdef class ForkGuard(Lock):
    """Refuses calls once the parent process has changed the buffer's files.

    The files are shared with the parent, and no lock is. But the parent counts each change in `store.changes` before
    it makes it. So a call compares that count with its value at the fork, when it begins and again when it ends. No
    batch that could be torn gets through.
    """

    cdef object changes, at_fork

    def __init__(self, store):
        if store is not None:
            self.changes, self.at_fork = store.changes, store.own_changes

    cdef int acquire(self) except -1:
        self.check()
        return Lock.acquire(self)

    cdef int release(self) except -1:
        Lock.release(self)
        return self.check()

    cpdef int check(self) except -1:
        if self.changes is None or self.changes[0] != self.at_fork:
            raise RuntimeError(
                "This memory-mapped buffer belongs to the parent process, which has changed it since the "
                "fork or had not filled it. Make it with shared=True, or fork after the last write or update."
            )
        return 0
