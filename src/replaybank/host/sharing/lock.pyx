"""The lock of a shared buffer: for one process that changes it, or for many that read. A kill frees it.

Every call first takes the *gate*. A reader then takes a *seat* and gives the gate back. A writer keeps the gate, and
waits until all seats are empty. So readers work side by side, and cannot keep a writer out for long. All are mutexes
that tell their next holder if the last holder died. If it had the gate, the buffer is mended before anything else.

An `add` need not wait for the end of a read. A reader that has found its rows says how many adds they will survive.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint64_t

from replaybank.host.native.arrays cimport data_of
from replaybank.host.native.lock cimport Lock
from replaybank.host.native.ordering cimport fence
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
    long long now "rb_now" () noexcept  # In microseconds.
    int spin "rb_mutex_spin" (Mutex* mutex, int microseconds) noexcept
    int sleep "rb_mutex_sleep" (Mutex* mutex, int microseconds) noexcept
    void unlock "rb_mutex_release" (Mutex* mutex) noexcept


cdef enum:
    SEATS = 64  # A reader that finds no free seat keeps the gate, as a writer does.
    # Most calls are over sooner than a sleeping process would wake.
    SPIN_MICROSECONDS = 300
    SLEEP_MICROSECONDS = 20_000  # The longest sleep between two checks for Ctrl-C.


cdef enum Purpose:
    READING
    ADDING
    CHANGING


cdef struct Mutexes:
    Mutex gate
    Mutex save_turn
    Mutex seats[SEATS]
    int64_t allowed_adds[SEATS]  # Set once by the seat's reader. The gate's holders count it down.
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
    cdef bint allows_adds  # The seat that is held no longer keeps the buffer as it is.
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
        return self.enter(CHANGING)

    cdef int acquire_to_read(self) except -1:
        return self.enter(READING)

    cdef int acquire_to_add(self) except -1:
        return self.enter(ADDING)

    cdef void allow_adds(self, int64_t count) noexcept:
        # Not inside another call, such as a mixture's, which counts on the buffer to stay as it is.
        if self.held != NULL and self.held != &self.mutexes.gate and self.depth == self.held_from:
            fence()
            self.allows_adds, self.mutexes.allowed_adds[self.held - self.mutexes.seats] = True, count

    def to_read(self):
        return Reading(self)

    cdef int enter(self, Purpose purpose) except -1:
        Lock.acquire(self)
        if purpose == READING and self.held != NULL and not self.allows_adds:
            return 0
        cdef Py_ssize_t held_from = self.depth if self.held == NULL else self.held_from
        try:
            if self.held == &self.mutexes.gate:
                return self.empty_seats(CHANGING)  # The outer call may be an add that passed some readers.
            if self.held != NULL:  # A call from inside a read, as a user's function may make. It lasts until that ends.
                self.leave()
                purpose = READING if purpose == READING else CHANGING
            self.held = self.pass_gate(purpose)  # A signal handler may use the lock while this waits.
        except BaseException:
            Lock.release(self)
            raise
        self.held_from = held_from
        return 0

    cdef Mutex* pass_gate(self, Purpose purpose) except NULL:
        """Return the mutex that the caller now holds."""
        cdef Mutexes* mutexes = self.mutexes
        cdef int seat
        if wait_for(&mutexes.gate) == INHERITED:
            mutexes.needs_mending = True
        try:
            if mutexes.needs_mending:
                self.empty_seats(CHANGING)
                mend(self.store)
                self.sampler.mend()
                mutexes.needs_mending = False
            if purpose == READING:
                self.sampler.catch_up()  # Now, so that a seated reader changes nothing that is shared.
                for seat in range(SEATS):
                    if try_once(&mutexes.seats[seat]) != BUSY:
                        mutexes.allowed_adds[seat] = 0
                        mutexes.used_seats |= <uint64_t>1 << seat
                        unlock(&mutexes.gate)
                        return &mutexes.seats[seat]
            self.empty_seats(purpose)
        except BaseException:
            unlock(&mutexes.gate)
            raise
        return &mutexes.gate

    cdef int empty_seats(self, Purpose purpose) except -1:
        cdef int seat = 0
        while seat < SEATS and self.mutexes.used_seats >> seat:
            if self.mutexes.used_seats >> seat & 1 and not (purpose == ADDING and self.may_pass(seat)):
                wait_for(&self.mutexes.seats[seat])
                unlock(&self.mutexes.seats[seat])
                self.mutexes.used_seats &= ~(<uint64_t>1 << seat)
            seat += 1
        return 0

    cdef bint may_pass(self, int seat) noexcept:
        """Use up one of the adds that a seat's reader allows. Give up if it has left, or is slow to allow any."""
        cdef Mutex* mutex = &self.mutexes.seats[seat]
        cdef long long deadline = 0
        while self.mutexes.allowed_adds[seat] <= 0:
            # Only a seat that is taken is worth a `spin`, which gives up the core.
            if try_once(mutex) != BUSY or spin(mutex, 0) != BUSY:
                unlock(mutex)
                return False
            deadline = deadline or now() + SPIN_MICROSECONDS
            if now() > deadline:
                return False
        fence()
        self.mutexes.allowed_adds[seat] -= 1
        return True

    cdef void leave(self) noexcept:
        unlock(self.held)
        self.held, self.allows_adds = NULL, False

    cdef int release(self) except -1:
        if self.held != NULL and self.depth == self.held_from:
            self.leave()
        return Lock.release(self)

    def reset(self):
        Lock.reset(self)
        self.held, self.allows_adds = NULL, False


@cython.final
cdef class Reading:
    """Holds a `SharedLock` for a `with` block that only reads."""

    cdef SharedLock lock

    def __cinit__(self, SharedLock lock not None):
        self.lock = lock

    def __enter__(self):
        self.lock.enter(READING)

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
