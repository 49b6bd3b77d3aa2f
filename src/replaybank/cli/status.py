"""Exit statuses."""

from enum import IntEnum


class Status(IntEnum):
    OK = 0
    FOUND = 1
    """`audit` found something suspicious, or `verify` found damage."""
    USAGE = 2
    FAILED = 3
    """The input could not be read, or the output could not be written."""
    INTERRUPTED = 130
    PIPE_CLOSED = 141
