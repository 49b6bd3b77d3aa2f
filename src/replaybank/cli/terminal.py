"""All that reaches the terminal. Any text may come from a file, so none is taken as markup or as codes."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from replaybank.core.errors import printable


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit with 1, which here says that something was found.
        raise BrokenPipeError


def _console(stderr: bool) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(
    text: str = "", style: str = "", *, indent: int = 0, wrap: bool = False, stderr: bool = False
) -> None:
    """Print one line. With `wrap`, a terminal gets it broken between words; a pipe always gets it whole."""
    console = _console(stderr)
    text = printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
    if wrap and console.is_terminal:
        console.print(Padding.indent(Text(text, style), indent))
    else:
        console.print(Text(" " * indent + text, style), soft_wrap=True)


def table(rows: Iterable[Sequence[object]], *, right: Sequence[int] = (), header: bool = False) -> None:
    """Print aligned columns, those numbered in `right` to the right. No cell is ever cut short."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = (gaps[i] + cell if i in right else cell + gaps[i] for i, cell in enumerate(row))
        say("  ".join(padded).rstrip(), "bold" if header and not number else "", indent=2)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def show_json(document: dict[str, Any]) -> None:
    """Print strict JSON in ASCII. It has no NaN or infinity, so those become null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(child) for key, child in value.items()}
        if isinstance(value, list | tuple):
            return [finite(child) for child in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(document), indent=2, default=str).replace("\x7f", "\\u007f"), flush=True)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Give a `progress(done, total)` that draws a bar on stderr, if that is a terminal, until the block ends."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    columns = (bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn())
    with bars.Progress(
        bars.TextColumn(label), *columns, console=_console(True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=None)

        def advance(done: int, total: int) -> None:
            if done < bar.tasks[0].completed:  # Another pass has begun.
                bar.reset(task)
            bar.update(task, completed=done, total=total)

        yield advance
