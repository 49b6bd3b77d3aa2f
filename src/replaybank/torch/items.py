"""Independent items."""

import torch
from torch import Tensor

from replaybank.core.arguments import whole_number
from replaybank.core.config import UNIFORM, Config
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.layout import Layout
from replaybank.core.options import Sampler
from replaybank.core.records import Batch, Tree
from replaybank.core.starts import ANY_STEP
from replaybank.device import calls
from replaybank.torch.buffer import Buffer


class ItemBuffer(Buffer):
    """Stores independent items of any structure, and drops the oldest first.

    Args:
        capacity: How many items to keep.
        num_envs: If given, writes have a leading env axis, and each env has `ceil(capacity / num_envs)` slots.
        min_size: Below this size `can_sample` is False.
        sampler: `Uniform()`, `Prioritized(...)` or `Recent(...)`.
        example: One item, which fixes shapes and dtypes. The default is the first one added. A buffer needs one
            of them before it is compiled or captured.
        seed: For the buffer's own draws. The default is taken from PyTorch's global generator.
        device: Where the data lies. The default is the device of the example or first write.
        compiled: By default a call compiles itself once it has come a thousand times with the same shapes, and on CUDA
            is replayed as a graph. True does that at once, and False never. Only the time differs.
    """

    _kind = "ItemBuffer"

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

    def _layout_of(self, tree: Tree, axes: int, hint: str, first_axis: int | None) -> Layout:
        return Layout.infer("item", tree, axes, hint, first_axis=first_axis)

    def add(self, item: Tree, mask: ArrayLike | None = None, *, priority: ArrayLike | None = None) -> None:
        """Store one item (one for each env), unless `mask` is False. `priority` has the shape of `mask`."""
        self._write(item, mask, priority, False)

    def extend(
        self, items: Tree, mask: ArrayLike | None = None, *, priority: ArrayLike | None = None
    ) -> None:
        """Like `add`, with one more leading axis on every argument."""
        self._write(items, mask, priority, True)

    def can_sample(self) -> bool:
        """Whether the buffer holds `min_size` items, and one that can be drawn. This waits for the device."""
        return self._can_sample(ANY_STEP)

    def sample(self, batch_size: int, *, beta: float | Tensor | None = None) -> Batch[Tensor]:
        """Draw items independently. With nothing to draw, `mask` is False and the rest is zero.

        `beta` overrides that of `Prioritized`.
        """
        return self._draw(calls.sample_items, whole_number("batch_size", batch_size), self._beta(beta))

    def get(self, ids: Tensor, *, beta: float | Tensor | None = None) -> Batch[Tensor]:
        """Like `sample`, for the given ids. A stale id gives `mask` False."""
        return self._read(calls.get_items, self._ids(ids), self._beta(beta))
