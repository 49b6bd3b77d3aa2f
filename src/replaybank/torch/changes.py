"""Changing a store's tensors in place, wholly or not at all.

Ctrl-C or a failed allocation can stop an eager call between any two operations. So a change has two parts. First
the engine works out what to write, and the backend only lists the writes. Then the listed writes are done. They
allocate next to nothing and can be repeated, so after an interruption the rest of the list is simply done too.
"""

import threading
from collections.abc import Callable
from typing import Any, cast

import torch

from replaybank.device.samplers.base import sampler_of
from replaybank.device.store.format import Store
from replaybank.torch.backend import TorchBackend
from replaybank.torch.storage import ARRAYS

Write = tuple[Any, ...]
"""A function that writes, followed by its arguments.

A signal handler that reads the buffer finishes the whole list, and can run inside any Python function. So a write whose
arguments are views of counters that a later write changes must be a built-in function.
"""


class Changes:
    """Makes the changes of one buffer.

    Attributes:
        unfinished: What must be done before the store is used again.
        lock: Held during a change, so that another thread can copy the buffer between changes.
    """

    def __init__(self) -> None:
        self.unfinished: list[Write] = []
        self.reset_lock()

    def reset_lock(self) -> None:
        """A forked process needs this, since another thread of its parent may have been making a change."""
        self.lock, self._is_planning = threading.RLock(), False

    def make(self, store: Store | None, plan: Callable[..., list[Write]], *args: Any) -> None:
        """Do the writes that `plan(*args)` returns. Give `store` if `plan` calls the engine."""
        with self.lock:
            if self._is_planning:
                raise RuntimeError("This write interrupted another of the same buffer. Let that one finish.")
            try:
                self._is_planning = True
                # The engine does not defer its writes to a sum tree, so an interrupted plan must rebuild the tree.
                if store is not None and store.levels:
                    self.unfinished = [(self._rebuild_sampler, store)]
                self.unfinished, self._is_planning = plan(*args), False
                self._work_off()
            except BaseException:
                self._is_planning = False
                self.finish()
                raise

    @torch.compiler.disable
    def finish(self) -> None:
        """Do what is `unfinished`, even through another Ctrl-C, which is raised afterwards."""
        with self.lock:
            try:
                # During a plan the caller is a signal handler, and the steps that it reads have not changed yet.
                if not self._is_planning:
                    self._work_off()
            except KeyboardInterrupt:
                self.finish()
                raise

    def _work_off(self) -> None:
        while unfinished := self.unfinished:
            function, *args = unfinished[0]
            function(*args)
            del unfinished[:1]  # A signal handler that reads the buffer may have emptied the list.

    def plan_last(self, store: Store, function: Callable[..., None]) -> None:
        """As the last write of a change: call a function of the engine that must see the earlier writes."""
        self.unfinished = writes_of(store, function)

    def _rebuild_sampler(self, store: Store) -> None:
        self.plan_last(store, sampler_of(store).rebuild)


def writes_of(store: Store, function: Callable[..., None], *args: Any) -> list[Write]:
    """Call a function of the engine that writes, and return the writes that are still to be done."""
    xp = cast(TorchBackend, store.xp)
    xp.deferred = []  # A call that failed may have left some.
    copies = [(torch.Tensor.copy_, *pair) for pair in replaced_arrays(store, function, *args)]
    writes, xp.deferred = xp.deferred + copies, []
    return writes


def replaced_arrays(store: Store, function: Callable[..., None], *args: Any) -> list[tuple[Any, Any]]:
    """Call the function on a copy of the store. Return each array that it replaced, with the replacement."""
    arrays = [getattr(store, name) for name in ARRAYS]
    changed, pairs = Store(store.xp, store.format, *arrays), []
    function(changed, *args)
    for name, old in zip(ARRAYS, arrays, strict=True):
        new = getattr(changed, name)
        if isinstance(old, tuple):
            pairs += [pair for pair in zip(old, new, strict=True) if pair[0] is not pair[1]]
        elif old is not new:
            pairs.append((old, new))
    return pairs
