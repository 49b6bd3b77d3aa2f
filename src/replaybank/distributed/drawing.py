"""Sampling across shards, and prefetching the batches of a call that is repeated."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import optree

from replaybank.core.errors import NotEnoughData
from replaybank.distributed import queries
from replaybank.distributed.limiter import Allowance
from replaybank.distributed.priorities import Priorities
from replaybank.distributed.queries import Query
from replaybank.distributed.remote import Call, Remote, ask_all, results, send_all
from replaybank.distributed.routes import interleaved, positions_by_shard
from replaybank.distributed.settings import Settings

AHEAD_BYTES = 1 << 26
"""Fewer batches are drawn ahead if they would be larger than this, but at least one."""
FRESH_SECONDS = 2.0
"""A batch that was ordered longer ago is dropped."""

_MOST_PIPELINES = 4
_POLL_SECONDS = 0.02


@dataclass
class _Order:
    """A request for `count` batches. `row_shards` has the shard that gives each row, batch after batch."""

    count: int
    row_shards: np.ndarray
    calls: list[Call]
    expires: float
    batches: list[list[np.ndarray]] = field(default_factory=list)  # The leaves of those not yet given out.


@dataclass
class _Pipeline:
    """The orders for calls with the same arguments, and what the shards last reported."""

    query: Query
    batch_size: int
    structure: optree.PyTreeSpec
    orders: deque[_Order] = field(default_factory=deque)
    size: int = 0
    log_masses: Any = None
    row_bytes: int = 0


@dataclass
class Drawer:
    """A client's sampling.

    Attributes:
        wait_for: The size that a draw waits for, or None if it never waits.
        nudge: Sends the client's own gathered writes. It is called before any wait for writers.
    """

    settings: Settings
    shards: list[Remote]
    prefetch: int
    wait_for: int | None
    _allowance: Allowance
    priorities: Priorities
    nudge: Callable[[], object]

    def __post_init__(self) -> None:
        self._random, self._lock = np.random.default_rng(), threading.RLock()
        self.forget()

    def forget(self) -> None:
        """Drop what was drawn ahead."""
        self._pipelines: deque[_Pipeline] = deque(maxlen=_MOST_PIPELINES)

    def reseed(self, seed: int) -> None:
        """Drop what was drawn ahead, and choose the rows' shards from a new seed."""
        with self._lock:
            self.forget()
            self._random = np.random.default_rng(seed)

    def survey(self, query: Query) -> tuple[int, np.ndarray]:
        """Return the service's size, and the log of each shard's mass."""
        self.nudge()
        return self._summarize(ask_all(self.shards, "draw", query, 0, self.priorities.largest))

    def _summarize(self, replies: list[Any]) -> tuple[int, np.ndarray]:
        sizes, log_masses, largest, _ = zip(*replies, strict=True)
        self.priorities.note_largest(max(largest))
        return sum(sizes), np.array(log_masses)

    def sample(self, batch_size: int, query: Query) -> Any:
        """Return the next batch, as `queries.weighed` takes it."""
        began = time.monotonic()  # All waits share one timeout, including the wait for the lock.
        with self._lock:
            pipelines = self._pipelines
            pipeline = next((x for x in pipelines if x.batch_size == batch_size and x.query == query), None)
            is_repeated = pipeline is not None
            if pipeline is None:
                pipeline = _Pipeline(query, batch_size, queries.structure(self.settings, query))
                pipelines.append(pipeline)
            if not pipeline.orders and self._allowance.left < batch_size:
                # Wait for data first: credit taken before then would count as samples that were drawn.
                self._await_data(pipeline, began)
            self._allowance.secure(batch_size, self.nudge, began)
            leaves = self._next(pipeline, began)
            self._allowance.left -= batch_size
            # Batches for arguments that change every time would never be used.
            if is_repeated and self.prefetch:
                self._order_ahead(pipeline)
        return pipeline.structure.unflatten(leaves)

    def _ready(self, pipeline: _Pipeline) -> bool:
        return pipeline.size >= (self.wait_for or 1) and pipeline.log_masses.max() > -math.inf

    def _await_data(self, pipeline: _Pipeline, began: float) -> None:
        timeout, what = self._allowance.patience, pipeline.query.wanted
        while True:
            pipeline.size, pipeline.log_masses = self.survey(pipeline.query)
            if self._ready(pipeline):
                return
            if self.wait_for is None:
                raise NotEnoughData(
                    f"sample: expected a stored {what} that can be drawn, got none among {pipeline.size} steps. "
                    "Wait for can_sample(), or give the service a RateLimiter."
                )
            if time.monotonic() > began + timeout:
                raise TimeoutError(
                    f"sample: waited {timeout:g} s for {self.wait_for} steps and a {what} that can be drawn, "
                    f"and there are {pipeline.size} steps. Call again, or raise timeout=."
                )
            time.sleep(_POLL_SECONDS)

    def _order_ahead(self, pipeline: _Pipeline) -> None:
        """Keep two orders of half the batches each: one travels while the other is used, in few calls."""
        ahead = max(1, min(self.prefetch, AHEAD_BYTES // (pipeline.row_bytes * pipeline.batch_size)))
        room = ahead - sum(len(order.batches) or order.count for order in pipeline.orders)
        count = max(1, ahead // 2)
        for _ in range(room // count):
            self._order(pipeline, count)

    def _order(self, pipeline: _Pipeline, count: int) -> None:
        """Draw each row's shard independently, so that every batch is a fair sample by itself."""
        totals = np.cumsum(np.exp(pipeline.log_masses - pipeline.log_masses.max()))
        shares = self._random.random(count * pipeline.batch_size)
        row_shards = np.searchsorted(totals / totals[-1], shares, "right")
        shard_rows, largest = np.bincount(row_shards, minlength=len(totals)).tolist(), self.priorities.largest
        calls = [
            Call(shard, "draw", pipeline.query, rows, largest, nbytes=rows * pipeline.row_bytes)
            for shard, rows in zip(self.shards, shard_rows, strict=True)
        ]
        send_all(calls)
        pipeline.orders.append(_Order(count, row_shards, calls, time.monotonic() + FRESH_SECONDS))

    def _next(self, pipeline: _Pipeline, began: float) -> list[np.ndarray]:
        while True:
            if pipeline.orders and pipeline.orders[0].expires < time.monotonic():
                pipeline.orders.clear()
            if not pipeline.orders:
                self.nudge()
                # A single shard's share needs no survey.
                if len(self.shards) > 1 or not self._ready(pipeline):
                    self._await_data(pipeline, began)
                self._order(pipeline, 1)
            order = pipeline.orders[0]
            if order.batches or self._receive(pipeline):
                # A used-up order goes before its last batch does, so that an interrupt cannot leave it empty.
                if len(order.batches) == 1:
                    pipeline.orders.popleft()
                return order.batches.pop(0)

    def _receive(self, pipeline: _Pipeline) -> bool:
        """Wait for the oldest order's batches. If a shard has lost its data, drop all orders and return False."""
        order = pipeline.orders[0]
        try:
            replies = results(order.calls)
        except Exception:
            pipeline.orders.clear()
            raise
        pipeline.size, pipeline.log_masses = self._summarize(replies)
        positions = positions_by_shard(order.row_shards)
        parts = [replies[shard][-1] for shard in positions]
        if not (self._ready(pipeline) and all(parts)):
            pipeline.orders.clear()
            return False
        leaves, size = interleaved(parts, list(positions.values())), pipeline.batch_size
        pipeline.row_bytes = sum(leaf[0].nbytes for leaf in leaves)
        order.batches = [[leaf[i * size : (i + 1) * size] for leaf in leaves] for i in range(order.count)]
        return True
