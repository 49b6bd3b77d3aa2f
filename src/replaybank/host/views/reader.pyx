"""Reading a chosen tree of arrays for a batch of ids, each with the n-step sum that starts at it."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy, memset

import optree

from replaybank.core.records import NAMESPACE

from replaybank.host.native.arrays cimport int64s
from replaybank.host.native.bytes cimport copy, prefetch_range
from replaybank.host.native.structure cimport Structure
from replaybank.host.store.frames cimport Observation, Stack, Wholes, frame_at, next_obs_at, obs_at
from replaybank.host.store.ring cimport TERMINATED, Header, Ring, env_of, row_at, slot_after, slot_before, slot_of
from replaybank.host.store.stack_axis cimport copy_runs, interleave_four
from replaybank.host.store.store cimport Store


cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    # It takes over a reference to `dtype`.
    cnp.ndarray PyArray_NewFromDescr(
        PyTypeObject* kind, cnp.dtype dtype, int ndim, cnp.npy_intp* shape, void* strides, void* data, int flags, void* base
    )

cnp.import_array()


cdef enum:
    FIELD, REWARD_SUM, OBS, NEXT_OBS, FLAG, FIRST, DISCOUNT, STEPS, MASK, WEIGHT, IDS

KINDS = ["field", "reward sum", "obs", "next_obs", "flag", "first", "discount", "steps", "mask", "weight", "ids"]


cdef enum:
    BLOCK = 256  # How many steps are read at a time.
    PREFETCH_STEPS = 12  # How many steps before it is read a row is asked for.
    PREFETCH_LIMIT = 768  # The processor follows longer runs of bytes by itself.


@cython.final
cdef class Reader:
    """Reads a tree of `Output`s from a store. Only the bytes that those need are touched."""

    def __cinit__(self, Store store not None, tree):
        cdef Target* target
        cdef Py_ssize_t i
        self.outputs, spec = optree.tree_flatten(tree, namespace=NAMESPACE)
        self.store, self.structure, self.count = store, Structure(spec), len(self.outputs)
        self.targets = <Target*>PyMem_Calloc(self.count + 1, sizeof(Target))
        if self.targets == NULL:
            raise MemoryError
        kinds = [KINDS.index(output.kind) for output in self.outputs]
        row_format = store.row_format
        self.has_header = row_format.header_bytes > 0
        end, older_frames = max(row_format.header_bytes, 1), []
        for i, number in enumerate(sorted(range(self.count), key=kinds.__getitem__)):
            output, target = self.outputs[number], &self.targets[i]
            target.kind, target.place, target.leaf_number = kinds[number], output.place, number
            target.dtype, target.shape = <PyObject*>output.field.dtype, <PyObject*>output.field.shape
            target.nbytes = output.field.nbytes
            self.fields_end += target.kind <= REWARD_SUM
            self.obs_end += target.kind <= OBS
            self.next_obs_end += target.kind <= NEXT_OBS
            if target.kind <= REWARD_SUM:
                end = max(end, output.place + target.nbytes)
            elif target.kind <= NEXT_OBS:
                leaf = row_format.observations[output.place]
                if target.kind == NEXT_OBS:
                    end = max(end, leaf.offset + leaf.frame_bytes)
                if leaf.frame_bytes and (target.kind == OBS or leaf.parts > 1):
                    older_frames.append(leaf)

        self.prefetch_bytes = min(end, PREFETCH_LIMIT, row_format.width)
        if older_frames:
            self.frames_offset = min([leaf.offset for leaf in older_frames])
            span = max([leaf.offset + leaf.frame_bytes for leaf in older_frames]) - self.frames_offset
            rows = max([leaf.parts for leaf in older_frames])
            if span * rows <= PREFETCH_LIMIT:  # Larger frames are images.
                self.prefetch_frame_bytes, self.prefetch_rows = span, rows

    def __dealloc__(self):
        PyMem_Free(self.targets)

    cpdef object read(self, cnp.ndarray ids, int64_t n_step=1, double gamma=1.0):
        """Return the tree for int64 `ids` of any shape, which then leads each array's."""
        cdef const int64_t* steps = int64s(ids)
        cdef Py_ssize_t i, first, count, total = cnp.PyArray_SIZE(ids)
        cdef list arrays = [None] * self.count
        for i in range(self.count):
            arrays[self.targets[i].leaf_number] = new_output(ids, &self.targets[i])
        # Making an array can run Python code, even another read. From here on none runs until the arrays are full.
        for i in range(self.count):
            self.targets[i].data = <uint8_t*>cnp.PyArray_DATA(<cnp.ndarray>arrays[self.targets[i].leaf_number])

        cdef Found found[BLOCK]
        cdef bint complete
        n_step = max(n_step, 1) if self.has_header else 1
        first = 0
        while first < total:
            count = min(<Py_ssize_t>BLOCK, total - first)
            complete = find(self.store.ring, steps + first, count, n_step, found)
            self.copy_steps(found, first, count, n_step)
            self.finish_outputs(found, steps, first, count, gamma, complete)
            first += count
        return self.structure.join(arrays)

    cdef void copy_steps(self, Found* found, Py_ssize_t first, Py_ssize_t count, int64_t n_step) noexcept:
        """Copy the data of a block of steps, and note what their headers say.

        This is bound by cache misses. So it goes step by step, and asks for one later step's rows in each turn: a
        processor drops prefetches that come in a burst.
        """
        # Local copies, which the compiler need not read again after every byte that is written.
        cdef Ring ring = self.store.ring
        cdef Wholes wholes = self.store.frames.wholes
        cdef const Stack* stacks = self.store.frames.stacks
        cdef const Target* targets = self.targets
        cdef Py_ssize_t fields_end = self.fields_end, obs_end = self.obs_end, next_obs_end = self.next_obs_end
        cdef Py_ssize_t row_bytes = self.prefetch_bytes, frame_bytes = self.prefetch_frame_bytes
        cdef Py_ssize_t frames_offset = self.frames_offset, rows_before = self.prefetch_rows
        cdef Py_ssize_t rows_after = min(n_step, ring.span, PREFETCH_LIMIT // max(row_bytes, 1)) - 1
        cdef bint has_header = self.has_header
        cdef Py_ssize_t i, j, entry
        cdef int64_t last
        cdef Found* step
        cdef const uint8_t* row
        cdef Observation where
        for i in range(-PREFETCH_STEPS, count):
            if i + PREFETCH_STEPS < count and row_bytes:
                step = &found[i + PREFETCH_STEPS]
                for j in range(rows_before, 0, -1):
                    prefetch_range(row_at(&ring, step.env, slot_before(&ring, step.slot, j)) + frames_offset, frame_bytes)
                prefetch_range(row_at(&ring, step.env, step.slot), row_bytes)
                for j in range(rows_after):
                    prefetch_range(row_at(&ring, step.env, slot_after(&ring, step.slot, j + 1)), row_bytes)
            if i < 0 or not found[i].steps:
                continue

            step, entry = &found[i], first + i
            row, last = row_at(&ring, step.env, step.slot), step.slot
            for j in range(fields_end):
                copy(targets[j].data + entry * targets[j].nbytes, row + targets[j].place, targets[j].nbytes)
            if not has_header:
                continue
            step.flags, step.is_first = (<Header*>row).flags, (<Header*>row).since == 0
            if step.steps > 1:
                last = end_sum(&ring, step)
            if fields_end < obs_end:
                where = obs_at(&ring, step.env, step.slot)
                for j in range(fields_end, obs_end):
                    copy_stack(&ring, &wholes, &stacks[targets[j].place], where, targets[j].data + entry * targets[j].nbytes)
            if obs_end < next_obs_end:
                where = next_obs_at(&ring, step.env, last)
                for j in range(obs_end, next_obs_end):
                    copy_stack(&ring, &wholes, &stacks[targets[j].place], where, targets[j].data + entry * targets[j].nbytes)

    cdef void finish_outputs(
        self, const Found* found, const int64_t* ids, Py_ssize_t first, Py_ssize_t count, double gamma, bint complete
    ) noexcept:
        """Write the arrays that say something about a block's steps, and zeros for the steps that are gone."""
        cdef Py_ssize_t i, j, nbytes, place
        cdef uint8_t* out
        cdef int kind
        for j in range(self.count):
            kind, nbytes, place = self.targets[j].kind, self.targets[j].nbytes, self.targets[j].place
            out = self.targets[j].data + first * nbytes
            if kind == IDS:
                memcpy(out, ids + first, 8 * count)
                continue
            if kind == FLAG:
                for i in range(count):
                    out[i] = found[i].flags & place != 0
            elif kind == FIRST:
                for i in range(count):
                    out[i] = found[i].is_first
            elif kind == MASK:
                memset(out, 1, count)
            elif kind == WEIGHT:
                for i in range(count):
                    (<float*>out)[i] = 1
            elif kind == STEPS:
                for i in range(count):
                    (<int32_t*>out)[i] = found[i].steps
            elif kind == DISCOUNT:
                write_discounts(found, count, gamma, nbytes // 4, <float*>out)
            elif kind == REWARD_SUM:
                for i in range(count):
                    if found[i].steps > 1:
                        sum_rewards(&self.store.ring, &found[i], place, gamma, nbytes // 4, <float*>(out + i * nbytes))
            if not complete:
                for i in range(count):
                    if not found[i].steps:
                        memset(out + i * nbytes, 0, nbytes)


cdef inline cnp.ndarray new_output(cnp.ndarray ids, const Target* target):
    cdef cnp.npy_intp shape[128]  # An array, and so also a field, has at most 64 axes.
    cdef int ndim = cnp.PyArray_NDIM(ids), axis
    for axis in range(ndim):
        shape[axis] = cnp.PyArray_DIM(ids, axis)
    for length in <tuple>target.shape:
        shape[ndim] = length
        ndim += 1
    Py_INCREF(<object>target.dtype)
    return PyArray_NewFromDescr(&PyArray_Type, <cnp.dtype>target.dtype, ndim, shape, NULL, NULL, 0, NULL)


cdef bint find(Ring ring, const int64_t* ids, Py_ssize_t count, int64_t n_step, Found* found) noexcept nogil:
    """Fill `found` as if no sum met an episode's end, without reading a row. Return whether every step is stored."""
    cdef bint complete = True
    cdef Py_ssize_t i
    cdef int64_t env, steps
    for i in range(count):
        env = env_of(&ring, ids[i])
        if env >= 0:
            steps = min(n_step, ring.cursors[env].head - ids[i])
            found[i] = Found(<int32_t>env, <int32_t>steps, slot_of(&ring, env, ids[i]), 0, False)
        else:
            found[i], complete = Found(0, 0, 0, 0, False), False
    return complete


cdef inline int64_t end_sum(const Ring* ring, Found* step) noexcept nogil:
    """Stop a step's sum at the end of its episode. Return the slot of its last step."""
    cdef int64_t slot = step.slot
    cdef int32_t steps = 1
    while steps < step.steps and not step.flags:
        slot, steps = slot_after(ring, slot, 1), steps + 1
        step.flags = (<Header*>row_at(ring, step.env, slot)).flags
    step.steps = steps
    return slot


cdef inline void copy_stack(
    const Ring* ring, const Wholes* wholes, const Stack* stack, Observation where, uint8_t* out
) noexcept nogil:
    """Copy one leaf of an observation, with its frames on the axis where they came."""
    if stack.parts == 1:
        copy(out, frame_at(ring, wholes, stack, where, 0), stack.frame_bytes)
    else:
        copy_frames(ring[0], wholes[0], stack, where, out)


cdef void copy_frames(Ring ring, Wholes wholes, const Stack* stack, Observation where, uint8_t* out) noexcept nogil:
    cdef Py_ssize_t part, run_bytes = stack.frame_bytes // stack.runs
    cdef const uint8_t* four[4]
    if stack.parts == 4 and run_bytes == 1:
        for part in range(4):
            four[part] = frame_at(&ring, &wholes, stack, where, part)
        interleave_four(out, four[0], four[1], four[2], four[3], stack.frame_bytes)
        return
    for part in range(stack.parts):
        copy_runs(
            out + part * run_bytes,
            stack.parts * run_bytes,
            frame_at(&ring, &wholes, stack, where, part),
            run_bytes,
            stack.runs,
            run_bytes,
        )


cdef inline void sum_rewards(
    const Ring* ring, const Found* step, Py_ssize_t offset, double gamma, Py_ssize_t width, float* out
) noexcept nogil:
    """Replace a step's `width` rewards in `out` by their discounted sums."""
    cdef Py_ssize_t element, _
    cdef double total, scale
    cdef int64_t slot
    cdef float reward
    for element in range(width):
        total, scale, slot = out[element], 1, step.slot
        for _ in range(step.steps - 1):
            slot, scale = slot_after(ring, slot, 1), scale * gamma
            memcpy(&reward, row_at(ring, step.env, slot) + offset + 4 * element, 4)
            total += scale * reward
        out[element] = <float>total


cdef inline void write_discounts(
    const Found* found, Py_ssize_t count, double gamma, Py_ssize_t width, float* out
) noexcept nogil:
    cdef Py_ssize_t i, element, _
    cdef double discount
    for i in range(count):
        discount = 0 if found[i].flags & TERMINATED else gamma
        for _ in range(found[i].steps - 1):
            discount *= gamma
        if width == 1:
            out[i] = <float>discount
        else:
            for element in range(width):
                out[i * width + element] = <float>discount
