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


cdef inline void* keep(list kept, cnp.ndarray array) except NULL:
    """Return the memory of a contiguous array, which then lives as long as `kept`."""
    kept.append(array)
    return data_of(array, cnp.PyArray_TYPE(array))


cdef inline void* zeroed(list kept, cnp.npy_intp nbytes) except NULL:
    """Return new memory that lives as long as `kept`."""
    return keep(kept, cnp.PyArray_ZEROS(1, &nbytes, cnp.NPY_UINT8, 0))


cdef inline cnp.ndarray new_vector(cnp.npy_intp size, int type_number):
    return cnp.PyArray_EMPTY(1, &size, type_number, 0)


cdef inline cnp.ndarray new_like(cnp.ndarray array, int type_number):
    return cnp.PyArray_EMPTY(cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), type_number, 0)


cdef inline cnp.ndarray addresses_of(cnp.ndarray rows):
    """Return the address of each row of contiguous uint8 `[n, width]`, as uintp."""
    cdef cnp.ndarray addresses = new_vector(cnp.PyArray_DIM(rows, 0), cnp.NPY_UINTP)
    cdef char* start = <char*>data_of(rows, cnp.NPY_UINT8)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_DIM(rows, 0)):
        (<char**>cnp.PyArray_DATA(addresses))[i] = start + i * cnp.PyArray_DIM(rows, 1)
    return addresses
