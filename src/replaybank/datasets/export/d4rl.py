"""Export to D4RL's layout."""

import json
import os
from pathlib import Path
from typing import Any

from replaybank.core.arguments import Progress
from replaybank.core.records import Step
from replaybank.datasets import labels
from replaybank.datasets.episodes.ends import refuse_doubt
from replaybank.datasets.episodes.stream import chunk_rows, gathered
from replaybank.datasets.export.output import (
    as_infos,
    check_keys,
    output_path,
    refuse_existing,
    staged,
    storable,
)
from replaybank.datasets.files import hdf5
from replaybank.datasets.reading import read
from replaybank.datasets.trees import flatten

_NAMES = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


def write_d4rl(
    source: Any,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Path:
    """Write one HDF5 file in D4RL's layout, with `next_observations` and `timeouts` so that no step is lost.

    Extras go under `infos`. Dicts and tuples become groups. Task texts and the frame rate are JSON in the root's
    attribute `metadata`. The file appears whole or not at all.

    Args:
        source: Anything that `read` takes.
        path: The file to make.
        overwrite: Replace a file that is there. Without it that is a `FileExistsError`.
        progress: Called as `progress(steps_done, steps)`.
        **options: Those of `read`.

    Returns:
        The file's path.
    """
    h5py, target = hdf5.library(), output_path(path)
    if target.exists() and not target.is_file():
        raise ValueError(f"{target}: expected the path of a file to write, got a folder or a device.")
    refuse_existing(target, overwrite)
    dataset = read(source, **options)
    refuse_doubt(dataset._catalog, dataset._index, "D4RL")
    spec = dataset._catalog.spec
    check_keys(spec.obs, "obs")
    check_keys(spec.action, "action")
    with staged(target, overwrite) as stage, h5py.File(stage, "w") as file:
        if metadata := labels.as_metadata(dataset.tasks, dataset.fps):
            file.attrs["metadata"] = json.dumps(metadata)
        arrays = {
            name: file.create_dataset(name, (dataset.num_steps, *field.shape), storable(field.dtype))
            for name, field in _members(spec).items()
        }
        at = 0
        for steps in gathered(dataset._pieces(progress), chunk_rows(spec)):
            for name, values in _members(steps).items():
                arrays[name][at : at + len(values)] = values.astype(arrays[name].dtype, copy=False)
            at += len(steps.reward)
    return target


def _members(steps: Step) -> dict[str, Any]:
    return flatten(dict(zip(_NAMES, steps, strict=False))) | as_infos(steps.extras)
