"""Filling a host buffer from a dataset, with its frames decoded or lazy."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from replaybank.core.arguments import one_of, whole_number
from replaybank.core.errors import printable
from replaybank.core.memory import Growth, TooLarge
from replaybank.datasets.feed import Feed
from replaybank.host import placing
from replaybank.host.buffer import Buffer, engine_of
from replaybank.host.store.folder import NoRoom
from replaybank.host.store.lazy.cache import FrameCache
from replaybank.host.store.lazy.frames import LazyFrames

B = TypeVar("B", bound=Buffer)


def from_dataset(
    make: Callable[..., B], source: Any, capacity: int | None, transform: Any, options: dict[str, Any]
) -> B:
    """`ReplayBuffer.from_dataset`, for the class `make`."""
    num_envs = options.pop("num_envs", None)
    video, reading = _video_options(options)
    feed = Feed(source, capacity, transform, num_envs, options, video)
    if feed.cameras and feed.has_room:
        raise ValueError(
            f"capacity: expected none with video='lazy' or cache=, as such a buffer takes no new steps, got "
            f"{capacity:,} for the {feed.steps:,} steps of {printable(feed.dataset.name)}. Put new steps in a second "
            "buffer, and draw from both with a Mixture."
        )
    with feed.advising_on_size(host=True):
        try:
            return _filled(make, feed, num_envs, reading)
        except (TooLarge, NoRoom, MemoryError):
            if video is not None or feed.has_room or not feed.leave_frames_in_files():
                raise
        return _filled(make, feed, num_envs, reading)


def _video_options(options: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Take these options out, and check them. Return `video`, and the arguments of `LazyFrames`."""
    video, threads, cache, cache_bytes = (
        options.pop(name, None) for name in ("video", "threads", "cache", "cache_bytes")
    )
    if video is not None:
        one_of("video", video, ("lazy", "decoded", "lazy_if_possible"))
    if threads is not None:
        threads = whole_number("threads", threads)
    if cache_bytes is not None:
        cache_bytes = whole_number("cache_bytes", cache_bytes, 0, sys.maxsize)
        if cache is None:
            raise ValueError("cache_bytes: expected only with cache=, the folder whose size it limits.")
    if cache is not None:
        if not isinstance(cache, str | os.PathLike):
            raise TypeError(f"cache: expected the path of a folder, got {cache!r}.")
        if not os.fspath(cache) or "://" in os.fsdecode(cache):
            raise ValueError(f"cache: expected the name of a local folder, got {cache!r}.")
        if video == "decoded":
            raise ValueError(
                "cache: expected none with video='decoded', which keeps all frames in the buffer."
            )
        video, cache = video or "lazy", os.path.abspath(os.path.expanduser(os.fsdecode(cache)))
        FrameCache(cache, cache_bytes).check_folder()
    return video, {"threads": threads, "cache": cache, "cache_bytes": cache_bytes}


def _filled(make: Callable[..., B], feed: Feed, num_envs: int | None, reading: dict[str, Any]) -> B:
    options = {"example": feed.example, **feed.buffer_options}
    lazy = LazyFrames(feed.cameras, **reading) if feed.cameras else None
    if lazy is not None and options["example"] is None:
        options["example"] = feed.example
    if lazy is not None or (options.get("compress") and "shared" in options):
        options["shared"] = placing.Loading(options.get("shared", False), lazy)
    buffer: Any = make(feed.capacity, num_envs, **options)
    engine = engine_of(buffer)
    with placing.filling(engine):
        if not (feed.has_room or engine.storage.on_disk or engine.storage.name):
            Growth().take(engine.nbytes)  # Now, and not after minutes of decoding.
        if lazy is None and num_envs is not None:
            for steps, kept, envs in feed.dealt(None, all_envs=False):
                buffer.extend(steps, kept, env=envs)
        else:
            write = buffer.extend if lazy is None else engine.load_lazy
            for steps, mask in feed.writes():
                write(steps, mask)
        buffer.cut()
        buffer.metadata.update(feed.metadata)
        engine.doubt = feed.doubt
    return buffer
