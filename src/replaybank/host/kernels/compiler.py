"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they do without Numba's reference counting, which costs on every call.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and cache it on disk.

    It keeps the GIL: beside a busy thread, getting that back takes far longer than the kernel runs.
    """
    return _cached(function, nogil=False)


def long_kernel(function: Function) -> Function:
    """Like `kernel`, but it lets go of the GIL, so that other threads work meanwhile."""
    return _cached(function, nogil=True)


def _cached(function: Function, nogil: bool) -> Function:
    # Numba's cache does not tell checked code from unchecked code.
    if not numba.config.BOUNDSCHECK:
        try:
            return cast(Function, numba.njit(cache=True, nogil=nogil, **_OPTIONS)(function))
        except RuntimeError:  # There is no folder to write a cache in.
            pass
    return cast(Function, numba.njit(nogil=nogil, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))
