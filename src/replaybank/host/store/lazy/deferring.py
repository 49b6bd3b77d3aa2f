"""Putting a read's decoding off until the lock is free, and all of its frames are known."""

from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Decode = Callable[[list[Any]], None]
"""Fills the arrays of some requests."""


class _Scope(NamedTuple):
    requests: dict[Decode, list[Any]]
    includes_inner: bool


_SCOPE: ContextVar[_Scope | None] = ContextVar("replaybank_decoding", default=None)


def decoding_after(read: Callable[..., T], *args: Any, includes_inner: bool = False) -> T:
    """Call `read`, which must not look at the lazy frames that it gets. Then fill their arrays.

    A call inside this one, as from a user's `reward_fn`, fills its own arrays unless this one `includes_inner` calls.
    """
    outer = _SCOPE.get()
    is_included = outer is not None and outer.includes_inner
    requests = outer.requests if outer is not None and is_included else defaultdict(list)
    # In a context of its own, so that not even Ctrl-C can leave the scope open for later reads.
    context = copy_context()
    context.run(_SCOPE.set, _Scope(requests, includes_inner))
    result = context.run(read, *args)
    if not is_included:
        for decode, wanted in requests.items():
            decode(wanted)
    return result


def request(decode: Decode, wanted: list[Any]) -> None:
    """Call `decode` at the end of `decoding_after`, or now if this is outside it."""
    if (scope := _SCOPE.get()) is None:
        decode(wanted)
    else:
        scope.requests[decode] += wanted
