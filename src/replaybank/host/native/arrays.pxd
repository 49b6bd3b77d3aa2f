"""Raw access to NumPy arrays. A module that uses it calls `numpy.import_array()` first."""

cimport numpy as cnp
from libc.stdint cimport int64_t


cdef inline void* data_of(cnp.ndarray array, int type_number, Py_ssize_t size=-1) except NULL:
    """Return an array's memory. Refuse one that is not contiguous, of this dtype and, if given, of this size."""
    if (
        array is None
        or not cnp.PyArray_ISCARRAY_RO(array)
        or not cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), type_number)
        or (size >= 0 and cnp.PyArray_SIZE(array) != size)
    ):
        raise SystemError("replaybank's compiled core was given an array of the wrong type or size.")
    return cnp.PyArray_DATA(array)


cdef inline int64_t* int64s(cnp.ndarray array, Py_ssize_t size=-1) except NULL:
    return <int64_t*>data_of(array, cnp.NPY_INT64, size)


cdef inline cnp.ndarray new_vector(cnp.npy_intp size, int type_number):
    return cnp.PyArray_EMPTY(1, &size, type_number, 0)


cdef inline cnp.ndarray new_like(cnp.ndarray array, int type_number):
    return cnp.PyArray_EMPTY(cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), type_number, 0)
