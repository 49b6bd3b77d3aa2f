"""Finding a source's format from its content, and handing it to that format's module."""

import dataclasses
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from replaybank.datasets.errors import MissingDataset, errors_named, listing
from replaybank.datasets.files import hdf5
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.files.opening import (
    DataFile,
    Members,
    check_file,
    columns_of,
    data_file,
    holds_arrays,
    members_of,
    natural_order,
)
from replaybank.datasets.formats import (
    aloha,
    buffers,
    d3rlpy,
    d4rl,
    dreamer_v3,
    flat,
    foreign,
    imitation,
    lerobot,
    lerobot_meta,
    maniskill,
    minari,
    npz_episodes,
    ogbench,
    robomimic,
    roles,
    spellings,
    zarr_replay,
)
from replaybank.datasets.formats.table import Table, TableSet, count_rows, one_table_per_file
from replaybank.datasets.options import Keys, Options

_FILE_FORMATS: dict[str, Callable[[DataFile, Options], TableSet]] = {
    "d4rl": d4rl.tables,
    "minari": minari.tables,
    "ogbench": ogbench.tables,
    "npz": npz_episodes.tables,
    "robomimic": robomimic.tables,
    "d3rlpy": d3rlpy.tables,
    "maniskill": maniskill.tables,
    "aloha": aloha.tables,
    "imitation": imitation.tables,
    "flat": flat.tables,
}
"""For each format, the function that makes the tables of one file or mapping."""

_FORMAT_OPTIONS = {
    "split": ["robomimic"],
    "obs_key": ["robomimic", "maniskill", "npz"],
    "keys": ["flat", "lerobot", "zarr", "aloha"],
}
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
    if not isinstance(source, Mapping):
        with errors_named("arrays"):
            source = columns_of(source) or source
    if isinstance(source, Mapping):
        with errors_named("arrays"):
            members = members_of(source)
            return "arrays", _checked(_tables(DataFile(lambda: nullcontext(members)), options), options)
    if found := buffers.split_source(source):
        with errors_named("buffer"):
            return "buffer", _checked(buffers.tables(*found), options)
    raise TypeError(
        "source: expected a path, a Dataset, a mapping of arrays, a data frame, a ReplayBuffer or a JAX "
        f"(buffer, state), got a {type(source).__name__}."
    )


def format_of(members: Members, named: Keys | None = None) -> str:
    """Name the format from the names of the members alone. What fits no other is `"flat"`.

    `named` is the caller's `keys=`. With it, D4RL's names decide nothing.
    """
    keys = set(members)
    like_d4rl = {"observations", "actions", "terminals"} <= keys
    if "num_episodes" in keys and keys & {"columns", "version"} and not like_d4rl:
        return "d3rlpy"
    if like_d4rl and keys & {"episode_terminals", "discrete_action"}:
        return "d3rlpy"
    if like_d4rl and named is not None:
        return "flat"
    if like_d4rl and keys & {"valids", "masks"}:
        if "timeouts" not in keys:
            return "ogbench"
    elif like_d4rl and keys & {"rewards", "reward", "timeouts", "timeout"}:
        return "d4rl"
    elif like_d4rl and not isinstance(members, hdf5.Group):
        return "ogbench"
    if like_d4rl:
        raise ValueError(
            f"cannot tell D4RL from OGBench by the keys {listing(members)}. Pass format='d4rl' if "
            "'terminals' are terminations, or format='ogbench' if they only mark where trajectories stop."
        )
    if "action" in keys and keys & {"discount", "is_first", "is_terminal", "step_type"}:
        # RLDS has these names too, but with no dummy first row. Naming the action says that rows are steps.
        return "flat" if named and "action" in named else "npz"
    if keys >= imitation.KEYS | {"indices"}:
        return "imitation"
    if isinstance(members, hdf5.Group):
        if episodes := minari.episode_names(members):
            # Home-made files call their groups `episode_<i>` too.
            inner = members.group(episodes[0])
            return "flat" if "terminations" not in inner and spellings.ordinary("action", inner) else "minari"
        if "data" in keys and named is None and not spellings.ordinary("action", keys):
            return "robomimic"
        if "data" in keys and "demo_0" in _names_in(members, "data"):
            return "robomimic"
        if maniskill.recognises(members):
            return "maniskill"
        if aloha.recognises(members):
            return "aloha"
    return "flat"


def _names_in(root: hdf5.Group, key: str) -> list[str]:
    try:
        return list(root.group(key))
    except ValueError:
        return []


def _checked(table_set: TableSet, options: Options) -> TableSet:
    if options.format not in (None, table_set.format):
        raise ValueError(f"cannot be read as {options.format}: it is laid out as {table_set.format}.")
    for option, formats in _FORMAT_OPTIONS.items():
        if getattr(options, option) is not None and table_set.format not in formats:
            raise ValueError(f"{option}= applies to {', '.join(formats)}, not to {table_set.format}.")
    return table_set


def _file(path: Path, options: Options) -> TableSet:
    if path.name == minari.METADATA_FILE:
        return _folder(path.parent, options)
    if path.parts[-2:] == ("meta", "info.json"):
        return _folder(path.parents[1], options)
    head = check_file(path)
    if head.startswith(b"PK") and zipfile.is_zipfile(path) and zarr_replay.recognises(path):
        return zarr_replay.tables(path, options)
    if _holds_trajectories(path):
        return imitation.arrow_tables([path])
    try:
        file = data_file(path)
    except ValueError as error:
        raise ValueError(foreign.about_file(path) or str(error)) from None
    return _tables(file, options)


def _holds_trajectories(path: Path) -> bool:
    """Whether a file is an Arrow or Parquet table with the imitation library's columns."""
    is_table = check_file(path).startswith((b"PAR1", b"\xff\xff\xff\xff"))
    return is_table and set(Columns(path, path.name).names) >= imitation.KEYS


def _tables(file: DataFile, options: Options) -> TableSet:
    """The tables of one file or mapping."""
    with file.open() as members:
        # A Minari dataset with no episodes has no member to be recognised by.
        is_minari = file.path is not None and file.path.name == minari.MAIN_FILE
        is_minari = is_minari and (not len(members) or bool(minari.episode_names(members)))
        format = options.format or ("minari" if is_minari else format_of(members, options.keys))
        if format not in _FILE_FORMATS:
            raise ValueError(f"cannot be read as {format}, which is a folder; found {listing(members)}.")
        names = list(members)
    table_set = _FILE_FORMATS[format](file, options)
    if format in ("d4rl", "ogbench") and not options.format:
        table_set.notes += flat.unused_members(names)
    return table_set


def _folder(folder: Path, options: Options) -> TableSet:
    for data in (folder, folder / "data"):
        if (data / minari.MAIN_FILE).exists():
            return _file(data / minari.MAIN_FILE, options)
        if minari.describes_dataset(data):
            return minari.arrow_tables(data)
    if (folder / lerobot_meta.INFO).exists() and any(folder.glob("data/**/*.parquet")):
        return lerobot.tables(folder, options)
    children = sorted(
        (child for child in folder.iterdir() if child.name[0] != "."),
        key=lambda path: natural_order(path.name),
    )
    suffixed = [
        child for child in children if child.suffix in (".npz", ".hdf5", ".h5") and not child.is_dir()
    ]
    # A file with such a suffix must be readable, or an episode would be lost unnoticed. If there is none,
    # the files that begin as HDF5 or npz files do are taken.
    paths = suffixed or [child for child in children if child.is_file() and holds_arrays(child)]
    if not suffixed:
        if (folder / lerobot_meta.INFO).exists():
            return lerobot.tables(folder, options)
        if zarr_replay.recognises(folder):
            return zarr_replay.tables(folder, options)
    if not paths:
        if why := foreign.about_folder(folder):
            raise ValueError(why)
        for pattern in ("*.arrow", "train/*.arrow", "*.parquet", "data/*.parquet"):
            names = lerobot_meta.files_under(folder, pattern)
            shards = [folder / name for name in names if not name.rpartition("/")[2].startswith("cache-")]
            if shards and _holds_trajectories(shards[0]):
                return imitation.arrow_tables(shards)
        if why := foreign.about_files(children):
            raise ValueError(why)
        if (folder / "replaybank.json").exists():
            raise ValueError("is a checkpoint, not a dataset. Give the buffer that load returns for it.")
        found = listing(child.name for child in children)
        raise ValueError(
            "holds no dataset: expected Minari's 'data', LeRobot's 'meta/info.json', a zarr store or a file "
            f"for each episode, found {found}."
        )
    if len(paths) == 1:
        with errors_named(str(paths[0])):
            return _file(paths[0], options)
    return _episode_files(folder, paths, options)


def _episode_files(folder: Path, paths: Sequence[Path], options: Options) -> TableSet:
    """Several files as one dataset. The first decides the format."""
    with errors_named(str(folder), paths[0].name), data_file(paths[0]).open() as first:
        format = options.format or format_of(first, options.keys)
        if format == "aloha":
            table_set = one_table_per_file(format, paths, lambda members: aloha.table(members, options))
            return aloha.completed(table_set, first, options)
        keys, apart = flat.layout(first, options.keys)[:2] if format == "flat" else ({}, {})
        # Read such files as what they are, so that a wrong `format` is refused as that.
        if format != "flat" and "action" in first and "actions" not in first:
            format = "npz"
        if format == "npz" and dreamer_v3.is_chunk(first):
            return dreamer_v3.folder_tables(paths, options)
        guessed = format == "ogbench" and ogbench.is_guess(first)
    give_one = f"Give one of {listing(path.name for path in paths)}"
    if apart or format not in ("npz", "d4rl", "ogbench", "flat"):
        raise ValueError(f"each file is a whole {format} dataset, not an episode. {give_one}.")

    def table_of(members: Members) -> Table:
        if not options.format and (found := format_of(members, options.keys)) != format:
            raise ValueError(f"is laid out as {found}, but {paths[0].name!r} as {format}. {give_one}.")
        if format == "npz":
            return npz_episodes.table(members, options.obs_key)
        table = roles.table(members, keys) if format == "flat" else d4rl.table(members)
        # Unrelated datasets often share a folder, such as a training and a validation set.
        if not options.format and not _is_one_episode(table):
            raise ValueError(
                f"is a whole {format} dataset, not an episode. {give_one}, "
                f"or read with format={format!r} to join them."
            )
        return ogbench.table(members) if format == "ogbench" else table

    notes = [flat.note(keys, " Each file ends an episode.")] if format == "flat" else []
    return dataclasses.replace(one_table_per_file(format, paths, table_of), guessed=guessed, notes=notes)


def _is_one_episode(table: Table) -> bool:
    """Whether no unflagged row follows a flagged one. An episode may end in a run of flags."""
    rows = count_rows(table.action, "actions")
    stored = table.read_stored_flags(rows)
    flagged = stored.terminated if stored.truncated is None else stored.terminated | stored.truncated
    return not (flagged[:-1] & ~flagged[1:]).any()
