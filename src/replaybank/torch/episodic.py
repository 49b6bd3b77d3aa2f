"""The reads that `ReplayBuffer` and `SequenceBuffer` share, since both know where episodes begin and end."""

from typing import Any

import torch
from torch import Tensor

from replaybank.core.arguments import whole_number
from replaybank.core.chunks import Offsets, Pad, checked_offsets, checked_pad
from replaybank.core.cursors import Cursor, check_cursor, checked_overlap
from replaybank.core.ids import NULL, first_ids, to_words
from replaybank.core.options import Boundaries
from replaybank.core.records import Chunks, Windows
from replaybank.device import calls
from replaybank.device.views import unread
from replaybank.torch.buffer import Buffer
from replaybank.torch.inputs import Expected, conform


class EpisodicBuffer(Buffer):
    """A buffer of steps or rows in time order."""

    def can_sample(
        self,
        length: int | None = None,
        boundaries: Boundaries = "cross",
        *,
        margin: tuple[int, int] | None = None,
    ) -> bool:
        """Whether the buffer holds `min_size` steps, and a step, such a window or a step with `margin` can be drawn.

        This waits for the device.
        """
        return self._can_sample(self._config.starts(length, boundaries, margin))

    def ids(self, newest: int | None = None, *, margin: tuple[int, int] | None = None) -> Tensor:
        """Return the ids of `contents()`, which waits for the device, or with `newest=k` each env's latest k.

        Those are `[k, env]` (`[k]` without `num_envs`), oldest first. An env with fewer steps starts
        with null ids, which every method ignores.

        With `margin`, the steps that lack it (see `sample_chunks`) are left out, or with `newest` are null.
        """
        starts, store = None if margin is None else self._config.margin(margin), self._store
        if starts is None or store is None:
            return super().ids(newest)
        if newest is not None:
            return calls.newest_ids(store, whole_number("newest", newest, 0), starts)
        by_env = calls.newest_ids(store, store.format.slots, starts).movedim(0, -2)
        return by_env[by_env[..., 1] != NULL]

    def sample_chunks(
        self,
        batch_size: int,
        offsets: Offsets,
        *,
        pad: Pad = "edge",
        margin: tuple[int, int] = (0, 0),
        beta: float | Tensor | None = None,
    ) -> Chunks[Tensor]:
        """Draw steps and read the given fields at the given offsets, as the host's `sample_chunks` does.

        With no such step, `mask` is False and the rest is zero. A draw with a `margin` rejects the steps that lack
        it, and so waits for the device. When compiled or captured it does not, but looks at every stored row instead.
        """
        count, starts = whole_number("batch_size", batch_size), self._config.margin(margin)
        options = checked_offsets(offsets), checked_pad(pad), self._beta(beta)
        return self._draw(calls.sample_chunks, count, starts, *options)

    def get_chunks(
        self, ids: Tensor, offsets: Offsets, *, pad: Pad = "edge", beta: float | Tensor | None = None
    ) -> Chunks[Tensor]:
        """Like `sample_chunks`, for the given ids. A stale id gives `mask` False."""
        options = checked_offsets(offsets), checked_pad(pad), self._beta(beta)
        return self._read(calls.get_chunks, self._ids(ids), *options)

    def future_ids(self, ids: Tensor, *, decay: float | Tensor | None = None) -> tuple[Tensor, Tensor]:
        """For each id, draw a step from itself to its episode's last stored one, as the host's `future_ids` does.

        Return the ids drawn, and as int32 how many steps later each is.
        """
        decay = None if decay is None else self._fraction("decay", decay)
        return self._draw(calls.future_ids, self._ids(ids), decay)

    def cursor(self) -> Cursor[Tensor]:
        """Return a cursor for `unread`, at each env's oldest stored step."""
        if self._store is not None:
            return unread.new_cursor(self._store)
        start = torch.tensor(to_words(first_ids(self._config.envs)), device=self._device)
        return Cursor(start, start.new_zeros(len(start)), start.new_zeros(()), start.new_zeros(()).long())

    def unread(
        self, cursor: Cursor, batch_size: int, length: int, *, overlap: int = 0, fill: bool = False
    ) -> tuple[Windows[Tensor], Cursor[Tensor]]:
        """Return the oldest full windows that `cursor` has not read, and the cursor after them, as on the host.

        A cursor that is ahead of the buffer goes on from each env's next step.
        """
        count, length = whole_number("batch_size", batch_size), self._config.window(length, "cross")
        overlap, cursor = checked_overlap(overlap, length), self._checked_cursor(cursor)
        return self._draw(unread.read_unread, cursor, count, length, overlap, bool(fill))

    def backlog(self, cursor: Cursor) -> Tensor:
        """Count each env's stored steps from its next window's start on: int32 `[env]`, a scalar without `num_envs`."""
        if self._store is None:
            check_cursor(cursor, self._config.envs)
            return torch.zeros(self._env_axis, dtype=torch.int32, device=self._device)
        return self._read(unread.backlog, self._checked_cursor(cursor))

    def _checked_cursor(self, cursor: Cursor) -> Cursor:
        store = self._opened()
        xp: Any = store.xp
        envs = store.format.envs
        check_cursor(cursor, envs)
        return Cursor(
            conform(xp, Expected("cursor.start", (2,), torch.int32), cursor.start, (envs,)),
            conform(xp, Expected("cursor.overlap", (), torch.int32), cursor.overlap, (envs,)),
            conform(xp, Expected("cursor.turn", (), torch.int32), cursor.turn, ()),
            conform(xp, Expected("cursor.skipped", (), torch.int64), cursor.skipped, ()),
        )
