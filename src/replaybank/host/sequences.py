"""Rows in time order, read as windows."""

import os
from collections.abc import Sequence

import numpy as np

from replaybank.core.config import UNIFORM, Config
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.options import Sampler
from replaybank.core.records import Tree
from replaybank.front import buffers as front
from replaybank.host import calls
from replaybank.host.buffer import Buffer, implemented_by
from replaybank.host.store.chosen_envs import Env


class SequenceBuffer(Buffer, front.SequenceBuffer[np.ndarray]):
    """Stores rows of any structure in time order, and serves windows of consecutive rows of one env.

    Args:
        capacity: How many rows to keep.
        num_envs: If given, writes have a leading env axis, and each env has `ceil(capacity / num_envs)` slots.
        min_size: Below this size `can_sample` is False.
        sampler: `Uniform()`, `Prioritized(...)`, `Weighted()` or `Recent(...)`. It draws a window's start.
        example: One row, which fixes shapes and dtypes. The default is the first one added.
        seed: For the buffer's own generator.
        folder: Keep the data in memory-mapped files in this empty or new folder, so that it can exceed memory.
        compress: Keep large fields compressed, without loss: a list of their paths, or True for
            every field of 1 kB or more.
        shared: Keep the buffer in shared memory, or in `folder`, for other processes to use too. It needs `example`.
    """

    def __init__(
        self,
        capacity: int,
        num_envs: int | None = None,
        *,
        min_size: int = 1,
        sampler: Sampler = UNIFORM,
        example: Tree = None,
        seed: Seed = None,
        folder: str | os.PathLike[str] | None = None,
        compress: bool | Sequence[str] = False,
        shared: bool = False,
    ) -> None:
        super().__init__(
            Config(capacity, num_envs, min_size, sampler, compress=compress), example, seed, folder, shared
        )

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
