"""Exact statistics of values that arrive a block at a time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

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
            # NumPy is slow along a short last axis, so the longer one is laid contiguously.
            values = rows.astype(np.float64, order="F" if count**2 > rows.size else "C")
            np.minimum(self._min, values.min(axis=0), out=self._min)
            np.maximum(self._max, values.max(axis=0), out=self._max)
            # Deviations are summed about each block's own mean: raw squares cancel when the mean is large.
            first = values[0].copy()
            values -= first
            centre = values.mean(axis=0)
            values -= centre
            shift = first + centre - self._mean
            self._squares += np.square(values, out=values).sum(axis=0)
            self._squares += shift**2 * (self._count * count / total)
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


def of_elements(values: np.ndarray, levels: np.ndarray, block: int) -> Stats:
    """The statistics of each row of `[elements, count]`, which is sorted in place. About `block` values are copied."""
    moments, size = Moments(values.shape[:1]), max(block // len(values), 256)
    for at in range(0, values.shape[1], size):
        moments.add(values[:, at : at + size].T)
    values.sort(axis=1)
    found = _interpolated(lambda ranks: values.T[ranks].astype(np.float64), values.shape[1], levels)
    return moments.stats(np.where(np.isnan(values[:, -1]), np.nan, found.reshape(len(levels), len(values))))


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


def _interpolated(values_at: Callable[[Any], Any], count: int, levels: np.ndarray) -> np.ndarray:
    """Quantiles, from the values of the two ranks around each. NumPy interpolates, so that the bits are its own."""
    places = (count - 1) * levels
    below = np.floor(places).astype(np.int64)
    pairs = values_at(np.stack([below, np.minimum(below + 1, count - 1)], axis=1))
    with np.errstate(all="ignore"):
        return np.array([np.quantile(*each, axis=0) for each in zip(pairs, places - below, strict=True)])


def of_bytes(frames: Iterable[np.ndarray], levels: np.ndarray) -> Stats:
    """The statistics of each row of some `uint8[channels, pixels]`, from how often each value occurs."""
    counts: Any = sum(np.stack([np.bincount(plane, minlength=256) for plane in frame]) for frame in frames)
    values, total = np.arange(256.0), int(counts[0].sum())
    mean = counts @ values / total
    std = np.sqrt((counts * (values - mean[:, None]) ** 2).sum(axis=1) / total)
    # The value of a rank is the number of byte values whose counts, summed, do not reach it.
    sums, levels = counts.cumsum(axis=1), np.append(levels, [0, 1])
    found = _interpolated(lambda ranks: (sums <= ranks[..., None, None]).sum(axis=-1), total, levels)
    return Stats(total, mean, std, found[-2], found[-1], found[:-2])


def stacked(parts: list[Stats], shape: tuple[int, ...]) -> Stats:
    """The statistics of a value of this shape, from those of its elements, singly or in runs."""
    each = ([getattr(part, name) for part in parts] for name in ("mean", "std", "min", "max"))
    mean, std, least, most = (np.hstack(values).reshape(shape) for values in each)
    quantiles = np.column_stack([part.quantiles for part in parts])
    return Stats(parts[0].count, mean, std, least, most, quantiles.reshape(len(quantiles), *shape))
