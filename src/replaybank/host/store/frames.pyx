"""The room for whole observations, which grows without moving what is stored. frames.pxd explains its use."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport INT32_MAX, int32_t, uint8_t
from libc.string cimport memmove

import numpy as np

from replaybank.host.native.arrays cimport addresses_of, data_of, keep, zeroed

cnp.import_array()

# Large enough that the table of pages stays in the cache.
cdef Py_ssize_t PAGE_BYTES = 1 << 16


@cython.final
cdef class Frames:
    """The leaves of a store's observations, and its entries for whole observations."""

    def __cinit__(self, row_format, storage, config):
        self.leaf_count, self.depth = len(row_format.observations), row_format.depth
        self.storage, self.kept = storage, []
        self.leaves = <Leaf*>zeroed(self.kept, (self.leaf_count + 1) * sizeof(Leaf))
        for number, leaf in enumerate(row_format.observations):
            self.leaves[<Py_ssize_t>number] = leaf._asdict()
        self.page_table, self.free_list = np.zeros(0, np.uintp), np.zeros(0, np.int32)
        self.wholes.entry_bytes = row_format.whole_bytes
        self.wholes.room = <Room*>keep(self.kept, storage.bookkeeping(sizeof(Room)))
        # A step can need an entry for `obs` and, if it is stacked, one for `next_obs`.
        self.most_entries = config.envs * (config.slots + 1) * min(self.depth, 2)
        if storage.name is None:
            entries = min(PAGE_BYTES // max(self.wholes.entry_bytes, 1), config.envs * config.slots // 64)
            self.wholes.page_shift = max(<object>entries, 1).bit_length() - 1
        else:
            self._map_all(min(self.most_entries, INT32_MAX))

    @property
    def nbytes(self):
        return self.wholes.room.made * (self.wholes.entry_bytes + 4) + self.page_table.nbytes

    def _map_all(self, count):
        """Take addresses for all entries, but no memory. Then no process has to map what another one adds."""
        entry_bytes = <object>self.wholes.entry_bytes
        self.shared_entries, self.shared_list = self.storage.sparse(count * entry_bytes), self.storage.sparse(4 * count)
        start = <size_t>data_of(self.shared_entries.array, cnp.NPY_UINT8)
        self.page_table = np.array([start, start + (entry_bytes << 30)], np.uintp)
        self.wholes.pages, self.wholes.page_shift = <uint8_t**>data_of(self.page_table, cnp.NPY_UINTP), 30
        self.wholes.free, self.wholes.count = <int32_t*>data_of(self.shared_list.array, cnp.NPY_UINT8), count

    def grow(self, entries):
        """Add at least this many free entries. If that fails, nothing has changed."""
        cdef Room* room = self.wholes.room
        cdef int32_t entry, count = self._add_pages(entries) if self.shared_list is None else self._reserve(entries)
        # The new entries go under those that were free, and the lowest of them is taken first.
        memmove(self.wholes.free + (count - room.made), self.wholes.free, room.free_count * sizeof(int32_t))
        for entry in range(room.made, count):
            self.wholes.free[count - 1 - entry] = entry
        room.free_count += count - room.made
        room.made = count

    def _reserve(self, entries):
        made, entry_bytes = <object>self.wholes.room.made, <object>self.wholes.entry_bytes
        if made + entries > self.wholes.count:
            raise MemoryError(f"This buffer holds at most {self.wholes.count} whole observations.")
        self.shared_entries.reserve(made * entry_bytes, (made + entries) * entry_bytes)
        self.shared_list.reserve(4 * made, 4 * (made + entries))
        return made + entries

    def _add_pages(self, entries):
        cdef Wholes wholes = self.wholes
        page_entries = 1 << wholes.page_shift
        pages = (entries + page_entries - 1) // page_entries
        count = wholes.count + pages * page_entries
        if count > INT32_MAX:
            raise MemoryError(f"A buffer holds at most {INT32_MAX} whole observations.")
        page_bytes = page_entries * wholes.entry_bytes
        segment = self.storage.add_segment("spill", pages * page_bytes)
        page_table = np.concatenate([self.page_table, addresses_of(segment.reshape(pages, page_bytes))])
        free_list = np.zeros(count, np.int32)
        free_list[: wholes.room.free_count] = self.free_list[: wholes.room.free_count]
        wholes.pages = <uint8_t**>data_of(page_table, cnp.NPY_UINTP)
        wholes.free, wholes.count = <int32_t*>data_of(free_list, cnp.NPY_INT32), count
        self.kept.append(segment)
        self.wholes, self.page_table, self.free_list = wholes, page_table, free_list
        return count

    cdef void free_all(self) noexcept:
        cdef int32_t entry, made = self.wholes.room.made
        for entry in range(made):
            self.wholes.free[entry] = made - 1 - entry
        self.wholes.room.free_count = made
