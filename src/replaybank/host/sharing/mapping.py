"""Mapping a part of a file, on Linux. Before Python 3.13, `mmap.mmap` keeps one more open file for each part."""

import ctypes
import functools
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p

_FAILED = c_void_p(-1).value


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes, libc.mmap.restype = [c_void_p, c_size_t, c_int, c_int, c_int, c_long], c_void_p
    libc.munmap.argtypes, libc.madvise.argtypes = [c_void_p, c_size_t], [c_void_p, c_size_t, c_int]
    return libc


class Mapping:
    """Bytes that `np.asarray` takes without a copy. They stay mapped for as long as any such array lives."""

    def __init__(self, descriptor: int, start: int, nbytes: int) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc().mmap(None, nbytes, access, mmap.MAP_SHARED, descriptor, start)
        if address == _FAILED:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        self._place = address, nbytes
        unmap = weakref.finalize(self, _libc().munmap, *self._place)
        unmap.atexit = False  # A later exit handler may still use the buffer.
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (address, False),
        }

    def advise(self, advice: int) -> None:
        """Call `madvise`, which the system is free to refuse."""
        _libc().madvise(*self._place, advice)
