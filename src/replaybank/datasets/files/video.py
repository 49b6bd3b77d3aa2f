"""Video files as arrays of RGB frames, decoded in order through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.errors import needs_extra
from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files import mp4
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.files.opening import check_file

_CONTAINERS = "mov,mp4,matroska,webm,avi"
"""FFmpeg is held to these. Others, such as playlists, would make it open further files or addresses."""

_SEEK_BEYOND = 2.0
"""A frame that is more seconds ahead than this is reached by seeking, not by decoding all before it."""

_SEEK_MARGIN = 0.5
"""Seeks go by decoding time, which lies before presentation time where frames are reordered."""

_LIMITED_RANGE, _FULL_RANGE = 1, 2
"""FFmpeg's numbers for levels from 16 to 235, and from 0 to 255."""


@dataclass(frozen=True, eq=False)
class Video:
    """What is known of a video without decoding it.

    Attributes:
        path: The file.
        name: What messages call it.
        size: The frames' height and width.
        times: `float64[frames]`, rising: the second at which each frame is shown. The first is 0.
        origin: The first frame's time, in the ticks of the stream's own clock.
        period: The usual seconds from one frame to the next.
        is_depth: It is grey with more than 8 bits a pixel.
    """

    path: Path
    name: str
    size: tuple[int, int]
    times: np.ndarray
    origin: int
    period: float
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
        raise DamagedFile(
            f"{name!r} cannot be decoded: it is damaged or cut off ({error.strerror})."
        ) from None


def _open(path: Path) -> Any:
    av, file, options = _library(), str(path.absolute()), {"format_whitelist": _CONTAINERS}
    try:
        return av.open(file, container_options=options)
    except UnicodeDecodeError:
        # Up to version 18 PyAV fails on a tag that is not UTF-8. Version 19 does not, and lacks this option.
        return av.open(file, container_options=options, metadata_errors="ignore")


def probe(path: Path, name: str) -> Video:
    """Read a video's header and its frames' times. Refuse a file that is missing, cut off or no video."""
    if check_file(path, name)[4:8] == b"ftyp":
        mp4.check_length(path, name)
    with _decoding(name), _open(path) as container:
        stream: Any = next(iter(container.streams.video), None)
        codec = stream and stream.codec_context
        if not (codec and codec.format and codec.width and len(ticks := _ticks(path, container, stream))):
            raise DamagedFile(f"{name!r} cannot be decoded: it holds no video stream that PyAV knows.")
        times = (ticks - ticks[0]) * float(stream.time_base)
        period = np.median(np.diff(times)) if len(times) > 1 else 1 / (stream.average_rate or 1)
        is_depth = codec.format.name.startswith("gray") and codec.format.components[0].bits > 8
        return Video(path, name, (codec.height, codec.width), times, int(ticks[0]), float(period), is_depth)


def _ticks(path: Path, container: Any, stream: Any) -> np.ndarray:
    """When each frame is shown, in order. The packets tell, but going through them reads the whole file."""
    step, frames = mp4.even_step(path, stream.index), stream.frames
    # The duration disagrees if the file was trimmed or goes on in fragments. Each frame takes a byte or more.
    if step and stream.duration == frames * step and frames < path.stat().st_size:
        return (stream.start_time or 0) + step * np.arange(frames)
    shown = (packet.pts for packet in container.demux(stream) if packet.size and not packet.is_discard)
    return np.unique(np.fromiter((tick for tick in shown if tick is not None), np.int64))


class _Playback:
    """One open video, and the number of the frame at which it stands."""

    def __init__(self, video: Video, size: tuple[int, int]) -> None:
        self.video, self.number, self._size = video, -1, size
        self._container = _open(video.path)
        self._stream = stream = self._container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        self._tick = float(stream.time_base)
        self._halfway = (video.times[1:] + video.times[:-1]) / 2
        self._frames = self._container.decode(stream)
        self._pixels = np.empty(0)
        # A frame's own `reformat` would set up FFmpeg's scaler anew each time.
        self._scaler = _library().video.reformatter.VideoReformatter()

    def close(self) -> None:
        self._frames.close()
        self._container.close()

    def pixels_of(self, number: int) -> np.ndarray:
        """The frame of this number, which is the current frame or a later one."""
        video, time, frame = self.video, self.video.times[number], None
        if number > self.number + 1 and time > video.times[max(self.number, 0)] + _SEEK_BEYOND:
            before = min(time - _SEEK_MARGIN, video.times[max(number - 4, 0)])
            self._container.seek(video.origin + int(before / self._tick), stream=self._stream)
            self._frames = self._container.decode(self._stream)
        while self.number < number and (frame := next(self._frames, None)) is not None:
            if frame.is_corrupt or frame.pts is None or (frame.height, frame.width) != video.size:
                break
            self.number = int(self._halfway.searchsorted((frame.pts - video.origin) * self._tick))
        if self.number != number:
            raise DamagedFile(f"{video.name!r} cannot be decoded: it is damaged near {time:.3f} s.")
        if frame is not None:
            self._pixels = self._rgb(frame)
        return self._pixels

    def _rgb(self, frame: Any) -> np.ndarray:
        is_full = frame.color_range == _FULL_RANGE or frame.format.name.startswith(("yuvj", "gray"))
        # Up to version 16 PyAV takes every frame for BT.601, unless the two ranges that it is given differ.
        # RGB always has the full range, so the second has no other effect.
        source, other = (_FULL_RANGE, _LIMITED_RANGE) if is_full else (_LIMITED_RANGE, _FULL_RANGE)
        return self._scaler.reformat(
            frame,
            height=self._size[0],
            width=self._size[1],
            format="rgb24",
            interpolation="BILINEAR" if self._size == self.video.size else "AREA",
            src_color_range=source,
            dst_color_range=other,
        ).to_ndarray()


class Player:
    """Decodes one camera's videos. It keeps its place, so a pass in order decodes each frame once."""

    def __init__(self, size: tuple[int, int] | None, omit: list[str]) -> None:
        """Frames are resized to `size`, if given. An error advises `omit`, which leaves the camera out."""
        self._size = size
        self._advice = f"Read with omit={omit!r} to do without, or with episodes= to pass over a bad episode."
        self._playback: _Playback | None = None

    def close(self) -> None:
        """Close the open file. A later read opens it again."""
        if self._playback is not None:
            self._playback.close()
            self._playback = None

    def array(self, video: Video, numbers: np.ndarray) -> LazyArray:
        """The frames of these numbers, counted in the order in which they are shown."""
        size = self._size or video.size

        def pixels_of(number: int) -> np.ndarray:
            playback = self._playback
            if playback is None or playback.video is not video or number < playback.number:
                self.close()
                playback = self._playback = _Playback(video, size)
            return playback.pixels_of(number)

        def read(start: int, stop: int) -> np.ndarray:
            pixels = np.empty((stop - start, *size, 3), np.uint8)
            try:
                with _decoding(video.name):
                    for row, number in enumerate(numbers[start:stop].tolist()):
                        pixels[row] = pixels_of(number)
            except DamagedFile as error:
                raise DamagedFile(f"{error} {self._advice}") from None
            return pixels

        return LazyArray(video.name, (len(numbers), *size, 3), np.dtype(np.uint8), read)
