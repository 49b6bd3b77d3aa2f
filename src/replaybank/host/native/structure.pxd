cimport cython
from cpython.ref cimport PyObject


@cython.final
cdef class Structure:
    cdef int kind
    cdef Py_ssize_t leaf_number
    cdef object container_type
    cdef tuple children
    cdef tuple keys
    cdef object level

    cdef int split(self, object tree, PyObject** leaves) except -1
    cdef tuple values_of(self, dict tree)
    cdef object join(self, list leaves)
