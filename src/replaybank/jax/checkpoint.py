"""Loading a checkpoint into a JAX buffer."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import jax

from replaybank.checkpoint import reading
from replaybank.checkpoint.files import MANIFEST
from replaybank.core.arguments import INDEX_LIMIT, Progress
from replaybank.core.options import set_frozen
from replaybank.core.records import Tree
from replaybank.device.checkpoint.loading import StoreFiller, options_for
from replaybank.device.store.format import Store
from replaybank.jax.compiler import compiled
from replaybank.jax.format import State
from replaybank.jax.items import ItemBuffer
from replaybank.jax.replay import ReplayBuffer
from replaybank.jax.sequences import SequenceBuffer

_CLASSES: dict[str, Any] = {cls._kind: cls for cls in (ItemBuffer, SequenceBuffer, ReplayBuffer)}

if TYPE_CHECKING:

    class LoadedBuffer(ReplayBuffer, SequenceBuffer, ItemBuffer):
        """For editors: the methods of all three classes, since only the checkpoint tells which `load` returns."""

        add: Callable[..., State]
        extend: Callable[..., State]
        sample: Callable[..., Any]
        get: Callable[..., Any]


@compiled(0, donate_argnums=1)
def _write_state(function: Callable[..., None], store: Store, *arrays: Tree) -> Store:
    function(store, *arrays)
    return store


def load(
    path: str | os.PathLike[str],
    *,
    capacity: int | None = None,
    example: Tree = None,
    cut: bool = True,
    episode_length: int | Literal["fit"] | None = None,
    progress: Progress | None = None,
) -> tuple["LoadedBuffer | Any", State]:
    """Return the buffer that any runtime saved to `path`, and its state. Arguments as `replaybank.load`.

    `episode_length` is for a `ReplayBuffer`. The default is the saved one, or "fit" for a checkpoint from before
    release 0.3.0. "fit" sizes the room for observations from the data. A number is lowered as far as the data needs,
    so that no step is dropped.

    Without x64, 64-bit floats are narrowed, and so are integers if they all fit. On JAX 0.7, the sums of priorities
    may differ in their last bit after a load, which can change a draw.
    """
    with reading.opened(path, capacity, example, cut) as reader:
        if reader.example is None:
            raise ValueError(
                f"example: expected one, as {reader.folder / MANIFEST} was saved before anything fixed its "
                "buffer's layout, got None."
            )
        make = _CLASSES[reader.buffer.kind]
        with reader.allocating():
            options = options_for(reader, episode_length, lambda given: make(**given)._format(reader.example))
            buffer = make(**options)
            state = buffer.init(reader.example)
        set_frozen(buffer, _metadata=reader.buffer.metadata, _doubt=reader.buffer.doubt)

        def write(function: Callable[..., None], *arrays: Tree) -> None:
            nonlocal state
            # The device works on one piece while the next is made, and no more pile up.
            jax.block_until_ready(state.counters)
            state = _write_state(function, state, *arrays)

        if reader.buffer.layout is not None:
            StoreFiller(reader, state.format, write, INDEX_LIMIT).fill(progress)
        return buffer, state
