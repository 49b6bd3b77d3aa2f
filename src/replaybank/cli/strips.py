"""A few frames of each camera, for `inspect --plot`."""

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.datasets import Dataset
from replaybank.datasets.episodes.stream import pieces
from replaybank.datasets.files.images import height_axis
from replaybank.datasets.trees import flatten

_FRAMES = 6
_MOST_CAMERAS = 8


def first_episode(dataset: Dataset, progress: Progress) -> dict[str, dict[int, np.ndarray]]:
    """For each camera's path: pictures of evenly spaced steps, by the step's number."""
    catalog, index = dataset._catalog, dataset._index
    axes = {path: height_axis(f.shape, f.dtype) for path, f in flatten(catalog.spec.obs, "obs").items()}
    cameras = [(path, axis) for path, axis in axes.items() if axis is not None][:_MOST_CAMERAS]
    length = int(index.lengths[0])
    first = int(index.last_rows[0]) + 1 - length
    steps = np.unique(np.linspace(0, length - 1, _FRAMES).round().astype(int)).tolist() if cameras else []
    strips: dict[str, dict[int, np.ndarray]] = {path: {} for path, _ in cameras}
    spec = catalog.spec._replace(action=None, extras=None)
    for done, step in enumerate(steps, 1):
        (piece,) = pieces(catalog, index, first + step, first + step + 1, spec)
        obs = flatten(piece.obs, "obs")
        for path, axis in cameras:
            strips[path][step] = _picture(obs[path][0], axis)
        progress(done, len(steps))
    return strips


def _picture(value: np.ndarray, axis: int) -> np.ndarray:
    """The newest frame of a stack, as grey values or as RGB from 0 to 1."""
    planes = np.moveaxis(value, (axis, axis + 1), (0, 1))
    planes = planes.reshape(*planes.shape[:2], -1)
    if planes.shape[2] % 3:
        return planes[..., -1].astype(float)
    colours = np.nan_to_num(planes[..., -3:].astype(float))
    # Floats run to 1 in some datasets, and to 255 in others.
    return np.clip(colours / (255 if value.dtype == np.uint8 or colours.max() > 1 else 1), 0, 1)
