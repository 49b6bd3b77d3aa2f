"""Dealing a dataset out to all of a service's envs."""

from collections.abc import Callable
from typing import Any

import optree

from replaybank.core.records import NAMESPACE, Step
from replaybank.datasets.feed import Feed
from replaybank.datasets.options import OPTION_NAMES
from replaybank.distributed.remote import ask_all
from replaybank.distributed.settings import Settings


def open_feed(
    settings: Settings, source: Any, transform: Callable[[Step], Step] | None, options: dict[str, Any]
) -> Feed:
    """Check the arguments of `preload`, and open the dataset."""
    if unknown := set(options) - {*OPTION_NAMES, "progress"}:
        raise TypeError(f"preload: expected options of datasets.read, got {sorted(unknown)}.")
    if transform is None and settings.example.extras is None:
        options = {"extras": False, **options}
    config = settings.config
    return Feed(source, config.capacity, transform, config.envs, {**options, "example": settings.example})


def write_feed(feed: Feed, writers: list[Any], num_envs: int | None) -> None:
    """Give each writer its envs' part of every write, and then end its episodes."""
    # Before the steps, which a learner may draw at once. A transform can raise doubt later, so again after them.
    _note_dataset(feed, writers[0])
    write: Any
    for write in feed.writes():
        leaves, structure = optree.tree_flatten(write, namespace=NAMESPACE)
        for number, writer in enumerate(writers):
            own = number if num_envs is None else slice(number * num_envs, (number + 1) * num_envs)
            writer.extend(*structure.unflatten(leaf[:, own] for leaf in leaves))
    for writer in writers:
        writer.cut()
        writer.flush()
    _note_dataset(feed, writers[0])


def _note_dataset(feed: Feed, client: Any) -> None:
    if feed.metadata or feed.doubt:
        ask_all(client._shards, "note_dataset", feed.metadata, feed.doubt)
