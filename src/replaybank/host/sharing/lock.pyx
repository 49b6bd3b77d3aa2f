"""The lock of a shared buffer: for one process that changes it, or for many that read. A kill frees it.

Every call first takes the *gate*. A reader then takes a *seat* and gives the gate back. A writer keeps the gate, and
waits until all seats are empty. So readers work side by side, and cannot keep a writer out for long. All are mutexes
that tell their next holder if the last holder died. If it had the gate, the buffer is mended before anything else.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint64_t

from replaybank.host.native.arrays cimport data_of
from replaybank.host.native.lock cimport Lock
from replaybank.host.samplers.base cimport Sampler
from replaybank.host.sharing.mending cimport mend
from replaybank.host.store.store cimport Store

cnp.import_array()


cdef extern from "mutex.h" nogil:
    enum:
        BUSY "RB_BUSY"
        INHERITED "RB_INHERITED"
    ctypedef struct Mutex "rb_mutex":
        pass
    int set_up "rb_mutex_init" (Mutex* mutex) noexcept
    int try_once "rb_mutex_try" (Mutex* mutex) noexcept
    int spin "rb_mutex_spin" (Mutex* mutex, int microseconds) noexcept
    int sleep "rb_mutex_sleep" (Mutex* mutex, int microseconds) noexcept
    void unlock "rb_mutex_release" (Mutex* mutex) noexcept


cdef enum:
    SEATS = 64  # A reader that finds no free seat keeps the gate, as a writer does.
    # Most calls are over sooner than a sleeping process would wake.
    SPIN_MICROSECONDS = 300
    SLEEP_MICROSECONDS = 20_000  # The longest sleep between two checks for Ctrl-C.


cdef struct Mutexes:
    Mutex gate
    Mutex save_turn
    Mutex seats[SEATS]
    uint64_t used_seats  # A bit for each that was taken since the last writer. The gate guards this and the next.
    bint needs_mending


cdef int wait_for(Mutex* mutex) except -1:
    """Wait for a mutex, and return how it was taken."""
    cdef int outcome = try_once(mutex)
    while outcome == BUSY:
        outcome = spin(mutex, SPIN_MICROSECONDS)
        if outcome == BUSY:
            PyErr_CheckSignals()
            with nogil:
                outcome = sleep(mutex, SLEEP_MICROSECONDS)
    return outcome


@cython.final
cdef class SharedLock(Lock):
    """The base class lets one thread of this process in, and that thread then takes the mutexes."""

    cdef Mutexes* mutexes
    cdef Mutex* held  # The gate, a seat, or NULL.
    cdef Py_ssize_t held_from  # The depth at which a mutex was first taken.
    cdef Store store
    cdef Sampler sampler
    cdef object memory, __weakref__
    cdef readonly SharedTurn save_turn

    def __init__(self, Store store not None, Sampler sampler not None):
        cdef int seat, failed
        self.store, self.sampler, self.memory = store, sampler, store.storage.bookkeeping(sizeof(Mutexes))
        self.mutexes = <Mutexes*>data_of(self.memory, cnp.NPY_UINT8, sizeof(Mutexes))
        self.save_turn = SharedTurn.__new__(SharedTurn)
        self.save_turn.mutex, self.save_turn.memory = &self.mutexes.save_turn, self.memory
        if store.storage.is_new:
            failed = set_up(&self.mutexes.gate) | set_up(&self.mutexes.save_turn)
            for seat in range(SEATS):
                failed |= set_up(&self.mutexes.seats[seat])
            if failed:
                raise ValueError("shared: expected a system with robust mutexes, got one without. Use threads or Ray.")

    cdef int acquire(self) except -1:
        return self.enter(False)

    cdef int acquire_to_read(self) except -1:
        return self.enter(True)

    def to_read(self):
        return Reading(self)

    cdef int enter(self, bint reading) except -1:
        Lock.acquire(self)
        if self.held == &self.mutexes.gate or (reading and self.held != NULL):
            return 0
        cdef Py_ssize_t held_from = self.depth if self.held == NULL else self.held_from
        if self.held != NULL:  # A change from inside a read, as by a user's function, holds the gate until that ends.
            self.leave()
        try:
            self.held = self.pass_gate(reading)  # A signal handler may use the lock while this waits.
        except BaseException:
            Lock.release(self)
            raise
        self.held_from = held_from
        return 0

    cdef Mutex* pass_gate(self, bint reading) except NULL:
        """Return the mutex that the caller now holds."""
        cdef Mutexes* mutexes = self.mutexes
        cdef int seat
        if wait_for(&mutexes.gate) == INHERITED:
            mutexes.needs_mending = True
        try:
            if mutexes.needs_mending:
                self.empty_seats()
                mend(self.store)
                self.sampler.mend()
                mutexes.needs_mending = False
            if reading:
                self.sampler.catch_up()  # Now, so that a seated reader changes nothing that is shared.
                for seat in range(SEATS):
                    if try_once(&mutexes.seats[seat]) != BUSY:
                        mutexes.used_seats |= <uint64_t>1 << seat
                        unlock(&mutexes.gate)
                        return &mutexes.seats[seat]
            self.empty_seats()
        except BaseException:
            unlock(&mutexes.gate)
            raise
        return &mutexes.gate

    cdef int empty_seats(self) except -1:
        cdef int seat = 0
        while seat < SEATS and self.mutexes.used_seats >> seat:
            if self.mutexes.used_seats >> seat & 1:
                wait_for(&self.mutexes.seats[seat])
                unlock(&self.mutexes.seats[seat])
                self.mutexes.used_seats &= ~(<uint64_t>1 << seat)
            seat += 1
        return 0

    cdef void leave(self) noexcept:
        unlock(self.held)
        self.held = NULL

    cdef int release(self) except -1:
        if self.held != NULL and self.depth == self.held_from:
            self.leave()
        return Lock.release(self)

    def reset(self):
        Lock.reset(self)
        self.held = NULL


@cython.final
cdef class Reading:
    """Holds a `SharedLock` for a `with` block that only reads."""

    cdef SharedLock lock

    def __cinit__(self, SharedLock lock not None):
        self.lock = lock

    def __enter__(self):
        self.lock.acquire_to_read()

    @property
    def __exit__(self):
        return self.lock.__exit__


@cython.final
cdef class SharedTurn:
    """What a `threading.Lock` is to threads, for the processes that save one buffer."""

    cdef Mutex* mutex
    cdef object memory

    def acquire(self, blocking=True):
        return (wait_for(self.mutex) if blocking else try_once(self.mutex)) != BUSY

    def release(self):
        unlock(self.mutex)

    def __enter__(self):
        wait_for(self.mutex)

    def __exit__(self, kind, error, traceback):
        unlock(self.mutex)
