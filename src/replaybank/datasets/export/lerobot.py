"""Export to LeRobot's version 3."""

import json
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.arguments import Progress, check_progress
from replaybank.core.errors import printable
from replaybank.core.records import Step
from replaybank.datasets.audit.resets import unflagged_breaks
from replaybank.datasets.dataset import Dataset
from replaybank.datasets.episodes.catalog import FLAG, TASK_PATHS
from replaybank.datasets.errors import errors_named, listing
from replaybank.datasets.export import output
from replaybank.datasets.export.lerobot_files import LAYOUT, FolderWriter, Values
from replaybank.datasets.files import columns, encoder
from replaybank.datasets.files.images import height_axis
from replaybank.datasets.formats.lerobot_meta import INFO
from replaybank.datasets.lerobot_stats import feature_name, lerobot_stats
from replaybank.datasets.options import under
from replaybank.datasets.reading import read
from replaybank.datasets.trees import ArraySpec, rows_of, storable

_COUNTERS = ("frame_index", "episode_index", "index", "task_index")

_COMPUTED = {"timestamp": ArraySpec((), np.dtype(np.float32))}
_COMPUTED |= dict.fromkeys(_COUNTERS, ArraySpec((), np.dtype(np.int64)))
"""The features that no field of the source gives."""

_TASK_COLUMNS = [
    {"name": "task_index", "field_name": "task_index", "pandas_type": "int64", "numpy_type": "int64"},
    {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"},
]
_PANDAS = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": _TASK_COLUMNS})}
"""LeRobot reads the tasks with pandas, and expects their texts as the index."""


def write_lerobot(
    source: Any,
    path: str | os.PathLike[str],
    *,
    fps: float | None = None,
    tasks: str | Sequence[str] | Mapping[int, str] | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Path:
    """Write a LeRobot v3 dataset with its statistics, a few MB at a time. It appears whole or not at all.

    Each step is a row. `obs/top` becomes `observation.top`, and a lone array `observation.state` or
    `observation.image`. The reward and flags become `next.reward`, `next.terminated`, `next.truncated` and, for either
    flag, `next.done`, unless the extras have their own. Extras keep their names, but LeRobot's counters and `timestamp`
    are computed anew. A source's columns of text are not copied.

    Observations that are RGB frames of uint8 become video, which is lossy: AV1, or H.264 if a side is odd or under 64.
    They are read back with their channels last. All other fields keep their values. Each episode's final observation is
    stored where LeRobot does not look, so `read` gives back every step with its end. LeRobot's editing tools drop it.
    For a filmed episode of over 17 minutes, LeRobot's loader needs a larger `tolerance_s`.

    Args:
        source: Anything that `read` takes.
        path: The dataset's folder.
        fps: The steps in a second. By default the source's.
        tasks: One text for all episodes, a list with a text for each, or a dict with a text for each `task_index` among
            the extras. By default the source's texts, or `""` if it has none.
        overwrite: Replace a LeRobot dataset's folder that is there. Without it that is a `FileExistsError`.
        progress: Called as `progress(steps_done, steps)`.
        **options: Those of `read`.

    Returns:
        The dataset's folder.
    """
    arrow, folder = columns.library(), output.checked_path(path)
    check_progress(progress)
    _check_folder(folder, overwrite)
    dataset = read(source, **options)
    with errors_named(dataset.name):
        fps, paths = _rate(dataset.fps if fps is None else fps), _paths(dataset)
        texts, task_indices = _tasks(dataset, tasks)
    _check_ends(dataset)
    videos = [name for name, path in paths.items() if under(path, "obs") and _is_rgb(dataset.fields[path])]
    empty = {path: np.zeros((0, *field.shape), field.dtype) for path, field in dataset.fields.items()}
    example = _rows(empty, paths, videos)
    fields = {name: ArraySpec(rows.shape[1:], rows.dtype) for name, rows in example.items()} | _COMPUTED
    fields.setdefault("next.done", FLAG)
    info = {
        "codebase_version": "v3.0",
        "robot_type": dataset.metadata.get("robot_type") if dataset.format == "lerobot" else None,
        "fps": fps,
        "total_episodes": dataset.num_episodes,
        "total_frames": dataset.num_steps,
        "total_tasks": len(texts),
        "splits": {"train": f"0:{dataset.num_episodes}"},
        **LAYOUT,
        "video_path": LAYOUT["video_path"] if videos else None,
        "features": {
            name: _video(field, fps) if name in videos else _column(name, field, dataset)
            for name, field in fields.items()
        },
    }
    with output.staged(folder, overwrite=True) as stage:
        with FolderWriter(stage, fields, videos, _roles(paths), fps) as files:
            _write_steps(files, dataset, paths, texts, task_indices, progress)
        table = arrow.table({"task_index": np.arange(len(texts)), "task": texts}, metadata=_PANDAS)
        arrow.parquet.write_table(table, stage / "meta/tasks.parquet")
        (stage / INFO).write_text(json.dumps(info, indent=4))
        written = read(stage)  # So the statistics are those of the frames as a policy will see them.
        stored = [path for path in written.fields if path != "reward" or path in paths.values()]
        (stage / "meta/stats.json").write_text(json.dumps(lerobot_stats(written, stored), indent=4))
        _check_folder(folder, overwrite)
    return folder


def _check_folder(folder: Path, overwrite: bool) -> None:
    if os.path.ismount(folder):
        raise ValueError(
            f"{printable(folder)}: is a mount point, which cannot be replaced. Name a folder in it."
        )
    output.check_folder(folder, overwrite, "LeRobot dataset", (folder / INFO).is_file())


def _check_ends(dataset: Dataset) -> None:
    """Refuse steps that rows of one observation each cannot hold."""
    catalog, index = dataset._catalog, dataset._index
    # An episode without a final observation raises the doubt about its last row again when it is read.
    if any(len(rows) and not doubt.choices for doubt, rows in index.doubts.items()):
        output.refuse_doubt(dataset, "LeRobot")
    is_trusted = dataset.format == "buffer" and not catalog.options.terminals
    if not is_trusted and len(breaks := unflagged_breaks(catalog, index, catalog.observed, None)):
        raise ValueError(
            f"{printable(dataset.name)}: LeRobot keeps one chain of observations for each episode, but after "
            f"{len(breaks):,} steps with no flag the next observation is not the following step's. Read it with "
            "resets='truncate' to end an episode at each."
        )


def _rate(fps: Any) -> float:
    if fps is None:
        raise ValueError("does not say how many steps it has in a second, which LeRobot needs. Give fps=.")
    if isinstance(fps, bool) or not isinstance(fps, numbers.Real) or not 0.01 <= float(fps) <= 10_000:
        raise ValueError(f"fps: expected a number from 0.01 to 10,000, got {fps!r:.200}.")
    return int(float(fps)) if float(fps).is_integer() else float(fps)


def _paths(dataset: Dataset) -> dict[str, str]:
    """The path of each field that is written, by LeRobot's name for it."""
    paths, replaced = dict[str, str](), set(TASK_PATHS)
    if all(f"extras/{name}" in dataset.fields for name in _COUNTERS) or dataset.format == "lerobot":
        replaced |= {f"extras/{name}" for name in _COMPUTED}
    if not dataset._catalog.has_rewards:
        replaced.add("reward")
    for path, field in dataset.fields.items():
        if path in replaced:
            continue
        name = feature_name(path, field)
        if name in paths or name in (*_COMPUTED, "task"):
            other = repr(paths[name]) if name in paths else "its own column"
            problem = f"would be {name!r} to LeRobot, as would {other}. Change it with rename= or"
        elif field.dtype.kind == "c" or not field.nbytes or len(field.shape) > 5:
            problem = f"is {field}, and LeRobot holds real numbers along at most 5 axes. You can"
        elif not name.isprintable() or "\\" in name:
            problem = "cannot name a column and a folder. Change it with rename= or"
        else:
            paths[name] = path
            continue
        raise ValueError(f"{path!r} {problem} leave it out with omit=.")
    return paths


def _roles(paths: dict[str, str]) -> dict[str, Any]:
    """The `keys=` that read the features back."""
    lists = {role: [name for name, path in paths.items() if under(path, role)] for role in ("obs", "action")}
    names = {path: name for name, path in paths.items()}
    return lists | {"reward": None} | {role: names[role] for role in Step._fields[1:-1] if role in names}


def _tasks(dataset: Dataset, given: Any) -> tuple[list[str], np.ndarray]:
    """The distinct texts, and `int64[steps]`: the place of each step's text among them."""
    if given is None or isinstance(given, Mapping):
        known = dataset.tasks if given is None else dict(given)
        if (indices := dataset._task_indices()) is None:
            if len(known) > 1:
                raise ValueError(
                    f"has {len(known)} tasks, but no 'task_index' among its extras to tell which a step has. Keep "
                    "that extra, or give the text with tasks= instead."
                )
            known = known or {0: ""}
            indices = np.full(dataset.num_steps, next(iter(known)))
    else:
        listed = [given] * len(dataset) if isinstance(given, str) else given
        if not isinstance(listed, Sequence | np.ndarray) or len(listed) != len(dataset):
            raise ValueError(
                f"tasks: expected a text, a dict, or a text for each of {len(dataset)} episodes, got {given!r:.200}."
            )
        known, indices = dict(enumerate(listed)), np.repeat(np.arange(len(dataset)), dataset.lengths)
    if not all(isinstance(key, numbers.Integral) and isinstance(text, str) for key, text in known.items()):
        raise TypeError(f"tasks: expected texts, in a dict by whole numbers, got {given!r:.200}.")
    used, places = np.unique(indices, return_inverse=True)
    if lacking := [index for index in used.tolist() if index not in known]:
        raise ValueError(f"has no text for the task_index {listing(lacking)}. Give tasks= for that.")
    # LeRobot looks a text up by its row, and a number by its text. So both must be without gaps or repeats.
    texts = list(dict.fromkeys(str(known[index]) for index in sorted(known)))
    number_of = {text: number for number, text in enumerate(texts)}
    return texts, np.array([number_of[known[index]] for index in used.tolist()], np.int64)[places]


def _is_rgb(field: ArraySpec) -> bool:
    axis = height_axis(field.shape, field.dtype) if field.dtype == np.uint8 else None
    return axis is not None and len(field.shape) == 3 and field.shape[axis - 1] == 3


def _rows(values: Values, paths: dict[str, str], videos: list[str]) -> Values:
    """The values at `paths` by their features' names, as they are stored: a video's frames with the channels last."""
    rows = {name: np.asarray(values[path], storable(values[path].dtype)) for name, path in paths.items()}
    channels_first = (name for name in videos if height_axis(rows[name].shape[1:], rows[name].dtype))
    return rows | {name: np.moveaxis(rows[name], 1, 3) for name in channels_first}


def _video(field: ArraySpec, fps: float) -> dict[str, Any]:
    names = ["height", "width", "channels"]
    codec, pixels = encoder.coding(*field.shape[:2])
    about = dict(zip(names, field.shape, strict=True)) | {"codec": codec, "pix_fmt": pixels, "fps": fps}
    info = {f"video.{key}": value for key, value in about.items()}
    info |= {"has_audio": False, "is_depth_map": False}
    return {"dtype": "video", "shape": field.shape, "names": names, "info": info}


def _column(name: str, field: ArraySpec, dataset: Dataset) -> dict[str, Any]:
    """A column's feature. A LeRobot source hands on the names of its elements, by which robots match their motors."""
    shape = list(field.shape or [1])
    before = dataset.metadata.get("features", {}).get(name, {}) if dataset.format == "lerobot" else {}
    is_same = before.get("shape") == shape and not dataset._catalog.options.keys
    return {"dtype": field.dtype.name, "shape": shape, "names": before.get("names") if is_same else None}


def _write_steps(
    files: FolderWriter,
    dataset: Dataset,
    paths: dict[str, str],
    texts: list[str],
    tasks: np.ndarray,
    progress: Progress | None,
) -> None:
    """`tasks` has the place of each step's text among `texts`."""
    index, lengths, at = dataset._index, dataset._index.lengths, 0
    # A final observation that only repeats the last one is written if it settles how a critic reads the end.
    unknown = index.doubts.values() if "reward" in paths.values() else [index.repeats_obs]
    has_final = ~np.isin(index.last_rows, np.concatenate([index.last_rows[:0], *unknown]))
    next_paths = {name: f"next_{path}" for name, path in paths.items() if under(path, "obs")}
    for piece in dataset._pieces(progress=progress):
        rows, next_obs = _rows(piece, paths, files.videos), _rows(piece, next_paths, files.videos)
        ends, episodes = piece["terminated"] | piece["truncated"], index.last_rows.searchsorted(piece["row"])
        frames, counted = piece["row"] - index.first_rows[episodes], np.arange(at, at := at + len(ends))
        rows |= zip(_COUNTERS, (frames, episodes, counted, tasks[counted]), strict=True)
        rows["timestamp"] = (frames / files.fps).astype(np.float32)
        rows.setdefault("next.done", ends)
        for start, stop in output.runs(ends):
            number = int(episodes[start])
            if not frames[start]:
                files.begin(number, int(counted[start]), int(lengths[number]))
            files.add(rows_of(rows, start, stop))
            if ends[stop - 1]:
                files.end(texts, rows_of(next_obs, stop - 1, stop) if has_final[number] else None)
