"""The reads that `ReplayBuffer` and `SequenceBuffer` share, since both know where episodes begin and end."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from replaybank.core.arguments import whole_number
from replaybank.core.chunks import Offsets, Pad, checked_offsets, checked_pad
from replaybank.core.cursors import At, Cursor, check_cursor, checked_overlap, skips_stored
from replaybank.core.episodes import Episodes
from replaybank.core.hindsight import Overflow, clips
from replaybank.core.hints import ArrayLike, Scalar
from replaybank.core.ids import NULL, from_words
from replaybank.core.leaves import INT32, Field
from replaybank.core.options import Boundaries
from replaybank.core.records import Chunks, Windows
from replaybank.device.views import episodes
from replaybank.jax import inputs, jitted
from replaybank.jax.buffer import Buffer, require_concrete
from replaybank.jax.format import State


class EpisodicBuffer(Buffer):
    """A buffer of steps or rows in time order."""

    def can_sample(
        self,
        state: State,
        length: int | None = None,
        boundaries: Boundaries = "cross",
        *,
        margin: tuple[int, int] | None = None,
    ) -> jax.Array:
        """Whether the buffer holds `min_size` steps, and a step, such a window or a step with `margin` can be drawn."""
        return jitted.can_sample(state, self._check(state).config.starts(length, boundaries, margin))

    def ids(
        self, state: State, newest: int | None = None, *, margin: tuple[int, int] | None = None
    ) -> jax.Array:
        """Return the ids of `contents` (outside `jit` only), or with `newest=k` each env's latest k.

        Those are `[k, env]` (`[k]` without `num_envs`), oldest first. An env with fewer steps starts
        with null ids, which every method ignores.

        With `margin`, excluded steps and those that lack it (see `sample_chunks`) are left out, or with `newest` are
        null.
        """
        if margin is None:
            return super().ids(state, newest)
        config = self._check(state).config
        starts = config.margin(margin)
        if newest is not None:
            return jitted.newest_allowed_ids(state, whole_number("newest", newest, 0), starts)
        require_concrete(state)
        by_env = np.moveaxis(np.asarray(jitted.newest_allowed_ids(state, config.slots, starts)), 0, -2)
        return jnp.asarray(by_env[by_env[..., 1] != NULL])

    def sample_ids(
        self,
        state: State,
        key: jax.Array,
        batch_size: int,
        length: int | None = None,
        boundaries: Boundaries = "cross",
        *,
        margin: tuple[int, int] | None = None,
    ) -> jax.Array:
        """Draw steps, the starts of such windows or steps with `margin`, and return only their ids, or null ids."""
        starts = self._check(state).config.starts(length, boundaries, margin)
        return jitted.sample_ids(state, inputs.check_key(key), whole_number("batch_size", batch_size), starts)

    def episodes(self, state: State) -> Episodes[jax.Array]:
        """Describe each stored episode, oldest first and env after env. Outside `jit` only."""
        read, heads = self._reader(state), from_words(np.asarray(jitted.next_ids(state)))
        return jax.device_put(episodes.stored_episodes(read, heads, np.asarray(state.counters)[1]))

    def episode_ids(self, state: State, start: ArrayLike) -> jax.Array:
        """Return the ids of an episode's stored steps, as the host's `episode_ids` does. Outside `jit` only."""
        return jax.device_put(episodes.episode_ids(self._reader(state), np.asarray(inputs.check_ids(start))))

    def sample_chunks(
        self,
        state: State,
        key: jax.Array,
        batch_size: int,
        offsets: Offsets,
        *,
        pad: Pad = "edge",
        margin: tuple[int, int] = (0, 0),
        beta: Scalar | None = None,
    ) -> Chunks[jax.Array]:
        """Draw steps and read the given fields at the given offsets, as the host's `sample_chunks` does.

        `offsets`, `pad` and `margin` are static under `jit`. With no such step, `mask` is False and the rest is zero.
        """
        count, starts = whole_number("batch_size", batch_size), self._config.margin(margin)
        options = self._check_chunk_read(state, offsets, pad, beta)
        return jitted.sample_chunks(state, inputs.check_key(key), count, starts, *options)

    def get_chunks(
        self, state: State, ids: ArrayLike, offsets: Offsets, *, pad: Pad = "edge", beta: Scalar | None = None
    ) -> Chunks[jax.Array]:
        """Like `sample_chunks`, for the given ids. A stale id gives `mask` False."""
        ids = inputs.check_ids(ids)
        options = self._check_chunk_read(state, offsets, pad, beta)
        return jitted.get_chunks(state, ids, *options)

    def future_ids(
        self,
        state: State,
        key: jax.Array,
        ids: ArrayLike,
        *,
        decay: Scalar | None = None,
        overflow: Overflow = "redraw",
    ) -> tuple[jax.Array, jax.Array]:
        """For each id, draw a step from itself to its episode's last stored one, as the host's `future_ids` does.

        Return the ids drawn, and as int32 how many steps later each is. `decay` may be traced.
        """
        self._check(state)
        decay = None if decay is None else inputs.fraction("decay", decay)
        return jitted.future_ids(
            state, inputs.check_key(key), inputs.check_ids(ids), decay, clips(overflow, decay)
        )

    def cursor(self, state: State, at: At = "oldest") -> Cursor[jax.Array]:
        """Return a cursor for `unread`, as the host's `cursor` does. Its `skipped` stops at 2**31 - 1."""
        self._check(state)
        return jitted.new_cursor(state, skips_stored(at))

    def unread(
        self,
        state: State,
        cursor: Cursor,
        batch_size: int,
        length: int,
        *,
        overlap: int = 0,
        fill: bool = False,
        key: jax.Array | None = None,
    ) -> tuple[Windows[jax.Array], Cursor[jax.Array]]:
        """Return the oldest full windows that `cursor` has not read, and the cursor after them, as on the host.

        Only `fill` needs a `key`. A cursor that is ahead of the buffer goes on from each env's next step.
        """
        self._check(state)
        count, length = whole_number("batch_size", batch_size), self._config.window(length, "cross")
        overlap, cursor = checked_overlap(overlap, length), self._checked_cursor(cursor)
        key = inputs.check_key(key) if fill else None
        return jitted.read_unread(state, key, cursor, count, length, overlap, bool(fill))

    def backlog(self, state: State, cursor: Cursor) -> jax.Array:
        """Count each env's stored steps from its next window's start on: int32 `[env]`, a scalar without `num_envs`."""
        self._check(state)
        return jitted.backlog(state, self._checked_cursor(cursor))

    def _reader(self, state: State) -> Callable[..., Any]:
        self._check(state)
        require_concrete(state)
        return lambda function, ids: jax.device_get(jitted.read_with(function, state, ids))

    def _check_chunk_read(self, state: State, offsets: Any, pad: Any, beta: Any) -> tuple[Any, ...]:
        """Check the arguments that say how chunks are read."""
        self._check(state)
        return checked_offsets(offsets), checked_pad(pad), self._beta(beta)

    def _checked_cursor(self, cursor: Cursor) -> Cursor:
        check_cursor(cursor, self._config.envs)
        leaves = {name: getattr(cursor, name) for name in Cursor.__match_args__}
        return Cursor(
            *(inputs.conform(Field(f"cursor.{name}", (), INT32), x, x.shape) for name, x in leaves.items())
        )
