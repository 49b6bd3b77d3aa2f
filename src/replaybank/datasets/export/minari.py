"""Export to Minari's HDF5 layout."""

import contextlib
import json
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.core.errors import printable
from replaybank.core.folders import names_in
from replaybank.core.records import Step, Tree
from replaybank.datasets import labels
from replaybank.datasets.dataset import Dataset
from replaybank.datasets.episodes.ends import refuse_doubt
from replaybank.datasets.episodes.stream import pieces
from replaybank.datasets.export import minari_ids, spaces
from replaybank.datasets.export.output import (
    as_infos,
    check_keys,
    output_path,
    refuse_existing,
    staged,
    storable,
)
from replaybank.datasets.files import hdf5
from replaybank.datasets.formats.minari import (
    MAIN_FILE,
    METADATA_FILE,
    Space,
    declared_spaces,
    describes_dataset,
)
from replaybank.datasets.reading import read
from replaybank.datasets.trees import ArraySpec, differs, rows_of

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
    h5py, folder = hdf5.library(), output_path(path)
    data = folder / "data"
    if folder.exists() and not (folder.is_dir() and not names_in(folder)):
        refuse_existing(folder, overwrite)
        if not (describes_dataset(data) or (data / MAIN_FILE).is_file()):
            raise ValueError(
                f"{printable(folder)}: is not a Minari dataset, so it is not replaced. Choose another path."
            )
    dataset_id = minari_ids.dataset_id(dataset_id, Path(path))
    entries = json.loads(json.dumps(metadata or {})) | {"dataset_id": dataset_id}
    dataset = read(source, **options)
    refuse_doubt(dataset._catalog, dataset._index, "Minari")
    described = _described(dataset, env)
    # Minari refuses a dataset that is marked newer than itself.
    version = max(spaces.oldest_minari(described[f"{name}_space"]) for name in ("observation", "action"))
    with staged(data, overwrite) as stage:
        stage.mkdir()
        with h5py.File(stage / MAIN_FILE, "w", track_order=True) as file:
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
            "dataset_size": round((stage / MAIN_FILE).stat().st_size / 1e6, 1),
        }
        # Minari makes a set of these, which would take a lone string apart.
        entries |= {key: [entries[key]] for key in _LISTS if isinstance(entries.get(key), str)}
        (stage / METADATA_FILE).write_text(json.dumps(entries))
    minari_ids.mark_namespaces(dataset_id, Path(path))
    return folder


def _described(dataset: Dataset, env: Any) -> dict[str, Any]:
    """The spaces, the env's spec, and what a Minari source says about itself."""
    spec = dataset._catalog.spec
    check_keys(spec.obs, "obs")
    check_keys(spec.action, "action")
    entries: dict[str, Any] = {}
    declared: tuple[Space, Space] = ({}, {})
    if dataset.format == "minari":
        entries = {key: dataset.metadata[key] for key in _INHERITED if key in dataset.metadata}
        declared = declared_spaces(dataset.metadata)
    if env is not None:
        if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
            raise TypeError(f"env: expected a Gymnasium env, got {env!r}.")
        prefix = "single_" if hasattr(env, "single_action_space") else ""
        obs, action = (getattr(env, f"{prefix}{name}_space") for name in ("observation", "action"))
        declared = spaces.serialised(obs), spaces.serialised(action)
        # As in Minari, an env whose spec holds a function is described by its spaces alone.
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            entries["env_spec"] = env.spec.to_json()
    entries["observation_space"] = spaces.fitted(spec.obs, declared[0], "obs", env is not None)
    entries["action_space"] = spaces.fitted(spec.action, declared[1], "action", env is not None)
    is_scalar = isinstance(spec.action, ArraySpec) and not spec.action.shape
    if not declared[1] and is_scalar and spec.action.dtype.kind in "iu":
        entries["action_space"] = _discrete(dataset)
    return entries


def _discrete(dataset: Dataset) -> Space:
    """The smallest Discrete space that holds 0 and every action."""
    catalog, low, high = dataset._catalog, 0, 0
    for piece in pieces(catalog, dataset._index, spec=catalog.spec._replace(obs=None, extras=None)):
        low, high = min(low, int(piece.action.min())), max(high, int(piece.action.max()))
    return {"type": "Discrete", "dtype": "int64", "start": low, "n": high + 1 - low}


def _write_episodes(file: Any, dataset: Dataset, progress: Progress | None) -> int:
    """Write every step, and count the episodes that they made."""
    episodes, group, last = 0, None, None
    for run, ends in _runs(dataset, progress):
        if group is not None and differs(last, rows_of(run.obs, 0, 1))[0]:
            group["truncations"][-1] = True
            group = None
        members = {
            **_paths(run.next_obs, "observations"),
            **_paths(run.action, "actions"),
            **as_infos(run.extras),
            "rewards": run.reward,
            "terminations": run.terminated,
            "truncations": run.truncated,
        }
        if group is None:
            group = file.create_group(f"episode_{episodes}")
            group.attrs["id"] = episodes
            episodes += 1
            firsts = _paths(rows_of(run.obs, 0, 1), "observations")
            firsts |= {name: np.zeros_like(values[:1]) for name, values in as_infos(run.extras).items()}
            for name, values in members.items():
                values = np.concatenate([firsts[name], values]) if name in firsts else values
                # An episode that goes on in the next chunk has to grow.
                room = None if ends else (None, *values.shape[1:])
                group.create_dataset(
                    name, data=values.astype(storable(values.dtype), copy=False), maxshape=room
                )
        else:
            for name, values in members.items():
                array = group[name]
                array.resize(len(array) + len(values), axis=0)
                array[-len(values) :] = values.astype(array.dtype, copy=False)
        group.attrs["total_steps"] = len(group["rewards"])
        count = len(run.reward)
        group, last = None if ends else group, rows_of(run.next_obs, count - 1, count)
    return episodes


def _runs(dataset: Dataset, progress: Progress | None) -> Iterator[tuple[Step, bool]]:
    """Yield runs of steps whose observations form a chain, and whether each is known to end its episode."""
    for piece in dataset._pieces(progress):
        count = len(piece.reward)
        broken = np.append(
            differs(rows_of(piece.next_obs, 0, count - 1), rows_of(piece.obs, 1, count)), False
        )
        piece = piece._replace(truncated=piece.truncated | (broken & ~piece.terminated))
        done = piece.terminated | piece.truncated
        for start, stop in pairwise([0, *(np.flatnonzero(done[:-1]) + 1), count]):
            yield rows_of(piece, start, stop), bool(done[stop - 1])


def _paths(tree: Tree, path: str) -> dict[str, np.ndarray]:
    level = spaces.children(tree)
    if level is None:
        return {path: tree}
    named = level if isinstance(level, dict) else {f"_index_{i}": child for i, child in enumerate(level)}
    return {
        name: leaf for key, child in named.items() for name, leaf in _paths(child, f"{path}/{key}").items()
    }
