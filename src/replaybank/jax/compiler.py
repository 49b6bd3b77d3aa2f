"""Compiling the device engine's functions, which then take a `State` for a `Store`, and a key for `Random`.

Inside a user's `jit` they are inlined. Outside it each is compiled once, and a write takes over the memory of the
state that it is given.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final, cast

import jax

from replaybank.core.records import Array, Record, Windows
from replaybank.device.store.format import Store
from replaybank.jax import xla
from replaybank.jax.backend import JaxBackend
from replaybank.jax.format import State, to_state, to_store
from replaybank.jax.inputs import any_traced, is_traced
from replaybank.jax.random import Random

Function = Callable[..., Any]

_SIZES: Final = ("count", "length", "n_step", "overlap", "offsets", "starts")
_CHOICES: Final = (
    "boundaries",
    "pad",
    "hindsight",
    "clip",
    "fill",
    "skip_stored",
    "extending",
    "paths",
    "counter",
)


def compiled(*static: int, **options: Any) -> Callable[[Function], Any]:
    """Jit a function with these static arguments, under JAX's usual promotion rules whatever the user's are.

    Its callers give and get a `State` where it takes and returns the engine's `Store`.
    """

    def decorate(function: Function) -> Any:
        @functools.wraps(function)
        def lenient(*args: Any) -> Any:
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                result = function(*(to_store(x) if isinstance(x, State) else x for x in args))
                return to_state(result) if isinstance(result, Store) else result

        return jax.jit(lenient, static_argnums=static, **options)

    return decorate


def _static(function: Function) -> list[int]:
    """Return the numbers of a function's static arguments, which are those named in `_SIZES` and `_CHOICES`."""
    names = inspect.signature(function).parameters
    return [number for number, name in enumerate(names) if name in _SIZES + _CHOICES]


@functools.cache
def plain(function: Function) -> Function:
    """Compile a function that no write need wait for: it reads only counters, or its caller waits for the result."""
    return compiled(*_static(function))(function)


@functools.cache
def reading(function: Function) -> Function:
    """Compile a function that reads the tables. See `after_reads`."""
    draws = "random" in inspect.signature(function).parameters

    @functools.wraps(function)
    def read(store: Store, *args: Any) -> Any:
        result = function(store, Random(args[0]), *args[1:]) if draws else function(store, *args)
        if isinstance(record := result[0] if isinstance(result, tuple) else result, Record):
            _ids_last(store, record)
        return result

    jitted = plain(read)

    def call(state: State, *args: Any) -> Any:
        result = jitted(state, *args)
        if is_traced(state.counters):
            _note(state, jax.tree.leaves(result))
        return result

    return call


def _ids_last(store: Store, record: Any) -> None:
    """Make a record's ids wait for its reads of what can be updated, so that an update of them is in place."""
    for token in cast(JaxBackend, store.xp).reads:
        record.ids = xla.after(record.ids, token)
    if store.levels:
        name = "start" if isinstance(record, Windows) else "ids"
        record.weight, token = xla.with_token(record.weight)
        setattr(record, name, xla.after(getattr(record, name), token))


@functools.cache
def writing(function: Function) -> Function:
    """Compile a function that changes a store. The result takes over a state's memory, and returns the new state."""

    @functools.wraps(function)
    def write(store: Store, *args: Any) -> Store:
        function(store, *args)
        return store

    donating, keeping = compiled(*_static(write), donate_argnums=0)(write), plain(write)
    # To return a State, JAX would run Python code after the write, where Ctrl-C would lose the old state and the new.
    flat = functools.wraps(write)(lambda *args: jax.tree.leaves(to_state(write(*args))))
    alone = compiled(*_static(write), donate_argnums=0)(flat)

    def call(state: State, *args: Any) -> State:
        if is_traced(state.counters):
            result = donating(state, *args)
            # A write reads the sum tree too, and its top comes after all of those reads.
            for read in (*state.reads, list(result.priorities.levels[-1:] if result.priorities else ())):
                _note(result, read)
            return result
        if any_traced(args):  # The state is then shared, as under vmap, by several results.
            return keeping(state, *args)
        structure: Any = jax.tree.structure(state)
        results: list[Any] = []
        try:
            # This stores the result before Python looks for a Ctrl-C, which an assignment would not.
            results.extend(itertools.starmap(alone, [(state, *args)]))
            return structure.unflatten(results[0])
        except BaseException:
            if results:
                hand_back(state, structure.unflatten(results[0]))
            raise

    return call


def is_used_up(state: State) -> bool:
    counters = state.counters
    return not is_traced(counters) and isinstance(counters, jax.Array) and counters.is_deleted()


def hand_back(used: State, new: State) -> None:
    """Give a write's result to the state that it used up, which is all that a caller has after an exception."""
    if is_used_up(used):
        vars(used).update(vars(new))


def _note(state: State, arrays: list[Array]) -> None:
    """Add the results of a read to `State.reads`."""
    # An array of an inner trace, such as a branch of `cond`, may not outlive it.
    trace = getattr(state.counters, "_trace", None)
    read = [array for array in arrays if trace is not None and getattr(array, "_trace", None) is trace]
    if read and xla.using("order"):
        state.reads.append(read)


_after_all = compiled()(xla.after_all)


def after_reads(state: State, ids: Array = None) -> State:
    """Return an equal state, whose next write waits for the reads of `state` that have been traced so far.

    XLA would otherwise copy the tables to add a step that is not computed from the sampled batch.
    Every write takes its indices from the counters, so it is enough that those wait.

    Args:
        state: The state to be written.
        ids: Those of an update, if they already order it after the read that gave them out.
    """
    if not is_traced(state.counters):
        return state
    own = [read for read in state.reads if any(array is ids for array in read)]
    earlier = [array for read in state.reads if not any(read is other for other in own) for array in read]
    if not earlier:
        return state
    waiting = replace(state, counters=_after_all(state.counters, earlier))
    # A later `add` has yet to wait for these.
    waiting.reads.extend(own)
    return waiting
