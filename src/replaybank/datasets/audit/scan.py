"""A pass over all of a dataset's values, for the rows that look wrong."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.core.leaves import kind_of
from replaybank.datasets.audit.resets import unflagged_jumps
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.episodes.stream import pieces
from replaybank.datasets.trees import as_matrix, differs, flatten, rows_of

TASK_PATHS = {"extras/task_index", "extras/infos/task_index"}
"""Where a step has the index of its task. An export puts extras under `infos`."""


def is_clock(path: str) -> bool:
    """Whether a field's name says that it holds the time of each step."""
    return path.rpartition("/")[2] in ("timestamp", "timestamps")


@dataclass(slots=True, eq=False)
class Scan:
    """What a pass over the values found. Arrays hold row numbers unless said.

    Attributes:
        rows: All steps.
        breaks: Steps with no flag whose `next_obs` is not the next step's `obs`.
        jumps: Steps whose observation leaps, where no `next_obs` is stored to prove a reset.
        continued: Flagged steps after which the observation goes on as if nothing had ended.
        nonfinite: For each field with NaN or infinite values, the steps that have one.
        nonfinite_rows: The steps with one in any field.
        constant: For each field, `bool[size]`: which of its elements never change.
        sizes: For each field of `obs`, `action` and `reward`, `float32[steps]`: its largest absolute value.
        columns: For the task's index and each clock, `[steps]`: its values.
    """

    rows: np.ndarray
    breaks: np.ndarray
    jumps: np.ndarray
    continued: np.ndarray
    nonfinite: dict[str, np.ndarray]
    nonfinite_rows: np.ndarray
    constant: dict[str, np.ndarray]
    sizes: dict[str, np.ndarray]
    columns: dict[str, np.ndarray]


def scan(catalog: Catalog, index: StepIndex, progress: Progress | None, jumps: bool = True) -> Scan:
    """Read every step, and the state again if jumps have to be looked for."""
    rows = np.flatnonzero(index.keep)
    apart = np.zeros(len(rows), bool)
    nonfinite: dict[str, list[np.ndarray]] = defaultdict(list)
    first: dict[str, np.ndarray] = {}
    constant: dict[str, np.ndarray] = {}
    sizes: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(rows), np.float32))
    columns: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(rows)))
    at, last = 0, None
    for piece in pieces(catalog, index):
        count = len(piece.reward)
        stop = at + count
        if last is not None:
            apart[at - 1] = differs(last, rows_of(piece.obs, 0, 1))[0]
        apart[at : stop - 1] = differs(rows_of(piece.next_obs, 0, count - 1), rows_of(piece.obs, 1, count))
        last = rows_of(piece.next_obs, count - 1, count)
        for path, leaf in flatten(piece._replace(terminated=None, truncated=None)).items():
            values, field = as_matrix(leaf), path.removeprefix("next_")
            if kind_of(values.dtype) in "fc" and not (finite := np.isfinite(values)).all():
                nonfinite[path].append(rows[at:stop][~finite.all(axis=1)])
            if field not in first:
                first[field], constant[field] = values[0].copy(), np.ones(values.shape[1], bool)
            if constant[field].any():
                constant[field] &= (values == first[field]).all(axis=0)
            if path != field:
                continue
            if (path in TASK_PATHS or is_clock(path)) and values.shape[1] == 1:
                columns[path][at:stop] = values[:, 0].real
            elif not path.startswith("extras"):
                # NumPy is slow along a short last axis, so a state's elements are laid along the first.
                order: Literal["C", "F"] = "F" if values.shape[1] < count else "C"
                with np.errstate(all="ignore"):
                    sizes[path][at:stop] = np.abs(values, order=order).max(axis=1, initial=0)
        at = stop
        if progress:
            progress(at, len(rows))

    done = (index.terminated | index.truncated)[rows]
    goes_on = done & ~apart
    goes_on[-1] = False
    found = {path: np.concatenate(parts) for path, parts in nonfinite.items()}
    bad = np.unique(np.concatenate([rows[:0], *found.values()]))
    leaps = unflagged_jumps(catalog, index) if jumps else rows[:0]
    return Scan(rows, rows[apart & ~done], leaps, rows[goes_on], found, bad, constant, sizes, columns)
