"""Finding a source's format from its content, and making its reader."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from replaybank.datasets.errors import MissingDataset, errors_named, listing
from replaybank.datasets.files import hdf5
from replaybank.datasets.files.opening import Members, Opener, holds_arrays, members_of, opener_of
from replaybank.datasets.formats import buffers, d3rlpy, d4rl, minari, npz_episodes, ogbench, robomimic
from replaybank.datasets.formats.table import Table, TableSet
from replaybank.datasets.options import FORMATS, Options


def recognise(source: Any, options: Options) -> tuple[str, TableSet]:
    """Give a name for `source`, and its reader."""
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
            return "arrays", _checked(_container(lambda: nullcontext(members), options), options)
    if found := buffers.split_source(source):
        with errors_named("buffer"):
            return "buffer", _checked(buffers.table_set(*found), options)
    raise TypeError(
        "source: expected a path, a Dataset, a mapping of arrays, a ReplayBuffer or a JAX (buffer, state), "
        f"got a {type(source).__name__}."
    )


def _checked(table_set: TableSet, options: Options) -> TableSet:
    if options.format not in (None, table_set.format):
        raise ValueError(f"cannot be read as {options.format}: it is laid out as {table_set.format}.")
    for option, formats in (("split", ["robomimic"]), ("obs_key", ["robomimic", "npz"])):
        if getattr(options, option) is not None and table_set.format not in formats:
            raise ValueError(f"{option}= applies to {' and '.join(formats)}, not to {table_set.format}.")
    return table_set


def format_of(members: Members, is_hdf5: bool = False) -> str:
    """Name the format from the names of the members alone."""
    keys = set(members)
    flat = {"observations", "actions", "terminals"} <= keys
    if "num_episodes" in keys and keys & {"columns", "version"} and not flat:
        return "d3rlpy"
    if flat and keys & {"episode_terminals", "discrete_action"}:
        return "d3rlpy"
    if flat and keys & {"valids", "masks"}:
        if "timeouts" not in keys:
            return "ogbench"
    elif flat and keys & {"rewards", "timeouts"}:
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
    lacking = [key for key in d4rl.KEYS[:4] if key not in keys]
    hint = f" D4RL's layout would also need {listing(lacking)}." if len(lacking) < 4 else ""
    raise ValueError(f"unknown format, with the keys {listing(members)}.{hint} Known: {', '.join(FORMATS)}.")


def _file(path: Path, options: Options) -> TableSet:
    if path.name == minari.METADATA_FILE:
        return _folder(path.parent, options)
    return _container(opener_of(path), options, path)


def _container(opener: Opener, options: Options, path: Path | None = None) -> TableSet:
    """The reader of one file or mapping."""
    with opener() as root:
        is_hdf5 = isinstance(root, hdf5.Group)
        is_minari = is_hdf5 and not len(root) and path is not None and path.name == minari.MAIN_FILE
        format = options.format or ("minari" if is_minari else format_of(root, is_hdf5))
        parts, metadata = [""], {}
        make: Callable[[Any, int], Table]
        if format == "minari" and is_hdf5 and path:
            return minari.hdf5_tables(path)
        if format == "robomimic" and is_hdf5:
            parts, metadata = robomimic.demos(root, options.split), robomimic.metadata(root)
            make = lambda data, part: robomimic.table(data.group(parts[part]), options.obs_key)  # noqa: E731
        elif format == "d3rlpy" and (d3rlpy.version(root) == "2.1" or "num_episodes" in root):
            parts, make = [f"episode {i}" for i in range(d3rlpy.count_episodes(root))], d3rlpy.episode_table
        elif format in ("minari", "robomimic"):
            raise ValueError(f"cannot be read as {format}, which is an HDF5 layout; found {listing(root)}.")
        else:
            make = lambda root, _: _flat_table(format, root, options)  # noqa: E731

    @contextmanager
    def opened() -> Iterator[Callable[[int], Table]]:
        with opener() as root:
            top = root.group("data") if format == "robomimic" else root
            yield lambda part: make(top, part)

    return TableSet(format, parts, opened, metadata)


def _flat_table(format: str, members: Members, options: Options) -> Table:
    if format == "npz":
        return npz_episodes.table(members, options.obs_key)
    return {"d4rl": d4rl.table, "ogbench": ogbench.table, "d3rlpy": d3rlpy.flat_table}[format](members)


def _folder(folder: Path, options: Options) -> TableSet:
    for data in (folder, folder / "data"):
        if (data / minari.MAIN_FILE).exists():
            return _file(data / minari.MAIN_FILE, options)
        if minari.describes_dataset(data):
            return minari.arrow_tables(data)
    children = sorted((child for child in folder.iterdir() if child.name[0] != "."), key=_natural)
    suffixed = [
        child for child in children if child.suffix in (".npz", ".hdf5", ".h5") and not child.is_dir()
    ]
    # A file with such a name has to be readable. One without is data only if it begins as data does.
    files = suffixed or [child for child in children if child.is_file() and holds_arrays(child)]
    if not files:
        if (folder / "replaybank.json").exists():
            raise ValueError("is a checkpoint, not a dataset. Give the buffer that load returns for it.")
        found = listing(child.name for child in children)
        raise ValueError(
            f"holds no dataset: expected Minari's 'data' or a file for each episode, found {found}."
        )
    if len(files) == 1:
        with errors_named(str(files[0])):
            return _file(files[0], options)
    return _episode_files(files, options)


def _natural(path: Path) -> list[Any]:
    """Sort `run_2` before `run_10`."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", path.name))]


def _episode_files(files: Sequence[Path], options: Options) -> TableSet:
    @contextmanager
    def opened() -> Iterator[Callable[[int], Table]]:
        with ExitStack() as current:

            def table_of(part: int) -> Table:
                current.close()
                members = current.enter_context(opener_of(files[part])())
                if (format := options.format or format_of(members, isinstance(members, hdf5.Group))) != "npz":
                    names = listing(file.name for file in files)
                    raise ValueError(f"is a whole {format} dataset, not an episode. Give one of {names}.")
                return npz_episodes.table(members, options.obs_key)

            yield table_of

    return TableSet("npz", [file.name for file in files], opened)
