"""Finding a source's format from its content, and handing it to that format's module."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from replaybank.datasets.errors import MissingDataset, errors_named, listing
from replaybank.datasets.files import hdf5
from replaybank.datasets.files.opening import DataFile, Members, data_file, holds_arrays, members_of
from replaybank.datasets.formats import (
    buffers,
    d3rlpy,
    d4rl,
    dreamer_v3,
    minari,
    npz_episodes,
    ogbench,
    robomimic,
)
from replaybank.datasets.formats.table import Table, TableSet, one_table_per_file
from replaybank.datasets.options import FORMATS, Options

_FILE_FORMATS: dict[str, Callable[[DataFile, Options], TableSet]] = {
    "d4rl": d4rl.tables,
    "minari": minari.tables,
    "ogbench": ogbench.tables,
    "npz": npz_episodes.tables,
    "robomimic": robomimic.tables,
    "d3rlpy": d3rlpy.tables,
}
"""For each format, the function that makes the tables of one file or mapping."""

_FORMAT_OPTIONS = {"split": ["robomimic"], "obs_key": ["robomimic", "npz"]}
"""The options that only some formats have."""


def recognise(source: Any, options: Options) -> tuple[str, TableSet]:
    """Give a name for `source`, and its tables."""
    if isinstance(source, str | bytes | os.PathLike):
        name = os.fsdecode(source)
        with errors_named(name):
            path = Path(name).expanduser().absolute()
            if not name or not path.exists():
                raise MissingDataset(f"{name}: no such file or folder.")
            return name, _checked(_folder(path, options) if path.is_dir() else _file(path, options), options)
    if isinstance(source, Mapping):
        with errors_named("arrays"):
            members = members_of(source)
            return "arrays", _checked(_tables(DataFile(lambda: nullcontext(members)), options), options)
    if found := buffers.split_source(source):
        with errors_named("buffer"):
            return "buffer", _checked(buffers.tables(*found), options)
    raise TypeError(
        "source: expected a path, a Dataset, a mapping of arrays, a ReplayBuffer or a JAX (buffer, state), "
        f"got a {type(source).__name__}."
    )


def format_of(members: Members) -> str:
    """Name the format from the names of the members alone."""
    keys, is_hdf5 = set(members), isinstance(members, hdf5.Group)
    flat = {"observations", "actions", "terminals"} <= keys
    if "num_episodes" in keys and keys & {"columns", "version"} and not flat:
        return "d3rlpy"
    if flat and keys & {"episode_terminals", "discrete_action"}:
        return "d3rlpy"
    if flat and keys & {"valids", "masks"}:
        if "timeouts" not in keys:
            return "ogbench"
    elif flat and keys & {"rewards", "reward", "timeouts", "timeout"}:
        return "d4rl"
    elif flat and not is_hdf5:
        return "ogbench"
    if flat:
        raise ValueError(
            f"cannot tell D4RL from OGBench by the keys {listing(members)}. Pass format='d4rl' if "
            "'terminals' are terminations, or format='ogbench' if they only mark where trajectories stop."
        )
    if "action" in keys and keys & {"discount", "is_first", "is_terminal", "step_type"}:
        return "npz"
    if is_hdf5 and minari.episode_names(members):
        return "minari"
    if is_hdf5 and "data" in keys:
        return "robomimic"
    lacking = [key for key in d4rl.USUAL_KEYS if key not in keys]
    hint = f" D4RL's layout would also need {listing(lacking)}." if len(lacking) < 4 else ""
    raise ValueError(f"unknown format, with the keys {listing(members)}.{hint} Known: {', '.join(FORMATS)}.")


def _checked(table_set: TableSet, options: Options) -> TableSet:
    if options.format not in (None, table_set.format):
        raise ValueError(f"cannot be read as {options.format}: it is laid out as {table_set.format}.")
    for option, formats in _FORMAT_OPTIONS.items():
        if getattr(options, option) is not None and table_set.format not in formats:
            raise ValueError(f"{option}= applies to {' and '.join(formats)}, not to {table_set.format}.")
    return table_set


def _file(path: Path, options: Options) -> TableSet:
    if path.name == minari.METADATA_FILE:
        return _folder(path.parent, options)
    return _tables(data_file(path), options)


def _tables(file: DataFile, options: Options) -> TableSet:
    """The tables of one file or mapping."""
    with file.open() as members:
        # A Minari dataset with no episodes has no member to be recognised by.
        is_minari = not len(members) and file.path is not None and file.path.name == minari.MAIN_FILE
        format = options.format or ("minari" if is_minari else format_of(members))
    return _FILE_FORMATS[format](file, options)


def _folder(folder: Path, options: Options) -> TableSet:
    for data in (folder, folder / "data"):
        if (data / minari.MAIN_FILE).exists():
            return _file(data / minari.MAIN_FILE, options)
        if minari.describes_dataset(data):
            return minari.arrow_tables(data)
    children = sorted((child for child in folder.iterdir() if child.name[0] != "."), key=_natural_order)
    suffixed = [
        child for child in children if child.suffix in (".npz", ".hdf5", ".h5") and not child.is_dir()
    ]
    # A file with such a suffix must be readable, or an episode would be lost unnoticed. If there is none,
    # the files that begin as HDF5 or npz files do are taken.
    paths = suffixed or [child for child in children if child.is_file() and holds_arrays(child)]
    if not paths:
        if (folder / "replaybank.json").exists():
            raise ValueError("is a checkpoint, not a dataset. Give the buffer that load returns for it.")
        found = listing(child.name for child in children)
        raise ValueError(
            f"holds no dataset: expected Minari's 'data' or a file for each episode, found {found}."
        )
    if len(paths) == 1:
        with errors_named(str(paths[0])):
            return _file(paths[0], options)
    return _episode_files(folder, paths, options)


def _natural_order(path: Path) -> list[Any]:
    """Sort `run_2` before `run_10`."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", path.name))]


def _episode_files(folder: Path, paths: Sequence[Path], options: Options) -> TableSet:
    """Several files as one dataset. The first decides the format."""
    with errors_named(str(folder), paths[0].name), data_file(paths[0]).open() as first:
        format = options.format or format_of(first)
        # Read such files as what they are, so that a wrong `format` is refused as that.
        if "action" in first and "actions" not in first:
            format = "npz"
        if format == "npz" and dreamer_v3.is_chunk(first):
            return dreamer_v3.folder_tables(paths, options)
        guessed = format == "ogbench" and ogbench.is_guess(first)
    give_one = f"Give one of {listing(path.name for path in paths)}"
    if format not in ("npz", "d4rl", "ogbench"):
        raise ValueError(f"each file is a whole {format} dataset, not an episode. {give_one}.")

    def table_of(members: Members) -> Table:
        if not options.format and (found := format_of(members)) != format:
            raise ValueError(f"is laid out as {found}, but {paths[0].name!r} as {format}. {give_one}.")
        if format == "npz":
            return npz_episodes.table(members, options.obs_key)
        # Unrelated datasets often share a folder, such as a training and a validation set.
        if not options.format and not d4rl.is_one_episode(members):
            raise ValueError(
                f"is a whole {format} dataset, not an episode. {give_one}, "
                f"or read with format={format!r} to join them."
            )
        return d4rl.table(members) if format == "d4rl" else ogbench.table(members)

    return dataclasses.replace(one_table_per_file(format, paths, table_of), guessed=guessed)
