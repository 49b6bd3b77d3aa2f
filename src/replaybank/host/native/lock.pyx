"""A reentrant lock that costs a few nanoseconds while no other thread wants it.

`threading.RLock` parses arguments and reads the clock each time, which took a fifth of an `add`. Here the GIL guards
the lock's own fields, or on free-threaded Python a critical section does. Only a thread that must wait uses the system.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int64_t

import threading


cdef class Lock:
    def __cinit__(self):
        self.waiting = []

    cdef int acquire(self) except -1:
        cdef unsigned long me = PyThread_get_thread_ident()
        gate = None
        while True:
            with cython.critical_section(self):
                if self.depth == 0 or self.owner == me:
                    self.owner, self.depth = me, self.depth + 1
                    return 0
                if gate is not None:
                    self.waiting.append(gate)
            if gate is None:
                # Made outside the section, as that can let other threads run. So the lock is tried once more.
                gate = threading.Lock()
            gate.acquire()  # The first time it is free. After that this waits for `release`, or for Ctrl-C.

    cdef int acquire_to_read(self) except -1:
        """The same, for a call that changes nothing. Only a shared buffer's lock tells calls apart."""
        return self.acquire()

    cdef int acquire_to_add(self) except -1:
        """The same, for a call that appends at most one step to each env and changes nothing else."""
        return self.acquire()

    cdef void allow_adds(self, int64_t count) noexcept:
        """Say that this read now only copies rows, which `count` more steps in each env leave alone."""

    def to_read(self):
        """Return what a `with` block holds to `acquire_to_read`."""
        return self

    def reset(self):
        """Free the lock in a forked process: a fork copies one that another thread holds, but not that thread."""
        self.depth, self.waiting = 0, []

    cdef int release(self) except -1:
        with cython.critical_section(self):
            self.depth -= self.depth > 0  # It is 0 if this thread forked while it held the lock.
            while self.depth == 0 and self.waiting:
                self.waiting.pop().release()
        return 0

    def __enter__(self):
        self.acquire()

    def __exit__(self, kind, error, traceback):
        self.release()
