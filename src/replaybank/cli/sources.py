"""Opening what a path holds: a dataset or a checkpoint."""

import os
from pathlib import Path
from typing import Any

import replaybank as rb
from replaybank import checkpoint, datasets
from replaybank.checkpoint import files, shards
from replaybank.cli import terminal
from replaybank.cli.reader_options import as_arguments
from replaybank.core.folders import names_in
from replaybank.datasets.formats.buffers import Loaded


def checkpoint_folder(path: str) -> Path | None:
    """Return the folder if `path` is a checkpoint or its manifest, whole or not. None means a dataset."""
    if not path or not os.path.exists(os.path.expanduser(path)):
        raise FileNotFoundError(f"{path or repr(path)}: no such file or folder.")
    folder = Path(path).expanduser()
    if shards.is_sharded(folder):
        parts = shards.folders(folder)
        raise ValueError(
            f"{path}: holds {terminal.counted(len(parts), 'shard')}, each a checkpoint. "
            f"Give one of them, such as {parts[0]}."
        )
    if folder.name == files.MANIFEST:
        return folder.parent
    return folder if has_saves(folder) else None


def has_saves(folder: Path) -> bool:
    """Whether a folder holds a checkpoint, or what a killed save left."""
    has_files = folder.is_dir() and (files.own_files(folder) or names_in(folder) == [files.LOCK])
    return bool(has_files) or checkpoint.is_checkpoint(folder)


def load(folder: Path, capacity: int | None = None) -> Any:
    with terminal.progress("Loading") as progress:
        return rb.load(folder, capacity=capacity, cut=False, progress=progress)


def dataset(path: str, options: dict[str, Any]) -> datasets.Dataset:
    """Read a dataset, or the steps of a `ReplayBuffer`'s checkpoint."""
    folder = checkpoint_folder(path)
    if folder and (kind := checkpoint.summary(folder)["kind"]) != "ReplayBuffer":
        what = (
            f"{as_arguments(options)[0]} and the other reader options"
            if options
            else "exports and statistics"
        )
        came = f"an {kind}" if kind == "ItemBuffer" else f"a {kind}"
        raise ValueError(f"{path}: {what} need a ReplayBuffer's steps, and this checkpoint is of {came}.")
    source = Loaded(path, load(folder)) if folder else path
    with terminal.progress("Indexing") as progress:
        return datasets.read(source, progress=progress, **options)
