"""A JAX buffer's state, and how it maps to the device engine's `Store`."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.config import Config
from replaybank.core.layout import Layout
from replaybank.core.records import Array
from replaybank.device.samplers import make_sampler
from replaybank.device.store import format as engine
from replaybank.device.store import room
from replaybank.device.store.format import Store
from replaybank.jax.backend import JaxBackend
from replaybank.jax.packing import Packing
from replaybank.jax.tree import Priorities


class Format(engine.Format):
    """The static part of a state. Equal formats are one object, which JAX then compares by identity."""

    rows: Packing

    def __init__(self, config: Config, layout: Layout, episodic: bool) -> None:
        super().__init__(config, layout, episodic, Packing, make_sampler(config))
        self.rows.updatable = {
            self.columns[number] for number in (self.at.extras if self.depth else self.columns)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return format_of, (self.config, self.layout, self.episodic)


@functools.cache
def format_of(config: Config, layout: Layout, episodic: bool) -> Format:
    return Format(config, layout, episodic)


@dataclass(frozen=True)
class State:
    """The data of a JAX buffer: a pytree, made by `init` and to be changed only by the buffer's methods.

    Its fields are internal. Orbax and `flax.serialization` can save it, and refuse to restore it into another layout.
    """

    # `stored` makes this a pytree, and says what of it must never change.
    # One array, `[counters, envs]`: each leaf costs an argument in every call, and a kernel and a copy in a loop.
    counters: Array
    rows: tuple[Array, ...]
    frames: tuple[Array, ...]
    last: tuple[Array, ...]  # `[envs, parts, words]`, even with one part.
    priorities: Priorities | None
    format: Format

    @functools.cached_property
    def reads(self) -> list[list[Array]]:
        """The results of each read of a traced state, for `compiler.after_reads`. No part of the pytree."""
        return []

    def __setstate__(self, members: dict[str, Any]) -> None:
        vars(self).update(members)
        format = self.format
        # Before release 0.3.0, a buffer without `episode_length` had fewer frames.
        is_default = format.depth and format.config.episode_length is None
        if is_default and hasattr(self.frames[0], "shape") and self.frames[0].shape[-2] <= format.frame_count:
            vars(self).update(vars(_widened(self)))


def to_store(state: State) -> Store:
    """Return a store of the state's arrays, for the engine to work on."""
    xp, format = JaxBackend(), state.format
    head, size, low, high, *more = (state.counters[row] for row in range(len(state.counters)))
    store = Store(
        xp, format, head, size, (low.astype(jnp.uint32), high), rows=state.rows, frames=state.frames
    )
    if format.episodic:
        store.next_since = more[0]
    if format.depth:
        store.frame_head, shared, store.surplus = more[1:]
        store.lapped, store.noticed_cuts = shared & 1 != 0, shared >> 1 & INDEX_LIMIT
        store.evicted = None if format.always_fits else jnp.maximum(-store.surplus, 0)
        store.last = tuple(last[:, 0] if last.shape[1] == 1 else last for last in state.last)
    if (kept := state.priorities) is not None:
        store.levels, store.priorities = kept.levels, kept.values
        store.largest_priority, store.ignored_priorities = kept.largest, kept.ignored
    return store


def to_state(store: Store) -> State:
    """Undo `to_store`."""
    format: Any = store.format
    counters = [store.head, store.size, *store.next_ids]
    if format.episodic:
        counters.append(store.next_since)
    if format.depth:
        # Saved states fix the number of counters. So the cuts take the 31 bits above `lapped`, and the count of
        # evicted steps, negated, takes the place of `surplus`, which is never negative in an old state.
        surplus = store.surplus if format.always_fits else -store.evicted
        counters += [store.frame_head, store.noticed_cuts << 1 | store.lapped, surplus]
    joint = jnp.stack([counter.astype(jnp.int32) for counter in counters])
    last = tuple(last[:, None] if last.ndim == 2 else last for last in store.last)
    kept = Priorities(store.levels, store.priorities, store.largest_priority, store.ignored_priorities)
    return State(joint, store.rows, store.frames, last, kept if store.levels else None, format)


def _widened(state: State) -> State:
    """Return a state whose arrays have the old default's room, with the arrays that its format now has."""
    format = state.format
    config = replace(format.config, episode_length=room.fitted_at_most(format))

    def widen(state: State) -> State:
        store = to_store(state)
        sources = room.frame_sources(store, format)
        room.unroll(store)
        return to_state(replace(store, format=format, frames=tuple(table[sources] for table in store.frames)))

    for _ in state.counters.shape[2:]:  # The states of several buffers, as `vmap` or `sharding` stacks them.
        widen = jax.vmap(widen)
    return jax.jit(widen)(replace(state, format=format_of(config, format.layout, True)))
