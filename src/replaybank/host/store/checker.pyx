"""Checking a write, and finding the bytes of its arrays without copying them.

This file only recognises input that is already right. Anything else goes to `core.leaves.conform` or
`core.layout.Layout.split`, which have the rules and the error messages.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport Py_TYPE
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.float cimport FLT_MAX
from libc.stdint cimport INT32_MAX, INT32_MIN, int64_t, uint8_t

import numpy as np

from replaybank.core.layout import time_length
from replaybank.core.leaves import MASK, conform

from replaybank.host.native.arrays cimport int64s, new_vector, zeroed
from replaybank.host.native.bytes cimport copy, separate

cnp.import_array()


cdef enum:
    NO_TIME_AXIS = -1

cdef object ndarray = np.ndarray
cdef object float64 = np.float64


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Write:
    """A checked write: `length` entries for each of a checker's envs. It refers to the caller's arrays."""

    def __init__(self):
        raise TypeError("Only a Checker makes a Write.")

    def __dealloc__(self):
        cdef Py_ssize_t number
        for number in range(self.count):
            Py_XDECREF(self.leaves[number])
        PyMem_Free(self.inputs)

    def send_to(self, envs):
        """Name the env of each entry, by distinct int64 numbers that nobody changes. Return this write."""
        self.envs, self.env_array = int64s(envs, self.checker.envs), envs
        return self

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
    """Checks writes of a row format, with the `env_axis` and `hint` of a `Config` or a `ChosenEnvs`."""

    def __cinit__(self, axes, row_format):
        cdef Py_ssize_t number, axis
        self.layout = row_format.given_layout
        self.fields = (*self.layout.fields, *row_format.fields[len(self.layout.fields) :], MASK)
        self.env_axis, self.hints = axes.env_axis, (axes.hint(extending=False), axes.hint(extending=True))
        self.structure = Structure(self.layout.structure)
        self.count, self.sizes = len(self.fields), tuple([field.nbytes for field in self.fields])
        self.takes_done = len(row_format.fields) > len(self.layout.fields)
        self.envs, self.has_env_axis = axes.env_axis[0] if axes.env_axis else 1, len(axes.env_axis)
        self.kept = []
        self.expected = <Expected*>zeroed(self.kept, self.count * sizeof(Expected))
        for number, field in enumerate(self.fields):
            if len(field.shape) > 64:
                raise ValueError(f"{field.path}: expected at most 64 axes, got {len(field.shape)}.")
            self.expected[number].dtype = <PyObject*>field.dtype
            self.expected[number].type_number = field.dtype.num
            self.expected[number].ndim, self.expected[number].nbytes = len(field.shape), field.nbytes
            self.expected[number].takes_lone_false = field.role == "optional flag"
            for axis, length in enumerate(field.shape):
                self.expected[number].shape[axis] = length
        for number, (parts, runs) in row_format.given_stacks.items():
            self.expected[number].parts, self.expected[number].runs = parts, runs

    cpdef Write check(self, object tree, object done, object mask):
        """Check the arguments of an `add`."""
        cdef Write write = self.take_apart(tree, done, mask)
        self.find_bytes(write, NO_TIME_AXIS)
        return write

    cpdef Write check_leaves(self, list leaves, Py_ssize_t length=NO_TIME_AXIS):
        """Check arrays in the order of `fields`. With `length`, they lead with a time axis."""
        cdef Py_ssize_t number
        if len(leaves) != self.count or length < NO_TIME_AXIS:
            raise SystemError("A write was given with the wrong number of leaves.")
        cdef Write write = self.new_write(1 if length == NO_TIME_AXIS else length)
        for number in range(self.count):
            hold(write, number, leaves[number])
        self.find_bytes(write, length)
        return write

    def split(self, tree, done, mask):
        """Return the arguments of a write, unchecked, in the order of `fields`. Refuse another structure."""
        cdef Write write = self.take_apart(tree, done, mask)
        leaves = []
        for number in range(self.count):
            leaves.append(<object>write.leaves[number])
        return leaves

    cdef Write take_apart(self, object tree, object done, object mask):
        cdef Write write = self.new_write(1)
        if not self.structure.split(tree, write.leaves):
            for number, leaf in zip(range(len(self.layout.fields)), self.layout.split(tree), strict=True):
                hold(write, number, leaf)
        if self.takes_done:
            hold(write, self.count - 2, done)
        hold(write, self.count - 1, mask)
        return write

    def time_length(self, list leaves):
        """Return the length of the time axis of an `extend`."""
        first = leaves[0]
        if type(first) is ndarray and cnp.PyArray_NDIM(<cnp.ndarray>first):
            return cnp.PyArray_DIM(<cnp.ndarray>first, 0)
        return time_length(self.fields[0], first, self.hints[True])

    def arrays(self, list leaves, Py_ssize_t length=NO_TIME_AXIS):
        """Check what `split` returned, and return it as arrays of the stored dtypes. A mask of None is all True."""
        lead = self.env_axis if length == NO_TIME_AXIS else (length, *self.env_axis)
        arrays = []
        for number in range(self.count - 1):
            arrays.append(self.conform(number, leaves[number], length))
        mask = leaves[self.count - 1]
        arrays.append(np.ones(lead, bool) if mask is None else self.conform(self.count - 1, mask, length))
        return arrays

    cdef int find_bytes(self, Write write, Py_ssize_t length) except -1:
        """Check a write's leaves, and point its inputs at them or at converted copies."""
        cdef Py_ssize_t number, envs = self.envs if self.has_env_axis else 0
        cdef bint taken, has_axes = self.has_env_axis or length != NO_TIME_AXIS
        cdef Expected* expected
        cdef Input* source
        cdef PyObject* leaf
        for number in range(self.count):
            leaf, expected, source = write.leaves[number], &self.expected[number], &write.inputs[number]
            source.data, source.time_stride, source.env_stride = <uint8_t*>&source.scalar, 0, 0
            if <PyObject*>Py_TYPE(<object>leaf) == <PyObject*>ndarray:
                taken = take_array(<cnp.ndarray>leaf, expected, length, envs, source)
                if not taken and is_narrowed(<cnp.ndarray>leaf, expected):
                    array = cnp.PyArray_Cast(<cnp.ndarray>leaf, cnp.NPY_FLOAT32)
                    taken = take_array(array, expected, length, envs, source)
                    if taken:
                        hold(write, number, array)
            elif leaf == <PyObject*>None and number == self.count - 1:
                source.scalar.flag = taken = True
            elif <object>leaf is False and expected.takes_lone_false:
                source.scalar.flag, taken = False, True
            else:
                taken = not has_axes and expected.ndim == 0 and take_scalar(<object>leaf, expected, &source.scalar)
            if not taken:
                array = np.asarray(self.conform(number, <object>leaf, length), order="C")
                hold(write, number, array)
                if not take_array(array, expected, length, envs, source):
                    raise SystemError(f"{self.fields[number].path} changed while it was being checked.")
            if expected.runs > 1:
                hold(write, number, separate_frames(expected, write.length, self.envs, source))
        return 0

    def unpack(self, bytes packed not None):
        """Undo `Write.pack`."""
        cdef Py_ssize_t number, size
        length, rest = divmod(len(packed), self.envs * sum(self.sizes))
        if rest:
            raise ValueError(f"A packed write of {len(packed)} bytes does not fit this buffer's layout.")
        cdef Write write = self.new_write(length)
        hold(write, 0, packed)
        cdef const uint8_t* data = <uint8_t*>PyBytes_AS_STRING(packed)
        for number in range(self.count):
            size = self.expected[number].nbytes
            write.inputs[number].data = data
            write.inputs[number].time_stride, write.inputs[number].env_stride = self.envs * size, size
            data += write.length * self.envs * size
        return write

    cdef Write new_write(self, Py_ssize_t length):
        cdef Py_ssize_t number
        cdef Write write = Write.__new__(Write)
        write.inputs = <Input*>PyMem_Malloc(self.count * (sizeof(Input) + sizeof(PyObject*)))
        if write.inputs == NULL:
            raise MemoryError
        write.leaves = <PyObject**>(write.inputs + self.count)
        for number in range(self.count):
            write.leaves[number] = NULL
        write.checker, write.length, write.count = self, length, self.count
        return write

    cdef object conform(self, Py_ssize_t number, object leaf, Py_ssize_t length):
        cdef bint extending = length != NO_TIME_AXIS
        lead = (length, *self.env_axis) if extending else self.env_axis
        return conform(self.fields[number], leaf, lead, "" if number == self.count - 1 else self.hints[extending])


cdef inline void hold(Write write, Py_ssize_t number, object leaf) noexcept:
    """Make `leaf` one of a write's leaves, in place of what was there."""
    cdef PyObject* old = write.leaves[number]
    Py_INCREF(leaf)
    write.leaves[number] = <PyObject*>leaf
    Py_XDECREF(old)


cdef inline bint is_narrowed(cnp.ndarray array, const Expected* expected) noexcept:
    """Whether float64 came for float32, as a vector env's rewards do. `conform` would take longer than the `add`."""
    if cnp.PyArray_SIZE(array) > 1 << 20:  # `conform` checks the shape before it makes a large copy.
        return False
    return expected.type_number == cnp.NPY_FLOAT32 and cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64


cdef bint has_equal_dtype(cnp.ndarray array, const Expected* expected) except -1:
    """Compare dtypes by value. An unpickled array's, for example, is not NumPy's usual object."""
    return array.dtype == <object>expected.dtype


cdef inline bint take_array(
    cnp.ndarray array, const Expected* expected, Py_ssize_t length, Py_ssize_t envs, Input* source
) except -1:
    """Point `source` at an array if it is as expected. `envs` is 0 if it has no env axis."""
    cdef int axis, lead = (length != NO_TIME_AXIS) + (envs != 0)
    cdef cnp.npy_intp* shape = cnp.PyArray_DIMS(array)
    cdef cnp.npy_intp* strides = cnp.PyArray_STRIDES(array)
    if cnp.PyArray_NDIM(array) != lead + expected.ndim:
        return False
    if <PyObject*>cnp.PyArray_DESCR(array) != expected.dtype and not has_equal_dtype(array, expected):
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
    elif Py_TYPE(leaf) == (<cnp.dtype>expected.dtype).typeobj and expected.type_number <= cnp.NPY_FLOAT64:
        cnp.PyArray_ScalarAsCtype(leaf, scalar)
    else:
        return False
    return True


cdef object separate_frames(const Expected* expected, Py_ssize_t length, Py_ssize_t envs, Input* source):
    """Point `source` at a copy of its stacks in which each frame is in one piece. Return that copy."""
    cdef Py_ssize_t time, env, run_bytes = expected.nbytes // expected.parts // expected.runs
    cdef cnp.ndarray separated = new_vector(length * envs * expected.nbytes, cnp.NPY_UINT8)
    cdef uint8_t* target = <uint8_t*>cnp.PyArray_DATA(separated)
    for time in range(length):
        for env in range(envs):
            separate(target, entry_of(source, time, env), expected.parts, expected.runs, run_bytes)
            target += expected.nbytes
    source.data = <uint8_t*>cnp.PyArray_DATA(separated)
    source.time_stride, source.env_stride = envs * expected.nbytes, expected.nbytes
    return separated
