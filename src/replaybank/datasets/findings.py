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
    field: str | None = None

    def __str__(self) -> str:
        part = f" of {self.part!r}" if self.part else ""
        example = "" if self.row is None else f" Example: row {self.row}{part}."
        return f"{self.message}{example} {self.remedy}".rstrip()


def on_rows(kind: str, rows: np.ndarray, message: str, remedy: str = "", **more: Any) -> Finding:
    """A finding whose message ends in a count of rows. Its example is a row of the whole source."""
    example = int(rows[0]) if len(rows) else None
    text = f"{message}: {len(rows):,}."
    return Finding(kind=kind, count=len(rows), row=example, message=text, remedy=remedy, **more)
