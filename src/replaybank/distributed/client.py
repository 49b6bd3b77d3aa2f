"""The calls that a client makes on a running service. `service.py` has how it starts, is handed out and ends."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import optree

from replaybank.core.arguments import fraction, whole_number
from replaybank.core.chunks import Offsets, Pad
from replaybank.core.config import Configured
from replaybank.core.hindsight import Overflow, clips
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.leaves import PRIORITIES, conform
from replaybank.core.options import Boundaries, Hindsight, Prioritized
from replaybank.core.records import NAMESPACE, Array, Batch, Chunks, Transitions, Tree, Windows
from replaybank.distributed import queries
from replaybank.distributed.drawing import Drawer
from replaybank.distributed.launch import Actors
from replaybank.distributed.limiter import Allowance, RateLimiter, recount
from replaybank.distributed.priorities import Priorities
from replaybank.distributed.queries import Query
from replaybank.distributed.remote import Call, ask_all, results
from replaybank.distributed.routes import Routes
from replaybank.distributed.sender import Sender
from replaybank.distributed.settings import Settings
from replaybank.host.replay import ReplayBuffer
from replaybank.host.samplers.making import generator_state
from replaybank.host.sequences import SequenceBuffer
from replaybank.host.updates import check_priorities


def split_seed(seed: Seed, shards: int) -> list[int]:
    """Return a seed for each shard, and last one for the client."""
    return np.random.SeedSequence(generator_state(seed)).generate_state(shards + 1).tolist()


class Client(Configured):
    """The buffer's methods of a `ReplayService`. That sets these attributes, which are all that a copy gets."""

    _settings: Settings
    _actors: Actors
    _limiter: RateLimiter | None
    _prefetch: int
    _folder: Path | None
    _number: int | None  # The writer that this client is, if any.
    _metered: bool

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Client.__annotations__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()

    def _connect(self) -> None:
        settings, gate, shards = self._settings, self._actors.gate, self._actors.shards
        self._config, self._shards, self._owner = settings.config, shards, False
        self._priorities, self._sender = Priorities(shards), None
        if self._number is not None:
            inserts = Allowance(gate if self._metered else None, shards, inserting=True)
            shard = shards[settings.locate(self._number)[0]]
            self._sender = Sender(settings, self._number, shard, inserts, self._priorities)
        wait_for = self._limiter.min_size if self._limiter else None
        samples = Allowance(gate, shards, inserting=False)
        nudge = self._sender.nudge if self._sender else lambda: None
        self._drawer = Drawer(settings, shards, self._prefetch, wait_for, samples, self._priorities, nudge)

    @property
    def num_envs(self) -> int | None:
        """The length of a write's env axis, or None if it has none."""
        return self._settings.num_envs

    def _writing(self) -> Sender:
        if self._sender is None:
            raise ValueError(
                f"This service has {self._settings.writers} writers, and this client is none of them. "
                "Write through service.writer(number)."
            )
        return self._sender

    def _require(self, what: str, *kinds: type) -> None:
        if self._settings.kind not in kinds:
            expected = " or ".join(kind.__name__ for kind in kinds)
            raise TypeError(
                f"{what}: expected a service of {expected}, got one of {self._settings.kind.__name__}."
            )

    def _done(self, done: Array) -> Array:
        if done is not False:
            self._require("done", SequenceBuffer)
        return done if self._settings.kind is SequenceBuffer else None

    def _note_interrupt(self) -> None:
        if self._sender is not None:
            self._sender.needs_cut = True

    def add(
        self,
        x: Tree,
        mask: ArrayLike | None = None,
        *,
        done: ArrayLike = False,
        priority: ArrayLike | None = None,
    ) -> None:
        """Write one item, row or step (one for each env).

        If this raises an error, nothing was written. If Ctrl-C interrupts it, the write is stored whole or
        not at all, and the writer's episodes are cut before its next write.
        """
        try:
            self._writing().add(x, mask, priority, self._done(done))
        except (KeyboardInterrupt, SystemExit):
            self._note_interrupt()
            raise

    def extend(
        self,
        xs: Tree,
        mask: ArrayLike | None = None,
        *,
        done: ArrayLike = False,
        priority: ArrayLike | None = None,
    ) -> None:
        """Like `add`, with one more leading axis on every argument."""
        try:
            self._writing().extend(xs, mask, priority, self._done(done))
        except (KeyboardInterrupt, SystemExit):
            self._note_interrupt()
            raise

    def cut(self, mask: ArrayLike | None = None) -> None:
        """End the episodes of this writer's envs, or of those in `mask`."""
        try:
            self._require("cut", SequenceBuffer, ReplayBuffer)
            self._writing().cut(mask)
        except (KeyboardInterrupt, SystemExit):
            self._note_interrupt()
            raise

    def flush(self, *, durable: bool = False) -> None:
        """Wait until the shards have this client's writes and updates, and drop the batches it drew ahead.

        With `durable`, also wait until this writer's shard has them in a checkpoint.
        """
        if durable:
            self._writing()
            self._require_folder("durable")
        if self._sender is not None:
            self._sender.flush(durable)
        self._priorities.flush()
        self._drawer.forget()
        if not self._metered:
            recount(self._actors.gate, self._shards)

    def _count(self, name: str) -> int:
        self._drawer.nudge()
        return sum(ask_all(self._shards, "count", name))

    def __len__(self) -> int:
        """The number of steps that the shards hold."""
        return self._count("size")

    @property
    def nbytes(self) -> int:
        """The bytes of memory that the shards' buffers hold."""
        return self._count("nbytes")

    @property
    def num_added(self) -> int:
        """The number of steps that the shards ever stored, less those that a crash lost."""
        return self._count("num_added")

    @property
    def noticed_cuts(self) -> int:
        """How many added steps had an `obs` other than the previous `next_obs`, with no end flag between."""
        return self._count("noticed_cuts")

    def reseed(self, seed: Seed) -> None:
        """Draw from here on as a service made with this `seed` would. The shards' draws change for all clients."""
        *seeds, own = split_seed(seed, len(self._shards))
        self._drawer.reseed(own)
        results([Call(shard, "change", "reseed", x) for shard, x in zip(self._shards, seeds, strict=True)])

    def is_full(self) -> bool:
        """Whether every env of every writer has used all its slots."""
        return len(self) == self._config.envs * self._config.slots

    def can_sample(
        self,
        length: int | None = None,
        boundaries: Boundaries = "cross",
        *,
        margin: tuple[int, int] | None = None,
    ) -> bool:
        """Whether the shards hold `min_size` steps, and a step, such a window or a step with `margin` can be drawn."""
        episodic = {"length": length, "margin": margin, "boundaries": boundaries == "episode" or None}
        for name, given in episodic.items():
            if given is not None:
                self._require(name, SequenceBuffer, ReplayBuffer)
        size, log_masses = self._drawer.survey(Query("", {}, self._config.starts(length, boundaries, margin)))
        return size >= self.min_size and bool(log_masses.max() > -np.inf)

    @overload
    def sample(
        self,
        batch_size: int,
        *,
        gamma: float,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: float | None = None,
    ) -> Transitions[np.ndarray]: ...
    @overload
    def sample(
        self, batch_size: int, length: int, boundaries: Boundaries = "cross", *, beta: float | None = None
    ) -> Windows[np.ndarray]: ...
    @overload
    def sample(self, batch_size: int, *, beta: float | None = None) -> Batch[np.ndarray]: ...
    @overload
    def sample(self, batch_size: int, *args: Any, **options: Any) -> Any: ...
    def sample(self, batch_size: int, *args: Any, **options: Any) -> Any:
        """Draw from all shards as from one buffer. Takes and returns what `kind.sample` does."""
        return self._sample(batch_size, *self._query(queries.OF_KIND[self._settings.kind], *args, **options))

    def sample_sequences(self, batch_size: int, *args: Any, **options: Any) -> Windows[np.ndarray]:
        """Draw windows, as `ReplayBuffer.sample_sequences` does."""
        self._require("sample_sequences", ReplayBuffer)
        return self._sample(batch_size, *self._query(queries.windows, *args, **options))

    @overload
    def get(
        self,
        ids: ArrayLike,
        *,
        gamma: float,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: float | None = None,
    ) -> Transitions[np.ndarray]: ...
    @overload
    def get(
        self, ids: ArrayLike, length: int, boundaries: Boundaries = "cross", *, beta: float | None = None
    ) -> Windows[np.ndarray]: ...
    @overload
    def get(self, ids: ArrayLike, *, beta: float | None = None) -> Batch[np.ndarray]: ...
    @overload
    def get(self, ids: ArrayLike, *args: Any, **options: Any) -> Any: ...
    def get(self, ids: ArrayLike, *args: Any, **options: Any) -> Any:
        """Like `sample`, for the given ids. The limiter does not count these."""
        return self._get(ids, *self._query(queries.OF_KIND[self._settings.kind], *args, **options))

    def get_sequences(self, ids: ArrayLike, *args: Any, **options: Any) -> Windows[np.ndarray]:
        """Like `sample_sequences`, from the given starts."""
        self._require("get_sequences", ReplayBuffer)
        return self._get(ids, *self._query(queries.windows, *args, **options))

    def sample_chunks(
        self,
        batch_size: int,
        offsets: Offsets,
        *,
        pad: Pad = "edge",
        margin: tuple[int, int] = (0, 0),
        beta: float | None = None,
    ) -> Chunks[np.ndarray]:
        """Draw chunks, as `ReplayBuffer.sample_chunks` does. Only the fields that are asked for travel."""
        self._require("sample_chunks", SequenceBuffer, ReplayBuffer)
        count = whole_number("batch_size", batch_size)
        query, beta = self._query(queries.chunks, "batch_size", count, offsets, pad, beta=beta)
        return self._sample(count, queries.with_margin(self._settings, query, margin), beta)

    def get_chunks(
        self, ids: ArrayLike, offsets: Offsets, *, pad: Pad = "edge", beta: float | None = None
    ) -> Chunks[np.ndarray]:
        """Like `sample_chunks`, for the given ids."""
        self._require("get_chunks", SequenceBuffer, ReplayBuffer)
        count = len(Routes(self._shards, ids).ids)
        return self._get(ids, *self._query(queries.chunks, "ids", count, offsets, pad, beta=beta))

    def _query(self, make: Any, *args: Any, beta: Any = None, **options: Any) -> tuple[Query, float | None]:
        """Check a read. `beta` stays out of the query, so that batches drawn ahead serve whatever it is."""
        has_beta = beta is not None or isinstance(self.sampler, Prioritized)
        return make(self._settings, *args, **options), self._config.beta(beta) if has_beta else None

    def _sample(self, batch_size: int, query: Query, beta: float | None) -> Any:
        return queries.weighed(self._drawer.sample(whole_number("batch_size", batch_size), query), beta)

    def _get(self, ids: Array, query: Query, beta: float | None) -> Any:
        leaves = Routes(self._shards, ids).read("get", query)
        return queries.weighed(queries.structure(self._settings, query).unflatten(leaves), beta)

    def future_ids(
        self, ids: ArrayLike, *, decay: float | None = None, overflow: Overflow = "redraw"
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each id, draw a step from itself to its episode's last stored one, as the host buffer does."""
        self._require("future_ids", SequenceBuffer, ReplayBuffer)
        decay = None if decay is None else fraction("decay", decay)
        clips(overflow, decay)
        later, distance = Routes(self._shards, ids).read("future_ids", decay, overflow)
        return later, distance

    def update(
        self,
        ids: ArrayLike,
        values: Tree = None,
        *,
        reward: ArrayLike | None = None,
        action: Tree = None,
        mask: ArrayLike | None = None,
    ) -> None:
        """Overwrite stored fields, as the host buffer does, and wait until that is done."""
        routes, layout = Routes(self._shards, ids, mask), self._settings.layout
        given, columns = layout.split_update(values, reward, action), []
        for number, value in given.items():
            field = layout.fields[number]
            array = conform(field, value, routes.shape, "Each value needs the leading axes of the ids.")
            columns.append(array.reshape(len(routes.ids), *field.shape))
        results(routes.calls("update", list(given), columns=columns))

    def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> None:
        """Send each priority to its shard, without waiting. Stale ids are skipped, as are those not in `mask`."""
        self._config.prioritized("update_priorities")
        routes = Routes(self._shards, ids, mask)
        values = conform(PRIORITIES, priorities, routes.shape, "Give one for each id.").reshape(-1)
        check_priorities("priorities", values[routes.chosen])
        self._priorities.send(routes.calls("reweigh", "update_priorities", columns=[values]))

    def priorities(self, ids: ArrayLike) -> np.ndarray:
        """Return the priorities of `ids` as float32, 0 for a stale one."""
        self._config.prioritized("priorities")
        return Routes(self._shards, ids).read("priorities")[0]

    def exclude(self, ids: ArrayLike, *, mask: ArrayLike | None = None) -> None:
        """Bar steps from draws, as the host buffer does, and wait until that is done.

        This client drops the batches that it drew ahead. Another client's may hold the steps for 2 seconds more.
        """
        self._set_excluded("exclude", ids, mask)

    def include(self, ids: ArrayLike, *, mask: ArrayLike | None = None) -> None:
        """Undo `exclude`, and wait until that is done."""
        self._set_excluded("include", ids, mask)

    def _set_excluded(self, method: str, ids: Any, mask: Any) -> None:
        self._config.prioritized(method)
        try:
            results(Routes(self._shards, ids, mask).calls("reweigh", method))
        finally:
            self._drawer.forget()

    def ids(self, newest: int | None = None, *, margin: tuple[int, int] | None = None) -> np.ndarray:
        """Flush, and return the ids of `contents()`, or with `newest=k` each env's latest k.

        Those are `[k, env]`: a writer's own envs (no axis without `num_envs`), and otherwise all writers'.
        With `margin`, excluded steps and those that lack it are left out, or with `newest` are null.
        """
        if margin is not None:
            self._require("margin", SequenceBuffer, ReplayBuffer)
            self._config.margin(margin)
        newest = None if newest is None else whole_number("newest", newest, 0)
        self.flush()
        if newest is None or self._number is None:
            parts = ask_all(self._shards, "ids", newest, slice(None), margin)
            return np.concatenate(parts, axis=0 if newest is None else 1)
        shard, envs = self._settings.locate(self._number)
        return self._shards[shard].ask("ids", newest, envs if self.num_envs else envs.start, margin).copy()

    def contents(self, fields: Sequence[str] | None = None) -> Tree:
        """Flush, and copy all that is stored, or only `fields`: oldest first, env after env, writer after writer."""
        known = self._settings.paths
        paths = ("",) if fields is None else known.checked(fields)
        self.flush()
        columns = map(np.concatenate, zip(*ask_all(self._shards, "contents", paths), strict=True))
        numbers: Tree = [known.numbers(path) for path in paths]
        values: Tree = optree.tree_structure(numbers, namespace=NAMESPACE).unflatten(columns)
        return values[0] if fields is None else dict(zip(paths, values, strict=True))

    def clear(self) -> None:
        """Flush, and empty every shard."""
        self.flush()
        ask_all(self._shards, "change", "clear")
        recount(self._actors.gate, self._shards)

    def _require_folder(self, what: str) -> None:
        if self._folder is None:
            raise ValueError(f"{what}: expected a service with folder=, got one that keeps no checkpoints.")
