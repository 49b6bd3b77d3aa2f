"""HDF5 files as trees of unread arrays, with nothing read from outside the file."""

import functools
import math
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaybank.core.errors import needs_extra
from replaybank.datasets.errors import DamagedFile, damage
from replaybank.datasets.files.arrays import LazyArray, read_ahead
from replaybank.datasets.files.hdf5_damage import check_strings

_MOST_DEPTH = 16
_MOST_MEMBERS = 20_000
_MOST_UNWRITTEN = 64 << 20
_MOST_HEADERS = 100_000
_MOST_BAND = 256 << 20
_damage = damage(OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


@functools.cache
def library() -> Any:
    """Import h5py."""
    with needs_extra("datasets", "An HDF5 file"):
        import h5py
    return h5py


@functools.cache
def _memory_type(dtype: np.dtype[Any]) -> Any:
    """HDF5's type for a dtype. It is cached because making one takes five times as long as a small read."""
    return library().h5t.py_create(dtype)


class Header(NamedTuple):
    """A dataset that has been checked. It is best read `band` rows at a time, or anyhow if that is 0."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    band: int


@contextmanager
def opened(path: Path, headers: dict[str, Header]) -> Iterator["Group"]:
    """Open a file for reading, and give its root. `headers` has, by path, what earlier openings have learnt."""
    # `read_ahead` reads whole bands of chunks, so HDF5's cache would only hold a second copy.
    with ExitStack() as stack:
        with _damage:
            root = Group(stack.enter_context(library().File(path, "r", rdcc_nbytes=0))["/"].id, "", headers)
        yield root


class Group(UserDict[str, Any]):
    """A group whose members are `LazyArray`s and dicts of them, opened as they are asked for.

    It uses h5py's low-level interface, which opens a small dataset several times faster.
    """

    def __init__(self, handle: Any, path: str, headers: dict[str, Header]) -> None:
        self._handle, self._path, self._headers = handle, path, headers
        self.data = {name.decode(errors="backslashreplace"): name for name in handle}

    @_damage
    def __getitem__(self, key: str) -> Any:
        return self._tree(key, 0, iter(range(_MOST_MEMBERS)))

    @_damage
    def names_in(self, key: str) -> list[str]:
        """The names in a subgroup, or none if `key` is absent or an array."""
        found = self._child(key) if key in self else None
        return list(found) if isinstance(found, Group) else []

    @_damage
    def group(self, key: str) -> "Group":
        """A subgroup, with none of its members opened."""
        if not isinstance(found := self._child(key), Group):
            raise ValueError(f"expected {self._path + key!r} to be a group, got an array.")
        return found

    @_damage
    def attributes(self) -> dict[str, Any]:
        """The group's attributes, as plain Python values."""
        attributes = library().Group(self._handle).attrs
        for key in attributes:
            check_strings(library(), attributes.get_id(key))
        plain = {key: np.asarray(value).tolist() for key, value in attributes.items()}
        return {key: v.decode(errors="replace") if isinstance(v, bytes) else v for key, v in plain.items()}

    @_damage
    def number_attribute(self, key: str) -> float | None:
        """An attribute that is one boolean or number, or None. No other attribute is read."""
        if not library().h5a.exists(self._handle, key.encode()):
            return None
        stored = library().h5a.open(self._handle, key.encode())
        if (dtype := stored.dtype).kind not in "biuf" or stored.shape not in ((), (1,)):
            return None
        stored.read(value := np.empty(1, dtype), _memory_type(dtype))
        return float(value[0])

    def _child(self, key: str) -> Any:
        """A subgroup as a `Group`, or the handle of any other member."""
        handle = self._follow(self._handle, self.data[key], 0)
        is_group = isinstance(handle, library().h5g.GroupID)
        return Group(handle, f"{self._path}{key}/", self._headers) if is_group else handle

    def _tree(self, key: str, depth: int, budget: Iterator[int]) -> Any:
        path = self._path + key
        # Hard links can make a group its own member, or a small file an enormous tree.
        if depth > _MOST_DEPTH or next(budget, None) is None:
            raise ValueError(f"the groups around {path!r} are nested or linked without end.")
        # Checking a small dataset takes several times as long as reading it, so later passes skip that.
        if header := self._headers.get(path):
            return _array(path, header, lambda: library().h5d.open(self._handle, self.data[key]))
        if isinstance(child := self._child(key), library().h5d.DatasetID):
            header = _header(path, child)
            if len(self._headers) < _MOST_HEADERS:
                self._headers[path] = header
            return _array(path, header, lambda: child)
        return {name: child._tree(name, depth + 1, budget) for name in child} if type(child) is Group else {}

    def _follow(self, group: Any, name: bytes, depth: int) -> Any:
        """Open a member. Soft links are walked here, because HDF5 would follow one into another file."""
        h5py, kind = library(), group.links.get_info(name).type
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


def _header(name: str, handle: Any) -> Header:
    h5py, settings = library(), handle.get_create_plist()
    layout = settings.get_layout()
    # This comes first, because HDF5 may open other files just to find a virtual dataset's shape.
    if layout == h5py.h5d.VIRTUAL or settings.get_external_count():
        raise ValueError(f"{name!r} keeps its data in external files, which are never opened.")
    shape, dtype = handle.shape, handle.dtype
    if shape is None:
        return Header((), np.dtype(object), 0)
    size = math.prod(shape) * dtype.itemsize
    chunks = settings.get_chunk() if layout == h5py.h5d.CHUNKED else None
    if size > _MOST_UNWRITTEN:
        written = handle.get_num_chunks() * math.prod(chunks) * dtype.itemsize if chunks else 0
        if size - (written or handle.get_storage_size()) > _MOST_UNWRITTEN:
            raise DamagedFile(
                f"{name!r} declares {dtype}{list(shape)}, {size:,} bytes of memory, but the file does "
                "not hold them: it is damaged or was never finished."
            )
    band = min(chunks[0], max(_MOST_BAND // max(size // shape[0], 1), 1)) if chunks and shape[0] else 0
    return Header(shape, dtype, band)


def _array(name: str, header: Header, open_dataset: Callable[[], Any]) -> LazyArray:
    h5py, (shape, dtype, band) = library(), header
    handle: Any = None

    def read(start: int, stop: int) -> np.ndarray:
        nonlocal handle
        with _damage:
            if handle is None:
                if dtype.hasobject:
                    check_strings(h5py, open_dataset())
                handle = open_dataset()
            if not shape or dtype.kind not in "biuf":
                return np.asarray(h5py.Dataset(handle)[slice(start, stop) if shape else ()])
            rows, stored = np.empty((stop - start, *shape[1:]), dtype), h5py.h5s.ALL
            if rows.size:
                if rows.shape != shape:
                    stored = handle.get_space()
                    stored.select_hyperslab((start, *[0] * (len(shape) - 1)), rows.shape)
                handle.read(h5py.h5s.create_simple(rows.shape), stored, rows, _memory_type(dtype))
            return rows

    return LazyArray(name, shape, dtype, read_ahead(read, shape[0], band) if band else read)
