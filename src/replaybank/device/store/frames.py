"""The rings of frames, in which each observation is stored once. `format` describes them.

The rows of a table of frames come with an axis of parts if its leaves are stacks, and without if they are not.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from replaybank.core.records import Array
from replaybank.device.backend import NOWHERE
from replaybank.device.store.format import OBS_FRAME, Format, Store
from replaybank.device.store.ring import Place, row_or_spare
from replaybank.device.store.stream import Stream, both


class Written(NamedTuple):
    """What a write did to the rings of frames."""

    follows: Array  # For each entry: `obs` is the env's previous `next_obs`.
    pointers: list[Array]  # For each entry: its row's `OBS_FRAME`, and `NEXT_FRAME` if it has one.
    first_slot: Array  # For each env: where the write began.
    count: Any  # For each env: how many frames were written.
    intact: Array | None  # For each env: how many of its new steps still have all their frames. None if all.


def allocate(store: Store) -> None:
    xp, format = store.xp, store.format
    envs, packing = (format.envs,), format.frames
    store.frames = packing.tables(xp, format.frame_count)
    store.last = tuple(
        packing.blank_rows(xp, table, envs + (parts,) * (parts > 1))
        for table, parts in enumerate(packing.groups)
    )
    store.frame_head, store.surplus = xp.zeros(envs, xp.int), xp.zeros(envs, xp.int)
    store.lapped, store.noticed_cuts = xp.zeros(envs, xp.bool), xp.zeros(envs, xp.int)
    if not format.always_fits:
        store.evicted = xp.zeros(envs, xp.int)


def to_rows(format: Format, leaves: list[Array], axes: int) -> list[Array]:
    """Turn the leaves of observations, which have `axes` leading axes, into rows for each table."""
    if format.depth > 1:
        leaves = [
            leaf.reshape(*leaf.shape[:axes], *stack).swapaxes(-3, -2) if stack.parts > 1 else leaf
            for leaf, stack in zip(leaves, format.stacks, strict=True)
        ]
    return format.frames.pack(leaves)


def _index(store: Store, env: Array, newest: Array, parts: int) -> Array:
    """Return where the `parts` frames lie that end at slot `newest`, oldest first."""
    xp, format = store.xp, store.format
    if parts > 1:
        env = env[..., None]
        newest = xp.retreat(newest[..., None], parts - 1 - xp.arange(parts), format.frame_slots)
    return newest if format.envs == 1 else env * format.frame_slots + newest


def put(store: Store, env: Array, newest: Array, count: Any, rows: list[Array]) -> None:
    """Write the last `count` frames of observations, which end at the slots `newest`.

    `count` is an array like `newest`, or one number for all. A leaf with fewer parts than the deepest takes the
    last of an observation's slots, and so does a stack of which only the last parts are given.
    """
    xp, indices, tables = store.xp, {}, []
    for table, new, parts in zip(store.frames, rows, store.format.frames.groups, strict=True):
        if parts > 1 and (new.shape[newest.ndim] == 1 or (isinstance(count, int) and count == 1)):
            new, parts = new[(slice(None),) * newest.ndim + (-1,)], 1
        if parts not in indices:
            index = _index(store, env, newest, parts)
            if not isinstance(count, int):
                wanted = count > 0 if parts == 1 else count[..., None] >= parts - xp.arange(parts)
                index = xp.where(wanted, index, NOWHERE)
            indices[parts] = index
        tables.append(xp.put(table, indices[parts], new))
    store.frames = tuple(tables)


def _all_same(store: Store, pairs: list[tuple[Array, Array]], axes: int) -> Array:
    same = None
    for one, other in pairs:
        same = both(same, store.xp.same_bits(one, other, axes))
    return same


def _new_in_next_obs(store: Store, obs: list[Array], next_obs: list[Array], axes: int) -> Any:
    """Count the frames of each `next_obs` that its `obs` does not hold: 1 if it is a shift, and else all."""
    format, lead = store.format, (slice(None),) * axes
    if format.depth == 1:
        return 1
    overlaps = [
        (old[(*lead, slice(1, None))], new[(*lead, slice(None, -1))])
        for old, new, parts in zip(obs, next_obs, format.frames.groups, strict=True)
        if parts > 1
    ]
    return store.xp.where(_all_same(store, overlaps, axes), 1, format.depth)


def write(store: Store, arrays: list[Array], stream: Stream) -> Written:
    """Store the frames of steps that the rings do not hold yet."""
    xp, format, axes = store.xp, store.format, stream.axes
    depth, slots, env = format.depth, format.frame_slots, xp.arange(format.envs)
    obs = to_rows(format, [arrays[number] for number in format.at.obs], axes)
    next_obs = to_rows(format, [arrays[number] for number in format.at.next_obs], axes)

    before = [stream.previous(new, last) for new, last in zip(next_obs, store.last, strict=True)]
    follows = _all_same(store, list(zip(obs, before, strict=True)), axes) & stream.has_previous(store.size)
    for_obs = stream.unless_masked(xp.where(follows, 0, depth))
    for_next = stream.unless_masked(_new_in_next_obs(store, obs, next_obs, axes))

    # `written` counts the env's frames from its old head to the end of each `next_obs`.
    written, count = stream.running_sum(for_obs + for_next)
    first_slot, end = store.frame_head, xp.advance(store.frame_head, written, slots)
    next_newest = xp.retreat(end, 1, slots)
    obs_newest = xp.retreat(next_newest, for_next, slots)
    pointers = [obs_newest]
    if depth > 1:
        pointers = [xp.retreat(obs_newest, depth - 1, slots), xp.retreat(end, depth, slots)]

    intact = None
    if 2 * depth * stream.length > slots:
        # The write may lap the ring by itself. Leave out the frames that later ones would replace.
        next_kept = written - (count - slots)
        obs_kept = next_kept - for_next
        intact = both(obs_kept >= depth, stream.mask).sum(axis=0, dtype=xp.int)
        for_obs, for_next = xp.minimum(obs_kept, for_obs), xp.minimum(next_kept, for_next)
    put(store, env, obs_newest, for_obs, obs)
    put(store, env, next_newest, for_next, next_obs)

    store.last = tuple([stream.last(new, old) for new, old in zip(next_obs, store.last, strict=True)])
    store.frame_head = end if axes == 1 else end[-1]
    return Written(follows, pointers, first_slot, count, intact)


def most_dropped(format: Format, length: int) -> int:
    """Bound the steps of an env that a write of `length` entries can drop for want of frames."""
    if not format.depth or format.always_fits:
        return 0
    # Each step begins at a later frame than the one before, so a frame written costs at most one step.
    return min(format.slots, 2 * format.depth * length)


def drop_overwritten(store: Store, stream: Stream, written: Written) -> None:
    """After a write: drop the oldest steps if it has overwritten their frames."""
    xp, format = store.xp, store.format
    age = store.size - 1 - xp.arange(most_dropped(format, stream.length))[:, None]
    rows = row_or_spare(store, Place(xp.arange(format.envs), age, age >= 0))
    (pointers,) = format.rows.read(xp, store.rows, [OBS_FRAME], rows, False)
    overwritten = xp.retreat(pointers, written.first_slot, format.frame_slots) < written.count
    kept = store.size - (overwritten & (age >= stream.count)).sum(axis=0, dtype=xp.int)
    if written.intact is not None:
        kept = xp.where(written.intact < stream.count, xp.minimum(store.size, written.intact), kept)
    store.evicted = xp.count_on(store.evicted, store.size - kept)
    store.lapped, store.size = store.lapped | (kept < store.size), kept


def read(store: Store, place: Place, pointer: Array, leaves: Sequence[int] | None = None) -> list[Array]:
    """Read the observations that begin at these slots: all leaves, or those numbered. Zeros where not `ok`."""
    xp, format, found = store.xp, store.format, {}
    leaves = range(len(format.stacks)) if leaves is None else leaves
    newest = pointer if format.depth == 1 else xp.advance(pointer, format.depth - 1, format.frame_slots)
    for parts in sorted({format.stacks[leaf].parts for leaf in leaves}):
        ok = place.ok if parts == 1 else place.ok[..., None]
        index = xp.where(ok, _index(store, place.env, newest, parts), format.frame_count)
        own = [leaf for leaf in leaves if format.stacks[leaf].parts == parts]
        for leaf, array in zip(own, format.frames.read(xp, store.frames, own, index, False), strict=True):
            if parts > 1:
                array = array.swapaxes(-3, -2).reshape(*place.ok.shape, *format.obs_shapes[leaf])
            found[leaf] = array
    return [found[leaf] for leaf in leaves]
