"""The least and the greatest value of each field, for `inspect`."""

import math
from typing import Any

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.datasets import Dataset
from replaybank.datasets.episodes.stream import step_bytes, with_next

Ranges = dict[str, dict[str, Any]]
"""By a field's path: its `min` and `max`, and whether they are those of `sampled` steps only."""

MOST_BYTES, MOST_FRAME_BYTES = 1 << 30, 32 << 20
"""Past these, a sample of the steps is read. Frames have the lower limit, as decoding them is slow."""

_SAMPLED_RUNS = 16


def widen(ranges: Ranges, path: str, values: np.ndarray, sampled: bool = False) -> None:
    """Make a field's range hold these values too. NaN is left out, and a complex field has no range."""
    if not values.size or values.dtype.kind == "c":
        return
    low, high = (extreme.reduce(values, axis=None).item() for extreme in (np.fmin, np.fmax))
    if not math.isnan(low):
        known = ranges.setdefault(path, {"min": low, "max": high, "sampled": sampled})
        known |= {"min": min(low, known["min"]), "max": max(high, known["max"])}


def of_dataset(dataset: Dataset, progress: Progress) -> Ranges:
    """The ranges of all fields, in one pass for the cameras and one for the rest."""
    ranges, cameras = Ranges(), dataset._catalog.cameras
    others = [path for path in dataset.fields if path not in cameras]
    for paths, most_bytes in ((others, MOST_BYTES), (cameras, MOST_FRAME_BYTES)):
        count = max(most_bytes // step_bytes([dataset.fields[path] for path in paths]), _SAMPLED_RUNS)
        keep, sampled = dataset._index.keep, count < dataset.num_steps
        if sampled:  # Only some evenly spaced runs of steps are read.
            rows, keep, length = np.flatnonzero(keep), np.zeros_like(keep), count // _SAMPLED_RUNS
            for start in np.linspace(0, len(rows) - length, _SAMPLED_RUNS).astype(int):
                keep[rows[start : start + length]] = True
        for piece in dataset._pieces(with_next(paths), progress, keep=keep) if paths else ():
            for path in with_next(paths):
                widen(ranges, path.removeprefix("next_"), piece[path], sampled)
    return ranges
