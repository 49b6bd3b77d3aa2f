"""The frames of one compressed field. A field that is no stack has one frame.

A row holds an int64 *handle* in place of each frame. So the store shares, anchors and reads handles just as it does
frames, and knows nothing of compression.

Each env fills an open *group* with its new frames. A full group is compressed as one piece, since consecutive frames
are much alike: alone, an Atari frame takes about 650 bytes, and as one of six about 180. A group is dropped once the
last step that can show one of its frames has left. A handle is a group's number and a position in it.
"""

cimport cython
cimport numpy as cnp
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.bytes cimport PyBytes_AS_STRING
from libc.string cimport memcpy, memset

import struct
from collections import deque
from math import isqrt
from threading import get_ident

import numpy as np

from replaybank.host.store.compression.blobs import Codec, FileBlobs, MemoryBlobs, SharedBlobs

from replaybank.host.native.arrays cimport addresses_of, data_of, int64s
from replaybank.host.native.bytes cimport interleave

cnp.import_array()

_PUBLISHED = struct.Struct("3q")  # A group for other processes: its token, length and count.


cdef enum:
    GROUP_BYTES = 44_000  # A larger group compresses better, but a read unpacks all of it for any one frame.
    POSITION_BITS = 20
    GROUP_OVERHEAD = 72  # A `Group`, and its places in `groups` and in a queue.


@cython.final
@cython.no_gc
cdef class Group:
    def key(self):
        return self.last_user


cdef inline int64_t put_in(Group group, const uint8_t* frame, Py_ssize_t nbytes, int64_t last_user) noexcept:
    """Add a frame to an open group that has room for it, and return its handle."""
    memcpy(PyByteArray_AS_STRING(group.token) + group.count * nbytes, frame, nbytes)
    group.count, group.last_user = group.count + 1, max(group.last_user, last_user)
    return <int64_t>group.number << POSITION_BITS | (group.count - 1)


@cython.final
cdef class FrameLog:
    """Holds a field that has `parts` frames. In the user's array, each frame lies in `runs` separate runs of bytes.

    Attributes:
        lock: Guards the groups and the codec, which a background save uses without the engine's lock.
    """

    def __cinit__(self, field, Py_ssize_t parts, Py_ssize_t runs, config, storage):
        self.field, self.parts, self.runs, self.frame_bytes = field, parts, runs, field.nbytes // parts
        # An open group is not compressed, so it holds a small part of an env's slots. But with thousands of envs and
        # few slots each, groups of one frame would cost a call of the codec for every frame.
        most_frames = max(config.slots // 16, isqrt(config.slots))
        self.group_frames = max(1, min(GROUP_BYTES // self.frame_bytes, most_frames, 4096))
        self.codec, self.lock, self.storage, self.loading = Codec(), Lock(), storage, {}
        if storage.name is not None:
            self.blobs = SharedBlobs(storage)
        elif storage.on_disk:
            # A group that does not compress fills a whole number of cells, or very nearly.
            group_bytes = self.group_frames * self.frame_bytes
            cells = max(1, min(group_bytes // 1024, 128))
            raw_bytes = config.envs * config.slots * self.frame_bytes
            self.blobs = FileBlobs(storage, (group_bytes + cells - 1) // cells, raw_bytes)
        else:
            self.blobs = MemoryBlobs(storage)
        self.groups, self.unused_numbers = [None], []  # No group has the number 0, so a step that is gone reads zeros.
        self.open_groups, self.queues = [None] * config.envs, [deque() for _ in range(config.envs)]

    @property
    def nbytes(self):
        return self.blobs.nbytes + self.open_bytes + GROUP_OVERHEAD * len(self.groups)

    def publish(self):
        """Put a table of all groups in shared memory, which ends all adding. Return what `use_published` takes."""
        cdef Group group
        for group in self.open_groups:
            if group is not None and group.count:
                self.close(group)
        table = np.zeros((len(self.groups), 3), np.int64)
        for group in self.groups:
            if group is not None and not group.is_open:
                table[group.number] = group.token, group.length, group.count
        place = self.blobs.put(table.data), len(table), self.blobs.nbytes
        self.use_published(*place)
        return place

    def use_published(self, at, count, nbytes):
        self.published_at, self.published_count, self.blobs.nbytes, self.open_bytes = at, count, nbytes, 0
        self.groups = self.open_groups = self.queues = []

    cdef Group group_at(self, int64_t number):
        """Return a group, or None for a number that has none."""
        if not 0 < number < self.published_count:
            return self.groups[number] if 0 < number < len(self.groups) else None
        cdef Group group = Group.__new__(Group)
        entry = self.blobs.get(self.published_at + number * _PUBLISHED.size, _PUBLISHED.size)
        group.token, group.length, group.count = _PUBLISHED.unpack(entry)
        return group

    cdef Group new_group(self, bytearray space, Py_ssize_t full_at):
        """Open a group that fills `space`."""
        cdef Group group = Group.__new__(Group)
        if not self.unused_numbers:
            self.groups.append(None)
            self.unused_numbers.append(len(self.groups) - 1)
        group.number, group.token, group.full_at, group.is_open = self.unused_numbers.pop(), space, full_at, True
        self.groups[group.number] = group
        return group

    cdef bytearray close(self, Group group):
        """Seal an open group, and return the space that it filled."""
        cdef bytearray space = group.token
        self.seal(group, memoryview(space)[: group.count * self.frame_bytes])
        return space

    cdef int seal(self, Group group, object frames) except -1:
        """Give a group these bytes, compressed unless that makes them no smaller. If this fails, it keeps its own."""
        packed = self.codec.compress_group(frames)
        if len(packed) >= len(frames):
            packed = frames
        group.token = self.blobs.put(packed)
        group.length, group.is_open = len(packed), False
        return 0

    cdef object frames_of(self, Group group):
        """Return a group's frames, as bytes or as its open bytearray."""
        if group.is_open:
            return group.token
        nbytes, stored = group.count * self.frame_bytes, self.blobs.get(group.token, group.length)
        frames = stored if group.length == nbytes else self.codec.decompress(stored, nbytes)
        if type(frames) is not bytes or len(frames) != nbytes:
            raise SystemError("A group of frames has the wrong size.")
        return frames

    cdef int prepare(self, Py_ssize_t env, int64_t oldest) except -1:
        """Before an env's next step: drop its groups that no step shows, and open a new one if need be.

        This does all that can fail. The caller holds the lock.
        """
        cdef Group group
        queue = self.queues[env]
        while queue and (<Group>queue[0]).last_user < oldest:
            group = queue.popleft()
            self.groups[group.number] = None
            self.unused_numbers.append(group.number)
            self.blobs.free(group.token)
        group = self.open_groups[env]
        if group is None:
            # A step adds at most all frames of both its observations.
            nbytes = (self.group_frames - 1 + 2 * self.parts) * self.frame_bytes
            self.storage.growth.take(nbytes)
            # Envs begin with groups of different sizes. Otherwise one `add` would compress the groups of all.
            self.open_groups[env] = self.new_group(bytearray(nbytes), self.group_frames - env % self.group_frames)
            self.open_bytes += nbytes
        elif group.count >= group.full_at:
            space = self.close(group)
            self.open_groups[env] = None
            queue.append(group)
            self.open_groups[env] = self.new_group(space, self.group_frames)
        return 0

    cdef int64_t put(self, Py_ssize_t env, const uint8_t* frame, int64_t last_user) noexcept:
        """Add one of the frames that `prepare` has made room for, and return its handle."""
        return put_in(self.open_groups[env], frame, self.frame_bytes, last_user)

    def load(self, list runs not None, cnp.ndarray rows, slice given, cnp.ndarray out, slice stored):
        """Log the frames in the columns `given` of uint8 `rows`, and write their handles to `stored` of `out`.

        Each run is an env, the id of its last step, and its number of rows. A thread fills its group from one call
        to the next, since a block of wide steps holds only a few. One thread at a time may call this.
        """
        cdef Py_ssize_t width = len(rows.T), out_width = len(out.T), at = given.start, out_at = stored.start
        cdef const uint8_t* source = <uint8_t*>data_of(rows, cnp.NPY_UINT8, len(rows) * width)
        cdef uint8_t* target = <uint8_t*>data_of(out, cnp.NPY_UINT8, len(out) * out_width)
        cdef Py_ssize_t env, count, part, row, start = 0, parts = (given.stop - at) // self.frame_bytes
        cdef int64_t last, handle
        if not (0 <= at <= given.stop <= width and 0 <= out_at <= out_width - 8 * parts):
            raise SystemError("Frames were given in columns that the rows do not have.")
        cdef Group group
        cdef Py_ssize_t group_env
        group_env, group = self.loading.pop(get_ident(), (-1, None))
        for env, last, count in runs:
            if not 0 <= count <= min(len(rows), len(out)) - start:
                raise SystemError("A run was given with more rows than there are.")
            for row in range(start, start + count):
                for part in range(parts):
                    if group is None or env != group_env or group.count == group.full_at:
                        space = bytearray(self.group_frames * self.frame_bytes) if group is None else self.close(group)
                        group_env, group = env, self.new_group(space, self.group_frames)
                        self.queues[env].append(group)
                    handle = put_in(
                        group, source + row * width + at + part * self.frame_bytes, self.frame_bytes, last + self.parts
                    )
                    memcpy(target + row * out_width + out_at + 8 * part, &handle, 8)
            start += count
        if group is not None:
            self.loading[get_ident()] = group_env, group

    def finish_loading(self):
        while self.loading:
            self.close(self.loading.popitem()[1][1])
        self.queues = [deque(sorted(queue, key=Group.key)) for queue in self.queues]

    cdef int fetch(self, object handles, object targets) except -1:
        """Copy the frame of each handle to its address in `targets`. Each group is unpacked once."""
        cdef Py_ssize_t i, count = len(handles)
        order_array = np.argsort(handles).astype(np.int64, copy=False)
        cdef int64_t* order = int64s(order_array, count)
        cdef int64_t* wanted = int64s(handles, count)
        cdef uint8_t** addresses = <uint8_t**>data_of(targets, cnp.NPY_UINTP, count)
        cdef int64_t number, position, unpacked = 0
        cdef const char* frames = NULL
        cdef Group group = None
        for i in range(count):
            number, position = wanted[order[i]] >> POSITION_BITS, wanted[order[i]] & ((1 << POSITION_BITS) - 1)
            if number != unpacked:
                unpacked, group = number, self.group_at(number)
                if group is not None:
                    held = self.frames_of(group)
                    frames = PyByteArray_AS_STRING(held) if group.is_open else PyBytes_AS_STRING(held)
            if group is not None and position < group.count:
                memcpy(addresses[order[i]], frames + position * self.frame_bytes, self.frame_bytes)
            else:
                memset(addresses[order[i]], 0, self.frame_bytes)
        return 0

    def frames(self, list handles not None):
        """For each array of handles, return their frames one after the other, as uint8 `[n, frame_bytes]`."""
        outputs = [np.empty((each.size, self.frame_bytes), np.uint8) for each in handles]
        with self.lock:
            self.fetch(np.concatenate(handles, axis=None), np.concatenate([addresses_of(out) for out in outputs]))
        return outputs

    def arrays(self, list handles not None):
        """For each int64 `[..., parts]` array of handles, return the field as it was added."""
        return [
            self.stacked(frames).view(self.field.dtype).reshape(each.shape[:-1] + self.field.shape)
            for each, frames in zip(handles, self.frames(handles))
        ]

    def stacked(self, frames):
        """Move each `parts` consecutive frames back to the axis where they came, in place. Return flat bytes."""
        cdef Py_ssize_t i, size = self.parts * self.frame_bytes
        cdef uint8_t* stack = <uint8_t*>data_of(frames, cnp.NPY_UINT8)
        cdef uint8_t** apart
        if self.runs > 1:
            scratch = np.empty((self.parts, self.frame_bytes), np.uint8)
            addresses = addresses_of(scratch)
            apart = <uint8_t**>data_of(addresses, cnp.NPY_UINTP)
            for i in range(frames.size // size):
                memcpy(apart[0], stack + i * size, size)
                interleave(stack + i * size, apart, self.parts, self.runs, self.frame_bytes // self.runs)
        return frames.reshape(-1)

    cdef int rewrite(self, object handles, object values, list rewritten) except -1:
        """Append to `rewritten` a copy of each group with new frames for flat handles. Handle 0 is skipped.

        The field's frames must not be shared among steps. The caller holds the lock, and gives the list to `swap`
        if all went well, and in any case to `discard`.
        """
        cdef Group group, twin
        size, changes = self.frame_bytes, {}
        given = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        for entry, handle in enumerate(handles.tolist()):
            changes.setdefault(handle >> POSITION_BITS, []).append((handle & ((1 << POSITION_BITS) - 1), entry))
        for number, pairs in changes.items():
            if (group := self.group_at(number)) is None:
                continue
            twin = Group.__new__(Group)
            twin.number, twin.token, twin.is_open = number, bytearray(self.frames_of(group)), True
            frames = memoryview(twin.token)
            for position, entry in pairs:
                frames[position * size : (position + 1) * size] = given[entry * size : (entry + 1) * size]
            rewritten.append(twin)
            if not group.is_open:
                self.seal(twin, frames)
        return 0

    cdef void swap(self, list rewritten) noexcept:
        """Exchange the bytes of some groups with those of their copies."""
        cdef Group group, twin
        for twin in rewritten:
            group = self.groups[twin.number]
            group.token, twin.token = twin.token, group.token
            group.length, twin.length = twin.length, group.length

    cdef int discard(self, list rewritten) except -1:
        cdef Group twin
        for twin in rewritten:
            if not twin.is_open:
                self.blobs.free(twin.token)
        return 0
