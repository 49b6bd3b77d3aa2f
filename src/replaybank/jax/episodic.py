"""The methods that `ReplayBuffer` and `SequenceBuffer` share, since both know where episodes begin and end."""

import functools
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
from replaybank.core.ids import NULL
from replaybank.core.leaves import INT32, MASK, Field
from replaybank.core.options import Boundaries
from replaybank.core.records import Chunks, Windows
from replaybank.device import calls
from replaybank.device.store import writing
from replaybank.device.views import episodes, unread
from replaybank.jax import compiler, inputs
from replaybank.jax.buffer import Buffer, can_sample
from replaybank.jax.format import State


class EpisodicBuffer(Buffer):
    """A buffer of steps or rows in time order."""

    def cut(self, state: State, mask: ArrayLike | None = None) -> State:
        """End the episodes of all envs, or of those in `mask`, at their newest stored step, as a truncation."""
        lead = self._check(state).config.env_axis
        mask = None if mask is None else inputs.conform(MASK, mask, lead)
        return compiler.writing(writing.cut)(compiler.after_reads(state), mask)

    def can_sample(
        self,
        state: State,
        length: int | None = None,
        boundaries: Boundaries = "cross",
        *,
        margin: tuple[int, int] | None = None,
    ) -> jax.Array:
        """Whether the buffer holds `min_size` steps, and a step, such a window or a step with `margin` can be drawn."""
        return self._read(can_sample, state, self._config.starts(length, boundaries, margin))

    def ids(
        self, state: State, newest: int | None = None, *, margin: tuple[int, int] | None = None
    ) -> jax.Array:
        """Return the ids of `contents` (outside `jit` only), or each env's `newest` ones, as the host's `ids` does."""
        if margin is None:
            return super().ids(state, newest)
        starts = self._config.margin(margin)
        if newest is not None:
            return self._read(calls.newest_ids, state, whole_number("newest", newest, 0), starts)
        by_env = np.moveaxis(self._fetch(state, calls.newest_ids, self._config.slots, starts), 0, -2)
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
        starts = self._config.starts(length, boundaries, margin)
        return self._draw(calls.sample_ids, state, key, batch_size, starts)

    def episodes(self, state: State) -> Episodes[jax.Array]:
        """Describe each stored episode, oldest first and env after env. Outside `jit` only."""
        read = functools.partial(self._fetch, state)
        return jax.device_put(episodes.stored_episodes(read, *self._extents(state)))

    def episode_ids(self, state: State, start: ArrayLike) -> jax.Array:
        """Return the ids of an episode's stored steps, as the host's `episode_ids` does. Outside `jit` only."""
        read = functools.partial(self._fetch, state)
        return jax.device_put(episodes.episode_ids(read, np.asarray(inputs.check_ids(start))))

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
        options = self._config.margin(margin), checked_offsets(offsets), checked_pad(pad), self._beta(beta)
        return self._draw(calls.sample_chunks, state, key, batch_size, *options)

    def get_chunks(
        self, state: State, ids: ArrayLike, offsets: Offsets, *, pad: Pad = "edge", beta: Scalar | None = None
    ) -> Chunks[jax.Array]:
        """Like `sample_chunks`, for the given ids. A stale id gives `mask` False."""
        options = checked_offsets(offsets), checked_pad(pad), self._beta(beta)
        return self._read(calls.get_chunks, state, inputs.check_ids(ids), *options)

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
        key, ids = inputs.check_key(key), inputs.check_ids(ids)
        decay = None if decay is None else inputs.fraction("decay", decay)
        return self._read(calls.future_ids, state, key, ids, decay, clips(overflow, decay))

    def cursor(self, state: State, at: At = "oldest") -> Cursor[jax.Array]:
        """Return a cursor for `unread`, as the host's `cursor` does. Its `skipped` stops at 2**31 - 1."""
        return self._query(unread.new_cursor, state, skips_stored(at))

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
        count, length = whole_number("batch_size", batch_size), self._config.window(length, "cross")
        overlap, cursor = checked_overlap(overlap, length), self._checked_cursor(cursor)
        key = inputs.check_key(key) if fill else None
        return self._read(unread.read_unread, state, key, cursor, count, length, overlap, bool(fill))

    def backlog(self, state: State, cursor: Cursor) -> jax.Array:
        """Count each env's stored steps from its next window's start on: int32 `[env]`, a scalar without `num_envs`."""
        return self._query(unread.backlog, state, self._checked_cursor(cursor))

    def _sample_windows(
        self, state: State, key: Any, batch_size: int, length: int, boundaries: str, beta: Any
    ) -> Windows:
        length = self._config.window(length, boundaries)
        return self._draw(calls.sample_windows, state, key, batch_size, length, boundaries, self._beta(beta))

    def _get_windows(self, state: State, ids: Any, length: int, boundaries: str, beta: Any) -> Windows:
        ids, length = inputs.check_ids(ids), self._config.window(length, boundaries)
        return self._read(calls.get_windows, state, ids, length, boundaries, self._beta(beta))

    def _checked_cursor(self, cursor: Cursor) -> Cursor:
        check_cursor(cursor, self._config.envs)
        leaves = {name: getattr(cursor, name) for name in Cursor.__match_args__}
        return Cursor(
            *(inputs.conform(Field(f"cursor.{name}", (), INT32), x, x.shape) for name, x in leaves.items())
        )
