"""Packing fields into tables of unsigned words, so that a row is one gather or scatter and compares bitwise.

Saved states hold these tables, so which field lies where must never change.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from replaybank.core.leaves import BOOL, INT32, Field, Shape
from replaybank.core.records import Array
from replaybank.device.backend import Tables
from replaybank.jax import xla
from replaybank.jax.backend import JaxBackend

OWN_TABLE_BYTES = 1024
"""A field this large gains nothing from sharing a row, and would be copied once more to pack it."""


class Spot(NamedTuple):
    """Where a field lies."""

    table: int
    start: int
    stop: int


def _word(field: Field) -> tuple[np.dtype, int]:
    """Return the type of word that a field is kept in, and how many it takes."""
    halves = 2 if field.dtype.kind == "c" else 1
    size = field.dtype.itemsize // halves
    # A lone flag or small integer is widened, to spare it a table of its own.
    return np.dtype(f"u{max(size, 4) if field.size == 1 else size}"), field.size * halves


class Packing:
    """See `device.backend.Packing`.

    Attributes:
        updatable: The numbers of the fields that `update` takes as its `values`.
    """

    INDEX: ClassVar[np.dtype] = INT32
    FLAGS: ClassVar[np.dtype] = INT32

    def __init__(self, fields: Sequence[Field], groups: Sequence[Any]) -> None:
        self.fields = tuple(fields)
        self.updatable: set[int] = set()
        self.spots: list[Spot] = []
        self.words: list[np.dtype] = []
        self.widths: list[int] = []
        self.groups: list[Any] = []
        tables: dict[Any, int] = {}
        for number, (field, group) in enumerate(zip(fields, groups, strict=True)):
            word, width = _word(field)
            table = tables.setdefault(
                number if field.nbytes >= OWN_TABLE_BYTES else (word, group), len(tables)
            )
            if table == len(self.words):
                self.words.append(word)
                self.widths.append(0)
                self.groups.append(group)
            self.spots.append(Spot(table, self.widths[table], self.widths[table] + width))
            self.widths[table] += width

    def tables(self, xp: JaxBackend, rows: int) -> Tables:
        return tuple(self.blank_rows(xp, table, (rows + 1,)) for table in range(len(self.words)))

    def blank_rows(self, xp: JaxBackend, table: int, lead: Shape) -> Array:
        return jnp.zeros((*lead, self.widths[table]), self.words[table])

    def encode(self, number: int, array: Array) -> Array:
        """Turn `[..., *field.shape]` into `[..., words]`."""
        field = self.fields[number]
        word, width = _word(field)
        lead = array.shape[: array.ndim - len(field.shape)]
        if field.dtype.kind == "c":
            array = jnp.stack([array.real, array.imag], axis=-1)
        if field.dtype != BOOL:
            array = lax.bitcast_convert_type(array, np.dtype(f"u{array.dtype.itemsize}"))
        return array.astype(word).reshape(*lead, width)

    def decode(self, number: int, words: Array) -> Array:
        """Undo `encode`."""
        field = self.fields[number]
        shape: Shape = words.shape[:-1] + field.shape
        if field.dtype == BOOL:
            return (words != 0).reshape(shape)
        if field.dtype.kind == "c":
            pairs = lax.bitcast_convert_type(words, np.dtype(f"f{words.dtype.itemsize}")).reshape(*shape, 2)
            return lax.complex(pairs[..., 0], pairs[..., 1])
        return lax.bitcast_convert_type(words.astype(f"u{field.dtype.itemsize}"), field.dtype).reshape(shape)

    def pack(self, arrays: Sequence[Array]) -> list[Array]:
        pieces: list[list[Array]] = [[] for _ in self.words]
        for number, array in enumerate(arrays):
            pieces[self.spots[number].table].append(self.encode(number, array))
        return [jnp.concatenate(columns, axis=-1) for columns in pieces]

    def read(
        self, xp: JaxBackend, tables: Tables, numbers: Sequence[int], index: Array, runs: bool
    ) -> list[Array]:
        found = {}
        for table in {self.spots[number].table for number in numbers}:
            spots = {number: self.spots[number] for number in numbers if self.spots[number].table == table}
            first, last = min(spots.values()).start, max(spots.values()).stop
            words = xla.gather(tables[table], index, slice(first, last), runs)
            if self.updatable & spots.keys():
                words, token = xla.with_token(words)
                xp.reads.append(token)
            for number, (_, start, stop) in spots.items():
                found[number] = self.decode(number, words[..., start - first : stop - first])
        return [found[number] for number in numbers]

    def write(self, xp: JaxBackend, tables: Tables, index: Array, arrays: dict[int, Array]) -> Tables:
        # Fields that lie side by side are written together.
        pieces: dict[Spot, list[Array]] = {}
        for number in sorted(arrays, key=self.spots.__getitem__):
            spot, words = self.spots[number], [self.encode(number, arrays[number])]
            before = next(reversed(pieces), None)
            if before and (before.table, before.stop) == (spot.table, spot.start):
                spot, words = before._replace(stop=spot.stop), pieces.pop(before) + words
            pieces[spot] = words
        changed = list(tables)
        for (table, start, _), words in pieces.items():
            changed[table] = xp.put(changed[table], index, jnp.concatenate(words, axis=-1), start)
        return tuple(changed)
