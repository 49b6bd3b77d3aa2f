"""Opening a file or a mapping as members: a mapping from names to trees of unread arrays."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaybank.core.leaves import to_numpy
from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.files import hdf5, npz
from replaybank.datasets.files.arrays import LazyArray, in_memory
from replaybank.datasets.trees import nest

Members = Mapping[str, Any]
"""The top level of a file by name. A value is a `LazyArray`, or a tree of them."""

_HDF5 = b"\x89HDF\r\n\x1a\n"


class DataFile:
    """An npz or HDF5 file, or `members` that stand in for one. `name` is its path within the folder that is read."""

    def __init__(self, path: Path | None, name: str = "", members: Members | None = None) -> None:
        self.path, self.name, self._members = path, name, members
        self._headers: dict[Stamp, dict[str, hdf5.Header]] = {}

    def open(self) -> AbstractContextManager[Any]:
        """A context that holds the members. The file's first bytes say which kind it is."""
        if self.path is None:
            return nullcontext(self._members)
        if (head := check_file(self.path)).startswith(b"PK"):
            return npz.opened(self.path)
        if is_hdf5(self.path):
            return hdf5.opened(self.path, self._headers.setdefault(stamp_of(self.path), {}))
        raise DamagedFile(f"unknown format: neither HDF5 nor npz, it begins {head[:16]!r}.")


def is_hdf5(path: Path) -> bool:
    """The signature is at the start, or after a user block of 512 bytes times a power of two."""
    with path.open("rb") as file:
        for offset in (0, *(512 << power for power in range(16))):
            file.seek(offset)
            if file.read(8) == _HDF5:
                return True
    return False


def holds_arrays(path: Path) -> bool:
    """Whether a file begins as an npz or HDF5 file does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06") or is_hdf5(path)


def members_of(source: Members) -> Members:
    """The members of a caller's mapping, or of an open h5py group."""
    h5py = sys.modules.get("h5py")
    if h5py is not None and isinstance(source, h5py.Group):
        return hdf5.Group(source.id, "", {})
    return nest({str(key): _member(str(key), source[key]) for key in source})


def columns_of(source: Any) -> dict[str, Any] | None:
    """The columns of a pandas or Polars data frame or of an Arrow table, or None if `source` is none."""
    names = getattr(source, "column_names", None) or getattr(source, "columns", None)
    if names is None or not hasattr(source, "__getitem__"):
        return None
    if len({str(name) for name in names}) < len(names):
        raise ValueError(f"expected columns of distinct names, got {listing(names)}.")
    return {str(name): _stacked(np.asarray(source[name])) for name in names}


def _stacked(column: np.ndarray) -> np.ndarray:
    """A column whose cells are lists or arrays of one shape, as one array. Any other stays as it is."""
    if column.dtype != object or not len(column) or isinstance(column[0], str | bytes):
        return column
    try:
        cells = [_stacked(cell) if isinstance(cell, np.ndarray) and cell.ndim else cell for cell in column]
        return np.array(cells)
    except ValueError:
        return column


def _member(name: str, value: Any) -> Any:
    """A tree of unread arrays. Lists are arrays; dicts and tuples of arrays are containers."""
    if isinstance(value, Mapping):
        return {key: _member(f"{name}/{key}", child) for key, child in value.items()}
    if isinstance(value, tuple) and not all(map(np.isscalar, value)):
        children = [_member(f"{name}/{i}", child) for i, child in enumerate(value)]
        return value._make(children) if hasattr(value, "_make") else tuple(children)
    h5py = sys.modules.get("h5py")
    if h5py is not None and isinstance(value, h5py.Dataset) and value.shape:
        return LazyArray(name, value.shape, value.dtype, lambda start, stop: value[start:stop])
    try:
        return in_memory(name, to_numpy(name, value))
    except (TypeError, ValueError):
        # Not numbers, such as a description. That is an error only if the format needs this member.
        if isinstance(value, list) and all(isinstance(cell, str) for cell in value):
            value = np.array(value)
        return in_memory(name, np.asarray(value if isinstance(value, str | bytes | np.ndarray) else None))


def natural_order(name: str) -> list[Any]:
    """The key that sorts `run_2` before `run_10`."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", name))]


def numbered(names: Iterable[str], pattern: str) -> list[str]:
    """The names that match a pattern in which `#` stands for a number, in the order of those numbers."""
    return sorted(filter(re.compile(pattern.replace("#", "[0-9]+")).fullmatch, names), key=natural_order)


class Stamp(NamedTuple):
    """What shows that a file has changed: its bytes, mtime and ctime. All are -1 if it is missing."""

    size: int
    modified: int
    touched: int


def stamp_of(path: Path | str) -> Stamp:
    """A file's stamp, for which it is not opened."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return Stamp(-1, -1, -1)
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def check_file(path: Path, name: str = "") -> bytes:
    """Refuse what cannot be a data file, by `name` if given. Give the first bytes of one that can."""
    name = name or path.name
    if not path.exists():
        raise DamagedFile(f"{name!r} is missing.")
    if not path.is_file():
        raise ValueError(f"{name!r} is not a regular file.")
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise DamagedFile(f"{name!r} is empty (0 bytes).")
    if head.startswith(b"version https://git-lfs"):
        raise DamagedFile(f"{name!r} is a Git LFS pointer, not the data. Run `git lfs pull` to fetch it.")
    return head
