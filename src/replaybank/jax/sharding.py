"""One buffer on each device of a mesh: making, sampling, saving and loading such a state.

A sharded state is the devices' states stacked on a leading axis, which is split over the mesh. Inside
`shard_map`, `local` gives the device's own state and `stacked` turns that back.
"""

import functools
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from replaybank.checkpoint import shards, writing
from replaybank.checkpoint.files import CheckpointError
from replaybank.core.records import Array, Tree
from replaybank.device.checkpoint.saving import StoreToSave
from replaybank.jax import checkpoint, compiler, inputs
from replaybank.jax.buffer import Buffer
from replaybank.jax.format import Format, State
from replaybank.jax.mixture import Mixture
from replaybank.jax.shard_weights import Axis, sample, sample_sequences

__all__ = ["folders", "init", "load", "local", "sample", "sample_sequences", "save", "stacked"]


def local(state: Tree) -> Tree:
    """Inside `shard_map`: drop the leading axis, of length 1, from a device's part of a state or any tree."""
    for leaf in jax.tree.leaves(state):
        if leaf.shape[:1] != (1,):
            raise ValueError(
                f"state: expected one shard, with a leading axis of 1, got a leaf of shape {leaf.shape}. "
                "Call local inside shard_map, and name the state's mesh axis in in_specs."
            )
    return jax.tree.map(lambda leaf: leaf.squeeze(0), state)


def stacked(state: Tree) -> Tree:
    """Inside `shard_map`: undo `local`, for a result whose `out_specs` name the mesh axis."""
    return jax.tree.map(lambda leaf: leaf[None], state)


def _split(mesh: Mesh, axis: Axis | None) -> tuple[NamedSharding, dict[str, int]]:
    """Return how a state lies on the mesh, and the length of each mesh axis along which its shards differ."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh: expected a jax.sharding.Mesh, got a {type(mesh).__name__}.")
    names = mesh.axis_names if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if not names or any(name not in mesh.axis_names for name in names):
        raise ValueError(f"axis: expected some of the mesh's axes, {mesh.axis_names}, got {axis!r}.")
    return NamedSharding(mesh, PartitionSpec(names)), {name: mesh.shape[name] for name in names}


def init(buffer: Buffer | Mixture, example: Tree, mesh: Mesh, axis: Axis | None = None) -> Any:
    """Return an empty sharded state. Each shard is made on its own device, and has the buffer's whole capacity.

    Args:
        buffer: Describes one shard. It may be a `Mixture`.
        example: As for `buffer.init`.
        mesh: The devices.
        axis: The mesh axis, or a tuple of them, along which shards differ. The default is all of them.
            Along any other axis each shard is repeated.
    """
    if not isinstance(buffer, Buffer | Mixture):
        raise TypeError(f"buffer: expected one of replaybank.jax, got a {type(buffer).__name__}.")
    sharding, _ = _split(mesh, axis)
    make = jax.shard_map(
        lambda: stacked(buffer.init(example)), mesh=mesh, in_specs=(), out_specs=sharding.spec
    )
    return jax.jit(make, out_shardings=sharding)()


def _only_shard(block: State) -> State:
    """Drop the leading axes, all of length 1."""
    lead = block.counters.ndim - 2
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[lead:]), block)


@functools.partial(jax.jit, static_argnums=0)
def _read_block(function: Callable[..., Tree], block: State, *arrays: Tree) -> Tree:
    """Read a shard where it lies. Outside `jit`, dropping its leading axes would copy its storage."""
    return compiler.plain(function)(_only_shard(block), *arrays)


def _no_mesh() -> AbstractContextManager[Any]:
    """Lift the caller's `jax.set_mesh`, which would forbid working on one device at a time."""
    if jax.sharding.get_abstract_mesh().empty:
        return nullcontext()
    # A mesh without axes, because older JAX refuses None.
    return jax.set_mesh(Mesh(np.empty((), object), ()))


def _block(index: tuple[int, ...], leaf: Any) -> Array:
    """Return `leaf[index]` with its leading axes kept. Nothing is copied if a device holds only that shard."""
    for shard in getattr(leaf, "addressable_shards", ()):
        within = tuple(at - (part.start or 0) for at, part in zip(index, shard.index, strict=False))
        shape, lead = shard.data.shape, len(index)
        holds_it = all(0 <= at < length for at, length in zip(within, shape, strict=False))
        if holds_it and shape[lead:] == leaf.shape[lead:]:
            if math.prod(shape[:lead]) == 1:
                return shard.data
            leaf, index = shard.data, within
            break
    return leaf[tuple(slice(at, at + 1) for at in index)]


def save(buffer: Buffer, state: State, path: str | os.PathLike[str]) -> None:
    """Save all shards as one: after a kill or an error, `path` holds the whole of this save or of the last.

    It takes a state from `init`, `pmap` or `vmap`, with any number of leading axes, outside `jit`.
    The state stays usable.
    """
    if not isinstance(buffer, Buffer) or not isinstance(state, State):
        hint = " Save each member of a mixture, with its state, to a path of its own."
        raise TypeError(
            f"expected a buffer of replaybank.jax and its sharded state, got a {type(buffer).__name__} and a "
            f"{type(state).__name__}.{hint * isinstance(buffer, Mixture)}"
        )
    leaves = jax.tree.leaves(state)
    if inputs.any_traced(leaves):
        raise TypeError("state: expected a concrete one, got a traced one. Save outside jit and shard_map.")
    shape = state.counters.shape[:-2]
    if not shape or 0 in shape:
        raise ValueError(
            f"state: expected leading axes of one or more shards, got {list(shape)}. "
            "The state of a single buffer is saved by buffer.save."
        )
    if not all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves):
        raise ValueError(
            "state: expected one on this process's devices, got one that spans processes. Use Orbax."
        )

    def shard(number: int) -> StoreToSave:
        index = tuple(map(int, np.unravel_index(number, shape)))
        block = jax.tree.map(functools.partial(_block, index), state)
        format = buffer._check(jax.eval_shape(_only_shard, block))
        return buffer._to_save(format, lambda read, *args: jax.device_get(_read_block(read, block, *args)))

    pieces = getattr(state.counters, "addressable_shards", None)
    arranged = shards.Arrangement(shape, shape[0] // len(pieces[0].data) if pieces else 1)

    with _no_mesh():
        shard(0)  # Another buffer's state is refused before anything is made.
        shards.save(path, math.prod(shape), lambda n, folder: writing.save(folder, shard(n)), arranged)


def _repeated(state: State, shape: tuple[int, ...]) -> State:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape + leaf.shape), state)


_repeat = jax.jit(_repeated, static_argnums=1)
_add_axes_in_place = jax.jit(_repeated, static_argnums=1, donate_argnums=0)


@functools.partial(jax.jit, donate_argnums=0)
def _put_in_block(block: State, index: tuple[int, ...], state: State) -> State:
    return jax.tree.map(lambda all_shards, one: all_shards.at[index].set(one), block, state)


def _placement(mesh: Mesh, axis: Axis | None, saved: shards.Arrangement, path: Any) -> NamedSharding:
    """Return how a saved state goes onto the mesh, or refuse the mesh."""
    sharding, lengths = _split(mesh, axis)
    if not sharding.is_fully_addressable:
        raise ValueError("mesh: expected this process's devices, got one that spans processes. Use Orbax.")
    if (count := math.prod(lengths.values())) in (saved.shape[0], saved.devices):
        return sharding
    if tuple(lengths.values()) == saved.shape[: len(lengths)]:
        return NamedSharding(mesh, PartitionSpec(*lengths))
    as_saved = f" (or {saved.devices}, as when it was saved)" * (1 < saved.devices < saved.shape[0])
    raise ValueError(
        f"mesh: expected {saved.shape[0]} devices along {sharding.spec[0]!r}{as_saved}, for the shards "
        f"{list(saved.shape)} of {path}, got {count}. Without a mesh, all go onto one device. Each of "
        "sharding.folders(path) also loads alone, as an ordinary checkpoint."
    )


def load(
    path: str | os.PathLike[str],
    mesh: Mesh | None = None,
    axis: Axis | None = None,
    *,
    example: Tree = None,
    cut: bool = True,
    episode_length: int | None = None,
) -> tuple["checkpoint.LoadedBuffer | Any", State]:
    """Return the buffer and the state that `save` wrote, with the leading axes that it had.

    Args:
        path: As given to `save`.
        mesh: The devices over which the first axis is split: one for each of its entries, or as many as at the
            save. If the mesh's axes instead match several leading axes, each splits its own. Each shard goes
            straight to its device. Without a mesh, all go onto the default device, as for `vmap`.
        axis: As for `init`.
        example: As for `replaybank.jax.load`.
        cut: As for `replaybank.jax.load`.
        episode_length: As for `replaybank.jax.load`.

    Raises:
        ValueError: The checkpoint is damaged, or `axis` has a number of devices that does not fit it.
    """
    if mesh is None and axis is not None:
        raise ValueError(f"mesh: expected one that has the axis {axis!r}, got None.")
    with shards.opened(path) as saved, _no_mesh():
        arranged = shards.arrangement(path)
        grid = np.array(saved, object).reshape(arranged.shape)
        loader = _Loader(example=example, cut=cut, episode_length=episode_length)
        if mesh is None:
            state = loader.block(grid, None)
            return loader.buffer, state
        sharding = _placement(mesh, axis, arranged, path)
        places = sharding.devices_indices_map(grid.shape)
        blocks = [loader.block(grid[index], device) for device, index in places.items()]

    def join(*parts: Array) -> Array:
        shape = grid.shape + parts[0].shape[grid.ndim :]
        return jax.make_array_from_single_device_arrays(shape, sharding, list(parts))

    return loader.buffer, jax.tree.map(join, *blocks)


class _Loader:
    """Loads shards, and checks that all are of the first one's buffer."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self.buffer: Any = None
        self._format: Format | None = None

    def block(self, folders: np.ndarray, device: Any) -> State:
        """Stack an array of shards on a device. They load in turn, so the extra memory is that of one shard."""
        with nullcontext() if device is None else jax.default_device(device):
            start = _add_axes_in_place if folders.size == 1 else _repeat
            block = start(self._shard(folders.item(0), device), folders.shape)
            for index in list(np.ndindex(folders.shape))[1:]:
                block = _put_in_block(block, index, self._shard(folders.item(index), device))
        return block

    def _shard(self, folder: Path, device: Any) -> State:
        buffer, state = checkpoint.load(folder, **self._options)
        if self.buffer is None:
            self.buffer, self._format = buffer, state.format
        if buffer != self.buffer or state.format != self._format:
            raise CheckpointError(
                f"{folder}: expected a shard of {self.buffer!r} with its fields, got another. If they differ in "
                "episode_length, give one that all shards fit."
            )
        return jax.device_put(state, device, may_alias=True)


def folders(path: str | os.PathLike[str]) -> list[Path]:
    """Return the folder of each saved shard: a checkpoint that any runtime loads. The next save moves them."""
    return shards.folders(path)
