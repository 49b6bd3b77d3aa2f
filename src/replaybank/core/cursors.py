"""A reader's place in a buffer, for `unread`."""

from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias, get_args

from replaybank.core.arguments import one_of, whole_number
from replaybank.core.hints import ArrayT
from replaybank.core.leaves import array_type
from replaybank.core.records import Record, pytree

At: TypeAlias = Literal["oldest", "newest"]


@pytree
@dataclass(slots=True, eq=False)
class Cursor(Record, Generic[ArrayT]):
    """How far one reader has got in each env. Get it from `buffer.cursor()`, and keep the one that `unread` returns.

    It is a pytree of arrays and no part of the buffer, so save it beside a checkpoint.

    Attributes:
        skipped: A scalar: how many steps of all envs were overwritten or cleared before they were read, as of the
            last `unread`.
    """

    # The first three fields are internal, but saved cursors hold their names, so do not rename them.
    start: ArrayT  # `[env]` ids: where each env's next window begins, if that step is still stored.
    overlap: ArrayT  # `[env]`, int32: how many steps from `start` on have been read already.
    turn: ArrayT  # A scalar, int32: the env that is asked first.
    skipped: ArrayT


def skips_stored(at: Any) -> bool:
    return one_of("at", at, get_args(At)) == "newest"


def check_cursor(cursor: Any, envs: int) -> None:
    """Refuse what is not a cursor of a buffer with this many envs. Only shapes are looked at."""
    if not isinstance(cursor, Cursor):
        raise TypeError(
            f"cursor: expected what buffer.cursor() or unread() returned, got a {type(cursor).__name__}."
        )
    start = tuple(getattr(cursor.start, "shape", ()))
    if len(start) == 2 and start[0] != envs:
        raise ValueError(
            f"cursor: expected one for this buffer's {envs} envs, got one for {start[0]}. "
            "Make it with this buffer's cursor()."
        )
    for name, wanted in (("start", (envs, 2)), ("overlap", (envs,)), ("turn", ()), ("skipped", ())):
        leaf = getattr(cursor, name)
        if (shape := tuple(getattr(leaf, "shape", ()))) != wanted:
            came = array_type(getattr(leaf, "dtype", type(leaf).__name__), shape)
            raise ValueError(f"cursor.{name}: expected integers of shape {list(wanted)}, got {came}.")


def checked_overlap(overlap: Any, length: int) -> int:
    overlap = whole_number("overlap", overlap, 0)
    if overlap >= length:
        raise ValueError(
            f"overlap: expected less than the length, {length}, got {overlap}. Each window must bring a new step."
        )
    return overlap
