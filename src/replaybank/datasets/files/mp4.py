"""What an MP4 file's boxes show without reading a frame. A box begins with its length and its kind."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from replaybank.datasets.errors import DamagedFile


def _boxes(file: BinaryIO, start: int, stop: int) -> Iterator[tuple[bytes, int, int]]:
    """The kind of each box between two offsets, and the offsets between which its content lies."""
    while start + 8 <= stop:
        file.seek(start)
        head = file.read(16)
        is_long = int.from_bytes(head[:4]) == 1
        length = int.from_bytes(head[8:] if is_long else head[:4])
        if length < 8 or not head[4:8].isalpha():
            return
        yield head[4:8], start + (16 if is_long else 8), start + length
        start += length


def check_length(path: Path, name: str) -> None:
    """Refuse a file that is shorter than its boxes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        stated = max((stop for _, _, stop in _boxes(file, 0, size)), default=0)
    if stated > size:
        raise DamagedFile(f"{name!r} is cut off: it has {size:,} bytes of at least {stated:,}.")


def even_step(path: Path, track: int) -> int | None:
    """The ticks from each frame of a track to the next, or None unless its table gives one number for all."""
    start, stop = 0, path.stat().st_size
    with path.open("rb") as file:
        for wanted in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stts"):
            found = [(a, min(b, stop)) for kind, a, b in _boxes(file, start, stop) if kind == wanted]
            if len(found) <= (nth := track if wanted == b"trak" else 0):
                return None
            start, stop = found[nth]
        file.seek(start)
        _, runs, _, step, in_second_run = struct.unpack(">5I", file.read(20).ljust(20, b"\0"))
    # The table lists runs of frames that last equally long. How long the last frame lasts does not matter.
    return step if runs == 1 or (runs == 2 and in_second_run == 1) else None
