"""Checking a compiled form against the plain call, on the user's own data. Only the plain call takes effect."""

from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from replaybank.core.nesting import map_leaves
from replaybank.core.records import NAMESPACE, Array
from replaybank.device.store.format import Store
from replaybank.torch.changes import Changes, writes_of
from replaybank.torch.forms import Form, Replay

_COMPUTED = (
    "reward",
    "discount",
    "weight",
)  # The fields of a record that compiled code may round differently.


class Mismatch(Exception):
    """A form did not do what the plain call does."""

    def __init__(self, what: str) -> None:
        super().__init__(f"its {what} differed from those of the plain call.")


class Check:
    """Does one call both plainly and by a form, and marks the form as checked or raises `Mismatch`.

    Attributes:
        has_run: The plain call has taken effect.
        result: What it returned.
    """

    def __init__(self, store: Store, counter: Tensor, changes: Changes) -> None:
        self._store, self._counter, self._changes = store, counter, changes
        self.has_run = False
        self.result: Any = None

    def read(self, plain: Callable[[], Any], form: Form | Replay, given: list[Any]) -> None:
        counter, before = self._counter, self._counter.clone()
        self.result, self.has_run, after = plain(), True, counter.clone()
        try:
            counter.copy_(before)
            if (got := form(given)) is None:
                return  # The form drew nothing, so a later call must check it.
            if not torch.equal(counter, after):
                raise Mismatch("random numbers")
        finally:
            counter.copy_(after)
        paths, expected, _ = optree.tree_flatten_with_path(self.result, namespace=NAMESPACE)
        for path, one, other in zip(
            paths, optree.tree_leaves(got, namespace=NAMESPACE), expected, strict=True
        ):
            if not _same(one, other) and not (path and path[0] in _COMPUTED and _close(one, other)):
                raise Mismatch("results")
        form.is_checked = True

    def write(self, function: Callable[..., None], args: Any, form: Form | Replay, given: list[Any]) -> None:
        """Let the form write first. If it is right, the plain call's writes then change nothing."""
        store, plain, got = self._store, [], []

        def plan() -> list[tuple[Any, ...]]:
            # The engine does not defer its writes to a sum tree. So those are undone for the form, and redone after.
            at_once = [*store.levels, store.priorities] if store.levels else []
            before = [tensor.clone() for tensor in at_once]
            # The form changes the counters that these writes read, so they get copies.
            for write, target, *sources in writes_of(store, function, *args):
                plain.append((write, target, *map_leaves(torch.clone, sources)))
            plain[:0] = [(Tensor.copy_, tensor, tensor.clone()) for tensor in at_once]
            self._changes.unfinished, self.has_run = list(plain), True
            for tensor, old in zip(at_once, before, strict=True):
                tensor.copy_(old)
            for write, *operands in form(given):
                write(*operands)
            got.extend(_written(plain, store.priorities))
            return list(plain)

        self._changes.make(store, plan)
        if not all(map(_same, got, _written(plain, store.priorities))):
            raise Mismatch("writes")
        form.is_checked = True


def _written(writes: list[tuple[Any, ...]], priorities: Array) -> list[Tensor]:
    """Return copies of the rows and tensors that these writes change, as they are now."""
    found = []
    for write, target, *sources in writes:
        if write is Tensor.index_put_:
            rows = sources[0][0] % len(target)
            found.append(target[rows[rows < len(target) - 1]])  # Masked-out steps go to the last row.
        elif target is not priorities:
            found += [tensor.clone() for tensor in optree.tree_leaves(target)]
        else:
            found.append(target[:-1].clone())
    return found


def _same(one: Tensor, other: Tensor) -> bool:
    bits = [tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in (one, other)]
    return (one.shape, one.dtype) == (other.shape, other.dtype) and torch.equal(*bits)


def _close(one: Tensor, other: Tensor) -> bool:
    # A sum of rewards can cancel, and then its error is small only beside the batch's other values.
    scale = float(other.nan_to_num(0, 0, 0).abs().max())
    return one.shape == other.shape and torch.allclose(one, other, 1e-4, 1e-5 * scale, equal_nan=True)
