"""Reading a source's steps in order, a chunk at a time."""

from collections.abc import Collection, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain, groupby, pairwise
from typing import Any

import numpy as np
import optree

from replaybank.core.arguments import Progress
from replaybank.core.records import NAMESPACE, Step, Tree
from replaybank.datasets.episodes.catalog import Arrays, Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.errors import errors_named
from replaybank.datasets.files import arrays
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.trees import ArraySpec, differs, joined, leaves_of, rows_of, taken, tree_map

Piece = dict[str, np.ndarray]
"""Some steps' arrays by their paths, with the flags, and with the steps' row numbers as `"row"`.

The arrays may be views of each other and of the source, and must not be changed.
"""

_ENOUGH_ROWS = 1 << 13
"""Short tables are joined into pieces of this many rows, or half a chunk, so that NumPy's overhead does not count."""


def step_bytes(spec: Tree) -> int:
    """The bytes of one step, given its fields or its arrays."""
    return max(sum(field.nbytes for field in leaves_of(spec)), 1)


def chunk_rows(spec: Tree) -> int:
    """How many steps make a chunk."""
    return max(arrays.CHUNK_BYTES // step_bytes(spec), 1)


def with_next(paths: Collection[str]) -> list[str]:
    """These paths, and those of `next_obs` that belong to them."""
    return [*paths, *(f"next_{path}" for path in paths if path.startswith("obs"))]


def as_step(paths: Step, piece: Piece) -> Step:
    """The piece's arrays in the places that `paths` gives them."""
    return tree_map(piece.__getitem__, paths)


def pieces(
    catalog: Catalog,
    index: StepIndex,
    paths: Collection[str] | None = None,
    progress: Progress | None = None,
    *,
    start: int = 0,
    stop: int | None = None,
    keep: np.ndarray | None = None,
    masked: bool = False,
) -> Generator[Piece, None, None]:
    """Yield the steps among the rows `start:stop`, about a chunk at a time.

    Args:
        paths: The fields to read, by default all. One of `next_obs` needs its `obs` before it.
        keep: `bool[rows]`: the rows to give in place of the index's steps.
        masked: Leave other rows in, which saves a copy. `piece["keep"]` then says which rows are steps.
    """
    keep = index.keep if keep is None else keep
    paths = with_next(catalog.fields) if paths is None else paths
    fields = {path: catalog.fields[path.removeprefix("next_")] for path in paths}
    size = chunk_rows([*fields.values(), ArraySpec((), np.dtype(np.int64))])
    rows = range(len(keep))[start:stop]
    if len(rows) > 4 * size:
        # glibc keeps freed memory only up to twice the largest block that it has seen freed (M_MMAP_THRESHOLD in
        # mallopt(3)). Without such a block, fresh pages for every chunk double the time of a pass.
        np.empty(4 * arrays.CHUNK_BYTES, np.uint8)
    parts = _spans(catalog, index, fields, keep, rows, size)
    if not masked:
        parts = (each if each["keep"].all() else taken(each, np.flatnonzero(each["keep"])) for each in parts)
    parts = gathered(parts, min(size // 2, _ENOUGH_ROWS))
    if catalog.table_set.has_video and not fields.keys().isdisjoint(catalog.cameras):
        parts = _one_ahead(parts)
    done, total = (int(np.count_nonzero(each)) for each in (keep[:start], keep)) if progress else (0, 0)
    if progress and done:
        progress(done, total)
    with closing(parts):
        for piece in parts:
            yield piece
            if progress:
                progress(done := done + int(np.count_nonzero(piece["keep"])), total)


def _spans(
    catalog: Catalog, index: StepIndex, fields: dict[str, ArraySpec], keep: np.ndarray, rows: range, size: int
) -> Generator[Piece, None, None]:
    """Yield runs of at most `size` rows of one table each."""
    with catalog.tables() as arrays_of:
        for part in range(catalog.part_of(rows.start), catalog.starts.searchsorted(rows.stop)):
            first, table = int(catalog.starts[part]), None
            end = min(rows.stop, int(catalog.starts[part + 1]))
            for row in range(max(rows.start, first), end, size):
                wanted = keep[row : min(row + size, end)]
                if wanted.any():
                    # Rows that are no steps are cut from the span's end. Each row is read with the
                    # observation after it, and a table's last row may have none.
                    span = slice(row, row + len(wanted) - int(wanted[::-1].argmax()))
                    with errors_named(catalog.name, catalog.table_set.parts[part]):
                        table = table or arrays_of(part)
                        piece = _read(table, fields, index, span, row - first)
                    yield piece | {"keep": keep[span]}


def _read(table: Arrays, fields: dict[str, ArraySpec], index: StepIndex, span: slice, start: int) -> Piece:
    count = span.stop - span.start
    repeats = index.repeats_obs[slice(*index.repeats_obs.searchsorted([span.start, span.stop]))] - span.start
    piece = {"terminated": index.terminated[span], "truncated": index.truncated[span]}
    piece["row"] = np.arange(span.start, span.stop)
    for path, field in fields.items():
        if path in piece:
            continue
        if path == "reward" and path not in table:
            piece[path] = np.zeros((count, *field.shape), field.dtype)
        elif (later := f"next_{path}") in fields and later not in table:
            observed = _load(field, table[path], start, count + (count - 1 not in repeats[-1:]))
            piece[path], piece[later] = observed[:count], observed[1:]
            if len(repeats):
                piece[later] = np.concatenate([observed[1:], observed[-1:]])[:count]
                piece[later][repeats] = observed[repeats]
        else:
            piece[path] = _load(field, table[path], start, count)
    return piece


def _load(field: ArraySpec, array: LazyArray, start: int, count: int) -> np.ndarray:
    if 0 in field.shape:
        return np.empty((count, *field.shape), field.dtype)
    values = array.read(start, start + count)
    if array.text:
        values = np.pad(values, ((0, 0), (0, field.shape[0] - values.shape[1])))
    if values.shape != (count, *field.shape):
        raise ValueError(
            f"{array.name!r}: expected {[count, *field.shape]} values, got {list(values.shape)}."
        )
    return values.astype(field.dtype, copy=False)


def with_breaks(parts: Iterable[Piece], paths: list[str]) -> Iterator[Piece]:
    """Add `"apart"`: at the observations' `paths`, the step's `next_obs` is not the following step's `obs`."""
    for piece, after in pairwise(chain(parts, [Piece()])):
        obs, next_obs = ([piece[side + path] for path in paths] for side in ("", "next_"))
        last = differs(rows_of(next_obs, -1, None), [after[path][:1] for path in paths]) if after else False
        yield piece | {"apart": np.append(differs(rows_of(next_obs, 0, -1), rows_of(obs, 1, None)), last)}


def values_at(catalog: Catalog, path: str, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield one field's value in each of the rising `rows`, without reading the rows between."""
    with catalog.tables() as arrays_of:
        for part, run in groupby(rows.tolist(), catalog.part_of):
            with errors_named(catalog.name, catalog.table_set.parts[part]):
                array, first = arrays_of(part)[path], int(catalog.starts[part])
                yield from (_load(catalog.fields[path], array, row - first, 1)[0] for row in run)


def _one_ahead(parts: Generator[Piece, None, None]) -> Generator[Piece, None, None]:
    """Make each part in a thread while the caller uses the one before, so that a decoder does not stand idle."""
    with closing(parts), ThreadPoolExecutor(1, "replaybank-decode") as thread:
        coming = thread.submit(next, parts, None)
        while (part := coming.result()) is not None:
            coming = thread.submit(next, parts, None)
            yield part


def gathered(parts: Iterable[Tree], least: int) -> Generator[Tree, None, None]:
    """Join consecutive parts until each has `least` rows or more."""
    held, count = [], 0
    for part in parts:
        held.append(part)
        count += len(leaves_of(part)[0])
        if count >= least:
            whole, held, count = joined(held), [], 0
            yield whole
    if held:
        yield joined(held)


def regrouped(parts: Iterable[Tree], sizes: Iterable[Any]) -> Iterator[Tree]:
    """Copy parts into runs of the given sizes, which a caller may change in place. The last may fall short."""
    wanted = iter(sizes)
    run: list[Any] = []
    size = filled = 0
    for part in parts:
        leaves, structure = optree.tree_flatten(part, namespace=NAMESPACE)
        at, count = 0, len(leaves[0])
        while at < count:
            if not run:
                size, filled = int(next(wanted)), 0
                run = [np.empty((size, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
            cut = min(size - filled, count - at)
            for number, leaf in enumerate(leaves):
                run[number][filled : filled + cut] = leaf[at : at + cut]
            at, filled = at + cut, filled + cut
            if filled == size:
                # Popped as it is handed over, so that the caller alone decides how long a large run lives.
                yield structure.unflatten([run.pop(0) for _ in leaves])
    if run:
        yield rows_of(structure.unflatten(run), 0, filled)
