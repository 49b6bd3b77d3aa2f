"""A zarr store, in a folder or a zip file, as unread arrays.

An array's description names the codecs that zarr will run on its chunks, and `pickle` is one of them. So
each description is checked here before the zarr library sees it.
"""

import math
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from replaybank.core.errors import needs_extra
from replaybank.datasets.files.arrays import MOST_ROW_BYTES, LazyArray, read_ahead, unreadable
from replaybank.datasets.files.json_files import parse_object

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
        absent: For each array that has been opened: how many of its chunks have no file.
    """

    def __init__(self, path: Path, names: list[str]) -> None:
        self._path = path
        self._descriptions: dict[str, list[dict[str, Any]]] = {}
        self._checked: set[str] = set()
        self.absent: dict[str, int] = {}
        with ExitStack() as stack:
            archive = None if path.is_dir() else stack.enter_context(zipfile.ZipFile(path))
            for name in sorted(name for name in names if name.rpartition("/")[2] in DESCRIPTIONS):
                with self._file(archive, name)[0] as file:
                    described = parse_object(file.read(_MOST_DESCRIPTION), repr(name))
                if described.get("node_type") != "group":
                    self._descriptions.setdefault(name.rpartition("/")[0], []).append(described)
        self.arrays = list(self._descriptions)
        self._chunks: dict[str, list[str]] = {array: [] for array in self.arrays}
        self.undescribed: set[str] = set()
        for name in names:
            if match := re.fullmatch(r"(.+?)/(c[./])?[0-9]+([./][0-9]+)*", name):
                # An array's own name may be a number, which the pattern takes for part of a chunk's.
                owners = [match[1], *(name[: m.start()] for m in re.finditer("/", name))]
                if owner := next((owner for owner in owners if owner in self._chunks), None):
                    self._chunks[owner].append(name)
                else:
                    self.undescribed.add(match[1])

    def _file(self, archive: zipfile.ZipFile | None, name: str) -> tuple[IO[bytes], int]:
        if archive is not None:
            return archive.open(name), archive.getinfo(name).file_size
        if not (path := self._path / name).is_file():
            raise ValueError(f"{name!r} is not a regular file.")
        return path.open("rb"), path.stat().st_size

    @contextmanager
    def opened(self, paths: list[str]) -> Iterator[dict[str, LazyArray]]:
        """Open these arrays. One that is unsafe or unknown is `unreadable`, so that it can be left out."""
        with needs_extra("zarr", "A zarr store"):
            import zarr
        with ExitStack() as stack:
            store: Any = str(self._path)
            archive = None
            if not self._path.is_dir():
                archive = stack.enter_context(zipfile.ZipFile(self._path))
                store = zarr.storage.ZipStore(store, mode="r")
                # zarr 3 opens the file on first use, and cannot close a store that it has not opened.
                stack.callback(lambda: getattr(store, "_is_open", True) and store.close())
            elif hasattr(zarr.storage, "LocalStore"):
                store = self._path  # As text, a name with "::" in it would be taken for an address.
            yield {
                path: unreadable(path, why)
                if (why := self._objection(path))
                else self._array(path, zarr.open_array(store=store, path=path, mode="r"), archive)
                for path in paths
            }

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
        expected = math.prod(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
        absent = self.absent[path] = max(expected - len(self._chunks[path]), 0)
        if min(absent * chunk_bytes, math.prod(shape) * dtype.itemsize) > _MOST_UNWRITTEN:
            return unreadable(path, f"{absent:,} of its {expected:,} chunks have no file; copy it again")

        def read(start: int, stop: int) -> np.ndarray:
            if path not in self._checked:
                self._check_blosc(path, archive)
                self._checked.add(path)
            try:
                return np.asarray(array[start:stop])
            except (RuntimeError, ValueError) as error:
                raise ValueError(
                    f"{path!r} has a damaged chunk in rows {start} to {stop} ({error})."
                ) from None

        return LazyArray(path, shape, dtype, read_ahead(read, shape[0], chunks[0]))

    def _check_blosc(self, path: str, archive: zipfile.ZipFile | None) -> None:
        """Blosc reads as many bytes as a chunk's header states, also past the end of a cut-off chunk."""
        if _codec_names(self._descriptions[path][-1])[-1:] != ["blosc"]:
            return
        for name in self._chunks[path]:
            file, size = self._file(archive, name)
            with file:
                stated = int.from_bytes(file.read(16)[12:], "little")
            if size < 16 or stated != size:
                raise ValueError(f"{name!r} is damaged or cut off: it has {size:,} bytes. Copy it again.")


def _codec_names(described: Any) -> list[str]:
    """Every codec of an array, in the order of encoding. A shard's own codecs come before the shard."""
    names = []
    compressor = described.get("compressor")
    listed = [*(described.get("filters") or ()), *([compressor] if compressor else ())]
    names += [str(codec.get("id")) for codec in listed]
    for codec in [*described.get("codecs", ()), *described.get("index_codecs", ())]:
        if isinstance(codec, dict):
            names += [*_codec_names(codec.get("configuration") or {}), str(codec.get("name"))]
        else:
            names.append(str(codec))
    return names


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
