"""A zarr store, in a folder or a zip file, as unread arrays.

An array's description names the codecs that zarr will run on its chunks, and `pickle` is one of them. So
each description is checked here before the zarr library sees it.
"""

import math
import operator
import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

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
_MOST_UNWRITTEN = 64 << 20
_MOST_DESCRIPTION = 1 << 20
_zarr_damage = damage(Exception)
"""zarr and its codecs meet a bad description or chunk with errors of nearly every kind."""


@dataclass(frozen=True)
class Chunks:
    """Which rows of an array can be read.

    Attributes:
        rows: The rows in a chunk.
        bands: The numbers, along the first axis, of the chunks that are all there. None if all are.
        cut_off: By that number, a sentence on a chunk that is cut off.
        absent: How many chunks have no file.
        cause: A sentence on those.
        files: By their number along the first axis, the names of the chunks that are there.
    """

    rows: int
    bands: set[int] | None
    cut_off: dict[int, str]
    absent: int
    cause: str
    files: dict[int, list[str]]

    def damage(self, start: int, stop: int) -> str:
        """Why these rows cannot be read, or "" if they can."""
        if self.cut_off or self.bands is not None:
            bands = range(start // self.rows, -(-stop // self.rows) if stop > start else 0)
            if self.bands is not None and not all(band in self.bands for band in bands):
                return self.cause
            return next((why for band, why in self.cut_off.items() if band in bands), "")
        return ""


@zip_damage
def file_names(path: Path) -> list[str]:
    """The files in a zip file, or anywhere under a folder."""
    if not path.is_dir():
        with zipfile.ZipFile(path) as archive:
            return [name for name in archive.namelist() if not name.endswith("/")]
    places = ((Path(folder).relative_to(path).as_posix(), names) for folder, _, names in os.walk(path))
    return [f"{place}/{name}".removeprefix("./") for place, names in places for name in names]


class ZarrStore:
    """A store's files, listed once.

    Attributes:
        arrays: The paths of its arrays.
        undescribed: The folders that hold chunks but no description.
        chunks: For each array that has been opened: which of its chunks are there.
    """

    @zip_damage
    def __init__(self, path: Path, names: list[str], fill: bool) -> None:
        """With `fill`, a chunk that has no file is no damage: it holds only the array's fill value."""
        self._path, self._fill = path, fill
        self._descriptions: dict[str, list[dict[str, Any]]] = {}
        self.chunks: dict[str, Chunks] = {}
        with ExitStack() as stack:
            archive = None if path.is_dir() else stack.enter_context(zipfile.ZipFile(path))
            for name in sorted(name for name in names if name.rpartition("/")[2] in DESCRIPTIONS):
                with self._file(archive, name)[0] as file:
                    described = parse_object(file.read(_MOST_DESCRIPTION), repr(name))
                if described.get("node_type") != "group":
                    self._descriptions.setdefault(name.rpartition("/")[0], []).append(described)
        self.arrays = list(self._descriptions)
        self._files: dict[str, list[str]] = {array: [] for array in self.arrays}
        self.undescribed: set[str] = set()
        for name in names:
            if match := re.fullmatch(r"(.+?)/(c[./])?[0-9]+([./][0-9]+)*", name):
                # An array's own name may be a number, which the pattern takes for part of a chunk's.
                owners = [match[1], *(name[: m.start()] for m in re.finditer("/", name))]
                if owner := next((owner for owner in owners if owner in self._files), None):
                    self._files[owner].append(name)
                else:
                    self.undescribed.add(match[1])

    def files(self, path: str, start: int, stop: int) -> list[str]:
        """The files that hold some rows of an array that has been opened."""
        if not self._path.is_dir():
            return [str(self._path)]
        chunks = self.chunks[path]
        bands = range(start // chunks.rows, -(-stop // chunks.rows))
        return [f"{self._path}/{name}" for band in bands for name in sorted(chunks.files.get(band, ()))]

    def _file(self, archive: zipfile.ZipFile | None, name: str) -> tuple[IO[bytes], int]:
        if archive is not None:
            return archive.open(name), archive.getinfo(name).file_size
        if not os.path.isfile(path := os.path.join(self._path, name)):
            raise DamagedFile(f"{name!r} is not a regular file.")
        return open(path, "rb", buffering=0), os.path.getsize(path)

    @contextmanager
    def opened(self, paths: list[str]) -> Iterator[dict[str, LazyArray]]:
        """Open these arrays. One that is unsafe or unknown is `unreadable`, so that it can be left out."""
        with needs_extra("zarr", "A zarr store"):
            import zarr
        with ExitStack() as stack:
            store: Any = str(self._path)
            archive = None
            if not self._path.is_dir():
                archive = stack.enter_context(zip_damage(zipfile.ZipFile)(self._path))
                store = zarr.storage.ZipStore(store, mode="r")
                # zarr 3 opens the file on first use, and cannot close a store that it has not opened.
                stack.callback(lambda: getattr(store, "_is_open", True) and store.close())
            elif hasattr(zarr.storage, "LocalStore"):
                store = self._path  # As text, a name with "::" in it would be taken for an address.
            arrays = {}
            for path in paths:
                if why := self._objection(path):
                    arrays[path] = unreadable(path, why)
                    continue
                try:
                    with _zarr_damage:
                        array = zarr.open_array(store=store, path=path, mode="r")
                except DamagedFile as error:
                    arrays[path] = unreadable(path, f"its description is {str(error)[:200].rstrip('.')}")
                else:
                    arrays[path] = self._array(path, array, archive)
            yield arrays

    def _objection(self, path: str) -> str | None:
        for described in self._descriptions[path]:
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

    def _array(self, path: str, array: Any, archive: zipfile.ZipFile | None) -> LazyArray:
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
            self.chunks[path] = self._survey(path, chunks[0], counts, archive)
        absent = self.chunks[path].absent
        if self._fill and min(absent * chunk_bytes, math.prod(shape) * dtype.itemsize) > _MOST_UNWRITTEN:
            return unreadable(
                path, f"{absent:,} of its {math.prod(counts):,} chunks have no file; copy it again"
            )

        def read(start: int, stop: int) -> np.ndarray:
            if why := self.chunks[path].damage(start, stop):
                raise DamagedFile(why)
            try:
                with _zarr_damage, zip_damage:
                    return np.asarray(array[start:stop])
            except DamagedFile as error:
                raise DamagedFile(f"{path!r}, rows {start} to {stop}: {error}") from None

        return LazyArray(path, shape, dtype, read_ahead(read, shape[0], chunks[0]))

    @zip_damage
    def _check_chunk(self, archive: zipfile.ZipFile | None, name: str, is_blosc: bool) -> None:
        """Blosc reads as many bytes as a chunk's header states, also past the end of a cut-off chunk."""
        file, size = self._file(archive, name)
        with file:
            stated = int.from_bytes(file.read(16)[12:], "little") if is_blosc else size
        if not size or stated != size:
            raise DamagedFile(f"{name!r} is damaged or cut off: it has {size:,} bytes.")

    def _survey(self, path: str, rows: int, counts: list[int], archive: zipfile.ZipFile | None) -> Chunks:
        """Find the chunks that are absent or cut off. `counts` says how many there are along each axis."""
        is_blosc = _codec_names(self._descriptions[path][-1])[-1:] == ["blosc"]
        places, cut_off = set(), {}
        files: dict[int, list[str]] = {}
        for name in self._files[path]:
            place = tuple(map(int, re.findall("[0-9]+", name[len(path) :])))
            # An array that was shortened may have left chunks behind.
            if len(place) == len(counts) and all(map(operator.lt, place, counts)):
                places.add(place)
                files.setdefault(place[0], []).append(name)
                try:
                    self._check_chunk(archive, name, is_blosc)
                except DamagedFile as error:
                    cut_off[place[0]] = str(error)
        absent, in_band = math.prod(counts) - len(places), Counter(place[0] for place in places)
        bands = {band for band, count in in_band.items() if count == math.prod(counts[1:])}
        cause = (
            f"{absent:,} of the {math.prod(counts):,} chunks of {path!r} have no file. Copy the store again. Or "
            "if zarr 3 left them out because they hold only its fill value, read with missing='fill'."
        )
        return Chunks(rows, bands if absent and not self._fill else None, cut_off, absent, cause, files)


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
