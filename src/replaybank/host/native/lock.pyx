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
                # Making a lock can let other threads run, so do it outside the section, and then try once more.
                gate = threading.Lock()
            gate.acquire()  # The first time it is free. After that this waits for `release`, or for Ctrl-C.

    cdef int acquire_to_read(self) except -1:
        """Acquire for a call that changes nothing. Only a shared buffer's lock treats such calls differently."""
        return self.acquire()

    cdef int acquire_to_add(self) except -1:
        """Acquire for a call that appends at most one step to each env and changes nothing else."""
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

    @property
    def __exit__(self):
        return Exit.__new__(Exit, self)

    cdef Py_ssize_t own_depth(self) noexcept:
        """How many times this thread holds the lock."""
        with cython.critical_section(self):
            return self.depth if self.owner == PyThread_get_thread_ident() else 0


@cython.final
@cython.no_gc
cdef class Exit:
    """The `__exit__` of one `with` block, which Python looks up before it calls `__enter__`.

    On Python 3.14, Ctrl-C just after `__enter__` drops this without calling it (CPython's issue 148874), and other
    threads and processes would wait for ever. So it also releases the lock when it is dropped.
    """

    cdef Lock lock  # None once it has been called.
    cdef Py_ssize_t depth_before

    def __cinit__(self, Lock lock not None):
        self.lock, self.depth_before = lock, lock.own_depth()

    def __call__(self, kind, error, traceback):
        cdef Lock lock = self.lock
        self.lock = None
        if lock is not None:
            lock.release()

    def __dealloc__(self):
        if self.lock is not None and self.lock.own_depth() > self.depth_before:
            self.lock.release()
