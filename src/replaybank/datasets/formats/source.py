"""A path or a mapping, as the formats see it while they decide whose it is."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from replaybank.core.caching import cached_property
from replaybank.datasets.errors import NeedsOption, UnreadableDataset, errors_named, listing
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.files.hdf5 import Group
from replaybank.datasets.files.opening import DataFile, Members, holds_arrays, natural_order
from replaybank.datasets.formats.table import Table, TableSet
from replaybank.datasets.options import Options
from replaybank.datasets.trees import flatten

_SUFFIXES = (".npz", ".hdf5", ".h5")


class Source(ExitStack):
    """A file, a folder or a mapping. Nothing is opened until it is asked for, and `close` closes it.

    Attributes:
        path: None for a mapping.
        name: What the caller calls it, for messages.
        format: The name of its format, once that is known.
        format_of: Names a source's format. If it is set, all of a folder's files must have the same.
    """

    def __init__(self, place: Path | Members, name: str, options: Options) -> None:
        super().__init__()
        self.name, self.options, self.format = name, options, options.format or ""
        self.format_of: Callable[[Source], str] | None = None
        self.path = place if isinstance(place, Path) else None
        if not isinstance(place, Path):
            self.files = [DataFile(None, members=place)]

    @cached_property
    def files(self) -> list[DataFile]:
        """The HDF5 and npz files in order: the file itself, a folder's, or one in each numbered subfolder."""
        assert self.path is not None
        if not self.path.is_dir():
            return [DataFile(self.path)] if holds_arrays(self.path) else []
        paths = _array_files(self.path) or _one_in_each_subfolder(self.path)
        return [DataFile(path, path.relative_to(self.path).as_posix()) for path in paths]

    @cached_property
    def members(self) -> Members:
        """The members of the first file that opens, which decides the format. Empty if there are no files."""
        errors = []
        for file in self.files:
            try:
                with errors_named(self.name, file.name):
                    return self.enter_context(file.open())
            except UnreadableDataset as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return {}

    def contents(self) -> str:
        """What it holds, for a refusal."""
        if self.files or self.path is None or not self.path.is_dir():
            return listing(self.members)
        return listing(child.name for child in _children(self.path))

    def mismatch(self, expected: str) -> ValueError:
        """The error for a `format=` that does not fit."""
        return ValueError(f"cannot be read as {self.format}: expected {expected}, found {self.contents()}.")

    def give_one(self) -> str:
        """The way out for a folder whose files do not belong together."""
        return f"Give one of {listing(file.name for file in self.files)}"

    def only_file(self) -> DataFile:
        """The file of a format that keeps a whole dataset in one."""
        if not self.files:
            raise self.mismatch("a file of arrays")
        if len(self.files) > 1:
            raise NeedsOption(
                f"each file is a whole {self.format} dataset, not an episode. {self.give_one()}."
            )
        return self.files[0]

    def tables_in_files(
        self, parts: Mapping[str, Sequence[DataFile]], make: Callable[..., Table], **fields: Any
    ) -> TableSet:
        """A table for each part, by its name. `make` gets a part's number and the members of each of its files."""
        files = list(parts.values())

        @contextmanager
        def opened() -> Iterator[Callable[[int], Table]]:
            held: dict[DataFile, Members] = {}

            def table_of(part: int) -> Table:
                if list(held) != list(files[part]):
                    held.clear()
                    stack.close()
                    held.update({file: stack.enter_context(file.open()) for file in files[part]})
                return make(part, *held.values())

            with ExitStack() as stack:
                yield table_of

        table_set = TableSet(self.format, list(parts), opened, **fields)
        if isinstance(self.members, Group):  # An npz file's arrays can only be read from their start.
            table_set.files = lambda part, *_: [str(file.path) for file in parts[part]]
        return table_set

    def tables_in_file(
        self, parts: Sequence[str], make: Callable[[int, Any], Table], **fields: Any
    ) -> TableSet:
        """The tables of a format that keeps all its parts in one file."""
        return self.tables_in_files(dict.fromkeys(parts, (self.only_file(),)), make, **fields)

    def tables(self, make: Callable[[Members], Table]) -> TableSet:
        """A table for each file."""
        files = self.files or [self.only_file()]
        parts = {file.name if len(files) > 1 else "": [file] for file in files}

        def checked(part: int, members: Members) -> Table:
            found = part and self.format_of and self.format_of(Source(members, self.name, self.options))
            if found and found != self.format:
                raise ValueError(f"is laid out as {found}, but others as {self.format}. {self.give_one()}.")
            return make(members)

        return self.tables_in_files(parts, checked)

    def episode_tables(self, make: Callable[[Members], Table]) -> TableSet:
        """Like `tables`, but each of several files must be one episode, unless the caller gives `format=`.

        Unrelated datasets often share a folder, such as a training and a validation set.
        """
        if self.options.format or len(self.files) < 2:
            return self.tables(make)

        def one_episode(members: Members) -> Table:
            table = make(members)
            flagged = table.flagged()
            if (flagged[:-1] & ~flagged[1:]).any():  # An episode may end in a run of flags.
                raise NeedsOption(
                    f"is a whole {self.format} dataset, not an episode. {self.give_one()}, "
                    f"or read with format={self.format!r} to join them."
                )
            return table

        return self.tables(one_episode)


def require(members: Members, format: str, *keys: str) -> None:
    """Refuse members that lack one of `keys`."""
    if missing := [key for key in keys if key not in members]:
        raise ValueError(
            f"cannot be read as {format}, which needs {listing(missing)}; found {listing(members)}."
        )


def other_arrays(members: Members, *used: str) -> dict[str, LazyArray]:
    """The arrays of all members but `used`, by path."""
    arrays = flatten({key: members[key] for key in members if key not in used})
    # An export puts extras in the group `infos`, so an extra named `infos` comes back as `infos/infos`.
    return {"infos" if path == "infos/infos" else path: array for path, array in arrays.items()}


def _children(folder: Path) -> list[Path]:
    visible = (child for child in folder.iterdir() if child.name[0] != ".")
    return sorted(visible, key=lambda child: natural_order(child.name))


def _array_files(folder: Path) -> list[Path]:
    # A file with such a suffix is taken even if it is damaged, or an episode would be lost unnoticed.
    children = [child for child in _children(folder) if not child.is_dir()]
    return [child for child in children if child.suffix in _SUFFIXES] or list(filter(holds_arrays, children))


def _one_in_each_subfolder(folder: Path) -> list[Path]:
    """The files of `episode_000/trajectory.npz`, `episode_001/trajectory.npz`, ..., also those that are absent."""
    numbered = [child for child in _children(folder) if child.is_dir() and re.search("[0-9]", child.name)]
    held = {child: _array_files(child) for child in numbered}
    if crowded := next((child for child in held if len(held[child]) > 1), None):
        raise ValueError(
            f"expected one file of arrays in each episode's folder, found {listing(p.name for p in held[crowded])} "
            f"in {crowded.name!r}. If that folder is a dataset by itself, give it."
        )
    # A folder without a file counts if it is named like those with one: `episode_007`, but not `plots_v2`.
    names = {re.sub("[0-9]+", "0", child.name): paths[0].name for child, paths in held.items() if paths}
    likes = {child: names.get(re.sub("[0-9]+", "0", child.name)) for child in held}
    return [held[child][0] if held[child] else child / name for child, name in likes.items() if name]
