"""The store: making, writing and reading the rings that `format` describes."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.records import Array, Tree
from replaybank.core.steps import CUT, TERMINATED, TRUNCATED, StepLayout
from replaybank.jax import frames as framing
from replaybank.jax.format import FLAGS, NEXT_FRAME, OBS_FRAME, SINCE, Format, OpenState
from replaybank.jax.fusion import in_order
from replaybank.jax.lapping import drop_lapped
from replaybank.jax.packing import put, take, take_runs
from replaybank.jax.ring import Place, Ring, advance
from replaybank.jax.stream import Stream


def empty(format: Format) -> OpenState:
    config = format.config
    return OpenState(
        ring=Ring.empty(config.envs, config.slots, format.time_major),
        rows=format.rows.tables(config.envs * config.slots),
        next_since=jnp.zeros(config.envs, jnp.int32) if format.episodic else None,
        frames=framing.empty(format) if isinstance(format.layout, StepLayout) else None,
        priorities=None,
        format=format,
    )


def cleared(state: OpenState) -> OpenState:
    """Forget every step. The ids count on, so that those given out stay stale."""
    frames = state.frames and replace(state.frames, lapped=state.frames.lapped & False)
    next_since = jax.tree.map(lambda since: since * 0, state.next_since)
    return replace(
        state, ring=replace(state.ring, size=state.ring.size * 0), next_since=next_since, frames=frames
    )


def is_full(state: OpenState) -> Array:
    full = state.ring.size == state.ring.slots
    return (full if state.frames is None else full | state.frames.lapped).all()


def write(state: OpenState, arrays: list[Array], stream: Stream) -> OpenState:
    """Append `[time, env]` arrays, one for each of `Format.inputs`."""
    format, layout = state.format, state.format.layout
    payload = [arrays[number] for number in format.columns]
    if not format.episodic:
        return _append(state, payload, stream)
    if not isinstance(layout, StepLayout):
        flags = arrays[-1] * jnp.int32(TRUNCATED)
        state, since = _count_episodes(state, stream, flags, _after_end(state, stream, flags))
        return _append(state, [flags, since, *payload], stream)

    terminated, truncated = arrays[layout.at.terminated[0]], arrays[layout.at.truncated[0]]
    flags = terminated * jnp.int32(TERMINATED) + truncated * jnp.int32(TRUNCATED)
    old, after_end = state, _after_end(state, stream, flags)
    frames, written = framing.write(state, arrays, stream)
    noticed = stream.mask & ~after_end & ~written.follows
    cuts = frames.cuts + jnp.minimum(noticed.sum(axis=0, dtype=jnp.int32), INDEX_LIMIT - frames.cuts)
    frames = replace(frames, cuts=cuts)
    state, since = _count_episodes(state, stream, flags, after_end | ~written.follows)
    state = _append(replace(state, frames=frames), [flags, since, *written.pointers, *payload], stream)
    state = _mark_cuts(state, stream.age + 1, noticed)
    return state if format.always_fits else drop_lapped(state, old, stream, written)


def _append(state: OpenState, arrays: list[Array], stream: Stream) -> OpenState:
    ring = state.ring.grown(stream.count)
    place = ring.at_ages(stream.age).only(stream.mask)
    index, packed = ring.index_at_ages(stream.age), state.format.rows.pack(arrays)
    rows = tuple(put(table, index, place.ok, new) for table, new in zip(state.rows, packed, strict=True))
    return replace(state, ring=ring, rows=rows)


def _after_end(state: OpenState, stream: Stream, flags: Array) -> Array:
    return stream.previous(flags != 0, state.next_since == 0)


def _count_episodes(state: OpenState, stream: Stream, flags: Array, first: Array) -> tuple[OpenState, Array]:
    """Return each entry's `SINCE`, and the state with that of the entry to come."""
    assert state.next_since is not None
    start = stream.latest(jnp.where(first & stream.mask, stream.rank, -1))
    carried = jnp.minimum(state.next_since, INDEX_LIMIT - 1 - len(flags)) + stream.rank
    since = jnp.where(start >= 0, stream.rank - start, carried)
    return replace(
        state, next_since=stream.last(jnp.where(flags != 0, 0, since + 1), state.next_since)
    ), since


def _mark_cuts(state: OpenState, age: Array, wanted: Array) -> OpenState:
    """Flag the stored ones of the steps at `[..., env]` ages."""
    keep = state.ring.at_ages(age).ok & wanted
    return _set_field(state, FLAGS, state.ring.index_at_ages(age), keep, jnp.full(keep.shape, CUT, jnp.int32))


def cut(state: OpenState, mask: Array) -> OpenState:
    """End the episodes of the envs in `mask` at their newest step."""
    assert state.next_since is not None
    marked = _mark_cuts(state, jnp.zeros(1, jnp.int32), mask & (state.next_since > 0))
    return replace(marked, next_since=jnp.where(mask, 0, state.next_since))


def _set_field(state: OpenState, number: int, index: Array, keep: Array, values: Array) -> OpenState:
    packing, rows = state.format.rows, list(state.rows)
    table, start, _ = packing.spots[number]
    rows[table] = put(rows[table], index, keep, packing.encode(number, values), start)
    return replace(state, rows=tuple(rows))


def overwrite(state: OpenState, place: Place, values: dict[int, Array]) -> OpenState:
    """Replace fields, by their numbers in the layout. Of repeated places the last wins."""
    index = jnp.where(place.ok, state.ring.index(place), -1).reshape(-1)
    if not len(index):
        return state
    # XLA leaves open which of several writes to one row stays, so all but the last are left out.
    ordered, order = lax.sort((index, jnp.arange(len(index))), num_keys=1, is_stable=True)
    is_last = jnp.append(ordered[:-1] != ordered[1:], True) & (ordered >= 0)
    keep = jnp.zeros_like(is_last).at[order].set(is_last, unique_indices=True)
    for number, array in values.items():
        state = _set_field(state, state.format.columns[number], index, keep, array)
    return state


def read_field(state: OpenState, number: int, place: Place) -> Array:
    """Read one field of the rows. Zeros where a place is not `ok`."""
    packing = state.format.rows
    table, start, stop = packing.spots[number]
    return packing.decode(number, take(state.rows[table], state.ring.index(place), place.ok, start, stop))


def _take_rows(state: OpenState, place: Place, runs: bool = False) -> list[Array]:
    index = state.ring.index(place)
    gather = take_runs if runs and index.ndim == 2 and not state.ring.time_major else take
    return [gather(table, index, place.ok) for table in state.rows]


def read_row(state: OpenState, place: Place) -> list[Array]:
    """Read every field of the rows, header first. Zeros where a place is not `ok`."""
    return state.format.rows.unpack(_take_rows(state, place))


def read_next_obs(state: OpenState, place: Place, row: list[Array]) -> list[Array]:
    """Read the leaves of `next_obs`, given what `read_row` returned."""
    format = state.format
    pointer = (
        row[NEXT_FRAME] if format.depth > 1 else advance(row[OBS_FRAME], jnp.int32(1), format.frame_slots)
    )
    return framing.read(state, place, pointer)


def read(state: OpenState, place: Place) -> tuple[Tree, Any, Any]:
    """Return the data at places as it was added, with `first` and `done` if the store has episodes."""
    return _assemble(state, place, read_row(state, place))


def read_named(
    state: OpenState, place: Place, ids: Array, runs: bool = False
) -> tuple[Tree, Any, Any, Array]:
    """Like `read`, and return the places' `ids` such that an `update` of them comes later, and so is in place.

    `runs` says that the last axis is consecutive steps.
    """
    rows = _take_rows(state, place, runs)
    for table, changing in enumerate(state.format.rows.groups):
        if changing:
            rows[table], ids = in_order(rows[table], ids)
    return *_assemble(state, place, state.format.rows.unpack(rows)), ids


def _assemble(state: OpenState, place: Place, row: list[Array]) -> tuple[Tree, Any, Any]:
    format, layout = state.format, state.format.layout
    leaves = {number: row[column] for number, column in format.columns.items()}
    if isinstance(layout, StepLayout):
        leaves.update(zip(layout.at.obs, framing.read(state, place, row[OBS_FRAME]), strict=True))
        leaves.update(zip(layout.at.next_obs, read_next_obs(state, place, row), strict=True))
        leaves[layout.at.terminated[0]] = row[FLAGS] & TERMINATED != 0
        leaves[layout.at.truncated[0]] = row[FLAGS] & TRUNCATED != 0
    data = layout.join(leaves[number] for number in range(len(leaves)))
    if not format.episodic:
        return data, None, None
    return data, place.ok & (row[SINCE] == 0), row[FLAGS] != 0
