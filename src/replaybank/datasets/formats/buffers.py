"""A ReplayBuffer of any runtime as a source, read through its public methods."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybank.core.ids import from_words
from replaybank.core.leaves import to_numpy
from replaybank.core.metadata import checked_metadata
from replaybank.core.options import KEEPS_PRIORITIES
from replaybank.core.records import Step
from replaybank.datasets import labels
from replaybank.datasets.episodes.stream import chunk_rows
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet
from replaybank.datasets.trees import differs, leaves_of, tree_map


@dataclass(frozen=True)
class Loaded:
    """A buffer that was loaded from a checkpoint, so that messages name the checkpoint's path."""

    path: str
    buffer: Any


def split_source(source: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The buffer and the arguments that its methods take first, or None if `source` is no buffer."""
    is_pair = isinstance(source, tuple) and len(source) == 2
    buffer, state = (source[0], source[1:]) if is_pair else (source, ())
    if not (hasattr(buffer, "ids") and hasattr(buffer, "get")):
        return None
    if not hasattr(buffer, "from_dataset"):
        raise TypeError(
            f"source: expected a ReplayBuffer, whose steps form episodes, got {type(buffer).__name__}."
        )
    if hasattr(buffer, "init") != is_pair:
        raise TypeError(
            "source: expected a host or PyTorch ReplayBuffer alone, or a JAX one as (buffer, state)."
        )
    return buffer, state


def tables(buffer: Any, state: tuple[Any, ...]) -> TableSet:
    """The one table of the steps that the buffer holds now."""
    if not (buffer.size(*state) if state else len(buffer)):
        raise ValueError("holds no steps.")
    ids = to_numpy("ids", buffer.ids(*state))
    newest = to_numpy("ids", buffer.ids(*state, newest=1))
    total = len(ids)
    # Only a host buffer shows its metadata. The others carry it from a dataset or a load to the next save.
    if hasattr(buffer, "metadata"):
        metadata, doubt = checked_metadata(buffer.metadata), buffer._engine.doubt
    else:
        metadata, doubt = checked_metadata(buffer._metadata), buffer._doubt

    def fetch(start: int, size: int) -> Step:
        # JAX compiles for each number of ids, so a short last block is padded by repeating the last id.
        got = buffer.get_sequences(*state, ids[np.minimum(np.arange(start, start + size), total - 1)], 1)
        if not got.mask.all():
            raise ValueError("steps have been overwritten since it was first read. Call read() again.")
        steps, done = tree_map(lambda leaf: to_numpy("step", leaf)[:, 0], (got.data, got.done))
        if steps.terminated.ndim > 1:
            raise ValueError("has a termination for each agent, but a dataset has one for each step.")
        return steps._replace(truncated=steps.truncated | (done & ~steps.terminated))

    first = fetch(0, 1)
    size = min(chunk_rows(first), total)

    @contextmanager
    def opened() -> Iterator[Any]:
        @functools.lru_cache(maxsize=2)
        def block(number: int) -> list[np.ndarray]:
            return leaves_of(fetch(number * size, size))

        def read(leaf: int, start: int, stop: int) -> np.ndarray:
            spans = ((n, n * size) for n in range(start // size, -(-stop // size)))
            return np.concatenate([block(n)[leaf][max(start - at, 0) : stop - at] for n, at in spans])

        numbers = iter(range(len(leaves_of(first))))

        def array(leaf: np.ndarray) -> LazyArray:
            return LazyArray(
                "step", (total, *leaf.shape[1:]), leaf.dtype, functools.partial(read, next(numbers))
            )

        steps = tree_map(array, first)

        def read_stored_flags(rows: int) -> StoredFlags:
            terminated, truncated, repeats = np.zeros((3, rows), bool)
            for start in range(0, rows, size):
                stop = min(start + size, rows)
                terminated[start:stop] = steps.terminated.read(start, stop)
                truncated[start:stop] = steps.truncated.read(start, stop)
                if doubt:
                    pair = tree_map(lambda array: array.read(start, stop), (steps.obs, steps.next_obs))  # noqa: B023
                    repeats[start:stop] = ~differs(*pair)
            truncated |= np.isin(from_words(ids), from_words(newest)) & ~terminated
            # A dataset's doubt is raised again from the steps, so that the same options decide it.
            return StoredFlags(
                terminated, truncated, lacks_next_obs=repeats & truncated, may_be_limits=bool(doubt)
            )

        yield lambda _: Table(
            steps.obs, steps.action, steps.reward, read_stored_flags, steps.next_obs, steps.extras
        )

    tasks, fps = labels.from_metadata(metadata)
    table_set = TableSet(
        "buffer", [""], opened, metadata, tasks=tasks, fps=fps, doubt=doubt, keeps_last_row=bool(doubt)
    )
    if isinstance(buffer.sampler, KEEPS_PRIORITIES):
        included = to_numpy("ids", buffer.ids(*state, margin=(0, 0)))
        table_set.excluded = ~np.isin(from_words(ids), from_words(included))
    return table_set
