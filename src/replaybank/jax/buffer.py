"""What JAX's three replay buffers have in common.

A public method checks its arguments and then calls one of the jitted functions here. Inside a user's `jit` those
are inlined. Outside it they are compiled once, and a write takes over the memory of the state it is given.
"""

import os
from dataclasses import FrozenInstanceError, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from replaybank.core.arguments import Progress, whole_number
from replaybank.core.config import Config, Configured
from replaybank.core.ids import NULL, stored_ids, to_words
from replaybank.core.leaves import MASK, PRIORITIES
from replaybank.core.memory import require_memory
from replaybank.core.options import Prioritized, set_frozen
from replaybank.core.records import Array, Tree, Windows
from replaybank.jax import counts, inputs, samplers, store, tree, windows
from replaybank.jax.compiler import after_reads, compiled, in_place, reading
from replaybank.jax.format import Format, OpenState, State, on_host
from replaybank.jax.lapping import most_lapped
from replaybank.jax.stream import Stream


def _empty(format: Format) -> OpenState:
    return replace(store.empty(format), priorities=samplers.no_priorities(format.config))


_allocate = compiled(0)(_empty)


@in_place
def _write(state: OpenState, arrays: list[Array], mask: Array, priority: Array) -> OpenState:
    format = state.format
    shape = arrays[0].shape[: arrays[0].ndim - len(format.inputs[0].shape)]
    lead = (int(np.prod(shape)) // format.config.envs, format.config.envs)
    if lead[0] == 0:
        return state
    arrays = [array.reshape(lead + field.shape) for array, field in zip(arrays, format.inputs, strict=True)]
    stream = Stream(lead, mask)
    state = store.write(state, arrays, stream)
    if state.priorities is None:
        return state
    priority = None if priority is None else priority.reshape(lead)
    return samplers.after_write(state, stream.mask, stream.age, priority, most_lapped(format, lead[0]))


@in_place
def _cut(state: OpenState, mask: Array) -> OpenState:
    return store.cut(state, mask.reshape(-1))


@in_place
def _clear(state: OpenState) -> OpenState:
    return samplers.cleared(store.cleared(state))


def _null_unless(mask: Array | None, ids: Array) -> Array:
    return ids if mask is None else jnp.where(mask[..., None], ids, NULL)


@in_place
def _update(state: OpenState, ids: Array, values: dict[int, Array], mask: Array | None) -> OpenState:
    return store.overwrite(state, state.ring.locate(_null_unless(mask, ids)), values)


@in_place
def _update_priorities(state: OpenState, ids: Array, priorities: Array, mask: Array | None) -> OpenState:
    ids = _null_unless(mask, ids)
    return samplers.update(state, state.ring.locate(ids), ids[..., 1] != NULL, priorities)


@compiled()
def _size(state: OpenState) -> Array:
    return state.ring.size.sum(dtype=jnp.int32)


@compiled()
def _num_added(state: OpenState) -> Array:
    return counts.num_added(state.ring)


@compiled()
def _noticed_cuts(state: OpenState) -> Array:
    return jnp.zeros((), jnp.int32) if state.frames is None else counts.capped_sum(state.frames.cuts)


_is_full = compiled()(store.is_full)


@reading()
def _priorities(state: OpenState, ids: Array) -> Array:
    return samplers.priorities(state, state.ring.locate(ids))


@compiled()
def _read(state: OpenState, ids: Array) -> Tree:
    return store.read(state, state.ring.locate(ids))[0]


@compiled(1)
def _newest_ids(state: OpenState, count: int) -> Array:
    ids = state.ring.ids(state.ring.at_ages(jnp.arange(count - 1, -1, -1, dtype=jnp.int32)[:, None]))
    return ids.reshape(count, *state.format.config.env_axis, 2)


@reading(1, 2)
def _can_sample(state: OpenState, length: int, boundaries: str) -> Array:
    config, sizes = state.format.config, state.ring.size
    # A buffer that is full for want of spare room may never reach `min_size`.
    enough = (sizes.sum() >= config.min_size) | store.is_full(state)
    if state.priorities is not None and (length == 1 or boundaries == "pad"):
        return enough & (tree.total(state.priorities.levels) > 0)
    if state.priorities is None and (boundaries != "within" or length == 1):
        return enough & (sizes.max() >= (1 if boundaries == "pad" else length))
    return enough & windows.draw_starts(state, jax.random.key(0), 1, length, boundaries).ok[0]


@reading(2, 3, 4)
def _sample_windows(
    state: OpenState, key: Array, count: int, length: int, boundaries: str, beta: Any
) -> Windows:
    start = windows.draw_starts(state, key, count, length, boundaries)
    return windows.read_windows(state, start, state.ring.ids(start), length, boundaries, beta)


@reading(2, 3)
def _get_windows(state: OpenState, ids: Array, length: int, boundaries: str, beta: Any) -> Windows:
    start = windows.allowed(state, state.ring.locate(ids), length, boundaries)
    return windows.read_windows(state, start, ids, length, boundaries, beta)


class Buffer(Configured):
    """A frozen, hashable description of a buffer. Its data is in the state that `init` returns."""

    def __init__(self, config: Config) -> None:
        set_frozen(self, _config=config)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"cannot assign to {name!r}: a JAX buffer is frozen")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._config == other._config

    def __hash__(self) -> int:
        return hash((type(self), self._config))

    def _format(self, example: Tree) -> Format:
        raise NotImplementedError

    def _owns(self, format: Format) -> bool:
        """Whether a format is of this class's kind."""
        raise NotImplementedError

    def init(self, example: Tree) -> State:
        """Return an empty state.

        Args:
            example: One item, row or step, with no batch, env or time axis. Its leaves, which may be
                `ShapeDtypeStruct`s, fix the shapes and dtypes.
        """
        format = self._format(example)
        device = jax.local_devices()[0].memory_stats() or {}
        require_memory(self.nbytes(_allocate.eval_shape(format)), device.get("bytes_limit"))
        return _allocate(format)

    def _check(self, state: State) -> Format:
        if not isinstance(state, State):
            raise TypeError(
                f"state: expected the result of init or of a write, got a {type(state).__name__}."
            )
        format, counters = state.format, state.counters
        if (format.config is not self._config and format.config != self._config) or not self._owns(format):
            raise ValueError(f"state: expected one made by {self!r}, got one of another buffer: {format}.")
        if counters.ndim != 2:
            raise ValueError(
                f"state: expected the state of one buffer, got leaves with extra axes {counters.shape[:-2]}. "
                "Call the method under vmap or shard_map, or save it with sharding.save."
            )
        if isinstance(counters, jax.Array) and not inputs.is_traced(counters) and counters.is_deleted():
            raise ValueError(
                "state: expected the state that the last write returned, got one that a write has used up. "
                "Write `state = buffer.add(state, ...)`, and copy a state that you want to keep."
            )
        return format

    def size(self, state: State) -> Array:
        """The number of stored steps, over all envs."""
        self._check(state)
        return _size(state)

    def num_added(self, state: State) -> Array:
        """The number of steps ever stored, over all envs. `clear` does not reset it.

        It is int32 and stops at 2**31 - 1. With x64 it is int64 and exact, as the state counts on either way.
        """
        self._check(state)
        return _num_added(state)

    def noticed_cuts(self, state: State) -> Array:
        """How many of the steps ever stored did not follow from the step before, with no flag between.

        Only a `ReplayBuffer` can notice that, so the others give 0. It is int32 and stops at 2**31 - 1.
        `clear` does not reset it.
        """
        self._check(state)
        return _noticed_cuts(state)

    def is_full(self, state: State) -> Array:
        """Whether every env has used all its slots, or has had to drop steps for want of spare room."""
        self._check(state)
        return _is_full(state)

    def nbytes(self, state: State) -> int:
        """The bytes of memory that the state holds."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))

    def ids(self, state: State, newest: int | None = None) -> Array:
        """Return the ids of `contents` (outside `jit` only), or with `newest=k` each env's latest k.

        Those are `[k, env]` (`[k]` without `num_envs`), oldest first. An env with fewer steps starts
        with null ids, which every method ignores.
        """
        self._check(state)
        if newest is not None:
            return _newest_ids(state, whole_number("newest", newest, 0))
        return jnp.asarray(_all_ids(state))

    def contents(self, state: State) -> Tree:
        """Copy everything stored, in the structure that was added: oldest first, env after env.

        Its length depends on the data, so this works outside `jit` only.
        """
        format = self._check(state)
        ids = _all_ids(state)
        # In pieces of one size, so that it compiles once however full the buffer is.
        entry = 1 + sum(field.nbytes for field in format.inputs)
        size = max(1, min(self._config.envs * self._config.slots, (1 << 24) // entry))
        padded = np.full((max(1, -(-len(ids) // size)) * size, 2), NULL, np.int32)
        padded[: len(ids)] = ids
        pieces = [jax.device_get(_read(state, piece)) for piece in padded.reshape(-1, size, 2)]
        return jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts)[: len(ids)]), *pieces)

    def clear(self, state: State) -> State:
        """Empty the buffer. Every id given out so far becomes stale."""
        self._check(state)
        return _clear(state)

    def save(self, state: State, path: str | os.PathLike[str], *, progress: Progress | None = None) -> None:
        """Write a checkpoint, as the host's `save` does. Outside `jit` only. The state stays usable."""
        from replaybank.jax import checkpoint

        self._check(state)
        checkpoint.save(self, state, path, progress)

    def update(
        self,
        state: State,
        ids: Array,
        values: Tree = None,
        *,
        reward: Array = None,
        action: Tree = None,
        mask: Array = None,
    ) -> State:
        """Overwrite stored fields. Stale ids are skipped, and of repeated ids the last wins.

        Args:
            state: The buffer's state.
            ids: From a batch, a window or `ids`.
            values: In the structure of an item or row, or of `extras` for a `ReplayBuffer`, with the
                leading axes of `ids`. Dict keys left out, and fields given as None, stay as they are.
            reward: New rewards of single steps, for a `ReplayBuffer`.
            action: New actions, for a `ReplayBuffer`. Parts may be left out as in `values`.
            mask: A flag for each id, or one for the call. Where it is False nothing changes, whatever the id.
        """
        layout, ids = self._check(state).layout, inputs.check_ids(ids)
        hint = "Each value needs the leading axes of the ids."
        arrays = {
            number: inputs.conform(layout.fields[number], leaf, ids.shape[:-1], hint)
            for number, leaf in layout.split_update(values, reward, action).items()
        }
        mask = inputs.check_update_mask(mask, ids)
        # A batch's ids wait for its read of `values`, but not for that of rewards and actions.
        return _update(
            after_reads(state, ids if reward is None and action is None else None), ids, arrays, mask
        )

    def update_priorities(self, state: State, ids: Array, priorities: Array, *, mask: Array = None) -> State:
        """Set priorities. Stale ids are skipped, and of repeated ids the largest wins.

        A NaN, infinite or negative priority is skipped too, and counted in `ignored_priorities`. `mask` has a
        flag for each id, or one for the call. Where it is False nothing changes, and nothing is counted.
        """
        self._check(state).config.prioritized("update_priorities")
        ids = inputs.check_ids(ids)
        values = inputs.conform(PRIORITIES, priorities, ids.shape[:-1], "Give one for each id.")
        mask = inputs.check_update_mask(mask, ids)
        return _update_priorities(after_reads(state, ids), ids, values, mask)

    def priorities(self, state: State, ids: Array) -> Array:
        """Return the priorities of `ids` as float32, 0 for a stale one."""
        self._check(state).config.prioritized("priorities")
        return _priorities(state, inputs.check_ids(ids))

    def ignored_priorities(self, state: State) -> Array:
        """Count the NaN, infinite and negative priorities given so far. Above 0, the learner is in trouble."""
        self._check(state).config.prioritized("ignored_priorities")
        assert state.priorities is not None
        return jnp.copy(state.priorities.ignored)

    def _write(
        self, state: State, given: Tree, mask: Any, priority: Any, extending: bool, *more: Any
    ) -> State:
        format = self._check(state)
        given = [*format.layout.split(given), *more]
        return _write(
            after_reads(state),
            *inputs.check_write(self._config, format.inputs, given, mask, priority, extending),
        )

    def _cut(self, state: State, mask: Any) -> State:
        lead = self._check(state).config.env_axis
        return _cut(
            after_reads(state), np.ones(lead, bool) if mask is None else inputs.conform(MASK, mask, lead)
        )

    def _beta(self, beta: Any) -> Any:
        """Return the exponent of the weights, or None if they are all 1."""
        if beta is None and not isinstance(self._config.sampler, Prioritized):
            return None
        default = self._config.prioritized("beta").beta
        return default if beta is None else inputs.fraction("beta", beta)

    def _can_sample(self, state: State, length: int | None, boundaries: str) -> Array:
        length = self._check(state).config.window(1 if length is None else length, boundaries)
        return _can_sample(state, length, boundaries)

    def _sample_windows(
        self, state: State, key: Array, batch_size: int, length: int, boundaries: str, beta: Any
    ) -> Windows:
        length = self._check(state).config.window(length, boundaries)
        count = whole_number("batch_size", batch_size)
        return _sample_windows(state, inputs.check_key(key), count, length, boundaries, self._beta(beta))

    def _get_windows(self, state: State, ids: Array, length: int, boundaries: str, beta: Any) -> Windows:
        length = self._check(state).config.window(length, boundaries)
        return _get_windows(state, inputs.check_ids(ids), length, boundaries, self._beta(beta))


def _all_ids(state: State) -> np.ndarray:
    if inputs.is_traced(state.counters):
        raise TypeError(
            "state: expected a concrete one, got a traced one. The number of stored steps is not known under "
            "jit: use ids(state, newest=k) and get."
        )
    ring = on_host(state).ring
    return to_words(stored_ids(ring.next_ids(), ring.size))
