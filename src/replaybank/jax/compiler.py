"""How the library's JAX functions are compiled."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from replaybank.core.records import Array
from replaybank.device.store.format import Store
from replaybank.jax import xla
from replaybank.jax.format import Format, State, to_state, to_store
from replaybank.jax.inputs import is_traced
from replaybank.jax.tree import Priorities

Function = Callable[..., Any]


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


def _any_traced(values: Any) -> bool:
    return any(map(is_traced, jax.tree.leaves(values)))


@functools.cache
def _lone_options() -> dict[str, Any]:
    """Return the compiler options for a call outside `jit`, if XLA knows them. Only its compiler for CPUs reads them.

    This is the trick "scheduler" of `xla`. By default XLA hands independent small operations to other threads, which
    must first wake. With JAX 0.10.2 that added about a third to the median CPU time of an add and a draw.
    """
    options: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    if not xla.using("scheduler"):
        return {}
    try:
        jax.jit(lambda: None).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def _compiled_alone(function: Function, *static: int, **options: Any) -> Function:
    """Like `compiled`, for concrete arguments. Between such calls XLA's threads sleep, and waking one is slow.

    The returned function takes a list and a tuple of arguments. It puts its result into the list before Python looks
    for a Ctrl-C, which would otherwise lose the result.
    """

    @functools.cache
    def tuned() -> Function:
        return compiled(*static, compiler_options=_lone_options(), **options)(function)

    nested = compiled(*static, **options)(function)

    def call(results: list[Any], args: tuple[Any, ...]) -> Any:
        try:
            results.extend(itertools.starmap(tuned(), [args]))
        except ValueError:
            # JAX refuses compiler options inside the caller's jit, which may close over concrete arguments.
            # The retry raises every other ValueError.
            results.extend(itertools.starmap(nested, [args]))
        return results[0]

    return call


def hand_back(used: State, new: State) -> None:
    """Give a write's result to the state that it used up, which is all that a caller has after an exception."""
    if not is_traced(used.counters) and isinstance(used.counters, jax.Array) and used.counters.is_deleted():
        vars(used).update(vars(new))


def _as_tuples(state: State) -> tuple[Any, ...]:
    kept = state.priorities
    return state.counters, state.rows, state.frames, state.last, kept and tuple(vars(kept).values())


def _from_tuples(parts: tuple[Any, ...], format: Format) -> State:
    counters, rows, frames, last, kept = parts
    return State(counters, rows, frames, last, kept and Priorities(*kept), format)


def in_place(function: Function) -> Function:
    """Jit a function that takes over the memory of its first argument, a state, and returns the new one."""
    donating, keeping = compiled(donate_argnums=0)(function), compiled()(function)
    # To return a State, JAX would run Python code after the write, where Ctrl-C would lose the old state and the new.
    flat = functools.wraps(function)(lambda *args: _as_tuples(to_state(function(*args))))
    alone = _compiled_alone(flat, donate_argnums=0)

    @functools.wraps(function)
    def call(state: State, *args: Any) -> Any:
        if not is_traced(state.counters):
            if _any_traced(args):  # The state is then shared, as under vmap, by several results.
                return keeping(state, *args)
            results: list[Any] = []
            try:
                return _from_tuples(alone(results, (state, *args)), state.format)
            except BaseException:
                if results:
                    hand_back(state, _from_tuples(results[0], state.format))
                raise
        result = donating(state, *args)
        # A write reads the sum tree too, and its top comes after all of those reads.
        for read in (*state.reads, list(result.priorities.levels[-1:] if result.priorities else ())):
            _note(result, read)
        return result

    return call


def reading(*static: int) -> Callable[[Function], Function]:
    """Like `compiled`, for a function that reads the tables of its first argument. See `after_reads`."""

    def decorate(function: Function) -> Function:
        read, alone = compiled(*static)(function), _compiled_alone(function, *static)

        @functools.wraps(function)
        def call(state: State, *args: Any) -> Any:
            if not is_traced(state.counters):
                return read(state, *args) if _any_traced(args) else alone([], (state, *args))
            result = read(state, *args)
            _note(state, jax.tree.leaves(result))
            return result

        return call

    return decorate


def _note(state: State, arrays: list[Array]) -> None:
    if xla.using("order") and (read := _of_trace(state, arrays)):
        state.reads.append(read)


def _of_trace(state: State, arrays: list[Array]) -> list[Array]:
    # An array of an inner trace, such as a branch of `cond`, may not outlive it.
    trace = getattr(state.counters, "_trace", None)
    return [array for array in arrays if trace is not None and getattr(array, "_trace", None) is trace]


_after_all = compiled()(xla.after_all)


def after_reads(state: State, ids: Array = None) -> State:
    """Return an equal state, a write to which comes after the reads of this one that have been traced so far.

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
