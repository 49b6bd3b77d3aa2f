"""Rows in time order, read as windows."""

import jax

from replaybank.core.config import UNIFORM, Config
from replaybank.core.hints import ArrayLike, Scalar
from replaybank.core.options import Boundaries, Sampler
from replaybank.core.records import Tree, Windows
from replaybank.jax.episodic import EpisodicBuffer
from replaybank.jax.format import State


class SequenceBuffer(EpisodicBuffer):
    """Stores rows of any structure in time order, and serves windows of consecutive rows of one env.

    Its arguments are those of `replaybank.SequenceBuffer`.
    """

    _kind, _entry = "SequenceBuffer", "row"

    def __init__(
        self, capacity: int, num_envs: int | None = None, *, min_size: int = 1, sampler: Sampler = UNIFORM
    ) -> None:
        super().__init__(Config(capacity, num_envs, min_size, sampler))

    def add(
        self,
        state: State,
        row: Tree,
        mask: ArrayLike | None = None,
        *,
        done: ArrayLike = False,
        priority: ArrayLike | None = None,
    ) -> State:
        """Store one row (one for each env), unless `mask` is False. `done` marks an episode's last row."""
        return self._write(state, row, mask, priority, False, done)

    def extend(
        self,
        state: State,
        rows: Tree,
        mask: ArrayLike | None = None,
        *,
        done: ArrayLike = False,
        priority: ArrayLike | None = None,
    ) -> State:
        """Like `add`, with a leading time axis on every argument."""
        return self._write(state, rows, mask, priority, True, done)

    def sample(
        self,
        state: State,
        key: jax.Array,
        batch_size: int,
        length: int,
        boundaries: Boundaries = "cross",
        *,
        beta: Scalar | None = None,
    ) -> Windows[jax.Array]:
        """Draw windows independently, as the host's `SequenceBuffer.sample` does.

        With no such window, `mask` is False and the rest is zero.
        """
        return self._sample_windows(state, key, batch_size, length, boundaries, beta)

    def get(
        self,
        state: State,
        ids: ArrayLike,
        length: int,
        boundaries: Boundaries = "cross",
        *,
        beta: Scalar | None = None,
    ) -> Windows[jax.Array]:
        """Like `sample`, from the given starts. One that is stale or not allowed gives `mask` False."""
        return self._get_windows(state, ids, length, boundaries, beta)
