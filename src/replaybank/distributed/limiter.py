"""Keeping writers and samplers in step."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayError

from replaybank.core.arguments import real_number, whole_number
from replaybank.core.options import settle
from replaybank.distributed.remote import Call, Remote

_RECOUNT_SECONDS = 1.0
_ADVANCE = 0.25
"""The share of the tolerance that all writers together, and each sampling client, may take ahead of need."""


@dataclass(frozen=True)
class RateLimiter:
    """Makes `sample` wait for data, and holds the ratio of samples to inserts over the whole service.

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
        settle(self, min_size=whole_number("min_size", self.min_size))
        if (self.samples_per_insert is None) != (self.tolerance is None):
            raise ValueError(
                "RateLimiter: expected samples_per_insert and tolerance together, got one of them. "
                "Ten batches make a good tolerance."
            )
        if self.samples_per_insert is not None:
            settle(
                self,
                samples_per_insert=real_number("samples_per_insert", self.samples_per_insert, 1e-9),
                tolerance=real_number("tolerance", self.tolerance),
            )


class Gate:
    """The actor that keeps the balance. Calls wait here, never in a shard.

    The side that is not ahead always passes, however large its call, so both can never wait at once.
    """

    def __init__(self, limiter: RateLimiter, writers: int, shards: list[Any]) -> None:
        assert limiter.samples_per_insert is not None and limiter.tolerance is not None
        self._min_size, self._rate, self._tolerance = (
            limiter.min_size,
            limiter.samples_per_insert,
            limiter.tolerance,
        )
        self._writers, self._shards = writers, shards
        self._balance = 0.0  # Samples earned and not yet taken.
        self._missing: int | None = None  # Steps short of `min_size`.
        self._changed = asyncio.Event()

    async def _recount(self) -> None:
        """Ask the shards, which may have been preloaded, cleared or restarted."""
        with suppress(RayError, TimeoutError):
            sizes = asyncio.gather(*(shard.size.remote() for shard in self._shards))
            self._missing = max(0, self._min_size - sum(await asyncio.wait_for(sizes, _RECOUNT_SECONDS)))

    def _grant_inserts(self, count: int) -> int:
        missing = self._min_size if self._missing is None else self._missing
        room = missing + max(0, math.floor((self._tolerance - self._balance) / self._rate))
        if count > room and self._balance > 0:
            return 0
        granted = max(count, min(room, count + int(_ADVANCE * self._tolerance / self._rate / self._writers)))
        self._balance += max(0, granted - missing) * self._rate
        self._missing = max(0, missing - granted)
        return granted

    def _grant_samples(self, count: int) -> int:
        room = math.floor(self._tolerance + self._balance)
        if count > room and self._balance < 0:
            return 0
        granted = max(count, min(room, count + int(_ADVANCE * self._tolerance)) // count * count)
        self._balance -= granted
        return granted

    async def take(self, inserting: bool, count: int, seconds: float) -> int:
        """Return leave for `count` inserts or samples, and perhaps more; or 0 after `seconds`."""
        if self._missing is None:
            await self._recount()
        deadline = time.monotonic() + seconds
        while not (granted := (self._grant_inserts if inserting else self._grant_samples)(count)):
            if (left := deadline - time.monotonic()) <= 0:
                return 0
            try:
                async with asyncio.timeout(min(left, _RECOUNT_SECONDS)):
                    await self._changed.wait()
            except TimeoutError:
                if inserting:
                    await self._recount()
        self._changed.set()
        self._changed = asyncio.Event()
        return granted

    async def recount(self) -> None:
        await self._recount()


class Allowance:
    """A client's leave to insert or to sample, fetched from the gate as it runs out."""

    def __init__(self, gate: Remote | None, inserting: bool) -> None:
        self._gate, self._inserting = gate, inserting
        self.left: float = math.inf if gate is None else 0

    def secure(self, count: int, before_waiting: Callable[[], object]) -> None:
        """Make sure that `left` covers `count`. The caller subtracts what it uses."""
        if self._gate is None or self.left >= count:
            return
        need, timeout = int(count - self.left), self._gate.timeout
        granted = self._gate.ask("take", self._inserting, need, 0.0)
        if not granted:
            before_waiting()
            call = Call(self._gate, "take", self._inserting, need, timeout)
            granted = call.result(time.monotonic() + timeout + 5 * _RECOUNT_SECONDS)
        if not granted:
            what, other = ("write", "samples") if self._inserting else ("sample", "writes")
            raise TimeoutError(
                f"The rate limiter held this {what} for {timeout:g} s, waiting for more {other}. "
                "Nothing was changed: call again, or raise timeout=."
            )
        self.left += granted
