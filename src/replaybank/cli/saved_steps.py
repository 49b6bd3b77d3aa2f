"""Passes over a checkpoint's records, a piece at a time, so that the buffer need not fit in memory."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from replaybank.checkpoint import blocks, reading
from replaybank.cli import terminal
from replaybank.cli.ranges import Ranges, widen
from replaybank.cli.traces import Traces
from replaybank.core.leaves import Field, kind_of
from replaybank.core.steps import CUT, ENDS, PAUSED, TERMINATED, StepLayout
from replaybank.datasets import Finding

_REWARD = re.compile(r"row(\.rewards?|\['rewards?'\])")


@dataclass(frozen=True)
class Episodes:
    """One value for each episode.

    Attributes:
        numbers: The source's own number of each.
        returns: None if there are no rewards.
        terminated: None if the source does not tell terminations from truncations.
        partial: Its beginning has been overwritten, or it is still running.
        strips: For each camera's path, some frames of the first episode by the number of their step.
        traces: The state and the action in some episodes, which a plot shows in place of the returns.
        fps: The steps in a second, if the source says.
    """

    numbers: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray | None
    terminated: np.ndarray | None
    partial: np.ndarray
    strips: dict[str, dict[int, np.ndarray]] = dataclasses.field(default_factory=dict)
    traces: Traces = dataclasses.field(default_factory=dict)
    fps: float | None = None


def _scan(reader: reading.Checkpoint, visit: Callable[[np.ndarray, np.ndarray, np.ndarray], None]) -> None:
    """Call `visit(rows, records, whole observations)` on every piece. Rows count as in `contents()`."""
    counts = reader.table[:, blocks.COUNT]
    firsts = blocks.offsets(counts)

    def sink(numbers: np.ndarray, table: np.ndarray, data: np.ndarray) -> bool:
        if (parts := reader.buffer.records.split(table, data)) is None:
            return False
        own = counts[numbers]
        visit(np.repeat(firsts[numbers] - blocks.offsets(own), own) + np.arange(own.sum()), *parts)
        return True

    with terminal.progress("Reading") as progress, np.errstate(all="ignore"):
        reader.pour(sink, progress, 1)


def _payload(reader: reading.Checkpoint) -> list[tuple[Field, int]]:
    """The fields that records keep as they came, with their offsets. A step's reward is the first."""
    layout = reader.buffer.layout
    return [(layout.fields[n], at) for n, at in reader.buffer.records.payload.items()] if layout else []


def episodes(folder: Path) -> Episodes | None:
    """Return the episodes, env after env, or None if there are none. A row's `reward` gives returns too."""
    with reading.opened(folder) as reader:
        saved = reader.buffer
        if saved.kind == "ItemBuffer" or not saved.size:
            return None
        steps, payload = isinstance(saved.layout, StepLayout), _payload(reader)
        named = (
            pair for pair in payload if _REWARD.fullmatch(pair[0].path) and kind_of(pair[0].dtype) != "c"
        )
        reward = payload[0] if steps else next(named, None)
        flags, first = np.zeros(saved.size, np.uint8), np.zeros(saved.size, bool)
        rewards = np.zeros((saved.size, *reward[0].shape)) if reward else None

        def visit(rows: np.ndarray, records: np.ndarray, _: np.ndarray) -> None:
            flags[rows] = records[:, blocks.FLAGS] & ENDS
            first[rows] = blocks.since(records) == 0
            if reward and rewards is not None:
                rewards[rows] = blocks.column(records, *reward)

        _scan(reader, visit)
    env_stops = np.cumsum(saved.sizes[saved.sizes > 0])
    if not steps:  # An episode that a load paused is still running until a row follows.
        flags[env_stops - 1] &= ENDS ^ PAUSED
    stops = np.union1d(np.flatnonzero(flags) + 1, env_stops)
    starts, last = np.append(0, stops[:-1]), flags[stops - 1]
    with np.errstate(all="ignore"):
        returns = None if rewards is None else np.add.reduceat(rewards, starts)
    terminated = last & TERMINATED != 0 if steps else None
    return Episodes(np.arange(len(stops)), stops - starts, returns, terminated, ~first[starts] | (last == 0))


def ranges(folder: Path) -> Ranges:
    """The range of each field, by its path in the buffer's layout."""
    found: Ranges = {}
    with reading.opened(folder) as reader:
        if not reader.buffer.size:
            return found
        places = reader.buffer.records

        def visit(_: np.ndarray, records: np.ndarray, wholes: np.ndarray) -> None:
            for fields, rows in (([*_payload(reader), *places.frames], records), (places.wholes, wholes)):
                for field, at in fields:
                    widen(found, field.path, blocks.column(rows, field, at))

        _scan(reader, visit)
    return found


def cut_findings(folder: Path) -> list[Finding]:
    """Tell of the cuts between stored steps, which read as truncations and so show in no dataset's report."""
    with reading.opened(folder) as reader:
        cuts = np.zeros(reader.buffer.size, bool)

        def visit(rows: np.ndarray, records: np.ndarray, _: np.ndarray) -> None:
            cuts[rows] = records[:, blocks.FLAGS] & ENDS == CUT

        _scan(reader, visit)
        cuts[np.cumsum(reader.buffer.sizes) - 1] = False
    if not (count := int(cuts.sum())):
        return []
    message = f"Unflagged resets and calls of cut(), which the buffer treats as truncations: {count:,}."
    remedy = "If there should be none, check that each step's obs is the next_obs of the step before."
    row = int(cuts.argmax())
    return [Finding(kind="cuts", suspicious=False, count=count, row=row, message=message, remedy=remedy)]


def value_findings(folder: Path) -> list[Finding]:
    """Find the NaNs, infinite values and constant fields among items or rows."""
    with reading.opened(folder) as reader:
        payload, size = _payload(reader), reader.buffer.size
        bad = {field.path: (0, size) for field, _ in payload}
        constant = {field.path for field, _ in payload if field.nbytes and size > 1}
        firsts: dict[str, np.ndarray] = {}

        def visit(rows: np.ndarray, records: np.ndarray, _: np.ndarray) -> None:
            for field, at in payload:
                path, values = field.path, blocks.column(records, field, at).reshape(len(rows), -1)
                if kind_of(field.dtype) in "fc":
                    found, (count, example) = rows[~np.isfinite(values).all(axis=1)], bad[path]
                    bad[path] = count + len(found), int(found.min(initial=example))
                if path in constant and (values != firsts.setdefault(path, values[0].copy())).any():
                    constant.remove(path)

        _scan(reader, visit)
    findings = []
    for field, _ in payload:
        path, (count, row) = field.path, bad[field.path]
        if count:
            message = f"Rows with NaN or infinite values in {path}: {count:,}."
            remedy = "Find what wrote them, and overwrite them with buffer.update(ids, values)."
            findings.append(
                Finding(kind="nonfinite", count=count, row=row, field=path, message=message, remedy=remedy)
            )
        if path in constant:
            message, remedy = f"{path} has the same value in every row.", "Check how the data was recorded."
            count = int(np.prod(field.shape))
            findings.append(
                Finding(kind="constant_field", count=count, row=0, field=path, message=message, remedy=remedy)
            )
    return findings
