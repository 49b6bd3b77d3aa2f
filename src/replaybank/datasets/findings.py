"""One entry of a dataset's report."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that was dropped from a dataset or looks wrong. `dataclasses.asdict` gives plain JSON.

    Attributes:
        kind: A stable name, such as `"time_limit_terminals"`.
        suspicious: True if it may hurt learning; False if it only tells what the reader did.
        count: How many rows it concerns, or elements for a constant field.
        message: What was found.
        remedy: What to do about it, if anything.
        options: The options of `read` that carry the remedy out, if any do.
        row: An example row, counted within `part`.
        part: The episode's group, folder or file that holds `row`, or "" in a flat file.
        episode: The source's own number of the episode that holds `row`, as `episodes=` takes it on a path.
        field: The path of the field concerned.
    """

    kind: str
    suspicious: bool = True
    count: int
    message: str
    remedy: str = ""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    row: int | None = None
    part: str = ""
    episode: int | None = None
    field: str | None = None

    def __str__(self) -> str:
        return " ".join(
            filter(None, [self.message, example_of(self.row, self.part, self.episode), self.remedy])
        )


def example_of(row: int | None, part: str, episode: int | None) -> str:
    """The sentence that says where a finding's example is, or "" if it has none."""
    place = f" of {part!r}" if part else "" if episode is None else f", in episode {episode}"
    return "" if row is None else f"Example: row {row}{place}."


def note(kind: str, message: str, remedy: str = "", count: int = 1, **options: Any) -> Finding:
    """A finding that only tells what the reader did. `options` are those that carry its remedy out."""
    return Finding(kind=kind, suspicious=False, count=count, message=message, remedy=remedy, options=options)


def on_rows(kind: str, rows: np.ndarray, message: str, remedy: str = "", **more: Any) -> Finding:
    """A finding whose message ends in a count of rows. Its example is a row of the whole source."""
    example = int(rows[0]) if len(rows) else None
    text = f"{message}: {len(rows):,}."
    return Finding(kind=kind, count=len(rows), row=example, message=text, remedy=remedy, **more)
