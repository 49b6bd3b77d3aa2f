"""Copying and prefetching bytes, in portable C."""

from libc.stdint cimport uint8_t
from libc.string cimport memcpy


cdef extern from *:
    """
    #if defined(__GNUC__) || defined(__clang__)
    #define replaybank_prefetch(address) __builtin_prefetch(address)
    #elif defined(_MSC_VER) && (defined(_M_X64) || defined(_M_IX86))
    #include <xmmintrin.h>
    #define replaybank_prefetch(address) _mm_prefetch((const char *)(address), _MM_HINT_T0)
    #else
    #define replaybank_prefetch(address) ((void)(address))
    #endif
    """
    # Asks for a cache line, and reads nothing.
    void prefetch "replaybank_prefetch" (const void* address) noexcept nogil


cdef inline void prefetch_range(const uint8_t* start, Py_ssize_t size) noexcept nogil:
    """Ask for every cache line of `size` bytes, of which there is at least one."""
    cdef Py_ssize_t at = 0
    while at < size - 1:
        prefetch(start + at)
        at += 64
    prefetch(start + size - 1)


cdef inline void copy(uint8_t* target, const uint8_t* source, Py_ssize_t size) noexcept nogil:
    """Copy between ranges that do not overlap.

    Most fields are a few dozen bytes, for which a call of `memcpy` costs more than the copy. A `memcpy` of a constant
    size compiles to plain moves instead. Such moves from the start, and one that ends at the end, cover any size.
    """
    cdef Py_ssize_t at
    if size > 32:
        at = 0
        while at < size - 32:
            memcpy(target + at, source + at, 32)
            at += 32
        memcpy(target + size - 32, source + size - 32, 32)
    elif size >= 16:
        memcpy(target, source, 16)
        memcpy(target + size - 16, source + size - 16, 16)
    elif size >= 8:
        memcpy(target, source, 8)
        memcpy(target + size - 8, source + size - 8, 8)
    elif size >= 4:
        memcpy(target, source, 4)
        memcpy(target + size - 4, source + size - 4, 4)
    elif size:
        target[0] = source[0]
        target[size >> 1] = source[size >> 1]
        target[size - 1] = source[size - 1]
