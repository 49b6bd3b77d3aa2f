"""Replacing fields of stored steps. Whatever stops that, each step has all its new values or none."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

import numpy as np

from replaybank.host.native.arrays cimport data_of, int64s, new_vector
from replaybank.host.native.bytes cimport copy
from replaybank.host.store.compression.frame_log cimport FrameLog
from replaybank.host.store.journal cimport NO_CHANGE, note, note_overwrite
from replaybank.host.store.ring cimport ENDS, Header, env_of, header_of, row_of
from replaybank.host.store.store cimport Store

cnp.import_array()

FLAGS = -1
"""Stands among the numbers of fields for the flags in a row's header."""


cdef struct Replacement:  # The new values of one field that is not compressed.
    Py_ssize_t offset
    Py_ssize_t nbytes
    const uint8_t* values
    const cnp.npy_intp* strides  # Of the axes that the values share with the ids.


def flags_and_inner(Store store not None, cnp.ndarray ids not None):
    """Return the flags of steps, and which have a later step in their episode. Both are 0 for a step that is gone."""
    flag_array, inner_array = np.zeros((<object>ids).shape, np.uint8), np.zeros((<object>ids).shape, bool)
    cdef uint8_t* flags = <uint8_t*>data_of(flag_array, cnp.NPY_UINT8)
    cdef uint8_t* inner = <uint8_t*>data_of(inner_array, cnp.NPY_BOOL)
    cdef int64_t* steps = int64s(ids)
    cdef int64_t env
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(ids) if store.routes.flag_count else 0):
        env = env_of(&store.ring, steps[i])
        if env >= 0:
            flags[i] = header_of(&store.ring, env, steps[i]).flags
            inner[i] = not flags[i] and steps[i] < store.ring.cursors[env].head - 1
    return flag_array, inner_array


def overwrite(Store store not None, cnp.ndarray ids not None, dict values not None, int64_t changes):
    """Replace fields, given by their numbers, of the steps that are still stored. Of repeated ids the last wins.

    `changes` is the store's `own_changes` from before the caller looked at its rows.

    All that can fail comes first: compressing anew the groups of frames that change, beside the old ones. After that
    nothing allocates or runs Python code, so neither an error nor Ctrl-C comes between two fields.
    """
    cdef int64_t* steps = int64s(ids)
    cdef Py_ssize_t i, plain_count = 0, locked = 0
    cdef list arrays = [], compressed = [], logs = [], rewritten = []
    table = new_vector(len(values) * sizeof(Replacement), cnp.NPY_UINT8)
    cdef Replacement* plain = <Replacement*>data_of(table, cnp.NPY_UINT8)
    cdef cnp.ndarray array
    offsets, sizes = store.row_format.offsets, store.checker.sizes
    cdef Header header
    cdef bint sets_flags = FLAGS in values
    if sets_flags and store.routes.flag_count:
        offsets, sizes = offsets | {FLAGS: &header.flags - <uint8_t*>&header}, dict(enumerate(sizes)) | {FLAGS: 1}
    elif sets_flags:
        raise SystemError("Items have no flags.")
    for number in values:
        if number in store.logs:
            compressed.append(number)
            logs.append(store.logs[number])
            rewritten.append([])
        else:
            array = with_whole_entries(values[number], ids, sizes[number])
            arrays.append(array)
            plain[plain_count] = Replacement(
                offsets[number], sizes[number], <uint8_t*>cnp.PyArray_DATA(array), cnp.PyArray_STRIDES(array)
            )
            plain_count += 1
    store.begin_change()
    try:
        for i, number in enumerate(compressed):
            (<FrameLog?>logs[i]).lock.acquire()
            locked += 1
            (<FrameLog>logs[i]).rewrite(handles_of(store, ids, offsets[number]), values[number], rewritten[i])
        if store.own_changes != changes + 1:
            raise RuntimeError("A signal handler changed the buffer during this update, which has changed nothing.")
        for i in range(locked):
            (<FrameLog>logs[i]).swap(rewritten[i])
        if plain_count:
            overwrite_rows(store, ids, steps, plain, plain_count)
        if sets_flags:
            end_flagged_episodes(store, steps, cnp.PyArray_SIZE(ids))
    finally:
        for i in range(locked):
            (<FrameLog>logs[i]).lock.release()
        for i in range(locked):
            (<FrameLog>logs[i]).discard(rewritten[i])


cdef void end_flagged_episodes(Store store, const int64_t* steps, Py_ssize_t count) noexcept:
    """Have the next step of these steps' envs begin an episode if the newest ends one. After a kill, `mend` does it."""
    cdef Py_ssize_t i
    cdef int64_t env
    for i in range(count):
        env = env_of(&store.ring, steps[i])
        if env >= 0 and header_of(&store.ring, env, store.ring.cursors[env].head - 1).flags & ENDS:
            store.ring.cursors[env].next_since = 0


cdef cnp.ndarray with_whole_entries(cnp.ndarray values, cnp.ndarray ids, Py_ssize_t nbytes):
    """Return a view of values, or a copy if the bytes for one id do not lie together."""
    cdef cnp.ndarray own = values.view()  # No other thread can reshape it.
    cdef int axis, lead = cnp.PyArray_NDIM(ids)
    if (<object>own).shape[:lead] != (<object>ids).shape or cnp.PyArray_NBYTES(own) != cnp.PyArray_SIZE(ids) * nbytes:
        raise SystemError("An update was given with values of the wrong size.")
    cdef Py_ssize_t contiguous = cnp.PyArray_ITEMSIZE(own)
    for axis in range(cnp.PyArray_NDIM(own) - 1, lead - 1, -1):
        if cnp.PyArray_STRIDE(own, axis) != contiguous and cnp.PyArray_DIM(own, axis) > 1:
            return own.copy()
        contiguous *= cnp.PyArray_DIM(own, axis)
    return own


cdef cnp.ndarray handles_of(Store store, cnp.ndarray ids, Py_ssize_t offset):
    """Return the flat handles of a compressed field, 0 for a step that is gone."""
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
    cdef cnp.ndarray found = np.zeros(count, np.int64)
    cdef int64_t* steps = int64s(ids)
    cdef int64_t* handles = int64s(found)
    cdef int64_t env
    for i in range(count):
        env = env_of(&store.ring, steps[i])
        if env >= 0:
            memcpy(handles + i, row_of(&store.ring, env, steps[i]) + offset, 8)
    return found


cdef void overwrite_rows(
    Store store, cnp.ndarray ids, const int64_t* steps, const Replacement* fields, Py_ssize_t field_count
) noexcept:
    """Copy row by row, so that the journal of a shared store can undo the one row that a kill leaves half done."""
    cdef Py_ssize_t i, j, rest, first = fields[0].offset, stop = 0
    cdef int axis, lead = cnp.PyArray_NDIM(ids)
    cdef const uint8_t* source
    cdef uint8_t* row
    cdef int64_t env
    for j in range(field_count):
        first, stop = min(first, fields[j].offset), max(stop, fields[j].offset + fields[j].nbytes)
    for i in range(cnp.PyArray_SIZE(ids)):
        env = env_of(&store.ring, steps[i])
        if env >= 0:
            row = row_of(&store.ring, env, steps[i])
            note_overwrite(store.journal, &store.ring, row + first, stop - first)
            for j in range(field_count):
                source, rest = fields[j].values, i
                for axis in range(lead - 1, 0, -1):
                    source += rest % cnp.PyArray_DIM(ids, axis) * fields[j].strides[axis]
                    rest //= cnp.PyArray_DIM(ids, axis)
                source += rest * fields[j].strides[0] if lead else 0
                copy(row + fields[j].offset, source, fields[j].nbytes)
            note(store.journal, NO_CHANGE)
