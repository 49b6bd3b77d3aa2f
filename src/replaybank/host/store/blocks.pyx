"""Between a store's rows and the blocks of a checkpoint or a pickle. `checkpoint/blocks.py` describes those.

These are the only long calls of the core. They let go of the GIL, so that several threads can work on one store's
blocks while its lock, or a `saving.guard.SaveGuard`, keeps changes out.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy

import numpy as np

from replaybank.host.native.arrays cimport data_of, int64s
from replaybank.host.native.bytes cimport copy, prefetch_range
from replaybank.host.store.frames cimport (
    NO_ANCHOR, Frames, Leaf, Observation, Wholes, entry_at, frame_at, next_obs_at, obs_at
)
from replaybank.host.store.ring cimport (
    ENDS,
    Anchors,
    Header,
    Ring,
    Totals,
    WriteHead,
    anchors_of,
    env_of,
    oldest,
    row_at,
    row_of,
    slot_after,
    slot_of,
)
from replaybank.host.store.store cimport Store

cnp.import_array()


cdef enum:
    # A record begins with `since`, int32, and a byte of flags, which has these two bits besides a row's.
    RECORD_FLAGS = 4
    RECORD_HEADER_BYTES = 5
    WHOLE_OBS = 8
    WHOLE_NEXT = 16
    # Where rows lie time first, an env's are far apart, and the processor does not fetch them ahead by itself.
    PREFETCH_SLOTS = 16


cdef struct Block:  # A row of a table of blocks.
    int64_t env
    int64_t start  # How many steps the env had written before the block's first.
    int64_t count
    int64_t whole_obs_count
    int64_t whole_next_count
    int64_t file
    int64_t offset
    int64_t checksum[2]


cdef struct Owner:  # The step that a whole observation belongs to.
    int64_t step
    int64_t is_next


cdef struct Sizes:
    Py_ssize_t row_header
    Py_ssize_t record_header
    Py_ssize_t data
    Py_ssize_t record


cdef Sizes sizes_of(Store store) except *:
    cdef Py_ssize_t header = store.row_format.header_bytes, data = store.row_format.data_bytes
    cdef Py_ssize_t record_header = RECORD_HEADER_BYTES if header else 0
    return Sizes(header, record_header, data, record_header + data)


cdef inline int64_t first_id(const Ring* ring, const Block* block) noexcept nogil:
    return (block.env << ring.env_shift) + block.start


cdef Block* blocks_of(const Ring* ring, cnp.ndarray table) except NULL:
    """Return a table's blocks. Refuse any whose steps are not all stored ones."""
    cdef Block* blocks = <Block*>int64s(table, len(table) * sizeof(Block) // 8)
    cdef Block block
    for block in blocks[: len(table)]:
        if not (
            0 <= block.env < ring.envs
            and 0 <= block.start < <int64_t>1 << ring.env_shift
            and env_of(ring, first_id(ring, &block)) == block.env
            and 0 < block.count <= ring.cursors[block.env].head - first_id(ring, &block)
        ):
            raise SystemError("A block was given whose steps the store does not have.")
    return blocks


cdef inline int64_t next_slot(const Ring* ring, int64_t env, int64_t slot) noexcept nogil:
    if ring.slot_stride > ring.env_stride and ring.span > PREFETCH_SLOTS:
        prefetch_range(row_at(ring, env, slot_after(ring, slot, PREFETCH_SLOTS)), ring.env_stride)
    return slot_after(ring, slot, 1)


@cython.final
cdef class Moment:
    """Where a store's steps lie now. Later writes do not move those that they leave in it."""

    cdef Store store
    cdef Ring ring
    cdef Wholes wholes
    cdef object cursors, page_table

    def __cinit__(self, Store store not None):
        self.store, self.ring, self.cursors = store, store.ring, store.cursors.view(np.uint8).copy()
        self.ring.cursors = <WriteHead*>data_of(self.cursors, cnp.NPY_UINT8)
        self.wholes, self.page_table = store.frames.wholes, store.frames.page_table


def encode(Moment moment not None, cnp.ndarray table):
    """Return the records of a table's blocks, uint8 `[steps, width]`, and their whole observations likewise."""
    cdef const Ring* ring = &moment.ring
    cdef const Wholes* entries = &moment.wholes
    cdef Block* blocks = blocks_of(ring, table)
    cdef Sizes sizes = sizes_of(moment.store)
    cdef Py_ssize_t i, steps = 0, whole_count = 0, block_count = len(table)
    cdef Frames frames = moment.store.frames
    for i in range(block_count):
        steps += blocks[i].count
    records = np.empty((steps, sizes.record), np.uint8)
    cdef uint8_t* start = <uint8_t*>data_of(records, cnp.NPY_UINT8)
    cdef uint8_t* record = start
    with nogil:
        for i in range(block_count):
            whole_count += encode_records(ring[0], &blocks[i], sizes, frames.depth, record)
            record += blocks[i].count * sizes.record

    wholes = np.empty((whole_count, entries.entry_bytes), np.uint8)
    cdef uint8_t* whole = <uint8_t*>data_of(wholes, cnp.NPY_UINT8)
    cdef int64_t step, env
    record = start
    with nogil:
        for i in range(block_count if whole_count else 0):
            env = blocks[i].env
            for step in range(first_id(ring, &blocks[i]), first_id(ring, &blocks[i]) + blocks[i].count):
                if record[RECORD_FLAGS] & WHOLE_OBS:
                    whole = copy_whole(ring, entries, frames, obs_at(ring, env, slot_of(ring, env, step)), whole)
                if record[RECORD_FLAGS] & WHOLE_NEXT:
                    whole = copy_whole(ring, entries, frames, next_obs_at(ring, env, slot_of(ring, env, step)), whole)
                record += sizes.record
    return records, wholes


cdef Py_ssize_t encode_records(Ring ring, const Block* block, Sizes sizes, int depth, uint8_t* record) noexcept nogil:
    """Write a block's records, and count the whole observations that they flag."""
    cdef int64_t first = first_id(&ring, block), slot = slot_of(&ring, block.env, first), _
    cdef bint is_oldest = first == oldest(&ring, block.env)
    cdef int32_t previous = NO_ANCHOR  # The anchor of the `next_obs` before.
    cdef Py_ssize_t whole_count = 0
    cdef const uint8_t* row
    cdef Anchors anchors
    if depth and not is_oldest:
        previous = anchors_of(row_of(&ring, block.env, first - 1)).next_obs
    for _ in range(block.count):
        row = row_at(&ring, block.env, slot)
        if sizes.row_header:
            memcpy(record, &(<Header*>row).since, 4)
            record[RECORD_FLAGS] = (<Header*>row).flags
        if depth:
            anchors = anchors_of(row)[0]
            if is_oldest or anchors.obs != previous:
                record[RECORD_FLAGS] |= WHOLE_OBS
                whole_count += 1
            if anchors.next_obs != NO_ANCHOR and anchors.next_obs != anchors.obs:
                record[RECORD_FLAGS] |= WHOLE_NEXT
                whole_count += 1
            previous, is_oldest = anchors.next_obs, False
        copy(record + sizes.record_header, row + sizes.row_header, sizes.data)
        record += sizes.record
        slot = next_slot(&ring, block.env, slot)
    return whole_count


cdef uint8_t* copy_whole(
    const Ring* ring, const Wholes* wholes, Frames frames, Observation where, uint8_t* target
) noexcept nogil:
    """Copy all frames of an observation, and return where they end."""
    cdef Py_ssize_t part
    cdef Leaf leaf
    for leaf in frames.leaves[: frames.leaf_count]:
        for part in range(leaf.parts):
            copy(target, frame_at(ring, wholes, &leaf, where, part), leaf.frame_bytes)
            target += leaf.frame_bytes
    return target


@cython.final
cdef class Decoder:
    """Fills a new store: make one, give `decode` every block in any order, and then call `finish`.

    Args:
        saved: A `checkpoint.manifest.Description` of the store.
        whole_count: How many whole observations its blocks have in all.
    """

    cdef Store store
    cdef Sizes sizes
    cdef object owner_array
    cdef Owner* owners
    cdef Py_ssize_t whole_count

    def __cinit__(self, Store store not None, saved, Py_ssize_t whole_count):
        if store.num_added or saved.sizes.min() < 0 or saved.sizes.max() > store.ring.slots:
            raise SystemError("Only a new store with enough slots can be filled from blocks.")
        self.store, self.sizes, self.whole_count = store, sizes_of(store), whole_count
        self.owner_array = np.full((whole_count, 2), -1, np.int64)
        self.owners = <Owner*>int64s(self.owner_array)
        store.expect_steps(saved.size, <object>whole_count * store.frames.wholes.entry_bytes)
        store.checked_rows -= saved.size
        if whole_count > store.frames.wholes.room.made:
            store.frames.grow(whole_count - store.frames.wholes.room.made)
        store.frames.free_all()
        store.frames.wholes.room.free_count -= whole_count
        cursors = store.cursors
        cursors["head"] += saved.written
        cursors["size"], cursors["next_since"], cursors["slot"] = saved.sizes, saved.next_since, saved.sizes
        cursors["slot"] %= store.ring.span
        cursors["anchor"], cursors["age"] = NO_ANCHOR, store.frames.depth
        store.totals[0] = Totals(saved.size, saved.written.sum(), saved.noticed_cuts, False)

    def decode(self, cnp.ndarray table, cnp.ndarray first_entries, cnp.ndarray data):
        """Store the blocks that lie at their offsets in `data`, which may hold any bytes.

        A block's whole observations take the entries from its `first_entries` on. Return False if its records do not
        agree with the table.
        """
        cdef Block* blocks = blocks_of(&self.store.ring, table)
        cdef int64_t* entries = int64s(first_entries, len(table))
        cdef const uint8_t* start = <uint8_t*>data_of(data, cnp.NPY_UINT8)
        cdef Py_ssize_t i, count = len(table), nbytes = cnp.PyArray_SIZE(data)
        cdef Py_ssize_t whole_bytes = self.store.frames.wholes.entry_bytes
        cdef int64_t wholes
        cdef bint sound = True
        for i in range(count):
            if not (0 <= blocks[i].whole_obs_count <= blocks[i].count >= blocks[i].whole_next_count >= 0):
                return False
            wholes = blocks[i].whole_obs_count + blocks[i].whole_next_count
            if not 0 <= entries[i] <= self.whole_count - wholes:
                return False
            if not 0 <= blocks[i].offset <= nbytes - blocks[i].count * self.sizes.record - wholes * whole_bytes:
                return False
        with nogil:
            for i in range(count):
                sound = sound and self.decode_block(&blocks[i], entries[i], start + blocks[i].offset)
        return sound

    cdef bint decode_block(self, const Block* block, int64_t entry, const uint8_t* record) noexcept nogil:
        cdef Ring ring = self.store.ring
        cdef Sizes sizes = self.sizes
        cdef int depth = self.store.frames.depth, is_next
        cdef Py_ssize_t whole_bytes = self.store.frames.wholes.entry_bytes
        cdef const uint8_t* whole = record + block.count * sizes.record
        cdef int64_t step, first = first_id(&ring, block), slot = slot_of(&ring, block.env, first)
        cdef int64_t left[2]
        left[0], left[1] = block.whole_obs_count, block.whole_next_count
        cdef uint8_t flags, allowed = ENDS | (WHOLE_OBS | WHOLE_NEXT if depth else 0)
        cdef uint8_t* row
        cdef int32_t since
        for step in range(first, first + block.count):
            row = row_at(&ring, block.env, slot)
            if sizes.row_header:
                memcpy(&since, record, 4)
                flags = record[RECORD_FLAGS]
                if since < 0 or flags & ~allowed:
                    return False
                (<Header*>row)[0] = Header(since, flags & ENDS, depth)
                if depth:
                    anchors_of(row)[0] = Anchors(NO_ANCHOR, NO_ANCHOR)
                for is_next in range(2 if flags > ENDS else 0):
                    if flags & (WHOLE_NEXT if is_next else WHOLE_OBS):
                        if not left[is_next]:
                            return False
                        memcpy(entry_at(&self.store.frames.wholes, <int32_t>entry), whole, whole_bytes)
                        self.owners[entry] = Owner(step, is_next)
                        entry, whole, left[is_next] = entry + 1, whole + whole_bytes, left[is_next] - 1
            copy(row + sizes.row_header, record + sizes.record_header, sizes.data)
            record += sizes.record
            slot = next_slot(&ring, block.env, slot)
        return left[0] == 0 and left[1] == 0

    def finish(self):
        """Make each whole observation the anchor of the steps that show its frames, until a later one takes over."""
        cdef Ring* ring = &self.store.ring
        cdef int32_t entry, age, depth = self.store.frames.depth
        cdef int64_t step, env
        cdef uint8_t* row
        for entry in range(self.whole_count):
            step = self.owners[entry].step
            env = env_of(ring, step)
            if env < 0:
                raise SystemError("A store was finished before all its blocks were decoded.")
            if self.owners[entry].is_next:
                anchors_of(row_of(ring, env, step)).next_obs = entry
                step += 1
            for age in range(depth):
                if step + age == ring.cursors[env].head:
                    ring.cursors[env].anchor, ring.cursors[env].age = entry, age
                    break
                row = row_of(ring, env, step + age)
                anchors_of(row)[0] = Anchors(entry, entry if age + 1 < depth else NO_ANCHOR)
                (<Header*>row).age = age
