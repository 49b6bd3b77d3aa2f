"""What a read asks for, and the record that answers it."""

from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import optree

from replaybank.core.arguments import fraction, whole_number
from replaybank.core.chunks import checked_offsets, checked_pad
from replaybank.core.hindsight import check_goals
from replaybank.core.memory import require_memory
from replaybank.core.records import NAMESPACE, Batch, Chunks, Transitions, Windows
from replaybank.core.starts import ANY_STEP, Starts
from replaybank.distributed.settings import Settings
from replaybank.host.items import ItemBuffer
from replaybank.host.replay import ReplayBuffer
from replaybank.host.sequences import SequenceBuffer


class Query(NamedTuple):
    """A checked read. A shard calls its buffer's `sample` or `get`, with `suffix` in the name, on `options`.

    Attributes:
        starts: The steps that can be drawn.
        wanted: Those steps in words, for an error message.
    """

    suffix: str
    options: dict[str, Any]
    starts: Starts = ANY_STEP
    wanted: str = "step"


def items(settings: Settings) -> Query:
    return Query("", {})


def transitions(settings: Settings, *, gamma: float, n_step: int = 1, hindsight: Any = None) -> Query:
    if hindsight is not None:
        check_goals(hindsight, settings.layout)  # type: ignore[arg-type]
    gamma, n_step = fraction("gamma", gamma), whole_number("n_step", n_step)
    return Query("", {"gamma": gamma, "n_step": n_step, "hindsight": hindsight})


def windows(settings: Settings, length: int, boundaries: str = "cross") -> Query:
    length = settings.config.window(length, boundaries)
    suffix = "_sequences" if settings.kind is ReplayBuffer else ""
    options, starts = {"length": length, "boundaries": boundaries}, Starts.of_windows(length, boundaries)
    return Query(suffix, options, starts, f"start of a {boundaries!r} window of {length}")


def chunks(settings: Settings, what: str, count: int, offsets: Any, pad: Any) -> Query:
    """Check the arguments of a read of `count` chunks, a number that came from the argument `what`."""
    offsets = checked_offsets(offsets)
    require_memory(count * settings.paths.chunk_bytes(offsets), what=what)
    # Ordered, so that queries are equal only if their records have the paths in the same order.
    return Query("_chunks", {"offsets": OrderedDict(offsets), "pad": checked_pad(pad)})


def with_margin(settings: Settings, query: Query, margin: Any) -> Query:
    starts = settings.config.margin(margin)
    margin = starts.before, starts.after
    wanted = f"step with a margin of {margin}" if any(margin) else "step"
    return Query(query.suffix, {**query.options, "margin": margin}, starts, wanted)


OF_KIND: dict[Any, Any] = {ItemBuffer: items, ReplayBuffer: transitions, SequenceBuffer: windows}
"""What `sample` and `get` read."""


def structure(settings: Settings, query: Query) -> optree.PyTreeSpec:
    """Return the structure of the record that answers a query. Shards send only its leaves."""
    tree = settings.layout.join([0] * len(settings.layout.fields))
    record: Any
    if "offsets" in query.options:
        data = {path: settings.paths.numbers(path) for path in query.options["offsets"]}
        record = Chunks(data, dict.fromkeys(data, 0), 0, 0, 0)
    elif "length" in query.options:
        record = Windows(tree, *[0] * 6)
    elif "gamma" in query.options:
        record = Transitions(tree.obs, tree.action, 0, tree.next_obs, 0, 0, 0, 0, tree.extras, 0, 0, 0)
    else:
        record = Batch(tree, 0, 0, 0)
    return optree.tree_structure(record, namespace=NAMESPACE)


def weighed(record: Any, beta: float | None) -> Any:
    """With `beta`, turn the masses that the shards sent in `weight` into the weights of one large buffer."""
    if beta is not None:
        masses, real = record.weight, record.weight > 0
        record.weight = np.zeros(masses.shape, np.float32)
        record.weight[real] = (masses[real].min(initial=np.inf) / masses[real]) ** beta
    return record
