"""What a read asks for, what a shard answers, and how answers join into one record."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from replaybank.core.arguments import fraction, whole_number
from replaybank.core.chunks import CheckedOffsets, checked_offsets, checked_pad
from replaybank.core.hindsight import check_goals
from replaybank.core.ids import batch_shape, stacked_ids
from replaybank.core.leaves import INT32, MASK, Field, Shape, conform
from replaybank.core.memory import require_memory
from replaybank.core.options import Hindsight, Prioritized
from replaybank.core.records import NAMESPACE, Array, Batch, Chunks, Transitions, Windows
from replaybank.core.starts import Starts
from replaybank.distributed.settings import Settings
from replaybank.host.replay import ReplayBuffer

ID_WIDTH = 3
"""An id is the shard's own two words and then a tag: `run * shards + shard`, with a new run at each start."""

_IDS = Field("ids", (ID_WIDTH,), INT32)


class Query(NamedTuple):
    """The checked arguments of a read, but for `beta`, which the client applies."""

    length: int | None = None
    boundaries: str = "pad"
    gamma: float | None = None
    n_step: int = 1
    hindsight: Hindsight | None = None
    offsets: CheckedOffsets = ()
    pad: str = "edge"
    margin: tuple[int, int] = (0, 0)

    @property
    def starts(self) -> Starts:
        """The steps that can be drawn."""
        if self.length is None:
            return Starts.of_margin(*self.margin)
        return Starts.of_windows(self.length, self.boundaries)

    @property
    def wanted(self) -> str:
        """What a draw needs, for an error message."""
        if self.length is not None:
            return f"start of a {self.boundaries!r} window of {self.length}"
        return f"step with a margin of {self.margin}" if any(self.margin) else "step"

    def run(self, buffer: Any, verb: str, first: Any) -> Any:
        """Call `sample` or `get`, or its form for windows or chunks, on a host buffer."""
        if self.offsets:
            margin = {"margin": self.margin} if verb == "sample" else {}
            return getattr(buffer, f"{verb}_chunks")(first, dict(self.offsets), pad=self.pad, **margin)
        if self.length is not None:
            name = f"{verb}_sequences" if isinstance(buffer, ReplayBuffer) else verb
            return getattr(buffer, name)(first, self.length, self.boundaries)
        if self.gamma is None:
            return getattr(buffer, verb)(first)
        return getattr(buffer, verb)(first, gamma=self.gamma, n_step=self.n_step, hindsight=self.hindsight)


def _beta(settings: Settings, beta: float | None) -> float | None:
    if beta is None and not isinstance(settings.config.sampler, Prioritized):
        return None
    return settings.config.beta(beta)


def items(settings: Settings, *, beta: float | None = None) -> tuple[Query, float | None]:
    return Query(), _beta(settings, beta)


def transitions(
    settings: Settings, *, gamma: float, n_step: int = 1, hindsight: Any = None, beta: float | None = None
) -> tuple[Query, float | None]:
    if hindsight is not None:
        check_goals(hindsight, settings.layout)  # type: ignore[arg-type]
    query = Query(None, "pad", fraction("gamma", gamma), whole_number("n_step", n_step), hindsight)
    return query, _beta(settings, beta)


def windows(
    settings: Settings, length: int, boundaries: str = "cross", *, beta: float | None = None
) -> tuple[Query, float | None]:
    return Query(settings.config.window(length, boundaries), boundaries), _beta(settings, beta)


def with_margin(settings: Settings, margin: Any) -> Query:
    starts = settings.config.margin(margin)
    return Query(margin=(starts.before, starts.after))


def chunks(
    settings: Settings, what: str, count: int, offsets: Any, pad: Any, margin: Any, beta: float | None
) -> tuple[Query, float | None]:
    """Check the arguments of a read of `count` chunks, a number that came from the argument `what`."""
    query = with_margin(settings, margin)._replace(offsets=checked_offsets(offsets), pad=checked_pad(pad))
    require_memory(count * settings.paths.chunk_bytes(query.offsets), what=what)
    return query, _beta(settings, beta)


class Rows(NamedTuple):
    """Rows of a record from one shard. Leaves travel without their structure, which the client knows."""

    leaves: list[np.ndarray]
    masses: np.ndarray | None


def tagged(words: np.ndarray, tags: Any) -> np.ndarray:
    """Turn a shard's ids into the service's."""
    ids = np.empty((*words.shape[:-1], ID_WIDTH), INT32)
    ids[..., :2], ids[..., 2] = words, tags
    return ids


def route(ids: Array, shards: int, mask: Array = None) -> tuple[np.ndarray, Shape, dict[int, np.ndarray]]:
    """Check a user's ids. Return a flat copy, their batch shape, and the positions that each shard owns.

    An id where `mask` is False is not checked, and goes to no shard.
    """
    ids = stacked_ids(ids)
    shape = batch_shape(ids, ID_WIDTH)
    flat = conform(_IDS, ids, shape).reshape(-1, ID_WIDTH).copy()
    foreign = (flat[:, 2] < shards) & (flat[:, :2] != -1).any(axis=1)
    row_shards = flat[:, 2] % shards
    if mask is not None:
        given = () if np.ndim(mask) == 0 else shape
        chosen = conform(MASK, mask, given, "Give one for each id, or one for the call.").reshape(-1)
        foreign, row_shards = foreign & chosen, np.where(chosen, row_shards, -1)
    if foreign.any():
        raise ValueError(f"ids: expected ids that this service gave out, got {flat[foreign][0].tolist()}.")
    return flat, shape, positions_by_shard(row_shards, shards) or {0: np.arange(0)}


def positions_by_shard(row_shards: np.ndarray, shards: int) -> dict[int, np.ndarray]:
    """Map each shard that occurs in `row_shards` to its positions there."""
    return {shard: where for shard in range(shards) if len(where := np.flatnonzero(row_shards == shard))}


def structure(settings: Settings, query: Query) -> optree.PyTreeSpec:
    """Return the structure of the record that answers a query."""
    tree = settings.layout.join([0] * len(settings.layout.fields))
    record: Any
    if query.offsets:
        data = {path: settings.paths.numbers(path) for path, _ in query.offsets}
        record = Chunks(data, dict.fromkeys(data, 0), 0, 0, 0)
    elif query.length is not None:
        record = Windows(tree, *[0] * 6)
    elif query.gamma is None:
        record = Batch(tree, 0, 0, 0)
    else:
        record = Transitions(tree.obs, tree.action, 0, tree.next_obs, 0, 0, 0, 0, tree.extras, 0, 0, 0)
    return optree.tree_structure(record, namespace=NAMESPACE)


def interleave(parts: Sequence[np.ndarray], positions: Sequence[np.ndarray]) -> np.ndarray:
    """Put each part's rows at its positions, in a copy: Ray's arrays are read-only, and hold its memory."""
    if len(parts) == 1:
        return parts[0].copy()
    joint = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    for part, where in zip(parts, positions, strict=True):
        joint[where] = part
    return joint


def join(
    spec: optree.PyTreeSpec, parts: list[Rows], positions: list[np.ndarray], shape: Shape, beta: float | None
) -> Any:
    """Make one record of the shards' rows, with the weights that one buffer would give them."""
    leaves = [interleave(same, positions) for same in zip(*(part.leaves for part in parts), strict=True)]
    if len(shape) != 1:
        leaves = [leaf.reshape(shape + leaf.shape[1:]) for leaf in leaves]
    record: Any = spec.unflatten(leaves)
    if beta is not None:
        masses = interleave([part.masses for part in parts if part.masses is not None], positions)
        real, weight = masses > 0, np.zeros(len(masses), np.float32)
        weight[real] = (masses[real].min(initial=np.inf) / masses[real]) ** beta
        record.weight = weight.reshape(shape)
    return record
