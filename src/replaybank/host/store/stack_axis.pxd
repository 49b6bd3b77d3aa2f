"""Moving frames between a stack whose axis is not the first, as in `[84, 84, 4]`, and frames in one piece each."""

from libc.stdint cimport uint8_t

from replaybank.host.native.bytes cimport copy


cdef inline void copy_runs(
    uint8_t* target,
    Py_ssize_t target_stride,
    const uint8_t* source,
    Py_ssize_t source_stride,
    Py_ssize_t runs,
    Py_ssize_t run_bytes,
) noexcept nogil:
    cdef Py_ssize_t run
    for run in range(runs):
        copy(target + run * target_stride, source + run * source_stride, run_bytes)


# Four grey frames with channels last are the usual Atari layout. With the constants spelled out, compilers vectorise
# the two loops below.

cdef inline void separate_four(uint8_t* frames, const uint8_t* stack, Py_ssize_t pixels) noexcept nogil:
    cdef Py_ssize_t pixel, part
    for part in range(4):
        for pixel in range(pixels):
            frames[part * pixels + pixel] = stack[4 * pixel + part]


cdef inline void interleave_four(
    uint8_t* stack, const uint8_t* a, const uint8_t* b, const uint8_t* c, const uint8_t* d, Py_ssize_t pixels
) noexcept nogil:
    cdef Py_ssize_t pixel
    for pixel in range(pixels):
        stack[4 * pixel], stack[4 * pixel + 1], stack[4 * pixel + 2], stack[4 * pixel + 3] = (
            a[pixel], b[pixel], c[pixel], d[pixel]
        )
