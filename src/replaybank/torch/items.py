"""Independent items."""

import torch
from torch import Tensor

from replaybank.core.config import UNIFORM, Config
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.options import Sampler
from replaybank.core.records import Tree
from replaybank.front import buffers as front
from replaybank.torch.buffer import Buffer


class ItemBuffer(Buffer, front.ItemBuffer[Tensor]):
    """Stores independent items of any structure, and drops the oldest first.

    Its arguments are those of `replaybank.ItemBuffer`, with `example`, `seed`, `device` and `compiled` as for
    `replaybank.torch.ReplayBuffer`.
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
        super().__init__(
            Config(capacity, num_envs, min_size, sampler).for_items(), example, seed, device, compiled
        )

    def add(self, item: Tree, mask: ArrayLike | None = None, *, priority: ArrayLike | None = None) -> None:
        """Store one item (one for each env), unless `mask` is False. `priority` has the shape of `mask`."""
        self._write(item, mask, priority, False)

    def extend(
        self, items: Tree, mask: ArrayLike | None = None, *, priority: ArrayLike | None = None
    ) -> None:
        """Like `add`, with one more leading axis on every argument."""
        self._write(items, mask, priority, True)
