"""Reading a source's steps in order, a chunk at a time."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np
import optree

from replaybank.core.records import NAMESPACE, Step, Tree
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.errors import errors_named
from replaybank.datasets.files import arrays
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.formats.table import Table
from replaybank.datasets.trees import ArraySpec, flatten, joined, paths_of, rows_of, tree_map


def step_bytes(spec: Tree) -> int:
    """The bytes of one step, given its fields or its arrays."""
    return max(sum(field.nbytes for field in flatten(spec).values()), 1)


def chunk_rows(spec: Tree) -> int:
    """How many steps make a chunk."""
    return max(arrays.CHUNK_BYTES // step_bytes(spec), 1)


def only(spec: Step, wanted: Callable[[str, ArraySpec], bool]) -> Step:
    """A spec in which the fields that `wanted(path, field)` rejects have no elements, and so are not read."""
    paths = paths_of(spec._replace(next_obs=None))
    return tree_map(
        lambda field, path: field if wanted(path, field) else ArraySpec((0,), field.dtype),
        spec,
        paths._replace(next_obs=paths.obs),
    )


def pieces(
    catalog: Catalog, index: StepIndex, start: int = 0, stop: int | None = None, spec: Step | None = None
) -> Generator[Step, None, None]:
    """Yield the steps among the rows `start:stop`, in pieces of a chunk or less.

    The arrays may be views of each other and of the source. Fields that are None in `spec` are not read.
    """
    for steps, keep in spans(catalog, index, start, stop, spec):
        yield steps if keep.all() else taken(steps, np.flatnonzero(keep))


def spans(
    catalog: Catalog, index: StepIndex, start: int = 0, stop: int | None = None, spec: Step | None = None
) -> Iterator[tuple[Step, np.ndarray]]:
    """Like `pieces`, but rows that are no steps are left in, and a mask comes with each piece."""
    spec = catalog.spec if spec is None else spec
    starts, size = catalog.starts, chunk_rows(spec)
    stop = int(starts[-1]) if stop is None else stop
    with catalog.tables() as table_of:
        for part in range(np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, stop)):
            first, table = int(starts[part]), None
            end = min(stop, int(starts[part + 1]))
            for row in range(max(start, first), end, size):
                keep = index.keep[row : min(row + size, end)]
                if keep.any():
                    # Rows that are no steps are cut from the span's end. Each row is read with the
                    # observation after it, and a table's last row may have none.
                    span = slice(row, row + len(keep) - int(keep[::-1].argmax()))
                    with errors_named(catalog.name, catalog.table_set.parts[part]):
                        table = table or table_of(part)
                        steps = _read(table, spec, index, span, row - first)
                    yield steps, index.keep[span]


def _read(table: Table, spec: Step, index: StepIndex, span: slice, start: int) -> Step:
    count = span.stop - span.start
    repeats = index.repeats_obs[slice(*index.repeats_obs.searchsorted([span.start, span.stop]))] - span.start

    def load(fields: Tree, tree: Tree, length: int = count) -> Tree:
        if fields is None:
            return None
        return tree_map(lambda field, array: _load(field, array, start, length), fields, tree)

    def successors(obs: np.ndarray) -> np.ndarray:
        if not len(repeats):
            return obs[1:]
        after = np.empty_like(obs[:count], order="C")
        after[: len(obs) - 1] = obs[1:]
        after[repeats] = obs[repeats]
        return after

    if table.next_obs is not None:
        obs, next_obs = load(spec.obs, table.obs), load(spec.obs, table.next_obs)
    else:
        chain = load(spec.obs, table.obs, count + (count - 1 not in repeats[-1:]))
        obs, next_obs = rows_of(chain, 0, count), tree_map(successors, chain)
    if table.reward is None:
        reward = np.zeros((count, *spec.reward.shape), spec.reward.dtype)
    else:
        reward = load(spec.reward, table.reward)
    action, extras = load(spec.action, table.action), load(spec.extras, table.extras)
    return Step(obs, action, reward, next_obs, index.terminated[span], index.truncated[span], extras)


def taken(steps: Step, rows: np.ndarray) -> Step:
    """The steps at the numbers `rows`, whose axes lead."""
    return tree_map(lambda leaf: leaf.take(rows, axis=0), steps)


def _load(field: ArraySpec, array: LazyArray, start: int, count: int) -> np.ndarray:
    if not field.nbytes:
        return np.empty((count, *field.shape), field.dtype)
    values = array.read(start, start + count)
    if array.text:
        values = np.pad(values, ((0, 0), (0, field.shape[0] - values.shape[1])))
    if values.shape != (count, *field.shape):
        raise ValueError(
            f"{array.name!r}: expected {[count, *field.shape]} values, got {list(values.shape)}."
        )
    return values.astype(field.dtype, copy=False)


def one_ahead(parts: Generator[Step, None, None]) -> Generator[Step, None, None]:
    """Make each part in a thread while the caller uses the one before, so that a decoder does not stand idle."""
    with closing(parts), ThreadPoolExecutor(1, "replaybank-decode") as thread:
        coming = thread.submit(next, parts, None)
        while (part := coming.result()) is not None:
            coming = thread.submit(next, parts, None)
            yield part


def gathered(parts: Iterable[Step], least: int) -> Iterator[Step]:
    """Join consecutive parts until each has `least` steps or more."""
    held, count = [], 0
    for part in parts:
        held.append(part)
        count += len(part.reward)
        if count >= least:
            whole, held, count = joined(held), [], 0
            yield whole
    if held:
        yield joined(held)


def regrouped(parts: Iterable[Step], sizes: Iterable[Any]) -> Iterator[Step]:
    """Copy parts into runs of the given sizes, which a caller may change in place. The last may fall short."""
    wanted = iter(sizes)
    run: list[Any] = []
    leaves: list[Any]
    size = filled = 0
    for part in parts:
        leaves, structure = optree.tree_flatten(part, namespace=NAMESPACE)  # type: ignore[arg-type]
        at, count = 0, len(part.reward)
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
                yield structure.unflatten([run.pop(0) for _ in leaves])  # type: ignore[misc]
    if run:
        yield rows_of(structure.unflatten(run), 0, filled)
