"""The errors of an unreadable source, and text from a file made safe for a message."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import ContextDecorator, contextmanager
from types import TracebackType
from typing import Any

from replaybank.core.errors import Escaped


class UnreadableDataset(Escaped, ValueError):
    """A source could not be read. The message begins with its name."""


class DamagedFile(Escaped, ValueError):
    """A file of a source is absent, cut off or at odds with the others. Episodes elsewhere may be whole."""


class NeedsOption(ValueError):
    """A source may be sound, but its content does not decide how to read it. The message says what would."""


class MissingDataset(UnreadableDataset, FileNotFoundError):
    """Nothing is at the path."""


class damage(ContextDecorator):
    """Around calls into a library that reads files: its errors of these kinds mean that the file is damaged.

    h5py and zipfile meet damage with built-in errors such as KeyError, which a fault of ours could raise
    too. So an error that our own code raised passes unchanged, whatever its kind.
    The message begins with `subject` and ends with `advice`.
    """

    def __init__(self, *kinds: type[Exception], subject: str = "", advice: str = "") -> None:
        self._kinds, self._subject, self._advice = kinds, subject, advice

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, self._kinds):
            *_, (frame, _line) = traceback.walk_tb(trace)
            if frame.f_globals.get("__name__", "").partition(".")[0] != "replaybank":
                reason = str(getattr(error, "strerror", None) or error)  # Without a code and a full path.
                cause = f"damaged or cut off ({kind.__name__}: {reason[:200]})."
                raise DamagedFile(f"{self._subject} {cause} {self._advice}".strip()) from error


@contextmanager
def errors_named(name: str, part: str = "") -> Iterator[None]:
    """Put the source's name before a refusal, or before the system's reason for not opening a file."""
    try:
        yield
    except UnreadableDataset:
        raise
    except (ValueError, OSError) as error:
        place = f"{name}, {part!r}" if part else name
        raise UnreadableDataset(f"{place}: {str(error)[:2000]}") from error


def listing(names: Iterable[Any], most: int = 20) -> str:
    """Names from a file, quoted so that they hold no terminal codes, and cut short."""
    quoted = [repr(str(name)[:80]) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more if quoted else "nothing"
