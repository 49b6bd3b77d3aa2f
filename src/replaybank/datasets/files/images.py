"""Frames: recognising them by their shape, decoding PNG and JPEG, and resizing."""

import functools
import io
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank.core.errors import needs_extra
from replaybank.datasets.errors import damage
from replaybank.datasets.files import arrays
from replaybank.datasets.files.arrays import LazyArray, read_ahead
from replaybank.datasets.trees import ArraySpec

_CODECS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")
"""Pillow is held to these, because for some other types of file it starts a program."""

_DEEP_MODES = {"I;16": np.uint16, "I;16B": np.uint16, "I": np.int32, "F": np.float32}
"""Pillow's modes of more than 8 bits a pixel, such as depth, whose values are kept as they are."""


@functools.cache
def _pillow() -> Any:
    with needs_extra("datasets", "Decoding or resizing images"):
        from PIL import Image
    return Image


def height_axis(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int | None:
    """The axis of a frame's height, which its width follows, or None if one step's value is no frame.

    Frames of uint8 may be grey, stacked, or have their channels first. Any other dtype needs an axis of
    at most 4 channels, so that a point cloud or a matrix of features is not taken for a frame.
    """
    if len(shape) < 2 or dtype.kind not in "iuf":
        return None
    if len(shape) == 2:
        return 0 if dtype == np.uint8 and min(shape) >= 16 else None
    channels_last = shape[-1] <= 4 or (len(shape) == 3 and shape[2] < shape[0])
    axis = len(shape) - (3 if channels_last else 2)
    side, channels = min(shape[axis : axis + 2]), shape[-1 if channels_last else -3]
    is_frame = side >= 8 if dtype == np.uint8 else side >= 16 and channels <= 4
    return axis if is_frame else None


def _decoding(name: str) -> damage:
    kinds = OSError, SyntaxError, ValueError, EOFError, struct.error, _pillow().DecompressionBombError
    subject = f"{name!r}: expected PNG or JPEG images, got one that is"
    return damage(*kinds, subject=subject, advice="Leave it out with omit=.")


def _open(encoded: Any, keeps_grey: bool) -> tuple[Any, ArraySpec]:
    image = _pillow().open(io.BytesIO(bytes(encoded)), formats=_CODECS)
    channels = 1 if image.mode in _DEEP_MODES or (keeps_grey and image.mode == "L") else 3
    dtype = np.dtype(_DEEP_MODES.get(image.mode, np.uint8))
    return image, ArraySpec((image.height, image.width, channels), dtype)


def frame_spec(name: str, encoded: Any, keeps_grey: bool = False) -> ArraySpec:
    """The shape and dtype of an encoded image's pixels, from its header. Grey becomes RGB, unless it is kept."""
    with _decoding(name):
        return _open(encoded, keeps_grey)[1]


def decoded(name: str, rows: int, spec: ArraySpec, encoded: Callable[[int, int], Any]) -> LazyArray:
    """Encoded images as pixels, channels last. `encoded(start, stop)` gives the bytes of those rows."""

    def read(start: int, stop: int) -> np.ndarray:
        frames = np.empty((stop - start, *spec.shape), spec.dtype)
        for frame, cell in zip(frames, encoded(start, stop), strict=True):
            with _decoding(name):
                image, found = _open(cell, keeps_grey=spec.shape[2] == 1)
                if found != spec:
                    raise ValueError(f"{name!r}: expected frames of {spec} throughout, got {found}.")
                image.load()
            if image.mode != "RGB" and spec.shape[2] == 3:
                image = image.convert("RGB")
            frame[...] = np.asarray(image).reshape(spec.shape)
        return frames

    return LazyArray(name, (rows, *spec.shape), spec.dtype, read_ahead(read, rows, 1))


def resized(array: LazyArray, size: tuple[int, int]) -> LazyArray | None:
    """The array's frames at `size`, still unread, or None if it holds no frames."""
    shape = array.shape[1:]
    if shape == (*size, 3):
        return array
    if (axis := height_axis(shape, array.dtype)) is None:
        return None
    new_shape = (*shape[:axis], *size, *shape[axis + 2 :])
    if new_shape == shape:
        return array
    # A caller sizes its reads by the small frames, so the large ones are fetched a few at a time.
    block = max(arrays.CHUNK_BYTES // (math.prod(shape) * array.dtype.itemsize), 1)

    def read(start: int, stop: int) -> np.ndarray:
        frames = np.empty((stop - start, *new_shape), array.dtype)
        for at in range(start, stop, block):
            large = array.read(at, min(at + block, stop))
            for index in np.ndindex(large.shape[: axis + 1]):
                frames[at - start :][index] = _resize(large[index], size)
        return frames

    return LazyArray(array.name, (array.rows, *new_shape), array.dtype, read_ahead(read, array.rows, 1))


def _resize(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `[height, width]` or `[height, width, channels]`, by averaging the pixels that each covers."""
    pillow = _pillow()

    def averaged(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(pillow.fromarray(pixels).resize(size[::-1], pillow.Resampling.BOX))

    is_colour = frame.shape[2:] == (3,)
    if frame.dtype == np.uint8 and (frame.ndim == 2 or is_colour):
        return averaged(frame)
    if frame.dtype == np.uint8 or (is_colour and frame.dtype.kind == "f"):
        planes = np.moveaxis(frame if frame.dtype == np.uint8 else frame.astype(np.float32), 2, 0)
        return np.stack([averaged(plane) for plane in planes], axis=2)
    # An average of depths or of labels is a value that the scene does not hold, so one pixel is picked.
    rows, columns = (
        (np.arange(new) * 2 + 1) * old // (2 * new) for new, old in zip(size, frame.shape, strict=False)
    )
    return frame[rows][:, columns]
