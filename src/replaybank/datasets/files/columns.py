"""The columns of Parquet and Arrow files, whose cells may be numbers or nested lists of them."""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.errors import needs_extra
from replaybank.datasets.errors import DamagedFile, damage, listing
from replaybank.datasets.files.arrays import LazyArray, in_memory, unreadable
from replaybank.datasets.files.opening import check_file

_BATCH_ROWS = 8


@functools.cache
def library() -> Any:
    """Import pyarrow, with its Parquet reader."""
    with needs_extra("datasets", "An Arrow or Parquet file"):
        import pyarrow as pa
        import pyarrow.parquet
    return pa


class Columns:
    """The columns of the file `name` in `folder`. Each is read whole when it is first asked for, and kept."""

    def __init__(self, folder: Path, name: str) -> None:
        pa, self.name = library(), name
        self._damage = damage(pa.ArrowException, OSError, UnicodeDecodeError, subject=f"{name!r} is")
        self._parquet: Any = None
        self._cells: dict[str, Any] = {}
        self._arrays: dict[str, LazyArray] = {}
        head = check_file(folder / name, name)
        with self._damage:
            source = pa.memory_map(str(folder / name))
            if head.startswith(b"PAR1"):
                self._parquet = pa.parquet.ParquetFile(source)
                self.schema, self.rows = self._parquet.schema_arrow, self._parquet.metadata.num_rows
            else:
                reader = pa.ipc.open_file if head.startswith(b"ARROW1") else pa.ipc.open_stream
                self._table = reader(source).read_all()
                self.schema, self.rows = self._table.schema, self._table.num_rows
            self.names: list[str] = self.schema.names

    def cells(self, name: str) -> Any:
        """A column as Arrow holds it."""
        if name not in self._cells:
            with self._damage:
                table = self._parquet.read([name], use_threads=False) if self._parquet else self._table
                column = table.column(name)
                column.validate(full=True)  # Arrow trusts the offsets in a file unless told to check them.
            if len(column) != self.rows:
                raise DamagedFile(
                    f"{self.name!r} is damaged: {name!r} has {len(column)} of {self.rows} rows."
                )
            self._cells[name] = column
        return self._cells[name]

    def some_cells(self, name: str, rows: list[int]) -> list[Any]:
        """A column's cells in rising `rows`, as Python values. Only their row groups are read, in batches."""
        if self._parquet is None:
            return [self.cells(name)[row].as_py() for row in rows]
        cells: list[Any] = []
        stop = 0
        with self._damage:
            for group in range(self._parquet.num_row_groups):
                at, stop = stop, stop + self._parquet.metadata.row_group(group).num_rows
                batches = self._parquet.iter_batches(_BATCH_ROWS, [group], [name], use_threads=False)
                while len(cells) < bisect_left(rows, stop) and (batch := next(batches, None)):
                    batch.validate(full=True)
                    wanted = rows[len(cells) : bisect_left(rows, at + len(batch))]
                    cells += [batch.column(0)[row - at].as_py() for row in wanted]
                    at += len(batch)
        if len(cells) < len(rows):
            raise DamagedFile(f"{self.name!r} is damaged: {name!r} has no row {rows[len(cells)]}.")
        return cells

    def holds_numbers(self, name: str) -> bool:
        """Whether a column's type is a number, or nested lists of numbers."""
        return _holds_numbers(self.schema.field(name).type)

    def array(self, name: str) -> LazyArray:
        """A column as rows of numbers. Text and bytes are not read, so a pickle in a cell is never seen."""
        if name not in self._arrays:
            if not self.holds_numbers(name):
                return unreadable(name, "it holds no numbers")
            self._arrays[name] = as_array(name, self.cells(name).combine_chunks())
            del self._cells[name]
        return self._arrays[name]


def _is_list(kind: Any) -> bool:
    pa = library()
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: Any) -> bool:
    types = library().types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _holds_numbers(kind: Any) -> bool:
    # Hugging Face's Array2D to Array5D are extension types around nested lists.
    kind = getattr(kind, "storage_type", kind)
    return _holds_numbers(kind.value_type) if _is_list(kind) else _is_number(kind)


def as_array(name: str, values: Any) -> LazyArray:
    """An Arrow array of numbers, or of nested lists of them, as one array."""
    if not _holds_numbers(values.type):
        return unreadable(name, "it holds no numbers")
    shape = [len(values)]
    while not values.null_count:
        values = getattr(values, "storage", values)
        if not _is_list(values.type):
            return in_memory(name, values.to_numpy(zero_copy_only=False).reshape(shape))
        size = getattr(values.type, "list_size", None)
        if size is None:
            sizes = np.diff(values.offsets.to_numpy())
            if (sizes != sizes[:1]).any():
                return unreadable(name, "its rows differ in length")
            size = int(sizes.max(initial=0))
        shape.append(size)
        values = values.flatten()
    return unreadable(name, "it has null values")


def joined_members(parts: Sequence[Columns]) -> dict[str, Any]:
    """The columns of several files, end to end and still unread. Structs become dicts."""
    if any(part.schema != parts[0].schema for part in parts):
        raise ValueError(f"expected the same columns in {listing(part.name for part in parts)}.")

    @functools.cache
    def whole(name: str) -> Any:
        chunks = [chunk for part in parts for chunk in part.cells(name).chunks]
        return chunks[0] if len(chunks) == 1 else library().concat_arrays(chunks)

    return _members(parts[0].schema, "", sum(part.rows for part in parts), whole)


def _members(fields: Any, prefix: str, rows: int, load: Callable[[str], Any]) -> dict[str, Any]:
    """The fields of a schema or a struct. `load` gives the cells of a field's name."""
    return {
        field.name: _member(field, prefix + field.name, rows, functools.partial(load, field.name))
        for field in fields
    }


def _member(field: Any, name: str, rows: int, load: Callable[[], Any]) -> Any:
    pa, kind = library(), field.type
    if pa.types.is_struct(kind):
        return _members(kind, f"{name}/", rows, lambda inner: load().field(inner))
    is_vector = pa.types.is_fixed_size_list(kind)
    scalar = kind.value_type if is_vector else kind
    if not _is_number(scalar):
        return LazyArray(name, (rows,), np.dtype("O"), lambda a, b: np.fromiter(load()[a:b].to_pylist(), "O"))
    shape: tuple[int, ...] = (kind.list_size,) if is_vector else ()
    # Minari notes the shape of an info here, as no space gives it.
    if is_vector and (noted := (field.metadata or {}).get(b"shape")) is not None:
        shape = tuple(int(size) for size in noted.split(b",") if size)
        if math.prod(shape) != kind.list_size:
            raise ValueError(
                f"{name!r} declares the shape {list(shape)} for rows of {kind.list_size} values."
            )

    def read(start: int, stop: int) -> np.ndarray:
        if (array := as_array(name, load()[start:stop])).objection:
            raise ValueError(
                f"{name!r} has null values. If it is an extra, leave it out with omit= or extras=."
            )
        return array.reshaped(shape).read(0, array.rows)

    return LazyArray(name, (rows, *shape), as_array(name, pa.array([], scalar)).dtype, read)
