"""LeRobot's names for fields, and statistics in the shape of its `meta/stats.json`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaybank.datasets.dataset import Dataset
from replaybank.datasets.episodes.catalog import is_camera
from replaybank.datasets.files.images import height_axis
from replaybank.datasets.joining import sources_of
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


class Feature(NamedTuple):
    """A field as LeRobot knows it. `about` is its entry in `info.json`, with the shape that it is read in."""

    name: str
    about: dict[str, Any]

    @property
    def is_filmed(self) -> bool:
        """Whether LeRobot's loader puts its channels first and its bytes from 0 to 1. Columns stay as they are."""
        return self.about["dtype"] in ("video", "image")


def features_of(dataset: Dataset, fields: Mapping[str, ArraySpec]) -> dict[str, Feature]:
    """The features of some fields, by path. A column of a LeRobot dataset keeps its name unless it was renamed."""
    catalog, features = sources_of(dataset)[0]._catalog, dict[str, Feature]()
    columns = catalog.names if catalog.table_set.format == "lerobot" else {}
    for path, field in fields.items():
        keeps_name = path in columns and catalog.origins[path] == path
        name = columns[path] if keeps_name else feature_name(path, field)
        if any(name == each.name for each in features.values()):
            raise ValueError(
                f"{path!r} and another field would both be {name!r} to LeRobot. Change one with rename=."
            )
        about = {"dtype": "video" if is_camera(field) else str(field.dtype), "names": None}
        about |= catalog.table_set.metadata["features"].get(columns[path], {}) if path in columns else {}
        features[path] = feature = Feature(name, about | {"shape": field.shape or (1,)})
        if feature.is_filmed:
            feature.about["names"] = ["height", "width", "channels"]
    return features


def lerobot_stats(dataset: Dataset, paths: Collection[str], **asked: Any) -> dict[str, dict[str, Any]]:
    """`dataset.stats(paths, **asked)` as JSON values under LeRobot's names, by default with LeRobot's quantiles."""
    quantiles, entries = asked.setdefault("quantiles", QUANTILES), {}
    found = dataset.stats(paths, **asked)
    for path, feature in features_of(dataset, {path: dataset.fields[path] for path in found}).items():
        arrays = entry(found[path], dataset.fields[path], feature.is_filmed, quantiles)
        entries[feature.name] = {key: array.tolist() for key, array in arrays.items()}
    return entries


def entry(stats: Stats, field: ArraySpec, is_filmed: bool, quantiles: Sequence[float] = QUANTILES) -> Entry:
    """A feature's `min`, `max`, `mean`, `std`, `count`, `q01`, ..., which broadcast against what LeRobot loads."""
    values = {name: getattr(stats, name) for name in ("min", "max", "mean", "std")}
    values |= zip((f"q{100 * level:02.10g}" for level in quantiles), stats.quantiles, strict=True)
    axis = height_axis(field.shape, field.dtype)
    if axis is not None and (is_filmed or 0 < axis == len(field.shape) - 2):
        scale = 255 if is_filmed and field.dtype == np.uint8 else 1
        values = {name: value[:, None, None] / scale for name, value in values.items()}
    return {name: np.atleast_1d(value) for name, value in values.items()} | {"count": np.array([stats.count])}
