"""Sampling across shards, and prefetching the batches of a call that is repeated."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank.core.errors import NotEnoughData
from replaybank.distributed import queries
from replaybank.distributed.limiter import Allowance
from replaybank.distributed.priorities import Priorities
from replaybank.distributed.queries import Query, Rows
from replaybank.distributed.remote import Call, Remote, results, send_all
from replaybank.distributed.settings import Settings

AHEAD_BYTES = 1 << 26
"""Fewer batches are drawn ahead if they would be larger than this, but at least one."""
FRESH_SECONDS = 2.0
"""A batch that was ordered longer ago is dropped."""

_MOST_PIPELINES = 4
_POLL_SECONDS = 0.02


_Batch = tuple[list[Rows], list[np.ndarray]]
"""The rows that some shards gave, and their positions in the batch."""


class _Order:
    """A request to the shards for some batches. `row_shards[batch, row]` is the shard that gives each row.

    Each row's shard is drawn independently, so every batch is a fair sample by itself.
    """

    def __init__(self, row_shards: np.ndarray, calls: list[Call]) -> None:
        self.row_shards, self.calls = row_shards, calls
        self.expires = time.monotonic() + FRESH_SECONDS
        self.batches: deque[_Batch] | None = None  # None until the shards have answered.

    @property
    def left(self) -> int:
        """How many of the batches have not been given out."""
        return len(self.row_shards if self.batches is None else self.batches)

    def split(self, replies: list[Any]) -> deque[_Batch]:
        taken, batches = [0] * len(replies), deque[_Batch]()
        for row_shards in self.row_shards:
            parts, positions = [], queries.positions_by_shard(row_shards, len(replies))
            for shard, where in positions.items():
                leaves, masses = replies[shard]
                rows = slice(taken[shard], taken[shard] + len(where))
                parts.append(Rows([leaf[rows] for leaf in leaves], None if masses is None else masses[rows]))
                taken[shard] = rows.stop
            batches.append((parts, list(positions.values())))
        return batches


class _Pipeline:
    """The orders for calls with the same arguments, and the size and masses that the shards last reported."""

    def __init__(self, settings: Settings, query: Query, batch_size: int) -> None:
        self.query, self.batch_size = query, batch_size
        self.structure = queries.structure(settings, query)
        self.orders: deque[_Order] = deque()
        self.size, self.log_masses = 0, np.empty(0)
        # How many batches to prefetch. It stays 0 until the call is repeated, because batches for arguments
        # that change every time would never be used.
        self.ahead = 0


class Drawer:
    """A client's sampling. `wait_for` is the size that a draw waits for, or None if it never waits."""

    def __init__(
        self,
        settings: Settings,
        shards: list[Remote],
        prefetch: int,
        wait_for: int | None,
        allowance: Allowance,
        priorities: Priorities,
        seed: Any,
    ) -> None:
        self._settings, self._shards, self._prefetch, self._wait_for = settings, shards, prefetch, wait_for
        self._allowance, self._priorities = allowance, priorities
        self._random, self._lock = np.random.default_rng(seed), threading.RLock()
        self._pipelines: deque[_Pipeline] = deque(maxlen=_MOST_PIPELINES)

    def forget(self) -> None:
        """Drop what was drawn ahead."""
        self._pipelines = deque(maxlen=_MOST_PIPELINES)

    def reseed(self, seed: int) -> None:
        """Drop what was drawn ahead, and choose the rows' shards from a new seed."""
        with self._lock:
            self.forget()
            self._random = np.random.default_rng(seed)

    def survey(self, query: Query) -> tuple[int, np.ndarray]:
        """Return the service's size, and the log of each shard's mass."""
        return self._summarize(results(self._ask(query, [0] * len(self._shards))))

    def _ask(self, query: Query, counts: list[int]) -> list[Call]:
        largest = self._priorities.largest
        return [
            Call(shard, "draw", query, count, largest)
            for shard, count in zip(self._shards, counts, strict=True)
        ]

    def _summarize(self, replies: list[Any]) -> tuple[int, np.ndarray]:
        sizes, log_masses, largest, _ = zip(*replies, strict=True)
        self._priorities.note_largest(max(largest))
        return sum(sizes), np.array(log_masses)

    def sample(self, batch_size: int, query: Query, beta: float | None, nudge: Callable[[], object]) -> Any:
        """Return the next batch. `nudge` is called before any wait for writers."""
        began = time.monotonic()  # All waits share one timeout, including the wait for the lock.
        with self._lock:
            pipelines = self._pipelines
            pipeline = next((x for x in pipelines if x.batch_size == batch_size and x.query == query), None)
            repeated = pipeline is not None
            if pipeline is None:
                pipelines.append(pipeline := _Pipeline(self._settings, query, batch_size))
            if not pipeline.orders and self._allowance.left < batch_size:
                # Wait for data first: credit taken before then would count as samples that were drawn.
                self._await_data(pipeline, nudge, began)
            self._allowance.secure(batch_size, nudge, began)
            parts, positions = self._next(pipeline, nudge, began)
            self._allowance.left -= batch_size
            if repeated and self._prefetch:
                if not pipeline.ahead:
                    nbytes = sum(leaf.nbytes for part in parts for leaf in part.leaves)
                    pipeline.ahead = max(1, min(self._prefetch, AHEAD_BYTES // nbytes))
                # Two orders of half the batches each: one travels while the other is used, in few calls.
                batches = max(1, pipeline.ahead // 2)
                while (
                    self._ready(pipeline)
                    and sum(order.left for order in pipeline.orders) + batches <= pipeline.ahead
                ):
                    self._order(pipeline, batches)
        return queries.join(pipeline.structure, parts, positions, (batch_size,), beta)

    def _ready(self, pipeline: _Pipeline) -> bool:
        return pipeline.size >= (self._wait_for or 1) and pipeline.log_masses.max() > -math.inf

    def _await_data(self, pipeline: _Pipeline, nudge: Callable[[], object], began: float) -> None:
        timeout = self._allowance.patience
        deadline = began + timeout
        while True:
            nudge()
            pipeline.size, pipeline.log_masses = self.survey(pipeline.query)
            if self._ready(pipeline):
                return
            what = pipeline.query.wanted
            if self._wait_for is None:
                raise NotEnoughData(
                    f"sample: expected a stored {what} that can be drawn, got none among {pipeline.size} steps. "
                    "Wait for can_sample(), or give the service a RateLimiter."
                )
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"sample: waited {timeout:g} s for {self._wait_for} steps and a {what} that can be drawn, "
                    f"and there are {pipeline.size} steps. Call again, or raise timeout=."
                )
            time.sleep(_POLL_SECONDS)

    def _order(self, pipeline: _Pipeline, batches: int) -> None:
        totals = np.cumsum(np.exp(pipeline.log_masses - pipeline.log_masses.max()))
        row_shards = np.searchsorted(
            totals / totals[-1], self._random.random((batches, pipeline.batch_size)), "right"
        )
        counts = np.bincount(row_shards.ravel(), minlength=len(totals)).tolist()
        order = _Order(row_shards, self._ask(pipeline.query, counts))
        send_all(order.calls)
        pipeline.orders.append(order)

    def _next(self, pipeline: _Pipeline, nudge: Callable[[], object], began: float) -> _Batch:
        while True:
            if pipeline.orders and pipeline.orders[0].expires < time.monotonic():
                pipeline.orders.clear()
            if not pipeline.orders:
                self._await_data(pipeline, nudge, began)
                self._order(pipeline, 1)
            order = pipeline.orders[0]
            if order.batches is None:
                try:
                    replies = results(order.calls)
                except Exception:
                    pipeline.orders.clear()
                    raise
                pipeline.size, pipeline.log_masses = self._summarize(replies)
                rows = [reply[-1] for reply in replies]
                asked = np.bincount(order.row_shards.ravel(), minlength=len(rows))
                if not self._ready(pipeline) or any(
                    n and part is None for n, part in zip(asked, rows, strict=True)
                ):
                    pipeline.orders.clear()  # A shard has lost its data since it last answered.
                    continue
                order.batches = order.split(rows)
            # A used-up order goes before its last batch does, so that an interrupt cannot leave it empty.
            if order.left == 1:
                pipeline.orders.popleft()
            return order.batches.popleft()
