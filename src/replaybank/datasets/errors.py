"""The errors of an unreadable source, and text from a file made safe for a message."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class UnreadableDataset(ValueError):
    """A source could not be read. The message begins with its name."""


class DamagedFile(ValueError):
    """A file of a source is absent, cut off or at odds with the others. Episodes elsewhere may be whole."""


class MissingDataset(FileNotFoundError, UnreadableDataset):
    """Nothing is at the path."""


@contextmanager
def errors_named(name: str, part: str = "") -> Iterator[None]:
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


def listing(names: Iterable[Any], most: int = 20) -> str:
    """Names from a file, quoted so that they hold no terminal codes, and cut short."""
    quoted = [repr(str(name)[:80]) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more if quoted else "nothing"
