"""Batches drawn from several buffers in fixed shares."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import FrozenInstanceError
from typing import Any, overload

import jax
import jax.numpy as jnp

from replaybank.core.arguments import whole_number
from replaybank.core.hindsight import Overflow
from replaybank.core.hints import ArrayLike, Scalar
from replaybank.core.mixture import (
    ID_WIDTH,
    Members,
    MixedBatch,
    MixedChunks,
    MixedTransitions,
    MixedWindows,
    check_layouts,
    own_ids,
)
from replaybank.core.options import Boundaries, Hindsight
from replaybank.core.records import Array, Tree
from replaybank.core.seating import roundings
from replaybank.device.mixture import interleave, mask_of_labels, seat_tables, select, select_future
from replaybank.jax import inputs
from replaybank.jax.backend import JaxBackend, capped_sum
from replaybank.jax.compiler import compiled, hand_back
from replaybank.jax.format import State
from replaybank.jax.items import ItemBuffer
from replaybank.jax.replay import ReplayBuffer
from replaybank.jax.sequences import SequenceBuffer

States = tuple[State, ...]

_own_ids = compiled()(functools.partial(own_ids, jnp))
_capped_sum = compiled()(lambda *counts: capped_sum(jnp.stack(counts)))


@compiled(1, 2)
def _interleave(parts: dict[int, Any], shares: tuple[float, ...], count: int, key: Array | None) -> Any:
    edges, seats = seat_tables(shares, count)
    shift = None if key is None else jax.random.uniform(key, (1,), jnp.float32)
    return interleave(JaxBackend(), parts, jnp.asarray(edges), jnp.asarray(seats), shift)


@compiled(0)
def _select(join: Callable[..., Any], parts: dict[int, Any], ids: Array) -> Any:
    return join(JaxBackend(), parts, ids[..., 2])


@jax.tree_util.register_static
class Mixture(Members[ItemBuffer | ReplayBuffer | SequenceBuffer]):
    """Draws exact shares of each batch from several buffers. Its state is the tuple of theirs.

    It is frozen and hashable, as they are. Its arguments and records are those of `replaybank.Mixture`.
    """

    def __init__(
        self, buffers: Sequence[ItemBuffer | ReplayBuffer | SequenceBuffer], shares: Sequence[float]
    ) -> None:
        super().__init__(buffers, shares, (ItemBuffer, ReplayBuffer, SequenceBuffer), "replaybank.jax")

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"cannot assign to {name!r}: a JAX mixture is frozen")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and (self._buffers, self._shares) == (other._buffers, other._shares)

    def __hash__(self) -> int:
        return hash((self._buffers, self._shares))

    def init(self, example: Tree) -> States:
        """Return an empty state for each member."""
        return tuple(buffer.init(example) for buffer in self._buffers)

    def size(self, state: States) -> jax.Array:
        """The number of stored steps, over all members. It stops at 2**31 - 1."""
        return self._total("size", state)

    def num_added(self, state: States) -> jax.Array:
        """The sum of the members' `num_added`. Without x64 it stops at 2**31 - 1."""
        return self._total("num_added", state)

    def noticed_cuts(self, state: States) -> jax.Array:
        """The sum of the members' `noticed_cuts`. It stops at 2**31 - 1."""
        return self._total("noticed_cuts", state)

    def can_sample(self, state: States, *args: Any, **options: Any) -> jax.Array:
        """Whether every member with a share above 0 can be sampled."""
        state = self._check(state)
        answers = (self._buffers[m].can_sample(state[m], *args, **options) for m in self._drawn())
        return functools.reduce(jnp.logical_and, answers)

    @overload
    def sample(
        self,
        state: States,
        key: jax.Array,
        batch_size: int,
        *,
        gamma: Scalar,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: Scalar | None = None,
    ) -> MixedTransitions[jax.Array]: ...
    @overload
    def sample(
        self,
        state: States,
        key: jax.Array,
        batch_size: int,
        length: int,
        boundaries: Boundaries = "cross",
        *,
        beta: Scalar | None = None,
    ) -> MixedWindows[jax.Array]: ...
    @overload
    def sample(
        self, state: States, key: jax.Array, batch_size: int, *, beta: Scalar | None = None
    ) -> MixedBatch[jax.Array]: ...
    @overload
    def sample(self, state: States, key: jax.Array, batch_size: int, *args: Any, **options: Any) -> Any: ...
    def sample(self, state: States, key: jax.Array, batch_size: int, *args: Any, **options: Any) -> Any:
        """Draw a batch, with rows interleaved so that a slice keeps the shares.

        If a member with a share above 0 has nothing to draw, the whole batch is empty: `mask` is False.
        """
        return self._sample("sample", state, key, batch_size, args, options)

    def sample_sequences(
        self, state: States, key: jax.Array, batch_size: int, *args: Any, **options: Any
    ) -> MixedWindows[jax.Array]:
        """Like `sample`, for windows from `ReplayBuffer`s."""
        return self._sample("sample_sequences", state, key, batch_size, args, options)

    @overload
    def get(
        self,
        state: States,
        ids: ArrayLike,
        *,
        gamma: Scalar,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: Scalar | None = None,
    ) -> MixedTransitions[jax.Array]: ...
    @overload
    def get(
        self,
        state: States,
        ids: ArrayLike,
        length: int,
        boundaries: Boundaries = "cross",
        *,
        beta: Scalar | None = None,
    ) -> MixedWindows[jax.Array]: ...
    @overload
    def get(self, state: States, ids: ArrayLike, *, beta: Scalar | None = None) -> MixedBatch[jax.Array]: ...
    @overload
    def get(self, state: States, ids: ArrayLike, *args: Any, **options: Any) -> Any: ...
    def get(self, state: States, ids: ArrayLike, *args: Any, **options: Any) -> Any:
        """Like `sample`, for ids that the mixture gave out. A stale id gives `mask` False."""
        return self._get("get", state, ids, args, options)

    def get_sequences(
        self, state: States, ids: ArrayLike, *args: Any, **options: Any
    ) -> MixedWindows[jax.Array]:
        """Like `sample_sequences`, from the given starts."""
        return self._get("get_sequences", state, ids, args, options)

    def sample_chunks(
        self, state: States, key: jax.Array, batch_size: int, *args: Any, **options: Any
    ) -> MixedChunks[jax.Array]:
        """Like `sample`, for chunks from `ReplayBuffer`s or `SequenceBuffer`s."""
        return self._sample("sample_chunks", state, key, batch_size, args, options)

    def get_chunks(self, state: States, ids: ArrayLike, *args: Any, **options: Any) -> MixedChunks[jax.Array]:
        """Like `sample_chunks`, for the given ids."""
        return self._get("get_chunks", state, ids, args, options)

    def future_ids(
        self,
        state: States,
        key: jax.Array,
        ids: ArrayLike,
        *,
        decay: Scalar | None = None,
        overflow: Overflow = "redraw",
    ) -> tuple[jax.Array, jax.Array]:
        """For each id, draw a step from itself to its episode's last stored one, as its member does."""
        state, ids = self._check(state), inputs.check_ids(ids, ID_WIDTH)
        readers = [self._reader(m, "future_ids", {}) for m in range(len(state))]
        # The members can share the key, as each row is taken from one of them alone.
        parts = {
            m: read(state[m], key, _own_ids(ids, m), decay=decay, overflow=overflow)
            for m, read in enumerate(readers)
        }
        return _select(select_future, parts, ids)

    def update(
        self,
        state: States,
        ids: ArrayLike,
        values: Tree = None,
        *,
        reward: ArrayLike | None = None,
        action: Tree = None,
        terminated: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> States:
        """Overwrite stored fields, each in the member that its id names."""
        state, ids = self._check(state), inputs.check_ids(ids, ID_WIDTH)
        if terminated is not None and self._buffers[0]._kind == "ReplayBuffer":
            mask = inputs.check_update_mask(mask, ids)
            inner = [
                buffer._require_last_steps(state[m], _own_ids(ids, m), mask)
                for m, buffer in enumerate(self._buffers)
            ]
            mask = mask_of_labels(inner, mask)
        # The layouts are equal, so any other refusal comes before the first state is used up.
        given = {"reward": reward, "action": action, "terminated": terminated, "mask": mask}
        return self._write("update", range(len(state)), state, ids, values, **given)

    def update_priorities(
        self, state: States, ids: ArrayLike, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> States:
        """Set priorities, each in the member that its id names. Members without priorities are skipped."""
        members = self._prioritized("update_priorities")
        state, ids = self._check(state), inputs.check_ids(ids, ID_WIDTH)
        return self._write("update_priorities", members, state, ids, priorities, mask=mask)

    def age(self, state: States, ids: ArrayLike) -> jax.Array:
        """Count as int32 the steps that each id's env has stored after it. A stale id gives -1."""
        state, ids = self._check(state), inputs.check_ids(ids, ID_WIDTH)
        ages = (self._buffers[m].age(own, _own_ids(ids, m)) for m, own in enumerate(state))
        return functools.reduce(jnp.maximum, ages)

    def priorities(self, state: States, ids: ArrayLike) -> jax.Array:
        """Return the priorities of `ids` as float32: 0 for a stale one, or one of a member that has none."""
        members = self._prioritized("priorities")
        state, ids = self._check(state), inputs.check_ids(ids, ID_WIDTH)
        found = (self._buffers[m].priorities(state[m], _own_ids(ids, m)) for m in members)
        return functools.reduce(jnp.add, found)

    def exclude(self, state: States, ids: ArrayLike, *, mask: ArrayLike | None = None) -> States:
        """Bar steps from draws, each in the member that its id names, which needs `Weighted` or `Prioritized`.

        Under `jit` every member needs that, since the ids cannot be checked there.
        """
        return self._set_excluded("exclude", state, ids, mask)

    def include(self, state: States, ids: ArrayLike, *, mask: ArrayLike | None = None) -> States:
        """Undo `exclude`."""
        return self._set_excluded("include", state, ids, mask)

    def _set_excluded(self, method: str, state: States, ids: Any, mask: Any) -> States:
        state, ids = self._check(state), inputs.check_ids(ids, ID_WIDTH)
        routes, mask = {m: _own_ids(ids, m) for m in range(len(state))}, inputs.check_update_mask(mask, ids)
        members = self._excludable(method, routes, mask, not inputs.any_traced((routes, mask)))
        return self._write(method, members, state, ids, mask=mask)

    def ignored_priorities(self, state: States) -> jax.Array:
        """Count the NaN, infinite and negative priorities that the members were given so far."""
        members, state = self._prioritized("ignored_priorities"), self._check(state)
        return _capped_sum(*(self._buffers[m].ignored_priorities(state[m]) for m in members))

    def _total(self, method: str, state: States) -> Array:
        members = zip(self._buffers, self._check(state), strict=True)
        return _capped_sum(*(getattr(buffer, method)(own) for buffer, own in members))

    def _check(self, state: Any) -> States:
        expected = f"state: expected a tuple of {len(self._buffers)} states, one for each buffer"
        if not isinstance(state, tuple | list):
            raise TypeError(f"{expected}, got a {type(state).__name__}.")
        if len(state) != len(self._buffers):
            raise ValueError(f"{expected}, got {len(state)}.")
        check_layouts({m: buffer._check(state[m]).layout for m, buffer in enumerate(self._buffers)})
        return tuple(state)

    def _write(
        self, method: str, members: Sequence[int], state: States, ids: Array, *args: Any, **options: Any
    ) -> States:
        """Call a method of these members, each with its own ids. If that fails part-way, `state` stays usable."""

        def write(m: int) -> State:
            if m not in members:
                return state[m]
            return getattr(self._buffers[m], method)(state[m], _own_ids(ids, m), *args, **options)

        written: list[State] = []
        try:
            written.extend(map(write, range(len(state))))
            return tuple(written)
        except BaseException:
            for used, new in zip(state, written, strict=False):
                hand_back(used, new)
            raise

    def _sample(
        self, method: str, state: States, key: Array, batch_size: int, args: Any, options: Any
    ) -> Any:
        state, count = self._check(state), whole_number("batch_size", batch_size)
        keys = jax.random.split(inputs.check_key(key), len(state) + 1)
        _, edges, most = roundings(self._shares, count)
        parts = {m: self._reader(m, method, options)(state[m], keys[m], most[m], *args) for m in most}
        return _interleave(parts, self._shares, count, keys[-1] if edges else None)

    def _get(self, method: str, state: States, ids: Array, args: Any, options: Any) -> Any:
        state, ids = self._check(state), inputs.check_ids(ids, ID_WIDTH)
        parts = {
            m: self._reader(m, method, options)(own, _own_ids(ids, m), *args) for m, own in enumerate(state)
        }
        return _select(select, parts, ids)
