"""Moving the frames of a stack to and from its first axis."""

from numpy import ndarray

from replaybank.host.kernels.compiler import kernel
from replaybank.host.kernels.raw import copy, load_u8, store_i32


@kernel
def swap_axes(source: ndarray, out: ndarray, one: int, other: int, size: int) -> None:
    """Turn `[n, one, other, size]` bytes into `[n, other, one, size]`."""
    for base in range(0, len(out), one * other * size):
        if one == 4 and size == 1:
            # Four grey frames, channels last. As whole words this loop is vectorised.
            for j in range(other):
                at = base + j
                low = load_u8(source, at) | load_u8(source, at + other) << 8
                high = load_u8(source, at + 2 * other) | load_u8(source, at + 3 * other) << 8
                store_i32(out, base + 4 * j, low | high << 16)
        else:
            for i in range(one):
                for j in range(other):
                    copy(out, base + (j * one + i) * size, source, base + (i * other + j) * size, size)
