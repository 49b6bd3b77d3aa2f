"""The library's own exception, its warnings, and the message for a missing extra."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class NotEnoughData(ValueError):
    """A host buffer was asked for a sample and holds nothing that the call could draw."""


def ends_in_doubt(doubt: str) -> ValueError:
    """The refusal of a read with `gamma`, from a buffer whose dataset left its episodes' ends in doubt."""
    return ValueError(
        f"gamma: a discount needs to know how episodes ended, and this buffer's dataset left that in doubt. {doubt} "
        "from_dataset takes these options, also with this buffer as its source. Imitation needs none: use "
        "sample_chunks or sample_sequences."
    )


def printable(text: object) -> str:
    """Spell out what a terminal would obey or hide in a path or a file's text: escapes, line breaks, direction."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


class Escaped:
    """The first base of an exception whose message holds a path or a file's text."""

    def __str__(self) -> str:
        return printable(super().__str__())


def warn(message: str) -> None:
    """Give a `UserWarning` that points at the user's line, however deep in the library it arose."""
    frame, level = inspect.currentframe(), 1
    # The library's context managers run under a frame of contextlib, and `torch.compiler.disable` under one of torch.
    inside = ("replaybank", "contextlib", "torch")
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in inside:
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), stacklevel=level)


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the imports of an optional dependency, so that its absence names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs the '{extra}' extra ({error}). In a clone of replaybank, run "
            f'pip install ".[{extra}]"; elsewhere, require replaybank[{extra}].',
            name=error.name,
        ) from error
