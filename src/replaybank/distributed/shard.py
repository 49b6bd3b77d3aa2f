"""The actor that holds one host buffer. It answers calls in order, and never waits for another actor."""

import logging
import pickle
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
from replaybank.core.ids import NULL, env_shift, from_words, to_words, written_ids
from replaybank.core.leaves import INT32
from replaybank.core.options import Prioritized
from replaybank.core.records import NAMESPACE, Windows
from replaybank.distributed.disk_work import DiskWork
from replaybank.distributed.queries import Query
from replaybank.distributed.settings import Settings
from replaybank.distributed.shard_folder import FolderReport, ShardFolder
from replaybank.host.buffer import engine_of
from replaybank.host.items import ItemBuffer
from replaybank.host.samplers.drawing import log_start_mass

_LOG = logging.getLogger(__name__)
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
            self._runs = notes["lives"][-_RUNS_KEPT:]  # The ledger's word for runs.
            # Otherwise all services that resume from one copy would draw alike, whatever their seeds.
            if not self._restarted:
                self._buffer.reseed(self._seed)
        else:
            self._buffer = self._settings.build(self._settings.shard_config(self._number), self._seed)
        self._engine = engine_of(self._buffer)
        self._store, self._sampler, self._started = self._engine.opened(), self._engine.sampler, True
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
                _LOG.exception("Shard %d could not save, and will try again.", self._number)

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

    def poll(self, ticket: str, job: str, *args: Any) -> tuple[bool, Any]:
        """Begin `_save` or `_record_joint_save`, or look in on it. Return whether it has ended, and its result."""
        with self._serving():
            return self._disk.poll(ticket, getattr(self, f"_{job}"), *args)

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
                "lives": [*self._runs, (self._tag, self._engine.heads.tolist())],
            }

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
            envs = self._settings.locate(writer)[1]
            self._store.cut(np.ones(envs.stop - envs.start, bool), envs.start)

    def write(self, header: tuple[int, ...], is_oldest: bool, pieces: list[Any]) -> tuple[int, float] | None:
        """Store a session's next message, once. `_apply` shows what its `pieces` can be.

        A message's serial is its own, even if it is empty and so shares its number with the next.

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
                    self._apply(self._settings.locate(writer)[1], pieces)
                except Exception:
                    self._cut(writer)
                    raise
            return stream.lost if serial == stream.after_loss else 0, self._sampler.largest_priority

    def _apply(self, envs: slice, pieces: list[Any]) -> None:
        checker = self._settings.one_writer.checker
        for piece in pieces:
            match piece:
                case "packed", data:
                    self._store.extend(checker.unpack, [data], envs.start)
                case "priorities", written, priorities:
                    # They belong to the packed write just before, whose mask was `written`.
                    written = written.reshape(-1, checker.envs)
                    firsts = self._engine.heads[envs] - written.sum(axis=0)
                    self._sampler.assign(written_ids(firsts, written), priorities)
                case "arrays", arrays, priorities:
                    self._engine.append_arrays(checker, arrays, priorities, first_env=envs.start)
                case "cut", mask:
                    self._store.cut(np.frombuffer(mask, bool), envs.start)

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

    def _tagged(self, words: np.ndarray) -> np.ndarray:
        """Turn the buffer's ids into the service's."""
        return np.concatenate([words, np.full((*words.shape[:-1], 1), self._tag, INT32)], axis=-1)

    def _read(self, verb: str, first: Any, query: Query) -> list[np.ndarray]:
        """Return the leaves of a query's record. Under `Prioritized`, its `weight` holds the rows' masses."""
        record = getattr(self._buffer, verb + query.suffix)(first, **query.options)
        is_windows = isinstance(record, Windows)
        if isinstance(self._buffer.sampler, Prioritized):
            drawn, present = (record.start, record.mask[:, 0]) if is_windows else (record.ids, record.mask)
            record.weight = self._sampler.weighed_masses(np.where(present, from_words(drawn), NULL))
        if is_windows:
            record.start = self._tagged(record.start)
        record.ids = self._tagged(record.ids)
        return optree.tree_leaves(record, namespace=NAMESPACE)

    def draw(self, query: Query, count: int, largest: float) -> tuple[int, float, float, list[np.ndarray]]:
        """Return the size, the log of the mass that the query draws from, the largest priority, and any leaves."""
        with self._serving():
            self._sampler.raise_largest_priority(largest)
            try:
                leaves = self._read("sample", count, query) if count else []
            except NotEnoughData:
                leaves = []
            # The mass only decides how rows are shared among shards, so a single shard skips the sum.
            is_alone = leaves and self._settings.shards == 1
            log_mass = 0.0 if is_alone else log_start_mass(self._store, self._sampler, query.starts)
            return len(self._buffer), log_mass, self._sampler.largest_priority, leaves

    def in_pieces(self, count: int, method: str, *args: Any) -> list[bytes]:
        """Return the pickle of a method's reply, cut into `count` pieces."""
        data = pickle.dumps(getattr(self, method)(*args), pickle.HIGHEST_PROTOCOL)
        length = -(-len(data) // count)
        return [data[i * length : (i + 1) * length] for i in range(count)]

    def get(self, ids: np.ndarray, query: Query) -> list[np.ndarray]:
        with self._serving():
            return self._read("get", self._buffer_ids(ids), query)

    def update(self, ids: np.ndarray, fields: list[int], *values: np.ndarray) -> None:
        with self._serving(changes=True):
            checked = self._engine.checked_ids(self._buffer_ids(ids))
            self._engine.overwrite(checked, dict(zip(fields, values, strict=True)))

    def reweigh(self, ids: np.ndarray, method: str, *args: Any) -> float:
        """Call the buffer's `update_priorities`, `exclude` or `include`, and return the largest priority."""
        with self._serving(changes=True):
            getattr(self._buffer, method)(self._buffer_ids(ids), *args)
            return self._sampler.largest_priority

    def learn_largest(self, priority: float) -> None:
        with self._serving():
            self._sampler.raise_largest_priority(priority)

    def priorities(self, ids: np.ndarray) -> list[np.ndarray]:
        with self._serving():
            return [self._buffer.priorities(self._buffer_ids(ids))]

    def future_ids(self, ids: np.ndarray, decay: float | None, overflow: str) -> list[np.ndarray]:
        with self._serving():
            later, distance = self._buffer.future_ids(self._buffer_ids(ids), decay=decay, overflow=overflow)
            return [self._tagged(later), distance]

    def ids(self, newest: int | None, envs: slice, margin: tuple[int, int] | None) -> np.ndarray:
        with self._serving():
            ids = self._buffer.ids(newest) if margin is None else self._buffer.ids(newest, margin=margin)
            return self._tagged(ids if newest is None else ids[:, envs])

    def contents(self, paths: tuple[str, ...]) -> list[np.ndarray]:
        with self._serving():
            values: Any = list(self._buffer.contents(paths).values())
            return optree.tree_leaves(values, namespace=NAMESPACE)

    def count(self, name: str) -> int:
        """Return the buffer's `size`, `nbytes`, `num_added` or `noticed_cuts`."""
        with self._serving():
            return len(self._buffer) if name == "size" else getattr(self._buffer, name)

    def change(self, method: str, *args: Any) -> None:
        """Call the buffer's `clear` or `reseed`."""
        with self._serving(changes=True):
            getattr(self._buffer, method)(*args)

    def note_dataset(self, metadata: dict[str, Any], doubt: str | None) -> None:
        """Keep what a preloaded dataset brings besides its steps."""
        with self._serving(changes=True):
            self._engine.metadata.update(metadata)
            self._engine.doubt = doubt or self._engine.doubt
