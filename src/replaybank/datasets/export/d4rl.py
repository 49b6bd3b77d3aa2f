"""Export to D4RL's layout."""

import json
import os
from pathlib import Path
from typing import Any

from replaybank.core.arguments import Progress
from replaybank.datasets import labels
from replaybank.datasets.export import output
from replaybank.datasets.files import hdf5
from replaybank.datasets.reading import read
from replaybank.datasets.trees import flatten, storable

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
    h5py, target = hdf5.library(), output.checked_path(path)
    if target.exists() and not target.is_file():
        raise ValueError(f"{target}: expected the path of a file to write, got a folder or a device.")
    output.refuse_existing(target, overwrite)
    dataset = read(source, **options)
    output.refuse_doubt(dataset, "D4RL")
    paths = dataset._catalog.paths
    output.check_keys(paths.obs, "obs")
    output.check_keys(paths.action, "action")
    members = flatten(dict(zip(_NAMES, paths, strict=False))) | output.as_infos(paths.extras)
    with output.staged(target, overwrite) as stage, h5py.File(stage, "w") as file:
        if metadata := labels.as_metadata(dataset.tasks, dataset.fps):
            file.attrs["metadata"] = json.dumps(metadata)
        arrays, at = {}, 0
        for name, source in members.items():
            field = dataset.fields[source.removeprefix("next_")]
            shape = dataset.num_steps, *field.shape
            arrays[source] = file.create_dataset(name, shape, storable(field.dtype))
        for piece in dataset._pieces(progress=progress):
            span = slice(at, at := at + len(piece["row"]))
            for source, array in arrays.items():
                array[span] = piece[source].astype(array.dtype, copy=False)
    return target
