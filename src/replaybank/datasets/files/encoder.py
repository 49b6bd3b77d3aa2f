"""Encoding frames as an MP4 video through PyAV, with the settings of LeRobot's recorder."""

import os
from fractions import Fraction
from pathlib import Path

import numpy as np

from replaybank.datasets.files.video import library

_MOST_FPS = 240
"""SVT-AV1 refuses to be told of a higher rate. The frames' own times need not agree with it."""


def coding(height: int, width: int) -> tuple[str, str]:
    """The codec and pixel format for frames of a size. SVT-AV1 before version 3 takes no small or odd ones."""
    is_usual = min(height, width) >= 64 and height % 2 == width % 2 == 0
    return ("av1", "yuv420p") if is_usual else ("h264", "yuv444p")


class Encoder:
    """A video that is being written. Every second frame is a key frame, so that any frame is quick to read.

    Attributes:
        path: The file, which exists once the first frames are encoded.
        frames: How many have been added.
    """

    def __init__(self, path: Path, height: int, width: int, fps: float) -> None:
        os.environ.setdefault("SVT_LOG", "1")  # SVT-AV1 has no other switch for its 20 lines about each file.
        codec, pixels = coding(height, width)
        name, options = (
            ("libsvtav1", {"crf": "30", "preset": "12"}) if codec == "av1" else ("libx264", {"crf": "18"})
        )
        rate = Fraction(fps).limit_denominator(100_000)
        self.path, self.frames, self._tick = path, 0, 1 / rate
        self._file = library().open(str(path), "w", format="mp4")
        self._stream = self._file.add_stream(
            name,
            min(rate, _MOST_FPS),
            options=options | {"g": "2"},
            height=height,
            width=width,
            pix_fmt=pixels,
            time_base=self._tick,
        )

    def add(self, frames: np.ndarray) -> None:
        """Append `uint8[n, height, width, 3]`."""
        for pixels in frames:
            frame = library().VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = self.frames, self._tick
            self._file.mux(self._stream.encode(frame))
            self.frames += 1

    def close(self) -> None:
        """Encode the frames that are still queued, and finish the file."""
        with self._file:
            self._file.mux(self._stream.encode())
