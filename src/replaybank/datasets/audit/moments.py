"""The mean and standard deviation of a dataset's observations."""

import numpy as np

from replaybank.core.records import Tree
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.episodes.stream import pieces
from replaybank.datasets.trees import leaves_of, tree_map


def moments(catalog: Catalog, index: StepIndex) -> tuple[Tree, Tree]:
    """The mean and standard deviation of `obs`."""
    fields = leaves_of(catalog.spec.obs)
    means = [np.zeros(field.shape) for field in fields]
    squares = [np.zeros(field.shape) for field in fields]
    count = 0
    for piece in pieces(catalog, index, spec=catalog.spec._replace(action=None, extras=None)):
        rows = len(piece.reward)
        # Deviations are summed about each piece's own mean: raw squares cancel when the mean is large.
        for mean, square, leaf in zip(means, squares, leaves_of(piece.obs), strict=True):
            with np.errstate(all="ignore"):
                values = leaf.astype(np.float64)
                first = values[0].copy()
                values -= first
                centre = values.mean(axis=0)
                values -= centre
                shift = first + centre - mean
                square += np.square(values, out=values).sum(axis=0) + shift**2 * (
                    count * rows / (count + rows)
                )
                mean += shift * (rows / (count + rows))
        count += rows

    def typed(arrays: list[np.ndarray]) -> Tree:
        dtypes = (np.float64 if field.dtype == np.float64 else np.float32 for field in fields)
        values = map(np.asarray, arrays, dtypes)
        return tree_map(lambda _: next(values), catalog.spec.obs)

    return typed(means), typed([np.sqrt(square / count) for square in squares])
