"""The reads that `ReplayBuffer` and `SequenceBuffer` share, since both know where episodes begin and end."""

import numpy as np

from replaybank.core.chunks import Offsets, Pad
from replaybank.core.cursors import Cursor
from replaybank.core.hints import ArrayLike
from replaybank.core.ids import to_words
from replaybank.core.options import Boundaries
from replaybank.core.records import Chunks, Windows
from replaybank.host.buffer import Buffer
from replaybank.host.views import chunks, goals, unread


class EpisodicBuffer(Buffer):
    """A buffer of steps or rows in time order."""

    def can_sample(
        self,
        length: int | None = None,
        boundaries: Boundaries = "cross",
        *,
        margin: tuple[int, int] | None = None,
    ) -> bool:
        """Whether the buffer holds `min_size` steps, and a step, such a window or a step with `margin` can be drawn."""
        return self._engine.can_sample(self._config.starts(length, boundaries, margin))

    def ids(self, newest: int | None = None, *, margin: tuple[int, int] | None = None) -> np.ndarray:
        """Return the ids of `contents()`, or with `newest=k` each env's latest k.

        Those are `[k, env]` (`[k]` without `num_envs`), oldest first. An env with fewer steps starts
        with null ids, which every method ignores.

        With `margin`, the steps that lack it (see `sample_chunks`) are left out, or with `newest` are null.
        """
        if margin is None:
            return super().ids(newest)
        return to_words(self._engine.allowed_ids(self._config.margin(margin), newest=newest))

    def sample_chunks(
        self,
        batch_size: int,
        offsets: Offsets,
        *,
        pad: Pad = "edge",
        margin: tuple[int, int] = (0, 0),
        beta: float | None = None,
    ) -> Chunks[np.ndarray]:
        """Draw steps independently, and read only the given fields, at the given offsets from each.

        Args:
            batch_size: How many chunks.
            offsets: Such as `{"obs/pixels": [-1, 0], "action": range(16), "reward": 0}`. A key is the path of a
                field or a subtree, and `""` is the whole. A sequence gives a time axis, and one integer none.
            pad: What an offset outside the stored part of the step's episode shows: the nearest real step with
                `"edge"`, zeros with `"zero"`.
            margin: `(before, after)`: draw only steps with that many stored steps of their episode on each side.
            beta: Overrides that of `Prioritized`.

        Raises:
            NotEnoughData: There is no such step.
        """
        return chunks.sample_chunks(self._engine, batch_size, offsets, pad, margin, beta)

    def get_chunks(
        self, ids: ArrayLike, offsets: Offsets, *, pad: Pad = "edge", beta: float | None = None
    ) -> Chunks[np.ndarray]:
        """Like `sample_chunks`, for the given ids. A stale id gives `mask` False."""
        return chunks.get_chunks(self._engine, ids, offsets, pad, beta)

    def future_ids(self, ids: ArrayLike, *, decay: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """For each id, draw a step from itself to its episode's last stored one.

        Args:
            ids: Of any shape. A stale one gives a null id, at distance 0.
            decay: In 0..1: chances are in proportion to `decay ** distance`. By default they are equal.

        Returns:
            The ids drawn, and as int32 how many steps later each is.
        """
        return goals.future_ids(self._engine, ids, decay)

    def cursor(self) -> Cursor[np.ndarray]:
        """Return a cursor for `unread`, at each env's oldest stored step."""
        return unread.new_cursor(self._engine)

    def unread(
        self, cursor: Cursor, batch_size: int, length: int, *, overlap: int = 0, fill: bool = False
    ) -> tuple[Windows[np.ndarray], Cursor[np.ndarray]]:
        """Return the oldest full windows that `cursor` has not read, and the cursor after them.

        Envs give one window each in turn, going on from where the last call stopped. Windows may span episodes.

        Args:
            cursor: From `cursor()` or the last call. It is not changed.
            batch_size: How many windows. Rows left over come last, with `mask` False.
            length: The steps in each.
            overlap: An env's next window begins this many steps before its last one ended. Less than `length`.
            fill: Let the sampler draw the rows left over, with its weights. Unread windows have weight 1.

        Raises:
            NotEnoughData: The layout is not known yet, or with `fill` no window at all can be given.
        """
        return unread.read_unread(self._engine, cursor, batch_size, length, overlap, fill)

    def backlog(self, cursor: Cursor) -> np.ndarray:
        """Count each env's stored steps from its next window's start on: int32 `[env]`, a scalar without `num_envs`."""
        return unread.backlog(self._engine, cursor)
