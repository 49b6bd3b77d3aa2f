"""Video files as arrays of RGB frames, decoded in order through PyAV."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.errors import needs_extra
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.files.opening import check_file

_CONTAINERS = "mov,mp4,matroska,webm,avi"
"""FFmpeg is held to these. Others, such as playlists, would make it open further files or addresses."""

_SEEK_BEYOND = 2.0
"""A frame that is more seconds ahead than this is reached by seeking, not by decoding all before it."""

_SEEK_MARGIN = 0.5
"""Seeks go by decoding time, which lies before presentation time where frames are reordered."""


@dataclass(frozen=True)
class Video:
    """What a video's header says.

    Attributes:
        path: The file.
        name: What messages call it.
        size: The frames' height and width.
        frames: How many there are.
        rate: Frames a second.
        is_depth: It is grey with more than 8 bits a pixel.
    """

    path: Path
    name: str
    size: tuple[int, int]
    frames: int
    rate: float
    is_depth: bool


def _library() -> Any:
    with needs_extra("video", "Decoding video"):
        import av
    return av


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    av = _library()
    try:
        yield
    except av.FFmpegError as error:
        raise ValueError(
            f"{name!r} cannot be decoded: it is damaged or cut off ({error.strerror})."
        ) from None


def _open(path: Path) -> Any:
    return _library().open(
        str(path.absolute()), container_options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore"
    )


def probe(path: Path, name: str) -> Video:
    """Read a video's header, and refuse a file that is missing, cut off or cannot be decoded."""
    if not path.exists():
        raise ValueError(f"{name!r} is missing.")
    if check_file(path, name)[4:8] == b"ftyp":
        _check_length(path, name)
    with _decoding(name), _open(path) as container:
        stream: Any = next(iter(container.streams.video), None)
        codec = stream and stream.codec_context
        if not (codec and codec.format and codec.width and stream.average_rate):
            raise ValueError(f"{name!r} cannot be decoded: it holds no video stream that PyAV knows.")
        # Matroska and fragmented MP4 files do not state their count.
        frames = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
        is_depth = codec.format.name.startswith("gray") and codec.format.components[0].bits > 8
        return Video(path, name, (codec.height, codec.width), frames, float(stream.average_rate), is_depth)


def _check_length(path: Path, name: str) -> None:
    """An MP4 file is a row of boxes that each begin with their length, so a cut shows without decoding."""
    size, at = path.stat().st_size, 0
    with path.open("rb") as file:
        while at + 8 <= size:
            file.seek(at)
            head = file.read(16)
            length = int.from_bytes(head[:4])
            length = int.from_bytes(head[8:]) if length == 1 else length
            if length < 8 or not head[4:8].isalpha():
                return
            at += length
    if at > size:
        raise ValueError(f"{name!r} is cut off: it has {size:,} bytes of at least {at:,}.")


class _Playback:
    """One open video, and the frame at which it stands."""

    def __init__(self, video: Video, size: tuple[int, int]) -> None:
        self.video, self.time = video, -math.inf
        self._container = _open(video.path)
        self._stream = stream = self._container.streams.video[0]
        stream.thread_type = "AUTO"
        self._origin, self._tick = stream.start_time or 0, float(stream.time_base)
        self._frames = self._container.decode(stream)
        self._pixels = np.empty(0)
        # A frame's own `reformat` would set up FFmpeg's scaler anew each time.
        self._to_rgb = functools.partial(
            _library().video.reformatter.VideoReformatter().reformat,
            height=size[0],
            width=size[1],
            format="rgb24",
            interpolation="BILINEAR" if size == video.size else "AREA",
        )

    def close(self) -> None:
        self._frames.close()
        self._container.close()

    def pixels_at(self, time: float) -> np.ndarray:
        """The frame nearest to `time`, which is the current frame or a later one."""
        name, half, frame = self.video.name, 0.5 / self.video.rate, None
        if time > max(self.time, 0) + _SEEK_BEYOND:
            self._container.seek(self._origin + int((time - _SEEK_MARGIN) / self._tick), stream=self._stream)
            self._frames = self._container.decode(self._stream)
        while self.time < time - half:
            if (frame := next(self._frames, None)) is None:
                raise ValueError(f"{name!r} has fewer frames than rows: it ends before {time:.3f} s.")
            if frame.is_corrupt or frame.pts is None or (frame.height, frame.width) != self.video.size:
                raise ValueError(f"{name!r} cannot be decoded: it is damaged near {time:.3f} s.")
            self.time = (frame.pts - self._origin) * self._tick
        if self.time > time + half:
            raise ValueError(f"{name!r} has no frame at {time:.3f} s: the next is at {self.time:.3f} s.")
        if frame is not None:
            self._pixels = self._to_rgb(frame).to_ndarray()
        return self._pixels


class Player:
    """Decodes one camera's videos. It keeps its place, so a pass in order decodes each frame once."""

    def __init__(self, size: tuple[int, int] | None, advice: str) -> None:
        """Frames are resized to `size`, if given. `advice` ends the message of each error."""
        self._size, self._advice = size, advice
        self._playback: _Playback | None = None

    def close(self) -> None:
        """Close the open file. A later read opens it again."""
        if self._playback is not None:
            self._playback.close()
            self._playback = None

    def array(self, video: Video, times: np.ndarray) -> LazyArray:
        """The frames nearest to `times`, which are seconds from the video's first frame."""
        size = self._size or video.size

        def pixels_at(time: float) -> np.ndarray:
            playback = self._playback
            if playback is None or playback.video is not video or time < playback.time - 0.5 / video.rate:
                self.close()
                playback = self._playback = _Playback(video, size)
            return playback.pixels_at(time)

        def read(start: int, stop: int) -> np.ndarray:
            pixels = np.empty((stop - start, *size, 3), np.uint8)
            try:
                with _decoding(video.name):
                    for row, time in enumerate(times[start:stop].tolist()):
                        pixels[row] = pixels_at(time)
            except ValueError as error:
                raise ValueError(f"{error} {self._advice}") from None
            return pixels

        return LazyArray(video.name, (len(times), *size, 3), np.dtype(np.uint8), read)
