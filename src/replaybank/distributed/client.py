"""The calls that a client makes on a running service. `service.py` has how it starts, is handed out and ends."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import optree

from replaybank.core.arguments import fraction, whole_number
from replaybank.core.chunks import Offsets, Pad
from replaybank.core.config import Configured
from replaybank.core.hindsight import Overflow, clips
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.ids import batch_shape, stacked_ids
from replaybank.core.leaves import PRIORITIES, conform
from replaybank.core.options import Boundaries, Hindsight
from replaybank.core.records import NAMESPACE, Array, Batch, Chunks, Transitions, Tree, Windows
from replaybank.distributed import queries
from replaybank.distributed.drawing import Drawer
from replaybank.distributed.launch import Actors
from replaybank.distributed.limiter import recount
from replaybank.distributed.priorities import Priorities
from replaybank.distributed.remote import Call, Remote, ask_all, results
from replaybank.distributed.sender import Sender
from replaybank.distributed.settings import Settings
from replaybank.host.items import ItemBuffer
from replaybank.host.replay import ReplayBuffer
from replaybank.host.samplers.making import generator_state
from replaybank.host.sequences import SequenceBuffer
from replaybank.host.updates import check_priorities

_READS: dict[Any, Callable[..., tuple[queries.Query, float | None]]] = {
    ItemBuffer: queries.items,
    ReplayBuffer: queries.transitions,
    SequenceBuffer: queries.windows,
}


def split_seed(seed: Seed, shards: int) -> np.ndarray:
    """Return a seed for each shard, and last one for the client."""
    return np.random.SeedSequence(generator_state(seed)).generate_state(shards + 1)


class Client(Configured):
    """The buffer's methods of a `ReplayService`, which sets these attributes."""

    _settings: Settings
    _actors: Actors
    _shards: list[Remote]
    _folder: Path | None
    _number: int | None  # The writer that this client is, if any.
    _metered: bool
    _sender: Sender | None  # None without `_number`.
    _drawer: Drawer
    _priorities: Priorities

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

    def _done(self, done: Array) -> tuple[Array, ...]:
        if done is not False:
            self._require("done", SequenceBuffer)
        return (done,) if self._settings.kind is SequenceBuffer else ()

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
            self._writing().add(x, mask, priority, *self._done(done))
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
            self._writing().extend(xs, mask, priority, *self._done(done))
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

    def _nudge(self) -> None:
        if self._sender is not None:
            self._sender.nudge()

    def __len__(self) -> int:
        """The number of steps that the shards hold."""
        self._nudge()
        return sum(ask_all(self._shards, "size"))

    @property
    def nbytes(self) -> int:
        """The bytes of memory that the shards' buffers hold."""
        return sum(ask_all(self._shards, "nbytes"))

    @property
    def num_added(self) -> int:
        """The number of steps that the shards ever stored, less those that a crash lost."""
        self._nudge()
        return sum(ask_all(self._shards, "num_added"))

    @property
    def noticed_cuts(self) -> int:
        """How many of those did not follow from the step before, with no flag between."""
        self._nudge()
        return sum(ask_all(self._shards, "noticed_cuts"))

    def reseed(self, seed: Seed) -> None:
        """Draw from here on as a service made with this `seed` would. The shards' draws change for all clients."""
        seeds = split_seed(seed, len(self._shards)).tolist()
        self._drawer.reseed(seeds[-1])
        results([Call(shard, "reseed", own) for shard, own in zip(self._shards, seeds, strict=False)])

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
        for name, given in (
            ("length", length),
            ("margin", margin),
            ("boundaries", boundaries == "episode" or None),
        ):
            if given is not None:
                self._require(name, SequenceBuffer, ReplayBuffer)
        self._config.starts(length, boundaries, margin)
        if margin is None:
            query, _ = queries.windows(self._settings, 1 if length is None else length, boundaries)
        else:
            query = queries.with_margin(self._settings, margin)
        self._nudge()
        size, log_masses = self._drawer.survey(query)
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
        query, beta = _READS[self._settings.kind](self._settings, *args, **options)
        return self._drawer.sample(whole_number("batch_size", batch_size), query, beta, self._nudge)

    def sample_sequences(self, batch_size: int, *args: Any, **options: Any) -> Windows[np.ndarray]:
        """Draw windows, as `ReplayBuffer.sample_sequences` does."""
        self._require("sample_sequences", ReplayBuffer)
        query, beta = queries.windows(self._settings, *args, **options)
        return self._drawer.sample(whole_number("batch_size", batch_size), query, beta, self._nudge)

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
        return self._get(ids, *_READS[self._settings.kind](self._settings, *args, **options))

    def get_sequences(self, ids: ArrayLike, *args: Any, **options: Any) -> Windows[np.ndarray]:
        """Like `sample_sequences`, from the given starts."""
        self._require("get_sequences", ReplayBuffer)
        return self._get(ids, *queries.windows(self._settings, *args, **options))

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
        query, beta = queries.chunks(self._settings, "batch_size", count, offsets, pad, margin, beta)
        return self._drawer.sample(count, query, beta, self._nudge)

    def get_chunks(
        self, ids: ArrayLike, offsets: Offsets, *, pad: Pad = "edge", beta: float | None = None
    ) -> Chunks[np.ndarray]:
        """Like `sample_chunks`, for the given ids."""
        self._require("get_chunks", SequenceBuffer, ReplayBuffer)
        count = math.prod(batch_shape(stacked_ids(ids), queries.ID_WIDTH))
        return self._get(ids, *queries.chunks(self._settings, "ids", count, offsets, pad, (0, 0), beta))

    def future_ids(
        self, ids: ArrayLike, *, decay: float | None = None, overflow: Overflow = "redraw"
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each id, draw a step from itself to its episode's last stored one, as the host buffer does."""
        self._require("future_ids", SequenceBuffer, ReplayBuffer)
        decay = None if decay is None else fraction("decay", decay)
        clips(overflow, decay)
        flat, shape, positions = queries.route(ids, len(self._shards))
        calls = [
            Call(self._shards[s], "future_ids", flat[where], decay, overflow)
            for s, where in positions.items()
        ]
        later, distance = (
            queries.interleave(parts, list(positions.values())) for parts in zip(*results(calls), strict=True)
        )
        return later.reshape(*shape, queries.ID_WIDTH), distance.reshape(shape)

    def _get(self, ids: Array, query: queries.Query, beta: float | None) -> Any:
        flat, shape, positions = queries.route(ids, len(self._shards))
        parts = results([Call(self._shards[s], "get", flat[where], query) for s, where in positions.items()])
        return queries.join(
            queries.structure(self._settings, query), parts, list(positions.values()), shape, beta
        )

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
        flat, shape, positions = queries.route(ids, len(self._shards), mask)
        layout, hint = self._settings.layout, "Each value needs the leading axes of the ids."
        arrays = {}
        for number, value in layout.split_update(values, reward, action).items():
            field = layout.fields[number]
            arrays[number] = conform(field, value, shape, hint).reshape(len(flat), *field.shape)
        calls = [
            Call(self._shards[shard], "update", flat[where], {n: array[where] for n, array in arrays.items()})
            for shard, where in positions.items()
        ]
        results(calls)

    def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> None:
        """Send each priority to its shard, without waiting. Stale ids are skipped, as are those not in `mask`."""
        self._config.prioritized("update_priorities")
        flat, shape, positions = queries.route(ids, len(self._shards), mask)
        values = conform(PRIORITIES, priorities, shape, "Give one for each id.").reshape(-1)
        for where in positions.values():
            check_priorities("priorities", values[where])
        self._priorities.send(flat, values, positions)

    def priorities(self, ids: ArrayLike) -> np.ndarray:
        """Return the priorities of `ids` as float32, 0 for a stale one."""
        self._config.prioritized("priorities")
        flat, shape, positions = queries.route(ids, len(self._shards))
        parts = results([Call(self._shards[s], "priorities", flat[where]) for s, where in positions.items()])
        return queries.interleave(parts, list(positions.values())).reshape(shape)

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
        flat, _, positions = queries.route(ids, len(self._shards), mask)
        try:
            results(
                [Call(self._shards[s], "set_excluded", method, flat[where]) for s, where in positions.items()]
            )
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
            return np.concatenate(
                ask_all(self._shards, "ids", newest, slice(None), margin), axis=int(newest is not None)
            )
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
        ask_all(self._shards, "clear")
        recount(self._actors.gate, self._shards)

    def _require_folder(self, what: str) -> None:
        if self._folder is None:
            raise ValueError(f"{what}: expected a service with folder=, got one that keeps no checkpoints.")
