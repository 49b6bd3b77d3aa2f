"""The actor that holds one host buffer. It answers calls in order, and never waits for another actor."""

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
from replaybank.distributed.disk_work import DiskWork
from replaybank.distributed.part import Part
from replaybank.distributed.queries import Query, Rows, tagged
from replaybank.distributed.settings import Settings
from replaybank.distributed.shard_folder import FolderReport, ShardFolder
from replaybank.host.buffer import engine_of
from replaybank.host.items import ItemBuffer

_RUNS_KEPT = 16  # A run is the time between two restarts. Ids from earlier runs than these are stale.


@dataclass
class _Stream:
    """The session that holds a writer's envs.

    Attributes:
        messages: The number of its next message.
        steps: Its steps before that message, stored or lost.
        after_loss: The serial of the last message that came after steps which a restart had lost.
        lost: How many steps those were. It is kept, so that the message gets the same reply if it comes twice.
    """

    session: int = 0
    messages: int = 0
    steps: int = 0
    after_loss: int | None = None
    lost: int = 0


class Shard:
    """One part of the service's data. Ray runs the constructor again after a crash, which loads the checkpoint."""

    def __init__(
        self,
        settings: Settings,
        number: int,
        seed: Any,
        root: Path | None,
        save_every: float | None,
        service_id: str,
    ) -> None:
        self._settings, self._number = settings, number
        self._folder = None if root is None else ShardFolder(root, settings, number)
        self._service_id: str | None = service_id  # With a folder, it is read from there.
        self._lock, self._unsaved = threading.RLock(), False
        self._disk = DiskWork()  # Once the shard has started, only its jobs touch the folder.
        self._streams = {writer: _Stream() for writer in settings.writers_of(number)}
        # After a restart the buffer numbers new steps from its checkpoint on, and so reuses the ids of lost
        # steps. Each run therefore adds a random tag to its ids, whose remainder by `shards` is the shard.
        self._tag = (1 + secrets.randbelow(2**31 // settings.shards - 1)) * settings.shards + number
        # The tag of each earlier run, with the id of each env's next step at that run's last save.
        self._runs: list[tuple[int, list[int]]] = []
        self._seed, self._save_every, self._started = seed, save_every, False
        self._restarted = bool(ray.get_runtime_context().was_current_actor_reconstructed)
        # A first start is left to the first call, as an error here reaches clients only as a dead actor.
        if self._restarted:
            with suppress(Exception):
                self._start()

    def inspect_folder(self) -> FolderReport:
        """Report on the shard's folder, and change nothing there."""
        assert self._folder is not None
        self._folder.check_root()
        return self._folder.inspect()

    def _start(self) -> None:
        saved = None
        if self._folder:
            self._folder.open()
            self._service_id, saved = self._folder.inspect().service_id, self._folder.load()
        if saved:
            self._buffer, notes = saved
            self._streams = {writer: _Stream(*stream) for writer, *stream in notes["streams"]}
            self._runs = notes["lives"][-_RUNS_KEPT:]
            if (
                not self._restarted
            ):  # Or all services that resume from one copy would draw alike, whatever their seeds.
                self._buffer.reseed(self._seed)
        else:
            self._buffer = self._settings.build(self._settings.shard_config(self._number), self._seed)
        self._part, self._started = Part(self._buffer, self._settings.packer), True
        if self._folder and self._save_every is not None:
            threading.Thread(target=self._keep_saving, args=[self._save_every], daemon=True).start()

    @contextmanager
    def _serving(self, changes: bool = False) -> Iterator[None]:
        """Start the shard if need be, and keep a save from taking its snapshot while the block runs."""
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
            if changes:
                self._unsaved = True
            yield

    def start(self) -> None:
        """Make or load the buffer now, so that an error reaches the caller who starts the service."""
        with self._serving():
            pass

    def join_service(self, service_id: str) -> None:
        """Take the id that all shards in the folder share."""
        assert self._folder is not None
        with self._serving():
            self._service_id = service_id
        self._disk.run(self._folder.mark_unsaved, service_id)

    def _keep_saving(self, seconds: float) -> None:
        while True:
            time.sleep(seconds)
            try:
                if self._unsaved:
                    self._disk.run(self._save, None)
            except Exception:
                logging.getLogger(__name__).exception(
                    "Shard %d could not save, and will try again.", self._number
                )

    @contextmanager
    def _folder_in(self, root: Path | None) -> Iterator[ShardFolder]:
        """Hold the shard's part of `root`, which is by default the service's own folder."""
        if self._folder and root in (None, self._folder.root):
            yield self._folder
            return
        assert root is not None
        with closing(ShardFolder(root, self._settings, self._number)) as folder:
            folder.check_root()
            folder.open()
            yield folder

    def save(self, ticket: str, root: Path | None) -> tuple[bool, int | None]:
        """Begin a checkpoint, or look in on it. Return whether it is written, and then its time."""
        with self._serving():
            return self._disk.poll(ticket, self._save, root)

    def _save(self, root: Path | None) -> int:
        with self._folder_in(root) as folder:
            is_copy = folder is not self._folder
            try:
                return folder.save(self._buffer, self._standing_still(is_copy), self._service_id, is_copy)
            except BaseException:
                if not is_copy:
                    self._unsaved = True
                raise

    @contextmanager
    def _standing_still(self, is_copy: bool) -> Iterator[dict[str, Any]]:
        """Keep all calls out while a save takes its snapshot, and give the notes of that moment."""
        with self._lock:
            if not is_copy:
                self._unsaved = False
            yield {
                "streams": [(writer, *astuple(stream)) for writer, stream in self._streams.items()],
                "lives": [*self._runs, (self._tag, self._part.heads.tolist())],
            }

    def record_joint_save(self, ticket: str, root: Path | None, times: list[int]) -> tuple[bool, None]:
        """Like `save`, since it has to wait for any save that is under way."""
        with self._serving():
            return self._disk.poll(ticket, self._record_joint_save, root, times)

    def _record_joint_save(self, root: Path | None, times: list[int]) -> None:
        with self._folder_in(root) as folder:
            folder.record_joint_save(times)

    def open(self, writer: int) -> int:
        """Give a writer's envs to a new session, and return its number."""
        with self._serving(changes=True):
            # The number comes from the clock, so that it also exceeds those which a restart has erased.
            return self._begin(writer, max(self._streams[writer].session + 1, time.time_ns())).session

    def _begin(self, writer: int, session: int) -> _Stream:
        self._cut(writer)
        stream = self._streams[writer] = _Stream(session)
        return stream

    def _cut(self, writer: int) -> None:
        if self._settings.kind is not ItemBuffer:
            self._part.cut(self._settings.locate(writer)[1])

    def write(self, header: tuple[int, ...], is_oldest: bool, pieces: list[Any]) -> tuple[int, float] | None:
        """Store a session's next message, once. See `sender` for its parts.

        Returns:
            How many of the session's steps just before this message a restart has lost, and the largest
            priority. None if earlier messages are missing, which the writer can still send unless this one
            `is_oldest` of those that it holds.
        """
        writer, session, number, steps_before, steps, serial = header
        with self._serving(changes=True):
            stream = self._streams[writer]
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
                stream.after_loss, stream.lost = serial, steps_before - stream.steps
                self._cut(writer)
            if number >= stream.messages:
                stream.messages, stream.steps = number + bool(pieces), steps_before + steps
                try:
                    self._store(self._settings.locate(writer)[1], pieces)
                except Exception:
                    self._cut(writer)
                    raise
            return stream.lost if serial == stream.after_loss else 0, self._part.largest

    def _store(self, envs: slice, pieces: list[Any]) -> None:
        for verb, *args in pieces:
            getattr(self._part, verb)(envs, *args)

    def _buffer_ids(self, ids: np.ndarray) -> np.ndarray:
        """Return the buffer's ids for flat ids of the service. Those that a restart lost become null."""
        words, tags = ids[:, :2], ids[:, 2]
        valid = tags == self._tag
        if valid.all():
            return words
        numbers = from_words(words)
        envs = np.clip(numbers >> env_shift(self._buffer.num_envs), 0, self._buffer.num_envs - 1)
        for tag, heads in self._runs:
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
        with self._serving():
            self._part.learn_largest(largest)
            try:
                rows = self._rows(query.run(self._buffer, "sample", count)) if count else None
            except NotEnoughData:
                rows = None
            # The mass only decides how rows are shared among shards, so a single shard skips the sum.
            lone = rows is not None and self._settings.shards == 1
            log_mass = 0.0 if lone else self._part.log_mass(query.starts)
            return len(self._buffer), log_mass, self._part.largest, rows

    def get(self, ids: np.ndarray, query: Query) -> Rows:
        with self._serving():
            return self._rows(query.run(self._buffer, "get", self._buffer_ids(ids)))

    def update(self, ids: np.ndarray, values: dict[int, np.ndarray]) -> None:
        with self._serving(changes=True):
            self._part.overwrite(self._buffer_ids(ids), values)

    def update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> float:
        with self._serving(changes=True):
            self._buffer.update_priorities(self._buffer_ids(ids), priorities)
            return self._part.largest

    def set_excluded(self, method: str, ids: np.ndarray) -> None:
        with self._serving(changes=True):
            getattr(self._buffer, method)(self._buffer_ids(ids))

    def learn_largest(self, priority: float) -> None:
        with self._serving():
            self._part.learn_largest(priority)

    def priorities(self, ids: np.ndarray) -> np.ndarray:
        with self._serving():
            return self._buffer.priorities(self._buffer_ids(ids))

    def future_ids(
        self, ids: np.ndarray, decay: float | None, overflow: str
    ) -> tuple[np.ndarray, np.ndarray]:
        with self._serving():
            later, distance = self._buffer.future_ids(self._buffer_ids(ids), decay=decay, overflow=overflow)
            return tagged(later, self._tag), distance

    def ids(self, newest: int | None, envs: slice, margin: tuple[int, int] | None) -> np.ndarray:
        with self._serving():
            ids = self._buffer.ids(newest) if margin is None else self._buffer.ids(newest, margin=margin)
            return tagged(ids if newest is None else ids[:, envs], self._tag)

    def contents(self, paths: tuple[str, ...]) -> list[np.ndarray]:
        with self._serving():
            values: Any = list(self._buffer.contents(paths).values())
            return optree.tree_leaves(values, namespace=NAMESPACE)

    def size(self) -> int:
        with self._serving():
            return len(self._buffer)

    def nbytes(self) -> int:
        with self._serving():
            return self._buffer.nbytes

    def num_added(self) -> int:
        with self._serving():
            return self._buffer.num_added

    def noticed_cuts(self) -> int:
        with self._serving():
            return self._buffer.noticed_cuts

    def reseed(self, seed: int) -> None:
        with self._serving(changes=True):
            self._buffer.reseed(seed)

    def note_dataset(self, metadata: dict[str, Any], doubt: str | None) -> None:
        """Keep what a preloaded dataset brings besides its steps."""
        with self._serving(changes=True):
            engine = engine_of(self._buffer)
            engine.metadata.update(metadata)
            engine.doubt = doubt or engine.doubt

    def clear(self) -> None:
        with self._serving(changes=True):
            self._buffer.clear()
