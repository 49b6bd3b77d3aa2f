"""The state and the action through a few episodes, for `inspect --plot` of a dataset without rewards."""

import numpy as np

from replaybank.datasets import Dataset
from replaybank.datasets.episodes.stream import only, pieces
from replaybank.datasets.files.images import height_axis
from replaybank.datasets.trees import as_matrix, flatten

Traces = dict[str, list[tuple[int, np.ndarray, np.ndarray]]]
"""By a field's path, for each episode shown: its number, the numbers of steps, and `[steps, elements]` values."""

MOST_ELEMENTS = 20
_MOST_EPISODES, _MOST_POINTS = 4, 5000
_MOST_FIELDS = {"obs": 4, "action": 2}


def some_episodes(dataset: Dataset) -> Traces:
    """A few fields of `obs` and `action` that are no cameras, the state first, in evenly spaced episodes."""
    catalog, index = dataset._catalog, dataset._index
    traces: Traces = {}
    for group, most in _MOST_FIELDS.items():
        fields = flatten(getattr(catalog.spec, group), group).items()
        paths = [
            path for path, field in fields if field.nbytes and height_axis(field.shape, field.dtype) is None
        ]
        paths.sort(key=lambda path: not path.endswith(("state", "qpos")))
        traces |= {path: [] for path in paths[:most]}
    spec = only(catalog.spec, lambda path, _: path in traces)
    for position in np.unique(np.linspace(0, len(dataset) - 1, _MOST_EPISODES).round().astype(int)):
        stop, length = int(index.last_rows[position]) + 1, int(index.lengths[position])
        stride, done = -(-length // _MOST_POINTS), 0
        parts: dict[str, list[np.ndarray]] = {path: [] for path in traces}
        for piece in pieces(catalog, index, stop - length, stop, spec):
            leaves = flatten(piece)
            for path, held in parts.items():
                held.append(
                    as_matrix(leaves[path])[-done % stride :: stride, :MOST_ELEMENTS].real.astype(float)
                )
            done += len(piece.reward)
        for path, held in parts.items():
            number = int(dataset.episode_numbers[position])
            traces[path].append((number, np.arange(0, length, stride), np.concatenate(held)))
    return traces
