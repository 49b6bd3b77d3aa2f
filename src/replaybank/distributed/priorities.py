"""Priority updates on their way to the shards."""

import threading
from collections import deque

from replaybank.distributed.remote import Call, Remote, results, send_all

_UNDER_WAY = 4  # An update waits while each shard has about this many that it has not acknowledged.


class Priorities:
    """Sends updates without waiting, and tells every shard of the largest priority, which new steps get."""

    def __init__(self, shards: list[Remote]) -> None:
        self._shards, self._lock = shards, threading.RLock()
        self._updates: deque[Call] = deque()
        self._announcements: list[Call] = []
        self.largest = 1.0

    def send(self, calls: list[Call]) -> None:
        with self._lock:
            self._await_replies(_UNDER_WAY * len(self._shards))
            # One operation, so an interrupt queues the update for all shards or for none. What it leaves
            # unsent goes out with the next update or flush.
            self._updates.extend(calls)
            send_all(self._updates)

    def note_largest(self, largest: float) -> None:
        """Take in the largest priority of one shard."""
        if largest > self.largest:
            with self._lock:
                largest = max(largest, self.largest)
                if len(self._shards) > 1:
                    self._announcements = [Call(shard, "learn_largest", largest) for shard in self._shards]
                    send_all(self._announcements)
                self.largest = largest

    def _await_replies(self, most_left: int) -> None:
        while len(self._updates) > most_left:
            call = self._updates[0]
            try:
                largest = call.result()
            except Exception as error:
                if call.refused:
                    self._updates.popleft()
                    error.add_note(
                        "A shard refused an earlier update_priorities. Repeat the call that raised this."
                    )
                raise
            self.note_largest(largest)
            self._updates.popleft()

    def flush(self) -> None:
        with self._lock:
            self._await_replies(0)
            results(self._announcements)
            self._announcements = []
