"""The store, and all that changes it: appending, cutting, overwriting and clearing."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t
from libc.string cimport memchr, memcmp, memcpy

import numpy as np

from replaybank.core.ids import env_shift, first_ids
from replaybank.core.memory import require_memory

from replaybank.host.native.arrays cimport data_of, int64s
from replaybank.host.native.bytes cimport copy
from replaybank.host.store.checker cimport Checker, Input, Write, entry_of
from replaybank.host.store.frames cimport NO_ANCHOR, Frames, Observation, Stack, Wholes, entry_at, frame_at, release
from replaybank.host.store.ring cimport (
    CUT,
    FOREIGN,
    Anchors,
    Cursor,
    Header,
    Ring,
    anchors_of,
    env_of,
    header_of,
    row_at,
    row_of,
    slot_after,
)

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

        self.ring.rows = <uint8_t*>data_of(self.rows, cnp.NPY_UINT8, envs * span * width)
        self.ring.cursors = <Cursor*>data_of(self.cursors.view(np.uint8), cnp.NPY_UINT8, envs * sizeof(Cursor))
        self.ring.envs, self.ring.slots, self.ring.span, self.ring.env_shift = envs, config.slots, span, env_shift(envs)
        if width < NARROW_ROW_BYTES and not storage.on_disk:
            self.ring.env_stride, self.ring.slot_stride = width, envs * width
        else:
            self.ring.env_stride, self.ring.slot_stride = span * width, width

        self.field_count, self.flag_count = len(row_format.offsets), len(row_format.flags)
        self.fields = <Place*>PyMem_Calloc(self.field_count + self.flag_count + 1, sizeof(Place))
        if self.fields == NULL:
            raise MemoryError
        self.flags = self.fields + self.field_count
        for place, (number, offset) in enumerate([*row_format.offsets.items(), *row_format.flags.items()]):
            self.fields[<Py_ssize_t>place] = Place(number, offset, row_format.fields[number].nbytes)
        if storage.on_disk and row_format.depth:
            # Disk space is promised up front, so reserve what episodes of 16 stacks' length need.
            self.frames.grow(envs * (config.slots // (16 * row_format.depth) + 4))

    def __dealloc__(self):
        PyMem_Free(self.fields)

    @property
    def nbytes(self):
        return self.rows.nbytes + self.cursors.nbytes + self.frames.nbytes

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
        # A step can need an entry for `obs` and, if it is stacked, one for `next_obs`.
        cdef Py_ssize_t time, needed = write.checker.envs * min(self.frames.depth, 2)
        self.begin_change()
        for time in range(write.length):
            while self.frames.wholes.free_count < needed:
                self.make_room(needed)
            self.append_entries(write, time, first_env)
        return 0

    cdef int make_room(self, Py_ssize_t needed) except -1:
        """Grow the room for whole observations by a quarter, but not past what the slots could ever use."""
        cdef Wholes* wholes = &self.frames.wholes
        cdef int64_t most = self.ring.envs * (self.ring.slots + 1) * min(self.frames.depth, 2)
        entries = max(needed - wholes.free_count, min(wholes.count // 4 + 2 * self.ring.envs + 2, most - wholes.count))
        if not self.storage.on_disk:
            require_memory(self.nbytes + <object>entries * wholes.entry_bytes)
        self.frames.grow(entries)
        return 0

    cdef void append_entries(self, Write write, Py_ssize_t time, Py_ssize_t first_env) noexcept:
        """Store the entries of one row of time."""
        # Local copies, which the compiler need not read again after every byte that is written.
        cdef Ring ring = self.ring
        cdef const Input* inputs = write.inputs
        cdef const Input* mask = &inputs[write.checker.count - 1]
        cdef const Place* fields = self.fields
        cdef Py_ssize_t field_count = self.field_count, flag_count = self.flag_count
        cdef Frames frames = self.frames
        cdef Py_ssize_t entry, i, added = 0, grown = 0
        cdef Cursor* cursor
        cdef uint8_t* row
        cdef uint8_t flags
        for entry in range(write.checker.envs):
            if not entry_of(mask, time, entry)[0]:
                continue
            cursor = &ring.cursors[first_env + entry]
            row = row_at(&ring, first_env + entry, cursor.slot)
            if frames.depth:
                self.noticed_cuts += write_frames(&ring, frames, first_env + entry, inputs, time, entry)
            if flag_count:
                flags = 0
                for i in range(field_count, field_count + flag_count):
                    if all_true(entry_of(&inputs[fields[i].number], time, entry), fields[i].nbytes):
                        flags |= <uint8_t>fields[i].offset
                (<Header*>row).since, (<Header*>row).flags = cursor.next_since, flags
                cursor.next_since = 0 if flags else cursor.next_since + (cursor.next_since < INT32_MAX)
            for i in range(field_count):
                copy(row + fields[i].offset, entry_of(&inputs[fields[i].number], time, entry), fields[i].nbytes)
            cursor.head, cursor.slot, added = cursor.head + 1, slot_after(&ring, cursor.slot, 1), added + 1
            if cursor.size < ring.slots:
                cursor.size, grown = cursor.size + 1, grown + 1
        self.num_added += added
        self.size += grown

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
        places = [(offsets[number], sizes[number], array.tobytes()) for number, array in values.items()]
        if any([len(data) != count * size for _, size, data in places]):
            raise SystemError("An update was given with values of the wrong size.")
        self.begin_change()
        for offset, nbytes, data in places:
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


cdef inline bint all_true(const uint8_t* flags, Py_ssize_t count) noexcept nogil:
    return flags[0] and memchr(flags, 0, count) == NULL


cdef inline bint end_episode(const Ring* ring, int64_t env) noexcept nogil:
    """Put a cut after an env's newest step. Return False if its episode had ended already."""
    cdef Cursor* cursor = &ring.cursors[env]
    cdef bint running = cursor.next_since > 0 and cursor.size > 0
    if running:
        header_of(ring, env, cursor.head - 1).flags = CUT
    cursor.next_since = 0
    return running


cdef inline bint write_frames(
    const Ring* ring, Frames frames, int64_t env, const Input* inputs, Py_ssize_t time, Py_ssize_t entry
) noexcept:
    """Store the observations of an env's next step. Return whether its `obs` showed a cut that no flag had."""
    cdef Cursor* cursor = &ring.cursors[env]
    cdef Wholes* wholes = &frames.wholes
    cdef uint8_t* row = row_at(ring, env, cursor.slot)
    cdef Observation previous = Observation(env, cursor.slot, cursor.anchor, cursor.age)
    cdef bint follows = cursor.size > 0  # `obs` is the previous step's `next_obs`.
    cdef bint shifts = True  # `next_obs` is `obs` moved on by one frame.
    cdef bint noticed = False
    cdef const Stack* stack
    cdef const uint8_t* obs
    cdef const uint8_t* next_obs
    cdef Py_ssize_t i, part, size, older

    for i in range(frames.stack_count):
        stack = &frames.stacks[i]
        obs, next_obs = entry_of(&inputs[stack.obs], time, entry), entry_of(&inputs[stack.next_obs], time, entry)
        size = stack.frame_bytes
        older = (stack.parts - 1) * size
        for part in range(stack.parts):
            follows = follows and memcmp(frame_at(ring, wholes, stack, previous, part), obs + part * size, size) == 0
        shifts = shifts and (older == 0 or memcmp(obs + size, next_obs, older) == 0)
        copy(row + stack.offset, next_obs + older, size)

    cdef int32_t anchor = cursor.anchor, age = cursor.age
    if not follows:
        noticed = end_episode(ring, env)
        anchor, age = keep_whole(frames, inputs, time, entry, False), 0
    anchors_of(row).obs, (<Header*>row).age = anchor, age
    if not shifts:
        anchor, age = keep_whole(frames, inputs, time, entry, True), 0
    elif age + 1 < frames.depth:
        age += 1
    else:
        anchor, age = NO_ANCHOR, frames.depth
    anchors_of(row).next_obs, cursor.anchor, cursor.age = anchor, anchor, age

    if cursor.size == ring.slots:
        release_oldest(ring, wholes, env, slot_after(ring, cursor.slot, frames.depth))
    return noticed


cdef int32_t keep_whole(Frames frames, const Input* inputs, Py_ssize_t time, Py_ssize_t entry, bint is_next) noexcept:
    """Copy an entry's `obs` or `next_obs` to a free entry for whole observations, and return that."""
    cdef const Stack* stack
    cdef Py_ssize_t i
    frames.wholes.free_count -= 1
    cdef int32_t anchor = frames.wholes.free[frames.wholes.free_count]
    for i in range(frames.stack_count):
        stack = &frames.stacks[i]
        memcpy(
            entry_at(&frames.wholes, anchor) + stack.whole_offset,
            entry_of(&inputs[stack.next_obs if is_next else stack.obs], time, entry),
            stack.parts * stack.frame_bytes,
        )
    return anchor


cdef inline void release_oldest(const Ring* ring, Wholes* wholes, int64_t env, int64_t slot) noexcept nogil:
    """Free the anchors that only the leaving step in `slot` has. An anchor's users are consecutive and leave in order."""
    cdef Anchors leaving = anchors_of(row_at(ring, env, slot))[0]
    if leaving.obs != NO_ANCHOR and leaving.obs != leaving.next_obs:
        release(wholes, leaving.obs)
    if leaving.next_obs != NO_ANCHOR:
        if leaving.next_obs != anchors_of(row_at(ring, env, slot_after(ring, slot, 1))).obs:
            release(wholes, leaving.next_obs)
