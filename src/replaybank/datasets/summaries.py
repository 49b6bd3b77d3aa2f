"""Exact statistics of values that arrive a block at a time."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np


@dataclass(frozen=True, eq=False)
class Stats:
    """The statistics of a field, in float64: one for each element of a step's value, or for each channel of a camera.

    Attributes:
        count: The steps that they are over. For relative chunks it is chunks times `horizon`, and for a camera the
            frames in its sample.
        mean: The mean.
        std: The standard deviation, with `count` as the divisor.
        min: The least value.
        max: The greatest value.
        quantiles: `[len(quantiles), ...]`, interpolated as `numpy.quantile` does.
    """

    count: int
    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    quantiles: np.ndarray


class Moments:
    """The mean, deviation and range of rows of one shape."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self._count = 0
        self._mean, self._squares = np.zeros(shape), np.zeros(shape)
        self._min, self._max = np.full(shape, np.inf), np.full(shape, -np.inf)

    def add(self, rows: np.ndarray) -> None:
        """Take in one or more rows."""
        count, total = len(rows), self._count + len(rows)
        with np.errstate(all="ignore"):
            values = rows.astype(np.float64)
            np.minimum(self._min, values.min(axis=0), out=self._min)
            np.maximum(self._max, values.max(axis=0), out=self._max)
            # Deviations are summed about each block's own mean: raw squares cancel when the mean is large.
            first = values[0].copy()
            values -= first
            centre = values.mean(axis=0)
            values -= centre
            shift = first + centre - self._mean
            self._squares += np.square(values, out=values).sum(axis=0) + shift**2 * (
                self._count * count / total
            )
            self._mean += shift * (count / total)
        self._count = total

    def stats(self, quantiles: np.ndarray | None = None) -> Stats:
        """The statistics of the rows so far, with the values of their `quantiles` if those are known."""
        with np.errstate(all="ignore"):
            # With an infinite value NumPy's mean is that infinity, and the differences above are NaN.
            is_finite = np.isfinite(self._min) & np.isfinite(self._max)
            mean = np.where(is_finite, self._mean, self._min + self._max)
        quantiles = np.zeros((0, *mean.shape)) if quantiles is None else quantiles
        std = np.asarray(np.sqrt(self._squares / self._count))
        return Stats(self._count, mean, std, self._min, self._max, quantiles)


def of_rows(rows: np.ndarray, levels: np.ndarray) -> Stats:
    """The statistics of an array that is small enough to copy as float64."""
    moments = Moments(rows.shape[1:])
    moments.add(rows)
    with np.errstate(all="ignore"):
        return moments.stats(np.quantile(rows.astype(np.float64), levels, axis=0))


def of_blocks(blocks: Callable[[], Iterable[np.ndarray]], sample: np.ndarray, levels: np.ndarray) -> Stats:
    """The statistics of numbers that are too many to hold. `blocks()` yields them, and `sample` has some."""
    moments, cells = Moments(), _Cells(sample, levels)
    for block in blocks():
        moments.add(block)
        if len(levels):
            cells.add(block)
    found = moments.stats()
    if not len(levels) or np.isnan(found.min):
        return moments.stats(np.full(len(levels), np.nan))
    return moments.stats(_interpolated(lambda ranks: cells.values_at(ranks, blocks), found.count, levels))


class _Cells:
    """Finds the values of given ranks, and keeps only those that lie near them.

    A sample gives two edges around each of the quantiles `levels`. They cut the number line into cells: below the first
    edge, on it, between it and the second, and so on. All values are counted by cell, and kept if they lie between a
    quantile's edges. A sample that misleads costs a second pass, and never a wrong result.
    """

    def __init__(self, sample: np.ndarray, levels: np.ndarray) -> None:
        margin = 2 * np.sqrt(len(sample))  # Four standard errors of the median's rank in the sample.
        ranks = np.clip(levels[:, None] * len(sample) + [-margin, margin], -1, len(sample)).astype(int)
        around = np.concatenate([[-np.inf], np.sort(sample), [np.inf]])[ranks + 1]
        self._edges = np.unique(around)
        self._restart(np.zeros(2 * len(self._edges) + 1, bool))
        for low, high in self._edges.searchsorted(around):
            self._wanted[2 * low + 2 : 2 * high + 1 : 2] = True

    def _restart(self, wanted: np.ndarray) -> None:
        self._wanted, self._counts = wanted, np.zeros(len(wanted), np.int64)
        self._kept: list[np.ndarray] = []

    def add(self, block: np.ndarray) -> None:
        # Comparing with a few edges is several times faster than sorting the block.
        before, is_kept = np.zeros(len(block), bool), np.zeros(len(block), bool)
        tests = (test(block, edge) for edge in self._edges for test in (np.less, np.less_equal))
        for cell, so_far in enumerate(chain(tests, [~before])):
            inside, before = so_far ^ before, so_far
            self._counts[cell] += np.count_nonzero(inside)
            if self._wanted[cell]:
                is_kept |= inside
        self._kept.append(block[is_kept])

    def values_at(self, ranks: np.ndarray, blocks: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
        """The values of these ranks among all that were added, which `blocks()` gives again."""
        cells = np.cumsum(self._counts).searchsorted(ranks, "right")
        between = cells % 2 == 0
        if not self._wanted[cells[between]].all():
            self._restart(np.isin(np.arange(len(self._wanted)), cells[between]))
            for block in blocks():
                self.add(block)
        passed_over = np.cumsum(self._counts * ~self._wanted)[cells]
        values = self._edges.take(cells // 2, mode="clip")
        values[between] = np.sort(np.concatenate(self._kept))[(ranks - passed_over)[between]]
        return values


def _interpolated(
    values_at: Callable[[np.ndarray], np.ndarray], count: int, levels: np.ndarray
) -> np.ndarray:
    """Quantiles, from the values of the two ranks around each. NumPy interpolates, so that the bits are its own."""
    places = (count - 1) * levels
    below = np.floor(places).astype(np.int64)
    pairs = values_at(np.stack([below, np.minimum(below + 1, count - 1)], axis=1))
    with np.errstate(all="ignore"):
        return np.array([np.quantile(pair, part) for pair, part in zip(pairs, places - below, strict=True)])


def byte_counts(pixels: np.ndarray) -> np.ndarray:
    """`int64[channels, 256]`: how often each value occurs in `uint8[..., channels]`."""
    return np.stack([np.bincount(plane.ravel(), minlength=256) for plane in np.moveaxis(pixels, -1, 0)])


def of_byte_counts(counts: np.ndarray, frames: int, levels: np.ndarray) -> Stats:
    """Each channel's statistics, from the `byte_counts` of so many frames."""
    values, total = np.arange(256.0), int(counts[0].sum())
    mean = counts @ values / total
    std = np.sqrt((counts * (values - mean[:, None]) ** 2).sum(axis=1) / total)
    levels = np.append(levels, [0, 1])
    value_of_rank = (functools.partial(row.searchsorted, side="right") for row in counts.cumsum(axis=1))
    found = np.transpose([_interpolated(each, total, levels) for each in value_of_rank])
    return Stats(frames, mean, std, found[-2], found[-1], found[:-2])


def stacked(parts: list[Stats], shape: tuple[int, ...]) -> Stats:
    """The statistics of single elements as those of a value of this shape."""
    mean, std, least, most = (
        np.reshape([getattr(part, name) for part in parts], shape) for name in ("mean", "std", "min", "max")
    )
    quantiles = np.stack([part.quantiles for part in parts], axis=1)
    return Stats(parts[0].count, mean, std, least, most, quantiles.reshape(len(quantiles), *shape))
