"""A writer's side of its stream: checking, batching, and sending until acknowledged.

A message is a header (writer, session, its number in the session, the steps before it, the steps in it) and a
list of pieces. A piece is a method of `host.sharing.Part` with its arguments, or checked `"arrays"` to pack.
One with no pieces only asks what was lost. It uses up no number, so that its own loss leaves no gap to cut at.
"""

import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

from replaybank.core.leaves import MASK, PRIORITY, conform
from replaybank.core.records import Tree
from replaybank.distributed.blueprint import Blueprint
from replaybank.distributed.limiter import Allowance
from replaybank.distributed.priorities import Priorities
from replaybank.distributed.remote import Call, Remote
from replaybank.host.samplers import check_priorities

MESSAGE_BYTES = 1 << 20
"""Small writes are gathered until they are this large,"""
LINGER_SECONDS = 0.05
"""or until a write finds that the last message is this old."""
LONGEST_BYTES = 1 << 24
"""A longer write is split."""
UNDER_WAY = 4
"""A write waits while this many messages are unacknowledged."""

_PIECE_BYTES = 128  # What Python needs to keep a piece, besides its data.


@dataclass
class _Message:
    header: tuple[int, ...]
    pieces: Any
    call: Call


class Sender:
    """A write that raises was not taken. One that returns is sent, again if need be, until a shard has it."""

    def __init__(
        self, plan: Blueprint, writer: int, shard: Remote, allowance: Allowance, priorities: Priorities
    ) -> None:
        self._plan, self._writer, self._shard = plan, writer, shard
        self._allowance, self._priorities = allowance, priorities
        self._lead = () if plan.num_envs is None else (plan.num_envs,)
        self._envs = plan.num_envs or 1
        self._row_bytes = self._envs * (1 + sum(field.nbytes for field in plan.layout.fields))
        # A write waits for the limiter with `_turn` alone, so that the thread it waits for can still flush.
        self._turn, self._lock = threading.RLock(), threading.RLock()
        self._session: int | None = None
        self._messages: deque[_Message] = deque()
        self._sent_messages = self._sent_steps = 0
        self._pieces: list[Any] = []
        self._steps = self._bytes = 0
        self._due = 0.0

    def __del__(self) -> None:
        if self._steps:
            warnings.warn(
                f"Writer {self._writer} was dropped with {self._steps} steps unsent. Call flush(), or use `with`.",
                RuntimeWarning,
                stacklevel=1,
            )

    def add(self, tree: Tree, mask: Any, priority: Any, *more: Any) -> None:
        data = self._plan.packer.one([*self._plan.layout.split(tree), *more], mask)
        steps = self._envs if mask is None else self._envs - data.count(0, -self._envs)
        pieces: list[Any] = [("write", data, self._envs)]
        if priority is not None:
            written = np.ones(self._lead, bool) if mask is None else conform(MASK, mask, self._lead)
            pieces.append(("prioritize", written.copy(), self._checked(priority, written)[written]))
        self._write(steps, self._gather, pieces, steps, len(data))

    def extend(self, tree: Tree, mask: Any, priority: Any, *more: Any) -> None:
        packer = self._plan.packer
        arrays = packer.check_many([*self._plan.layout.split(tree), *more], mask)
        written = arrays[-1]
        values = None if priority is None else self._checked(priority, written)

        def priorities(rows: slice) -> list[Any]:
            return (
                [] if values is None else [("prioritize", written[rows].copy(), values[rows][written[rows]])]
            )

        steps, nbytes = int(np.count_nonzero(written)), len(written) * self._row_bytes
        if nbytes < MESSAGE_BYTES:
            pieces = [("write", *piece) for piece in packer.many(arrays)]
            self._write(steps, self._gather, pieces + priorities(slice(None)), steps, nbytes)
            return

        def send_in_parts() -> None:
            length = max(1, LONGEST_BYTES // self._row_bytes)
            parts = [slice(start, start + length) for start in range(0, len(written), length)]
            # The copy in Ray's store is the only one made here, and serves for sending again too. The store
            # may be full, so no part is sent until all are in it.
            stored = [ray.put([("arrays", [a[rows] for a in arrays]), *priorities(rows)]) for rows in parts]
            self._send_gathered()
            for rows, part in zip(parts, stored, strict=True):
                self._send(part, int(np.count_nonzero(written[rows])))

        self._write(steps, send_in_parts)

    def cut(self, mask: Any) -> None:
        packed = self._plan.packer.env_mask(mask)
        with self._lock:
            self._admit()
            self._gather([("cut", packed)], 0, len(packed))

    def _checked(self, priority: Any, written: np.ndarray) -> np.ndarray:
        self._plan.config.prioritized("priority")
        values = conform(PRIORITY, priority, written.shape, "Give one for each entry.")
        check_priorities("priority", values[written])
        return values

    def _write(self, steps: int, take: Callable[..., None], *args: Any) -> None:
        """Do all the waiting, and so all that can fail, and then `take` the write."""
        began = time.monotonic()
        with self._turn:
            self._allowance.secure(steps, self.flush, began)
            with self._lock:
                self._admit()
                take(*args)
            self._allowance.left -= steps

    def _admit(self) -> None:
        if self._session is None:
            self._session = self._shard.ask("open", self._writer)
        if len(self._messages) >= UNDER_WAY:
            self._settle(UNDER_WAY - 1)

    def _gather(self, pieces: list[Any], steps: int, nbytes: int) -> None:
        self._pieces += pieces
        self._steps += steps
        self._bytes += nbytes + _PIECE_BYTES * len(pieces)
        if self._bytes >= MESSAGE_BYTES or time.monotonic() >= self._due:
            self._send_gathered()

    def _send_gathered(self) -> None:
        if self._pieces:
            self._send(self._pieces, self._steps)
            self._pieces, self._steps, self._bytes = [], 0, 0

    def _send(self, pieces: Any, steps: int) -> None:
        assert self._session is not None
        header = (self._writer, self._session, self._sent_messages, self._sent_steps, steps)
        call = Call(self._shard, "write", header, not self._messages, pieces)
        self._messages.append(_Message(header, pieces, call))
        self._sent_messages += bool(pieces)
        self._sent_steps += steps
        self._due = time.monotonic() + LINGER_SECONDS

    def _settle(self, leave: int) -> None:
        while len(self._messages) > leave:
            message = self._messages[0]
            try:
                reply = message.call.result()
            except ConnectionError:
                raise
            except Exception:
                self._messages.popleft()  # The shard refused it, and would again.
                raise
            if reply is None:
                message.call = Call(self._shard, "write", message.header, True, message.pieces)
                continue
            self._messages.popleft()
            lost, largest = reply
            self._priorities.note(largest)
            if lost:
                warnings.warn(
                    f"{self._shard.name} restarted, and lost the {lost} steps that writer {self._writer} had "
                    "sent since its last checkpoint.",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def reopen(self) -> None:
        """After a flush, make the next write take the envs back from whoever has them."""
        with self._lock:
            self._session, self._sent_messages, self._sent_steps = None, 0, 0

    def nudge(self) -> None:
        """Send what is gathered, unless another thread is writing. Never waits."""
        if self._lock.acquire(blocking=False):
            try:
                if len(self._messages) <= UNDER_WAY:
                    self._send_gathered()
            finally:
                self._lock.release()

    def flush(self, durable: bool = False) -> None:
        with self._lock:
            self._send_gathered()
            self._settle(0)
            if durable:
                self._shard.ask("save", None)
                if self._session is not None:
                    # Its reply tells of steps that a restart lost before they could be saved.
                    self._send([], 0)
                    self._settle(0)
