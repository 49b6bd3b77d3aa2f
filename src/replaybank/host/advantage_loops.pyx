"""The backward passes of GAE and V-trace over `[time, lanes]` arrays.

The inner loops run along lanes, and write to arrays on the stack, which no input can overlap. So compilers vectorise
them. A term is dropped by selection and never by a factor of zero, which would let a NaN through.
"""

cimport numpy as cnp
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from replaybank.host.native.arrays cimport data_of, new_like

cnp.import_array()

ctypedef fused real:
    float
    double


cdef enum:
    TILE = 512  # How many lanes go through time together.


cdef struct Series:
    Py_ssize_t length
    Py_ssize_t lanes
    const void* reward
    const void* value
    const void* next_value
    const void* ratio  # NULL for GAE.
    const uint8_t* terminated
    const uint8_t* truncated
    const uint8_t* mask  # May be NULL.
    void* advantage
    void* returns
    double gamma
    double trace_decay  # Lambda.
    double clip_rho
    double clip_c
    double clip_pg_rho


def backward_pass(list arrays not None, double gamma, double trace_decay, tuple clips=None):
    """Return advantages and returns, or None unless the arrays are contiguous and of one shape and the right dtypes.

    Args:
        arrays: `reward`, `value`, `next_value`, for V-trace the ratios, `terminated`, `truncated` and `mask`. The last
            two may be None.
        clips: For V-trace, the bounds on rho, c and the policy gradient's rho.
    """
    cdef Py_ssize_t i, numbers = 3 if clips is None else 4
    cdef void* data[7]
    if len(arrays) != numbers + 3 or type(arrays[1]) is not cnp.ndarray:
        return None
    cdef cnp.ndarray array, value = arrays[1]
    cdef int type_number = cnp.PyArray_TYPE(value)
    if cnp.PyArray_NDIM(value) == 0 or type_number not in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64):
        return None
    for i in range(numbers + 3):
        data[i] = NULL
        if arrays[i] is None and i > numbers:
            continue
        if type(arrays[i]) is not cnp.ndarray:
            return None
        array = arrays[i]
        if not (cnp.PyArray_ISCARRAY_RO(array) and cnp.PyArray_SAMESHAPE(array, value)):
            return None
        if cnp.PyArray_TYPE(array) != (type_number if i < numbers else cnp.NPY_BOOL):
            return None
        data[i] = cnp.PyArray_DATA(array)

    advantage, returns = new_like(value, type_number), new_like(value, type_number)
    cdef Series series
    series.length = cnp.PyArray_DIM(value, 0)
    series.lanes = cnp.PyArray_SIZE(value) // max(series.length, 1)
    series.reward, series.value, series.next_value = data[0], data[1], data[2]
    series.ratio = NULL if clips is None else data[3]
    series.terminated, series.mask = <uint8_t*>data[numbers], <uint8_t*>data[numbers + 2]
    series.truncated = <uint8_t*>(data[numbers + 1] if data[numbers + 1] else data[numbers])
    series.advantage, series.returns = data_of(advantage, type_number), data_of(returns, type_number)
    series.gamma, series.trace_decay = gamma, trace_decay
    series.clip_rho, series.clip_c, series.clip_pg_rho = clips or (0, 0, 0)
    cdef Py_ssize_t first = 0
    while first < series.lanes:
        if type_number == cnp.NPY_FLOAT32:
            run_tile(series, first, min(<Py_ssize_t>TILE, series.lanes - first), <float>0)
        else:
            run_tile(series, first, min(<Py_ssize_t>TILE, series.lanes - first), <double>0)
        first += TILE
    return advantage, returns


cdef void run_tile(Series series, Py_ssize_t first, Py_ssize_t count, real kind) noexcept nogil:
    """Make the pass for `count` lanes from `first`. `kind` is any number of the arrays' type."""
    cdef real trace[TILE]  # For each lane, the `total` of the next step in time.
    cdef real total[TILE]
    cdef real advantage[TILE]
    cdef real discount = <real>series.gamma, decay = <real>(series.gamma * series.trace_decay)
    cdef real clip_rho = <real>series.clip_rho, clip_c = <real>series.clip_c
    cdef real clip_pg_rho = <real>series.clip_pg_rho
    cdef real bootstrap, error, later, rho
    cdef uint8_t skipped
    cdef const uint8_t* mask
    cdef Py_ssize_t time, i, at
    cdef const real* reward
    cdef const real* value
    cdef const real* next_value
    cdef const uint8_t* terminated
    cdef const uint8_t* truncated
    cdef real* advantages
    cdef real* returns
    memset(trace, 0, count * sizeof(real))
    for time in range(series.length - 1, -1, -1):
        at = time * series.lanes + first
        reward, value, next_value = <real*>series.reward + at, <real*>series.value + at, <real*>series.next_value + at
        terminated, truncated = series.terminated + at, series.truncated + at
        advantages, returns = <real*>series.advantage + at, <real*>series.returns + at
        if series.ratio == NULL:
            for i in range(count):
                bootstrap, later = discount * next_value[i], decay * trace[i]
                error = reward[i] + unless(terminated[i], bootstrap) - value[i]
                total[i] = advantage[i] = error + unless(terminated[i] | truncated[i], later)
        else:
            for i in range(count):
                bootstrap, later, rho = discount * next_value[i], decay * trace[i], (<real*>series.ratio)[at + i]
                error = reward[i] + unless(terminated[i], bootstrap) - value[i]
                later = unless(terminated[i] | truncated[i], later)
                total[i] = capped(rho, clip_rho) * error + capped(rho, clip_c) * later
                advantage[i] = capped(rho, clip_pg_rho) * (error + later)
        if series.mask == NULL:
            for i in range(count):
                trace[i], advantages[i], returns[i] = total[i], advantage[i], total[i] + value[i]
        else:
            mask = series.mask + at
            for i in range(count):
                skipped = mask[i] == 0
                trace[i] = unless(skipped, total[i]) + unless(mask[i] | terminated[i] | truncated[i], trace[i])
                advantages[i], returns[i] = unless(skipped, advantage[i]), unless(skipped, total[i] + value[i])


cdef inline real unless(uint8_t flag, real number) noexcept nogil:
    """Return 0 if the flag is set, and else the number. Written as a conditional, it keeps GCC from vectorising."""
    cdef uint32_t narrow
    cdef uint64_t wide
    if real is float:
        memcpy(&narrow, &number, 4)
        narrow &= -<uint32_t>(flag == 0)
        memcpy(&number, &narrow, 4)
    else:
        memcpy(&wide, &number, 8)
        wide &= -<uint64_t>(flag == 0)
        memcpy(&number, &wide, 8)
    return number


cdef inline real capped(real ratio, real bound) noexcept nogil:
    return bound if ratio > bound else ratio  # A NaN ratio stays NaN.
