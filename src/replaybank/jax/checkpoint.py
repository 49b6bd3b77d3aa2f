"""Saving and loading the JAX buffers.

Data crosses between device and host in pieces of one size, so that each function here compiles once for a format.
"""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from replaybank.checkpoint import blocks, reading, writing
from replaybank.checkpoint.blocks import COUNT, ENV, WHOLE_NEXT_COUNT, WHOLE_OBS_COUNT, column
from replaybank.checkpoint.files import MANIFEST, PIECE_BYTES
from replaybank.checkpoint.manifest import Description
from replaybank.core import leaves
from replaybank.core.arguments import INDEX_LIMIT, Progress
from replaybank.core.ids import first_ids, to_words
from replaybank.core.leaves import Field
from replaybank.core.records import Array, Tree
from replaybank.core.steps import ENDS, StepLayout
from replaybank.jax import frames as framing
from replaybank.jax import inputs, samplers, store, tree
from replaybank.jax.buffer import Buffer
from replaybank.jax.compiler import compiled
from replaybank.jax.format import (
    FLAGS,
    NEXT_FRAME,
    OBS_FRAME,
    SINCE,
    Format,
    Frames,
    OpenState,
    State,
    on_host,
)
from replaybank.jax.items import ItemBuffer
from replaybank.jax.packing import put
from replaybank.jax.replay import ReplayBuffer
from replaybank.jax.ring import Place, advance
from replaybank.jax.sequences import SequenceBuffer

_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in (ItemBuffer, SequenceBuffer, ReplayBuffer)}

_in_place = compiled(donate_argnums=0)


def _piece_size(format: Format, nbytes: int, width: int) -> int:
    """Return how many entries of `width` bytes make a piece of about `nbytes`."""
    return max(1, min(format.config.envs * format.config.slots, nbytes // max(width, 8)))


def _batch_bytes(buffer: Description) -> int:
    """Return how much data to handle at a time. Each call of XLA has a cost, so a large buffer takes more."""
    return min(max(buffer.config.capacity * buffer.records.width // 128, PIECE_BYTES), 4 * PIECE_BYTES)


def _pieces(size: int, *arrays: Tree) -> Iterator[tuple[int, Any]]:
    """Cut trees of arrays along their first axis. Yield each piece's length, and the piece padded to `size`."""
    total = len(jax.tree.leaves(arrays)[0])

    def piece(start: int, array: np.ndarray) -> np.ndarray:
        padded = np.empty((size, *array.shape[1:]), array.dtype)
        padded[: total - start] = array[start : start + size]
        padded[total - start :] = 0
        return padded

    for start in range(0, total, size):
        yield min(size, total - start), jax.tree.map(functools.partial(piece, start), arrays)


def _places(buffer: Description, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the env and the age of each step of these blocks."""
    envs, steps = blocks.steps_of(table)
    return envs.astype(np.int32), (buffer.written[envs] - 1 - steps).astype(np.int32)


def _place(env: Array, age: Array) -> Place:
    return Place(env, age, jnp.ones(env.shape, bool))


def _frames_first(format: Format, obs: list[Array]) -> list[Array]:
    stacks = cast(StepLayout, format.layout).stacks
    return [leaf.reshape(len(leaf), *stack).swapaxes(1, 2) for leaf, stack in zip(obs, stacks, strict=True)]


@compiled()
def _read_records(state: OpenState, env: Array, age: Array) -> list[Array]:
    """Read a record's arrays, in its order."""
    format, place = state.format, _place(env, age)
    row = store.read_row(state, place)
    payload = [row[number] for number in format.columns.values()]
    if not format.episodic:
        return payload
    flags, newest = row[FLAGS], []
    if state.frames is not None:
        slots, one = format.frame_slots, jnp.int32(1)
        before = store.read_field(state, NEXT_FRAME if format.depth > 1 else OBS_FRAME, _place(env, age + 1))
        follows = row[OBS_FRAME] == (before if format.depth > 1 else advance(before, one, slots))
        flags |= jnp.where(follows & (age + 1 < state.ring.size[env]), 0, blocks.WHOLE_OBS)
        if format.depth > 1:
            flags |= jnp.where(row[NEXT_FRAME] == advance(row[OBS_FRAME], one, slots), 0, blocks.WHOLE_NEXT)
        newest = [leaf[:, -1:] for leaf in _frames_first(format, store.read_next_obs(state, place, row))]
    return [row[SINCE], flags.astype(jnp.uint8), *payload, *newest]


@compiled()
def _read_wholes(state: OpenState, env: Array, age: Array, is_next: Array) -> list[Array]:
    place = _place(env, age)
    pointer = store.read_field(state, OBS_FRAME, place)
    if state.format.depth > 1:
        pointer = jnp.where(is_next, store.read_field(state, NEXT_FRAME, place), pointer)
    return _frames_first(state.format, framing.read(state, place, pointer))


@compiled()
def _read_priorities(state: OpenState, env: Array, age: Array) -> list[Array]:
    return [samplers.priorities(state, _place(env, age))]


class Source:
    """Reads a concrete state.

    Args:
        buffer: The state's buffer.
        state: Gives the counters. Its tables are read only by `call`.
        call: `call(read, *places)` is `read(state, *places)`, wherever the tables lie.
    """

    def __init__(self, buffer: Buffer, state: OpenState, call: Callable[..., list[Array]]) -> None:
        self._call, self._format, ring, kept = call, state.format, state.ring, state.priorities
        config = state.format.config
        none = np.zeros(config.envs, np.int64)
        self.buffer = Description(
            next(name for name, cls in _CLASSES.items() if isinstance(buffer, cls)),
            config,
            state.format.layout,
            written=ring.next_ids() - first_ids(config.envs),
            sizes=np.asarray(ring.size, np.int64),
            next_since=none if state.next_since is None else np.asarray(state.next_since, np.int64),
            lapped=none if state.frames is None else np.asarray(state.frames.lapped),
            largest_priority=1.0 if kept is None else float(kept.largest),
            ignored_priorities=0 if kept is None else int(kept.ignored),
            noticed_cuts=0 if state.frames is None else int(state.frames.cuts.sum(dtype=np.int64)),
        )
        self.batch_bytes = _batch_bytes(self.buffer)

    def _gather(
        self, read: Callable[..., list[Array]], width: int, nbytes: int, *places: np.ndarray
    ) -> np.ndarray:
        """Return uint8 `[places, width]`: the bytes of the arrays that `read` gives, side by side."""
        out, start = np.empty((len(places[0]), width), np.uint8), 0
        for count, piece in _pieces(_piece_size(self._format, nbytes, width), *places):
            at = 0
            for array in map(np.asarray, self._call(read, *piece)):
                data = np.ascontiguousarray(array[:count]).reshape(count, -1).view(np.uint8)
                blocks.copy_rows(out[start : start + count, at : at + data.shape[1]], data)
                at += data.shape[1]
            start += count
        return out

    def steps(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        records, (envs, ages) = self.buffer.records, _places(self.buffer, table)
        # A batch ends with a whole block, so most are a little over their size: two pieces.
        out = self._gather(_read_records, records.width, self.batch_bytes * 9 // 16, envs, ages)
        if not records.depth:
            return out, out[:0, :0]
        steps, is_next = blocks.whole_places(out)
        places = envs[steps], ages[steps], is_next
        return out, self._gather(_read_wholes, records.whole_width, PIECE_BYTES // 16, *places)

    def priorities(self, table: np.ndarray) -> np.ndarray:
        out = self._gather(_read_priorities, 4, PIECE_BYTES // 4, *_places(self.buffer, table))
        return out.view(np.float32).reshape(-1)


def save(buffer: Buffer, state: State, path: Any, progress: Progress | None) -> None:
    if any(map(inputs.is_traced, jax.tree.leaves(state))):
        raise TypeError("state: expected a concrete one, got a traced one. Save outside jit, scan and vmap.")
    writing.save(path, Source(buffer, on_host(state), lambda read, *places: read(state, *places)), progress)


def load(
    path: str | os.PathLike[str],
    *,
    capacity: int | None = None,
    example: Tree = None,
    progress: Progress | None = None,
) -> tuple[Any, State]:
    """Return the buffer that either runtime saved to `path`, and its state. Arguments as `replaybank.load`.

    `episode_length` is lowered as far as the data needs, so that no step is dropped. Without x64, 64-bit floats
    are narrowed, and so are integers if they all fit.
    """
    with reading.opened(path, capacity, example) as reader:
        if reader.example is None:
            raise ValueError(
                f"example: expected one, as {reader.folder / MANIFEST} was saved before anything fixed its "
                "buffer's layout, got None."
            )
        with reader.allocating():
            buffer = _make(reader)
            state = buffer.init(reader.example)
        return buffer, state if reader.buffer.layout is None else _Filler(reader, state).fill(progress)


def _frame_counts(table: np.ndarray, depth: int) -> np.ndarray:
    """Return how much of its env's ring of frames each block takes."""
    return table[:, COUNT] + depth * table[:, WHOLE_OBS_COUNT] + (depth - 1) * table[:, WHOLE_NEXT_COUNT]


def _by_env(buffer: Description, table: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(table[:, ENV], values, buffer.config.envs).astype(np.int64)


def _make(reader: reading.Reader) -> Buffer:
    saved = reader.buffer
    make = functools.partial(_CLASSES[saved.kind], **saved.arguments)
    if saved.kind != "ReplayBuffer":
        return make()
    buffer = make(episode_length=saved.config.episode_length)
    if not saved.size:
        return buffer
    depth = saved.records.depth
    frames = _by_env(saved, reader.table, _frame_counts(reader.table, depth))
    format = buffer._format(reader.example)
    length = format.episode_length
    if not reader.has_its_room:
        # Room for the steps to come too, if they are like these. An env's first episode says nothing yet.
        spare = int((frames - saved.sizes - depth * (saved.sizes > 0)).sum())
        length = min(length, max(1, depth * saved.size // max(spare, 1)))
    while format.episode_length != length or format.frame_slots < frames.max():
        buffer = make(episode_length=length)
        format = buffer._format(reader.example)
        if format.frame_slots < frames.max():
            length = max(1, length * 7 // 8)
    return buffer


def _put_frames(state: OpenState, env: Array, end: Array, keep: Array, obs: list[Array]) -> OpenState:
    """Store `[n, parts, outer, inner]` leaves as the frames before position `end`."""
    format, frames = state.format, cast(Frames, state.frames)
    tables = []
    for table, new in zip(frames.tables, format.frames.pack(obs), strict=True):
        index = (env * format.frame_slots + end)[:, None] + jnp.arange(-new.shape[1], 0, dtype=jnp.int32)
        tables.append(put(table, index, jnp.broadcast_to(keep[:, None], index.shape), new))
    return replace(state, frames=replace(frames, tables=tuple(tables)))


@_in_place
def _write_wholes(state: OpenState, count: Array, env: Array, end: Array, obs: list[Array]) -> OpenState:
    return _put_frames(state, env, end, jnp.arange(len(env)) < count, obs)


@_in_place
def _write_records(
    state: OpenState, count: Array, env: Array, age: Array, row: list[Array], end: Array, newest: list[Array]
) -> OpenState:
    keep, index = jnp.arange(len(env)) < count, state.ring.index(_place(env, age))
    packed = state.format.rows.pack(row)
    rows = tuple(put(table, index, keep, new) for table, new in zip(state.rows, packed, strict=True))
    state = replace(state, rows=rows)
    return state if state.frames is None else _put_frames(state, env, end, keep, newest)


@_in_place
def _finish(state: OpenState, priorities: Array | None) -> OpenState:
    """Work out what follows from the rings. `priorities` are those of the stored steps in order, then padding."""
    format, ring = state.format, state.ring
    if state.frames is not None:
        place = ring.at_ages(jnp.zeros(1, jnp.int32))
        obs = store.read_next_obs(state, place, store.read_row(state, place))
        state = replace(
            state, frames=replace(state.frames, last=tuple(format.frames.pack(_frames_first(format, obs))))
        )
    if state.priorities is not None:
        place = ring.at_index(jnp.arange(ring.envs * ring.slots, dtype=jnp.int32))
        position = jnp.cumsum(ring.size)[place.env] - 1 - place.age
        values = jnp.where(place.ok, cast(Array, priorities)[position], 0)
        levels = tree.build(jnp.where(place.ok, samplers.mass_of(format.config, values), 0))
        state = replace(state, priorities=replace(state.priorities, values=values, levels=levels))
    return state


class _Filler:
    """Puts a checkpoint's blocks into an empty state. Each env's frames begin at the start of its ring."""

    def __init__(self, reader: reading.Reader, empty: State) -> None:
        self._reader, self._saved, self._records = reader, reader.buffer, reader.buffer.records
        state = on_host(empty)
        saved, table, slots = reader.buffer, reader.table, state.ring.slots
        low, high = to_words(first_ids(saved.config.envs) + saved.written).T
        ring = replace(
            state.ring,
            head=_int32(saved.written % slots),
            size=_int32(saved.sizes),
            low=low.astype(np.uint32),
            high=_int32(high),
        )
        state = replace(
            state, ring=ring, next_since=_int32(saved.next_since) if state.format.episodic else None
        )
        if state.frames is not None:
            counts = _frame_counts(table, self._records.depth)
            totals = _by_env(saved, table, counts)
            self._frames_before = np.cumsum(counts) - counts - (np.cumsum(totals) - totals)[table[:, ENV]]
            head, surplus = _int32(totals % state.format.frame_slots), _int32(totals - saved.sizes)
            # A checkpoint has only the total, so the first env is given all of them.
            cuts = np.zeros_like(head)
            cuts[0] = min(saved.noticed_cuts, INDEX_LIMIT)
            frames = replace(state.frames, head=head, lapped=saved.lapped, surplus=surplus, cuts=cuts)
            state = replace(state, frames=frames)
        if state.priorities is not None:
            largest = jnp.array(np.float32(saved.largest_priority))
            ignored = jnp.array(_int32(saved.ignored_priorities))
            state = replace(state, priorities=replace(state.priorities, largest=largest, ignored=ignored))
        self._state, self._batch_bytes = state.closed(), _batch_bytes(saved)

    def fill(self, progress: Progress | None) -> State:
        self._reader.pour(self._sink, progress, 1, self._batch_bytes)
        config, priorities = self._saved.config, None
        if self._saved.prioritized:
            priorities = np.pad(self._reader.priorities(), (0, config.envs * config.slots - self._saved.size))
        return _finish(self._state, priorities)

    def _field(self, rows: np.ndarray, field: Field, offset: int) -> np.ndarray:
        array = column(rows, field, offset)
        with self._reader.allocating():
            return leaves.conform(field._replace(dtype=inputs.canonical(field.dtype)), array, (len(rows),))

    def _sink(self, numbers: np.ndarray, table: np.ndarray, data: np.ndarray) -> bool:
        records, depth = self._records, self._records.depth
        if (parts := records.split(table, data)) is None:
            return False
        rows, wholes = parts
        envs, ages = _places(self._saved, table)
        fields = cast(StepLayout, self._saved.layout).fields
        row = [self._field(rows, fields[number], at) for number, at in records.payload.items()]
        header, next_end = [], None
        if records.episodic:
            flags = rows[:, blocks.FLAGS].astype(np.int32)
            header = [flags & ENDS, blocks.since(rows)]
        if depth:
            for_next = np.where(flags & blocks.WHOLE_NEXT, depth, 1)
            counts = _frame_counts(table, depth)
            shift = np.repeat(self._frames_before[numbers] - (np.cumsum(counts) - counts), table[:, COUNT])
            next_end = (np.cumsum(for_next + np.where(flags & blocks.WHOLE_OBS, depth, 0)) + shift).astype(
                np.int32
            )
            obs_end = (next_end - for_next).astype(np.int32)
            header += [obs_end - depth, next_end - depth][: 1 + (depth > 1)]
            steps, is_next = blocks.whole_places(rows)
            ends = np.where(is_next, next_end[steps], obs_end[steps])
            obs = [self._field(wholes, field, at) for field, at in records.wholes]
            self._write(_write_wholes, PIECE_BYTES // 8, records.whole_width, envs[steps], ends, obs)
        newest = [self._field(rows, field, at) for field, at in records.frames]
        arrays = envs, ages, header + row, next_end, newest
        self._write(_write_records, self._batch_bytes * 9 // 16, records.width, *arrays)
        return True

    def _write(self, write: Callable[..., State], nbytes: int, width: int, *arrays: Tree) -> None:
        for count, piece in _pieces(_piece_size(self._state.format, nbytes, width), *arrays):
            # The device works on one piece while the next is made, and no more pile up.
            jax.block_until_ready(self._state.counters)
            self._state = write(self._state, np.int32(count), *piece)


def _int32(values: Any) -> np.ndarray:
    return np.asarray(values, np.int32)
