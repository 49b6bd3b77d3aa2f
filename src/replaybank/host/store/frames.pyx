"""The room for whole observations, which grows without moving what is stored. frames.pxd explains its use."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport INT32_MAX, int32_t, uint8_t

import numpy as np

from replaybank.host.native.arrays cimport data_of

cnp.import_array()

# Large enough that the table of pages stays in the cache.
cdef Py_ssize_t PAGE_BYTES = 1 << 16


@cython.final
cdef class Frames:
    """The stacks of a row format, and the entries for the whole observations of a store with `steps` slots."""

    def __cinit__(self, row_format, storage, Py_ssize_t steps):
        self.stack_count, self.depth = len(row_format.observations), row_format.depth
        self.stacks = <Stack*>PyMem_Calloc(self.stack_count + 1, sizeof(Stack))
        if self.stacks == NULL:
            raise MemoryError
        for number, leaf in enumerate(row_format.observations):
            self.stacks[<Py_ssize_t>number] = leaf._asdict()
        self.storage, self.segments = storage, []
        self.page_table, self.free_list = np.zeros(0, np.uintp), np.zeros(0, np.int32)
        self.wholes.entry_bytes = row_format.whole_bytes
        entries = min(PAGE_BYTES // max(self.wholes.entry_bytes, 1), steps // 64)
        self.wholes.page_shift = max(<object>entries, 1).bit_length() - 1

    def __dealloc__(self):
        PyMem_Free(self.stacks)

    @property
    def nbytes(self):
        return self.wholes.count * self.wholes.entry_bytes + self.page_table.nbytes + self.free_list.nbytes

    def grow(self, entries):
        """Add at least this many free entries. If that fails, nothing has changed."""
        cdef Wholes wholes = self.wholes
        page_entries = 1 << wholes.page_shift
        pages = (entries + page_entries - 1) // page_entries
        count = wholes.count + pages * page_entries
        if count > INT32_MAX:
            raise MemoryError(f"A buffer holds at most {INT32_MAX} whole observations.")
        page_bytes = page_entries * wholes.entry_bytes
        segment = self.storage.add_segment("spill", pages * page_bytes)
        start = <size_t>data_of(segment, cnp.NPY_UINT8, pages * page_bytes)
        addresses = np.arange(pages, dtype=np.uintp) * np.uintp(page_bytes) + np.uintp(start)
        page_table = np.concatenate([self.page_table, addresses])
        # The new entries go under those that were free, and the lowest of them is taken first.
        free_list, added = np.zeros(count, np.int32), count - wholes.count
        free_list[:added] = np.arange(wholes.count, count)[::-1]
        free_list[added : added + wholes.free_count] = self.free_list[: wholes.free_count]
        wholes.pages = <uint8_t**>data_of(page_table, cnp.NPY_UINTP)
        wholes.free = <int32_t*>data_of(free_list, cnp.NPY_INT32)
        wholes.count, wholes.free_count = count, wholes.free_count + added
        self.segments.append(segment)
        self.wholes, self.page_table, self.free_list = wholes, page_table, free_list

    cdef void free_all(self) noexcept:
        cdef int32_t entry
        for entry in range(self.wholes.count):
            self.wholes.free[entry] = self.wholes.count - 1 - entry
        self.wholes.free_count = self.wholes.count
