cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint8_t

from replaybank.host.native.structure cimport Structure


cdef union Scalar:
    uint8_t flag
    float float32
    double float64
    int int32
    int64_t int64


cdef struct Input:  # One checked array of a write. The bytes of each entry are contiguous.
    const uint8_t* data
    Py_ssize_t time_stride
    Py_ssize_t env_stride
    Scalar scalar  # Where `data` points if a number came in place of an array.


cdef struct Expected:  # What one array of a write must be, without its leading axes.
    PyObject* dtype
    int type_number
    int ndim
    cnp.npy_intp shape[64]
    Py_ssize_t nbytes
    bint takes_lone_false
    Py_ssize_t parts  # For an observation, as in `ObservationLeaf`. Otherwise 0.
    Py_ssize_t runs


@cython.final
@cython.no_gc
cdef class Write:
    cdef Checker checker
    cdef Input* inputs  # One for each field, and last the mask.
    cdef PyObject** leaves  # As many references, which keep the memory of `inputs` alive.
    cdef Py_ssize_t count
    cdef readonly Py_ssize_t length
    cdef const int64_t* envs  # The env of each entry, or NULL if they are consecutive ones.
    cdef object env_array


@cython.final
cdef class Checker:
    cdef Structure structure
    cdef Expected* expected
    cdef Py_ssize_t count  # Of a write's arrays, with the mask.
    cdef bint takes_done, has_env_axis
    cdef readonly Py_ssize_t envs
    cdef readonly tuple sizes
    cdef readonly object layout
    cdef readonly tuple fields
    cdef readonly tuple env_axis
    cdef tuple hints
    cdef list kept

    cpdef Write check(self, object tree, object done, object mask)
    cpdef Write check_leaves(self, list leaves, Py_ssize_t length=*)
    cdef Write new_write(self, Py_ssize_t length)
    cdef Write take_apart(self, object tree, object done, object mask)
    cdef int find_bytes(self, Write write, Py_ssize_t length) except -1
    cdef object conform(self, Py_ssize_t number, object leaf, Py_ssize_t length)


cdef inline int64_t env_for(Write write, Py_ssize_t first_env, Py_ssize_t entry) noexcept:
    """Return the store's env for an entry of a write's env axis."""
    return first_env + entry if write.envs == NULL else write.envs[entry]


cdef inline const uint8_t* entry_of(const Input* source, Py_ssize_t time, Py_ssize_t env) noexcept nogil:
    return source.data + time * source.time_stride + env * source.env_stride


cdef inline bint is_written(Write write, Py_ssize_t time, Py_ssize_t entry) noexcept:
    """Whether the write's mask lets an entry through."""
    return entry_of(&write.inputs[write.count - 1], time, entry)[0]
