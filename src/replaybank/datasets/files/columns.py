"""The columns of one Parquet or Arrow file, whose cells may be numbers or nested lists of them."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.errors import needs_extra
from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files.arrays import LazyArray, in_memory, unreadable
from replaybank.datasets.files.opening import check_file

_BATCH_ROWS = 8


def library() -> Any:
    """Import pyarrow, with its Parquet reader."""
    with needs_extra("datasets", "An Arrow or Parquet file"):
        import pyarrow as pa
        import pyarrow.parquet
    return pa


class Columns:
    """A file's columns. Each is read whole when it is first asked for, and kept.

    Attributes:
        names: The columns' names, in the file's order.
        schema: Arrow's description of them.
        rows: The number of rows.
    """

    def __init__(self, path: Path, name: str) -> None:
        pa, self._name = library(), name
        self._parquet = self._table = None
        self._cells: dict[str, Any] = {}
        self._arrays: dict[str, LazyArray] = {}
        head = check_file(path, name)
        with self._reading():
            source = pa.memory_map(str(path))
            if head.startswith(b"PAR1"):
                self._parquet = pa.parquet.ParquetFile(source)
                self.schema, self.rows = self._parquet.schema_arrow, self._parquet.metadata.num_rows
            else:
                reader = pa.ipc.open_file if head.startswith(b"ARROW1") else pa.ipc.open_stream
                self._table = reader(source).read_all()
                self.schema, self.rows = self._table.schema, self._table.num_rows
            self.names: list[str] = self.schema.names

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (library().ArrowException, OSError, UnicodeDecodeError) as error:
            raise DamagedFile(f"{self._name!r} is damaged or cut off ({str(error)[:120]!r}).") from None

    def cells(self, name: str) -> Any:
        """A column as Arrow holds it."""
        if name not in self._cells:
            with self._reading():
                table: Any = self._table
                if self._parquet is not None:
                    table = self._parquet.read([name], use_threads=False)
                column = table.column(name)
                # Arrow trusts the offsets in a file unless told to check them.
                column.validate(full=True)
            if len(column) != self.rows:
                raise DamagedFile(
                    f"{self._name!r} is damaged: {name!r} has {len(column)} of {self.rows} rows."
                )
            self._cells[name] = column
        return self._cells[name]

    def some_cells(self, name: str, rows: list[int]) -> list[Any]:
        """A column's cells in rising `rows`, as Python values. Only their row groups are read, in batches."""
        if self._parquet is None:
            return [self.cells(name)[row].as_py() for row in rows]
        cells: list[Any] = []
        stop = 0
        with self._reading():
            for group in range(self._parquet.num_row_groups):
                at, stop = stop, stop + self._parquet.metadata.row_group(group).num_rows
                batches = self._parquet.iter_batches(_BATCH_ROWS, [group], [name], use_threads=False)
                while len(cells) < bisect_left(rows, stop) and (batch := next(batches, None)):
                    batch.validate(full=True)
                    wanted = rows[len(cells) : bisect_left(rows, at + len(batch))]
                    cells += [batch.column(0)[row - at].as_py() for row in wanted]
                    at += len(batch)
        if len(cells) < len(rows):
            raise DamagedFile(f"{self._name!r} is damaged: {name!r} has no row {rows[len(cells)]}.")
        return cells

    def holds_numbers(self, name: str) -> bool:
        """Whether a column's type is a number, or nested lists of numbers."""
        return _holds_numbers(self.schema.field(name).type)

    def array(self, name: str) -> LazyArray:
        """A column as rows of numbers. Text and bytes are not read, so a pickle in a cell is never seen."""
        if name not in self._arrays:
            if not self.holds_numbers(name):
                self._arrays[name] = unreadable(name, "it holds no numbers")
            else:
                self._arrays[name] = as_array(name, self.cells(name).combine_chunks())
                del self._cells[name]
        return self._arrays[name]


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _holds_numbers(kind: Any) -> bool:
    from pyarrow import types

    # Hugging Face's Array2D to Array5D are extension types around nested lists.
    kind = getattr(kind, "storage_type", kind)
    if _is_list(kind):
        return _holds_numbers(kind.value_type)
    return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)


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
