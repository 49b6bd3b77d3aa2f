"""LeRobot's names for fields, and statistics in the shape of its `meta/stats.json`."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from replaybank.datasets.dataset import Dataset
from replaybank.datasets.statistics import is_camera
from replaybank.datasets.summaries import Stats
from replaybank.datasets.trees import ArraySpec

QUANTILES = (0.01, 0.1, 0.5, 0.9, 0.99)
"""Those that LeRobot stores."""

Entry = dict[str, np.ndarray]


def feature_name(path: str, field: ArraySpec) -> str:
    """What LeRobot calls a field: `obs/images.top` is `observation.images.top`, and `reward` is `next.reward`."""
    role, _, key = path.partition("/")
    key = key.replace("/", ".")
    if role == "obs":
        return f"observation.{key or ('image' if is_camera(field) else 'state')}"
    if role == "action":
        return f"action.{key}" if key else role
    return key or role if role == "extras" else f"next.{role}"


def lerobot_stats(
    dataset: Dataset,
    paths: Collection[str],
    *,
    quantiles: Sequence[float] = QUANTILES,
    relative: Mapping[str, str] | None = None,
    horizon: int = 1,
) -> dict[str, Entry]:
    """`dataset.stats` by LeRobot's names, as its normalisers take them."""
    entries: dict[str, Entry] = {}
    for path, stats in dataset.stats(paths, quantiles=quantiles, relative=relative, horizon=horizon).items():
        if (name := feature_name(path, dataset.fields[path])) in entries:
            raise ValueError(
                f"{path!r} and another field would both be {name!r} to LeRobot. Change one with rename=."
            )
        entries[name] = entry(stats, dataset.fields[path], quantiles)
    return entries


def entry(stats: Stats, field: ArraySpec, quantiles: Sequence[float] = QUANTILES) -> Entry:
    """A feature's `min`, `max`, `mean`, `std`, `count`, `q01`, ... A camera's are `[channels, 1, 1]`, bytes as 0..1."""
    values = {name: getattr(stats, name) for name in ("min", "max", "mean", "std")}
    values |= {
        f"q{100 * level:02.10g}": value for level, value in zip(quantiles, stats.quantiles, strict=True)
    }
    if is_camera(field):
        scale = 255 if field.dtype == np.uint8 else 1
        values = {name: value[:, None, None] / scale for name, value in values.items()}
    return {name: np.atleast_1d(value) for name, value in values.items()} | {"count": np.array([stats.count])}


def as_json(entries: Mapping[str, Entry]) -> dict[str, dict[str, list[float]]]:
    """The same with lists for arrays."""
    return {name: {key: value.tolist() for key, value in each.items()} for name, each in entries.items()}
