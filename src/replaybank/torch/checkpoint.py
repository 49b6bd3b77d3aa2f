"""Making a PyTorch buffer from a checkpoint."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch

from replaybank.checkpoint import reading
from replaybank.core.arguments import Progress
from replaybank.core.hints import Seed
from replaybank.core.records import Tree
from replaybank.device.checkpoint.loading import StoreFiller, options_for
from replaybank.torch.dtypes import described
from replaybank.torch.items import ItemBuffer
from replaybank.torch.random import as_count
from replaybank.torch.replay import ReplayBuffer
from replaybank.torch.sequences import SequenceBuffer

_CLASSES: dict[str, Any] = {cls._kind: cls for cls in (ItemBuffer, SequenceBuffer, ReplayBuffer)}

if TYPE_CHECKING:

    class LoadedBuffer(ReplayBuffer, SequenceBuffer, ItemBuffer):
        """For editors: the methods of all three classes, since only the checkpoint tells which `load` returns."""

        add: Callable[..., None]
        extend: Callable[..., None]
        sample: Callable[..., Any]
        get: Callable[..., Any]


def load(
    path: str | os.PathLike[str],
    *,
    capacity: int | None = None,
    example: Tree = None,
    cut: bool = True,
    episode_length: int | Literal["fit"] | None = None,
    seed: "Seed | torch.Generator" = None,
    device: torch.device | str | int | None = None,
    compiled: bool | None = None,
    progress: Progress | None = None,
) -> "LoadedBuffer | Any":
    """Return the `ItemBuffer`, `SequenceBuffer` or `ReplayBuffer` that any runtime saved to `path`.

    It goes on as the saved one would have: with the same ids and priorities, and if PyTorch saved it, the same draws.

    The arguments that are not listed here, and the errors, are those of `replaybank.load`.

    Args:
        episode_length: For a `ReplayBuffer`. The default is the saved one, or "fit" for a checkpoint from before
            release 0.3.0. "fit" sizes the room for observations from the data. A number is lowered as far as the
            data needs, so that no step is dropped.
        device: Where the data is to lie. The default is the example's device, or PyTorch's default one.
        compiled: As for the buffer's constructor.
    """
    example, example_device = described("example", example)
    with reading.opened(path, capacity, example, cut) as reader:
        saved, make = reader.buffer, _CLASSES[reader.buffer.kind]

        def format_for(options: dict[str, Any]) -> Any:
            return make(**options, seed=0)._infer(reader.example)[0]

        with reader.allocating():
            buffer = make(
                **options_for(reader, episode_length, format_for),
                seed=0 if seed is None else seed,  # None would draw from PyTorch's global generator.
                device=example_device if device is None else device,
                compiled=compiled,
            )
            if seed is None:
                buffer._first_count, buffer._has_seed = as_count(reader.generator), False
            buffer._metadata, buffer._doubt = saved.metadata, saved.doubt
            if reader.example is not None:
                buffer._adopt(buffer._allocate(reader.example))

        def write(function: Callable[..., None], *arrays: Tree) -> None:
            buffer._change(function, *buffer._on_device(arrays), plainly=True)

        if saved.layout is not None:
            StoreFiller(reader, buffer._store.format, write, 2**63 - 1).fill(progress)
        return buffer
