"""A pass over a checkpoint's records, a piece at a time, so that the buffer need not fit in memory."""

import dataclasses
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.checkpoint import blocks, reading
from replaybank.cli import terminal
from replaybank.cli.previews import Strips, Traces
from replaybank.cli.ranges import Ranges, widen
from replaybank.core.leaves import kind_of
from replaybank.core.steps import CUT, ENDS, PAUSED, TERMINATED, StepLayout
from replaybank.datasets.findings import Finding, on_rows
from replaybank.datasets.trees import as_matrix

_REWARD = re.compile(r"row(\.rewards?|\['rewards?'\])")


@dataclass(frozen=True)
class EpisodeFacts:
    """One value for each episode.

    Attributes:
        numbers: The source's own number of each.
        returns: None if there are no rewards.
        terminated: None if the source does not tell terminations from truncations.
        partial: Its beginning has been overwritten, or it is still running.
        traces: The state and the action in some episodes, which a plot shows in place of the returns.
        fps: The steps in a second, if the source says.
    """

    numbers: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray | None
    terminated: np.ndarray | None
    partial: np.ndarray
    strips: Strips = dataclasses.field(default_factory=dict)
    traces: Traces = dataclasses.field(default_factory=dict)
    fps: float | None = None

    @property
    def counted(self) -> np.ndarray:
        """Which episodes count in the statistics: the whole ones, unless there are none."""
        return self.partial if self.partial.all() else ~self.partial


class SavedSteps:
    """Reads all of a checkpoint. Rows count as in `contents()`.

    Attributes:
        ranges: The range of each field, by its path in the buffer's layout.
    """

    def __init__(self, folder: Path) -> None:
        with reading.opened(folder) as reader, terminal.progress("Reading") as progress:
            self._saved = saved = reader.buffer
            self._holds_steps = isinstance(saved.layout, StepLayout)
            # The fields that records keep as they came, with their offsets. A step's reward is the first.
            fields, offsets = (saved.layout.fields, saved.records.payload) if saved.layout else ((), {})
            self._payload = [(fields[number], at) for number, at in offsets.items()]
            real = [field for field, _ in self._payload if kind_of(field.dtype) != "c"]
            rewards = [field for field in real if self._holds_steps or _REWARD.fullmatch(field.path)]
            self._reward = rewards[0] if rewards else None
            self._rewards = np.zeros((saved.size, *self._reward.shape) if self._reward else 0)
            self._ends, self._is_first = np.zeros(saved.size, np.uint8), np.zeros(saved.size, bool)
            self._nonfinite: dict[str, list[np.ndarray]] = defaultdict(list)
            self._constant: dict[str, np.ndarray | None] = {}
            self.ranges: Ranges = {}
            self._counts = reader.table[:, blocks.COUNT]
            self._first_rows = blocks.offsets(self._counts)
            with np.errstate(all="ignore"):
                if saved.size:
                    reader.pour(saved.records.splitting(self._add), progress, 1)

    def _add(self, numbers: np.ndarray, records: np.ndarray, wholes: np.ndarray) -> None:
        """Take in the blocks with these `numbers`."""
        places, rows = self._saved.records, blocks.ranges(self._first_rows[numbers], self._counts[numbers])
        if self._saved.kind != "ItemBuffer":
            self._ends[rows] = records[:, blocks.FLAGS] & ENDS
            self._is_first[rows] = blocks.since(records) == 0
        for fields, held in (([*self._payload, *places.frames], records), (places.wholes, wholes)):
            for field, at in fields:
                widen(self.ranges, field.path, blocks.column(held, field, at))
        for field, at in self._payload:
            values = blocks.column(records, field, at)
            if self._reward and field.path == self._reward.path:
                self._rewards[rows] = values
            if self._holds_steps:  # A dataset's report checks the values of steps.
                continue
            if kind_of(field.dtype) in "fc":
                self._nonfinite[field.path].append(rows[~np.isfinite(as_matrix(values)).all(axis=1)])
            first = self._constant.setdefault(field.path, values[0].copy())
            if first is not None and (values != first).any():
                self._constant[field.path] = None

    def episodes(self) -> EpisodeFacts | None:
        """The episodes, env after env, or None if there are none. A row's `reward` gives returns too."""
        if self._saved.kind == "ItemBuffer" or not self._saved.size:
            return None
        ends, env_stops = self._ends.copy(), np.cumsum(self._saved.sizes[self._saved.sizes > 0])
        if not self._holds_steps:  # An episode that a load paused is still running until a row follows.
            ends[env_stops - 1] &= ENDS ^ PAUSED
        stops = np.union1d(np.flatnonzero(ends) + 1, env_stops)
        starts, last = np.append(0, stops[:-1]), ends[stops - 1]
        with np.errstate(all="ignore"):
            returns = np.add.reduceat(self._rewards, starts) if self._reward else None
        terminated = last & TERMINATED != 0 if self._holds_steps else None
        partial = ~self._is_first[starts] | (last == 0)
        return EpisodeFacts(np.arange(len(stops)), stops - starts, returns, terminated, partial)

    def findings(self) -> list[Finding]:
        """What no dataset's report shows: the cuts between steps, and the odd values among items or rows."""
        cuts = np.setdiff1d(np.flatnonzero(self._ends == CUT), np.cumsum(self._saved.sizes) - 1)
        message = "Unflagged resets and calls of cut(), which the buffer treats as truncations"
        remedy = "If there should be none, check that each step's obs is the next_obs of the step before."
        found = [on_rows("cuts", cuts, message, remedy, suspicious=False)] if self._holds_steps else []
        for field, _ in self._payload:
            path, rows = field.path, np.sort(np.concatenate([cuts[:0], *self._nonfinite[field.path]]))
            message = f"Rows with NaN or infinite values in {path}"
            remedy = "Find what wrote them, and overwrite them with buffer.update(ids, values)."
            found.append(on_rows("nonfinite", rows, message, remedy, field=path))
            if self._constant.get(path) is not None and self._saved.size > 1:
                message = f"{path} has the same value in every row."
                remedy = "Check how the data was recorded."
                where: dict[str, Any] = {"count": math.prod(field.shape), "row": 0, "field": path}
                found.append(Finding(kind="constant_field", message=message, remedy=remedy, **where))
        return [finding for finding in found if finding.count]
