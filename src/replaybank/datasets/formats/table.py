"""What a format's module hands over: tables of unread arrays, and the flags as the file has them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.memory import machine_memory
from replaybank.core.records import Tree
from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.findings import Finding
from replaybank.datasets.formats.cameras import Camera
from replaybank.datasets.trees import flatten


@dataclass(slots=True, eq=False)
class StoredFlags:
    """The flags of a table's rows, each `bool[rows]`.

    Attributes:
        end: Where the file marks the ends of episodes apart from the flags. Flags then count only on
            those rows. None where every flag ends an episode.
        final_only: The row is no step: it holds only the final observation of the step before.
        goes_on: The next row holds this one's next observation, even if this one is flagged.
        continues: The next table goes on where this one stops, so the last row need not end an episode.
        lacks_next_obs: The row's stored next observation only stands in for an unknown one.
        may_be_limits: The terminations are flags that time limits set too, such as Gym's `done`.
    """

    terminated: np.ndarray
    truncated: np.ndarray
    end: np.ndarray | None = None
    final_only: np.ndarray | None = None
    goes_on: np.ndarray | None = None
    continues: bool = False
    lacks_next_obs: np.ndarray | None = None
    may_be_limits: bool = False

    @classmethod
    def of_episodes(cls, terminated: np.ndarray, end: np.ndarray | None = None, **more: Any) -> Self:
        """The flags of episodes that stop at `end`, or at the last row. Those that do not terminate are truncated."""
        end = last_row(len(terminated)) if end is None else end
        return cls(terminated, end & ~terminated, end, **more)

    @classmethod
    def from_next_rows(cls, terminated: np.ndarray, end: np.ndarray) -> Self:
        """For a file that has each step's flags in the row after it, so that an episode's last row is no step."""
        return cls.of_episodes(terminated[1:], end[1:], final_only=end[:-1])


@dataclass(slots=True, eq=False)
class Table:
    """A file's rows, or one episode's: row t has an observation, the action chosen on it and its reward.

    Attributes:
        obs: A tree of unread arrays.
        action: A tree of unread arrays, whose length is the table's.
        reward: An array, or None if no rewards are stored.
        read_stored_flags: Reads the flags, given the number of rows.
        next_obs: Like `obs`, or None if the next row's observation has to serve.
        extras: Any other members by path. Those that are no per-step arrays are left out later.
        may_hold_final: `obs` may have one more row, the last step's next observation.
    """

    obs: Tree
    action: Tree
    reward: Tree
    read_stored_flags: Callable[[int], StoredFlags]
    next_obs: Tree = None
    extras: Tree = field(default_factory=dict)
    may_hold_final: bool = False

    def flagged(self) -> np.ndarray:
        """`bool[rows]`: the row is terminated or truncated."""
        stored = self.read_stored_flags(count_rows(self.action, "actions"))
        return np.asarray(stored.terminated | stored.truncated)

    def check_length(self, what: str, declared: Any) -> Self:
        """Refuse an episode that is not as long as any metadata declares. Some writers count the final observation."""
        steps = count_rows(self.action, "actions")
        if isinstance(declared, int | float) and declared - steps not in (0, 1):
            raise DamagedFile(f"holds {steps:,} steps, but its {what} is {declared:,.0f}.")
        return self


@dataclass(slots=True, eq=False)
class TableSet:
    """All tables of a source whose format has been recognised.

    Attributes:
        parts: The names of its tables, in order. A source that is one table has `[""]`.
        open: Gives a context in which a function makes the table of a part's number. A table can be
            read until the next one is made.
        metadata: What the source says about itself.
        keeps_last_row: The default of `last_row` is `"keep"`, since the last action is a training target.
        marks_success: Its terminations say that the task succeeded, and so are never time limits.
        has_video: Reading it is mostly decoding, which other work can overlap.
        numbers: The source's own number of each part, rising, if each is an episode. `episodes=` then
            chooses among the parts, and the others are never opened.
        damage: Sentences on what is lost that belongs to no one part. A damaged part raises `DamagedFile`.
        fps: Rows a second, if the source says.
        tasks: The text of each task, by its index.
        doubt: For a buffer, what its dataset left in doubt about the episodes' ends.
        excluded: For a buffer that can exclude steps, `bool[rows]`: the row's step is excluded.
        notes: What the report has to say of how the source was read.
        path: The source's absolute path, if it is a file or a folder.
        cameras: By an array's name, a quicker way to any of its rows than through a table.
        files: Set if any row of an observation can be read without the rows before it. Given a part's name, an
            array's name, a start and a stop, it gives the files that hold those rows.
    """

    format: str
    parts: Sequence[str]
    open: Callable[[], AbstractContextManager[Callable[[int], Table]]]
    metadata: dict[str, Any] = field(default_factory=dict)
    keeps_last_row: bool = False
    marks_success: bool = False
    has_video: bool = False
    numbers: Sequence[int] | None = None
    damage: Sequence[str] = ()
    fps: float | None = None
    tasks: dict[int, str] = field(default_factory=dict)
    doubt: str | None = None
    excluded: np.ndarray | None = None
    notes: list[Finding] = field(default_factory=list)
    path: str | None = None
    cameras: Mapping[str, Camera] = field(default_factory=dict)
    files: Callable[[str, str, int, int], Sequence[str]] | None = None


@functools.cache
def _most_rows() -> int:
    """The most rows that can be indexed, at the 16 bytes of flags that each takes meanwhile."""
    return min(INDEX_LIMIT, (machine_memory() or 1 << 62) // 16)


def count_rows(tree: Tree, what: str) -> int:
    """The length that all arrays of `tree` share."""
    arrays: list[LazyArray] = list(flatten(tree).values())
    if not arrays:
        raise ValueError(f"expected {what}, got an empty group.")
    for array in arrays:
        if array.objection:
            way_out = " Or leave it out with omit= or keys= instead." if what == "observations" else ""
            raise ValueError(f"{array.name!r} cannot be read: {array.objection}.{way_out}")
        if not array.numeric or array.rows < 0:
            raise ValueError(f"expected {what} as rows of numbers, got {array.describe()}.")
        if array.rows > _most_rows():
            raise ValueError(f"{array.describe()} declares more rows than this machine's memory can index.")
        if array.rows != arrays[0].rows:
            raise unequal(arrays[0], array)
    return arrays[0].rows


def last_row(rows: int) -> np.ndarray:
    """The ends of a table that is one episode."""
    return np.arange(rows) == rows - 1


def unequal(one: Tree, other: Tree) -> DamagedFile:
    """The error for two trees of unread arrays whose lengths disagree."""
    first, second = (next(iter(flatten(tree).values())) for tree in (one, other))
    return DamagedFile(f"columns of unequal length: {first.describe()} and {second.describe()}.")


def wrong_total(what: str, declared: Any, lengths: Sequence[Any]) -> list[Finding]:
    """A finding if the episodes' declared lengths do not come to the declared total."""
    are_numbers = all(isinstance(number, int | float) for number in (declared, *lengths))
    if not are_numbers or declared == sum(lengths):
        return []
    message = f"The episodes come to {sum(lengths):,.0f}, but the metadata's {what} is {declared:,.0f}."
    remedy = "If none were removed or added on purpose, fetch the dataset again."
    return [Finding(kind="wrong_total", count=1, message=message, remedy=remedy)]
