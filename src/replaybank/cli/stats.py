"""`stats`: a dataset's statistics, as a table or as LeRobot's `stats.json`."""

from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from replaybank.cli import terminal
from replaybank.datasets.lerobot_stats import QUANTILES

_MOST_LINES = 64
"""A field with more elements is cut short in the table."""


def levels(ctx: click.Context, param: click.Parameter, value: str | None) -> Sequence[float]:
    """Parse `0.01,0.99`."""
    if value is None:
        return QUANTILES
    try:
        found = [] if value == "none" else [float(word) for word in value.split(",")]
    except ValueError:
        found = [np.nan]
    if not all(0 <= level <= 1 for level in found):
        raise click.BadParameter(f"expected numbers from 0 to 1 such as 0.01,0.99, or none, got {value!r}.")
    return found


def show(facts: dict[str, Any]) -> None:
    for name, entry in facts.items():
        columns = {key: np.ravel(values) for key, values in entry.items() if key != "count"}
        size = len(columns["mean"])
        terminal.say(f"{name} (count {entry['count'][0]:,})", "bold")
        rows = [[at, *(f"{each[at]:.5g}" for each in columns.values())] for at in range(size)[:_MOST_LINES]]
        terminal.table([["", *columns], *rows], right=range(len(columns) + 1), header=True)
        if size > _MOST_LINES:
            terminal.say(f"and {size - _MOST_LINES:,} more elements, which --json gives", indent=2)
