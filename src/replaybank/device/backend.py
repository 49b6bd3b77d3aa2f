"""What the engine asks of an array library. `replaybank.jax.backend` and `replaybank.torch.backend` provide it."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Final, Protocol, TypeVar

import numpy as np

from replaybank.core.arrays import ArrayFunctions
from replaybank.core.leaves import Field, Shape
from replaybank.core.records import Array

Carry = TypeVar("Carry")
OwnBackend = TypeVar("OwnBackend", bound="Backend", contravariant=True)
Tables = tuple[Array, ...]

NOWHERE: Final = -1
"""The index of a table's row that is not to be written."""


class Packing(Protocol[OwnBackend]):
    """Says how fields lie in tables, which are arrays with a row for each step or frame.

    A table made for `rows` rows has one more, at that index, which stays zero: reading it is cheaper than masking
    the result. Fields share a table only if their `groups` are equal.
    """

    INDEX: ClassVar[np.dtype]
    """`Backend.int`, as a field's dtype."""
    FLAGS: ClassVar[np.dtype]
    """`Backend.flags`, as a field's dtype."""
    groups: list[Any]
    """The group of each table."""

    def __init__(self, fields: Sequence[Field], groups: Sequence[Any]) -> None: ...

    def tables(self, xp: OwnBackend, rows: int) -> Tables:
        """Make tables of zeros."""

    def blank_rows(self, xp: OwnBackend, table: int, lead: Shape) -> Array:
        """Make zeros like the rows of one table."""

    def pack(self, arrays: Sequence[Array]) -> list[Array]:
        """Turn an array for each field into rows for each table."""

    def read(
        self, xp: OwnBackend, tables: Tables, numbers: Sequence[int], index: Array, runs: bool
    ) -> list[Array]:
        """Gather the fields with these numbers. `runs` says that the last axis of `index` mostly counts up."""

    def write(self, xp: OwnBackend, tables: Tables, index: Array, arrays: dict[int, Array]) -> Tables:
        """Scatter fields, given by their numbers, as `Backend.put` does."""


class Random(Protocol):
    """The random numbers of one call. Each draw gives new ones."""

    def below(self, counts: Array, shape: Shape) -> Array:
        """Draw integers below `counts`, exactly evenly. 0 where a count is 0."""

    def shares(self, shape: Shape) -> Array:
        """Draw float32 numbers in [0, 1)."""

    def for_turn(self, turn: Any) -> "Random":
        """Return the numbers for one turn of `Backend.repeat_while`."""


class Backend(ArrayFunctions, Protocol):
    """Array operations, by convention named `xp`. Those without a docstring are NumPy's.

    An operation that writes returns the changed array, which may be the given one changed in place. `put` and `erase`
    may take effect only when the engine's call has returned, so no call may depend on reading what they wrote.
    """

    int: Any
    """The dtype of indices and counts."""
    flags: Any
    """The dtype of a step's flags."""
    uint8: Any
    bool: Any
    fan: Any
    """How many children a node of a sum tree has: a power of 2."""
    spare: Any
    """How many further elements a vector needs so that `set_at` can be given the index just past its data."""
    memory: Any
    """The bytes that the device has, or infinity if that is not known."""

    def zeros(self, shape: Shape, dtype: Any) -> Array: ...
    def full(self, shape: Shape, value: Any, dtype: Any) -> Array: ...
    def astype(self, array: Array, dtype: Any) -> Array: ...
    def power(self, array: Array, exponent: float) -> Array: ...

    def asarray(self, path: str, value: Any) -> Array:
        """Make an array of a NumPy array, or of what a user's function returned."""

    def integers(self, values: tuple[Any, ...]) -> Array:
        """Return Python integers as a vector of `int`, which must not be changed."""

    def sum_rows(self, level: Array) -> Array:
        """Sum each row of a sum tree's level."""

    def cummax(self, array: Array) -> Array:
        """Return the running maximum along the first axis."""

    def sort(self, vector: Array) -> tuple[Array, Array]:
        """Sort stably. Return the sorted values and where each came from."""

    # Counting. JAX counts in 32 bits, so these take care not to overflow.

    def advance(self, position: Array, distance: Any, period: Any) -> Array:
        """Return `(position + distance) % period`, for a distance of 0 or more."""

    def retreat(self, position: Array, distance: Any, period: Any) -> Array:
        """Return `(position - distance) % period`, for a distance from 0 to `period`."""

    def add_up_to(self, count: Array, more: Any, most: Any) -> Array:
        """Return `minimum(count + more, most)`."""

    def count_on(self, count: Array, more: Array) -> Array:
        """Return `count + more`, or the largest `int` if that is too much for one."""

    def count_all(self, counts: Array) -> Array:
        """Return the sum of counts, or the largest `int` if that is too much for one."""

    def divide(self, count: Array, by: Any) -> Array:
        """Return `count // by`, for numbers that are not negative."""

    def pack_flags(self, first: Array, second: Array) -> Array:
        """Return `first + 2 * second` of two boolean arrays, as `flags`."""

    # Ids have 63 bits. A backend keeps each env's next one in a form of its own, and users see two int32 words.

    def next_ids(self, words: Array) -> Any:
        """Turn `[env, 2]` words into the backend's form."""

    def ids_after(self, next_ids: Any, count: Any) -> Any:
        """Add to each env's next id."""

    def ids_at(self, next_ids: Any, env: Array, age: Array, ok: Array | None) -> Array:
        """Return the words of the ids `age + 1` before the next ones, or null ids where not `ok`."""

    def ages_of(self, next_ids: Any, words: Array) -> tuple[Array, Array]:
        """Undo `ids_at`. The env is always in range, and a null or foreign id gets an age that no step has."""

    # Gathers and scatters. Every index is in range unless said.

    def pick(self, vector: Array, index: Array) -> Array:
        """Return `vector[index]`."""

    def take(self, table: Array, index: Array) -> Array:
        """Return `table[index]`."""

    def put(self, table: Array, index: Array, rows: Array) -> Array:
        """Write rows, or a vector's elements. The indices differ, but for `NOWHERE` and a vector's spare one."""

    def erase(self, tables: Tables) -> Tables:
        """Fill tables with zeros."""

    def set_at(self, array: Array, index: tuple[Array, ...], values: Array) -> Array:
        """Write elements at once. Repeated indices have equal values, but for the spare one: see `spare`."""

    def set_largest(self, vector: Array, index: Array, values: Array) -> Array:
        """Like `set_at`, for floats. The values of a repeated index have one sign, and the farthest from 0 wins."""

    def same_bits(self, one: Array, other: Array, axes: Any) -> Array:
        """Compare a table's rows bit for bit, and keep the first `axes` axes."""

    def search(self, totals: Array, values: Array) -> Array:
        """Return for each value the first index whose running total exceeds it, or the last."""

    def choose_child(self, level: Array, node: Array | None, share: Array) -> Array:
        """Pick a column of each row `level[node]` by its mass, from a number in [0, 1). 0 if there is no mass.

        `node` is None for a level of one row.
        """

    # Control flow.

    def repeat_times(self, count: Any, step: Callable[[Carry], Carry], carry: Carry) -> Carry:
        """Apply `step` a fixed number of times, at least once."""

    def can_loop(self) -> Any:
        """Whether `repeat_while` can be used here."""

    def repeat_while(
        self, wanted: Callable[[Carry], Array], step: Callable[[Any, Carry], Carry], carry: Carry, most: Any
    ) -> Carry:
        """Apply `step(turn, carry)` while `wanted(carry)`, at most `most` times. This may wait for the device."""
