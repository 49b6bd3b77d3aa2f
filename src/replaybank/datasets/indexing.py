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


def indexed(catalog: Catalog, progress: Progress | None, trusts_timeouts: bool = False) -> StepIndex:
    """The index of all of the catalog's episodes, under its options.

    By default, stored next observations are read to find the resets that they prove. `trusts_timeouts` spares
    that pass for a source that flags its truncations. It is for a buffer, which cuts at any such reset itself.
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
    # A buffer, as a source, has flagged its own cuts.
    is_trusted = catalog.table_set.format == "buffer" or (trusts_timeouts and flags.truncated.any())
    if options.resets == "truncate":
        breaks = unflagged_breaks(catalog, made, catalog.spec, progress)
        found["resets"] = np.union1d(breaks, unflagged_jumps(catalog, made))
        made, refusal = index()
    elif options.resets is None and catalog.has_next and not is_trusted:
        breaks = unflagged_breaks(catalog, made, state_spec(catalog), progress)
        if len(breaks) and not is_unordered(made, breaks):
            found["resets"] = breaks
            made, refusal = index()
    if options.nonfinite == "drop":
        found["nonfinite"] = scan(catalog, made, progress, jumps=False).nonfinite_rows
        made, refusal = index()
    if refusal:
        raise UnreadableDataset(f"{catalog.name}: {refusal}")
    return made


def episode_numbers(catalog: Catalog, index: StepIndex) -> np.ndarray:
    """The source's own number of each episode: that of its table if the format has one, else its position."""
    if (numbers := catalog.table_set.numbers) is None:
        return np.arange(len(index.lengths))
    return np.array(numbers)[np.searchsorted(catalog.starts, index.last_rows, "right") - 1]
