"""Independent items."""

import os
from collections.abc import Sequence

import numpy as np

from replaybank.core.config import UNIFORM, Config
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.options import Sampler
from replaybank.core.records import Tree
from replaybank.front import buffers as front
from replaybank.host import calls
from replaybank.host.buffer import Buffer, implemented_by, quickened
from replaybank.host.store.chosen_envs import Env


@quickened(sample=calls.sample_item_batch, get=calls.get_item_batch)
class ItemBuffer(Buffer, front.ItemBuffer[np.ndarray]):
    """Stores independent items of any structure, and drops the oldest first.

    Args:
        capacity: How many items to keep.
        num_envs: If given, writes have a leading env axis, and each env has `ceil(capacity / num_envs)` slots.
        min_size: Below this size `can_sample` is False.
        sampler: `Uniform()`, `Prioritized(...)`, `Weighted()` or `Recent(...)`.
        example: One item, which fixes shapes and dtypes. The default is the first one added.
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
            Config(capacity, num_envs, min_size, sampler, compress=compress).for_items(),
            example,
            seed,
            folder,
            shared,
        )

    @implemented_by(calls.add_item)
    def add(
        self, item: Tree, mask: ArrayLike | None = None, *, priority: ArrayLike | None = None, env: Env = None
    ) -> None:
        """Store one item (one for each env), unless `mask` is False. `priority` has the shape of `mask`.

        With `env=i` the write is for that env alone, and has no env axis. With a list of distinct envs, the env axis
        has an entry for each of them.
        """

    def extend(
        self,
        items: Tree,
        mask: ArrayLike | None = None,
        *,
        priority: ArrayLike | None = None,
        env: Env = None,
    ) -> None:
        """Like `add`, with one more leading axis on every argument."""
        self._engine.write(items, mask, priority, None, env, extending=True)
