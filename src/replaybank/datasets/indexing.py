"""Building a source's `StepIndex`, with the passes over its data that the options need."""

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.datasets.audit.resets import (
    is_unordered,
    proven_resets,
    state_spec,
    unflagged_breaks,
    unflagged_jumps,
)
from replaybank.datasets.audit.scan import scan
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.ends import step_index
from replaybank.datasets.episodes.index import StepIndex, run_rows
from replaybank.datasets.errors import UnreadableDataset
from replaybank.datasets.options import Options
from replaybank.datasets.trees import following


def indexed(catalog: Catalog, progress: Progress | None, for_buffer: bool = False) -> StepIndex:
    """The index of all of the catalog's episodes, under its options.

    By default, stored next observations are read to find the resets that they prove. A buffer cuts at such a
    reset by itself, so `for_buffer` spares that pass for a source that marks the ends of its episodes.
    """
    flags, options = catalog.flags, catalog.options
    found: dict[str, np.ndarray] = {}

    def index() -> tuple[StepIndex, str | None]:
        made, refusal = step_index(catalog, **found)
        if not len(made.lengths):
            dropped = sum(map(len, made.dropped.values()))
            why = "are not finite or have" if len(made.dropped["nonfinite"]) else "have"
            raise UnreadableDataset(
                f"{catalog.name}: holds no steps: its {dropped} rows {why} no next observation."
            )
        return made, refusal

    if options.flag_runs != "keep":
        runs, as_stored = run_rows(flags.terminated, flags.truncated, flags), StepIndex(flags, Options())
        # 'last' bootstraps from a run's next observations, so they must be real. 'first' uses none of them.
        found["true_ends"] = proven_resets(catalog, as_stored, runs, repeats=options.flag_runs == "last")
    made, refusal = index()
    shuffled = made.shuffled
    # A buffer, as a source, has flagged its own cuts.
    is_trusted = catalog.table_set.format == "buffer" or (for_buffer and _marks_its_ends(catalog))
    if options.resets == "truncate":
        breaks = unflagged_breaks(catalog, made, catalog.spec, progress)
        found["resets"] = np.union1d(breaks, unflagged_jumps(catalog, made))
        made, refusal = index()
    elif options.resets is None and catalog.has_next and not is_trusted:
        breaks = unflagged_breaks(catalog, made, state_spec(catalog), progress)
        if is_unordered(made, breaks):
            shuffled = breaks
        elif len(breaks):
            found["resets"] = breaks
            made, refusal = index()
    if options.nonfinite == "drop":
        found["nonfinite"] = scan(catalog, made, progress, jumps=False).nonfinite_rows
        made, refusal = index()
    if refusal:
        raise UnreadableDataset(f"{catalog.name}: {refusal}")
    made.shuffled = shuffled
    return made


def _marks_its_ends(catalog: Catalog) -> bool:
    """Whether it flags truncations or keeps episodes apart, and a reset would make no ignored flag a termination."""
    flags = catalog.flags
    if flags.inner_terminated.any():
        runs_on = following(flags.inner_terminated | flags.terminated)
        if (flags.inner_terminated & ~runs_on).any():
            return False
    return len(catalog.table_set.parts) > 1 or bool(flags.truncated.any())


def episode_numbers(catalog: Catalog, index: StepIndex) -> np.ndarray:
    """The source's own number of each episode: that of its table if the format has one, else its position."""
    if (numbers := catalog.table_set.numbers) is None:
        return np.arange(len(index.lengths))
    return np.array(numbers)[np.searchsorted(catalog.starts, index.last_rows, "right") - 1]
