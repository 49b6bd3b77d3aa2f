"""The device engine's calls, compiled. Each takes a `State` where the engine takes a `Store`, and a key for its draws.

Inside a user's `jit` these are inlined. Outside it they are compiled once, and a write takes over the memory of the
state it is given.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from replaybank.core.chunks import CheckedOffsets
from replaybank.core.cursors import Cursor
from replaybank.core.options import Hindsight
from replaybank.core.records import Array, Batch, Chunks, Transitions, Tree, Windows
from replaybank.core.starts import Starts
from replaybank.device import calls
from replaybank.device.store import reading as store_reading
from replaybank.device.store import writing
from replaybank.device.store.format import Store
from replaybank.device.views import unread
from replaybank.jax import counts, xla
from replaybank.jax.backend import JaxBackend, backend_of
from replaybank.jax.compiler import compiled, in_place, reading
from replaybank.jax.format import Format
from replaybank.jax.launches import JointScatters
from replaybank.jax.random import Random


@compiled(0)
def allocate(format: Format) -> Store:
    return calls.allocate(JaxBackend(), format)


@in_place
def write(store: Store, arrays: list[Array], mask: Array, priority: Array) -> Store:
    """Store one entry, or several along a time axis. The shapes say which."""
    format = store.format
    given = arrays[0].shape[: arrays[0].ndim - len(format.inputs[0].shape)]
    length = given[0] if len(given) > len(format.config.env_axis) else None
    lead = (format.envs,) if length is None else (length, format.envs)
    arrays, mask, priority = jax.tree.map(
        lambda array: array.reshape(lead + array.shape[len(given) :]), (arrays, mask, priority)
    )
    if length is None:  # With a time axis, the flag of a cut can go to a row of the same write.
        backend_of(store).joint = JointScatters()
    calls.write(store, arrays, mask, priority, length)
    return store


@in_place
def cut(store: Store, mask: Array) -> Store:
    writing.cut(store, mask)
    return store


@in_place
def clear(store: Store) -> Store:
    calls.clear(store)
    return store


@in_place
def update(store: Store, ids: Array, values: dict[int, Array], mask: Array, terminated: Array) -> Store:
    calls.update(store, ids, values, mask, terminated)
    return store


@in_place
def update_priorities(store: Store, ids: Array, priorities: Array, mask: Array) -> Store:
    calls.update_priorities(store, ids, priorities, mask)
    return store


@in_place
def set_excluded(store: Store, ids: Array, mask: Array, excluded: Any) -> Store:
    calls.set_excluded(store, ids, mask, excluded)
    return store


@compiled(0)
def read_with(function: Callable[..., Tree], store: Store, *arrays: Tree) -> Tree:
    return function(store, *arrays)


size = compiled()(calls.size)
is_full = compiled()(store_reading.is_full)
num_added = compiled()(counts.num_added)
next_ids = compiled()(calls.next_ids)
newest_ids = compiled(1)(calls.newest_ids)
newest_allowed_ids = reading(1, 2)(calls.newest_ids)
has_lapped = compiled()(lambda store: store.lapped.any())
sizes = compiled()(calls.sizes)
ids_at = compiled()(calls.ids_at)
age = compiled()(calls.age)
contents = compiled(2)(calls.contents)
priorities = reading()(calls.priorities)
inner_steps = compiled()(calls.inner_steps)
ignored_terminations = reading()(writing.ignored_terminations)
new_cursor = compiled(1)(unread.new_cursor)
backlog = compiled()(unread.backlog)


@compiled()
def noticed_cuts(store: Store) -> Array:
    return counts.capped_sum(store.noticed_cuts) if store.format.depth else jnp.zeros((), jnp.int32)


@compiled()
def evicted_early(store: Store) -> Array:
    return jnp.zeros((), jnp.int32) if store.evicted is None else counts.capped_sum(store.evicted)


@reading(1)
def can_sample(store: Store, starts: Starts) -> Array:
    return calls.can_sample(store, Random(jax.random.key(0)), starts)


def _ids_last(store: Store, record: Any) -> Any:
    """Make a record's ids wait for its reads of what can be updated, so that an update of them is in place."""
    for token in backend_of(store).reads:
        record.ids = xla.after(record.ids, token)
    if store.levels:
        name = "start" if isinstance(record, Windows) else "ids"
        record.weight, token = xla.with_token(record.weight)
        setattr(record, name, xla.after(getattr(record, name), token))
    return record


@reading(2, 3)
def sample_ids(store: Store, key: Array, count: int, starts: Starts) -> Array:
    return calls.sample_ids(store, Random(key), count, starts)


@reading(2)
def sample_items(store: Store, key: Array, count: int, beta: Any) -> Batch:
    return _ids_last(store, calls.sample_items(store, Random(key), count, beta))


@reading()
def get_items(store: Store, ids: Array, beta: Any) -> Batch:
    return _ids_last(store, calls.get_items(store, ids, beta))


@reading(2, 4, 5)
def sample_transitions(
    store: Store, key: Array, count: int, gamma: Any, n_step: int, hindsight: Hindsight | None, beta: Any
) -> Transitions:
    return _ids_last(
        store, calls.sample_transitions(store, Random(key), count, gamma, n_step, hindsight, beta)
    )


@reading(4, 5)
def get_transitions(
    store: Store, key: Array, ids: Array, gamma: Any, n_step: int, hindsight: Hindsight | None, beta: Any
) -> Transitions:
    return _ids_last(store, calls.get_transitions(store, Random(key), ids, gamma, n_step, hindsight, beta))


@reading(2, 3, 4)
def sample_windows(store: Store, key: Array, count: int, length: int, boundaries: str, beta: Any) -> Windows:
    return _ids_last(store, calls.sample_windows(store, Random(key), count, length, boundaries, beta))


@reading(2, 3)
def get_windows(store: Store, ids: Array, length: int, boundaries: str, beta: Any) -> Windows:
    return _ids_last(store, calls.get_windows(store, ids, length, boundaries, beta))


@reading(2, 3, 4, 5)
def sample_chunks(
    store: Store, key: Array, count: int, starts: Starts, offsets: CheckedOffsets, pad: str, beta: Any
) -> Chunks:
    return _ids_last(store, calls.sample_chunks(store, Random(key), count, starts, offsets, pad, beta))


@reading(2, 3)
def get_chunks(store: Store, ids: Array, offsets: CheckedOffsets, pad: str, beta: Any) -> Chunks:
    return _ids_last(store, calls.get_chunks(store, ids, offsets, pad, beta))


@reading(4)
def future_ids(store: Store, key: Array, ids: Array, decay: Any, clip: bool) -> tuple[Array, Array]:
    return calls.future_ids(store, Random(key), ids, decay, clip)


@reading(3, 4, 5, 6)
def read_unread(
    store: Store, key: Array, cursor: Cursor, count: int, length: int, overlap: int, fill: bool
) -> tuple[Windows, Cursor]:
    windows, cursor = unread.read_unread(store, Random(key), cursor, count, length, overlap, fill)
    return _ids_last(store, windows), cursor
