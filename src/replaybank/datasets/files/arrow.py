"""A folder of Arrow or Parquet files as a tree of unread arrays."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.files import columns
from replaybank.datasets.files.arrays import LazyArray


def episode_members(folder: Path) -> dict[str, Any]:
    """The columns of the files `part-<i>` in `folder`, joined. Structs become dicts."""
    pa = columns.library()
    found = {child: re.fullmatch(r"part-([0-9]+)\.\w+", child.name) for child in folder.glob("*")}
    paths = [path for _, path in sorted((int(match[1]), path) for path, match in found.items() if match)]
    if not paths:
        raise DamagedFile(
            f"expected 'part-0.arrow' or 'part-0.parquet', found {listing(p.name for p in found)}."
        )
    parts = [columns.Columns(path, path.name) for path in paths]
    if any(part.schema != parts[0].schema for part in parts):
        raise ValueError(f"expected the same columns in {listing(path.name for path in paths)}.")

    @functools.cache
    def whole(name: str) -> Any:
        chunks = [chunk for part in parts for chunk in part.cells(name).chunks]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)

    rows = sum(part.rows for part in parts)
    return {
        field.name: _member(pa, field, field.name, rows, functools.partial(whole, field.name))
        for field in parts[0].schema
    }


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
