"""What the exports share: outputs that appear whole or not at all, and checks of what a layout can hold."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.errors import Escaped, printable
from replaybank.core.folders import copy_access, names_in
from replaybank.core.records import Tree
from replaybank.datasets.dataset import Dataset
from replaybank.datasets.trees import flatten


class OutputExists(Escaped, FileExistsError, ValueError):
    """Something is at an output's path already."""


def checked_path(path: Any) -> Path:
    """Check the `path` argument of an export."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path: expected a path, got a {type(path).__name__}.")
    return Path(path).expanduser().resolve()


def refuse_existing(path: Path, overwrite: bool) -> None:
    """Refuse a path that is taken, unless `overwrite` allows it."""
    if os.path.lexists(path) and not overwrite:
        raise OutputExists(f"{path}: exists already. Choose another path, or pass overwrite=True.")


def check_folder(folder: Path, overwrite: bool, kind: str, is_that_kind: bool) -> None:
    """Refuse a folder to write, unless it is absent or empty, or may be overwritten and is of the same `kind`."""
    if not (folder.is_dir() and not names_in(folder)):
        refuse_existing(folder, overwrite)
        if os.path.lexists(folder) and not is_that_kind:
            raise ValueError(
                f"{printable(folder)}: is not a {kind}, so it is not replaced. Choose another path."
            )


@contextmanager
def staged(path: Path, overwrite: bool) -> Iterator[Path]:
    """Give a path at which to make a file or folder. If all goes well, it is then moved to `path`.

    It keeps the modes of the files and folders that it replaces.
    """
    missing = [parent for parent in path.parents if not parent.exists()]
    # Staged beside the nearest folder that exists, so that a failure leaves no empty folders either.
    beside = (missing[-1] if missing else path).parent
    stage = Path(tempfile.mkdtemp(prefix=".replaybank-", suffix=".partial", dir=beside))
    new, old = stage / "new", stage / "old"
    try:
        yield new
        for file in filter(Path.is_file, (*new.rglob("*"), new)):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        refuse_existing(path, overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)
        for made in (*new.rglob("*"), new):
            if (replaced := path / made.relative_to(new)).is_dir() == made.is_dir():
                copy_access(made, replaced)
        if new.is_dir() and path.exists():
            path.rename(old)
        new.replace(path)
    finally:
        if os.path.lexists(old) and not path.exists():
            old.rename(path)
        shutil.rmtree(stage, ignore_errors=True)


def refuse_doubt(dataset: Dataset, layout: str) -> None:
    """Refuse to export ends that are in doubt as flags, which every later reader would take for facts."""
    if text := dataset._index.doubt:
        raise ValueError(
            f"{printable(dataset.name)}: {layout} cannot record that an episode's end is in doubt. {text}"
        )


def runs(ends: np.ndarray) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of rows, given the rows that are flagged as `ends`. The last run may go on."""
    return pairwise([0, *(np.flatnonzero(ends[:-1]) + 1).tolist(), len(ends)])


def check_keys(tree: Tree, path: str) -> None:
    """Refuse dict keys that HDF5 would read as paths."""
    if isinstance(tree, Mapping):
        for key, child in tree.items():
            if "/" in str(key) or str(key) in ("", "."):
                raise ValueError(f"{path}: expected keys that can name HDF5 groups, got {key!r}. Rename it.")
            check_keys(child, f"{path}/{key}")
    elif isinstance(tree, tuple | list):
        for child in tree:
            check_keys(child, path)


def as_infos(extras: Tree) -> dict[str, Any]:
    """The leaves of `extras` by their paths under `infos`, where both layouts keep such arrays."""
    leaves = flatten(extras)
    infos = {f"infos/{path.removeprefix('infos/') or 'extras'}": leaf for path, leaf in leaves.items()}
    return infos if len(infos) == len(leaves) else {f"infos/{path}": leaf for path, leaf in leaves.items()}
