"""The device engine's operations in NumPy, for `eager_cpu`. `device.backend.Backend` says what each must do."""

import builtins
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from replaybank.core.ids import NULL, env_shift
from replaybank.device.backend import NOWHERE, Carry, Tables
from replaybank.torch.backend import TorchBackend, TurnByTurn
from replaybank.torch.cpu_loops import choose_children, take_rows
from replaybank.torch.packing import Packing

_MANY_BYTES = 1 << 18
"""From this size on, rows are worth a look at which of them need be written."""


class NumpyPacking(Packing):
    """`Packing`, for fields that are all kept in their own dtypes."""

    def read(self, xp: Any, tables: Tables, numbers: Sequence[int], index: Any, runs: bool) -> list[Any]:
        return [xp.take(tables[number], index) for number in numbers]

    def write(self, xp: Any, tables: Tables, index: Any, arrays: dict[int, Any]) -> Tables:
        for number, array in arrays.items():
            xp.put(tables[number], index, array)
        return tables


class NumpyBackend(TurnByTurn):
    """Gives what `TorchBackend` gives. It sees values without waiting, so it alone takes the engine's shortcuts."""

    int, flags = np.int64, np.uint8
    uint8, int32, float32, bool = np.uint8, np.int32, np.float32, np.bool_
    fan, spare = TorchBackend.fan, TorchBackend.spare

    minimum, maximum, exp, expm1, log, log1p = np.minimum, np.maximum, np.exp, np.expm1, np.log, np.log1p
    where, zeros, full = staticmethod(np.where), staticmethod(np.zeros), staticmethod(np.full)
    concatenate, broadcast_to = staticmethod(np.concatenate), staticmethod(np.broadcast_to)
    ids_after = count_on = np.add
    divide = np.floor_divide

    def constant(self, value: Any) -> Any:
        return value

    def arange(self, stop: Any, dtype: Any = np.int64) -> np.ndarray:
        return np.arange(stop, dtype=dtype)

    def integers(self, values: tuple[Any, ...]) -> np.ndarray:
        return np.array(values, np.int64)

    def count_all(self, counts: np.ndarray) -> np.ndarray:
        return counts.sum()

    def astype(self, array: np.ndarray, dtype: Any) -> np.ndarray:
        return array.astype(dtype)

    def repeat(self, array: np.ndarray, count: Any, axis: Any) -> np.ndarray:
        return array.repeat(count, axis)

    def cumsum(self, array: np.ndarray, axis: Any = 0, dtype: Any = None) -> np.ndarray:
        if array.size < 64 * array.shape[axis] ** 2:
            return array.cumsum(axis, dtype)
        # NumPy would make a call for each of the many short lines.
        sums = array.astype(dtype or array.dtype)
        for before, line in itertools.pairwise(sums.swapaxes(0, axis)):
            line += before
        return sums

    def cummax(self, array: np.ndarray) -> np.ndarray:
        return np.maximum.accumulate(array)

    def sort(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order = vector.argsort(kind="stable")
        return vector[order], order

    def advance(self, position: np.ndarray, distance: Any, period: Any) -> np.ndarray:
        return _wrapped(position + distance, period)

    def retreat(self, position: np.ndarray, distance: Any, period: Any) -> np.ndarray:
        return _wrapped(position - distance, period)

    def add_up_to(self, count: np.ndarray, more: Any, most: Any) -> np.ndarray:
        return np.minimum(count + more, most)

    def pack_flags(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first + second * np.uint8(2)

    def ids_at(self, next_ids: np.ndarray, env: np.ndarray, age: np.ndarray, ok: Any) -> np.ndarray:
        ids = np.where(ok, (next_ids - 1).take(env) - age, NULL)
        return np.ascontiguousarray(ids)[..., None].view(np.int32)

    def ages_of(self, next_ids: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids, envs = np.ascontiguousarray(words).view(np.int64)[:, 0], len(next_ids)
        env = np.minimum(np.maximum(ids >> env_shift(envs), 0), envs - 1)
        return env, (next_ids - 1).take(env) - ids

    def pick(self, vector: np.ndarray, index: np.ndarray) -> np.ndarray:
        return vector.take(index)

    def take(self, table: np.ndarray, index: np.ndarray) -> np.ndarray:
        return take_rows(table, index, torch.get_num_threads())

    def put(self, table: np.ndarray, index: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if rows.nbytes >= _MANY_BYTES and 2 * np.count_nonzero(wanted := index != NOWHERE) < index.size:
            index, rows = index[wanted], rows[wanted]
        self.deferred.append((operator.setitem, table, index, rows))
        return table

    def erase(self, tables: Tables) -> Tables:
        self.deferred += [(np.ndarray.fill, table, 0) for table in tables]
        return tables

    def copy_later(self, pairs: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self.deferred += [(operator.setitem, target, ..., source) for target, source in pairs]

    def set_at(self, array: np.ndarray, index: tuple[np.ndarray, ...], values: np.ndarray) -> np.ndarray:
        array[index] = values
        return array

    def set_largest(self, vector: np.ndarray, index: np.ndarray, values: np.ndarray) -> np.ndarray:
        vector[index] = values
        np.maximum.at(vector, index, values)
        return vector

    def same_bits(self, one: np.ndarray, other: np.ndarray, axes: Any) -> np.ndarray:
        if one.dtype.kind == "f":
            bits = np.int32 if one.itemsize == 4 else np.int64
            one, other = one.view(bits), other.view(bits)
        return np.logical_and.reduce(one == other, tuple(range(axes, one.ndim)))

    def search(self, totals: np.ndarray, values: np.ndarray) -> np.ndarray:
        return totals[:-1].searchsorted(values, "right")

    def choose_child(self, level: np.ndarray, node: np.ndarray | None, share: np.ndarray) -> np.ndarray:
        return choose_children(level if node is None else take_rows(level, node), share)

    def surely(self, flags: np.ndarray) -> builtins.bool:
        return np.count_nonzero(flags) == flags.size

    def shortcut(
        self,
        applies: Callable[[], np.ndarray],
        quick: Callable[..., Carry],
        general: Callable[..., Carry],
        *operands: Any,
    ) -> Carry:
        return (quick if self.surely(applies()) else general)(*operands)

    def can_loop(self) -> builtins.bool:
        return True


def _wrapped(positions: np.ndarray, period: int) -> np.ndarray:
    # NumPy vectorises a division by one number, but not a remainder.
    return positions % period if positions.size < 1024 else positions - positions // period * period
