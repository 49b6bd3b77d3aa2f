"""Priority updates on their way to the shards."""

import threading
from collections import deque

import numpy as np

from replaybank.distributed.remote import Call, Remote, results

_UNDER_WAY = 4  # For each shard.


class Priorities:
    """Sends updates without waiting, and tells every shard of the largest priority, which new steps get."""

    def __init__(self, shards: list[Remote]) -> None:
        self._shards, self._lock = shards, threading.RLock()
        self._calls: deque[Call] = deque()
        self._news: list[Call] = []
        self.largest = 1.0

    def send(self, ids: np.ndarray, values: np.ndarray, seats: dict[int, np.ndarray]) -> None:
        with self._lock:
            self._settle(_UNDER_WAY * len(self._shards))
            for shard, where in seats.items():
                self._calls.append(Call(self._shards[shard], "update_priorities", ids[where], values[where]))

    def note(self, largest: float) -> None:
        """Take in the largest priority of one shard."""
        if largest > self.largest:
            with self._lock:
                self.largest = max(largest, self.largest)
                if len(self._shards) > 1:
                    self._news = [Call(shard, "learn_largest", self.largest) for shard in self._shards]

    def _settle(self, leave: int) -> None:
        while len(self._calls) > leave:
            try:
                largest = self._calls[0].result()
            except ConnectionError:
                raise
            except Exception as error:
                self._calls.popleft()
                error.add_note(
                    "A shard refused an earlier update_priorities. Repeat the call that raised this."
                )
                raise
            self._calls.popleft()
            self.note(largest)

    def flush(self) -> None:
        with self._lock:
            self._settle(0)
            results(self._news)
            self._news = []
