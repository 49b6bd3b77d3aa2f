"""What JAX's three replay buffers have in common. A method checks its arguments and calls the device engine."""

import functools
import os
from collections.abc import Sequence
from dataclasses import FrozenInstanceError
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from replaybank.checkpoint import writing
from replaybank.core import ages
from replaybank.core.arguments import INDEX_LIMIT, Progress, whole_number
from replaybank.core.config import Config, Configured
from replaybank.core.episodes import LABEL, LABEL_HINT, label_shape, refuse_inner_steps
from replaybank.core.hints import ArrayLike
from replaybank.core.ids import NULL, first_ids, from_words, stored_ids, to_words
from replaybank.core.layout import Layout, time_length
from replaybank.core.leaves import MASK, PRIORITIES, PRIORITY
from replaybank.core.memory import machine_memory
from replaybank.core.options import set_frozen
from replaybank.core.records import Array, Tree
from replaybank.core.starts import Starts
from replaybank.device import calls
from replaybank.device.checkpoint.saving import StoreToSave
from replaybank.device.samplers import make_sampler
from replaybank.device.store import reading
from replaybank.device.store.format import Store
from replaybank.device.store.room import require_storage
from replaybank.jax import compiler, inputs
from replaybank.jax.backend import JaxBackend, capped_sum, device_memory
from replaybank.jax.compiler import Function, after_reads
from replaybank.jax.format import Format, State, format_of
from replaybank.jax.launches import JointScatters
from replaybank.jax.random import Random


@compiler.compiled(0)
def _allocate(format: Format) -> Store:
    return calls.allocate(JaxBackend(), format)


def _append(store: Store, arrays: list[Array], mask: Array, priority: Array, extending: bool) -> None:
    if store.format.config.num_envs is None:  # The engine always takes an env axis.
        with_env_axis = functools.partial(jnp.expand_dims, axis=int(extending))
        arrays, mask, priority = jax.tree.map(with_env_axis, (arrays, mask, priority))
    if not extending:  # With a time axis, the flag of a cut can go to a row of the same write.
        cast(JaxBackend, store.xp).joint = JointScatters()
    calls.write(store, arrays, mask, priority, len(arrays[0]) if extending else None)


def _num_added(store: Store) -> Array:
    """Count the steps ever written, which is how far the envs' ids have come."""
    low, high = store.next_ids
    high = high - to_words(first_ids(store.format.envs))[:, 1]
    if inputs.canonical(np.dtype(np.int64)) == np.int64:
        return ((high.astype(jnp.int64) << 32) + low.astype(jnp.int64)).sum()
    return capped_sum(jnp.where(high > 0, np.uint32(INDEX_LIMIT), low))


def total(store: Store, counter: str) -> Array:
    """Sum one of the store's counters over the envs. 0 if the store does not have it."""
    counts = getattr(store, counter)
    return jnp.zeros((), jnp.int32) if counts is None else capped_sum(counts)


def can_sample(store: Store, starts: Starts) -> Array:
    return calls.can_sample(store, Random(jax.random.key(0)), starts)


class Buffer(Configured):
    """A frozen, hashable description of a buffer. Its data is in the state that `init` returns."""

    _kind: ClassVar[str]  # The name of the class in a checkpoint.
    _entry: ClassVar[str]  # The name of its layout: "item", "row" or "step".
    # What a checkpoint or a dataset brought, and the next save keeps. See `checkpoint.manifest.Description`.
    _metadata: dict[str, Any] = {}  # noqa: RUF012  (It is replaced, and never changed.)
    _doubt: str | None = None

    def __init__(self, config: Config) -> None:
        make_sampler(config)  # An unknown sampler is refused now, and not by `init`.
        set_frozen(self, _config=config)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"cannot assign to {name!r}: a JAX buffer is frozen")

    def __eq__(self, other: object) -> bool:
        # `jit` takes equal buffers for one another, so they must refuse the same reads and save the same metadata.
        return type(other) is type(self) and all(
            getattr(self, name) == getattr(other, name) for name in ("_config", "_doubt", "_metadata")
        )

    def __hash__(self) -> int:
        return hash((type(self), self._config))

    def _format(self, example: Tree) -> Format:
        layout = Layout.infer(self._entry, example, canonical=inputs.canonical)
        return format_of(self._config, layout, self._entry == "row")

    def init(self, example: Tree) -> State:
        """Return an empty state.

        Args:
            example: One item, row or step, with no batch, env or time axis. Its leaves, which may be
                `ShapeDtypeStruct`s, fix the shapes and dtypes.
        """
        format = self._format(example)
        nbytes = self.nbytes(_allocate.eval_shape(format))
        require_storage(format, nbytes, device_memory() or machine_memory(), "memory")
        return _allocate(format)

    def _check(self, state: State) -> Format:
        if not isinstance(state, State):
            raise TypeError(
                f"state: expected the result of init or of a write, got a {type(state).__name__}."
            )
        format, counters = state.format, state.counters
        same_config = format.config is self._config or format.config == self._config
        if not same_config or format.layout.name != self._entry:
            raise ValueError(f"state: expected one made by {self!r}, got one of another buffer: {format}.")
        if counters.ndim != 2:
            raise ValueError(
                f"state: expected the state of one buffer, got leaves with extra axes {counters.shape[:-2]}. "
                "Call the method under vmap or shard_map, or save it with sharding.save."
            )
        if compiler.is_used_up(state):
            raise ValueError(
                "state: expected the state that the last write returned, got one that a write has used up. "
                "Write `state = buffer.add(state, ...)`, and copy a state that you want to keep."
            )
        return format

    def _query(self, function: Function, state: State, *args: Any) -> Any:
        self._check(state)
        return compiler.plain(function)(state, *args)

    def _read(self, function: Function, state: State, *args: Any) -> Any:
        self._check(state)
        return compiler.reading(function)(state, *args)

    def _draw(self, function: Function, state: State, key: Any, batch_size: int, *args: Any) -> Any:
        self._check(state)
        key, count = inputs.check_key(key), whole_number("batch_size", batch_size)
        return compiler.reading(function)(state, key, count, *args)

    def _fetch(self, state: State, function: Function, *args: Any) -> Any:
        """Like `_query`, outside `jit` only, with NumPy arrays as the result."""
        self._check(state)
        if inputs.is_traced(state.counters):
            raise TypeError(
                "state: expected a concrete one, got a traced one. The number of stored steps is not known under "
                "jit: use ids(state, newest=k) and get."
            )
        return jax.device_get(compiler.plain(function)(state, *args))

    def _extents(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """Return each env's next id, and how many steps it holds."""
        return from_words(self._fetch(state, calls.next_ids)), np.asarray(state.counters)[1]

    def size(self, state: State) -> jax.Array:
        """The number of stored steps, over all envs."""
        return self._query(calls.size, state)

    def num_added(self, state: State) -> jax.Array:
        """The number of steps ever stored, over all envs. `clear` does not reset it.

        It is int32 and stops at 2**31 - 1. With x64 it is int64 and exact, as the state counts on either way.
        """
        return self._query(_num_added, state)

    def noticed_cuts(self, state: State) -> jax.Array:
        """How many of the steps ever stored did not follow from the step before, with no flag between.

        Only a `ReplayBuffer` can notice that, so the others give 0. It is int32 and stops at 2**31 - 1.
        `clear` does not reset it.
        """
        return self._query(total, state, "noticed_cuts")

    def is_full(self, state: State) -> jax.Array:
        """Whether every env has used all its slots, or all the room that `episode_length` left it."""
        return self._query(reading.is_full, state)

    def nbytes(self, state: State) -> int:
        """The bytes of memory that the state holds."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))

    def ids(self, state: State, newest: int | None = None) -> jax.Array:
        """Return the ids of `contents` (outside `jit` only), or each env's `newest` ones, as the host's `ids` does."""
        if newest is not None:
            return self._query(calls.newest_ids, state, whole_number("newest", newest, 0), None)
        return jnp.asarray(to_words(stored_ids(*self._extents(state))))

    def ids_at(self, state: State, age: ArrayLike, env: ArrayLike | None = None) -> jax.Array:
        """Return the id of the step that is `age` steps older than its env's newest, as the host's `ids_at` does."""
        if env is not None and not inputs.any_traced(env):
            ages.check_env_numbers(self._config, ages.integers("env", env))
        age, env = inputs.integers("age", age), None if env is None else inputs.integers("env", env)
        ages.shape_of_ages(self._config, age, env)
        return self._query(calls.ids_at, state, age, env)

    def age(self, state: State, ids: ArrayLike) -> jax.Array:
        """Undo `ids_at`: count as int32 the steps that each id's env has stored after it. A stale id gives -1."""
        return self._query(calls.age, state, inputs.check_ids(ids))

    def sizes(self, state: State) -> jax.Array:
        """Count each env's stored steps: int32 `[env]`, a scalar without `num_envs`."""
        return self._query(calls.sizes, state)

    def contents(self, state: State, fields: Sequence[str] | None = None) -> Tree:
        """Copy everything stored, or into a dict only the paths in `fields`: oldest first, env after env.

        Its length depends on the data, so this works outside `jit` only.
        """
        format = self._check(state)
        ids = to_words(stored_ids(*self._extents(state)))
        paths = None if fields is None else format.paths.checked(fields)
        # In pieces of one size, so that it compiles once however full the buffer is.
        entry = 1 + (format.entry_bytes if paths is None else format.paths.nbytes(paths))
        size = max(1, min(format.row_count, (1 << 24) // entry))
        padded = np.full((max(1, -(-len(ids) // size)) * size, 2), NULL, np.int32)
        padded[: len(ids)] = ids
        pieces = [self._fetch(state, calls.contents, piece, paths) for piece in padded.reshape(-1, size, 2)]
        values = jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts)[: len(ids)]), *pieces)
        return values if paths is None else dict(zip(paths, values, strict=True))

    def clear(self, state: State) -> State:
        """Erase every step. Every id given out so far becomes stale."""
        self._check(state)
        return compiler.writing(calls.clear)(state)

    def save(self, state: State, path: str | os.PathLike[str], *, progress: Progress | None = None) -> None:
        """Write a checkpoint, as the host's `save` does. Outside `jit` only. The state stays usable."""
        format = self._check(state)
        if inputs.any_traced(state):
            raise TypeError(
                "state: expected a concrete one, got a traced one. Save outside jit, scan and vmap."
            )
        writing.save(path, self._to_save(format, functools.partial(self._fetch, state)), progress)

    def _to_save(self, format: Format, read: Function) -> StoreToSave:
        return StoreToSave(self._kind, format, read, metadata=self._metadata, doubt=self._doubt)

    def update(
        self,
        state: State,
        ids: ArrayLike,
        values: Tree = None,
        *,
        reward: ArrayLike | None = None,
        action: Tree = None,
        terminated: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> State:
        """Overwrite stored fields, as `replaybank.ReplayBuffer.update` does, and return the new state."""
        layout, ids = self._check(state).layout, inputs.check_ids(ids)
        hint = "Each value needs the leading axes of the ids."
        arrays = {
            number: inputs.conform(layout.fields[number], leaf, ids.shape[:-1], hint)
            for number, leaf in layout.split_update(values, reward, action, terminated).items()
        }
        mask = inputs.check_update_mask(mask, ids)
        if terminated is not None:
            shape = label_shape(terminated, ids.shape[:-1], state.format.agents)
            terminated = inputs.conform(LABEL, terminated, shape, LABEL_HINT)
            self._require_last_steps(state, ids, mask)
        # A batch's ids wait for its read of `values`, but not for that of rewards, actions and flags.
        only_values = reward is None and action is None and terminated is None
        state = after_reads(state, ids if only_values else None)
        return compiler.writing(calls.update)(state, ids, arrays, mask, terminated)

    def _require_last_steps(self, state: State, ids: Array, mask: Array) -> Array:
        """Refuse steps inside an episode. Under `jit`, only return which those are."""
        if not inputs.is_traced(inner := self._query(calls.inner_steps, state, ids, mask)):
            refuse_inner_steps(np.asarray(inner))
        return inner

    def update_priorities(
        self, state: State, ids: ArrayLike, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> State:
        """Set priorities as `replaybank.ReplayBuffer.update_priorities` does, and return the new state.

        A NaN or infinite priority is skipped. A negative priority is skipped under `Weighted`, and loses its sign
        under `Prioritized`. `ignored_priorities` counts them all, except where `mask` is False.
        """
        self._check(state).config.prioritized("update_priorities")
        ids = inputs.check_ids(ids)
        values = inputs.conform(PRIORITIES, priorities, ids.shape[:-1], "Give one for each id.")
        mask = inputs.check_update_mask(mask, ids)
        return compiler.writing(calls.update_priorities)(after_reads(state, ids), ids, values, mask)

    def priorities(self, state: State, ids: ArrayLike) -> jax.Array:
        """Return the priorities of `ids` as float32, 0 for a stale one."""
        self._config.prioritized("priorities")
        return self._read(calls.priorities, state, inputs.check_ids(ids))

    def exclude(self, state: State, ids: ArrayLike, *, mask: ArrayLike | None = None) -> State:
        """Bar steps from draws, as `replaybank.ReplayBuffer.exclude` does, and return the new state."""
        return self._set_excluded("exclude", state, ids, mask)

    def include(self, state: State, ids: ArrayLike, *, mask: ArrayLike | None = None) -> State:
        """Undo `exclude`, and return the new state. Each step is drawn again, at the priority that it has now."""
        return self._set_excluded("include", state, ids, mask)

    def _set_excluded(self, method: str, state: State, ids: Any, mask: Any) -> State:
        self._check(state).config.prioritized(method)
        ids = inputs.check_ids(ids)
        mask = inputs.check_update_mask(mask, ids)
        return compiler.writing(calls.set_excluded)(after_reads(state), ids, mask, method == "exclude")

    def ignored_priorities(self, state: State) -> jax.Array:
        """Count the NaN, infinite and negative priorities given so far. Above 0, the learner is in trouble."""
        self._check(state).config.prioritized("ignored_priorities")
        assert state.priorities is not None
        return jnp.copy(state.priorities.ignored)

    def _write(
        self, state: State, given: Tree, mask: Any, priority: Any, extending: bool, *more: Any
    ) -> State:
        """Do an `add` or an `extend`. `more` is a `SequenceBuffer`'s `done`."""
        format, config = self._check(state), self._config
        leaves, hint, lead = [*format.layout.split(given), *more], config.hint(extending), config.env_axis
        if extending:
            lead = (time_length(format.inputs[0], leaves[0], hint), *lead)
        arrays = [inputs.conform(*pair, lead, hint) for pair in zip(format.inputs, leaves, strict=True)]
        if mask is not None:
            mask = inputs.conform(MASK, mask, lead)
        if priority is not None:
            config.prioritized("priority")
            priority = inputs.conform(PRIORITY, priority, lead, "Give one for each entry.")
        return compiler.writing(_append)(after_reads(state), arrays, mask, priority, extending)

    def _beta(self, beta: Any) -> Any:
        if beta is None:
            return None
        self._config.beta(None)  # Refuses a sampler without importance weights.
        return inputs.fraction("beta", beta)
