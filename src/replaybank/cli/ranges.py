"""The least and the greatest value of each field, for `inspect`."""

import copy
import math
from typing import Any

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.datasets import Dataset
from replaybank.datasets.episodes.stream import only, pieces, step_bytes
from replaybank.datasets.files.images import height_axis
from replaybank.datasets.trees import flatten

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
    fields = dataset.fields
    cameras = {path for path, field in fields.items() if height_axis(field.shape, field.dtype) is not None}
    ranges = _of_fields(dataset, fields.keys() - cameras, MOST_BYTES, progress)
    return ranges | _of_fields(dataset, cameras, MOST_FRAME_BYTES, progress) if cameras else ranges


def _of_fields(dataset: Dataset, paths: set[str], most_bytes: int, progress: Progress) -> Ranges:
    catalog, index = dataset._catalog, copy.copy(dataset._index)
    count = max(most_bytes // step_bytes([dataset.fields[path] for path in paths]), _SAMPLED_RUNS)
    if sampled := count < dataset.num_steps:
        index.keep = _runs_among(index.keep, count // _SAMPLED_RUNS)
    ranges, done = Ranges(), 0
    for piece in pieces(catalog, index, spec=only(catalog.spec, lambda path, _: path in paths)):
        for path, values in flatten(piece).items():
            if (field := path.removeprefix("next_")) in paths:
                widen(ranges, field, values, sampled)
        done += len(piece.reward)
        progress(done, min(count, dataset.num_steps))
    return ranges


def _runs_among(keep: np.ndarray, length: int) -> np.ndarray:
    """`keep` with only some evenly spaced runs of `length` steps left."""
    rows, sample = np.flatnonzero(keep), np.zeros_like(keep)
    for start in np.linspace(0, len(rows) - length, _SAMPLED_RUNS).astype(int):
        sample[rows[start : start + length]] = True
    return sample
