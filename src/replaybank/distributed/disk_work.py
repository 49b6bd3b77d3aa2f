"""A shard's work on the disk, done in order on a thread of its own, so that the shard goes on answering."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# A client that dies leaves its ticket behind. If a live client's ticket is dropped, its job merely runs again.
_TICKETS_KEPT = 4096


class DiskWork:
    """Runs one job at a time. A job is a function and its arguments, and must be safe to repeat."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "replaybank-shard")
        self._tickets: dict[str, tuple[tuple[Any, ...], Future[Any]]] = {}

    def run(self, work: Callable[..., Any], *args: Any) -> Any:
        """Wait for the job's turn and for its result."""
        return self._thread.submit(work, *args).result()

    def poll(self, ticket: str, work: Callable[..., Any], *args: Any) -> tuple[bool, Any]:
        """Queue the job if the ticket is new. Return whether it has ended and its result, or raise its error.

        Only the actor's own thread calls this.
        """
        if ticket not in self._tickets:
            job = (work, *args)
            # An equal job that has not begun will see all that this one would, so many clients share one save.
            equal = [future for each, future in self._tickets.values() if each == job]
            waiting = [future for future in equal if not (future.running() or future.done())]
            self._tickets[ticket] = job, waiting[0] if waiting else self._thread.submit(work, *args)
            if len(self._tickets) > _TICKETS_KEPT:
                del self._tickets[next(iter(self._tickets))]
        if not self._tickets[ticket][1].done():
            return False, None
        return True, self._tickets.pop(ticket)[1].result()
