"""Keeping writers and samplers in step."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from replaybank.core.arguments import real_number, whole_number
from replaybank.core.options import set_frozen
from replaybank.distributed.remote import Call, Remote, ask_all

_RECOUNT_SECONDS = 1.0
_ADVANCE_OF_TOLERANCE = 0.25
"""The share of the tolerance that all writers together, and each sampling client, may take ahead of need."""
_ADVANCE_OF_PAST = 1 / 32
"""The share of its credit so far that a client may take ahead of need. What it never uses is lost."""


@dataclass(frozen=True)
class RateLimiter:
    """Makes `sample` wait for data, and holds the ratio of samples to inserts over the whole service.

    Clients reserve their turns in advance. So the counts can be off by a further quarter of the tolerance for the
    writers and for each sampling client, and with many short-lived clients the ratio by up to 3%. A small tolerance
    costs a round trip for each call. A call that Ctrl-C interrupts may be miscounted.

    Attributes:
        min_size: `sample` waits until this many steps are stored. Until then writes never wait, and earn
            no samples.
        samples_per_insert: How many rows (items, transitions or windows) are sampled for each step written
            after that. With None, only `min_size` applies.
        tolerance: How many samples either side may be ahead before it waits. Reverb's `error_buffer`.
    """

    min_size: int = 1
    samples_per_insert: float | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        set_frozen(self, min_size=whole_number("min_size", self.min_size))
        if (self.samples_per_insert is None) != (self.tolerance is None):
            raise ValueError(
                "RateLimiter: expected samples_per_insert and tolerance together, got one of them. "
                "Ten batches make a good tolerance."
            )
        if self.samples_per_insert is not None:
            set_frozen(
                self,
                samples_per_insert=real_number("samples_per_insert", self.samples_per_insert, 1e-9),
                tolerance=real_number("tolerance", self.tolerance),
            )


class Gate:
    """The rate limiter's actor, which grants credit: the right to write some steps or to sample some rows.

    Calls wait here, never in a shard. The side that is not ahead always passes, however large its call, so
    writers and samplers never wait for each other at once.
    """

    def __init__(self, limiter: RateLimiter, writers: int) -> None:
        assert limiter.samples_per_insert is not None and limiter.tolerance is not None
        self._rate, self._tolerance = limiter.samples_per_insert, limiter.tolerance
        self._min_size, self._writers = limiter.min_size, writers
        self._balance = 0.0  # Samples earned and not yet taken.
        self._missing: int | None = None  # Steps short of `min_size`.
        self._changed = asyncio.Event()

    async def recount(self, size: int) -> None:
        """Take note of the shards' size, which a preload, a `clear` or a restart may have changed."""
        self._missing = max(0, self._min_size - size)

    def _grant_inserts(self, count: int, spare: int) -> int:
        missing = self._missing or 0
        room = missing + max(0, math.floor((self._tolerance - self._balance) / self._rate))
        if count > room and self._balance > 0:
            return 0
        spare = min(spare, int(_ADVANCE_OF_TOLERANCE * self._tolerance / self._rate / self._writers))
        granted = max(count, min(room, count + spare))
        self._balance += max(0, granted - missing) * self._rate
        self._missing = max(0, missing - granted)
        return granted

    def _grant_samples(self, count: int, spare: int) -> int:
        room = math.floor(self._tolerance + self._balance)
        if count > room and self._balance < 0:
            return 0
        spare = min(spare, int(_ADVANCE_OF_TOLERANCE * self._tolerance))
        granted = max(count, min(room, count + spare) // count * count)
        self._balance -= granted
        return granted

    async def take(self, inserting: bool, count: int, spare: int, seconds: float) -> int | None:
        """Wait for credit for `count` steps or rows, and up to `spare` more, and return the amount.

        Returns 0 if there is none within `seconds`, and None if the gate has restarted and needs a `recount`.
        """
        if self._missing is None:
            return None
        deadline = time.monotonic() + seconds
        while not (granted := (self._grant_inserts if inserting else self._grant_samples)(count, spare)):
            if (left := deadline - time.monotonic()) <= 0:
                return 0
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._changed.wait()
        self._changed.set()
        self._changed = asyncio.Event()
        return granted


def recount(gate: Remote | None, shards: list[Remote]) -> None:
    if gate is not None:
        gate.ask("recount", sum(ask_all(shards, "count", "size")))


class Allowance:
    """A client's credit for writing or for sampling, fetched from the gate as it runs out."""

    def __init__(self, gate: Remote | None, shards: list[Remote], inserting: bool) -> None:
        self._gate, self._shards, self._inserting = gate, shards, inserting
        self.left: float = math.inf if gate is None else 0
        self.patience, self._granted = shards[0].timeout, 0

    def secure(self, count: int, before_waiting: Callable[[], object], began: float) -> None:
        """Make `left` cover `count`, for a call that `began` then. The caller subtracts what it uses."""
        if self._gate is None or self.left >= count:
            return
        need, seconds, deadline = int(count - self.left), 0.0, began + self.patience
        while True:
            spare = int(_ADVANCE_OF_PAST * self._granted)
            call = Call(self._gate, "take", self._inserting, need, spare, seconds)
            if granted := call.result(time.monotonic() + seconds + self._gate.timeout):
                self.left += granted
                self._granted += granted
                return
            before_waiting()
            # If a restart has emptied the shards, samplers wait for `min_size` steps and writers for samples.
            # A recount lets the writers through.
            if granted is None or (self._inserting and seconds):
                recount(self._gate, self._shards)
            seconds = max(0.0, min(deadline - time.monotonic(), _RECOUNT_SECONDS))
            if granted is not None and not seconds:
                what, other = ("write", "samples") if self._inserting else ("sample", "writes")
                raise TimeoutError(
                    f"The rate limiter held this {what} for {self.patience:g} s, waiting for more {other}. "
                    "Nothing was changed: call again, or raise timeout=."
                )
