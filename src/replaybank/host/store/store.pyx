"""The store, and the calls that change it: appending, cutting, overwriting and clearing."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t, uint8_t

import numpy as np

from replaybank.core.ids import env_shift, first_ids
from replaybank.core.memory import require_memory

from replaybank.host.native.arrays cimport data_of, int64s
from replaybank.host.native.bytes cimport copy
from replaybank.host.store.append cimport BLOCK, Added, Place, append_block, end_episode
from replaybank.host.store.checker cimport Checker, Write, entry_of
from replaybank.host.store.compression.writer cimport LogWriter
from replaybank.host.store.frames cimport Frames, Wholes
from replaybank.host.store.ring cimport FOREIGN, Cursor, env_of, row_of

cnp.import_array()

CURSOR = np.dtype(
    [("head", "i8"), ("size", "i4"), ("next_since", "i4"), ("slot", "i8"), ("anchor", "i4"), ("age", "i4")]
)

# Rows narrower than this lie time first, so that an `add` of many envs writes one block of memory. Wider ones, and
# those in files, lie env after env, so that a stack or a window is read from one block.
cdef Py_ssize_t NARROW_ROW_BYTES = 512


@cython.final
cdef class Store:
    """A ring of rows for each env, in the arrays that `storage` gives. One thread at a time may use it.

    Attributes:
        size: How many steps are stored, over all envs.
        num_added: How many ever were.
        noticed_cuts: How many of those did not follow from the step before, with no flag between.
        logs: The `FrameLog` of each compressed field, by its number.
        cursors: The envs' write positions, as `CURSOR`s.
        changes: One int64 in `storage`, which goes up before any change of the rows.
        own_changes: The same count in this process's memory, where a fork keeps it as it was.
        read_only: Set in a forked process, whose parent owns the files.
    """

    def __cinit__(self, config, row_format, storage):
        self.config, self.row_format, self.layout, self.storage = config, row_format, row_format.layout, storage
        envs, span, width = config.envs, config.slots + row_format.depth, row_format.width
        self.rows = storage.allocate("rows", envs * span * width)
        self.changes = storage.allocate("changes", 8).view(np.int64)
        self.change_count = int64s(self.changes, 1)
        self.cursors = np.zeros(envs, CURSOR)
        self.cursors["head"] = first_ids(envs)
        self.checker = Checker(config, row_format)
        self.frames = Frames(row_format, storage, envs * config.slots)
        self.log_writers = [LogWriter(number, row_format, config, storage) for number in row_format.compressed]
        self.logs = {number: writer.log for number, writer in zip(row_format.compressed, self.log_writers)}

        self.ring.rows = <uint8_t*>data_of(self.rows, cnp.NPY_UINT8, envs * span * width)
        self.ring.cursors = <Cursor*>data_of(self.cursors.view(np.uint8), cnp.NPY_UINT8, envs * sizeof(Cursor))
        self.ring.envs, self.ring.slots, self.ring.span, self.ring.env_shift = envs, config.slots, span, env_shift(envs)
        if width < NARROW_ROW_BYTES and not storage.on_disk:
            self.ring.env_stride, self.ring.slot_stride = width, envs * width
        else:
            self.ring.env_stride, self.ring.slot_stride = span * width, width

        self.places.field_count, self.places.flag_count = len(row_format.offsets), len(row_format.flags)
        self.places.fields = <Place*>PyMem_Calloc(self.places.field_count + self.places.flag_count, sizeof(Place))
        if self.places.fields == NULL:
            raise MemoryError
        self.places.flags = self.places.fields + self.places.field_count
        fields = row_format.stored_layout.fields + row_format.fields[len(self.layout.fields) :]
        for place, (number, offset) in enumerate([*row_format.offsets.items(), *row_format.flags.items()]):
            self.places.fields[<Py_ssize_t>place] = Place(number, offset, fields[number].nbytes)
        if storage.on_disk and row_format.depth:
            # Disk space is promised up front, so reserve what episodes of 16 stacks' length need.
            self.frames.grow(envs * (config.slots // (16 * row_format.depth) + 4))

    def __dealloc__(self):
        PyMem_Free(self.places.fields)

    @property
    def nbytes(self):
        return sum([part.nbytes for part in (self.rows, self.cursors, self.frames, *self.log_writers)])

    def first_foreign(self, cnp.ndarray ids):
        """Return the flat position of the first id that was never given out, or -1."""
        cdef int64_t* steps = int64s(ids)
        cdef Py_ssize_t i
        for i in range(cnp.PyArray_SIZE(ids)):
            if env_of(&self.ring, steps[i]) == FOREIGN:
                return i
        return -1

    cpdef int begin_change(self) except -1:
        """Refuse a change if the store is read-only. Otherwise let forked readers of its files know of it."""
        if self.read_only:
            raise RuntimeError("A forked process may read its parent's memory-mapped buffer, but not change it.")
        self.own_changes += 1
        self.change_count[0] = self.own_changes
        return 0

    cpdef int append(self, Write write, Py_ssize_t first_env=0) except -1:
        """Store a checked write, in the envs from `first_env` on.

        If the room for whole observations cannot grow, this raises between two rows of time. So an `add` is stored
        for all envs or for none.
        """
        if write is None or not 0 <= first_env <= self.ring.envs - write.checker.envs:
            raise SystemError("A write was given for envs that the store does not have.")
        if write.checker is not self.checker and write.checker.sizes != self.checker.sizes:
            raise SystemError("A write was checked for another layout than the store's.")
        self.begin_change()
        if write.length > 1 and write.checker.envs == 1 and self.frames.depth <= 1 and not self.log_writers:
            return self.append_along_time(write, first_env)
        # A step can need an entry for `obs` and, if it is stacked, one for `next_obs`.
        cdef Py_ssize_t time, start, stop, envs = write.checker.envs, needed = envs * min(self.frames.depth, 2)
        cdef Write row
        for time in range(write.length):
            while self.frames.wholes.free_count < needed:
                self.make_room(needed)
            row, start = self.with_handles(write, time, first_env) if self.log_writers else write, 0
            while start < envs:
                stop = min(start + <Py_ssize_t>BLOCK, envs)
                self.count(append_block(&self.ring, self.frames, &self.places, row, time, start, stop, first_env, 1))
                start = stop
        return 0

    cdef int append_along_time(self, Write write, Py_ssize_t env) except -1:
        """Store a long write of one env, as from a dataset, in blocks of consecutive steps."""
        cdef Write turned = write.checker.new_write(1)  # With the time axis in the place of the env axis.
        cdef Py_ssize_t number, stop, start = 0
        for number in range(write.count):
            turned.inputs[number] = write.inputs[number]
            turned.inputs[number].env_stride = write.inputs[number].time_stride
        while start < write.length:
            stop = min(start + min(<int64_t>BLOCK, self.ring.slots), write.length)
            if self.frames.depth:
                while self.frames.wholes.free_count < 1:
                    self.make_room(1)
                stop = min(stop, start + self.frames.wholes.free_count)
            self.count(append_block(&self.ring, self.frames, &self.places, turned, 0, start, stop, env, 0))
            start = stop
        return 0

    cdef void count(self, Added added) noexcept:
        self.num_added += added.steps
        self.size += added.growth
        self.noticed_cuts += added.noticed_cuts

    cdef Write with_handles(self, Write write, Py_ssize_t time, Py_ssize_t first_env):
        """Log the compressed fields of one row of time. Return that row as a write with their handles."""
        cdef Write row = write.checker.new_write(1)
        cdef LogWriter writer
        cdef Py_ssize_t number
        cdef bint grew = False
        for writer in self.log_writers:
            grew |= writer.prepare(&self.ring, self.frames, write, first_env)
        if grew and not self.storage.on_disk:
            require_memory(self.nbytes)
        for number in range(write.count):
            row.inputs[number] = write.inputs[number]
            row.inputs[number].data, row.inputs[number].time_stride = entry_of(&write.inputs[number], time, 0), 0
        for writer in self.log_writers:
            writer.put(&self.ring, self.frames, row, first_env)
        return row

    cdef int make_room(self, Py_ssize_t needed) except -1:
        """Grow the room for whole observations by a quarter, but not past what the slots could ever use."""
        cdef Wholes* wholes = &self.frames.wholes
        cdef int64_t most = self.ring.envs * (self.ring.slots + 1) * min(self.frames.depth, 2)
        entries = max(needed - wholes.free_count, min(wholes.count // 4 + 2 * self.ring.envs + 2, most - wholes.count))
        if not self.storage.on_disk:
            require_memory(self.nbytes + <object>entries * wholes.entry_bytes)
        self.frames.grow(entries)
        return 0

    def cut(self, cnp.ndarray mask, Py_ssize_t first_env=0):
        """End the episodes of the envs in a boolean mask, which begins at `first_env`."""
        cdef uint8_t* chosen = <uint8_t*>data_of(mask, cnp.NPY_BOOL)
        cdef Py_ssize_t entry
        if not 0 <= first_env <= self.ring.envs - cnp.PyArray_SIZE(mask):
            raise SystemError("A cut was given for envs that the store does not have.")
        self.begin_change()
        for entry in range(cnp.PyArray_SIZE(mask)):
            if chosen[entry]:
                end_episode(&self.ring, first_env + entry)

    def overwrite(self, cnp.ndarray ids, dict values not None):
        """Replace fields, given by their numbers, of the steps that are still stored. Of repeated ids the last wins."""
        cdef int64_t* steps = int64s(ids)
        cdef Py_ssize_t i, offset, nbytes, count = cnp.PyArray_SIZE(ids)
        cdef const uint8_t* source
        cdef int64_t env
        offsets, sizes = self.row_format.offsets, self.checker.sizes
        places = [(number, offsets[number], sizes[number], array.tobytes()) for number, array in values.items()]
        if any([len(data) != count * size for _, _, size, data in places]):
            raise SystemError("An update was given with values of the wrong size.")
        self.begin_change()
        for number, offset, _, data in places:  # The compressed fields go first, as only they can fail.
            if number in self.logs:
                handles = np.zeros(count, np.int64)
                for i in range(count):
                    env = env_of(&self.ring, steps[i])
                    if env >= 0:
                        copy(<uint8_t*>(int64s(handles) + i), row_of(&self.ring, env, steps[i]) + offset, 8)
                self.logs[number].overwrite(handles, data)
        for number, offset, nbytes, data in places:
            if number in self.logs:
                continue
            source = <bytes>data
            for i in range(count):
                env = env_of(&self.ring, steps[i])
                if env >= 0:
                    copy(row_of(&self.ring, env, steps[i]) + offset, source + i * nbytes, nbytes)

    def clear(self):
        """Forget every step. The ids count on, so that those given out stay stale."""
        cdef Py_ssize_t env
        self.begin_change()
        for env in range(self.ring.envs):
            self.ring.cursors[env].size = self.ring.cursors[env].next_since = 0
        self.size = 0
        self.frames.free_all()
