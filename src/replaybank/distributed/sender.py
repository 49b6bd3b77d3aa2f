"""A writer's side of its stream: checking writes, gathering them, and sending them until acknowledged.

A session is one client's time as the holder of a writer's envs. It sends numbered messages, and the shard
stores each number once, so sending a message twice does no harm. A message is a header and a list of pieces,
which `Shard.write` describes. A message with no pieces only asks how many steps were lost. It takes no number,
because the shard would cut the episodes at the gap if that message were itself lost.

Ctrl-C can stop any line. So a write is taken, and a draft becomes a message, in a single statement each,
and a message is recorded before it is sent. Python runs signal handlers only at calls and at the ends of
loop bodies, never between the stores of one assignment.
"""

import itertools
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from replaybank.core.leaves import MASK, conform
from replaybank.core.records import Tree
from replaybank.distributed.limiter import Allowance
from replaybank.distributed.priorities import Priorities
from replaybank.distributed.remote import Call, Remote, poll_all, send_all
from replaybank.distributed.settings import Settings
from replaybank.host.items import ItemBuffer
from replaybank.host.updates import checked_priorities

MESSAGE_BYTES = 1 << 20
"""Gathered writes are sent when they reach this size."""
LINGER_SECONDS = 0.05
"""Gathered writes are also sent by a write that comes this long after the last message."""
LONGEST_BYTES = 1 << 24
"""A larger write is split into messages of this size."""
UNDER_WAY = 4
"""A write waits while this many messages are unacknowledged."""

_PIECE_BYTES = 128  # What Python needs to keep a piece, besides its data.


@dataclass
class _Message:
    header: tuple[int, ...]
    pieces: Any  # A list, or a reference to one in Ray's object store.
    call: Call


@dataclass
class _Draft:
    """The next message. Each write in it is its pieces and its count of steps."""

    number: int = 0
    steps_before: int = 0
    writes: list[tuple[list[Any], int]] = field(default_factory=list)
    nbytes: int = 0

    @property
    def steps(self) -> int:
        return sum(steps for _, steps in self.writes)


class Sender:
    """Takes a writer's writes, and sends each until the shard has it.

    A write that returns was taken. One that raises an error was not. An interrupted one was taken whole or
    not at all.

    Attributes:
        needs_cut: A write was interrupted. The caller cannot know if it was taken, so the next write may
            skip a step or repeat one, and the episodes are cut before it.
    """

    def __init__(
        self, settings: Settings, writer: int, shard: Remote, allowance: Allowance, priorities: Priorities
    ) -> None:
        self._settings, self._writer, self._shard = settings, writer, shard
        self._allowance, self._priorities = allowance, priorities
        self._checker = settings.one_writer.checker
        self._env_axis, self._envs = self._checker.env_axis, self._checker.envs
        self._row_bytes = self._envs * (1 + sum(field.nbytes for field in settings.layout.fields))
        # Three locks, taken in this order, so that one kind of wait does not hold up other threads: a
        # learner must be able to flush while a write waits for the limiter, and to sample while it waits for
        # the shard.
        self._limiter_lock, self._reply_lock = threading.RLock(), threading.RLock()
        self._queue_lock = threading.RLock()  # For `_draft` and `_messages`.
        self._session: int | None = None
        self._messages: tuple[_Message, ...] = ()  # Unacknowledged, oldest first.
        self._draft, self._serials = _Draft(), itertools.count()
        self._due = 0.0
        self.needs_cut = False

    def __del__(self) -> None:
        # An interrupted constructor leaves no draft.
        if hasattr(self, "_draft") and (steps := self._draft.steps):
            if ray.is_initialized():  # A call would otherwise start Ray again.
                self._send_draft()
            warnings.warn(
                f"Writer {self._writer} was dropped with {steps} steps unsent. They go out now if Ray is still "
                "running, but nothing waits for them to arrive. Call flush(), or use `with`.",
                RuntimeWarning,
                stacklevel=1,
            )

    def add(self, tree: Tree, mask: Any, priority: Any, done: Any) -> None:
        data = self._checker.check(tree, done, mask).pack()
        # The packed data ends with the mask, one byte for each env.
        steps = self._envs if mask is None else self._envs - data.count(0, -self._envs)
        pieces: list[Any] = [("packed", data)]
        if priority is not None:
            written = self._env_mask(mask)
            values = checked_priorities(self._settings.config, priority, written)
            pieces.append(("priorities", written, values))
        self._write(steps, self._gather, pieces, steps, len(data))

    def extend(self, tree: Tree, mask: Any, priority: Any, done: Any) -> None:
        leaves = self._checker.split(tree, done, mask)
        arrays = self._checker.arrays(leaves, self._checker.time_length(leaves))
        written = arrays[-1]
        values = None if priority is None else checked_priorities(self._settings.config, priority, written)
        steps, nbytes = int(np.count_nonzero(written)), len(written) * self._row_bytes
        if nbytes >= MESSAGE_BYTES:
            return self._write(steps, self._send_in_parts, arrays, values)
        pieces: list[Any] = [("packed", self._checker.check_leaves(arrays, len(written)).pack())]
        if values is not None:
            pieces.append(("priorities", written.copy(), values))
        self._write(steps, self._gather, pieces, steps, nbytes)

    def _send_in_parts(self, arrays: list[np.ndarray], priorities: np.ndarray | None) -> None:
        length, parts = max(1, LONGEST_BYTES // self._row_bytes), []
        for start in range(0, len(arrays[-1]), length):
            part = [array[start : start + length] for array in arrays]
            steps = int(np.count_nonzero(part[-1]))
            own, priorities = (None, None) if priorities is None else np.split(priorities, [steps])
            # The copy in Ray's store is the only one made here, and serves for sending again too.
            parts.append((ray.put([("arrays", part, own)]), steps))
        self._send_draft(*parts)  # Only now, since the store may have been too full for some.

    def cut(self, mask: Any) -> None:
        packed = self._env_mask(mask).tobytes()
        with self._reply_lock:
            self._prepare_write()
            self._gather([("cut", packed)], 0, len(packed))

    def _env_mask(self, mask: Any) -> np.ndarray:
        return np.ones(self._env_axis, bool) if mask is None else conform(MASK, mask, self._env_axis).copy()

    def _write(self, steps: int, take: Callable[..., None], *args: Any) -> None:
        """Wait for the limiter and the shard, either of which can fail, and only then `take` the write."""
        began = time.monotonic()
        with self._limiter_lock:
            self._allowance.secure(steps, self.flush, began)
            with self._reply_lock:
                self._prepare_write()
                take(*args)
            self._allowance.left -= steps

    def _prepare_write(self) -> None:
        if self._session is None:
            self._session = self._shard.ask("open", self._writer)
        if len(self._messages) >= UNDER_WAY:
            self._await_replies(UNDER_WAY - 1)
        if self.needs_cut:
            if self._settings.kind is not ItemBuffer:
                self._gather([("cut", self._env_mask(None).tobytes())], 0, 0)
            self.needs_cut = False

    def _gather(self, pieces: list[Any], steps: int, nbytes: int) -> None:
        with self._queue_lock:
            draft = self._draft
            draft.nbytes += nbytes + _PIECE_BYTES * len(pieces)
            draft.writes.append((pieces, steps))
            if draft.nbytes >= MESSAGE_BYTES or time.monotonic() >= self._due:
                self._send_draft()

    def _send_draft(self, *more: tuple[Any, int]) -> None:
        """Make messages of the gathered writes and of `more`, each its pieces and steps. Send all unsent ones."""
        with self._queue_lock:
            draft, messages = self._draft, list(self._messages)
            gathered = [piece for pieces, _ in draft.writes for piece in pieces]
            number, before = draft.number, draft.steps_before
            for pieces, steps in [(gathered, draft.steps), *more] if gathered else more:
                assert self._session is not None
                header = self._writer, self._session, number, before, steps, next(self._serials)
                messages.append(_Message(header, pieces, self._call(header, pieces, is_oldest=not messages)))
                number, before = number + bool(pieces), before + steps
                self._due = time.monotonic() + LINGER_SECONDS
            self._messages, self._draft = tuple(messages), _Draft(number, before)
            # The write is taken, so it must not raise now. If Ray cannot accept a message yet (its object
            # store is full), the next wait for a reply tries again and reports that.
            with suppress(RayError):
                send_all(message.call for message in messages)

    def _call(self, header: tuple[int, ...], pieces: Any, is_oldest: bool) -> Call:
        return Call(self._shard, "write", header, is_oldest, pieces)

    def _await_replies(self, most_left: int) -> None:
        while len(self._messages) > most_left:
            message = self._messages[0]
            try:
                reply = message.call.result()
            except Exception:
                if message.call.refused:
                    self._drop_oldest()
                raise
            if reply is None:  # The shard restarted and misses earlier messages. Tell it that they are gone.
                message.call = self._call(message.header, message.pieces, is_oldest=True)
                continue
            lost, largest = reply
            self._priorities.note_largest(largest)
            if lost:
                self._report_loss(lost)
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        with self._queue_lock:
            self._messages = self._messages[1:]

    def _report_loss(self, lost: int) -> None:
        try:
            warnings.warn(
                f"{self._shard.name} restarted, and lost the {lost} steps that writer {self._writer} had "
                "sent since its last checkpoint.",
                RuntimeWarning,
                stacklevel=1,
            )
        except RuntimeWarning:  # A filter made the warning an error. Later calls must not raise it again.
            self._drop_oldest()
            raise

    def reopen(self) -> None:
        """After a flush, make the next write take the envs back from whoever has them."""
        with self._reply_lock, self._queue_lock:
            self._session, self._draft = None, _Draft()

    def nudge(self) -> None:
        """Send what is gathered, unless too much is under way. Never waits for a reply."""
        if len(self._messages) <= UNDER_WAY:
            self._send_draft()

    def flush(self, durable: bool = False) -> None:
        with self._reply_lock:
            self._send_draft()
            self._await_replies(0)
            if durable:
                poll_all([self._shard], "save", None)
                if self._session is not None:
                    # The reply to this empty message tells of steps that a restart lost before the save.
                    self._send_draft(([], 0))
                    self._await_replies(0)
