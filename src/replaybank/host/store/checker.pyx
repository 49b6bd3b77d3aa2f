"""Checking a write, and finding the bytes of its arrays without copying them.

This file only recognises input that is already right. Anything else goes to `core.leaves.conform` or
`core.layout.Layout.split`, which have the rules and the error messages.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from cpython.object cimport Py_TYPE
from libc.float cimport FLT_MAX
from libc.stdint cimport INT32_MAX, INT32_MIN, int64_t, uint8_t

import numpy as np

from replaybank.core.layout import time_length
from replaybank.core.leaves import MASK, conform

from replaybank.host.native.arrays cimport new_vector
from replaybank.host.native.bytes cimport copy
from replaybank.host.native.structure cimport Structure
from replaybank.host.store.stack_axis cimport copy_runs, separate_four

cnp.import_array()


cdef enum:
    NO_TIME_AXIS = -1

cdef object ndarray = np.ndarray
cdef object float64 = np.float64


@cython.final
@cython.no_gc
cdef class Write:
    """A checked write: `length` entries for each of a checker's envs. It refers to the caller's arrays."""

    def __init__(self):
        raise TypeError("Only a Checker makes a Write.")

    def __dealloc__(self):
        PyMem_Free(self.inputs)

    def pack(self):
        """Return a copy of the data, array after array and last the mask, for `Checker.unpack`."""
        cdef Py_ssize_t number, time, env, size, envs = self.checker.envs
        packed = PyBytes_FromStringAndSize(NULL, self.length * envs * sum(self.checker.sizes))
        cdef uint8_t* target = <uint8_t*>PyBytes_AS_STRING(packed)
        for number in range(self.checker.count):
            size = self.checker.expected[number].nbytes
            for time in range(self.length):
                for env in range(envs):
                    copy(target, entry_of(&self.inputs[number], time, env), size)
                    target += size
        return packed


@cython.final
cdef class Checker:
    """Checks writes of a row format, with the env axis of `config`."""

    def __cinit__(self, config, row_format):
        cdef Py_ssize_t number, axis
        self.layout, self.fields = row_format.layout, (*row_format.fields, MASK)
        self.env_axis, self.hints = config.env_axis, (config.hint(extending=False), config.hint(extending=True))
        self.structure = Structure(self.layout.structure)
        self.count, self.sizes = len(self.fields), tuple([field.nbytes for field in self.fields])
        self.takes_done = len(row_format.fields) > len(self.layout.fields)
        self.envs, self.has_env_axis = config.envs, config.num_envs is not None
        self.expected = <Expected*>PyMem_Calloc(self.count, sizeof(Expected))
        if self.expected == NULL:
            raise MemoryError
        for number, field in enumerate(self.fields):
            if len(field.shape) > 64:
                raise ValueError(f"{field.path}: expected at most 64 axes, got {len(field.shape)}.")
            self.expected[number].dtype = <PyObject*>field.dtype
            self.expected[number].type_number = field.dtype.num
            self.expected[number].ndim, self.expected[number].nbytes = len(field.shape), field.nbytes
            self.expected[number].takes_lone_false = field.role == "optional flag"
            for axis, length in enumerate(field.shape):
                self.expected[number].shape[axis] = length
        for leaf in row_format.observations:
            for number in (leaf.obs, leaf.next_obs):
                self.expected[number].parts, self.expected[number].runs = leaf.parts, leaf.runs

    def __dealloc__(self):
        PyMem_Free(self.expected)

    cpdef list split(self, object tree, object done, object mask):
        """Return the arguments of a write as one list in the order of `fields`. Refuse another structure."""
        cdef list leaves = [None] * self.count
        if not self.structure.split(tree, leaves):
            leaves[: len(self.layout.fields)] = self.layout.split(tree)
        if self.takes_done:
            leaves[self.count - 2] = done
        leaves[self.count - 1] = mask
        return leaves

    def time_length(self, list leaves):
        """Return the length of the time axis of an `extend`."""
        first = leaves[0]
        if type(first) is ndarray and cnp.PyArray_NDIM(<cnp.ndarray>first):
            return cnp.PyArray_DIM(<cnp.ndarray>first, 0)
        return time_length(self.fields[0], first, self.hints[True])

    def arrays(self, list leaves, Py_ssize_t length=NO_TIME_AXIS):
        """Check what `split` returned, and return it as arrays of the stored dtypes. A mask of None is all True."""
        lead = self.env_axis if length == NO_TIME_AXIS else (length, *self.env_axis)
        arrays = [self.conform(number, leaves[number], length) for number in range(self.count - 1)]
        mask = leaves[self.count - 1]
        return [*arrays, np.ones(lead, bool) if mask is None else self.conform(self.count - 1, mask, length)]

    cpdef Write check(self, list leaves, Py_ssize_t length=NO_TIME_AXIS):
        """Check what `split` returned, and take that list over. With `length`, the arrays lead with a time axis."""
        cdef Py_ssize_t number
        cdef Expected* expected
        cdef Input* source
        if len(leaves) != self.count or length < NO_TIME_AXIS:
            raise SystemError("A write was given with the wrong number of leaves.")
        cdef Write write = self.new_write(leaves, 1 if length == NO_TIME_AXIS else length)
        cdef Py_ssize_t envs = self.envs if self.has_env_axis else 0
        cdef bint taken, has_axes = self.has_env_axis or length != NO_TIME_AXIS
        for number in range(self.count):
            leaf, expected, source = leaves[number], &self.expected[number], &write.inputs[number]
            source.data, source.time_stride, source.env_stride = <uint8_t*>&source.scalar, 0, 0
            if type(leaf) is ndarray:
                taken = take_array(<cnp.ndarray>leaf, expected, length, envs, source)
            elif (leaf is None and number == self.count - 1) or (leaf is False and expected.takes_lone_false):
                source.scalar.flag, taken = leaf is None, True
            else:
                taken = not has_axes and expected.ndim == 0 and take_scalar(leaf, expected, &source.scalar)
            if not taken:
                leaves[number] = array = np.asarray(self.conform(number, leaf, length), order="C")
                if not take_array(array, expected, length, envs, source):
                    raise SystemError(f"{self.fields[number].path} changed while it was being checked.")
            if expected.runs > 1:
                leaves[number] = separate_frames(expected, write.length, self.envs, source)
        return write

    def unpack(self, bytes packed not None):
        """Undo `Write.pack`."""
        cdef Py_ssize_t number, size
        length, rest = divmod(len(packed), self.envs * sum(self.sizes))
        if rest:
            raise ValueError(f"A packed write of {len(packed)} bytes does not fit this buffer's layout.")
        cdef Write write = self.new_write([packed], length)
        cdef const uint8_t* data = <uint8_t*>PyBytes_AS_STRING(packed)
        for number in range(self.count):
            size = self.expected[number].nbytes
            write.inputs[number].data = data
            write.inputs[number].time_stride, write.inputs[number].env_stride = self.envs * size, size
            data += write.length * self.envs * size
        return write

    cdef Write new_write(self, list leaves, Py_ssize_t length):
        cdef Write write = Write.__new__(Write)
        write.checker, write.leaves, write.length = self, leaves, length
        write.inputs = <Input*>PyMem_Malloc(self.count * sizeof(Input))
        if write.inputs == NULL:
            raise MemoryError
        return write

    cdef object conform(self, Py_ssize_t number, object leaf, Py_ssize_t length):
        cdef bint extending = length != NO_TIME_AXIS
        lead = (length, *self.env_axis) if extending else self.env_axis
        return conform(self.fields[number], leaf, lead, "" if number == self.count - 1 else self.hints[extending])


cdef inline bint take_array(
    cnp.ndarray array, const Expected* expected, Py_ssize_t length, Py_ssize_t envs, Input* source
) except -1:
    """Point `source` at an array if it is as expected. `envs` is 0 if it has no env axis."""
    cdef int axis, lead = (length != NO_TIME_AXIS) + (envs != 0)
    cdef cnp.npy_intp* shape = cnp.PyArray_DIMS(array)
    cdef cnp.npy_intp* strides = cnp.PyArray_STRIDES(array)
    if cnp.PyArray_NDIM(array) != lead + expected.ndim:
        return False
    if <PyObject*>cnp.PyArray_DESCR(array) != expected.dtype and array.dtype != <object>expected.dtype:
        return False
    if (length != NO_TIME_AXIS and shape[0] != length) or (envs and shape[lead - 1] != envs):
        return False
    cdef Py_ssize_t contiguous = cnp.PyArray_ITEMSIZE(array)
    cdef bint is_empty = expected.nbytes == 0 or length == 0
    for axis in range(expected.ndim - 1, -1, -1):
        if shape[lead + axis] != expected.shape[axis]:
            return False
        if strides[lead + axis] != contiguous and expected.shape[axis] > 1 and not is_empty:
            return False
        contiguous *= expected.shape[axis]
    source.data = <uint8_t*>cnp.PyArray_DATA(array)
    source.time_stride = strides[0] if length != NO_TIME_AXIS and not is_empty else 0
    source.env_stride = strides[lead - 1] if envs and not is_empty else 0
    return True


cdef inline bint take_scalar(object leaf, const Expected* expected, Scalar* scalar) except -1:
    """Store a Python or NumPy number in `scalar`, if the field certainly takes it."""
    cdef double real
    cdef int64_t whole
    cdef int overflow
    cdef cnp.dtype dtype = <cnp.dtype>expected.dtype
    if type(leaf) is bool and expected.type_number == cnp.NPY_BOOL:
        scalar.flag = leaf is True
    elif (type(leaf) is float or type(leaf) is float64) and expected.type_number == cnp.NPY_FLOAT32:
        real = PyFloat_AS_DOUBLE(leaf)
        if not -FLT_MAX <= real <= FLT_MAX:
            return False
        scalar.float32 = <float>real
    elif type(leaf) is float and expected.type_number == cnp.NPY_FLOAT64:
        scalar.float64 = PyFloat_AS_DOUBLE(leaf)
    elif type(leaf) is int:
        whole = PyLong_AsLongLongAndOverflow(leaf, &overflow)
        if overflow:
            return False
        if expected.type_number == cnp.NPY_INT64:
            scalar.int64 = whole
        elif expected.type_number == cnp.NPY_INT32 and INT32_MIN <= whole <= INT32_MAX:
            scalar.int32 = <int>whole
        elif expected.type_number == cnp.NPY_FLOAT32:
            scalar.float32 = <float>whole
        else:
            return False
    elif Py_TYPE(leaf) == dtype.typeobj and expected.type_number <= cnp.NPY_FLOAT64:
        cnp.PyArray_ScalarAsCtype(leaf, scalar)
    else:
        return False
    return True


cdef object separate_frames(const Expected* expected, Py_ssize_t length, Py_ssize_t envs, Input* source):
    """Point `source` at a copy of its stacks in which each frame is in one piece. Return that copy."""
    cdef Py_ssize_t time, env, part, frame_bytes = expected.nbytes // expected.parts
    cdef Py_ssize_t run_bytes = frame_bytes // expected.runs
    cdef cnp.ndarray separated = new_vector(length * envs * expected.nbytes, cnp.NPY_UINT8)
    cdef uint8_t* target = <uint8_t*>cnp.PyArray_DATA(separated)
    cdef const uint8_t* stack
    for time in range(length):
        for env in range(envs):
            stack = entry_of(source, time, env)
            if expected.parts == 4 and run_bytes == 1:
                separate_four(target, stack, frame_bytes)
            else:
                for part in range(expected.parts):
                    copy_runs(
                        target + part * frame_bytes,
                        run_bytes,
                        stack + part * run_bytes,
                        expected.parts * run_bytes,
                        expected.runs,
                        run_bytes,
                    )
            target += expected.nbytes
    source.data = <uint8_t*>cnp.PyArray_DATA(separated)
    source.time_stride, source.env_stride = envs * expected.nbytes, expected.nbytes
    return separated
