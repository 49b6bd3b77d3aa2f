"""Reading a chosen tree of arrays for a batch of ids, each with the n-step sum that starts at it."""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t
from libc.string cimport memcpy, memset

from dataclasses import replace

import numpy as np
import optree

from replaybank.core.records import NAMESPACE

from replaybank.host.native.arrays cimport int64s, keep, new_vector, zeroed
from replaybank.host.native.bytes cimport LONG_RUN, gather, interleave, prefetch, prefetch_range
from replaybank.host.native.lock cimport Lock
from replaybank.host.store.frames cimport Leaf, Observation, Wholes, entry_at, frame_at, next_obs_at, obs_at
from replaybank.host.store.ring cimport (
    PAUSED,
    TERMINATED,
    Header,
    Ring,
    anchors_of,
    env_of,
    row_at,
    slot_after,
    slot_before,
    slot_of,
)


cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    # It takes over a reference to `dtype`.
    cnp.ndarray PyArray_NewFromDescr(
        PyTypeObject*, cnp.dtype dtype, int ndim, cnp.npy_intp* shape, void* strides, void* data, int flags, void* base
    )

cdef extern from *:
    """
    static void rb_allocate_and_free(size_t size) { void *volatile block = malloc(size); free(block); }
    """
    void allocate_and_free "rb_allocate_and_free" (size_t size) noexcept

cnp.import_array()


cdef enum:
    FIELD, REWARD_SUM, OBS, NEXT_OBS, FLAG, FIRST, DISCOUNT, STEPS, MASK, WEIGHT, IDS

KINDS = ["field", "reward sum", "obs", "next_obs", "flag", "first", "discount", "steps", "mask", "weight", "ids"]


cdef enum:
    AT_ONCE = 32  # How many steps are copied, field by field, while their rows are in the fastest cache.
    CACHED_BYTES = 1 << 19  # Rows that take no more stay in the cache, and prefetching them only costs a sixth.
    MOST_PREFETCHED = 4096  # Bytes of one step.
    LARGE_ENTRY = 1024
    HUGE_READ = 1 << 27
    LARGEST_HEAP_BLOCK = 31 << 20  # Just under glibc's DEFAULT_MMAP_THRESHOLD_MAX.


@cython.final
cdef class Reader:
    """Reads a tree of `Output`s from a store. Only the bytes that those need are touched."""

    def __cinit__(self, Store store not None, tree):
        cdef Target* target
        cdef Py_ssize_t number
        self.outputs, spec = optree.tree_flatten(tree, namespace=NAMESPACE)
        self.store, self.structure, self.count = store, Structure(spec), len(self.outputs)
        # For a compressed or lazy field the rows give handles, which its log then turns into arrays.
        self.compressed, self.kept = {}, []
        for number, output in enumerate(self.outputs):
            self.step_bytes += output.field.nbytes
            logged = field_number(store, output)
            if logged in store.logs:
                self.compressed.setdefault(store.logs[logged], []).append(number)
                self.outputs[number] = replace(output, field=store.row_format.stored_layout.fields[logged])
        self.targets = <Target*>zeroed(self.kept, self.count * sizeof(Target))
        for number, output in enumerate(self.outputs):
            target = &self.targets[number]
            target.kind, target.place, target.nbytes = KINDS.index(output.kind), output.place, output.field.nbytes
            target.dtype, target.ndim = <PyObject*>output.field.dtype, len(output.field.shape)
            target.shape = <cnp.npy_intp*>keep(self.kept, np.array(output.field.shape, np.intp))
            self.small_bytes += target.nbytes if target.nbytes < LARGE_ENTRY else 0
            self.has_obs |= target.kind == OBS
            if target.kind == REWARD_SUM:
                self.reward_offset = target.place
        self.has_header = store.row_format.header_bytes > 0
        if store.rows.nbytes > CACHED_BYTES:
            stretches = stretches_of(store.row_format, self.outputs)
            self.stretches, self.stretch_count = <Stretch*>keep(self.kept, stretches), len(stretches)
        self.frames = <uint8_t**>zeroed(self.kept, AT_ONCE * store.frames.depth * sizeof(uint8_t*))

    cpdef object read(self, cnp.ndarray ids, int64_t n_step=1, double gamma=1.0, Lock lock=None):
        """Return the tree for int64 `ids` of any shape, which then leads each array's.

        A caller that will not look at the store again may give its `lock`, which then lets adds go on during the copy.
        """
        cdef const int64_t* steps = int64s(ids)
        cdef Py_ssize_t number, start, stop, count, first = 0, total = cnp.PyArray_SIZE(ids)
        cdef list arrays = self.new_arrays(ids)
        # Making an array can run Python code, even another read. From here on none runs until the arrays are full.
        for number in range(self.count):
            self.targets[number].data = <uint8_t*>cnp.PyArray_DATA(<cnp.ndarray>arrays[number])

        cdef Found found
        cdef bint complete
        n_step = max(n_step, 1) if self.has_header else 1
        while first < total:
            count, start = min(<Py_ssize_t>BLOCK, total - first), 0
            complete = find(self.store.ring, steps + first, count, n_step, &found)
            if self.stretch_count:
                self.prefetch_rows(&found, count)
            if lock is not None and complete and first + count == total:
                lock.allow_adds(adds_before_one_leaves(&self.store.ring, steps + first, count))
            while start < count:
                stop = min(start + <Py_ssize_t>AT_ONCE, count)
                if self.has_header:
                    self.visit_rows(&found, start, stop)
                self.copy_data(&found, start, stop, first)
                start = stop
            self.write_facts(&found, steps, first, count, n_step, gamma)
            if not complete:
                self.zero_gone(&found, first, count)
            first += count
        if self.compressed:
            for log, numbers in self.compressed.items():
                for number, array in zip(numbers, log.arrays([arrays[each] for each in numbers])):
                    arrays[number] = array
        return self.structure.join(arrays)

    cdef list new_arrays(self, cnp.ndarray ids):
        """Make the arrays of a read.

        Small ones are parts of one block of memory, which takes half the time of making each its own. Large ones are
        not, so that keeping a batch's rewards does not keep its images. A huge read shares no block.
        """
        cdef cnp.npy_intp shape[128]  # An array, and so also a field, has at most 64 axes.
        cdef int axis, ndim = cnp.PyArray_NDIM(ids)
        cdef Py_ssize_t number, count = cnp.PyArray_SIZE(ids)
        cdef bint shares = <double>count * self.step_bytes <= HUGE_READ
        cdef Py_ssize_t block_bytes = count * self.small_bytes + 64 * self.count if shares else 0
        if count > self.largest_count:
            self.largest_count = count
            keep_freed_batches(<double>count * self.step_bytes)
        cdef cnp.ndarray array, block = new_vector(block_bytes, cnp.NPY_UINT8)
        cdef uint8_t* unused = <uint8_t*>cnp.PyArray_DATA(block)
        cdef Target* target
        cdef list arrays = [None] * self.count
        for axis in range(ndim):
            shape[axis] = cnp.PyArray_DIM(ids, axis)
        for number in range(self.count):
            target = &self.targets[number]
            for axis in range(target.ndim):
                shape[ndim + axis] = target.shape[axis]
            if shares and target.nbytes < LARGE_ENTRY:
                unused += -<size_t>unused % 64
                array = new_array(<cnp.dtype>target.dtype, ndim + target.ndim, shape, unused)
                cnp.set_array_base(array, block)
                unused += count * target.nbytes
            else:
                array = new_array(<cnp.dtype>target.dtype, ndim + target.ndim, shape, NULL)
            arrays[number] = array
        return arrays

    cdef void prefetch_rows(self, const Found* found, Py_ssize_t count) noexcept:
        """Ask for all that a block's steps need. A read is bound by cache misses, and this lets them overlap."""
        cdef Ring ring = self.store.ring
        cdef Py_ssize_t i, ahead
        cdef Stretch stretch
        cdef uint8_t* row
        for i in range(count):
            for stretch in self.stretches[: self.stretch_count]:
                row = row_at(&ring, found.envs[i], slot_before(&ring, found.slots[i], stretch.rows_back))
                prefetch_range(row + stretch.start, stretch.nbytes)
            if 1 < found.steps[i] <= MOST_PREFETCHED // 64:
                for ahead in range(1, found.steps[i]):
                    row = row_at(&ring, found.envs[i], slot_after(&ring, found.slots[i], ahead))
                    prefetch(row)
                    prefetch(row + self.reward_offset)
                for stretch in self.stretches[: self.stretch_count]:
                    if stretch.rows_back == 0:  # The sum's last row has `next_obs`.
                        prefetch_range(row + stretch.start, stretch.nbytes)

    cdef void visit_rows(self, Found* found, Py_ssize_t start, Py_ssize_t stop) noexcept:
        """Note what the headers of some of a block's steps say: where their sums end, and where `obs` lies."""
        cdef Ring ring = self.store.ring  # Local copies, which the compiler can keep in registers.
        cdef Wholes wholes = self.store.frames.wholes
        cdef bint finds_obs = self.has_obs and self.store.frames.depth == 1
        cdef Py_ssize_t i, obs_offset = self.store.frames.leaves[0].offset
        cdef uint8_t* row
        cdef int32_t anchor
        for i in range(start, stop):
            row = found.last_rows[i] = found.rows[i]
            found.flags[i] = (<Header*>row).flags
            if found.steps[i] > 1:
                end_sum(&ring, found, i)
            if finds_obs:  # As `frame_at` does. Without stacks, an anchor has its leaves in the order of a row.
                anchor = anchors_of(row).obs
                if <uint32_t>anchor < <uint32_t>wholes.count:
                    found.obs[i] = entry_at(&wholes, anchor)
                else:
                    found.obs[i] = row_at(&ring, found.envs[i], slot_before(&ring, found.slots[i], 1)) + obs_offset

    cdef void copy_data(self, Found* found, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t first) noexcept:
        """Copy the stored fields of some steps of the block that begins at entry `first`."""
        cdef Py_ssize_t number, count = stop - start
        cdef Target* target
        cdef uint8_t* out
        cdef Leaf leaf
        for number in range(self.count):
            target = &self.targets[number]
            out = target.data + (first + start) * target.nbytes
            if target.kind <= REWARD_SUM:
                gather(out, &found.rows[start], target.place, target.nbytes, count)
            elif target.kind <= NEXT_OBS:
                leaf = self.store.frames.leaves[target.place]
                if self.store.frames.depth > 1:
                    self.copy_stacks(leaf, found, start, stop, target.kind, out)
                elif target.kind == OBS:
                    gather(out, &found.obs[start], leaf.whole_offset, target.nbytes, count)
                else:
                    gather(out, &found.last_rows[start], leaf.offset, target.nbytes, count)

    cdef void copy_stacks(
        self, Leaf leaf, const Found* found, Py_ssize_t start, Py_ssize_t stop, int kind, uint8_t* out
    ) noexcept:
        """Copy one leaf of some steps' `obs` or `next_obs`, in a store that has stacks."""
        cdef Ring ring = self.store.ring
        cdef Wholes wholes = self.store.frames.wholes
        cdef Py_ssize_t i, part, count = 0
        cdef uint8_t** frames = self.frames
        cdef Observation where
        for i in range(start, stop):
            if kind == OBS:
                where = obs_at(&ring, found.envs[i], found.slots[i])
            else:
                where = next_obs_at(&ring, found.envs[i], slot_after(&ring, found.slots[i], max(found.steps[i] - 1, 0)))
            for part in range(leaf.parts):
                frames[count] = <uint8_t*>frame_at(&ring, &wholes, &leaf, where, part)
                count += 1
        if leaf.runs <= 1:
            gather(out, frames, 0, leaf.frame_bytes, count)
            return
        for i in range(stop - start):
            interleave(out, frames + i * leaf.parts, leaf.parts, leaf.runs, leaf.frame_bytes // leaf.runs)
            out += leaf.parts * leaf.frame_bytes

    cdef void write_facts(
        self, const Found* found, const int64_t* ids, Py_ssize_t first, Py_ssize_t count, int64_t n_step, double gamma
    ) noexcept:
        """Write the arrays that say something about a block's steps, rather than hold their data."""
        cdef Py_ssize_t i, number, nbytes, place
        cdef uint8_t* out
        cdef int kind
        for number in range(self.count):
            kind, nbytes, place = self.targets[number].kind, self.targets[number].nbytes, self.targets[number].place
            out = self.targets[number].data + first * nbytes
            if kind == IDS:
                memcpy(out, ids + first, 8 * count)
            elif kind == FLAG:
                for i in range(count):
                    out[i] = found.flags[i] & <uint8_t>place != 0
                for i in range(0 if self.store.frames.depth else count):
                    if found.flags[i] == PAUSED:  # Such a row ends its episode once another row follows it.
                        out[i] = ids[first + i] < self.store.ring.cursors[found.envs[i]].head - 1
            elif kind == FIRST:
                for i in range(count):
                    out[i] = (<Header*>found.rows[i]).since == 0
            elif kind == MASK:
                memset(out, 1, count)
            elif kind == WEIGHT:
                for i in range(count):
                    (<float*>out)[i] = 1
            elif kind == STEPS:
                memcpy(out, found.steps, 4 * count)
            elif kind == DISCOUNT:
                write_discounts(found, count, n_step, gamma, nbytes // 4, <float*>out)
            elif kind == REWARD_SUM and n_step > 1:
                sum_rewards(self.store.ring, found, count, place, gamma, nbytes // 4, <float*>out)

    cdef void zero_gone(self, const Found* found, Py_ssize_t first, Py_ssize_t count) noexcept:
        cdef Py_ssize_t i, number
        cdef Target* target
        for i in range(count):
            for number in range(0 if found.steps[i] else self.count):
                target = &self.targets[number]
                if target.kind != IDS:
                    memset(target.data + (first + i) * target.nbytes, 0, target.nbytes)


cdef void keep_freed_batches(double batch_bytes) noexcept:
    """Have glibc reuse the memory of such batches. New pages from the system make a read of images six times slower.

    glibc keeps up to twice the largest block that it has seen freed (M_MMAP_THRESHOLD in mallopt(3)), and `obs` and
    `next_obs` together are just over that. So free one larger block, whose pages are never touched.
    """
    allocate_and_free(<size_t>min(2 * batch_bytes, <double>LARGEST_HEAP_BLOCK))


cdef inline cnp.ndarray new_array(cnp.dtype dtype, int ndim, cnp.npy_intp* shape, void* data):
    """Make an array on `data`, or with memory of its own if that is NULL."""
    Py_INCREF(dtype)
    cdef int flags = cnp.NPY_ARRAY_CARRAY if data else 0
    return PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, NULL, data, flags, NULL)


cdef object field_number(Store store, output):
    """Return the number under which the store would have a log for an output, or None."""
    if output.kind in ("obs", "next_obs"):
        return store.row_format.observations[output.place].obs
    for number, log in store.logs.items():
        if output.kind == "field" and output.field is log.field:
            return number
    return None


cdef object stretches_of(row_format, list outputs):
    """Return the `Stretch`es that are worth a prefetch, as an array. `gather` itself prefetches long fields."""
    needed = {(0, 0, row_format.header_bytes)}
    for output in outputs:
        if output.kind in ("field", "reward sum"):
            needed.add((0, output.place, output.field.nbytes))
        elif output.kind in ("obs", "next_obs"):
            leaf, newest = row_format.observations[output.place], int(output.kind == "obs")
            needed.update([(newest + part, leaf.offset, leaf.frame_bytes) for part in range(leaf.parts)])
    joined, total = [], 0
    for rows_back, start, nbytes in sorted(needed):
        if 0 < nbytes <= LONG_RUN and total < MOST_PREFETCHED:
            total += nbytes
            if joined and joined[-1][0] == rows_back and start < joined[-1][1] + joined[-1][2] + 64:
                joined[-1][2] = start + nbytes - joined[-1][1]
            else:
                joined.append([rows_back, start, nbytes])
    return np.array(joined, np.int64)


cdef inline bint find(Ring ring, const int64_t* ids, Py_ssize_t count, int64_t n_step, Found* found) noexcept nogil:
    """Find the rows of a block, as if no sum met an episode's end. Return whether every step is stored."""
    cdef bint complete = True
    cdef Py_ssize_t i
    cdef int64_t env, slot, steps
    for i in range(count):
        env = env_of(&ring, ids[i])
        if env >= 0:
            slot, steps = slot_of(&ring, env, ids[i]), min(n_step, ring.cursors[env].head - ids[i])
        else:
            env, slot, steps, complete = 0, 0, 0, False
        found.rows[i], found.slots[i] = row_at(&ring, env, slot), slot
        found.envs[i], found.steps[i] = <int32_t>env, <int32_t>steps
    return complete


cdef inline int64_t adds_before_one_leaves(const Ring* ring, const int64_t* ids, Py_ssize_t count) noexcept nogil:
    cdef int64_t deepest = 0
    cdef Py_ssize_t i
    for i in range(count):
        deepest = max(deepest, ring.cursors[ids[i] >> ring.env_shift].head - ids[i])
    return ring.slots - deepest


cdef inline void end_sum(const Ring* ring, Found* found, Py_ssize_t i) noexcept nogil:
    """Stop a step's sum at the end of its episode."""
    cdef uint8_t* row = found.rows[i]
    cdef int32_t steps = 1
    while steps < found.steps[i] and not (<Header*>row).flags:
        row = row_at(ring, found.envs[i], slot_after(ring, found.slots[i], steps))
        steps += 1
    found.last_rows[i], found.steps[i], found.flags[i] = row, steps, (<Header*>row).flags


cdef void sum_rewards(
    Ring ring, const Found* found, Py_ssize_t count, Py_ssize_t offset, double gamma, Py_ssize_t width, float* out
) noexcept nogil:
    """Replace each step's `width` rewards in `out` by their discounted sums."""
    cdef Py_ssize_t i, element, ahead
    cdef double total, scale
    cdef const uint8_t* row
    cdef float reward
    for element in range(width):
        for i in range(count):
            if found.steps[i] > 1:
                total, scale = out[i * width + element], 1
                for ahead in range(1, found.steps[i]):
                    row = row_at(&ring, found.envs[i], slot_after(&ring, found.slots[i], ahead))
                    memcpy(&reward, row + offset + 4 * element, 4)
                    scale *= gamma
                    total += scale * reward
                out[i * width + element] = <float>total


cdef inline void write_discounts(
    const Found* found, Py_ssize_t count, int64_t n_step, double gamma, Py_ssize_t width, float* out
) noexcept nogil:
    cdef Py_ssize_t i, element, _
    cdef double discount
    if n_step == 1 and width == 1:
        for i in range(count):
            out[i] = 0 if found.flags[i] & TERMINATED else <float>gamma
        return
    for i in range(count):
        discount = 0 if found.flags[i] & TERMINATED else gamma
        for _ in range(found.steps[i] - 1):
            discount *= gamma
        for element in range(width):
            out[i * width + element] = <float>discount
