"""Turning a write's frames into handles, just before the store takes each row of time."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcmp, memcpy

import numpy as np

from replaybank.host.native.arrays cimport data_of, int64s, zeroed
from replaybank.host.store.checker cimport Input, Write, entry_of, env_for, is_written
from replaybank.host.store.frames cimport Frames, Observation, frame_at, newest_next_obs
from replaybank.host.store.ring cimport Ring, oldest

cnp.import_array()


@cython.final
cdef class LogWriter:
    """Writes the compressed field `number` of a row format. For a leaf of `obs`, it writes that of `next_obs` too.

    A frame gets a new handle just where the store would have to keep a new frame. So handles follow from one step to
    the next, and break off, exactly as the frames do.
    """

    def __cinit__(self, Py_ssize_t number, row_format, config, storage):
        self.number, self.next_number, self.leaf_number = number, -1, -1
        for position, leaf in enumerate(row_format.observations):
            if leaf.obs == number:
                self.next_number, self.leaf_number = leaf.next_obs, position
        field = row_format.fields[number]
        self.log = FrameLog(field, *row_format.given_stacks.get(number, (1, 1)), config, storage)
        self.kept = []
        self.handles = <int64_t*>zeroed(self.kept, 2 * 8 * config.envs * self.log.parts)
        self.last = <uint8_t*>zeroed(self.kept, config.envs * field.nbytes * (self.next_number >= 0))
        self.knows_last = <uint8_t*>zeroed(self.kept, config.envs)

    @property
    def nbytes(self):
        return self.log.nbytes + sum(array.nbytes for array in self.kept)

    cdef void copy_newest_handles(self, const Ring* ring, Frames frames, int64_t env, int64_t* out) noexcept:
        cdef Observation newest = newest_next_obs(ring, env)
        cdef Py_ssize_t part
        for part in range(self.log.parts):
            memcpy(out + part, frame_at(ring, &frames.wholes, &frames.leaves[self.leaf_number], newest, part), 8)

    cdef int prepare(self, const Ring* ring, Frames frames, Write write, Py_ssize_t first_env) except -1:
        """Do all that can fail before `put`."""
        cdef Py_ssize_t entry, env, size = self.log.parts * self.log.frame_bytes
        self.log.lock.acquire()
        try:
            for entry in range(write.checker.envs):
                env = env_for(write, first_env, entry)
                self.log.prepare(env, oldest(ring, env))
                if self.next_number >= 0 and ring.cursors[env].size and not self.knows_last[env]:
                    handles = np.empty(self.log.parts, np.int64)
                    self.copy_newest_handles(ring, frames, env, int64s(handles))
                    (newest,) = self.log.frames([handles])
                    memcpy(self.last + env * size, data_of(newest, cnp.NPY_UINT8, size), size)
                    self.knows_last[env] = True
        finally:
            self.log.lock.release()
        return 0

    cdef void put(self, const Ring* ring, Frames frames, Write row, Py_ssize_t first_env) noexcept:
        """Log the new frames of a write of one row of time, and point the write at their handles."""
        cdef Py_ssize_t entry, env, part, parts = self.log.parts, size = self.log.frame_bytes
        cdef int64_t* obs_handles
        cdef int64_t* next_handles
        cdef const uint8_t* obs
        cdef const uint8_t* next_obs
        cdef uint8_t* last
        cdef int64_t head
        cdef bint shifts
        for entry in range(row.checker.envs):
            if not is_written(row, 0, entry):
                continue
            env, obs = env_for(row, first_env, entry), entry_of(&row.inputs[self.number], 0, entry)
            head, obs_handles = ring.cursors[env].head, self.handles + entry * parts
            if self.next_number < 0:
                obs_handles[0] = self.log.put(env, obs, head)
                continue
            next_obs, next_handles = entry_of(&row.inputs[self.next_number], 0, entry), obs_handles + ring.envs * parts
            last = self.last + env * parts * size
            # A frame of `next_obs` can be shown by the `obs` of `parts` more steps.
            if ring.cursors[env].size and memcmp(last, obs, parts * size) == 0:
                self.copy_newest_handles(ring, frames, env, obs_handles)
            else:
                for part in range(parts):
                    obs_handles[part] = self.log.put(env, obs + part * size, head + parts)
            shifts = memcmp(obs + size, next_obs, (parts - 1) * size) == 0
            for part in range(parts):
                if shifts and part < parts - 1:
                    next_handles[part] = obs_handles[part + 1]
                else:
                    next_handles[part] = self.log.put(env, next_obs + part * size, head + parts)
            memcpy(last, next_obs, parts * size)
            self.knows_last[env] = True
        point_at(&row.inputs[self.number], self.handles, parts)
        if self.next_number >= 0:
            point_at(&row.inputs[self.next_number], self.handles + ring.envs * parts, parts)


cdef inline void point_at(Input* source, int64_t* handles, Py_ssize_t parts) noexcept:
    source.data, source.env_stride = <uint8_t*>handles, 8 * parts
