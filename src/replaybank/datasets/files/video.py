"""What is known of a video file without decoding it: its frames' times, and the packets that each needs."""

import functools
import os
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.caching import cached_property
from replaybank.core.errors import needs_extra
from replaybank.datasets.errors import DamagedFile, damage
from replaybank.datasets.files import mp4
from replaybank.datasets.files.opening import Stamp, check_file, stamp_of

_CONTAINERS = "mov,mp4,matroska,webm,avi"
"""FFmpeg is held to these. Others, such as playlists, would make it open further files or addresses."""

MOST_VIDEOS, MOST_INDEX_BYTES = 4096, 384 << 20
"""How much of what `probe` learns is kept. One of LeRobot's videos takes about 4 bytes a frame."""

Numbers = range | np.ndarray


@dataclass(frozen=True, eq=False)
class Video:
    """A video's index. Frames are numbered as they are shown, and packets as they are decoded.

    Attributes:
        path: The file, which messages call `name`.
        stamp: The file's, when it was indexed.
        size: The frames' height and width.
        is_depth: It is grey with more than 8 bits a pixel.
        ticks: When each frame is shown, by the stream's own clock.
        tick: The seconds in one tick.
        packets: The packet of each frame.
        frames: The frame of each packet. For a frame that an edit list hides: `~n`, if it lies before frame n.
        keys: The packets of key frames.
        layout: Where the packets are, or None if only a demuxer can find them.
        coding: Videos that have this in common can share a decoder.
    """

    path: Path
    name: str
    stamp: Stamp
    size: tuple[int, int]
    is_depth: bool
    ticks: Numbers
    tick: float
    packets: Numbers
    frames: Numbers
    keys: Numbers
    layout: mp4.PacketLayout | None
    coding: bytes

    @property
    def times(self) -> np.ndarray:
        """`float64[frames]`, rising: the second at which each frame is shown. The first is 0."""
        ticks = expanded(self.ticks)
        return (ticks - ticks[0]) * self.tick

    @cached_property
    def period(self) -> float:
        """The usual seconds from one frame to the next."""
        is_even = isinstance(self.ticks, range)
        return self.tick * float(self.ticks.step if is_even else np.median(np.diff(self.ticks)))  # type: ignore[union-attr]

    @cached_property
    def nbytes(self) -> int:
        """The memory that its tables take."""
        tables = (self.ticks, self.packets, self.frames, self.keys, *(self.layout or ()))
        return sum(getattr(table, "nbytes", 0) for table in tables)

    def key_of(self, frame: int) -> int:
        """The packet with which decoding has to begin to reach a frame."""
        at = bisect_right(self.keys, self.packets[frame]) - 1
        # In an open group of pictures, frames that are shown before their key frame also need the group before.
        while at >= 0 and max(shown := int(self.frames[self.keys[at]]), ~shown) > frame:
            at -= 1
        return int(self.keys[at]) if at >= 0 else 0


@functools.cache
def library() -> Any:
    """Import PyAV."""
    with needs_extra("video", "Decoding video"):
        import av
    return av


def decoding(name: str) -> damage:
    """Report FFmpeg's errors as damage to the video `name`."""
    return damage(library().FFmpegError, subject=f"{name!r} cannot be decoded: it is")


@contextmanager
def opened(path: Path, name: str) -> Iterator[Any]:
    """A file's first video stream."""
    av, file, options = library(), str(path.absolute()), {"format_whitelist": _CONTAINERS}
    with decoding(name):
        try:
            container = av.open(file, container_options=options)
        except UnicodeDecodeError:
            # Up to version 18 PyAV fails on a tag that is not UTF-8. Version 19 does not, and lacks this option.
            container = av.open(file, container_options=options, metadata_errors="ignore")
        with container:
            stream = next(iter(container.streams.video), None)
            if not ((codec := stream and stream.codec_context) and codec.format and codec.width):
                raise _no_video(name)
            yield stream


def _no_video(name: str) -> DamagedFile:
    return DamagedFile(f"{name!r} cannot be decoded: it holds no video stream that PyAV knows.")


def demuxed(stream: Any) -> Iterator[Any]:
    """The packets that hold a frame, from where the container stands."""
    return (packet for packet in stream.container.demux(stream) if packet.size and packet.pts is not None)


def compact(numbers: np.ndarray, step: int = 1) -> Numbers:
    """Whole numbers in little memory. Those that rise evenly become a range, with `step` if there is only one."""
    first, step = int(numbers[0]), int(numbers[1] - numbers[0]) if len(numbers) > 1 else step
    if step > 0 and (numbers[1:] - numbers[:-1] == step).all():
        return range(first, int(numbers[-1]) + 1, step)
    return numbers.astype(np.int32) if np.abs(numbers).max() < 2**31 else numbers


def expanded(numbers: Numbers) -> np.ndarray:
    """The int64 array that `compact` was given."""
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return numbers.astype(np.int64)


class _Recent:
    """The videos that were last asked for. A child process starts with a free lock."""

    def __init__(self) -> None:
        self.videos: OrderedDict[tuple[Path, str], Video] = OrderedDict()
        self.lock = threading.Lock()
        self.nbytes = 0
        if hasattr(os, "register_at_fork"):
            release = self.lock.release
            os.register_at_fork(before=self.lock.acquire, after_in_parent=release, after_in_child=release)

    def keep(self, video: Video) -> None:
        with self.lock:
            old = self.videos.pop((video.path, video.name), None)
            self.videos[video.path, video.name] = video
            self.nbytes += video.nbytes - (old.nbytes if old else 0)
            while len(self.videos) > (MOST_VIDEOS if self.nbytes <= MOST_INDEX_BYTES else 1):
                self.nbytes -= self.videos.popitem(last=False)[1].nbytes


_recent = _Recent()


def probe(path: Path, name: str) -> Video:
    """The index of a video as it is now. Refuse a file that is missing, cut off or no video."""
    video, stamp = _recent.videos.get((path, name)), stamp_of(path)
    if video is None or video.stamp != stamp:
        video = _indexed(path, name, stamp)
    _recent.keep(video)
    return video


def _indexed(path: Path, name: str, stamp: Stamp) -> Video:
    check_file(path, name)
    with path.open("rb") as file:
        track = mp4.video_track(file, stamp.size, name)
    # FFmpeg decodes a frame to open a file. So a video with the coding of a known one takes that video's size.
    with _recent.lock:
        recent = reversed(_recent.videos.values())
        like = track and next((video for video in recent if video.coding == track.coding), None)
    if track and like and track.shown.sum() > 1:
        size, is_depth, period = like.size, like.is_depth, 1
    else:
        with opened(path, name) as stream:
            codec, track = stream.codec_context, track or _demuxed_track(stream, f"{path} {stamp}")
            size, period = (codec.height, codec.width), round(1 / track.tick / (stream.average_rate or 1))
            is_depth = codec.format.name.startswith("gray") and codec.format.components[0].bits > 8
    if not track.shown.any():
        raise _no_video(name)
    ticks = track.ticks
    packets = frames = np.arange(len(ticks))
    if not (track.shown.all() and (ticks[1:] > ticks[:-1]).all()):
        ticks, firsts = np.unique(ticks[track.shown], return_index=True)
        packets, frames = packets[track.shown][firsts], ticks.searchsorted(track.ticks)
        frames = np.where(track.shown, frames, ~frames)
    layout = track.layout and track.layout._replace(
        sizes=track.layout.sizes.astype(np.min_scalar_type(track.layout.sizes.max()))
    )
    tables = compact(packets), compact(frames), compact(track.keys), layout
    return Video(
        path, name, stamp, size, is_depth, compact(ticks, max(period, 1)), track.tick, *tables, track.coding
    )


def _demuxed_track(stream: Any, coding: str) -> mp4.Track:
    """What the packets themselves say. Going through them reads the whole file."""
    rows = ((packet.pts, not packet.is_discard, packet.is_keyframe) for packet in demuxed(stream))
    ticks, shown, is_key = np.fromiter(rows, (np.int64, 3)).T
    keys = np.flatnonzero(is_key) if is_key.any() else np.zeros(1, np.int64)
    return mp4.Track(ticks, float(stream.time_base), shown > 0, keys, None, os.fsencode(coding))
