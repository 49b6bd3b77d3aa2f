"""Rows in time order, read as windows."""

import numpy as np

from replaybank.core.hints import ArrayLike
from replaybank.core.records import Tree
from replaybank.front import buffers as front
from replaybank.host import calls
from replaybank.host.buffer import Buffer, implemented_by
from replaybank.host.store.chosen_envs import Env


class SequenceBuffer(Buffer, front.SequenceBuffer[np.ndarray]):
    """Stores rows of any structure in time order, and serves windows of consecutive rows of one env.

    The arguments are as for `ReplayBuffer`, with one row as the `example`. The `sampler` draws a window's start, and
    `compress=True` takes every field of 1 kB or more.
    """

    @implemented_by(calls.add_row)
    def add(
        self,
        row: Tree,
        mask: ArrayLike | None = None,
        *,
        done: ArrayLike = False,
        priority: ArrayLike | None = None,
        env: Env = None,
    ) -> None:
        """Store one row (one for each env), unless `mask` is False. `done` marks an episode's last row.

        With `env=i` the write is for that env alone, and has no env axis. With a list of distinct envs, the env axis
        has an entry for each of them.
        """

    def extend(
        self,
        rows: Tree,
        mask: ArrayLike | None = None,
        *,
        done: ArrayLike = False,
        priority: ArrayLike | None = None,
        env: Env = None,
    ) -> None:
        """Like `add`, with a leading time axis on every argument."""
        self._engine.write(rows, mask, priority, done, env, extending=True)

    def cut(self, mask: ArrayLike | None = None, *, env: Env = None) -> None:
        """End the episodes of all envs, or of those in `mask` or `env`, at their newest stored row."""
        self._engine.cut(mask, env)
