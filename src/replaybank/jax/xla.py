"""Steering XLA."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from replaybank.core.records import Array

Values = TypeVar("Values")

SWITCHED_OFF: set[str] = set()

SPLIT_BYTES = 512 << 10
_one_thread_bytes = ContextVar("one_thread_bytes", default=12 << 10)


def using(trick: str) -> bool:
    return trick not in SWITCHED_OFF


def _on_cpu(trick: str) -> bool:
    return using(trick) and jax.default_backend() == "cpu"


def once(values: Values, site: str) -> Values:
    return jax.tree.map(_through_scatter, values) if _on_cpu("once") and using(site) else values


def with_token(array: Array) -> tuple[Array, Array | None]:
    if not using("order") or not array.size:
        return array, None
    if jax.default_backend() == "cpu":
        array = _through_scatter(array)
        return array, array[(0,) * array.ndim]
    # The barrier is gone by the time that copies are placed. It hides that the token is zero.
    array, zero = lax.optimization_barrier((array, jnp.zeros((), jnp.int32)))
    return array, zero * (array[(0,) * array.ndim] != 0)


def after(array: Array, token: Array | None) -> Array:
    if token is None:
        return array
    return _through_scatter(array, token) if jax.default_backend() == "cpu" else array + token


def cumsum(array: Array, axis: int) -> Array:
    if array.ndim == 1 and len(array) <= 128 and using("tri"):
        return np.tri(len(array), dtype=array.dtype) @ array
    return jnp.cumsum(array, axis, array.dtype)


def all_equal(one: Array, other: Array, axes: tuple[int, ...]) -> Array:
    return (one ^ other).max(axis=axes, initial=0) == 0 if using("max") else (one == other).all(axes)


def random_words(key: Array, number: int, count: int) -> Array:
    seed = jax.random.key_data(key)
    if seed.shape != (2,) or not using("threefry"):
        return once(jax.random.bits(jax.random.fold_in(key, number), (count,), jnp.uint32), "words")
    schedule = seed[0], seed[1], seed[0] ^ seed[1] ^ 0x1BD11BDA
    one, other = np.uint32(number) + schedule[0], jnp.arange(count, dtype=jnp.uint32) + schedule[1]
    for turn in range(1, 6):
        for bits in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            one = one + other
            other = one ^ (other << bits | other >> 32 - bits)
        one, other = one + schedule[turn % 3], other + schedule[(turn + 1) % 3] + turn
    return once(one ^ other, "words")


def gather(table: Array, index: Array, columns: slice = slice(None), runs: bool = False) -> Array:
    index = once(index.astype(jnp.uint32), "index")
    if runs and using("runs") and index.size and 1 << 18 <= table.size < 1 << 31:
        return _gather_runs(table, index)[..., columns]
    rows = table.at[(index, columns)[: table.ndim]].get(mode="promise_in_bounds")
    return one_thread(rows, table, index) if using("one_thread") else rows


def _gather_runs(table: Array, index: Array) -> Array:
    (batch, length), width = index.shape, table.shape[1]

    def whole(table: Array, index: Array) -> Array:
        starts, axes = (
            once(index[:, :1] * np.uint32(width), "runs"),
            lax.GatherDimensionNumbers((1,), (), (0,)),
        )
        words = lax.gather(table.reshape(-1), starts, axes, (length * width,), mode="promise_in_bounds")
        # Reshaped only once they are in memory, or XLA would copy them row by row after all.
        return once(words, "runs").reshape(batch, length, width)

    def by_rows(table: Array, index: Array) -> Array:
        return table.at[index].get(mode="promise_in_bounds")

    unbroken = (index[:, -1] - index[:, 0] == length - 1) & (index[:, -1] < len(table) - 1)
    return _branch(unbroken.all(), whole, by_rows, table, index)


def after_all(array: Array, earlier: list[Array]) -> Array:
    """Like `after`, for several arrays. It does nothing where `array` would come to vary along a mapped axis."""
    corners = ((leaf[(0,) * leaf.ndim] != 0).astype(jnp.int32) for leaf in earlier if leaf.size)
    if not using("order"):
        return array
    result = _unless_shared(after)(array, sum(corners, jnp.int32(0)))
    # Under shard_map the type says what an array varies along.
    return result if jax.typeof(result) == jax.typeof(array) else array


def _unless_shared(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap a function that returns its first argument, so that a `vmap` which does not map that one skips it."""
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, mapped: list[bool], array: Array, token: Array) -> tuple[Array, bool]:
        if not mapped[0]:
            return array, False
        return _unless_shared(jax.vmap(function, _axes(mapped)))(array, token), True

    return wrapped


def _axes(mapped: Any) -> tuple[Any, ...]:
    return tuple(jax.tree.map(lambda flag: 0 if flag else None, mapped))


def _on_cpu_unmapped(special: Callable[..., Array], general: Callable[..., Array], *operands: Array) -> Array:
    """Call `special`, but on an accelerator or under `vmap` call `general`. Neither may close over a tracer."""
    if jax.default_backend() != "cpu":
        return general(*operands)
    function = custom_vmap(special)

    @function.def_vmap
    def _(size: int, mapped: Any, *operands: Any) -> tuple[Any, Any]:
        result = jax.vmap(general, _axes(mapped))(*operands)
        return result, jax.tree.map(lambda _: True, result)

    return function(*operands)


def shortcut(
    applies: Callable[[], Array], quick: Callable[..., Values], general: Callable[..., Values], *operands: Any
) -> Values:
    if not _on_cpu("shortcut") or not using(general.__name__):
        return general(*operands)

    def varying(*operands: Any) -> Values:
        # Under shard_map both branches must vary along the same axes, so this one uses every operand too.
        corners = [
            leaf[(0,) * leaf.ndim].astype(jnp.int32) for leaf in jax.tree.leaves(operands) if leaf.size
        ]
        return jax.tree.map(lambda result: result + 0 * sum(corners), quick(*operands))

    return _branch(applies().all(), varying, general, *jax.tree.map(jnp.asarray, operands))


def _branch(
    applies: Array, quick: Callable[..., Array], general: Callable[..., Array], *operands: Array
) -> Array:
    """Return `general(*operands)`, for which `quick` may stand in if it `applies`.

    Only a CPU branches. An accelerator would wait for the condition to reach the host, and `vmap` would run both.
    """
    return _on_cpu_unmapped(
        lambda applies, *operands: lax.cond(applies, quick, general, *operands),
        lambda applies, *operands: general(*operands),
        applies,
        *operands,
    )


def one_thread(rows: Array, table: Array, index: Array) -> Array:
    """Return `rows`, which were gathered from `table` at `index`, unchanged. If they are few, one thread does that.

    On a CPU, XLA judges a gather by the size of its table, and so wakes other threads for a few rows. It never
    splits an update in place, and fuses the gather into one.
    """
    if not 0 < rows.nbytes <= _one_thread_bytes.get() or table.nbytes < SPLIT_BYTES:
        return rows
    return _on_cpu_unmapped(_through_update, lambda rows, index: rows, rows, index)


@contextmanager
def threads_asleep() -> Iterator[None]:
    """Trace for a program so short that XLA's other threads would first have to wake."""
    token = _one_thread_bytes.set(64 << 10)
    try:
        yield
    finally:
        _one_thread_bytes.reset(token)


def _through_update(rows: Array, index: Array) -> Array:
    flat = rows.reshape(-1, rows.shape[-1])
    # XLA would simplify the update away, but for the spare row, its unequal elements and a start that it cannot
    # tell is 0.
    room = np.zeros((len(flat) + 1, flat.shape[1]), flat.dtype)
    room[-1, 0] = 1
    start = index[(0,) * index.ndim] >> 31
    # On a mesh with explicit axes both operands must be on it, and a constant is not.
    room = room + jnp.zeros_like(flat[0, 0])
    return _through_scatter(lax.dynamic_update_slice_in_dim(room, flat, start, 0))[:-1].reshape(rows.shape)


def _through_scatter(array: Array, value: Array = None) -> Array:
    if array.size < 2:
        return array
    # Two indices, because XLA rewrites a scatter with one as an update that it can fuse. They descend, as do the
    # values, because XLA makes a constant of equal or counting elements anew in each turn of a loop.
    two = np.array([1, 0], np.uint32)
    values = two.astype(array.dtype) if value is None else jnp.full(2, value, array.dtype)
    # The array keeps its shape: flattened, whatever computes it would pay a division for each element.
    return array.at[tuple(length + two for length in array.shape)].set(values, mode="drop")
