"""A pass over all of a dataset's values, for the rows that look wrong."""

from collections import defaultdict
from typing import Literal

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.core.caching import cached_property
from replaybank.core.leaves import kind_of
from replaybank.datasets.audit.resets import unflagged_jumps
from replaybank.datasets.episodes.catalog import TASK_PATHS, Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.episodes.stream import pieces, with_breaks
from replaybank.datasets.trees import as_matrix, flatten


def is_clock(path: str) -> bool:
    """Whether a field's name says that it holds the time of each step."""
    return path.rpartition("/")[2] in ("timestamp", "timestamps")


class Scan:
    """What a pass over all steps finds. Arrays hold row numbers unless said.

    Attributes:
        rows: All steps.
        breaks: Steps with no flag whose `next_obs` is not the next step's `obs`.
        continued: Flagged steps after which the observation goes on as if nothing had ended.
        nonfinite: For each field with NaN or infinite values, the steps that have one.
        nonfinite_rows: The steps with one in any field.
        constant: For each field, `bool[size]`: which of its elements never change.
        sizes: For each field of `obs`, `action` and `reward`, `float32[steps]`: its largest absolute value.
        columns: For the task's index and each clock, `[steps]`: its values.
    """

    def __init__(self, catalog: Catalog, index: StepIndex, progress: Progress | None) -> None:
        self._catalog, self._index = catalog, index
        self.rows = rows = np.flatnonzero(index.keep)
        self._nonfinite: dict[str, list[np.ndarray]] = defaultdict(list)
        self._first: dict[str, np.ndarray] = {}
        self.constant: dict[str, np.ndarray] = {}
        self.sizes: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(rows), np.float32))
        self.columns: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(rows)))
        paths = flatten(catalog.paths._replace(terminated=None, truncated=None))
        apart, at = np.zeros(len(rows), bool), 0
        for piece in with_breaks(pieces(catalog, index, paths, progress), catalog.observed):
            span = slice(at, at := at + len(piece["row"]))
            apart[span] = piece["apart"]
            for path in paths:
                self._add(path, as_matrix(piece[path]), span)
        done = (index.terminated | index.truncated)[rows]
        self.breaks, self.continued = rows[apart & ~done], rows[:-1][(done & ~apart)[:-1]]
        self.nonfinite = {path: np.concatenate(parts) for path, parts in self._nonfinite.items()}
        self.nonfinite_rows = np.unique(np.concatenate([rows[:0], *self.nonfinite.values()]))

    def _add(self, path: str, values: np.ndarray, span: slice) -> None:
        if kind_of(values.dtype) in "fc" and not (finite := np.isfinite(values)).all():
            self._nonfinite[path].append(self.rows[span][~finite.all(axis=1)])
        field = path.removeprefix("next_")
        if field not in self._first:
            self._first[field], self.constant[field] = values[0].copy(), np.ones(values.shape[1], bool)
        if self.constant[field].any():
            self.constant[field] &= (values == self._first[field]).all(axis=0)
        if path == field and (path in TASK_PATHS or is_clock(path)) and values.shape[1] == 1:
            self.columns[path][span] = values[:, 0].real
        elif path == field and not path.startswith("extras"):
            # NumPy is slow along a short last axis, so a state's elements are laid along the first.
            order: Literal["C", "F"] = "F" if values.shape[1] < len(values) else "C"
            with np.errstate(all="ignore"):
                self.sizes[path][span] = np.abs(values, order=order).max(axis=1, initial=0)

    @cached_property
    def jumps(self) -> np.ndarray:
        """Steps whose observation leaps, where no `next_obs` is stored to prove a reset. This reads the state again."""
        return unflagged_jumps(self._catalog, self._index)
