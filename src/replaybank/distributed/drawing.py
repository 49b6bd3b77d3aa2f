"""Drawing across shards, ahead of need."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replaybank.core.errors import NotEnoughData
from replaybank.distributed import queries
from replaybank.distributed.blueprint import Blueprint
from replaybank.distributed.limiter import Allowance
from replaybank.distributed.priorities import Priorities
from replaybank.distributed.queries import Query, Rows
from replaybank.distributed.remote import Call, Remote, results

AHEAD_BYTES = 1 << 26
"""Fewer batches are drawn ahead if they would be larger than this, but at least one."""
FRESH_SECONDS = 2.0
"""A batch that was ordered longer ago is dropped."""

_KINDS_OF_CALL = 4
_POLL_SECONDS = 0.02


class _Order:
    """Some batches, asked of the shards. Each row's shard is drawn by itself, so any slice is a fair sample."""

    def __init__(self, source: np.ndarray, calls: list[Call]) -> None:
        self.source, self.calls, self.left = source, calls, len(source)
        self.expires = time.monotonic() + FRESH_SECONDS
        self.batches: Iterator[tuple[list[Rows], list[np.ndarray]]] | None = None

    def split(self, replies: list[Any]) -> Iterator[tuple[list[Rows], list[np.ndarray]]]:
        taken = [0] * len(replies)
        for source in self.source:
            parts, seats = [], queries.seats_of(source, len(replies))
            for shard, where in seats.items():
                leaves, masses = replies[shard]
                rows = slice(taken[shard], taken[shard] + len(where))
                parts.append(Rows([leaf[rows] for leaf in leaves], None if masses is None else masses[rows]))
                taken[shard] = rows.stop
            yield parts, list(seats.values())


class _Line:
    """The orders for calls with the same arguments, and what the shards last said of themselves."""

    def __init__(self, plan: Blueprint, query: Query, batch_size: int) -> None:
        self.query, self.batch_size = query, batch_size
        self.structure = queries.structure(plan, query)
        self.orders: deque[_Order] = deque()
        self.size, self.log_masses = 0, np.empty(0)
        self.ahead = 0  # Until the call is repeated: arguments that change every time would waste all orders.


class Drawer:
    """A client's sampling. `wait_for` is the size that a draw waits for, or None if it never waits."""

    def __init__(
        self,
        plan: Blueprint,
        shards: list[Remote],
        prefetch: int,
        wait_for: int | None,
        allowance: Allowance,
        priorities: Priorities,
        seed: Any,
    ) -> None:
        self._plan, self._shards, self._prefetch, self._wait_for = plan, shards, prefetch, wait_for
        self._allowance, self._priorities = allowance, priorities
        self._random, self._lock = np.random.default_rng(seed), threading.Lock()
        self._lines: deque[_Line] = deque(maxlen=_KINDS_OF_CALL)

    def forget(self) -> None:
        """Drop what was drawn ahead."""
        self._lines = deque(maxlen=_KINDS_OF_CALL)

    def survey(self, query: Query) -> tuple[int, np.ndarray]:
        """Return the service's size, and the log of each shard's mass."""
        return self._digest(results(self._ask(query, [0] * len(self._shards))))

    def _ask(self, query: Query, counts: list[int]) -> list[Call]:
        largest = self._priorities.largest
        return [
            Call(shard, "draw", query, count, largest)
            for shard, count in zip(self._shards, counts, strict=True)
        ]

    def _digest(self, replies: list[Any]) -> tuple[int, np.ndarray]:
        sizes, log_masses, largest, _ = zip(*replies, strict=True)
        self._priorities.note(max(largest))
        return sum(sizes), np.array(log_masses)

    def sample(self, batch_size: int, query: Query, beta: float | None, nudge: Callable[[], object]) -> Any:
        """Return the next batch. `nudge` is called before any wait for writers."""
        began = time.monotonic()  # All waits share one timeout, that for another thread's call too.
        with self._lock:
            lines = self._lines
            line = next((x for x in lines if x.batch_size == batch_size and x.query == query), None)
            repeated = line is not None
            if line is None:
                lines.append(line := _Line(self._plan, query, batch_size))
            if not line.orders and self._allowance.left < batch_size:
                # Leave taken before there is data would put the writers ahead.
                self._await_data(line, nudge, began)
            self._allowance.secure(batch_size, nudge, began)
            parts, seats = self._next(line, nudge, began)
            self._allowance.left -= batch_size
            if repeated and self._prefetch:
                if not line.ahead:
                    nbytes = sum(leaf.nbytes for part in parts for leaf in part.leaves)
                    line.ahead = max(1, min(self._prefetch, AHEAD_BYTES // nbytes))
                # Half at a time: one order is on its way while the other is used, and calls are few.
                batches = max(1, line.ahead // 2)
                while self._ready(line) and sum(order.left for order in line.orders) + batches <= line.ahead:
                    self._order(line, batches)
        return queries.join(line.structure, parts, seats, (batch_size,), beta)

    def _ready(self, line: _Line) -> bool:
        return line.size >= (self._wait_for or 1) and line.log_masses.max() > -math.inf

    def _await_data(self, line: _Line, nudge: Callable[[], object], began: float) -> None:
        timeout = self._allowance.patience
        deadline = began + timeout
        while True:
            nudge()
            line.size, line.log_masses = self.survey(line.query)
            if self._ready(line):
                return
            length, boundaries = line.query[:2]
            what = "step" if length is None else f"start of a {boundaries!r} window of {length}"
            if self._wait_for is None:
                raise NotEnoughData(
                    f"sample: expected a stored {what} that can be drawn, got none among {line.size} steps. "
                    "Wait for can_sample(), or give the service a RateLimiter."
                )
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"sample: waited {timeout:g} s for {self._wait_for} steps and a {what} that can be drawn, "
                    f"and there are {line.size} steps. Call again, or raise timeout=."
                )
            time.sleep(_POLL_SECONDS)

    def _order(self, line: _Line, batches: int) -> None:
        totals = np.cumsum(np.exp(line.log_masses - line.log_masses.max()))
        source = np.searchsorted(
            totals / totals[-1], self._random.random((batches, line.batch_size)), "right"
        )
        counts = np.bincount(source.ravel(), minlength=len(totals)).tolist()
        line.orders.append(_Order(source, self._ask(line.query, counts)))

    def _next(
        self, line: _Line, nudge: Callable[[], object], began: float
    ) -> tuple[list[Rows], list[np.ndarray]]:
        while True:
            if line.orders and line.orders[0].expires < time.monotonic():
                line.orders.clear()
            if not line.orders:
                self._await_data(line, nudge, began)
                self._order(line, 1)
            order = line.orders[0]
            if order.batches is None:
                try:
                    replies = results(order.calls)
                except Exception:
                    line.orders.clear()
                    raise
                line.size, line.log_masses = self._digest(replies)
                rows = [reply[-1] for reply in replies]
                asked = np.bincount(order.source.ravel(), minlength=len(rows))
                if not self._ready(line) or any(
                    n and part is None for n, part in zip(asked, rows, strict=True)
                ):
                    line.orders.clear()  # A shard has lost its data since it last answered.
                    continue
                order.batches = order.split(rows)
            order.left -= 1
            if not order.left:
                line.orders.popleft()
            return next(order.batches)
