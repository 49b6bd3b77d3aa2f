"""From ages to ids and back. Only the write positions are read, and the caller holds the lock."""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint64_t

from replaybank.host.native.arrays cimport int64s, new_like
from replaybank.host.store.ring cimport NULL_ID, WriteHead, env_of
from replaybank.host.store.store cimport Store

cnp.import_array()


def ids_at_ages(Store store not None, cnp.ndarray ages, cnp.ndarray envs):
    """Return the id of each age, or null. `envs` is None for env 0."""
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ages)
    cdef const int64_t* age = int64s(ages)
    cdef const int64_t* env = NULL if envs is None else int64s(envs, count)
    cdef cnp.ndarray ids = new_like(ages, cnp.NPY_INT64)
    cdef int64_t* out = int64s(ids)
    cdef const WriteHead* cursor = store.ring.cursors
    for i in range(count):
        if env:
            if <uint64_t>env[i] >= <uint64_t>store.ring.envs:
                raise SystemError("An env is out of range.")
            cursor = &store.ring.cursors[env[i]]
        out[i] = cursor.head - 1 - age[i] if 0 <= age[i] < cursor.size else NULL_ID
    return ids


def ages_of_ids(Store store not None, cnp.ndarray ids):
    """Return the age of each id as int32, or -1 if its step is gone."""
    cdef const int64_t* steps = int64s(ids)
    cdef cnp.ndarray ages = new_like(ids, cnp.NPY_INT32)
    cdef int32_t* out = <int32_t*>cnp.PyArray_DATA(ages)
    cdef int64_t env
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(ids)):
        env = env_of(&store.ring, steps[i])
        out[i] = <int32_t>(store.ring.cursors[env].head - 1 - steps[i]) if env >= 0 else -1
    return ages
