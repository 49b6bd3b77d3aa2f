"""The store, and the calls that change it: appending, cutting and clearing. See overwrite.pyx too."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport INT64_MAX, int64_t, uint8_t

import numpy as np

from replaybank.core.ids import env_shift, first_ids
from replaybank.core.memory import require_memory
from replaybank.host.store.chosen_envs import ChosenEnvs

from replaybank.host.native.arrays cimport data_of, int64s, keep, zeroed
from replaybank.host.native.ordering cimport fence, keep_order
from replaybank.host.store.append cimport (
    MOST_STEPS, ONE, One, Route, Steps, append_steps, choose, choose_along_time, end_episode
)
from replaybank.host.store.checker cimport Checker, Write, entry_of, env_for
from replaybank.host.store.compression.writer cimport LogWriter
from replaybank.host.store.frames cimport Frames, Room
from replaybank.host.store.journal cimport CLEARING, NO_CHANGE, Appended, Journal, note, note_append
from replaybank.host.store.ring cimport CUT, FOREIGN, PAUSED, WriteHead, env_of, header_of, is_paused

cnp.import_array()

CURSOR = np.dtype(
    [("head", "i8"), ("size", "i4"), ("next_since", "i4"), ("slot", "i8"), ("anchor", "i4"), ("age", "i4")]
)

# Rows narrower than this lie time first, so that an `add` of many envs writes one block of memory. Wider ones, and
# those in files, lie env after env, so that a stack or a window is read from one block.
cdef Py_ssize_t NARROW_ROW_BYTES = 512
cdef Py_ssize_t MOST_CHECKERS = 256
cdef Py_ssize_t CHECKED_BYTES = 1 << 20  # Memory for new rows is found for at least this many at a time.


def memory_fence():
    """Let other processes see this one's writes to memory before any that follow, and likewise for its reads."""
    fence()


@cython.final
cdef class Store:
    """A ring of rows for each env, in the arrays that `storage` gives. One thread at a time may use it.

    Attributes:
        logs: The `FrameLog` of each compressed field, by its number.
        cursors: The envs' write positions, as `CURSOR`s.
        changes: One int64 in `storage`, which goes up before any change of the rows.
        own_changes: A copy of that count in this process's memory. In a forked process it stays as it was at the fork.
        read_only: Why a change is refused, or None.
        copies_outdated: None, or a shared flag that the next change sets, to tell processes that have a copy.
        save_guard: None, or the `saving.guard.SaveGuard` that sets `saving`, one flag, and `save_limits`.
    """

    def __cinit__(self, config, row_format, storage):
        self.config, self.row_format, self.layout, self.storage = config, row_format, row_format.layout, storage
        envs, span, width = config.envs, config.slots + row_format.depth, row_format.width
        self.rows = storage.allocate("rows", envs * span * width)
        self.changes = storage.allocate("changes", 8).view(np.int64)
        self.change_count = int64s(self.changes, 1)
        self.cursors = storage.bookkeeping(envs * CURSOR.itemsize).view(CURSOR)
        if storage.is_new:
            self.cursors["head"] = first_ids(envs)
        counts = storage.bookkeeping(sizeof(Totals) + 16 * envs).view(np.int64)
        self.saving, self.save_limits = counts[3:4], counts[4 : 4 + envs]
        self.totals, self.limits = <Totals*>int64s(counts), int64s(self.save_limits, envs)
        self.extending = int64s(counts) + 4 + <Py_ssize_t>envs
        # The system gives private rows their memory only when they are first written. Others are reserved at once.
        self.unchecked_rows = 0 if storage.on_disk or storage.name is not None else envs * config.slots
        self.checked_rows = 0 if self.unchecked_rows else INT64_MAX
        self.kept = []
        if storage.name is not None:
            noted_bytes = max(width, envs * sizeof(Appended))
            self.journal = <Journal*>keep(self.kept, storage.bookkeeping(sizeof(Journal) + noted_bytes))
        self.checker, self.checkers = Checker(config, row_format), {}
        self.frames = Frames(row_format, storage, config)
        self.log_writers = [LogWriter(number, row_format, config, storage) for number in row_format.compressed]
        self.logs = {number: writer.log for number, writer in zip(row_format.compressed, self.log_writers)}

        self.ring.rows = <uint8_t*>data_of(self.rows, cnp.NPY_UINT8, envs * span * width)
        self.ring.cursors = <WriteHead*>data_of(self.cursors.view(np.uint8), cnp.NPY_UINT8, envs * sizeof(WriteHead))
        self.ring.envs, self.ring.slots, self.ring.span, self.ring.env_shift = envs, config.slots, span, env_shift(envs)
        if width < NARROW_ROW_BYTES and not storage.on_disk:
            self.ring.env_stride, self.ring.slot_stride = width, envs * width
        else:
            self.ring.env_stride, self.ring.slot_stride = span * width, width

        self.routes.field_count, self.routes.flag_count = len(row_format.offsets), len(row_format.flags)
        routes = [*row_format.offsets.items(), *row_format.flags.items()]
        self.routes.fields = <Route*>zeroed(self.kept, len(routes) * sizeof(Route))
        self.routes.flags = self.routes.fields + self.routes.field_count
        fields = row_format.stored_layout.fields + row_format.fields[len(self.layout.fields) :]
        for position, (number, offset) in enumerate(routes):
            self.routes.fields[<Py_ssize_t>position] = Route(number, offset, fields[number].nbytes)
        if storage.on_disk and storage.is_new and row_format.depth:
            # Disk space is promised up front, so reserve what episodes of 16 stacks' length need.
            self.frames.grow(min(envs * (config.slots // (16 * row_format.depth) + 4), self.frames.most_entries))

    @property
    def size(self):
        """How many steps are stored, over all envs."""
        return self.totals.size

    @property
    def num_added(self):
        """How many steps were ever added."""
        return self.totals.num_added

    @property
    def noticed_cuts(self):
        """How many steps had an `obs` that was not the previous `next_obs`, though no flag had ended the episode."""
        return self.totals.noticed_cuts

    @property
    def nbytes(self):
        compressed = sum(writer.nbytes for writer in self.log_writers)
        return self.rows.nbytes + self.cursors.nbytes + self.frames.nbytes + compressed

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
        if self.read_only is not None:
            raise RuntimeError(self.read_only)
        self.own_changes += 1
        self.change_count[0] = self.own_changes
        return 0 if self.copies_outdated is None else self.outdate_copies()

    cpdef int outdate_copies(self) except -1:
        """Set the `copies_outdated` flag, once. A change of priorities calls this in place of `begin_change`."""
        if self.copies_outdated is not None:
            self.copies_outdated[0], self.copies_outdated = True, None
        return 0

    cpdef Checker checker_for(self, tuple env_axis):
        """Return the checker of writes with `env=` that have these leading axes."""
        checker = self.checkers.get(env_axis)
        if checker is None:
            if len(self.checkers) >= MOST_CHECKERS:
                self.checkers.clear()
            checker = self.checkers[env_axis] = Checker(ChosenEnvs(env_axis), self.row_format)
        return <Checker>checker

    cdef int check_envs(self, Write write, Py_ssize_t first_env) except -1:
        cdef Py_ssize_t entry
        cdef bint fits = write is not None and 0 <= first_env <= self.ring.envs - write.checker.envs
        for entry in range(write.checker.envs if fits and write.envs != NULL else 0):
            fits &= 0 <= write.envs[entry] < self.ring.envs
        if not fits:
            raise SystemError("A write was given for envs that the store does not have.")
        return 0

    cdef int wait_for_save(self, Write write, Py_ssize_t first_env) except -1:
        """Wait while a write would push out steps that a background save still needs. This needs no lock."""
        cdef Py_ssize_t entry, env, envs = write.checker.envs
        self.check_envs(write, first_env)
        for entry in range(envs):
            env = env_for(write, first_env, entry)
            if self.ring.cursors[env].head + write.length - self.ring.slots > self.limits[env]:
                chosen = slice(first_env, first_env + envs) if write.envs == NULL else write.env_array
                self.save_guard.wait_to_write(chosen, write.length)
                break
        return 0

    cpdef int append(self, Write write, Py_ssize_t first_env=0) except -1:
        """Store a checked write, in the envs that it names, or else in those from `first_env` on.

        If memory or the disk runs out, this raises between two rows of time. So an `add` is stored for all envs or
        for none.
        """
        self.check_envs(write, first_env)
        if write.checker.layout is not self.layout and write.checker.sizes != self.checker.sizes:
            raise SystemError("A write was checked for another layout than the store's.")
        if self.totals.saving:
            self.wait_for_save(write, first_env)
        self.begin_change()
        if write.length * write.checker.envs > self.checked_rows:
            self.expect_steps(write.length * write.checker.envs, 0)
        if write.length > 1 and write.checker.envs == 1 and self.frames.depth <= 1:
            if self.journal == NULL and not self.log_writers:
                return self.append_along_time(write, env_for(write, first_env, 0))
        cdef Py_ssize_t time, needed = write.checker.envs * min(self.frames.depth, 2)
        for time in range(write.length):
            while self.frames.wholes.room.free_count < needed:
                self.make_room(needed)
            self.append_row(self.with_handles(write, time, first_env) if self.log_writers else write, time, first_env)
        return 0

    cpdef int extend(self, object piece_at, object places, Py_ssize_t first_env=0) except -1:
        """Append the write `piece_at(place)` for each place. All are parts of one write, to the same envs.

        If an error, Ctrl-C or a kill stops that, the part that was stored is cut. Otherwise the next steps of those
        envs would pass for the rest of its episodes.
        """
        cdef Write piece, first = None
        cdef Py_ssize_t entry, env
        try:
            for place in places:
                piece = piece_at(place)
                if first is None:
                    self.check_envs(piece, first_env)
                    first = piece
                    for entry in range(first.checker.envs):
                        env = env_for(first, first_env, entry)
                        self.extending[env] = self.ring.cursors[env].head + 1
                    keep_order()
                self.append(piece, first_env)
        except BaseException:
            self.cut_unfinished()
            raise
        for entry in range(0 if first is None else first.checker.envs):
            self.extending[env_for(first, first_env, entry)] = 0
        return 0

    cdef void cut_unfinished(self) noexcept:
        """End the episodes that an `extend` has written to and will not finish."""
        cdef Py_ssize_t env
        for env in range(self.ring.envs):
            if self.extending[env] and self.ring.cursors[env].head >= self.extending[env]:
                end_episode(&self.ring, env)
            keep_order()
            self.extending[env] = 0

    cdef int expect_steps(self, int64_t steps, object more_bytes) except -1:
        """Refuse this many more steps, with `more_bytes` beside their rows, if memory is too short for them."""
        if not self.unchecked_rows:
            return 0
        width = self.row_format.width + 1
        cdef int64_t rows = min(max(steps - self.checked_rows, CHECKED_BYTES // width), self.unchecked_rows)
        self.storage.growth.take(rows * width + more_bytes)
        self.unchecked_rows -= rows
        self.checked_rows = self.checked_rows + rows if self.unchecked_rows else INT64_MAX
        return 0

    cdef int append_along_time(self, Write write, Py_ssize_t env) except -1:
        """Store a long write of one env, as from a dataset, in blocks of consecutive steps."""
        cdef Write turned = write.checker.new_write(1)  # With the time axis in the place of the env axis.
        cdef Py_ssize_t number, stop, count, size, start = 0
        cdef Steps steps
        for number in range(write.count):
            turned.inputs[number] = write.inputs[number]
            turned.inputs[number].env_stride = write.inputs[number].time_stride
        steps.inputs, steps.time = turned.inputs, 0
        while start < write.length:
            stop = min(start + min(<int64_t>MOST_STEPS, self.ring.slots), write.length)
            if self.frames.depth:
                while self.frames.wholes.room.free_count < 1:
                    self.make_room(1)
                stop = min(stop, start + self.frames.wholes.room.free_count)
            size = self.totals.size
            count = choose_along_time(self.ring, turned.inputs[write.count - 1], env, start, stop, &steps)
            if count:
                append_steps[Py_ssize_t](&self.ring, self.frames, self.routes, &steps, count, self.totals)
            self.checked_rows -= self.totals.size - size
            start = stop
        return 0

    cdef void append_row(self, Write write, Py_ssize_t time, Py_ssize_t first_env) noexcept:
        """Store one row of time. A kill leaves that done or, once the store is mended, undone."""
        cdef Py_ssize_t start = 0, count, size = self.totals.size
        cdef Steps steps
        steps.inputs, steps.time = write.inputs, time
        if self.journal != NULL:
            note_append(self.journal, &self.ring, write, time, first_env)
        while start < write.checker.envs:
            count = choose(self.ring, write, first_env, start, &steps)
            if count == 1:
                append_steps[One](&self.ring, self.frames, self.routes, &steps, ONE, self.totals)
            elif count:
                append_steps[Py_ssize_t](&self.ring, self.frames, self.routes, &steps, count, self.totals)
            start += MOST_STEPS
        note(self.journal, NO_CHANGE)
        self.checked_rows -= self.totals.size - size

    cdef Write with_handles(self, Write write, Py_ssize_t time, Py_ssize_t first_env):
        """Log the compressed fields of one row of time. Return that row as a write with their handles."""
        cdef Write row = write.checker.new_write(1)
        cdef LogWriter writer
        cdef Py_ssize_t number
        row.envs, row.env_array = write.envs, write.env_array
        for writer in self.log_writers:
            writer.prepare(&self.ring, self.frames, write, first_env)
        for number in range(write.count):
            row.inputs[number] = write.inputs[number]
            row.inputs[number].data, row.inputs[number].time_stride = entry_of(&write.inputs[number], time, 0), 0
        for writer in self.log_writers:
            writer.put(&self.ring, self.frames, row, first_env)
        return row

    cdef int make_room(self, Py_ssize_t needed) except -1:
        """Grow the room for whole observations by a quarter, but not past what the slots could ever use."""
        cdef Room room = self.frames.wholes.room[0]
        cdef int64_t most = self.frames.most_entries
        entries = max(needed - room.free_count, min(room.made // 4 + 2 * self.ring.envs + 2, most - room.made))
        nbytes = <object>entries * self.frames.wholes.entry_bytes
        if not self.storage.on_disk:
            require_memory(self.nbytes + nbytes)
            if self.storage.name is None:
                self.storage.growth.take(nbytes)
        self.frames.grow(entries)
        return 0

    def cut(self, cnp.ndarray mask, Py_ssize_t first_env=0):
        """End the episodes of the envs in a boolean mask, which begins at `first_env`."""
        cdef uint8_t* chosen = <uint8_t*>data_of(mask, cnp.NPY_BOOL)
        cdef Py_ssize_t env
        if not 0 <= first_env <= self.ring.envs - cnp.PyArray_SIZE(mask):
            raise SystemError("A cut was given for envs that the store does not have.")
        self.begin_change()
        for env in range(first_env, first_env + cnp.PyArray_SIZE(mask)):
            if chosen[env - first_env] and self.routes.flag_count:
                if is_paused(&self.ring, env):
                    header_of(&self.ring, env, self.ring.cursors[env].head - 1).flags = CUT
                end_episode(&self.ring, env)

    def pause(self):
        """Have each env's next row begin an episode, in a restored `SequenceBuffer`. See `core.steps.PAUSED`."""
        cdef Py_ssize_t env
        self.begin_change()
        for env in range(self.ring.envs):
            if end_episode(&self.ring, env):
                header_of(&self.ring, env, self.ring.cursors[env].head - 1).flags = PAUSED

    cpdef int clear(self) except -1:
        """Forget every step. The ids count on, so that those given out stay stale."""
        cdef Py_ssize_t env
        self.begin_change()
        note(self.journal, CLEARING)
        for env in range(self.ring.envs):
            self.ring.cursors[env].size = self.ring.cursors[env].next_since = 0
        self.totals.size = 0
        self.frames.free_all()
        note(self.journal, NO_CHANGE)
        return 0
