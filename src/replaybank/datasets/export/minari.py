"""Export to Minari's HDF5 layout."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.core.errors import printable
from replaybank.core.records import Tree
from replaybank.datasets import labels
from replaybank.datasets.dataset import Dataset
from replaybank.datasets.episodes.stream import with_breaks
from replaybank.datasets.export import output, spaces
from replaybank.datasets.files import hdf5
from replaybank.datasets.formats import minari
from replaybank.datasets.reading import read
from replaybank.datasets.trees import ArraySpec, storable

_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_LISTS = ("author", "author_email")
_INHERITED = (
    *("env_spec", "eval_env_spec", "requirements", "ref_min_score", "ref_max_score"),
    *("num_episodes_average_score", "algorithm_name", "author", "author_email", "code_permalink"),
    "description",
)


def write_minari(
    source: Any,
    path: str | os.PathLike[str],
    *,
    env: Any = None,
    dataset_id: str | None = None,
    metadata: dict[str, Any] | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Path:
    """Write a Minari dataset, losslessly, as `path/data`. It appears whole or not at all.

    Extras become `infos`, after a first row of zeros that stands for the reset. Minari keeps one chain of
    observations for each episode, so an unflagged reset ends the episode with a truncation. Task texts and the frame
    rate become `tasks` and `fps` in `metadata.json`.
    The dataset is marked with the oldest Minari that reads it: 0.5.0, or 0.5.2 with a `MultiDiscrete` or
    `MultiBinary` space, or 0.5.4 with images.

    Args:
        source: Anything that `read` takes.
        path: The dataset's folder. `minari.load_dataset` finds it under `MINARI_DATASETS_PATH`.
        env: A Gymnasium env, for its spaces and its spec. By default a Minari source keeps its own, a
            scalar integer action is `Discrete`, and other fields are unbounded `Box`es.
        dataset_id: Such as `"cartpole/random-v0"`. By default it is the folder's place under
            `MINARI_DATASETS_PATH`, or else a relative `path` as it is given, or else the folder's name.
        metadata: More entries for `metadata.json`, such as `author` and `description`.
        overwrite: Replace a Minari dataset that is there. Without it that is a `FileExistsError`.
        progress: Called as `progress(steps_done, steps)`.
        **options: Those of `read`.

    Returns:
        The dataset's folder.
    """
    h5py, folder = hdf5.library(), output.checked_path(path)
    data = folder / "data"
    is_minari = minari.describes_dataset(data) or (data / minari.MAIN_FILE).is_file()
    output.check_folder(folder, overwrite, "Minari dataset", is_minari)
    dataset_id = _dataset_id(dataset_id, Path(path))
    entries = json.loads(json.dumps(metadata or {})) | {"dataset_id": dataset_id}
    dataset = read(source, **options)
    output.refuse_doubt(dataset, "Minari")
    described = _described(dataset, env)
    # Minari refuses a dataset that is marked newer than itself.
    version = max(spaces.oldest_minari(described[f"{name}_space"]) for name in ("observation", "action"))
    with output.staged(data, overwrite) as stage:
        stage.mkdir()
        with h5py.File(stage / minari.MAIN_FILE, "w", track_order=True) as file:
            episodes = _write_episodes(file, dataset, progress)
        entries = {
            **described,
            **labels.as_metadata(dataset.tasks, dataset.fps),
            **entries,
            **{key: json.dumps(described[key]) for key in ("observation_space", "action_space")},
            "total_episodes": episodes,
            "total_steps": dataset.num_steps,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "minari_version": version,
            "dataset_size": round((stage / minari.MAIN_FILE).stat().st_size / 1e6, 1),
        }
        # Minari makes a set of these, which would take a lone string apart.
        entries |= {key: [entries[key]] for key in _LISTS if isinstance(entries.get(key), str)}
        (stage / minari.METADATA_FILE).write_text(json.dumps(entries))
    # This file makes a namespace of each folder between Minari's root and the dataset.
    for namespace in Path(dataset_id).parents[:-1] if _place(Path(path)) == dataset_id else ():
        with suppress(FileExistsError), (_root() / namespace / "namespace_metadata.json").open("x") as file:
            file.write("{}")
    return folder


def _described(dataset: Dataset, env: Any) -> dict[str, Any]:
    """The spaces, the env's spec, and what a Minari source says about itself."""
    spec = dataset._catalog.spec
    output.check_keys(spec.obs, "obs")
    output.check_keys(spec.action, "action")
    entries: dict[str, Any] = {}
    declared: tuple[minari.Space, minari.Space] = ({}, {})
    if dataset.format == "minari":
        entries = {key: dataset.metadata[key] for key in _INHERITED if key in dataset.metadata}
        declared = minari.declared_spaces(dataset.metadata)
    if env is not None:
        if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
            raise TypeError(f"env: expected a Gymnasium env, got {env!r}.")
        prefix = "single_" if hasattr(env, "single_action_space") else ""
        obs, action = (getattr(env, f"{prefix}{name}_space") for name in ("observation", "action"))
        declared = spaces.serialised(obs), spaces.serialised(action)
        # As in Minari, an env whose spec holds a function is described by its spaces alone.
        with suppress(AttributeError, TypeError, ValueError):
            entries["env_spec"] = env.spec.to_json()
    entries["observation_space"] = spaces.fitted(spec.obs, declared[0], "obs", env is not None)
    entries["action_space"] = spaces.fitted(spec.action, declared[1], "action", env is not None)
    is_scalar = isinstance(spec.action, ArraySpec) and not spec.action.shape
    if not declared[1] and is_scalar and spec.action.dtype.kind in "iu":
        low = high = 0
        for piece in dataset._pieces(["action"]):
            low, high = min(low, int(piece["action"].min())), max(high, int(piece["action"].max()))
        entries["action_space"] = {"type": "Discrete", "dtype": "int64", "start": low, "n": high + 1 - low}
    return entries


def _write_episodes(file: Any, dataset: Dataset, progress: Progress | None) -> int:
    """Write every step, and count the episodes that they made."""
    paths = dataset._catalog.paths
    observed, infos = _members(paths.obs, "observations"), output.as_infos(paths.extras)
    members = _members(paths.next_obs, "observations") | _members(paths.action, "actions") | infos
    members |= {"rewards": "reward", "terminations": "terminated", "truncations": "truncated"}
    episodes, group = 0, None
    for piece in with_breaks(dataset._pieces(progress=progress), dataset._catalog.observed):
        piece = {path: values.astype(storable(values.dtype), copy=False) for path, values in piece.items()}
        piece["truncated"] = piece["truncated"] | (piece["apart"] & ~piece["terminated"])
        ends = piece["terminated"] | piece["truncated"]
        for start, stop in output.runs(ends):
            run = {name: piece[path][start:stop] for name, path in members.items()}
            if group is None:
                group = file.create_group(f"episode_{episodes}")
                group.attrs["id"] = episodes
                episodes += 1
                firsts = {name: piece[path][start : start + 1] for name, path in observed.items()}
                firsts |= {name: np.zeros_like(run[name][:1]) for name in infos}
                run |= {name: np.concatenate([firsts[name], run[name]]) for name in firsts}
                for name, values in run.items():
                    _create(group, name, values, grows=not ends[stop - 1])
                length = stop - start
            else:
                for name, values in run.items():
                    group[name].resize(len(group[name]) + len(values), axis=0)
                    group[name][-len(values) :] = values
                length += stop - start
            group.attrs["total_steps"] = length
            group = None if ends[stop - 1] else group
    return episodes


def _create(group: Any, name: str, values: np.ndarray, grows: bool) -> None:
    """Store an array. It `grows` if its episode goes on in the next piece."""
    if grows:
        group.create_dataset(name, data=values, maxshape=(None, *values.shape[1:]))
        return
    # For short episodes, h5py's low-level interface halves the time of an export.
    h5py = hdf5.library()
    kind, space = h5py.h5t.py_create(values.dtype, logical=True), h5py.h5s.create_simple(values.shape)
    links = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    links.set_create_intermediate_group(True)
    links.set_char_encoding(h5py.h5t.CSET_UTF8)
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_obj_track_times(False)  # So that the same steps always give the same bytes.
    array = h5py.h5d.create(group.id, name.encode(), kind, space, dcpl=settings, lcpl=links)
    array.write(h5py.h5s.ALL, h5py.h5s.ALL, np.ascontiguousarray(values), kind)


def _members(paths: Tree, name: str) -> dict[str, str]:
    """Each field's path by the name of its array in an episode's group, for a tree that is stored as `name`."""
    if (level := spaces.children(paths)) is None:
        return {name: paths}
    named = level if isinstance(level, dict) else {f"_index_{i}": child for i, child in enumerate(level)}
    return dict(pair for key, child in named.items() for pair in _members(child, f"{name}/{key}").items())


def _dataset_id(given: str | None, path: Path) -> str:
    """The id for a dataset at `path`, as the caller gave it. Minari lists only ids that equal their `_place`."""
    if given is not None and not (isinstance(given, str) and _ID.fullmatch(given)):
        raise ValueError(f"dataset_id: expected a name such as 'cartpole/random-v0', got {given!r}.")
    place = _place(path)
    name = re.sub(r"[^-\w]", "_", path.expanduser().resolve().name)
    candidates = (given, place, path.as_posix(), name, f"{name}-v0")
    chosen = next(text for text in candidates if text and _ID.fullmatch(text))
    if place not in (None, chosen):
        raise ValueError(
            f"{printable(path)}: Minari would not list this dataset, as its id {chosen!r} is not its place under "
            f"{printable(_root())}. Write it to {printable(_root() / chosen)}."
        )
    return chosen


def _root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def _place(path: Path) -> str | None:
    """The path relative to Minari's root, with or without following links. None if it lies elsewhere."""
    for absolute in (os.path.abspath, os.path.realpath):
        folder, root = Path(absolute(path.expanduser())), Path(absolute(_root()))
        if root in folder.parents:
            return folder.relative_to(root).as_posix()
    return None
