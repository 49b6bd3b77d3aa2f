"""Making a store, and changing what it holds."""

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.episodes import relabelled
from replaybank.core.ids import first_ids, to_words
from replaybank.core.records import Array
from replaybank.core.returns import all_out
from replaybank.core.steps import CUT, PAUSED, TRUNCATED
from replaybank.device.backend import NOWHERE, Backend
from replaybank.device.store import episodes, frames, ring
from replaybank.device.store.format import FLAGS, OBS_FRAME, Format, Store
from replaybank.device.store.reading import read_columns
from replaybank.device.store.ring import Place
from replaybank.device.store.stream import Stream, both


def allocate(xp: Backend, format: Format) -> Store:
    envs = (format.envs,)
    next_ids = xp.next_ids(xp.asarray("ids", to_words(first_ids(format.envs))))
    store = Store(xp, format, xp.zeros(envs, xp.int), xp.zeros(envs, xp.int), next_ids)
    store.rows = format.rows.tables(xp, format.row_count)
    if format.episodic:
        store.next_since = xp.zeros(envs, xp.int)
    if format.depth:
        frames.allocate(store)
    return store


def clear(store: Store) -> None:
    """Erase every step, so that no saved state holds it. The ids count on, so that those given out stay stale."""
    store.size = store.size * 0
    store.rows, store.frames, store.last = map(store.xp.erase, (store.rows, store.frames, store.last))
    if store.format.episodic:
        store.next_since = store.next_since * 0
    if store.format.depth:
        store.lapped = store.lapped & False


def append(store: Store, arrays: list[Array], stream: Stream) -> Array | None:
    """Store a write, which has an array for each of `Format.inputs`. Return each entry's `SINCE`, if rows have one."""
    xp, format = store.xp, store.format
    row = {column: arrays[number] for number, column in format.columns.items()}
    slot, since, cuts = stream.slots(store.head, format.slots), None, None
    if format.depth:
        written = frames.write(store, arrays, stream)
        terminated = all_out(arrays[format.at.terminated[0]], stream.axes)
        flags = xp.pack_flags(terminated, arrays[format.at.truncated[0]])
        since, cuts = _count_episodes(store, stream, flags, written.follows)
        row.update(enumerate([flags, since, *written.pointers]))
    elif format.episodic:
        flags = xp.astype(arrays[-1], xp.flags) * TRUNCATED
        since, _ = _count_episodes(store, stream, flags, None)
        row.update(enumerate([flags, since]))

    # Of more entries than there are slots, the first would be overwritten by the last.
    keep = both(stream.mask, stream.age < format.slots if stream.length > format.slots else None)
    store.rows = format.rows.write(xp, store.rows, _rows(store, slot, keep), row)
    store.head = xp.advance(store.head, stream.count, format.slots)
    store.size = xp.add_up_to(store.size, stream.count, format.slots)
    store.next_ids = xp.ids_after(store.next_ids, stream.count)

    if cuts is not None:
        store.noticed_cuts = xp.count_on(store.noticed_cuts, stream.total(cuts))
        before_is_stored = stream.age < format.slots - 1 if stream.length >= format.slots else None
        _flag_cuts(store, slot, both(cuts, before_is_stored))
    if format.depth and not format.always_fits:
        frames.drop_overwritten(store, stream, written)
    return since


def _rows(store: Store, slot: Array, keep: Array | None) -> Array:
    """Return where to write `[..., env]` slots."""
    rows = ring.row_of_slot(store.format, store.xp.arange(store.format.envs), slot)
    return rows if keep is None else store.xp.where(keep, rows, NOWHERE)


def _count_episodes(
    store: Store, stream: Stream, flags: Array, follows: Array | None
) -> tuple[Array, Array | None]:
    """Return what `Stream.since` does, and store the `SINCE` of each env's next step."""
    xp = store.xp
    ends = xp.astype(flags, xp.bool)
    since, cuts = stream.since(ends, follows, store.next_since)
    following = xp.where(ends, 0, xp.add_up_to(since, 1, INDEX_LIMIT - 1))
    store.next_since = stream.last(following, store.next_since)
    return since, cuts


def _flag_cuts(store: Store, slot: Array, wanted: Array, flag: int = CUT) -> None:
    """End the episode at the step before each of the `wanted` slots. That step has no other flag."""
    xp, format = store.xp, store.format
    index = _rows(store, xp.retreat(slot, 1, format.slots), wanted)
    store.rows = format.rows.write(xp, store.rows, index, {FLAGS: xp.full(index.shape, flag, xp.flags)})


def cut(store: Store, mask: Array | None) -> None:
    """End the episodes of all envs, or of those in `mask`, at their newest step."""
    _flag_cuts(store, store.head, both(episodes.running(store) > 0, mask))
    store.next_since = store.next_since * 0 if mask is None else store.xp.where(mask, 0, store.next_since)


def pause(store: Store) -> None:
    """Have each env's next row begin an episode, in a restored `SequenceBuffer`. See `core.steps.PAUSED`."""
    _flag_cuts(store, store.head, store.next_since > 0, PAUSED)
    store.next_since = store.next_since * 0


def overwrite(store: Store, place: Place, values: dict[int, Array], flags: Array = None) -> Array:
    """Replace fields, by their numbers in the layout, and perhaps the flags, at flat places.

    Of repeated places the last wins. Return the row that each place wrote, or `NOWHERE`.
    """
    xp, format = store.xp, store.format
    index = xp.where(place.ok, ring.row_of(store, place), NOWHERE)
    # A scatter leaves open which of several writes to one row stays, so all but the last are left out.
    ordered, order = xp.sort(index)
    following = xp.concatenate([ordered[1:], xp.full((1,), NOWHERE, xp.int)])
    index = xp.set_at(index, (order,), xp.where(ordered != following, ordered, NOWHERE))
    row = {format.columns[number]: array for number, array in values.items()}
    store.rows = format.rows.write(xp, store.rows, index, row if flags is None else {**row, FLAGS: flags})
    return index


def ignored_terminations(store: Store) -> Array:
    """Count the steps inside episodes that `relabel` was given.

    Saved states fix a store's arrays, so the count has none of its own. It takes the `OBS_FRAME` of the row of zeros,
    which no read follows: a place that is not `ok` gets the frame of zeros.
    """
    xp, format = store.xp, store.format
    return format.rows.read(xp, store.rows, [OBS_FRAME], xp.full((1,), format.row_count, xp.int), False)[0][0]


def is_inner(place: Place, flags: Array) -> Array:
    """Return which steps, given their flags, have a later step in their episode."""
    return place.ok & (flags == 0) & (place.age > 0)


def relabel(store: Store, place: Place, values: dict[int, Array], terminated: Array) -> None:
    """Like `overwrite`, and set `terminated`. If any step is inside an episode, only count those steps."""
    xp, format = store.xp, store.format
    (flags,) = read_columns(store, place, [FLAGS])
    refused = is_inner(place, flags).sum(axis=0, dtype=xp.int)
    count = xp.count_on(ignored_terminations(store), refused)[None]
    store.rows = format.rows.write(
        xp, store.rows, xp.full((1,), format.row_count, xp.int), {OBS_FRAME: count}
    )

    if format.agents:
        values = {**values, format.at.terminated[0]: terminated}
    flags = relabelled(xp, flags, all_out(terminated, 1))
    rows = overwrite(store, ring.only(place, refused == 0), values, flags)
    ends_newest = (rows != NOWHERE) & (place.age == 0) & (flags != 0)
    envs = xp.where(ends_newest, place.env, format.envs)
    ended = xp.set_at(xp.zeros((format.envs + 1,), xp.int), (envs,), envs * 0 + 1)
    store.next_since = xp.where(ended[:-1] > 0, 0, store.next_since)
