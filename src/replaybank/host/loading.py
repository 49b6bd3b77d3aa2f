"""Making a host buffer from a checkpoint, or from another process's shared one."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from replaybank.core.arguments import Progress, flag
from replaybank.core.hints import Seed
from replaybank.core.records import Tree
from replaybank.host import placing
from replaybank.host.buffer import engine_of
from replaybank.host.items import ItemBuffer
from replaybank.host.replay import ReplayBuffer
from replaybank.host.sequences import SequenceBuffer

_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in (ItemBuffer, SequenceBuffer, ReplayBuffer)}

if TYPE_CHECKING:

    class LoadedBuffer(ReplayBuffer, SequenceBuffer, ItemBuffer):
        """For editors: the methods of all three classes, since which one comes back is known only at run time.

        Returned as `LoadedBuffer | Any`, it gives completions and can still be assigned to any of the three.
        """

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
    seed: Seed = None,
    folder: str | os.PathLike[str] | None = None,
    compress: bool | Sequence[str] | None = None,
    shared: bool = False,
    progress: Progress | None = None,
) -> "LoadedBuffer | Any":
    """Return the `ItemBuffer`, `SequenceBuffer` or `ReplayBuffer` that any runtime saved to `path`.

    It goes on as the saved one would have: with the same ids, priorities and generator.

    Args:
        path: The checkpoint's folder.
        capacity: A new capacity. Each env keeps its newest steps, and their ids. `min_size` is lowered if need be.
        example: One item, row or step, whose container types the buffer then gives out. Without it,
            NamedTuples and dataclasses come back as NamedTuples of their array fields, and a dict key that is no str,
            int, float, bool, bytes, None or tuple of them as its `repr`.
        cut: Each env of a `SequenceBuffer` begins a new episode at its next write, as an env does that was reset when
            the run resumed. Give False if the run restores its envs too. A `ReplayBuffer` tells by the next `obs`.
        seed: Start the generator afresh from this. Without it, the rank that saved draws on as it would have, and
            each other rank of a distributed job gets random numbers of its own, the same at every load. The rank is
            that of `torch.distributed` or JAX if one of them is in use, else the variable `RANK`, else 0.
        folder: Keep the buffer's data in memory-mapped files in this folder, as the constructors do.
        compress: As for the constructors. The default is what the saved buffer had.
        shared: As for the constructors. A buffer that is also compressed can only be read.
        progress: Called with the bytes done and the bytes in all.

    Raises:
        FileNotFoundError: Nothing is at `path`.
        ValueError: The checkpoint is damaged, too new or too large, or `example` does not fit it.
    """
    # Imported here to keep `import replaybank` quick.
    from replaybank.checkpoint import reading
    from replaybank.host import checkpoints

    loading = placing.Loading(flag("shared", shared))
    with reading.opened(path, capacity, example, cut) as checkpoint:
        saved = checkpoint.buffer
        compress = saved.config.compress if compress is None else compress
        with checkpoint.allocating():
            buffer = _CLASSES[saved.kind](
                **saved.arguments,
                example=checkpoint.example,
                seed=seed,
                folder=folder,
                compress=compress,
                shared=loading,
            )
        engine = engine_of(buffer)
        with placing.filling(engine):
            if seed is None:
                engine.generator.state = checkpoint.generator
            engine.metadata.update(saved.metadata)
            engine.doubt = saved.doubt
            if saved.layout is not None:
                checkpoints.fill(engine, checkpoint, progress)
        return buffer


def attach(name: str, *, example: Tree = None, seed: Seed = None) -> "LoadedBuffer | Any":
    """Return the buffer with this `name`, which a running process of the same user made with `shared=True`.

    If a process is killed in an `add`, that step is dropped, with any that it was overwriting, and its episode is cut.
    Of an `extend`, the steps already stored stay, with the default priority, and a cut follows them. In an `update`,
    each step gets all its new values or none.

    Each process reserves address space, but no memory, for one whole observation a step, or two with `frame_stack`.
    A limit set with `ulimit -v` must allow for that. With `folder`, the buffer's file has no name, so that the system
    frees it even after a kill.

    Args:
        name: That buffer's `name`.
        example: As for `load`: gives the container types.
        seed: For this process's draws.

    Raises:
        FileNotFoundError: The buffer is gone, as its last user has ended or dropped it.
    """
    from replaybank.host import joining

    engine = joining.attach(name, example, seed)
    return joining.around(_CLASSES[engine.kind], engine)
