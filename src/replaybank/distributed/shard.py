"""The actor that holds one host buffer. No call of it ever waits for another."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optree
import ray

from replaybank.core.errors import NotEnoughData
from replaybank.core.ids import NULL, env_shift, from_words, to_words
from replaybank.core.records import NAMESPACE, Windows
from replaybank.distributed.archive import Archive
from replaybank.distributed.blueprint import Blueprint
from replaybank.distributed.queries import ID_WIDTH, Query, Rows, tagged
from replaybank.host.items import ItemBuffer
from replaybank.host.replay import ReplayBuffer
from replaybank.host.sequences import SequenceBuffer
from replaybank.host.sharing import Part

_LIVES = 16  # Ids from more restarts ago are stale.


@dataclass
class _Stream:
    """Who holds a writer's envs, and how many of that session's messages and steps are accounted for."""

    session: int = 0
    messages: int = 0
    steps: int = 0


class Shard:
    """Ray runs the constructor again after a crash, which is what brings the checkpoint back."""

    def __init__(
        self, plan: Blueprint, number: int, seed: Any, folder: Path | None, save_every: float | None
    ) -> None:
        self._plan, self._number, self._folder = plan, number, folder
        self._lock, self._unsaved = threading.RLock(), False
        self._streams = {writer: _Stream() for writer in plan.writers_of(number)}
        # A restart counts ids again from the checkpoint. The tag tells the new ones from those that were lost.
        self._tag = (1 + secrets.randbelow(2**31 // plan.shards - 1)) * plan.shards + number
        # Earlier tags, and the heads up to which their ids hold.
        self._lives: list[tuple[int, list[int]]] = []
        self._seed, self._save_every, self._started = seed, save_every, False
        self._archive: Archive | None = None
        self._restarted = bool(ray.get_runtime_context().was_current_actor_reconstructed)
        # A first start is left to the first call, as an error here reaches clients only as a dead actor.
        if self._restarted:
            with suppress(Exception):
                self._start()

    def _start(self) -> None:
        if self._folder and not self._archive:
            self._archive = Archive(self._folder, self._plan, self._number, ours=self._restarted)
        if self._archive and (saved := self._archive.load()):
            self._buffer, notes = saved
            self._streams = {writer: _Stream(*stream) for writer, *stream in notes["streams"]}
            self._lives = notes["lives"][-_LIVES:]
        else:
            self._buffer = self._plan.build(self._plan.shard_config(self._number), self._seed)
        self._part, self._started = Part(self._buffer), True
        if self._archive and self._save_every is not None:
            threading.Thread(target=self._keep_saving, args=[self._save_every], daemon=True).start()

    @contextmanager
    def _held(self, changes: bool = False) -> Iterator[None]:
        if not self._started:
            try:
                self._start()
            except Exception as error:
                if not self._restarted:
                    raise
                # The cause may pass: a file system that is away, or the lock of a process that is still dying.
                raise ConnectionError(
                    f"Shard {self._number} restarted and could not load, and tries again at each call: {error}"
                ) from error
        with self._lock:
            self._unsaved |= changes
            yield

    def warm_up(self) -> None:
        """Load or compile the usual kernels, so that the first calls do not spend their timeout on that."""
        with self._held():
            envs = self._plan.place(next(iter(self._streams)))[1]
            count = envs.stop - envs.start
            # Zeros are a write, and a cut, whose mask leaves out every env.
            entry = 2 + sum(field.nbytes for field in self._plan.layout.fields)
            self._part.write(envs, bytes(count * entry), count)
            self._part.cut(envs, bytes(count))
            self._part.log_mass()
            query = Query(gamma=1.0) if self._plan.kind is ReplayBuffer else Query()
            query = Query(1) if self._plan.kind is SequenceBuffer else query
            self.get(np.full((1, ID_WIDTH), NULL, np.int32), query)

    def _keep_saving(self, seconds: float) -> None:
        while True:
            time.sleep(seconds)
            try:
                if self._unsaved:
                    self.save(None)
            except Exception:
                logging.getLogger(__name__).exception(
                    "Shard %d could not save, and will try again.", self._number
                )

    def save(self, path: Path | None) -> None:
        with self._held():
            notes = {
                "streams": [(writer, *astuple(stream)) for writer, stream in self._streams.items()],
                "lives": [*self._lives, (self._tag, self._part.heads.tolist())],
            }
            if self._archive and path in (None, self._folder):
                self._archive.save(self._buffer, notes)
                self._unsaved = False
            elif path is not None:
                with closing(Archive(path, self._plan, self._number)) as archive:
                    archive.save(self._buffer, notes)

    def open(self, writer: int) -> int:
        """Give a writer's envs to a new session, and return its number."""
        with self._held(changes=True):
            # By the clock, so that it also exceeds the sessions which a restart made this shard forget.
            return self._begin(writer, max(self._streams[writer].session + 1, time.time_ns())).session

    def _begin(self, writer: int, session: int) -> _Stream:
        self._cut(writer)
        stream = self._streams[writer] = _Stream(session)
        return stream

    def _cut(self, writer: int) -> None:
        if self._plan.kind is not ItemBuffer:
            self._part.cut(self._plan.place(writer)[1])

    def write(self, header: tuple[int, ...], is_oldest: bool, pieces: list[Any]) -> tuple[int, float] | None:
        """Store a session's next message, once. See `sender` for its parts.

        Returns:
            How many earlier steps of the session a restart has lost, and the largest priority. None if
            earlier messages are missing that the writer can still send.
        """
        writer, session, number, steps_before, steps = header
        with self._held(changes=True):
            stream, lost = self._streams[writer], 0
            if session < stream.session:
                raise RuntimeError(
                    f"Another client has taken over writer {writer}, and this one's writes are refused. "
                    "Give each running writer a number of its own."
                )
            if session > stream.session:
                stream = self._begin(writer, session)
            if number > stream.messages:
                if not is_oldest:
                    return None
                lost = steps_before - stream.steps
                self._cut(writer)
            if number >= stream.messages:
                stream.messages, stream.steps = number + bool(pieces), steps_before + steps
                try:
                    self._store(self._plan.place(writer)[1], pieces)
                except Exception:
                    self._cut(writer)
                    raise
            return lost, self._part.largest

    def _store(self, envs: slice, pieces: list[Any]) -> None:
        part = self._part
        for verb, *args in pieces:
            if verb == "arrays":
                for data, count in self._plan.packer.many(*args):
                    part.write(envs, data, count)
            else:
                getattr(part, verb)(envs, *args)

    def _own(self, ids: np.ndarray) -> np.ndarray:
        """Return the buffer's ids for flat ids of the service. Those that a restart lost become null."""
        words, tags = ids[:, :2], ids[:, 2]
        valid = tags == self._tag
        if valid.all():
            return words
        numbers = from_words(words)
        envs = np.clip(numbers >> env_shift(self._buffer.num_envs), 0, self._buffer.num_envs - 1)
        for tag, heads in self._lives:
            valid |= (tags == tag) & (numbers < np.array(heads)[envs])
        return to_words(np.where(valid, numbers, NULL))

    def _rows(self, record: Any) -> Rows:
        if isinstance(record, Windows):
            masses = self._part.masses(record.start, record.mask[:, 0])
            record.start = tagged(record.start, self._tag)
        else:
            masses = self._part.masses(record.ids, record.mask)
        record.ids = tagged(record.ids, self._tag)
        return Rows(optree.tree_leaves(record, namespace=NAMESPACE), masses)

    def draw(self, query: Query, count: int, largest: float) -> tuple[int, float, float, Rows | None]:
        """Return the size, the log of the mass that the query draws from, the largest priority, and the rows."""
        with self._held():
            self._part.learn_largest(largest)
            try:
                rows = self._rows(query.run(self._buffer, "sample", count)) if count else None
            except NotEnoughData:
                rows = None
            # A lone shard's mass is compared with nothing.
            lone = rows is not None and self._plan.shards == 1
            log_mass = 0.0 if lone else self._part.log_mass(query.length or 1, query.boundaries)
            return len(self._buffer), log_mass, self._part.largest, rows

    def get(self, ids: np.ndarray, query: Query) -> Rows:
        with self._held():
            return self._rows(query.run(self._buffer, "get", self._own(ids)))

    def update(self, ids: np.ndarray, values: dict[int, np.ndarray]) -> None:
        with self._held(changes=True):
            self._part.overwrite(self._own(ids), values)

    def update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> float:
        with self._held(changes=True):
            self._buffer.update_priorities(self._own(ids), priorities)
            return self._part.largest

    def learn_largest(self, priority: float) -> None:
        with self._held():
            self._part.learn_largest(priority)

    def priorities(self, ids: np.ndarray) -> np.ndarray:
        with self._held():
            return self._buffer.priorities(self._own(ids))

    def ids(self, newest: int | None, envs: slice) -> np.ndarray:
        with self._held():
            ids = self._buffer.ids(newest)
            return tagged(ids if newest is None else ids[:, envs], self._tag)

    def contents(self) -> list[np.ndarray]:
        with self._held():
            return self._plan.layout.split(self._buffer.contents())

    def size(self) -> int:
        with self._held():
            return len(self._buffer)

    def nbytes(self) -> int:
        with self._held():
            return self._buffer.nbytes

    def clear(self) -> None:
        with self._held(changes=True):
            self._buffer.clear()
