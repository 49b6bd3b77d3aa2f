"""A buffer's random numbers. Their whole state is one integer, which a checkpoint keeps."""

cimport cython
cimport numpy as cnp

from replaybank.host.native.arrays cimport new_vector

cnp.import_array()


@cython.final
cdef class Generator:
    def __init__(self, uint64_t state):
        self.state = state

    def copy(self):
        return Generator(self.state)

    def uniform(self, Py_ssize_t count):
        """Draw floats in [0, 1)."""
        cdef cnp.ndarray numbers = new_vector(count, cnp.NPY_FLOAT64)
        cdef double* out = <double*>cnp.PyArray_DATA(numbers)
        cdef uint64_t state = take(self, count)
        cdef Py_ssize_t i
        for i in range(count):
            out[i] = uniform(state, i)
        return numbers
