"""Copying and prefetching bytes, in portable C."""

from libc.stdint cimport uint8_t


cdef extern from "bytes.h" nogil:
    enum:
        LONG_RUN "RB_LONG_RUN"  # The most bytes that are worth a `prefetch_range`.
    # Asks for a cache line, and reads nothing.
    void prefetch "rb_prefetch" (const void* address) noexcept
    # The same for an address that may lie outside any array.
    void prefetch_past "rb_prefetch_past" (const void* address, Py_ssize_t distance) noexcept
    # Asks for every cache line of `size` bytes, of which there is at least one.
    void prefetch_range "rb_prefetch_range" (const uint8_t* start, Py_ssize_t size) noexcept
    # Copies between ranges that do not overlap.
    void copy "rb_copy" (uint8_t* target, const uint8_t* source, Py_ssize_t size) noexcept
    # The same for a long run. `next` is the run of the same size that will be copied after it.
    void copy_before "rb_copy_before" (
        uint8_t* target, const uint8_t* source, Py_ssize_t size, const uint8_t* next
    ) noexcept
    # Copies `size` bytes from each `sources[i] + offset` to consecutive entries of `target`.
    void gather "rb_gather" (
        uint8_t* target, uint8_t** sources, Py_ssize_t offset, Py_ssize_t size, Py_ssize_t count
    ) noexcept
    # Copies `size` bytes from each `source + entries[i] * stride` to `targets[i] + offset`.
    void scatter "rb_scatter" (
        uint8_t** targets,
        Py_ssize_t offset,
        const uint8_t* source,
        const Py_ssize_t* entries,
        Py_ssize_t stride,
        Py_ssize_t size,
        Py_ssize_t count,
    ) noexcept
