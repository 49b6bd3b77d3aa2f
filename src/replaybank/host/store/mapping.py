"""Files as memory, through the C library.

Python's own calls fall short. Before 3.13, `mmap.mmap` keeps one more open file for each part that it maps. And builds
that are made to run on old systems, such as conda-forge's and uv's, have no `os.memfd_create`.
"""

import ctypes
import functools
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p

_FAILED = c_void_p(-1).value
_MFD_CLOEXEC = 1


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes, libc.mmap.restype = [c_void_p, c_size_t, c_int, c_int, c_int, c_long], c_void_p
    libc.munmap.argtypes, libc.madvise.argtypes = [c_void_p, c_size_t], [c_void_p, c_size_t, c_int]
    return libc


def memory_file(name: str) -> int:
    """Open a new file that lies in memory and has no path. This needs Linux."""
    descriptor = _libc().memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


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
