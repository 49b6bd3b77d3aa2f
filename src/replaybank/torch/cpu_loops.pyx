# cython: boundscheck=False, wraparound=False
"""The two loops of `numpy_backend` in which a draw on a CPU would spend most of its time."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t

from replaybank.host.native.arrays cimport data_of, int64s, new_vector
from replaybank.host.native.bytes cimport copy, prefetch_range

cnp.import_array()


cdef enum:
    AHEAD = 16  # How many rows before its turn a row is asked for.
    PREFETCH_LIMIT = 768  # The processor follows longer runs of bytes by itself.
    MOST_AXES = 64  # NumPy's limit.


cdef const int64_t* checked(cnp.ndarray index, cnp.ndarray table) except NULL:
    """Return the memory of `index`, whose entries must all be rows of the table."""
    cdef const int64_t* rows = int64s(index)
    cdef uint64_t count = cnp.PyArray_DIM(table, 0)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(index)):
        if <uint64_t>rows[i] >= count:
            raise IndexError(f"Expected a row below {count}, got {rows[i]}. The buffer's state is damaged.")
    return rows


def take_rows(cnp.ndarray table not None, cnp.ndarray index not None):
    """Return `table[index]`. NumPy and PyTorch wait for each row's cache misses in turn, and this prefetches."""
    cdef int lead = cnp.PyArray_NDIM(index), axes = lead + cnp.PyArray_NDIM(table) - 1, axis
    if axes < lead or axes > MOST_AXES or not cnp.PyArray_ISNUMBER(table):
        raise ValueError(f"Expected a table of numbers, and a result of at most {MOST_AXES} axes.")
    index = cnp.PyArray_FROM_OTF(index, cnp.NPY_INT64, cnp.NPY_ARRAY_CARRAY_RO)
    cdef const int64_t* rows = checked(index, table)
    cdef const uint8_t* source = <uint8_t*>data_of(table, cnp.PyArray_TYPE(table))
    cdef cnp.npy_intp shape[MOST_AXES]
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(index), size = cnp.PyArray_ITEMSIZE(table)
    for axis in range(lead):
        shape[axis] = cnp.PyArray_DIM(index, axis)
    for axis in range(lead, axes):
        shape[axis] = cnp.PyArray_DIM(table, axis - lead + 1)
        size *= shape[axis]
    cdef cnp.ndarray taken = cnp.PyArray_EMPTY(axes, shape, cnp.PyArray_TYPE(table), 0)
    cdef uint8_t* target = <uint8_t*>cnp.PyArray_DATA(taken)
    if size:
        with nogil:
            for i in range(-AHEAD, count):
                if i + AHEAD < count:
                    prefetch_range(source + rows[i + AHEAD] * size, min(size, PREFETCH_LIMIT))
                if i >= 0:
                    copy(target + i * size, source + rows[i] * size, size)
    return taken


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
