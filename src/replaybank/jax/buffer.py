"""What JAX's three replay buffers have in common. A method checks its arguments and calls a function of `jitted`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import FrozenInstanceError
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from replaybank.checkpoint import writing
from replaybank.core import ages
from replaybank.core.arguments import Progress, whole_number
from replaybank.core.config import Config, Configured
from replaybank.core.episodes import LABEL, LABEL_HINT, label_shape, refuse_inner_steps
from replaybank.core.hints import ArrayLike
from replaybank.core.ids import NULL, from_words, stored_ids, to_words
from replaybank.core.leaves import MASK, PRIORITIES
from replaybank.core.memory import machine_memory
from replaybank.core.options import set_frozen
from replaybank.core.records import Array, Tree, Windows
from replaybank.device.checkpoint.saving import StoreToSave
from replaybank.device.samplers import make_sampler
from replaybank.device.store.room import require_storage
from replaybank.jax import inputs, jitted
from replaybank.jax.backend import device_memory
from replaybank.jax.compiler import after_reads
from replaybank.jax.format import Format, State


class Buffer(Configured):
    """A frozen, hashable description of a buffer. Its data is in the state that `init` returns."""

    _kind: ClassVar[str]  # The name of the class in a checkpoint.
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
        nbytes = self.nbytes(jitted.allocate.eval_shape(format))
        require_storage(format, nbytes, device_memory() or machine_memory(), "memory")
        return jitted.allocate(format)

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

    def size(self, state: State) -> jax.Array:
        """The number of stored steps, over all envs."""
        self._check(state)
        return jitted.size(state)

    def num_added(self, state: State) -> jax.Array:
        """The number of steps ever stored, over all envs. `clear` does not reset it.

        It is int32 and stops at 2**31 - 1. With x64 it is int64 and exact, as the state counts on either way.
        """
        self._check(state)
        return jitted.num_added(state)

    def noticed_cuts(self, state: State) -> jax.Array:
        """How many of the steps ever stored did not follow from the step before, with no flag between.

        Only a `ReplayBuffer` can notice that, so the others give 0. It is int32 and stops at 2**31 - 1.
        `clear` does not reset it.
        """
        self._check(state)
        return jitted.noticed_cuts(state)

    def is_full(self, state: State) -> jax.Array:
        """Whether every env has used all its slots, or all the room that `episode_length` left it."""
        self._check(state)
        return jitted.is_full(state)

    def nbytes(self, state: State) -> int:
        """The bytes of memory that the state holds."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))

    def ids(self, state: State, newest: int | None = None) -> jax.Array:
        """Return the ids of `contents` (outside `jit` only), or with `newest=k` each env's latest k.

        Those are `[k, env]` (`[k]` without `num_envs`), oldest first. An env with fewer steps starts
        with null ids, which every method ignores.
        """
        self._check(state)
        if newest is not None:
            return jitted.newest_ids(state, whole_number("newest", newest, 0))
        return jnp.asarray(_all_ids(state))

    def ids_at(self, state: State, age: ArrayLike, env: ArrayLike | None = None) -> jax.Array:
        """Return the id of the step that is `age` steps older than its env's newest, as the host's `ids_at` does.

        A traced env that is out of range gives a null id.
        """
        config = self._check(state).config
        if env is not None and not any(map(inputs.is_traced, jax.tree.leaves(env))):
            ages.check_env_numbers(config, ages.integers("env", env))
        age, env = inputs.integers("age", age), None if env is None else inputs.integers("env", env)
        ages.shape_of_ages(config, age, env)
        return jitted.ids_at(state, age, env)

    def age(self, state: State, ids: ArrayLike) -> jax.Array:
        """Undo `ids_at`: count as int32 the steps that each id's env has stored after it. A stale id gives -1."""
        self._check(state)
        return jitted.age(state, inputs.check_ids(ids))

    def sizes(self, state: State) -> jax.Array:
        """Count each env's stored steps: int32 `[env]`, a scalar without `num_envs`."""
        self._check(state)
        return jitted.sizes(state)

    def contents(self, state: State, fields: Sequence[str] | None = None) -> Tree:
        """Copy everything stored, or into a dict only the paths in `fields`: oldest first, env after env.

        Its length depends on the data, so this works outside `jit` only.
        """
        format = self._check(state)
        ids, paths = _all_ids(state), None if fields is None else format.paths.checked(fields)
        # In pieces of one size, so that it compiles once however full the buffer is.
        entry = 1 + (format.entry_bytes if paths is None else format.paths.nbytes(paths))
        size = max(1, min(self._config.envs * self._config.slots, (1 << 24) // entry))
        padded = np.full((max(1, -(-len(ids) // size)) * size, 2), NULL, np.int32)
        padded[: len(ids)] = ids
        pieces = [
            jax.device_get(jitted.contents(state, piece, paths)) for piece in padded.reshape(-1, size, 2)
        ]
        values = jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts)[: len(ids)]), *pieces)
        return values if paths is None else dict(zip(paths, values, strict=True))

    def clear(self, state: State) -> State:
        """Erase every step. Every id given out so far becomes stale."""
        self._check(state)
        return jitted.clear(state)

    def save(self, state: State, path: str | os.PathLike[str], *, progress: Progress | None = None) -> None:
        """Write a checkpoint, as the host's `save` does. Outside `jit` only. The state stays usable."""
        self._check(state)
        if any(map(inputs.is_traced, jax.tree.leaves(state))):
            raise TypeError(
                "state: expected a concrete one, got a traced one. Save outside jit, scan and vmap."
            )
        writing.save(path, self._to_save(state, jitted.read_with), progress)

    def _to_save(self, state: State, read_with: Callable[..., Tree]) -> StoreToSave:
        """Return what `writing.save` takes. `read_with` is `jitted`'s, or one for a state that has further axes."""

        def read(function: Callable[..., Tree], *arrays: Tree) -> Tree:
            return jax.device_get(read_with(function, state, *arrays))

        return StoreToSave(self._kind, state.format, read, metadata=self._metadata, doubt=self._doubt)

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
        return jitted.update(after_reads(state, ids if only_values else None), ids, arrays, mask, terminated)

    def _require_last_steps(self, state: State, ids: Array, mask: Array) -> Array:
        """Refuse steps inside an episode. Under `jit`, only return which those are."""
        if not inputs.is_traced(inner := jitted.inner_steps(state, ids, mask)):
            refuse_inner_steps(np.asarray(inner))
        return inner

    def update_priorities(
        self, state: State, ids: ArrayLike, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> State:
        """Set priorities. Stale ids are skipped, and of repeated ids the largest wins.

        A NaN or infinite priority is skipped too. A negative one is skipped under `Weighted`, and loses its sign under
        `Prioritized`. `ignored_priorities` counts them all. `mask` has a flag for each id, or one for the call. Where
        it is False nothing changes or is counted.
        """
        self._check(state).config.prioritized("update_priorities")
        ids = inputs.check_ids(ids)
        values = inputs.conform(PRIORITIES, priorities, ids.shape[:-1], "Give one for each id.")
        mask = inputs.check_update_mask(mask, ids)
        return jitted.update_priorities(after_reads(state, ids), ids, values, mask)

    def priorities(self, state: State, ids: ArrayLike) -> jax.Array:
        """Return the priorities of `ids` as float32, 0 for a stale one."""
        self._check(state).config.prioritized("priorities")
        return jitted.priorities(state, inputs.check_ids(ids))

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
        return jitted.set_excluded(after_reads(state), ids, mask, method == "exclude")

    def ignored_priorities(self, state: State) -> jax.Array:
        """Count the NaN, infinite and negative priorities given so far. Above 0, the learner is in trouble."""
        self._check(state).config.prioritized("ignored_priorities")
        assert state.priorities is not None
        return jnp.copy(state.priorities.ignored)

    def _write(
        self, state: State, given: Tree, mask: Any, priority: Any, extending: bool, *more: Any
    ) -> State:
        format = self._check(state)
        given = [*format.layout.split(given), *more]
        arrays, mask, priority = inputs.check_write(
            self._config, format.inputs, given, mask, priority, extending
        )
        return jitted.write(after_reads(state), arrays, mask, priority)

    def _cut(self, state: State, mask: Any) -> State:
        lead = self._check(state).config.env_axis
        return jitted.cut(after_reads(state), None if mask is None else inputs.conform(MASK, mask, lead))

    def _beta(self, beta: Any) -> Any:
        if beta is None:
            return None
        self._config.beta(None)  # Refuses a sampler without importance weights.
        return inputs.fraction("beta", beta)

    def _sample_windows(
        self, state: State, key: Array, batch_size: int, length: int, boundaries: str, beta: Any
    ) -> Windows:
        length = self._check(state).config.window(length, boundaries)
        count = whole_number("batch_size", batch_size)
        return jitted.sample_windows(
            state, inputs.check_key(key), count, length, boundaries, self._beta(beta)
        )

    def _get_windows(self, state: State, ids: Array, length: int, boundaries: str, beta: Any) -> Windows:
        length = self._check(state).config.window(length, boundaries)
        return jitted.get_windows(state, inputs.check_ids(ids), length, boundaries, self._beta(beta))


def require_concrete(state: State) -> None:
    if inputs.is_traced(state.counters):
        raise TypeError(
            "state: expected a concrete one, got a traced one. The number of stored steps is not known under "
            "jit: use ids(state, newest=k) and get."
        )


def _all_ids(state: State) -> np.ndarray:
    require_concrete(state)
    sizes = np.asarray(state.counters)[1]
    return to_words(stored_ids(from_words(np.asarray(jitted.next_ids(state))), sizes))
