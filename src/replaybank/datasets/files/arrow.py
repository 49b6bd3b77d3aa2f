"""A folder of Arrow or Parquet files as a tree of unread arrays."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.errors import listing
from replaybank.datasets.files import columns
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.files.opening import check_file


def episode_members(folder: Path) -> dict[str, Any]:
    """The columns of the files `part-<i>` in `folder`, joined. Structs become dicts."""
    pa = columns.library()
    found = {child: re.fullmatch(r"part-([0-9]+)\.\w+", child.name) for child in folder.iterdir()}
    paths = [path for _, path in sorted((int(match[1]), path) for path, match in found.items() if match)]
    if not paths:
        raise ValueError(
            f"expected 'part-0.arrow' or 'part-0.parquet', found {listing(p.name for p in found)}."
        )
    readers: list[Callable[[str], Any]] = []
    rows = 0
    for path in paths:
        # Mapped, so that only the columns which are asked for are read.
        is_parquet, source = check_file(path).startswith(b"PAR1"), pa.memory_map(str(path))
        if is_parquet:
            file = pa.parquet.ParquetFile(source)
            schema, count = file.schema_arrow, file.metadata.num_rows
            readers.append(functools.partial(_parquet_column, file))
        else:
            table = pa.ipc.open_file(source).read_all()
            schema, count = table.schema, table.num_rows
            readers.append(table.column)
        rows += count

    def whole(name: str) -> Any:
        chunks = [chunk for reader in readers for chunk in reader(name).chunks]
        for chunk in chunks:
            # Arrow trusts the offsets in a file unless told to check them.
            chunk.validate(full=True)
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)

    whole = functools.cache(whole)
    return {
        field.name: _member(pa, field, field.name, rows, functools.partial(whole, field.name))
        for field in schema
    }


def _parquet_column(file: Any, name: str) -> Any:
    return file.read([name], use_threads=False).column(name)


def _member(pa: Any, field: Any, name: str, rows: int, load: Callable[[], Any]) -> Any:
    kind = field.type
    if pa.types.is_struct(kind):

        def child(number: int) -> Any:
            return load().field(number)

        return {
            inner.name: _member(pa, inner, f"{name}/{inner.name}", rows, functools.partial(child, number))
            for number, inner in enumerate(kind)
        }
    is_list = pa.types.is_fixed_size_list(kind)
    scalar = kind.value_type if is_list else kind
    if not (pa.types.is_integer(scalar) or pa.types.is_floating(scalar) or pa.types.is_boolean(scalar)):

        def objects(start: int, stop: int) -> np.ndarray:
            return np.fromiter(load()[start:stop].to_pylist(), object)

        return LazyArray(name, (rows,), np.dtype(object), objects)

    shape: tuple[int, ...] = (kind.list_size,) if is_list else ()
    # Minari notes the shape of an info here, as no space gives it.
    if is_list and (noted := (field.metadata or {}).get(b"shape")) is not None:
        shape = tuple(int(size) for size in noted.split(b",") if size)
        if math.prod(shape) != kind.list_size:
            raise ValueError(
                f"{name!r} declares the shape {list(shape)} for rows of {kind.list_size} values."
            )

    def read(start: int, stop: int) -> np.ndarray:
        values = load()[start:stop]
        missing = values.null_count
        values = values.flatten() if is_list else values
        if missing or values.null_count:
            raise ValueError(
                f"{name!r} has null values. If it is an extra, leave it out with omit= or extras=."
            )
        return values.to_numpy(zero_copy_only=False).reshape(stop - start, *shape)

    return LazyArray(name, (rows, *shape), pa.array([], scalar).to_numpy(zero_copy_only=False).dtype, read)
