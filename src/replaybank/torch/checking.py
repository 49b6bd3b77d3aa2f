"""Checking a compiled form against the plain call, on the user's own data. A check leaves the buffer as it was."""

import operator
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from replaybank.core.records import NAMESPACE
from replaybank.device.store.format import Store
from replaybank.torch.changes import Changes, Write, writes_of

# The fields of a record that compiled code may round differently.
_COMPUTED = ("reward", "discount", "weight")


class Mismatch(Exception):
    """A form did not do what the plain call does."""

    def __init__(self, what: str) -> None:
        super().__init__(f"its {what} differed from those of the plain call.")


def check_read(counter: Tensor, plain: Callable[[], Any], form: Callable[[], Any]) -> bool:
    """Raise `Mismatch` if the two calls differ. Return False if the form gave no result to compare."""
    result, count = _without_drawing(counter, form)
    if result is None:
        return False
    plain_result, plain_count = _without_drawing(counter, plain)
    if not torch.equal(count, plain_count):
        raise Mismatch("random numbers")
    paths, expected, _ = optree.tree_flatten_with_path(plain_result, namespace=NAMESPACE)
    for path, got, like in zip(paths, optree.tree_leaves(result, namespace=NAMESPACE), expected, strict=True):
        if not _same(got, like) and not (path and path[0] in _COMPUTED and _close(got, like)):
            raise Mismatch("results")
    return True


def _without_drawing(counter: Tensor, call: Callable[[], Any]) -> tuple[Any, Tensor]:
    """Return a call's result and the random counter after it, and set the counter back."""
    before = counter.clone()
    try:
        return call(), counter.clone()
    finally:
        counter.copy_(before)


def check_write(
    store: Store, changes: Changes, plain: tuple[Any, ...], form: Callable[[], list[Write]]
) -> None:
    """Raise `Mismatch` if the form writes other values than `plain`, a function of the engine and its arguments."""
    outcomes = []

    def plan() -> list[Write]:
        # The engine does not defer its writes to a sum tree, so the whole tree is saved first.
        tree = [*store.levels, store.priorities[:-1]] if store.levels else []
        changes.unfinished = undo = [(Tensor.copy_, tensor, tensor.clone()) for tensor in tree]
        writes = writes_of(store, *plain)
        undo[:0] = _saved(writes)
        for planned in lambda: writes, form:
            _do(planned())
            outcomes.append([values for *_, values in _saved(undo)])
            _do(undo)
        return []

    changes.make(store, plan)
    if not all(map(_same, *outcomes)):
        raise Mismatch("writes")


def _saved(writes: list[Write]) -> list[Write]:
    """Return writes that would restore, as they are now, the rows and tensors that these writes change."""
    saved: list[Write] = []
    for write, target, *sources in writes:
        if write in (Tensor.index_put_, operator.setitem):
            table, (index,) = torch.as_tensor(target), sources[0]
            rows = torch.as_tensor(index) % len(table)
            rows = rows[rows < len(table) - 1]  # Masked-out steps go to the last row, which is never read.
            saved.append((Tensor.index_put_, table, (rows,), table[rows]))
        else:
            saved.append((Tensor.copy_, target, target.clone()))
    return saved


def _do(writes: list[Write]) -> None:
    for write, *operands in writes:
        write(*operands)


def _same(one: Tensor, other: Tensor) -> bool:
    bits = [tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in (one, other)]
    return (one.shape, one.dtype) == (other.shape, other.dtype) and torch.equal(*bits)


def _close(one: Tensor, other: Tensor) -> bool:
    # A sum of rewards can cancel, and then its error is small only beside the batch's other values.
    scale = float(other.nan_to_num(0, 0, 0).abs().max())
    return one.shape == other.shape and torch.allclose(one, other, 1e-4, 1e-5 * scale, equal_nan=True)
