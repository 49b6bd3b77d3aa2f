"""Filling an empty store from a checkpoint."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank.checkpoint import blocks
from replaybank.checkpoint.blocks import COUNT, ENV, WHOLE_NEXT_COUNT, WHOLE_OBS_COUNT, column
from replaybank.checkpoint.files import PIECE_BYTES
from replaybank.checkpoint.manifest import Description
from replaybank.checkpoint.reading import Checkpoint
from replaybank.core import leaves
from replaybank.core.arguments import Progress
from replaybank.core.ids import first_ids, to_words
from replaybank.core.leaves import Field
from replaybank.core.records import Array, Tree
from replaybank.core.steps import ENDS
from replaybank.device.backend import NOWHERE
from replaybank.device.checkpoint.pieces import batch_bytes, envs_and_ages, pieces, place_of
from replaybank.device.samplers.base import sampler_of
from replaybank.device.store import frames, reading, ring
from replaybank.device.store.format import FLAGS, Format, Store
from replaybank.device.store.room import checked_option, fitted_at_most

Write = Callable[..., None]


def _frame_counts(table: np.ndarray, depth: int) -> np.ndarray:
    """Return how much of its env's ring of frames each block takes."""
    return table[:, COUNT] + depth * table[:, WHOLE_OBS_COUNT] + (depth - 1) * table[:, WHOLE_NEXT_COUNT]


def _frames_by_env(buffer: Description, table: np.ndarray) -> np.ndarray:
    counts = _frame_counts(table, buffer.records.depth)
    return np.bincount(table[:, ENV], counts, buffer.config.envs).astype(np.int64)


def options_for(
    reader: Checkpoint, episode_length: Any, format_for: Callable[[dict[str, Any]], Format]
) -> dict[str, Any]:
    """Return the constructor's arguments for a checkpoint, with room for all its frames.

    Args:
        reader: The checkpoint.
        episode_length: As `load` was given it.
        format_for: Gives the format that a buffer made with some arguments would have.
    """
    saved, asked = reader.buffer, checked_option(episode_length)
    if saved.kind != "ReplayBuffer":
        if asked not in (None, "fit"):
            raise TypeError(f"episode_length: expected it only for a ReplayBuffer, got a saved {saved.kind}.")
        return saved.arguments
    length = asked if isinstance(asked, int) else saved.config.episode_length
    if reader.example is None or (asked is None and length is None and reader.version > 2):
        return {**saved.arguments, "episode_length": length}
    length = length or fitted_at_most(format_for({**saved.arguments, "episode_length": 1}))
    options = {**saved.arguments, "episode_length": length}
    if not saved.size:
        return options
    depth, needed = saved.records.depth, _frames_by_env(saved, reader.table)
    if not isinstance(asked, int) and not _has_its_room(reader):
        # Reserve frames for the unfilled slots too, assuming episodes as long as the loaded ones. An env's first
        # episode says nothing of their length.
        spare = int((needed - saved.sizes - depth * (saved.sizes > 0)).sum())
        options["episode_length"] = min(length, max(1, depth * saved.size // max(spare, 1)))
    while format_for(options).frame_slots < needed.max():
        options["episode_length"] = max(1, options["episode_length"] * 7 // 8)
    return options


def _has_its_room(reader: Checkpoint) -> bool:
    """Whether a buffer with fixed room saved the checkpoint, and that room is known and has not been resized."""
    saved = reader.saved.buffer
    # JAX, which alone saves no generator, used to leave its default episode_length out.
    known = saved.config.episode_length is not None or (reader.version <= 2 and saved.generator is None)
    return known and reader.buffer.config.capacity == saved.config.capacity


def _write_counters(store: Store, next_ids: Array, counters: dict[str, Array]) -> None:
    store.next_ids = store.xp.next_ids(next_ids)
    for name, values in counters.items():
        setattr(store, name, store.xp.astype(values, getattr(store, name).dtype))


def _put_frames(store: Store, env: Array, end: Array, count: Array, obs: list[Array]) -> None:
    """Store the last `count` frames of `[n, parts, outer, inner]` leaves before the slots `end`."""
    xp, format = store.xp, store.format
    leaves = [
        leaf.reshape(len(leaf), *shape) if stack.parts == 1 else leaf
        for leaf, stack, shape in zip(obs, format.stacks, format.obs_shapes, strict=True)
    ]
    frames.put(store, xp.astype(env, xp.int), xp.astype(end, xp.int) - 1, count, format.frames.pack(leaves))


def _write_wholes(store: Store, count: Array, env: Array, end: Array, obs: list[Array]) -> None:
    xp = store.xp
    _put_frames(store, env, end, xp.where(xp.arange(len(env)) < count, store.format.depth, 0), obs)


def _write_records(
    store: Store,
    count: Array,
    env: Array,
    age: Array,
    header: list[Array],
    payload: list[Array],
    end: Array,
    newest: list[Array],
) -> None:
    xp, format = store.xp, store.format
    real = xp.arange(len(env)) < count
    index = xp.where(real, ring.row_of(store, place_of(store, env, age)), NOWHERE)
    header = [xp.astype(array, xp.flags if i == FLAGS else xp.int) for i, array in enumerate(header)]
    store.rows = format.rows.write(xp, store.rows, index, dict(enumerate(header + payload)))
    if format.depth:
        _put_frames(store, env, end, xp.astype(real, xp.int), newest)


def _finish(store: Store, priorities: Array | None) -> None:
    """Work out what follows from the rings."""
    if store.format.depth:
        newest = ring.at_ages(store, store.xp.arange(1))
        store.last = tuple(frames.to_rows(store.format, reading.read_next_obs(store, newest), 1))
    sampler_of(store).restore(store, priorities)


class StoreFiller:
    """Puts a checkpoint's blocks into an empty store. Each env's frames begin at the start of its ring.

    Args:
        reader: The checkpoint.
        format: The store's. Its dtypes may be narrower than the saved ones.
        write: Changes the store, as the package's docstring says.
        most_count: The largest count that the store can hold.
    """

    def __init__(self, reader: Checkpoint, format: Format, write: Write, most_count: int) -> None:
        self._reader, self._format, self._write, self._most_count = reader, format, write, most_count
        self._saved, self._records = reader.buffer, reader.buffer.records
        self._batch_bytes = batch_bytes(reader.buffer)
        if format.depth:
            table = reader.table
            counts, self._frames = _frame_counts(table, format.depth), _frames_by_env(self._saved, table)
            before_env = blocks.offsets(self._frames)
            self._frames_before = blocks.offsets(counts) - before_env[table[:, ENV]]

    def fill(self, progress: Progress | None) -> None:
        saved, priorities = self._saved, None
        self._write(_write_counters, to_words(first_ids(self._format.envs) + saved.written), self._counters())
        self._reader.pour(self._sink, progress, 1, self._batch_bytes)
        if saved.prioritized:
            priorities = np.pad(self._reader.priorities(), (0, self._format.row_count - saved.size))
        self._write(_finish, priorities)

    def _counters(self) -> dict[str, np.ndarray]:
        saved, format = self._saved, self._format
        counters = {"head": saved.written % format.slots, "size": saved.sizes}
        if format.episodic:
            counters["next_since"] = saved.next_since
        if format.depth:
            counters["frame_head"] = self._frames % format.frame_slots
            has_more_room = format.episode_length < (saved.config.episode_length or fitted_at_most(format))
            counters["lapped"] = saved.lapped & (not has_more_room)
            counters["noticed_cuts"] = self._for_first_env(saved.noticed_cuts)
            if not format.always_fits:
                counters["evicted"] = self._for_first_env(saved.evicted_early)
        if saved.prioritized:
            counters["largest_priority"] = np.array(saved.largest_priority, np.float32)
            counters["ignored_priorities"] = np.array(saved.ignored_priorities)
        return counters

    def _for_first_env(self, total: int) -> np.ndarray:
        """Return a count for each env, where the checkpoint has only their total."""
        return np.pad([min(total, self._most_count)], (0, self._format.envs - 1))

    def _field(self, rows: np.ndarray, field: Field, offset: int, number: int) -> np.ndarray:
        """Return a column of the records in the dtype of the layout's field with that number."""
        stored = field._replace(dtype=self._format.layout.fields[number].dtype)
        with self._reader.allocating():
            return leaves.conform(stored, column(rows, field, offset), (len(rows),))

    def _obs(self, rows: np.ndarray, columns: list[tuple[Field, int]]) -> list[np.ndarray]:
        numbers = self._format.at.obs
        return [self._field(rows, *own, number) for own, number in zip(columns, numbers, strict=True)]

    def _sink(self, numbers: np.ndarray, table: np.ndarray, data: np.ndarray) -> bool:
        records, depth, layout = self._records, self._records.depth, self._saved.layout
        assert layout is not None
        if (parts := records.split(table, data)) is None:
            return False
        rows, wholes = parts
        envs, ages = envs_and_ages(self._saved, table)
        payload = [self._field(rows, layout.fields[n], at, n) for n, at in records.payload.items()]
        header, next_end, newest = [], None, []
        if records.episodic:
            flags = rows[:, blocks.FLAGS].astype(np.int32)
            header = [flags & ENDS, blocks.since(rows)]
        if depth:
            for_next = np.where(flags & blocks.WHOLE_NEXT, depth, 1)
            counts = _frame_counts(table, depth)
            shift = np.repeat(self._frames_before[numbers] - blocks.offsets(counts), table[:, COUNT])
            next_end = np.cumsum(for_next + np.where(flags & blocks.WHOLE_OBS, depth, 0)) + shift
            next_end, obs_end = next_end.astype(np.int32), (next_end - for_next).astype(np.int32)
            header += [obs_end - depth, next_end - depth][: 1 + (depth > 1)]
            steps, is_next = blocks.whole_places(rows)
            ends = np.where(is_next, next_end[steps], obs_end[steps])
            obs, newest = self._obs(wholes, records.wholes), self._obs(rows, records.frames)
            self._in_pieces(_write_wholes, PIECE_BYTES // 8, records.whole_width, envs[steps], ends, obs)
        arrays = envs, ages, header, payload, next_end, newest
        self._in_pieces(_write_records, self._batch_bytes * 9 // 16, records.width, *arrays)
        return True

    def _in_pieces(self, function: Write, nbytes: int, width: int, *arrays: Tree) -> None:
        for count, piece in pieces(self._format, nbytes, width, *arrays):
            self._write(function, np.array(count, np.int32), *piece)
