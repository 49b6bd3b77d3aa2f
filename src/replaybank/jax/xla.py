"""Tricks that steer XLA, mostly on a CPU: what it computes once, in which order, and on how many threads.

None changes a result: `make test-plain` runs the tests with all of them switched off. Each says what goes wrong
without it. The figures are CPU time with JAX 0.10.2, in the loops of `python -m benchmarks.xla_tricks`. A trick that
buys under a tenth in all of those is to be deleted.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from replaybank.core.records import Array

Values = TypeVar("Values")

TRICKS = ("order", "once", "threefry", "runs", "prefetch", "maximum", "one_thread", "launches")
SWITCHED_OFF: set[str] = set()
"""For tests and measurements. Change it before anything is compiled."""


def using(trick: str) -> bool:
    return trick not in SWITCHED_OFF


def on_cpu(
    trick: str, special: Callable[..., Values], general: Callable[..., Values], *operands: Any
) -> Values:
    """Call `special` in a program that is compiled for a CPU, whatever JAX's default device is. Else call `general`."""
    if not using(trick):
        return general(*operands)
    return lax.platform_dependent(*operands, cpu=special, default=general)


def _unchanged(array: Array, *_: Any) -> Array:
    return array


# "order": XLA copies a whole table before a write, in every turn of a loop, unless the write depends on every
# earlier read of it. `tests/buffers/test_jax_memory.py` sees those copies in the compiled program's memory. So a
# read gives a token, and the indices of the next write are made to depend on it.


def with_token(array: Array) -> tuple[Array, Array | None]:
    """Return `array` unchanged, and a scalar that is ready only once all of `array` is."""
    if not using("order") or not array.size:
        return array, None
    array = on_cpu("order", _through_scatter, lax.optimization_barrier, array)
    return array, _corner(array)


def _corner(array: Array) -> Array:
    return (array[(0,) * array.ndim] != 0).astype(jnp.int32)


def after(array: Array, token: Array | None) -> Array:
    """Return int32 `array` unchanged, but computed only after the token."""
    return array if token is None else on_cpu("order", _through_scatter, _plus_nothing, array, token)


def _plus_nothing(array: Array, token: Array) -> Array:
    # The barrier hides from XLA that this adds zero. It is itself gone by the time that copies are placed.
    return array + token * lax.optimization_barrier(jnp.zeros((), jnp.int32))


def after_all(array: Array, earlier: list[Array]) -> Array:
    """Like `after`, for any arrays. It does nothing where `array` would come to vary along a mapped axis."""
    corners = (_corner(leaf) for leaf in earlier if leaf.size)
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


def once(array: Array) -> Array:
    """Return an array unchanged, but computed once and kept in memory.

    On a CPU, XLA fuses the arithmetic behind an index into each gather, and repeats it for every word gathered. An add
    and a draw then take four times as long. `optimization_barrier` does not help, as XLA drops it before it fuses.
    """
    return on_cpu("once", _through_scatter, _unchanged, array)


def _through_scatter(array: Array, value: Array = None) -> Array:
    """Pass an array through a scatter, which XLA never fuses. Its indices are out of range, so it writes nothing."""
    if array.size < 2:
        return array
    # Two indices, because XLA rewrites a scatter with one as an update that it can fuse. They descend, as do the
    # values, because XLA makes a constant of equal or counting elements anew in each turn of a loop.
    two = np.array([1, 0], np.uint32)
    values = two.astype(array.dtype) if value is None else jnp.full(2, value, array.dtype)
    # The array keeps its shape: flattened, whatever computes it would pay a division for each element.
    return array.at[tuple(length + two for length in array.shape)].set(values, mode="drop")


def all_equal(one: Array, other: Array, axes: tuple[int, ...]) -> Array:
    """Compare unsigned words along some axes.

    "maximum": over a whole image, XLA on a CPU takes a maximum much sooner than it reduces booleans. With booleans,
    adding 8 Atari steps and drawing 32 takes a quarter longer.
    """

    def plain(one: Array, other: Array) -> Array:
        return (one == other).all(axes)

    if one.shape[-1] < 1024:
        return plain(one, other)
    return on_cpu("maximum", lambda one, other: (one ^ other).max(axes) == 0, plain, one, other)


def _unless_mapped(
    trick: str, special: Callable[..., Any], general: Callable[..., Any], *operands: Any
) -> Any:
    """Like `on_cpu`, but under `vmap` call `general`. Neither function may close over a tracer."""
    function = custom_vmap(lambda *operands: on_cpu(trick, special, general, *operands))

    @function.def_vmap
    def _(size: int, mapped: Any, *operands: Any) -> tuple[Any, Any]:
        result = jax.vmap(general, _axes(mapped))(*operands)
        return result, jax.tree.map(lambda _: True, result)

    return function(*operands)


def gather(table: Array, index: Array, columns: slice = slice(None), runs: bool = False) -> Array:
    """Return `table[index, columns]`. `runs` says that each line of a `[batch, length]` index mostly counts up."""
    index = once(index.astype(jnp.uint32))
    # In a small table too many runs wrap around a ring. In a huge one the positions of words overflow.
    if runs and using("runs") and index.size and 1 << 18 <= table.size < 1 << 31:
        return _gather_runs(table, index)[..., columns]
    words = range(table.shape[1])[columns] if table.ndim == 2 else range(0)

    def plain(table: Array, index: Array) -> Array:
        return _take(table, (index, columns)[: table.ndim])

    def prefetched(table: Array, index: Array) -> Array:
        lines = np.array([*words[:: 64 // table.dtype.itemsize], words[-1]], np.uint32)
        touched = once(_take(table, (index.reshape(1, -1), lines[:, None])))
        return plain(table, _through_scatter(index, _corner(touched)))

    # "prefetch": XLA copies a row of 24 to 72 words one by one, in code so long that the CPU waits for the memory of
    # one row at a time. So a word of each cache line is read first, or a draw of 16 leaves takes half as long again.
    if 24 <= len(words) <= 72 and table.dtype.itemsize >= 4 and table.nbytes >= 2 << 20 and index.size:
        return on_cpu("prefetch", prefetched, plain, table, index)
    return plain(table, index)


def _take(table: Array, index: tuple[Any, ...]) -> Array:
    """Return `table[index]`. A result of up to 64 KiB is gathered by one thread."""
    rows = table.at[index].get(mode="promise_in_bounds")
    # XLA shares out an operation among its threads if the operands have 512 KiB.
    if 0 < rows.nbytes <= 64 << 10 and table.nbytes >= 512 << 10:
        return _unless_mapped("one_thread", _on_one_thread, _unchanged, rows, index[0])
    return rows


def _gather_runs(table: Array, index: Array) -> Array:
    """Copy each window in one piece, unless one wraps. Row by row, an add and 16 windows take a quarter longer."""
    (batch, length), width = index.shape, table.shape[1]

    def whole(table: Array, index: Array) -> Array:
        starts, axes = once(index[:, :1] * np.uint32(width)), lax.GatherDimensionNumbers((1,), (), (0,))
        words = lax.gather(table.reshape(-1), starts, axes, (length * width,), mode="promise_in_bounds")
        # Reshaped only once they are in memory, or XLA would copy them row by row after all.
        return once(words).reshape(batch, length, width)

    def by_rows(table: Array, index: Array) -> Array:
        return table.at[index].get(mode="promise_in_bounds")

    def branch(table: Array, index: Array) -> Array:
        unbroken = (index[:, -1] - index[:, 0] == length - 1) & (index[:, -1] < len(table) - 1)
        return lax.cond(unbroken.all(), whole, by_rows, table, index)

    # On a CPU only, since an accelerator would wait for the condition to reach the host.
    return _unless_mapped("runs", branch, by_rows, table, index)


def _on_one_thread(rows: Array, index: Array) -> Array:
    """Return gathered rows unchanged, and have one thread gather them.

    XLA judges a gather by the size of its table, and so wakes other threads for a few rows, which adds a quarter to an
    add and a draw of 32. It never splits an update in place, and fuses the gather into one.
    """
    flat = rows.reshape(-1, rows.shape[-1])
    # XLA would simplify the update away, but for the spare row, its unequal elements and a start that it cannot
    # tell is 0.
    room = np.zeros((len(flat) + 1, flat.shape[1]), flat.dtype)
    room[-1, 0] = 1
    start = index[(0,) * index.ndim] >> 31
    # On a mesh with explicit axes both operands must be on it, and a constant is not.
    room = room + jnp.zeros_like(flat[0, 0])
    return _through_scatter(lax.dynamic_update_slice_in_dim(room, flat, start, 0))[:-1].reshape(rows.shape)
