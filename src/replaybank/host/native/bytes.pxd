"""Copying and prefetching bytes, in portable C."""

from libc.stdint cimport uint8_t


cdef extern from "bytes.h" nogil:
    enum:
        LONG_RUN "RB_LONG_RUN"  # The most bytes that are worth a `prefetch_range`.
    # Asks for a cache line, and reads nothing.
    void prefetch "rb_prefetch" (const void* address) noexcept
    # The same for `size` bytes that may lie outside any array, or only for the start of a long run.
    void prefetch_past "rb_prefetch_past" (const void* address, Py_ssize_t distance, Py_ssize_t size) noexcept
    # Asks for every cache line of `size` bytes, of which there is at least one.
    void prefetch_range "rb_prefetch_range" (const uint8_t* start, Py_ssize_t size) noexcept
    # Copies between ranges that do not overlap.
    void copy "rb_copy" (uint8_t* target, const uint8_t* source, Py_ssize_t size) noexcept
    # Copies `size` bytes from `source + i * from_next` to `target + i * to_next`, for each `i` below `n`.
    void copy_strided "rb_copy_strided" (
        uint8_t* target, Py_ssize_t to_next, const uint8_t* source, Py_ssize_t from_next, Py_ssize_t size, Py_ssize_t n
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


# In a stack whose axis is not the first, each of its `parts` frames lies in `runs` runs of `size` bytes. Four grey
# frames with channels last are the usual Atari layout: with the 4 spelled out, compilers vectorise those loops.

cdef inline void separate(
    uint8_t* frames, const uint8_t* stack, Py_ssize_t parts, Py_ssize_t runs, Py_ssize_t size
) noexcept nogil:
    """Copy a stack so that each frame is in one piece."""
    cdef Py_ssize_t part, run
    for part in range(parts):
        if parts == 4 and size == 1:
            for run in range(runs):
                frames[part * runs + run] = stack[4 * run + part]
        else:
            copy_strided(frames + part * runs * size, size, stack + part * size, parts * size, size, runs)


cdef inline void interleave(
    uint8_t* stack, uint8_t** frames, Py_ssize_t parts, Py_ssize_t runs, Py_ssize_t size
) noexcept nogil:
    """Undo `separate`, for frames that may lie anywhere."""
    cdef Py_ssize_t part, run
    cdef uint8_t* four[4]  # A local copy, which no write to `stack` can change.
    if parts == 4 and size == 1:
        for part in range(4):
            four[part] = frames[part]
        for run in range(runs):
            for part in range(4):
                stack[4 * run + part] = four[part][run]
    else:
        for part in range(parts):
            copy_strided(stack + part * size, parts * size, frames[part], size, size, runs)
