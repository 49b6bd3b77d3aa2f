"""Rows in time order, read as windows."""

import torch
from torch import Tensor

from replaybank.core.config import UNIFORM, Config
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.layout import Layout
from replaybank.core.options import Boundaries, Sampler
from replaybank.core.records import Tree, Windows
from replaybank.torch.episodic import EpisodicBuffer


class SequenceBuffer(EpisodicBuffer):
    """Stores rows of any structure in time order, and serves windows of consecutive rows of one env.

    Args:
        capacity: How many rows to keep.
        num_envs: If given, writes have a leading env axis, and each env has `ceil(capacity / num_envs)` slots.
        min_size: Below this size `can_sample` is False.
        sampler: `Uniform()`, `Prioritized(...)` or `Recent(...)`. It draws a window's start.
        example: One row, which fixes shapes and dtypes. The default is the first one added. A buffer needs one
            of them before it is compiled or captured.
        seed: For the buffer's own draws. The default is taken from PyTorch's global generator.
        device: Where the data lies. The default is the device of the example or first write.
        compiled: By default a call compiles itself once it has come a thousand times with the same shapes, and on CUDA
            is replayed as a graph. True does that at once, and False never. Only the time differs.
    """

    _kind = "SequenceBuffer"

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

    def _layout_of(self, tree: Tree, axes: int, hint: str, first_axis: int | None) -> Layout:
        return Layout.infer("row", tree, axes, hint, first_axis=first_axis)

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

    def sample(
        self,
        batch_size: int,
        length: int,
        boundaries: Boundaries = "cross",
        *,
        beta: float | Tensor | None = None,
    ) -> Windows[Tensor]:
        """Draw windows independently, as the host's `SequenceBuffer.sample` does.

        With no such window, `mask` is False and the rest is zero.

        Some draws reject starts that are not allowed, and so wait for the device: `"within"`, `"episode"`,
        prioritized windows other than `"pad"`, and any with a period on `Uniform` or `Recent`. When compiled or
        captured they do not wait, but look at every stored row instead.
        """
        return self._sample_windows(batch_size, length, boundaries, beta)

    def get(
        self,
        ids: Tensor,
        length: int,
        boundaries: Boundaries = "cross",
        *,
        beta: float | Tensor | None = None,
    ) -> Windows[Tensor]:
        """Like `sample`, from the given starts. One that is stale or not allowed gives `mask` False."""
        return self._get_windows(ids, length, boundaries, beta)
