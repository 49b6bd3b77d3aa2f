"""A zarr store, in a folder or a zip file, as unread arrays.

An array's description names the codecs that zarr will run on its chunks, and `pickle` is one of them. So
each description is checked here before the zarr library sees it.
"""

import math
import operator
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.errors import needs_extra
from replaybank.datasets.errors import DamagedFile, damage
from replaybank.datasets.files.arrays import MOST_ROW_BYTES, LazyArray, read_ahead, unreadable
from replaybank.datasets.files.json_files import parse_object
from replaybank.datasets.files.npz import zip_damage

DESCRIPTIONS = (".zarray", "zarr.json")
"""The file that describes an array, in versions 2 and 3 of the format."""

_CODECS = {
    *("blosc", "zstd", "zlib", "gzip", "bz2", "lzma", "lz4", "bytes", "transpose", "sharding_indexed"),
    *("delta", "shuffle", "fixedscaleoffset", "quantize", "bitround", "astype", "packbits"),
    *("crc32", "crc32c", "adler32", "fletcher32"),
}
_IMAGE_CODECS = {f"imagecodecs_{name}" for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp", "avif")}
_CHUNK = re.compile(r"(.+?)/(c[./])?[0-9]+([./][0-9]+)*")
_MOST_UNWRITTEN = 64 << 20
_MOST_DESCRIPTION = 1 << 20


class ChunkFiles:
    """Which of an array's chunks have a whole file. A band is all the chunks that hold the same `rows` rows."""

    def __init__(self, path: str, rows: int, counts: list[int], files: dict[str, str], fill: bool) -> None:
        """`counts` are the chunks along each axis. `files` gives each file's damage, or "" if it is whole."""
        self.rows, self.total, self._in_band = rows, math.prod(counts), math.prod(counts[1:])
        self._path, self._fill = path, fill
        self._bands: dict[int, dict[tuple[int, ...], str]] = {}
        self._cut_off: dict[int, str] = {}
        for name, why in files.items():
            place = tuple(map(int, re.findall("[0-9]+", name[len(path) :])))
            # An array that was shortened may have left chunks behind.
            if len(place) == len(counts) and all(map(operator.lt, place, counts)):
                self._bands.setdefault(place[0], {})[place] = name
                self._cut_off |= {place[0]: why} if why else {}
        self.absent = self.total - sum(map(len, self._bands.values()))

    def _holding(self, start: int, stop: int) -> range:
        return range(start // self.rows, -(-stop // self.rows) if stop > start else 0)

    def files(self, start: int, stop: int) -> list[str]:
        """The files that hold these rows."""
        bands = (self._bands.get(band, {}) for band in self._holding(start, stop))
        return [name for band in bands for name in sorted(band.values())]

    def damage(self, start: int, stop: int) -> str:
        """Why these rows cannot be read, or "" if they can."""
        bands, may_lack = self._holding(start, stop), self.absent and not self._fill
        if may_lack and any(len(self._bands.get(band, ())) < self._in_band for band in bands):
            return (
                f"{self.absent:,} of the {self.total:,} chunks of {self._path!r} have no file. Copy the store again. "
                "Or if zarr 3 left them out because they hold only its fill value, read with missing='fill'."
            )
        return next((why for band, why in self._cut_off.items() if band in bands), "")


@zip_damage
def file_names(path: Path) -> list[str]:
    """The files in a zip file, or anywhere under a folder."""
    if not path.is_dir():
        with zipfile.ZipFile(path) as archive:
            return [name for name in archive.namelist() if not name.endswith("/")]
    places = ((Path(folder).relative_to(path).as_posix(), names) for folder, _, names in os.walk(path))
    return [f"{place}/{name}".removeprefix("./") for place, names in places for name in names]


class ZarrStore:
    """A store's files, listed and checked once.

    Attributes:
        arrays: By each array's path, its descriptions.
        undescribed: The folders that hold chunks but no description.
        chunks: For each array that has been opened: which of its chunks are there.
    """

    @zip_damage
    def __init__(self, path: Path, fill: bool) -> None:
        """With `fill`, a chunk that has no file is no damage: it holds only the array's fill value."""
        self._path, self._fill = path, fill
        self.arrays: dict[str, list[dict[str, Any]]] = {}
        self.undescribed: set[str] = set()
        self.chunks: dict[str, ChunkFiles] = {}
        names = sorted(name for name in file_names(path) if not name.startswith("__MACOSX/"))
        with nullcontext() if path.is_dir() else zipfile.ZipFile(path) as archive:
            for name in (name for name in names if name.rpartition("/")[2] in DESCRIPTIONS):
                described = parse_object(self._head(archive, name, _MOST_DESCRIPTION)[0], repr(name))
                if described.get("node_type") != "group":
                    self.arrays.setdefault(name.rpartition("/")[0], []).append(described)
            is_blosc = {
                each: _codec_names(found[-1])[-1:] == ["blosc"] for each, found in self.arrays.items()
            }
            self._files: dict[str, dict[str, str]] = {array: {} for array in self.arrays}
            for match in filter(None, map(_CHUNK.fullmatch, names)):
                # An array's own name may be a number, which the pattern takes for part of a chunk's.
                owners = [match[1], *(match[0][: slash.start()] for slash in re.finditer("/", match[0]))]
                if owner := next((owner for owner in owners if owner in self.arrays), None):
                    self._files[owner][match[0]] = self._chunk_damage(archive, match[0], is_blosc[owner])
                else:
                    self.undescribed.add(match[1])

    @zip_damage
    def _head(self, archive: zipfile.ZipFile | None, name: str, count: int) -> tuple[bytes, int]:
        """A file's first `count` bytes, and its size."""
        path = os.path.join(self._path, name)
        if archive is None and not os.path.isfile(path):
            raise DamagedFile(f"{name!r} is not a regular file.")
        with archive.open(name) if archive else open(path, "rb", buffering=0) as file:
            return file.read(count), archive.getinfo(name).file_size if archive else os.path.getsize(path)

    def _chunk_damage(self, archive: zipfile.ZipFile | None, name: str, is_blosc: bool) -> str:
        """Blosc reads as many bytes as a chunk's header states, also past the end of a cut-off chunk."""
        try:
            head, size = self._head(archive, name, 16 * is_blosc)
        except DamagedFile as error:
            return str(error)
        is_whole = size and (not is_blosc or size == int.from_bytes(head[12:], "little"))
        return "" if is_whole else f"{name!r} is damaged or cut off: it has {size:,} bytes."

    def files(self, path: str, start: int, stop: int) -> list[str]:
        """The files that hold some rows of an array that has been opened."""
        if not self._path.is_dir():
            return [str(self._path)]
        return [f"{self._path}/{name}" for name in self.chunks[path].files(start, stop)]

    @contextmanager
    def opened(self, paths: list[str]) -> Iterator[dict[str, LazyArray]]:
        """Open these arrays. One that is unsafe or unknown is `unreadable`, so that it can be left out."""
        with needs_extra("zarr", "A zarr store"):
            import zarr
        with ExitStack() as stack:
            store: Any = str(self._path)
            if not self._path.is_dir():
                store = zip_damage(zarr.storage.ZipStore)(store, mode="r")
                # zarr 3 opens the file on first use, and cannot close a store that it has not opened.
                stack.callback(lambda: getattr(store, "_is_open", True) and store.close())
            elif hasattr(zarr.storage, "LocalStore"):
                store = self._path  # As text, a name with "::" in it would be taken for an address.
            yield {path: self._array(zarr, store, path) for path in paths}

    def _objection(self, path: str) -> str | None:
        for described in self.arrays[path]:
            for codec in _codec_names(described):
                if codec in _IMAGE_CODECS:
                    if not _register_image_codec(codec):
                        return f"its codec {codec!r} needs `pip install imagecodecs`"
                elif codec.removeprefix("numcodecs.") not in _CODECS:
                    why = "is never run" if "pickle" in codec else "is not one for arrays of numbers"
                    return f"its codec {codec[:40]!r} {why}; save it again with Blosc or zstd"
            dtype = described.get("dtype", described.get("data_type"))
            if not re.fullmatch(r"[<>|]?[biuf][0-9]+|bool|(u?int|float)[0-9]+", str(dtype)):
                return "it holds no numbers"
        return None

    def _array(self, zarr: Any, store: Any, path: str) -> LazyArray:
        if why := self._objection(path):
            return unreadable(path, why)
        try:
            # zarr and its codecs meet a bad description or chunk with errors of nearly every kind.
            with damage(Exception, subject="its description is"):
                array = zarr.open_array(store=store, path=path, mode="r")
        except DamagedFile as error:
            return unreadable(path, str(error).rstrip("."))
        shape, dtype = tuple(array.shape), np.dtype(array.dtype)
        chunks = tuple(getattr(array, "shards", None) or array.chunks)
        if not all(type(size) is int and size >= 0 for size in shape + chunks):  # zarr 2 takes any value.
            return unreadable(path, "its shape or its chunks are not whole numbers")
        chunk_bytes = math.prod(chunks) * dtype.itemsize
        if not shape or not math.prod(shape):
            return LazyArray(path, shape, dtype, lambda start, stop: np.zeros((0, *shape[1:]), dtype))
        if not 0 < chunk_bytes <= 4 * MOST_ROW_BYTES:
            return unreadable(path, f"it declares chunks of {chunk_bytes:,} bytes of memory")
        counts = [-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True)]
        if path not in self.chunks:
            self.chunks[path] = ChunkFiles(path, chunks[0], counts, self._files[path], self._fill)
        found = self.chunks[path]
        unwritten = min(found.absent * chunk_bytes, math.prod(shape) * dtype.itemsize)
        if self._fill and unwritten > _MOST_UNWRITTEN:
            return unreadable(
                path, f"{found.absent:,} of its {found.total:,} chunks have no file; copy it again"
            )

        def read(start: int, stop: int) -> np.ndarray:
            if why := found.damage(start, stop):
                raise DamagedFile(why)
            with damage(Exception, subject=f"{path!r}, rows {start} to {stop}:"):
                return np.asarray(array[start:stop])

        return LazyArray(path, shape, dtype, read_ahead(read, shape[0], chunks[0]))


def _codec_names(described: Any) -> list[str]:
    """Every codec of an array, in the order of encoding. A shard's own codecs come before the shard."""
    if isinstance(described, list):
        return [name for codec in described for name in _codec_names(codec)]
    if not isinstance(described, dict):
        return [] if described is None else [str(described)]
    inner = [
        described.get(key) for key in ("filters", "compressor", "configuration", "codecs", "index_codecs")
    ]
    return [*_codec_names(inner), *(str(described[key]) for key in ("id", "name") if key in described)]


def _register_image_codec(codec: str) -> bool:
    """Make one of imagecodecs' codecs known to zarr, unless the caller has registered their own."""
    from numcodecs.registry import codec_registry

    if codec not in codec_registry:
        try:
            from imagecodecs.numcodecs import register_codecs
        except ImportError:
            return False
        register_codecs([codec], verbose=False)
    return True
