"""Checking a compiled form against the plain call, on the user's own data. The plain call's effect is what stays."""

from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from replaybank.core.records import NAMESPACE
from replaybank.device.store.format import Store
from replaybank.torch.changes import Changes, writes_of

_COMPUTED = ("reward", "discount", "weight")  # The fields of a record that compiled code may round otherwise.


class Mismatch(Exception):
    """A form did not do what the plain call does."""

    def __init__(self, what: str) -> None:
        super().__init__(f"its {what} differed from those of the plain call.")


class Read:
    """Does a read plainly, and can then repeat it with a form."""

    def __init__(self, counter: Tensor, plain: Callable[[], Any]) -> None:
        self._counter, self._before = counter, counter.clone()
        self.result = plain()

    def passes(self, form: Callable[[list[Any]], Any], given: list[Any]) -> bool:
        """Return False if the form left this call to the plain one, so that nothing was seen."""
        after = self._counter.clone()
        try:
            self._counter.copy_(self._before)
            if (got := form(given)) is None:
                return False
            if not torch.equal(self._counter, after):
                raise Mismatch("random numbers")
        finally:
            self._counter.copy_(after)
        paths, expected, _ = optree.tree_flatten_with_path(self.result, namespace=NAMESPACE)
        for path, one, other in zip(
            paths, optree.tree_leaves(got, namespace=NAMESPACE), expected, strict=True
        ):
            if not _same(one, other) and not (path and path[0] in _COMPUTED and _close(one, other)):
                raise Mismatch("results")
        return True


class Write:
    """Works out what a plain call writes. That is left `unfinished`, so that a form can write first."""

    result = None

    def __init__(self, store: Store, changes: Changes, function: Callable[..., None], args: Any) -> None:
        self._changes, self._priorities = changes, store.priorities
        self._at_once = [*store.levels, store.priorities] if store.levels else []
        self._before = [tensor.clone() for tensor in self._at_once]
        changes.mark_sampler(store)
        # The form changes the counters that these writes read, so they get copies.
        writes = [
            (write, target, *optree.tree_map(torch.clone, sources))
            for write, target, *sources in writes_of(store, function, *args)
        ]
        changes.unfinished = [(Tensor.copy_, tensor, tensor.clone()) for tensor in self._at_once] + writes

    def passes(self, form: Callable[[list[Any]], Any], given: list[Any]) -> bool:
        plain = list(self._changes.unfinished)
        for tensor, before in zip(self._at_once, self._before, strict=True):
            tensor.copy_(before)
        for write, *args in form(given):
            write(*args)
        got = _written(plain, self._priorities)
        self._changes.finish()
        if not all(map(_same, got, _written(plain, self._priorities))):
            raise Mismatch("writes")
        return True


def _written(writes: list[tuple[Any, ...]], priorities: Tensor | None) -> list[Tensor]:
    """Copy what now lies where these writes go."""
    found = []
    for write, target, *sources in writes:
        if write is Tensor.index_put_:
            rows = sources[0][0] % len(target)
            found.append(target[rows[rows < len(target) - 1]])  # The last row takes what is not to be stored.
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
