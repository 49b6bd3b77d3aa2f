"""Running the engine's functions on a buffer's store.

A call is plain at first, which means that PyTorch runs its operations one by one. Once it has often been repeated,
it is recorded (`tracing`), compiled into a form (`forms`), and compared with the plain call (`checking`).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, cast

import optree
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from replaybank.core.errors import warn
from replaybank.core.records import NAMESPACE, Record
from replaybank.device.store.format import Store
from replaybank.torch import checking, forms, inductor, tracing
from replaybank.torch.changes import Changes, replaced_arrays, writes_of
from replaybank.torch.random import Random

MOST_FORMS = 16
_MOST_COUNTED = 256
_WITH_TENSORS: Any = (list, Tensor, dict, Record)

Kind = Literal["write", "read", "draw"]
"""What a function of the engine does. Its first argument is the store, and for a draw the second is a `Random`."""


class Caller:
    """Runs the calls of one store. `counter` is its count of random numbers, and `compiled` the buffer's option."""

    def __init__(self, store: Store, counter: Tensor, changes: Changes, compiled: bool | None) -> None:
        self._store, self._counter, self._changes = store, counter, changes
        self._compiles = compiled is not False and counter.device.type in ("cpu", "cuda")
        self._at_once = bool(compiled)
        self._counts: dict[Any, int] = {}
        self._forms: dict[Any, Any] = {}  # None for a call that stays plain.
        self._has_warned = False

    def call(
        self, kind: Kind, function: Callable[..., Any], args: tuple[Any, ...], plainly: bool = False
    ) -> Any:
        # `can_loop` is False inside the user's own `torch.compile` or capture.
        if not plainly and self._store.xp.can_loop() and self._compiles:
            key, given = _signature(function, args)
            form = self._forms.get(key)
            if form is None or not form.is_checked:
                if form is not None or self._is_due(key, args, given):
                    return self._try_form(kind, function, args, key, given)
            elif kind == "write":
                return self._changes.make(self._store, form, given)
            elif (result := form(given)) is not None:
                return result
        return self._call_plainly(kind, function, args)

    def _call_plainly(self, kind: Kind, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        store = self._store
        if kind == "read":
            return function(store, *args)
        if is_dynamo_compiling():
            inductor.keep_reads_after_writes()  # A draw writes too: the counter.
        if kind == "draw":
            random = Random(store.xp, self._counter)
            result = function(store, random, *args)
            random.finish()
            return result
        if not is_dynamo_compiling():
            return self._changes.make(store, writes_of, store, function, *args)
        # The compiler orders the writes itself, so none is deferred.
        for target, source in replaced_arrays(store, function, *args):
            target.copy_(source)

    def _is_due(self, key: Any, args: tuple[Any, ...], given: list[Any]) -> bool:
        if key is None or key in self._forms or len(self._forms) >= MOST_FORMS:
            return False
        # The call that came longest ago is forgotten first.
        self._counts[key] = count = self._counts.pop(key, 0) + 1
        if len(self._counts) > _MOST_COUNTED:
            del self._counts[next(iter(self._counts))]
        return self._at_once or count >= repeats_needed(self._counter.device, args, given)

    def _try_form(
        self, kind: Kind, function: Callable[..., Any], args: tuple[Any, ...], key: Any, given: list[Any]
    ) -> Any:
        """Check the call's form, which is made first if there is none. Then do the call plainly."""
        plain = partial(self._call_plainly, kind, function, args)
        try:
            form = self._forms.get(key) or self._compile(kind, function, args, given)
            run = partial(form, given)
            if kind == "write":
                checking.check_write(self._store, self._changes, (function, *args), run)
            form.is_checked = kind == "write" or checking.check_read(self._counter, plain, run)
            if form.is_checked and isinstance(form, forms.Form) and form.gains_by_graph(given):
                with _as_by_default(self._counter.device):
                    form = forms.Replay(form, given)  # The next call checks the graph, on other inputs.
            self._forms[key] = form
        except inductor.Busy:
            pass
        except Exception as error:  # A compiler can fail in any way, and the call is right without it.
            result = plain()  # If the call itself is at fault, this raises its error.
            self._forms[key] = None
            self._warn(function, error)
            return result
        return plain()

    def _compile(
        self, kind: Kind, function: Callable[..., Any], args: tuple[Any, ...], given: list[Any]
    ) -> forms.Form:
        def run(store: Store, random: Random, tensors: Sequence[Tensor]) -> Any:
            return function(store, *[random] * (kind == "draw"), *_with_tensors(args, iter(tensors)))

        device = self._counter.device
        with inductor.unnoticed(), _as_by_default(device):
            tensors = forms.tensors_like(given, device)
            return forms.Form(tracing.trace(self._store, self._counter, run, tensors, kind == "write"))

    def _warn(self, function: Callable[..., Any], error: Exception) -> None:
        if not self._has_warned:
            self._has_warned, reason = True, " ".join(str(error).split())[:300]
            warn(
                f"A repeated call ({function.__name__.strip('_')}) could not be compiled, so it stays slower. "
                f"{type(error).__name__}: {reason} With compiled=False the buffer does not try."
            )


def repeats_needed(device: torch.device, args: tuple[Any, ...], given: list[Any]) -> int:
    """Return after how many repeats a plain call has taken some seconds in all, which is what compiling it takes.

    This is an estimate from sizes. With a clock, two runs with one seed would compile at different steps, and
    round their sums differently.
    """
    # Launching a plain call's kernels takes a millisecond or more, whatever its size.
    if device.type == "cuda":
        return 1000
    # On a CPU a small call takes about 0.1 ms, and as much again for each 1,024 rows drawn or 64 KiB given.
    rows = sum(abs(arg) for arg in args if type(arg) is int)
    nbytes = sum(value.nbytes for value in given if type(value) is not float)
    return max(1000, 30_000 // (1 + rows // 2**10 + nbytes // 2**16))


@contextmanager
def _as_by_default(device: torch.device) -> Iterator[None]:
    """Leave the modes that this one call may run under, since its form also serves calls outside them."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _signature(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, list[Any]]:
    """Return the key of a call's form, and the tensors and floats that the form is given.

    The key has all that compiling fixes, such as shapes and integers. It is None for a call that must stay plain.
    """
    # Compiled code keeps its number of threads. A `DataLoader`'s worker sets 1, and would hang on its parent's pool.
    key: list[Any] = [function, torch.get_num_threads()]
    given: list[Any] = []
    for arg in args:
        if type(arg) is float:
            key.append(float)
            given.append(arg)
        elif arg is None or type(arg) is int or not isinstance(arg, _WITH_TENSORS):
            key.append(arg)
        else:
            leaves, structure = optree.tree_flatten(arg, namespace=NAMESPACE)
            key.append(structure)
            for leaf in leaves:
                if type(leaf) is not Tensor or leaf.is_neg():  # Compiled code reads a tensor's raw memory.
                    return None, []
                key += leaf.shape, leaf.dtype
            given += leaves
    return tuple(key), given


def _with_tensors(args: tuple[Any, ...], tensors: Iterator[Tensor]) -> list[Any]:
    """Replace the tensors and floats that `_signature` found in `args` by these tensors."""
    return [
        optree.tree_map(lambda _: next(tensors), cast(Any, arg), namespace=NAMESPACE)
        if type(arg) is float or isinstance(arg, _WITH_TENSORS)
        else arg
        for arg in args
    ]
