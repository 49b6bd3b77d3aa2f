cimport cython
from libc.stdint cimport int64_t, uint64_t


cdef extern from *:
    const uint64_t GOLDEN_GAMMA "UINT64_C(0x9E3779B97F4A7C15)"


@cython.final
cdef class Generator:
    cdef public uint64_t state


cdef inline uint64_t take(Generator generator, Py_ssize_t count) noexcept:
    """Move a generator on by `count` numbers. Return its state before, from which `uniform` makes them."""
    cdef uint64_t state = generator.state
    generator.state += <uint64_t>count * GOLDEN_GAMMA
    return state


cdef inline double uniform(uint64_t state, Py_ssize_t number) noexcept nogil:
    """Return one of 2**53 numbers in [0, 1), by SplitMix64 (Steele, Lea and Flood 2014)."""
    cdef uint64_t bits = state + <uint64_t>(number + 1) * GOLDEN_GAMMA
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL
    return <int64_t>((bits ^ bits >> 31) >> 11) * (1.0 / 9007199254740992.0)
