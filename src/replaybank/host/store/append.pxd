"""Appending a block of entries: one for each of some envs, or some for one env. `Store.append` calls it.

It makes several short passes over the block, one for each field, so that the way to copy a field is chosen once and
not for each entry.
"""

from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t
from libc.string cimport memchr, memcmp, memcpy

from replaybank.host.native.bytes cimport prefetch_past, scatter
from replaybank.host.store.checker cimport Input, Write, entry_of
from replaybank.host.store.frames cimport NO_ANCHOR, Frames, Observation, Stack, Wholes, entry_at, frame_at, release
from replaybank.host.store.ring cimport (
    CUT,
    ENDS,
    Anchors,
    Cursor,
    Header,
    Ring,
    anchors_of,
    header_of,
    row_at,
    slot_after,
)


cdef enum:
    BLOCK = 64  # The entries of a block. Their rows stay in the cache from one pass to the next.
    # Notes on an entry, beside its flags.
    BREAKS = 8  # `obs` is not the env's previous `next_obs`.
    JUMPS = 16  # `next_obs` is not `obs` moved on by one frame.
    AT_START = 32  # It gets the first row of its ring.


cdef struct Place:  # Where one array of a write goes.
    Py_ssize_t number  # Among the write's arrays.
    Py_ssize_t offset  # In a row. For a flag, its bit.
    Py_ssize_t nbytes


cdef struct Places:
    Place* fields
    Py_ssize_t field_count
    Place* flags
    Py_ssize_t flag_count


cdef struct Chosen:  # The entries of a block that the mask lets through.
    const Input* inputs
    Py_ssize_t time
    Py_ssize_t first_env  # The store's env for the write's first entry.
    Py_ssize_t env_step  # 1, or 0 if all entries are that env's, in time order.
    Py_ssize_t count
    Py_ssize_t entries[BLOCK]  # Their positions on the write's env axis.
    uint8_t* rows[BLOCK]  # The rows that they get.
    int notes[BLOCK]


cdef struct Added:
    int64_t steps
    int64_t growth  # Of the store's size: the steps that pushed none out.
    int64_t noticed_cuts


cdef inline Added append_block(
    const Ring* ring,
    Frames frames,
    const Places* places,
    Write write,
    Py_ssize_t time,
    Py_ssize_t start,
    Py_ssize_t stop,
    Py_ssize_t first_env,
    Py_ssize_t env_step,
) noexcept:
    """Store the entries from `start` to `stop` on a write's env axis.

    With an `env_step` of 0 they must have no stacks, and be no more than the env's slots.
    """
    cdef Chosen chosen
    cdef Py_ssize_t j
    cdef const Input* flag
    chosen.inputs, chosen.time, chosen.first_env, chosen.env_step = write.inputs, time, first_env, env_step
    choose(ring[0], write.inputs[write.count - 1], start, stop, &chosen)
    for j in range(places.flag_count):
        flag = &write.inputs[places.flags[j].number]
        note_flags(entry_of(flag, time, 0), flag.env_stride, places.flags[j], &chosen)
    for j in range(places.field_count):
        copy_to_rows(&chosen, places.fields[j].number, 0, places.fields[j].offset, places.fields[j].nbytes)
    for j in range(frames.stack_count):
        write_frames(ring, frames, &frames.stacks[j], &chosen)
    return move_on(ring, frames, places.flag_count > 0, &chosen)


cdef inline void choose(Ring ring, Input mask, Py_ssize_t start, Py_ssize_t stop, Chosen* chosen) noexcept:
    cdef Py_ssize_t entry, count = 0, time = chosen.time, first_env = chosen.first_env, env_step = chosen.env_step
    cdef int64_t env, slot, ahead = 0
    for entry in range(start, stop):
        if entry_of(&mask, time, entry)[0]:
            env = first_env + entry * env_step
            slot = slot_after(&ring, ring.cursors[env].slot, ahead)
            chosen.entries[count], chosen.notes[count] = entry, 0 if slot else AT_START
            chosen.rows[count] = row_at(&ring, env, slot)
            count, ahead = count + 1, ahead + 1 - env_step
    chosen.count = count


cdef inline void note_flags(const uint8_t* flags, Py_ssize_t stride, Place place, Chosen* chosen) noexcept:
    """Note the entries whose flag is set: all of its bytes, where it has one for each agent."""
    cdef Py_ssize_t i
    if chosen.count:
        prefetch_past(flags, (chosen.entries[chosen.count - 1] + BLOCK) * stride)
    for i in range(chosen.count):
        if flags[chosen.entries[i] * stride] and memchr(flags + chosen.entries[i] * stride, 0, place.nbytes) == NULL:
            chosen.notes[i] |= <int>place.offset


cdef inline Added move_on(const Ring* ring, Frames frames, bint has_header, const Chosen* chosen) noexcept:
    """Write the entries' headers, and move their envs' cursors past them."""
    cdef Added added = Added(chosen.count, 0, 0)
    cdef Cursor* cursors = ring.cursors + chosen.first_env
    cdef int64_t env, span = ring.span, slots = ring.slots
    cdef int32_t depth = frames.depth
    cdef Py_ssize_t i, env_step = chosen.env_step, to_leaving = depth * ring.slot_stride
    # A row that is first touched soon: by the env's next write or, where rows lie time first, by the next block.
    cdef Py_ssize_t to_prefetch = to_leaving + min(ring.slot_stride, BLOCK * ring.env_stride)
    cdef Cursor* cursor
    cdef Anchors* leaving
    cdef uint8_t* row
    cdef int notes
    for i in range(chosen.count):
        cursor, row, notes = &cursors[chosen.entries[i] * env_step], chosen.rows[i], chosen.notes[i]
        prefetch_past(row, to_prefetch)
        prefetch_past(row, to_prefetch + 64)
        if depth:
            if notes > ENDS or cursor.anchor != NO_ANCHOR or cursor.size == 0:
                added.noticed_cuts += write_anchors(ring, frames, chosen, i)
            else:  # Inside an episode, where the rows hold every frame.
                anchors_of(row)[0], (<Header*>row).age = Anchors(NO_ANCHOR, NO_ANCHOR), depth
            if cursor.size == slots:
                # The ring has `depth` rows more than slots, so that is how far ahead the step that leaves lies.
                leaving = anchors_of(row + to_leaving) if cursor.slot + depth < span else NULL
                if leaving == NULL or leaving.obs != NO_ANCHOR or leaving.next_obs != NO_ANCHOR:
                    env = chosen.first_env + chosen.entries[i] * env_step
                    release_anchors(ring, &frames.wholes, env, slot_after(ring, cursor.slot, depth))
        if has_header:
            (<Header*>row).since, (<Header*>row).flags = cursor.next_since, notes & ENDS
            cursor.next_since = 0 if notes & ENDS else cursor.next_since + (cursor.next_since < INT32_MAX)
        cursor.head, cursor.slot = cursor.head + 1, cursor.slot + 1 if cursor.slot + 1 < span else 0
        if cursor.size < slots:
            cursor.size += 1
            added.growth += 1
    return added


cdef inline void copy_to_rows(
    Chosen* chosen, Py_ssize_t number, Py_ssize_t start, Py_ssize_t offset, Py_ssize_t nbytes
) noexcept:
    """Copy the bytes from `start` on of each entry of one array to `offset` in its row."""
    cdef const Input* source = &chosen.inputs[number]
    cdef const uint8_t* first = entry_of(source, chosen.time, 0) + start
    scatter(chosen.rows, offset, first, chosen.entries, source.env_stride, nbytes, chosen.count)


cdef inline void write_frames(const Ring* ring, Frames frames, const Stack* stack, Chosen* chosen) noexcept:
    """Store the newest frames of one leaf's observations, and note where they do not run on from those before."""
    cdef Input obs = chosen.inputs[stack.obs], next_obs = chosen.inputs[stack.next_obs]
    cdef Py_ssize_t i, part, size = stack.frame_bytes, older = (stack.parts - 1) * size, time = chosen.time
    cdef Py_ssize_t back = ring.slot_stride, ring_bytes = ring.span * ring.slot_stride
    cdef Cursor* cursors = ring.cursors + chosen.first_env
    cdef const uint8_t* given = entry_of(&obs, time, 0)
    cdef const uint8_t* row_before
    cdef Observation previous
    cdef Cursor* cursor
    copy_to_rows(chosen, stack.next_obs, older, stack.offset, size)
    if frames.depth == 1:  # Without stacks, the previous `next_obs` is always in the row before.
        for i in range(chosen.count):
            row_before = chosen.rows[i] + (ring_bytes - back if chosen.notes[i] & AT_START else -back)
            prefetch_past(given, (chosen.entries[i] + BLOCK) * obs.env_stride)
            if memcmp(row_before + stack.offset, given + chosen.entries[i] * obs.env_stride, size):
                chosen.notes[i] |= BREAKS
    else:
        for i in range(chosen.count):
            given, cursor = entry_of(&obs, time, chosen.entries[i]), &cursors[chosen.entries[i]]
            previous = Observation(chosen.first_env + chosen.entries[i], cursor.slot, cursor.anchor, cursor.age)
            for part in range(stack.parts):
                if memcmp(frame_at(ring, &frames.wholes, stack, previous, part), given + part * size, size):
                    chosen.notes[i] |= BREAKS
                    break
            if memcmp(given + size, entry_of(&next_obs, time, chosen.entries[i]), older):
                chosen.notes[i] |= JUMPS


cdef inline bint write_anchors(const Ring* ring, Frames frames, const Chosen* chosen, Py_ssize_t i) noexcept:
    """Keep what the rows do not hold of an entry's observations. Return whether it showed a cut that no flag had."""
    cdef int64_t env = chosen.first_env + chosen.entries[i] * chosen.env_step
    cdef Cursor* cursor = &ring.cursors[env]
    cdef int32_t anchor = cursor.anchor, age = cursor.age, depth = frames.depth
    cdef bint noticed = False
    if chosen.notes[i] & BREAKS or cursor.size == 0:
        noticed = end_episode(ring, env)
        anchor, age = keep_whole(frames, chosen, i, False), 0
    anchors_of(chosen.rows[i]).obs, (<Header*>chosen.rows[i]).age = anchor, age
    if chosen.notes[i] & JUMPS:
        anchor, age = keep_whole(frames, chosen, i, True), 0
    elif age + 1 < depth:
        age += 1
    else:
        anchor, age = NO_ANCHOR, depth
    anchors_of(chosen.rows[i]).next_obs, cursor.anchor, cursor.age = anchor, anchor, age
    return noticed


cdef inline int32_t keep_whole(Frames frames, const Chosen* chosen, Py_ssize_t i, bint is_next) noexcept:
    """Copy an entry's `obs` or `next_obs` to a free entry for whole observations, and return that."""
    cdef const Stack* stack
    cdef Py_ssize_t j
    frames.wholes.room.free_count -= 1
    cdef int32_t anchor = frames.wholes.free[frames.wholes.room.free_count]
    for j in range(frames.stack_count):
        stack = &frames.stacks[j]
        memcpy(
            entry_at(&frames.wholes, anchor) + stack.whole_offset,
            entry_of(&chosen.inputs[stack.next_obs if is_next else stack.obs], chosen.time, chosen.entries[i]),
            stack.parts * stack.frame_bytes,
        )
    return anchor


cdef inline void release_anchors(const Ring* ring, Wholes* wholes, int64_t env, int64_t slot) noexcept nogil:
    """Free the anchors that only the leaving step in `slot` has. An anchor's users are consecutive."""
    cdef Anchors leaving = anchors_of(row_at(ring, env, slot))[0]
    if leaving.obs != NO_ANCHOR and leaving.obs != leaving.next_obs:
        release(wholes, leaving.obs)
    if leaving.next_obs != NO_ANCHOR:
        if leaving.next_obs != anchors_of(row_at(ring, env, slot_after(ring, slot, 1))).obs:
            release(wholes, leaving.next_obs)


cdef inline bint end_episode(const Ring* ring, int64_t env) noexcept nogil:
    """Put a cut after an env's newest step. Return False if its episode had ended already."""
    cdef Cursor* cursor = &ring.cursors[env]
    cdef bint running = cursor.next_since > 0 and cursor.size > 0
    if running:
        header_of(ring, env, cursor.head - 1).flags = CUT
    cursor.next_since = 0
    return running
