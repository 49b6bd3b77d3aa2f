"""A service's life: its start, its copies and writers, its saves and its end. `client.py` has the other calls."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import optree

from replaybank.checkpoint.files import as_folder
from replaybank.core.arguments import real_number, whole_number
from replaybank.core.config import UNIFORM, Config
from replaybank.core.errors import printable
from replaybank.core.hints import Seed
from replaybank.core.options import Sampler
from replaybank.core.records import NAMESPACE, Step, Tree
from replaybank.datasets.feed import Feed
from replaybank.datasets.options import OPTION_NAMES
from replaybank.distributed.client import Client, split_seed
from replaybank.distributed.launch import launch
from replaybank.distributed.limiter import RateLimiter
from replaybank.distributed.placement import check_options
from replaybank.distributed.remote import ask_all, finish_if_interrupted, poll_all
from replaybank.distributed.settings import Settings
from replaybank.host.items import ItemBuffer
from replaybank.host.replay import ReplayBuffer
from replaybank.host.sequences import SequenceBuffer


class ReplayService(Client):
    """One replay buffer, kept in Ray actors. Pass it to any task or actor: each copy is a client.

    Its methods take the arguments of those of `kind`, but for `env` in writes and `terminated` in `update`. Ids are
    int32 `[..., 3]`, and their third word names the shard.

    Writes and priority updates return before a shard has them, and `flush` waits for that. `contents`, `ids`, `clear`
    and `save` flush this client first. A new largest priority reaches the other shards a little later than its own.

    A restart of a shard makes the ids of its lost steps stale, and `num_added` leaves those steps out. The ids that
    it gave out between two restarts are all stale if it saved nothing in that time, or once it has saved after 16
    further restarts. A restart of the limiter makes it forget which side was ahead.

    After Ctrl-C in a call:

    - `add`, `extend`, `cut`: The write is stored whole or not at all, and the writer's episodes are cut before its
      next write. The service cannot see an interrupt that lands in your own code. If that may drop a row of a
      `SequenceBuffer`, call `cut()` in your handler.
    - `update`, `update_priorities`, `exclude`, `include`, `clear`: The change reaches all its shards or none, at the
      latest by `flush`.
    - `flush`, `save`, `close`: Nothing is lost. Call it again.
    - `preload`: Each env has only its first steps. Call `clear()` before you repeat it.

    Args:
        kind: `ItemBuffer`, `SequenceBuffer` or `ReplayBuffer`.
        capacity: How many steps to keep in all. Every env of every writer has an equal part.
        num_envs: The env axis of one writer's writes, if they have one.
        example: One item, row or step, which fixes shapes and dtypes.
        writers: How many clients can write at a time. See `writer`.
        shards: How many actors hold the data, at most `writers`.
        limiter: Makes calls wait, where without it `sample` raises `NotEnoughData`.
        folder: Where shards keep their checkpoints. If it holds some, the service resumes from them, and a shard that
            crashed before its first save starts empty, with a warning. Each `shard-N` in it has a `buffer` that
            `replaybank.load` opens, and a `ledger.json` with the service's arguments and the writes that were saved.
        save_every: The seconds between checkpoints in `folder`, or None for none but those asked for. Each shard
            saves at its own moment. If such a save fails, it is logged and tried again.
        prefetch: The most batches that a client draws ahead once it repeats a call, in which `beta` may change. It
            does so for up to four different calls, within 64 MiB, and drops a batch after two seconds. The shards'
            shares of a batch come from masses that are up to `prefetch` calls older than the batch.
        timeout: The seconds after which the limiter raises `TimeoutError`, and a silent shard `ConnectionError`. One
            call may wait that long for each. It must cover two saves, since `save`, `close` and a durable `flush`
            first wait for one that is under way. The constructor waits for the shards for at least five minutes.
        shard_options: Ray's actor options, such as `resources`, for all shards or as a list for each. Unless these
            give `memory`, each shard reserves an estimate, which leaves out compressed fields, and gives that up
            after half a minute. A selector or node strategy of yours must itself exclude the head node. With
            `max_restarts=0` Ray does not kill a shard first when memory runs out, but its death ends the service.
        seed: Repeats the draws of this object, not of its copies, if the writes arrive in the same order. A service
            that resumes from `folder` starts afresh from its own seed, or at random without one.
        min_size, sampler, frame_stack, stack_axis, compress: As for `kind`.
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
        seed: Seed = None,
    ) -> None:
        if not isinstance(limiter, RateLimiter | None):
            raise TypeError(f"limiter: expected a RateLimiter or None, got {limiter!r}.")
        min_size = max(whole_number("min_size", min_size, 0), limiter.min_size if limiter else 0)
        writers, shards = whole_number("writers", writers), whole_number("shards", shards)
        num_envs = None if num_envs is None else whole_number("num_envs", num_envs)
        envs = writers * (num_envs or 1)
        config = Config(capacity, envs, min_size, sampler, frame_stack, stack_axis, compress=compress)
        self._settings = settings = Settings(kind, config, num_envs, writers, shards, example).checked()
        self._limiter = limiter and replace(limiter, min_size=min_size)
        self._prefetch = whole_number("prefetch", prefetch, 0)
        self._folder = None if folder is None else as_folder(folder).resolve()
        self._number, self._metered = 0 if writers == 1 else None, True
        save_every = None if save_every is None else real_number("save_every", save_every, 0.01)
        options, timeout = check_options(shard_options, shards), real_number("timeout", timeout, 0.01)
        *seeds, own_seed = split_seed(seed, shards)
        self._actors = launch(settings, self._limiter, seeds, self._folder, save_every, options, timeout)
        self._connect()
        self._drawer.reseed(own_seed)
        self._owner = True

    def __repr__(self) -> str:
        settings = self._settings
        counts = f"num_envs={settings.num_envs}, writers={settings.writers}, shards={settings.shards}"
        return f"ReplayService({settings.kind.__name__}, {self.capacity}, {counts}, sampler={self.sampler})"

    def writer(self, number: int, *, metered: bool = True, timeout: float | None = None) -> Self:
        """Return a client that writes to the envs of one writer. With `writers=1`, every client does.

        Its first write ends the episodes open there, and shuts out the client that wrote there before, whose later
        calls raise `RuntimeError`.

        It sends its gathered writes once they reach 1 MiB, or at the first write 50 ms after its last message, and
        waits if its shard falls about 5 MiB behind. If it is dropped without `flush`, it sends what it holds and
        warns, but cannot wait for that to arrive.

        Args:
            number: From 0 to `writers - 1`.
            metered: If False, its writes never wait for the limiter and earn no samples: for offline data.
            timeout: In place of the service's.
        """
        number = whole_number("number", number, 0, self._settings.writers - 1)
        state = {**self.__getstate__(), "_number": number, "_metered": bool(metered)}
        if timeout is not None:
            state["_actors"] = self._actors.with_timeout(real_number("timeout", timeout, 0.01))
        client = object.__new__(type(self))
        client.__setstate__(state)
        return client

    def preload(self, source: Any, transform: Callable[[Step], Step] | None = None, **options: Any) -> None:
        """Spread a dataset over all envs, unmetered, before the writers start. See `ReplayBuffer.from_dataset`.

        The dataset's other arrays are kept if the service's `example` has `extras`.
        """
        self._require("preload", ReplayBuffer)
        if unknown := set(options) - {*OPTION_NAMES, "progress"}:
            raise TypeError(f"preload: expected options of datasets.read, got {sorted(unknown)}.")
        options["example"] = self._settings.example
        if transform is None and self._settings.example.extras is None:
            options.setdefault("extras", False)
        feed = Feed(source, self.capacity, transform, self._config.envs, options)
        self.flush()
        if self._sender is not None:
            self._sender.reopen()
        writers = [self.writer(number, metered=False) for number in range(self._settings.writers)]
        try:
            self._deal(feed, writers)
        except BaseException:
            # A writer sends what it has gathered when it is dropped, which could be after the caller's `clear`.
            for sender in filter(None, (writer._sender for writer in writers)):
                sender.reopen()
            raise

    def _deal(self, feed: Feed, writers: list[Self]) -> None:
        """Give each writer its envs' part of every write, and then end its episodes."""
        # Before the steps, which a learner may draw at once. A transform can raise doubt later, so again after them.
        ask_all(self._shards, "note_dataset", feed.metadata, feed.doubt)
        write: Any
        for write in feed.writes():
            leaves, structure = optree.tree_flatten(write, namespace=NAMESPACE)
            for number, writer in enumerate(writers):
                own = slice(number * count, (number + 1) * count) if (count := self.num_envs) else number
                writer.extend(*structure.unflatten(leaf[:, own] for leaf in leaves))
        for writer in writers:
            writer.cut()
            writer.flush()
        ask_all(self._shards, "note_dataset", feed.metadata, feed.doubt)

    def save(self, path: str | os.PathLike[str] | None = None) -> None:
        """Flush, and checkpoint every shard: in `folder`, or in a `path` that another service can resume from.

        If a save over an older copy is killed, each shard resumes from either the old copy or the new one.
        """
        if path is None:
            self._require_folder("save without a path")
        folder = None if path is None else as_folder(path).resolve()
        if folder is not None and self._folder in folder.parents:
            raise ValueError(
                f"path: expected one outside the service's folder, got {printable(folder)}. It would stop a resume."
            )
        self.flush()
        times = poll_all(self._shards, "save", folder)
        if len(times) > 1:  # So that a resume can tell if a shard's folder is from an earlier save.
            poll_all(self._shards, "record_joint_save", folder, times)

    def close(self) -> None:
        """Flush. The object that made the service then saves it, if it has a `folder`, and stops it."""
        self.flush()
        if self._owner:
            if self._folder is not None:
                self.save()  # If this fails the shards stay up, so that the data can still be saved elsewhere.
            finish_if_interrupted(self._stop)

    def _stop(self) -> None:
        self._owner = False
        self._actors.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
