"""Independent items."""

import numpy as np

from replaybank.core.hints import ArrayLike
from replaybank.core.records import Tree
from replaybank.front import buffers as front
from replaybank.host import calls
from replaybank.host.buffer import Buffer, implemented_by, quickened
from replaybank.host.store.chosen_envs import Env


@quickened(sample=calls.sample_item_batch, get=calls.get_item_batch)
class ItemBuffer(Buffer, front.ItemBuffer[np.ndarray]):
    """Stores independent items of any structure, and drops the oldest first.

    The arguments are as for `ReplayBuffer`, with one item as the `example`. `compress=True` takes every field of 1 kB
    or more.
    """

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
