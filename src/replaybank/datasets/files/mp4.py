"""What an MP4 file's boxes show without reading a frame. A box begins with its length and its kind."""

import struct
from collections.abc import Iterator
from io import BytesIO
from typing import BinaryIO, NamedTuple

import numpy as np

from replaybank.datasets.errors import DamagedFile

_CODECS = (b"av01", b"avc1", b"avc3", b"hvc1", b"hev1", b"vp09")
_NESTING = (b"edts", b"mdia", b"minf", b"stbl")
_FIXED_DESCRIPTION = 94
"""The bytes of a video's `stsd` before the boxes with the codec's settings."""


class PacketLayout(NamedTuple):
    """Where a track's packets are. A chunk is a run of packets that follow one another in the file.

    Attributes:
        sizes: The bytes of each packet.
        firsts: The number of each chunk's first packet.
        offsets: Where in the file each chunk begins.
    """

    sizes: np.ndarray
    firsts: np.ndarray
    offsets: np.ndarray


class Track(NamedTuple):
    """A video's packets, in the order of decoding. Each holds one frame. `video.Video` explains the other fields.

    Attributes:
        ticks: When each packet's frame is shown, by the track's own clock.
        shown: For each packet: no edit list hides its frame.
    """

    ticks: np.ndarray
    tick: float
    shown: np.ndarray
    keys: np.ndarray
    layout: PacketLayout | None
    coding: bytes


def _boxes(file: BinaryIO, start: int, stop: int) -> Iterator[tuple[bytes, int, int]]:
    """The kind of each box between two offsets, and the offsets between which its content lies."""
    while start + 8 <= stop:
        file.seek(start)
        head = file.read(16)
        is_long = int.from_bytes(head[:4]) == 1
        length = int.from_bytes(head[8:] if is_long else head[:4])
        if length < 8 or not head[4:8].isalnum():
            return
        yield head[4:8], start + (16 if is_long else 8), start + length
        start += length


def _inner(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The kind and content of each box in a box, with those of the nested boxes that hold a track's tables."""
    for kind, start, stop in _boxes(BytesIO(content), 0, len(content)):
        yield from _inner(content[start:stop]) if kind in _NESTING else [(kind, content[start:stop])]


def video_track(file: BinaryIO, size: int, name: str) -> Track | None:
    """The first video track of a file of `size` bytes, which is refused if it is shorter than its boxes.

    None if it is no MP4 file, or its tables are odd or do not tell all. FFmpeg's demuxer is the judge then.
    """
    top = list(_boxes(file, 0, size))
    if not top or top[0][0] != b"ftyp":
        return None
    if top[-1][2] > size:
        raise DamagedFile(f"{name!r} is cut off: it has {size:,} bytes of at least {top[-1][2]:,}.")
    start, stop = next(((start, stop) for kind, start, stop in top if kind == b"moov"), (0, 0))
    file.seek(start)
    movie = list(_inner(file.read(max(stop - start, 0))))
    # QuickTime has a second `hdlr`, further in. The first of a kind counts.
    tracks = (dict(reversed(list(_inner(content)))) for kind, content in movie if kind == b"trak")
    boxes = next((each for each in tracks if each.get(b"hdlr", b"")[8:12] == b"vide"), {}) | dict(movie)
    try:
        return None if b"mvex" in boxes else _track(boxes, size)  # With `mvex`, it goes on in fragments.
    except (KeyError, ValueError, IndexError, ZeroDivisionError, OverflowError, struct.error):
        return None


def _table(content: bytes, columns: int = 1, dtype: str = ">u4", at: int = 4) -> np.ndarray:
    """The columns of a table whose number of rows stands at the offset `at`."""
    rows = int.from_bytes(content[at : at + 4])
    return np.frombuffer(content, dtype, rows * columns, at + 4).astype(np.int64).reshape(rows, columns).T


def _repeated(values: np.ndarray, counts: np.ndarray, total: int) -> np.ndarray:
    if counts.sum() != total:
        raise ValueError("The tables disagree on the number of packets.")
    return values.repeat(counts)


def _timescale(header: bytes) -> int:
    return int.from_bytes(header[20:24] if header[0] else header[12:16])


def _track(boxes: dict[bytes, bytes], size: int) -> Track | None:
    described = boxes[b"stsd"]
    if int.from_bytes(described[4:8]) != 1 or described[12:16] not in _CODECS:
        return None
    # Packets of one size, as in a video of one frame, have no table.
    common, count = struct.unpack_from(">II", boxes[b"stsz"], 4)
    sizes = np.full(count, common) if 0 < count * common <= size else _table(boxes[b"stsz"], at=8)[0]
    (offsets,) = _table(boxes[b"co64"], dtype=">u8") if b"co64" in boxes else _table(boxes[b"stco"])
    first_chunks, packets, _ = _table(boxes[b"stsc"], 3)
    in_chunks = _repeated(packets, np.append(first_chunks[1:], len(offsets) + 1) - first_chunks, len(offsets))
    counts, steps = _table(boxes[b"stts"], 2, ">i4")
    steps = _repeated(steps, counts, len(sizes))
    ticks = steps.cumsum() - steps
    if b"ctts" in boxes:
        counts, delays = _table(boxes[b"ctts"], 2, ">i4")
        ticks += _repeated(delays, counts, len(sizes))
    keys = _table(boxes[b"stss"])[0] - 1 if b"stss" in boxes else np.arange(len(sizes))
    layout = PacketLayout(sizes, in_chunks.cumsum() - in_chunks, offsets)
    shown = _shown(boxes, ticks)
    is_sound = (
        in_chunks.sum() == len(sizes)
        and min(sizes.min(), in_chunks.min(), offsets.min(), steps[:-1].min(initial=1)) > 0
        and (offsets + np.add.reduceat(sizes, layout.firsts)).max() <= size
        and 0 <= keys[0] <= keys[-1] < len(sizes)
        and (keys[1:] > keys[:-1]).all()
    )
    if not is_sound or shown is None:
        return None
    # `btrt` states the bit rate, which differs between files of one encoder.
    settings = [kind + content for kind, content in _inner(described[_FIXED_DESCRIPTION:]) if kind != b"btrt"]
    coding = b"".join([described[12:_FIXED_DESCRIPTION], *settings])
    return Track(ticks, 1 / _timescale(boxes[b"mdhd"]), shown, keys, layout, coding)


def _shown(boxes: dict[bytes, bytes], ticks: np.ndarray) -> np.ndarray | None:
    """Which frames the edit list keeps, or None if it does more than delay the start and trim the ends."""
    if b"elst" not in boxes:
        return np.ones(len(ticks), bool)
    edits = list(struct.iter_unpack(">Qqi" if boxes[b"elst"][0] else ">Iii", boxes[b"elst"][8:]))
    duration, start, rate = edits.pop()
    if any(edit[1] != -1 for edit in edits) or start < 0 or not duration or rate != 1 << 16:
        return None
    stop = start + int(duration * _timescale(boxes[b"mdhd"]) / _timescale(boxes[b"mvhd"]) + 0.5)
    return (ticks >= start) & (ticks < stop)
