"""Independent items."""

import jax

from replaybank.core.config import UNIFORM, Config
from replaybank.core.hints import ArrayLike, Scalar
from replaybank.core.options import Sampler
from replaybank.core.records import Batch, Tree
from replaybank.core.starts import ANY_STEP
from replaybank.device import calls
from replaybank.jax import inputs
from replaybank.jax.buffer import Buffer, can_sample
from replaybank.jax.format import State


class ItemBuffer(Buffer):
    """Stores independent items of any structure, and drops the oldest first.

    Its arguments are those of `replaybank.ItemBuffer`.
    """

    _kind, _entry = "ItemBuffer", "item"

    def __init__(
        self, capacity: int, num_envs: int | None = None, *, min_size: int = 1, sampler: Sampler = UNIFORM
    ) -> None:
        super().__init__(Config(capacity, num_envs, min_size, sampler).for_items())

    def add(
        self, state: State, item: Tree, mask: ArrayLike | None = None, *, priority: ArrayLike | None = None
    ) -> State:
        """Store one item (one for each env), unless `mask` is False. `priority` has the shape of `mask`."""
        return self._write(state, item, mask, priority, False)

    def extend(
        self, state: State, items: Tree, mask: ArrayLike | None = None, *, priority: ArrayLike | None = None
    ) -> State:
        """Like `add`, with one more leading axis on every argument."""
        return self._write(state, items, mask, priority, True)

    def can_sample(self, state: State) -> jax.Array:
        """Whether the buffer holds `min_size` items, and one that can be drawn."""
        return self._read(can_sample, state, ANY_STEP)

    def sample(
        self, state: State, key: jax.Array, batch_size: int, *, beta: Scalar | None = None
    ) -> Batch[jax.Array]:
        """Draw items independently. With nothing to draw, `mask` is False and the rest is zero.

        `beta` overrides that of `Prioritized`, and may be traced.
        """
        return self._draw(calls.sample_items, state, key, batch_size, self._beta(beta))

    def sample_ids(self, state: State, key: jax.Array, batch_size: int) -> jax.Array:
        """Draw as `sample` does, and return only the ids. With nothing to draw, they are null."""
        return self._draw(calls.sample_ids, state, key, batch_size, ANY_STEP)

    def get(self, state: State, ids: ArrayLike, *, beta: Scalar | None = None) -> Batch[jax.Array]:
        """Like `sample`, for the given ids. A stale id gives `mask` False."""
        return self._read(calls.get_items, state, inputs.check_ids(ids), self._beta(beta))
