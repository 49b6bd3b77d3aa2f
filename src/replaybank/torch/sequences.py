"""Rows in time order, read as windows."""

import torch
from torch import Tensor

from replaybank.core.config import UNIFORM, Config
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.options import Sampler
from replaybank.core.records import Tree
from replaybank.front import buffers as front
from replaybank.torch.buffer import Buffer


class SequenceBuffer(Buffer, front.SequenceBuffer[Tensor]):
    """Stores rows of any structure in time order, and serves windows of consecutive rows of one env.

    Its arguments are those of `replaybank.SequenceBuffer`, with `example`, `seed`, `device` and `compiled` as for
    `replaybank.torch.ReplayBuffer`. That class also lists the calls that wait for the device.
    """

    def __init__(
        self,
        capacity: int,
        num_envs: int | None = None,
        *,
        min_size: int = 1,
        sampler: Sampler = UNIFORM,
        example: Tree = None,
        seed: "Seed | torch.Generator" = None,
        device: torch.device | str | int | None = None,
        compiled: bool | None = None,
    ) -> None:
        super().__init__(Config(capacity, num_envs, min_size, sampler), example, seed, device, compiled)

    def add(
        self,
        row: Tree,
        mask: ArrayLike | None = None,
        *,
        done: ArrayLike = False,
        priority: ArrayLike | None = None,
    ) -> None:
        """Store one row (one for each env), unless `mask` is False. `done` marks an episode's last row."""
        self._write(row, mask, priority, False, done)

    def extend(
        self,
        rows: Tree,
        mask: ArrayLike | None = None,
        *,
        done: ArrayLike = False,
        priority: ArrayLike | None = None,
    ) -> None:
        """Like `add`, with a leading time axis on every argument."""
        self._write(rows, mask, priority, True, done)

    def cut(self, mask: ArrayLike | None = None) -> None:
        """End the episodes of all envs, or of those in `mask`, at their newest stored row."""
        self._cut(mask)
