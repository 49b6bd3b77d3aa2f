"""The rings of frames, in which each observation is stored once. `format` describes them."""

import functools
from dataclasses import replace
from typing import NamedTuple, cast

import jax.numpy as jnp

from replaybank.core.records import Array
from replaybank.core.steps import StepLayout
from replaybank.jax.format import Format, Frames, OpenState
from replaybank.jax.packing import put, take
from replaybank.jax.ring import Place, advance, retreat
from replaybank.jax.stream import Stream


class Written(NamedTuple):
    """What a write did to the rings of frames."""

    follows: Array  # [time, env]: `obs` is the env's previous `next_obs`.
    pointers: list[Array]  # [time, env]: the rows' `OBS_FRAME`, and `NEXT_FRAME` if they have it.
    intact: Array  # [env]: how many of the new steps still have all their frames.
    count: Array  # [env]: how many frames were written.


def empty(format: Format) -> Frames:
    envs, packing = format.config.envs, format.frames
    last = tuple(
        jnp.zeros((envs, parts, width), word)
        for parts, width, word in zip(packing.groups, packing.widths, packing.words, strict=True)
    )
    tables = packing.tables(envs * format.frame_slots)
    none = jnp.zeros(envs, jnp.int32)
    return Frames(tables, last, none, jnp.zeros(envs, bool), none, none)


def _split(format: Format, leaves: list[Array]) -> list[Array]:
    """Turn the `[time, env]` leaves of an observation into `[time, env, parts, words]` for each table."""
    stacks = cast(StepLayout, format.layout).stacks
    return format.frames.pack(
        [
            leaf.reshape(*leaf.shape[:2], *stack).swapaxes(2, 3)
            for leaf, stack in zip(leaves, stacks, strict=True)
        ]
    )


def _all_equal(ones: list[Array], others: list[Array]) -> Array:
    # On a CPU, XLA takes the maximum of words several times faster than it reduces booleans.
    equal = ((one ^ other).max(axis=(2, 3), initial=0) == 0 for one, other in zip(ones, others, strict=True))
    return functools.reduce(jnp.logical_and, equal)


def write(state: OpenState, arrays: list[Array], stream: Stream) -> tuple[Frames, Written]:
    """Store the frames of `[time, env]` steps that the rings do not hold yet."""
    format, frames = state.format, cast(Frames, state.frames)
    at, depth, slots = cast(StepLayout, format.layout).at, format.depth, format.frame_slots
    obs = _split(format, [arrays[number] for number in at.obs])
    next_obs = _split(format, [arrays[number] for number in at.next_obs])

    before = [stream.previous(new, last) for new, last in zip(next_obs, frames.last, strict=True)]
    follows = ((state.ring.size > 0) | (stream.rank > 0)) & _all_equal(obs, before)
    shifts = _all_equal([x[:, :, 1:] for x in obs], [x[:, :, :-1] for x in next_obs])

    # Positions count from the env's old head.
    for_next = jnp.where(shifts, 1, depth).astype(jnp.int32)
    next_end = stream.running_sum(
        jnp.where(stream.mask, for_next + jnp.where(follows, 0, depth), 0).astype(jnp.int32)
    )
    obs_end, count = next_end - for_next, next_end[-1]
    oldest_kept = count - slots

    def slot(position: Array, head: Array) -> Array:
        return advance(retreat(head, jnp.int32(depth), slots), position + depth, slots)

    if len(follows) == 1:
        # Chosen by `count`, the new ones come after the comparison with the old, and XLA writes them over those.
        wrote = count[:, None, None] > 0
        last = [jnp.where(wrote, new[0], old) for new, old in zip(next_obs, frames.last, strict=True)]
        next_obs = [new[None] for new in last]
    else:
        last = [stream.last(new, old) for new, old in zip(next_obs, frames.last, strict=True)]
    tables = []
    base = jnp.arange(format.config.envs, dtype=jnp.int32)[:, None] * slots
    for table, old, new in zip(frames.tables, obs, next_obs, strict=True):
        # A leaf with fewer parts than the deepest uses the last of an observation's frames.
        back = jnp.arange(-old.shape[2], 0, dtype=jnp.int32)
        for end, values, wanted in (
            (obs_end, old, ~follows[..., None]),
            (next_end, new, ~shifts[..., None] | (back == -1)),
        ):
            position = end[..., None] + back
            keep = stream.mask[..., None] & wanted & (position >= oldest_kept[:, None])
            table = put(table, base + slot(position, frames.head[:, None]), keep, values)
        tables.append(table)

    pointers = [slot(end - depth, frames.head) for end in ((obs_end, next_end) if depth > 1 else (obs_end,))]
    intact = (stream.mask & (obs_end - depth >= oldest_kept)).sum(axis=0, dtype=jnp.int32)
    surplus = frames.surplus + jnp.minimum(count - stream.count, slots - frames.surplus)
    head = advance(frames.head, count, slots)
    changed = replace(frames, tables=tuple(tables), last=tuple(last), head=head, surplus=surplus)
    return changed, Written(follows, pointers, intact, count)


def read(state: OpenState, place: Place, pointer: Array) -> list[Array]:
    """Read the leaves of the observations that begin at these frames. Zeros where a place is not `ok`."""
    format, layout = state.format, cast(StepLayout, state.format.layout)
    depth, slots = format.depth, format.frame_slots
    rows = []
    for table, parts in zip(cast(Frames, state.frames).tables, format.frames.groups, strict=True):
        # Going back by nearly a whole lap is going forward, without a division.
        back = slots - jnp.arange(depth - parts, depth, dtype=jnp.int32)
        index = place.env[..., None] * slots + retreat(pointer[..., None], back, slots)
        rows.append(take(table, index, place.ok[..., None]))
    return [
        leaf.swapaxes(-3, -2).reshape(place.ok.shape + field.shape)
        for leaf, field in zip(format.frames.unpack(rows), layout.parts.obs.fields, strict=True)
    ]
