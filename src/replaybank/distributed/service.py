"""The replay service, as its users see it."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from replaybank.checkpoint.files import as_folder
from replaybank.core.arguments import fraction, real_number, whole_number
from replaybank.core.chunks import Offsets, Pad
from replaybank.core.config import UNIFORM, Configured
from replaybank.core.ids import batch_shape, stacked_ids
from replaybank.core.leaves import PRIORITIES, conform
from replaybank.core.options import Boundaries, Sampler
from replaybank.core.records import Array, Chunks, Step, Tree
from replaybank.distributed import queries
from replaybank.distributed.drawing import Drawer
from replaybank.distributed.launch import launch
from replaybank.distributed.limiter import Allowance, RateLimiter, recount
from replaybank.distributed.placement import check_options
from replaybank.distributed.priorities import Priorities
from replaybank.distributed.remote import Call, ask_all, finish_if_interrupted, poll_all, results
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
_PICKLED = ("_settings", "_actors", "_limiter", "_prefetch", "_folder", "_number", "_metered")


def _split_seed(seed: Any, shards: int) -> np.ndarray:
    """Return a seed for each shard, and last one for the client."""
    return np.random.SeedSequence(generator_state(seed)).generate_state(shards + 1)


class ReplayService(Configured):
    """One replay buffer, kept in Ray actors. Pass it to any task or actor: each copy is a client.

    It has the methods of `kind` but for cursors, with the same arguments. Writes and priority updates return
    before a shard has them, and `flush` waits for that. Ids are int32 `[..., 3]`.

    Args:
        kind: `ItemBuffer`, `SequenceBuffer` or `ReplayBuffer`.
        capacity: How many steps to keep in all. Every env of every writer has an equal part.
        num_envs: The env axis of one writer's writes, if they have one.
        example: One item, row or step, which fixes shapes and dtypes.
        writers: How many clients can write at a time. See `writer`.
        shards: How many actors hold the data, at most `writers`.
        limiter: Makes calls wait, where without it `sample` raises `NotEnoughData`.
        folder: Where shards keep their checkpoints. If it holds some, the service resumes from them.
        save_every: The seconds between checkpoints in `folder`, or None for none but those asked for.
        prefetch: The most batches that a client draws ahead, once it repeats a call.
        timeout: The seconds after which the limiter raises `TimeoutError`, and a silent shard
            `ConnectionError`.
        shard_options: Ray's actor options, such as `resources`, for all shards or as a list for each.
            Each shard reserves the memory that it will need, unless these give `memory`. That
            estimate leaves out compressed fields.
        min_size, sampler, frame_stack, stack_axis, compress, seed: As for `kind`.
    """

    def __init__(
        self,
        kind: type[ItemBuffer | SequenceBuffer | ReplayBuffer],
        capacity: int,
        num_envs: int | None = None,
        *,
        example: Tree,
        writers: int = 1,
        shards: int = 1,
        limiter: RateLimiter | None = None,
        folder: str | os.PathLike[str] | None = None,
        save_every: float | None = 60.0,
        prefetch: int = 8,
        timeout: float = 60.0,
        shard_options: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        min_size: int = 1,
        sampler: Sampler = UNIFORM,
        frame_stack: int | Mapping[Any, Any] = 1,
        stack_axis: int | Mapping[Any, Any] = 0,
        compress: bool | Sequence[str] = False,
        seed: Any = None,
    ) -> None:
        if not isinstance(limiter, RateLimiter | None):
            raise TypeError(f"limiter: expected a RateLimiter or None, got {limiter!r}.")
        min_size = max(whole_number("min_size", min_size, 0), limiter.min_size if limiter else 0)
        options = {
            "min_size": min_size,
            "sampler": sampler,
            "frame_stack": frame_stack,
            "stack_axis": stack_axis,
            "compress": compress,
        }
        self._settings = Settings.checked(kind, capacity, num_envs, writers, shards, example, **options)
        writers, shards = self._settings.writers, self._settings.shards
        self._limiter = limiter and replace(limiter, min_size=min_size)
        self._prefetch = whole_number("prefetch", prefetch, 0)
        self._folder = None if folder is None else as_folder(folder).resolve()
        self._number, self._metered = 0 if writers == 1 else None, True
        seeds = _split_seed(seed, shards)
        self._actors = launch(
            self._settings,
            self._limiter,
            seeds,
            self._folder,
            None if save_every is None else real_number("save_every", save_every, 0.01),
            check_options(shard_options, shards),
            real_number("timeout", timeout, 0.01),
        )
        self._connect(int(seeds[-1]))
        self._owner = True

    def _connect(self, seed: int | None = None) -> None:
        settings, gate = self._settings, self._actors.gate
        self._config, self._shards, self._owner = settings.config, self._actors.shards, False
        self._priorities = Priorities(self._shards)
        wait_for = self._limiter.min_size if self._limiter else None
        samples = Allowance(gate, self._shards, inserting=False)
        self._drawer = Drawer(
            settings, self._shards, self._prefetch, wait_for, samples, self._priorities, seed
        )
        self._sender = None
        if self._number is not None:
            inserts = Allowance(gate if self._metered else None, self._shards, inserting=True)
            shard = self._shards[settings.locate(self._number)[0]]
            self._sender = Sender(settings, self._number, shard, inserts, self._priorities)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()

    def __repr__(self) -> str:
        settings = self._settings
        counts = f"num_envs={settings.num_envs}, writers={settings.writers}, shards={settings.shards}"
        return f"ReplayService({settings.kind.__name__}, {self.capacity}, {counts}, sampler={self.sampler})"

    @property
    def num_envs(self) -> int | None:
        """The length of a write's env axis, or None if it has none."""
        return self._settings.num_envs

    def writer(self, number: int, *, metered: bool = True, timeout: float | None = None) -> Self:
        """Return a client that writes to the envs of one writer. With `writers=1`, every client does.

        Its first write ends the episodes open there, and shuts out the client that wrote there before.

        Args:
            number: From 0 to `writers - 1`.
            metered: If False, its writes never wait for the limiter and earn no samples: for offline data.
            timeout: In place of the service's.
        """
        state = self.__getstate__()
        state.update(
            _number=whole_number("number", number, 0, self._settings.writers - 1), _metered=bool(metered)
        )
        if timeout is not None:
            state["_actors"] = self._actors.with_timeout(real_number("timeout", timeout, 0.01))
        client = object.__new__(type(self))
        client.__setstate__(state)
        return client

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

    def add(self, x: Tree, mask: Array = None, *, done: Array = False, priority: Array = None) -> None:
        """Write one item, row or step (one for each env).

        If this raises an error, nothing was written. If Ctrl-C interrupts it, the write is stored whole or
        not at all, and the writer's episodes are cut before its next write.
        """
        try:
            self._writing().add(x, mask, priority, *self._done(done))
        except (KeyboardInterrupt, SystemExit):
            self._note_interrupt()
            raise

    def extend(self, xs: Tree, mask: Array = None, *, done: Array = False, priority: Array = None) -> None:
        """Like `add`, with one more leading axis on every argument."""
        try:
            self._writing().extend(xs, mask, priority, *self._done(done))
        except (KeyboardInterrupt, SystemExit):
            self._note_interrupt()
            raise

    def cut(self, mask: Array = None) -> None:
        """End the episodes of this writer's envs, or of those in `mask`."""
        try:
            self._require("cut", SequenceBuffer, ReplayBuffer)
            self._writing().cut(mask)
        except (KeyboardInterrupt, SystemExit):
            self._note_interrupt()
            raise

    def preload(self, source: Any, transform: Callable[[Step], Step] | None = None, **options: Any) -> None:
        """Spread a dataset over all envs, unmetered, before the writers start. See `ReplayBuffer.from_dataset`."""
        from replaybank.distributed.preload import open_feed, write_feed

        self._require("preload", ReplayBuffer)
        feed = open_feed(self._settings, source, transform, options)
        self.flush()
        if self._sender is not None:
            self._sender.reopen()
        writers = [self.writer(number, metered=False) for number in range(self._settings.writers)]
        write_feed(feed, writers, self.num_envs)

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

    def reseed(self, seed: Any) -> None:
        """Draw from here on as a service made with this `seed` would. The shards' draws change for all clients."""
        seeds = _split_seed(seed, len(self._shards)).tolist()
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

    def sample(self, batch_size: int, *args: Any, **options: Any) -> Any:
        """Draw from all shards as from one buffer. Takes and returns what `kind.sample` does."""
        query, beta = _READS[self._settings.kind](self._settings, *args, **options)
        return self._drawer.sample(whole_number("batch_size", batch_size), query, beta, self._nudge)

    def sample_sequences(self, batch_size: int, *args: Any, **options: Any) -> Any:
        """Draw windows, as `ReplayBuffer.sample_sequences` does."""
        self._require("sample_sequences", ReplayBuffer)
        query, beta = queries.windows(self._settings, *args, **options)
        return self._drawer.sample(whole_number("batch_size", batch_size), query, beta, self._nudge)

    def get(self, ids: Array, *args: Any, **options: Any) -> Any:
        """Like `sample`, for the given ids. The limiter does not count these."""
        return self._get(ids, *_READS[self._settings.kind](self._settings, *args, **options))

    def get_sequences(self, ids: Array, *args: Any, **options: Any) -> Any:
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
    ) -> Chunks:
        """Draw chunks, as `ReplayBuffer.sample_chunks` does. Only the fields that are asked for travel."""
        self._require("sample_chunks", SequenceBuffer, ReplayBuffer)
        count = whole_number("batch_size", batch_size)
        query, beta = queries.chunks(self._settings, "batch_size", count, offsets, pad, margin, beta)
        return self._drawer.sample(count, query, beta, self._nudge)

    def get_chunks(
        self, ids: Array, offsets: Offsets, *, pad: Pad = "edge", beta: float | None = None
    ) -> Chunks:
        """Like `sample_chunks`, for the given ids."""
        self._require("get_chunks", SequenceBuffer, ReplayBuffer)
        count = math.prod(batch_shape(stacked_ids(ids), queries.ID_WIDTH))
        return self._get(ids, *queries.chunks(self._settings, "ids", count, offsets, pad, (0, 0), beta))

    def future_ids(self, ids: Array, *, decay: float | None = None) -> tuple[Array, Array]:
        """For each id, draw a step from itself to its episode's last stored one, as the host buffer does."""
        self._require("future_ids", SequenceBuffer, ReplayBuffer)
        decay = None if decay is None else fraction("decay", decay)
        flat, shape, positions = queries.route(ids, len(self._shards))
        calls = [Call(self._shards[s], "future_ids", flat[where], decay) for s, where in positions.items()]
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
        ids: Array,
        values: Tree = None,
        *,
        reward: Array = None,
        action: Tree = None,
        mask: Array = None,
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

    def update_priorities(self, ids: Array, priorities: Array, *, mask: Array = None) -> None:
        """Send each priority to its shard, without waiting. Stale ids are skipped, as are those not in `mask`."""
        self._config.prioritized("update_priorities")
        flat, shape, positions = queries.route(ids, len(self._shards), mask)
        values = conform(PRIORITIES, priorities, shape, "Give one for each id.").reshape(-1)
        for where in positions.values():
            check_priorities("priorities", values[where])
        self._priorities.send(flat, values, positions)

    def priorities(self, ids: Array) -> Array:
        """Return the priorities of `ids` as float32, 0 for a stale one."""
        self._config.prioritized("priorities")
        flat, shape, positions = queries.route(ids, len(self._shards))
        parts = results([Call(self._shards[s], "priorities", flat[where]) for s, where in positions.items()])
        return queries.interleave(parts, list(positions.values())).reshape(shape)

    def ids(self, newest: int | None = None, *, margin: tuple[int, int] | None = None) -> Array:
        """Flush, and return the ids of `contents()`, or with `newest=k` each env's latest k.

        Those are `[k, env]`: a writer's own envs (no axis without `num_envs`), and otherwise all writers'.
        With `margin`, the steps that lack it are left out, or with `newest` are null.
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

    def contents(self) -> Tree:
        """Flush, and copy everything stored: oldest first, env after env, writer after writer."""
        self.flush()
        return self._settings.layout.join(
            map(np.concatenate, zip(*ask_all(self._shards, "contents"), strict=True))
        )

    def clear(self) -> None:
        """Flush, and empty every shard."""
        self.flush()
        ask_all(self._shards, "clear")
        recount(self._actors.gate, self._shards)

    def _require_folder(self, what: str) -> None:
        if self._folder is None:
            raise ValueError(f"{what}: expected a service with folder=, got one that keeps no checkpoints.")

    def save(self, path: str | os.PathLike[str] | None = None) -> None:
        """Flush, and checkpoint every shard: in `folder`, or in a `path` that another service can resume from."""
        if path is None:
            self._require_folder("save without a path")
        folder = None if path is None else as_folder(path).resolve()
        if folder is not None and self._folder in folder.parents:
            raise ValueError(
                f"path: expected one outside the service's folder, got {folder}. It would stop a resume."
            )
        self.flush()
        times = poll_all(self._shards, "save", folder)
        if len(times) > 1:  # So that a resume can tell if a shard's folder is from an earlier save.
            poll_all(self._shards, "record_joint_save", folder, times)

    def close(self) -> None:
        """Flush. The object that made the service then saves it, if it has a `folder`, and stops it."""
        if not self._owner:
            self.flush()
            return
        # If this fails the shards stay up, so that the data can still be saved elsewhere.
        self.flush()
        if self._folder is not None:
            self.save()
        finish_if_interrupted(self._stop)

    def _stop(self) -> None:
        self._owner = False
        self._actors.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
