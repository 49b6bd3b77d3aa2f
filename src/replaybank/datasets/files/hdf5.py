"""HDF5 files as trees of unread arrays, with nothing read from outside the file."""

import functools
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.errors import needs_extra
from replaybank.datasets.errors import DamagedFile, damage
from replaybank.datasets.files.arrays import LazyArray, read_ahead
from replaybank.datasets.files.hdf5_damage import check_heaps, check_lengths, check_type

_MOST_DEPTH = 16
_MOST_MEMBERS = 20_000
_MOST_UNWRITTEN = 64 << 20
_MOST_BAND = 256 << 20
_damage = damage(OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


def library() -> Any:
    """Import h5py."""
    with needs_extra("datasets", "An HDF5 file"):
        import h5py
    return h5py


@functools.cache
def _memory_type(dtype: np.dtype[Any]) -> Any:
    """HDF5's type for a dtype. It is cached because making one takes five times as long as a small read."""
    return library().h5t.py_create(dtype)


def _check_strings(handle: Any) -> None:
    """Make sure that values of variable length can be read from the file of `handle`."""
    file = library().h5i.get_file_id(handle)
    path = os.fsdecode(file.name)
    if file.get_create_plist().get_sizes() == (8, 8) and os.path.isfile(path):
        check_heaps(path)
        if isinstance(handle, library().h5d.DatasetID) and library().check_vlen_dtype(handle.dtype):
            check_lengths(path, _references(handle, path))


def _references(handle: Any, path: str) -> Iterator[bytes]:
    """The stored bytes of a dataset of strings, unless they are compressed or kept in its header."""
    settings = handle.get_create_plist()
    if (offset := handle.get_offset()) is not None and handle.get_storage_size():
        with open(path, "rb") as file:
            file.seek(offset)
            yield file.read(min(handle.get_storage_size(), os.path.getsize(path)))
    elif settings.get_layout() == library().h5d.CHUNKED and not settings.get_nfilters():
        for number in range(handle.get_num_chunks()):
            yield handle.read_direct_chunk(handle.get_chunk_info(number).chunk_offset)[1]


@contextmanager
def opened(path: Path) -> Iterator["Group"]:
    """Open a file for reading, and give its root."""
    # `read_ahead` reads whole bands of chunks, so HDF5's cache would only hold a second copy.
    with ExitStack() as stack:
        with _damage:
            root = Group(stack.enter_context(library().File(path, "r", rdcc_nbytes=0))["/"].id, "")
        yield root


class Group(Mapping[str, Any]):
    """A group whose members are `LazyArray`s and dicts of them, opened as they are asked for.

    It uses h5py's low-level interface, which opens a small dataset several times faster.
    """

    def __init__(self, handle: Any, path: str) -> None:
        self._h5py = library()
        self._handle, self._path = handle, path
        self._names = {name.decode(errors="backslashreplace"): name for name in handle}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, key: object) -> bool:
        return key in self._names

    @_damage
    def __getitem__(self, key: str) -> Any:
        return self._tree(key, 0, iter(range(_MOST_MEMBERS)))

    def get(self, key: str, default: Any = None) -> Any:
        # h5py raises KeyError for a damaged member, which must not pass for an absent one.
        return self[key] if key in self._names else default

    @_damage
    def names_in(self, key: str) -> list[str]:
        """The names in a subgroup, or none if `key` is absent or an array."""
        handle = self._follow(self._handle, self._names[key], 0) if key in self._names else None
        return list(Group(handle, key)) if isinstance(handle, self._h5py.h5g.GroupID) else []

    @_damage
    def group(self, key: str) -> "Group":
        """A subgroup, with none of its members opened."""
        handle = self._follow(self._handle, self._names[key], 0)
        if not isinstance(handle, self._h5py.h5g.GroupID):
            raise ValueError(f"expected {self._path + key!r} to be a group, got an array.")
        return Group(handle, f"{self._path}{key}/")

    @_damage
    def attributes(self) -> dict[str, Any]:
        """The group's attributes, as plain Python values."""
        attributes = self._h5py.Group(self._handle).attrs
        for key in attributes:
            check_type(attributes.get_id(key).get_type().encode())
        if attributes:
            _check_strings(self._handle)
        plain = {key: np.asarray(value).tolist() for key, value in attributes.items()}
        return {key: v.decode(errors="replace") if isinstance(v, bytes) else v for key, v in plain.items()}

    @_damage
    def number_attribute(self, key: str) -> float | None:
        """An attribute that is one boolean or number, or None. No other attribute is read."""
        if not self._h5py.h5a.exists(self._handle, key.encode()):
            return None
        stored = self._h5py.h5a.open(self._handle, key.encode())
        if (dtype := stored.dtype).kind not in "biuf" or stored.shape not in ((), (1,)):
            return None
        stored.read(value := np.empty(1, dtype), _memory_type(dtype))
        return float(value[0])

    def _tree(self, key: str, depth: int, budget: Iterator[int]) -> Any:
        # Hard links can make a group its own member, or a small file an enormous tree.
        if depth > _MOST_DEPTH or next(budget, None) is None:
            raise ValueError(f"the groups around {self._path + key!r} are nested or linked without end.")
        handle = self._follow(self._handle, self._names[key], 0)
        if isinstance(handle, self._h5py.h5d.DatasetID):
            return self._array(self._path + key, handle)
        if not isinstance(handle, self._h5py.h5g.GroupID):
            return {}
        group = Group(handle, f"{self._path}{key}/")
        return {name: group._tree(name, depth + 1, budget) for name in group}

    def _follow(self, group: Any, name: bytes, depth: int) -> Any:
        """Open a member. Soft links are walked here, because HDF5 would follow one into another file."""
        h5py = self._h5py
        kind = group.links.get_info(name).type
        if kind == h5py.h5l.TYPE_HARD:
            return h5py.h5o.open(group, name)
        if kind != h5py.h5l.TYPE_SOFT:
            raise ValueError(
                f"{self._path + name.decode(errors='replace')!r} is an external link, which is never "
                "followed. Read the file that it points to, or copy the data in."
            )
        target = group.links.get_val(name)
        steps = [step for step in target.split(b"/") if step not in (b"", b".")]
        if depth > 3 or len(steps) > _MOST_DEPTH:
            raise ValueError(f"the soft link {name.decode(errors='replace')!r} leads on without end.")
        node = h5py.h5o.open(group, b"/") if target.startswith(b"/") else group
        for step in steps:
            node = self._follow(node, step, depth + 1)
        return node

    def _array(self, name: str, handle: Any) -> LazyArray:
        h5py = self._h5py
        settings = handle.get_create_plist()
        layout = settings.get_layout()
        # This comes first, because HDF5 may open other files just to find a virtual dataset's shape.
        if layout == h5py.h5d.VIRTUAL or settings.get_external_count():
            raise ValueError(f"{name!r} keeps its data in external files, which are never opened.")
        shape, dtype = handle.shape, handle.dtype
        if shape is None:
            return LazyArray(name, (), np.dtype(object), lambda start, stop: np.array(None))
        size = math.prod(shape) * dtype.itemsize
        chunks = settings.get_chunk() if layout == h5py.h5d.CHUNKED else None
        if size > _MOST_UNWRITTEN:
            written = handle.get_num_chunks() * math.prod(chunks) * dtype.itemsize if chunks else 0
            if size - (written or handle.get_storage_size()) > _MOST_UNWRITTEN:
                raise DamagedFile(
                    f"{name!r} declares {dtype}{list(shape)}, {size:,} bytes of memory, but the file does "
                    "not hold them: it is damaged or was never finished."
                )

        checked = False

        @_damage
        def read(start: int, stop: int) -> np.ndarray:
            nonlocal checked
            if not shape or dtype.kind not in "biuf":
                if dtype.hasobject and not checked:
                    check_type(handle.get_type().encode())
                    _check_strings(handle)
                    checked = True
                return np.asarray(h5py.Dataset(handle)[slice(start, stop) if shape else ()])
            rows = np.empty((stop - start, *shape[1:]), dtype)
            if rows.size:
                space = handle.get_space()
                space.select_hyperslab((start, *[0] * (len(shape) - 1)), rows.shape)
                handle.read(h5py.h5s.create_simple(rows.shape), space, rows, _memory_type(dtype))
            return rows

        if chunks and shape[0]:
            band = min(chunks[0], max(_MOST_BAND // max(size // shape[0], 1), 1))
            return LazyArray(name, shape, dtype, read_ahead(read, shape[0], band))
        return LazyArray(name, shape, dtype, read)
