"""Fewer kernels on a GPU, where launching one takes longer than the work of a small add or draw.

This is the trick "launches" of `xla`. `make test-xla-gpu` counts the kernels.
"""

from collections.abc import Callable
from typing import Any, Final

import jax.numpy as jnp
from jax import lax

from replaybank.core.records import Array
from replaybank.jax import xla

SMALL: Final = 1 << 16
"""Up to this many elements, extra arithmetic for each costs less than another kernel."""

Piece = tuple[Array, Array, Array]
"""A write to a table: the numbers of its rows, those of its columns, and the words, which all broadcast together."""


def _on_gpu(special: Callable[..., Array], general: Callable[..., Array], *operands: Any) -> Array:
    if not xla.using("launches"):
        return general(*operands)
    return lax.platform_dependent(*operands, cuda=special, rocm=special, default=general)


def running_sum(vector: Array) -> Array:
    """Return `cumsum(vector)` of integers. For more than 16 integers, XLA's `cumsum` takes two kernels."""

    def general(vector: Array) -> Array:
        return jnp.cumsum(vector, dtype=vector.dtype)

    def by_triangle(vector: Array) -> Array:
        return jnp.where(jnp.tri(len(vector), dtype=bool), vector, 0).sum(axis=1, dtype=vector.dtype)

    is_small = len(vector) > 16 and len(vector) ** 2 <= SMALL
    return _on_gpu(by_triangle, general, vector) if is_small else general(vector)


class JointScatters:
    """Joins the scatters into each table. They must not overlap, since a joint scatter has no order."""

    def __init__(self) -> None:
        # Maps the `id` of a written table to that table (to keep it alive), the table before any write, and the writes.
        self._written: dict[int, tuple[Array, Array, list[Piece]]] = {}

    def join(self, before: Array, after: Array, index: Array, rows: Array, start: int) -> Array:
        """Return a table equal to `after`, which is `before` with `rows` written from column `start` on."""
        _, first, pieces = self._written.get(id(before), (None, before, []))
        pieces = [*pieces, (index[..., None], start + jnp.arange(rows.shape[-1], dtype=index.dtype), rows)]
        if len(pieces) > 1 and sum(words.size for *_, words in pieces) <= SMALL:
            # XLA drops the scatters that the chosen way leaves unused.
            after = _on_gpu(_word_by_word, lambda after, *_: after, after, first, pieces)
        self._written[id(after)] = after, first, pieces
        return after


def _word_by_word(after: Array, table: Array, pieces: list[Piece]) -> Array:
    flat = [[part.reshape(-1) for part in jnp.broadcast_arrays(*piece)] for piece in pieces]
    rows, columns, words = map(jnp.concatenate, zip(*flat, strict=True))
    return table.at[rows, columns].set(words, mode="drop")
