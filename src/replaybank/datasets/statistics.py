"""`Dataset.stats` and `obs_mean`: which values they read, and in how many passes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import sliding_window_view

from replaybank.core.arguments import whole_number
from replaybank.core.records import Tree
from replaybank.datasets import summaries
from replaybank.datasets.episodes.catalog import Catalog, is_camera
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.episodes.stream import pieces, values_at
from replaybank.datasets.errors import listing
from replaybank.datasets.files.images import height_axis
from replaybank.datasets.options import under
from replaybank.datasets.summaries import Moments, Stats
from replaybank.datasets.trees import ArraySpec, as_matrix, storable, tree_map

SAMPLED_FRAMES = 500
"""A camera's statistics are over this many frames, evenly spaced, or over all if there are fewer."""

HELD_BYTES = 1 << 29
"""Quantiles need all values of an element. Fields larger than this are read again for each share of their elements."""

BLOCK = 1 << 17
"""How many values are worked on at once: few enough to stay in the cache."""


def stats(
    catalog: Catalog, index: StepIndex, paths: Any, quantiles: Any, relative: Any, horizon: Any
) -> dict[str, Stats]:
    """See `Dataset.stats`."""
    fields, horizon = catalog.fields, whole_number("horizon", horizon)
    paths, levels = _expanded(paths, fields), _levels(quantiles)
    relative = _checked_relative(relative, paths, fields, horizon, int(index.lengths.max()))
    cameras = [path for path in paths if path in catalog.cameras]
    held = [path for path in paths if path not in cameras and (path in relative or len(levels))]
    found = _streamed(catalog, index, [path for path in paths if path not in (*cameras, *held)])
    starts = _chunk_starts(index.lengths, horizon) if relative else index.first_rows
    parts = {path: list[Stats]() for path in held}
    for share in _shares(catalog, index, [*held, *relative.values()]):
        for path in relative.keys() & share.keys():
            pairs = zip(share[path], share[relative[path]], strict=True)
            parts[path] += [_of_chunks(values, bases, starts, horizon, levels) for values, bases in pairs]
        # These come last, as they are sorted in place.
        for path in parts.keys() & share.keys() - relative.keys():
            parts[path] += _of_elements(share[path], levels)
    found |= {path: summaries.stacked(parts[path], fields[path].shape) for path in held}
    found |= {path: _of_camera(catalog, index, path, levels) for path in cameras}
    return {path: found[path] for path in paths}


def _expanded(given: Any, fields: dict[str, ArraySpec]) -> list[str]:
    """The fields that paths name, singly or as groups."""
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"paths: expected a list of paths such as ['action'], got {given!r:.200}.")
    for name in names:
        if not any(under(path, name) for path in fields):
            raise ValueError(f"paths: expected fields or groups among {listing(fields, 60)}, got {name!r}.")
    paths = list(dict.fromkeys(path for name in names for path in fields if under(path, name)))
    for path in paths:
        if fields[path].dtype.kind == "c" or not fields[path].nbytes:
            raise ValueError(f"paths: expected real numbers, but {path!r} is {fields[path]}. Leave it out.")
    return paths


def _levels(given: Any) -> np.ndarray:
    levels = np.asarray(given)
    if levels.ndim != 1 or levels.dtype.kind not in "iuf":
        raise TypeError(f"quantiles: expected a list of numbers such as [0.01, 0.99], got {given!r:.200}.")
    if not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"quantiles: expected numbers from 0 to 1, such as 0.99, got {given!r:.200}.")
    return levels.astype(np.float64)


def _checked_relative(
    given: Any, paths: list[str], fields: dict[str, ArraySpec], horizon: int, longest: int
) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"relative: expected a dict such as {{'action': 'obs/state'}}, got {given!r:.200}.")
    relative = dict(given or {})
    for path, base in relative.items():
        if path not in paths:
            raise ValueError(f"relative: expected keys among the paths {listing(paths)}, got {path!r}.")
        if not isinstance(base, str) or base not in fields:
            raise ValueError(f"relative: expected a field among {listing(fields, 60)}, got {base!r}.")
        if is_camera(fields[path]) or fields[base].dtype.kind == "c":
            raise ValueError(f"relative: expected real vectors, got {fields[path]} and {fields[base]}.")
        if fields[path].shape != fields[base].shape:
            fitting = [each for each in fields if each != path and fields[each].shape == fields[path].shape]
            raise ValueError(
                f"relative: {path!r} is {fields[path]} and {base!r} is {fields[base]}, so one cannot be subtracted "
                f"from the other. Give a field of the same shape: there is {listing(fitting)}."
            )
    if horizon > 1 and not relative:
        raise ValueError(f"horizon: {horizon} is the length of relative chunks. Give relative= too.")
    if horizon > longest:
        raise ValueError(f"horizon: expected at most {longest}, the longest episode's steps, got {horizon}.")
    return relative


def _streamed(catalog: Catalog, index: StepIndex, paths: list[str]) -> dict[str, Stats]:
    """Statistics without quantiles, for which nothing need be held."""
    moments = {path: Moments(catalog.fields[path].shape) for path in paths}
    for piece in pieces(catalog, index, paths) if paths else ():
        for path, each in moments.items():
            each.add(piece[path])
    return {path: each.stats() for path, each in moments.items()}


def _shares(catalog: Catalog, index: StepIndex, paths: list[str]) -> Iterator[dict[str, np.ndarray]]:
    """Yield `[elements, steps]` of these fields: in each pass, as many of their next elements as can be held."""
    sizes, first = {path: math.prod(catalog.fields[path].shape) for path in paths}, 0
    while dtypes := {path: storable(catalog.fields[path].dtype) for path in sizes if sizes[path] > first}:
        steps, at = index.num_steps, 0
        width = max(HELD_BYTES // (steps * sum(dtype.itemsize for dtype in dtypes.values())), 1)
        held = {path: np.empty((min(sizes[path] - first, width), steps), dtypes[path]) for path in dtypes}
        for piece in pieces(catalog, index, held):
            span = slice(at, at := at + len(piece["row"]))
            for path in held:
                held[path][:, span] = as_matrix(piece[path])[:, first : first + width].T
        yield held
        held.clear()
        first += width


def _chunk_starts(lengths: np.ndarray, horizon: int) -> np.ndarray:
    """The steps from which `horizon` steps lie within the episode."""
    stops = np.repeat(np.cumsum(lengths), lengths)
    return np.flatnonzero(np.arange(horizon, len(stops) + horizon) <= stops)


def _of_elements(values: np.ndarray, levels: np.ndarray) -> list[Stats]:
    """The statistics of each row of `[elements, count]`. Sorting is the quickest way only for short rows."""
    if values.shape[1] <= 2 * BLOCK:
        return [summaries.of_elements(values, levels, BLOCK)]

    def of_row(row: np.ndarray) -> Stats:
        parts = np.split(row, range(BLOCK, len(row), BLOCK))
        sample = np.random.default_rng(0).choice(row, BLOCK).astype(float)
        return summaries.of_blocks(lambda: (part.astype(float) for part in parts), sample, levels)

    return [of_row(row) for row in values]


def _of_chunks(
    values: np.ndarray, bases: np.ndarray, starts: np.ndarray, horizon: int, levels: np.ndarray
) -> Stats:
    """The statistics of `values[start + offset] - bases[start]`, which is never built whole."""
    values, bases = values.astype(np.float64), bases.astype(np.float64)
    windows, size = sliding_window_view(values, horizon), max(BLOCK // horizon, 1)

    def blocks() -> Iterator[np.ndarray]:
        for at in range(0, len(starts), size):
            chosen = starts[at : at + size]
            yield (windows[chosen] - bases[chosen, None]).ravel()

    with np.errstate(all="ignore"):
        if len(starts) <= size:
            return summaries.of_elements(next(blocks())[None], levels, BLOCK)
        rng = np.random.default_rng(0)
        chosen = rng.choice(starts, BLOCK)
        sample = windows[chosen, rng.integers(horizon, size=BLOCK)] - bases[chosen]
        return summaries.of_blocks(blocks, sample, levels)


def _of_camera(catalog: Catalog, index: StepIndex, path: str, levels: np.ndarray) -> Stats:
    """Each channel's statistics over all pixels of some frames. Bytes are counted, and other values held."""
    field, rows = catalog.fields[path], np.flatnonzero(index.keep)
    count = min(len(rows), SAMPLED_FRAMES)
    if field.dtype != np.uint8:
        count = min(count, max(HELD_BYTES // (2 * field.nbytes), 1))
    rows = rows[np.linspace(0, len(rows) - 1, count).round().astype(np.int64)]
    frames = map(_planes, values_at(catalog, path, rows))
    if field.dtype == np.uint8:
        return dataclasses.replace(summaries.of_bytes(frames, levels), count=count)
    channels = _of_elements(planes := np.hstack(list(frames)), levels)
    return dataclasses.replace(summaries.stacked(channels, planes.shape[:1]), count=count)


def _planes(frame: np.ndarray) -> np.ndarray:
    """A frame, or a stack of frames, as `[channels, pixels]`."""
    if frame.ndim == 2:
        return frame.reshape(1, -1)
    channels_are_last = height_axis(frame.shape, frame.dtype) == frame.ndim - 3
    return np.ascontiguousarray(as_matrix(np.moveaxis(frame, -1 if channels_are_last else -3, 0)))


class _Deferred(NDArrayOperatorsMixin):
    """Stands for an array that is computed when its values are first used."""

    def __init__(self, compute: Callable[[], np.ndarray], shape: tuple[int, ...], dtype: Any) -> None:
        self._compute, self.shape, self.dtype = compute, shape, np.dtype(dtype)

    def __repr__(self) -> str:
        return f"<{ArraySpec(self.shape, self.dtype)} over all frames of a video, which np.asarray() decodes>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._compute().astype(dtype or self.dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = (np.asarray(each) if isinstance(each, _Deferred) else each for each in inputs)
        if any(isinstance(each, _Deferred) for each in options.get("out", ())):
            del options["out"]  # `std += 1e-3` then binds its name to a plain array.
        return getattr(ufunc, method)(*arrays, **options)


def obs_moments(catalog: Catalog, index: StepIndex) -> tuple[Tree, Tree]:
    """The mean and standard deviation of each element of `obs`. Those of a video wait until they are used."""
    fields, videos = catalog.fields, catalog.cameras if catalog.table_set.has_video else []
    found = _streamed(catalog, index, [path for path in catalog.observed if path not in videos])

    def computed(name: str, path: str) -> np.ndarray:
        if path not in found:
            found.update(_streamed(catalog, index, [path]))
        return np.asarray(getattr(found[path], name))

    def leaf(name: str, path: str) -> Any:
        dtype = np.float64 if fields[path].dtype == np.float64 else np.float32
        value = _Deferred(functools.partial(computed, name, path), fields[path].shape, dtype)
        return value if path in videos else np.asarray(value)

    paths = catalog.paths.obs
    return tree_map(functools.partial(leaf, "mean"), paths), tree_map(functools.partial(leaf, "std"), paths)
