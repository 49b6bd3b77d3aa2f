"""What a format's reader hands over: tables of unread columns, and the flags as the file has them."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.memory import machine_memory
from replaybank.core.records import Tree
from replaybank.datasets.columns import Column, flatten, listing


@dataclass(slots=True, eq=False)
class Marks:
    """The flags of a table's rows, each `bool[rows]`.

    Attributes:
        terminated: The file's termination flags.
        truncated: The file's truncation flags, if it has any.
        end: Where the file marks the ends of episodes apart from the flags. Flags then count only on
            those rows. None where every flag ends an episode.
        spacer: The row is no step: it holds only the final observation of the step before.
        goes_on: The next row holds this one's next observation, even if this one is flagged.
    """

    terminated: np.ndarray
    truncated: np.ndarray | None = None
    end: np.ndarray | None = None
    spacer: np.ndarray | None = None
    goes_on: np.ndarray | None = None


@dataclass(slots=True, eq=False)
class Table:
    """A file's rows, or one episode's: row t has an observation, the action chosen on it and its reward.

    Attributes:
        obs: A tree of columns.
        action: A tree of columns, whose length is the table's.
        reward: A column, or None if no rewards are stored.
        marks: Reads the flags, given the number of rows.
        next_obs: Like `obs`, or None if the next row's observation has to serve.
        extras: Any other members by path. Those that are no per-step arrays are left out later.
        may_hold_final: `obs` may have one more row, the last step's next observation.
    """

    obs: Tree
    action: Tree
    reward: Tree
    marks: Callable[[int], Marks]
    next_obs: Tree = None
    extras: Tree = field(default_factory=dict)
    may_hold_final: bool = False


@dataclass(slots=True, eq=False)
class Reader:
    """A recognised source.

    Attributes:
        format: The name of its format.
        parts: The names of its tables, in order. A source that is one table has `[""]`.
        open: Gives a context in which a function makes the table of a part's number. A table can be
            read until the next one is made.
        metadata: What the source says about itself.
    """

    format: str
    parts: Sequence[str]
    open: Callable[[], AbstractContextManager[Callable[[int], Table]]]
    metadata: dict[str, Any] = field(default_factory=dict)


@functools.cache
def _most_rows() -> int:
    """The most rows that can be indexed, at the 16 bytes of flags that each takes meanwhile."""
    return min(INDEX_LIMIT, (machine_memory() or 1 << 62) // 16)


def count_rows(tree: Tree, what: str) -> int:
    """The length that all columns of `tree` share."""
    columns: list[Column] = list(flatten(tree).values())
    if not columns:
        raise ValueError(f"expected {what}, got an empty group.")
    for column in columns:
        if not column.numeric or column.rows < 0:
            raise ValueError(f"expected {what} as rows of numbers, got {column.describe()}.")
        if column.rows > _most_rows():
            raise ValueError(f"{column.describe()} declares more rows than this machine's memory can index.")
        if column.rows != columns[0].rows:
            raise unequal(columns[0], column)
    return columns[0].rows


def unequal(one: Tree, other: Tree) -> ValueError:
    """The error for two trees of columns whose lengths disagree."""
    first, second = (next(iter(flatten(tree).values())) for tree in (one, other))
    return ValueError(f"columns of unequal length: {first.describe()} and {second.describe()}.")


def require(members: Mapping[str, Any], format: str, *keys: str) -> None:
    """Refuse members that lack one of `keys`."""
    if missing := [key for key in keys if key not in members]:
        raise ValueError(f"the {format} format needs {listing(missing)}; found {listing(members)}.")


def others(members: Mapping[str, Any], *used: str) -> dict[str, Column]:
    """The columns of all members but `used`, by path."""
    columns = flatten({key: members[key] for key in members if key not in used})
    # An export keeps extras in the group `infos`, also one that has this name itself.
    return {"infos" if path == "infos/infos" else path: column for path, column in columns.items()}


class UnreadableDataset(ValueError):
    """A source could not be read. The message begins with its name."""


class MissingDataset(FileNotFoundError, UnreadableDataset):
    """Nothing is at the path."""


@contextmanager
def blaming(name: str, part: str = "") -> Iterator[None]:
    """Turn whatever goes wrong while reading into a ValueError that names the source."""
    place = f"{name}, {part!r}" if part else name
    try:
        yield
    except (UnreadableDataset, ImportError):
        raise
    except ValueError as error:
        raise UnreadableDataset(f"{place}: {_printable(error)}") from error
    # h5py, zipfile, zlib, pyarrow and Pillow meet damage with nearly every built-in kind of error.
    except Exception as error:
        cause = f"{type(error).__name__}: {_printable(error)}"
        raise UnreadableDataset(f"{place}: damaged, cut off or unreadable ({cause}).") from error


def _printable(error: Exception) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(error)[:2000])


def check_file(path: Path) -> bytes:
    """Refuse what cannot be a data file, and give the first bytes of one that can."""
    if not path.is_file():
        raise ValueError(f"{path.name!r} is not a regular file.")
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise ValueError(f"{path.name!r} is empty (0 bytes).")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path.name!r} is a Git LFS pointer, not the data. Run `git lfs pull` to fetch it.")
    return head
