"""Reading a source's steps in order, a chunk at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replaybank.core.records import Step, Tree
from replaybank.datasets import columns
from replaybank.datasets.catalog import Catalog
from replaybank.datasets.columns import Column, Field, flatten, joined, rows_of, tree_map
from replaybank.datasets.plan import Plan
from replaybank.datasets.table import Table, blaming


def step_bytes(like: Tree) -> int:
    """The bytes of one step, given its fields or its arrays."""
    return max(sum(field.nbytes for field in flatten(like).values()), 1)


def chunk_rows(like: Tree) -> int:
    """How many steps make a chunk."""
    return max(columns.CHUNK_BYTES // step_bytes(like), 1)


def pieces(
    catalog: Catalog, plan: Plan, start: int = 0, stop: int | None = None, like: Step | None = None
) -> Iterator[Step]:
    """Yield the steps among the rows `start:stop`, in pieces of a chunk or less.

    The arrays may be views of each other and of the source. Fields that are None in `like` are not read.
    """
    for steps, keep in spans(catalog, plan, start, stop, like):
        yield steps if keep.all() else taken(steps, np.flatnonzero(keep))


def spans(
    catalog: Catalog, plan: Plan, start: int = 0, stop: int | None = None, like: Step | None = None
) -> Iterator[tuple[Step, np.ndarray]]:
    """Like `pieces`, but rows that are no steps are left in, and a mask comes with each piece."""
    like = catalog.like if like is None else like
    starts, size = catalog.starts, chunk_rows(like)
    stop = int(starts[-1]) if stop is None else stop
    with catalog.tables() as table_of:
        for part in range(np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, stop)):
            first, table = int(starts[part]), None
            end = min(stop, int(starts[part + 1]))
            for row in range(max(start, first), end, size):
                keep = plan.keep[row : min(row + size, end)]
                if keep.any():
                    # It ends on a step, because a table's last row may have no observation after it.
                    span = slice(row, row + len(keep) - int(keep[::-1].argmax()))
                    with blaming(catalog.name, catalog.reader.parts[part]):
                        table = table or table_of(part)
                        steps = _read(table, like, plan, span, row - first)
                    yield steps, plan.keep[span]


def _read(table: Table, like: Step, plan: Plan, span: slice, start: int) -> Step:
    count, repeats = span.stop - span.start, np.flatnonzero(plan.repeat[span])

    def load(fields: Tree, tree: Tree, length: int = count) -> Tree:
        if fields is None:
            return None
        return tree_map(lambda field, column: _load(field, column, start, length), fields, tree)

    def successors(obs: np.ndarray) -> np.ndarray:
        if not len(repeats):
            return obs[1:]
        after = np.empty_like(obs[:count], order="C")
        after[: len(obs) - 1] = obs[1:]
        after[repeats] = obs[repeats]
        return after

    if table.next_obs is not None:
        obs, next_obs = load(like.obs, table.obs), load(like.obs, table.next_obs)
    else:
        chain = load(like.obs, table.obs, count + (not plan.repeat[span.stop - 1]))
        obs, next_obs = rows_of(chain, 0, count), tree_map(successors, chain)
    if table.reward is None:
        reward = np.zeros((count, *like.reward.shape), like.reward.dtype)
    else:
        reward = load(like.reward, table.reward)
    action, extras = load(like.action, table.action), load(like.extras, table.extras)
    return Step(obs, action, reward, next_obs, plan.terminated[span], plan.truncated[span], extras)


def taken(steps: Step, rows: np.ndarray) -> Step:
    """The steps at the numbers `rows`, whose axes lead."""
    return tree_map(lambda leaf: leaf.take(rows, axis=0), steps)


def _load(field: Field, column: Column, start: int, count: int) -> np.ndarray:
    array = column.read(start, start + count)
    if column.text:
        array = np.pad(array, ((0, 0), (0, field.shape[0] - array.shape[1])))
    if array.shape != (count, *field.shape):
        raise ValueError(
            f"{column.name!r}: expected {[count, *field.shape]} values, got {list(array.shape)}."
        )
    return array.astype(field.dtype, copy=False)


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
    """Cut and join parts into runs of the given sizes. The last run may fall short."""
    wanted = iter(sizes)
    held: list[Step] = []
    missing = 0
    for part in parts:
        at, count = 0, len(part.reward)
        while at < count:
            missing = missing or int(next(wanted))
            cut = min(missing, count - at)
            held.append(rows_of(part, at, at + cut))
            at, missing = at + cut, missing - cut
            if not missing:
                whole, held = joined(held), []
                yield whole
    if held:
        yield joined(held)


def owned(steps: Step) -> Step:
    """A copy whose arrays share memory with nothing, so that a caller may change them in place."""
    return tree_map(np.array, steps)
