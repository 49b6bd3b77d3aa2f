"""Decoding a video's frames to RGB through PyAV, in order or at random."""

import functools
import itertools
import os
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any, BinaryIO
from weakref import WeakSet

import numpy as np

from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files.video import Video, decoding, demuxed, library, opened

_LIMITED_RANGE, _FULL_RANGE = 1, 2
"""FFmpeg's numbers for levels from 16 to 235, and from 0 to 255."""

_RESTART_BEYOND = 16
"""A pass in order starts afresh at a key frame that is more packets ahead than this."""

MOST_IDLE_DECODERS = 32

_HOLE = bytes(32)
"""HEVC never has three zero bytes in a row, except in a length or as padding at a packet's end."""

Size = tuple[int, int]


class _Decoder:
    """FFmpeg's decoder and scaler, for any video of one coding. It holds no file, and serves one thread."""

    def __init__(self, video: Video, threads: int) -> None:
        """With `threads=0`, FFmpeg uses all cores."""
        with opened(video.path, video.name) as stream:
            self._codec = stream.codec_context
        self._codec.thread_type, self._codec.thread_count = "AUTO", threads
        if self._codec.name == "libdav1d":
            # Strict dav1d checks where a frame's bits end, as AV1's reference decoder does. That finds most damage.
            self._codec.options = {"strict": "strict"}
        self.coding = video.coding
        # A frame's own `reformat` would set up FFmpeg's scaler anew each time.
        self._reformat = library().video.reformatter.VideoReformatter().reformat
        if threads and "threads" in self._reformat.__doc__:
            self._reformat = functools.partial(self._reformat, threads=threads)

    def frames(self, video: Video, key: int, stop: int) -> Generator[tuple[int, Any], None, None]:
        """Yield each frame of the packets `key:stop` with its number, in the order in which the frames are shown.

        A frame that is lost or spoilt raises `DamagedFile`, as later ones may be built on it. Video has no checksums,
        so FFmpeg overlooks some altered bytes in H.264, and most in HEVC.
        """
        with closing(self._checked(video, key, key, stop)) as frames:
            try:
                yield next(frames)
            except DamagedFile:
                # With intra refresh, a picture is whole only some frames after what is marked as a key frame.
                if not (at := bisect_left(video.keys, key)):
                    raise
            else:
                yield from frames
                return
        yield from self._checked(video, int(video.keys[max(at - 2, 0)]), key, stop)

    def _checked(
        self, video: Video, start: int, key: int, stop: int
    ) -> Generator[tuple[int, Any], None, None]:
        """Decode from the packet `start` on, and yield the frames that need nothing from before `key`."""
        least = max(shown := int(video.frames[key]), ~shown) if key else 0
        expected = video.frames[key:stop]
        expected = (
            expected if isinstance(expected, range) else np.unique(expected[expected >= least]).tolist()
        )
        with decoding(video.name), closing(self._decoded(video, start, stop, least)) as frames:
            for number in expected:
                frame = next((frame for frame in frames if frame.pts is None or frame.pts >= number), None)
                found = frame and not frame.is_corrupt and (frame.pts, frame.height, frame.width)
                if found != (number, *video.size):
                    second = video.times[number]
                    raise DamagedFile(f"{video.name!r} cannot be decoded: it is damaged near {second:.3f} s.")
                yield number, frame

    def _decoded(self, video: Video, start: int, stop: int, least: int) -> Generator[Any, None, None]:
        """The unchecked frames of the packets `start:stop`. Each has its number as its `pts`."""
        if self._codec.is_open:
            self._codec.flush_buffers()
        with closing(_read(video, start) if video.layout else _sought(video, start)) as packets:
            for at, packet in zip(range(start, stop), packets, strict=False):
                packet.pts, packet.dts = int(video.frames[at]), None
                try:
                    yield from self._codec.decode(packet)
                except library().InvalidDataError:
                    # A frame that is shown before the key frame may refer to what was not decoded.
                    if at == start or max(packet.pts, ~packet.pts - 1) >= least:
                        raise
        yield from self._codec.decode(None)

    def rgb(self, frame: Any, size: Size) -> np.ndarray:
        """A frame's pixels, `uint8[*size, 3]`."""
        is_full = frame.color_range == _FULL_RANGE or frame.format.name.startswith(("yuvj", "gray"))
        # Up to version 16 PyAV takes every frame for BT.601, unless the two ranges that it is given differ.
        # RGB always has the full range, so the second has no other effect.
        source, other = (_FULL_RANGE, _LIMITED_RANGE) if is_full else (_LIMITED_RANGE, _FULL_RANGE)
        pixels: np.ndarray = self._reformat(
            frame,
            height=size[0],
            width=size[1],
            format="rgb24",
            interpolation="BILINEAR" if size == (frame.height, frame.width) else "AREA",
            src_color_range=source,
            dst_color_range=other,
        ).to_ndarray()
        return pixels


def _read(video: Video, start: int) -> Generator[Any, None, None]:
    """The packets from the number `start` on, read where the container's tables say that they are."""
    assert video.layout is not None
    (sizes, firsts, offsets), empty_packet = video.layout, library().Packet
    with open(video.path, "rb", buffering=0) as file:
        for chunk in range(bisect_right(firsts, start) - 1, len(firsts)):
            file.seek(int(offsets[chunk]) + int(sizes[firsts[chunk] : start].sum()))
            stop = int(firsts[chunk + 1]) if chunk + 1 < len(firsts) else len(sizes)
            for size in sizes[start:stop]:
                if file.readinto(packet := empty_packet(int(size))) < size:
                    raise DamagedFile(f"{video.name!r} has been cut off.")
                if video.coding.startswith((b"hvc1", b"hev1")) and _has_hole(bytes(packet), file):
                    raise DamagedFile(
                        f"{video.name!r} is damaged: it has only zeros near byte {file.tell():,}."
                    )
                yield packet
            start = stop


def _has_hole(packet: bytes, file: BinaryIO) -> bool:
    """Whether a download left zeros in an HEVC packet. FFmpeg would fill its frame up with parts of others."""
    if _HOLE not in packet:
        return False
    at, after = file.tell(), file.read(4)
    file.seek(at)
    return after == bytes(4) or _HOLE in packet.rstrip(b"\0")


def _sought(video: Video, start: int) -> Generator[Any, None, None]:
    """The packets from the number `start` on, through FFmpeg's demuxer."""
    if start and (number := video.frames[start]) >= 0:
        tick = int(video.ticks[number])
        with opened(video.path, video.name) as stream:
            # Seeks go by decoding time, which lies before presentation time where frames are reordered.
            with suppress(library().FFmpegError):
                stream.container.seek(int(video.ticks[max(number - 4, 0)]), stream=stream)
            packets = demuxed(stream)
            if first := next((each for each in packets if each.pts == tick and not each.is_discard), None):
                yield from itertools.chain([first], packets)
                return
    with opened(video.path, video.name) as stream:
        yield from itertools.islice(demuxed(stream), start, None)


_idle: deque[_Decoder] = deque(maxlen=MOST_IDLE_DECODERS)
"""Decoders that are not in use. They have no threads of their own, so a forked child can use them too."""


def _borrowed(video: Video) -> _Decoder:
    """An idle decoder for the video, or a new one. Each call on a deque is atomic, so no lock is needed."""
    with suppress(IndexError):
        for _ in range(len(_idle)):
            if (decoder := _idle.pop()).coding == video.coding:
                return decoder
            _idle.appendleft(decoder)
    return _Decoder(video, 1)


def picked(video: Video, numbers: list[int], size: Size) -> Iterator[np.ndarray]:
    """Yield the frames of these numbers. No packet is decoded twice, or without need."""
    if (rising := sorted(wanted := set(numbers))) != numbers:
        yield from map(dict(zip(rising, picked(video, rising, size), strict=True)).__getitem__, numbers)
        return
    runs: list[tuple[int, int]] = []
    for number in numbers:
        key, stop = video.key_of(number), int(video.packets[number]) + 1
        if runs and runs[-1][0] <= key <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(runs[-1][1], stop)
        else:
            runs.append((key, stop))
    decoder = _borrowed(video)
    for key, stop in runs:
        # A run is followed to its end, because a frame may be built on a damaged one that is shown later.
        for number, frame in decoder.frames(video, key, stop):
            if number in wanted:
                yield decoder.rgb(frame, size)
    _idle.append(decoder)


_threaded: WeakSet[_Decoder] = WeakSet()
_inherited: list[_Decoder] = []
"""A forked child keeps its parent's threaded decoders for good. To free one, FFmpeg waits for threads that are gone."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_threaded))


class Player:
    """Decodes one camera's videos on all cores. It keeps its place, so a pass in order decodes each frame once."""

    def __init__(self) -> None:
        self._decoder: _Decoder | None = None
        self._playing: tuple[Video, Generator[tuple[int, Any], None, None]] | None = None
        self._number, self._pixels = -1, np.empty(0)

    def close(self) -> None:
        """Close the open file. A later read opens it again."""
        if self._playing is not None:
            self._playing[1].close()
        self._playing = None

    def picked(self, video: Video, numbers: list[int], size: Size) -> Iterator[np.ndarray]:
        """Yield the frames of these numbers, going on from the previous call where that is quicker than a restart."""
        return (self._pixels_of(video, number, size) for number in numbers)

    def _pixels_of(self, video: Video, number: int, size: Size) -> np.ndarray:
        if self._playing is None or self._playing[0] is not video or not self._leads_to(video, number):
            self.close()
            if self._decoder is None or self._decoder.coding != video.coding:
                self._decoder = _Decoder(video, 0)
                _threaded.add(self._decoder)
            self._playing = video, self._decoder.frames(video, video.key_of(number), len(video.frames))
        elif number == self._number:
            return self._pixels
        assert self._decoder is not None
        frame = next(frame for found, frame in self._playing[1] if found == number)
        self._number, self._pixels = number, self._decoder.rgb(frame, size)
        return self._pixels

    def _leads_to(self, video: Video, number: int) -> bool:
        ahead = number - self._number
        return ahead in (0, 1) or (
            ahead > 0 and video.key_of(number) <= video.packets[self._number] + _RESTART_BEYOND
        )
