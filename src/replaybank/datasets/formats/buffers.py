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

    # The other fields of a lazy buffer are read apart from its frames, which are then decoded only if wanted.
    get_light = getattr(buffer, "_without_lazy_frames", None)

    def fetch(rows: np.ndarray, size: int, light: bool) -> Step:
        # JAX compiles for each number of ids, so too few are padded by repeating the last.
        chosen = np.pad(rows, [(0, size - len(rows)), (0, 0)], "edge")
        got = get_light(chosen) if light and get_light else buffer.get_sequences(*state, chosen, 1)
        if not got.mask.all():
            raise ValueError("steps have been overwritten since it was first read. Call read() again.")
        steps, done = tree_map(lambda leaf: to_numpy("step", leaf)[: len(rows), 0], (got.data, got.done))
        if steps.terminated.ndim > 1:
            raise ValueError("has a termination for each agent, but a dataset has one for each step.")
        return steps._replace(truncated=steps.truncated | (done & ~steps.terminated))

    first = fetch(ids[:1], 1, False)
    first_light = fetch(ids[:1], 1, True) if get_light else first
    sizes = [min(chunk_rows(each), total) for each in (first, first_light)]

    @contextmanager
    def opened() -> Iterator[Any]:
        @functools.lru_cache(maxsize=4 if get_light else 2)
        def block(at: int, light: bool) -> list[np.ndarray]:
            return leaves_of(fetch(ids[at : at + sizes[light]], sizes[light], light))

        def read(leaf: int, light: bool, start: int, stop: int) -> np.ndarray:
            firsts = range(start - start % sizes[light], stop, sizes[light])
            return np.concatenate([block(at, light)[leaf][max(start - at, 0) : stop - at] for at in firsts])

        numbers = iter(range(len(leaves_of(first))))

        def array(leaf: np.ndarray, light_leaf: np.ndarray) -> LazyArray:
            reader = functools.partial(read, next(numbers), leaf.shape == light_leaf.shape)
            return LazyArray("step", (total, *leaf.shape[1:]), leaf.dtype, reader)

        steps = tree_map(array, first, first_light)

        def read_stored_flags(rows: int) -> StoredFlags:
            terminated, truncated, repeats = np.zeros((3, rows), bool)
            for start in range(0, rows, sizes[True]):
                stop = min(start + sizes[True], rows)
                terminated[start:stop] = steps.terminated.read(start, stop)
                truncated[start:stop] = steps.truncated.read(start, stop)
            truncated |= np.isin(from_words(ids), from_words(newest)) & ~terminated
            cut, size = np.flatnonzero(truncated), sizes[False]
            for start in range(0, len(cut) if doubt else 0, size):
                got = fetch(ids[chosen := cut[start : start + size]], size, False)
                repeats[chosen] = ~differs(got.obs, got.next_obs)
            # A dataset's doubt is raised again from the steps, so that the same options decide it.
            return StoredFlags(terminated, truncated, lacks_next_obs=repeats, may_be_limits=bool(doubt))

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
