"""What `inspect --plot` shows of a dataset's values: a few frames of each camera, and traces of states and actions."""

import numpy as np

from replaybank.datasets import Dataset
from replaybank.datasets.episodes.stream import values_at
from replaybank.datasets.files.images import height_axis
from replaybank.datasets.options import under
from replaybank.datasets.trees import as_matrix, joined

Strips = dict[str, dict[int, np.ndarray]]
"""By a camera's path: pictures of evenly spaced steps of the first episode, by the step's number."""

Traces = dict[str, list[tuple[int, np.ndarray, np.ndarray]]]
"""By a field's path, for each episode shown: its number, the numbers of steps, and `[steps, elements]` values."""

MOST_ELEMENTS = 20
_FRAMES, _MOST_CAMERAS = 6, 8
_MOST_EPISODES, _MOST_POINTS = 4, 5000
_MOST_FIELDS = {"obs": 4, "action": 2}


def _evenly(count: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, most).round().astype(int))


def strips(dataset: Dataset) -> Strips:
    catalog, steps, found = dataset._catalog, _evenly(dataset.lengths[0], _FRAMES), Strips()
    for path in [path for path in catalog.observed if path in catalog.cameras][:_MOST_CAMERAS]:
        frames = values_at(catalog, path, dataset._index.first_rows[0] + steps)
        found[path] = dict(zip(steps.tolist(), map(_picture, frames), strict=True))
    return found


def _picture(value: np.ndarray) -> np.ndarray:
    """The newest frame of a stack, as grey values or as RGB from 0 to 1."""
    axis = height_axis(value.shape, value.dtype) or 0
    planes = np.moveaxis(value, (axis, axis + 1), (0, 1))
    planes = planes.reshape(*planes.shape[:2], -1)
    if planes.shape[2] % 3:
        return planes[..., -1].astype(float)
    colours = np.nan_to_num(planes[..., -3:].astype(float))
    # Floats run to 1 in some datasets, and to 255 in others.
    return np.clip(colours / (255 if value.dtype == np.uint8 or colours.max() > 1 else 1), 0, 1)


def traces(dataset: Dataset) -> Traces:
    """A few fields of `obs` and `action` that are no cameras, the state first, in evenly spaced episodes."""
    index, cameras, found = dataset._index, dataset._catalog.cameras, Traces()
    paths = [path for path, field in dataset.fields.items() if field.nbytes and path not in cameras]
    paths.sort(key=lambda path: not path.endswith(("state", "qpos")))
    for group, most in _MOST_FIELDS.items():
        found |= {path: [] for path in [path for path in paths if under(path, group)][:most]}
    for position in _evenly(len(dataset), _MOST_EPISODES):
        length, keep = int(dataset.lengths[position]), np.zeros_like(index.keep)
        steps = np.arange(0, length, -(-length // _MOST_POINTS))
        keep[index.first_rows[position] + steps] = True
        parts = [
            {path: as_matrix(piece[path])[:, :MOST_ELEMENTS].real.astype(float) for path in found}
            for piece in dataset._pieces(found, keep=keep)
        ]
        for path, values in joined(parts).items():
            found[path].append((int(dataset.episode_numbers[position]), steps, values))
    return found
