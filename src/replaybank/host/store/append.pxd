"""Appending a step to each of some envs. `Store.append` has done all that can fail.

It makes several short passes over the steps, one for each field, so that the way to copy a field is chosen once and
not for each step.
"""

from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t
from libc.string cimport memchr, memcmp, memcpy

from replaybank.host.native.bytes cimport copy, prefetch_past, scatter
from replaybank.host.store.checker cimport Input, Write, entry_of
from replaybank.host.store.frames cimport (
    NO_ANCHOR, Frames, Leaf, Observation, Wholes, entry_at, frame_at, free_entry, newest_next_obs
)
from replaybank.host.store.ring cimport (
    CUT, ENDS, Anchors, Header, Ring, Totals, WriteHead, anchors_of, header_of, row_at, slot_after
)


cdef enum:
    MOST_STEPS = 64  # In one `Steps`. Their rows stay in the cache from one pass to the next.
    # Notes on a step, beside its flags.
    BREAKS = 8  # `obs` is not the env's previous `next_obs`.
    JUMPS = 16  # `next_obs` is not `obs` moved on by one frame.
    AT_START = 32  # It gets the first row of its ring.


cdef struct Route:  # Where one array of a write goes.
    Py_ssize_t number  # Among the write's arrays.
    Py_ssize_t offset  # In a row. For a flag, its bit.
    Py_ssize_t nbytes


cdef struct Routes:
    Route* fields
    Py_ssize_t field_count
    Route* flags
    Py_ssize_t flag_count


cdef struct Steps:  # Some steps of a write: of one row of time, or consecutive ones of one env.
    const Input* inputs
    Py_ssize_t time
    Py_ssize_t entries[MOST_STEPS]  # Their positions on the write's env axis.
    uint8_t* rows[MOST_STEPS]
    int32_t envs[MOST_STEPS]
    int32_t notes[MOST_STEPS]


cdef enum One:
    ONE = 1


# A function that takes a `Count` is compiled twice: for any number of steps, and without its loops for one step.
# That takes an eighth off the `add` of a single step.
ctypedef fused Count:
    One
    Py_ssize_t


cdef inline Py_ssize_t number_of(Count count) noexcept:
    return 1 if Count is One else count


cdef inline const uint8_t* bytes_of(const Steps* steps, Py_ssize_t number, Py_ssize_t entry) noexcept:
    return entry_of(&steps.inputs[number], steps.time, entry)


cdef inline Py_ssize_t choose(Ring ring, Write write, Py_ssize_t first_env, Py_ssize_t start, Steps* steps) noexcept:
    """Fill `steps` with those of the entries from `start` on that the mask lets through, and count them."""
    cdef Py_ssize_t entry, env, count = 0, time = steps.time
    cdef Input mask = write.inputs[write.count - 1]
    cdef const int64_t* envs = write.envs
    cdef int64_t slot
    for entry in range(start, min(start + <Py_ssize_t>MOST_STEPS, write.checker.envs)):
        if entry_of(&mask, time, entry)[0]:
            env = first_env + entry if envs == NULL else envs[entry]
            slot = ring.cursors[env].slot
            steps.entries[count], steps.envs[count] = entry, env
            steps.rows[count], steps.notes[count] = row_at(&ring, env, slot), 0 if slot else AT_START
            count += 1
    return count


cdef inline Py_ssize_t choose_along_time(
    Ring ring, Input mask, Py_ssize_t env, Py_ssize_t start, Py_ssize_t stop, Steps* steps
) noexcept:
    """Like `choose`, for entries that are consecutive steps of one env. They must be at most its slots."""
    cdef Py_ssize_t entry, count = 0
    cdef int64_t slot = ring.cursors[env].slot
    for entry in range(start, stop):
        if entry_of(&mask, 0, entry)[0]:
            steps.entries[count], steps.envs[count] = entry, env
            steps.rows[count], steps.notes[count] = row_at(&ring, env, slot), 0 if slot else AT_START
            count, slot = count + 1, slot_after(&ring, slot, 1)
    return count


cdef inline void append_steps(
    const Ring* ring, Frames frames, Routes routes, Steps* steps, Count count, Totals* totals
) noexcept:
    """Store the `count` steps that were chosen."""
    cdef const uint8_t* flags
    cdef Py_ssize_t i, stride
    cdef Route route
    for route in routes.flags[: routes.flag_count]:
        flags, stride = bytes_of(steps, route.number, 0), steps.inputs[route.number].env_stride
        prefetch_past(flags, (steps.entries[number_of(count) - 1] + MOST_STEPS) * stride, 1)
        for i in range(number_of(count)):
            # With a flag for each agent, all must be set.
            if flags[steps.entries[i] * stride] and memchr(flags + steps.entries[i] * stride, 0, route.nbytes) == NULL:
                steps.notes[i] |= route.offset
    for route in routes.fields[: routes.field_count]:
        copy_to_rows(route, 0, steps, count)
    for i in range(frames.leaf_count):
        write_frames(ring, frames, frames.leaves[i], steps, count)
    move_on(ring, frames, routes.flag_count > 0, steps, count, totals)


cdef inline void copy_to_rows(Route route, Py_ssize_t start, Steps* steps, Count count) noexcept:
    """Copy the bytes from `start` on of each step's entry in one array."""
    cdef const uint8_t* first = bytes_of(steps, route.number, 0) + start
    cdef Py_ssize_t stride = steps.inputs[route.number].env_stride
    if Count is One:
        copy(steps.rows[0] + route.offset, first + steps.entries[0] * stride, route.nbytes)
    else:
        scatter(steps.rows, route.offset, first, steps.entries, stride, route.nbytes, count)


cdef inline void write_frames(const Ring* ring, Frames frames, Leaf leaf, Steps* steps, Count count) noexcept:
    """Store the newest frames of one leaf's observations, and note where they do not run on from those before."""
    cdef Py_ssize_t i, part, size = leaf.frame_bytes, older = (leaf.parts - 1) * size
    cdef Py_ssize_t stride = steps.inputs[leaf.obs].env_stride, back = ring.slot_stride, span = ring.span
    cdef const uint8_t* first = bytes_of(steps, leaf.obs, 0)
    cdef const uint8_t* obs
    cdef const uint8_t* row_before
    cdef Observation previous
    copy_to_rows(Route(leaf.next_obs, leaf.offset, size), older, steps, count)
    if frames.depth == 1:  # Without stacks, the previous `next_obs` is always in the row before.
        for i in range(number_of(count)):
            obs = first + steps.entries[i] * stride
            row_before = steps.rows[i] + ((span - 1) * back if steps.notes[i] & AT_START else -back)
            prefetch_past(obs, MOST_STEPS * stride, size)
            if memcmp(row_before + leaf.offset, obs, size):
                steps.notes[i] |= BREAKS
        return
    for i in range(number_of(count)):
        obs, previous = first + steps.entries[i] * stride, newest_next_obs(ring, steps.envs[i])
        for part in range(leaf.parts):
            if memcmp(frame_at(ring, &frames.wholes, &leaf, previous, part), obs + part * size, size):
                steps.notes[i] |= BREAKS
                break
        if memcmp(obs + size, bytes_of(steps, leaf.next_obs, steps.entries[i]), older):
            steps.notes[i] |= JUMPS


cdef inline void move_on(
    const Ring* ring, Frames frames, bint has_header, Steps* steps, Count count, Totals* totals
) noexcept:
    """Write the steps' headers, and move their envs' cursors past them."""
    cdef int64_t span = ring.span, slots = ring.slots, growth = 0
    cdef int32_t notes, depth = frames.depth
    cdef Py_ssize_t i, width = min(ring.env_stride, ring.slot_stride), to_leaving = depth * ring.slot_stride
    # A row that is first touched soon: by the env's next write or, where rows lie time first, by the next steps.
    cdef Py_ssize_t to_prefetch = to_leaving + min(ring.slot_stride, MOST_STEPS * ring.env_stride)
    cdef WriteHead* cursors = ring.cursors
    cdef WriteHead* cursor
    cdef Anchors* leaving
    cdef uint8_t* row
    for i in range(number_of(count)):
        cursor, row, notes = &cursors[steps.envs[i]], steps.rows[i], steps.notes[i]
        prefetch_past(row, to_prefetch, width)
        if depth:
            if notes > ENDS or cursor.anchor != NO_ANCHOR or cursor.size == 0:
                totals.noticed_cuts += write_anchors(ring, frames, steps, i)
            else:  # Inside an episode, where the rows hold every frame.
                anchors_of(row)[0], (<Header*>row).age = Anchors(NO_ANCHOR, NO_ANCHOR), depth
            if cursor.size == slots:
                # The ring has `depth` rows more than slots, so that is how far ahead the step that leaves lies.
                leaving = anchors_of(row + to_leaving) if cursor.slot + depth < span else NULL
                if leaving == NULL or leaving.obs != NO_ANCHOR or leaving.next_obs != NO_ANCHOR:
                    release_anchors(ring, &frames.wholes, steps.envs[i], slot_after(ring, cursor.slot, depth))
        if has_header:
            (<Header*>row).since, (<Header*>row).flags = cursor.next_since, notes & ENDS
            cursor.next_since = 0 if notes & ENDS else cursor.next_since + (cursor.next_since < INT32_MAX)
        cursor.head, cursor.slot = cursor.head + 1, cursor.slot + 1 if cursor.slot + 1 < span else 0
        if cursor.size < slots:
            cursor.size += 1
            growth += 1
    totals.num_added += number_of(count)
    totals.size += growth


cdef inline bint write_anchors(const Ring* ring, Frames frames, const Steps* steps, Py_ssize_t i) noexcept:
    """Keep what the rows do not hold of a step's observations. Return whether it showed a cut that no flag had."""
    cdef WriteHead* cursor = &ring.cursors[steps.envs[i]]
    cdef bint noticed = False
    if steps.notes[i] & BREAKS or cursor.size == 0:
        noticed = end_episode(ring, steps.envs[i])
        cursor.anchor, cursor.age = keep_whole(frames, steps, steps.entries[i], False), 0
    anchors_of(steps.rows[i]).obs, (<Header*>steps.rows[i]).age = cursor.anchor, cursor.age
    if steps.notes[i] & JUMPS:
        cursor.anchor, cursor.age = keep_whole(frames, steps, steps.entries[i], True), 0
    elif cursor.age + 1 < frames.depth:
        cursor.age += 1
    else:
        cursor.anchor, cursor.age = NO_ANCHOR, frames.depth
    anchors_of(steps.rows[i]).next_obs = cursor.anchor
    return noticed


cdef inline int32_t keep_whole(Frames frames, const Steps* steps, Py_ssize_t entry, bint is_next) noexcept:
    """Copy a step's `obs` or `next_obs` to a free entry for whole observations, and return its number."""
    cdef Leaf leaf
    frames.wholes.room.free_count -= 1
    cdef int32_t anchor = frames.wholes.free[frames.wholes.room.free_count]
    for leaf in frames.leaves[: frames.leaf_count]:
        memcpy(
            entry_at(&frames.wholes, anchor) + leaf.whole_offset,
            bytes_of(steps, leaf.next_obs if is_next else leaf.obs, entry),
            leaf.parts * leaf.frame_bytes,
        )
    return anchor


cdef inline void release_anchors(const Ring* ring, Wholes* wholes, int64_t env, int64_t slot) noexcept nogil:
    """Free the anchors that only the leaving step in `slot` has. An anchor's users are consecutive."""
    cdef Anchors leaving = anchors_of(row_at(ring, env, slot))[0]
    if leaving.obs != NO_ANCHOR and leaving.obs != leaving.next_obs:
        free_entry(wholes, leaving.obs)
    if leaving.next_obs != NO_ANCHOR:
        if leaving.next_obs != anchors_of(row_at(ring, env, slot_after(ring, slot, 1))).obs:
            free_entry(wholes, leaving.next_obs)


cdef inline bint end_episode(const Ring* ring, int64_t env) noexcept nogil:
    """Put a cut after an env's newest step. Return False if its episode had ended already."""
    cdef WriteHead* cursor = &ring.cursors[env]
    cdef bint running = cursor.next_since > 0 and cursor.size > 0
    if running:
        header_of(ring, env, cursor.head - 1).flags = CUT
    cursor.next_since = 0
    return running
