"""The library's own exception, and the message for a missing extra."""

from collections.abc import Iterator
from contextlib import contextmanager


class NotEnoughData(ValueError):
    """A host buffer was asked for a sample and holds nothing that the call could draw."""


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
