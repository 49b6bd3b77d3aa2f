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
from libc.stdint cimport int64_t, uint8_t, uintptr_t
from libc.string cimport memcpy, memset

import struct
from collections import deque

import numpy as np

from replaybank.host.store.compression.blobs import Codec, FileBlobs, MemoryBlobs, SharedBlobs

from replaybank.host.native.arrays cimport data_of, int64s
from replaybank.host.native.lock cimport Lock
from replaybank.host.store.stack_axis cimport copy_runs, interleave_four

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


@cython.final
cdef class FrameLog:
    """Holds a field that has `parts` frames, each in `runs` separate runs of bytes of the user's array.

    Attributes:
        lock: Guards the groups and the codec, which a background save uses without the engine's lock.
    """

    def __cinit__(self, field, Py_ssize_t parts, Py_ssize_t runs, config, storage):
        self.field, self.parts, self.runs, self.frame_bytes = field, parts, runs, field.nbytes // parts
        self.group_frames = max(1, min(GROUP_BYTES // self.frame_bytes, config.slots // 16, 4096))
        self.codec, self.lock = Codec(), Lock()
        if storage.name is not None:
            self.blobs = SharedBlobs(storage)
        elif storage.on_disk:
            # A group that does not compress fills a whole number of cells, or very nearly.
            group_bytes = self.group_frames * self.frame_bytes
            cells = max(1, min(group_bytes // 1024, 128))
            raw_bytes = config.envs * config.slots * self.frame_bytes
            self.blobs = FileBlobs(storage, (group_bytes + cells - 1) // cells, raw_bytes)
        else:
            self.blobs = MemoryBlobs()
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
                self.seal(group, memoryview(group.token)[: group.count * self.frame_bytes])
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

    cdef Group new_group(self):
        cdef Group group = Group.__new__(Group)
        if not self.unused_numbers:
            self.unused_numbers.append(len(self.groups))
            self.groups.append(None)
        group.number = self.unused_numbers.pop()
        self.groups[group.number] = group
        return group

    cdef int seal(self, Group group, object frames) except -1:
        """Give a group these bytes, compressed unless that makes them no smaller. If this fails, it keeps its own."""
        packed = self.codec.compress(frames)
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

    cdef bint prepare(self, Py_ssize_t env, int64_t oldest) except -1:
        """Do all that can fail before an env's next step. Return whether more memory is now in use."""
        self.lock.acquire()
        try:
            return self.turn_over(env, oldest)
        finally:
            self.lock.release()

    cdef bint turn_over(self, Py_ssize_t env, int64_t oldest) except -1:
        """Drop the env's groups that no step shows, and open a new one if need be."""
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
            space = bytearray((self.group_frames - 1 + 2 * self.parts) * self.frame_bytes)
            self.open_bytes += len(space)
        elif group.count >= self.group_frames:
            space = group.token
            self.seal(group, memoryview(space)[: group.count * self.frame_bytes])
            self.open_groups[env] = None
            queue.append(group)
        else:
            return False
        group = self.new_group()
        group.token, group.is_open, self.open_groups[env] = space, True, group
        return True

    cdef int64_t put(self, Py_ssize_t env, const uint8_t* frame, int64_t last_user) noexcept:
        """Add one of the frames that `prepare` has made room for, and return its handle."""
        cdef Group group = self.open_groups[env]
        memcpy(PyByteArray_AS_STRING(group.token) + group.count * self.frame_bytes, frame, self.frame_bytes)
        group.count, group.last_user = group.count + 1, last_user
        return <int64_t>group.number << POSITION_BITS | (group.count - 1)

    def load(self, Py_ssize_t env, frames, int64_t last_user):
        """Store uint8 `[n, frame_bytes]` frames in groups of their own, and return their handles."""
        cdef Group group
        handles = np.empty(len(frames), np.int64)
        for start in range(0, len(frames), self.group_frames):
            some = np.ascontiguousarray(frames[start : start + self.group_frames])
            group = self.new_group()
            group.count, group.last_user = len(some), last_user
            self.seal(group, some.reshape(-1).data)
            self.queues[env].append(group)
            handles[start : start + len(some)] = (<int64_t>group.number << POSITION_BITS) + np.arange(len(some))
        return handles

    def finish_loading(self):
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
        targets = [
            np.arange(len(out), dtype=np.uintp) * np.uintp(self.frame_bytes)
            + np.uintp(<uintptr_t>data_of(out, cnp.NPY_UINT8))
            for out in outputs
        ]
        with self.lock:
            self.fetch(np.concatenate(handles, axis=None), np.concatenate(targets))
        return outputs

    def arrays(self, list handles not None):
        """For each int64 `[..., parts]` array of handles, return the field as it was added."""
        return [
            self.stacked(frames).view(self.field.dtype).reshape(each.shape[:-1] + self.field.shape)
            for each, frames in zip(handles, self.frames(handles))
        ]

    def stacked(self, frames):
        """Move each `parts` consecutive frames back to the axis where they came, in place. Return flat bytes."""
        cdef Py_ssize_t i, part, size = self.frame_bytes, run = size // self.runs
        cdef uint8_t* stack = <uint8_t*>data_of(frames, cnp.NPY_UINT8)
        cdef uint8_t* apart
        if self.runs > 1:
            scratch = np.empty(self.parts * size, np.uint8)
            apart = <uint8_t*>data_of(scratch, cnp.NPY_UINT8)
            for i in range(frames.size // (self.parts * size)):
                memcpy(apart, stack, self.parts * size)
                if self.parts == 4 and run == 1:
                    interleave_four(stack, apart, apart + size, apart + 2 * size, apart + 3 * size, size)
                else:
                    for part in range(self.parts):
                        copy_runs(stack + part * run, self.parts * run, apart + part * size, run, self.runs, run)
                stack += self.parts * size
        return frames.reshape(-1)

    def overwrite(self, handles, bytes data not None):
        """Replace the frames of flat handles, in order, for a field that no steps share. Handle 0 is skipped."""
        cdef Group group
        size, changes, values = self.frame_bytes, {}, memoryview(data)
        for entry, handle in enumerate(handles.tolist()):
            if handle:
                changes.setdefault(handle >> POSITION_BITS, []).append((handle & ((1 << POSITION_BITS) - 1), entry))
        for number, pairs in changes.items():
            group = self.groups[number]
            if group is None:
                continue
            with self.lock:
                frames = memoryview(group.token if group.is_open else bytearray(self.frames_of(group)))
                for position, entry in pairs:
                    frames[position * size : (position + 1) * size] = values[entry * size : (entry + 1) * size]
                if not group.is_open:
                    old = group.token
                    self.seal(group, frames)
                    self.blobs.free(old)
