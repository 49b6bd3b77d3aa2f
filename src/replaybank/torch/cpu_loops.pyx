# cython: boundscheck=False, wraparound=False
"""The two loops of `numpy_backend` in which a draw on a CPU would spend most of its time."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t

from replaybank.checkpoint.workers import run_all

from replaybank.host.native.arrays cimport data_of, int64s, new_vector
from replaybank.host.native.bytes cimport LONG_RUN, copy, copy_before, prefetch_range

cnp.import_array()


cdef enum:
    AHEAD = 64  # How many rows before its turn a row is asked for.
    THREAD_BYTES = 1 << 21  # The least that is worth starting a thread for.
    MOST_AXES = 64  # NumPy's limit.


cdef int check_rows(cnp.ndarray index, cnp.ndarray table) except -1:
    """Refuse a table that is not contiguous, and an entry of `index` that is none of its rows."""
    data_of(table, cnp.PyArray_TYPE(table))
    cdef const int64_t* rows = int64s(index)
    cdef uint64_t count = cnp.PyArray_DIM(table, 0)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(index)):
        if <uint64_t>rows[i] >= count:
            raise IndexError(f"Expected a row below {count}, got {rows[i]}. The buffer's state is damaged.")
    return 0


def take_rows(cnp.ndarray table not None, cnp.ndarray index not None, Py_ssize_t most_threads=1):
    """Return `table[index]`. NumPy and PyTorch wait for each row's cache misses in turn, and this prefetches."""
    cdef int lead = cnp.PyArray_NDIM(index), axes = lead + cnp.PyArray_NDIM(table) - 1, axis
    if axes < lead or axes > MOST_AXES or not cnp.PyArray_ISNUMBER(table):
        raise ValueError(f"Expected a table of numbers, and a result of at most {MOST_AXES} axes.")
    index = cnp.PyArray_FROM_OTF(index, cnp.NPY_INT64, cnp.NPY_ARRAY_CARRAY_RO)
    check_rows(index, table)
    cdef cnp.npy_intp shape[MOST_AXES]
    cdef Py_ssize_t count = cnp.PyArray_SIZE(index), size = cnp.PyArray_ITEMSIZE(table)
    for axis in range(lead):
        shape[axis] = cnp.PyArray_DIM(index, axis)
    for axis in range(lead, axes):
        shape[axis] = cnp.PyArray_DIM(table, axis - lead + 1)
        size *= shape[axis]
    cdef cnp.ndarray taken = cnp.PyArray_EMPTY(axes, shape, cnp.PyArray_TYPE(table), 0)
    cdef Py_ssize_t parts = max(min(most_threads, count * size // THREAD_BYTES), 1)

    def copy_part(Py_ssize_t part):
        cdef Py_ssize_t start = count * part // parts, stop = count * (part + 1) // parts
        cdef uint8_t* target = <uint8_t*>cnp.PyArray_DATA(taken) + start * size
        cdef const uint8_t* source = <uint8_t*>cnp.PyArray_DATA(table)
        cdef const int64_t* rows = int64s(index) + start
        with nogil:
            copy_rows(target, source, rows, stop - start if size else 0, size)

    if parts > 1:
        run_all(copy_part, range(parts), parts)
    else:
        copy_part(0)
    return taken


cdef void copy_rows(
    uint8_t* target, const uint8_t* source, const int64_t* rows, Py_ssize_t count, Py_ssize_t size
) noexcept nogil:
    cdef Py_ssize_t i
    if size > LONG_RUN:
        for i in range(count):
            copy_before(target + i * size, source + rows[i] * size, size, source + rows[min(i + 1, count - 1)] * size)
        return
    for i in range(-AHEAD, count):
        if i + AHEAD < count:
            prefetch_range(source + rows[i + AHEAD] * size, size)
        if i >= 0:
            copy(target + i * size, source + rows[i] * size, size)


def choose_children(const float[:, ::1] masses not None, const float[::1] shares not None):
    """For each share, pick a column of its row of masses, or of the only row, as `TorchBackend.choose_child` does."""
    cdef Py_ssize_t i, column, child, count = shares.shape[0], fan = masses.shape[1]
    cdef bint one_row = masses.shape[0] == 1
    if not fan or not (one_row or masses.shape[0] == count):
        raise ValueError("Expected one row of masses, or one for each share.")
    cdef cnp.ndarray chosen = new_vector(count, cnp.NPY_INT64)
    cdef int64_t* children = int64s(chosen)
    cdef double[::1] running = new_vector(fan, cnp.NPY_FLOAT64)
    cdef double total = 0, value
    for i in range(count):
        if i == 0 or not one_row:
            total = 0
            for column in range(fan):
                total += masses[i, column]
                running[column] = total
        value, child = shares[i] * total, 0
        for column in range(fan):
            child += running[column] <= value
        children[i] = child if child < fan else 0  # Only without any mass is it past the last.
    return chosen
